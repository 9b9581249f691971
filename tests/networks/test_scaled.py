"""Tests the rolling level and scale of `Scaled`, and that the data's units do not matter."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import build

Y = 5 + np.random.default_rng(0).normal(size=12).cumsum()


def test_the_level_and_the_scale_are_those_of_the_last_values():
    inner = networks.Window(lambda window: jax.numpy.array([0.5, np.log(2)]), 0)
    d = AutoregressiveDistribution(networks.Scaled(inner, 4), heads.Gaussian(), 8, prefix=Y[:4])
    windows = np.lib.stride_tricks.sliding_window_view(Y[:-1], 4)
    level = windows.mean(1)
    scale = np.abs(windows - level[:, None]).mean(1)
    expected = stats.norm.logpdf(Y[4:], level + scale / 2, 2 * scale)
    assert_allclose(d.step_log_probs(Y[4:]), expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-3, 1e6])
def test_other_units_change_only_the_jacobian(unit, key):
    d = build("Scaled", "StudentT", 11).replace(prefix=Y[:1])
    rescaled_d = d.replace(prefix=unit * Y[:1])
    expected = d.step_log_probs(Y[1:]) - np.log(unit)
    assert_allclose(rescaled_d.step_log_probs(unit * Y[1:]), expected, atol=1e-3)
    assert_allclose(rescaled_d.sample(key)[:3], unit * d.sample(key)[:3], rtol=1e-3)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize(
    "series", [[0] * 6, [0.1] * 6, [0, 0, 0, 0, 1e6, 0], [-3e8, 1, 1, 1, 1, 2]]
)
def test_flat_runs_and_jumps_have_a_density_and_a_gradient(series):
    value, gradient = jax.value_and_grad(lambda d: d.log_prob(series))(
        build("Scaled", "StudentT", 6)
    )
    assert all(np.isfinite(leaf).all() for leaf in [value, *jax.tree.leaves(gradient.network)])


def test_a_run_of_zeros_keeps_the_units(key):
    d, y = build("Scaled", "StudentT", 3), np.r_[Y[:4], np.zeros(5)]
    small, large = (d.replace(prefix=unit * y).sample(key) for unit in (1, 1e6))
    assert_allclose(large, 1e6 * small, rtol=1e-3)


def test_vector_steps_and_parts_without_a_loc_and_a_scale_are_refused():
    with pytest.raises(ValueError, match="must give a loc, a log scale"):
        AutoregressiveDistribution(networks.Scaled(networks.AR([0.5]), 3), heads.Gaussian(1.0), 4)
    with pytest.raises(ValueError, match=r"scalar steps.*\(2,\)"):
        build("Scaled", "MultivariateGaussian", 4)
    for head in heads.GaussianMixture(1), heads.NegativeBinomial(), heads.StudentT(scale=1.0):
        inner = networks.GRU(head.num_params, width=2, key=jax.random.key(0))
        with pytest.raises(ValueError, match="reads other outputs there"):
            AutoregressiveDistribution(networks.Scaled(inner, 3), head, 4)
