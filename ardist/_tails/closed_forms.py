"""The tails that have a closed form. Each takes a standardised value, or NumPyro's distribution."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax.nn import log_sigmoid
from jaxtyping import Array

from .._util.arrays import as_floats
from .log_space import (
    LogTails,
    between,
    from_hazard,
    from_one_tail,
    from_the_smaller,
    log_complement,
    log_softplus,
    of_amounts,
    of_counts,
    symmetric,
)


def cauchy(z: Array) -> LogTails:
    return symmetric(z, lambda distance: jnp.log(jnp.arctan2(1, distance) / math.pi))


def gumbel(z: Array) -> LogTails:
    return from_hazard(-z).swapped()


def laplace(z: Array) -> LogTails:
    return symmetric(z, lambda distance: -distance - math.log(2))


def logistic(z: Array) -> LogTails:
    return LogTails(log_sigmoid(z), log_sigmoid(-z))


def soft_laplace(z: Array) -> LogTails:
    def log_tail(distance: Array) -> Array:
        is_far = distance > 20
        near = jnp.log(jnp.arctan(jnp.exp(-jnp.where(is_far, 0, distance))))
        return jnp.where(is_far, -distance, near) + math.log(2 / math.pi)

    return symmetric(z, log_tail)


def _two_exponentials(
    error: Array, logit: Array, left_scale: Array, right_scale: Array
) -> LogTails:
    """`logit` is that of the mass below 0."""
    below, above = (
        log_sigmoid(logit) + error / left_scale,
        log_sigmoid(-logit) - error / right_scale,
    )
    return from_one_tail(jnp.where(error < 0, below, above), error < 0)


def asymmetric_laplace(d: Any, value: Array) -> LogTails:
    scales = d.scale * d.asymmetry, d.scale / d.asymmetry
    return _two_exponentials(value - d.loc, 2 * jnp.log(d.asymmetry), *scales)


def laplace_by_quantile(d: Any, value: Array) -> LogTails:
    scales = d.scale / (1 - d.quantile), d.scale / d.quantile
    return _two_exponentials(value - d.loc, jnp.log(d.quantile / (1 - d.quantile)), *scales)


def dagum(d: Any, value: Array) -> LogTails:
    def at(x: Array) -> LogTails:
        return from_hazard(jnp.log(d.concentration) + log_softplus(-d.sharpness * jnp.log(x)))

    return of_amounts(value / d.scale, lambda x: at(x).swapped())


def exponential(d: Any, value: Array) -> LogTails:
    return of_amounts(value * d.rate, lambda x: from_hazard(jnp.log(x)))


def gompertz(d: Any, value: Array) -> LogTails:
    log_concentration = jnp.log(d.concentration)
    return of_amounts(
        value * d.rate, lambda x: from_hazard(log_concentration + x + log_complement(-x))
    )


def kumaraswamy(d: Any, value: Array) -> LogTails:
    def at(x: Array) -> LogTails:
        log_power = d.concentration1 * jnp.log(x)
        logit = log_power - log_complement(log_power)
        return from_hazard(jnp.log(d.concentration0) + log_softplus(logit))

    return between(0, 1, value, at, 0.5)


def power_law(d: Any, value: Array) -> LogTails:
    excess = (value - d.low) / d.low
    return of_amounts(excess, lambda x: from_hazard(jnp.log(-(1 + d.alpha) * jnp.log1p(x))))


def _even_between(low: Any, high: Any, value: Array) -> LogTails:
    def at(x: Array) -> LogTails:
        return from_the_smaller(
            jnp.log((x - low) / (high - low)), jnp.log((high - x) / (high - low))
        )

    return between(low, high, value, at, (low + high) / 2)


def uniform(d: Any, value: Array) -> LogTails:
    return _even_between(d.low, d.high, value)


def discrete_uniform(d: Any, value: Array) -> LogTails:
    return _even_between(as_floats(d.low) - 1, as_floats(d.high), jnp.floor(value))


def weibull(d: Any, value: Array) -> LogTails:
    return of_amounts(value / d.scale, lambda x: from_hazard(d.concentration * jnp.log(x)))


def geometric(d: Any, value: Array) -> LogTails:
    log_rate = log_softplus(as_floats(d.logits))
    return of_counts(value, lambda count: from_hazard(jnp.log1p(count) + log_rate))


def bernoulli(logit: Array, value: Array) -> LogTails:
    return of_counts(value, lambda count: logistic(count - logit), 1)
