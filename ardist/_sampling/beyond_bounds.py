"""Makes weighted draws of a censored step, which is known only to lie at or beyond a bound."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import Distribution


def _log_density(conditional: Distribution, value: Array) -> Array:
    """Returns the log density at `value`. Outside the support it is -inf, with no NaN gradient."""
    is_inside = conditional.support(value)
    safe_value = jnp.where(is_inside, value, conditional.support.feasible_like(value))
    return jnp.where(is_inside, conditional.log_prob(safe_value), -jnp.inf)


def draw_beyond(
    key: PRNGKeyArray, conditional: Distribution, model_draw: Array, bound: Array, side: Array
) -> tuple[Array, Float[Array, ""]]:
    """Proposes a scalar at or beyond `bound`, and returns it with its log importance weight.

    The proposal is an equal mixture of two parts. One is the conditional itself, which suits a
    bound near the mode. The other is a Pareto tail that starts at the bound, with survival function
    `(1 + distance / scale) ** -2`. Its scale is set so that it first decays as the density does at
    the bound. So even a bound far out in the tail leaves many draws of similar weight. If the
    density does not decay beyond the bound, only the conditional is used.

    Args:
        key: A JAX random key.
        conditional: The step's distribution.
        model_draw: A draw from `conditional`.
        bound: The censoring bound.
        side: 1 if the value is at least `bound`, or -1 if it is at most `bound`.

    Returns:
        The value and its log weight. A proposal on the wrong side of the bound, or outside the
        support, gives `model_draw` with a log weight of -inf.
    """
    coin_key, tail_key = jax.random.split(key)
    is_discrete = conditional.support.is_discrete
    if is_discrete:
        decay_rate = _log_density(conditional, bound) - _log_density(conditional, bound + side)
    else:
        decay_rate = -side * jax.grad(lambda value: _log_density(conditional, value))(bound)
    is_decaying = (decay_rate > 0) & (decay_rate < jnp.inf)
    scale = jax.lax.stop_gradient(2 / jnp.where(is_decaying, decay_rate, 1))

    distance = scale * jnp.expm1(jax.random.exponential(tail_key, dtype=scale.dtype) / 2)
    if is_discrete:
        distance = jnp.minimum(jnp.floor(distance), 2.0**24)
    is_from_tail = is_decaying & jax.random.bernoulli(coin_key)
    value = jnp.where(is_from_tail, bound + side * distance.astype(bound.dtype), model_draw)

    distance = side * (value - bound)
    log_survival = -2 * jnp.log1p(jnp.maximum(distance, 0) / scale)
    if is_discrete:  # The tail's mass at an integer is its survival there minus that at the next.
        log_tail = log_survival + jnp.log(-jnp.expm1(-2 * jnp.log1p(1 / (scale + distance))))
    else:
        log_tail = 1.5 * log_survival + jnp.log(2 / scale)
    log_density = _log_density(conditional, value)
    log_proposal = jnp.logaddexp(log_density, log_tail) - jnp.log(2)
    log_weight = jnp.where(is_decaying, log_density - log_proposal, 0)
    is_possible = (distance >= 0) & (log_density > -jnp.inf)
    return jnp.where(is_possible, value, model_draw), jnp.where(is_possible, log_weight, -jnp.inf)
