"""From a long table to arrays in which each series starts at column 0."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from ..calendars import Calendar, Neighbours, find_calendar, is_number, periods_per_step
from ..date_codes import decoded, refuse_other_codes
from ..ids import places_in
from ..times import comparable, show_time
from .long_tables import Table, describe_series

if TYPE_CHECKING:
    from pandas import Index

# The arrays may have so many cells for each row of the table, or else `_ALWAYS_ALLOWED` in all.
_CELLS_PER_ROW, _ALWAYS_ALLOWED = 100, 2**24
_LARGEST_SHARE_OF_GAPS = 1 / 3  # of a series' steps, if no `freq` is given


class Grid(NamedTuple):
    """Each series from its first value on: its values, then any rows that are known ahead."""

    values: Shaped[np.ndarray, "series rows columns"]
    lengths: Int[np.ndarray, " series"]  # up to the last value
    places: Int[np.ndarray, "series rows"]  # in `times`, or past its end where there is no row
    times: Index
    calendar: Calendar | None


def arrange(table: Table, size: int, freq: Any) -> Grid:
    """The first `size` columns of the table are values, and the others covariates."""
    times, calendar, steps = _steps_of_rows(table, freq)
    values = table.values[:, :size]
    if (is_infinite := np.isinf(values)).any():
        raise ValueError(
            f"The value of {table.describe(is_infinite.any(1).argmax())} is infinite. Correct it, "
            "or make it NaN, which is a gap."
        )
    has_value = ~np.isnan(values).all(1)
    starts, ends = np.full(table.num_series, steps.max() + 1), np.zeros(table.num_series, int)
    known = (
        (table.series, steps) if has_value.all() else (table.series[has_value], steps[has_value])
    )
    np.minimum.at(starts, *known)
    np.maximum.at(ends, *known)
    if (is_empty := starts > ends).any():
        name = describe_series(table.ids, table.batch_shape, is_empty.argmax())
        raise ValueError(f"There is no value in {name}. Drop its rows.")

    columns = steps - starts[table.series]
    width = int(columns.max()) + 1
    _refuse_large(table, width, ends - starts)
    cells = table.series * (width + 1) + np.where(columns < 0, width, columns)  # a spare column
    grid = _scatter(table, cells, width, steps)
    if calendar is None:
        places: np.ndarray = np.tile(len(times) + np.arange(width + 1), table.num_series)
        places[cells] = table.when
        places = places.reshape(table.num_series, -1)[:, :width]
    else:
        places = starts[:, None] + np.arange(width)
    return Grid(grid, ends + 1 - starts, places, times, calendar)


def is_by_rows(freq: Any) -> bool:
    return isinstance(freq, str) and freq == "rows"


def _steps_of_rows(
    table: Table, freq: Any
) -> tuple[Index, Calendar | None, Int[np.ndarray, " rows"]]:
    """The times of all the steps, their calendar, and the step of each row of the table."""
    import pandas as pd

    title = "`time`" if table.times.name is None else f"The column {table.times.name!r}"
    times = table.times if is_number(freq) else decoded(table.times)
    if is_by_rows(freq):
        return times, None, _ranks_within_series(table)
    neighbours = None if table.num_series == 1 else _neighbours(table)
    if freq is None:
        refuse_other_codes(title, times)
        if isinstance(times, pd.PeriodIndex) and times.freqstr == "D" and _are_weekdays(times):
            times = times.to_timestamp()  # since periods have no calendar of weekdays
        if neighbours is not None and not neighbours.size:  # No series shows a step.
            return times, None, _ranks_within_series(table)
    elif isinstance(times, pd.PeriodIndex) and periods_per_step(times, freq) is None:
        times = times.to_timestamp()
    calendar, places = find_calendar(title, times, freq, neighbours)
    if freq is None and calendar is not None:
        _refuse_many_gaps(title, table._replace(times=times), calendar, places[table.when])
    return _all_times(times, calendar, places), calendar, places[table.when]


def _are_weekdays(days: Any) -> bool:
    """Whether daily periods span a weekend, but hold no day of one."""
    weekdays = np.asarray(days.to_timestamp().day_of_week)
    return bool(weekdays.max() < 5 and (np.diff(weekdays) < 0).any())


def _neighbours(table: Table) -> Neighbours:
    count = len(table.times)
    series, when = np.divmod(np.sort(table.series * count + table.when), count)
    is_pair = (series[:-1] == series[1:]) & (when[:-1] != when[1:])
    return np.stack([when[:-1][is_pair], when[1:][is_pair]])


def _refuse_many_gaps(title: str, table: Table, calendar: Calendar, steps: np.ndarray) -> None:
    """Most misread dates and calendars show as many steps that have no row."""
    firsts, lasts = np.full(table.num_series, steps.max()), np.zeros(table.num_series, int)
    np.minimum.at(firsts, table.series, steps)
    np.maximum.at(lasts, table.series, steps)
    spans = np.maximum(lasts - firsts + 1, 1)
    gaps = spans - np.bincount(table.series, minlength=table.num_series).clip(min=1)
    if (gaps / spans)[worst := (gaps / spans).argmax()] <= _LARGEST_SHARE_OF_GAPS:
        return
    rows = np.flatnonzero(table.series == worst)
    rows = rows[np.argsort(steps[rows])]
    jump = np.diff(steps[rows]).argmax()
    before, after = map(show_time, table.times[table.when[rows[jump : jump + 2]]])
    raise ValueError(
        f"{title} has no row for {gaps[worst]:,} of the {spans[worst]:,} steps of "
        f"{describe_series(table.ids, table.batch_shape, worst)}, such as those between {before} "
        f"and {after}. If those are gaps, give `TimeSeries` `freq={calendar.freq!r}`. If each row "
        'is a step, give it `freq="rows"`. Otherwise look for a stray time, or for a day and a '
        "month that were swapped, and convert the dates with their format."
    )


def _all_times(given: Index, calendar: Calendar | None, places: np.ndarray) -> Index:
    import pandas as pd

    if calendar is None or places[-1] + 1 == len(given):
        return given
    times = calendar.labels(places[-1] + 1)
    if given.dtype.kind == "f":  # Those that were given keep their rounding.
        numbers = np.array(times)
        numbers[places] = given
        times = pd.Index(numbers)
    return times.rename(given.name)


def _ranks_within_series(table: Table) -> Int[np.ndarray, " rows"]:
    keys = table.series * len(table.times) + table.when
    distinct, ranks = np.unique(keys, return_inverse=True)
    return ranks - np.searchsorted(distinct, table.series * len(table.times))


def _refuse_large(table: Table, width: int, lengths: np.ndarray) -> None:
    if table.num_series * width > max(_ALWAYS_ALLOWED, _CELLS_PER_ROW * len(table.values)):
        longest = describe_series(table.ids, table.batch_shape, lengths.argmax())
        raise ValueError(
            f"Padding {table.num_series:,} series to {width:,} steps, for {longest}, would take "
            f"more than {_CELLS_PER_ROW} cells for each of the {len(table.values):,} rows, which "
            "is the limit. Read long and short series apart."
        )


def _scatter(table: Table, cells: np.ndarray, width: int, steps: np.ndarray) -> np.ndarray:
    """Drops the cells of the spare column. Integers stay integers if nothing is missing."""
    counts = np.bincount(cells, minlength=table.num_series * (width + 1)).reshape(
        table.num_series, -1
    )
    if (counts := counts[:, :width]).max() > 1:
        series, column = np.argwhere(counts > 1)[0]
        rows = np.flatnonzero(cells == series * (width + 1) + column)
        hint = " For several series, pass `id=`." * (table.ids is None and not table.batch_shape)
        raise ValueError(
            f"There are {len(rows)} rows for {table.describe(rows[0])}. Merge them, or drop all "
            f"but one.{hint} If clocks changed, give the times their zone, with `tz_localize`."
        )
    dtype = int if counts.all() and table.values.dtype.kind in "biu" else float
    dtype = np.float32 if table.values.dtype == np.float32 else dtype  # type: ignore[assignment]
    grid = np.full(
        (table.num_series * (width + 1), table.values.shape[1]),
        0 if dtype is int else np.nan,
        dtype,
    )
    grid[cells] = table.values
    return grid.reshape(table.num_series, width + 1, -1)[:, :width]


def with_later_rows(table: Table, other: Table) -> Table:
    """`table`, with an empty row for each row of `other` that comes after a series' last one."""
    own, theirs = comparable("`covariates`", table.times, other.times)
    if own.has_duplicates:  # Its periods are longer than the rows, and so add none.
        return table
    times, lasts = own.union(theirs), np.zeros(table.num_series, int)
    when, later = times.get_indexer(own)[table.when], times.get_indexer(theirs)
    np.maximum.at(lasts, table.series, when)
    exists = np.zeros((other.num_series + 1, len(theirs)), bool)
    exists[other.series, other.when] = True
    series, columns = np.nonzero(
        exists[_series_in(other, table.ids, table.num_series)] & (later > lasts[:, None])
    )
    blank = np.full((len(series), table.values.shape[1]), np.nan)
    return table._replace(
        series=np.r_[table.series, series],
        times=times.rename(table.times.name),
        when=np.r_[when, later[columns]],
        values=np.vstack([table.values, blank]),
    )


def _series_in(table: Table, ids: Index | None, count: int) -> Int[np.ndarray, " series"]:
    """For each of `count` series, its place among those of `table`, or -1."""
    if table.ids is not None and ids is not None:
        return places_in(table.ids, ids)
    if table.num_series not in (1, count):
        raise ValueError(
            f"`covariates` has {table.num_series} series, but the values have {count}, and only "
            "ids on both sides could match them. Pass `id=`."
        )
    return np.arange(count) % table.num_series


def look_up(
    table: Table, ids: Index | None, times: Index, places: Int[np.ndarray, "series rows"]
) -> Float[np.ndarray, "series rows columns"]:
    """The row of `table` for each series at `times[places]`, or NaN where it has none."""
    own, wanted = comparable("`covariates`", table.times, times)
    keys = table.series * len(own) + table.when
    order = np.argsort(keys, kind="stable")
    if (is_repeated := np.diff(keys[order]) == 0).any():
        raise ValueError(
            f"`covariates` has several rows for {table.describe(order[is_repeated.argmax()])}. "
            "Merge them, or give it the column of ids."
        )
    if own.has_duplicates:
        period = show_time(own[own.duplicated()][0])
        raise ValueError(f"`covariates` has several rows in {period}. Merge them.")
    when = np.append(own.get_indexer(wanted), -1)[np.minimum(places, len(wanted))]
    series = _series_in(table, ids, len(places))[:, None]
    sought = series * len(own) + when
    found = order[np.minimum(np.searchsorted(keys[order], sought), len(keys) - 1)]
    exists = (series >= 0) & (when >= 0) & (keys[found] == sought)
    return np.where(exists[..., None], table.values[found], np.nan)
