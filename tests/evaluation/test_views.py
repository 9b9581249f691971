"""Whichever form of the data a refit gets, each forecast is that of the data before its origin."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, TimeSeries, filters, heads, networks
from tests.conjugate import at_point

KEY, TINY, DAYS = jax.random.key(0), 1e-3, pd.date_range("2024-01-01", periods=16, name="day")
Y = 10 + np.random.default_rng(0).normal(size=16)
DATA = TimeSeries(pd.Series(Y, DAYS), condition_on=3)


def one():
    return numpyro.sample("one", dist.Normal(1, TINY / 100))


def forecasts(model, *args, **options):
    result = ardist.backtest(KEY, at_point(model, *args), progress=False, **options)
    return result["draws"].mean("draw")


SHOPS = pd.DataFrame(
    {"day": [*DAYS, *DAYS[8:]], "shop": ["a"] * 16 + ["b"] * 8, "x": np.arange(24.0)}
)
REGRESSIONS = {
    "single steps": lambda data: dist.Normal(
        one() * np.nan_to_num(data.covariates[:, 1:, 0]), TINY
    ),
    "a filter": lambda data: AutoregressiveDistribution(
        filters.SARIMA(TINY, covariate_coef=[one()]), data=data
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_series_that_begins_at_the_origin_has_its_own_covariates(name):
    data = TimeSeries(
        SHOPS.assign(y=SHOPS.x + TINY),
        time="day",
        id="shop",
        value="y",
        covariates=["x"],
        condition_on=1,
    )

    def model(data):
        ardist.observe("y", REGRESSIONS[name](data), data)

    means = forecasts(model, data, start=DAYS[8], horizon=2, window=5).sel(shop="b")
    assert_allclose(means[:3], [[np.nan] * 2, [17, 18], [18, 19]], atol=0.02)


def third_lag(data):
    return jnp.nan_to_num(jnp.concatenate([data.prefix, data.values[:-3]]))


def seasonal(data, scale=lambda data: TINY):
    ardist.observe("y", dist.Normal(one() * third_lag(data), scale(data)), data)


def with_a_scale(data):
    seasonal(data, lambda data: TINY * jnp.nanstd(data.values))


@pytest.mark.slow
def test_lags_made_by_hand_read_the_new_values_between_refits():
    options = {"min_observations": 6, "refit_every": 5}
    assert_allclose(forecasts(seasonal, DATA, window=4, **options)[:, 0], Y[6:-3], atol=0.02)
    with pytest.raises(ValueError, match=r"both lags and a scale.*refit_every=1"):
        forecasts(with_a_scale, DATA, **options)
    means = forecasts(with_a_scale, DATA, min_observations=6, refit_every=3)
    assert_allclose(means[:, 0], Y[6:-3], atol=0.02)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(az, "lfo_cv"), reason="ArviZ is older than 1.3")
def test_lfo_reads_earlier_steps_of_its_own_series_and_of_no_other():
    options = {"min_observations": 8, "horizon": 4, "progress": False}
    fit = at_point(lambda data: seasonal(data, lambda _: 1.0), DATA, draws=20)
    terms = stats.norm.logpdf(Y[11:], Y[8:-3])
    elpds = ardist.lfo(KEY, fit, window=4, **options).elpd_i
    assert_allclose(elpds, [terms[:4].sum(), terms[1:].sum()], atol=0.02)

    def model(data, other):
        ardist.observe("y", dist.Normal(one() * third_lag(other)), data)

    with pytest.raises(ValueError, match="forecast of 'y' would rest on"):
        ardist.lfo(
            KEY, at_point(model, DATA, TimeSeries(pd.Series(-Y, DAYS), condition_on=3)), **options
        )


@pytest.mark.slow
def test_a_lag_that_matters_at_one_origin_alone_is_refused():
    def model(data):
        is_promoted = np.isin(data.time, DAYS[[11]])
        lags = jnp.nan_to_num(jnp.concatenate([data.prefix[-1:], data.values[:-1]]))
        ardist.observe("y", dist.Normal(one() * is_promoted * lags), data)

    with pytest.raises(ValueError, match="forecast of 'y' would rest on"):
        forecasts(model, DATA, min_observations=4, horizon=2)


def test_a_second_series_under_a_plain_obs_is_not_left_uncut():
    def model(y, other):
        level = numpyro.sample("level", dist.Normal())
        ardist.observe("y", dist.Normal(level), y)
        numpyro.sample("other", dist.Normal(level), obs=other)

    with pytest.raises(ValueError, match=r"'other' observes an array.*ardist\.observe"):
        forecasts(model, Y, -Y, min_observations=8)


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_a_model_that_fails_before_a_series_begins_is_told_so():
    def model(data):
        level = numpyro.sample("level", dist.Normal(np.nanmean(data.values, -1)))
        ardist.observe("y", dist.Normal(level[:, None]), data)

    with pytest.raises(ValueError, match=r"before step 4. A series has no values yet"):
        forecasts(model, TimeSeries(SHOPS, time="day", id="shop"), min_observations=4)


@pytest.mark.release
def test_a_window_of_counts_need_not_hold_a_gap():
    def model(data):
        network = networks.AR([], numpyro.sample("level", dist.Normal(1, 1)))
        ardist.observe("y", AutoregressiveDistribution(network, heads.Poisson(), data=data), data)

    mcmc = MCMC(ardist.GapGibbs(NUTS(model)), num_warmup=200, num_samples=2000, progress_bar=False)
    mcmc.run(KEY, TimeSeries([40, np.nan, 50, 2, 3, 2, 9]))
    draws = ardist.backtest(KEY, mcmc, min_observations=6, window=3, progress=False)["draws"]
    grid = np.linspace(-3, 4, 400)
    weights = stats.norm.pdf(grid, 1) * np.exp(7 * grid - 3 * np.exp(grid))
    assert_allclose(draws.mean(), weights @ np.exp(grid) / weights.sum(), atol=0.2)
