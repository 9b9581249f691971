"""The labels of a `TimeSeries` come out, and its backtests are cut by date."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions.transforms import AffineTransform
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, TimeSeries, filters, heads, networks
from ardist._evaluation.rolling import Rolling, View
from ardist._evaluation.views import PlannedForecast, with_cheapest_view
from tests.catalog import slow_unless_oldest
from tests.conjugate import at_point, exact

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
DAYS = pd.date_range("2024-01-01", periods=12)
# The late shop is 5 higher, so a posterior that has seen it too early is far off.
FRAME = pd.concat(
    pd.DataFrame(
        {"day": DAYS[span], "shop": shop, "sales": level + RNG.normal(size=len(DAYS[span]))}
    )
    for shop, span, level in [("old", slice(0, 10), 0), ("late", slice(6, 12), 5)]
).query("not (shop == 'old' and day == '2024-01-03')")
DATA = TimeSeries(FRAME, time="day", id="shop", condition_on=1)
SCORED = FRAME[FRAME.groupby("shop").cumcount() > 0]


def model(data, transform=lambda data: None, kind=filters.SARIMA):
    """Independent normal values round one mean, which has a conjugate prior."""
    mean = numpyro.sample("mean", dist.Normal())
    network = filters.SARIMA(1.0, mean=mean) if kind is filters.SARIMA else networks.AR([], mean)
    head = None if kind is filters.SARIMA else heads.Gaussian(1.0)
    with numpyro.plate("store", len(data.ids)):
        numpyro.sample("unused", dist.Normal())
        d = AutoregressiveDistribution(network, head, data=data, transform=transform(data))
        ardist.observe("sales", d, data)


def posterior(before, shift=0):
    """The mean and the variance of the next value."""
    seen = SCORED["sales"][SCORED["day"] < before] - shift
    return shift + seen.sum() / (len(seen) + 1), 1 + 1 / (len(seen) + 1)


@pytest.fixture(scope="module")
def mcmc():
    return exact(model, DATA, draws=2000)


def test_every_group_has_the_ids_and_the_dates_and_survives_netcdf(mcmc, tmp_path):
    ardist.to_arviz(mcmc, horizon=2, smooth=True).to_netcdf(tmp_path / "fit.nc")
    data = az.from_netcdf(tmp_path / "fit.nc")
    seen = data["observed_data"]["sales"].to_dataframe().sort_values(["store", "time"])
    expected = SCORED.sort_values(["shop", "day"])
    assert (
        seen[["store", "time", "sales"]].values.tolist()
        == expected[["shop", "day", "sales"]].values.tolist()
    )
    assert_array_equal(data["log_likelihood"]["sales"]["time"], seen["time"])
    assert list(data["posterior"]["unused"]["store"].values) == ["late", "old"]
    future = data["predictions"]["sales"]
    assert future["time"].dt.day.values.tolist() == [[13, 14], [11, 12]]
    assert_allclose(future.mean(), posterior("2025")[0], atol=0.06)
    errors = data["posterior"]["sales_errors"].mean(["chain", "draw"]).sel(store="late")
    assert_array_equal(errors.notnull(), DAYS[1:].day > 7)
    assert_allclose(errors[-5:], SCORED["sales"][-5:], atol=1e-3)
    line = ardist.plots.forecast(DATA, future.sel(store="old")).lines[1]
    assert_array_equal(line.get_xdata(), DAYS[10:])


def check_backtest(result, shift=lambda day: 0):
    for origin in result["origin"].values:
        own, day = result.sel(origin=origin, lead=1), DATA.time[origin]
        assert own["time"] == day
        is_running = [day.day > 7, day.day <= 11]
        expected = np.where(is_running, posterior(day, shift(day))[0], np.nan)
        assert_allclose(own["draws"].mean("draw"), expected, atol=0.1)
        happened = SCORED[SCORED["day"] == day].set_index("shop")["sales"].reindex(["late", "old"])
        assert_allclose(own["observed"], happened, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_backtest_does_not_see_a_series_that_starts_late(mcmc, tmp_path):
    result = ardist.backtest(KEY, mcmc, min_observations=4, stride=2, progress=False)
    assert result["origin"].values.tolist() == [4, 6, 8, 10]
    check_backtest(result)
    result.to_netcdf(tmp_path / "backtest.nc")
    assert xr.load_dataset(tmp_path / "backtest.nc").equals(result)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(az, "lfo_cv"), reason="ArviZ is older than 1.3")
def test_lfo_is_cut_by_date_too(mcmc):
    result = ardist.lfo(KEY, mcmc, min_observations=4, method="exact", progress=False)
    assert_array_equal(result.elpd_i["time"], DAYS[5:])
    for day, found in zip(DAYS[5:], result.elpd_i.values):
        values, (mean, variance) = SCORED["sales"][SCORED["day"] == day], posterior(day)
        cov = np.eye(len(values)) + variance - 1
        assert_allclose(found, stats.multivariate_normal.logpdf(values - mean, cov=cov), atol=0.35)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("numpy", "kind", "view"), [(jnp, networks.AR, View.MASKED), (np, networks.AR, View.SLICED)]
)
def test_a_level_taken_from_the_data_is_that_of_the_past(numpy, kind, view):
    def centred(data):
        model(data, lambda data: AffineTransform(numpy.nanmean(data.values), 1.0), kind)

    mcmc = exact(centred, DATA, draws=2000)
    rolling = Rolling.of(mcmc, None, None, 4, None)
    assert (
        with_cheapest_view(rolling, [4, 8], dict.fromkeys(View, (PlannedForecast(4, 1, 4),))).view
        is view
    )
    result = ardist.backtest(KEY, mcmc, min_observations=4, stride=4, progress=False)
    check_backtest(result, lambda day: SCORED["sales"][SCORED["day"] < day].mean())


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [TimeSeries, lambda y: y])
def test_a_second_series_that_ends_later_is_cut_at_the_same_date(wrap):
    def both(first, second):
        network = networks.AR([], numpyro.sample("mean", dist.Normal()))
        for name, y in {"first": first, "second": second}.items():
            ardist.observe(
                name, AutoregressiveDistribution(network, heads.Gaussian(1.0), len(y)), y
            )

    first, second = pd.Series(0.0, DAYS[:6]), pd.Series(9.0 * (DAYS.day > 4), DAYS)
    mcmc = exact(both, wrap(first), wrap(second), draws=2000)
    result = ardist.backtest(KEY, mcmc, min_observations=4, site="first", progress=False)
    assert_allclose(result["draws"].mean("draw")[:, 0], [0, 9 / 11], atol=0.1)


@pytest.mark.slow
def test_a_leak_at_a_level_of_a_million_is_found():
    def leaky(y):
        d = AutoregressiveDistribution(
            networks.AR([], numpyro.sample("mean", dist.Normal())),
            heads.Gaussian(1.0),
            8,
            transform=AffineTransform(y.mean(), 1.0),
        )
        numpyro.sample("y", d, obs=y)

    with pytest.raises(ValueError, match="would see its future: parameter 0 of the `transform`"):
        ardist.backtest(KEY, at_point(leaky, 1e4 + RNG.normal(size=8)), min_observations=4)


HOURS = pd.date_range("2024-10-26 22:00", periods=8, freq="h", tz="Europe/Paris")
LABELS = {
    "zone": (HOURS, None, HOURS.tz_convert(None)[6:]),
    "periods": (pd.period_range("2023Q3", periods=8, freq="Q"), None, ["2025-01-01", "2025-04-01"]),
    "rows": (DAYS[[0, 1, 4, 5, 6, 9]], "rows", None),
}


@slow_unless_oldest
@pytest.mark.parametrize("name", LABELS)
def test_vector_steps_have_their_names_and_any_times_reach_netcdf(name, tmp_path):
    def walk(data):
        network = networks.VAR(np.eye(2)[None], numpyro.sample("drift", dist.Normal()))
        head = heads.MultivariateGaussian(2, np.eye(2))
        numpyro.sample("y", AutoregressiveDistribution(network, head, data=data), obs=data)

    times, freq, expected = LABELS[name]
    frame = pd.DataFrame(RNG.normal(size=(6, 2)), times[:6], ["gdp", "cpi"])
    mcmc = exact(walk, TimeSeries(frame, value=["gdp", "cpi"], condition_on=1, freq=freq), draws=5)
    ardist.to_arviz(mcmc, horizon=2).to_netcdf(tmp_path / "fit.nc")
    future = az.from_netcdf(tmp_path / "fit.nc")["predictions"]["y"]
    assert list(future[future.dims[-1]].values) == ["gdp", "cpi"]
    if expected is None:
        assert future.dims[2] == "lead" and "time" not in future.coords
    else:
        assert_array_equal(future["time"], pd.DatetimeIndex(expected))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"chain_method": "parallel"}, marks=pytest.mark.release),
        pytest.param({"chain_method": "vectorized"}, marks=pytest.mark.release),
        {"jit_model_args": True, "chain_method": "sequential"},
    ],
)
def test_it_is_an_argument_under_every_chain_method(options):
    mcmc = MCMC(
        NUTS(model), num_warmup=200, num_samples=500, num_chains=2, progress_bar=False, **options
    )
    mcmc.run(KEY, DATA)
    assert_allclose(mcmc.get_samples()["mean"].mean(), posterior("2025")[0], atol=0.05)
    assert az.from_numpyro(mcmc)["posterior"]["mean"].shape == (2, 500)


@pytest.mark.slow
def test_it_is_an_argument_of_svi_and_predictive():
    svi = SVI(model, guide := AutoNormal(model), numpyro.optim.Adam(0.02), Trace_ELBO(4))
    params = svi.run(KEY, 1000, DATA, progress_bar=False).params
    paths = Predictive(ardist.forecast(model, 3), guide=guide, params=params, num_samples=500)(
        KEY, DATA
    )
    assert paths["sales_forecast"].shape == (500, 2, 3)
    assert_allclose(paths["sales_forecast"].mean(), posterior("2025")[0], atol=0.15)


@pytest.mark.slow
def test_a_window_gives_the_model_its_dates_and_takes_a_series_that_has_not_begun():
    """Each value is 10 on a promotion's day and 0 on others, but for a little noise."""
    promotions = DAYS[::3]
    frame = FRAME.query("day > '2024-01-03'")
    frame = frame.assign(
        sales=10 * frame["day"].isin(promotions) + RNG.normal(size=len(frame)) / 99
    )

    def promoted(data):
        is_promoted = (np.isin(data.time, promotions) * np.ones(len(data.time)))[data.time_index]
        mean = numpyro.sample("uplift", dist.Normal(0, 10)) * is_promoted
        ardist.observe("sales", dist.Normal(mean, 0.01), data)

    def lagged(data):
        network = networks.AR(numpyro.sample("coef", dist.Normal(0, 1e-3))[None])
        d = AutoregressiveDistribution(network, heads.Gaussian(1.0), data=data)
        ardist.observe("sales", d, data)

    options = {"stride": 9, "window": 4, "progress": False}
    old = TimeSeries(frame.query("shop == 'old'"), time="day", id="shop")
    result = ardist.backtest(KEY, exact(promoted, old, draws=20), start=DAYS[9], **options)
    assert_allclose(result["draws"], 10, atol=0.1)
    panel = TimeSeries(frame, time="day", id="shop", condition_on=1)
    result = ardist.backtest(KEY, exact(lagged, panel, draws=200), start=DAYS[5], **options)
    assert result["draws"].sel(shop="late").isnull().all()
    assert_allclose(result["draws"].sel(shop="old").std(), 1, atol=0.2)
