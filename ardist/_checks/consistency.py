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
from .event_under_test import Subject, flatten_rows
from .report import Result, skip

MAX_STEPS = 256


def _differs(a: np.ndarray, b: np.ndarray, tolerance: np.ndarray | float) -> np.ndarray:
    """NaN differs from everything; equal infinities do not differ."""
    with np.errstate(invalid="ignore"):
        return ~((a == b) | (np.abs(a - b) <= tolerance))


def _size(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), np.abs(values), 0)


def check_chain_rule(subject: Subject) -> Result:
    x, steps = subject.points[0], subject.some_steps(MAX_STEPS)
    values, tolerance = subject.run(Event.to_stored, x), subject.eps**0.5
    terms = subject.run(Event.to_steps, subject.distribution.step_log_probs(values))
    alone, slack = subject.run(_one_at_a_time, x, np.broadcast_to(steps, (len(x), len(steps))))
    allowed = tolerance * (1 + _size(alone)) + 64 * subject.eps * _size(slack)
    if (wrong := np.argwhere(_differs(terms[:, steps], alone, allowed).T)).size:
        i, point = wrong[0]
        return Result(
            False,
            f"step {steps[i]} scores {terms[point, steps[i]]:.6g} in the parallel pass, but "
            f"{alone[point, i]:.6g} with the future hidden",
        )
    totals = np.asarray(subject.distribution.log_prob(values))
    if _differs(totals, terms.sum(1), tolerance * (1 + _size(terms).sum(1))).any():
        return Result(False, f"`log_prob` gives {totals}, but its terms sum to {terms.sum(1)}")
    message = f"the parallel pass equals one step at a time ({subject.coverage(steps)})"
    if subject.enumeration is None:
        return Result(True, message)
    if (step := _first_wrong_marginal(*subject.enumeration, tolerance)) is not None:
        return Result(False, f"step {step}'s conditional is not the ratio of the joint's marginals")
    return Result(True, f"{message}, and each conditional is the ratio of the joint's marginals")


def _one_at_a_time(event: Event, x: Array, steps: Array) -> tuple[Array, Array]:
    """Each step's term with the future hidden, and how much a relative error can move it."""

    def term(step: Array) -> tuple[Array, Array]:
        known = per_row(jnp.arange(event.steps) < step, x)
        outputs = event.outputs(jnp.where(known, x, event.filler()))
        distribution = event.conditional(
            jax.tree.map(lambda a: a[step], outputs), event.positions[step]
        )
        score = event.score(distribution, x[step])
        if event.layout.is_discrete:
            return score, jnp.abs(flatten_rows(outputs)[step]).max()
        nudge = 64 * jnp.finfo(x.dtype).eps
        return score, (
            event.score(distribution, x[step] + nudge * jnp.abs(x).max()) - score
        ) / nudge

    return jax.lax.map(term, steps)


def _first_wrong_marginal(joint: np.ndarray, terms: np.ndarray, tolerance: float) -> int | None:
    for step in range(joint.ndim):
        upto = logsumexp(joint, axis=tuple(range(step + 1, joint.ndim)), keepdims=True)
        before = logsumexp(upto, axis=step, keepdims=True)
        with np.errstate(invalid="ignore"):
            wrong = _differs(np.exp(upto - before), np.exp(terms[..., step]), tolerance)
        if (wrong & (before != -np.inf)).any():
            return step
    return None


def check_incremental(subject: Subject) -> Result:
    if not as_network(subject.distribution.network).traits.has_cache:
        return skip("the network has no cache, and samples by fixed-point iteration")
    full, *cached = subject.run(_full_and_cached, subject.points[0])
    tolerance = subject.eps**0.5 * _size(full).max((1, 2), keepdims=True) + 16 * subject.eps
    for outputs, start in zip(cached, ("the prefix", "a longer prefix")):
        first = subject.steps - outputs.shape[1]
        wrong = _differs(outputs, full[:, first:], tolerance)
        if wrong.any():
            step, point, column = np.argwhere(wrong.transpose(1, 0, 2))[0]
            return Result(
                False,
                f"at step {first + step}, after `prefill` on {start}, the cache gives "
                f"{outputs[point, step, column]:.6g} but the full pass "
                f"{full[point, first + step, column]:.6g}",
            )
    return Result(True, f"the cache equals the full pass (all {subject.steps} steps)")


def _full_and_cached(event: Event, x: Array) -> list[Array]:
    stepper = Stepper(event)

    def step(cache: Cache, given: tuple[Array, Array]) -> tuple[Cache, PyTree]:
        outputs, cache = stepper.predict(cache, given[0])
        return stepper.absorb(cache, *given), outputs

    cached, half = [stepper.run(step, x)], event.steps // 2
    if event.prefix_lengths is None:
        cache = stepper.prefill(jnp.concatenate([event.history, x[:half]]), event.steps)
        cached.append(jax.lax.scan(step, cache, (jnp.arange(half, event.steps), x[half:]))[1])
    return [flatten_rows(outputs) for outputs in (event.outputs(x), *cached)]
