"""A second call, with new numbers of the same shapes, compiles nothing."""

import gc

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions.transforms import AffineTransform
from numpyro.infer.util import log_density
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks
from tests.catalog import ar1

PROGRAMS = []


@pytest.fixture(scope="module", autouse=True)
def listening():
    def note(event, *span, fun_name=None, **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            PROGRAMS.append(fun_name)

    jax.monitoring.register_event_time_span_listener(note)
    yield
    jax.monitoring.unregister_event_time_span_listener(note)


def with_a_filter(key, rng):
    y = rng.normal(size=12).cumsum()
    y[rng.integers(2, 12)] = np.nan
    f = filters.Structural(rng.uniform(0.5, 1), level=filters.Trend(rng.uniform(0.5, 1)))
    scale = AffineTransform(*rng.uniform(1, 2, 2))
    d = AutoregressiveDistribution(f, f.head, 11, prefix=y[:1], transform=scale)
    d.forecast(y[1:], 3).sample(key), d.smooth(y[1:]), d.residuals(key, y[1:])
    d.impute(key, y[1:], ~np.isnan(y[1:]), 2)


def with_tokens(key, rng):
    network, inputs = networks.Markov(rng.normal(size=(3, 3))), {"order": rng.permutation(5)}
    d = AutoregressiveDistribution(network, heads.Categorical(3), 5, **inputs)
    x = d.sample(key, (2,), temperature=rng.uniform(0.5, 0.9), top_p=rng.uniform(0.5, 0.9))
    d.replace(lengths=rng.integers(1, 6, 2)).log_prob(x), d.conditionals(x), d.beam_search(2)


def checking(key, rng):
    network = networks.AR(rng.uniform(-0.4, 0.4, 2))
    AutoregressiveDistribution(network, heads.Gaussian(rng.uniform(1, 2)), 4).check(key)


def training(key, rng):
    x = np.where(rng.random((40, 3)) < 0.2, np.nan, rng.normal(size=(40, 3)))
    d = AutoregressiveDistribution(
        networks.AnyOrder(3, 2, width=4, depth=1, key=key), heads.Gaussian(), 3
    )
    ardist.fit(key, d, x, max_epochs=2, progress=False)[0].sample(key)


@pytest.mark.slow
@pytest.mark.parametrize("job", [with_a_filter, with_tokens, checking, training])
def test_new_numbers_compile_nothing(job, monkeypatch):
    monkeypatch.setattr("ardist._util.compiling.MOST_PROGRAMS", np.inf)
    counts = [len(PROGRAMS)]
    for seed in range(2):
        job(jax.random.key(seed), np.random.default_rng(seed))
        counts.append(len(PROGRAMS))
    assert counts[1] > counts[0] and PROGRAMS[counts[1] :] == []


def test_censored_counts_are_a_few_programs_outside_jit():
    """NumPyro searches for a start in this way. One program for each operation would be 250."""
    y = np.arange(37) % 9

    def model(rate):
        ardist.observe("y", dist.Poisson(rate), y, upper=7)

    before = len(PROGRAMS)
    slope = jax.grad(lambda rate: log_density(model, (rate,), {}, {})[0])(4.0)
    assert 0 < len(PROGRAMS) - before < 40
    hazard = stats.poisson.pmf(6, 4) / stats.poisson.sf(6, 4)
    assert slope == pytest.approx(np.where(y < 7, y / 4 - 1, hazard).sum(), rel=1e-4)


@pytest.mark.slow
def test_programs_are_freed_so_that_memory_maps_stay_bounded(monkeypatch):
    monkeypatch.setattr("ardist._util.compiling.MOST_PROGRAMS", 3)
    client, counts = jax.devices()[0].client, []
    gc.collect()
    gc.freeze()  # so that each collection leaves out what earlier tests made
    for steps in range(101, 113):
        ar1(0.5, steps).log_prob(np.zeros(steps))
        gc.collect()
        counts.append(len(client.live_executables()))
    gc.unfreeze()
    assert max(counts[-4:]) <= max(counts[1:5])
