"""Runs a particle filter, which draws gaps from the model and weighs them by the observations."""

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
from .._util.partial_steps import (
    has_marginals,
    marginal_log_prob,
    require_marginals,
    sample_missing_entries,
)
from ..networks._interface import Cache
from .ancestral import trace_back, write_keeping_known
from .beyond_bounds import draw_beyond
from .stepper import Stepper


class Particles(NamedTuple):
    """The result of the particle filter for one event.

    Attributes:
        draws: Equally weighted draws of the whole event.
        log_marginal: An estimate of the log density of what was observed.
        effective_roots: The effective sample size of the particles' first values, which
            resampling thins out.
        effective_weights: The effective sample size of the weights, at the step where they are
            most uneven.
    """

    draws: Shaped[Array, "draws ..."]
    log_marginal: Float[Array, ""]
    effective_roots: Float[Array, ""]
    effective_weights: Float[Array, ""]


def _resample(key: PRNGKeyArray, log_weights: Array, count: int) -> Int[Array, " count"]:
    """Returns `count` indices of particles by systematic resampling, which adds the least noise."""
    cumulative_weights = jnp.cumsum(jnp.exp(log_weights))
    points = (jnp.arange(count) + jax.random.uniform(key)) / count * cumulative_weights[-1]
    # Rounding must not select one of the trailing particles that have no weight.
    last_with_weight = jnp.argmax(cumulative_weights == cumulative_weights[-1])
    indices = jnp.searchsorted(cumulative_weights, points, side="right")
    return jnp.minimum(indices, last_with_weight).astype(int)


def _effective_size(weights: Array) -> Array:
    """Returns Kish's effective sample size, or 0 if all the weights are 0."""
    return jnp.nan_to_num(weights.sum() ** 2 / (weights**2).sum())


def filter_given_acceptance(
    event: Event, key: PRNGKeyArray, num_particles: int, num_draws: int
) -> Particles:
    """Draws from the model given that the automaton of the constrained `event` accepts."""
    value = event.to_stored(event.filler())
    observed = jnp.zeros(event.layout.event_shape, bool)
    return filter_given(
        event, value, observed, None, key, num_particles, num_draws, weighs_by_allowed_mass=True
    )


def filter_given(
    event: Event,
    value: Array,
    observed: Array,
    sides: Array | None,
    key: PRNGKeyArray,
    num_particles: int,
    num_draws: int,
    has_partial_steps: bool | None = False,
    weighs_by_allowed_mass: bool = False,
) -> Particles:
    """Draws `value` given its observed entries and any censoring bounds.

    Args:
        event: The model.
        value: The event, in stored position, as are `observed` and `sides`.
        observed: A mask of the observed entries.
        sides: 1 or -1 for an entry that is known to be at least or at most its `value`, and 0 for
            the others. None means that no entry is censored.
        key: A JAX random key.
        num_particles: The number of particles to follow.
        num_draws: The number of draws to return.
        has_partial_steps: Whether any step is partly observed, or None if that is traced.
        weighs_by_allowed_mass: Whether an automaton constrains the steps. Each step is then weighed
            by the mass that the model gave to the values which the automaton allows.
    """
    event.layout.require_sampler()
    stepper = Stepper(event)
    identity_parents = jnp.arange(num_particles)
    is_observed = event.to_steps(observed) & event.exists
    is_fully_observed = is_observed.all(event.layout.step_axes)
    has_observation = is_observed.any(event.layout.step_axes)
    x, is_valid = event.clean(jnp.where(is_observed, event.read(value), event.filler()))
    if sides is not None:
        bounds, sides = _bounds_on_the_models_scale(event, value, sides)
    equal_log_weights = jnp.full(num_particles, -jnp.log(num_particles))

    def draw_and_score(
        conditional: Distribution, t: Array, key: PRNGKeyArray
    ) -> tuple[Array, Array]:
        """Returns step `t` with its missing entries drawn, and the log density of the others."""
        if has_partial_steps:
            require_marginals(conditional)
        if has_partial_steps is not False and has_marginals(conditional):
            step_value = sample_missing_entries(key, conditional, x[t], is_observed[t])
            return step_value, marginal_log_prob(conditional, x[t], is_observed[t])
        # Without marginals, a step that turns out to be partly observed can only score NaN.
        score = jnp.where(
            is_fully_observed[t],
            event.score(conditional, x[t]),
            jnp.where(has_observation[t], jnp.nan, 0),
        )
        return jnp.where(is_fully_observed[t], x[t], conditional.sample(key).astype(x.dtype)), score

    def advance_particle(cache: Cache, t: Array, key: PRNGKeyArray) -> tuple[Cache, Array, Array]:
        """Returns one particle's cache after step `t`, its value there, and that step's weight."""
        outputs, cache = stepper.predict(cache, t)
        conditional = stepper.conditional(outputs, t)
        step_value, score = draw_and_score(conditional, t, key)
        if event.scored is not None:
            has_a_term = event.counted[t]
            if event.layout.stop_tokens:  # After a stop, the term rules out any other value.
                _, state = outputs
                has_a_term |= state.stop >= 0
            score = jnp.where(has_a_term, score, 0)
        if weighs_by_allowed_mass:
            score = logsumexp(conditional.logits)
        else:
            score = jnp.where(is_valid[t], score, -jnp.inf)
        if sides is not None:
            step_value, log_weight = _draw_censored(
                key, conditional, step_value.astype(x.dtype), bounds[t], sides[t]
            )
            score += log_weight
        step_value = step_value.astype(x.dtype)
        return stepper.absorb(cache, t, step_value), step_value, score

    def step(carry: tuple[Cache, Array], step_inputs: tuple[Array, PRNGKeyArray]) -> PyTree:
        caches, log_weights = carry
        t, key = step_inputs
        keys = jax.random.split(key, num_particles + 1)

        def resample() -> tuple[Cache, Array, Array]:
            parents = _resample(keys[-1], log_weights, num_particles)
            return jax.tree.map(lambda leaf: leaf[parents], caches), equal_log_weights, parents

        # Resampling is due once the effective sample size is under half of the particles. Copies
        # of a particle can differ only after a gap, so resampling also waits for a gap.
        is_due = ~is_fully_observed[t] & (jnp.exp(2 * log_weights).sum() > 2 / num_particles)
        caches, log_weights, parents = loops.cond(
            is_due, resample, lambda: (*carry, identity_parents)
        )
        caches, values, scores = jax.vmap(advance_particle, (0, None, 0))(caches, t, keys[:-1])
        log_weights += jnp.where(log_weights == -jnp.inf, 0, scores)
        changes_weights = has_observation[t] | (weighs_by_allowed_mass or sides is not None)
        log_evidence = jnp.where(changes_weights, logsumexp(log_weights), 0)
        log_weights -= jnp.where(log_evidence == -jnp.inf, 0, log_evidence)
        effective_size = _effective_size(jnp.exp(log_weights))
        return (caches, log_weights), (values, parents, log_evidence, effective_size)

    keys = jax.random.split(key, event.steps + 2)
    caches = jax.vmap(lambda: stepper.start(event.steps), axis_size=num_particles)()
    (_, log_weights), (values, parents, log_evidences, effective_sizes) = loops.scan(
        step, (caches, equal_log_weights), (jnp.arange(event.steps), keys[2:])
    )
    paths, roots = trace_back(values, parents)
    draw_indices = jax.random.permutation(keys[0], _resample(keys[1], log_weights, num_draws))
    # An observed value that is invalid has no density, and nothing can be drawn given it.
    paths = jnp.where(is_valid.all(), paths, jnp.nan if is_float(paths) else -1)
    draws = jax.vmap(lambda path: write_keeping_known(event, path, value, is_observed))(
        paths[draw_indices]
    )
    log_det_jacobian = replace(event, observed=event.to_stored(is_observed)).log_det_jacobian(value)
    return Particles(
        draws=event.unless_invalid(draws),
        log_marginal=event.unless_invalid((log_evidences + log_det_jacobian).sum()),
        effective_roots=_effective_size(
            jnp.bincount(roots, jnp.exp(log_weights), length=num_particles)
        ),
        effective_weights=effective_sizes.min(initial=num_particles),
    )


def _bounds_on_the_models_scale(event: Event, bounds: Array, sides: Array) -> tuple[Array, Array]:
    """Converts stored bounds and their sides to steps. A decreasing transform swaps the sides."""
    bounds = event.read(bounds).astype(event.layout.dtype)
    sides = event.to_steps(sides)
    if event.transform is None:
        return bounds, sides
    _, slopes = jax.jvp(event.write, (bounds,), (jnp.ones_like(bounds),))
    return bounds, jnp.where(event.to_steps(slopes) < 0, -sides, sides)


def _draw_censored(
    key: PRNGKeyArray, conditional: Distribution, step_value: Array, bound: Array, side: Array
) -> tuple[Array, Array]:
    """Returns the value of a step that may be censored, and the log weight of the censoring.

    A scalar step that is censored is drawn again by `draw_beyond`. A vector step keeps
    `step_value`, and has no weight unless each censored entry lies beyond its bound.
    """
    if conditional.event_shape:
        is_consistent = ((side == 0) | (side * (step_value - bound) >= 0)).all()
        return step_value, jnp.where(is_consistent, 0, -jnp.inf)
    proposal_key = jax.random.fold_in(key, 1)
    proposal, log_weight = draw_beyond(proposal_key, conditional, step_value, bound, side)
    return jnp.where(side == 0, step_value, proposal), jnp.where(side == 0, 0, log_weight)
