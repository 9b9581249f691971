"""Sums of forecasts over series and over steps, path by path."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._arviz.forecast_table import predictions_in
from .._data.blocks import whole_blocks
from .._data.calendars import as_offset
from .._data.frames import is_instance, with_plain_dtype
from .._data.result_axes import ResultAxes, members_of, time_attributes
from .._data.times import for_results
from .._util.arrays import as_count
from .backtest_totals import backtest_totals
from .sums import Groups, is_number_of_steps, no_whole_block, require_dates, summed_blocks

if TYPE_CHECKING:
    from xarray import DataArray


def totals(result: Any, by: str | Sequence[str] = (), over: int | str | None = None) -> Any:
    """Sums a forecast path by path, so that its intervals are coherent at every level.

    A total is NaN if any of its parts is: a series that failed or has no forecast, or a gap.

    Args:
        result: What `to_arviz` returned with a `horizon` or `until`, or a `DataArray` of its
            predictions. Or what `backtest` returned.
        by: The columns of ids to keep. By default all the series are summed.
        over: Sums over time too: so many steps, from the first that is forecast, or a pandas
            frequency such as `"MS"`. A block that the forecast covers only in part is left out.

    Returns:
        A `DataArray` of predictions, for `forecast_table` and `plots.forecast`. For a backtest, a
        backtest that is scored on the totals. A block of steps has the time of its first step, or
        the label that pandas gives it.
    """
    if is_number_of_steps(over):
        over = as_count("over", over)
    elif not (over is None or isinstance(over, str)):
        over = as_offset(over, "`over` must be a number of steps").freqstr
    if is_instance(result, "xarray", "Dataset") and "history" in result:
        return backtest_totals(result, by, over)
    axes = ResultAxes.of(predictions_in(result, None))
    if "origin" in axes.array.dims:
        raise TypeError("These are the draws of a backtest. Pass `totals` the whole backtest.")
    groups = Groups.of(axes, by)
    if axes.time is None and "lead" in axes.array.coords and groups.has_sums:
        groups.refuse_other_dates(axes.array["lead"].attrs.get("ends_differ"))
    array = groups.summed(axes.array, axes.time).assign_attrs(members=members_of(axes))
    if over is None:
        return array.assign_attrs({k: x for k, x in axes.array.attrs.items() if k == "over"})
    if "over" in axes.array.attrs:
        raise ValueError("This forecast is summed over time already. Sum the original one.")
    return _over_time(ResultAxes.of(array), over).assign_attrs(over=over)


def _over_time(axes: ResultAxes, over: int | str) -> DataArray:
    array, dim = axes.array, axes.steps
    if dim is None:
        raise ValueError(f"`over` sums steps, but the forecast has only the dims {array.dims}.")
    if isinstance(over, int):
        if not (count := array.sizes[dim] // over):
            raise no_whole_block(over, array.sizes[dim])
        array = summed_blocks(array, dim, over * np.arange(count + 1))
        if axes.time is not None:
            array[axes.time].attrs.pop("steps", None)
        return array if dim != "lead" else array.assign_coords(lead=np.arange(count) + 1)
    if dim == "lead" and axes.time is not None:
        raise ValueError(
            f"`over={over!r}` needs one axis of times, but the series are forecast for different "
            "dates. Forecast with `until=` in place of `horizon=`."
        )
    attributes = {} if axes.time is None else array[axes.time].attrs
    require_dates(over, attributes)
    calendar = np.asarray(attributes["steps"]).astype("datetime64[us]")
    places = with_plain_dtype(calendar).get_indexer(array[dim].values)
    if places.min() < 1 or (np.diff(places) != 1).any():
        raise ValueError(
            f"`over={over!r}` needs steps that follow each other, but some were left out or "
            "changed. Select from the totals, after they are summed."
        )
    times = axes.local_times(calendar)
    blocks = whole_blocks(times[places], over, times[places[0] - 1], times[places[-1] + 1])
    if not len(blocks.labels):
        raise no_whole_block(over, len(places))
    labels = blocks.labels.rename(attributes["column"])
    coordinate = dim, np.asarray(for_results(labels)), time_attributes(labels)
    return summed_blocks(array, dim, blocks.bounds).assign_coords({dim: coordinate})
