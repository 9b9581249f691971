"""Arranges a long table into padded arrays, with a row of steps for each series.

It also joins a table of covariates to those arrays.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped
from numpy.typing import DTypeLike

from ..calendars import Calendar, Frequency, Neighbours, find_calendar, is_number, periods_per_step
from ..date_codes import decode_integer_dates, refuse_other_codes
from ..ids import positions_of_ids
from ..times import comparable, show_time
from .long_tables import Table, describe_series

if TYPE_CHECKING:
    from pandas import Index, PeriodIndex

# The padded arrays may have this many cells for each row of the table, or this many in all.
_MOST_CELLS_PER_ROW = 100
_CELLS_ALWAYS_ALLOWED = 2**24
# Unless the user passes `freq`, at most this share of a series' steps may lack a row.
_LARGEST_SHARE_OF_GAPS = 1 / 3


class Grid(NamedTuple):
    """The series as padded arrays. Each starts at its first value, and ends with any future rows.

    Attributes:
        values: The columns of the table, with NaN where a series has no row.
        lengths: The number of rows of each series, up to its last value.
        places: The position in `times` of each row. In the padding it may be past the end.
        times: The times of all the steps, including any that the table skips.
        calendar: The calendar that continues `times`, or None.
    """

    values: Shaped[np.ndarray, "series rows columns"]
    lengths: Int[np.ndarray, " series"]
    places: Int[np.ndarray, "series rows"]
    times: Index
    calendar: Calendar | None


def arrange(table: Table, value_count: int, freq: Frequency | None) -> Grid:
    """Arranges a table whose first `value_count` columns are values, and the rest covariates."""
    times, calendar, steps = _steps_of_rows(table, freq)
    values = table.values[:, :value_count]
    if (is_infinite := np.isinf(values)).any():
        raise ValueError(
            f"The value of {table.describe(is_infinite.any(1).argmax())} is infinite. Correct it, "
            "or make it NaN, which is a gap."
        )
    has_value = ~np.isnan(values).all(1)
    if has_value.all():  # This avoids copying two long arrays.
        series_of_values, steps_of_values = table.series, steps
    else:
        series_of_values, steps_of_values = table.series[has_value], steps[has_value]
    first_steps = np.full(table.num_series, steps.max() + 1)
    last_steps = np.zeros(table.num_series, int)
    np.minimum.at(first_steps, series_of_values, steps_of_values)
    np.maximum.at(last_steps, series_of_values, steps_of_values)
    if (is_empty := first_steps > last_steps).any():
        name = describe_series(table.ids, table.batch_shape, is_empty.argmax())
        raise ValueError(f"There is no value in {name}. Drop its rows.")

    offsets = steps - first_steps[table.series]
    width = int(offsets.max()) + 1
    _refuse_too_much_padding(table, width, last_steps - first_steps)
    # Each series has one spare cell, which takes its rows before the first value, and is dropped.
    cells = table.series * (width + 1) + np.where(offsets < 0, width, offsets)
    grid_values = _scatter(table, cells, width)
    if calendar is None:
        places: np.ndarray = np.tile(len(times) + np.arange(width + 1), table.num_series)
        places[cells] = table.time_codes
        places = places.reshape(table.num_series, -1)[:, :width]
    else:
        places = first_steps[:, None] + np.arange(width)
    return Grid(grid_values, last_steps + 1 - first_steps, places, times, calendar)


def is_by_rows(freq: Frequency | None) -> bool:
    return isinstance(freq, str) and freq == "rows"


def _steps_of_rows(
    table: Table, freq: Frequency | None
) -> tuple[Index, Calendar | None, Int[np.ndarray, " rows"]]:
    """Returns the times of all the steps, their calendar, and the step of each row of the table."""
    import pandas as pd

    name = "`time`" if table.times.name is None else f"The column {table.times.name!r}"
    times = table.times if is_number(freq) else decode_integer_dates(table.times)
    if is_by_rows(freq):
        return times, None, _ranks_within_series(table)
    neighbours = None if table.num_series == 1 else _neighbours(table)
    if freq is None:
        refuse_other_codes(name, times)
        if isinstance(times, pd.PeriodIndex) and times.freqstr == "D" and _are_weekdays(times):
            times = times.to_timestamp()  # Periods have no calendar of weekdays.
        if neighbours is not None and not neighbours.size:  # No series has two times.
            return times, None, _ranks_within_series(table)
    elif isinstance(times, pd.PeriodIndex) and periods_per_step(times, freq) is None:
        times = times.to_timestamp()
    calendar, places = find_calendar(name, times, freq, neighbours)
    steps = places[table.time_codes]
    if freq is None and calendar is not None:
        _refuse_many_gaps(name, table._replace(times=times), calendar, steps)
    return _with_skipped_times(times, calendar, places), calendar, steps


def _are_weekdays(days: PeriodIndex) -> bool:
    """Returns True if the daily periods span a weekend, but include no Saturday or Sunday."""
    weekdays = np.asarray(days.to_timestamp().day_of_week)
    return bool(weekdays.max() < 5 and (np.diff(weekdays) < 0).any())


def _neighbours(table: Table) -> Neighbours:
    """Returns every pair of times that follow each other within one series."""
    time_count = len(table.times)
    sorted_keys = np.sort(table.series * time_count + table.time_codes)
    series, time_codes = np.divmod(sorted_keys, time_count)
    is_pair = (series[:-1] == series[1:]) & (time_codes[:-1] != time_codes[1:])
    return np.stack([time_codes[:-1][is_pair], time_codes[1:][is_pair]])


def _refuse_many_gaps(
    name: str, table: Table, calendar: Calendar, steps: Int[np.ndarray, " rows"]
) -> None:
    """Raises if many steps of a series have no row, which is how most misread dates look."""
    first_steps = np.full(table.num_series, steps.max())
    last_steps = np.zeros(table.num_series, int)
    np.minimum.at(first_steps, table.series, steps)
    np.maximum.at(last_steps, table.series, steps)
    step_counts = np.maximum(last_steps - first_steps + 1, 1)
    gap_counts = step_counts - np.bincount(table.series, minlength=table.num_series).clip(min=1)
    gap_shares = gap_counts / step_counts
    worst_series = gap_shares.argmax()
    if gap_shares[worst_series] <= _LARGEST_SHARE_OF_GAPS:
        return
    rows = np.flatnonzero(table.series == worst_series)
    rows = rows[np.argsort(steps[rows])]
    longest_gap = np.diff(steps[rows]).argmax()
    rows_round_gap = rows[longest_gap : longest_gap + 2]
    before, after = map(show_time, table.times[table.time_codes[rows_round_gap]])
    raise ValueError(
        f"{name} has no row for {gap_counts[worst_series]:,} of the {step_counts[worst_series]:,} "
        f"steps of {describe_series(table.ids, table.batch_shape, worst_series)}, such as those "
        f"between {before} and {after}. If those are gaps, give `TimeSeries` "
        f'`freq={calendar.freq!r}`. If each row is a step, give it `freq="rows"`. Otherwise look '
        "for a stray time, or for a day and a month that were swapped, and convert the dates with "
        "their format."
    )


def _with_skipped_times(
    table_times: Index, calendar: Calendar | None, places: Int[np.ndarray, " times"]
) -> Index:
    """Returns the times of the table, with the steps of the calendar that they skip filled in."""
    import pandas as pd

    if calendar is None or places[-1] + 1 == len(table_times):
        return table_times
    times = calendar.labels(places[-1] + 1)
    if table_times.dtype.kind == "f":  # The user's fractions keep their rounding.
        numbers = np.array(times)
        numbers[places] = table_times
        times = pd.Index(numbers)
    return times.rename(table_times.name)


def _ranks_within_series(table: Table) -> Int[np.ndarray, " rows"]:
    """Numbers the rows of each series from 0 in time order. Rows at one time share a number."""
    keys = table.series * len(table.times) + table.time_codes
    distinct_keys, ranks = np.unique(keys, return_inverse=True)
    return ranks - np.searchsorted(distinct_keys, table.series * len(table.times))


def _refuse_too_much_padding(table: Table, width: int, lengths: Int[np.ndarray, " series"]) -> None:
    cell_limit = max(_CELLS_ALWAYS_ALLOWED, _MOST_CELLS_PER_ROW * len(table.values))
    if table.num_series * width > cell_limit:
        longest_series = describe_series(table.ids, table.batch_shape, lengths.argmax())
        raise ValueError(
            f"Padding {table.num_series:,} series to {width:,} steps, for {longest_series}, would "
            f"exceed the limit of {_MOST_CELLS_PER_ROW} cells for each of the "
            f"{len(table.values):,} rows. Read the long and the short series into separate "
            "`TimeSeries`."
        )


def _scatter(
    table: Table, cells: Int[np.ndarray, " rows"], width: int
) -> Shaped[np.ndarray, "series width columns"]:
    """Writes each row of the table into its cell of a grid, and raises if two rows share a cell.

    `cells` are flat indices into a grid with one spare cell for each series, which is dropped.
    Integers stay integers if every cell gets a row.
    """
    cell_count = table.num_series * (width + 1)
    row_counts = np.bincount(cells, minlength=cell_count).reshape(table.num_series, -1)[:, :width]
    if row_counts.max() > 1:
        series, offset = np.argwhere(row_counts > 1)[0]
        rows = np.flatnonzero(cells == series * (width + 1) + offset)
        is_one_series = table.ids is None and not table.batch_shape
        hint = " For several series, pass `id=`." if is_one_series else ""
        raise ValueError(
            f"There are {len(rows)} rows for {table.describe(rows[0])}. Merge them, or drop all "
            f"but one.{hint} If clocks changed, give the times their zone, with `tz_localize`."
        )
    dtype: DTypeLike = float
    if table.values.dtype == np.float32:
        dtype = np.float32
    elif row_counts.all() and table.values.dtype.kind in "biu":
        dtype = int
    grid = np.full((cell_count, table.values.shape[1]), 0 if dtype is int else np.nan, dtype)
    grid[cells] = table.values
    return grid.reshape(table.num_series, width + 1, -1)[:, :width]


def with_later_rows(table: Table, covariates: Table) -> Table:
    """Adds an empty row to `table` for each row of `covariates` after a series' last row.

    Under `freq="rows"` there is no calendar, so only these rows give the times of the future.
    """
    value_times, covariate_times = comparable("`covariates`", table.times, covariates.times)
    if value_times.has_duplicates:  # Each period of the covariates covers several rows.
        return table
    times = value_times.union(covariate_times)
    value_codes = times.get_indexer(value_times)[table.time_codes]
    covariate_codes = times.get_indexer(covariate_times)
    last_codes = np.zeros(table.num_series, int)
    np.maximum.at(last_codes, table.series, value_codes)
    # The extra row stays False, for the position -1 of a series that has no covariates.
    has_row = np.zeros((covariates.num_series + 1, len(covariate_times)), bool)
    has_row[covariates.series, covariates.time_codes] = True
    has_row = has_row[_matching_series(covariates, table.ids, table.num_series)]
    added_series, added_times = np.nonzero(has_row & (covariate_codes > last_codes[:, None]))
    empty_rows = np.full((len(added_series), table.values.shape[1]), np.nan)
    return table._replace(
        series=np.r_[table.series, added_series],
        times=times.rename(table.times.name),
        time_codes=np.r_[value_codes, covariate_codes[added_times]],
        values=np.vstack([table.values, empty_rows]),
    )


def _matching_series(
    covariates: Table, ids: Index | None, num_series: int
) -> Int[np.ndarray, " series"]:
    """Returns, for each series of the values, its position in `covariates`, or -1 if it has none.

    Without ids on both sides the series go by position, or one series of covariates serves all.
    """
    if covariates.ids is not None and ids is not None:
        return positions_of_ids(covariates.ids, ids)
    if covariates.num_series not in (1, num_series):
        raise ValueError(
            f"`covariates` has {covariates.num_series} series, but the values have {num_series}. "
            "They can be matched only if both have ids, so pass `id=`."
        )
    return np.arange(num_series) % covariates.num_series


def look_up(
    covariates: Table, ids: Index | None, times: Index, places: Int[np.ndarray, "series rows"]
) -> Float[np.ndarray, "series rows columns"]:
    """Returns the covariates of each series at `times[places]`, with NaN where there are none."""
    covariate_times, times = comparable("`covariates`", covariates.times, times)
    # A key identifies a series and a time.
    keys = covariates.series * len(covariate_times) + covariates.time_codes
    order = np.argsort(keys, kind="stable")
    if (is_repeated := np.diff(keys[order]) == 0).any():
        raise ValueError(
            f"`covariates` has several rows for {covariates.describe(order[is_repeated.argmax()])}."
            " Merge them, or give it the column of ids."
        )
    if covariate_times.has_duplicates:
        period = show_time(covariate_times[covariate_times.duplicated()][0])
        raise ValueError(f"`covariates` has several rows in {period}. Merge them.")
    # The appended -1 is for the places past the end of `times`.
    time_codes = np.append(covariate_times.get_indexer(times), -1)[np.minimum(places, len(times))]
    series = _matching_series(covariates, ids, len(places))[:, None]
    query_keys = series * len(covariate_times) + time_codes
    nearest_rows = order[np.minimum(np.searchsorted(keys[order], query_keys), len(keys) - 1)]
    has_row = (series >= 0) & (time_codes >= 0) & (keys[nearest_rows] == query_keys)
    return np.where(has_row[..., None], covariates.values[nearest_rows], np.nan)
