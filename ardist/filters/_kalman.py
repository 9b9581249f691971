"""The Kalman filter, as two passes: covariances, which ignore the data, and then means.

So series that share parameters and gaps share the costly pass, and so do many draws.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from .._util import loops
from .._util.arrays import default_float


class Dynamics(NamedTuple):
    """One row's matrices. Two are functions on the first axis, so that they can be shifts."""

    advance: Callable[[Float[Array, "S ..."]], Float[Array, "S ..."]]
    drift: Float[Array, " S"]
    state_cov: Float[Array, "S S"]
    observe: Callable[[Float[Array, "S ..."]], Float[Array, "K ..."]]
    observation_cov: Float[Array, "K K"]


# From a row's covariates, if there are any.
Model = Callable[[Array | None], Dynamics]


class Start(NamedTuple):
    """The first state is `N(mean, cov) + diffuse @ unknown`, where `unknown` has a flat prior."""

    mean: Float[Array, " S"]
    cov: Float[Array, "S S"]
    diffuse: Float[Array, "S D"]
    is_valid: Bool[Array, ""] | bool = True


class Rows(NamedTuple):
    """What is known of each row besides its value. For the flags, None is true everywhere."""

    covariates: Float[Array, "*rows C"] | None
    observed: Bool[Array, "*rows K"] | None
    moves: Bool[Array, "*rows"] | None  # whether the state advances into this row


class Gains(NamedTuple):
    variance: Float[Array, "*rows K K"]  # of the value, given the earlier ones
    gain: Float[Array, "*rows K S"]  # 0 for what is not observed
    cov: Float[Array, "*rows S S"]  # of the state, given the earlier values


def _if_moved(row: Rows, new: Array, old: Array) -> Array:
    return new if row.moves is None else jnp.where(row.moves, new, old)


def advance_mean(dynamics: Dynamics, row: Rows, mean: Array, drifts: bool = True) -> Array:
    moved = dynamics.advance(mean)
    return _if_moved(row, moved + dynamics.drift if drifts else moved, mean)


def advance_cov(dynamics: Dynamics, row: Rows, cov: Array) -> Array:
    moved = dynamics.advance(dynamics.advance(cov).T)
    # Under a unit root, an asymmetry from rounding would grow without bound.
    return _if_moved(row, (moved + moved.T) / 2 + dynamics.state_cov, cov)


def whitener(variance: Float[Array, "K K"], observed: Bool[Array, " K"] | None) -> Array:
    """The matrix that makes the observed errors independent and standard, and the others 0."""
    identity = jnp.eye(len(variance))
    both = True if observed is None else observed[:, None] & observed
    variance = jnp.where(both, variance, identity)
    if len(variance) == 1:
        return both * lax.rsqrt(variance)
    return both * solve_triangular(jnp.linalg.cholesky(variance), identity, lower=True)


def update_cov(dynamics: Dynamics, row: Rows, cov: Array) -> tuple[Array, Gains]:
    """The covariance once the row is seen."""
    cross = dynamics.observe(cov)
    variance = dynamics.observe(cross.T) + dynamics.observation_cov
    if len(variance) == 1:  # This form avoids library calls, which dominate for small matrices.
        seen = True if row.observed is None else row.observed
        precision = jnp.where(seen, 1 / jnp.where(seen, variance, 1), 0)
        gain = cross * precision  # first, since the square of `cross` may overflow
        return cov - cross.T * gain, Gains(variance, gain, cov)
    white = whitener(variance, row.observed)
    return cov - (white @ cross).T @ (white @ cross), Gains(variance, white.T @ white @ cross, cov)


def update_mean(gain: Float[Array, "K S"], mean: Array, error: Float[Array, " K"]) -> Array:
    return mean + (gain * error[:, None]).sum(0)


def covariances(model: Model, rows: Rows, cov: Array, count: int) -> tuple[Array, Gains]:
    """The covariance after `count` rows, and each row's gains."""

    def step(cov: Array, row: Rows) -> tuple[Array, Gains]:
        dynamics = model(row.covariates)
        return update_cov(dynamics, row, advance_cov(dynamics, row, cov))

    return loops.scan(step, cov.astype(default_float()), rows, length=count)


def means(
    model: Model, rows: Rows, gains: Gains, mean: Array, y: Array, drifts: bool = True
) -> tuple[Float[Array, " S"], tuple[Float[Array, "rows K"], Float[Array, "rows S"]]]:
    """The mean after the rows `y`, and each row's predicted value and state."""

    def step(mean: Array, given: tuple[Rows, Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        row, gain, value = given
        dynamics = model(row.covariates)
        mean = advance_mean(dynamics, row, mean, drifts)
        predicted = dynamics.observe(mean)
        return update_mean(gain, mean, value - predicted), (predicted, mean)

    return loops.scan(step, mean.astype(default_float()), (rows, gains.gain, y))


def predict(
    model: Model, rows: Rows, state: tuple[Array, Array], y: Array
) -> tuple[tuple[Array, Array], tuple[Float[Array, "rows K"], Float[Array, "rows K K"]]]:
    """The state's mean and covariance after the rows `y`, and each row's mean and variance.

    It is both passes in one loop, which is faster where no gain is needed again.
    """

    def step(state: tuple[Array, Array], given: tuple[Rows, Array]) -> tuple[tuple, tuple]:
        (mean, cov), (row, value) = state, given
        dynamics = model(row.covariates)
        cov, gains = update_cov(dynamics, row, advance_cov(dynamics, row, cov))
        mean = advance_mean(dynamics, row, mean)
        predicted = dynamics.observe(mean)
        return (update_mean(gains.gain, mean, value - predicted), cov), (predicted, gains.variance)

    return loops.scan(step, jax.tree.map(lambda a: a.astype(default_float()), state), (rows, y))


def loadings(model: Model, rows: Rows, count: int) -> Float[Array, "rows K S"]:
    """Each row's observation matrix."""

    def of_row(covariates: Array | None) -> Array:
        dynamics = model(covariates)
        return dynamics.observe(jnp.eye(len(dynamics.drift)))

    return jax.vmap(of_row, axis_size=count)(rows.covariates)
