"""Numerically stable functions: a safe `exp`, and the terms of log-gamma (Loader, 2000)."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

LOG_ROOT_2PI = math.log(2 * math.pi) / 2
_STIRLING = (-691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_SHIFT = 10


def floored(log_value: Array) -> Array:
    """A log whose `exp` is not zero, so that a density is never 0 / 0."""
    floor = math.log(jnp.finfo(log_value.dtype).tiny) + 1
    return jnp.where(log_value < floor, floor, log_value)


def positive(log_value: Array) -> Array:
    return jnp.exp(floored(log_value))


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    return jnp.polyval(jnp.array(coefficients, x.dtype), x)


def _stirling_error(log_x: Array) -> Array:
    """`log(x!)` minus Stirling's formula for it. It takes the log, since `x` may overflow.

    A small `x` is shifted up to where the series holds. `gammaln` would be shorter, but on a CPU
    XLA recomputes it for a short series' counts at every gradient.
    """
    is_large = log_x > math.log(_SHIFT)
    log_small = jnp.where(is_large, 0, log_x)
    small = jnp.exp(log_small)
    inverse = jnp.where(is_large, jnp.exp(-jnp.where(is_large, log_x, 0)), 1 / (small + _SHIFT))
    factors = math.prod(small + i for i in range(1, _SHIFT)) / (small + _SHIFT) ** (_SHIFT - 1)
    log_growth = jnp.log(small + _SHIFT) - log_small
    shift_back = (small + 0.5) * log_growth - jnp.log(factors * math.exp(_SHIFT))
    return inverse * _polynomial(_STIRLING, inverse**2) + jnp.where(is_large, 0, shift_back)


stirling_error = jax.custom_jvp(_stirling_error)


@stirling_error.defjvp
def _with_one_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Reverse mode would store an array for each term of the series, and this stores one."""
    error, derivative = jax.jvp(_stirling_error, primals, (jnp.ones_like(primals[0]),))
    return error, derivative * tangents[0]


def deviance(x: Array, excess: Array, log_ratio: Array) -> Array:
    """`m - x - x log(m / x)`, from `excess = m - x` and `log_ratio = log(m / x)`.

    Near `m = x` the two terms cancel, and a series takes over.
    """
    # Six terms are exact to the last digit within this radius, which is wider in float32.
    radius = 0.5 if jnp.finfo(excess.dtype).bits < 64 else 0.1
    is_near = jnp.abs(excess) < radius * x
    near, x_near = jnp.where(is_near, excess, 0), jnp.where(is_near, x, 1)
    v = near / (2 * x_near + near)
    odd_powers = v**3 * _polynomial(tuple(1 / k for k in range(13, 1, -2)), v**2)
    return jnp.where(is_near, near * v - 2 * x_near * odd_powers, excess - x * log_ratio)


def student_log_density_at_mode(df: ArrayLike, size: ArrayLike = 1) -> Array:
    """The log density at the centre of a t with scale 1, in `size` dimensions."""
    half, more = jnp.asarray(df) / 2, size / 2
    above, at = stirling_error(jnp.log(jnp.stack([half + more, half])))
    return (
        above - at + ((half + (more - 0.5)) * jnp.log1p(more / half) - more) - size * LOG_ROOT_2PI
    )


def student_decay(distance: Array) -> Array:
    """`log(1 + distance**2)`, for a `distance` of 0 or more whose square may overflow."""
    is_far = distance > 1 / jnp.finfo(distance.dtype).eps
    return jnp.log1p(distance * jnp.where(is_far, 1, distance)) * jnp.where(is_far, 2, 1)
