"""Copies a user's container with other numbers in it, keeping its type and its labels.

The leak test uses this to perturb the data that a model can reach, whatever holds them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from .containers import as_numbers
from .frames import Frame, as_pandas, is_frame, is_instance, with_column
from .timeseries.record import TimeSeries

if TYPE_CHECKING:
    from pandas import DataFrame, Series
    from xarray import DataArray, Dataset

# `put(container, member)` returns a copy of the container, in which one member is replaced.
Put = Callable[[Any, Any], Any]


def is_array(data: Any) -> bool:
    """Returns True if `data` is treated as one array, and not as a container of several.

    A pandas frame of numbers is one array only if it has more columns than rows.
    """
    if isinstance(data, list | tuple):
        if not data:
            return False
        if all(type(item) is list and is_array(item) for item in data):
            return len(set(map(len, data))) == 1
        return all(isinstance(item, int | float | np.number) for item in data)
    if isinstance(data, np.ndarray):
        return data.dtype.names is None
    if is_instance(data, "pandas", "DataFrame"):
        return data.shape[1] > len(data) and numbers_in(data) is not None
    is_labelled = is_instance(data, "pandas", "Series") or is_instance(data, "xarray", "DataArray")
    is_column = is_instance(data, "polars", "Series")
    return is_labelled or is_column or isinstance(data, jax.Array)


def numbers_in(data: object) -> np.ndarray | None:
    """Returns a copy of `data` as floats, or None if it holds anything but numbers."""
    try:
        return np.array(as_numbers("data", data), float)
    except (TypeError, ValueError):
        return None


def with_numbers(data: Any, numbers: np.ndarray) -> Any:
    """Returns a container like `data` that holds `numbers`, in the same dtype if they fit it."""
    with np.errstate(invalid="ignore"):
        in_original_dtype = numbers.astype(as_numbers("data", data).dtype)
    if in_original_dtype.dtype.kind == "f" or np.array_equal(in_original_dtype, numbers):
        numbers = in_original_dtype
    if is_instance(data, "pandas", "Series"):
        return type(data)(numbers, data.index, name=data.name)
    if is_instance(data, "pandas", "DataFrame"):
        return type(data)(numbers, data.index, data.columns)
    if is_instance(data, "xarray", "DataArray"):
        return data.copy(data=numbers)
    if is_instance(data, "polars", "Series"):
        return type(data)(data.name, numbers)
    if isinstance(data, list | tuple):
        from_iterable = getattr(data, "_make", type(data))  # A named tuple has `_make`.
        return from_iterable(numbers.tolist())
    if isinstance(data, np.ma.MaskedArray):
        return np.ma.array(numbers, mask=data.mask)
    return jnp.asarray(numbers) if isinstance(data, jax.Array) else numbers


def columns_of(data: Any) -> list[tuple[Any, Put]] | None:
    """Returns each column of a table, or array of a `TimeSeries`, with a function to replace it.

    It returns None for any other object.
    """
    if isinstance(data, TimeSeries):
        fields = "values", "_covariate_rows"
        return [(getattr(data, field), partial(_with_field, field)) for field in fields]
    if is_instance(data, "pandas", "DataFrame"):
        columns = [column for _, column in data.items()]
        return [(column, partial(_with_column_at, i)) for i, column in enumerate(columns)]
    if is_instance(data, "xarray", "Dataset"):
        return [(array, partial(_with_variable, name)) for name, array in data.items()]
    if isinstance(data, np.ndarray):  # The fields of a record array are its columns.
        return [(data[name], partial(_with_record_field, name)) for name in data.dtype.names or ()]
    if is_frame(data):
        frame = as_pandas(data)
        return [(column, partial(_with_named_column, name)) for name, column in frame.items()]
    return None


def _with_field(field: str, data: TimeSeries, array: np.ndarray) -> TimeSeries:
    return data._with(**{field: array})


def _with_column_at(position: int, frame: DataFrame, column: Series) -> DataFrame:
    frame = frame.copy()
    frame.isetitem(position, column.to_numpy())
    return frame


def _with_record_field(name: str, records: np.ndarray, column: np.ndarray) -> np.ndarray:
    records = records.copy()
    records[name] = column
    return records


def _with_variable(name: Hashable, dataset: Dataset, array: DataArray) -> Dataset:
    return dataset.assign({name: array})


def _with_named_column(name: str, frame: Frame, column: Series) -> Frame:
    return with_column(frame, name, column)
