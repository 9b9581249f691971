"""Weighted draws of a step that is only known to lie at or beyond a bound."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import Distribution


def _log_density(step: Distribution, value: Array) -> Array:
    is_inside = step.support(value)
    safe = jnp.where(is_inside, value, step.support.feasible_like(value))
    return jnp.where(is_inside, step.log_prob(safe), -jnp.inf)


def draw_beyond(
    key: PRNGKeyArray, step: Distribution, drawn: Array, bound: Array, side: Array
) -> tuple[Array, Float[Array, ""]]:
    """A scalar on the `side` (1 or -1) of `bound`, and its log importance weight.

    Half of the proposals are the step's own `drawn` values, which suit a bound near the mode. The
    others come from a Pareto tail that starts at the bound, and at first falls as the density does
    there. So even a bound that is far out leaves many draws of even weight.
    """
    coin_key, tail_key = jax.random.split(key)
    if is_discrete := step.support.is_discrete:
        slope = _log_density(step, bound) - _log_density(step, bound + side)
    else:
        slope = -side * jax.grad(lambda value: _log_density(step, value))(bound)
    falls = (slope > 0) & (slope < jnp.inf)
    width = jax.lax.stop_gradient(2 / jnp.where(falls, slope, 1))

    distance = width * jnp.expm1(jax.random.exponential(tail_key, dtype=width.dtype) / 2)
    distance = jnp.minimum(jnp.floor(distance), 2.0**24) if is_discrete else distance
    from_tail = falls & jax.random.bernoulli(coin_key)
    value = jnp.where(from_tail, bound + side * distance.astype(bound.dtype), drawn)

    distance = side * (value - bound)
    log_rest = -2 * jnp.log1p(jnp.maximum(distance, 0) / width)  # of the Pareto's mass beyond it
    if is_discrete:
        log_tail = log_rest + jnp.log(-jnp.expm1(-2 * jnp.log1p(1 / (width + distance))))
    else:
        log_tail = 1.5 * log_rest + jnp.log(2 / width)
    log_density = _log_density(step, value)
    log_proposal = jnp.logaddexp(log_density, log_tail) - jnp.log(2)
    log_weight = jnp.where(falls, log_density - log_proposal, 0)
    is_possible = (distance >= 0) & (log_density > -jnp.inf)
    return jnp.where(is_possible, value, drawn), jnp.where(is_possible, log_weight, -jnp.inf)
