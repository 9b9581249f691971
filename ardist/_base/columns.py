"""The names of an array's columns, by which later arrays are matched to it.

They are held as numbers. So they pass through `jit` and `vmap`, and other names compile nothing.
"""

import warnings
import zlib
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpyro.util import find_stack_level

from .arrays import is_concrete
from .containers import Data, as_array, is_instance

# For each column, the start of its name and then a checksum of the whole. All 0 if there are none.
Names = Float[Array, "columns bytes"] | Float[np.ndarray, "columns bytes"]
_SHOWN, WIDTH = 28, 32


def _labels(value: Any) -> list[Any] | None:
    if is_instance(value, "pandas", "DataFrame"):
        return list(value.columns)
    if is_instance(value, "pandas", "Series"):
        return list(value.index)
    if is_instance(value, "xarray", "DataArray") and value.ndim and value.dims[-1] in value.coords:
        return list(value[value.dims[-1]].values)
    return None


def names_of(value: Data | None, count: int) -> Names:
    """The names of the last axis. Labels that only count from 0 are none."""
    if isinstance(value, list | tuple):
        nested = (names_of(item, count) for item in value if not np.isscalar(item))
        return next((names for names in nested if names.any()), names_of(None, count))
    labels = _labels(value)
    if labels is None or labels == list(range(count)):
        return np.zeros((count, WIDTH), np.float32)
    texts = [str(label).encode() for label in labels]
    rows = [text[:_SHOWN].ljust(_SHOWN) + zlib.crc32(text).to_bytes(4) for text in texts]
    return np.array([list(row) for row in rows], np.float32)


def text_names(value: Data, count: int) -> Names | None:
    """The names of a table's columns. Other labels, such as dates, may differ from call to call."""
    labels = _labels(value)
    is_text = labels is not None and all(isinstance(label, str) for label in labels)
    return names_of(value, count) if is_text and np.ndim(value) > 1 else None


def require_order(name: str, value: Data | None, names: Names | None) -> None:
    """A table's columns are not matched by name, because the results would not come back so."""
    if names is None or not is_concrete(names) or len(_labels(value) or ()) != len(names):
        return
    same = (np.asarray(names)[:, None] == (own := names_of(value, len(names)))).all(-1)
    if (same.any(0) & ~same.diagonal()).any():
        message = (
            f"`{name}` has the columns {readable(own)}, but the model was fitted to "
            f"{readable(names)}. Put them in that order, or pass `.to_numpy()` to go by position."
        )
        if same.any(0).all():
            raise ValueError(message)
        warnings.warn(message, stacklevel=find_stack_level())


def readable(names: Names) -> list[str]:
    """Empty if there are no names."""
    rows = np.asarray(names)[:, :_SHOWN].astype(np.uint8)
    return [row.tobytes().decode(errors="ignore").rstrip() for row in rows if row.any()]


def matched(name: str, value: Data | None, names: Names | None) -> Array:
    """`value` as an array. If it has names too, its columns are put in the order of `names`.

    Without `names`, the members of a list are matched to the first of them.
    """
    array = as_array(name, value)
    if array.ndim == 0 or not (own := names_of(value, array.shape[-1])).any():
        return array
    if names is None or (is_concrete(names) and not np.any(np.asarray(names))):
        names = own
    if isinstance(value, list | tuple):
        return as_array(name, [matched(name, item, names) for item in value])
    if not is_concrete(names):
        return _matched_under_jit(array, own, names) if len(own) == len(names) else array
    if np.array_equal(own, names):
        return array
    same = (np.asarray(names)[:, None] == own).all(-1)
    if (same.sum(0) != 1).any() or (same.sum(1) != 1).any():
        raise ValueError(
            f"`{name}` has the columns {readable(own)}, but must have each of {readable(names)} "
            "once, in any order. To match them by position, pass `.to_numpy()`."
        )
    return as_array(name, np.asarray(array)[..., same.argmax(1)])


def _matched_under_jit(array: Array, own: Names, names: Names) -> Array:
    """NaN where an error would have been raised."""
    same = (names[:, None] == own).all(-1)
    as_given = ~names.any() | same.diagonal().all()
    is_permutation = (same.sum(0) == 1).all() & (same.sum(1) == 1).all()
    moved = jnp.where(is_permutation, array[..., same.argmax(1)], jnp.nan)
    return jnp.where(as_given, array, moved)
