"""A latent normal series under normal noise, held to the Kalman filter of the same model."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.infer import Predictive

import ardist
from ardist import AutoregressiveDistribution, TimeSeries, filters, heads, networks
from tests.conjugate import exact, with_deterministic_sites

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
WEEKS = pd.date_range("2024-01-07", periods=15, freq="W")
FRAME = pd.DataFrame({"week": WEEKS, "price": RNG.normal(size=15)})
FRAME["sales"] = (RNG.normal(size=15).cumsum() + 2 * FRAME["price"]).where(FRAME.index < 12)
FRAME.loc[4, "sales"] = np.nan
DATA = TimeSeries(FRAME, time="week", value="sales", covariates=["price"])
TREND = filters.Trend(0.7, initial_scale=2.0)
EXACT = AutoregressiveDistribution(
    filters.Structural(0.5, level=TREND, covariate_coef=[2.0]), data=DATA
)


def level(data):
    h = numpyro.sample("level", AutoregressiveDistribution(TREND, event_shape=len(data)))
    mean = numpyro.deterministic("mean", h + 2 * data.covariates[:, 0])
    ardist.observe("sales", dist.Normal(mean, 0.5), data)


def innovations(data):
    """The same model, from independent steps."""
    with numpyro.plate("time", len(data)):
        steps = numpyro.sample("steps", dist.Normal(0, np.r_[2, [0.7] * (len(data) - 1)]))
    h = numpyro.deterministic("level", jnp.cumsum(steps))
    ardist.observe("sales", dist.Normal(h + 2 * data.covariates[:, 0], 0.5), data)


MODELS = {
    "non-centred": handlers.reparam(level, {"level": ardist.InnovationReparam()}),
    "centred": level,
    "independent": innovations,
}


@pytest.fixture(scope="module")
def mcmc():
    return exact(level, DATA)


def moments(draws, dims=("chain", "draw")):
    return [draws.mean(dims), draws.std(dims)]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_posterior_and_the_forecast_are_the_filters(name):
    data = ardist.to_arviz(with_deterministic_sites(exact(MODELS[name], DATA)), horizon=3)
    smoothed, future = EXACT.smooth(DATA)["level"], EXACT.forecast(DATA, 3).sample(KEY, (20_000,))
    assert_allclose(moments(data["posterior"]["level"]), [smoothed.loc, smoothed.scale], atol=0.06)
    assert_array_equal(data["posterior"]["level"]["time"], WEEKS[:12])
    assert_array_equal(data["log_likelihood"]["sales"]["time"], WEEKS[:12].delete(4))
    sales, latent = (data["predictions"][k] for k in ("sales", "level"))
    assert_allclose(moments(sales), [future.mean(0), future.std(0)], atol=0.08)
    assert_allclose(moments(sales - latent), [2 * FRAME["price"][12:], [0.5] * 3], atol=0.04)
    assert_array_equal(latent["time"], WEEKS[12:])
    assert "level_base" not in data["predictions"]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(az, "lfo_cv"), reason="ArviZ is older than 1.3")
@pytest.mark.parametrize("method", ["exact", "approx"])
def test_lfo_is_the_filters(mcmc, method):
    result = ardist.lfo(KEY, mcmc, min_observations=6, method=method, progress=False)
    assert_allclose(result.elpd_i, EXACT.step_log_probs(DATA)[6:], atol=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 5])
def test_a_backtest_is_the_filters(mcmc, window):
    options = {"start": WEEKS[7], "horizon": 2, "stride": 3, "window": window, "progress": False}
    result = ardist.backtest(KEY, mcmc, **options)
    for origin in (7, 10):
        frame = FRAME.assign(sales=FRAME["sales"][:origin])[origin - (window or origin) :]
        past = TimeSeries(frame, time="week", value="sales", covariates=["price"])
        expected = EXACT.forecast(past, 2).sample(KEY, (20_000,))
        actual = moments(result["draws"].sel(origin=origin), "draw")
        assert_allclose(actual, [expected.mean(0), expected.std(0)], atol=0.12)


@pytest.mark.slow
def test_new_rows_need_a_new_fit(mcmc):
    longer = TimeSeries(FRAME.fillna({"sales": 0}), time="week", value="sales", covariates="price")
    with pytest.raises(ValueError, match=r"values of 'level' of shape \(15,\).*fit again"):
        ardist.to_arviz(ardist.to_arviz(mcmc), model=level, model_args=(longer,))
    with pytest.raises(ValueError, match=r"latent values of \['level'\].*refit_every=1"):
        ardist.backtest(KEY, mcmc, min_observations=8, refit_every=2)


SHOPS = pd.DataFrame(
    {"shop": [*"aaaaaa", *"bbb"], "week": [*WEEKS[:6], *WEEKS[1:4]], "sales": RNG.normal(size=9)}
)
PANEL = TimeSeries(SHOPS, time="week", id="shop")


@pytest.mark.slow
def test_a_trend_that_a_ragged_panel_shares_goes_on_by_date():
    def shared(data):
        trend = numpyro.sample("trend", AutoregressiveDistribution(TREND, None, len(data.time)))
        ardist.observe("sales", dist.Normal(trend[data.time_index], 0.01), data)

    data = ardist.to_arviz(exact(shared, PANEL, draws=50), horizon=3)
    future, sales = data["predictions"]["trend"], data["predictions"]["sales"]
    trend = np.concatenate([data["posterior"]["trend"], future], -1)
    assert_array_equal(future[future.dims[-1]], WEEKS[6:9])
    assert_allclose(sales.sel(shop="a"), trend[..., 6:], atol=0.06)
    assert_allclose(sales.sel(shop="b"), trend[..., 4:7], atol=0.06)
    table = ardist.forecast_table(data)
    assert table.columns.tolist() == ["shop", "week", "mean", "q0.1", "q0.5", "q0.9"]
    assert table["week"].tolist() == [*WEEKS[6:9], *WEEKS[4:7]]
    assert_allclose(table["q0.9"], sales.quantile(0.9, ["chain", "draw"]).values.ravel())
    assert ardist.forecast_table(data, site="trend")["week"].tolist() == list(WEEKS[6:9])


@pytest.mark.slow
def test_each_series_of_a_panel_goes_on_from_its_own_end():
    def model(data):
        with numpyro.plate("shop", 2):
            walk = AutoregressiveDistribution(networks.AR([1], 1), heads.Gaussian(1e-3), len(data))
            ardist.observe("sales", dist.Normal(numpyro.sample("h", walk), 1e-3), data)

    draws = {"h": np.arange(1.0, 7) + np.array([[[0], [10]]])}
    paths = Predictive(ardist.forecast(model, 2), draws)(KEY, PANEL)
    for name in ("h_forecast", "sales_forecast"):
        assert_allclose(paths[name], [[[7, 8], [14, 15]]], atol=0.02)


def scaled_time(data):
    slope = numpyro.sample("slope", dist.Normal())
    ardist.observe("y", dist.Normal(slope * np.arange(len(data)) / len(data)), data)


def random_walk(data):
    h = numpyro.sample("h", dist.GaussianRandomWalk(1.0, len(data)))
    ardist.observe("y", dist.Normal(h), data)


def site_by_step(data):
    h = [numpyro.sample(f"h{t}", dist.Normal()) for t in range(len(data))]
    ardist.observe("y", dist.Normal(jnp.stack(h)), data)


def closed_over(_):
    ardist.observe("y", dist.Normal(numpyro.sample("mean", dist.Normal())), np.ones(3))


def of_fixed_length(data):
    h = numpyro.sample("h", AutoregressiveDistribution(TREND, event_shape=3))
    ardist.observe("y", dist.Normal(h), data)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (scaled_time, "past of 'y' changes with the horizon"),
        (random_walk, "'h' cannot go on: its steps are one draw of a GaussianRandomWalk"),
        (site_by_step, "has the site 'h3', which it did not have"),
        (closed_over, "'y' has a distribution for each step.*TimeSeries"),
        (of_fixed_length, r"'y' cannot go on.*len\(data\)"),
    ],
)
def test_a_model_that_cannot_go_on_is_refused_by_its_site(model, message):
    with pytest.raises(ValueError, match=message):
        Predictive(ardist.forecast(model, 2), num_samples=2)(KEY, TimeSeries([1.0, 3, 2]))


def autoregressive(data):
    d = AutoregressiveDistribution(networks.AR([1.0]), heads.Gaussian(0.7), len(data))
    numpyro.sample("unused", dist.Normal())
    ardist.observe("sales", d, TimeSeries(FRAME[["week", "sales"]], time="week"), upper=2.0)


def test_prior_predictions_have_the_dates_and_not_the_data():
    data = ardist.to_arviz(Predictive(level, num_samples=4000), model_args=(DATA,))
    sales, is_observed = data["prior_predictive"]["sales"], np.arange(12) != 4
    expected = 2 * FRAME["price"][:12], np.sqrt(4 + 0.49 * np.arange(12) + 0.25)
    assert_allclose(moments(sales), np.array(expected)[:, is_observed], atol=0.15)
    assert_array_equal(sales["time"], WEEKS[:12][is_observed])
    assert_array_equal(data["observed_data"]["sales"], FRAME["sales"].dropna())


def test_prior_predictions_are_censored_as_the_data_are():
    data = ardist.to_arviz(Predictive(autoregressive, num_samples=2000), model_args=(DATA,))
    sales = data["prior_predictive"]["sales"]
    assert sales.max() == 2 and list(data["prior"]) == ["unused"]
    assert_allclose(sales.isel(time=0).std(), 0.7, atol=0.04)


@pytest.mark.slow
def test_latent_steps_under_a_plate_go_on_from_their_prior():
    def overdispersed(data):
        with numpyro.plate("time", len(data)):
            noise = numpyro.sample("noise", dist.Normal(5, 2))
        ardist.observe("y", dist.Normal(noise, 1e-3), data)

    draws = {"noise": np.tile([1.0, 3, 2], (2000, 1))}
    future = Predictive(ardist.forecast(overdispersed, 2), draws)(KEY, TimeSeries([1.0, 3, 2]))
    assert_allclose(moments(future["y_forecast"], 0), [[5, 5], [2, 2]], atol=0.15)
