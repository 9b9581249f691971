"""Computes lagged values, for all rows at once or for one row at a time from a ring buffer."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree, Shaped

from .._util.arrays import matmul
from .._util.parameters import Scalar
from ._interface import AbstractNetwork, Row, Traits

# Each lag's slice adds compile time, so above this many lags a single gather is used instead.
_FEW_LAGS = 12


def first_lags(count: int) -> tuple[int, ...]:
    """Returns the lags 1, 2, ..., `count`."""
    return tuple(range(1, count + 1))


def delay(
    x: Shaped[Array, "rows *step"], lag: int, fill: Scalar = 0
) -> Shaped[Array, "rows *step"]:
    """Returns the array whose row `t` is `x[t - lag]`, or `fill` before the start."""
    x = jnp.asarray(x)
    lag = min(lag, len(x))
    # `lax.pad` would be simpler, but on JAX 0.10 its gradient with respect to only `fill` fails.
    return jnp.concatenate([jnp.full((lag, *x.shape[1:]), fill, x.dtype), x[: len(x) - lag]])


def lagged(
    x: Shaped[Array, "rows *step"], lags: Sequence[int], from_row: int = 0, fill: Scalar = 0
) -> Shaped[Array, "_ lags *step"]:
    """Returns the lag matrix of `x`, for the rows from `from_row` on.

    Entry `[t, k]` is `x[from_row + t - lags[k]]`, or `fill` before the start.
    """
    if not lags:
        return jnp.zeros((len(x) - from_row, 0, *x.shape[1:]), x.dtype)
    if len(lags) > _FEW_LAGS:
        return _gather_lags(x, lags, from_row, fill).swapaxes(0, 1)
    return jnp.stack([delay(x, lag, fill)[from_row:] for lag in lags], axis=1)


def _gather_lags(
    x: Shaped[Array, "rows *step"], lags: Sequence[int], from_row: int, fill: Scalar
) -> Shaped[Array, "lags _ *step"]:
    """Returns the lag matrix with the lags as its first axis, from a single gather."""
    padded_x = jnp.concatenate([jnp.full_like(x, fill), x])
    starts = len(x) + from_row - np.minimum(lags, len(x))
    num_rows = len(x) - from_row
    return jax.vmap(lambda start: lax.dynamic_slice_in_dim(padded_x, start, num_rows))(starts)


def weighted_lags(
    x: Float[Array, " rows"],
    coef: Float[Array, " lags"],
    intercept: Scalar,
    lags: Sequence[int],
    from_row: int = 0,
    fill: Scalar = 0,
    by_slices: bool = False,
) -> Float[Array, " _"]:
    """Computes `intercept + lagged(x, lags, from_row, fill) @ coef` with the fastest gradient.

    A product with the lag matrix is fastest for one series, and a weighted sum of shifted slices
    (`by_slices=True`) for a panel. The wrong choice takes up to twice as long. With more than
    `_FEW_LAGS` lags, a single gather is used in both cases.
    """
    if len(lags) > _FEW_LAGS:
        return intercept + matmul(coef, _gather_lags(x, lags, from_row, fill))
    columns = [delay(x, lag, fill)[from_row:] for lag in lags]
    if by_slices or len(lags) <= 1:
        if by_slices:  # Without the barrier, XLA recomputes the slices for each gradient.
            columns = [lax.optimization_barrier(column) for column in columns]
        zeros = jnp.zeros(len(x) - from_row, coef.dtype)
        return intercept + sum((weight * column for weight, column in zip(coef, columns)), zeros)
    return matmul(jnp.append(coef, intercept), jnp.stack([*columns, jnp.ones_like(columns[0])]))


def recent(x: Float[Array, " rows"], count: int, fill: Scalar = 0) -> Float[Array, " count"]:
    """Returns the last `count` values of `x`, latest first, with `fill` before the start."""
    return jnp.concatenate([x[::-1], jnp.full(count, fill, x.dtype)])[:count]


def pushed(latest: Float[Array, " count"], value: Array) -> Float[Array, " count"]:
    """Puts `value` at the front of `latest`, and drops the oldest value."""
    return jnp.concatenate([value[None].astype(latest.dtype), latest])[:-1]


def ring_of(
    prefix: Shaped[Array, "n *step"], size: int, fill: Scalar = 0
) -> Shaped[Array, "size *step"]:
    """Returns a ring buffer of the last `size` values, with `prefix[t]` at index `t % size`."""
    size = max(size, 1)
    padding = jnp.full((size, *prefix.shape[1:]), fill, prefix.dtype)
    return jnp.roll(jnp.concatenate([padding, prefix])[-size:], len(prefix) % size, axis=0)


def ring_read(ring: Array, t: Row, lags: Sequence[int]) -> Shaped[Array, "lags *step"]:
    """Returns `x[t - lag]` for each lag, from a ring buffer of `x`."""
    return ring[(t - np.array(lags, np.int32)) % len(ring)]


def ring_write(ring: Array, t: Row, value: Array) -> Array:
    """Returns the ring buffer with `value` stored as `x[t]`."""
    return lax.dynamic_update_index_in_dim(ring, value.astype(ring.dtype), t % len(ring), 0)


class Lagged(AbstractNetwork):
    """A network whose outputs depend only on a fixed set of lags. Its cache is a ring buffer."""

    @property
    def traits(self) -> Traits:
        memory = max(self._lags(), default=0)
        return Traits(has_cache=True, skips_rows=True, stays_finite=True, memory=memory)

    @abc.abstractmethod
    def _lags(self) -> Sequence[int]:
        """Returns the lags that the network reads."""

    @abc.abstractmethod
    def _from_lags(self, window: Array, *args: Any, **inputs: Any) -> PyTree:
        """Returns the outputs of row `t`, where `window[k]` is `x[t - self._lags()[k]]`."""

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Array:
        return ring_of(prefix, max(self._lags(), default=0))

    def predict(self, cache: Array, t: Row, **inputs: Array) -> tuple[PyTree, Array]:
        return self._from_lags(ring_read(cache, t, self._lags()), **inputs), cache

    def absorb(self, cache: Array, t: Row, value: Array, **inputs: Array) -> Array:
        return ring_write(cache, t, value)
