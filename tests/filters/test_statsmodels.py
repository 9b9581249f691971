"""Seeded random models and gaps, against statsmodels under an exact diffuse start."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.tsa.api import (
    SARIMAX,
    MarkovAutoregression,
    MarkovRegression,
    UnobservedComponents,
)

from ardist import filters, heads, networks
from tests.catalog import release_except
from tests.filters.models import PATTERNS, gap_pattern, log_prob, of_series

pytestmark = pytest.mark.filterwarnings("ignore:::statsmodels")


def assert_agrees(network, theirs, y, before, covariates, parts):
    """`parts` gives statsmodels' mean and variance for each key of `smooth`."""
    d = of_series(network, y, before, covariates=covariates)
    assert_allclose(d.step_log_probs(y[before:]), theirs.llf_obs[before:], rtol=1e-6, atol=1e-7)
    smoothed = d.smooth(y[before:])
    assert smoothed.keys() == parts.keys()
    for name, (mean, variance) in parts.items():
        assert_allclose(smoothed[name].mean, mean, atol=1e-6, equal_nan=False)
        assert_allclose(smoothed[name].variance, variance, atol=1e-6, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("seed", release_except(range(3), range(18)))
def test_sarima(seed, x64):
    rng = np.random.default_rng(seed)
    (p, d, q), (P, D, Q), period = (
        rng.integers(3, size=3),
        rng.integers(2, size=3),
        rng.integers(3, 8),
    )
    ar, ma, seasonal_ar, seasonal_ma = (
        np.asarray(filters.from_pacf(rng.uniform(-0.9, 0.9, n))) for n in (p, q, P, Q)
    )
    before, rows = d + 2 * D * period + 4, 50
    y, covariates = rng.normal(size=rows).cumsum(), rng.normal(size=(rows, 2))
    y[gap_pattern(PATTERNS[seed % 6], rows, before, period, rng)] = np.nan
    mean, slopes = rng.normal(), rng.normal(size=2)
    seasonal = {"seasonal_ar": seasonal_ar, "seasonal_ma": seasonal_ma, "seasonal_d": D}
    network = filters.SARIMA(
        0.7, ar=ar, ma=ma, d=d, **seasonal, period=period, mean=mean, covariate_coef=slopes
    )
    model = SARIMAX(y, covariates, (p, d, q), (P, D, Q, period), trend="c", use_exact_diffuse=True)
    model.ssm.tolerance = 0  # or it stops the covariance once that has nearly converged
    intercept = mean * (1 - ar.sum()) * (1 - seasonal_ar.sum())
    theirs = model.smooth(np.r_[intercept, slopes, ar, ma, seasonal_ar, seasonal_ma, 0.49])
    loading = model["design"][0]
    errors = loading @ theirs.smoothed_state, loading @ theirs.smoothed_state_cov.T @ loading
    assert_agrees(network, theirs, y, before, covariates, {"errors": errors})


@pytest.mark.slow
@pytest.mark.parametrize("seed", release_except(range(2), range(12)))
def test_structural(seed, x64):
    rng = np.random.default_rng(seed)
    period, harmonics, cycle = rng.integers(2, 7), rng.integers(1, 3), rng.uniform(8.5, 12)
    has_slope, scales = bool(rng.integers(2)), rng.uniform(0.1, 1, 6)
    before, rows = 2 * period + 14, 50
    y, covariates = rng.normal(size=rows).cumsum(), rng.normal(size=(rows, 1))
    y[gap_pattern(PATTERNS[(seed + 2) % 6], rows, before, period, rng)] = np.nan
    network = filters.Structural(
        scales[0],
        covariate_coef=[0.3],
        trend=filters.Trend(scales[1], scales[2] if has_slope else None),
        season=filters.Seasonal(period, scales[3]),
        cycle=filters.Seasonal(cycle, scales[4], harmonics=harmonics),
        rest=filters.SARIMA(scales[5], ar=0.6),
    )
    model = UnobservedComponents(
        y,
        "lltrend" if has_slope else "llevel",
        seasonal=period,
        freq_seasonal=[{"period": cycle, "harmonics": harmonics}],
        autoregressive=1,
        exog=covariates,
        use_exact_diffuse=True,
    )
    model.ssm.tolerance = 0
    theirs = model.smooth(np.r_[np.delete(scales, [] if has_slope else 2) ** 2, 0.6, 0.3])
    sizes = {"trend": 1 + has_slope, "season": period - 1, "cycle": 2 * harmonics, "rest": 1}
    owners, parts = np.repeat(list(sizes), list(sizes.values())), {}
    for name in sizes:
        loading = model["design"][0] * (owners == name)
        parts[name] = (
            loading @ theirs.smoothed_state,
            loading @ theirs.smoothed_state_cov.T @ loading,
        )
    assert_agrees(network, theirs, y, before, covariates, parts)


@pytest.mark.slow
def test_all_the_harmonics_of_an_even_period_are_its_fixed_seasons(x64):
    y = np.random.default_rng(0).normal(size=20)
    found = [
        log_prob(filters.Structural(1.0, season=filters.Seasonal(4, 0.0, harmonics=h)), y, 3)
        for h in (2, None)
    ]
    assert_allclose(*found, rtol=1e-10, equal_nan=False)


TRANSITION = np.array([[0.9, 0.1], [0.3, 0.7]])
GROWTH = np.random.default_rng(0).normal(size=60) + np.repeat([2, -1, 2], 20)


def test_a_hidden_markov_model(x64):
    regimes = [(networks.AR([], m), heads.Gaussian(s)) for m, s in ((2.0, 1.0), (-1.0, 1.5))]
    d = of_series(filters.Switching(TRANSITION, regimes), GROWTH, 0)
    model = MarkovRegression(GROWTH, 2, switching_variance=True)
    theirs = model.smooth([0.9, 0.3, 2, -1, 1, 2.25])
    assert_allclose(d.step_log_probs(GROWTH), theirs.llf_obs, rtol=1e-9)
    assert_allclose(d.smooth(GROWTH)["regime"].probs, theirs.smoothed_marginal_probabilities, 1e-7)


def test_a_switching_autoregression(x64):
    regimes = [(networks.AR(coef), heads.Gaussian(1.2)) for coef in ([0.9, 0.05], [0.2, -0.3])]
    d = of_series(filters.Switching(TRANSITION, regimes, start=2), GROWTH, 5)
    theirs = MarkovAutoregression(GROWTH, 2, 2, trend="n").smooth(
        [0.9, 0.3, 1.44, 0.9, 0.2, 0.05, -0.3]
    )
    assert_allclose(d.step_log_probs(GROWTH[5:]), theirs.llf_obs[3:], rtol=1e-9)
    probs = d.smooth(GROWTH[5:])["regime"].probs
    assert_allclose(probs[2:], theirs.smoothed_marginal_probabilities, rtol=1e-7)
