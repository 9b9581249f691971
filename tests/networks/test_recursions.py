"""Tests StationaryAR, VAR, ARMA and GARCH against statsmodels, `arch` and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from arch import arch_model
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import signal, stats
from statsmodels.tsa.api import ARIMA, VAR
from statsmodels.tsa.arima_process import arma_pacf

from ardist import AutoregressiveDistribution, heads, networks

SERIES = np.random.default_rng(0).standard_t(5, 80)


@pytest.mark.parametrize("steps", [2, 80])
def test_stationary_ar_equals_statsmodels(steps, x64):
    coef, y = np.array([0.9, -0.5, 0.2]), SERIES[:steps]
    network = networks.StationaryAR(arma_pacf(np.r_[1, -coef], [1], 4)[1:], 0.7, 0.3)
    expected = ARIMA(y, order=(3, 0, 0)).loglikeobs(np.r_[0.3, coef, 0.49])
    d = AutoregressiveDistribution(network, heads.Gaussian(), steps)
    assert_allclose(d.step_log_probs(y), expected, rtol=1e-9)
    assert_allclose(d.log_prob(y), expected.sum(), rtol=1e-9)


def test_var_equals_statsmodels(x64):
    y = np.random.default_rng(0).normal(size=(60, 3)).cumsum(0)
    fitted = VAR(y).fit(2)
    head = heads.MultivariateGaussian(3, np.linalg.cholesky(fitted.sigma_u_mle))
    network = networks.VAR(fitted.coefs, fitted.intercept)
    d = AutoregressiveDistribution(network, head, (58, 3), prefix=y[:2])
    assert_allclose(d.log_prob(y[2:]), fitted.llf, rtol=1e-10)
    assert_allclose(d.conditionals(y[2:]).mean, fitted.fittedvalues, rtol=1e-9)


def normal_var(coef, intercept, factor, steps, **arguments):
    head = heads.MultivariateGaussian(len(factor), factor)
    network = networks.VAR(coef, intercept)
    return AutoregressiveDistribution(network, head, (steps, len(factor)), **arguments)


def var_by_scipy(coef, intercept, factor, y):
    """Returns the log density of each row of `y` under a VAR that starts from zeros."""
    rows = np.vstack([np.zeros((len(coef), len(factor))), y])
    means = [
        intercept + sum(matrix @ rows[t - 1 - k] for k, matrix in enumerate(coef))
        for t in range(len(coef), len(rows))
    ]
    errors = y - np.reshape(means, (len(y), -1))
    return stats.multivariate_normal(cov=factor @ factor.T).logpdf(errors)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "lags"), [(1, 1), (2, 0), (3, 14), (7, 2)])
def test_a_ragged_var_of_any_size_equals_scipy_with_the_gradient_of_its_steps(size, lags, x64):
    rng = np.random.default_rng(0)
    factor = np.tril(rng.normal(size=(size, size)), -1) + np.diag(rng.uniform(0.5, 2, size))
    parameters = rng.normal(size=(lags, size, size)) / 4, 0.3, factor
    prefix, y = rng.normal(size=(3, 2, size)), rng.normal(size=(3, 9, size))
    prefix_lengths, lengths, expected = [2, 0, 1], [9, 4, 0], []
    for series_prefix, series, start, end in zip(prefix, y, prefix_lengths, lengths):
        series_prefix[start:], series[end:] = np.nan, np.nan
        rows = np.vstack([series_prefix[:start], series[:end]])
        expected.append(np.atleast_1d(var_by_scipy(*parameters, rows))[start:].sum())

    def build(parameters):
        return normal_var(
            *parameters, 9, prefix=prefix, prefix_lengths=prefix_lengths, lengths=lengths
        )

    def gradients(method):
        total = lambda parameters, y: getattr(build(parameters), method)(y).sum()  # noqa: E731
        return ravel_pytree(jax.jit(jax.grad(total, (0, 1)))(parameters, y))[0]

    assert_allclose(build(parameters).log_prob(y), expected, rtol=1e-10)
    by_steps = gradients("step_log_probs")
    assert_allclose(gradients("log_prob"), by_steps, rtol=1e-8, atol=1e-10, equal_nan=False)


def test_a_random_walk_far_from_zero_keeps_its_digits_in_float32():
    factor = np.float32([[1, 0], [0.9, 0.3]])
    walk = (np.random.default_rng(0).normal(size=(500, 2)) @ factor.T).cumsum(0)
    y = np.float32(1e4 + walk)
    expected = var_by_scipy(np.eye(2)[None], 0, np.float64(factor), np.float64(y))[1:].sum()
    d = normal_var(np.eye(2)[None], 0.0, factor, 499, prefix=y[:1])
    assert_allclose(d.log_prob(y[1:]), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("ar", "ma"), [([0.5, -0.2], [0.4, 0.3]), ([], [0.7]), ([0.5], [])])
def test_arma_errors_equal_a_linear_filter(ar, ma, x64):
    errors = signal.lfilter(np.r_[1, -np.array(ar)], np.r_[1, ma], SERIES)
    errors -= signal.lfilter([1], np.r_[1, ma], np.full(80, 0.3))
    d = AutoregressiveDistribution(networks.ARMA(ar, ma, 0.3), heads.Gaussian(2.0), 80)
    assert_allclose(d.step_log_probs(SERIES), stats.norm(0, 2).logpdf(errors), rtol=1e-10)


@pytest.mark.slow(after=2)
@pytest.mark.parametrize(
    ("alpha", "beta"), [([0.2], [0.7]), ([0.1, 0.2], [0.3, 0.2, 0.1]), ([0.5], [])]
)
@pytest.mark.parametrize("df", [None, 6.0])
def test_garch_equals_arch(alpha, beta, df, x64):
    model = arch_model(SERIES, p=len(alpha), q=len(beta), dist="t" if df else "normal")
    # arch starts as ardist does if its backcast is the unconditional variance.
    start = 0.1 / (1 - sum(alpha) - sum(beta))
    model.volatility.backcast = lambda _: start
    parameters = [0.3, 0.1, *alpha, *beta]
    if df:
        parameters.append(df)
    expected = model.fix(parameters).loglikelihood
    head = heads.StudentT(df, standardized=True) if df else heads.Gaussian()
    d = AutoregressiveDistribution(networks.GARCH(0.1, alpha, beta, 0.3), head, 80)
    assert_allclose([d.log_prob(SERIES), d.step_log_probs(SERIES).sum()], expected, rtol=1e-10)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize(
    "head",
    [heads.StudentT([0.5, 5]), heads.StudentT(1e9, standardized=True), heads.StudentT(scale=2)],
)
def test_garch_under_any_t_is_scipys_t_at_each_step(head):
    network = networks.GARCH(0.1, 0.2, 0.7, 0.3)
    d = AutoregressiveDistribution(network, head, 70, prefix=SERIES[:10], lengths=60)
    steps = d.conditionals(SERIES[10:])
    terms = stats.t.logpdf(SERIES[10:], *np.float64([steps.df, steps.loc, steps.scale]))
    assert_allclose(d.log_prob(SERIES[10:]), terms[..., :60].sum(-1), rtol=1e-5)


def test_garch_carries_its_state_into_a_forecast(key):
    network, y = networks.GARCH(0.1, 0.2, 0.7, initial_variance=1), [1, -2, 0.5]
    d = AutoregressiveDistribution(network, heads.Gaussian(), 3)
    assert_allclose(d.log_prob(y), -5.5699424, rtol=1e-6)
    squares = d.forecast(y, 3).sample(key, (400_000,)) ** 2
    assert_allclose(squares.mean(0), [1.27, 1.243, 1.2187], rtol=0.008)


def test_a_subclass_of_garch_is_not_bypassed():
    class Doubled(networks.GARCH):
        def __call__(self, x):
            return 2 * super().__call__(x)

    d = AutoregressiveDistribution(Doubled(0.1, 0.2, 0.3), heads.Gaussian(), 80)
    assert_allclose(d.log_prob(SERIES), d.step_log_probs(SERIES).sum(), rtol=1e-5)


BATCHED = {
    "AR": lambda p: (networks.AR(jnp.stack([p, -p / 2], -1), p), heads.StudentT(3 + p, 1 + p)),
    "StationaryAR": lambda p: (networks.StationaryAR(p[..., None], 1 + p, p), heads.Gaussian()),
    "ARMA": lambda p: (networks.ARMA(p[..., None], [0.3], p), heads.Gaussian(1 + p)),
    "GARCH": lambda p: (networks.GARCH(p, p[..., None], [0.3], p), heads.Gaussian()),
    "counts": lambda p: (
        networks.Transformed(networks.AR(p[..., None]), jnp.log1p),
        heads.NegativeBinomial(p),
    ),
    "VAR": lambda p: (
        networks.VAR(p[..., None, None, None] * np.tri(3)),
        heads.MultivariateGaussian(3, p[..., None, None] * np.tri(3)),
    ),
}


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("name", BATCHED)
def test_batched_parameters_give_one_series_each_with_right_gradients(name, x64):
    shape = (3, 3) if name == "VAR" else (3,)
    y, p = np.random.default_rng(0).poisson(2, (3, *shape)), jnp.array([0.2, 0.4, 0.6])

    @jax.jit
    def log_prob(p, y):
        return AutoregressiveDistribution(*BATCHED[name](p), shape).log_prob(y)

    assert_allclose(log_prob(p, y), [log_prob(*pair) for pair in zip(p, y)], rtol=1e-10)
    differences = (log_prob(p + 1e-6, y) - log_prob(p - 1e-6, y)) / 2e-6
    assert_allclose(jax.jit(jax.grad(lambda p: log_prob(p, y).sum()))(p), differences, rtol=1e-6)


def test_seasonal_lags_cost_only_the_lags_used():
    def flops(lags):
        d = AutoregressiveDistribution(networks.AR(np.ones(4), lags=lags), heads.Gaussian(1.0), 999)
        return jax.jit(d.log_prob).lower(np.ones(999)).cost_analysis()["flops"]

    assert flops([1, 2, 24, 168]) <= flops([1, 2, 3, 4])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: networks.GARCH(0.1, 0.5, 0.5), "sum to 1 .*`initial_variance=`"),
        (lambda: networks.GARCH(0.1, -0.1, 0.5), "`alpha` of GARCH"),
        (lambda: networks.StationaryAR([1.0], 1.0), "`pacf` of StationaryAR"),
        (lambda: networks.VAR(np.eye(2)), r"coef\[None\]"),
        (lambda: networks.VAR(np.eye(2)[None], np.ones(3)), r"got \(1, 2, 2\) and \(3,\)"),
        (lambda: heads.StudentT(2.0, standardized=True), "`df` of StudentT"),
        (lambda: heads.MultivariateGaussian(2, np.ones((2, 2))), "`scale_tril`"),
    ],
)
def test_bad_parameters(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_traced_garch_with_no_unconditional_variance_is_nan():
    def log_prob(beta):
        network = networks.GARCH(0.1, 0.5, beta)
        return AutoregressiveDistribution(network, heads.Gaussian(), 80).log_prob(SERIES)

    assert np.isnan(jax.jit(log_prob)(0.5))


def test_draws_of_garch_hold_back_the_rows_that_its_density_does(key):
    network = networks.GARCH(0.1, 0.5, 0.3, initial_variance=4.0, hold_back=2)
    x = np.asarray(AutoregressiveDistribution(network, heads.Gaussian(), 4).sample(key))
    variances = np.array([4, 4, 4, 0.1 + 0.5 * x[2] ** 2 + 0.3 * 4])
    assert_allclose(x, np.sqrt(variances) * jax.random.normal(key, (4,)), rtol=1e-5)


def test_a_variance_that_overflows_is_refused():
    d = AutoregressiveDistribution(networks.GARCH(0.1, 0.2, 0.7), heads.StudentT(4.0), 2)
    with pytest.raises(ValueError, match="The network overflows"):
        d.log_prob([1e25, 0])
