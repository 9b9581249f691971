"""Frames of any library as pandas frames, and the labels of any container's axes."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import narwhals as nw
import numpy as np

from .._util.labelled_arrays import LabelledArray

if TYPE_CHECKING:
    from pandas import DataFrame, Index, Series


def is_instance(value: object, library: str, kind: str) -> bool:
    """`isinstance`, for a library that is left unloaded unless the user has loaded it."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], kind))


def is_frame(value: object) -> bool:
    return nw.dependencies.is_into_dataframe(value)


def is_column(value: object) -> bool:
    """Whether it is a Series of pandas or polars, or an array of pyarrow."""
    return nw.dependencies.is_into_series(value) or is_instance(value, "pyarrow", "Array")


def as_pandas(frame: Any, columns: list[Any] | None = None) -> DataFrame:
    """`frame`, of which only `columns` are needed, if they are given."""
    import pandas as pd

    if isinstance(frame, pd.DataFrame):
        if not (odd := [i for i, dtype in enumerate(frame.dtypes) if _needs_conversion(dtype)]):
            return frame
        frame = frame.copy(deep=False)
        for i in odd:
            frame.isetitem(i, as_series(frame.iloc[:, i]).array)
        return frame
    table = nw.from_native(frame, eager_only=True)
    names = [name for name in table.columns if columns is None or name in columns]
    return pd.DataFrame({k: as_series(table.get_column(k).to_native()) for k in names}, copy=False)


def _needs_conversion(dtype: Any) -> bool:
    """pandas can neither index nor compare these."""
    return dtype == np.float16 or str(dtype).startswith(("dictionary<", "halffloat"))


def as_series(column: Any) -> Series:
    """A column of any library, with its zone, its nulls and all the digits of its integers."""
    import pandas as pd

    if isinstance(column, pd.Series):
        if not _needs_conversion(column.dtype):
            return column
        if not isinstance(column.dtype, pd.ArrowDtype):
            return column.astype(np.float32)
        values = _of_arrow(column.array.__arrow_array__())
        return pd.Series(values.array, column.index, name=column.name)
    if is_instance(column, "polars", "Series"):
        return _of_polars(nw.from_native(column, series_only=True))
    return _of_arrow(column)


def _of_arrow(column: Any) -> Series:
    import pyarrow as pa

    if pa.types.is_dictionary(column.type) and column.type.ordered:
        return column.to_pandas()
    if pa.types.is_dictionary(column.type):  # Its order is only that of its storage.
        values = _of_arrow(column.cast(value_type := column.type.value_type))
        return values.astype("category") if pa.types.is_integer(value_type) else values
    if pa.types.is_float16(column.type):
        column = column.cast(pa.float32())
    return column.to_pandas(integer_object_nulls=True, date_as_object=False)


def _of_polars(column: nw.Series) -> Series:
    """Not by `to_pandas`, for which polars needs pyarrow."""
    import pandas as pd

    if column.dtype.is_integer() and column.null_count():
        values = pd.arrays.IntegerArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy())
    elif (zone := getattr(column.dtype, "time_zone", None)) is not None:
        universal = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        values = pd.DatetimeIndex(universal.to_numpy(), tz="UTC").tz_convert(zone)
    elif isinstance(column.dtype, nw.Enum):
        values = pd.Categorical(column.to_numpy(), column.dtype.categories, ordered=True)
    else:
        values = column.to_numpy()
    return as_series(pd.Series(values, name=column.name or None, copy=False))


def column_names(frame: Any) -> list[Any]:
    is_pandas = is_instance(frame, "pandas", "DataFrame")
    return list((frame if is_pandas else nw.from_native(frame, eager_only=True)).columns)


def with_column(frame: Any, name: str, values: Any) -> Any:
    """A copy of a polars or pyarrow frame, with other values in one column."""
    own = nw.from_native(frame, eager_only=True)
    column = nw.new_series(name, np.asarray(values), backend=own.implementation)
    return own.with_columns(column).to_native()


def axis_labels(value: Any) -> list[Index | None]:
    """For each axis, its labels or None. The list is empty for a container that has no labels."""
    if isinstance(value, LabelledArray):
        return list(value.axes)
    if is_instance(value, "xarray", "DataArray"):
        return [value.indexes.get(dim) for dim in value.dims]
    if is_instance(value, "pandas", "Series") or is_instance(value, "pandas", "DataFrame"):
        return list(value.axes)
    if not is_frame(value):
        return []
    import pandas as pd

    return [None, pd.Index(column_names(value))]


def only_counts(labels: Index) -> bool:
    """Whether the labels are 0, 1, 2 and so on, which a frame has when it was given none."""
    return labels.dtype.kind in "iu" and np.array_equal(labels, np.arange(len(labels)))


def with_plain_dtype(labels: Any) -> Index:
    """An index without categorical, nullable or Arrow dtypes, or several levels."""
    import pandas as pd

    own = labels.to_index() if is_instance(labels, "xarray", "DataArray") else labels
    own = as_series(own) if is_column(own) else own
    index = pd.Index(own, tupleize_cols=False).to_flat_index()
    is_plain = isinstance(index.dtype, np.dtype | pd.DatetimeTZDtype | pd.PeriodDtype)
    return index if is_plain else pd.Index(index.tolist(), name=index.name, tupleize_cols=False)


def show(labels: Any, count: int = 6) -> str:
    """The first few labels, for an error."""
    items = [getattr(label, "item", lambda own=label: own)() for label in list(labels[:count])]
    return str(items) if len(labels) <= count else f"{str(items)[:-1]}, ...]"


def as_table(rows: dict[str, dict[str, float]]) -> DataFrame:
    import pandas as pd

    return pd.DataFrame.from_dict(rows, orient="index")


def frame_of(columns: dict[Any, Any]) -> DataFrame:
    import pandas as pd

    return pd.DataFrame(columns)
