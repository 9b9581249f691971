"""Reads the arguments of a `TimeSeries`, whatever containers they come in."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ..containers import as_numbers
from ..frames import as_pandas, column_names, is_frame, is_instance, only_counts, show
from ..ids import id_argument
from ..times import comparable, is_time, numbers_rows, show_time, step_of_row_numbers
from . import long_tables
from .coding import Coding, coded
from .grids import Grid, arrange, is_by_rows, look_up, with_later_rows
from .long_tables import Classes, Table, coded_columns, describe_series, id_columns

NAME_THE_INDEX = (
    "An index of integers that has no name only numbers the rows. If it holds times, name it, as "
    'with `.rename_axis("year")`.'
)
_MOST_STEPS_AHEAD = 10_000


class Source(NamedTuple):
    table: Table
    grid: Grid  # of the values alone
    columns: list[Any] | None  # of vector steps
    covariates: Float[np.ndarray, "series rows C"] | None
    covariate_names: list[Any] | None
    is_renumbered: bool  # whether the rows had numbers that were out of order, or skipped some
    coding: Coding | None = None


def read(values: Any, time: Any, id: Any, value: Any, covariates: Any, freq: Any) -> Source:
    id = list(id) if is_frame(values) and _is_list(id) else id
    listed = [covariates] if isinstance(covariates, str) or callable(covariates) else covariates
    if not (isinstance(listed, list | tuple) and any(map(callable, listed))):
        listed, features = None, []
    else:
        covariates, features = (
            [x for x in listed if not callable(x)],
            list(filter(callable, listed)),
        )
        if len(covariates) == 1 and not np.isscalar(covariates[0]):
            covariates = covariates[0]
        elif not all(map(np.isscalar, covariates)):
            raise TypeError(
                "Beside its functions, `covariates` may list names of columns, or else one frame "
                "or array. Join the others into one frame."
            )
    source, classes = _read(values, time, id, value, covariates, freq)
    return _with_coding(source, classes, listed) if classes or features else source


def _with_coding(source: Source, classes: Classes, listed: Any) -> Source:
    """With indicators in place of the codes of classes, and the columns of each function."""
    grid, table, rows = source.grid, source.table, source.covariates
    width = grid.values.shape[1] if rows is None else rows.shape[1]
    given = []
    if rows is not None:
        given = coded_columns(rows, source.covariate_names or list(range(rows.shape[2])), classes)
    in_order: list[Any] = []
    for entry in listed or [given]:
        if callable(entry):
            in_order.append(entry)
        else:
            in_order += [pair for pair in given if not np.isscalar(entry) or pair[0] == entry]

    def describe(series: int, row: int) -> str:
        name, place = (
            describe_series(table.ids, table.batch_shape, series),
            grid.places[series, row],
        )
        return f"{name} at {show_time(grid.times[place])}" if place < len(grid.times) else name

    has_value = ~np.isnan(grid.values).all(-1)
    has_value = np.pad(has_value, [(0, 0), (0, width - has_value.shape[1])])
    rows, coding = coded(in_order, grid.times, grid.places[:, :width], has_value, describe)
    return source._replace(covariates=rows, covariate_names=coding.columns, coding=coding)


def _read(
    values: Any, time: Any, id: Any, value: Any, covariates: Any, freq: Any
) -> tuple[Source, Classes]:
    """A covariate of classes is still one column of codes."""
    covariates = [covariates] if isinstance(covariates, str) else covariates
    is_names = isinstance(covariates, list | tuple) and all(map(np.isscalar, covariates))
    names, covariates = (list(covariates), None) if is_names else ([], covariates)
    table, is_vector = _values_table(values, time, id, value, names)
    size = table.values.shape[1] - len(names)
    is_renumbered = False
    if time is None and (numbers := _integer_index(values)) is not None and numbers_rows(numbers):
        _refuse_freq_without_times(numbers, freq)
        is_renumbered = (step := step_of_row_numbers(numbers)) is None
        freq = freq or step or 1  # With their step given, the numbers are never taken for dates.
    columns = (table.columns or [])[:size] if is_vector else None
    id = id_argument(table.ids)
    joined = None if covariates is None else covariate_table(covariates, table.times.name, id)
    if joined is not None:
        if is_renumbered:
            raise ValueError(f"`covariates` has times, but the values have none. {NAME_THE_INDEX}")
        grid = arrange(with_later_rows(table, joined) if is_by_rows(freq) else table, size, freq)
        _refuse_shorter_periods(grid, joined)
        grid = _extended(grid, _steps_ahead(grid, joined))
        rows = look_up(joined, table.ids, grid.times, grid.places)
        return Source(table, grid, columns, rows, joined.columns, False), joined.classes
    ahead = None
    if covariates is not None:
        _require_same_row_numbers(values, covariates)
        table, ahead, names = _by_position(table, covariates)
    grid = arrange(table, size, freq)
    found = grid.values[..., size:].astype(float) if table.values.shape[1] > size else None
    grid = grid._replace(values=grid.values[..., :size])
    if found is not None and ahead is not None and ahead.shape[1]:
        grid, found = _with_rows_ahead(grid, found, ahead)
    return Source(table, grid, columns, found, names or None, is_renumbered), table.classes


def _values_table(values: Any, time: Any, id: Any, value: Any, names: list) -> tuple[Table, bool]:
    """The table, and whether the steps are vectors."""
    chosen = None if value is None else list(value) if _is_list(value) else [value]
    if is_instance(values, "pandas", "Series"):
        values, chosen = values.to_frame("value" if values.name is None else values.name), None
    if is_frame(values):
        keys = {time, *id_columns(id)} - {None}
        rest = [k for k in column_names(values) if k not in (*keys, *names)]
        if chosen is None and len(rest) != 1 and keys <= _keys(values):
            raise ValueError(
                f"`value` must say which of the columns {show(rest, 12)} holds the values. Name "
                "the column of dates in `time=`. If each column is a series, `melt` the frame."
            )
        if time is None and not (
            is_instance(values, "pandas", "DataFrame") and is_time(values.index)
        ):
            _refuse_unnamed_dates(values, [k for k in rest if k not in (chosen or rest)])
        return long_tables.of_frame(values, time, id, chosen, names), _is_list(value)
    if names:
        raise TypeError(f"`covariates` names the columns {names}, but `values` is no frame.")
    if is_instance(values, "xarray", "DataArray"):
        table = long_tables.of_data_array(values, time, id, has_variables=value is not None)
        if chosen is not None and table.columns is not None and value not in values.dims:
            long_tables.require("value", chosen, table.columns)
            picks = list(map(table.columns.index, chosen))
            return table._replace(values=table.values[:, picks], columns=chosen), _is_list(value)
        return table, table.columns is not None
    if value is not None or (array := as_numbers("`values`", values)).ndim == 0:
        raise TypeError(
            "`values` must be a frame, a Series, a DataArray, or an array (..., steps) without "
            f"`value=`, but got {values!r:.60}."
        )
    return long_tables.of_array(array[..., None], time, id, None), False


def _integer_index(value: Any) -> Any:
    """The index of a pandas object, if that holds integers. Otherwise None."""
    is_pandas = any(is_instance(value, "pandas", kind) for kind in ("Series", "DataFrame"))
    return value.index if is_pandas and value.index.dtype.kind in "iu" else None


def _refuse_freq_without_times(row_numbers: Any, freq: Any) -> None:
    if freq is not None and not is_by_rows(freq):
        raise ValueError(
            f"`freq={freq!r}` needs times, but got {show(row_numbers)}. {NAME_THE_INDEX}"
        )


def _require_same_row_numbers(values: Any, covariates: Any) -> None:
    """pandas would match the rows by their numbers, and an array by their order."""
    ours, theirs = _integer_index(values), _integer_index(covariates)
    if ours is None or theirs is None or (ours.name is not None and only_counts(theirs)):
        return
    if (rows := np.flatnonzero(ours[: len(theirs)] != theirs[: len(ours)])).size:
        raise ValueError(
            f"Row {rows[0]} of the values has the number {ours[rows[0]]}, but that of `covariates` "
            f"has {theirs[rows[0]]}. If those are times, name both indexes. Otherwise sort and "
            "filter both alike, or to match them by position, pass `covariates.to_numpy()`."
        )


def _refuse_shorter_periods(grid: Grid, covariates: Table) -> None:
    """A date would pick one of the periods in its step, such as a quarter's last month."""
    if grid.calendar is None or grid.times.dtype.kind != "M" or len(grid.times) < 2:
        return
    steps, periods = comparable("`covariates`", grid.times, covariates.times)
    if periods.inferred_type == "period" and np.diff(steps.asi8).min() > 1:
        others = periods[(periods > steps[0]) & (periods < steps[-1])].difference(steps)
        if len(others):
            raise ValueError(
                f"`covariates` has periods such as {others[0]}, of which each step has several. "
                "Merge them, as with `resample`."
            )


def _is_list(value: Any) -> bool:
    return isinstance(value, list) or is_instance(value, "pandas", "Index")


def _keys(frame: Any) -> set[Any]:
    is_pandas = is_instance(frame, "pandas", "DataFrame")
    return {*column_names(frame), *(frame.index.names if is_pandas else ())}


def _refuse_unnamed_dates(frame: Any, unused: list[Any]) -> None:
    """Without `time` the rows are taken in their order, which a column of dates may contradict."""
    import pandas as pd

    for name, column in as_pandas(frame, unused)[unused].items():
        known = pd.Index(column.dropna()[:100])
        if len(known) and known.dtype.kind not in "biuf" and is_time(known):
            raise ValueError(f"The column {name!r} holds dates. Pass `time={name!r}`.")


def covariate_table(covariates: Any, time: Any, id: Any) -> Table | None:
    """Covariates that have times, to be joined on those and on any ids. Otherwise None."""
    if is_instance(covariates, "pandas", "Series"):
        covariates = covariates.to_frame()
    if is_instance(covariates, "xarray", "DataArray"):
        time, id = (_among(key, set(covariates.dims)) for key in (time, id))
        is_dated = time in covariates.indexes or any(
            index.dtype.kind not in "iuf" and is_time(index)
            for index in covariates.indexes.values()
        )
        return (
            long_tables.of_data_array(covariates, time, id, has_variables=True)
            if is_dated
            else None
        )
    if not is_frame(covariates):
        return None
    time, id = (_among(key, _keys(covariates)) for key in (time, id))
    is_pandas = is_instance(covariates, "pandas", "DataFrame")
    if time is None and not (is_pandas and (id is not None or is_time(covariates.index))):
        return None
    return long_tables.of_frame(covariates, time, id, [], None)


def _among(key: Any, available: set[Any]) -> Any:
    """Covariates may have only some of the columns of ids, as the weather of a region does."""
    if isinstance(key, list):
        return [k for k in key if np.isscalar(k) and k in available] or None
    return key if np.isscalar(key) and key in available else None


def _by_position(table: Table, covariates: Any) -> tuple[Table, np.ndarray, list[Any]]:
    """The table with undated covariates as further columns, their extra rows, and their names."""
    covariates = (
        covariates.to_frame() if is_instance(covariates, "pandas", "Series") else covariates
    )
    if is_frame(covariates) and table.times.dtype.kind not in "iuf":
        raise ValueError(
            f"`covariates` is a frame without times, so it cannot be joined. Give it the column "
            f"or index {table.times.name or 'of times'!r}, or pass `.to_numpy()` to go by row."
        )
    names = column_names(covariates) if is_frame(covariates) else []
    if names:
        columns, classes = long_tables.read_covariates(as_pandas(covariates), names)
        covariates, table = np.stack(columns, 1), table._replace(classes=classes)
    array, rows = as_numbers("`covariates`", covariates).astype(float), len(table.values)
    steps = len(table.times)
    is_rectangular = (
        rows == table.num_series * steps and (np.diff(table.series.reshape(-1, steps)) == 0).all()
    )
    if array.ndim == 2 and len(array) == rows:
        own, ahead = array, array[None, :0]
    elif (
        array.ndim >= 2
        and array.shape[-2] >= rows // table.num_series
        and (is_rectangular or table.num_series == 1)
        and array.shape[:-2] in ((), table.batch_shape)
    ):
        each = np.broadcast_to(array, table.batch_shape + array.shape[-2:]).reshape(
            table.num_series, *array.shape[-2:]
        )
        own, ahead = np.split(each, [rows // table.num_series], 1)
        ahead = ahead[np.argsort(table.series[:: rows // table.num_series])]
    else:
        raise ValueError(
            f"An array of `covariates` must have shape (..., rows, C), with a row for each row of "
            f"the values and any more for the future, but has shape {array.shape}."
        )
    both = np.hstack([table.values, own.reshape(rows, -1)])
    return table._replace(values=both), ahead, names


def _with_rows_ahead(
    grid: Grid, covariates: np.ndarray, ahead: np.ndarray
) -> tuple[Grid, np.ndarray]:
    """The rows `ahead` follow the table's last time."""
    count, known = ahead.shape[1], (grid.places < len(grid.times)).sum(1)
    longer = np.pad(covariates, [(0, 0), (0, count), (0, 0)], constant_values=np.nan)
    longer[np.arange(len(longer))[:, None], known[:, None] + np.arange(count)] = ahead
    return _extended(grid, count), longer


def _steps_ahead(grid: Grid, covariates: Table) -> int:
    """How far past the values' last time the covariates can be of use."""
    ours, theirs = comparable("`covariates`", grid.times, covariates.times)
    if grid.calendar is None:
        return 0
    count = int((theirs > ours[-1]).sum())
    # A period may cover many steps.
    while theirs.inferred_type == "period" and count < max(len(ours), _MOST_STEPS_AHEAD):
        last = grid.calendar.labels(len(ours) + count + 1)[-1:]
        if np.greater(*comparable("`covariates`", last, covariates.times[-1:])):
            break
        count = 2 * count + 1
    return count


def _extended(grid: Grid, count: int) -> Grid:
    """With places for `count` steps after the last time. The values stay as they are."""
    times, last = grid.times, grid.places[:, -1:]
    if grid.calendar is None:
        last = np.maximum(last, len(times) - 1)
    else:
        later = grid.calendar.labels(len(times) + count)[len(times) :]
        times = times.append(later).rename(times.name)
        count = len(times) - 1 - int(last.min())  # A series that starts early has further to go.
    places = np.hstack([grid.places, last + 1 + np.arange(max(count, 0))])
    return grid._replace(places=places, times=times)
