"""A column whose name is one of ours works, or is refused with "rename"."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ardist
from ardist import AutoregressiveDistribution, TimeSeries, heads, networks
from tests.catalog import nuts

DAYS = pd.date_range("2024-01-01", periods=6)
FRAME = pd.DataFrame({"id": np.repeat(["a", "b"], 6), "day": np.tile(DAYS, 2), "y": range(12)})


def read(id="id", time="day", is_ragged=False):
    frame = FRAME[: len(FRAME) - is_ragged].set_axis([id, time, "sales"], axis=1)
    return TimeSeries(frame, time=time, id=id)


def walk(data, scale=1e-3):
    return AutoregressiveDistribution(networks.AR([1.0]), heads.Gaussian(scale), data=data)


def table_of(data):
    return ardist.forecast_table(walk(data).forecast(data, 1), [0.5])


@pytest.mark.slow(after=2)
@pytest.mark.parametrize(
    ("id", "time"),
    [
        ("lead", "day"),
        ("quantile", "draw"),
        ("origin", "lead"),
        ("variable", "chain"),
        ("y", "day"),
    ],
)
def test_names_that_clash_only_inside_work(id, time):
    table = table_of(read(id, time))
    assert list(table) == [id, time, "mean", "q0.5"] and list(table[id]) == ["a", "b"]
    assert (table[time] == "2024-01-07").all()
    assert_allclose(table["mean"], [5, 11], atol=0.01)


@pytest.mark.slow(after=2)
@pytest.mark.parametrize(
    "options",
    [{"id": name} for name in ("chain", "draw", "time", "mean", "q0.5", "y_time")]
    + [{"time": "mean"}, {"id": "lead", "is_ragged": True}],
)
def test_names_that_a_result_needs_are_refused(options):
    name = next(iter(options.values()))
    with pytest.raises(ValueError, match=f"'{name}'.*Rename"):
        table_of(read(**options))


def fitted(name):
    def model(data):
        ardist.observe("y", walk(data, numpyro.sample("scale", dist.LogNormal())), data)

    return nuts(model, read(name), draws=5)


@pytest.mark.slow
def test_a_backtest_refuses_ids_that_are_named_as_its_own_dims():
    with pytest.raises(ValueError, match=r"`backtest` needs the name 'origin'.*Rename"):
        ardist.backtest(jax.random.key(0), fitted("origin"), min_observations=4, progress=False)
