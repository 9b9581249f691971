"""Converts the frames of any library to pandas, and reads the labels of any container's axes."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, TypeAlias

import narwhals as nw
import numpy as np
from numpy.typing import ArrayLike

from .._util.labelled_arrays import LabelledArray

if TYPE_CHECKING:
    from pandas import DataFrame, Index, Series
    from pyarrow import Array as ArrowArray
    from pyarrow import ChunkedArray

Frame: TypeAlias = Any  # a frame of pandas, polars or pyarrow, which share no base class


def is_instance(value: object, library: str, class_name: str) -> bool:
    """Tests `isinstance` against a library's class, without importing that library."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], class_name))


def is_frame(value: object) -> bool:
    return nw.dependencies.is_into_dataframe(value)


def is_column(value: object) -> bool:
    """Returns True for a Series of pandas or polars, and for an array of pyarrow."""
    return nw.dependencies.is_into_series(value) or is_instance(value, "pyarrow", "Array")


def as_pandas(frame: Frame, needed_columns: list[Hashable] | None = None) -> DataFrame:
    """Converts a frame to pandas. If `needed_columns` is given, the others may be left out."""
    import pandas as pd

    if isinstance(frame, pd.DataFrame):
        positions = [i for i, dtype in enumerate(frame.dtypes) if _needs_conversion(dtype)]
        if not positions:
            return frame
        frame = frame.copy(deep=False)
        for i in positions:
            frame.isetitem(i, as_series(frame.iloc[:, i]).array)
        return frame
    table = nw.from_native(frame, eager_only=True)
    names = [name for name in table.columns if needed_columns is None or name in needed_columns]
    columns = {name: as_series(table.get_column(name).to_native()) for name in names}
    return pd.DataFrame(columns, copy=False)


def _needs_conversion(dtype: object) -> bool:
    """Returns True for float16 and Arrow dictionaries, which pandas cannot index or compare."""
    return dtype == np.float16 or str(dtype).startswith(("dictionary<", "halffloat"))


def as_series(column: Any) -> Series:
    """Converts a column of any library to pandas, keeping its zone, nulls and exact integers."""
    import pandas as pd

    if isinstance(column, pd.Series):
        if not _needs_conversion(column.dtype):
            return column
        if not isinstance(column.dtype, pd.ArrowDtype):
            return column.astype(np.float32)
        values = _from_arrow(column.array.__arrow_array__())
        return pd.Series(values.array, column.index, name=column.name)
    if is_instance(column, "polars", "Series"):
        return _from_polars(nw.from_native(column, series_only=True))
    return _from_arrow(column)


def _from_arrow(column: ArrowArray | ChunkedArray) -> Series:
    import pyarrow as pa

    if pa.types.is_dictionary(column.type) and column.type.ordered:
        return column.to_pandas()
    if pa.types.is_dictionary(column.type):  # It is unordered, so its order of labels is dropped.
        value_type = column.type.value_type
        values = _from_arrow(column.cast(value_type))
        return values.astype("category") if pa.types.is_integer(value_type) else values
    if pa.types.is_float16(column.type):
        column = column.cast(pa.float32())
    return column.to_pandas(integer_object_nulls=True, date_as_object=False)


def _from_polars(column: nw.Series) -> Series:
    """Converts a polars column without `to_pandas`, for which polars needs pyarrow."""
    import pandas as pd

    if column.dtype.is_integer() and column.null_count():
        values = pd.arrays.IntegerArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy())
    elif (zone := getattr(column.dtype, "time_zone", None)) is not None:
        utc_times = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        values = pd.DatetimeIndex(utc_times.to_numpy(), tz="UTC").tz_convert(zone)
    elif isinstance(column.dtype, nw.Enum):
        values = pd.Categorical(column.to_numpy(), column.dtype.categories, ordered=True)
    else:
        values = column.to_numpy()
    return as_series(pd.Series(values, name=column.name or None, copy=False))


def column_names(frame: Frame) -> list[Hashable]:
    if is_instance(frame, "pandas", "DataFrame"):
        return list(frame.columns)
    return list(nw.from_native(frame, eager_only=True).columns)


def with_column(frame: Frame, name: str, values: ArrayLike) -> Frame:
    """Returns a copy of a polars or pyarrow frame that has `values` in the column `name`."""
    table = nw.from_native(frame, eager_only=True)
    column = nw.new_series(name, np.asarray(values), backend=table.implementation)
    return table.with_columns(column).to_native()


def axis_labels(value: Any) -> list[Index | None]:
    """Returns the labels of each axis or None, or an empty list for an unlabelled container."""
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


def is_range_from_zero(labels: Index) -> bool:
    """Returns True if the labels are 0, 1, 2 and so on, as a frame's default labels are."""
    return labels.dtype.kind in "iu" and np.array_equal(labels, np.arange(len(labels)))


def with_plain_dtype(labels: Any) -> Index:
    """Converts labels to an index of one level, without a categorical, nullable or Arrow dtype."""
    import pandas as pd

    if is_instance(labels, "xarray", "DataArray"):
        labels = labels.to_index()
    if is_column(labels):
        labels = as_series(labels)
    index = pd.Index(labels, tupleize_cols=False).to_flat_index()
    is_plain = isinstance(index.dtype, np.dtype | pd.DatetimeTZDtype | pd.PeriodDtype)
    return index if is_plain else pd.Index(index.tolist(), name=index.name, tupleize_cols=False)


def show(labels: Any, count: int = 6) -> str:
    """Formats the first `count` labels as a list, for an error message."""
    # `item` turns NumPy's scalars into Python's, which print without their type.
    items = [label.item() if hasattr(label, "item") else label for label in labels[:count]]
    return str(items) if len(labels) <= count else f"{str(items)[:-1]}, ...]"


def as_table(rows: dict[str, dict[str, float]]) -> DataFrame:
    """Builds a pandas frame from its rows, for packages that may not import pandas."""
    import pandas as pd

    return pd.DataFrame.from_dict(rows, orient="index")


def frame_of(columns: dict[Any, Any]) -> DataFrame:
    """Builds a pandas frame from its columns, for packages that may not import pandas."""
    import pandas as pd

    return pd.DataFrame(columns)
