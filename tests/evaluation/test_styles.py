"""One model, written in many styles. Each forecast, backtest and ELPD is held to its closed form.

The model is `y[t] = y[t - 1] / 2 + b * x[t] + noise`, with standard normal `b` and noise.
"""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import arviz as az
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, TimeSeries, filters, heads, networks
from tests.catalog import release_except
from tests.conjugate import exact

KEY, DAYS = jax.random.key(0), pd.date_range("2024-01-01", periods=14, name="day")
X = 2 + np.random.default_rng(0).normal(size=14)
# The last values are far higher, so a posterior or a lag that saw them is far off.
Y = np.random.default_rng(1).normal(size=12) + 12 * (np.arange(12) > 8)
FRAME = pd.DataFrame({"x": X, "y": [*Y, np.nan, np.nan]}, DAYS)
DATA = TimeSeries(FRAME, value="y", covariates=["x"], condition_on=1)
ROWS = {"covariates": X[12:, None]}


def posterior_of_b(end, start=1):
    """Its mean and variance, given the rows from `start` to before `end`."""
    x, errors = X[start:end], Y[start:end] - Y[start - 1 : end - 1] / 2
    return x @ errors / (1 + x @ x), 1 / (1 + x @ x)


def next_two(end, fitted=None, start=1):
    """The means and sds of the two rows from `end` on."""
    mean, variance = posterior_of_b(fitted or end, start)
    loadings = np.array([X[end], X[end] / 2 + X[end + 1]])
    return Y[end - 1] * np.array([0.5, 0.25]) + mean * loadings, np.sqrt(
        variance * loadings**2 + [1, 1.25]
    )


def log_density_of_next_two(end, start=1):
    (mean, variance), x = posterior_of_b(end, start), X[end : end + 2]
    errors = Y[end : end + 2] - Y[end - 1 : end + 1] / 2
    return stats.multivariate_normal.logpdf(errors, mean * x, np.eye(2) + variance * np.outer(x, x))


def network():
    return networks.AR([0.5], covariate_coef=[numpyro.sample("b", dist.Normal())])


def of_arrays(y, x):
    y, rows = np.asarray(y), np.asarray(x)[: len(y), None]
    d = AutoregressiveDistribution(
        network(), heads.Gaussian(1.0), len(y) - 1, prefix=y[:1], covariates=rows
    )
    ardist.observe("y", d, y[1:])


def of_series(data, **arguments):
    d = AutoregressiveDistribution(network(), heads.Gaussian(1.0), data=data, **arguments)
    ardist.observe("y", d, data)


def closure(y, x):
    return lambda: of_arrays(y, x)


@dataclass(frozen=True, slots=True)
class Callable:
    frame: pd.DataFrame

    def values(self):
        return self.frame["y"].dropna()

    def __call__(self):
        of_arrays(self.values(), self.frame["x"])


class Module(eqx.Module):
    y: jax.Array

    def model(self, x):
        of_arrays(self.y, x)


class Settings:
    frame = FRAME

    @classmethod
    def model(cls):
        of_series(TimeSeries(cls.frame, value="y", covariates=["x"], condition_on=1))


def load():
    return FRAME["y"].dropna()


def cyclic():
    data = {"inner": SimpleNamespace(y=Y.tolist(), x=X)}
    data["itself"] = data
    return lambda: of_arrays(data["itself"]["inner"].y, data["inner"].x)


def of_logs(levels):
    assert levels.min() > 0
    of_arrays(np.log(levels[:12]), X)


def by_calendar(data):
    days = np.asarray((data.time - DAYS[0]).days)
    of_series(data, covariates=X[np.r_[days[0] - 1, days], None])


def window(data):
    b = numpyro.sample("b", dist.Normal())

    def step(lags, covariates):
        return lags[-1] / 2 + b * covariates[0]

    d = AutoregressiveDistribution(networks.Window(step, 1), heads.Gaussian(1.0), data=data)
    numpyro.sample("y", d, obs=data)


def two_series(data, other):
    """The second series says nothing of `b`."""
    of_series(data)
    level = numpyro.sample(
        "level", AutoregressiveDistribution(filters.Trend(1.0, initial_scale=1.0), None, len(other))
    )
    ardist.observe("other", dist.Normal(level), other)


UNDATED = TimeSeries(FRAME["y"].dropna(), condition_on=1)
# Each has its model, the model's arguments, and the options of a forecast.
STYLES = {
    "a TimeSeries": (of_series, [DATA], {}),
    "a closure": (closure(Y, X), [], ROWS),
    "a callable dataclass": (Callable(FRAME), [], ROWS),
    "a module's method": (Module(Y.astype(np.float32)).model, [X], ROWS),
    "a class method": (Settings.model, [], {}),
    "a partial": (partial(of_arrays, Y, x=X), [], ROWS),
    "a dict of data": (lambda data: of_series(data["sales"]), [{"sales": DATA, "n": 3}], {}),
    "a cyclic dict": (cyclic(), [], ROWS),
    "a helper that loads": (lambda: of_arrays(load(), X), [], ROWS),
    "logs of the first rows": (of_logs, [np.exp([*Y, 1, 2, 3])], ROWS),
    "handlers": (
        handlers.condition(handlers.scale(lambda: of_series(DATA), 1.0), {"z": 0}),
        [],
        {},
    ),
    "covariates from the calendar": (by_calendar, [UNDATED], {}),
    "a window function": (window, [DATA], {}),
    "two series": (two_series, [DATA, TimeSeries(FRAME["x"][:10])], {}),
}
IN_CI = ["a TimeSeries", "a callable dataclass", "logs of the first rows", "two series"]


def moments(draws, dims="draw"):
    return [draws.mean(dims), draws.std(dims)]


@pytest.mark.slow
@pytest.mark.parametrize("style", release_except(IN_CI, STYLES))
def test_a_style_gives_the_closed_forms(style):
    model, args, options = STYLES[style]
    fit = exact(model, *args)
    predictions = ardist.to_arviz(fit, horizon=2, **options)["predictions"]["y"]
    assert_allclose(moments(predictions, ["chain", "draw"]), next_two(12), atol=0.07)
    options = {"min_observations": 7, "horizon": 2, "site": "y", "progress": False}
    draws = ardist.backtest(KEY, fit, **options)["draws"]
    for origin in (7, 8, 9):
        assert_allclose(moments(draws.sel(origin=origin)), next_two(origin + 1), atol=0.07)
    if hasattr(az, "lfo_cv"):  # Only the first origin's steps are near enough to its draws.
        elpds = ardist.lfo(KEY, fit, **options | {"min_observations": 5, "method": "exact"}).elpd_i
        assert_allclose(elpds[:2], list(map(log_density_of_next_two, (6, 7))), atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("style", ["a TimeSeries", "covariates from the calendar"])
def test_a_window_keeps_its_draws_between_refits(style):
    fit = exact(STYLES[style][0], *STYLES[style][1])
    options = {"start": DAYS[8], "horizon": 2, "window": 4, "progress": False}
    draws = ardist.backtest(KEY, fit, refit_every=2, **options)["draws"]
    for end, fitted in {8: 8, 9: 8, 10: 10}.items():
        expected = next_two(end, fitted, fitted - 4)
        assert_allclose(moments(draws.sel(origin=end - 1)), expected, atol=0.07)
    if hasattr(az, "lfo_cv"):
        elpds = ardist.lfo(KEY, fit, **options | {"start": DAYS[6]}).elpd_i
        assert_allclose(
            elpds[:2], [log_density_of_next_two(end, end - 4) for end in (6, 7)], atol=0.1
        )


def lag_of_an_array(y):
    mean = y[:-1] / 2 + numpyro.sample("b", dist.Normal()) * X[1:12]
    ardist.observe("y", dist.Normal(mean), y[1:])


def lag_of_a_series(data):
    lags = jnp.concatenate([data.prefix, data.values[:-1]])
    mean = lags / 2 + numpyro.sample("b", dist.Normal()) * data.covariates[1:, 0]
    ardist.observe("y", dist.Normal(mean), data)


def lag_as_a_covariate(data):
    network = networks.AR([], covariate_coef=[numpyro.sample("b", dist.Normal()), 0.5])
    ardist.observe("y", AutoregressiveDistribution(network, heads.Gaussian(1.0), data=data), data)


LAGGED = FRAME.assign(lag=FRAME["y"].shift())[1:12]
HAND_MADE_LAGS = {
    "an array": (lag_of_an_array, Y),
    "a TimeSeries": (lag_of_a_series, DATA),
    "a column": (lag_as_a_covariate, TimeSeries(LAGGED, value="y", covariates=["x", "lag"])),
}


@pytest.mark.slow
@pytest.mark.parametrize("holder", HAND_MADE_LAGS)
def test_lags_made_by_hand_are_backtested_one_step_ahead_and_scored_at_any_horizon(holder):
    fit, options = exact(*HAND_MADE_LAGS[holder]), {"min_observations": 7, "progress": False}
    with pytest.raises(ValueError, match=r"'y' would (change|rest on).*networks\.Window"):
        ardist.backtest(KEY, fit, horizon=2, **options)
    draws = ardist.backtest(KEY, fit, stride=2, refit_every=2, **options)["draws"][..., 0]
    expected = [np.array(next_two(end, 8))[:, 0] for end in (8, 10)]
    assert_allclose(np.transpose(moments(draws)), expected, atol=0.07)
    if hasattr(az, "lfo_cv"):
        elpds = ardist.lfo(KEY, fit, min_observations=5, horizon=2, method="exact", progress=False)
        assert_allclose(elpds.elpd_i[:2], list(map(log_density_of_next_two, (6, 7))), atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("hold", [TimeSeries, np.asarray])
def test_a_series_that_reads_another_gets_its_forecast_and_not_its_future(hold):
    def model(first, second):
        d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), len(first))
        mean = ardist.observe("first", d, first) + numpyro.sample("b", dist.Normal(0, 1e-3))
        ardist.observe("second", dist.Normal(mean), second)

    fit = exact(model, hold(Y), hold(X[:12]))
    options = {"min_observations": 9, "site": "second", "progress": False}
    draws = ardist.backtest(KEY, fit, horizon=2, stride=9, **options)["draws"][:, 0]
    assert_allclose(moments(draws), [Y[8] * np.array([0.5, 0.25]), np.sqrt([2, 2.25])], atol=0.07)
    if hasattr(az, "lfo_cv"):
        elpd = ardist.lfo(KEY, fit, **options).elpd_i[0]
        assert_allclose(elpd, stats.norm.logpdf(X[9], Y[8] / 2, np.sqrt(2)), atol=0.1)
