"""Changes the numbers in a user's container, and keeps its kind and its labels."""

from collections.abc import Callable
from copy import copy
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np

from .containers import as_numbers
from .frames import as_pandas, is_frame, is_instance, with_column

Put = Callable[[Any], Any]  # gives a container with one member replaced


def numbers_in(data: Any) -> np.ndarray | None:
    try:
        return np.array(as_numbers("data", data), float)
    except (TypeError, ValueError):  # It holds no numbers, or not only those.
        return None


def changed(data: Any, new: np.ndarray) -> Any:
    """`data` in its own kind of container, with the entries of `new` that are not NaN."""
    is_changed = ~np.isnan(new)
    if is_instance(data, "pandas", "Series") or is_instance(data, "pandas", "DataFrame"):
        return data.astype(float).mask(is_changed, new)
    if is_instance(data, "xarray", "DataArray"):
        return data.copy(data=np.where(is_changed, new, data))
    if is_frame(data):
        for i, (name, column) in enumerate(as_pandas(data).items()):
            data = with_column(data, name, changed(column, new[:, i]))
        return data
    own = data.copy() if isinstance(data, np.ndarray) else np.array(as_numbers("data", data))
    own[is_changed] = new[is_changed]
    return own


def members(data: Any) -> list[tuple[Any, Put]]:
    """What a container holds, each with a function that puts another in its place."""

    def put(key: Any, new: Any) -> Any:
        if is_dataclass(data):
            object.__setattr__(record := copy(data), key, new)  # It may be frozen.
            return record
        if isinstance(data, tuple):
            return getattr(data, "_make", tuple)((*data[:key], new, *data[key + 1 :]))
        own = data.copy()
        own[key] = new
        return own

    if is_frame(data) and not is_instance(data, "pandas", "DataFrame"):
        return [(x, partial(with_column, data, name)) for name, x in as_pandas(data).items()]
    is_table = is_instance(data, "pandas", "DataFrame") and data.shape[1] <= len(data)
    if is_table or isinstance(data, dict) or is_instance(data, "xarray", "Dataset"):
        return [(value, partial(put, key)) for key, value in data.items()]
    if is_dataclass(data) and not callable(data):  # A network is one too, and holds no data.
        return [(getattr(data, f.name, None), partial(put, f.name)) for f in fields(data)]
    if isinstance(data, tuple | list):
        return [(v, partial(put, i)) for i, v in enumerate(data) if not np.isscalar(v)]
    return []


def put_inside(outer: Put, inner: Put, new: Any) -> Any:
    return outer(inner(new))
