"""Any container of series as a long table, with one row for each series and time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from ..._util.arrays import Shape
from ..classes import Coded, read_column
from ..containers import as_numbers
from ..frames import as_pandas, as_series, column_names, is_column, show, with_plain_dtype
from ..ids import as_text, combined, has_columns
from ..times import as_times, numbers_rows, show_time, step_of_row_numbers

if TYPE_CHECKING:
    from pandas import Index


_MOST_COMPARED = 100
Classes = Mapping[Any, tuple[str, ...]]  # by name, for each covariate whose numbers are codes


class Table(NamedTuple):
    """Row `i` holds `values[i]`, of the series `series[i]` at the time `times[when[i]]`."""

    ids: Index | None  # sorted
    batch_shape: Shape
    series: Int[np.ndarray, " rows"]
    times: Index  # sorted and distinct
    when: Int[np.ndarray, " rows"]
    values: Shaped[np.ndarray, "rows columns"]
    columns: list[Any] | None
    classes: Classes = MappingProxyType({})

    @property
    def num_series(self) -> int:
        return math.prod(self.batch_shape)

    def describe(self, row: Any) -> str:
        time = show_time(self.times[self.when[row]])
        return f"{describe_series(self.ids, self.batch_shape, self.series[row])} at {time}"


def describe_series(ids: Index | None, batch_shape: Shape, flat: Any) -> str:
    if ids is not None:
        return f"the series {show(ids[flat : flat + 1])[1:-1]}"
    index = tuple(map(int, np.unravel_index(flat, batch_shape))) if batch_shape else ""
    return f"the series {index}".strip()


def _encode(column: Any, clean: Any) -> tuple[Int[np.ndarray, " rows"], Index]:
    """Codes, with -1 where a cell is empty, and their sorted labels. Each label is cleaned once."""
    import pandas as pd

    codes, distinct = pd.factorize(column)
    labels = with_plain_dtype(distinct)
    is_blank = np.array(
        [isinstance(x, str) and not x.strip() for x in labels]
        if labels.dtype.kind == "O"
        else np.zeros(len(labels)),
        bool,
    )
    merged = np.full(len(labels) + 1, -1)  # The last entry is for the code -1.
    merged[:-1][~is_blank], labels = pd.factorize(clean(labels[~is_blank]), sort=True)
    return merged[codes], labels


def _as_ids(labels: Index) -> Index:
    """Ids do not differ by spaces round them, or by being floats for the sake of an empty row."""
    if labels.inferred_type == "string":
        return labels.str.replace("\0", " ").str.strip()  # Exports of fixed width pad with NUL.
    if labels.inferred_type.startswith("mixed") and len(kinds := {type(x): x for x in labels}) > 1:
        raise TypeError(f"The ids must be of one kind, but include {list(kinds.values())}.")
    if labels.dtype.kind != "f" or (labels % 1).any():
        return labels
    if (is_rounded := np.spacing(np.abs(labels.to_numpy())) > 1).any():
        raise ValueError(
            f"The id {labels[is_rounded][0]:.0f} is a {labels.dtype}, which cannot tell it from "
            'its neighbours. Read the ids as integers or as text, as with `dtype={"id": "Int64"}`.'
        )
    return labels.astype(np.int64)


def _refuse_two_spellings(ids: Index, series: np.ndarray, when: np.ndarray) -> None:
    """Ids that look alike are different series for certain only if they have a time in common."""
    if not has_columns(ids) and ids.inferred_type != "string":
        return
    plain = as_text(ids) if has_columns(ids) else ids
    plain = plain.str.normalize("NFKC").str.casefold().str.replace(r"\.+(/|$)", r"\1", regex=True)
    for later in np.flatnonzero(plain.duplicated())[:_MOST_COMPARED]:
        earlier = (plain == plain[later]).argmax()
        if not np.intersect1d(when[series == earlier], when[series == later]).size:
            raise ValueError(
                f"The ids {ids[earlier]!a} and {ids[later]!a} may be two spellings of one series. "
                "If they are one series, spell them the same. Otherwise rename one."
            )


def _encode_times(name: str, column: Any) -> tuple[Int[np.ndarray, " rows"], Index]:
    import pandas as pd

    if isinstance(column, pd.DatetimeIndex) and column.freq and column.is_monotonic_increasing:
        return np.arange(len(column)), column  # Its `freq` may know of holidays.
    return _encode(column, lambda labels: as_times(name, labels) if len(labels) else labels)


def require(name: str, wanted: list[Any], available: list[Any]) -> None:
    for column in wanted:
        if (count := available.count(column)) != 1:
            found = "is not among" if count == 0 else f"is {count} times among"
            raise ValueError(f"`{name}` names {column!r}, which {found} {show(available, 12)}.")


def id_columns(id: Any) -> list[Any]:
    return [] if id is None else id if isinstance(id, list) else [id]


def _encode_ids(id: Any, columns: list[Any]) -> tuple[Int[np.ndarray, " rows"], Index]:
    encoded = [_encode(column, _as_ids) for column in columns]
    if isinstance(id, list):
        return combined(dict(zip(id, encoded)))
    return encoded[0][0], encoded[0][1].rename(id)


def read_covariates(frame: Any, names: list[Any]) -> tuple[list[np.ndarray], Classes]:
    columns = [read_column(f"The column {k!r}", frame[k]) for k in names]
    classes = {k: own.classes for k, own in zip(names, columns) if own.classes is not None}
    return [column.numbers for column in columns], classes


def coded_columns(rows: np.ndarray, names: list[Any], classes: Classes) -> list[tuple[Any, Coded]]:
    return [(k, Coded(rows[..., i], classes.get(k))) for i, k in enumerate(names)]


def of_frame(frame: Any, time: Any, id: Any, value: list | None, covariates: list | None) -> Table:
    """Its columns are those of `value` and then of `covariates`. None stands for all the rest."""
    import pandas as pd

    is_pandas, names = isinstance(frame, pd.DataFrame), column_names(frame)
    levels = [k for k in frame.index.names if k is not None and k not in names] if is_pandas else []
    require("time", [] if time is None else [time], names + levels)
    require("id", id_names := id_columns(id), names + levels)
    if id is not None and len({time, *id_names}) != max(len(id_names), 1) + 1:
        raise ValueError(f"`id` must name columns, each once and none as `time`, but got {id}.")
    rest = [k for k in names if k not in (time, *id_names, *(value or ()), *(covariates or ()))]
    value, covariates = (rest if own is None else own for own in (value, covariates))
    require("value", value, names)
    require("covariates", covariates, [k for k in names if k not in value])
    frame = as_pandas(frame, [time, *id_names, *value, *covariates])

    def keys(name: Any) -> Any:
        return frame[name] if name in names else frame.index.get_level_values(name)

    id_levels = [k for k in id_names if k in levels]
    is_all_ids = len(id_levels) == frame.index.nlevels
    index = frame.index if is_all_ids else frame.index.droplevel(id_levels)
    has_no_times = index.nlevels > 1 or (id is not None and numbers_rows(index))
    if time is None and (has_no_times or is_all_ids):
        raise ValueError(f"A panel needs both `time=` and `id=`, from {show(names + levels, 12)}.")
    if time is None and numbers_rows(index) and step_of_row_numbers(index) is None:
        index = pd.RangeIndex(len(index))
    title = "The index" if time is None else f"The column {time!r}"
    when, times = _encode_times(title, index if time is None else keys(time))
    series, ids = np.zeros(len(frame), int), None
    if id is not None:
        series, ids = _encode_ids(id, list(map(keys, id_names)))
    columns, classes = read_covariates(frame, covariates)
    columns = [as_numbers(f"The column {k!r}", frame[k]) for k in value] + columns
    values = np.stack(columns, 1) if columns else np.zeros((len(frame), 0))
    if (is_unplaced := (when < 0) | (series < 0)).any():
        if (is_lost := is_unplaced & ~np.isnan(values).all(1)).any():
            row = is_lost.argmax()
            raise ValueError(
                f"Row {row} holds {show(values[row])}, but has no "
                f"{'time' if when[row] < 0 else 'id'}. Fill that in, or drop the row."
            )
        series, when, values = (x[~is_unplaced] for x in (series, when, values))
    if not len(values):
        raise ValueError("The frame has no rows with values.")
    if ids is not None:
        _refuse_two_spellings(ids, series, when)
    batch = () if ids is None else (len(ids),)
    return Table(
        ids,
        batch,
        series,
        times.rename(index.name if time is None else time),
        when,
        values,
        value + covariates,
        classes,
    )


def of_array(
    values: Shaped[np.ndarray, "*batch steps columns"], time: Any, ids: Any, columns: list | None
) -> Table:
    """`time` and `ids` are the labels themselves."""
    import pandas as pd

    batch, steps = values.shape[:-2], values.shape[-2]
    if not values.size:
        raise ValueError(f"`values` is empty: it has shape {values.shape[:-1]}.")
    time = with_plain_dtype(
        pd.RangeIndex(steps) if time is None else _as_labels("time", time, (steps,))
    )
    when, times = _encode_times("`time`", time)
    series = np.arange(math.prod(batch))
    if has_columns(ids):
        columns_of_ids = _as_labels("id", ids, batch).to_frame(index=False)
        series, ids = _encode_ids(list(ids.names), [x for _, x in columns_of_ids.items()])
    elif ids is not None:
        given = with_plain_dtype(_as_labels("id", ids, batch))
        series, ids = _encode(given, _as_ids)
        ids = ids.rename(given.name)
    if min(when.min(), series.min()) < 0:
        raise ValueError(f"`{'time' if when.min() < 0 else 'id'}` has a label that is missing.")
    rows = series.repeat(steps), times.rename(time.name), np.tile(when, len(series))
    return Table(ids, batch, *rows, values.reshape(-1, values.shape[-1]), columns)


def _as_labels(name: str, labels: Any, shape: Shape) -> Any:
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


def of_data_array(array: Any, time: Any, id: Any, has_variables: bool) -> Table:
    """Unless they are named, time is the dim of dates or else the last, and ids are the next."""
    if isinstance(id, list):
        require("id", id, list(array.dims))
        array, id = array.stack({str(id): id}), str(id)
    dims = list(array.dims)
    for name, dim in {"time": time, "id": id}.items():
        require(name, [] if dim is None else [dim], dims)
    if time is None:
        dated = [
            k
            for k, index in array.indexes.items()
            if index.inferred_type.startswith(("date", "period"))
        ]
        time = (dated or ["time"] * ("time" in dims) or [k for k in dims[::-1] if k != id])[0]
    others = [dim for dim in dims if dim not in (time, id)]
    if id is None and len(others) > has_variables:
        id = others.pop(0)
    if len(others) > 1:
        raise ValueError(f"A DataArray may have dims of time, ids and variables, but has {dims}.")
    ordered = array.transpose(*[id] * (id is not None), time, *others)
    values = as_numbers("The DataArray", ordered)
    columns = list(array[others[0]].values.tolist()) if others else None
    ids = None if id is None else array[id].to_index()
    return of_array(values if others else values[..., None], array[time].to_index(), ids, columns)
