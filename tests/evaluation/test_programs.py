"""Refits compile once, and no call meets the program of another model."""

from contextlib import contextmanager

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import nuts, shift

KEY, SETTINGS = jax.random.key(0), {"coef": 0.5}
DRAWS = "chain", "draw"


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


def series(seed):
    dates = pd.date_range(f"{2000 + seed}", periods=30, freq="MS")
    y = pd.Series(np.random.default_rng(seed).normal(size=30), dates)
    return ardist.TimeSeries(y, condition_on=1)


def ar(data):
    head = heads.Gaussian(numpyro.sample("scale", dist.LogNormal()))
    d = AutoregressiveDistribution(networks.AR([SETTINGS["coef"]]), head, data=data)
    ardist.observe("y", d, data)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"window": 15}, {"window": 15, "refit_every": 2}])
def test_more_origins_compile_nothing_more(options, monkeypatch):
    # Otherwise earlier tests would decide in which run a shared function frees its programs.
    monkeypatch.setattr("ardist._util.compiling.MOST_PROGRAMS", np.inf)
    mcmc, counts = nuts(ar, series(0), draws=20), []
    for first in 27, 27, 23:  # The first run also compiles the small programs that JAX keeps.
        with compiling() as programs:
            ardist.backtest(KEY, mcmc, min_observations=first, progress=False, **options)
        counts.append(programs)
    assert 0 < len(counts[1]) == len(counts[2])


@pytest.mark.slow
def test_other_data_or_a_changed_global_never_meet_a_stale_program(monkeypatch):
    for seed, coef in (0, 0.5), (1, 0.5), (1, -0.3):
        monkeypatch.setitem(SETTINGS, "coef", coef)
        fit = ardist.to_arviz(nuts(ar, data := series(seed), draws=5))
        y, scales = np.r_[data.prefix, data.values], fit["posterior"]["scale"].values[..., None]
        expected = stats.norm.logpdf(y[1:], coef * y[:-1], scales)
        assert_allclose(fit["log_likelihood"]["y"], expected, rtol=1e-4)


def with_offset(offset):
    def model(y):
        head = heads.Gaussian(numpyro.sample("scale", dist.LogNormal()))
        d = AutoregressiveDistribution(lambda x: 0.1 * shift(x) + offset, head, len(y))
        numpyro.sample("y", d, obs=y)

    return model


def test_a_second_model_is_scored_with_the_array_that_it_closes_over():
    """JAX leaves a constant of over 1,024 bytes out of a program's text."""
    scales = np.array([[0.5, 2.0]], np.float32)
    for seed in range(2):
        offset, y = np.random.default_rng(seed).normal(size=(2, 300)).astype(np.float32)
        draws = xr.DataTree.from_dict({"posterior": xr.Dataset({"scale": (DRAWS, scales)})})
        fit = ardist.to_arviz(draws, model=with_offset(offset), model_args=(y,))
        expected = stats.norm.logpdf(y, 0.1 * shift(y) + offset, scales[..., None])
        assert_allclose(fit["log_likelihood"]["y"], expected, rtol=1e-4)
