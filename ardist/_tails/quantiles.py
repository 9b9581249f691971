"""What follows from a distribution's tails: its cdf, its quantiles and its residuals."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float
from numpyro.distributions import Distribution

from .._util import loops
from .._util.arrays import as_floats
from .._util.supports import has_mass
from .families import is_normal, log_tails
from .log_space import LogTails, log_add, normal_score


class Tails:
    """A distribution that computes the logs of its cdf and of its survival function together."""

    log_prob: Callable[[ArrayLike], Array]

    def log_tails(self, value: Array) -> LogTails:
        raise NotImplementedError("This distribution has no `cdf`.")

    def cdf(self, value: ArrayLike) -> Array:
        return jnp.exp(self.log_tails(as_floats(value)).below)


class ContinuousTails(Tails):
    def icdf(self, q: ArrayLike) -> Array:
        return quantile(self, level_of(q))


def level_of(q: ArrayLike) -> LogTails:
    """The tails at the quantile `q`. One is NaN if `q` is no probability."""
    return LogTails(jnp.log(q := as_floats(q)), jnp.log1p(-q))


def quantile(distribution: Distribution, level: LogTails) -> Array:
    """The least value that has these tails, by bisection on a float's bits: exact on any scale."""
    at_zero = lax.stop_gradient(log_tails(distribution, jnp.zeros_like(level.below)).below)
    level = LogTails(*(tail + jnp.zeros_like(at_zero) for tail in level))
    dtype, width = level.below.dtype, jnp.finfo(level.below.dtype).bits
    unsigned = np.dtype(f"uint{width}").type
    sign, fixed = unsigned(1 << (width - 1)), lax.stop_gradient((distribution, level))

    def as_float(ranks: Array) -> Array:  # from integers that sort as the floats do
        return lax.bitcast_convert_type(jnp.where(ranks >= sign, ranks ^ sign, ~ranks), dtype)

    def try_bit(i: Array, lowest: Array) -> Array:
        raised = lowest | (sign >> i.astype(unsigned))
        return jnp.where(_shortfall(*fixed, as_float(raised)) > 0, raised, lowest)

    lowest = loops.fori_loop(width, try_bit, jnp.zeros(at_zero.shape, unsigned))
    value = as_float(lowest + unsigned(1))
    value = jnp.where(jnp.isnan(value) | (level.below == -jnp.inf), -jnp.inf, value)
    value = jnp.where(level.above == -jnp.inf, jnp.inf, value)
    is_invalid = jnp.isnan(level.below) | jnp.isnan(level.above) | jnp.isnan(at_zero)
    return jnp.where(is_invalid, jnp.nan, _at_fixed_quantile(distribution, level, value))


def _shortfall(distribution: Distribution, level: LogTails, value: Array) -> Array:
    """How far the smaller tail of `level` is from that at `value`. It falls as `value` grows."""
    tails = log_tails(distribution, value)
    is_upper = level.above < level.below
    return jnp.where(is_upper, tails.above - level.above, level.below - tails.below)


def _at_fixed_quantile(distribution: Distribution, level: LogTails, value: Array) -> Array:
    """`value`, with the derivative of that quantile by the implicit function theorem."""
    hazard = lax.stop_gradient(jnp.exp(distribution.log_prob(value) - jnp.minimum(*level)))
    missed = _shortfall(distribution, level, jnp.where(jnp.isfinite(value), value, 0))
    is_regular = jnp.isfinite(value) & jnp.isfinite(missed) & (hazard > 0)
    missed = jnp.where(is_regular, missed, 0)
    return value + (missed - lax.stop_gradient(missed)) / jnp.where(is_regular, hazard, 1)


@jax.custom_jvp
def reparameterised(distribution: Distribution, draws: Array) -> Array:
    """Continuous scalar draws, differentiable in the parameters (Figurnov et al., 2018)."""
    return draws


@reparameterised.defjvp
def _implicit_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    distribution, draws = lax.stop_gradient(primals)
    level = log_tails(distribution, draws)
    return jax.jvp(lambda d: _at_fixed_quantile(d, level, draws), primals[:1], tangents[:1])


def residual(distribution: Distribution, value: Array, uniform: Float[Array, ""]) -> Array:
    """The standard normal with the cdf of `value`. `uniform` randomises it for an integer."""
    if is_normal(distribution):
        return (value - distribution.loc) / distribution.scale
    below, above = log_tails(distribution, value)
    if (is_discrete := has_mass(distribution.support, value)) is not False:
        log_mass = jnp.where(is_discrete, distribution.log_prob(value), -jnp.inf)
        less = log_tails(distribution, value - 1).below
        less = jnp.where(distribution.support(value - 1), less, -jnp.inf)
        below = log_add(jnp.where(is_discrete, less, below), jnp.log(uniform) + log_mass)
        above = log_add(above, jnp.log1p(-uniform) + log_mass)
    return normal_score(LogTails(below, above))
