"""The filter of the differenced series, against the Kalman filter."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from ardist.filters import SARIMA, Seasonal, Structural, Trend
from tests.catalog import release_except
from tests.filters.models import of_series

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


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", release_except(["damped trend and season", "level and AR"], MODELS)
)
def test_terms_and_gradients_are_the_kalman_filters(name, x64):
    (build, before, rows), point = MODELS[name], np.array([0.9, 0.3, 0.2, 0.7, 0.1])
    y = NOISE[:rows] + np.arange(rows) / 10

    def terms(p, **flags):
        found = of_series(build(p), y, before, **flags).step_log_probs(y[before:])
        return found.sum(), found

    assert build(point).as_arima().is_accurate(y)
    slopes = jax.grad(terms, has_aux=True)
    for fast, plain in zip(slopes(point), slopes(point, observed=np.ones(rows - before, bool))):
        assert_allclose(fast, plain, rtol=1e-4, atol=1e-4 if rows > 100 else 1e-9)


def test_it_is_not_used_where_it_would_be_wrong():
    line = Structural(1.0, a=Trend(0.0, 0.0)).as_arima()
    assert not line.is_accurate(np.zeros(10_000)) and not line.is_accurate(np.zeros(50, np.float32))
    for other in Trend(1.0), Seasonal(12, 1.0, harmonics=2), Seasonal(4, 1.0, initial_scale=1.0):
        assert Structural(1.0, a=Trend(1.0), b=other).as_arima() is None
    assert Structural(1.0, a=Seasonal(4, 1.0), b=Seasonal(6, 1.0)).as_arima() is None
