"""Splits the data into training and validation sets."""

from __future__ import annotations

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .._util.arrays import is_concrete, leading
from .._util.packing import map_ranked
from .._util.sharding import like_rows
from ..distribution import layout_of
from .losses import Dataset

_FEW_ROWS, _LONG_SERIES = 10, 50


def hold_out(
    whole: Dataset, share: float, batch_size: float
) -> tuple[Dataset, Dataset, str] | None:
    """The training set, the validation set and a description of it; None if the data are too few.

    The validation set is random rows, unless there are few or they have weights of their own. Then
    it is the end of each series.
    """
    shapes = whole.weight_batch_shapes
    have_weights = any(len(own) == len(whole.shape) > 0 and own[0] != 1 for own in shapes)
    shards = _shards(whole)
    rows = whole.rows // shards
    are_few = rows < 2 or (whole.rows < _FEW_ROWS and whole.steps >= _LONG_SERIES)
    if have_weights or are_few:
        return _by_time(whole, share)
    # Sharded rows stay on their devices only in whole batches.
    is_aligned = shards > 1 and whole.rows > batch_size and not rows % (batch_size / shards)
    unit = max(int(batch_size // shards), 1) if is_aligned else 1
    count = min(max(round(share * rows / unit), 1) * unit, rows - unit)
    # The seed is fixed, so that a second fit does not train on what the first held out.
    shuffled = np.random.default_rng(0).permutation(rows)
    train, held_out = (
        _rows(whole, np.sort(chosen), shards) for chosen in (shuffled[count:], shuffled[:count])
    )
    if not (_has_a_term(train) and _has_a_term(held_out)):
        return None
    description = f"{held_out.rows:,} of {whole.rows:,} rows"
    return train, replace(held_out, scheduled_sampling=None), description


def _has_a_term(data: Dataset) -> bool:
    return not is_concrete(counted := data.d.counted) or bool(counted.any())


def _shards(whole: Dataset) -> int:
    if not whole.has_rows(whole.values, whole.d.event_dim):
        return 1
    return whole.rows // whole.values.sharding.shard_shape(whole.values.shape)[0]


def _rows(whole: Dataset, chosen: Int[np.ndarray, " rows"], shards: int) -> Dataset:
    """The same rows of each shard, so that none leaves its device."""

    def take(array: Array, rank: int) -> Array:
        return _of_each_shard(array, chosen, shards) if whole.has_rows(array, rank) else array

    values = take(whole.values, whole.d.event_dim)
    if (weights := whole.event_weights) is not None:
        weights = take(weights, 0) / jnp.maximum(take(weights, 0).mean(), 1e-30)
    return replace(whole, d=map_ranked(take, whole.d), values=values, event_weights=weights)


def _of_each_shard(array: Array, chosen: Int[np.ndarray, " rows"], shards: int) -> Array:
    if shards == 1 and is_concrete(array):
        return jax.device_put(np.asarray(array)[chosen])

    def take(array: Array) -> Array:
        by_shard = array.reshape(shards, len(array) // shards, *array.shape[1:])[:, chosen]
        return by_shard.reshape(shards * len(chosen), *array.shape[1:])

    return like_rows(take, array)


def _by_time(whole: Dataset, share: float) -> tuple[Dataset, Dataset, str] | None:
    """The share is of the steps that have a term, which need not reach the end of a series."""
    d = whole.d
    counted = jnp.asarray(d.counted)
    counted = counted.reshape(*leading(counted, len(layout_of(d).position_shape)), whole.steps)
    if d.order is not None:
        counted, order = jnp.broadcast_arrays(counted, d.order)
        counted = jnp.take_along_axis(counted, order, -1)
    totals = counted.sum(-1)
    trained = jnp.maximum(totals - jnp.round(share * totals).astype(int), jnp.minimum(totals, 1))
    if jnp.all(trained == totals):
        return None
    kept = (counted.cumsum(-1) <= trained[..., None]).sum(-1)
    kept = kept if d.lengths is None else jnp.minimum(kept, d.lengths)
    train = replace(whole, d=d.replace(lengths=kept))
    held_out = replace(whole, skipped=kept, scheduled_sampling=None)
    return train, held_out, f"the last {share:.0%} of each series"
