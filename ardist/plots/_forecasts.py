"""The fan chart of a forecast, drawn after the data that the forecast continues."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpyro.distributions import Distribution

from .._data.blocks import whole_blocks
from .._data.containers import Data, as_array
from .._data.frames import axis_labels, with_plain_dtype
from .._data.ids import is_named_multiindex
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
from ._axes import Times, as_time, one_panel, shorten_date_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class _Past(NamedTuple):
    """The observed values that the chart shows, and their times if they have any."""

    values: Any
    timeline: Timeline | None = None


def forecast(
    observed: Data, draws: Data, *, time: Times | None = None, ax: Axes | None = None
) -> Axes:
    """Plots a series, followed by its forecast's median and central 50% and 90% intervals.

    If `observed` is a `TimeSeries` of several series or variables, the labels of `draws` decide
    which past is shown:

    | `draws` | the past |
    |-|-|
    | one series or variable of the predictions, as from `.sel(shop="north")` | the same one |
    | one series of `ardist.totals` | the data, summed over the same series and steps |
    | any other `DataArray` that names no series | the sum of all the series |

    Args:
        observed: The past, as a `TimeSeries` or as values of shape `(steps,)`. A NaN leaves a gap
            in the line. If the values have times, those label the horizontal axis.
        draws: The simulated paths of one series. This is an array of shape `(draws, horizon)`, or a
            `DataArray` from the `predictions` of `to_arviz` or from `totals`.
        time: Labels for the horizontal axis, such as dates, of shape `(steps + horizon,)`. They
            replace the data's times.
        ax: The Matplotlib axes to draw in. By default a new figure is made.

    Returns:
        The axes. To save the plot, call `ax.figure.savefig(path)`. To show only the end of a long
        past, call `ax.set_xlim(left=date)`.

    Examples:
        >>> from ardist import heads, networks
        >>> y = np.array([1.0, 3.0, 2.0, 4.0])
        >>> d = ardist.AutoregressiveDistribution(networks.AR([0.8]), heads.Gaussian(1.0), 4)
        >>> paths = d.forecast(y, 3).sample(jax.random.key(0), (200,))
        >>> ax = ardist.plots.forecast(y, paths)
        >>> [text.get_text() for text in ax.get_legend().get_texts()]
        ['observed', 'median', '50%', '90%']
    """
    if isinstance(draws, Distribution):
        raise TypeError(
            "`draws` must hold simulated paths, but is a distribution. Draw from it first, as with "
            "`d.forecast(data, 12).sample(key, (1000,))`."
        )
    result_axes = ResultAxes.of(draws) if has_draws(draws) else None  # type: ignore[arg-type]
    future_dates = None
    if result_axes is not None:
        pooled_draws = result_axes.pooled()
        draws = pooled_draws.to_numpy()
        if result_axes.time is not None:
            future_dates = np.ravel(pooled_draws[result_axes.time])
            if draws.ndim == 1:  # One time was selected, so the horizon is 1.
                draws = draws[:, None]
    draws = np.asarray(as_array("draws", draws))
    past = _past_of(observed, result_axes if draws.ndim == 2 else None)
    values = np.asarray(as_array("observed", past.values))
    if values.ndim != 1 or draws.ndim != 2:
        raise ValueError(
            f"`observed` must have shape (steps,) and `draws` (draws, horizon), but they have "
            f"{values.shape} and {draws.shape}. Pick one series, as with `draws.sel(shop=name)`, "
            "or sum them with `ardist.totals`."
        )
    ax = one_panel(ax)
    horizon = draws.shape[1]
    if time is None and past.timeline is not None:
        if future_dates is None:
            future_dates = _future_dates(observed, past.timeline, horizon)
        if future_dates is None:
            _label_rows(ax, past.timeline.dates)
        else:
            time = np.r_[past.timeline.dates, future_dates]
    past_times, future_times = np.split(as_time(time, len(values) + horizon), [len(values)])
    ax.plot(past_times, values, color="black", linewidth=1, label="observed")
    _draw_fan(ax, future_times, draws)
    shorten_date_labels(ax)
    return ax


def _draw_fan(ax: Axes, time: np.ndarray, draws: np.ndarray) -> None:
    is_one_step = len(time) == 1  # A line or a filled band through one point would be invisible.
    ax.plot(time, np.median(draws, 0), "o" if is_one_step else "-", color="C0", label="median")
    for mass, alpha in ((0.5, 0.45), (0.9, 0.25)):
        lower, upper = np.quantile(draws, [0.5 - mass / 2, 0.5 + mass / 2], axis=0)
        label = f"{mass:.0%}"
        if is_one_step:
            ax.vlines(time, lower, upper, color="C0", alpha=alpha, linewidth=8, label=label)
        else:
            ax.fill_between(time, lower, upper, color="C0", alpha=alpha, linewidth=0, label=label)
    ax.margins(y=0.15)  # This leaves room for the legend.
    ax.legend(ncols=4, frameon=False, columnspacing=1, handlelength=1.2)


def _future_dates(observed: Data, timeline: Timeline, horizon: int) -> np.ndarray | None:
    """Returns the times of the next `horizon` steps, or None if there is no calendar to extend."""
    if isinstance(observed, TimeSeries) and np.ndim(observed.lengths) == 0:
        future = schedule_of(observed).future(horizon)
    else:
        future = timeline.following(None, horizon)
    return None if future is None else future.dates


def _label_rows(ax: Axes, dates: np.ndarray) -> None:
    """Labels an axis that counts rows, because the times follow no calendar.

    A tick in the past shows its row's time, and a tick in the future shows its lead, as in "+2".
    """
    from matplotlib.ticker import MaxNLocator

    times = with_plain_dtype(dates)

    def label(row: float, _: object) -> str:
        if row < 0:
            return ""
        lead = round(row) - len(times) + 1
        return f"+{lead}" if lead > 0 else show_time(times[round(row)])

    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    ax.xaxis.set_major_formatter(label)


def _past_of(observed: Data, result_axes: ResultAxes | None) -> _Past:
    """Returns the past that the draws continue. `result_axes` is None if they have no labels."""
    if isinstance(observed, TimeSeries):
        timeline = schedule_of(observed).timeline
        if result_axes is None:
            return _Past(observed.values, timeline)
        past = _Past(_select_variable(observed, result_axes), timeline)
        return _sum_over_time(_sum_over_series(observed, past, result_axes), result_axes)
    labels = axis_labels(observed)
    if len(labels) != 1 or labels[0] is None:
        return _Past(observed)
    index = labels[0]
    if is_time(index):
        return _Past(observed, Timeline.of_rows("`observed`", index, "any"))
    # Other labels, such as years, count as times only if the draws have times to continue them.
    if result_axes is not None and result_axes.time is not None:
        return _Past(observed, Timeline(index, np.arange(len(index))))
    return _Past(observed)


def _select_variable(data: TimeSeries, result_axes: ResultAxes) -> np.ndarray:
    """Returns the values of the variable that was selected from the draws, or else all values."""
    for coord in result_axes.array.coords.values():
        if coord.attrs.get("role") == VARIABLE and data.columns is not None and not coord.ndim:
            column = list(map(str, data.columns)).index(str(coord.item()))
            return data.values[..., column]
    return data.values


def _sum_over_series(data: TimeSeries, past: _Past, result_axes: ResultAxes) -> _Past:
    """Sums the series that the draws are for, at each time at which any of them has a step.

    The sum is NaN at a time at which one of those series has no value.
    """
    timeline = past.timeline
    schedule = schedule_of(data)
    if not schedule.batch_shape or past.values.ndim != data.time_index.ndim:
        return past
    assert timeline is not None
    is_chosen = _chosen_series(data, result_axes)
    values = schedule.flat(past.values)[is_chosen]
    time_index = schedule.flat(data.time_index)[is_chosen]
    is_in_series = np.arange(len(data)) < schedule.lengths[is_chosen, None]
    unique_index, group = np.unique(time_index[is_in_series], return_inverse=True)
    sums = np.bincount(group, values[is_in_series])
    sums = np.where(np.bincount(group) == is_chosen.sum(), sums, np.nan)
    return _Past(sums, Timeline(timeline.time, unique_index, timeline.calendar, timeline.offset))


def _chosen_series(data: TimeSeries, result_axes: ResultAxes) -> np.ndarray:
    """Marks the series that `totals` summed and that have the ids selected from the draws."""
    ids = data.ids
    is_chosen = is_member(result_axes.array, ids, len(schedule_of(data).lengths))
    # Selecting one label from a dim leaves a scalar coordinate.
    selections = {name: coord for name, coord in result_axes.array.coords.items() if not coord.ndim}
    if ids is None:
        positions = [
            coord.item() for coord in selections.values() if coord.attrs.get("role") == SERIES
        ]
        if positions:
            return np.arange(len(is_chosen)) == positions[-1]
        return is_chosen
    for level, column in enumerate(ids.names):
        labels = for_results(ids.get_level_values(level))
        coord_names = [
            coord_name
            for id_name, coord_name in result_axes.ids.items()
            if id_name == str(column) or not is_named_multiindex(ids)
        ]
        for name in selections.keys() & {*coord_names, column}:
            is_chosen &= np.asarray(labels == selections[name].values)
    if not is_chosen.any():
        raise ValueError(
            f"`observed` has no series with the ids of `draws`, {list(result_axes.ids)}."
        )
    return is_chosen


def _sum_over_time(past: _Past, result_axes: ResultAxes) -> _Past:
    """Sums the past in the same blocks of time in which `totals` summed the draws, if it did."""
    over = result_axes.array.attrs.get("over")
    timeline = past.timeline
    if over is None or timeline is None or past.values.ndim != 1:
        return past
    if isinstance(over, str):
        # These times include one step before the past and one step after it.
        steps = timeline.surroundings()["steps"].astype("datetime64[us]")
        times = local_times(steps, time_attributes(timeline.time))
        labels, bounds = whole_blocks(times[1:-1], over, times[0], times[-1])
        timeline = Timeline(labels, np.arange(len(labels)))
    else:
        # The blocks are counted back from the start of the forecast.
        if result_axes.time is None:
            end = len(past.values)
        else:
            first_forecast_time = np.ravel(result_axes.array[result_axes.time])[0]
            end = timeline.dates.searchsorted(first_forecast_time)
        bounds = np.arange(end % over, end + 1, over)
        timeline = Timeline(timeline.time, timeline.index[bounds[:-1]])
    sums = np.array([past.values[start:stop].sum() for start, stop in pairwise(bounds)])
    return _Past(sums, timeline)
