"""Frames of any library as pandas frames, and the labels of any container's axes."""

import sys
from typing import TYPE_CHECKING, Any

import narwhals as nw
import numpy as np

from .._util.labelled_arrays import LabelledArray

if TYPE_CHECKING:
    from pandas import DataFrame, Index


def is_instance(value: object, library: str, kind: str) -> bool:
    """`isinstance`, for a library that is left unloaded unless the user has loaded it."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], kind))


def is_frame(value: object) -> bool:
    return nw.dependencies.is_into_dataframe(value)


def as_pandas(frame: Any, columns: list[Any] | None = None) -> "DataFrame":
    """`frame`, of which only `columns` are needed, if they are given."""
    import pandas as pd

    if isinstance(frame, pd.DataFrame):
        return frame

    def convert(column: nw.Series) -> Any:
        if column.dtype == nw.Categorical:  # pyarrow would give each null some other label.
            return np.where(column.is_null().to_numpy(), np.array(None), column.to_numpy())
        if (zone := getattr(column.dtype, "time_zone", None)) is None:
            return column.to_numpy()
        universal = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return pd.DatetimeIndex(universal.to_numpy(), tz="UTC").tz_convert(zone)

    # Not `to_pandas`, for which polars needs pyarrow.
    own = nw.from_native(frame, eager_only=True)
    names = [name for name in own.columns if columns is None or name in columns]
    return pd.DataFrame({name: convert(own.get_column(name)) for name in names}, copy=False)


def column_names(frame: Any) -> list[Any]:
    is_pandas = is_instance(frame, "pandas", "DataFrame")
    return list((frame if is_pandas else nw.from_native(frame, eager_only=True)).columns)


def with_column(frame: Any, name: str, values: Any) -> Any:
    """A copy of a polars or pyarrow frame, with other values in one column."""
    own = nw.from_native(frame, eager_only=True)
    column = nw.new_series(name, np.asarray(values), backend=own.implementation)
    return own.with_columns(column).to_native()


def axis_labels(value: Any) -> list["Index | None"]:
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


def only_counts(labels: "Index") -> bool:
    """Whether the labels are 0, 1, 2 and so on, which a frame has when it was given none."""
    return labels.dtype.kind in "iu" and np.array_equal(labels, np.arange(len(labels)))


def with_plain_dtype(labels: Any) -> "Index":
    """An index without categorical, nullable or Arrow dtypes, or several levels."""
    import pandas as pd

    own = labels.to_index() if is_instance(labels, "xarray", "DataArray") else labels
    index = pd.Index(own, tupleize_cols=False).to_flat_index()
    is_plain = isinstance(index.dtype, np.dtype | pd.DatetimeTZDtype | pd.PeriodDtype)
    return index if is_plain else pd.Index(index.tolist(), name=index.name, tupleize_cols=False)


def show(labels: Any, count: int = 6) -> str:
    """The first few labels, for an error."""
    items = [getattr(label, "item", lambda own=label: own)() for label in list(labels[:count])]
    return str(items) if len(labels) <= count else f"{str(items)[:-1]}, ...]"


def as_table(rows: dict[str, dict[str, float]]) -> "DataFrame":
    import pandas as pd

    return pd.DataFrame.from_dict(rows, orient="index")
