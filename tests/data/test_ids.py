"""A panel may name its series by several columns of ids."""

import arviz as az
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ardist
from ardist import AutoregressiveDistribution, TimeSeries, heads, networks
from tests.conjugate import at_point

DAYS = pd.date_range("2024-01-01", periods=6, name="day")
IDS = pd.MultiIndex.from_tuples(
    [("north", 2), ("north", 10), ("south", 2)], names=["region", "shop"]
)
VALUES = np.random.default_rng(0).normal(size=(3, 6))
WIDE = pd.DataFrame(VALUES, IDS, DAYS)
FRAME = WIDE.stack().rename("sales").reset_index().sample(frac=1, random_state=0)
NAMES = {"time": "day", "id": ["region", "shop"], "value": "sales"}
DATA = TimeSeries(FRAME, **NAMES, condition_on=1)


@pytest.mark.parametrize(
    ("frame", "names"),
    [
        (FRAME, NAMES),
        (pl.from_pandas(FRAME), NAMES),
        (pa.Table.from_pandas(FRAME), NAMES),
        (FRAME.astype({"region": "category", "shop": "Int64"}), NAMES),
        (FRAME.reset_index(drop=True).reindex(range(19)), NAMES),  # with an empty row
        (FRAME.set_index(["shop", "day", "region"]), {"id": ["region", "shop"]}),
        (VALUES[::-1], {"time": DAYS, "id": IDS[::-1]}),
    ],
)
def test_the_ids_are_a_sorted_multiindex(frame, names):
    data = TimeSeries(frame, **names)
    assert data.ids.equals(IDS) and data.ids.names == ["region", "shop"]
    assert data.ids.codes[0].tolist() == [0, 0, 1]
    assert_array_equal(data.values, VALUES)


@pytest.mark.parametrize(
    ("frame", "id", "message"),
    [
        (FRAME, ["region", "store"], "`id` names 'store', which is not among"),
        (FRAME, ["shop", "shop"], "each once"),
        (FRAME, [], "must name columns"),
        (FRAME, ["region"], r"2 rows for the series \('north',\)"),
        (FRAME.assign(region=FRAME["region"].mask(FRAME["shop"] == 10)), NAMES["id"], "no id"),
        (
            FRAME.assign(
                region=FRAME["region"].mask(FRAME["day"] == DAYS[5], FRAME["region"].str.title())
            ),
            NAMES["id"],
            "two spellings",
        ),
    ],
)
def test_bad_ids_are_named(frame, id, message):
    with pytest.raises(ValueError, match=message):
        TimeSeries(frame, time="day", id=id, value="sales")


def test_covariates_join_on_some_of_the_columns():
    weather = pd.DataFrame({"region": np.repeat(["south", "north"], 6), "day": [*DAYS] * 2})
    data = TimeSeries(FRAME, **NAMES, covariates=weather.assign(rain=np.arange(12.0)))
    assert_array_equal(data.covariates[..., 0], np.arange(6) + np.c_[[6, 6, 0]])


@pytest.mark.parametrize("order", [["region", "shop"], ["shop", "region"]])
def test_parameters_are_matched_by_their_ids_and_saved(order, tmp_path):
    scales = pd.Series([1.0, 2, 3], IDS).reorder_levels(order).iloc[[2, 0, 1]]
    scales = scales if order[0] == "region" else scales.sort_index(level="region")
    d = AutoregressiveDistribution(networks.AR([0.0]), heads.Gaussian(scales), data=DATA)
    ardist.save(tmp_path / "d", d)
    expected = dist.Normal(0, np.c_[[1.0, 2, 3]]).log_prob(VALUES[:, 1:]).sum(1)
    for distribution in (d, ardist.load(tmp_path / "d")):
        assert_allclose(distribution.log_prob(DATA), expected, rtol=1e-5)
        table = ardist.forecast_table(distribution.forecast(DATA, 1))
        assert table.set_index(["region", "shop"]).index.equals(IDS)


@pytest.mark.parametrize("plate", ["series", "shop", "outlet"])
def test_results_have_each_column_as_a_coordinate(plate, tmp_path):
    def model(data):
        with numpyro.plate("region", 2):
            typical = numpyro.sample("typical", dist.Normal())
        with numpyro.plate(plate, 3):
            mean = numpyro.sample("mean", dist.Normal(typical[data.ids.codes[0]]))
            network = networks.AR([0.0], intercept=mean)
            ardist.observe(
                "y", AutoregressiveDistribution(network, heads.Gaussian(0.01), data=data), data
            )

    data = TimeSeries(FRAME.query("shop == 2 or day > '2024-01-01'"), **NAMES)
    posterior = at_point(model, data, values={"mean": np.array([1.0, 2, 3])})
    ardist.to_arviz(posterior, horizon=2).to_netcdf(tmp_path / "fit.nc")
    fit, dim = az.from_netcdf(tmp_path / "fit.nc"), plate.replace("shop", "series")
    future, terms = fit["predictions"]["y"], fit["log_likelihood"]["y"]
    assert future.dims == ("chain", "draw", dim, "time")
    assert future[dim].values.tolist() == ["north/2", "north/10", "south/2"]
    assert future["region"].values.tolist() == ["north", "north", "south"]
    assert fit["posterior"]["mean"]["shop"].values.tolist() == [2, 10, 2]
    assert terms["shop"].values.tolist() == [2] * 6 + [10] * 5 + [2] * 6
    table = ardist.forecast_table(fit)
    assert list(table)[:4] == ["region", "shop", "day", "mean"]
    assert_allclose(table.groupby(["region", "shop"])["mean"].mean(), [1, 2, 3], atol=0.03)
    rebuilt_fit = ardist.to_arviz(fit, model=model, model_args=(data,), horizon=2)
    assert_array_equal(ardist.forecast_table(rebuilt_fit).iloc[:, :3], table.iloc[:, :3])
