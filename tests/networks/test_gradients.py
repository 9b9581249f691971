"""Tests the statistical networks' gradients against linear filters and finite differences."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats

from ardist import AutoregressiveDistribution, heads, networks

# Each builds a network and a head from three parameters `p` and a positive number.
NETWORKS_AND_HEADS = {
    "AR": lambda p, scale: (networks.AR(p[:2], p[2] * scale), heads.Gaussian(scale)),
    "ARMA(1, 1)": lambda p, scale: (networks.ARMA(p[0], p[1], p[2] * scale), heads.Gaussian(scale)),
    "MA(2)": lambda p, scale: (networks.ARMA(p[:0], p[1:]), heads.Gaussian(scale)),
    "StationaryAR": lambda p, scale: (networks.StationaryAR(p, scale), heads.Gaussian()),
    "GARCH": lambda p, scale: (networks.GARCH(scale, p[0], p[1], p[2]), heads.Gaussian()),
    "t GARCH": lambda p, scale: (networks.GARCH(p[2], p[0], p[1]), heads.StudentT(scale)),
}
ONE_SCALE = ["AR", "ARMA(1, 1)", "StationaryAR"]
POINT = np.array([0.3, 0.5, 0.2])
SERIES = np.random.default_rng(0).normal(size=(4, 9))


@pytest.mark.parametrize("name", ONE_SCALE)
def test_units_whose_squares_are_beyond_float32_only_shift_the_density(name):
    @jax.jit
    @jax.value_and_grad
    def log_prob(p, unit):
        d = AutoregressiveDistribution(*NETWORKS_AND_HEADS[name](p[:3], p[3] * unit), 9)
        return d.log_prob(SERIES[0] * unit)

    point = np.append(POINT, 1.5)
    value, gradient = log_prob(point, 1.0)
    for unit in (1e-25, 1e25):
        value_in_units, gradient_in_units = log_prob(point, unit)
        assert_allclose(value_in_units, value - 9 * np.log(unit), rtol=1e-6)
        assert_allclose(gradient_in_units, gradient, rtol=1e-4)


def test_a_vars_gradient_is_the_same_in_units_whose_squares_are_beyond_float32():
    @jax.jit
    @jax.grad
    def slopes(p, units):
        factor = units[:, None] * jnp.array([[p[0], 0], [p[1], p[2]]])
        network, head = networks.VAR(p[3] * np.eye(2)[None]), heads.MultivariateGaussian(2, factor)
        return AutoregressiveDistribution(network, head, (9, 2)).log_prob(SERIES[:2].T * units)

    point = np.array([1.5, 0.4, 0.8, 0.3])
    expected = slopes(point, np.ones(2))
    for units in ([1e-25, 1e-25], [1e25, 1e25], [1e-12, 1e12]):
        assert_allclose(slopes(point, np.array(units)), expected, rtol=1e-4, equal_nan=False)


def test_float32_weights_have_a_gradient_under_x64(x64):
    def log_prob(coef):
        d = AutoregressiveDistribution(networks.AR(coef), heads.Gaussian(2.0), 2)
        return d.log_prob(np.float32([1, 3]))

    assert_allclose(jax.grad(log_prob)(np.float32([0.5])), (3 - 0.5) / 4)


@pytest.mark.parametrize("steps", [1, 9])
def test_an_ma_of_any_length_equals_a_linear_filter(steps, x64):
    y = SERIES[0, :steps]
    expected = lambda ma: stats.norm(0, 2).logpdf(signal.lfilter([1], [1, ma], y)).sum()  # noqa: E731

    def log_prob(ma):
        network = networks.ARMA(jnp.zeros(0), ma)
        return AutoregressiveDistribution(network, heads.Gaussian(2.0), steps).log_prob(y)

    slope = (expected(-0.9 + 1e-6) - expected(-0.9 - 1e-6)) / 2e-6
    assert_allclose(jax.jit(jax.value_and_grad(log_prob))(-0.9), [expected(-0.9), slope], 1e-6)


@pytest.mark.parametrize("name", NETWORKS_AND_HEADS)
def test_the_gradient_of_one_fixed_series_equals_finite_differences(name, x64):
    y, point = SERIES[0], np.append(POINT, 1.5)

    def log_prob(p):
        return AutoregressiveDistribution(*NETWORKS_AND_HEADS[name](p[:3], p[3]), 9).log_prob(y)

    slopes = [(log_prob(point + step) - log_prob(point - step)) / 2e-6 for step in 1e-6 * np.eye(4)]
    assert_allclose(jax.jit(jax.grad(log_prob))(point), slopes, rtol=1e-6, atol=1e-8)


def test_a_half_precision_scale_costs_no_digits():
    scale, y = jnp.bfloat16(1.5), SERIES[0]
    expected = stats.norm(0, 1.5).logpdf(y).sum()
    scalar = AutoregressiveDistribution(networks.AR(0.0), heads.Gaussian(scale), 9)
    head = heads.MultivariateGaussian(1, scale.reshape(1, 1))
    vector = AutoregressiveDistribution(networks.VAR([[[0]]]), head, (9, 1))
    assert_allclose([scalar.log_prob(y), vector.log_prob(y[:, None])], expected, rtol=1e-6)


def filtered_log_prob(p, y, start, lags):
    """Computes the log density of `y[start:]` under an ARMA(`lags`, 1) with SciPy's filters."""
    ar, ma, intercept, scale = p
    residuals = signal.lfilter([1, -ar * lags], [1], y) - intercept
    return stats.norm(0, scale).logpdf(signal.lfilter([1], [1, ma], residuals)[..., start:]).sum()


def arma_log_prob(p, y, start=0, lags=1):
    network, prefix = networks.ARMA(p[:lags], p[1], p[2]), y[..., :start]
    steps = y.shape[-1] - start
    d = AutoregressiveDistribution(network, heads.Gaussian(p[3]), steps, prefix=prefix)
    return d.log_prob(y[..., start:]).sum()


def central_differences(f, point):
    return [(f(point + step) - f(point - step)) / 2e-6 for step in 1e-6 * np.eye(len(point))]


@pytest.mark.parametrize(
    ("y", "start", "lags"),
    [(SERIES[0], 0, 0), (SERIES, 2, 1)],
    ids=["MA(1)", "panel"],
)
def test_an_arma_s_gradient_is_that_of_a_linear_filter(y, start, lags, x64):
    point, exact = np.append(POINT, 1.5), partial(filtered_log_prob, y=y, start=start, lags=lags)
    value_and_gradient = jax.value_and_grad(partial(arma_log_prob, y=y, start=start, lags=lags))
    value, gradient = jax.jit(value_and_gradient)(point)
    assert_allclose(value, exact(point), rtol=1e-12)
    assert_allclose(gradient, central_differences(exact, point), rtol=1e-6, atol=1e-8)


def test_an_arma_has_gradients_for_its_values_and_in_reverse_mode_twice(x64):
    point, y = np.append(POINT, 1.5), SERIES[0]
    slopes = central_differences(lambda y: filtered_log_prob(point, y, 2, 1), y)
    assert_allclose(jax.jit(jax.grad(partial(arma_log_prob, start=2), 1))(point, y), slopes, 1e-6)
    gradient = jax.jit(jax.grad(arma_log_prob))
    mixed = central_differences(lambda y: gradient(point, y), y)
    assert_allclose(jax.jit(jax.jacrev(gradient, 1))(point, y).T, mixed, rtol=1e-6, atol=1e-8)


def test_a_long_arma_keeps_its_digits_in_float32():
    point, y = np.append(POINT, 1.5), np.random.default_rng(0).normal(size=1_000_000)
    value, _ = jax.jit(jax.value_and_grad(arma_log_prob))(point, y)
    assert_allclose(value, filtered_log_prob(point, y, 0, 1), rtol=2e-6)
