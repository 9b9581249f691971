"""The leak test refuses a model that reads its future, and passes one that does not."""

import argparse
import sys
from dataclasses import dataclass
from functools import cache, partial
from types import MappingProxyType, ModuleType

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from numpyro.distributions.transforms import AffineTransform

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from ardist._evaluation.leaks import refuse_leaks
from ardist._evaluation.matches import Line, matches_in
from ardist._evaluation.rolling import Rolling
from tests.catalog import ar1
from tests.conjugate import at_point

KEY = jax.random.key(0)
PANEL = np.asarray(ar1(0.8, 10).sample(KEY, (2,)), float) + 2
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
    "the next steps": lambda y: scaled(y, covariates=y.shift(1, fill_value=0).to_frame()),
    "the density of 'mean'": with_a_summary,
}


def search_for_leaks(fit, origins=(3,), horizon=1, site=None):
    refuse_leaks(Rolling.of(fit, site, None, origins[0], None), origins, horizon)


@pytest.mark.parametrize("leak", LEAKS)
def test_a_planted_leak_is_caught(leak):
    with pytest.raises(ValueError, match=f"would see its future: {leak}.*argument 'y'"):
        ardist.backtest(KEY, at_point(LEAKS[leak], y=SERIES), min_observations=3, horizon=2)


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
    "nested lists": (SERIES.to_frame().to_numpy().tolist(), lambda rows: np.ravel(rows)),
    "records": (TABLE[["y"]].to_records(), lambda records: records["y"]),
    "a namespace": (argparse.Namespace(y=SERIES), lambda data: data.y),
    "a read-only dict": (MappingProxyType({"y": SERIES}), lambda data: data["y"]),
    "a list of two lengths": ([SERIES[:3], SERIES], lambda data: data[1]),
    "a future that equals the least value": (SERIES.mask(SERIES.index > 2, 5.0), lambda y: y),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("holder", HOLDERS)
def test_the_future_is_found_however_the_data_are_held(holder):
    data, read = HOLDERS[holder]

    def search(known):
        mcmc = at_point(lambda data: scaled(read(data), prior=read(data)[:known].std()), data)
        search_for_leaks(mcmc)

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
    "bound arguments.": lambda known: partial(with_a_prior, y=SERIES, known=known),
    "default arguments": lambda known: lambda y=SERIES: with_a_prior(y, known),
    "attribute 'y'": lambda known: Record(SERIES, known).model,
}


@pytest.mark.parametrize("variable", CLOSURES)
def test_data_that_the_model_closes_over_are_tested_and_left_as_they_were(variable):
    expected = SERIES.to_numpy(copy=True)
    honest, leaky = CLOSURES[variable](4), CLOSURES[variable](10)
    search_for_leaks(at_point(honest))
    with pytest.raises(
        ValueError, match=f"the density of 'scale' would change.*model's {variable}"
    ):
        ardist.backtest(KEY, at_point(leaky), min_observations=3)
    for model in (honest, leaky):
        trace = numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace()
        assert_allclose(trace["y"]["value"], expected[1:], rtol=1e-6)


@pytest.mark.skipif(not hasattr(az, "lfo_cv"), reason="ArviZ is older than 1.3")
def test_lfo_refuses_a_leak_through_a_closure():
    with pytest.raises(ValueError, match="would see its future"):
        ardist.lfo(KEY, at_point(closure(SERIES, 10)), min_observations=3)


def test_an_argument_that_the_model_also_closes_over_is_tested_under_both_names():
    def search(known):
        mcmc = at_point(lambda y: scaled(y, prior=SERIES[:known].std()), SERIES)
        search_for_leaks(mcmc)

    search(known=4)
    with pytest.raises(ValueError, match="would see its future: the density of 'scale'"):
        search(known=10)


def test_an_argument_that_only_equals_the_series_is_no_leak():
    def search(known):
        mcmc = at_point(lambda unused, y: with_a_prior(y, known), SERIES.copy(), SERIES)
        search_for_leaks(mcmc)

    search(known=4)
    with pytest.raises(ValueError, match=r"the density of 'scale' would change.*argument 1"):
        search(known=10)


def test_a_time_series_is_not_read_whole_under_another_name():
    whole = ardist.TimeSeries(TABLE, time="day", value="y", condition_on=1)

    def search(known):
        def model(data):
            scale = numpyro.sample("scale", dist.HalfNormal(whole.values[:known].std()))
            d = AutoregressiveDistribution(networks.AR([0.8]), heads.Gaussian(scale), data=data)
            ardist.observe("y", d, data)

        search_for_leaks(at_point(model, whole))

    search(known=3)
    with pytest.raises(ValueError, match=r"'scale' would change.*variable 'whole'"):
        search(known=9)
    assert len(whole) == 9


def test_a_time_series_is_cut_only_as_an_argument_and_the_model_may_derive_another_from_it():
    def observe(data):
        scale = numpyro.sample("scale", dist.HalfNormal(np.std(data.values)))
        d = AutoregressiveDistribution(networks.AR([0.8]), heads.Gaussian(scale), data=data)
        ardist.observe("y", d, data)

    data = ardist.TimeSeries(TABLE, time="day", value="y", condition_on=1)
    with pytest.raises(ValueError, match=r"density of 'scale' would change.*variable 'data'"):
        ardist.backtest(KEY, at_point(lambda: observe(data)), min_observations=3)

    def of_logs(data):
        observe(ardist.TimeSeries(np.log(data.values), time=data.time, condition_on=1))

    result = ardist.backtest(KEY, at_point(of_logs, data), min_observations=7, progress=False)
    assert_allclose(result["observed"].item(), np.log(SERIES[9]), rtol=1e-6)


def test_a_second_series_is_tested_too_and_one_that_is_out_of_reach_is_refused():
    def both(y, other):
        scaled(y)
        d = ar1(0.5, 10).replace(transform=AffineTransform(other.mean(), 1))
        numpyro.sample("other", d, obs=other)

    def search(*arguments):
        ardist.backtest(KEY, at_point(*arguments), min_observations=3, stride=9, site="y")

    with pytest.raises(ValueError, match=r"`transform` of 'other' would change.*argument 1"):
        search(both, SERIES, PANEL[1])
    with pytest.raises(ValueError, match=r"data of \['other'\] are not among"):
        search(lambda y: both(y, np.arange(10.0)), SERIES)


RNG = np.random.default_rng(0)
COUNTS = pd.Series(RNG.poisson(3, 40), pd.date_range("2024", periods=40))
SHOPS = pd.DataFrame(
    {"day": np.repeat(COUNTS.index, 2), "shop": ["a", "b"] * 40, "y": RNG.poisson(3, 80)}
)


def with_a_scale(scale, data):
    network = networks.AR([0.5], numpyro.sample("level", dist.Normal(0, scale)))
    ardist.observe("y", AutoregressiveDistribution(network, heads.Gaussian(1.0), data=data), data)


def panel(frame):
    return ardist.TimeSeries(frame, time="day", id="shop", value="y")


REAL_SHOPS = SHOPS.assign(y=RNG.normal(size=80)).sample(frac=1, random_state=0)
ORIGINALS = {
    "counts": (COUNTS, ardist.TimeSeries, lambda y, end: y[y.index < end]),
    "a copy of the first rows": (
        COUNTS[:30].copy(),
        lambda _: ardist.TimeSeries(COUNTS),
        lambda y, end: y[y.index < end],
    ),
    "a table by day": (SHOPS, panel, lambda t, end: t.y[t.day < end]),
    "a table by shop": (SHOPS.sort_values(["shop", "day"]), panel, lambda t, end: t.y[t.day < end]),
    "a shuffled table": (REAL_SHOPS, panel, lambda t, end: t.y[t.day < end]),
    "polars": (pl.from_pandas(SHOPS), panel, lambda t, end: t.filter(pl.col("day") < end)["y"]),
}


@pytest.mark.parametrize("name", ORIGINALS)
def test_what_a_time_series_was_made_from_is_found_by_its_values(name):
    original, read, select = ORIGINALS[name]

    def search(end):
        def model(data):
            with_a_scale(select(original, COUNTS.index[end]).std(), data)

        search_for_leaks(at_point(model, read(original)), [20, 25])

    search(end=20)
    with pytest.raises(ValueError, match=r"density of 'level' would change.*variable 'original'"):
        search(end=28)


def test_covariates_that_share_values_with_a_series_are_left_alone():
    sales, promotions = RNG.random((2, 60)) < 0.1

    def model(y):
        covariates = np.c_[promotions, np.arange(60) % 7]
        network = networks.AR([0.1], covariate_coef=numpyro.sample("b", dist.Normal(np.zeros(2))))
        d = AutoregressiveDistribution(network, heads.Bernoulli(), 60, covariates=covariates)
        numpyro.sample("y", d, obs=y)

    search_for_leaks(at_point(model, sales), [30, 40], 3)


class Scaler:
    def scale(self, known):
        return SERIES[:known].std()


HELPERS = ModuleType("helpers")
HELPERS.spread = lambda known: SERIES[:known].std()
INDIRECT = {
    "a helper in a dict": lambda known, helpers={"spread": HELPERS.spread}: helpers["spread"](
        known
    ),
    "a method of a new object": lambda known: Scaler().scale(known),
    "a module": lambda known: HELPERS.spread(known),
    "a cache": cache(HELPERS.spread),
    "a compiled function": jax.jit(HELPERS.spread, static_argnums=0),
}


@pytest.mark.parametrize("name", INDIRECT)
def test_a_scale_is_followed_through_helpers(name):
    def search(known):
        spread = INDIRECT[name]
        search_for_leaks(at_point(lambda y: scaled(y, prior=spread(known)), SERIES.to_numpy()))

    search(known=4)
    with pytest.raises(ValueError, match=r"density of 'scale' would change.*variable 'SERIES'"):
        search(known=10)


def test_a_head_that_is_defined_once_is_tested_with_other_values():
    def head(mean):
        return dist.Normal(mean, SERIES.std())

    def model():
        network = networks.AR([], numpyro.sample("level", dist.Normal()))
        ardist.observe("y", AutoregressiveDistribution(network, head, 10), SERIES)

    with pytest.raises(ValueError, match="the earlier terms of 'y' would change"):
        search_for_leaks(at_point(model))


def asserting(y):
    assert (np.diff(y) >= 0).all() and y.max() <= 1
    return y


WALK = RNG.normal(size=60).cumsum()
MEDIAN = float(np.median(WALK))
COMPUTED = {
    "logs of the first rows": (np.exp(WALK), lambda y: np.log(y[:40]), 21),
    "a threshold": (WALK, lambda y: 1.0 * (y > MEDIAN), 21),
    "differences": (WALK, np.diff, 22),
    "sums of pairs": (WALK, lambda y: y.reshape(-1, 2).sum(1), 42),
    "one column": (np.c_[np.exp(WALK), RNG.normal(size=60)], lambda y: np.log(y[:, 0]), 21),
    "shares that it asserts things of": (np.sort(RNG.random(60)), asserting, 21),
}


@pytest.mark.parametrize("name", COMPUTED)
def test_a_series_that_the_model_computes_is_tested_at_its_source(name):
    source, compute, rows_seen = COMPUTED[name]

    def search(known):
        def model(source):
            y, level = (
                compute(source),
                numpyro.sample("level", dist.Normal(0, source[:known].std())),
            )
            d = AutoregressiveDistribution(networks.AR([], level), heads.Gaussian(1.0), len(y) - 1)
            numpyro.sample("y", d, obs=y[1:])

        search_for_leaks(at_point(model, source), [20, 22, 25], 2)

    search(known=rows_seen)
    with pytest.raises(ValueError, match="density of 'level' would change"):
        search(known=len(source))


def test_an_object_that_resists_inspection_is_left_alone(tmp_path):
    np.savez(tmp_path / "priors.npz", scale=1.0)
    with np.load(tmp_path / "priors.npz") as priors:
        fit = at_point(lambda y: scaled(y, prior=priors["scale"] * y.std()), SERIES)
        with pytest.raises(ValueError, match="the density of 'scale' would change"):
            search_for_leaks(fit)


def test_the_users_variables_never_hold_other_values():
    expected, seen = SERIES.sum(), set()

    def model():
        original = sys.modules[__name__].SERIES  # as another thread would read it
        seen.add((original.sum() == expected, SERIES is original))
        with_a_prior(SERIES, 4)

    search_for_leaks(at_point(model))
    assert seen == {(True, True), (True, False)}


def test_sparse_series_and_regimes_are_not_found_by_chance():
    sales, promotions = 1.0 * (RNG.random((2, 200, 120)) < 0.05)
    regimes = 1.0 * (np.arange(120) > RNG.integers(20, 100, (200, 1)))
    covariates = np.stack([promotions, RNG.normal(size=sales.shape), regimes[::-1]], -1)
    lines = [Line(values, np.arange(120)) for values in (*sales, *regimes)]
    assert matches_in(covariates, lines) == []
    counts = 1.0 * RNG.poisson(2, sales.shape)
    matches = matches_in(counts.T, [Line(values, np.arange(120)) for values in counts])
    assert np.array_equal([counts.T.flat[cells] for cells, _ in matches], counts)
