"""Splits the data into training and validation sets."""

from __future__ import annotations

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .._util.arrays import batch_shape_of, is_concrete
from .._util.packing import map_ranked
from .._util.sharding import like_rows
from ..distribution import layout_of
from .losses import Dataset

# Data that are only a few long series are split in time, and not by rows.
_FEW_ROWS = 10
_LONG_SERIES = 50


def hold_out(data: Dataset, share: float, batch_size: float) -> tuple[Dataset, Dataset, str] | None:
    """Returns the training set, the validation set, and a description of the validation set.

    The validation set is random rows. It is instead the end of each series if there are few rows,
    or if each row has its own weights. Returns None if the data are too few to split.
    """
    shapes = data.weight_batch_shapes
    has_weights_per_row = any(
        len(shape) == len(data.shape) > 0 and shape[0] != 1 for shape in shapes
    )
    num_shards = _num_shards(data)
    rows_per_shard = data.num_rows // num_shards
    has_few_rows = rows_per_shard < 2 or (
        data.num_rows < _FEW_ROWS and data.num_steps >= _LONG_SERIES
    )
    if has_weights_per_row or has_few_rows:
        return _hold_out_ends(data, share)
    # Sharded rows stay on their devices only if whole batches are held out.
    is_aligned = (
        num_shards > 1
        and data.num_rows > batch_size
        and not rows_per_shard % (batch_size / num_shards)
    )
    granularity = max(int(batch_size // num_shards), 1) if is_aligned else 1
    num_held_out = min(
        max(round(share * rows_per_shard / granularity), 1) * granularity,
        rows_per_shard - granularity,
    )
    # The seed is fixed, so that a second fit does not train on what the first held out.
    shuffled = np.random.default_rng(0).permutation(rows_per_shard)
    train = _take_rows(data, np.sort(shuffled[num_held_out:]), num_shards)
    held_out = _take_rows(data, np.sort(shuffled[:num_held_out]), num_shards)
    if not (_has_a_term(train) and _has_a_term(held_out)):
        return None
    description = f"{held_out.num_rows:,} of {data.num_rows:,} rows"
    return train, replace(held_out, scheduled_sampling=None), description


def _has_a_term(data: Dataset) -> bool:
    """Returns True unless it is known that no step of `data` is scored."""
    is_scored = data.d.counted
    return not is_concrete(is_scored) or bool(is_scored.any())


def _num_shards(data: Dataset) -> int:
    """Returns the number of pieces into which the rows are split over devices."""
    if not data.has_rows(data.values, data.d.event_dim):
        return 1
    return data.num_rows // data.values.sharding.shard_shape(data.values.shape)[0]


def _take_rows(data: Dataset, indices: Int[np.ndarray, " rows"], num_shards: int) -> Dataset:
    """Returns the rows at these `indices` within each shard, so that no row leaves its device."""

    def take(array: Array, rank: int) -> Array:
        return (
            _take_from_each_shard(array, indices, num_shards)
            if data.has_rows(array, rank)
            else array
        )

    values = take(data.values, data.d.event_dim)
    weights = data.event_weights
    if weights is not None:
        weights = take(weights, 0) / jnp.maximum(take(weights, 0).mean(), 1e-30)
    return replace(data, d=map_ranked(take, data.d), values=values, event_weights=weights)


def _take_from_each_shard(
    array: Array, indices: Int[np.ndarray, " rows"], num_shards: int
) -> Array:
    if num_shards == 1 and is_concrete(array):
        return jax.device_put(np.asarray(array)[indices])

    def take(array: Array) -> Array:
        by_shard = array.reshape(num_shards, len(array) // num_shards, *array.shape[1:])[:, indices]
        return by_shard.reshape(num_shards * len(indices), *array.shape[1:])

    return like_rows(take, array)


def _hold_out_ends(data: Dataset, share: float) -> tuple[Dataset, Dataset, str] | None:
    """Holds out the last `share` of each series' scored steps, and returns what `hold_out` does.

    The scored steps need not reach the end of a series.
    """
    d = data.d
    is_scored = jnp.asarray(d.counted)
    is_scored = is_scored.reshape(
        *batch_shape_of(is_scored, len(layout_of(d).position_shape)), data.num_steps
    )
    if d.order is not None:
        is_scored, order = jnp.broadcast_arrays(is_scored, d.order)
        is_scored = jnp.take_along_axis(is_scored, order, -1)
    num_scored = is_scored.sum(-1)
    num_held_out = jnp.round(share * num_scored).astype(int)
    num_trained = jnp.maximum(num_scored - num_held_out, jnp.minimum(num_scored, 1))
    if jnp.all(num_trained == num_scored):
        return None
    train_lengths = (is_scored.cumsum(-1) <= num_trained[..., None]).sum(-1)
    if d.lengths is not None:
        train_lengths = jnp.minimum(train_lengths, d.lengths)
    train = replace(data, d=d.replace(lengths=train_lengths))
    held_out = replace(data, skipped=train_lengths, scheduled_sampling=None)
    return train, held_out, f"the last {share:.0%} of each series"
