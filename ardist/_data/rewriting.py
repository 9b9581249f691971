"""Changes the numbers in a user's container, and keeps its kind and its labels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .containers import as_numbers
from .frames import as_pandas, is_frame, is_instance, with_column
from .timeseries.record import TimeSeries

Put = Callable[[Any, Any], Any]  # gives a container with another member in one place


def is_array(data: Any) -> bool:
    """Whether it holds only numbers, as one array. A tall frame is a table of columns."""
    if isinstance(data, list | tuple):
        is_nested = bool(data) and all(type(item) is list and is_array(item) for item in data)
        if is_nested:
            return len(set(map(len, data))) == 1
        return bool(data) and all(isinstance(item, int | float | np.number) for item in data)
    if isinstance(data, np.ndarray):
        return data.dtype.names is None
    if is_instance(data, "pandas", "DataFrame"):
        return data.shape[1] > len(data) and numbers_in(data) is not None
    is_labelled = is_instance(data, "pandas", "Series") or is_instance(data, "xarray", "DataArray")
    is_column = is_instance(data, "polars", "Series")
    return is_labelled or is_column or isinstance(data, jax.Array)


def numbers_in(data: Any) -> np.ndarray | None:
    try:
        return np.array(as_numbers("data", data), float)
    except (TypeError, ValueError):  # It holds no numbers, or not only those.
        return None


def with_numbers(data: Any, numbers: np.ndarray) -> Any:
    """An array like `data`, with these numbers. It keeps its dtype if that can hold them."""
    with np.errstate(invalid="ignore"):
        typed = numbers.astype(as_numbers("data", data).dtype)
    if typed.dtype.kind == "f" or np.array_equal(typed, numbers):
        numbers = typed
    if is_instance(data, "pandas", "Series"):
        return type(data)(numbers, data.index, name=data.name)
    if is_instance(data, "pandas", "DataFrame"):
        return type(data)(numbers, data.index, data.columns)
    if is_instance(data, "xarray", "DataArray"):
        return data.copy(data=numbers)
    if is_instance(data, "polars", "Series"):
        return type(data)(data.name, numbers)
    if isinstance(data, list | tuple):
        return getattr(data, "_make", type(data))(numbers.tolist())
    if isinstance(data, np.ma.MaskedArray):
        return np.ma.array(numbers, mask=data.mask)
    return jnp.asarray(numbers) if isinstance(data, jax.Array) else numbers


def columns_of(data: Any) -> list[tuple[Any, Put]] | None:
    """A table's columns, or a `TimeSeries`' arrays. None for any other object."""
    if isinstance(data, TimeSeries):
        return [(getattr(data, k), partial(_with_field, k)) for k in ("values", "_covariate_rows")]
    if is_instance(data, "pandas", "DataFrame"):
        return [(x, partial(_with_column_at, i)) for i, (_, x) in enumerate(data.items())]
    if is_instance(data, "xarray", "Dataset"):
        return [(array, partial(_with_variable, name)) for name, array in data.items()]
    if isinstance(data, np.ndarray):  # of records
        return [(data[name], partial(_with_record_field, name)) for name in data.dtype.names or ()]
    if is_frame(data):
        return [(x, partial(_with_named_column, name)) for name, x in as_pandas(data).items()]
    return None


def _with_field(field: str, data: TimeSeries, array: np.ndarray) -> TimeSeries:
    return data._with(**{field: array})


def _with_column_at(place: int, frame: Any, column: Any) -> Any:
    frame = frame.copy()
    frame.isetitem(place, column.to_numpy())
    return frame


def _with_record_field(name: str, records: np.ndarray, column: np.ndarray) -> np.ndarray:
    records = records.copy()
    records[name] = column
    return records


def _with_variable(name: Any, dataset: Any, array: Any) -> Any:
    return dataset.assign({name: array})


def _with_named_column(name: str, frame: Any, column: Any) -> Any:
    return with_column(frame, name, column)
