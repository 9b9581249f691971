"""The plots take their times and their series from the labels of what they are given."""

from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import ardist
from ardist import AutoregressiveDistribution, TimeSeries, filters, heads, networks, plots
from tests.conjugate import at_point

DAYS = pd.date_range("2024-03-01", periods=8)
Y = pd.Series([1.0, 3, 2, 5, 4, 6, 8, 7], DAYS)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_trading_days_label_their_rows():
    days = pd.to_datetime(["2024-03-27", "2024-03-28", "2024-04-02", "2024-04-03"])
    ax = plots.forecast(TimeSeries(Y[:4].set_axis(days), freq="rows"), np.ones((5, 2)))
    label = ax.xaxis.get_major_formatter()
    assert [label(row) for row in (1, 2, 5)] == ["2024-03-28", "2024-04-02", "+2"]


def test_a_forecast_picks_its_variable_from_the_data():
    def model(data):
        head = heads.MultivariateGaussian(2, numpyro.sample("scale", dist.LogNormal()) * np.eye(2))
        d = AutoregressiveDistribution(networks.VAR(np.eye(2)[None]), head, data=data)
        ardist.observe("y", d, data)

    data = TimeSeries(pd.DataFrame({"up": Y, "down": -Y}), value=["up", "down"], condition_on=1)
    future = ardist.to_arviz(at_point(model, data), horizon=2)["predictions"]["y"]
    past, median = plots.forecast(data, future.sel({future.dims[-1]: "down"})).lines
    assert_array_equal(past.get_ydata(), -Y[1:])
    assert_array_equal(median.get_xdata(), pd.date_range("2024-03-09", periods=2))


def level(data, scale=1.0):
    return AutoregressiveDistribution(filters.Structural(scale, level=filters.Trend(1)), data=data)


@pytest.mark.slow
def test_components_have_the_dates_of_the_data():
    def model(data):
        ardist.observe("y", level(data, numpyro.sample("scale", dist.LogNormal())), data)

    data = TimeSeries(Y, condition_on=1)
    parts = level(data).smooth(data)
    means = pd.Series(parts["level"].mean, DAYS)
    fit = ardist.to_arviz(at_point(model, data, draws=2000, values={"scale": 1.0}), smooth=True)
    for axes, days in [
        (plots.components(parts), DAYS),
        (plots.components(parts, time=data.time), DAYS[1:]),
        (plots.components(fit), DAYS[1:]),
    ]:
        (line,) = next(ax for ax in axes if "level" in ax.get_ylabel()).lines
        assert_array_equal(line.get_xdata(), days)
        assert_allclose(line.get_ydata(), means[days], atol=0.06)


def test_a_backtest_of_one_lead_is_shown_over_time():
    dims = ["origin", "lead"]
    result = xr.Dataset(
        {"crps": (dims, [[1], [3], [2]]), "pit": (dims, [[0.5], [0.01], [0.9]])},
        {"lead": [1], "time": (dims, DAYS[:3].to_numpy()[:, None])},
    )
    errors, coverage = plots.backtest(result)
    assert_array_equal(errors.lines[0].get_xdata(), DAYS[:3])
    assert_array_equal(errors.lines[0].get_ydata(), [1, 3, 2])
    so_far = [line.get_ydata() for line in coverage.lines[:2]]
    assert_allclose(so_far, [[1, 1 / 2, 1 / 3], [1, 1 / 2, 2 / 3]])


@pytest.mark.parametrize("freq", ["h", "B", "MS"])
def test_the_labels_of_dates_do_not_overlap(freq, key):
    dates = pd.date_range("2015", periods=1000 if freq == "B" else 240, freq=freq)
    data = TimeSeries(pd.Series(np.sin(np.arange(len(dates))), dates))
    d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), data=data)
    for ax in plots.forecast(data, np.ones((5, 2))), plots.residuals(key, d, data)[0]:
        ax.figure.draw_without_rendering()
        boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
        assert len(boxes) > 2
        assert all(left.x1 < right.x0 for left, right in pairwise(boxes))


def test_a_distribution_is_not_taken_for_its_draws():
    d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), len(Y))
    with pytest.raises(TypeError, match="Draw from it first"):
        plots.forecast(Y, d.forecast(Y, 2))
