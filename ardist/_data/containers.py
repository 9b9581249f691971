"""From the containers that users hold their data in to arrays, with NaN at every gap."""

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

_PLAIN = frozenset({bool, int, float})
_NOT_NUMBERS = MappingProxyType(
    {"M": "dates", "m": "durations", "U": "text", "S": "text", "T": "text"}
)


def as_unrounded(name: str, value: Data | None) -> Array | np.ndarray:
    """An array with all the digits that `value` has. Masked entries, None and NA become NaN."""
    if isinstance(value, jax.Array):
        return value
    if value is None:
        raise TypeError(f"`{name}` must hold real numbers, but got None.")
    if isinstance(value, list | tuple) and not is_concrete(value):
        return jnp.asarray([as_array(name, item) for item in value])
    return as_numbers(f"`{name}`", value)


def as_array(name: str, value: Data | None) -> Array:
    """`as_unrounded`, in JAX's precision. What is concrete stays so under `jit`."""
    if isinstance(array := as_unrounded(name, value), jax.Array):
        return array
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    is_too_large = dtype.kind in "iu" and (array.astype(dtype) != array).any()
    return to_device(array.astype(float) if is_too_large else array)


def as_flags(name: str, value: Data) -> Bool[Array, "..."]:
    flags = as_array(name, value)
    refuse_missing(name, flags)
    if flags.dtype != bool:
        raise TypeError(f"`{name}` must be boolean, but is {flags.dtype}.")
    return flags


def refuse_missing(name: str, flags: Array) -> None:
    if is_concrete(flags) and is_float(flags) and (count := np.isnan(np.asarray(flags)).sum()):
        raise ValueError(
            f"`{name}` must be true or false everywhere, but has {count} missing entries. Say "
            "what they mean, as with `.fillna(False)`."
        )


def as_permutation(name: str, value: Data, size: int) -> Int[Array, "*batch size"]:
    order = as_array(name, value)
    expected = f"`{name}` must be a permutation: each of 0..{size - 1} once, in a flat list"
    if order.shape[-1:] != (size,):
        raise ValueError(f"{expected}, but it has shape {order.shape}.")
    if size and not jnp.issubdtype(order.dtype, jnp.integer):
        raise ValueError(f"{expected}, but its dtype is {order.dtype}.")
    if (
        is_concrete(order)
        and (wrong := (np.sort(np.asarray(order)) != np.arange(size)).any(-1)).any()
    ):
        found = np.asarray(order)[wrong][0]
        raise ValueError(
            f"{expected}, but {found} lacks {np.setdiff1d(np.arange(size), found)[0]}."
        )
    return order


def as_static_permutation(name: str, value: Data, size: int) -> tuple[int, ...]:
    order = np.asarray(as_permutation(name, value, size))
    if order.ndim != 1:
        raise ValueError(f"`{name}` must be one flat list here, but has shape {order.shape}.")
    return tuple(order.tolist())


def as_numbers(label: str, value: Any) -> np.ndarray:
    """A NumPy array of real numbers, with NaN for every kind of missing value."""
    value = as_pandas(value) if is_frame(value) else value
    value = as_series(value) if is_column(value) else value
    if isinstance(value, list | tuple) and not set(map(type, value)) <= _PLAIN:
        return _stacked(label, [as_numbers(label, item) for item in value])
    # One array of a whole frame would be of objects, and hide which column is at fault.
    if is_instance(value, "pandas", "DataFrame") and not _are_plain(value.dtypes):
        columns = [
            as_numbers(f"The column {k!r} of {label}", column) for k, column in value.items()
        ]
        return np.stack(columns, 1)
    if is_instance(value, "xarray", "Dataset"):
        raise TypeError(f"{label} must be one array, but got a Dataset. Pick one of its variables.")
    array = np.asarray(value)
    if np.ma.is_masked(value) and array.dtype.kind in "biufO":
        array = np.where(np.ma.getmaskarray(value), np.nan, array)
    if array.dtype.kind in "OU" and (texts := [x for x in array.flat if isinstance(x, str)]):
        raise _text_error(label, texts)
    if array.dtype == object:
        array = np.array([_number(label, item) for item in array.flat]).reshape(array.shape)
    if array.dtype == object:  # integers past 64 bits
        array = array.astype(float)
    if array.dtype.kind not in "biu" and not is_float(array):
        raise _not_numbers(label, _NOT_NUMBERS.get(array.dtype.kind, array.dtype), array.flat[:1])
    return array


def _are_plain(dtypes: Sequence[Any]) -> bool:
    kinds = {dtype.kind if isinstance(dtype, np.dtype) else "O" for dtype in dtypes}
    return kinds <= set("iuf") or kinds == {"b"}


def _stacked(label: str, items: list[np.ndarray]) -> np.ndarray:
    if len(shapes := {item.shape for item in items}) > 1:
        raise TypeError(
            f"{label} must be a rectangular array of numbers, but its items have the shapes "
            f"{sorted(shapes)}. Pad series of unequal length, and pass `lengths=`."
        )
    return np.array(items)


def _number(label: str, item: object) -> object:
    if (
        item is None
        or item is np.ma.masked
        or item is getattr(sys.modules.get("pandas"), "NA", None)
    ):
        return np.nan
    if isinstance(item, np.bool_ | numbers.Integral) and not isinstance(item, np.timedelta64):
        return item
    if isinstance(item, np.ndarray | jax.Array) and item.ndim == 0:
        return as_numbers(label, item)
    if isinstance(item, numbers.Number) and not isinstance(item, complex | np.timedelta64):
        return float(item)  # type: ignore[arg-type]
    raise _not_numbers(label, type(item).__name__, item)


def _text_error(label: str, texts: list[str]) -> TypeError:
    for text in texts:
        try:
            float(text.strip() or 0)
        except ValueError:
            return _not_numbers(label, "text", str(text))
    return _not_numbers(label, "digits as text", str(texts[0]))


def _not_numbers(label: str, kind: object, example: object) -> TypeError:
    return TypeError(
        f"{label} must hold real numbers, but holds {kind}, such as {example!r:.60}. Drop it, or "
        "turn it into numbers: with `read_csv`'s `na_values`, `thousands` and `decimal`, as days "
        "since the start, as codes from 0 for a `Categorical` head, or as a covariate with a "
        "0-or-1 column for each class."
    )
