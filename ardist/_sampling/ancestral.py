"""Ancestral sampling: through the network's cache if it has one, else by fixed-point iteration."""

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
from .fixed_point import differentiable_at, solve_fixed_point
from .stepper import Stepper

# From a step's distribution and its noise to its value.
Draw = Callable[[Distribution, PyTree], Array]


def step_noise(event: Event, key: PRNGKeyArray) -> tuple[PyTree, Draw]:
    """Every step's randomness, and how a step turns its own into a value."""
    event.layout.require_sampler()
    if event.layout.noise is None:
        return jax.random.split(key, event.steps), lambda d, key: d.sample(key)
    sample_noise, draw = event.layout.noise
    # A key gives the same draws whether or not they are computed in float64.
    with jax.enable_x64(False) if event.layout.in_float64 else nullcontext():
        return sample_noise(key, (event.steps, *event.layout.step_shape)), draw


def sample(event: Event, key: PRNGKeyArray) -> Shaped[Array, "*event"]:
    noise, draw = step_noise(event, key)
    x = generate(event, draw, noise)
    value = event.drawn(x)
    return value if event.layout.has_rsample else lax.stop_gradient(value)


def fill(event: Event, value: Array, kept: Array, key: PRNGKeyArray) -> Shaped[Array, "*event"]:
    """`value` at the `kept` positions, and elsewhere a draw given the steps before."""
    noise, draw = step_noise(event, key)

    def keep_or_draw(distribution: Distribution, given: tuple[Array, Array, PyTree]) -> Array:
        return jnp.where(given[0], given[1], draw(distribution, given[2]))

    kept = event.to_steps(kept) & event.has_value
    x = event.read(value).astype(event.layout.dtype)
    return restored(event, generate(event, keep_or_draw, (kept, x, noise)), value, kept)


def restored(event: Event, x: Array, value: Array, kept: Array) -> Shaped[Array, "*event"]:
    """`x` as a value, with the `kept` steps exactly as given: a transform would round them."""
    drawn = event.drawn(x)
    if event.transform is None:
        return drawn
    return jnp.where(per_row(event.to_stored(kept), drawn) & ~jnp.isnan(drawn), value, drawn)


def trace_back(values: Array, parents: Array) -> tuple[Shaped[Array, "paths steps *step"], Array]:
    """Whole paths and their first ancestors, from each step's values and their parents' indices."""

    def step(index: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
        return given[1][index], given[0][index]

    last = jnp.arange(parents.shape[1], dtype=parents.dtype)
    roots, paths = loops.scan(step, last, (values, parents), reverse=True)
    return paths.swapaxes(0, 1), roots


def generate(event: Event, draw: Draw, noise: PyTree) -> Shaped[Array, "steps *step"]:
    """The values with `x[t] = draw(conditional given x[:t], noise[t])`."""
    if event.steps == 0:
        return event.filler()
    by = _generate_by_cache if event.network.traits.has_cache else _generate_by_fixed_point
    x = by(event, draw, noise).astype(event.layout.dtype)
    if event.layout.is_discrete:  # A failed count is a number, from which the network would go on.
        x = unless_after_invalid(event.clean(x)[1], x)
    return event.unless_invalid(x)


def _generate_by_cache(event: Event, draw: Draw, noise: PyTree) -> Array:
    stepper = Stepper(event)

    def step(cache: PyTree, given: tuple[Array, PyTree]) -> tuple[PyTree, Array]:
        t, noise = given
        outputs, cache = stepper.predict(cache, t)
        value = draw(stepper.conditional(outputs, t), noise).astype(event.layout.dtype)
        return stepper.absorb(cache, t, value), value

    return stepper.run(step, noise, _scan_until_stop if event.layout.stop_tokens else loops.scan)


@custom_vmap
def _in_any_event(flag: Array) -> Array:
    """It has no batch axes, so a loop that it ends need not select among its whole caches."""
    return flag


_in_any_event.def_vmap(lambda size, is_batched, flags: (_in_any_event(flags.any()), False))


def _scan_until_stop(step: Callable, cache: PyTree, given: PyTree) -> PyTree:
    """`lax.scan`, which ends when every sequence has stopped. The cache is that of `Tracked`."""

    def goes_on(state: PyTree) -> Array:
        return (state[0] < len(given[0])) & _in_any_event(state[1][1].stop < 0)

    def advance(state: PyTree) -> PyTree:
        t, cache, values = state
        cache, value = step(cache, jax.tree.map(lambda rows: rows[t], given))
        return t + 1, cache, values.at[t].set(value.astype(values.dtype))

    start = 0, cache, jnp.zeros(len(given[0]), int)
    end, cache, values = loops.while_loop(goes_on, advance, start)
    return cache, jnp.where(jnp.arange(len(values)) < end, values, cache[1].stop)


def _generate_by_fixed_point(event: Event, draw: Draw, noise: PyTree) -> Array:
    @with_copied_constants
    def redraw_all(x: Array) -> Array:
        outputs = event.outputs(x, drawing=True)
        return event.each_step(draw, outputs, noise).astype(x.dtype)

    @with_copied_constants
    def redraw_and_flag(x: Array) -> tuple[Array, Array]:
        outputs = event.outputs(x, drawing=True)
        has_nan = [jnp.isnan(a).any(range(1, a.ndim)) for a in jax.tree.leaves(outputs)]
        return event.each_step(draw, outputs, noise).astype(x.dtype), jnp.stack(has_nan).any(0)

    # With its inputs held fixed, the loop is never differentiated. Before JAX 0.10 that can fail.
    filler = loops.varying_with(lax.stop_gradient(event.filler()), noise, event.history)
    redraw, inputs = jax.closure_convert(redraw_and_flag, filler)
    inputs = lax.stop_gradient(inputs)
    x = solve_fixed_point(lambda x: redraw(x, *inputs), filler)
    differentiable = is_float(x) and not event.layout.is_discrete
    return differentiable_at(redraw_all, x) if differentiable else x
