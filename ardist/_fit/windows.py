"""Cuts long or ragged series into windows, for `fit(..., window=)`."""

from __future__ import annotations

from dataclasses import dataclass, field, fields

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from .._core.tokens import earlier_stop
from .._util.arrays import as_count, batch_shape_of, is_concrete, per_row
from .._util.packing import map_ranked, unpack
from .._util.weights import hints_in
from ..distribution import AutoregressiveDistribution, events_of, layout_of, with_arguments
from .losses import Batch, Dataset
from .policy import steps_to_restart, window_prefix_size


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Windows(Dataset):
    """A dataset in which each row is a window of a series, with earlier values as its prefix.

    A *run* is a stretch of steps without a gap, and the windows tile each run. In training each
    window moves back by a random shift, which gives every step the same probability of being
    scored.

    Attributes:
        series: The flat index of each window's series in the batch.
        starts: The first step of each window, before any shift.
        runs: For each window's run: the first step that may be read, the first step to score, and
            the step after the last.
        size: The number of steps in a window.
        prefix_size: The most rows in a window's prefix.
    """

    series: Int[Array, " rows"]
    starts: Int[Array, " rows"]
    runs: Int[Array, "rows 3"]
    size: int = field(metadata={"static": True})
    prefix_size: int = field(metadata={"static": True})

    @property
    def num_rows(self) -> int:
        return len(self.series)

    def batch(
        self, d: AutoregressiveDistribution, picks: Int[Array, " batch"], key: PRNGKeyArray | None
    ) -> Batch:
        rows = jnp.minimum(
            jnp.arange(self.batch_size) * self.num_batches + picks, self.num_rows - 1
        )
        index = jnp.unravel_index(self.series[rows], self.shape)

        def series_index(array: Array, rank: int) -> tuple[Array, ...]:
            """Returns the index of each window's series in the batch axes of `array`."""
            sizes = batch_shape_of(array, rank)
            return tuple(i % size for i, size in zip(index[len(index) - len(sizes) :], sizes))

        def take(array: Array, rank: int, steps: Int[Array, "batch n"]) -> Array:
            """Returns `array` at these `steps` of each window's series."""
            return array[(*(i[:, None] for i in series_index(array, rank)), steps)]

        # Each series has a prefix of `series_prefix_size` rows, not all of which need exist.
        series_prefix_size = layout_of(d).prefix_size
        lengths: Array | int = series_prefix_size
        if d.prefix_lengths is not None:
            lengths = d.prefix_lengths[series_index(d.prefix_lengths, 0)]
        series_prefix_lengths = jnp.broadcast_to(lengths, rows.shape)[:, None]

        run_start, first_scored, run_end = jnp.split(self.runs[rows], 3, 1)
        shift = 0 if key is None else jax.random.randint(key, first_scored.shape, 0, self.size)
        start = self.starts[rows, None] - shift
        start, end = (jnp.clip(step, first_scored, run_end) for step in (start, start + self.size))
        first_readable = jnp.where(run_start == 0, -series_prefix_lengths, run_start)
        prefix_lengths = jnp.minimum(start - first_readable, self.prefix_size)
        # The step of the series that each row of a window holds. It is negative within the series'
        # prefix. Padding repeats the last step of the run.
        steps = jnp.hstack(
            [start - prefix_lengths + jnp.arange(self.prefix_size), start + jnp.arange(self.size)]
        )
        steps = jnp.minimum(steps, jnp.maximum(run_end - 1, 0))

        values = take(self.values, d.event_dim, jnp.maximum(steps, 0))
        arguments = {"event_shape": (self.size, *d.step_shape), "lengths": (end - start)[:, 0]}
        if d.observed is not None:
            is_observed = take(d.observed, d.event_dim, jnp.maximum(steps, 0))
            values = jnp.where(is_observed, values, jnp.nan)
            arguments["observed"] = is_observed[:, self.prefix_size :]
        window_steps = jnp.maximum(steps[:, self.prefix_size :], 0)
        if d.scored is not None:
            arguments["scored"] = take(d.scored, 1, window_steps)
        if d.stop_token is not None:
            # A window's prefix is not a prompt: a stop token in it has ended the sequence.
            stops = earlier_stop(self.values, layout_of(d), unpack(events_of(d).stopped_with))
            arguments["stopped_with"] = take(jnp.asarray(stops), 1, window_steps)[:, 0]
        if series_prefix_size:
            prefix_rows = jnp.minimum(series_prefix_lengths + steps, series_prefix_size - 1)
            prefix_values = take(d.prefix, d.event_dim, prefix_rows)
            values = jnp.where(per_row(steps < 0, values), prefix_values, values)
        if d.covariates is not None:
            covariate_rows = steps + jnp.where(steps < 0, series_prefix_lengths, series_prefix_size)
            arguments["covariates"] = take(d.covariates, 2, covariate_rows)
        arguments["prefix"] = values[:, : self.prefix_size]
        arguments["prefix_lengths"] = prefix_lengths[:, 0]

        # This also selects whole series, but `arguments` replaces those, so XLA never copies them.
        d = map_ranked(lambda array, rank: jnp.asarray(array)[series_index(array, rank)], d)
        is_real_row = self.is_real_row(picks) & (end > start)[:, 0]
        event_weights = None
        if self.event_weights is not None:
            event_weights = self.event_weights.ravel()[self.series[rows]]
        windows = with_arguments(d, **arguments)
        return Batch(windows, values[:, self.prefix_size :], is_real_row, None, event_weights)


def cut_into_windows(data: Dataset, window: int, are_shifted: bool) -> Windows:
    """Returns the windows that tile `data`. With `are_shifted`, they leave room for a shift."""
    d = data.d
    size = min(as_count("window", window), data.num_steps)
    _require_a_series(d)
    prefix_size = window_prefix_size(data, size)
    series, runs = _runs(data)
    _, first_scored, run_ends = runs.T
    lengths = run_ends - first_scored
    # A shift uncovers up to `size - 1` steps at the end of a run.
    largest_shift = size - 1 if are_shifted else 0
    windows_per_run = np.where(lengths > 0, -(-(lengths + largest_shift) // size), 0)
    if not windows_per_run.any():
        raise ValueError(f"`window` needs steps to train on, but `lengths` is {d.lengths}.")
    run = np.repeat(np.arange(len(windows_per_run)), windows_per_run)  # of each window
    windows_before_run = windows_per_run.cumsum() - windows_per_run
    starts = first_scored[run] + size * (np.arange(len(run)) - windows_before_run[run])
    inherited = {field.name: getattr(data, field.name) for field in fields(data)}
    arrays = jax.device_put({"series": series[run], "starts": starts, "runs": runs[run]})
    return Windows(**inherited, **arrays, size=size, prefix_size=prefix_size)


def _runs(data: Dataset) -> tuple[Int[np.ndarray, " runs"], Int[np.ndarray, "runs 3"]]:
    """Returns the series of each run of steps without a gap, and its row of `Windows.runs`."""
    d = data.d
    skipped = np.broadcast_to(0 if data.skipped is None else data.skipped, data.shape).ravel()
    lengths = np.broadcast_to(
        data.num_steps if d.lengths is None else d.lengths, data.shape
    ).ravel()
    exists = np.arange(data.num_steps) < lengths[:, None]
    gaps = data.gaps
    if gaps is not None:
        exists &= ~np.broadcast_to(gaps, (*data.shape, data.num_steps)).reshape(exists.shape)
    edges = np.diff(exists.astype(np.int8), prepend=0, append=0)
    series, run_starts = np.nonzero(edges == 1)
    _, run_ends = np.nonzero(edges == -1)
    if run_starts.any() and any(hints.starts == "at_first_row" for hints in hints_in(d.network)):
        raise ValueError(
            f"`data` has a gap before step {run_starts.max()}, and a window after it would restart "
            "the network from its first state, such as a level and seasons. Sample the gaps with "
            "`ardist.observe` and NUTS, or use `filters.Structural`, which integrates them out."
        )
    restart_steps = np.where(run_starts > 0, steps_to_restart(d), 0)
    first_scored = np.maximum(run_starts + restart_steps, skipped[series])
    return series, np.stack([run_starts, np.minimum(first_scored, run_ends), run_ends], 1)


def _require_a_series(d: AutoregressiveDistribution) -> None:
    """Raises unless `d` is a series in time whose steps are all modelled alike."""
    layout = layout_of(d)
    if len(layout.position_shape) != 1:
        obstacle = f"its positions have shape {layout.position_shape}"
    elif d.order is not None:
        obstacle = "it has an `order`"
    elif layout.uses_position:
        obstacle = "its head reads `position=`"
    elif any(array.shape[-d.event_dim] != 1 for array in jax.tree.leaves(d.transform)):
        obstacle = "its `transform` varies by position"
    elif not is_concrete(d.lengths):
        obstacle = "its `lengths` are split over devices"
    else:
        return
    raise NotImplementedError(
        "`window` needs a series in time, every step of which is modelled alike, but "
        f"{obstacle}. Change that in `d`, or leave `window` out."
    )
