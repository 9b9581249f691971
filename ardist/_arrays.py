"""Turns what users pass into checked arrays and numbers."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

Shape = tuple[int, ...]


def is_concrete(*trees: Any) -> bool:
    """Whether the values can be read here and now: not traced, nor split over devices."""
    return not any(
        isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_replicated", True)
        for leaf in jax.tree.leaves(trees)
    )


def default_float() -> np.dtype:
    return jnp.result_type(float)


def is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def as_floats(array: Any) -> Array:
    array = jnp.asarray(array)
    return array if is_float(array) else array.astype(default_float())


def as_array(name: str, value: Any) -> Array:
    """Converts lists, NumPy, pandas and xarray data. What is concrete stays so under `jit`."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and not is_concrete(value):
        return jnp.asarray(value)
    try:
        array = np.asarray(value)
        if array.dtype == object and value is not None:
            is_pandas = hasattr(value, "isna")  # whose NA is no float
            array = value.to_numpy(float, na_value=np.nan) if is_pandas else array.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"`{name}` must be a rectangular array of numbers, but got a {type(value).__name__} "
            f"that is not ({error}). Pad series of unequal length, and pass `lengths=`."
        ) from error
    if array.dtype.kind not in "biuf":
        raise TypeError(f"`{name}` must hold real numbers, but got {value!r:.80}.")
    if np.ma.is_masked(value):
        array = np.where(np.ma.getmaskarray(value), np.nan, array)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype.kind in "iu" and (wrapped := array[array.astype(dtype) != array]).size:
        raise ValueError(
            f"`{name}` holds {wrapped[0]}, which does not fit in {dtype}. "
            "Call `numpyro.enable_x64()` first."
        )
    with jax.ensure_compile_time_eval():
        return jnp.array(array)


def as_count(name: str, value: Any, minimum: int = 1) -> int:
    """A concrete integer, such as a size, of at least `minimum`."""
    try:
        count = operator.index(value)
    except TypeError:
        count = None
    if count is None or isinstance(value, bool):
        raise TypeError(f"`{name}` must be a concrete integer, but got {value!r}.")
    if count < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, but got {count}.")
    return count


def as_shape(name: str, value: Any) -> Shape:
    sizes = value if isinstance(value, tuple | list) else [value]
    return tuple(as_count(name, size, minimum=0) for size in sizes)


def as_permutation(name: str, value: Any, size: int) -> Array:
    order = as_array(name, value)
    expected = f"`{name}` must be a permutation: each of 0..{size - 1} once, in a flat list"
    if order.shape != (size,):
        raise ValueError(f"{expected}, but it has shape {order.shape}.")
    if size and not jnp.issubdtype(order.dtype, jnp.integer):
        raise ValueError(f"{expected}, but its dtype is {order.dtype}.")
    if is_concrete(order) and (absent := np.setdiff1d(np.arange(size), order)).size:
        raise ValueError(f"{expected}, but {np.asarray(order)} lacks {absent[0]}.")
    return order


def broadcast_batch_shapes(shapes: dict[str, Shape]) -> Shape:
    """The common batch shape, or an error that says which argument has which."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items() if shape)
        raise ValueError(
            f"The batch shapes do not broadcast: {listed}. Batch axes come first in each array."
        ) from None


def per_row(flags: Array, like: Array) -> Array:
    """Adds trailing axes to `flags`, so that it selects whole rows of `like`."""
    return flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim))
