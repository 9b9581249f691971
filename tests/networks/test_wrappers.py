"""Tests the networks that are built from a user's own functions."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from ardist import AutoregressiveDistribution, heads, networks


def simulate_limit_cycle(steps, seed):
    x = [1.0, 0.95]
    for noise in np.random.default_rng(seed).normal(0, 0.02, steps - 2):
        x.append(1.9 * x[-1] - 0.95 * x[-2] + 0.15 * (x[-1] - x[-1] ** 3) + noise)
    return np.array(x)


@pytest.mark.parametrize(
    ("coef", "rmse", "loss"),
    [([1.858, -0.864, 0], 0.0312, -2.048), ([2.046, -0.947, -0.148], 0.02, -2.491)],
)
def test_window_scores_the_limit_cycle(coef, rmse, loss):
    x = simulate_limit_cycle(20_000, 0)
    network = networks.Window(lambda w: jnp.array(coef) @ jnp.append(w, w[0] ** 3), 2)
    d = AutoregressiveDistribution(network, heads.Gaussian(rmse), len(x) - 2, prefix=x[:2])
    assert_allclose(np.sqrt(np.mean((d.conditionals(x[2:]).mean - x[2:]) ** 2)), rmse, rtol=0.1)
    assert_allclose(-d.step_log_probs(x[2:]).mean(), loss, atol=0.1)


def test_recurrent_carries_its_state_into_a_forecast(key):
    garch = networks.Recurrent(
        lambda variance: (0, jnp.log(variance) / 2), lambda v, x: 0.1 + 0.2 * x**2 + 0.7 * v, 1
    )
    d = AutoregressiveDistribution(garch, heads.Gaussian(), 3)
    assert_allclose(d.log_prob([1, -2, 0.5]), -5.5699424, rtol=1e-6)
    draws = d.forecast([1, -2, 0.5], 3).sample(key, (400_000,))
    assert_allclose((draws**2).mean(0), [1.27, 1.243, 1.2187], atol=0.01)


def test_recurrent_refuses_a_state_that_changes_shape():
    with pytest.raises(ValueError, match=r"shapes of `state`, \(\), but returned \(2,\)"):
        networks.Recurrent(jnp.sum, lambda state, x: jnp.ones(2), 0.0)(jnp.ones(3))


def test_shifted_and_transformed():
    assert_allclose(networks.Shifted(jnp.cumsum, 10)(jnp.array([1, 2, 3])), [10, 11, 13])
    network = networks.Transformed(networks.AR([[1.0], [2.0]]), jnp.square)
    d = AutoregressiveDistribution(network, heads.Gaussian(1.0), 2)
    assert_allclose(d.conditionals([3, 0]).mean, [[0, 9], [0, 18]])
