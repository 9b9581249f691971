"""Each plot draws the numbers that it should."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from ardist import filters, heads, plots
from tests.catalog import Y, ar1, build
from tests.filters.models import of_series


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def heights(ax):
    return np.array([bar.get_height() for bar in ax.containers[0]])


def test_the_fan_follows_the_data():
    _, ax = plt.subplots()
    assert plots.forecast([1, np.nan, 3], np.arange(101)[:, None] * [1, 2], ax=ax) is ax
    assert_array_equal(ax.lines[1].get_xydata(), [[3, 50], [4, 100]])
    assert_allclose(np.unique(ax.collections[1].get_paths()[0].vertices[:, 1]), [5, 10, 95, 190])
    point = plots.forecast(
        [1], np.arange(101)[:, None], time=pd.period_range("2020-01", periods=2, freq="M")
    )
    assert_allclose(point.collections[1].get_segments()[0][:, 1], [5, 95])
    with pytest.raises(ValueError, match="Pick one series"):
        plots.forecast(np.ones((2, 3)), np.ones((5, 2)))


@pytest.mark.slow
def test_calibration_tells_a_right_model_from_a_wrong_one(key):
    right = ar1(-0.5, 2000, lengths=[2000, 1000]).replace(head=heads.Bernoulli())
    x = np.where(np.arange(2000) < right.lengths[:, None], right.sample(key), np.nan)
    histogram, correlogram = plots.calibration(key, right, x)
    assert abs(heights(histogram) - 1).max() < 0.2 and abs(heights(correlogram)).max() < 0.07
    histogram, correlogram = plots.calibration(key, ar1(0.0, 2000), ar1(0.8, 2000).sample(key))
    assert heights(histogram)[0] > 1.7 and heights(correlogram)[0] > 0.7


def test_surprise_is_a_line_or_a_map():
    line = plots.surprise(ar1(0.5), Y).lines[0].get_ydata()
    assert_allclose(line, [1.4189385, 2.0439385, 1.0439385, 1.7001885], rtol=1e-6)
    image = plots.surprise(ar1(0.5, (2, 2)), Y.reshape(2, 2)).images[0].get_array()
    assert_allclose(image.ravel(), line)


@pytest.mark.slow
def test_a_nan_is_a_gap_for_a_filter(key):
    f = filters.SARIMA(1.0, ar=[0.5])
    d = of_series(f, np.zeros(2000), 0)
    x = np.array(d.sample(key))
    x[1::2] = np.nan
    assert abs(heights(plots.calibration(key, d, x)[0]) - 1).max() < 0.3
    line = plots.surprise(d, x).lines[0].get_ydata()
    assert line.mask[1::2].all()
    assert_allclose(line[2::2], -stats.norm(x[:-2:2] / 4, 1.25**0.5).logpdf(x[2::2]), rtol=1e-4)


@pytest.mark.slow
def test_dependencies_show_the_lags(key):
    pixels = plots.dependencies(build("AR", "Bernoulli", 6).check(key)).images[0].get_array()
    assert_array_equal(pixels[..., 0] != 255, np.eye(6, k=-1) + np.eye(6, k=-3))


@pytest.mark.slow
def test_components_show_means_bands_and_chances():
    def smoothed(scale):
        network = filters.Structural(scale, trend=filters.Trend(0.5), rest=filters.SARIMA(1.0))
        return of_series(network, np.arange(6.0), 1).smooth(np.arange(1.0, 6))

    parts = smoothed(1.0)
    axes = plots.components(parts, time=np.arange(2000, 2006))
    assert [ax.get_ylabel() for ax in axes] == list(parts)
    assert_allclose(axes[1].lines[0].get_xydata(), np.c_[2000:2006, parts["trend"].mean], rtol=1e-6)
    top = axes[1].collections[0].get_paths()[0].vertices[:, 1].max()
    assert_allclose(top, parts["trend"].icdf(0.95).max(), rtol=1e-5)
    mixed = plots.components(jax.vmap(smoothed)(np.array([1.0, 3.0])))[1].lines[0].get_ydata()
    assert_allclose(mixed, (parts["trend"].mean + smoothed(3.0)["trend"].mean) / 2, rtol=1e-5)
    regimes = build("hidden Markov", "binary regimes", 4).smooth([0, 0, 1, 1])
    states = build("StateSpace", "MultivariateGaussian", 4).smooth(np.ones((4, 2)))
    regime_ax, state_ax = plots.components(regimes | states)
    assert (len(regime_ax.collections), len(state_ax.lines)) == (2, 3)
    with pytest.raises(ValueError, match=r"has \(2, 4\). Smooth one series"):
        plots.components(build("hidden Markov", "binary regimes", 4).smooth(np.zeros((2, 4))))


@pytest.mark.parametrize("is_stacked", [False, True])
def test_a_fan_chart_takes_its_dates_from_the_predictions(is_stacked):
    months = pd.date_range("2020", periods=6, freq="MS")
    values = np.random.default_rng(0).normal(size=(2, 50, 2))
    draws = xr.DataArray(values, {"time": months[4:]}, ["chain", "draw", "time"])
    y = pd.Series([1, np.nan, 2, 3], months[:4])
    if is_stacked:  # as `az.extract` gives them, with the time first
        draws, y = draws.stack(sample=["chain", "draw"]), y.to_period()
    past, median = plots.forecast(y, draws).lines
    assert (past.get_xdata() == months[:4]).all() and (median.get_xdata() == months[4:]).all()
    assert_allclose(median.get_ydata(), np.median(values, (0, 1)), rtol=1e-5)


def test_residual_diagnostics_show_what_the_model_left(key):
    y = pd.Series(np.asarray(ar1(0.8, 500).sample(key)), pd.date_range("2020", periods=500))
    over_time, correlogram, quantiles = plots.residuals(key, ar1(0.0, 500), y)
    assert (over_time.lines[0].get_xdata() == y.index).all()
    assert_allclose(correlogram.patches[0].get_height(), y.autocorr(), atol=0.01)
    assert_allclose(quantiles.lines[0].get_ydata(), np.sort(y), rtol=1e-5)


def test_a_backtest_shows_error_and_coverage_by_lead():
    dims, pit = ["origin", "lead"], [[0.5, 0.01], [0.9, np.nan]]
    result = xr.Dataset(
        {"crps": (dims, [[1, 2], [3, np.nan]]), "pit": (dims, pit)}, {"lead": [1, 2]}
    )
    errors, coverage = plots.backtest({"a": result, "b": 2 * result})
    assert [line.get_ydata().tolist() for line in errors.lines] == [[2, 2], [4, 4]]
    assert [line.get_ydata().tolist() for line in coverage.lines[:2]] == [[0.5, 0], [1, 0]]
