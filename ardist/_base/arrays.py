"""Turns what users pass into checked arrays and numbers."""

import operator
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

Shape = tuple[int, ...]


class _HasArray(Protocol):
    def __array__(self) -> np.ndarray: ...


# Numbers in any ordinary container: lists, NumPy, JAX, pandas or xarray.
Data: TypeAlias = ArrayLike | Sequence[Any] | _HasArray
# Flags that are NumPy's while they are concrete, so that they stay so under `jit`.
Mask: TypeAlias = Bool[Array, "..."] | Bool[np.ndarray, "..."]


def is_concrete(*trees: PyTree) -> bool:
    """Whether the values can be read here and now: not traced, nor split over devices."""
    return not any(
        isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_replicated", True)
        for leaf in jax.tree.leaves(trees)
    )


def default_float() -> np.dtype:
    return jnp.result_type(float)


def is_float(array: Array | np.ndarray) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def as_floats(array: Data) -> Array:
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


def as_key(key: PRNGKeyArray | None) -> PRNGKeyArray:
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"`key` must be a JAX random key, as from `jax.random.key(0)`: got {key}.")
    return key


def as_shape(name: str, value: Any) -> Shape:
    sizes = value if isinstance(value, tuple | list) else [value]
    return tuple(as_count(name, size, minimum=0) for size in sizes)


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


def leading(array: Data | None, rank: int) -> Shape:
    """The batch shape of an array whose last `rank` axes belong to one event."""
    return () if array is None else np.shape(array)[: max(np.ndim(array) - rank, 0)]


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


def lookup(table: Array, index: Array) -> Array:
    """`table[index]`, but NaN where JAX would wrap or clamp the index."""
    valid = (index >= 0) & (index < len(table)) & (index % 1 == 0)
    index = jnp.where(valid, index.astype(int), len(table))
    return jnp.take(table, index, axis=0, mode="fill", fill_value=jnp.nan)
