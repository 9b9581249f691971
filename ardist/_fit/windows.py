"""Long or ragged series, cut into windows."""

from __future__ import annotations

from dataclasses import dataclass, field, fields

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from .._core.tokens import earlier_stop
from .._util.arrays import as_count, is_concrete, leading, per_row
from .._util.packing import map_ranked, unpack
from .._util.weights import hints_in
from ..distribution import AutoregressiveDistribution, events_of, layout_of, with_arguments
from .losses import Batch, Dataset
from .policy import steps_to_restart, window_prefix_size


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Windows(Dataset):
    """Each row is a window, with the values before it as its prefix.

    The windows tile each run of steps between gaps. In training each moves back by a random shift,
    which leaves every step the same probability to be scored.
    """

    series: Int[Array, " rows"]  # the flat index in the batch
    starts: Int[Array, " rows"]
    runs: Int[Array, "rows 3"]  # the first step that it may read, the first to score, and the end
    size: int = field(metadata={"static": True})
    prefix_size: int = field(metadata={"static": True})  # the most rows of a window's prefix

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

        room, rank = layout_of(d).prefix_size, d.event_dim
        known = count(d.prefix_lengths, room)
        (earliest, first, length) = jnp.split(self.runs[rows], 3, 1)
        shift = 0 if key is None else jax.random.randint(key, first.shape, 0, self.size)
        start = self.starts[rows, None] - shift
        start, end = (jnp.clip(step, first, length) for step in (start, start + self.size))
        before = jnp.minimum(start - jnp.where(earliest == 0, -known, earliest), self.prefix_size)
        # The step in each row of the windows, which is negative in the series' own prefix. Padding
        # repeats the last one.
        steps = jnp.hstack(
            [start - before + jnp.arange(self.prefix_size), start + jnp.arange(self.size)]
        )
        steps = jnp.minimum(steps, jnp.maximum(length - 1, 0))
        values = take(self.values, rank, jnp.maximum(steps, 0))
        arguments = {"event_shape": (self.size, *d.step_shape), "lengths": (end - start)[:, 0]}
        if d.observed is not None:
            seen = take(d.observed, rank, jnp.maximum(steps, 0))
            values = jnp.where(seen, values, jnp.nan)
            arguments["observed"] = seen[:, self.prefix_size :]
        own_steps = jnp.maximum(steps[:, self.prefix_size :], 0)
        if d.scored is not None:
            arguments["scored"] = take(d.scored, 1, own_steps)
        if d.stop_token is not None:  # What the window has as its prefix is no prompt.
            stops = earlier_stop(self.values, layout_of(d), unpack(events_of(d).stopped_with))
            arguments["stopped_with"] = take(jnp.asarray(stops), 1, own_steps)[:, 0]
        if room:
            earlier = take(d.prefix, rank, jnp.minimum(known + steps, room - 1))
            values = jnp.where(per_row(steps < 0, values), earlier, values)
        if d.covariates is not None:
            at = steps + jnp.where(steps < 0, known, room)
            arguments["covariates"] = take(d.covariates, 2, at)
        arguments |= {"prefix": values[:, : self.prefix_size], "prefix_lengths": before[:, 0]}
        # The long arrays that this selects are replaced, and so never computed.
        d = map_ranked(lambda array, rank: jnp.asarray(array)[own(array, rank)], d)
        counts = self.exist(picks) & (end > start)[:, 0]
        weights = (
            None if self.event_weights is None else self.event_weights.ravel()[self.series[rows]]
        )
        windows = with_arguments(d, **arguments)
        return Batch(windows, values[:, self.prefix_size :], counts, None, weights)


def cut_into_windows(whole: Dataset, window: int, is_training: bool) -> Windows:
    d, size = whole.d, min(as_count("window", window), whole.steps)
    _require_a_series(d)
    before = window_prefix_size(whole, size)
    series, runs = _runs(whole)
    # A shift uncovers up to `size - 1` steps at the end.
    lengths = runs[:, 2] - runs[:, 1]
    counts = np.where(lengths > 0, -(-(lengths + is_training * (size - 1)) // size), 0)
    if not counts.any():
        raise ValueError(f"`window` needs steps to train on, but `lengths` is {d.lengths}.")
    run = np.repeat(np.arange(len(counts)), counts)
    starts = runs[run, 1] + size * (np.arange(len(run)) - (counts.cumsum() - counts)[run])
    same = {field.name: getattr(whole, field.name) for field in fields(whole)}
    arrays = jax.device_put({"series": series[run], "starts": starts, "runs": runs[run]})
    return Windows(**same, **arrays, size=size, prefix_size=before)


def _runs(whole: Dataset) -> tuple[Int[np.ndarray, " runs"], Int[np.ndarray, "runs 3"]]:
    """For each run of steps without a gap: its series, and the columns of `Windows.runs`."""
    d = whole.d
    skipped, ends = (
        np.broadcast_to(default if array is None else array, whole.shape).ravel()
        for array, default in ((whole.skipped, 0), (d.lengths, whole.steps))
    )
    exists = np.arange(whole.steps) < ends[:, None]
    if (gaps := whole.gaps) is not None:
        exists &= ~np.broadcast_to(gaps, (*whole.shape, whole.steps)).reshape(exists.shape)
    edges = np.diff(exists.astype(np.int8), prepend=0, append=0)
    (series, earliest), end = np.nonzero(edges == 1), np.nonzero(edges == -1)[1]
    if earliest.any() and any(hints.starts == "at_first_row" for hints in hints_in(d.network)):
        raise ValueError(
            f"`data` has a gap before step {earliest.max()}, and a window after it would restart "
            "the network from its first state, such as a level and seasons. Sample the gaps with "
            "`ardist.observe` and NUTS, or use `filters.Structural`, which integrates them out."
        )
    first = np.maximum(earliest + (earliest > 0) * steps_to_restart(d), skipped[series])
    return series, np.stack([earliest, np.minimum(first, end), end], 1)


def _require_a_series(d: AutoregressiveDistribution) -> None:
    parameters = jax.tree.leaves(d.transform)
    obstacles = {
        f"its positions have shape {layout_of(d).position_shape}": len(layout_of(d).position_shape)
        != 1,
        "it has an `order`": d.order is not None,
        "its head reads `position=`": layout_of(d).uses_position,
        "its `transform` varies by position": any(p.shape[-d.event_dim] != 1 for p in parameters),
        "its `lengths` are split over devices": not is_concrete(d.lengths),
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise NotImplementedError(
            f"`window` needs a series in time, every step of which is modelled alike, but "
            f"{obstacle}. Change that in `d`, or leave `window` out."
        )
