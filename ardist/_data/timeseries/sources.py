"""Reads the arguments of `TimeSeries`, whatever containers they come in.

`values`, `time`, `id`, `value`, `covariates` and `freq` mean here what they mean there.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ..calendars import Frequency
from ..containers import as_numbers
from ..frames import Frame, as_pandas, column_names, is_frame, is_instance, is_range_from_zero, show
from ..ids import IdArgument, id_argument
from ..times import are_row_numbers, comparable, is_time, show_time, step_of_row_numbers
from . import long_tables
from .coding import Coding, encode_covariates
from .grids import Grid, arrange, is_by_rows, look_up, with_later_rows
from .long_tables import Classes, Table, coded_columns, describe_series, id_columns

if TYPE_CHECKING:
    from pandas import Index

NAME_THE_INDEX = (
    "An index of integers that has no name only numbers the rows. If it holds times, name it, as "
    'with `.rename_axis("year")`.'
)
_MOST_STEPS_AHEAD = 10_000


class Source(NamedTuple):
    """The data that were read, from which a `TimeSeries` is assembled.

    Attributes:
        table: The long table, which has the ids.
        grid: The values, without the covariates, arranged by series and step.
        columns: The names of the variables of vector steps, or None.
        covariates: The covariates of each row of the grid and of any future rows, or None.
        covariate_names: The names of the covariates, or None.
        is_renumbered: Whether the row numbers were out of order or unevenly spaced.
        coding: How classes and functions became covariates, or None if there are neither.
    """

    table: Table
    grid: Grid
    columns: list[Hashable] | None
    covariates: Float[np.ndarray, "series rows C"] | None
    covariate_names: list[Hashable] | None
    is_renumbered: bool
    coding: Coding | None = None


def read(
    values: Any, time: Any, id: Any, value: Any, covariates: Any, freq: Frequency | None
) -> Source:
    """Reads the values and the covariates, and encodes any classes and functions of dates."""
    if is_frame(values) and _is_list(id):
        id = list(id)
    entries = [covariates] if isinstance(covariates, str) or callable(covariates) else covariates
    has_features = isinstance(entries, list | tuple) and any(map(callable, entries))
    if has_features:
        covariates = [entry for entry in entries if not callable(entry)]
        if len(covariates) == 1 and not np.isscalar(covariates[0]):
            covariates = covariates[0]  # It is a frame or an array.
        elif not all(map(np.isscalar, covariates)):
            raise TypeError(
                "Beside its functions, `covariates` may list either names of columns, or one frame "
                "or array. Join the other covariates into one frame."
            )
    source, classes = _read_without_coding(values, time, id, value, covariates, freq)
    if has_features:
        return _with_coding(source, classes, entries)
    return _with_coding(source, classes, None) if classes else source


def _with_coding(source: Source, classes: Classes, entries: Sequence[Any] | None) -> Source:
    """Replaces the codes of classes by indicators, and adds the columns of each function.

    `entries` is the user's list of covariates if that holds functions, and sets the order of the
    columns.
    """
    grid, table = source.grid, source.table
    if source.covariates is None:
        row_count, user_columns = grid.values.shape[1], []
    else:
        _, row_count, column_count = source.covariates.shape
        names = source.covariate_names or list(range(column_count))
        user_columns = coded_columns(source.covariates, names, classes)
    columns_and_features: list[Any] = []
    if entries is None:
        columns_and_features += user_columns
    for entry in entries or ():
        if callable(entry):
            columns_and_features.append(entry)
        elif np.isscalar(entry):
            columns_and_features += [(name, cells) for name, cells in user_columns if name == entry]
        else:  # The one frame or array gave all the user's columns.
            columns_and_features += user_columns

    def describe(series: int, row: int) -> str:
        name = describe_series(table.ids, table.batch_shape, series)
        place = grid.places[series, row]
        return f"{name} at {show_time(grid.times[place])}" if place < len(grid.times) else name

    has_value = ~np.isnan(grid.values).all(-1)
    has_value = np.pad(has_value, [(0, 0), (0, row_count - has_value.shape[1])])
    rows, coding = encode_covariates(
        columns_and_features, grid.times, grid.places[:, :row_count], has_value, describe
    )
    return source._replace(covariates=rows, covariate_names=coding.columns, coding=coding)


def _read_without_coding(
    values: Any, time: Any, id: Any, value: Any, covariates: Any, freq: Frequency | None
) -> tuple[Source, Classes]:
    """Reads the data, and leaves each covariate of classes as one column of codes.

    `covariates` is None, names of columns, a frame or an array. It holds no functions.
    """
    if isinstance(covariates, str):
        covariates = [covariates]
    covariate_names: list[Any] = []
    if isinstance(covariates, list | tuple) and all(map(np.isscalar, covariates)):
        covariate_names = list(covariates)
        covariates = None
    table, has_vector_steps = _values_table(values, time, id, value, covariate_names)
    value_count = table.values.shape[1] - len(covariate_names)
    columns = (table.columns or [])[:value_count] if has_vector_steps else None

    is_renumbered = False
    integer_index = _integer_index(values) if time is None else None
    if integer_index is not None and are_row_numbers(integer_index):
        _refuse_freq_without_times(integer_index, freq)
        step = step_of_row_numbers(integer_index)
        is_renumbered = step is None
        if freq is None:  # With a number as `freq`, the row numbers are never taken for dates.
            freq = 1 if step is None else step

    # Covariates that have times are joined to the values.
    dated_covariates = None
    if covariates is not None:
        dated_covariates = covariate_table(covariates, table.times.name, id_argument(table.ids))
    if dated_covariates is not None:
        if is_renumbered:
            raise ValueError(f"`covariates` has times, but the values have none. {NAME_THE_INDEX}")
        longer_table = with_later_rows(table, dated_covariates) if is_by_rows(freq) else table
        grid = arrange(longer_table, value_count, freq)
        _refuse_shorter_periods(grid, dated_covariates)
        grid = _with_later_places(grid, _steps_ahead(grid, dated_covariates))
        rows = look_up(dated_covariates, table.ids, grid.times, grid.places)
        source = Source(table, grid, columns, rows, dated_covariates.columns, is_renumbered=False)
        return source, dated_covariates.classes

    # Other covariates are columns of the table, and are arranged together with the values.
    future_rows = None
    if covariates is not None:
        _require_same_row_numbers(values, covariates)
        table, future_rows, covariate_names = _add_covariates_by_position(table, covariates)
    grid = arrange(table, value_count, freq)
    has_covariates = table.values.shape[1] > value_count
    covariate_rows = grid.values[..., value_count:].astype(float) if has_covariates else None
    grid = grid._replace(values=grid.values[..., :value_count])
    if covariate_rows is not None and future_rows is not None and future_rows.shape[1]:
        grid, covariate_rows = _append_future_rows(grid, covariate_rows, future_rows)
    source = Source(table, grid, columns, covariate_rows, covariate_names or None, is_renumbered)
    return source, table.classes


def _values_table(
    values: Any, time: Any, id: Any, value: Any, covariate_names: list[Hashable]
) -> tuple[Table, bool]:
    """Returns `values` as a long table, and whether its steps are vectors."""
    value_names = None
    if is_instance(values, "pandas", "Series"):
        values = values.to_frame("value" if values.name is None else values.name)
    elif value is not None:
        value_names = list(value) if _is_list(value) else [value]

    if is_frame(values):
        key_names = {time, *id_columns(id)} - {None}
        used_names = (*key_names, *covariate_names)
        remaining_names = [name for name in column_names(values) if name not in used_names]
        # If `time` or `id` names no column, `of_frame` raises a more useful error.
        has_keys = key_names <= _columns_and_levels(values)
        if value_names is None and len(remaining_names) != 1 and has_keys:
            raise ValueError(
                f"`value` must say which of the columns {show(remaining_names, 12)} holds the "
                "values. Name the column of dates in `time=`. If each column is a series, `melt` "
                "the frame."
            )
        if time is None and not _has_index_of_times(values):
            read_names = value_names or remaining_names
            _refuse_unnamed_dates(values, [n for n in remaining_names if n not in read_names])
        return long_tables.of_frame(values, time, id, value_names, covariate_names), _is_list(value)

    if covariate_names:
        raise TypeError(
            f"`covariates` names the columns {covariate_names}, but `values` is not a frame."
        )
    if is_instance(values, "xarray", "DataArray"):
        table = long_tables.of_data_array(values, time, id, has_variables=value is not None)
        # `value` names either the dim of variables, or some of that dim's labels.
        if value_names is not None and table.columns is not None and value not in values.dims:
            long_tables.require_columns("value", value_names, table.columns)
            positions = [table.columns.index(name) for name in value_names]
            table = table._replace(values=table.values[:, positions], columns=value_names)
            return table, _is_list(value)
        return table, table.columns is not None
    array = as_numbers("`values`", values) if value is None else None
    if array is None or array.ndim == 0:
        raise TypeError(
            "`values` must be a frame, a Series, a DataArray, or an array (..., steps) without "
            f"`value=`, but got {values!r:.60}."
        )
    return long_tables.of_array(array[..., None], time, id, None), False


def _has_index_of_times(frame: Frame) -> bool:
    return is_instance(frame, "pandas", "DataFrame") and is_time(frame.index)


def _integer_index(container: Any) -> Index | None:
    """Returns the index of a pandas Series or frame if it holds integers, and otherwise None."""
    is_pandas = any(is_instance(container, "pandas", kind) for kind in ("Series", "DataFrame"))
    return container.index if is_pandas and container.index.dtype.kind in "iu" else None


def _refuse_freq_without_times(row_numbers: Index, freq: Frequency | None) -> None:
    if freq is not None and not is_by_rows(freq):
        raise ValueError(
            f"`freq={freq!r}` needs times, but got {show(row_numbers)}. {NAME_THE_INDEX}"
        )


def _require_same_row_numbers(values: object, covariates: object) -> None:
    """Raises if matching the rows by position would differ from matching them by their numbers."""
    value_index, covariate_index = _integer_index(values), _integer_index(covariates)
    if value_index is None or covariate_index is None:
        return
    if value_index.name is not None and is_range_from_zero(covariate_index):
        return  # The values have times, and the covariates have only a default index.
    is_different = value_index[: len(covariate_index)] != covariate_index[: len(value_index)]
    if (rows := np.flatnonzero(is_different)).size:
        raise ValueError(
            f"Row {rows[0]} of the values has the number {value_index[rows[0]]}, but that of "
            f"`covariates` has {covariate_index[rows[0]]}. If the numbers are times, name both "
            "indexes. Otherwise sort and filter both in the same way, or pass "
            "`covariates.to_numpy()` to match the rows by position."
        )


def _refuse_shorter_periods(grid: Grid, covariates: Table) -> None:
    """Raises if the steps are dates, and the covariates have several periods in each step.

    A join would silently pick one of those periods, such as the last month of each quarter.
    """
    if grid.calendar is None or grid.times.dtype.kind != "M" or len(grid.times) < 2:
        return
    steps, periods = comparable("`covariates`", grid.times, covariates.times)
    if periods.inferred_type == "period" and np.diff(steps.asi8).min() > 1:
        unused_periods = periods[(periods > steps[0]) & (periods < steps[-1])].difference(steps)
        if len(unused_periods):
            raise ValueError(
                f"`covariates` has periods such as {unused_periods[0]}, of which each step has "
                "several. Merge them, as with `resample`."
            )


def _is_list(value: object) -> bool:
    return isinstance(value, list) or is_instance(value, "pandas", "Index")


def _columns_and_levels(frame: Frame) -> set[Hashable]:
    """Returns the names of a frame's columns, and of the levels of its index."""
    is_pandas = is_instance(frame, "pandas", "DataFrame")
    return {*column_names(frame), *(frame.index.names if is_pandas else ())}


def _refuse_unnamed_dates(frame: Frame, unused_names: list[Hashable]) -> None:
    """Raises if an unused column holds dates, which may contradict the order of the rows."""
    import pandas as pd

    for name, column in as_pandas(frame, unused_names)[unused_names].items():
        first_cells = pd.Index(column.dropna()[:100])
        if len(first_cells) and first_cells.dtype.kind not in "biuf" and is_time(first_cells):
            raise ValueError(f"The column {name!r} holds dates. Pass `time={name!r}`.")


def covariate_table(covariates: Any, time: Hashable, id: IdArgument) -> Table | None:
    """Returns `covariates` as a long table if it has times to join on, and otherwise None.

    `time` and `id` are the names that the times and ids have in the values.
    """
    if is_instance(covariates, "pandas", "Series"):
        covariates = covariates.to_frame()
    if is_instance(covariates, "xarray", "DataArray"):
        dims = set(covariates.dims)
        time, id = _if_available(time, dims), _if_available(id, dims)
        is_dated = time in covariates.indexes or any(
            index.dtype.kind not in "iuf" and is_time(index)
            for index in covariates.indexes.values()
        )
        if not is_dated:
            return None
        return long_tables.of_data_array(covariates, time, id, has_variables=True)
    if not is_frame(covariates):
        return None
    names = _columns_and_levels(covariates)
    time, id = _if_available(time, names), _if_available(id, names)
    is_pandas = is_instance(covariates, "pandas", "DataFrame")
    if time is None and not (is_pandas and (id is not None or is_time(covariates.index))):
        return None
    return long_tables.of_frame(covariates, time, id, value_names=[], covariate_names=None)


def _if_available(names: Any, available_names: set[Hashable]) -> Any:
    """Returns one name if it is available, or the available ones of a list, and otherwise None.

    Covariates may have only some of the id columns, as the weather has a region but no shop.
    """
    if isinstance(names, list):
        shared_names = [name for name in names if np.isscalar(name) and name in available_names]
        return shared_names or None
    return names if np.isscalar(names) and names in available_names else None


def _add_covariates_by_position(
    table: Table, covariates: Any
) -> tuple[Table, Float[np.ndarray, "#series horizon C"], list[Hashable]]:
    """Adds covariates that have no times to `table`, as further columns.

    Returns the wider table, the rows of covariates that are left for the future, and their names.
    """
    if is_instance(covariates, "pandas", "Series"):
        covariates = covariates.to_frame()
    if is_frame(covariates) and table.times.dtype.kind not in "iuf":
        raise ValueError(
            f"`covariates` is a frame without times, so it cannot be joined. Give it the column "
            f"or index {table.times.name or 'of times'!r}, or pass `.to_numpy()` to go by row."
        )
    names = column_names(covariates) if is_frame(covariates) else []
    if names:
        columns, classes = long_tables.read_covariates(as_pandas(covariates), names)
        covariates = np.stack(columns, 1)
        table = table._replace(classes=classes)
    array = as_numbers("`covariates`", covariates).astype(float)
    row_count, time_count = len(table.values), len(table.times)
    rows_per_series = row_count // table.num_series
    # In a rectangular table, every series has a row for every time, and its rows are adjacent.
    is_rectangular = (
        row_count == table.num_series * time_count
        and (np.diff(table.series.reshape(-1, time_count)) == 0).all()
    )
    if array.ndim == 2 and len(array) == row_count:
        past_rows, future_rows = array, array[None, :0]
    elif (
        array.ndim >= 2
        and array.shape[-2] >= rows_per_series
        and (is_rectangular or table.num_series == 1)
        and array.shape[:-2] in ((), table.batch_shape)
    ):
        by_series = np.broadcast_to(array, table.batch_shape + array.shape[-2:])
        by_series = by_series.reshape(table.num_series, *array.shape[-2:])
        past_rows, future_rows = np.split(by_series, [rows_per_series], 1)
        future_rows = future_rows[np.argsort(table.series[::rows_per_series])]  # sorted by id
    else:
        raise ValueError(
            f"An array of `covariates` must have shape (..., rows, C), with a row for each row of "
            f"the values and any more for the future, but has shape {array.shape}."
        )
    values_and_covariates = np.hstack([table.values, past_rows.reshape(row_count, -1)])
    return table._replace(values=values_and_covariates), future_rows, names


def _append_future_rows(
    grid: Grid,
    covariates: Float[np.ndarray, "series rows C"],
    future_rows: Float[np.ndarray, "series horizon C"],
) -> tuple[Grid, np.ndarray]:
    """Puts `future_rows` after the last time of the grid, and returns the grid and covariates."""
    horizon = future_rows.shape[1]
    row_counts = (grid.places < len(grid.times)).sum(1)
    covariates = np.pad(covariates, [(0, 0), (0, horizon), (0, 0)], constant_values=np.nan)
    series = np.arange(len(covariates))[:, None]
    covariates[series, row_counts[:, None] + np.arange(horizon)] = future_rows
    return _with_later_places(grid, horizon), covariates


def _steps_ahead(grid: Grid, covariates: Table) -> int:
    """Returns a bound on the number of steps after the grid's last time that have covariates."""
    step_times, covariate_times = comparable("`covariates`", grid.times, covariates.times)
    if grid.calendar is None:
        return 0
    count = int((covariate_times > step_times[-1]).sum())
    if covariate_times.inferred_type != "period":
        return count
    # One period may cover many steps, so the count doubles until it passes the last period.
    while count < max(len(step_times), _MOST_STEPS_AHEAD):
        next_time = grid.calendar.labels(len(step_times) + count + 1)[-1:]
        if np.greater(*comparable("`covariates`", next_time, covariates.times[-1:])):
            break
        count = 2 * count + 1
    return count


def _with_later_places(grid: Grid, count: int) -> Grid:
    """Extends the places and times of `grid` by `count` steps, but not its values."""
    times, last_places = grid.times, grid.places[:, -1:]
    if grid.calendar is None:
        last_places = np.maximum(last_places, len(times) - 1)
    else:
        later_times = grid.calendar.labels(len(times) + count)[len(times) :]
        times = times.append(later_times).rename(times.name)
        # The series that starts earliest needs the most rows to reach the last time.
        count = len(times) - 1 - int(last_places.min())
    places = np.hstack([grid.places, last_places + 1 + np.arange(max(count, 0))])
    return grid._replace(places=places, times=times)
