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
from .event_under_test import EventUnderTest
from .quadrature import Integrals
from .report import Result, skip

FALSE_ALARM_RATE = 1e-6
_NUM_TEST_FAMILIES = 8  # The families of tests share the false-alarm rate equally.
_NUM_REPLICATES = 7  # Each value is ranked among this many fresh draws from its conditional.
_MAX_INTEGRATION_ERROR = 0.1  # An integral with a larger error is ignored.


def check_normalization(subject: EventUnderTest, integrals: Integrals | None) -> Result:
    """Tests that the joint has mass 1 if it can be enumerated, or else that `integrals` do."""
    tolerance = subject.eps**0.5
    if subject.enumeration is not None:
        log_joint, _ = subject.enumeration
        mass = np.exp(logsumexp(log_joint))
        message = f"the mass is {mass:.7f}, by enumeration of {log_joint.size} outcomes"
        return Result(bool(abs(mass - 1) <= tolerance), message)
    if integrals is None:
        return skip("one step has too many values to sum, or has both discrete and real entries")
    mass, error = integrals.mass, integrals.error
    if integrals.method != "summation":
        tolerance = max(tolerance, 2e-3)
    is_resolved = error < _MAX_INTEGRATION_ERROR
    has_nan_density = np.isnan(mass) & ~np.isinf(error)
    is_wrong = has_nan_density | (is_resolved & (abs(mass - 1) > tolerance + error))
    if is_wrong.any():
        i = is_wrong.argmax()
        fault = f"step {integrals.steps[i]}'s conditional has mass {mass[i]:.6g}"
        return Result(False, f"{fault}, by {integrals.method}")
    if not is_resolved.any():
        return skip("the conditionals are too narrow or too singular to integrate in this dtype")
    return Result(
        True,
        f"{is_resolved.sum()} conditionals have mass 1 to within "
        f"{abs(mass - 1)[is_resolved].max():.0e}, by {integrals.method}",
    )


def check_sampling(
    subject: EventUnderTest, integrals: Integrals | None, false_alarm_rate: float
) -> Result:
    """Tests that the draws follow `log_prob`.

    Each drawn value is ranked among fresh draws from its conditional. If the sampler is right, the
    ranks are independent and uniform. Every test here is valid for any correct model and any sample
    size, so `false_alarm_rate` is a true upper bound.
    """
    x = subject.draws
    rate = false_alarm_rate / _NUM_TEST_FAMILIES
    keys = subject.keys(len(x), subject.steps)
    num_below, num_tied, is_testable, is_possible = subject.run(_rank, x, keys, eps=subject.eps)
    if not is_possible.all():
        return Result(
            False,
            f"at step {(~is_possible).any(0).argmax()} a draw has no finite `log_prob`: the "
            "sampler leaves the support, or the series overflows",
        )
    # Breaking ties at random makes the `(draws, steps, statistics)` ranks uniform on [0, 1].
    ranks = (num_below + num_tied * subject.rng.random(num_tied.shape)) / (_NUM_REPLICATES + 1)
    ranks[~is_testable] = np.nan
    is_wrong = _rejects_uniformity(ranks.transpose(1, 2, 0), rate)
    if is_wrong.any():
        step = is_wrong.any(1).argmax()
        return Result(False, f"draws of step {step} do not follow its conditional")
    if _rejects_uniformity(ranks.reshape(-1, ranks.shape[-1]).T, rate).any():
        return Result(False, "the draws do not follow their conditionals")
    # If neighbours are independent and uniform, so are their sum and difference modulo 1.
    for sign in (1, -1):
        combined_ranks = (ranks[:, 1:] + sign * ranks[:, :-1]) % 1
        if _rejects_uniformity(combined_ranks.reshape(-1, ranks.shape[-1]).T, rate).any():
            return Result(
                False, "a draw depends on the step before it other than as its conditional says"
            )
    # The ranks compare the head's sampler only with itself. The integrals bring in its density.
    if integrals is not None and (is_resolved := integrals.error < _MAX_INTEGRATION_ERROR).any():
        cdf_at_draws = integrals.cdf_at_draws[is_resolved]
        error = integrals.error[is_resolved] + 2e-3
        is_pool_wrong = _rejects_uniformity(cdf_at_draws.reshape(1, -1), rate, error.mean())
        if is_pool_wrong.any() or _rejects_uniformity(cdf_at_draws, rate, error).any():
            return Result(False, "the head's own `sample` does not follow its `log_prob`")
    if subject.enumeration is not None and _frequencies_differ(subject, rate):
        return Result(False, "the frequencies of the outcomes differ from `log_prob`")
    message = f"{len(x)} draws follow `log_prob` (false-alarm rate {FALSE_ALARM_RATE:g})"
    return Result(True, message)


def _rank(event: Event, x: Array, keys: PRNGKeyArray, eps: float) -> tuple[Array, ...]:
    """Ranks each step of `x` among fresh draws from its conditional.

    The statistics that are ranked are each entry of the value, and its log density.

    Returns:
        For each step: the number of draws below the value in each statistic, the number tied with
        it including the value itself, whether the step can be tested, and whether its term is
        finite.
    """

    def rank_step(conditional: Distribution, value: Array, key: PRNGKeyArray) -> tuple[Array, ...]:
        replicates = conditional.sample(key, (_NUM_REPLICATES,))
        values = jnp.concatenate([value[None], replicates.astype(value.dtype)])
        log_probs = jax.vmap(conditional.log_prob)(values)
        statistics = jnp.column_stack([values.reshape(len(values), -1), log_probs])
        # A conditional that is hardly wider than the rounding of its values cannot be tested.
        is_wide = jnp.all(jnp.ptp(replicates, 0) > 1024 * eps * jnp.abs(replicates).max(0))
        num_below = (statistics < statistics[0]).sum(0)
        num_tied = (statistics == statistics[0]).sum(0)
        return num_below, num_tied, is_wide | jnp.any(has_mass(conditional.support, value))

    num_below, num_tied, is_testable = event.each_step(rank_step, event.outputs(x), x, keys)
    return num_below, num_tied, is_testable, jnp.isfinite(event.terms(x))


def _rejects_uniformity(
    samples: np.ndarray, rate: float, slack: np.ndarray | float = 0.0
) -> np.ndarray:
    """Tests whether each sample along the last axis is uniform on [0, 1], ignoring any NaN.

    The threshold on the Kolmogorov-Smirnov distance comes from the Dvoretzky-Kiefer-Wolfowitz
    inequality, plus `slack`. The samples share the false-alarm `rate`.
    """
    if samples.shape[-1] == 0:
        return np.zeros(samples.shape[:-1], bool)
    samples = np.sort(samples)
    sizes = np.maximum(np.isfinite(samples).sum(-1), 1)
    ecdf_excess = np.arange(1, samples.shape[-1] + 1) / sizes[..., None] - samples
    distance = np.nan_to_num(np.maximum(ecdf_excess, 1 / sizes[..., None] - ecdf_excess)).max(-1)
    return distance > slack + np.sqrt(np.log(2 * sizes.size / rate) / (2 * sizes))


def _frequencies_differ(subject: EventUnderTest, rate: float) -> bool:
    """Returns True if an exact binomial test rejects the frequency of any enumerated outcome."""
    assert subject.enumeration is not None and subject.finite_range is not None
    low, high = subject.finite_range
    log_joint, _ = subject.enumeration
    probs = np.exp(log_joint).ravel().clip(0, 1)
    grid_indices = subject.draws.reshape(len(subject.draws), -1).astype(int).T - low
    outcomes = np.ravel_multi_index(tuple(grid_indices), (high - low + 1,) * len(grid_indices))
    counts = np.bincount(outcomes, minlength=len(probs))
    # Each tail is taken at the probability, within rounding error, that makes it largest.
    tolerance = subject.eps**0.5
    lower_tail = bdtr(counts, len(outcomes), np.clip(probs * (1 - tolerance), 0, 1))
    upper_tail = bdtrc(counts - 1, len(outcomes), np.clip(probs * (1 + tolerance), 0, 1))
    return bool((np.minimum(lower_tail, upper_tail) < rate / (2 * len(probs))).any())
