"""From a long table to arrays in which each series starts at column 0."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from ..calendars import Calendar, find_calendar
from ..times import comparable, show_time
from .long_tables import Table, describe_series

if TYPE_CHECKING:
    from pandas import Index

# The arrays may have so many cells for each row of the table, or else `_ALWAYS_ALLOWED` in all.
_CELLS_PER_ROW, _ALWAYS_ALLOWED = 100, 2**24


class Grid(NamedTuple):
    """Each series from its first value on: its values, then any rows that are known ahead."""

    values: Shaped[np.ndarray, "series rows columns"]
    lengths: Int[np.ndarray, " series"]  # up to the last value
    places: Int[np.ndarray, "series rows"]  # in `times`, or past its end where there is no row
    times: "Index"
    calendar: Calendar | None


def arrange(table: Table, size: int, freq: Any) -> Grid:
    """The first `size` columns of the table are values, and the others covariates."""
    import pandas as pd

    title = "`time`" if table.times.name is None else f"The column {table.times.name!r}"
    times, calendar, is_by_rows = table.times, None, isinstance(freq, str) and freq == "rows"
    if is_by_rows:
        steps = _ranks_within_series(table)
    else:
        if isinstance(times, pd.PeriodIndex) and freq is not None:
            times = times.to_timestamp()
        calendar, places = find_calendar(title, times, freq)
        times, steps = _all_times(times, calendar, places), places[table.when]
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
    if is_by_rows:
        places = np.tile(len(times) + np.arange(width + 1), table.num_series)
        places[cells] = table.when
        places = places.reshape(table.num_series, -1)[:, :width]
    else:
        places = starts[:, None] + np.arange(width)
    return Grid(grid, ends + 1 - starts, places, times, calendar)


def _all_times(given: "Index", calendar: Calendar | None, places: np.ndarray) -> "Index":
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


def _series_in(table: Table, ids: "Index | None", count: int) -> Int[np.ndarray, " series"]:
    """For each of `count` series, its place among those of `table`, or -1."""
    if table.ids is not None and ids is not None:
        return table.ids.get_indexer(ids)
    if table.num_series not in (1, count):
        raise ValueError(
            f"`covariates` has {table.num_series} series, but the values have {count}, and only "
            "ids on both sides could match them. Pass `id=`."
        )
    return np.arange(count) % table.num_series


def look_up(
    table: Table, ids: "Index | None", times: "Index", places: Int[np.ndarray, "series rows"]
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
