"""Hamilton's filter, against a sum over every path of the regimes."""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from ardist import filters, heads, networks
from tests.catalog import shift
from tests.filters.models import of_series

TRANSITION = np.array([[0.7, 0.3, 0], [0.1, 0.6, 0.3], [0.5, 0, 0.5]])
INITIAL, RATES = np.array([0.2, 0.8, 0]), np.array([0.5, 3, 9])
COUNTS = np.array([np.nan, 4, 1, np.nan, np.nan, 8, np.nan])


def every_path(densities):
    """The paths, and the joint density of each with the values. A NaN says nothing."""
    paths = np.array(list(itertools.product(range(3), repeat=len(densities))))
    weights = INITIAL[paths[:, 0]] * TRANSITION[paths[:, :-1], paths[:, 1:]].prod(1)
    return paths, weights * np.nan_to_num(densities, nan=1)[np.arange(len(densities)), paths].prod(
        1
    )


@pytest.mark.slow
def test_counts_with_gaps(key, x64):
    regimes = [(networks.AR([], np.log(rate)), heads.Poisson()) for rate in RATES]
    d = of_series(filters.Switching(TRANSITION, regimes, initial=INITIAL), COUNTS, 2)
    densities, x = stats.poisson.pmf(COUNTS[:, None], RATES), COUNTS[2:]
    paths, joint = every_path(densities)
    expected = np.log(joint.sum() / every_path(densities[:2])[1].sum())
    assert_allclose(d.log_prob(x), expected, rtol=1e-10)
    weights = joint / joint.sum()
    chances = np.einsum("p,ptr->tr", weights, np.eye(3)[paths])
    assert_allclose(d.smooth(x)["regime"].probs, chances, atol=1e-12)

    draws, log_marginal, _ = d.impute(key, x, ~np.isnan(x), 40_000)
    assert_allclose(log_marginal, expected, rtol=1e-10)
    assert draws.dtype == d.dtype and (draws[:, [0, 3]] == np.array([1, 8])).all()
    assert_allclose(draws[:, [1, 2, 4]].mean(0), (chances @ RATES)[[3, 4, 6]], atol=0.06)
    together = np.cov(RATES[paths[:, 3:5]].T, aweights=weights, ddof=0)[0, 1]
    assert together > 1 and abs(np.cov(draws[:, 1:3].T)[0, 1] - together) < 0.2

    step = d.forecast(x, 1).conditionals([0])
    ahead = chances[-1] @ TRANSITION
    assert_allclose(
        [step.mean[0], step.cdf(2)[0]], [ahead @ RATES, ahead @ stats.poisson.cdf(2, RATES)]
    )
    assert_allclose(step.variance, ahead @ (RATES + RATES**2) - (ahead @ RATES) ** 2)


@pytest.mark.slow
def test_regimes_of_any_kind_with_supports_of_their_own(key, x64):
    y = np.array([5, 0.4, -1, 2, 0.3])
    regimes = [
        (lambda x: jnp.tanh(shift(x)), lambda loc: dist.LogNormal(loc, 1.0)),
        (networks.GARCH(0.5, [0.5], []), heads.Gaussian()),
        (filters.Trend(2.0), heads.Gaussian()),
    ]
    d = of_series(filters.Switching(TRANSITION, regimes, initial=INITIAL, start=1), y, 1)
    densities = np.c_[
        stats.lognorm.pdf(y[1:], 1, scale=np.exp(np.tanh(y[:-1]))),
        stats.norm.pdf(y[1:], 0, np.sqrt(0.5 + y[:-1] ** 2 / 2)),
        stats.norm.pdf(y[1:], y[:-1], 2),
    ]
    assert_allclose(d.log_prob(y[1:]), np.log(every_path(densities)[1].sum()), rtol=1e-10)
    assert np.isfinite(d.log_prob(d.sample(key, (50,)))).all()
    padded = d.replace(event_shape=6, lengths=4).smooth(np.r_[y[1:], np.nan, 99])["regime"]
    assert_allclose(padded.probs[:5], d.smooth(y[1:])["regime"].probs, atol=1e-12)


@pytest.mark.parametrize("leaving", [1e-6, 0.3])
def test_the_default_start_is_stationary_even_for_a_sticky_chain(leaving):
    transition = np.eye(2) + leaving * np.array([[-1, 1], [3, -3]])
    regimes = [(networks.AR([], mean), heads.Gaussian(1.0)) for mean in (0.0, 4.0)]
    d = of_series(filters.Switching(transition, regimes), np.zeros(1), 0)
    assert_allclose(d.conditionals(jnp.zeros(1)).mean, 1, rtol=1e-5)


def test_strong_evidence_does_not_rule_a_regime_out_in_float32():
    regimes = [(networks.AR([], mean), heads.Gaussian(1.0)) for mean in (0.0, 30.0)]
    network = filters.Switching(np.eye(2), regimes, initial=[0.5, 0.5])
    y = np.array([0.0, 30, 30])
    assert_allclose(
        of_series(network, y, 0).log_prob(y), stats.norm(30).logpdf(y).sum() - np.log(2)
    )
