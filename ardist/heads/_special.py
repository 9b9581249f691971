"""The pieces of a log-gamma function that do not cancel (Loader, 2000)."""

import math

import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array

LOG_ROOT_2PI = math.log(2 * math.pi) / 2
_STIRLING = (-691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    total = jnp.zeros_like(x)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


def stirling_error(log_x: Array) -> Array:
    """`log(x!)` minus Stirling's formula for it. It takes the log, since `x` may overflow."""
    is_large = log_x > math.log(10)
    inverse, log_small = jnp.exp(-jnp.where(is_large, log_x, 0)), jnp.where(is_large, 0, log_x)
    small = jnp.exp(log_small)
    direct = gammaln(small + 1) - (small + 0.5) * log_small + small - LOG_ROOT_2PI
    return jnp.where(is_large, inverse * _polynomial(_STIRLING, inverse**2), direct)


def deviance(x: Array, excess: Array, log_ratio: Array) -> Array:
    """`m - x - x log(m / x)`, from `excess = m - x` and `log_ratio = log(m / x)`.

    Near `m = x` the two terms cancel, and a series takes over.
    """
    # Six terms are exact to the last digit within this reach, which is wider in float32.
    reach = 0.5 if jnp.finfo(excess.dtype).bits < 64 else 0.1
    is_near = jnp.abs(excess) < reach * x
    near, x_near = jnp.where(is_near, excess, 0), jnp.where(is_near, x, 1)
    v = near / (2 * x_near + near)
    odd_powers = v**3 * _polynomial(tuple(1 / k for k in range(13, 1, -2)), v**2)
    return jnp.where(is_near, near * v - 2 * x_near * odd_powers, excess - x * log_ratio)
