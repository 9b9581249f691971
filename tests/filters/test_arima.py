"""The filter of the differenced series, against the Kalman filter."""

import itertools
import re
from functools import partial

import jax
import numpy as np
import numpyro
import pytest
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density

from ardist import AutoregressiveDistribution, TimeSeries, observe
from ardist.filters import SARIMA, Seasonal, Structural, Trend
from tests.catalog import release_except
from tests.filters.models import AIRLINE, airline, by_kalman, log_prob, of_series, with_gaps

NOISE = np.random.default_rng(0).normal(size=3100)
# From five parameters to a model, the size of its prefix, and its length.
MODELS = {
    "damped trend and season": (
        lambda p: Structural(p[0], a=Trend(p[1], p[2], damping=p[3]), b=Seasonal(4, p[4])),
        5,
        60,
    ),
    "damped trend": (lambda p: Trend(p[0], p[1], damping=p[2]), 2, 60),
    "level and AR": (
        lambda p: Structural(p[0], a=Trend(p[1]), b=SARIMA(p[2], ar=p[3], mean=p[4])),
        3,
        60,
    ),
    "drift and season": (
        lambda p: Structural(p[0], a=SARIMA(p[1], ma=p[2], d=1, mean=p[3]), b=Seasonal(3, p[4])),
        3,
        60,
    ),
    "a fixed line and season, at the longest": (
        lambda p: Structural(p[0], a=Trend(0.0, 0.0), b=Seasonal(12, 0.0)),
        13,
        3100,
    ),
}


def runs_kalman(fn, *args):
    """Only the Kalman filter has a loop that carries a covariance of 13 states or more."""
    loops = re.findall(r"stablehlo\.while.*", jax.jit(fn).lower(*args).as_text())
    return any(re.search(r"[<x](1[3-9]|2\d)x\1xf64>", loop) for loop in loops)


def both_routes(build, point, y, before):
    """Pairs of the gradient, the terms, and the means and the variances of the conditionals."""

    def results(d):
        terms, conditionals = d.step_log_probs(y[before:]), d.conditionals(y[before:])
        return d.log_prob(y[before:]), (terms, conditionals.mean, conditionals.variance)

    fast = jax.grad(lambda p: results(of_series(build(p), y, before)), has_aux=True)
    plain = jax.grad(lambda p: by_kalman(results, of_series(build(p), y, before)), has_aux=True)
    return zip(*(jax.tree.leaves(jax.jit(route)(point)) for route in (fast, plain)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", release_except(["damped trend and season", "level and AR"], MODELS)
)
def test_terms_and_gradients_are_the_kalman_filters(name, x64):
    (build, before, rows), point = MODELS[name], np.array([0.9, 0.3, 0.2, 0.7, 0.1])
    y = NOISE[:rows] + np.arange(rows) / 10

    assert build(point).as_arima().is_accurate(y)
    for fast, plain in both_routes(build, point, y, before):
        assert_allclose(fast, plain, rtol=1e-4, atol=1e-4 if rows > 100 else 1e-9)


def sarima(p):
    seasonal = {"seasonal_ma": -p[3], "seasonal_d": 1, "period": 12}
    return SARIMA(p[0], ar=p[1], ma=p[2], d=1, mean=p[4], **seasonal)


def damped(p):
    return Structural(p[0], a=Trend(p[1], p[2], damping=p[3]), b=Seasonal(12, p[4]))


GAPS = {
    "the first step, a run and the last step": [26, 40, 41, 42, 69],
    "among the rows that the differences use up": [0, 1, 5, 30],
    "at both ends of the prefix": [12, 13, 25, 26],
    "a season apart in the prefix": [2, 13, 50],
}
GAP_CASES = list(itertools.product([sarima, damped], GAPS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "gaps"), release_except(list(zip([sarima, damped] * 2, GAPS)), GAP_CASES)
)
def test_gaps_as_regressors_give_the_kalman_filters_results(build, gaps, x64):
    y = with_gaps(1000 + NOISE[:70] + np.arange(70) / 10, *GAPS[gaps])
    point = np.array([0.9, 0.3, 0.2, 0.7, 0.1])
    assert not runs_kalman(lambda p: log_prob(build(p), y, 26), point)
    for fast, plain in both_routes(build, point, y, 26):
        assert_allclose(fast, plain, rtol=1e-7, atol=1e-7, equal_nan=False)


def test_a_prefix_that_never_shows_a_season_is_refused_and_has_no_density():
    y = with_gaps(AIRLINE, 2, 14)
    with pytest.raises(ValueError, match="needs 27 values"):
        log_prob(airline(), y, 26)
    assert not np.isfinite(jax.jit(lambda scale: log_prob(airline(scale), y, 26))(0.04))


@pytest.mark.slow
def test_a_ragged_panel_with_gaps_scores_each_series_as_if_alone():
    """The padding is longer than the bound on the gaps."""
    series = [with_gaps(AIRLINE[:30], 20), with_gaps(AIRLINE[:60], 14, 15, 40), AIRLINE[:45]]
    panel = TimeSeries(
        np.stack([np.pad(y, (0, 60 - len(y)), constant_values=np.nan) for y in series]),
        condition_on=13,
    )

    def score(scale, data):
        return AutoregressiveDistribution(airline(scale), data=data).log_prob(data).sum()

    def alone(scale):
        return sum(
            by_kalman(lambda d, y=y: d.log_prob(y[13:]), of_series(airline(scale), y, 13))
            for y in series
        )

    expected = jax.value_and_grad(alone)(0.04)
    assert_allclose(jax.jit(jax.value_and_grad(score))(0.04, panel), expected, rtol=1e-4)
    scales = AutoregressiveDistribution(airline(), data=panel).conditionals(panel).scale
    assert np.isfinite(scales).all()


@pytest.mark.parametrize("gaps", [[], [30, 70], [3, 30]], ids=["none", "steps", "prefix"])
@pytest.mark.parametrize("site", ["observe", "obs"])
def test_a_traced_time_series_needs_no_kalman_filter(gaps, site):
    y = AIRLINE.copy()
    y[gaps] = np.nan
    data = TimeSeries(y, condition_on=26)

    def model(data):
        d = AutoregressiveDistribution(airline(), data=data)
        return observe("y", d, data) if site == "observe" else numpyro.sample("y", d, obs=data)

    def density(data):
        return log_density(model, (data,), {}, {})[0]

    assert not runs_kalman(density, data)
    plain = partial(by_kalman, lambda d: d.log_prob(y[26:]), of_series(airline(), y, 26))
    assert runs_kalman(plain)
    assert_allclose(jax.jit(density)(data), plain(), rtol=1e-4)


def test_it_is_not_used_where_it_would_be_wrong():
    line = Structural(1.0, a=Trend(0.0, 0.0)).as_arima()
    assert not line.is_accurate(np.zeros(10_000)) and not line.is_accurate(np.zeros(50, np.float32))
    for other in Trend(1.0), Seasonal(12, 1.0, harmonics=2), Seasonal(4, 1.0, initial_scale=1.0):
        assert Structural(1.0, a=Trend(1.0), b=other).as_arima() is None
    assert Structural(1.0, a=Seasonal(4, 1.0), b=Seasonal(6, 1.0)).as_arima() is None
