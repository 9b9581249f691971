"""Linear filters of a series, in the forms whose gradients are fastest."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ._lags import first_lags, weighted_lags

_STRIDE = 4


def convolve(
    x: Float[Array, " rows"], coef: Array, intercept: Any = 0, fill: Any = 0
) -> Float[Array, " rows"]:
    """`intercept + sum_k coef[k] * x[t-1-k]`."""
    return weighted_lags(x, coef, intercept, first_lags(len(coef)), fill=fill)


def recur(drive: Float[Array, " rows"], coef: Array) -> Float[Array, " rows"]:
    """Solves `y[t] = drive[t] + sum_k coef[k] * y[t-1-k]`, with zeros before the start."""
    if not (len(coef) and len(drive)):
        return drive
    # The gradient of a linear solve is one more solve, which is cheaper than a scan's.
    return lax.custom_linear_solve(
        lambda y: y - convolve(y, coef),
        drive,
        lambda _, b: _solve(b, coef, reverse=False),
        lambda _, b: _solve(b, coef, reverse=True),
    )


def _solve(drive: Array, coef: Array, reverse: bool) -> Array:
    by_rows = partial(_by_rows, reverse=reverse)
    if len(coef) > 1:
        return by_rows(drive, coef)
    solve = jax.custom_batching.custom_vmap(partial(_by_strides, reverse=reverse))

    @solve.def_vmap
    def in_a_panel(_: int, is_batched: list[bool], *arguments: Array) -> tuple[Array, bool]:
        # Its series already keep the processor busy, so strides would only add work.
        return jax.vmap(by_rows, [0 if flag else None for flag in is_batched])(*arguments), True

    return solve(drive, coef)


def _by_rows(drive: Array, coef: Array, reverse: bool) -> Array:
    def step(recent: list[Array], value: Array) -> tuple[list[Array], Array]:
        y = value + sum(weight * earlier for weight, earlier in zip(weights, recent))
        return [y, *recent[:-1]], y

    weights = list(coef)
    return lax.scan(step, [jnp.zeros((), drive.dtype)] * len(coef), drive, reverse=reverse)[1]


def _by_strides(drive: Array, coef: Float[Array, " 1"], reverse: bool) -> Array:
    """Writes `y[t]` in terms of `y[t - _STRIDE]`, so that neighbours need not wait in line."""
    spare = -len(drive) % _STRIDE
    padded = jnp.pad(drive, (0, spare + _STRIDE - 1) if reverse else (_STRIDE - 1, spare))
    shifts = [padded[k : k + len(drive) + spare] for k in range(_STRIDE)]
    within, *later = shifts[::-1] if reverse else shifts
    for shift in later:
        within = coef[0] * within + shift
    carried = coef[0] ** _STRIDE
    step = lambda y, values: (values + carried * y,) * 2  # noqa: E731
    start = jnp.zeros(_STRIDE, drive.dtype)
    _, y = lax.scan(step, start, within.reshape(-1, _STRIDE), reverse=reverse)
    return y.ravel()[: len(drive)]
