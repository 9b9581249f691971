"""Checks that the parallel pass, the step-by-step pass and the cache agree."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from scipy.special import logsumexp

from .._core.event import Event
from .._sampling.stepper import Stepper
from .._util.arrays import per_row
from ..networks._adapter import as_network
from ..networks._interface import Cache
from .event_under_test import EventUnderTest, flatten_rows
from .report import Result, skip

MAX_STEPS = 256


def _differs(a: np.ndarray, b: np.ndarray, tolerance: np.ndarray | float) -> np.ndarray:
    """Compares elementwise. NaN differs from everything, and equal infinities do not differ."""
    with np.errstate(invalid="ignore"):
        return ~((a == b) | (np.abs(a - b) <= tolerance))


def _finite_abs(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), np.abs(values), 0)


def check_chain_rule(subject: EventUnderTest) -> Result:
    """Tests that the terms of the parallel pass are the conditionals, and sum to `log_prob`."""
    x, _ = subject.points
    steps = subject.choose_steps(MAX_STEPS)
    tolerance = subject.eps**0.5
    values = subject.run(Event.to_stored, x)
    terms = subject.run(Event.to_steps, subject.distribution.step_log_probs(values))
    steps_by_point = np.broadcast_to(steps, (len(x), len(steps)))
    stepwise_terms, sensitivities = subject.run(_score_with_future_hidden, x, steps_by_point)
    rounding_error = 64 * subject.eps * _finite_abs(sensitivities)
    allowed_error = tolerance * (1 + _finite_abs(stepwise_terms)) + rounding_error
    mismatches = np.argwhere(_differs(terms[:, steps], stepwise_terms, allowed_error).T)
    if mismatches.size:
        i, point = mismatches[0]
        return Result(
            False,
            f"step {steps[i]} scores {terms[point, steps[i]]:.6g} in the parallel pass, but "
            f"{stepwise_terms[point, i]:.6g} with the future hidden",
        )
    log_probs = np.asarray(subject.distribution.log_prob(values))
    if _differs(log_probs, terms.sum(1), tolerance * (1 + _finite_abs(terms).sum(1))).any():
        return Result(False, f"`log_prob` gives {log_probs}, but its terms sum to {terms.sum(1)}")
    message = f"the parallel pass equals one step at a time ({subject.describe_coverage(steps)})"
    if subject.enumeration is None:
        return Result(True, message)
    step = _first_wrong_conditional(*subject.enumeration, tolerance)
    if step is not None:
        return Result(False, f"step {step}'s conditional is not the ratio of the joint's marginals")
    return Result(True, f"{message}, and each conditional is the ratio of the joint's marginals")


def _score_with_future_hidden(event: Event, x: Array, steps: Array) -> tuple[Array, Array]:
    """Scores each of `steps` from a pass in which that step and the later ones are placeholders.

    Returns:
        The terms, and the sensitivity of each term to a relative error, such as one of rounding.
    """

    def score_step(step: Array) -> tuple[Array, Array]:
        is_past = per_row(jnp.arange(event.steps) < step, x)
        outputs = event.outputs(jnp.where(is_past, x, event.filler()))
        step_outputs = jax.tree.map(lambda rows: rows[step], outputs)
        conditional = event.conditional(step_outputs, event.positions[step])
        score = event.score(conditional, x[step])
        if event.layout.is_discrete:
            return score, jnp.abs(flatten_rows(outputs)[step]).max()
        nudge = 64 * jnp.finfo(x.dtype).eps
        nudged_score = event.score(conditional, x[step] + nudge * jnp.abs(x).max())
        return score, (nudged_score - score) / nudge

    return jax.lax.map(score_step, steps)


def _first_wrong_conditional(
    log_joint: np.ndarray, terms: np.ndarray, tolerance: float
) -> int | None:
    """Returns the first step `t` whose term is not `p(x[:t + 1]) / p(x[:t])`, or None."""
    for step in range(log_joint.ndim):
        later_axes = tuple(range(step + 1, log_joint.ndim))
        log_marginal = logsumexp(log_joint, axis=later_axes, keepdims=True)
        log_past = logsumexp(log_marginal, axis=step, keepdims=True)
        with np.errstate(invalid="ignore"):
            ratio = np.exp(log_marginal - log_past)
            is_wrong = _differs(ratio, np.exp(terms[..., step]), tolerance)
        if (is_wrong & (log_past != -np.inf)).any():
            return step
    return None


def check_incremental(subject: EventUnderTest) -> Result:
    """Tests that the network's cache gives the same outputs as its full pass."""
    if not as_network(subject.distribution.network).traits.has_cache:
        return skip("the network has no cache, and samples by fixed-point iteration")
    x, _ = subject.points
    full_outputs, *cached_runs = subject.run(_full_and_cached, x)
    output_scale = _finite_abs(full_outputs).max((1, 2), keepdims=True)
    tolerance = subject.eps**0.5 * output_scale + 16 * subject.eps
    for cached_outputs, start in zip(cached_runs, ("the prefix", "a longer prefix")):
        first_step = subject.steps - cached_outputs.shape[1]
        is_wrong = _differs(cached_outputs, full_outputs[:, first_step:], tolerance)
        if is_wrong.any():
            step, point, column = np.argwhere(is_wrong.transpose(1, 0, 2))[0]
            return Result(
                False,
                f"at step {first_step + step}, after `prefill` on {start}, the cache gives "
                f"{cached_outputs[point, step, column]:.6g} but the full pass "
                f"{full_outputs[point, first_step + step, column]:.6g}",
            )
    return Result(True, f"the cache equals the full pass (all {subject.steps} steps)")


def _full_and_cached(event: Event, x: Array) -> list[Array]:
    """Returns the outputs of the full pass, followed by those of one or two runs of the cache.

    The first run starts from the prefix. The second prefills the first half of the steps too, and
    is left out if the prefix is padded.
    """
    stepper = Stepper(event)

    def step(cache: Cache, step_inputs: tuple[Array, Array]) -> tuple[Cache, PyTree]:
        t, value = step_inputs
        outputs, cache = stepper.predict(cache, t)
        return stepper.absorb(cache, t, value), outputs

    cached_runs = [stepper.run(step, x)]
    if event.prefix_lengths is None:
        half = event.steps // 2
        cache = stepper.prefill(jnp.concatenate([event.history, x[:half]]), event.steps)
        _, later_outputs = jax.lax.scan(step, cache, (jnp.arange(half, event.steps), x[half:]))
        cached_runs.append(later_outputs)
    return [flatten_rows(outputs) for outputs in (event.outputs(x), *cached_runs)]
