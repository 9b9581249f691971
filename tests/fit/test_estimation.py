"""`fit` finds the maximum from a start that knows nothing, in any unit."""

import warnings
from functools import cache

import jax
import numpy as np
import optax
import pytest
from arch import arch_model
from numpy.testing import assert_allclose
from scipy import signal
from statsmodels.tsa.api import SARIMAX, VAR, AutoReg, UnobservedComponents

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks
from tests.catalog import release_except

KEY = jax.random.key(0)
UNITS = 1e-6, 1e-2, 1e3, 1e9


def fit(network, head, y, before=0, **options):
    prefix = y[:before] if before else None
    d = AutoregressiveDistribution(network, head, y[before:].shape, prefix=prefix)
    return ardist.fit(KEY, d, y[before:], progress=False, **options)[0]


def arma(rng, ar, ma, steps=200):
    return signal.lfilter([1, *ma], [1, *-np.array(ar)], rng.normal(size=steps + 100))[100:]


def garch(rng, steps=600):
    variance, returns = 1.0, []
    for noise in rng.normal(size=steps):
        returns.append(noise * variance**0.5)
        variance = 0.1 + 0.15 * returns[-1] ** 2 + 0.75 * variance
    return np.array(returns) + 0.05


# Each gives a series, the size of its prefix, a start, and the model that the oracle fitted.
def ar_case(rng):
    y = 1000 + arma(rng, [0.5, 0.3], [])
    found = AutoReg(y, 2).fit()
    theirs = networks.AR(found.params[1:], found.params[0]), heads.Gaussian(found.sigma2**0.5)
    return y, 2, (networks.AR([0, 0], 0), heads.Gaussian(1)), theirs


def arma_case(rng):
    y = arma(rng, [0.6], [0.3])
    c, ar, ma, variance = SARIMAX(y, order=(1, 0, 1), trend="c").fit(disp=False).params
    theirs = networks.ARMA(ar, ma, c), heads.Gaussian(variance**0.5)
    return y, 1, (networks.ARMA([0], [0], 0), heads.Gaussian(1)), theirs


def stationary_case(rng):
    y = 100 + arma(rng, [0.5, -0.3], [0.4])
    c, *ar, ma, variance = SARIMAX(y, order=(2, 0, 1), trend="c").fit(disp=False).params
    theirs = filters.SARIMA(variance**0.5, ar=ar, ma=ma, mean=c / (1 - sum(ar)))
    return y, 0, (filters.SARIMA(1, ar=[0, 0], ma=[0], mean=0), theirs.head), (theirs, theirs.head)


def airline_case(rng):
    ma = np.convolve([1, -0.4], [1, 0, 0, 0, -0.6])
    y = 50 + signal.lfilter(ma, np.convolve([1, -1], [1, 0, 0, 0, -1]), rng.normal(size=120))
    orders = {"order": (0, 1, 1), "seasonal_order": (0, 1, 1, 4), "use_exact_diffuse": True}
    ma, seasonal_ma, variance = SARIMAX(y, **orders).fit(disp=False).params

    def model(scale, ma, seasonal_ma):
        f = filters.SARIMA(scale, ma=ma, d=1, seasonal_ma=seasonal_ma, seasonal_d=1, period=4)
        return f, f.head

    return y, 5, model(1, 0, 0), model(variance**0.5, ma, seasonal_ma)


def structural_case(rng):
    slope = 0.05 * rng.normal(size=120).cumsum()
    y = (slope + 0.3 * rng.normal(size=120)).cumsum() + np.tile([2, 0, -1, -1], 30)
    y += rng.normal(size=120)
    found = UnobservedComponents(y, "lltrend", seasonal=4, use_exact_diffuse=True).fit(disp=False)

    def model(noise, level, slope, season):
        parts = {"trend": filters.Trend(level, slope), "season": filters.Seasonal(4, season)}
        return filters.Structural(noise, **parts), heads.Gaussian()

    return y, 5, model(1, 1, 1, 1), model(*np.sqrt(found.params).tolist())


def garch_case(rng):
    y = garch(rng)
    mean, omega, alpha, beta = arch_model(y).fit(disp="off").params
    theirs = networks.GARCH(omega, alpha, min(beta, 0.9999 - alpha), mean)
    return y, 0, (networks.GARCH(1, 0, 0, 0), heads.Gaussian()), (theirs, heads.Gaussian())


def var_case(rng):
    first = arma(rng, [0.7], [])
    y = np.c_[500 + first, 0.01 * (np.roll(first, 1) + arma(rng, [0.3], []))]
    found = VAR(y).fit(1)
    head = heads.MultivariateGaussian(2, np.linalg.cholesky(found.sigma_u_mle))
    start = networks.VAR(np.zeros((1, 2, 2)), [0, 0]), heads.MultivariateGaussian(2, np.eye(2))
    return y, 1, start, (networks.VAR(found.coefs, found.intercept), head)


CASES = ar_case, arma_case, stationary_case, airline_case, structural_case, garch_case, var_case


def log_prob(parts, y, before):
    d = AutoregressiveDistribution(*parts, y[before:].shape, prefix=y[:before] if before else None)
    return float(d.log_prob(y[before:]))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("seeds", release_except([range(1)], [range(1), range(1, 22)]), ids=str)
def test_the_maximum_is_the_oracles_or_higher_and_the_same_in_every_unit(case, seeds):
    for seed in seeds:
        with warnings.catch_warnings(action="ignore"):
            y, before, start, theirs = case(np.random.default_rng(seed))
        maxima = []
        for unit in UNITS:
            fitted = fit(*start, unit * y, before)
            found = log_prob((fitted.network, fitted.head), unit * y, before)
            maxima.append(found + y[before:].size * np.log(unit))
        assert np.ptp(maxima) < 0.02, seed
        assert min(maxima) > log_prob(theirs, y, before) - 0.02, seed


@cache
def ar1():
    return arma(np.random.default_rng(0), [0.7], [], 400)


@pytest.mark.parametrize(("level", "unit"), [(1e6, 1e3), (1e4, 1), (1e7, 1e3), (1e-5, 1e-9)])
@pytest.mark.parametrize("options", [{}, {"window": 50}])
def test_a_coefficient_and_an_intercept_far_from_zero(level, unit, options):
    (intercept, coef), y = AutoReg(ar1(), 1).fit().params, level + unit * ar1()
    fitted = fit(networks.AR([0.0], 0.0), heads.Gaussian(1.0), y, 1, **options)
    assert_allclose(fitted.network.coef, coef, atol=1e-4)
    expected = (y[1:] - level) / unit - intercept - coef * ar1()[:-1]
    assert_allclose(fitted.residuals(KEY, y[1:]), expected / expected.std(), atol=2e-3)


def test_a_function_of_ones_own_needs_no_start_in_the_right_units():
    mean = jax.tree_util.Partial(lambda w, window: w[0] + w[1] * window[0], np.zeros(2))
    for unit in 1e-9, 1e9:
        fitted = fit(networks.Window(mean, 1), heads.Gaussian(1.0), unit * (1e3 + ar1()), 1)
        assert_allclose(fitted.network.fn.args[0][1], AutoReg(ar1(), 1).fit().params[1], atol=1e-4)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_panel_whose_series_each_have_their_own_unit(is_shared):
    rng, units = np.random.default_rng(0), np.logspace(-6, 9, 12)[:, None]
    x = np.array([arma(rng, [0.6], [], 80) for _ in units])
    y, coef = units * (300 + x), np.zeros(1 if is_shared else (12, 1))
    parts = networks.AR(coef, np.zeros(12)), heads.Gaussian(np.ones(12))
    d = AutoregressiveDistribution(*parts, 79, prefix=y[:, :1])
    fitted = ardist.fit(KEY, d, y[:, 1:], progress=False)[0]
    lags, values = (a - a.mean(1, keepdims=True) for a in (x[:, :-1], x[:, 1:]))
    weights = (units / np.asarray(fitted.head.scale)[:, None]) ** 2
    axis = None if is_shared else 1
    expected = (weights * lags * values).sum(axis) / (weights * lags**2).sum(axis)
    assert_allclose(fitted.network.coef[..., 0], expected, atol=1e-3)


def test_gjr_stops_at_the_bound_of_its_asymmetry():
    rng, variance, y = np.random.default_rng(1), 1.0, []
    for noise in rng.normal(size=600):
        y.append(noise * variance**0.5)
        variance = 0.3 + 0.6 * max(y[-1], 0) ** 2 + 0.4 * variance * (y[-1] > -1)
    theirs = arch_model(np.array(y), o=1).fit(disp="off").params
    network = fit(networks.GARCH(1, 0.1, 0.1, 0, gamma=0), heads.Gaussian(), np.array(y)).network
    assert 0 <= network.alpha + network.gamma < 1e-3
    assert_allclose(network.alpha, theirs["alpha[1]"], atol=0.02)


def test_numbers_that_were_typed_are_trained_and_defaults_are_not():
    y = 5 * ar1() + 2
    f = fit(filters.SARIMA(1.0, ar=[0.0]), heads.Gaussian(), y).network
    assert abs(f.scale - 5) < 0.3 and f.mean == 0 and type(f.scale) is float
    assert fit(f, f.head, y).network.mean == 0
    assert abs(fit(filters.SARIMA(1.0, ar=[0.0], mean=0), f.head, y).network.mean) > 0.1
    d = AutoregressiveDistribution(networks.AR([0.0]), heads.Gaussian(1.0), 400).tempered(0.5)
    assert ardist.fit(KEY, d, y, progress=False)[0].head.temperature == 0.5


def test_a_fit_that_has_not_converged_says_so():
    parts, y = (networks.AR([0.0], 0.0), heads.Gaussian(1.0)), 1e6 + 1e3 * ar1()
    with pytest.raises(RuntimeError, match=r"did not converge.*constant series"):
        fit(*parts, np.full(400, 3.0), 1)
    with pytest.warns(UserWarning, match="not converged within `max_epochs`=2"):
        fit(*parts, y, 1, max_epochs=2)
    with pytest.raises(RuntimeError, match="nats short"), warnings.catch_warnings(action="ignore"):
        fit(*parts, y, 1, optimizer=optax.adam(0.01))


@pytest.mark.parametrize(
    ("network", "before"), [(networks.AR([0.0], 0.0), 0), (networks.ARMA([0.0], [0.0], 0.0), 1)]
)
def test_a_start_from_zeros_that_would_mislead_is_refused(network, before):
    with pytest.raises(ValueError, match=r"starts from values of 0.*near 99\d"):
        fit(network, heads.Gaussian(1.0), 995 + ar1(), before)


@pytest.mark.parametrize(("level", "unit"), [(5, 1), (500, 1e9), (5e4, 1e-6)])
def test_an_intercept_beside_a_dummy_for_every_season_keeps_its_digits(level, unit):
    dummies = np.eye(4)[np.arange(400) % 4]
    y = level + dummies @ [1, 2, 0, -1] + ar1()
    network = networks.AR([0.0], 0.0, covariate_coef=np.zeros(4))
    d = AutoregressiveDistribution(
        network, heads.Gaussian(1.0), 399, prefix=unit * y[:1], covariates=dummies
    )
    fitted, _ = ardist.fit(KEY, d, unit * y[1:], progress=False)
    expected = AutoReg(y, 1, "n", exog=dummies).fit().llf - 399 * np.log(unit)
    rounding = 2e-6 * level  # of the score itself, in float32
    assert_allclose(fitted.log_prob(unit * y[1:]), expected, atol=0.02 + rounding)
    assert fitted.network.covariate_coef[-1] == 0
    assert abs(fitted.network.intercept) < 2 * unit * level
