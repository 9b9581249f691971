"""Forecasts to one date, several paths for each draw, and their totals."""

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import scoringrules
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import ardist
from ardist import AutoregressiveDistribution, TimeSeries, heads, networks
from tests.catalog import FIXTURES
from tests.conjugate import at_point

DAYS = pd.date_range("2024-01-01", "2024-02-26", name="day")
IDS = pd.MultiIndex.from_tuples([("n", "a"), ("n", "b"), ("s", "a")], names=["region", "shop"])
WIDE = pd.DataFrame(np.random.default_rng(0).normal(size=(len(DAYS), 3)).cumsum(0), DAYS, IDS)
BY_SIZE = WIDE.mask(np.arange(len(DAYS))[:, None] >= len(DAYS) - np.array([0, 3, 1]))


def read(wide, **options):
    frame = wide.stack(["region", "shop"], future_stack=True).rename("y").reset_index()
    return TimeSeries(
        frame, time="day", id=["region", "shop"], value="y", condition_on=1, **options
    )


def walks(data):
    head = heads.Gaussian(numpyro.sample("scale", dist.LogNormal()))
    ardist.observe("y", AutoregressiveDistribution(networks.AR([1.0]), head, data=data), data)


def fitted(data, model=walks, draws=20):
    return at_point(model, data, draws=draws, values={"scale": 1.0})


@pytest.fixture(scope="module")
def fit():
    return ardist.to_arviz(fitted(read(BY_SIZE)), until="2024-04-02", paths_per_draw=200)


def test_until_puts_the_series_on_one_axis_of_dates(fit):
    future = fit["predictions"]["y"]
    assert future.dims == ("chain", "draw", "path", "series", "time")
    assert_array_equal(future["time"], pd.date_range("2024-02-24", "2024-04-02"))
    paths, known = future.values.reshape(4000, 3, -1), BY_SIZE[-3:].to_numpy().T
    assert_allclose(np.where(np.isnan(known), np.nan, paths[0, :, :3]), known, rtol=1e-6)
    steps = np.maximum(np.arange(1, 40) - np.c_[[3, 0, 2]], 0)
    assert_allclose(paths.astype(float).var(0), steps, rtol=0.1, atol=1e-9)
    assert_allclose(paths[..., 3].mean(0), BY_SIZE.ffill().iloc[-1], atol=0.12)


def test_totals_have_the_spread_of_a_sum(fit):
    table = ardist.forecast_table(ardist.totals(fit), quantiles=[0.5, 0.8413])
    assert list(table) == ["day", "mean", "q0.5", "q0.8413"]
    variances = np.maximum(np.arange(1, 40) - np.c_[[3, 0, 2]], 0).sum(0)
    assert_allclose(table["q0.8413"] - table["q0.5"], variances**0.5, rtol=0.1)


@pytest.mark.parametrize("by", [[], ["region"], ["shop"], ["shop", "region"]])
@pytest.mark.parametrize(
    ("over", "labels"),
    [
        ("MS", ["2024-03-01"]),
        ("ME", ["2024-03-31"]),
        ("W", pd.date_range("2024-03-03", "2024-03-31", freq="W")),
    ],
)
def test_totals_are_those_of_pandas_without_the_partial_blocks(fit, by, over, labels):
    future = fit["predictions"]["y"].isel(draw=[3], path=[7])
    cells = future.to_dataframe().reset_index().astype({"y": float})
    expected = cells.groupby([*by, pd.Grouper(key="time", freq=over)])["y"].sum().reset_index()
    expected = expected[expected["time"].isin(pd.DatetimeIndex(labels))]
    table = ardist.forecast_table(ardist.totals(future, by, over))
    assert list(table)[: len(by) + 1] == [*by, "day"]
    assert_array_equal(table[[*by, "day"]], expected[[*by, "time"]])
    assert_allclose(table["mean"], expected["y"])


def test_blocks_of_steps_start_with_the_forecast(fit, tmp_path):
    fit.to_netcdf(tmp_path / "fit.nc")
    saved, future = az.from_netcdf(tmp_path / "fit.nc"), fit["predictions"]["y"]
    for over in (7, "7D"):
        weeks = ardist.totals(saved, "region", over)
        assert_array_equal(weeks["time"], pd.date_range("2024-02-24", periods=5, freq="7D"))
        assert_allclose(
            weeks.sel(region="s")[..., 1], future[..., 2, 7:14].astype(float).sum("time")
        )
    later = future.sel(time=slice("2024-03-02", None))
    with pytest.raises(ValueError, match="no whole block"):
        ardist.totals(later, over="MS")


@pytest.mark.parametrize(
    ("times", "horizon", "over", "labels", "steps"),
    [
        (pd.bdate_range(end="2024-05-31", periods=9), 20, "MS", ["2024-06-01"], [20]),
        (
            pd.period_range(end="2024-05", periods=9, freq="M"),
            7,
            "QS",
            ["2024-07-01", "2024-10-01"],
            [3, 3],
        ),
        (
            pd.date_range(end="2024-03-31", periods=9, freq="ME"),
            7,
            "QS",
            ["2024-04-01", "2024-07-01"],
            [3, 3],
        ),
        (
            pd.date_range(end="2024-03-29 23:00", periods=9, freq="h", tz="Europe/Berlin"),
            48,
            "D",
            ["2024-03-30", "2024-03-31"],
            [24, 23],
        ),
    ],
)
def test_a_block_is_whole_by_the_datas_own_calendar(times, horizon, over, labels, steps):
    data = TimeSeries(pd.Series(np.arange(9.0), times), condition_on=1)
    ones = ardist.to_arviz(fitted(data, draws=2), horizon=horizon)["predictions"]["y"] * 0 + 1
    table = ardist.forecast_table(ardist.totals(ones, over=over))
    assert table["time"].tolist() == list(pd.DatetimeIndex(labels, tz=getattr(times, "tz", None)))
    assert table["mean"].tolist() == steps


def test_until_needs_covariates_only_up_to_its_date():
    def model(data):
        network = networks.AR([0.0], covariate_coef=[numpyro.sample("scale", dist.Normal())])
        ardist.observe(
            "y", AutoregressiveDistribution(network, heads.Gaussian(1e-3), data=data), data
        )

    prices = pd.DataFrame({"price": np.arange(59.0)}, pd.date_range("2024", periods=59, name="day"))
    posterior = fitted(read(BY_SIZE, covariates=prices), model, 2)
    for scenario, factor in ((None, 1), (2 * prices, 2)):
        fit = ardist.to_arviz(posterior, until="2024-02-28", covariates=scenario)
        assert_allclose(
            fit["predictions"]["y"][0, 0, :, -2:], factor * np.array([[57, 58]] * 3), atol=0.05
        )
    with pytest.raises(ValueError, match=r"needs covariates for the series .* at 2024-02-29"):
        ardist.to_arviz(posterior, until="2024-02")
    with pytest.raises(ValueError, match="one frame that has their times"):
        ardist.to_arviz(posterior, until="2024-02-28", covariates=np.ones((5, 1)))


def test_a_step_that_is_neither_observed_nor_forecast_has_no_total():
    def model(data):
        ardist.observe("y", dist.Normal(0, numpyro.sample("scale", dist.LogNormal())), data)

    wide = BY_SIZE.copy()
    wide.iloc[-2, 0] = np.nan
    total = ardist.totals(
        ardist.to_arviz(fitted(read(wide), model, 2), until="2024-02-27"), "region"
    )
    assert total.isnull().any("draw")[0].values.tolist() == [[0, 1, 0, 0], [0] * 4]


def test_series_that_end_apart_are_not_summed():
    fit = ardist.to_arviz(fitted(read(BY_SIZE), draws=2), horizon=4)
    with pytest.raises(
        ValueError, match=r"different dates, such as 2024-02-24 and 2024-02-27.*until="
    ):
        ardist.totals(fit)
    with pytest.raises(ValueError, match="until="):
        ardist.totals(fit, ["region", "shop"], "W")
    table = ardist.forecast_table(ardist.totals(fit, ["region", "shop"], 4))
    assert table["day"].dt.day.tolist() == [27, 24, 26]
    trading_days = ardist.to_arviz(fitted(read(BY_SIZE, freq="rows"), draws=2), horizon=4)
    with pytest.raises(ValueError, match="different dates"):
        ardist.totals(trading_days)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "country"}, r"'country', but the columns of ids are \['region', 'shop'\]"),
        ({"over": 0}, "over"),
        ({"over": "fortnight"}, "`over` must be a number of steps or a pandas frequency"),
        ({"over": "h"}, "shorter than a step"),
        ({"over": 40}, "39 steps cover no whole block"),
    ],
)
def test_bad_totals_are_named(fit, arguments, message):
    with pytest.raises(ValueError, match=message):
        ardist.totals(fit, **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"until": "2024-02-23"}, "the first step to forecast is at 2024-02-24"),
        ({"until": "2024-03-01", "horizon": 2}, "either `horizon` or `until`"),
        ({"until": 5}, "cannot be compared"),
        ({"paths_per_draw": 2}, "`paths_per_draw` is for a forecast"),
    ],
)
def test_bad_forecasts_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ardist.to_arviz(fitted(read(BY_SIZE), draws=2), **arguments)


def test_tables_take_any_array_of_predictions(fit):
    future, table = fit["predictions"]["y"], ardist.forecast_table(fit)
    one = ardist.forecast_table(future.sel(series="n/b").transpose("time", ...))
    pd.testing.assert_frame_equal(one, table.query("shop == 'b'").reset_index(drop=True))
    assert_allclose(ardist.forecast_table(2 * future)["q0.9"], 2 * table["q0.9"])
    stacked = future.stack(sample=["chain", "draw", "path"]).sum("series").sel(time="2024-03-01")
    expected = table.groupby("day")["mean"].sum()["2024-03-01"]
    assert_allclose(
        ardist.forecast_table(stacked).set_index("day")["mean"]["2024-03-01"], expected, rtol=1e-5
    )
    with pytest.raises(ValueError, match="needs a dim of draws"):
        ardist.forecast_table(future.mean(["chain", "draw", "path"]))


@pytest.mark.parametrize("over", [None, "W"])
def test_a_plot_sums_the_past_as_the_forecast_was_summed(fit, over):
    north = ardist.totals(fit, "region", over).sel(region="n")
    past, median = ardist.plots.forecast(read(BY_SIZE), north).lines
    expected = BY_SIZE["n"][1:].sum(axis=1, skipna=False)
    expected = expected if over is None else expected.resample("W").sum(min_count=7)[1:-1]
    assert_array_equal(past.get_xdata(), expected.index)
    assert_allclose(past.get_ydata(), expected, rtol=1e-5)
    assert_allclose(median.get_ydata(), north.median(["chain", "draw", "path"]), rtol=1e-5)
    plt.close("all")


@pytest.fixture(scope="module")
def backtest():
    late = WIDE.mask(np.arange(len(DAYS))[:, None] < np.array([0, 7, 0]))
    options = {"start": "2024-01-29", "horizon": 14, "stride": 4, "progress": False}
    return ardist.backtest(jax.random.key(0), fitted(read(late)), paths_per_draw=5, **options)


def test_a_backtest_is_scored_on_its_totals(backtest):
    result = ardist.totals(backtest, "region")
    north = result.sel(region="n")
    assert result["draws"].sizes == {"draw": 100, "origin": 4, "lead": 14, "region": 2}
    assert_allclose(
        north["observed"].values.ravel(), WIDE["n"].sum(axis=1)[north["time"].values.ravel()]
    )
    draws = backtest["draws"][..., :2].sum("series").values
    assert_allclose(
        north["crps"],
        scoringrules.crps_ensemble(north["observed"].values, draws, 0, estimator="nrg"),
    )
    alone = TimeSeries(WIDE["n"].sum(axis=1)[7:], condition_on=1)
    expected = ardist.backtest(
        jax.random.key(0), fitted(alone), start="2024-01-29", horizon=14, stride=4, progress=False
    )
    found, expected = (
        ardist.compare_backtests({"a": own}).loc["seasonal naive"] for own in (north, expected)
    )
    assert_allclose(found[["crps", "mase"]], expected[["crps", "mase"]])


@pytest.mark.parametrize("over", [7, "W"])
def test_a_backtest_is_summed_over_time(backtest, over):
    result, total = ardist.totals(backtest, over=over), WIDE.sum(axis=1)
    weeks = total.rolling(7).sum().shift(0 if over == "W" else -6)
    times, observed = result["time"].values.ravel(), result["observed"].values.ravel()
    assert np.isnan(observed).tolist() == ([0] * 8 if over == 7 else [0, 0, 0, 1, 0, 1, 0, 1])
    assert_allclose(observed, weeks.reindex(times))
    # The naive forecast repeats the last whole week before the origin.
    first = result.isel(origin=[0])
    error = abs(first["observed"].values - total["2024-01-22":"2024-01-28"].sum()).mean()
    scale = abs(total["2024-01-08":"2024-01-28"].resample("W").sum().diff()).mean()
    assert_allclose(ardist.compare_backtests({"a": first}).loc["naive", "mase"], error / scale)
    assert np.isfinite(ardist.compare_backtests({"a": result, "b": result})).all(axis=None)


def test_a_fit_that_release_0_3_saved_keeps_its_labels_and_has_totals():
    saved = az.from_netcdf(FIXTURES / "format_3/more/fit.nc")
    paths, table = saved["predictions"]["y"].values, ardist.forecast_table(saved)
    hours = list(pd.date_range("2024-03-31 03:00", periods=2, freq="h", tz="Europe/Berlin"))
    assert table["shop"].tolist() == ["north", "north", "south", "south"]
    assert table["hour"].tolist() == 2 * hours
    assert_allclose(table["mean"], paths.mean((0, 1)).ravel())
    total = ardist.forecast_table(ardist.totals(saved))
    assert total["hour"].tolist() == hours
    assert_allclose(total["q0.5"], np.median(paths.sum(2), (0, 1)))


def test_series_are_summed_whatever_became_of_their_labels(fit):
    future = fit["predictions"]["y"]
    price = xr.DataArray([1, 2, 3], {"series": future["series"].values})
    expected = np.einsum("...st,s->...t", future, price)
    revenue = ardist.totals(price * future).transpose(..., "time")
    assert_allclose(revenue, expected, atol=1e-4)
    regions = future.groupby("region").sum(skipna=False)
    assert_allclose(ardist.totals(regions), ardist.totals(future), atol=1e-4)
    with pytest.raises(ValueError, match="cannot tell whether the dim 'series' counts series"):
        ardist.totals(future.drop_vars(["series", "region", "shop"]))


def test_a_duration_stands_for_its_frequency(fit):
    week = ardist.totals(fit, over=pd.Timedelta(days=7))
    assert_allclose(week, ardist.totals(fit, over=7))


def test_a_plot_of_a_total_shows_the_past_of_its_own_series(fit):
    future = fit["predictions"]["y"]
    for chosen, columns in [
        (future.isel(series=[0, 2]), [0, 2]),
        (ardist.totals(future.isel(series=[1, 2]), "region").sel(region=["n"]), [1]),
    ]:
        past, _ = ardist.plots.forecast(read(BY_SIZE), ardist.totals(chosen)).lines
        expected = BY_SIZE.iloc[1:, columns].sum(axis=1, skipna=False)
        assert_allclose(past.get_ydata(), expected[: len(past.get_ydata())], atol=1e-5)
    plt.close("all")


def test_selected_leads_keep_their_place_in_the_season(backtest):
    def naive(leads):
        table = ardist.compare_backtests({"walk": backtest.sel(lead=leads)})
        return table["crps"]["seasonal naive"]

    assert_allclose(naive([1, 2, 3]), (2 * naive([1, 2]) + naive([3])) / 3)
    with pytest.raises(ValueError, match="needs every lead from 1 on"):
        ardist.totals(backtest.sel(lead=slice(3, None)), over="W")
    with pytest.raises(ValueError, match="needs the dim 'origin'"):
        ardist.totals(backtest.isel(origin=0))
    with pytest.raises(TypeError, match="the whole backtest"):
        ardist.totals(backtest["draws"])
