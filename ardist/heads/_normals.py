"""The normal distribution by its scale and by its log scale, each with a cheap gradient."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from .._util.arrays import as_floats
from .._util.special import LOG_ROOT_2PI, floored


@jax.custom_jvp
def _log_density(value: Array, loc: Array, scale: Array) -> Array:
    return -0.5 * ((value - loc) / scale) ** 2 - (jnp.log(scale) + LOG_ROOT_2PI)


@_log_density.defjvp
def _log_density_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """On a large panel each intermediate array costs a pass over memory, and autodiff has many."""
    value, loc, scale = primals
    z = (value - loc) / scale
    tangent = z * ((tangents[1] - tangents[0]) / scale) + (z**2 - 1) * (tangents[2] / scale)
    return -0.5 * z**2 - (jnp.log(scale) + LOG_ROOT_2PI), tangent


def total_log_density(errors: Float[Array, " steps"], scale: Array, count: Array) -> Array:
    """The log density of `count` errors with one scale. The others are 0."""
    # The squares of the errors and of the scale might overflow, so both are in a fixed unit.
    unit = lax.stop_gradient(scale)
    squares = ((errors * (1 / unit)) ** 2).sum()
    return -0.5 * squares / (scale / unit) ** 2 - count * (jnp.log(scale) + LOG_ROOT_2PI)


class NormalByScale(dist.Normal):
    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        return _log_density(as_floats(value), self.loc, self.scale)


class NormalByLogScale(dist.Normal):
    pytree_data_fields = ("loc", "scale", "log_scale")

    def __init__(self, loc: Array, log_scale: Array) -> None:
        self.log_scale = floored(log_scale)
        super().__init__(loc, jnp.exp(self.log_scale), validate_args=False)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        z = (jnp.asarray(value) - self.loc) * jnp.exp(-self.log_scale)
        return -0.5 * z**2 - self.log_scale - LOG_ROOT_2PI
