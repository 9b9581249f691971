"""A backtest of totals, from that of their parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._data.blocks import whole_blocks
from .._data.calendars import Calendar, as_offset
from .._data.frames import show
from .._data.result_axes import ResultAxes, time_attributes
from .._data.times import for_results
from .results import require_origins_and_leads
from .scores import crps, pit
from .sums import Groups, no_whole_block, require_dates

if TYPE_CHECKING:
    from xarray import DataArray, Dataset


def backtest_totals(result: Dataset, by: str | Sequence[str], over: Any) -> Dataset:
    import xarray as xr

    require_origins_and_leads(result)
    axes = ResultAxes.of(result["draws"])
    groups = Groups.of(axes, by)
    history, seen = _on_one_calendar(result, axes, groups)
    parts = {
        "draws": groups.summed(result["draws"].drop_vars("rows_seen"), axes.time),
        "observed": groups.summed(result["observed"].reset_coords(drop=True)),
        "history": groups.summed(history),
    }
    sums = xr.Dataset(parts, attrs=result.attrs).assign_coords(seen)
    if over is not None:
        sums = _over_time(sums, over)
    draws, observed = sums["draws"].transpose("draw", ...), sums["observed"]
    if not (np.isfinite(observed) & np.isfinite(draws[0])).any():
        raise ValueError(
            "No total can be scored, since each has a part without a forecast or without a value. "
            "Select the series that run throughout the backtest, with `result.sel`."
        )
    ties = np.random.default_rng(0).random(observed.shape)
    return sums.assign(
        crps=(observed.dims, crps(draws.values, observed.values)),
        pit=(observed.dims, pit(draws.values, observed.values, ties)),
    )


def _on_one_calendar(
    result: Dataset, axes: ResultAxes, groups: Groups
) -> tuple[DataArray, dict[str, Any]]:
    """The history with a row for each time, and the coordinates that count those rows."""
    history = result["history"].reset_coords(drop=True)
    if "row_time" not in result.coords or result["row_time"].dims == ("row",):
        seen = result["rows_seen"].variable
        coords = {"rows_seen": seen.max([dim for dim in seen.dims if dim in axes.series])}
        return history, coords | {k: result[k].variable for k in ["row_time"] if k in result.coords}
    if groups.has_sums and set(result["time"].dims) & set(axes.series):
        raise ValueError(
            "The series have different times and no calendar, so a total would add forecasts for "
            "different dates. Give the `TimeSeries` a `freq` that fits them all."
        )
    history = history.transpose("row", ...)
    times = result["row_time"].broadcast_like(history).transpose(*history.dims).values
    calendar = np.unique(times)
    _, *others = np.indices(history.shape, sparse=True)
    by_time = np.full((len(calendar), *history.shape[1:]), np.nan)
    # Rows in the padding repeat a time, so the earliest row is written last.
    by_time[calendar.searchsorted(times)[::-1], *others] = history.values[::-1]
    firsts = result["time"].isel(lead=0).variable
    seen = calendar.searchsorted(firsts.min([dim for dim in firsts.dims if dim != "origin"]).values)
    history = history.isel(row=np.zeros(len(calendar), int)).copy(data=by_time)
    return history, {"rows_seen": ("origin", seen), "row_time": ("row", calendar)}


class _Cuts(NamedTuple):
    """The blocks of one origin. Their bounds count rows of the history, as `seen` does."""

    seen: int
    bounds: np.ndarray
    labels: Any


def _over_time(sums: Dataset, over: Any) -> Dataset:
    """Each origin has its own blocks, so the history gains the dim `origin`."""
    import xarray as xr

    if "origin" in sums["history"].dims:
        raise ValueError("This backtest is summed over time already. Sum the original one.")
    horizon, seen = sums.sizes["lead"], sums["rows_seen"].values
    if not np.array_equal(sums["lead"], np.arange(horizon) + 1):
        raise ValueError(
            f"`over={over!r}` needs every lead from 1 on, but the backtest has "
            f"{show(sums['lead'].values)}. Select from the totals, after they are summed."
        )
    if isinstance(over, int):
        cuts = [_Cuts(n, np.arange(n % over, n + horizon + 1, over), None) for n in seen]
        season = int(sums.attrs.get("season", 1))
        season = 1 if season % over else season // over
    else:
        cuts, season = _calendar_cuts(sums, over)
    firsts = [int(np.searchsorted(own.bounds, own.seen)) for own in cuts]
    ahead = [own.bounds[first:] - own.seen for own, first in zip(cuts, firsts)]
    ahead = [bounds[bounds <= horizon] for bounds in ahead]
    if (count := max(map(len, ahead)) - 1) < 1:
        raise no_whole_block(over, horizon)

    def by_origin(name: str, dim: str, all_bounds: list[np.ndarray], size: int) -> Any:
        array = sums[name].variable
        each = [array.isel(origin=i, missing_dims="ignore") for i in range(len(cuts))]
        blocks = [_blocks(own, dim, bounds, size) for own, bounds in zip(each, all_bounds)]
        return xr.Variable.concat(blocks, "origin").transpose(*array.dims, ...)

    # A block that the origin cuts is neither past nor forecast, and so is a gap in the history.
    past = [own.bounds[own.bounds <= own.seen] for own in cuts]
    arrays = {name: by_origin(name, "lead", ahead, count) for name in ("draws", "observed")}
    arrays["history"] = by_origin("history", "row", past, max(max(firsts), 1))
    kept = {k: own.variable for k, own in sums.coords.items() if not {"lead", "row"} & {*own.dims}}
    coords: dict[Any, Any] = kept | {"lead": np.arange(count) + 1, "rows_seen": ("origin", firsts)}
    if isinstance(over, int) and "time" in sums.coords:
        coords["time"] = sums["time"].variable.isel(lead=over * np.arange(count)).copy()
        coords["time"].attrs.pop("steps", None)
    elif not isinstance(over, int):
        labels = cuts[0].labels.rename(sums["time"].attrs["column"])
        places = np.minimum(np.add.outer(firsts, np.arange(count)), len(labels) - 1)
        exists = np.arange(count) < np.array(list(map(len, ahead)))[:, None] - 1
        times = np.where(exists, np.asarray(for_results(labels))[places], np.datetime64("NaT", "s"))
        coords["time"] = ("origin", "lead"), times, time_attributes(labels)
    return xr.Dataset(arrays, coords, {"season": season, "horizon": horizon})


def _calendar_cuts(sums: Dataset, over: Any) -> tuple[list[_Cuts], int]:
    """The blocks are the same for each origin. It returns how many are in a season too."""
    attributes = sums["time"].attrs if "time" in sums.coords else {}
    require_dates(over, attributes)
    axes, steps = ResultAxes.of(sums["draws"]), np.asarray(attributes["steps"], "datetime64[us]")
    places = steps.searchsorted(sums["row_time"].values[[0, -1]])
    times = axes.local_times(steps[places[0] - 1 : places[1] + 2])
    blocks = whole_blocks(times[1:-1], over, times[0], times[-1])
    if not len(blocks.labels):
        raise no_whole_block(over, sums.sizes["lead"])
    first = blocks.labels[0].tz_localize(None)
    season = min(Calendar(first, as_offset(over)).seasons(), default=1)
    return [_Cuts(n, blocks.bounds, blocks.labels) for n in sums["rows_seen"].values], season


def _blocks(array: Any, dim: str, bounds: np.ndarray, size: int) -> Any:
    """The sums between neighbouring `bounds`, and then NaN up to `size` of them."""
    array = array.transpose(dim, ...)
    sums = np.full((size, *array.shape[1:]), np.nan)
    if len(bounds) > 1:
        sums[: len(bounds) - 1] = np.add.reduceat(array.values[: bounds[-1]], bounds[:-1])
    return type(array)(array.dims, sums)
