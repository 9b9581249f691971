"""Long or ragged series, cut into windows."""

from dataclasses import dataclass, field, fields

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from .._base.arrays import as_count, is_concrete, leading, per_row
from .._base.packing import map_ranked
from .._distribution import AutoregressiveDistribution
from .._distribution.access import head_reads_position, position_shape, prefix_size
from ..networks._adapter import as_network
from .datasets import Batch, Dataset


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Windows(Dataset):
    """Each row is a window, with the values before it as its prefix.

    The windows tile their series. In training each moves back by a random shift, which leaves every
    step the same chance to be scored.
    """

    series: Int[Array, " rows"]  # the flat index in the batch
    starts: Int[Array, " rows"]
    size: int = field(metadata={"static": True})
    reach: int = field(metadata={"static": True})  # the most rows of a window's prefix

    @property
    def rows(self) -> int:
        return len(self.series)

    def batch(
        self, d: AutoregressiveDistribution, picks: Int[Array, " batch"], key: PRNGKeyArray | None
    ) -> Batch:
        rows = jnp.minimum(jnp.arange(self.batch_size) * self.batches + picks, self.rows - 1)
        index = jnp.unravel_index(self.series[rows], self.shape)

        def own(array: Array, rank: int) -> tuple[Array, ...]:
            """The index of each window's series in the array's batch axes."""
            sizes = leading(array, rank)
            return tuple(i % size for i, size in zip(index[len(index) - len(sizes) :], sizes))

        def count(array: Array | None, default: int) -> Int[Array, "batch 1"]:
            found = default if array is None else array[own(array, 0)]
            return jnp.broadcast_to(found, rows.shape)[:, None]

        def take(array: Array, rank: int, at: Int[Array, "batch n"]) -> Array:
            return array[(*(i[:, None] for i in own(array, rank)), at)]

        room, rank = prefix_size(d), d.event_dim
        known, length = count(d.prefix_lengths, room), count(d.lengths, self.steps)
        first = count(self.skipped, 0)
        shift = 0 if key is None else jax.random.randint(key, first.shape, 0, self.size)
        start = self.starts[rows, None] - shift
        start, end = (jnp.clip(step, first, length) for step in (start, start + self.size))
        before = jnp.minimum(known + start, self.reach)
        # The step in each row of the windows, which is negative in the series' own prefix. Padding
        # repeats the last one.
        steps = jnp.hstack([start - before + jnp.arange(self.reach), start + jnp.arange(self.size)])
        steps = jnp.minimum(steps, jnp.maximum(length - 1, 0))
        values = take(self.values, rank, jnp.maximum(steps, 0))
        arguments = {"event_shape": (self.size, *d.step_shape), "lengths": (end - start)[:, 0]}
        if d.observed is not None:
            seen = take(d.observed, rank, jnp.maximum(steps, 0))
            values, arguments["observed"] = jnp.where(seen, values, jnp.nan), seen[:, self.reach :]
        if room:
            earlier = take(d.prefix, rank, jnp.minimum(known + steps, room - 1))
            values = jnp.where(per_row(steps < 0, values), earlier, values)
        if d.covariates is not None:
            at = steps + jnp.where(steps < 0, known, room)
            arguments["covariates"] = take(d.covariates, 2, at)
        arguments |= {"prefix": values[:, : self.reach], "prefix_lengths": before[:, 0]}
        # The long arrays that this selects are replaced, and so never computed.
        d = map_ranked(lambda array, rank: jnp.asarray(array)[own(array, rank)], d)
        counts = self.exist(picks) & (end > start)[:, 0]
        return Batch(d.replace(**arguments), values[:, self.reach :], counts)


def cut_into_windows(whole: Dataset, window: int, is_training: bool) -> Windows:
    d, size = whole.d, min(as_count("window", window), whole.steps)
    _require_a_series(d)
    traits, reach = as_network(d.network).traits, prefix_size(d) + whole.steps - 1
    if traits.memory is not None or traits.fades:
        reach = min(reach, size if traits.memory is None else traits.memory)
    first, end = (
        np.broadcast_to(default if array is None else array, whole.shape).ravel()
        for array, default in ((whole.skipped, 0), (d.lengths, whole.steps))
    )
    # A shift uncovers up to `size - 1` steps at the end.
    counts = np.where(end > first, -(-(end - first + is_training * (size - 1)) // size), 0)
    if not counts.any():
        raise ValueError(f"`window` needs steps to train on, but `lengths` is {d.lengths}.")
    series = np.repeat(np.arange(len(counts)), counts)
    starts = first[series] + size * (np.arange(len(series)) - (counts.cumsum() - counts)[series])
    same = {field.name: getattr(whole, field.name) for field in fields(whole)}
    return Windows(
        **same, series=jnp.asarray(series), starts=jnp.asarray(starts), size=size, reach=reach
    )


def _require_a_series(d: AutoregressiveDistribution) -> None:
    parameters = jax.tree.leaves(d.transform)
    obstacles = {
        f"its positions have shape {position_shape(d)}": len(position_shape(d)) != 1,
        "it has an `order`": d.order is not None,
        "its head reads `position=`": head_reads_position(d),
        "its `transform` varies by position": any(p.shape[-d.event_dim] != 1 for p in parameters),
        "its `lengths` are split over devices": not is_concrete(d.lengths),
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise NotImplementedError(
            f"`window` needs a series in time, every step of which is modelled alike, but "
            f"{obstacle}. Change that in `d`, or leave `window` out."
        )
