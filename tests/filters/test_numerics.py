"""Gradients, float32, and the fast path against the plain filter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

from ardist import filters, heads, networks
from tests.catalog import release_except
from tests.filters.models import by_kalman, log_prob, of_series, with_gaps

WALK = np.random.default_rng(0).normal(size=40).cumsum()
GAPPY = with_gaps(WALK, 0, 3, slice(20, 26), 39)
PAIRS = with_gaps(np.c_[WALK, WALK[::-1]].ravel(), 4, 5, 11, 30).reshape(-1, 2)


def structural(p):
    parts = {"trend": filters.Trend(p[1], p[2], damping=0.9), "season": filters.Seasonal(4, p[3])}
    return filters.Structural(p[0], **parts)


def vector(p):
    noise = jnp.outer(p[2:], p[2:])
    return filters.StateSpace(
        jnp.diag(p[:2]), [[1, 0], [1, 1]], noise, np.eye(2), state_intercept=0.01
    )


def hidden_markov(p):
    regimes = [(networks.AR([], mean), heads.Gaussian(3.0)) for mean in p[:2]]
    return filters.Switching(jnp.array([[1 - p[2], p[2]], [0, 1]]), regimes, initial=[1, 0])


POINTS = {
    "no noise of its own": (structural, [0, 0.5, 0.1, 0.2], GAPPY, 9),
    "a fixed trend and season": (structural, [1, 0, 0, 0], GAPPY, 9),
    "only the slope moves": (structural, [0, 0, 0.5, 0], GAPPY, 9),
    "near a unit root": (
        lambda p: filters.SARIMA(p[0], ar=p[1], ma=p[2]),
        [1, 0.999, 0.3],
        GAPPY,
        0,
    ),
    "an MA on its unit root": (lambda p: filters.SARIMA(p[0], ma=p[1], d=1), [1, -1], WALK, 1),
    "vectors with one shock": (vector, [0.999, -0.5, 1, 0], PAIRS, 0),
    "a regime that is never left": (hidden_markov, [0, -5, 0.1], GAPPY, 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", POINTS)
def test_the_gradient_is_right_at_the_edges(name):
    build, point, y, before = POINTS[name]
    score = jax.jit(jax.value_and_grad(lambda p: log_prob(build(p), y, before)))
    point = np.array(point, float)
    with jax.enable_x64():
        steps = 1e-6 * np.eye(len(point))
        slopes = [float(score(point + step)[0] - score(point - step)[0]) / 2e-6 for step in steps]
        value, gradient = jax.device_get(score(point))
    assert_allclose(gradient, slopes, rtol=1e-5, atol=1e-5, equal_nan=False)
    assert_allclose(score(point)[0], value, rtol=2e-4)
    assert_allclose(score(point)[1], gradient, rtol=0.01, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "terms",
    [
        {"ar": [0.5, -0.2], "ma": [0.4, 0.3], "mean": np.array(0.5)},
        {"ma": -0.4, "d": 2, "seasonal_ma": -0.6, "seasonal_d": 1, "period": 4},
        {"ar": 0.3, "d": 1, "seasonal_ar": [0.5, 0.2], "period": 3, "mean": np.array(0.2)},
        {"seasonal_d": 1, "period": 2},
    ],
)
def test_differencing_first_equals_the_plain_filter(terms, x64):
    def slopes(d):
        return jax.value_and_grad(lambda n: d.replace(network=n).log_prob(WALK[7:]))(d.network)

    @jax.jit
    def compute(network):
        d = of_series(network, WALK, 7)
        return slopes(d), by_kalman(slopes, d)

    fast, plain = (ravel_pytree(r)[0] for r in compute(filters.SARIMA(np.array(0.8), **terms)))
    assert_allclose(fast, plain, rtol=1e-8, atol=1e-9, equal_nan=False)


LONG = {
    "fixed seasons": (lambda: structural([1.0, 0.1, 0.0, 0.0]), 5),
    "no noise at all but a level's": (lambda: structural([0.0, 1.0, 0.0, 0.0]), 5),
    "a fixed line": (lambda: filters.Structural(1.0, line=filters.Trend(0.0, 0.0)), 2),
    "harmonics": (lambda: filters.Structural(1.0, s=filters.Seasonal(7.5, 0.01, harmonics=2)), 8),
    "SARIMA": (lambda: filters.SARIMA(1.0, ar=0.9, ma=-0.99, d=1, seasonal_ma=-0.9, period=4), 1),
    "MA": (lambda: filters.SARIMA(1.0, ma=-0.999, d=1), 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", release_except(["fixed seasons", "SARIMA"], LONG))
def test_100_000_steps_keep_their_variances_in_float32(name):
    (build, before), y = LONG[name], np.random.default_rng(0).normal(size=100_000)
    scales = lambda: np.asarray(of_series(build(), y, before).conditionals(y[before:]).scale)  # noqa: E731
    with jax.enable_x64():
        expected = scales()
    assert_allclose(scales(), expected, rtol=1e-3, equal_nan=False)


@pytest.mark.slow
def test_a_slow_season_is_accurate_in_float32_or_says_how_long_a_prefix_it_needs():
    def model(before):
        season = filters.Seasonal(52.18, 0.01, harmonics=3)
        network = filters.Structural(0.3, trend=filters.Trend(0.1, 0.001), season=season)
        return of_series(network, y, before)

    y = 300 + 3 * np.sin(np.arange(400) / 8.3) + np.random.default_rng(0).normal(0, 0.3, 400)
    with pytest.raises(
        ValueError, match=r"needs \d+ values, but has 8.*differ too little"
    ) as error:
        model(8)
    needed = int(str(error.value).split("needs ")[1].split()[0])
    assert needed < 52
    with jax.enable_x64():
        expected = float(model(needed).log_prob(y[needed:]))
    assert abs(model(needed).log_prob(y[needed:]) - expected) < 0.02


def test_the_program_does_not_grow_with_the_steps():
    def size(steps):
        y = np.resize(GAPPY, steps)
        score = jax.grad(lambda p: log_prob(structural(p), y, 9))
        return jax.jit(score).lower(np.ones(4)).as_text().count("\n")

    assert size(10_000) <= size(100)
