"""Lagged values, computed for all rows at once or for one row at a time from a ring buffer."""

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
    return tuple(range(1, count + 1))


def delay(
    x: Shaped[Array, "rows *step"], lag: int, fill: Scalar = 0
) -> Shaped[Array, "rows *step"]:
    """Row `t` is `x[t - lag]`, or `fill` before the start."""
    x, lag = jnp.asarray(x), min(lag, len(x))
    # Not `lax.pad`, whose gradient for `fill` alone fails on JAX 0.10.
    return jnp.concatenate([jnp.full((lag, *x.shape[1:]), fill, x.dtype), x[: len(x) - lag]])


def lagged(
    x: Shaped[Array, "rows *step"], lags: Sequence[int], from_row: int = 0, fill: Scalar = 0
) -> Shaped[Array, "_ lags *step"]:
    """Entry `[t, k]` is `x[from_row + t - lags[k]]`, or `fill` before the start."""
    if not lags:
        return jnp.zeros((len(x) - from_row, 0, *x.shape[1:]), x.dtype)
    if len(lags) > _FEW_LAGS:
        return _gathered(x, lags, from_row, fill).swapaxes(0, 1)
    return jnp.stack([delay(x, lag, fill)[from_row:] for lag in lags], axis=1)


def _gathered(
    x: Shaped[Array, "rows *step"], lags: Sequence[int], from_row: int, fill: Scalar
) -> Shaped[Array, "lags _ *step"]:
    padded = jnp.concatenate([jnp.full_like(x, fill), x])
    starts, rows = len(x) + from_row - np.minimum(lags, len(x)), len(x) - from_row
    return jax.vmap(lambda start: lax.dynamic_slice_in_dim(padded, start, rows))(starts)


def weighted_lags(
    x: Float[Array, " rows"],
    coef: Float[Array, " lags"],
    intercept: Scalar,
    lags: Sequence[int],
    from_row: int = 0,
    fill: Scalar = 0,
    by_slices: bool = False,
) -> Float[Array, " _"]:
    """`intercept + lagged(x, lags, from_row, fill) @ coef`, with the fastest gradient.

    A product with the lag matrix is fastest for one series, and a weighted sum of shifted slices
    (`by_slices=True`) for a panel. The wrong choice takes up to twice as long. With more than
    `_FEW_LAGS` lags, a single gather is used in both cases.
    """
    if len(lags) > _FEW_LAGS:
        return intercept + matmul(coef, _gathered(x, lags, from_row, fill))
    columns = [delay(x, lag, fill)[from_row:] for lag in lags]
    if by_slices or len(lags) <= 1:
        if by_slices:  # Without the barrier, XLA recomputes the slices for each gradient.
            columns = [lax.optimization_barrier(column) for column in columns]
        zeros = jnp.zeros(len(x) - from_row, coef.dtype)
        return intercept + sum((weight * column for weight, column in zip(coef, columns)), zeros)
    return matmul(jnp.append(coef, intercept), jnp.stack([*columns, jnp.ones_like(columns[0])]))


def recent(x: Float[Array, " rows"], count: int, fill: Scalar = 0) -> Float[Array, " count"]:
    """The last `count` values, latest first."""
    return jnp.concatenate([x[::-1], jnp.full(count, fill, x.dtype)])[:count]


def pushed(latest: Float[Array, " count"], value: Array) -> Float[Array, " count"]:
    """Puts `value` at the front of `latest`, and drops the oldest value."""
    return jnp.concatenate([value[None].astype(latest.dtype), latest])[:-1]


def ring_of(
    prefix: Shaped[Array, "n *step"], size: int, fill: Scalar = 0
) -> Shaped[Array, "size *step"]:
    """A buffer of the last `size` values, in which `x[t]` sits at `t % size`."""
    size = max(size, 1)
    before = jnp.full((size, *prefix.shape[1:]), fill, prefix.dtype)
    return jnp.roll(jnp.concatenate([before, prefix])[-size:], len(prefix) % size, axis=0)


def ring_read(ring: Array, t: Row, lags: Sequence[int]) -> Shaped[Array, "lags *step"]:
    return ring[(t - np.array(lags, np.int32)) % len(ring)]


def ring_write(ring: Array, t: Row, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(ring, value.astype(ring.dtype), t % len(ring), 0)


class Lagged(AbstractNetwork):
    """A network whose output at each step is `_from_lags(window)`. Its cache is a ring buffer."""

    @property
    def traits(self) -> Traits:
        memory = max(self._lags(), default=0)
        return Traits(has_cache=True, skips_rows=True, stays_finite=True, memory=memory)

    @abc.abstractmethod
    def _lags(self) -> Sequence[int]: ...

    @abc.abstractmethod
    def _from_lags(self, window: Array, *args: Any, **inputs: Any) -> PyTree: ...

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Array:
        return ring_of(prefix, max(self._lags(), default=0))

    def predict(self, cache: Array, t: Row, **inputs: Array) -> tuple[PyTree, Array]:
        return self._from_lags(ring_read(cache, t, self._lags()), **inputs), cache

    def absorb(self, cache: Array, t: Row, value: Array, **inputs: Array) -> Array:
        return ring_write(cache, t, value)
