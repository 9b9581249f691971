"""Computes the log tails of the families whose cdf has a closed form.

The functions of location-scale families take the standardised value `z`. The others take NumPyro's
distribution `d` and a value.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpyro.distributions as dist
from jax.nn import log_sigmoid
from jaxtyping import Array

from .._util.arrays import as_floats
from .log_space import (
    LogTails,
    between,
    from_hazard,
    from_one_tail,
    from_smaller_tail,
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
        is_far = distance > 20  # Here `arctan(exp(-distance))` equals `exp(-distance)`.
        log_arctan = jnp.log(jnp.arctan(jnp.exp(-jnp.where(is_far, 0, distance))))
        return jnp.where(is_far, -distance, log_arctan) + math.log(2 / math.pi)

    return symmetric(z, log_tail)


def _two_sided_exponential(
    error: Array, left_logit: Array, left_scale: Array, right_scale: Array
) -> LogTails:
    """Returns the tails of a density that decays exponentially on each side of `error = 0`.

    `left_logit` is the logit of the mass below 0.
    """
    below = log_sigmoid(left_logit) + error / left_scale
    above = log_sigmoid(-left_logit) - error / right_scale
    return from_one_tail(jnp.where(error < 0, below, above), error < 0)


def asymmetric_laplace(d: dist.AsymmetricLaplace, value: Array) -> LogTails:
    scales = d.scale * d.asymmetry, d.scale / d.asymmetry
    return _two_sided_exponential(value - d.loc, 2 * jnp.log(d.asymmetry), *scales)


def laplace_by_quantile(d: dist.AsymmetricLaplaceQuantile, value: Array) -> LogTails:
    scales = d.scale / (1 - d.quantile), d.scale / d.quantile
    return _two_sided_exponential(value - d.loc, jnp.log(d.quantile / (1 - d.quantile)), *scales)


def dagum(d: dist.Dagum, value: Array) -> LogTails:
    def tails_at(x: Array) -> LogTails:
        # The cdf is `(1 + x**-sharpness)**-concentration`, so the hazard describes the lower tail.
        log_hazard = jnp.log(d.concentration) + log_softplus(-d.sharpness * jnp.log(x))
        return from_hazard(log_hazard).swapped()

    return of_amounts(value / d.scale, tails_at)


def exponential(d: dist.Exponential, value: Array) -> LogTails:
    return of_amounts(value * d.rate, lambda x: from_hazard(jnp.log(x)))


def gompertz(d: dist.Gompertz, value: Array) -> LogTails:
    log_concentration = jnp.log(d.concentration)
    return of_amounts(
        value * d.rate, lambda x: from_hazard(log_concentration + x + log_complement(-x))
    )


def kumaraswamy(d: dist.Kumaraswamy, value: Array) -> LogTails:
    def tails_at(x: Array) -> LogTails:
        log_power = d.concentration1 * jnp.log(x)
        logit = log_power - log_complement(log_power)
        return from_hazard(jnp.log(d.concentration0) + log_softplus(logit))

    return between(0, 1, value, tails_at, 0.5)


def power_law(d: dist.LowerTruncatedPowerLaw, value: Array) -> LogTails:
    excess = (value - d.low) / d.low
    return of_amounts(excess, lambda x: from_hazard(jnp.log(-(1 + d.alpha) * jnp.log1p(x))))


def _uniform_between(low: Array, high: Array, value: Array) -> LogTails:
    def tails_at(x: Array) -> LogTails:
        below = jnp.log((x - low) / (high - low))
        above = jnp.log((high - x) / (high - low))
        return from_smaller_tail(below, above)

    return between(low, high, value, tails_at, (low + high) / 2)


def uniform(d: dist.Uniform, value: Array) -> LogTails:
    return _uniform_between(d.low, d.high, value)


def discrete_uniform(d: dist.DiscreteUniform, value: Array) -> LogTails:
    return _uniform_between(as_floats(d.low) - 1, as_floats(d.high), jnp.floor(value))


def weibull(d: dist.Weibull, value: Array) -> LogTails:
    return of_amounts(value / d.scale, lambda x: from_hazard(d.concentration * jnp.log(x)))


def geometric(d: dist.GeometricLogits | dist.GeometricProbs, value: Array) -> LogTails:
    log_rate = log_softplus(as_floats(d.logits))
    return of_counts(value, lambda count: from_hazard(jnp.log1p(count) + log_rate))


def bernoulli(logit: Array, value: Array) -> LogTails:
    """Returns the tails of a variable that is 1 with the probability `sigmoid(logit)`."""
    # `count` is always 0 here. Using it gives the result the shape of `value`, and its NaNs.
    return of_counts(value, lambda count: logistic(count - logit), 1)
