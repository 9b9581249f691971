"""Splits some data into a part to train on and a part to stop by."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from .._base.arrays import is_concrete
from .._base.packing import Packed, map_ranked
from .._base.sharding import like_rows
from .._distribution.access import packed_parts
from .datasets import Dataset

_FEW_ROWS, _LONG_SERIES = 10, 50


def hold_out(
    key: PRNGKeyArray, whole: Dataset, share: float, batch_size: float
) -> tuple[Dataset, Dataset, str] | None:
    """Both parts, and what the second is in words. None if there is too little to split.

    It is random rows, unless there are few or they have weights of their own. Then it is the end of
    each series.
    """
    parts: list[Packed] = packed_parts(whole.d)
    have_weights = any(whole.has_rows(*array) for p in parts for array in zip(p.arrays, p.ranks))
    shards = _shards(whole)
    rows = whole.rows // shards
    are_few = rows < 2 or (whole.rows < _FEW_ROWS and whole.steps >= _LONG_SERIES)
    if have_weights or are_few:
        return _by_time(whole, share)
    # Sharded rows stay on their devices only in whole batches.
    is_aligned = shards > 1 and whole.rows > batch_size and not rows % (batch_size / shards)
    unit = max(int(batch_size // shards), 1) if is_aligned else 1
    count = min(max(round(share * rows / unit), 1) * unit, rows - unit)
    shuffled = np.asarray(jax.random.permutation(key, rows))
    train, held_out = (
        _rows(whole, np.sort(chosen), shards) for chosen in (shuffled[count:], shuffled[:count])
    )
    words = f"{held_out.rows:,} of {whole.rows:,} rows"
    return train, replace(held_out, scheduled_sampling=None), words


def _shards(whole: Dataset) -> int:
    if not whole.has_rows(whole.values, whole.d.event_dim):
        return 1
    return whole.rows // whole.values.sharding.shard_shape(whole.values.shape)[0]


def _rows(whole: Dataset, chosen: Int[np.ndarray, " rows"], shards: int) -> Dataset:
    """The same rows of each shard, so that none leaves its device."""

    def take(array: Array, rank: int) -> Array:
        return _of_each_shard(array, chosen, shards) if whole.has_rows(array, rank) else array

    values = take(whole.values, whole.d.event_dim)
    return replace(whole, d=map_ranked(take, whole.d), values=values)


def _of_each_shard(array: Array, chosen: Int[np.ndarray, " rows"], shards: int) -> Array:
    if shards == 1 and is_concrete(array):
        return jax.device_put(np.asarray(array)[chosen])

    def take(array: Array) -> Array:
        by_shard = array.reshape(shards, len(array) // shards, *array.shape[1:])[:, chosen]
        return by_shard.reshape(shards * len(chosen), *array.shape[1:])

    return like_rows(take, array)


def _by_time(whole: Dataset, share: float) -> tuple[Dataset, Dataset, str] | None:
    lengths = whole.steps if whole.d.lengths is None else whole.d.lengths
    kept = jnp.maximum(lengths - jnp.round(share * lengths).astype(int), jnp.minimum(lengths, 1))
    if jnp.all(kept == lengths):
        return None
    train = replace(whole, d=whole.d.replace(lengths=kept))
    held_out = replace(whole, skipped=kept, scheduled_sampling=None)
    return train, held_out, f"the last {share:.0%} of each series"
