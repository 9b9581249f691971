"""Applies linear filters to a series, in the forms whose gradients are fastest."""

from __future__ import annotations

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._util import loops
from .._util.parameters import Scalar
from ._lags import first_lags, weighted_lags


def convolve(
    x: Float[Array, " rows"], coef: Array, intercept: Scalar = 0, fill: Scalar = 0
) -> Float[Array, " rows"]:
    """Returns `intercept + sum_k coef[k] * x[t-1-k]` for each `t`, with `fill` before the start."""
    return weighted_lags(x, coef, intercept, first_lags(len(coef)), fill=fill)


def recur(drive: Float[Array, " rows"], coef: Array) -> Float[Array, " rows"]:
    """Solves `y[t] = drive[t] + sum_k coef[k] * y[t-1-k]`, with zeros before the start."""
    if not (len(coef) and len(drive)):
        return drive
    drive, coef = loops.varying_with((drive, coef))
    # The gradient of a linear solve is one more solve, which is cheaper than a scan's.
    return lax.custom_linear_solve(
        lambda y: y - convolve(y, coef),
        drive,
        lambda _, b: _scan_recursion(b, coef, reverse=False),
        lambda _, b: _scan_recursion(b, coef, reverse=True),
    )


def _scan_recursion(drive: Array, coef: Array, reverse: bool) -> Array:
    """Runs the recursion of `recur`. Running it in reverse solves the transposed system."""
    weights = jnp.unstack(coef)  # JAX cannot iterate over a long, concrete array while it traces.

    def step(recent_ys: list[Array], drive_t: Array) -> tuple[list[Array], Array]:
        y = drive_t + sum(weight * earlier_y for weight, earlier_y in zip(weights, recent_ys))
        return [y, *recent_ys[:-1]], y

    _, ys = loops.scan(step, [jnp.zeros((), drive.dtype)] * len(coef), drive, reverse=reverse)
    return ys
