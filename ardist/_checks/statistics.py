"""Checks that the total mass is 1, and that the draws follow the density."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution
from scipy.special import bdtr, bdtrc, logsumexp

from .._core.event import Event
from .._util.supports import has_mass
from .event_under_test import Subject
from .quadrature import Integrals
from .report import Result, skip

FALSE_ALARM_RATE = 1e-6
_TESTS = 8  # families of tests, which share that rate
_REPLICATES = 7
_LARGEST_ERROR = 0.1


def check_normalization(subject: Subject, integrals: Integrals | None) -> Result:
    tolerance = subject.eps**0.5
    if subject.enumeration is not None:
        joint = subject.enumeration[0]
        mass = np.exp(logsumexp(joint))
        message = f"the mass is {mass:.7f}, by enumeration of {joint.size} outcomes"
        return Result(bool(abs(mass - 1) <= tolerance), message)
    if integrals is None:
        return skip("one step has too many values to sum, or entries of both kinds")
    mass, error = integrals.mass, integrals.error
    if integrals.method != "summation":
        tolerance = max(tolerance, 2e-3)
    resolved = error < _LARGEST_ERROR
    if (
        wrong := np.isnan(mass) & ~np.isinf(error) | resolved & (abs(mass - 1) > tolerance + error)
    ).any():
        i = wrong.argmax()
        found = f"step {integrals.steps[i]}'s conditional has mass {mass[i]:.6g}"
        return Result(False, f"{found}, by {integrals.method}")
    if not resolved.any():
        return skip("the conditionals are too narrow or too singular to integrate in this dtype")
    return Result(
        True,
        f"{resolved.sum()} conditionals have mass 1 to within {abs(mass - 1)[resolved].max():.0e}, "
        f"by {integrals.method}",
    )


def check_sampling(subject: Subject, integrals: Integrals | None, rate: float) -> Result:
    """Tests that hold for any right model and any sample size, so `rate` is a true bound."""
    x, rate = subject.draws, rate / _TESTS
    keys = subject.keys(len(x), subject.steps)
    below, level, is_testable, possible = subject.run(_ranks, x, keys, eps=subject.eps)
    if not possible.all():
        return Result(
            False,
            f"at step {(~possible).any(0).argmax()} a draw has no finite `log_prob`: the sampler "
            "leaves the support, or the series overflows",
        )
    ranks = (below + level * subject.rng.random(level.shape)) / (_REPLICATES + 1)
    ranks[~is_testable] = np.nan
    by_step = ranks.transpose(1, 2, 0)
    if (wrong := _not_uniform(by_step, rate)).any():
        step = wrong.any(1).argmax()
        return Result(False, f"draws of step {step} do not follow its conditional")
    if _not_uniform(ranks.reshape(-1, ranks.shape[-1]).T, rate).any():
        return Result(False, "the draws do not follow their conditionals")
    # If neighbours are independent and uniform, so are their sum and difference modulo 1.
    for sign in (1, -1):
        pairs = (ranks[:, 1:] + sign * ranks[:, :-1]) % 1
        if _not_uniform(pairs.reshape(-1, ranks.shape[-1]).T, rate).any():
            return Result(
                False, "a draw depends on the step before it other than as its conditional says"
            )
    if integrals is not None and (resolved := integrals.error < _LARGEST_ERROR).any():
        levels, error = integrals.levels[resolved], integrals.error[resolved] + 2e-3
        pooled = _not_uniform(levels.reshape(1, -1), rate, error.mean())
        if pooled.any() or _not_uniform(levels, rate, error).any():
            return Result(False, "the head's own `sample` does not follow its `log_prob`")
    if subject.enumeration is not None and _counts_differ(subject, rate):
        return Result(False, "the frequencies of the outcomes differ from `log_prob`")
    message = f"{len(x)} draws follow `log_prob` (false-alarm rate {FALSE_ALARM_RATE:g})"
    return Result(True, message)


def _ranks(event: Event, x: Array, keys: PRNGKeyArray, eps: float) -> tuple[Array, ...]:
    """How many fresh draws from each conditional fall below, and on, the value and its score."""

    def rank(distribution: Distribution, value: Array, key: PRNGKeyArray) -> tuple[Array, ...]:
        replicates = distribution.sample(key, (_REPLICATES,))
        values = jnp.concatenate([value[None], replicates.astype(value.dtype)])
        scores = jax.vmap(distribution.log_prob)(values)
        columns = jnp.column_stack([values.reshape(len(values), -1), scores])
        # A conditional hardly wider than the rounding of its own values cannot be tested.
        wide = jnp.all(jnp.ptp(replicates, 0) > 1024 * eps * jnp.abs(replicates).max(0))
        below, level = (columns < columns[0]).sum(0), (columns == columns[0]).sum(0)
        return below, level, wide | jnp.any(has_mass(distribution.support, value))

    return *event.each_step(rank, event.outputs(x), x, keys), jnp.isfinite(event.terms(x))


def _not_uniform(samples: np.ndarray, rate: float, slack: np.ndarray | float = 0.0) -> np.ndarray:
    """Tests each sample along the last axis by the Dvoretzky-Kiefer-Wolfowitz inequality."""
    if samples.shape[-1] == 0:
        return np.zeros(samples.shape[:-1], bool)
    samples = np.sort(samples)
    count = np.maximum(np.isfinite(samples).sum(-1), 1)
    above = np.arange(1, samples.shape[-1] + 1) / count[..., None] - samples
    distance = np.nan_to_num(np.maximum(above, 1 / count[..., None] - above)).max(-1)
    return distance > slack + np.sqrt(np.log(2 * count.size / rate) / (2 * count))


def _counts_differ(subject: Subject, rate: float) -> bool:
    assert subject.enumeration is not None and subject.finite_range is not None
    (low, high), probs = subject.finite_range, np.exp(subject.enumeration[0]).ravel().clip(0, 1)
    digits = subject.draws.reshape(len(subject.draws), -1).astype(int).T - low
    outcomes = np.ravel_multi_index(tuple(digits), (high - low + 1,) * len(digits))
    counts, total = np.bincount(outcomes, minlength=len(probs)), len(outcomes)
    lower, upper = (np.clip(probs * (1 + sign * subject.eps**0.5), 0, 1) for sign in (-1, 1))
    tails = np.minimum(bdtr(counts, total, lower), bdtrc(counts - 1, total, upper))
    return bool((tails < rate / (2 * len(probs))).any())
