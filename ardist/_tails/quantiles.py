"""Derives the cdf, the quantiles and the quantile residuals of a distribution from its log tails.

A quantile's `level` is given as the pair of log tails there, so that it keeps its digits near 1.
"""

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
    """A mixin that gives a distribution a `cdf`, if the distribution defines `log_tails`."""

    log_prob: Callable[[ArrayLike], Array]

    def log_tails(self, value: Array) -> LogTails:
        """Returns the logs of the cdf and of the survival function at `value`."""
        raise NotImplementedError("This distribution has no `cdf`.")

    def cdf(self, value: ArrayLike) -> Array:
        return jnp.exp(self.log_tails(as_floats(value)).below)


class ContinuousTails(Tails):
    """A mixin for a continuous distribution, which also gives it an `icdf`."""

    def icdf(self, q: ArrayLike) -> Array:
        return quantile(self, level_of(q))


def level_of(q: ArrayLike) -> LogTails:
    """Returns the log tails at the `q` quantile. One of them is NaN if `q` is outside `[0, 1]`."""
    q = as_floats(q)
    return LogTails(jnp.log(q), jnp.log1p(-q))


def quantile(distribution: Distribution, level: LogTails) -> Array:
    """Returns the smallest value at which the cdf of `distribution` reaches `level`.

    It bisects on the bits of a float, so the result is exact on any scale.
    """
    # One evaluation of the tails gives the shape of the result, and shows invalid parameters.
    log_cdf_at_zero = lax.stop_gradient(log_tails(distribution, jnp.zeros_like(level.below)).below)
    level = LogTails(*(tail + jnp.zeros_like(log_cdf_at_zero) for tail in level))
    dtype = level.below.dtype
    num_bits = jnp.finfo(dtype).bits
    unsigned = np.dtype(f"uint{num_bits}").type
    sign_bit = unsigned(1 << (num_bits - 1))
    constant_distribution, constant_level = lax.stop_gradient((distribution, level))

    def as_float(rank: Array) -> Array:
        """Returns the float at position `rank` when all the floats are sorted."""
        return lax.bitcast_convert_type(jnp.where(rank >= sign_bit, rank ^ sign_bit, ~rank), dtype)

    def try_bit(i: Array, rank: Array) -> Array:
        """Sets bit `i` from the top, provided that the float stays below the quantile."""
        higher_rank = rank | (sign_bit >> i.astype(unsigned))
        is_below = _shortfall(constant_distribution, constant_level, as_float(higher_rank)) > 0
        return jnp.where(is_below, higher_rank, rank)

    last_rank_below = loops.fori_loop(num_bits, try_bit, jnp.zeros(log_cdf_at_zero.shape, unsigned))
    value = as_float(last_rank_below + unsigned(1))
    value = jnp.where(jnp.isnan(value) | (level.below == -jnp.inf), -jnp.inf, value)
    value = jnp.where(level.above == -jnp.inf, jnp.inf, value)
    is_invalid = jnp.isnan(level.below) | jnp.isnan(level.above) | jnp.isnan(log_cdf_at_zero)
    return jnp.where(is_invalid, jnp.nan, _with_quantile_gradient(distribution, level, value))


def _shortfall(distribution: Distribution, level: LogTails, value: Array) -> Array:
    """Returns how far the tails at `value` fall short of `level`, in the log of its smaller tail.

    The result decreases as `value` grows, and is positive below the quantile.
    """
    tails = log_tails(distribution, value)
    is_upper = level.above < level.below
    return jnp.where(is_upper, tails.above - level.above, level.below - tails.below)


def _with_quantile_gradient(distribution: Distribution, level: LogTails, value: Array) -> Array:
    """Returns `value`, the quantile at `level`, with its gradient by implicit differentiation."""
    hazard = lax.stop_gradient(jnp.exp(distribution.log_prob(value) - jnp.minimum(*level)))
    shortfall = _shortfall(distribution, level, jnp.where(jnp.isfinite(value), value, 0))
    is_regular = jnp.isfinite(value) & jnp.isfinite(shortfall) & (hazard > 0)
    shortfall = jnp.where(is_regular, shortfall, 0)
    return value + (shortfall - lax.stop_gradient(shortfall)) / jnp.where(is_regular, hazard, 1)


@jax.custom_jvp
def reparameterised(distribution: Distribution, draws: Array) -> Array:
    """Returns `draws`, made differentiable in the parameters of their continuous `distribution`.

    Each scalar draw keeps its quantile level as the parameters move (Figurnov et al., 2018).
    """
    return draws


@reparameterised.defjvp
def _implicit_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    distribution, draws = lax.stop_gradient(primals)
    level = log_tails(distribution, draws)
    return jax.jvp(lambda d: _with_quantile_gradient(d, level, draws), primals[:1], tangents[:1])


def residual(distribution: Distribution, value: Array, uniform: Float[Array, ""]) -> Array:
    """Returns the quantile residual: the `z` at which a standard normal has the cdf of `value`.

    If `value` has a point mass, as an integer does, the cdf jumps there. Then `uniform`, a draw
    from `(0, 1)`, picks a point within the jump.
    """
    if is_normal(distribution):
        return (value - distribution.loc) / distribution.scale
    below, above = log_tails(distribution, value)
    is_discrete = has_mass(distribution.support, value)
    if is_discrete is not False:  # It is an array if it depends on the value or on the position.
        log_mass = jnp.where(is_discrete, distribution.log_prob(value), -jnp.inf)
        strictly_below = log_tails(distribution, value - 1).below
        strictly_below = jnp.where(distribution.support(value - 1), strictly_below, -jnp.inf)
        below = log_add(jnp.where(is_discrete, strictly_below, below), jnp.log(uniform) + log_mass)
        above = log_add(above, jnp.log1p(-uniform) + log_mass)
    return normal_score(LogTails(below, above))
