"""A forecast reads its scenario, and rests on nothing that does not exist yet."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.util import log_density
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, TimeSeries, filters, heads, networks
from tests.conjugate import at_point

pytestmark = pytest.mark.filterwarnings("ignore:Every draw gives|.*step.s. of")
KEY, TINY = jax.random.key(0), 1e-3
DAYS = pd.date_range("2024-01-01", periods=9, name="day")
FRAME = pd.DataFrame(
    {"price": [2.0, 3, 5, 4, 2, 3, 6, 7, 8], "y": [1.5, 4, 2.5, 7, 3, 6, *[np.nan] * 3]}, DAYS
)
DATA = TimeSeries(FRAME, value="y", covariates=["price"])
PLAIN = TimeSeries(FRAME["y"].dropna(), condition_on=1)
SCENARIO = pd.DataFrame({"price": [10.0, 20, 30]}, DAYS[6:])


def slope():
    return numpyro.sample("slope", dist.Normal(2, TINY / 10))


def regression(data, covariates=None):
    network = networks.AR([], covariate_coef=[slope()])
    return AutoregressiveDistribution(
        network, heads.Gaussian(TINY), data=data, covariates=covariates
    )


def means(model, *args, horizon=3, site="y", **options):
    fit = ardist.to_arviz(at_point(model, *args), horizon=horizon, **options)
    return fit["predictions"][site].mean(["chain", "draw"]).values


READERS = {
    "single steps": (lambda data: dist.Normal(slope() * data.covariates[:, 0], TINY), np.asarray),
    "logs of them": (lambda data: regression(data, np.log(data.covariates)), np.log),
    "the network": (regression, np.asarray),
}


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("reader", READERS)
def test_a_scenario_replaces_the_future_rows_in_their_own_units(reader):
    build, transform = READERS[reader]

    def model(data):
        ardist.observe("y", build(data), data)

    assert_allclose(means(model, DATA), 2 * transform([6, 7, 8]), atol=0.02)
    expected = 2 * transform([10, 20, 30])
    assert_allclose(means(model, DATA, covariates=SCENARIO[::-1]), expected, atol=0.02)
    handler = ardist.forecast(model, 3, covariates={"y": SCENARIO.to_numpy()})
    draws = Predictive(handler, {"slope": jnp.full(2, 2.0)})(KEY, DATA)["y_forecast"]
    assert_allclose(draws, [expected] * 2, atol=0.02)


@pytest.mark.slow
def test_a_scenario_reaches_each_series_of_a_ragged_panel_at_its_own_dates():
    long = pd.concat([FRAME[:6].assign(shop="a"), FRAME[:4].assign(shop="b")]).reset_index()
    data = TimeSeries(long, time="day", id="shop", value="y", covariates=["price"])
    prices = pd.DataFrame(
        {"day": [*DAYS] * 2, "shop": np.repeat(["b", "a"], 9), "price": range(18)}
    )

    def model(data):
        mean = slope() * np.nan_to_num(data.covariates[..., 0])
        ardist.observe("y", dist.Normal(mean, TINY), data)

    assert_allclose(
        means(model, data, horizon=2, covariates=prices), [[30, 32], [8, 10]], atol=0.02
    )


@pytest.mark.slow
def test_without_covariates_in_the_data_the_rows_are_the_networks():
    def model(data):
        ardist.observe("y", regression(data, FRAME[["price"]][:6].to_numpy()), data)

    assert_allclose(means(model, PLAIN, covariates=SCENARIO), [20, 40, 60], atol=0.02)


def closes_over_its_data():
    ardist.observe("y", regression(DATA, np.log(DATA.covariates)), DATA)


def ignores_covariates(data):
    d = AutoregressiveDistribution(networks.AR([], slope()), heads.Gaussian(1.0), len(data))
    ardist.observe("y", d, data)


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        (lambda data: ardist.observe("y", dist.Normal(slope()), data), [PLAIN], "would not reach"),
        (closes_over_its_data, [], "closes over the data"),
        (ignores_covariates, [DATA], r"none of \['y'\] reads those"),
    ],
)
def test_a_scenario_that_cannot_be_used_is_refused(model, args, message):
    with pytest.raises(ValueError, match=message):
        means(model, *args, covariates=SCENARIO)


def lags(data):
    return jnp.concatenate([data.prefix, data.values[:-1]])


def carried_forward(data):
    return pd.Series(np.r_[data.prefix, data.values[:-1]]).ffill().to_numpy()


def by_hand(mean):
    return lambda data: ardist.observe("y", dist.Normal(slope() * mean(data), TINY), data)


ENDS_WITH_ZEROS = TimeSeries([3.0, 5, 2, 0, 0, 0], condition_on=1)
HAND_MADE_LAGS = {
    "as zeros": (lambda data: jnp.nan_to_num(lags(data)), PLAIN),
    "as NaN": (lags, PLAIN),
    "carried forward from the greatest": (carried_forward, TimeSeries([1.0, 2, 3], condition_on=1)),
    "after zeros": (lambda data: jnp.nan_to_num(lags(data)), ENDS_WITH_ZEROS),
    "standardised": (lambda data: jnp.nan_to_num(lags(data) / jnp.nanstd(data.values)), PLAIN),
    "standardised after zeros": (
        lambda data: jnp.nan_to_num(lags(data) / jnp.nanstd(data.values)),
        ENDS_WITH_ZEROS,
    ),
}


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("name", HAND_MADE_LAGS)
def test_lags_made_by_hand_serve_one_step_and_no_more(name):
    mean, data = HAND_MADE_LAGS[name]
    with pytest.raises(ValueError, match=r"forecast of 'y' would rest on.*networks\.Window"):
        means(by_hand(mean), data, horizon=2)
    expected = 2 * data.values[-1:] / (data.values.std() if "standardised" in name else 1)
    assert_allclose(means(by_hand(mean), data, horizon=1), expected, atol=0.02)


@pytest.mark.slow
def test_a_scale_from_the_data_is_no_lag():
    def scale(data):
        return np.nanstd(np.diff(data.values)) + np.nanmean(data.values)

    assert_allclose(means(by_hand(scale), PLAIN), 2 * scale(PLAIN), atol=0.02)


@pytest.mark.slow
def test_another_series_is_read_through_its_forecast_and_not_its_cells():
    def model(driver, data, read):
        walk = AutoregressiveDistribution(
            networks.AR([1.0], 1.0), heads.Gaussian(TINY), data=driver
        )
        x = read(ardist.observe("x", walk, driver), driver)
        ardist.observe("y", dist.Normal(slope() * x, TINY), data)

    assert_allclose(means(model, PLAIN, PLAIN, lambda x, _: x), [14, 16, 18], atol=0.02)
    with pytest.raises(ValueError, match="forecast of 'y' would rest on"):
        means(model, PLAIN, PLAIN, lambda _, driver: np.nan_to_num(driver.values), horizon=1)


def test_an_index_must_stay_inside_its_array():
    def model(data, x):
        ardist.observe("y", dist.Normal(slope() * x[data.time_index], TINY), data)

    assert_allclose(means(model, PLAIN, jnp.arange(8.0)), [10, 12, 14], atol=0.02)
    with pytest.raises(ValueError, match=r"\['y'\] cannot go on.*index 7.*size 7"):
        means(model, PLAIN, jnp.arange(7.0))


@pytest.mark.slow
def test_an_index_inside_a_network_must_stay_inside_its_array_too():
    def model(data, x):
        b = slope()
        network = networks.Window(lambda _, covariates: b * x[covariates[0].astype(int)], 1)
        ardist.observe(
            "y", AutoregressiveDistribution(network, heads.Gaussian(TINY), data=data), data
        )

    assert_allclose(means(model, DATA, jnp.arange(9.0)), [12, 14, 16], atol=0.02)
    message = r"'y' cannot go on: at later steps its network.*index 8"
    with pytest.raises(ValueError, match=message):
        means(model, DATA, jnp.arange(8.0))
    with pytest.raises(ValueError, match=message):
        Predictive(ardist.forecast(lambda: model(DATA, jnp.arange(8.0)), 3), num_samples=2)(KEY)


@pytest.mark.slow
def test_a_latent_series_must_reach_as_far_as_a_series_of_longer_steps():
    def model(days, pairs):
        walk = AutoregressiveDistribution(filters.Trend(1.0, initial_scale=1.0), None, len(days))
        level = numpyro.sample("level", walk)
        ardist.observe("y", dist.Normal(level), days)
        ardist.observe("sums", dist.Normal(level[2 * pairs.time_index + 1]), pairs)

    with pytest.raises(ValueError, match="out of bounds"):
        means(model, TimeSeries(np.arange(6.0)), TimeSeries(np.arange(3.0)))


@pytest.mark.slow
def test_a_deterministic_site_that_reads_the_data_has_no_forecast():
    def model(data):
        mean = numpyro.deterministic("mean", slope() * data.covariates[:, 0])
        numpyro.deterministic("error", np.nan_to_num(data.values) - mean)
        ardist.observe("y", dist.Normal(mean), data)

    assert set(ardist.to_arviz(at_point(model, DATA), horizon=2)["predictions"]) == {"y", "mean"}


def test_observed_values_that_depend_on_a_parameter_are_scored_but_are_not_the_data():
    def model(data):
        errors = data.values - slope() * data.covariates[:, 0]
        d = AutoregressiveDistribution(networks.AR([]), heads.Gaussian(1.0), len(data))
        numpyro.sample("y", d, obs=errors)

    fit = ardist.to_arviz(posterior := at_point(model, DATA))
    expected = stats.norm.logpdf(FRAME["y"] - 2 * FRAME["price"])[:6]
    assert_allclose(fit["log_likelihood"]["y"][0, 0], expected, rtol=1e-2)
    assert not hasattr(fit, "observed_data")
    for forecast in (
        lambda: ardist.to_arviz(posterior, horizon=1),
        lambda: ardist.backtest(KEY, posterior, min_observations=3),
        lambda: Predictive(ardist.forecast(model, 1), num_samples=2)(KEY, DATA),
    ):
        with pytest.raises(ValueError, match=r"values of 'y' depend on a parameter.*covariates="):
            forecast()


def test_an_intervention_from_outside_reaches_the_forecast():
    model = handlers.do(ardist.forecast(by_hand(lambda data: 3.0), 2), {"slope": -4.0})
    draws = Predictive(model, {"slope": jnp.ones(2)})(KEY, PLAIN)
    assert_allclose(draws["y_forecast"], -12, atol=0.02)


@pytest.mark.slow
def test_a_latent_scan_goes_on_from_its_last_state():
    def model(data):
        def step(level, _):
            level = numpyro.sample("level", dist.Normal(level + 1, TINY))
            return level, level

        ardist.observe("y", dist.Normal(scan(step, 0.0, None, len(data))[1], TINY), data)

    draws = {"level": np.tile([0.0, 0, 0, 0, 40], (2, 1))}
    paths = Predictive(ardist.forecast(model, 2), draws)(KEY, PLAIN)
    assert_allclose([paths["y_forecast"], paths["level_forecast"]], [[[41, 42]] * 2] * 2, atol=0.02)


def test_single_steps_under_a_plain_obs_are_pointed_to_observe():
    def model(data):
        numpyro.sample("y", dist.Normal(slope()), obs=data.values)

    with pytest.raises(ValueError, match=r"one of \['y'\].*ardist\.observe"):
        means(model, PLAIN)


@pytest.mark.parametrize("option", [{"horizon": 2}, {"smooth": True}])
def test_a_prior_has_no_forecast_and_says_so(option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}` needs a fit"):
        ardist.to_arviz(Predictive(ignores_covariates, num_samples=2), model_args=(DATA,), **option)


def regression_model(data):
    ardist.observe("y", regression(data), data)


NOT_MODELS = {
    "MCMC": lambda: MCMC(NUTS(regression_model), num_warmup=1, num_samples=1),
    "SVI": lambda: SVI(
        regression_model, AutoNormal(regression_model), numpyro.optim.Adam(0.1), Trace_ELBO()
    ),
    "result of to_arviz": lambda: ardist.to_arviz(at_point(regression_model, DATA)),
    "distribution": lambda: AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), 3),
    "Predictive": lambda: Predictive(regression_model, num_samples=1),
    "guide": lambda: AutoNormal(regression_model),
    "filter": lambda: filters.Trend(1.0),
    "head": heads.Gaussian,
    "data": lambda: DATA,
    "None": lambda: None,
}


@pytest.mark.parametrize("kind", NOT_MODELS)
def test_the_handler_refuses_what_is_not_a_model_and_says_how_to_forecast(kind):
    not_a_model = NOT_MODELS[kind]()
    with pytest.raises(TypeError, match=f"of type {type(not_a_model).__name__}") as error:
        ardist.forecast(not_a_model, 12)
    assert "`ardist.to_arviz(mcmc, horizon=12)`" in str(error.value)
    assert "`d.forecast(data, 12)`" in str(error.value)


def test_the_handler_takes_any_callable_as_a_model():
    class Model:
        def __call__(self, data):
            regression_model(data)

    for model in (Model(), partial(regression_model), handlers.seed(regression_model, 0)):
        assert ardist.forecast(model, 12).fn is model


def test_a_mask_keeps_the_density_of_single_steps():
    y = np.array([[99.0, 101], [0, 0]])
    model = handlers.mask(
        lambda: ardist.observe("y", dist.Normal(100.0), y), np.array([True, False])
    )
    assert_allclose(log_density(model, (), {}, {})[0], 2 * stats.norm.logpdf(1), rtol=1e-6)
