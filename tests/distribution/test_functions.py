"""A new distribution reads what its function reads now. Other parts share their programs."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import transforms
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks
from tests.catalog import NETWORKS, Y, ar1, build, shift

KEY, UNIT = jax.random.key(0), heads.Gaussian(1.0)


@dataclass(frozen=True)
class Frozen:
    """A callable object that hashes by its value."""

    def __call__(self, x):
        return SETTINGS.coef * shift(x)


class Holder(eqx.Module):
    fn: object = eqx.field(static=True)

    def __call__(self, x):
        return self.fn(x)


class Configured(eqx.Module):
    settings: SimpleNamespace

    def __call__(self, x):
        return self.settings.coef * shift(x)


SETTINGS = SimpleNamespace(coef=None)


def scaled(x):
    return SETTINGS.coef * x


def lagged(x):
    return scaled(shift(x))


def normal_at(loc):
    return dist.Normal(scaled(loc), 1)


class ScaledNormal(dist.Normal):
    def __init__(self, loc):
        super().__init__(scaled(loc), 1)


class Stretch(transforms.ParameterFreeTransform):
    def __call__(self, x):
        return scaled(x)

    def _inverse(self, y):
        return y / SETTINGS.coef

    def log_abs_det_jacobian(self, x, y, intermediates=None):
        return jnp.full_like(x, np.log(SETTINGS.coef))


# Each is an AR(1) whose coefficient is `SETTINGS.coef`.
PLACES = {
    "network": (lagged, UNIT),
    "head": (networks.AR([1.0]), normal_at),
    "a class as the head": (networks.AR([1.0]), ScaledNormal),
    "object": (Frozen(), UNIT),
    "method": (Frozen().__call__, UNIT),
    "partial": (functools.partial(lagged), UNIT),
    "Partial": (jax.tree_util.Partial(lagged), UNIT),
    "Window": (networks.Window(lambda window: scaled(window[0]), 1), UNIT),
    "Recurrent": (networks.Recurrent(scaled, lambda state, x: x, 0.0), UNIT),
    "Transformed": (networks.Transformed(networks.AR([1.0]), scaled), UNIT),
    "a wrapped head": (networks.AR([1.0]), heads.PerPosition([normal_at] * 4)),
    "a static field": (Holder(lagged), UNIT),
    "an object in a field": (Configured(SETTINGS), UNIT),
}
score_under_jit = jax.jit(lambda d: d.log_prob(Y))


def expected(coef):
    return stats.norm.logpdf(Y, coef * shift(Y)).sum()


@pytest.mark.slow(after=2)
@pytest.mark.parametrize("place", PLACES)
def test_a_new_distribution_reads_a_changed_variable(place):
    d = None
    for SETTINGS.coef in 0.1, 0.9:
        new = AutoregressiveDistribution(*PLACES[place], 4)
        copies = [new] if d is None else [new, d.replace(lengths=None)]
        for d in copies:
            assert_allclose([d.log_prob(Y), score_under_jit(d)], expected(SETTINGS.coef), 1e-6)


def test_a_new_distribution_reads_what_its_transform_reads():
    for SETTINGS.coef in 0.5, 2.0:
        d = ar1(0.0, transform=transforms.ComposeTransform([Stretch()]))
        assert_allclose(d.log_prob(Y), stats.norm.logpdf(Y, 0, SETTINGS.coef).sum(), rtol=1e-6)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("shape", [(), (400,)])
@pytest.mark.parametrize("place", ["network", "Recurrent"])
def test_a_new_distribution_reads_an_array_that_was_edited_in_place(place, shape):
    """JAX keeps its float32 copy of a NumPy array for as long as a program holds that."""
    coef = np.zeros(shape)

    def times_coef(x):
        return jnp.mean(jnp.ones(400) * coef) * x

    recurrent = networks.Recurrent(times_coef, lambda state, x: x, 0.0)
    network = recurrent if place == "Recurrent" else lambda x: times_coef(shift(x))
    for coef[...] in 0.1, 0.9:
        d = AutoregressiveDistribution(network, UNIT, 4, lengths=4)
        assert_allclose(d.log_prob(Y), expected(coef.mean()), rtol=1e-5)
        assert_allclose(d.sample(KEY), ar1(coef.mean()).sample(KEY), rtol=1e-4)
    # That copy would also spoil a program in float64.
    fitted, _ = ardist.fit(KEY, d, Y, progress=False)
    assert_allclose(fitted.head.scale, np.sqrt(np.mean((Y - 0.9 * shift(Y)) ** 2)), rtol=1e-4)
    assert_allclose(d.replace(lengths=None).log_prob(Y), expected(0.9), rtol=1e-5)


@pytest.mark.slow
def test_a_filter_reads_an_array_that_a_float32_program_reads_too():
    rates = np.array([[0.5]])

    def score():
        f = filters.StateSpace(lambda row: row[0] * rates, 1.0, 1.0, 0.0, initial_cov=1.0)
        return AutoregressiveDistribution(f, event_shape=4, covariates=np.ones((4, 1))).log_prob(Y)

    first = score()
    assert (jax.jit(lambda x: x * rates)(2.0) == 1).all()
    assert score() == first
    assert_allclose(first, expected(0.5), rtol=1e-5)


def test_one_distribution_traces_its_function_once_for_each_method():
    traces = []
    d = AutoregressiveDistribution(lambda x: (traces.append(1), shift(x))[1], UNIT, 4)
    counts = []
    for temperature in 0.5, 0.7:
        d.log_prob(Y * temperature), d.sample(KEY, temperature=temperature)
        counts.append(len(traces))
    assert counts[0] == counts[1] > 0


@pytest.mark.slow
def test_built_in_parts_and_modules_keep_their_structure_and_so_share_programs():
    for network, head in [(name, case.heads[0]) for name, case in NETWORKS.items()]:
        is_shared = network not in ("Window", "Recurrent", "Shifted")
        d = build(network, head, 4, 4)
        assert (jax.tree.structure(d) == jax.tree.structure(d.replace())) == is_shared, network
    mlp = eqx.nn.MLP(2, 1, 4, 1, key=KEY)
    d = AutoregressiveDistribution(networks.Window(mlp, 2), UNIT, 4)
    assert jax.tree.structure(d) == jax.tree.structure(d.replace())
