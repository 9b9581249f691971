"""Checks that each step ignores its own value and the later ones."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro.distributions import Distribution

from .._core.batch import Events
from .._core.event import Event
from .._util.arrays import is_float, per_row
from .event_under_test import Subject, flatten_rows, unpadded
from .report import Result
from .scale import on_the_models_scale

MAX_STEPS, _QUICK_STEPS = 1024, 128


def find_randomness(subject: Subject) -> Result | None:
    """A network that draws random numbers would look like a leak, so it is told apart first."""
    first, second = subject.events.map(_outputs_twice)
    if np.allclose(first, second, rtol=64 * subject.eps, atol=64 * subject.eps, equal_nan=True):
        return None
    return Result(
        False,
        "the network is random: two calls on the same input differ, so it defines no density. "
        "Turn dropout off, for example with `eqx.nn.inference_mode`",
    )


def _outputs_twice(event: Event) -> list[Array]:
    x = event.filler() + 1
    return [flatten_rows(event.outputs(x)) for _ in range(2)]


def find_leak(
    events: Events, value: np.ndarray, as_distribution: Callable[[Events], Distribution]
) -> str | None:
    """A quicker `check_causality` of one event, round a `value` of it. None if it finds no leak."""
    given = unpadded(events)
    example = given.map(Event.read, (value, value.ndim))
    events = on_the_models_scale(given)
    subject = Subject(events, as_distribution(events), np.random.default_rng(0), example[None])
    if (result := check_causality(subject, _QUICK_STEPS)).passed or find_randomness(
        subject
    ) is not None:
        return None
    return f"There is a {result.message}."


def check_causality(subject: Subject, max_steps: int = MAX_STEPS) -> Result:
    (x, other), steps = subject.points, subject.some_steps(max_steps)
    each_point = np.broadcast_to(steps, (len(x), len(steps)))
    alone, together, changed = subject.run(_perturb, x, other, each_point, eps=subject.eps)
    pattern = changed.any(0).T
    # Each leak is (the step whose outputs moved, the step that moved them, how that was seen).
    leaks = [(row, step, "changes with") for row, step in zip(alone.min(0), steps) if row <= step]
    methods = "perturbation"
    if (gradients := _gradients(subject, x, each_point)) is not None:
        sources, sizes, largest, nonzero = gradients
        leaking = sizes > 16 * subject.eps * largest.max(1, keepdims=True)
        leaks += [(steps[i], sources[p, i], "has a derivative in") for p, i in np.argwhere(leaking)]
        pattern, methods = pattern | nonzero.any(0), "perturbation and the Jacobian"
    leaks = leaks or [
        (row, step, "changes with the values from")
        for row, step in zip(together.min(0), steps)
        if row <= step
    ]
    if not leaks:
        message = (
            f"no step reads its own or a later value ({subject.coverage(steps)}, by {methods})"
        )
        return Result(True, message, pattern=pattern, steps=steps)
    row, source, how = min(leaks)
    positions = subject.run(
        Event.to_steps, np.arange(subject.steps).reshape(1, *subject.events.layout.position_shape)
    )[0]
    message = (
        f"leak: the output of step {row} (position {positions[row]}) {how} step {source} "
        f"(position {positions[source]}). Row t may read x[:t] alone; if it reads x[:t+1], wrap "
        "the network in `networks.Shifted`"
    )
    return Result(False, message, pattern=pattern, steps=steps)


def _perturb(event: Event, x: Array, other: Array, steps: Array, eps: float) -> tuple[Array, ...]:
    """The first row that moves when one step changes, and when all from that step on do."""
    index = jnp.arange(event.steps)

    def outputs(replaced: Array) -> Array:
        return flatten_rows(event.outputs(jnp.where(per_row(replaced, x), other, x)))

    def size(values: Array) -> Array:
        return jnp.max(jnp.abs(values), where=jnp.isfinite(values), initial=0)

    before = outputs(index < 0)
    # Causal code such as `cumsum(x) - x` or an FFT lets later values change the rounding.
    tolerance = min(64 * eps, eps**0.5) * jnp.maximum(size(before), size(outputs(index >= 0)))

    def moved(replaced: Array) -> Array:
        after = outputs(replaced)
        return ~jnp.isclose(after, before, rtol=0, atol=tolerance, equal_nan=True).all(1)

    def try_step(step: Array) -> tuple[Array, ...]:
        alone, together = moved(index == step), moved(index >= step)
        first = [jnp.where(rows, index, event.steps).min() for rows in (alone, together)]
        return *first, alone[steps]

    return jax.lax.map(try_step, steps)


def _gradients(subject: Subject, x: np.ndarray, steps: np.ndarray) -> tuple | None:
    if not is_float(x):
        return None
    try:
        return subject.run(
            _differentiate, x, steps, subject.rng.normal(size=(len(x), subject.output_size))
        )
    except (ValueError, TypeError, NotImplementedError):
        return None  # Callbacks and while loops have no reverse derivative; the report says so.


def _differentiate(event: Event, x: Array, steps: Array, weights: Array) -> tuple[Array, ...]:
    """For each row of the Jacobian: where and how large its largest forbidden entry is."""
    index = jnp.arange(event.steps)
    _, pull_back = jax.vjp(lambda x: flatten_rows(event.outputs(x)), x)

    def try_row(step: Array) -> tuple[Array, ...]:
        (gradient,) = pull_back(jnp.where((index == step)[:, None], weights, 0))
        sizes = jnp.nan_to_num(jnp.abs(gradient), posinf=0).reshape(event.steps, -1).max(1)
        forbidden = jnp.where(index >= step, sizes, 0)
        seen = sizes > 16 * jnp.finfo(sizes.dtype).eps * sizes.max()
        return forbidden.argmax(), forbidden.max(), sizes.max(), seen[steps]

    return jax.lax.map(try_row, steps)
