"""Recursive least squares: regression one row at a time, under a flat prior.

The recursion is the Kalman filter whose state is the `G` coefficients, with the exact diffuse start
of Koopman (1997).
"""

from __future__ import annotations

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._util import loops

# Regressors are of order 1, so a direction with a smaller squared length is only rounding error.
_SHORTEST_DIRECTION = 1e-12


def diffuse_gains(regressors: Float[Array, "rows G"]) -> Float[Array, "rows G"]:
    """Returns each row's diffuse gain, which is 0 unless the row is independent of earlier rows."""

    def step(unseen_projector: Float[Array, "G G"], row: Array) -> tuple[Array, Array]:
        # The projector keeps the combinations of coefficients that no row has involved yet.
        direction = (unseen_projector * row).sum(1)
        squared_length = (direction**2).sum()
        is_new = squared_length > _SHORTEST_DIRECTION
        gain = jnp.where(is_new, direction / jnp.where(is_new, squared_length, 1), 0)
        return unseen_projector - gain[:, None] * direction, gain

    return loops.scan(step, jnp.eye(regressors.shape[1], dtype=regressors.dtype), regressors)[1]


def recursive_least_squares(
    offsets: Float[Array, " rows"],
    regressors: Float[Array, "rows G"],
    variances: Float[Array, " rows"],
    initial_gains: Float[Array, "rows G"],
) -> tuple[Float[Array, " rows"], Float[Array, " rows"]]:
    """Returns each row's prediction error and the variance of that error, given the earlier rows.

    The model is that `offsets + regressors @ coef` are independent errors with these `variances`.
    `initial_gains` holds the rows' `diffuse_gains`. A row whose diffuse gain is not 0 is used up in
    determining the coefficients.
    """

    def step(state: tuple[Array, Array], row_inputs: tuple[Array, ...]) -> tuple[tuple, tuple]:
        coef, cov = state
        offset, row, noise_variance, diffuse_gain = row_inputs
        cross_cov = (cov * row).sum(1)
        error = offset + (coef * row).sum()
        variance = noise_variance + (cross_cov * row).sum()
        gain = jnp.where(diffuse_gain.any(), diffuse_gain, cross_cov / variance)
        cov += gain[:, None] * (variance * gain - cross_cov) - cross_cov[:, None] * gain
        return (coef - gain * error, cov), (error, variance)

    zeros = jnp.zeros(regressors.shape[1], regressors.dtype)
    rows = offsets, regressors, variances, initial_gains
    return loops.scan(step, (zeros, jnp.outer(zeros, zeros)), rows)[1]
