"""The Kalman filter, split into a pass over the covariances and a pass over the means.

The covariances do not depend on the observed values. So series that share their parameters and
their gaps also share the costly covariance pass, and so do many draws of one series.

In the shapes, `S` is the number of states, `K` the size of a step, `C` the number of covariates and
`D` the number of diffuse directions.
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
    """The matrices of one row of a linear Gaussian model.

        state[t] = advance(state[t-1]) + drift + N(0, state_cov)
        y[t] = observe(state[t]) + N(0, observation_cov)

    `advance` and `observe` are linear functions that act on the first axis of their argument. They
    are not stored as matrices, so that a model can apply a cheap shift in place of a product.
    """

    advance: Callable[[Float[Array, "S ..."]], Float[Array, "S ..."]]
    drift: Float[Array, " S"]
    state_cov: Float[Array, "S S"]
    observe: Callable[[Float[Array, "S ..."]], Float[Array, "K ..."]]
    observation_cov: Float[Array, "K K"]


# A model maps a row's covariates, or None if there are none, to the row's matrices.
Model = Callable[[Array | None], Dynamics]


class Start(NamedTuple):
    """The first state is `N(mean, cov) + diffuse @ unknown`, where `unknown` has a flat prior."""

    mean: Float[Array, " S"]
    cov: Float[Array, "S S"]
    diffuse: Float[Array, "S D"]
    is_valid: Bool[Array, ""] | bool = True


class Rows(NamedTuple):
    """Everything that is known about each row besides its value.

    A mask that is None counts as true everywhere.
    """

    covariates: Float[Array, "*rows C"] | None
    observed: Bool[Array, "*rows K"] | None
    advances: Bool[Array, "*rows"] | None  # True if the state takes a step into this row.


class Gains(NamedTuple):
    """What the covariance pass computes for each row."""

    variance: Float[Array, "*rows K K"]  # The value's variance, given the earlier values.
    gain: Float[Array, "*rows K S"]  # The Kalman gain. It is 0 for unobserved entries.
    cov: Float[Array, "*rows S S"]  # The state's covariance, given the earlier values.


def _if_advances(row: Rows, advanced: Array, unchanged: Array) -> Array:
    """Returns `advanced` if the state takes a step into `row`, and otherwise `unchanged`."""
    return advanced if row.advances is None else jnp.where(row.advances, advanced, unchanged)


def advance_mean(dynamics: Dynamics, row: Rows, mean: Array, adds_drift: bool = True) -> Array:
    """Returns the state's mean one step later. Without `adds_drift`, the map is linear."""
    advanced = dynamics.advance(mean)
    return _if_advances(row, advanced + dynamics.drift if adds_drift else advanced, mean)


def advance_cov(dynamics: Dynamics, row: Rows, cov: Array) -> Array:
    """Returns the state's covariance one step later."""
    advanced = dynamics.advance(dynamics.advance(cov).T)
    # Under a unit root, an asymmetry from rounding would grow without bound.
    return _if_advances(row, (advanced + advanced.T) / 2 + dynamics.state_cov, cov)


def whitener(variance: Float[Array, "K K"], observed: Bool[Array, " K"] | None) -> Array:
    """Returns the matrix that whitens a row's observed errors and sets the other errors to 0."""
    identity = jnp.eye(len(variance))
    is_pair_observed = True if observed is None else observed[:, None] & observed
    variance = jnp.where(is_pair_observed, variance, identity)
    if len(variance) == 1:
        return is_pair_observed * lax.rsqrt(variance)
    return is_pair_observed * solve_triangular(jnp.linalg.cholesky(variance), identity, lower=True)


def update_cov(dynamics: Dynamics, row: Rows, cov: Array) -> tuple[Array, Gains]:
    """Returns the state's covariance once the row has been observed, and the row's gains."""
    cross_cov = dynamics.observe(cov)
    variance = dynamics.observe(cross_cov.T) + dynamics.observation_cov
    if len(variance) == 1:  # This form avoids library calls, which dominate for small matrices.
        is_observed = True if row.observed is None else row.observed
        precision = jnp.where(is_observed, 1 / jnp.where(is_observed, variance, 1), 0)
        gain = cross_cov * precision  # Scaling first avoids squaring, which may overflow.
        return cov - cross_cov.T * gain, Gains(variance, gain, cov)
    whitening = whitener(variance, row.observed)
    updated_cov = cov - (whitening @ cross_cov).T @ (whitening @ cross_cov)
    return updated_cov, Gains(variance, whitening.T @ whitening @ cross_cov, cov)


def update_mean(gain: Float[Array, "K S"], mean: Array, error: Float[Array, " K"]) -> Array:
    """Returns the state's mean once a row with this prediction error has been observed."""
    return mean + (gain * error[:, None]).sum(0)


def covariances(model: Model, rows: Rows, cov: Array, num_rows: int) -> tuple[Array, Gains]:
    """Runs the covariance pass. Returns the state's final covariance and each row's gains."""

    def step(cov: Array, row: Rows) -> tuple[Array, Gains]:
        dynamics = model(row.covariates)
        return update_cov(dynamics, row, advance_cov(dynamics, row, cov))

    return loops.scan(step, cov.astype(default_float()), rows, length=num_rows)


def means(
    model: Model, rows: Rows, gains: Gains, mean: Array, y: Array, adds_drift: bool = True
) -> tuple[Float[Array, " S"], tuple[Float[Array, "rows K"], Float[Array, "rows S"]]]:
    """Runs the mean pass. Returns the final mean, and each row's predicted value and state."""

    def step(
        mean: Array, row_inputs: tuple[Rows, Array, Array]
    ) -> tuple[Array, tuple[Array, Array]]:
        row, gain, value = row_inputs
        dynamics = model(row.covariates)
        mean = advance_mean(dynamics, row, mean, adds_drift)
        predicted = dynamics.observe(mean)
        return update_mean(gain, mean, value - predicted), (predicted, mean)

    return loops.scan(step, mean.astype(default_float()), (rows, gains.gain, y))


def predict(
    model: Model, rows: Rows, state: tuple[Array, Array], y: Array
) -> tuple[tuple[Array, Array], tuple[Float[Array, "rows K"], Float[Array, "rows K K"]]]:
    """Runs both passes in one loop, which is faster when the gains are not needed again.

    Returns the state's mean and covariance after the rows `y`, and the predicted mean and variance
    of each row.
    """

    def step(state: tuple[Array, Array], row_inputs: tuple[Rows, Array]) -> tuple[tuple, tuple]:
        mean, cov = state
        row, value = row_inputs
        dynamics = model(row.covariates)
        cov, gains = update_cov(dynamics, row, advance_cov(dynamics, row, cov))
        mean = advance_mean(dynamics, row, mean)
        predicted = dynamics.observe(mean)
        return (update_mean(gains.gain, mean, value - predicted), cov), (predicted, gains.variance)

    return loops.scan(step, jax.tree.map(lambda a: a.astype(default_float()), state), (rows, y))


def loadings(model: Model, rows: Rows, num_rows: int) -> Float[Array, "rows K S"]:
    """Returns each row's observation matrix."""

    def loading_at(covariates: Array | None) -> Array:
        dynamics = model(covariates)
        return dynamics.observe(jnp.eye(len(dynamics.drift)))

    return jax.vmap(loading_at, axis_size=num_rows)(rows.covariates)
