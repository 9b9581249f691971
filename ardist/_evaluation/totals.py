"""Defines `totals`, which sums forecasts over series and over steps, path by path."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._arviz.forecast_table import predictions_in
from .._data.blocks import whole_blocks
from .._data.calendars import as_offset
from .._data.frames import with_plain_dtype
from .._data.result_axes import ResultAxes, members_of, time_attributes
from .._data.times import for_results
from .._util.arrays import as_count
from ..distribution import AutoregressiveDistribution
from .backtest_totals import backtest_totals
from .results import is_backtest
from .sums import (
    SeriesGroups,
    different_dates_error,
    no_whole_block_error,
    require_dates,
    summed_blocks,
)

if TYPE_CHECKING:
    from arviz import InferenceData
    from xarray import DataArray, Dataset, DataTree


def totals(
    result: DataTree | InferenceData | DataArray | AutoregressiveDistribution | Dataset,
    by: str | Sequence[str] = (),
    over: int | str | None = None,
) -> DataArray | Dataset:
    """Sums a forecast or a backtest over series, over time, or both.

    Each simulated path is summed. So the means add up from one level to the next, and the intervals
    of a total allow for any correlation that the model has between its parts.

    A total is NaN if any of its parts is: a gap, or a series that failed or has no forecast. Series
    that end on different dates must have been forecast with `until`.

    Args:
        result: What to sum:

            - What `to_arviz` returned with a `horizon` or `until`, or a `DataArray` of its
              `predictions`.
            - The distribution that `d.forecast` returned, of which 1,000 draws are taken with a
              fixed seed.
            - What `backtest` returned.
        by: The columns of ids to keep, from the `id=` of the `TimeSeries`. Series that agree in
            these columns are summed. By default all the series are summed.
        over: Sums over time too. It is a number of steps, counted from the first that is forecast,
            or a pandas frequency such as `"MS"`. A block that the forecast covers only in part is
            left out.

    Returns:
        For a forecast, a `DataArray` of the summed draws, which `forecast_table` and
        `plots.forecast` take. For a backtest, another backtest, which is scored on the totals.
        A block of steps has the time of its first step, or the label that pandas gives it.

    Examples:
        Three shops in two regions, whose daily sales stay at 1, 2 and 10:

        >>> from ardist import AutoregressiveDistribution, heads, networks
        >>> shops = pd.DataFrame({"region": ["north", "north", "south"], "shop": ["a", "b", "c"]})
        >>> days = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=4)})
        >>> frame = shops.assign(sales=[1.0, 2.0, 10.0]).merge(days, how="cross")
        >>> data = ardist.TimeSeries(
        ...     frame, time="day", id=["region", "shop"], value="sales", condition_on=1
        ... )
        >>> d = AutoregressiveDistribution(networks.AR([1.0]), heads.Gaussian(0.01), data=data)
        >>> weekly = ardist.totals(d.forecast(data, 7), by="region", over=7)
        >>> ardist.forecast_table(weekly).set_index("region")[["mean"]].round()
                mean
        region
        north   21.0
        south   70.0
    """
    if isinstance(over, int | float | np.number):
        over = as_count("over", over)
    elif not (over is None or isinstance(over, str)):
        over = as_offset(over, "`over` must be a number of steps").freqstr
    if is_backtest(result):
        return backtest_totals(result, by, over)
    axes = ResultAxes.of(predictions_in(result, None))
    parts = axes.array
    if "origin" in parts.dims:
        raise TypeError("These are the draws of a backtest. Pass `totals` the whole backtest.")
    groups = SeriesGroups.of(axes, by)
    is_undated = axes.time is None and "lead" in parts.coords
    if is_undated and groups.has_sums and parts["lead"].attrs.get("ends_differ"):
        raise different_dates_error()
    sums = groups.summed(parts, axes.time).assign_attrs(members=members_of(axes))
    if "over" in parts.attrs:
        if over is not None:
            raise ValueError("This forecast is summed over time already. Sum the original one.")
        return sums.assign_attrs(over=parts.attrs["over"])
    if over is None:
        return sums
    return _summed_over_time(ResultAxes.of(sums), over).assign_attrs(over=over)


def _summed_over_time(axes: ResultAxes, over: int | str) -> DataArray:
    """Sums a forecast in blocks of `over` steps, or in the periods of the frequency `over`."""
    array = axes.array
    step_dim = axes.steps
    if step_dim is None:
        raise ValueError(f"`over` sums steps, but the forecast has only the dims {array.dims}.")
    if isinstance(over, int):
        num_blocks = array.sizes[step_dim] // over
        if num_blocks == 0:
            raise no_whole_block_error(over, array.sizes[step_dim])
        sums = summed_blocks(array, step_dim, over * np.arange(num_blocks + 1))
        if axes.time is not None:
            sums[axes.time].attrs.pop("steps", None)  # The calendar of single steps is out of date.
        if step_dim == "lead":
            sums = sums.assign_coords(lead=np.arange(num_blocks) + 1)
        return sums

    if step_dim == "lead" and axes.time is not None:
        raise ValueError(
            f"`over={over!r}` needs one axis of times, but the series are forecast for different "
            "dates. Forecast with `until=` in place of `horizon=`."
        )
    attributes = {} if axes.time is None else array[axes.time].attrs
    require_dates(over, attributes)
    # The calendar has one more step on each side, which shows whether a period is whole.
    calendar = np.asarray(attributes["steps"]).astype("datetime64[us]")
    indices = with_plain_dtype(calendar).get_indexer(array[step_dim].values)
    if indices.min() < 1 or (np.diff(indices) != 1).any():
        raise ValueError(
            f"`over={over!r}` needs steps that follow each other, but some were left out or "
            "changed. Select from the totals, after they are summed."
        )
    times = axes.local_times(calendar)
    blocks = whole_blocks(times[indices], over, times[indices[0] - 1], times[indices[-1] + 1])
    if not len(blocks.labels):
        raise no_whole_block_error(over, len(indices))
    labels = blocks.labels.rename(attributes["column"])
    coordinate = step_dim, np.asarray(for_results(labels)), time_attributes(labels)
    return summed_blocks(array, step_dim, blocks.bounds).assign_coords({step_dim: coordinate})
