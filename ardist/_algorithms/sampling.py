"""Ancestral sampling: through the network's cache if it has one, else by fixed-point iteration."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray, PyTree, Shaped
from numpyro.distributions import Distribution

from .._base.arrays import is_float, per_row
from .._core.event import Event
from .fixed_point import differentiable_at, settle
from .stepper import Stepper

# From a step's distribution and its noise to its value.
Draw = Callable[[Distribution, PyTree], Array]


def step_noise(event: Event, key: PRNGKeyArray) -> tuple[PyTree, Draw]:
    """Every step's randomness, and how a step turns its own into a value."""
    if event.layout.noise is None:
        return jax.random.split(key, event.steps), lambda d, key: d.sample(key)
    sample_noise, draw = event.layout.noise
    return sample_noise(key, (event.steps, *event.layout.step_shape)), draw


def sample(event: Event, key: PRNGKeyArray) -> Shaped[Array, "*event"]:
    noise, draw = step_noise(event, key)
    x = generate(event, draw, noise)
    value = event.written(x)
    return value if event.layout.has_rsample else lax.stop_gradient(value)


def fill(event: Event, value: Array, kept: Array, key: PRNGKeyArray) -> Shaped[Array, "*event"]:
    """`value` at the `kept` positions, and elsewhere a draw given the steps before."""
    noise, draw = step_noise(event, key)

    def keep_or_draw(distribution: Distribution, given: tuple[Array, Array, PyTree]) -> Array:
        return jnp.where(given[0], given[1], draw(distribution, given[2]))

    kept = event.to_steps(kept) & event.counted
    x = event.read(value).astype(event.layout.dtype)
    return restored(event, generate(event, keep_or_draw, (kept, x, noise)), value, kept)


def restored(event: Event, x: Array, value: Array, kept: Array) -> Shaped[Array, "*event"]:
    """`x` as a value, with the `kept` steps exactly as given: a transform would round them."""
    drawn = event.written(x)
    if event.transform is None:
        return drawn
    return jnp.where(per_row(event.to_stored(kept), drawn) & ~jnp.isnan(drawn), value, drawn)


def trace_back(values: Array, parents: Array) -> tuple[Shaped[Array, "paths steps *step"], Array]:
    """Whole paths and their first ancestors, from each step's values and their parents' indices."""

    def step(index: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
        return given[1][index], given[0][index]

    last = jnp.arange(parents.shape[1], dtype=parents.dtype)
    roots, paths = lax.scan(step, last, (values, parents), reverse=True)
    return paths.swapaxes(0, 1), roots


def generate(event: Event, draw: Draw, noise: PyTree) -> Shaped[Array, "steps *step"]:
    """The values with `x[t] = draw(conditional given x[:t], noise[t])`."""
    if event.steps == 0:
        return event.filler()
    by = _stepping if event.network.traits.has_cache else _iterating
    return event.unless_invalid(by(event, draw, noise))


def _stepping(event: Event, draw: Draw, noise: PyTree) -> Array:
    stepper = Stepper(event)

    def step(cache: PyTree, given: tuple[Array, PyTree]) -> tuple[PyTree, Array]:
        t, noise = given
        outputs, cache = stepper.predict(cache, t)
        value = draw(stepper.conditional(outputs, t), noise).astype(event.layout.dtype)
        return stepper.absorb(cache, t, value), value

    return stepper.run(step, noise)


def _iterating(event: Event, draw: Draw, noise: PyTree) -> Array:
    def redraw_all(x: Array) -> Array:
        outputs = event.outputs(x, drawing=True)
        return event.each_step(draw, outputs, noise).astype(x.dtype)

    def redraw_and_flag(x: Array) -> tuple[Array, Array]:
        outputs = event.outputs(x, drawing=True)
        spoilt = [jnp.isnan(a).any(range(1, a.ndim)) for a in jax.tree.leaves(outputs)]
        return event.each_step(draw, outputs, noise).astype(x.dtype), jnp.stack(spoilt).any(0)

    # With its inputs held fixed, the loop is never differentiated. Before JAX 0.10 that can fail.
    filler = lax.stop_gradient(event.filler())
    redraw, inputs = jax.closure_convert(redraw_and_flag, filler)
    inputs = lax.stop_gradient(inputs)
    x = settle(lambda x: redraw(x, *inputs), filler)
    differentiable = is_float(x) and not event.layout.is_discrete
    return differentiable_at(redraw_all, x) if differentiable else x
