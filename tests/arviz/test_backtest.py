"""Rolling-origin forecasts, against a conjugate model's closed form."""

from dataclasses import dataclass
from functools import partial

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions.transforms import AffineTransform
from numpyro.infer import MCMC, NUTS
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks
from ardist._evaluation.leaks import refuse_leaks
from ardist._evaluation.refits import Refits
from ardist._util.compat import is_eager
from tests.catalog import ar1, nuts

KEY, TRACES = jax.random.key(0), []
PANEL = np.asarray(ar1(0.8, 10).sample(KEY, (2,)), float) + 2
PRICES = np.random.default_rng(0).normal(size=(10, 1))


def model(y, lengths=None):
    """AR(0.8) with a normal prior on the intercept, so that the data are jointly normal."""
    TRACES.extend([1] * (not is_eager()))
    network = networks.AR([0.8], numpyro.sample("intercept", dist.Normal()), covariate_coef=[1.0])
    d = AutoregressiveDistribution(
        network, heads.Gaussian(1.0), 10, lengths=lengths, covariates=PRICES
    )
    with numpyro.plate("series", len(y)):
        ardist.observe("y", d, y)


def closed_form(y, origin):
    """The mean and sd of every value, given those before the origin."""
    factor = np.kron(np.eye(len(y)), np.linalg.inv(np.eye(10) - 0.8 * np.eye(10, k=-1)))
    mean, cov = factor @ np.tile(PRICES[:, 0], len(y)), factor @ (np.eye(y.size) + 1) @ factor.T
    seen = (~np.isnan(y) & (np.arange(10) < origin)).ravel()
    weights = cov[:, seen] @ np.linalg.inv(cov[np.ix_(seen, seen)])
    mean, cov = mean + weights @ (y.ravel() - mean)[seen], cov - weights @ cov[seen]
    return mean.reshape(y.shape), np.sqrt(np.abs(cov.diagonal())).reshape(y.shape)


def test_a_ragged_panel_with_gaps_and_a_future_that_would_show(capsys):
    y = PANEL.copy()
    y[0, [3, 7]] = y[1, 7:] = np.nan
    y[0, 8:] += 50  # A posterior that saw these would be far off.
    days = pd.date_range("2024", periods=10)
    mcmc = nuts(model, pd.DataFrame(y, columns=days), np.array([10, 7]), draws=4000)
    result = ardist.backtest(KEY, mcmc, min_observations=2, horizon=2, stride=2)
    assert result["draws"].dims == ("draw", "origin", "lead", "series")
    assert (
        result["origin"].values.tolist() == [2, 4, 6, 8] and "backtest" in capsys.readouterr().err
    )
    assert_array_equal(result["time"].sel(origin=4), days[4:6])
    for origin in (2, 4, 6, 8):
        own = result.sel(origin=origin)
        mean, sd, seen = (a[:, origin : origin + 2].T for a in (*closed_form(y, origin), y))
        mean[:, 1] += np.nan if origin == 8 else 0  # That series ended before the origin.
        assert_allclose(own["observed"], seen, rtol=1e-6)
        assert_allclose(own["draws"].mean("draw"), mean, atol=0.13)
        z = (seen - mean) / sd
        crps = sd * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
        assert_allclose(own["crps"], crps, atol=0.1)
        assert_allclose(own["pit"], stats.norm.cdf(z), atol=0.04)


@pytest.mark.slow
def test_more_origins_trace_no_more():
    mcmc, counts = nuts(model, PANEL, draws=10), []
    for first in (8, 2):
        TRACES.clear()
        ardist.backtest(KEY, mcmc, min_observations=first, progress=False)
        counts.append(len(TRACES))
    assert counts[0] == counts[1]


SERIES = pd.Series(PANEL[0] + 10)


def scaled(y, transform=None, prior=1.0, prefix=None, **arguments):
    scale = numpyro.sample("scale", dist.HalfNormal(prior))
    network = networks.AR([0.8], covariate_coef=[1.0] if arguments else None)
    prefix = y[:1] if prefix is None else prefix
    d = AutoregressiveDistribution(
        network, heads.Gaussian(scale), 9, prefix=prefix, transform=transform, **arguments
    )
    numpyro.sample("y", d, obs=y[1:])


def with_a_summary(y):
    scaled(y)
    numpyro.sample("mean", dist.Normal(), obs=y.mean())


LEAKS = {
    "parameter 0 of the `transform`": lambda y: scaled(y, AffineTransform(y.mean(), 1)),
    "parameter 1 of the `transform`": lambda y: scaled(y, AffineTransform(0, y[:6].std())),
    "the `prefix`": lambda y: scaled(y, prefix=y[-1:]),
    "the density of 'scale'": lambda y: scaled(y, prior=y.std()),
    "the earlier values": lambda y: scaled(y - y.mean(), prefix=[0.0]),
    "the `covariates`": lambda y: scaled(y, covariates=y.shift(1, fill_value=0).to_frame()),
    "the density of 'mean'": with_a_summary,
}


def briefly(model, *args, **kwargs):
    mcmc = MCMC(NUTS(model), num_warmup=0, num_samples=2, progress_bar=False)
    mcmc.run(KEY, *args, **kwargs)
    return mcmc


@pytest.mark.slow
@pytest.mark.parametrize("leak", LEAKS)
def test_a_planted_leak_is_caught(leak):
    with pytest.raises(ValueError, match=f"would see its future: {leak}.*argument 'y'"):
        ardist.backtest(KEY, briefly(LEAKS[leak], y=SERIES), min_observations=3, horizon=2)


@dataclass(frozen=True)
class Record:
    y: pd.Series
    known: int = 0

    def model(self):
        with_a_prior(self.y, self.known)


def with_a_prior(y, known):
    scaled(y, prior=y[:known].std())


TABLE = pd.DataFrame({"day": pd.date_range("2024", periods=10), "shop": "a", "y": SERIES})
HOLDERS = {
    "a Dataset": (xr.Dataset({"y": ("time", SERIES)}), lambda data: data["y"].to_series()),
    "a table in a dict in a tuple": (({"sales": TABLE},), lambda data: data[0]["sales"].y),
    "rows that are held out": (pd.concat([SERIES, SERIES + 5]), lambda y: y[:10]),
    "empty rows": (SERIES.reindex(range(20)), lambda y: y.dropna()),
    "a long table": (pd.concat([TABLE, TABLE.assign(shop="b")]), lambda t: t.y[t.shop == "a"]),
    "newest first": (SERIES[::-1], lambda y: y.sort_index()),
    "levels, for a model of logs": (SERIES, np.log),
    "a dataclass": (Record(SERIES), lambda data: data.y),
    "a list of two lengths": ([SERIES[:3], SERIES], lambda data: data[1]),
    "a future that equals the least value": (SERIES.mask(SERIES.index > 2, 5.0), lambda y: y),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("holder", HOLDERS)
def test_the_future_is_found_however_the_data_are_held(holder):
    data, read = HOLDERS[holder]

    def search(known):
        mcmc = briefly(lambda data: scaled(read(data), prior=read(data)[:known].std()), data)
        refuse_leaks(Refits(KEY, mcmc, None), [3], 1)

    search(known=4)
    with pytest.raises(ValueError, match="would see its future: the density of 'scale'"):
        search(known=10)


def reads_a_global(known):
    with_a_prior(SERIES, known)


def closure(y, known):
    return lambda: with_a_prior(y, known)


CLOSURES = {
    "variable 'SERIES'": lambda known: lambda: reads_a_global(known),
    "variable 'y'": lambda known: numpyro.handlers.scale(closure(SERIES, known), 1.0),
    "bound arguments": lambda known: partial(with_a_prior, SERIES, known),
    "bound argument 'y'": lambda known: partial(with_a_prior, y=SERIES, known=known),
    "default arguments": lambda known: lambda y=SERIES: with_a_prior(y, known),
    "attribute 'y'": lambda known: Record(SERIES, known).model,
}


@pytest.mark.slow
@pytest.mark.parametrize("variable", CLOSURES)
def test_data_that_the_model_closes_over_are_tested_and_left_as_they_were(variable):
    expected = SERIES.to_numpy(copy=True)
    honest, leaky = CLOSURES[variable](4), CLOSURES[variable](10)
    refuse_leaks(Refits(KEY, briefly(honest), None), [3], 1)
    with pytest.raises(ValueError, match=f"the density of 'scale' changes.*model's {variable}"):
        ardist.backtest(KEY, briefly(leaky), min_observations=3)
    for model in (honest, leaky):
        trace = numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace()
        assert_allclose(trace["y"]["value"], expected[1:], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(az, "lfo_cv"), reason="ArviZ is older than 1.3")
def test_lfo_refuses_a_leak_through_a_closure():
    with pytest.raises(ValueError, match="would see its future"):
        ardist.lfo(KEY, briefly(closure(SERIES, 10)), min_observations=3)


@pytest.mark.slow
def test_an_argument_that_the_model_also_closes_over_is_tested_under_both_names():
    def search(known):
        mcmc = briefly(lambda y: scaled(y, prior=SERIES[:known].std()), SERIES)
        refuse_leaks(Refits(KEY, mcmc, None), [3], 1)

    search(known=4)
    with pytest.raises(ValueError, match="would see its future: the density of 'scale'"):
        search(known=10)


@pytest.mark.slow
def test_an_argument_that_only_equals_the_series_is_no_leak():
    def search(known):
        mcmc = briefly(lambda unused, y: with_a_prior(y, known), SERIES.copy(), SERIES)
        refuse_leaks(Refits(KEY, mcmc, None), [3], 1)

    search(known=4)
    with pytest.raises(ValueError, match=r"the density of 'scale' changes.*argument 1"):
        search(known=10)


@pytest.mark.slow
def test_a_time_series_is_not_read_whole_under_another_name():
    whole = ardist.TimeSeries(TABLE, time="day", value="y", condition_on=1)

    def search(known):
        def model(data):
            scale = numpyro.sample("scale", dist.HalfNormal(whole.values[:known].std()))
            d = AutoregressiveDistribution(networks.AR([0.8]), heads.Gaussian(scale), data=data)
            ardist.observe("y", d, data)

        refuse_leaks(Refits(KEY, briefly(model, whole), None), [3], 1)

    search(known=3)
    with pytest.raises(ValueError, match="'scale' changes with the model's variable 'whole'"):
        search(known=9)
    assert len(whole) == 9


@pytest.mark.slow
def test_a_time_series_must_be_an_argument_but_the_model_may_derive_another_from_it():
    def observe(data):
        scale = numpyro.sample("scale", dist.HalfNormal(np.std(data.values)))
        d = AutoregressiveDistribution(networks.AR([0.8]), heads.Gaussian(scale), data=data)
        ardist.observe("y", d, data)

    data = ardist.TimeSeries(TABLE, time="day", value="y", condition_on=1)
    with pytest.raises(ValueError, match=r"data of \['y'\] are not among the model's arguments"):
        ardist.backtest(KEY, briefly(lambda: observe(data)), min_observations=3)

    def of_logs(data):
        observe(ardist.TimeSeries(np.log(data.values), time=data.time, condition_on=1))

    result = ardist.backtest(KEY, briefly(of_logs, data), min_observations=7, progress=False)
    assert_allclose(result["observed"].item(), np.log(SERIES[9]), rtol=1e-6)


@pytest.mark.slow
def test_a_second_series_is_tested_too_and_one_that_is_out_of_reach_is_refused():
    def both(y, other):
        scaled(y)
        d = ar1(0.5, 10).replace(transform=AffineTransform(other.mean(), 1))
        numpyro.sample("other", d, obs=other)

    def search(*arguments):
        ardist.backtest(KEY, briefly(*arguments), min_observations=3, stride=9, site="y")

    with pytest.raises(ValueError, match=r"`transform` of 'other' changes.*argument 1"):
        search(both, SERIES, PANEL[1])
    with pytest.raises(ValueError, match=r"data of \['other'\] are not among"):
        search(lambda y: both(y, np.arange(10.0)), SERIES)


@pytest.mark.release
@pytest.mark.filterwarnings("ignore:The refits had")
def test_a_forecast_is_the_same_whatever_its_future_holds():
    """With a scale from the first values, a filter of vector steps, and a second series."""

    def honest(table):
        y, scale = table[["a", "b"]], numpyro.sample("scale", dist.LogNormal())
        f = filters.StateSpace(1.0, [[1], [1]], scale**2, np.eye(2), diffuse=[True])
        transform = AffineTransform(y[:3].mean(), y[:3].std())
        ardist.observe(
            "y",
            AutoregressiveDistribution(f, f.head, (9, 2), prefix=y[:1], transform=transform),
            y[1:],
        )
        numpyro.sample("other", ar1(0.5, 10).replace(head=heads.Gaussian(scale)), obs=table["c"])

    table = pd.DataFrame({"a": PANEL[0], "b": PANEL[1], "c": PRICES[:, 0], "note": "text"})
    table.loc[[4, 8], "a"] = np.nan
    other = table.copy()
    other.loc[7:, ["a", "b", "c"]] *= -3
    first, second = (
        ardist.backtest(
            KEY, nuts(honest, t, draws=50), min_observations=6, site="y", progress=False
        )
        for t in (table, other)
    )
    assert_array_equal(first["draws"].sel(origin=6), second["draws"].sel(origin=6))
    assert (first["draws"].sel(origin=8) != second["draws"].sel(origin=8)).all()
    assert first["crps"].sel(origin=7, lead=1).isnull().values.tolist() == [True, False]


@pytest.mark.slow
def test_counts_with_gaps():
    def counts(y):
        network = networks.AR([], numpyro.sample("level", dist.Normal(1, 1)))
        ardist.observe("y", AutoregressiveDistribution(network, heads.Poisson(), len(y)), y)

    y = np.array([2, np.nan, 3, 2, np.nan, 40, 50])
    mcmc = MCMC(ardist.GapGibbs(NUTS(counts)), num_warmup=300, num_samples=2000, progress_bar=False)
    mcmc.run(KEY, y)
    result = ardist.backtest(KEY, mcmc, min_observations=5, stride=5, progress=False)
    grid = np.linspace(-3, 4, 400)
    weights = stats.norm.pdf(grid, 1) * np.exp(7 * grid - 3 * np.exp(grid))
    assert_allclose(result["draws"].mean(), weights @ np.exp(grid) / weights.sum(), atol=0.2)
    with pytest.raises(ValueError, match="need 8 steps, but 'y' has 7"):
        ardist.backtest(KEY, mcmc, min_observations=5, horizon=3)
