"""Sums a backtest over series and over time, and scores the totals as a new backtest."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Int

from .._data.blocks import whole_blocks
from .._data.calendars import Calendar, as_offset
from .._data.frames import show
from .._data.result_axes import ResultAxes, time_attributes
from .._data.times import for_results
from .results import require_origins_and_leads
from .scores import crps, pit
from .sums import SeriesGroups, no_whole_block_error, require_dates, summed_blocks

if TYPE_CHECKING:
    from pandas import Index
    from xarray import DataArray, Dataset, Variable


def backtest_totals(result: Dataset, by: str | Sequence[str], over: int | str | None) -> Dataset:
    """Implements `totals` for a result of `backtest`."""
    import xarray as xr

    require_origins_and_leads(result)
    axes = ResultAxes.of(result["draws"])
    groups = SeriesGroups.of(axes, by)
    history, row_coords = _history_on_one_calendar(result, axes, groups)
    arrays = {
        "draws": groups.summed(result["draws"].drop_vars("rows_seen"), axes.time),
        "observed": groups.summed(result["observed"].reset_coords(drop=True)),
        "history": groups.summed(history),
    }
    sums = xr.Dataset(arrays, attrs=result.attrs).assign_coords(row_coords)
    if over is not None:
        sums = _summed_over_time(sums, over)
    draws = sums["draws"].transpose("draw", ...)
    observed = sums["observed"]
    if not (np.isfinite(observed) & np.isfinite(draws[0])).any():
        raise ValueError(
            "No total can be scored, since each has a part without a forecast or without a value. "
            "Select the series that run throughout the backtest, with `result.sel`."
        )
    uniforms = np.random.default_rng(0).random(observed.shape)
    return sums.assign(
        crps=(observed.dims, crps(draws.values, observed.values)),
        pit=(observed.dims, pit(draws.values, observed.values, uniforms)),
    )


def _history_on_one_calendar(
    result: Dataset, axes: ResultAxes, groups: SeriesGroups
) -> tuple[DataArray, dict[str, object]]:
    """Aligns the history so that each row is at one time in all the series, and can be summed.

    Returns:
        The history, and the coordinates `rows_seen` and `row_time` of its new rows.
    """
    history = result["history"].reset_coords(drop=True)
    if "row_time" not in result.coords or result["row_time"].dims == ("row",):  # It is aligned.
        rows_seen = result["rows_seen"].variable
        series_dims = [dim for dim in rows_seen.dims if dim in axes.series]
        coords: dict[str, object] = {"rows_seen": rows_seen.max(series_dims)}
        if "row_time" in result.coords:
            coords["row_time"] = result["row_time"].variable
        return history, coords
    if groups.has_sums and set(result["time"].dims) & set(axes.series):
        raise ValueError(
            "The series have different times and no calendar, so a total would add forecasts for "
            "different dates. Give the `TimeSeries` a `freq` that fits them all."
        )
    history = history.transpose("row", ...)
    times = result["row_time"].broadcast_like(history).transpose(*history.dims).values
    calendar = np.unique(times)
    _, *other_indices = np.indices(history.shape, sparse=True)
    by_time = np.full((len(calendar), *history.shape[1:]), np.nan)
    # Rows in the padding repeat a time, so the rows are written in reverse: the earliest wins.
    by_time[calendar.searchsorted(times)[::-1], *other_indices] = history.values[::-1]
    start_times = result["time"].isel(lead=0).variable
    start_times = start_times.min([dim for dim in start_times.dims if dim != "origin"])
    times_seen = calendar.searchsorted(start_times.values)
    history = history.isel(row=np.zeros(len(calendar), int)).copy(data=by_time)
    return history, {"rows_seen": ("origin", times_seen), "row_time": ("row", calendar)}


class _OriginBlocks(NamedTuple):
    """The blocks of time into which one origin's history and forecast are summed.

    Attributes:
        rows_seen: How many rows of the history the origin saw.
        bounds: The row at which each block starts, and then the end of the last block.
        labels: The time of each block, or None if the blocks are a number of steps.
    """

    rows_seen: int
    bounds: Int[np.ndarray, " bounds"]
    labels: Index | None

    @property
    def first_ahead(self) -> int:
        """The index of the first block that starts at or after the origin."""
        return int(np.searchsorted(self.bounds, self.rows_seen))

    @property
    def past_bounds(self) -> np.ndarray:
        """The bounds of the blocks that lie wholly before the origin, as rows of the history."""
        return self.bounds[self.bounds <= self.rows_seen]

    def forecast_bounds(self, horizon: int) -> np.ndarray:
        """Returns the bounds of the blocks that the forecast covers, as steps after the origin."""
        bounds = self.bounds[self.first_ahead :] - self.rows_seen
        return bounds[bounds <= horizon]


def _summed_over_time(sums: Dataset, over: int | str) -> Dataset:
    """Sums a backtest in blocks of time. The leads and the rows of the result count blocks.

    Each origin has its own blocks, so the history gains the dim `origin`.
    """
    import xarray as xr

    if "origin" in sums["history"].dims:
        raise ValueError("This backtest is summed over time already. Sum the original one.")
    horizon = sums.sizes["lead"]
    if not np.array_equal(sums["lead"], np.arange(horizon) + 1):
        raise ValueError(
            f"`over={over!r}` needs every lead from 1 on, but the backtest has "
            f"{show(sums['lead'].values)}. Select from the totals, after they are summed."
        )
    if isinstance(over, int):
        blocks_by_origin, season = _blocks_of_steps(sums, over)
    else:
        blocks_by_origin, season = _blocks_of_calendar(sums, over)
    first_ahead = [blocks.first_ahead for blocks in blocks_by_origin]
    forecast_bounds = [blocks.forecast_bounds(horizon) for blocks in blocks_by_origin]
    num_blocks_ahead = [len(bounds) - 1 for bounds in forecast_bounds]
    num_leads = max(num_blocks_ahead)
    if num_leads < 1:
        raise no_whole_block_error(over, horizon)

    # A block that contains the origin is neither past nor forecast, and so is NaN in the history.
    past_bounds = [blocks.past_bounds for blocks in blocks_by_origin]
    num_rows = max(*first_ahead, 1)
    arrays = {
        "draws": _summed_by_origin(sums["draws"], "lead", forecast_bounds, num_leads),
        "observed": _summed_by_origin(sums["observed"], "lead", forecast_bounds, num_leads),
        "history": _summed_by_origin(sums["history"], "row", past_bounds, num_rows),
    }
    coords: dict[Hashable, object] = {
        name: coord.variable
        for name, coord in sums.coords.items()
        if "lead" not in coord.dims and "row" not in coord.dims
    }
    coords |= {"lead": np.arange(num_leads) + 1, "rows_seen": ("origin", first_ahead)}
    if not isinstance(over, int):
        labels = blocks_by_origin[0].labels.rename(sums["time"].attrs["column"])  # type: ignore[union-attr]
        block_indices = np.minimum(np.add.outer(first_ahead, np.arange(num_leads)), len(labels) - 1)
        exists = np.arange(num_leads) < np.array(num_blocks_ahead)[:, None]
        block_times = np.asarray(for_results(labels))[block_indices]
        block_times = np.where(exists, block_times, np.datetime64("NaT", "s"))
        coords["time"] = ("origin", "lead"), block_times, time_attributes(labels)
    elif "time" in sums.coords:
        first_times = sums["time"].variable.isel(lead=over * np.arange(num_leads)).copy()
        first_times.attrs.pop("steps", None)  # The calendar of single steps is out of date.
        coords["time"] = first_times
    return xr.Dataset(arrays, coords, {"season": season, "horizon": horizon})


def _blocks_of_steps(sums: Dataset, over: int) -> tuple[list[_OriginBlocks], int]:
    """Returns blocks of `over` steps that line up with each origin, and the blocks in a season."""
    horizon = sums.sizes["lead"]
    blocks_by_origin = [
        _OriginBlocks(rows_seen, np.arange(rows_seen % over, rows_seen + horizon + 1, over), None)
        for rows_seen in sums["rows_seen"].values
    ]
    steps_per_season = int(sums.attrs.get("season", 1))
    season = steps_per_season // over if steps_per_season % over == 0 else 1
    return blocks_by_origin, season


def _blocks_of_calendar(sums: Dataset, over: str) -> tuple[list[_OriginBlocks], int]:
    """Returns the periods of the frequency `over` for each origin, and the periods in a season."""
    attributes = sums["time"].attrs if "time" in sums.coords else {}
    require_dates(over, attributes)
    axes = ResultAxes.of(sums["draws"])
    calendar = np.asarray(attributes["steps"], "datetime64[us]")
    first_index, last_index = calendar.searchsorted(sums["row_time"].values[[0, -1]])
    # One more step on each side of the history shows whether a period is whole.
    times = axes.local_times(calendar[first_index - 1 : last_index + 2])
    blocks = whole_blocks(times[1:-1], over, times[0], times[-1])
    if not len(blocks.labels):
        raise no_whole_block_error(over, sums.sizes["lead"])
    first_label = blocks.labels[0].tz_localize(None)
    season = min(Calendar(first_label, as_offset(over)).seasons(), default=1)
    blocks_by_origin = [
        _OriginBlocks(rows_seen, blocks.bounds, blocks.labels)
        for rows_seen in sums["rows_seen"].values
    ]
    return blocks_by_origin, season


def _summed_by_origin(
    array: DataArray, dim: str, bounds_by_origin: list[np.ndarray], size: int
) -> Variable:
    """Sums `dim` between each origin's own bounds, and pads the sums with NaN to `size`."""
    import xarray as xr

    padded_sums = []
    for i, bounds in enumerate(bounds_by_origin):
        at_origin = array.isel(origin=i, missing_dims="ignore").transpose(dim, ...)
        sums = np.full((size, *at_origin.shape[1:]), np.nan)
        if len(bounds) > 1:
            sums[: len(bounds) - 1] = summed_blocks(at_origin, dim, bounds).values
        padded_sums.append(xr.Variable(at_origin.dims, sums))
    return xr.Variable.concat(padded_sums, "origin").transpose(*array.dims, ...)
