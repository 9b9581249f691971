"""The hurdle head, over counts and over positive amounts."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, heads, networks

AMOUNTS = AutoregressiveDistribution(networks.AR([-0.2]), heads.Hurdle(heads.Gamma(2.0), 0.3), 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mean", "r"), [(1e-9, 1.0), pytest.param(1.5, 2.0, marks=pytest.mark.release), (500.0, 0.01)]
)
def test_counts_past_the_hurdle_follow_the_truncated_distribution(mean, r, key):
    head = heads.Hurdle(heads.NegativeBinomial(r), 0.3)
    oracle = stats.nbinom(r, r / (r + mean))
    draws = np.asarray(jax.jit(lambda x: head(x).sample(key, (8000,)))(jnp.log(mean)))
    bounds = np.array([0, 1, 2, 10, 1000])
    assert_allclose(
        (draws > bounds[:, None]).mean(1), 0.7 * oracle.sf(bounds) / oracle.sf(0), 0, 0.02
    )


@pytest.mark.slow
def test_the_checks_count_the_mass_at_zero(key):
    report = AMOUNTS.check(key)
    assert report.passed and not report["normalization"].skipped, report


def test_the_residuals_of_zeros_are_normal_too(key):
    residuals = AMOUNTS.residuals(jax.random.key(1), AMOUNTS.sample(key, (1000,)))
    assert stats.kstest(np.ravel(residuals), "norm").pvalue > 0.01


@pytest.mark.parametrize(("gate", "output"), [(np.nan, 0.0), (0.9, np.nan)])
def test_an_amount_drawn_from_nan_parameters_is_nan(gate, output, key):
    draw = jax.jit(lambda g, x: heads.Hurdle(heads.Gamma(2.0), g)(x).sample(key, (20,)))
    assert np.isnan(draw(gate, output)).all()


def test_what_would_lose_the_mass_at_zero_is_refused():
    with pytest.raises(NotImplementedError, match=r"d\.impute"):
        handlers.seed(lambda: ardist.observe("y", AMOUNTS, [1, np.nan, 0]), 0)()
    with pytest.raises(ValueError, match="some values have a mass"):
        AMOUNTS.replace(transform=dist.transforms.AffineTransform(0, 2.0))
    with pytest.raises(ValueError, match="Hurdle needs a head of scalar counts from 0, or of am"):
        AMOUNTS.replace(head=heads.Hurdle(heads.Gaussian(1.0), 0.3))
