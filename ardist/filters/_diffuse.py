"""The exact diffuse start, by regression (de Jong, 1991).

The filter is linear in its first mean. So its errors are a regression on the diffuse states,
and least squares gives their exact posterior. Solving for all of them at once stays
accurate where resolving one direction per row does not: a few neighbouring values can hardly tell
a slow season from a trend.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from ._kalman import Gains, Model, Rows, Start, covariances, loadings, means, whitener

# The most that rounding may change a later variance, as a share of it.
_LARGEST_ERROR = 2e-3


class Regression(NamedTuple):
    """All of the regression that does not depend on the data."""

    gains: Gains  # given the unknowns
    cov: Float[Array, "S S"]  # after the last row, given the unknowns
    whiteners: Float[Array, "rows K K"]
    design: Float[Array, "rows K D"]  # whitened, and multiplied by `root`: so it is orthonormal
    root: Float[Array, "D D"]  # of the unknowns' covariance
    effects: Float[Array, "S D"]  # of the unknowns, on the state after the last row
    has_full_rank: Bool[Array, ""]

    def estimate(self, errors: Float[Array, "rows K"]) -> Float[Array, " D"]:
        """The unknowns' mean, from the errors of a filter that took them for 0."""
        return self.root @ jnp.einsum("tkd,tkj,tj->d", self.design, self.whiteners, errors)


def _widened(model: Model, rows: Rows, start: Start, count: int) -> Float[Array, "S S"]:
    """The first covariance, with about one row's noise along each unknown direction.

    That changes nothing, since a flat prior plus noise is flat. But it keeps the first variances
    above 0 where the values have no noise of their own.
    """
    first = model(None if rows.covariates is None else rows.covariates[0])
    noise = (first.observe(first.observe(first.state_cov).T) + first.observation_cov).trace()
    noise = jnp.where(noise > 0, noise, first.state_cov.trace())
    reach = ((loadings(model, rows, count) @ start.diffuse) ** 2).max((0, 1))
    variances = lax.stop_gradient(jnp.where(noise > 0, noise, 1) / jnp.where(reach > 0, reach, 1))
    return start.cov + start.diffuse * variances @ start.diffuse.T


def regress(model: Model, rows: Rows, start: Start, count: int) -> Regression:
    cov, gains = covariances(model, rows, _widened(model, rows, start, count), count)
    zeros, size = jnp.zeros(gains.variance.shape[:2]), start.diffuse.shape[1]

    def response(direction: Array) -> tuple[Array, Array]:
        last, (predicted, _) = means(model, rows, gains, direction, zeros, drifts=False)
        return last, predicted

    effects, responses = jax.vmap(response, 1, -1)(start.diffuse)
    whiteners = jax.vmap(whitener)(gains.variance, rows.observed)
    design = whiteners @ responses
    flat, identity = design.reshape(zeros.size, size), jnp.eye(size)
    # QR has no derivative when the rank is short. So it only preconditions the design, as a
    # constant, and the Cholesky factor of what is then nearly an identity carries the derivative.
    padded = lax.stop_gradient(jnp.vstack([flat, 0 * identity]))
    upper = jnp.linalg.qr(padded, "r")
    least = 100 * jnp.finfo(flat.dtype).eps * jnp.linalg.norm(padded, axis=0)
    has_full_rank = jnp.all(jnp.abs(upper.diagonal()) > least)
    rough = jnp.where(has_full_rank, solve_triangular(upper, identity), 0)
    gram = (flat @ rough).T @ (flat @ rough) + jnp.where(has_full_rank, 0, identity)
    root = solve_triangular(jnp.linalg.cholesky(gram), rough.T, lower=True).T
    return Regression(gains, cov, whiteners, design @ root, root, effects, has_full_rank)


def resolve(
    model: Model, rows: Rows, start: Start, y: Float[Array, "rows K"], last: Array | int
) -> tuple[Float[Array, " S"], Float[Array, "S S"], Bool[Array, ""]]:
    """The state's mean and covariance at the row `last`, and whether the values fix it."""
    found = regress(model, rows, start, len(y))
    mean, (predicted, _) = means(model, rows, found.gains, start.mean, y)
    spread = found.effects @ found.root
    # Later variances are small differences of the state's. If those are still too large, they would
    # be lost to rounding.
    sds = jnp.linalg.norm(lax.stop_gradient(spread), axis=1)
    largest = (jnp.abs(loadings(model, rows, len(y))).max(0) @ sds) ** 2
    error = jnp.finfo(sds.dtype).eps * largest / found.gains.variance[last].diagonal()
    is_fixed = found.has_full_rank & jnp.all(error < _LARGEST_ERROR)
    spread = jnp.where(is_fixed, spread, 0)
    mean = mean + found.effects @ found.estimate(y - predicted)
    return mean, found.cov + spread @ spread.T, is_fixed
