"""Regression one row at a time, on coefficients that have a flat prior.

It is the Kalman filter of those coefficients, with the exact diffuse start of Koopman (1997).
"""

from __future__ import annotations

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._util import loops

# Regressors are of order 1, so a direction whose squared length is less than this is rounding.
_SHORTEST_DIRECTION = 1e-12


def diffuse_gains(regressors: Float[Array, "rows G"]) -> Float[Array, "rows G"]:
    """The gain of each row that is the first to see some combination of coefficients; else 0."""

    def step(unseen: Float[Array, "G G"], row: Array) -> tuple[Array, Array]:
        direction = (unseen * row).sum(1)
        is_new = (square := (direction**2).sum()) > _SHORTEST_DIRECTION
        gain = jnp.where(is_new, direction / jnp.where(is_new, square, 1), 0)
        return unseen - gain[:, None] * direction, gain

    return loops.scan(step, jnp.eye(regressors.shape[1], dtype=regressors.dtype), regressors)[1]


def recursive_least_squares(
    offsets: Float[Array, " rows"],
    regressors: Float[Array, "rows G"],
    variances: Float[Array, " rows"],
    diffuse: Float[Array, "rows G"],
) -> tuple[Float[Array, " rows"], Float[Array, " rows"]]:
    """Each row's error and its variance, given the earlier rows.

    `offsets + regressors @ coef` are independent errors with these `variances`. `diffuse` holds
    the rows' `diffuse_gains`. A row that has one is spent on the coefficients.
    """

    def step(state: tuple[Array, Array], given: tuple[Array, ...]) -> tuple[tuple, tuple]:
        (coef, cov), (offset, row, own_variance, diffuse_gain) = state, given
        cross = (cov * row).sum(1)
        error, variance = offset + (coef * row).sum(), own_variance + (cross * row).sum()
        gain = jnp.where(diffuse_gain.any(), diffuse_gain, cross / variance)
        cov += gain[:, None] * (variance * gain - cross) - cross[:, None] * gain
        return (coef - gain * error, cov), (error, variance)

    zeros = jnp.zeros(regressors.shape[1], regressors.dtype)
    rows = offsets, regressors, variances, diffuse
    return loops.scan(step, (zeros, jnp.outer(zeros, zeros)), rows)[1]
