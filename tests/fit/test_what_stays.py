"""`fit` moves no buffer and no unidentified parameter, and returns no network that leaks."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.api import OLS

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks

RNG = np.random.default_rng(0)
NOISE, PRICE = RNG.normal(size=(300, 4)), RNG.normal(size=200)
Y = 50 + 2 * PRICE + RNG.normal(size=200)


def fitted(d, x, **options):
    return ardist.fit(jax.random.key(0), d, x, progress=False, **options)[0]


class MaskedPerceptron(eqx.Module):
    inner: jax.Array
    inner_mask: jax.Array
    outer: jax.Array
    outer_mask: jax.Array

    def __call__(self, x):
        hidden = jnp.tanh((self.inner * self.inner_mask) @ x)
        return ((self.outer * self.outer_mask) @ hidden).reshape(4, 2)


def made(mask_dtype):
    degrees, steps = np.arange(24) % 3, np.arange(4)
    masks = degrees[:, None] >= steps, steps.repeat(2)[:, None] > degrees
    inner, outer = jnp.split(jnp.array(np.random.default_rng(0).normal(0, 0.1, (24, 12))), [4], 1)
    masks = [jnp.array(mask, mask_dtype) for mask in masks]
    network = MaskedPerceptron(inner, masks[0], outer.T, masks[1])
    return AutoregressiveDistribution(network, heads.Gaussian(), 4)


@pytest.mark.slow
def test_masks_that_training_would_open_are_named():
    with pytest.raises(ValueError, match=r"\['network.inner_mask', 'network.outer_mask'\]"):
        fitted(made(float), NOISE, max_epochs=30, validation=0)
    d = fitted(made(bool), NOISE, max_epochs=30, validation=0)
    assert d.check(jax.random.key(0))["causality"].passed


@pytest.mark.parametrize(
    "network",
    [lambda x: x / 2, networks.Reordered(networks.AR([0.5]), [3, 2, 1, 0])],
    ids=["a function", "a wrong order"],
)
def test_a_network_that_leaks_from_the_start_is_refused(network):
    order = getattr(network, "order", None)
    with pytest.raises(ValueError, match="not causal"):
        fitted(AutoregressiveDistribution(network, heads.Gaussian(1.0), 4, order=order), NOISE)


class WithBuffer(eqx.Module):
    mlp: eqx.nn.MLP
    sd: jax.Array

    def __call__(self, x):
        return jax.vmap(self.mlp)(jnp.pad(x, (1, 0))[:-1, None] / jax.lax.stop_gradient(self.sd))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [None, optax.adamw(0.01, weight_decay=1.0)])
def test_no_weight_decay_reaches_a_buffer(optimizer, key):
    network = WithBuffer(eqx.nn.MLP(1, 2, 16, 2, key=key), jnp.full((1, 1), 2.0))
    d = AutoregressiveDistribution(network, heads.Gaussian(), 4)
    found = fitted(d, 2 * NOISE, max_epochs=5, optimizer=optimizer).network
    assert found.sd == 2 and (found.mlp.layers[0].weight != network.mlp.layers[0].weight).all()


def regression(network, columns, y=Y, **options):
    covariates = np.stack(np.broadcast_arrays(*columns), -1)
    head = None if isinstance(network, filters.SARIMA | filters.Structural) else heads.Gaussian(1.0)
    inputs = {"prefix": y[..., :1], "covariates": covariates}
    d = AutoregressiveDistribution(network, head, y.shape[-1] - 1, **inputs)
    return fitted(d, y[..., 1:], **options).network


LEAST_SQUARES = OLS(Y[1:], np.c_[np.ones(199), Y[:-1], PRICE[1:]]).fit().params


@pytest.mark.slow(after=1)
@pytest.mark.parametrize(("constant", "start"), [(10, 0), (10, 0.5), (0, 0.5), (1e-6, 0), (1e6, 0)])
def test_the_coefficient_of_a_constant_covariate_keeps_its_start(constant, start):
    found = regression(networks.AR([0.0], 0.0, covariate_coef=[start, 0]), [constant, PRICE])
    assert found.covariate_coef[0] == start
    estimates = found.intercept + constant * start, found.coef[0], found.covariate_coef[1]
    assert_allclose(estimates, LEAST_SQUARES, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_so_it_does_under_an_optimiser_of_the_users():
    network = networks.AR([0.0], 0.0, covariate_coef=[0.5, 0])
    found = regression(network, [10, PRICE], Y - 45, optimizer=optax.lbfgs(), batch_size=200)
    assert found.covariate_coef[0] == 0.5 and abs(found.covariate_coef[1] - 2) < 0.2


@pytest.mark.slow
def test_of_collinear_covariates_the_last_keeps_its_start():
    other = np.random.default_rng(1).normal(size=200)
    network = networks.AR([0.0], 0.0, covariate_coef=[0, 0, 0.25])
    found = regression(network, [PRICE, other, PRICE + other]).covariate_coef
    expected = OLS(Y[1:], np.c_[np.ones(199), Y[:-1], PRICE[1:], other[1:]]).fit().params[2:]
    assert_allclose(found, [*expected - 0.25, 0.25], atol=1e-3)


@pytest.mark.slow
def test_covariates_that_are_only_nearly_collinear_are_both_fitted():
    years = 2020 + np.arange(200) / 40
    y = (years - 2022) ** 2 + np.random.default_rng(1).normal(size=200)
    found = regression(networks.AR([], 0.0, covariate_coef=[0, 0]), [years, years**2], y)
    assert abs(found.covariate_coef[1] - 1) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize(
    "network",
    [
        filters.SARIMA(1.0, ma=0.0, d=1, covariate_coef=[0.5, 0]),
        filters.SARIMA(1.0, ar=0.0, mean=0.0, covariate_coef=[0.5, 0]),
        filters.Structural(1.0, level=filters.Trend(0.1), covariate_coef=[0.5, 0]),
    ],
)
def test_so_it_does_beside_a_mean_or_a_diffuse_level(network):
    found = regression(network, [10.1, PRICE]).covariate_coef
    assert found[0] == 0.5 and abs(found[1] - 2) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [True, False])
def test_in_a_panel_only_what_is_not_identified_stays(is_shared):
    """Each series has an intercept and one size, except the last, if it has its own coefficient."""
    sizes = np.array([[2.0], [5], [3]]) + np.outer([0, 0, not is_shared], PRICE)
    y = 3 * sizes + np.random.default_rng(1).normal(size=(3, 200))
    start = np.full((1,) if is_shared else (3, 1), 0.5)
    found = regression(networks.AR([], np.zeros(3), covariate_coef=start), [sizes], y)
    assert_array_equal(found.covariate_coef[:2], start[:2])
    assert_allclose((found.intercept + sizes[:, 0] / 2)[:2], y[:2, 1:].mean(1), rtol=1e-4)
    assert is_shared or abs(found.covariate_coef[2, 0] - 3) < 0.2
