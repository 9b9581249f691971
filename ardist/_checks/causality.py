"""Checks that the outputs of each step ignore that step's value and all later values.

Two methods look for a leak. Perturbation changes values and watches the outputs, which also sees
through integers, rounding and `stop_gradient`. The Jacobian also finds a very weak dependence.
"""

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
from .event_under_test import EventUnderTest, flatten_rows, unpadded
from .report import Result
from .scale import on_the_models_scale

MAX_STEPS = 1024
_MAX_STEPS_IN_QUICK_CHECK = 128


def find_randomness(subject: EventUnderTest) -> Result | None:
    """Returns a failure if the network draws random numbers, which would look like a leak."""
    first_outputs, second_outputs = subject.events.map(_outputs_twice)
    tolerance = 64 * subject.eps
    if np.allclose(first_outputs, second_outputs, rtol=tolerance, atol=tolerance, equal_nan=True):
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
    """Runs a quicker `check_causality` on one event, near `value` instead of near draws.

    Returns a sentence that describes the leak, or None if there is none or the network is random.
    """
    events = unpadded(events)
    example = events.map(Event.read, (value, value.ndim))
    events = on_the_models_scale(events)
    rng = np.random.default_rng(0)
    subject = EventUnderTest(events, as_distribution(events), rng, example[None])
    result = check_causality(subject, _MAX_STEPS_IN_QUICK_CHECK)
    if result.passed or find_randomness(subject) is not None:
        return None
    return f"There is a {result.message}."


def check_causality(subject: EventUnderTest, max_steps: int = MAX_STEPS) -> Result:
    """Tests up to `max_steps` steps at several points, and names the first leak."""
    x, perturbed_x = subject.points
    steps = subject.choose_steps(max_steps)
    steps_by_point = np.broadcast_to(steps, (len(x), len(steps)))
    first_row_after_one, first_row_after_all, has_changed = subject.run(
        _perturb, x, perturbed_x, steps_by_point, eps=subject.eps
    )
    pattern = has_changed.any(0).T

    # Each leak is (the step whose outputs changed, the step that changed them, how that was seen).
    def find_leaks(first_changed_rows: np.ndarray, how: str) -> list[tuple[int, int, str]]:
        pairs = zip(first_changed_rows.min(0), steps)
        return [(row, step, how) for row, step in pairs if row <= step]

    leaks = find_leaks(first_row_after_one, "changes with")
    methods = "perturbation"
    jacobian_summary = _summarise_jacobian(subject, x, steps_by_point)
    if jacobian_summary is not None:
        sources, largest_forbidden, largest_entry, is_nonzero = jacobian_summary
        is_leak = largest_forbidden > 16 * subject.eps * largest_entry.max(1, keepdims=True)
        for point, i in np.argwhere(is_leak):
            leaks.append((steps[i], sources[point, i], "has a derivative in"))
        pattern = pattern | is_nonzero.any(0)
        methods = "perturbation and the Jacobian"
    if not leaks:  # A leak may show only when many values change at once.
        leaks = find_leaks(first_row_after_all, "changes with the values from")
    if not leaks:
        coverage = subject.describe_coverage(steps)
        message = f"no step reads its own or a later value ({coverage}, by {methods})"
        return Result(True, message, pattern=pattern, steps=steps)

    row, source, how = min(leaks)
    flat_positions = np.arange(subject.steps).reshape(1, *subject.events.layout.position_shape)
    (positions,) = subject.run(Event.to_steps, flat_positions)
    message = (
        f"leak: the output of step {row} (position {positions[row]}) {how} step {source} "
        f"(position {positions[source]}). Row t may read x[:t] alone; if it reads x[:t+1], wrap "
        "the network in `networks.Shifted`"
    )
    return Result(False, message, pattern=pattern, steps=steps)


def _perturb(
    event: Event, x: Array, perturbed_x: Array, steps: Array, eps: float
) -> tuple[Array, ...]:
    """Replaces values of `x` with those of `perturbed_x`, and finds the outputs that change.

    Returns:
        For each of `steps`: the first row that changes when that step alone is replaced, the first
        row that changes when all steps from it onwards are replaced, and a mask of those of `steps`
        that change in the first case. A first row of `event.steps` means that no row changed.
    """
    index = jnp.arange(event.steps)

    def outputs_with(is_replaced: Array) -> Array:
        return flatten_rows(event.outputs(jnp.where(per_row(is_replaced, x), perturbed_x, x)))

    def largest_finite(values: Array) -> Array:
        return jnp.max(jnp.abs(values), where=jnp.isfinite(values), initial=0)

    original_outputs = outputs_with(index < 0)
    output_scale = jnp.maximum(
        largest_finite(original_outputs), largest_finite(outputs_with(index >= 0))
    )
    # Causal code such as `cumsum(x) - x` or an FFT lets later values change the rounding.
    tolerance = min(64 * eps, eps**0.5) * output_scale

    def changed_rows(is_replaced: Array) -> Array:
        outputs = outputs_with(is_replaced)
        is_close = jnp.isclose(outputs, original_outputs, rtol=0, atol=tolerance, equal_nan=True)
        return ~is_close.all(1)

    def first_true(flags: Array) -> Array:
        return jnp.where(flags, index, event.steps).min()

    def perturb_step(step: Array) -> tuple[Array, ...]:
        is_changed_by_one = changed_rows(index == step)
        is_changed_by_all = changed_rows(index >= step)
        return (
            first_true(is_changed_by_one),
            first_true(is_changed_by_all),
            is_changed_by_one[steps],
        )

    return jax.lax.map(perturb_step, steps)


def _summarise_jacobian(
    subject: EventUnderTest, x: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, ...] | None:
    """Runs `_differentiate` at each point, or returns None if the network has no derivative."""
    if not is_float(x):
        return None
    output_weights = subject.rng.normal(size=(len(x), subject.output_size))
    try:
        return subject.run(_differentiate, x, steps, output_weights)
    except (ValueError, TypeError, NotImplementedError):
        # Callbacks and while loops have no reverse derivative. The report lists the methods used.
        return None


def _differentiate(
    event: Event, x: Array, steps: Array, output_weights: Array
) -> tuple[Array, ...]:
    """Differentiates a weighted sum of each step's outputs with respect to all the values.

    A derivative is forbidden if it is with respect to the same step or a later one.

    Returns:
        For each of `steps`: the step with the largest forbidden derivative, the size of that
        derivative, the size of the largest derivative of all, and a mask of those of `steps` whose
        derivative is not negligible.
    """
    index = jnp.arange(event.steps)
    _, pull_back = jax.vjp(lambda x: flatten_rows(event.outputs(x)), x)

    def differentiate_row(step: Array) -> tuple[Array, ...]:
        (gradient,) = pull_back(jnp.where((index == step)[:, None], output_weights, 0))
        sizes = jnp.nan_to_num(jnp.abs(gradient), posinf=0).reshape(event.steps, -1).max(1)
        forbidden_sizes = jnp.where(index >= step, sizes, 0)
        is_nonzero = sizes > 16 * jnp.finfo(sizes.dtype).eps * sizes.max()
        return forbidden_sizes.argmax(), forbidden_sizes.max(), sizes.max(), is_nonzero[steps]

    return jax.lax.map(differentiate_row, steps)
