"""Draws an event step by step: through the network's cache, or else by fixed-point iteration."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, PRNGKeyArray, PyTree, Shaped
from numpyro.distributions import Distribution

from .._core.event import Event, unless_after_invalid
from .._util import loops
from .._util.arrays import is_float, per_row
from .._util.compiling import with_copied_constants
from ..networks._interface import Cache
from .fixed_point import differentiable_at, solve_fixed_point
from .stepper import Stepper

# A deterministic function from a step's conditional and its noise to the step's value.
Draw = Callable[[Distribution, PyTree], Array]


def step_noise(event: Event, key: PRNGKeyArray) -> tuple[PyTree, Draw]:
    """Returns the noise of all the steps, and the function that turns a step's noise into a value.

    If the head has no faster way to sample, the noise of a step is a random key.
    """
    event.layout.require_sampler()
    if event.layout.noise is None:
        return jax.random.split(key, event.steps), lambda d, key: d.sample(key)
    sample_noise, draw = event.layout.noise
    # The noise stays float32, so a key gives the same draws whether or not they use float64.
    with jax.enable_x64(False) if event.layout.in_float64 else nullcontext():
        return sample_noise(key, (event.steps, *event.layout.step_shape)), draw


def sample(event: Event, key: PRNGKeyArray) -> Shaped[Array, "*event"]:
    noise, draw = step_noise(event, key)
    x = generate(event, draw, noise)
    value = event.write_draw(x)
    return value if event.layout.has_rsample else lax.stop_gradient(value)


def fill(event: Event, value: Array, is_known: Array, key: PRNGKeyArray) -> Shaped[Array, "*event"]:
    """Keeps `value` at the known positions, and draws each other step given only its past."""
    noise, draw = step_noise(event, key)

    def keep_or_draw(conditional: Distribution, step_inputs: tuple[Array, Array, PyTree]) -> Array:
        is_known, known_value, noise = step_inputs
        return jnp.where(is_known, known_value, draw(conditional, noise))

    is_known_step = event.to_steps(is_known) & event.has_value
    x = event.read(value).astype(event.layout.dtype)
    filled = generate(event, keep_or_draw, (is_known_step, x, noise))
    return write_keeping_known(event, filled, value, is_known_step)


def write_keeping_known(
    event: Event, x: Array, value: Array, is_known: Array
) -> Shaped[Array, "*event"]:
    """Converts the steps `x` to a stored value, which equals `value` exactly at the known steps.

    Without this, a round trip through the transform would change the last digits of known values.
    """
    draw = event.write_draw(x)
    if event.transform is None:
        return draw
    return jnp.where(per_row(event.to_stored(is_known), draw) & ~jnp.isnan(draw), value, draw)


def trace_back(values: Array, parents: Array) -> tuple[Shaped[Array, "paths steps *step"], Array]:
    """Rebuilds the paths of a beam or of particles, by following their parents back from the end.

    Args:
        values: The value of each path at each step, of shape `(steps, paths, *step_shape)`.
        parents: For each step and path, the index of its parent at the previous step.

    Returns:
        The whole paths that reach the last step, and the index of each one's first ancestor.
    """

    def step_back(index: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        step_values, step_parents = step
        return step_parents[index], step_values[index]

    last_index = jnp.arange(parents.shape[1], dtype=parents.dtype)
    roots, paths = loops.scan(step_back, last_index, (values, parents), reverse=True)
    return paths.swapaxes(0, 1), roots


def generate(event: Event, draw: Draw, noise: PyTree) -> Shaped[Array, "steps *step"]:
    """Returns the steps that satisfy `x[t] = draw(conditional given x[:t], noise[t])`."""
    if event.steps == 0:
        return event.filler()
    if event.network.traits.has_cache:
        x = _generate_by_cache(event, draw, noise)
    else:
        x = _generate_by_fixed_point(event, draw, noise)
    x = x.astype(event.layout.dtype)
    if event.layout.is_discrete:
        # A failed integer is -1 and not NaN, so the network has carried on from it unawares.
        _, is_valid = event.clean(x)
        x = unless_after_invalid(is_valid, x)
    return event.unless_invalid(x)


def _generate_by_cache(event: Event, draw: Draw, noise: PyTree) -> Array:
    stepper = Stepper(event)

    def step(cache: Cache, step_inputs: tuple[Array, PyTree]) -> tuple[Cache, Array]:
        t, noise = step_inputs
        outputs, cache = stepper.predict(cache, t)
        value = draw(stepper.conditional(outputs, t), noise).astype(event.layout.dtype)
        return stepper.absorb(cache, t, value), value

    return stepper.run(step, noise, _scan_until_stop if event.layout.stop_tokens else loops.scan)


@custom_vmap
def _in_any_event(flag: Array) -> Array:
    """Returns `flag`, or under `vmap` one unbatched flag that is true if any event's is.

    A `while_loop` with a batched condition would select between whole caches at every step.
    """
    return flag


_in_any_event.def_vmap(lambda size, is_batched, flags: (_in_any_event(flags.any()), False))


def _scan_until_stop(step: Callable, cache: Cache, step_inputs: PyTree) -> tuple[Cache, Array]:
    """Does what `lax.scan` does, but ends as soon as every sequence has stopped.

    `cache` must be that of a `Tracked` network. The steps that are skipped repeat the stop token.
    """
    num_steps = len(step_inputs[0])

    def should_continue(carry: tuple[Array, Cache, Array]) -> Array:
        t, (_, state), _ = carry
        return (t < num_steps) & _in_any_event(state.stop < 0)

    def advance(carry: tuple[Array, Cache, Array]) -> tuple[Array, Cache, Array]:
        t, cache, values = carry
        cache, value = step(cache, jax.tree.map(lambda rows: rows[t], step_inputs))
        return t + 1, cache, values.at[t].set(value.astype(values.dtype))

    start = 0, cache, jnp.zeros(num_steps, int)
    end, cache, values = loops.while_loop(should_continue, advance, start)
    _, state = cache
    return cache, jnp.where(jnp.arange(num_steps) < end, values, state.stop)


def _generate_by_fixed_point(event: Event, draw: Draw, noise: PyTree) -> Array:
    """Redraws all the steps in parallel, with their noise fixed, until no value changes."""

    @with_copied_constants
    def redraw(x: Array) -> Array:
        outputs = event.outputs(x, drawing=True)
        return event.each_step(draw, outputs, noise).astype(x.dtype)

    @with_copied_constants
    def redraw_and_flag_nan(x: Array) -> tuple[Array, Array]:
        outputs = event.outputs(x, drawing=True)
        has_nan = [jnp.isnan(leaf).any(range(1, leaf.ndim)) for leaf in jax.tree.leaves(outputs)]
        return event.each_step(draw, outputs, noise).astype(x.dtype), jnp.stack(has_nan).any(0)

    # Gradients are stopped at all the loop's inputs, so JAX never differentiates the loop, which
    # can fail before JAX 0.10. `differentiable_at` supplies the derivatives instead.
    filler = loops.varying_with(lax.stop_gradient(event.filler()), noise, event.history)
    update, closed_over = jax.closure_convert(redraw_and_flag_nan, filler)
    closed_over = lax.stop_gradient(closed_over)
    x = solve_fixed_point(lambda x: update(x, *closed_over), filler)
    is_differentiable = is_float(x) and not event.layout.is_discrete
    return differentiable_at(redraw, x) if is_differentiable else x
