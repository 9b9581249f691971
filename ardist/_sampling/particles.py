"""Sequential Monte Carlo: gaps are drawn from the model, and what is observed weighs them."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.nn import logsumexp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped
from numpyro.distributions import Distribution

from .._core.event import Event
from .._util import loops
from .._util.arrays import is_float
from .._util.partial_steps import completed, has_marginals, marginal_log_prob, require_marginals
from ..networks._interface import Cache
from .ancestral import restored, trace_back
from .beyond_bounds import draw_beyond
from .stepper import Stepper


class Particles(NamedTuple):
    """The two counts say how many independent draws the particles are worth."""

    draws: Shaped[Array, "draws ..."]
    log_marginal: Float[Array, ""]
    effective_roots: Float[Array, ""]  # by their first values, which resampling thins out
    effective_weights: Float[Array, ""]  # by their weights, at the step where those are most uneven


def _resample(key: PRNGKeyArray, log_weights: Array, count: int) -> Int[Array, " count"]:
    """Systematic resampling, which adds the least noise."""
    totals = jnp.cumsum(jnp.exp(log_weights))
    points = (jnp.arange(count) + jax.random.uniform(key)) / count * totals[-1]
    last_possible = jnp.argmax(totals == totals[-1])
    return jnp.minimum(jnp.searchsorted(totals, points, side="right"), last_possible).astype(int)


def _effective_size(weights: Array) -> Array:
    return jnp.nan_to_num(weights.sum() ** 2 / (weights**2).sum())


def filter_given_acceptance(
    event: Event, key: PRNGKeyArray, particles: int, draws: int
) -> Particles:
    """`event` is constrained, and each step's draw is weighed by the mass that the cut kept."""
    value, observed = event.to_stored(event.filler()), jnp.zeros(event.layout.event_shape, bool)
    return filter_given(event, value, observed, None, key, particles, draws, weighs_cuts=True)


def filter_given(
    event: Event,
    value: Array,
    observed: Array,
    sides: Array | None,
    key: PRNGKeyArray,
    particles: int,
    draws: int,
    has_partial_steps: bool | None = False,
    weighs_cuts: bool = False,
) -> Particles:
    """Draws of `value` given its `observed` entries.

    Args:
        event: The model.
        value: In stored position, as are `observed` and `sides`.
        observed: A flag for each entry.
        sides: 1 or -1 for an entry that is known to be at least or at most its `value`, or else 0.
        key: The seed.
        particles: How many to follow.
        draws: How many to return.
        has_partial_steps: Whether any step is partly observed, or None if that is traced.
        weighs_cuts: Whether the steps are constrained, and weighed by what that leaves.
    """
    event.layout.require_sampler()
    stepper, unchanged, axes = Stepper(event), jnp.arange(particles), event.layout.step_axes
    seen = event.to_steps(observed) & event.exists
    is_whole, is_seen = seen.all(axes), seen.any(axes)
    x, inside = event.clean(jnp.where(seen, event.read(value), event.filler()))
    if sides is not None:
        bounds, sides = _on_the_models_scale(event, value, sides)
    equal_weights = jnp.full(particles, -jnp.log(particles))

    def draw_and_score(step: Distribution, t: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
        if has_partial_steps:
            require_marginals(step)
        if has_partial_steps is not False and has_marginals(step):
            return completed(key, step, x[t], seen[t]), marginal_log_prob(step, x[t], seen[t])
        score = jnp.where(is_whole[t], event.score(step, x[t]), jnp.where(is_seen[t], jnp.nan, 0))
        return jnp.where(is_whole[t], x[t], step.sample(key).astype(x.dtype)), score

    def advance(cache: Cache, t: Array, key: PRNGKeyArray) -> tuple[Cache, Array, Array]:
        outputs, cache = stepper.predict(cache, t)
        drawn, score = draw_and_score(step := stepper.conditional(outputs, t), t, key)
        if event.scored is not None:
            score = jnp.where(event.counted[t], score, 0)
        score = logsumexp(step.logits) if weighs_cuts else jnp.where(inside[t], score, -jnp.inf)
        if sides is not None:
            drawn, log_weight = _censored(key, step, drawn.astype(x.dtype), bounds[t], sides[t])
            score += log_weight
        return stepper.absorb(cache, t, drawn.astype(x.dtype)), drawn.astype(x.dtype), score

    def step(carry: tuple[Cache, Array], given: tuple[Array, PRNGKeyArray]) -> PyTree:
        (caches, log_weights), (t, key) = carry, given
        keys = jax.random.split(key, particles + 1)

        def resample() -> tuple[Cache, Array, Array]:
            parents = _resample(keys[-1], log_weights, particles)
            return jax.tree.map(lambda a: a[parents], caches), equal_weights, parents

        # Copies of a particle can differ only after a gap, so resampling waits for one.
        is_due = ~is_whole[t] & (jnp.exp(2 * log_weights).sum() > 2 / particles)
        caches, log_weights, parents = loops.cond(is_due, resample, lambda: (*carry, unchanged))
        caches, values, scores = jax.vmap(advance, (0, None, 0))(caches, t, keys[:-1])
        log_weights += jnp.where(log_weights == -jnp.inf, 0, scores)
        is_weighed = is_seen[t] | (weighs_cuts or sides is not None)
        gain = jnp.where(is_weighed, logsumexp(log_weights), 0)
        log_weights -= jnp.where(gain == -jnp.inf, 0, gain)
        return (caches, log_weights), (values, parents, gain, _effective_size(jnp.exp(log_weights)))

    keys = jax.random.split(key, event.steps + 2)
    caches = jax.vmap(lambda: stepper.start(event.steps), axis_size=particles)()
    (_, log_weights), (values, parents, gains, sizes) = loops.scan(
        step, (caches, equal_weights), (jnp.arange(event.steps), keys[2:])
    )
    paths, roots = trace_back(values, parents)
    chosen = jax.random.permutation(keys[0], _resample(keys[1], log_weights, draws))
    # An observed value that is invalid has no density, and nothing can be drawn given it.
    paths = jnp.where(inside.all(), paths, jnp.nan if is_float(paths) else -1)
    stored = jax.vmap(lambda path: restored(event, path, value, seen))(paths[chosen])
    log_det = replace(event, observed=event.to_stored(seen)).log_det_jacobian(value)
    return Particles(
        event.unless_invalid(stored),
        event.unless_invalid((gains + log_det).sum()),
        _effective_size(jnp.bincount(roots, jnp.exp(log_weights), length=particles)),
        sizes.min(initial=particles),
    )


def _on_the_models_scale(event: Event, bounds: Array, sides: Array) -> tuple[Array, Array]:
    """A transform that falls swaps the sides."""
    bounds, sides = event.read(bounds).astype(event.layout.dtype), event.to_steps(sides)
    if event.transform is None:
        return bounds, sides
    slopes = jax.jvp(event.written, (bounds,), (jnp.ones_like(bounds),))[1]
    return bounds, jnp.where(event.to_steps(slopes) < 0, -sides, sides)


def _censored(
    key: PRNGKeyArray, step: Distribution, drawn: Array, bound: Array, side: Array
) -> tuple[Array, Array]:
    """A step's value and its log weight. A vector keeps its draw, if that is beyond its bounds."""
    if step.event_shape:
        return drawn, jnp.where(((side == 0) | (side * (drawn - bound) >= 0)).all(), 0, -jnp.inf)
    beyond, log_weight = draw_beyond(jax.random.fold_in(key, 1), step, drawn, bound, side)
    return jnp.where(side == 0, drawn, beyond), jnp.where(side == 0, 0, log_weight)
