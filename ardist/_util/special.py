"""Numerically stable pieces of log densities.

Differences of log-gamma functions lose their digits when the arguments are large. Following Loader
(2000), densities are written in terms of Stirling's error and the deviance, which stay small.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

LOG_ROOT_2PI = math.log(2 * math.pi) / 2
# The coefficients of Stirling's series, from that of `1 / x**11` down to that of `1 / x`.
_STIRLING = (-691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_SHIFT = 10  # The series is accurate above this `x`.


def clip_log_underflow(log_value: Array) -> Array:
    """Raises `log_value` to where its `exp` cannot underflow, so that no density is 0 / 0."""
    floor = math.log(jnp.finfo(log_value.dtype).tiny) + 1
    return jnp.where(log_value < floor, floor, log_value)


def floored_exp(log_value: Array) -> Array:
    """Returns `exp(log_value)`, but never 0."""
    return jnp.exp(clip_log_underflow(log_value))


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    return jnp.polyval(jnp.array(coefficients, x.dtype), x)


def _stirling_error(log_x: Array) -> Array:
    """Returns `log(x!)` minus Stirling's formula, `(x + 1/2) log(x) - x + log(2 pi) / 2`.

    The argument is the log of `x`, because `x` may overflow. A small `x` is shifted up to where
    Stirling's series holds, and the result is corrected for the shift. `gammaln` would be shorter,
    but on a CPU, XLA recomputes it for the counts of a short series at every gradient.
    """
    is_large = log_x > math.log(_SHIFT)
    log_small_x = jnp.where(is_large, 0, log_x)
    small_x = jnp.exp(log_small_x)
    inverse = jnp.where(is_large, jnp.exp(-jnp.where(is_large, log_x, 0)), 1 / (small_x + _SHIFT))
    rising_product = math.prod(small_x + i for i in range(1, _SHIFT))
    scaled_product = rising_product / (small_x + _SHIFT) ** (_SHIFT - 1)
    log_growth = jnp.log(small_x + _SHIFT) - log_small_x
    correction = (small_x + 0.5) * log_growth - jnp.log(scaled_product * math.exp(_SHIFT))
    return inverse * _polynomial(_STIRLING, inverse**2) + jnp.where(is_large, 0, correction)


stirling_error = jax.custom_jvp(_stirling_error)


@stirling_error.defjvp
def _stirling_error_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Makes reverse mode store one derivative, and not an array for each term of the series."""
    error, derivative = jax.jvp(_stirling_error, primals, (jnp.ones_like(primals[0]),))
    return error, derivative * tangents[0]


def deviance(x: Array, excess: Array, log_ratio: Array) -> Array:
    """Returns `m - x - x log(m / x)`, given `excess = m - x` and `log_ratio = log(m / x)`.

    Near `m = x` the two terms cancel, so a series in `v = (m - x) / (m + x)` is used there.
    """
    # Six terms are exact to the last digit within this radius, which is wider in float32.
    radius = 0.5 if jnp.finfo(excess.dtype).bits < 64 else 0.1
    is_near = jnp.abs(excess) < radius * x
    near_excess, near_x = jnp.where(is_near, excess, 0), jnp.where(is_near, x, 1)
    v = near_excess / (2 * near_x + near_excess)
    odd_powers = v**3 * _polynomial(tuple(1 / k for k in range(13, 1, -2)), v**2)
    return jnp.where(is_near, near_excess * v - 2 * near_x * odd_powers, excess - x * log_ratio)


def student_log_density_at_mode(df: ArrayLike, size: ArrayLike = 1) -> Array:
    """Returns the log density at the centre of a Student's t with scale 1 in `size` dimensions."""
    half_df, half_size = jnp.asarray(df) / 2, size / 2
    # The density has the ratio `gamma(half_df + half_size) / gamma(half_df)`.
    numerator_error, denominator_error = stirling_error(
        jnp.log(jnp.stack([half_df + half_size, half_df]))
    )
    net_error = numerator_error - denominator_error
    stirling_terms = (half_df + (half_size - 0.5)) * jnp.log1p(half_size / half_df) - half_size
    return net_error + stirling_terms - size * LOG_ROOT_2PI


def student_decay(distance: Array) -> Array:
    """Returns `log(1 + distance**2)`, for a `distance` of 0 or more whose square may overflow."""
    is_far = distance > 1 / jnp.finfo(distance.dtype).eps
    return jnp.log1p(distance * jnp.where(is_far, 1, distance)) * jnp.where(is_far, 2, 1)
