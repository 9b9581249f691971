"""A second call on other data of the same shape compiles nothing, and gives its own result."""

import sys
from contextlib import contextmanager

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks
from ardist._base.compiling import shared_jit
from tests.catalog import nuts

KEY, SETTINGS = jax.random.key(0), {"coef": 0.5}


@contextmanager
def compiling():
    programs = []

    def note(event, *span, fun_name=None, **_):
        programs.extend([fun_name] * ("backend_compile" in event))

    jax.monitoring.register_event_time_span_listener(note)
    try:
        yield programs
    finally:
        jax.monitoring.unregister_event_time_span_listener(note)


def series(seed, gaps=()):
    dates = pd.date_range(f"{2000 + seed}", periods=30, freq="MS")
    y = pd.Series(np.random.default_rng(seed).normal(size=30), dates)
    return ardist.TimeSeries(y.drop(dates[list(gaps)]), condition_on=1)


def ar(data):
    head = heads.Gaussian(numpyro.sample("scale", dist.LogNormal()))
    d = AutoregressiveDistribution(networks.AR([SETTINGS["coef"]]), head, data=data)
    ardist.observe("y", d, data)


def level(data):
    f = filters.Structural(numpyro.sample("scale", dist.LogNormal()), level=filters.Trend(0.1))
    ardist.observe("y", AutoregressiveDistribution(f, data=data), data)


def everything(mcmc):
    ardist.to_arviz(mcmc, horizon=3)
    ardist.backtest(KEY, mcmc, min_observations=26, horizon=2, progress=False)
    if sys.version_info >= (3, 12):
        ardist.lfo(KEY, mcmc, min_observations=26, progress=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "gaps"), [(ar, ([], [])), pytest.param(level, ([5], [9]), marks=pytest.mark.release)]
)
def test_other_data_of_the_same_shape_compile_nothing(model, gaps):
    first, second = (nuts(model, series(seed, gaps[seed]), draws=100) for seed in range(2))
    everything(first)
    with compiling() as programs:
        everything(second)
    assert programs == []


@pytest.mark.slow
def test_other_data_or_a_changed_global_never_meet_a_stale_program(monkeypatch):
    for seed, coef in (0, 0.5), (1, 0.5), (1, -0.3):
        monkeypatch.setitem(SETTINGS, "coef", coef)
        fit = ardist.to_arviz(nuts(ar, data := series(seed), draws=5))
        y, scales = np.r_[data.prefix, data.values], fit["posterior"]["scale"].values[..., None]
        expected = stats.norm.logpdf(y[1:], coef * y[:-1], scales)
        assert_allclose(fit["log_likelihood"]["y"], expected, rtol=1e-4)


def test_programs_that_differ_in_a_number_or_a_callback_are_not_shared():
    for number in 1.0, 2.0:
        assert shared_jit(lambda x, number=number: x * number)(3.0) == 3 * number
        host = lambda number=number: np.float32(number)  # noqa: E731
        assert shared_jit(lambda x, host=host: jax.pure_callback(host, x))(np.float32(0)) == number
