"""Normal distributions with cheap gradients: one that takes a scale, and one a log scale."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from .._util.arrays import as_floats
from .._util.special import LOG_ROOT_2PI, clip_log_underflow


@jax.custom_jvp
def _log_density(value: Array, loc: Array, scale: Array) -> Array:
    return -0.5 * ((value - loc) / scale) ** 2 - (jnp.log(scale) + LOG_ROOT_2PI)


@_log_density.defjvp
def _log_density_jvp(
    primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    """Computes the derivative with fewer intermediate arrays than autodiff would make.

    On a large panel, each intermediate array costs a pass over memory.
    """
    value, loc, scale = primals
    d_value, d_loc, d_scale = tangents
    z = (value - loc) / scale
    tangent = z * ((d_loc - d_value) / scale) + (z**2 - 1) * (d_scale / scale)
    return -0.5 * z**2 - (jnp.log(scale) + LOG_ROOT_2PI), tangent


def total_log_density(errors: Float[Array, " steps"], scale: Array, count: Array) -> Array:
    """Returns the summed log density of `count` normal errors that share one `scale`.

    The entries of `errors` that are not counted must be 0.
    """
    # The squares of the errors and of the scale might overflow, so both are divided by a constant.
    unit = lax.stop_gradient(scale)
    sum_of_squares = ((errors * (1 / unit)) ** 2).sum()
    return -0.5 * sum_of_squares / (scale / unit) ** 2 - count * (jnp.log(scale) + LOG_ROOT_2PI)


class NormalByScale(dist.Normal):
    """NumPyro's normal distribution, with a hand-written derivative of its log density."""

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        return _log_density(as_floats(value), self.loc, self.scale)


class NormalByLogScale(dist.Normal):
    """NumPyro's normal distribution, which keeps its log scale so that `log_prob` takes no log."""

    pytree_data_fields = ("loc", "scale", "log_scale")

    def __init__(self, loc: Array, log_scale: Array) -> None:
        self.log_scale = clip_log_underflow(log_scale)
        super().__init__(loc, jnp.exp(self.log_scale), validate_args=False)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        z = (jnp.asarray(value) - self.loc) * jnp.exp(-self.log_scale)
        return -0.5 * z**2 - self.log_scale - LOG_ROOT_2PI
