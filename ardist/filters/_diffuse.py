"""Computes the exact diffuse start of a Kalman filter by regression (de Jong, 1991).

The filter is linear in the mean of its first state. So its prediction errors are a linear
regression on the diffuse states, called the unknowns here, and least squares gives the exact
posterior of the unknowns.

Solving for all the unknowns at once is more accurate than resolving one direction per row, because
a few neighbouring values can hardly tell a slow season from a trend.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from ._kalman import Gains, Model, Rows, Start, covariances, loadings, means, whitener

# The largest relative error that rounding may cause in the variance of a later row.
_LARGEST_ERROR = 2e-3


class Regression(NamedTuple):
    """The parts of the regression on the unknowns that do not depend on the observed values.

    Attributes:
        gains: The filter's gains, given the unknowns.
        cov: The state's covariance after the last row, given the unknowns.
        whiteners: The matrices that whiten each row's prediction errors.
        design: The design matrix, whitened and multiplied by `root`, which makes it orthonormal.
        root: A square root of the posterior covariance of the unknowns.
        effects: The effect of each unknown on the state after the last row.
        has_full_rank: True if the rows determine every unknown.
    """

    gains: Gains
    cov: Float[Array, "S S"]
    whiteners: Float[Array, "rows K K"]
    design: Float[Array, "rows K D"]
    root: Float[Array, "D D"]
    effects: Float[Array, "S D"]
    has_full_rank: Bool[Array, ""]

    def estimate(self, errors: Float[Array, "rows K"]) -> Float[Array, " D"]:
        """Returns the unknowns' posterior mean, from the errors of a filter that set them to 0."""
        return self.root @ jnp.einsum("tkd,tkj,tj->d", self.design, self.whiteners, errors)


def _widened_start_cov(
    model: Model, rows: Rows, start: Start, num_rows: int
) -> Float[Array, "S S"]:
    """Returns the first covariance, with about one row's noise added along each unknown direction.

    The model does not change, since a flat prior plus noise is still flat. But the added noise
    keeps the first variances above 0 in a model that has no observation noise.
    """
    dynamics = model(None if rows.covariates is None else rows.covariates[0])
    observed_state_cov = dynamics.observe(dynamics.observe(dynamics.state_cov).T)
    noise = (observed_state_cov + dynamics.observation_cov).trace()
    noise = jnp.where(noise > 0, noise, dynamics.state_cov.trace())
    max_squared_loadings = ((loadings(model, rows, num_rows) @ start.diffuse) ** 2).max((0, 1))
    variances = lax.stop_gradient(
        jnp.where(noise > 0, noise, 1)
        / jnp.where(max_squared_loadings > 0, max_squared_loadings, 1)
    )
    return start.cov + start.diffuse * variances @ start.diffuse.T


def regress(model: Model, rows: Rows, start: Start, num_rows: int) -> Regression:
    """Sets up the regression of the prediction errors on the unknowns."""
    start_cov = _widened_start_cov(model, rows, start, num_rows)
    cov, gains = covariances(model, rows, start_cov, num_rows)
    zeros = jnp.zeros(gains.variance.shape[:2])
    num_unknowns = start.diffuse.shape[1]

    def response(direction: Array) -> tuple[Array, Array]:
        final_state, (predicted, _) = means(model, rows, gains, direction, zeros, adds_drift=False)
        return final_state, predicted

    effects, responses = jax.vmap(response, 1, -1)(start.diffuse)
    whiteners = jax.vmap(whitener)(gains.variance, rows.observed)
    design = whiteners @ responses
    flat_design = design.reshape(zeros.size, num_unknowns)
    identity = jnp.eye(num_unknowns)
    # QR has no derivative at a rank-deficient design, so its factor is only a constant
    # preconditioner. The Gram matrix is then nearly the identity, and its Cholesky factor carries
    # the derivative.
    padded = lax.stop_gradient(jnp.vstack([flat_design, 0 * identity]))
    upper = jnp.linalg.qr(padded, "r")
    smallest_pivots = 100 * jnp.finfo(flat_design.dtype).eps * jnp.linalg.norm(padded, axis=0)
    has_full_rank = jnp.all(jnp.abs(upper.diagonal()) > smallest_pivots)
    preconditioner = jnp.where(has_full_rank, solve_triangular(upper, identity), 0)
    gram = (flat_design @ preconditioner).T @ (flat_design @ preconditioner)
    gram = gram + jnp.where(has_full_rank, 0, identity)
    root = solve_triangular(jnp.linalg.cholesky(gram), preconditioner.T, lower=True).T
    return Regression(gains, cov, whiteners, design @ root, root, effects, has_full_rank)


def resolve_diffuse_start(
    model: Model, rows: Rows, start: Start, y: Float[Array, "rows K"], last_row: Array | int
) -> tuple[Float[Array, " S"], Float[Array, "S S"], Bool[Array, ""]]:
    """Returns the state's mean and covariance at `last_row`, and whether `y` determines them."""
    regression = regress(model, rows, start, len(y))
    mean, (predicted, _) = means(model, rows, regression.gains, start.mean, y)
    state_root = regression.effects @ regression.root
    # The variance of a later row is a small difference of the state's variances. If the state is
    # still too uncertain, that difference is lost to rounding.
    sds = jnp.linalg.norm(lax.stop_gradient(state_root), axis=1)
    largest_variances = (jnp.abs(loadings(model, rows, len(y))).max(0) @ sds) ** 2
    rounding_error = (
        jnp.finfo(sds.dtype).eps
        * largest_variances
        / regression.gains.variance[last_row].diagonal()
    )
    is_determined = regression.has_full_rank & jnp.all(rounding_error < _LARGEST_ERROR)
    state_root = jnp.where(is_determined, state_root, 0)
    mean = mean + regression.effects @ regression.estimate(y - predicted)
    return mean, regression.cov + state_root @ state_root.T, is_determined
