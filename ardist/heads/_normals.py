"""Forms of the normal distribution, each with the cheapest gradient for what it is given."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array, Float

from .._arrays import as_floats
from ._base import floored
from ._special import LOG_ROOT_2PI


@jax.custom_jvp
def _log_density(value: Array, loc: Array, scale: Array) -> Array:
    return -0.5 * ((value - loc) / scale) ** 2 - (jnp.log(scale) + LOG_ROOT_2PI)


@_log_density.defjvp
def _in_few_passes(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """On a large panel each intermediate array costs a pass over memory, and autodiff has many."""
    value, loc, scale = primals
    z = (value - loc) / scale
    tangent = z * ((tangents[1] - tangents[0]) / scale) + (z**2 - 1) * (tangents[2] / scale)
    return -0.5 * z**2 - (jnp.log(scale) + LOG_ROOT_2PI), tangent


class ByScale(dist.Normal):
    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return _log_density(as_floats(value), self.loc, self.scale)


class ByLogScale(dist.Normal):
    pytree_data_fields = ("loc", "scale", "log_scale")

    def __init__(self, loc: Array, log_scale: Array) -> None:
        self.log_scale = floored(log_scale)
        super().__init__(loc, jnp.exp(self.log_scale), validate_args=False)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        z = (jnp.asarray(value) - self.loc) * jnp.exp(-self.log_scale)
        return -0.5 * z**2 - self.log_scale - LOG_ROOT_2PI


class Scored(dist.Distribution):
    """Stands for a distribution whose log density at the step's value is already worked out."""

    pytree_data_fields = ("term",)

    def __init__(self, term: Array) -> None:
        self.term = term
        super().__init__(validate_args=False)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return self.term


class Errors(dist.Distribution):
    """Stands for a normal, and gives a value's error in place of its log density."""

    pytree_data_fields = ("loc",)

    def __init__(self, loc: Array) -> None:
        self.loc = loc
        super().__init__(validate_args=False)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return self.loc - value


class Values(dist.Distribution):
    """Gives the value itself in place of its log density, for a series that is scored whole."""

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return value


def joint_log_density(errors: Float[Array, " steps"], scale: Any, count: Any) -> Float[Array, ""]:
    """Of `count` normal errors with one scale. The other entries of `errors` are 0."""
    return _joint(errors, jnp.asarray(scale, jnp.result_type(errors, scale)), count)


@jax.custom_jvp
def _joint(errors: Array, scale: Array, count: Any) -> Array:
    return -0.5 * ((errors / scale) ** 2).sum() - count * (jnp.log(scale) + LOG_ROOT_2PI)


@_joint.defjvp
def _from_one_sum(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The sum of squares serves the value and the scale's gradient."""
    errors, scale, count = primals
    z = jax.lax.optimization_barrier(errors * (1 / scale))  # or XLA works it out twice
    squares = (z**2).sum()
    tangent = ((squares - count) * tangents[1] - (z * tangents[0]).sum()) / scale
    return -0.5 * squares - count * (jnp.log(scale) + LOG_ROOT_2PI), tangent
