"""The fan chart of a forecast, after the data that it continues."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._data.blocks import whole_blocks
from .._data.containers import Data, as_array
from .._data.frames import axis_labels, with_plain_dtype
from .._data.ids import has_columns
from .._data.result_axes import (
    SERIES,
    VARIABLE,
    ResultAxes,
    has_draws,
    is_member,
    local_times,
    time_attributes,
)
from .._data.timelines import Timeline
from .._data.times import for_results, is_time, show_time
from .._data.timeseries.record import TimeSeries, schedule_of
from ._axes import as_time, new_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class _Past(NamedTuple):
    values: Any
    timeline: Timeline | None = None


def forecast(observed: Data, draws: Data, *, time: Any = None, ax: Axes | None = None) -> Axes:
    """The data, then the forecast's median with its central 50% and 90%.

    Args:
        observed: A `TimeSeries`, or `(steps,)` values. A NaN leaves a gap. If it has times, so does
            the axis.
        draws: `(draws, horizon)` paths that follow them. Or one series of `to_arviz`'s
            `predictions` or of `totals`. That picks its id and its variable from a `TimeSeries`,
            whose series and steps are summed as `totals` summed its own. Any other array that
            names no series is taken for the grand total.
        time: `(steps + horizon,)` labels of the horizontal axis, such as dates.
        ax: Where to draw.
    """
    axes, future = ResultAxes.of(draws) if has_draws(draws) else None, None  # type: ignore[arg-type]
    if axes is not None:
        draws = (pooled := axes.pooled()).to_numpy()
        future = None if axes.time is None else np.ravel(pooled[axes.time])
        draws = draws[:, None] if draws.ndim == 1 and axes.time is not None else draws
    draws = np.asarray(as_array("draws", draws))
    past = _past_of(observed, axes if draws.ndim == 2 else None)
    values = np.asarray(as_array("observed", past.values))
    if values.ndim != 1 or draws.ndim != 2:
        raise ValueError(
            f"`observed` must have shape (steps,) and `draws` (draws, horizon), but they have "
            f"{values.shape} and {draws.shape}. Pick one series, as with `draws.sel(shop=name)`, "
            "or sum them with `ardist.totals`."
        )
    ax, horizon = new_axes(ax), draws.shape[1]
    if time is None and past.timeline is not None:
        if future is None and (later := _following(observed, past.timeline, horizon)):
            future = later.dates
        if future is None:
            _label_rows(ax, past.timeline.dates)
        else:
            time = np.r_[past.timeline.dates, future]
    earlier, later_times = np.split(as_time(time, len(values) + horizon), [len(values)])
    ax.plot(earlier, values, color="black", linewidth=1, label="observed")
    _fan(ax, later_times, draws)
    return ax


def _fan(ax: Axes, time: np.ndarray, draws: np.ndarray) -> None:
    is_point = len(time) == 1  # which a line or a filled band would not show
    ax.plot(time, np.median(draws, 0), "o" if is_point else "-", color="C0", label="median")
    for mass, alpha in ((0.5, 0.45), (0.9, 0.25)):
        band = np.quantile(draws, [0.5 - mass / 2, 0.5 + mass / 2], axis=0)
        shade, width = (ax.vlines, 8) if is_point else (ax.fill_between, 0)
        shade(time, *band, color="C0", alpha=alpha, linewidth=width, label=f"{mass:.0%}")
    ax.margins(y=0.15)  # room for the legend
    ax.legend(ncols=4, frameon=False)


def _following(observed: Any, timeline: Timeline, horizon: int) -> Timeline | None:
    is_one_series = isinstance(observed, TimeSeries) and np.ndim(observed.lengths) == 0
    return (
        schedule_of(observed).future(horizon)
        if is_one_series
        else timeline.following(None, horizon)
    )


def _label_rows(ax: Axes, dates: np.ndarray) -> None:
    """Without a calendar the axis counts rows. Its ticks show their times, and then the lead."""
    from matplotlib.ticker import MaxNLocator

    times = with_plain_dtype(dates)

    def label(row: float, _: Any) -> str:
        lead = round(row) - len(times) + 1
        return "" if row < 0 else f"+{lead}" if lead > 0 else show_time(times[round(row)])

    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    ax.xaxis.set_major_formatter(label)


def _past_of(observed: Any, axes: ResultAxes | None) -> _Past:
    if isinstance(observed, TimeSeries):
        timeline = schedule_of(observed).timeline
        if axes is None:
            return _Past(observed.values, timeline)
        past = _Past(_matching_values(observed, axes), timeline)
        return _in_blocks(_on_its_times(observed, past, axes), axes)
    labels = axis_labels(observed)
    if len(labels) != 1 or labels[0] is None:
        return _Past(observed)
    if not is_time(labels[0]):
        is_dated = axes is not None and axes.time is not None
        return _Past(observed, Timeline(labels[0], np.arange(len(labels[0]))) if is_dated else None)
    return _Past(observed, Timeline.of_rows("`observed`", labels[0], "any"))


def _matching_values(data: TimeSeries, axes: ResultAxes) -> np.ndarray:
    """Those of the variable that the draws are for."""
    for own in axes.array.coords.values():
        if own.attrs.get("role") == VARIABLE and data.columns is not None and not own.ndim:
            return data.values[..., list(map(str, data.columns)).index(str(own.item()))]
    return data.values


def _on_its_times(data: TimeSeries, past: _Past, axes: ResultAxes) -> _Past:
    """The sum of the series that the draws are for, at each time from the first to the last."""
    timeline, schedule = past.timeline, schedule_of(data)
    if not schedule.batch_shape or past.values.ndim != data.time_index.ndim:
        return past
    assert timeline is not None
    is_chosen = _chosen_series(data, axes)
    values, places = (schedule.flat(x)[is_chosen] for x in (past.values, data.time_index))
    exists = np.arange(len(data)) < schedule.lengths[is_chosen, None]
    index, places = np.unique(places[exists], return_inverse=True)
    sums = np.bincount(places, values[exists])
    sums = np.where(np.bincount(places) == is_chosen.sum(), sums, np.nan)
    return _Past(sums, Timeline(timeline.time, index, timeline.calendar, timeline.offset))


def _chosen_series(data: TimeSeries, axes: ResultAxes) -> np.ndarray:
    """Those that `totals` summed, and that have the ids by which the draws were selected."""
    ids = data.ids
    is_chosen = is_member(axes.array, ids, len(schedule_of(data).lengths))
    scalars = {k: own for k, own in axes.array.coords.items() if not own.ndim}
    if ids is None:
        places = [own.item() for own in scalars.values() if own.attrs.get("role") == SERIES]
        return is_chosen if not places else np.arange(len(is_chosen)) == places[-1]
    for level, column in enumerate(ids.names):
        labels = for_results(ids.get_level_values(level))
        names = [axes.ids[k] for k in axes.ids if k == str(column) or not has_columns(ids)]
        for name in scalars.keys() & {*names, column}:
            is_chosen &= np.asarray(labels == scalars[name].values)
    if not is_chosen.any():
        raise ValueError(f"`observed` has no series with the ids of `draws`, {list(axes.ids)}.")
    return is_chosen


def _in_blocks(past: _Past, axes: ResultAxes) -> _Past:
    """Summed over time, as `totals` summed the draws."""
    over, timeline = axes.array.attrs.get("over"), past.timeline
    if over is None or timeline is None or past.values.ndim != 1:
        return past
    if isinstance(over, str):
        steps = timeline.surroundings()["steps"].astype("datetime64[us]")
        times = local_times(steps, time_attributes(timeline.time))
        labels, bounds = whole_blocks(times[1:-1], over, times[0], times[-1])
        timeline = Timeline(labels, np.arange(len(labels)))
    else:
        first = None if axes.time is None else np.ravel(axes.array[axes.time])[0]
        count = len(past.values) if first is None else timeline.dates.searchsorted(first)
        bounds = np.arange(count % over, count + 1, over)
        timeline = Timeline(timeline.time, timeline.index[bounds[:-1]])
    sums = np.array([past.values[start:stop].sum() for start, stop in pairwise(bounds)])
    return _Past(sums, timeline)
