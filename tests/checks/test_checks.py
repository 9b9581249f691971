"""The checks pass right models, and catch and name each planted fault."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import ar1, build, release_except, shift


def gaussian(network, steps=8, **arguments):
    return AutoregressiveDistribution(network, heads.Gaussian(1.0), steps, **arguments)


def bits(network, steps=8):
    return AutoregressiveDistribution(network, heads.Bernoulli(), steps)


def with_head(head, steps=8):
    return AutoregressiveDistribution(networks.AR([0.5]), head, steps)


def by_fft(x):
    kernel = jnp.fft.rfft(jnp.array([0, 0.5, 0.2]), 2 * len(x))
    return jnp.fft.irfft(jnp.fft.rfft(x, 2 * len(x)) * kernel)[: len(x)]


RIGHT = {
    "ragged panel": lambda: build(
        "Recurrent", "GaussianMixture", 5, 2, True, (2,), lengths=[5, 2], prefix_lengths=[1, 2]
    ),
    "table": lambda: build("Table", "Categorical", 4, order=[2, 0, 3, 1]).tempered(0.7, top_k=2),
    "histogram": lambda: build("Window", "Discretized", 6),
    "counts": lambda: build("Transformed", "lambda count", 6),
    "vectors": lambda: build("Window", "lambda vector", 6),
    "rounding that depends on the future": lambda: gaussian(
        lambda x: by_fft(x) + (jnp.cumsum(x) - x) / 99, 40
    ),
    "far from zero": lambda: ar1(1.0, 30, prefix=[1e4]),
}
HARDEST = "ragged panel", "table", "rounding that depends on the future", "far from zero"


@pytest.mark.slow
@pytest.mark.parametrize("name", release_except(HARDEST, RIGHT))
def test_right_models_pass(name, key):
    report = RIGHT[name]().check(key)
    report.raise_if_failed()
    assert not any(report[check].skipped for check in report if check != "incremental")


class Doubled(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value) + 0.02


class Wide(dist.Normal):
    def sample(self, key, sample_shape=()):
        return self.loc + 1.2 * (super().sample(key, sample_shape) - self.loc)


class StaleCache(networks.AR):
    def absorb(self, cache, t, value):
        return jnp.where(t == 3, cache, value[None])


class ForgetsThePrefix(networks.AR):
    def prefill(self, prefix, rows):
        return jnp.zeros(1)


class InvertedOrder(AutoregressiveDistribution):
    def sample(self, key, sample_shape=()):
        return gaussian(self.network, 3, order=np.argsort(self.order)).sample(key, sample_shape)


class LosesATerm(AutoregressiveDistribution):
    def log_prob(self, value):
        return self.step_log_probs(value)[..., 1:].sum(-1)


def dropout(x):
    key = jax.random.key(np.random.default_rng().integers(2**31))
    return eqx.nn.Dropout(0.5)(jnp.tile(shift(x), (8, 1)), key=key).mean(0) / 2


FAULTS = {
    "own value": ("causality", r"step 0 .* step 0", lambda: gaussian(lambda x: x / 2)),
    "one later value": (
        "causality",
        r"step 5 .* step 7",
        lambda: gaussian(lambda x: shift(x).at[5].add(x[7]) / 2),
    ),
    "tiny leak": (
        "causality",
        "derivative",
        lambda: gaussian(lambda x: 9 + shift(x) / 2 + 4e-6 * x),
    ),
    "behind stop_gradient": (
        "causality",
        "changes with",
        lambda: gaussian(lambda x: jax.lax.stop_gradient(x) / 2),
    ),
    "behind rounding": ("causality", "changes with", lambda: gaussian(lambda x: jnp.round(x) / 2)),
    "integers": ("causality", r"step 0 .* step 1", lambda: bits(lambda x: jnp.roll(x, -1) * 1.0)),
    "normalised over time": (
        "causality",
        "leak",
        lambda: gaussian(lambda x: shift(x - x.mean()) / 2),
    ),
    "dropout": ("causality", "random", lambda: gaussian(dropout)),
    "unnormalised head": ("normalization", "mass 1.02", lambda: with_head(Doubled)),
    "head's sampler": ("sampling", "head's own `sample`", lambda: with_head(Wide)),
    "stale cache": ("incremental", "at step 4", lambda: gaussian(StaleCache([0.5]))),
    "prefill": ("incremental", "longer prefix", lambda: gaussian(ForgetsThePrefix([0.5]))),
    "inverted order": (
        "sampling",
        "do not follow",
        lambda: InvertedOrder(networks.AR([0.8]), heads.Gaussian(1.0), 3, order=[2, 0, 1]),
    ),
    "lost term": (
        "chain_rule",
        "terms sum to",
        lambda: LosesATerm(networks.AR([0.5]), heads.Gaussian(1.0), 8),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_and_named(fault, key):
    check, message, make = FAULTS[fault]
    report = make().check(key)
    assert not report.passed and not report[check].passed, report
    assert re.search(message, report[check].message), report
    assert report["causality"].passed == (check != "causality"), report


def test_a_leak_that_flatters_the_loss_has_too_much_mass(key):
    report = bits(lambda x: jnp.full(3, 2 * (2 * x.mean() - 1)), 3).check(key)
    assert "2.25533" in report["normalization"].message
    assert report["incremental"].skipped and "no cache" in str(report)
    with pytest.raises(ValueError, match="causality, normalization, chain_rule, sampling"):
        report.raise_if_failed()


@pytest.mark.slow
def test_the_faulty_series_of_a_batch_is_named(key):
    d = gaussian(lambda x, context: shift(x) / 2 + context[0] * x, context=[[0.0], [0.1]])
    assert "series (1,)" in d.check(key)["causality"].message


def test_greedy_has_no_density_to_check(key):
    report = ar1(0.5).tempered(0).check(key)
    assert report.passed and [n for n in report if not report[n].skipped] == [
        "causality",
        "incremental",
    ]


@pytest.mark.release
def test_no_false_alarm_in_200_seeded_runs():
    models = [RIGHT[name]() for name in ("table", "histogram", "counts", "far from zero")]
    reports = (models[seed % 4].check(jax.random.key(seed)) for seed in range(200))
    assert [str(report) for report in reports if not report.passed] == []
