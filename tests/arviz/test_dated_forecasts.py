"""`to_arviz(horizon=)`, and the times that it continues."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks
from tests.catalog import nuts, slow_unless_oldest
from tests.conjugate import exact

DAYS = pd.date_range("2024", periods=5)
MONTHS = pd.date_range("2020-01-31", periods=14, freq="ME", name="month")
DRIVERS = pd.DataFrame({"price": np.arange(14.0), "promo": np.arange(14) % 2}, MONTHS)
SALES = pd.Series(np.random.default_rng(0).normal(size=12), MONTHS[:12]).mask(
    lambda s: s.index.month == 5
)


def model(y):
    f = filters.Structural(
        0.01, level=filters.Trend(numpyro.sample("scale", dist.LogNormal())), covariate_coef=[1, 10]
    )
    d = AutoregressiveDistribution(f, f.head, 11, prefix=y[:1], covariates=DRIVERS[:12])
    ardist.observe("y", d, y[1:])


@pytest.fixture(scope="module")
def mcmc():
    return nuts(model, SALES + DRIVERS[:12] @ [1, 10], draws=1000)


@pytest.mark.slow
def test_predictions_and_hidden_parts_carry_the_datas_own_dates(mcmc):
    data = ardist.to_arviz(
        mcmc, horizon=2, covariates=DRIVERS[12:][["promo", "price"]], smooth=True
    )
    future, level = data["predictions"]["y"], data["posterior"]["y_level"]
    assert future.dims == level.dims == ("chain", "draw", "time")
    assert_array_equal(future["time"], MONTHS[12:])
    assert_allclose(future.mean(["chain", "draw"]), SALES.iloc[-1] + np.array([12, 23]), atol=0.15)
    assert future.sel(time="2021-02").size == 1000
    assert_array_equal(level["time"], MONTHS[1:12])
    assert_allclose(level.mean(["chain", "draw"]).drop_isel(time=3), SALES[1:].dropna(), atol=0.01)
    assert_array_equal(data["observed_data"]["y"]["time"], SALES[1:].dropna().index)


@slow_unless_oldest
def test_coords_come_first_and_may_include_the_prefix(mcmc):
    times = pd.period_range("2023Q3", periods=14, freq="Q")
    data = ardist.to_arviz(mcmc, horizon=2, covariates=np.ones((2, 2)), coords={"time": times[:12]})
    assert list(data["predictions"]["y"]["time"].to_index()) == list(times[12:].to_timestamp())


MISTAKES = {
    r"must end in shape \(2, 2\).*None": {},
    r"must end in shape \(2, 2\).*\(1, 2\)": {"covariates": DRIVERS[12:13].to_numpy()},
    r"must be finite": {"covariates": DRIVERS[12:].assign(price=np.nan)},
    r"each of \['price', 'promo'\]": {"covariates": DRIVERS[12:].add_prefix("new ")},
    r"are for 2020-01-31.*forecast is for 2021-01-31": {"covariates": DRIVERS[:2]},
    r"11 labels for 'time', but has 5": {"coords": {"time": DAYS}},
    r"`horizon` is None": {"covariates": DRIVERS[12:], "horizon": None},
}


@pytest.mark.slow
@pytest.mark.parametrize("message", MISTAKES)
def test_future_covariates_are_never_used_silently(mcmc, message):
    with pytest.raises(ValueError, match=message):
        ardist.to_arviz(mcmc, **{"horizon": 2} | MISTAKES[message])


@pytest.mark.slow
@pytest.mark.parametrize(
    "form",
    [
        lambda rows: xr.DataArray(rows.to_numpy(), {"time": rows.index.values}, ["time", "driver"]),
        lambda rows: rows.to_period(),
        lambda rows: rows.set_axis(rows.index.date),
    ],
)
def test_dates_of_any_kind_must_be_the_forecasts(mcmc, form):
    with pytest.raises(ValueError, match=r"are for 2020-01.*forecast is for 2021-01-31"):
        ardist.to_arviz(mcmc, horizon=2, covariates=form(DRIVERS[:2]))


def test_covariates_that_are_newest_first_are_refused():
    network = networks.AR([0.5], covariate_coef=[1, 10])
    with pytest.raises(ValueError, match=r"newest first.*2021-02-28.*sort_index"):
        AutoregressiveDistribution(network, heads.Gaussian(1.0), 14, covariates=DRIVERS[::-1])


@pytest.mark.slow
def test_variables_keep_their_names_when_the_prefix_has_them_in_another_order():
    y = pd.DataFrame({"gdp": np.full(4, 1.0), "cpi": 100.0}, MONTHS[:4])

    def walk():
        network = networks.VAR(np.eye(2)[None], numpyro.sample("drift", dist.Normal(0, 1e-3)))
        head = heads.MultivariateGaussian(2, np.eye(2) / 10)
        d = AutoregressiveDistribution(network, head, (3, 2), prefix=y[:1][["cpi", "gdp"]])
        numpyro.sample("y", d, obs=y[1:], infer={"event_dims": ["time", "item"]})

    mcmc = exact(walk, draws=100)
    for coords in (None, {"item": y.columns}):
        data = ardist.to_arviz(mcmc, horizon=1, coords=coords)
        assert_allclose(data["predictions"]["y"].sel(item="gdp").mean(), 1, atol=0.1)
        assert (data["observed_data"]["y"].sel(item="cpi") == 100).all()


@pytest.mark.slow
def test_each_series_of_a_ragged_panel_has_its_own_times():
    y = np.asarray(jax.random.normal(jax.random.key(0), (2, 5, 2)))

    def panel():
        network = networks.VAR(np.eye(2)[None], numpyro.sample("drift", dist.Normal(0, 1e-3)))
        head = heads.MultivariateGaussian(2, np.eye(2) / 10)
        with numpyro.plate("shop", 2):
            d = AutoregressiveDistribution(network, head, (5, 2), lengths=[5, 3])
            numpyro.sample("y", d, obs=y, infer={"event_dims": ["day", "item"]})

    future = ardist.to_arviz(exact(panel), horizon=2, coords={"day": DAYS})["predictions"]["y"]
    assert future.dims == ("chain", "draw", "shop", "lead", "item")
    assert future["day"].dt.day.values.tolist() == [[6, 7], [4, 5]]
    assert_allclose(future.mean(["chain", "draw", "lead"]), y[[0, 1], [4, 2]], atol=0.03)


def test_one_dated_table_for_a_ragged_panel_is_refused():
    network, rows = networks.AR([0.5], covariate_coef=[1.0]), np.ones((4, 1))
    d = AutoregressiveDistribution(network, heads.Gaussian(1.0), 4, covariates=rows, lengths=[4, 2])
    future = pd.DataFrame(rows, pd.date_range("2024-01-01", periods=4))
    with pytest.raises(ValueError, match=r"begin at 2024-01-01.*`lengths` differ"):
        d.forecast(np.zeros((2, 4)), 4, covariates=future)
