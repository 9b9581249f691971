"""Converts the containers in which users hold their data to arrays, with NaN at every gap.

Throughout, `name` is the name of the user's argument, for error messages.
"""

from __future__ import annotations

import numbers
import sys
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from .._util.arrays import is_concrete, is_float, to_device
from .frames import as_pandas, as_series, is_column, is_frame, is_instance


class _HasArray(Protocol):
    def __array__(self) -> np.ndarray: ...


# Numbers in any ordinary container: lists, NumPy, JAX, xarray, or a frame of any library.
Data: TypeAlias = ArrayLike | Sequence[Any] | _HasArray

_PYTHON_NUMBERS = frozenset({bool, int, float})
# What an error message calls each kind of NumPy dtype that holds no numbers.
_NON_NUMERIC_KINDS = MappingProxyType(
    {"M": "dates", "m": "durations", "U": "text", "S": "text", "T": "text"}
)


def as_unrounded(name: str, value: Data | None) -> Array | np.ndarray:
    """Converts `value` to an array without losing digits. Masked cells, None and NA become NaN."""
    if isinstance(value, jax.Array):
        return value
    if value is None:
        raise TypeError(f"`{name}` must hold real numbers, but got None.")
    if isinstance(value, list | tuple) and not is_concrete(value):
        return jnp.asarray([as_array(name, item) for item in value])
    return as_numbers(f"`{name}`", value)


def as_array(name: str, value: Data | None) -> Array:
    """Converts `value` as `as_unrounded` does, and rounds it to JAX's precision.

    Integers that are too large for that precision become floats. A concrete value stays concrete
    under `jit`.
    """
    array = as_unrounded(name, value)
    if isinstance(array, jax.Array):
        return array
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    is_too_large = dtype.kind in "iu" and (array.astype(dtype) != array).any()
    return to_device(array.astype(float) if is_too_large else array)


def as_flags(name: str, value: Data) -> Bool[Array, "..."]:
    """Converts `value` to an array, and raises unless every entry is a boolean."""
    flags = as_array(name, value)
    refuse_missing(name, flags)
    if flags.dtype != bool:
        raise TypeError(f"`{name}` must be boolean, but is {flags.dtype}.")
    return flags


def refuse_missing(name: str, flags: Array) -> None:
    """Raises if concrete flags have missing entries, which `as_array` has turned into NaN."""
    if not (is_concrete(flags) and is_float(flags)):
        return
    if missing_count := np.isnan(np.asarray(flags)).sum():
        raise ValueError(
            f"`{name}` must be true or false everywhere, but has {missing_count} missing entries. "
            "Say what they mean, as with `.fillna(False)`."
        )


def as_permutation(name: str, value: Data, size: int) -> Int[Array, "*batch size"]:
    """Converts `value` to permutations of `range(size)`. Traced entries cannot be checked."""
    order = as_array(name, value)
    requirement = f"`{name}` must be a permutation: each of 0..{size - 1} once, in a flat list"
    if order.shape[-1:] != (size,):
        raise ValueError(f"{requirement}, but it has shape {order.shape}.")
    if size and not jnp.issubdtype(order.dtype, jnp.integer):
        raise ValueError(f"{requirement}, but its dtype is {order.dtype}.")
    if is_concrete(order):
        is_invalid = (np.sort(np.asarray(order)) != np.arange(size)).any(-1)
        if is_invalid.any():
            invalid_order = np.asarray(order)[is_invalid][0]
            absent_index = np.setdiff1d(np.arange(size), invalid_order)[0]
            raise ValueError(f"{requirement}, but {invalid_order} lacks {absent_index}.")
    return order


def as_static_permutation(name: str, value: Data, size: int) -> tuple[int, ...]:
    """Converts `value` to one permutation, as a tuple that a static field can hold."""
    order = np.asarray(as_permutation(name, value, size))
    if order.ndim != 1:
        raise ValueError(f"`{name}` must be one flat list here, but has shape {order.shape}.")
    return tuple(order.tolist())


def as_numbers(subject: str, value: Any) -> np.ndarray:
    """Converts `value` to a NumPy array of real numbers, with NaN for every kind of missing value.

    `subject` begins any error message, as in "The column 'price'".
    """
    if is_frame(value):
        value = as_pandas(value)
    if is_column(value):
        value = as_series(value)
    if isinstance(value, list | tuple) and not set(map(type, value)) <= _PYTHON_NUMBERS:
        return _stack_items(subject, [as_numbers(subject, item) for item in value])
    # A mixed frame would become one array of objects, which hides the column that is at fault.
    if is_instance(value, "pandas", "DataFrame") and not _form_a_numeric_array(value.dtypes):
        columns = [
            as_numbers(f"The column {name!r} of {subject}", column)
            for name, column in value.items()
        ]
        return np.stack(columns, 1)
    if is_instance(value, "xarray", "Dataset"):
        raise TypeError(
            f"{subject} must be one array, but got a Dataset. Pick one of its variables."
        )
    array = np.asarray(value)
    if np.ma.is_masked(value) and array.dtype.kind in "biufO":
        array = np.where(np.ma.getmaskarray(value), np.nan, array)
    if array.dtype.kind in "OU":
        texts = [item for item in array.flat if isinstance(item, str)]
        if texts:
            raise _text_error(subject, texts)
    if array.dtype == object:
        array = np.array([_as_number(subject, item) for item in array.flat]).reshape(array.shape)
    if array.dtype == object:  # It still holds objects if some integers exceed 64 bits.
        array = array.astype(float)
    if array.dtype.kind not in "biu" and not is_float(array):
        kind = _NON_NUMERIC_KINDS.get(array.dtype.kind, array.dtype)
        raise _not_numbers_error(subject, kind, array.flat[:1])
    return array


def _form_a_numeric_array(dtypes: Sequence[object]) -> bool:
    """Returns True if the dtypes are all NumPy's integers and floats, or all NumPy's booleans."""
    kinds = {dtype.kind if isinstance(dtype, np.dtype) else "O" for dtype in dtypes}
    return kinds <= set("iuf") or kinds == {"b"}


def _stack_items(subject: str, items: list[np.ndarray]) -> np.ndarray:
    shapes = {item.shape for item in items}
    if len(shapes) > 1:
        raise TypeError(
            f"{subject} must be a rectangular array of numbers, but its items have the shapes "
            f"{sorted(shapes)}. Pad series of unequal length, and pass `lengths=`."
        )
    return np.array(items)


def _as_number(subject: str, item: object) -> object:
    """Converts one item of an array of objects. Integers and booleans are kept exact."""
    pandas_na = getattr(sys.modules.get("pandas"), "NA", None)
    if item is None or item is np.ma.masked or item is pandas_na:
        return np.nan
    if isinstance(item, np.bool_ | numbers.Integral) and not isinstance(item, np.timedelta64):
        return item
    if isinstance(item, np.ndarray | jax.Array) and item.ndim == 0:
        return as_numbers(subject, item)
    if isinstance(item, numbers.Number) and not isinstance(item, complex | np.timedelta64):
        return float(item)  # type: ignore[arg-type]
    raise _not_numbers_error(subject, type(item).__name__, item)


def _text_error(subject: str, texts: list[str]) -> TypeError:
    """Quotes the first text that does not spell a number, since that is the likely cause."""
    for text in texts:
        try:
            float(text.strip() or 0)
        except ValueError:
            return _not_numbers_error(subject, "text", str(text))
    return _not_numbers_error(subject, "digits as text", str(texts[0]))


def _not_numbers_error(subject: str, kind: object, example: object) -> TypeError:
    return TypeError(
        f"{subject} must hold real numbers, but holds {kind}, such as {example!r:.60}. Drop it, or "
        "turn it into numbers. For numbers that were read as text, use `read_csv`'s `na_values`, "
        "`thousands` and `decimal`. For dates, count the days since the start. For classes, use "
        "codes from 0 with a `Categorical` head, or as a covariate a 0-or-1 column for each class."
    )
