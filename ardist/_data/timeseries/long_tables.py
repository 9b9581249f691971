"""Converts a frame, an array or a `DataArray` to a long table: a row for each series and time."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from ..._util.arrays import Shape
from ..classes import Coded, read_column
from ..containers import as_numbers
from ..frames import Frame, as_pandas, as_series, column_names, is_column, show, with_plain_dtype
from ..ids import IdArgument, as_text, combine_id_columns, is_named_multiindex
from ..times import are_row_numbers, as_times, show_time, step_of_row_numbers

if TYPE_CHECKING:
    from pandas import DataFrame, Index, Series
    from xarray import DataArray


_MOST_SPELLINGS_COMPARED = 100
# Maps the name of each covariate that holds codes to the classes for which its codes stand.
Classes = Mapping[Hashable, tuple[str, ...]]


class Table(NamedTuple):
    """A long table. Row `i` holds `values[i]`, for `series[i]` at `times[time_codes[i]]`.

    Attributes:
        ids: The sorted names of the series, or None.
        batch_shape: The shape of the axes that count series, which is `()` for one series.
        series: The flat position of each row's series.
        times: The distinct times, sorted.
        time_codes: The position in `times` of each row's time.
        values: The numbers in each row: first the values, and then any covariates.
        columns: The names of the columns of `values`, or None.
        classes: The classes of each column that holds codes.
    """

    ids: Index | None
    batch_shape: Shape
    series: Int[np.ndarray, " rows"]
    times: Index
    time_codes: Int[np.ndarray, " rows"]
    values: Shaped[np.ndarray, "rows columns"]
    columns: list[Hashable] | None
    classes: Classes = MappingProxyType({})

    @property
    def num_series(self) -> int:
        return math.prod(self.batch_shape)

    def describe(self, row: int | np.integer) -> str:
        """Names the series and the time of a row, for an error message."""
        time = show_time(self.times[self.time_codes[row]])
        return f"{describe_series(self.ids, self.batch_shape, self.series[row])} at {time}"


def describe_series(ids: Index | None, batch_shape: Shape, position: int | np.integer) -> str:
    """Names the series at a flat position, by its id or else its index, for an error message."""
    if ids is not None:
        id_in_brackets = show(ids[position : position + 1])
        return f"the series {id_in_brackets[1:-1]}"
    if not batch_shape:
        return "the series"
    return f"the series {tuple(map(int, np.unravel_index(position, batch_shape)))}"


def _factorize(
    column: Series | Index, clean: Callable[[Index], Index]
) -> tuple[Int[np.ndarray, " rows"], Index]:
    """Returns a code for each cell, or -1 if it is empty or blank, and the sorted labels.

    `clean` is applied only to the distinct labels, and may make some of them equal.
    """
    import pandas as pd

    raw_codes, raw_labels = pd.factorize(column)
    raw_labels = with_plain_dtype(raw_labels)
    is_blank = np.zeros(len(raw_labels), bool)
    if raw_labels.dtype.kind == "O":
        is_blank[:] = [isinstance(label, str) and not label.strip() for label in raw_labels]
    clean_codes, labels = pd.factorize(clean(raw_labels[~is_blank]), sort=True)
    code_map = np.full(len(raw_labels) + 1, -1)  # The last entry is for the raw code -1.
    code_map[:-1][~is_blank] = clean_codes
    return code_map[raw_codes], labels


def _clean_ids(labels: Index) -> Index:
    """Strips spaces from text, and undoes the change to floats that an empty row causes."""
    if labels.inferred_type == "string":
        return labels.str.replace("\0", " ").str.strip()  # Fixed-width exports pad with NUL.
    if labels.inferred_type.startswith("mixed"):
        examples = list({type(label): label for label in labels}.values())
        if len(examples) > 1:
            raise TypeError(f"The ids must be of one kind, but include {examples}.")
    if labels.dtype.kind != "f" or (labels % 1).any():
        return labels
    if (is_rounded := np.spacing(np.abs(labels.to_numpy())) > 1).any():
        raise ValueError(
            f"The id {labels[is_rounded][0]:.0f} is a {labels.dtype}, which cannot tell it from "
            'its neighbours. Read the ids as integers or as text, as with `dtype={"id": "Int64"}`.'
        )
    return labels.astype(np.int64)


def _refuse_two_spellings(
    ids: Index, series: Int[np.ndarray, " rows"], time_codes: Int[np.ndarray, " rows"]
) -> None:
    """Raises if two ids differ only in case, in Unicode form or in final dots.

    Such ids are accepted if they have a time in common, which proves that they are two series.
    """
    if not is_named_multiindex(ids) and ids.inferred_type != "string":
        return
    texts = as_text(ids) if is_named_multiindex(ids) else ids
    texts = texts.str.normalize("NFKC").str.casefold().str.replace(r"\.+(/|$)", r"\1", regex=True)
    for second in np.flatnonzero(texts.duplicated())[:_MOST_SPELLINGS_COMPARED]:
        first = (texts == texts[second]).argmax()
        if not np.intersect1d(time_codes[series == first], time_codes[series == second]).size:
            raise ValueError(
                f"The ids {ids[first]!a} and {ids[second]!a} may be two spellings of one series. "
                "If they are one series, spell them the same. Otherwise rename one."
            )


def _factorize_times(name: str, column: Series | Index) -> tuple[Int[np.ndarray, " rows"], Index]:
    import pandas as pd

    if isinstance(column, pd.DatetimeIndex) and column.freq and column.is_monotonic_increasing:
        return np.arange(len(column)), column  # This keeps its `freq`, which may know of holidays.
    return _factorize(column, lambda labels: as_times(name, labels) if len(labels) else labels)


def require_columns(argument: str, names: list[Hashable], available_names: list[Hashable]) -> None:
    """Raises unless each of the `names`, which `argument` gave, is available exactly once."""
    for name in names:
        if (count := available_names.count(name)) != 1:
            problem = "is not among" if count == 0 else f"is {count} times among"
            raise ValueError(
                f"`{argument}` names {name!r}, which {problem} {show(available_names, 12)}."
            )


def id_columns(id: IdArgument) -> list[Hashable]:
    """Returns the names that `id=` gives, as a list."""
    if id is None:
        return []
    return id if isinstance(id, list) else [id]


def _factorize_ids(
    id: IdArgument, columns: list[Series | Index]
) -> tuple[Int[np.ndarray, " rows"], Index]:
    """Returns the series of each row and the sorted ids, which are a `MultiIndex` for a list."""
    codes_and_labels = [_factorize(column, _clean_ids) for column in columns]
    if isinstance(id, list):
        return combine_id_columns(dict(zip(id, codes_and_labels)))
    series, ids = codes_and_labels[0]
    return series, ids.rename(id)


def read_covariates(
    frame: DataFrame, names: list[Hashable]
) -> tuple[list[Float[np.ndarray, " rows"]], Classes]:
    """Returns the named columns as numbers or codes, and the classes of those that are codes."""
    columns = [read_column(f"The column {name!r}", frame[name]) for name in names]
    classes = {
        name: column.classes for name, column in zip(names, columns) if column.classes is not None
    }
    return [column.numbers for column in columns], classes


def coded_columns(
    rows: Float[np.ndarray, "... columns"], names: list[Hashable], classes: Classes
) -> list[tuple[Hashable, Coded]]:
    """Splits `rows` into named columns, each with its classes if it holds codes."""
    return [(name, Coded(rows[..., i], classes.get(name))) for i, name in enumerate(names)]


def of_frame(
    frame: Frame,
    time: Hashable,
    id: IdArgument,
    value_names: list[Hashable] | None,
    covariate_names: list[Hashable] | None,
) -> Table:
    """Reads a long frame. The table has the columns of values, and then those of covariates.

    `time` and `id` name columns or levels of the index. Without `time`, the index holds the times.
    If either list of names is None, it stands for all the remaining columns.
    """
    import pandas as pd

    names = column_names(frame)
    levels = []
    if isinstance(frame, pd.DataFrame):
        levels = [name for name in frame.index.names if name is not None and name not in names]
    id_names = id_columns(id)
    require_columns("time", [] if time is None else [time], names + levels)
    require_columns("id", id_names, names + levels)
    if id is not None and (not id_names or len({time, *id_names}) != len(id_names) + 1):
        raise ValueError(
            f"`id` must name columns, each once, and not the column of `time`, but got {id}."
        )
    used_names = (time, *id_names, *(value_names or ()), *(covariate_names or ()))
    remaining_names = [name for name in names if name not in used_names]
    if value_names is None:
        value_names = remaining_names
    if covariate_names is None:
        covariate_names = remaining_names
    require_columns("value", value_names, names)
    require_columns(
        "covariates", covariate_names, [name for name in names if name not in value_names]
    )
    frame = as_pandas(frame, [time, *id_names, *value_names, *covariate_names])

    def column_or_level(name: Hashable) -> Series | Index:
        return frame[name] if name in names else frame.index.get_level_values(name)

    id_levels = [name for name in id_names if name in levels]
    index_has_only_ids = len(id_levels) == frame.index.nlevels
    index = frame.index if index_has_only_ids else frame.index.droplevel(id_levels)
    index_has_no_times = index.nlevels > 1 or (id is not None and are_row_numbers(index))
    if time is None and (index_has_no_times or index_has_only_ids):
        raise ValueError(f"A panel needs both `time=` and `id=`, from {show(names + levels, 12)}.")
    if time is None:
        if are_row_numbers(index) and step_of_row_numbers(index) is None:
            index = pd.RangeIndex(len(index))
        time_codes, times = _factorize_times("The index", index)
        times = times.rename(index.name)
    else:
        time_codes, times = _factorize_times(f"The column {time!r}", column_or_level(time))
        times = times.rename(time)
    series, ids = np.zeros(len(frame), int), None
    if id is not None:
        series, ids = _factorize_ids(id, [column_or_level(name) for name in id_names])

    covariate_columns, classes = read_covariates(frame, covariate_names)
    value_columns = [as_numbers(f"The column {name!r}", frame[name]) for name in value_names]
    columns = value_columns + covariate_columns
    values = np.stack(columns, 1) if columns else np.zeros((len(frame), 0))
    # A row without a time or an id is dropped, but only if it is empty.
    if (is_unplaced := (time_codes < 0) | (series < 0)).any():
        if (would_lose_data := is_unplaced & ~np.isnan(values).all(1)).any():
            row = would_lose_data.argmax()
            raise ValueError(
                f"Row {row} holds {show(values[row])}, but has no "
                f"{'time' if time_codes[row] < 0 else 'id'}. Fill that in, or drop the row."
            )
        is_placed = ~is_unplaced
        series, time_codes, values = series[is_placed], time_codes[is_placed], values[is_placed]
    if not len(values):
        raise ValueError("The frame has no rows with values.")
    if ids is not None:
        _refuse_two_spellings(ids, series, time_codes)
    return Table(
        ids=ids,
        batch_shape=() if ids is None else (len(ids),),
        series=series,
        times=times,
        time_codes=time_codes,
        values=values,
        columns=value_names + covariate_names,
        classes=classes,
    )


def of_array(
    values: Shaped[np.ndarray, "*batch steps columns"],
    time: Any,
    ids: Any,
    columns: list[Hashable] | None,
) -> Table:
    """Reads an array. `time` and `ids` are None or the labels themselves, in any container."""
    import pandas as pd

    batch_shape, steps = values.shape[:-2], values.shape[-2]
    if not values.size:
        raise ValueError(f"`values` is empty: it has shape {values.shape[:-1]}.")
    time = with_plain_dtype(
        pd.RangeIndex(steps) if time is None else _as_labels("time", time, (steps,))
    )
    time_codes, times = _factorize_times("`time`", time)
    series = np.arange(math.prod(batch_shape))
    if is_named_multiindex(ids):
        id_frame = _as_labels("id", ids, batch_shape).to_frame(index=False)
        series, ids = _factorize_ids(list(ids.names), [column for _, column in id_frame.items()])
    elif ids is not None:
        id_labels = with_plain_dtype(_as_labels("id", ids, batch_shape))
        series, ids = _factorize(id_labels, _clean_ids)
        ids = ids.rename(id_labels.name)
    if min(time_codes.min(), series.min()) < 0:
        argument = "time" if time_codes.min() < 0 else "id"
        raise ValueError(f"`{argument}` has a label that is missing.")
    return Table(
        ids=ids,
        batch_shape=batch_shape,
        series=series.repeat(steps),
        times=times.rename(time.name),
        time_codes=np.tile(time_codes, len(series)),
        values=values.reshape(-1, values.shape[-1]),
        columns=columns,
    )


def _as_labels(name: str, labels: Any, shape: Shape) -> Any:
    """Checks that `labels` is flat and has `shape`, and returns a Series, an index or an array."""
    import pandas as pd

    if np.shape(labels) != shape or len(shape) != 1:
        raise ValueError(
            f"For an array, `{name}` must be one flat list of labels, of shape {shape}, but got "
            f"{labels!r:.60}."
        )
    if is_column(labels):
        return as_series(labels)
    if isinstance(labels, pd.Index):
        return labels
    return pd.Index(labels) if isinstance(labels, list) else np.asarray(labels)


def of_data_array(array: DataArray, time: Hashable, id: IdArgument, has_variables: bool) -> Table:
    """Reads a `DataArray` that has a dim of times, and may have one of ids and one of variables.

    `time` and `id` name dims, or are None. Without `id`, the first other dim holds the ids, unless
    it is the only one and the caller says that the array `has_variables`.
    """
    if isinstance(id, list):
        require_columns("id", id, list(array.dims))
        array = array.stack({str(id): id})
        id = str(id)
    dims = list(array.dims)
    for argument, dim in {"time": time, "id": id}.items():
        require_columns(argument, [] if dim is None else [dim], dims)
    if time is None:
        time = _default_time_dim(array, id)
    other_dims = [dim for dim in dims if dim not in (time, id)]
    if id is None and len(other_dims) > (1 if has_variables else 0):
        id = other_dims.pop(0)
    if len(other_dims) > 1:
        raise ValueError(f"A DataArray may have dims of time, ids and variables, but has {dims}.")
    id_dims = [] if id is None else [id]
    values = as_numbers("The DataArray", array.transpose(*id_dims, time, *other_dims))
    if other_dims:
        columns = list(array[other_dims[0]].values.tolist())
    else:
        values, columns = values[..., None], None
    ids = None if id is None else array[id].to_index()
    return of_array(values, array[time].to_index(), ids, columns)


def _default_time_dim(array: DataArray, id_dim: Hashable) -> Hashable:
    """Returns the first dim of dates, or else the dim named "time", or else the last free dim."""
    for name, index in array.indexes.items():
        if index.inferred_type.startswith(("date", "period")):
            return name
    if "time" in array.dims:
        return "time"
    return [dim for dim in array.dims if dim != id_dim][-1]
