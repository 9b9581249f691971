"""Tests linear networks with many lags or many steps, against statsmodels and SciPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from statsmodels.tsa.ar_model import AutoReg

from ardist import AutoregressiveDistribution, heads, networks

RNG = np.random.default_rng(0)


def test_ar_with_seasonal_lags_and_covariates_equals_statsmodels(x64):
    y, exog = RNG.normal(size=80), RNG.normal(size=(80, 2))
    fitted = AutoReg(y, [1, 2, 7], exog=exog).fit()
    intercept, coef, slopes = np.split(fitted.params, [1, 4])
    network = networks.AR(coef, intercept[0], lags=[1, 2, 7], covariate_coef=slopes)
    head = heads.Gaussian(fitted.sigma2**0.5)
    d = AutoregressiveDistribution(network, head, 73, prefix=y[:7], covariates=exog)
    assert_allclose(d.log_prob(y[7:]), fitted.llf, rtol=1e-10)


@pytest.mark.parametrize("before", [0, 9])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_many_lags_give_the_values_and_gradients_of_their_matrix(before, batch):
    lags, y = [*range(20, 0, -1), 29, 30, 365], RNG.normal(size=30)
    coef = RNG.normal(size=(*batch, len(lags))) / 5
    shifts = np.stack([np.eye(30, k=-lag) for lag in lags])
    to_errors = (np.eye(30) - np.tensordot(coef, shifts, 1))[..., before:, :]
    errors = to_errors @ y - 0.3

    def log_prob(y):
        network, head = networks.AR(coef, 0.3, lags=lags), heads.Gaussian(1.0)
        d = AutoregressiveDistribution(network, head, 30 - before, prefix=y[:before])
        return d.log_prob(y[before:]).sum()

    value, gradient = jax.value_and_grad(log_prob)(y)
    assert_allclose(value, -(errors**2 + np.log(2 * np.pi)).sum() / 2, rtol=1e-5)
    assert_allclose(gradient, -errors.ravel() @ to_errors.reshape(-1, 30), atol=1e-4)


def test_the_program_does_not_grow_with_the_lags():
    def count_operations(lags):
        network = networks.AR(np.ones(lags))
        return str(jax.make_jaxpr(lambda x: network(x))(np.ones(500))).count(" = ")

    assert count_operations(400) == count_operations(20)


def test_a_million_steps_keep_their_accuracy_in_float32():
    y = RNG.normal(size=1_000_000).astype(np.float32)
    errors = y - 0.5 * np.r_[0, y[:-1]].astype(float)
    d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), len(y))
    assert_allclose(d.log_prob(y), -(errors**2 + np.log(2 * np.pi)).sum() / 2, rtol=1e-6)


@pytest.mark.slow
def test_a_network_with_a_hundred_recursive_lags_can_be_called_by_itself():
    y, coef = RNG.normal(size=150), RNG.uniform(size=100) / 200
    errors = lfilter([1, -0.5], np.r_[1, coef], y)
    assert_allclose(networks.ARMA([0.5], coef)(y), y - errors, atol=1e-5)

    variances = [2.0] * 100
    for value in y[:-1]:
        variances.append(1 + 0.1 * value**2 + coef[::-1] @ variances[-100:])
    garch = networks.GARCH(1.0, [0.1], coef, initial_variance=2.0)
    assert_allclose(np.exp(2 * garch(y)[:, 1]), variances[99:], rtol=1e-5)


@pytest.mark.parametrize("count", [2, 100])
def test_lags_may_be_a_jax_array_under_jit(count):
    y, coef = RNG.normal(size=150), RNG.normal(size=count) / count
    lags = jax.numpy.arange(1, count + 1)
    means = jax.jit(lambda coef, y: networks.AR(coef, lags=lags)(y))(coef, y)
    assert_allclose(means, lfilter(np.r_[0, coef], 1, y), atol=1e-5)
