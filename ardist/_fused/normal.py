"""Normal errors that share one scale, scored from their sum of squares."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._base.parameters import Scalar
from .._core.event import Event
from .._core.fused import fuses
from ..heads import Gaussian
from ..heads._special import LOG_ROOT_2PI
from ..networks import AbstractNetwork, StationaryAR
from ..networks._linear import log_widths, stationary_means

Count = Int[Array, ""] | int


def has_scale(head: Gaussian, values: Array) -> bool:
    return head.scale is not None


@fuses(AbstractNetwork, Gaussian, has_scale)
def shared_scale(event: Event[AbstractNetwork, Gaussian], x: Array) -> Float[Array, ""]:
    errors = event.by_step(lambda normal, value: normal.loc - value, x)
    return joint_log_density(errors, event.head.scale, event.count)


@fuses(StationaryAR, Gaussian)
def stationary(event: Event[StationaryAR, Gaussian], x: Array) -> Float[Array, ""]:
    """The first `p` rows have wider errors. Narrowed to the sd of the rest, they join the sum."""
    network, widths = event.network, log_widths(event.network.pacf)

    def errors(rows: Array, first_row: int) -> Array:
        rows = rows - network.effects(event.inputs().get("covariates"))
        first, later = stationary_means(rows, network.pacf, network.mean)
        narrowed = (rows[: len(first)] - first) * jnp.exp(-widths[: len(first)])
        return jnp.append(narrowed, rows[len(first) :] - later)[first_row:]

    step = np.arange(len(widths)) - event.first_row
    log_narrowing = widths.sum(where=(step >= 0) & (step < event.count))
    narrowed = event.masked(event.over_rows(errors, x))
    return joint_log_density(narrowed, network.scale, event.count) - log_narrowing


def from_squares(squares: Array, scale: Array, count: Count) -> Float[Array, ""]:
    """The log density of `count` normal errors, whose squares sum to `squares * scale**2`."""
    return -0.5 * squares - count * (jnp.log(scale) + LOG_ROOT_2PI)


def joint_log_density(errors: Float[Array, " steps"], scale: Scalar | None, count: Count) -> Array:
    """Of `count` normal errors with one scale. The other entries of `errors` are 0."""
    assert scale is not None  # by `has_scale`
    return _joint(errors, jnp.asarray(scale, jnp.result_type(errors, scale)), count)


@jax.custom_jvp
def _joint(errors: Array, scale: Array, count: Count) -> Array:
    return from_squares(((errors / scale) ** 2).sum(), scale, count)


@_joint.defjvp
def _from_one_sum(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The sum of squares serves the value and the scale's gradient."""
    errors, scale, count = primals
    z = jax.lax.optimization_barrier(errors * (1 / scale))  # or XLA works it out twice
    squares = (z**2).sum()
    tangent = ((squares - count) * tangents[1] - (z * tangents[0]).sum()) / scale
    return from_squares(squares, scale, count), tangent
