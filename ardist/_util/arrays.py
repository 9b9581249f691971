"""Small helpers for arrays, dtypes and shapes, and checks of counts and random keys."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

Shape = tuple[int, ...]
# A concrete mask is held as a NumPy array, so that it stays concrete under `jit`.
Mask: TypeAlias = Bool[Array, "..."] | Bool[np.ndarray, "..."]


@contextmanager
def full_precision() -> Iterator[None]:
    """Makes matrix products use all the bits of their factors.

    By default a recent GPU rounds the factors to 10 bits. A CPU never rounds them, but takes a
    slower route if it is asked for the highest precision, so there the default is kept.
    """
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        yield


matmul = full_precision()(jnp.matmul)


def is_concrete(*trees: PyTree) -> bool:
    """Returns True if every leaf can be read now: none is traced, or split over devices."""
    return not any(
        isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_replicated", True)
        for leaf in jax.tree.leaves(trees)
    )


def with_new_containers(tree: PyTree) -> PyTree:
    """Copies the containers of `tree` but not its leaves, so that setting an item is safe."""
    return jax.tree.map(lambda leaf: leaf, tree)


def default_float() -> np.dtype:
    """Returns float64 if JAX has x64 enabled, and otherwise float32."""
    return jnp.result_type(float)


def is_float(array: Array | np.ndarray) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def to_device(values: np.ndarray) -> Array:
    """Copies `values` to a JAX array in JAX's precision, which is concrete even under `jit`."""
    with jax.ensure_compile_time_eval(), np.errstate(over="ignore"):
        # `jnp.array` would compile a program for each shape.
        return jax.device_put(np.array(values, jax.dtypes.canonicalize_dtype(values.dtype)))


def reshaped(array: Array, shape: Shape) -> Array:
    """Reshapes `array`. A concrete array stays concrete under `jit`, and nothing is compiled."""
    if is_concrete(array):
        return to_device(np.asarray(array).reshape(shape))
    return array.reshape(shape)


def like_array(values: Array | np.ndarray, like: Array | np.ndarray) -> Array:
    """Converts `values` to a JAX array, with the dtype that `like` has as a JAX array."""
    dtype = jax.dtypes.canonicalize_dtype(like.dtype)
    if values.dtype == np.float64 and dtype == default_float() == np.float32:
        return to_device(np.asarray(values))
    return jnp.asarray(values, dtype)


def as_floats(array: ArrayLike) -> Array:
    """Converts `array` to a JAX array of floats. Integers and booleans get the default float."""
    array = jnp.asarray(array)
    return array if is_float(array) else array.astype(default_float())


def as_count(name: str, value: Any, minimum: int = 1) -> int:
    """Checks that the argument `name` is a concrete integer of at least `minimum`; returns it."""
    try:
        count = operator.index(value)
    except TypeError:
        count = None
    if count is None or isinstance(value, bool):
        raise TypeError(f"`{name}` must be a concrete integer, but got {value!r}.")
    if count < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, but got {count}.")
    return count


def gap_bound(count: int | np.integer) -> int | None:
    """Rounds a series' number of gaps up to 4, 8, 16 or 32, or returns None if there are more.

    The bound is static, so the rounding keeps the number of compiled programs small.
    """
    return next((bound for bound in (4, 8, 16, 32) if count <= bound), None)


def as_key(key: PRNGKeyArray | None) -> PRNGKeyArray:
    """Checks that `key` is an array, as a random key is, and not None or a seed."""
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"`key` must be a JAX random key, as from `jax.random.key(0)`: got {key}.")
    return key


def as_shape(name: str, value: object) -> Shape:
    """Checks that the argument `name` is a size or a sequence of sizes, and returns a tuple."""
    sizes = value if isinstance(value, tuple | list) else [value]
    return tuple(as_count(name, size, minimum=0) for size in sizes)


def batch_shape_of(array: ArrayLike | None, rank: int) -> Shape:
    """Returns the batch shape of an array whose last `rank` axes belong to one event."""
    return () if array is None else np.shape(array)[: max(np.ndim(array) - rank, 0)]


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    """Returns True if an array of this `shape` can be broadcast to exactly the shape `target`."""
    if len(shape) > len(target):
        return False
    return all(size in (1, target_size) for size, target_size in zip(shape[::-1], target[::-1]))


def broadcast_batch_shapes(shapes: dict[str, Shape]) -> Shape:
    """Broadcasts the batch shapes of named arguments, or raises an error that lists them."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listing = ", ".join(f"{name} {shape}" for name, shape in shapes.items() if shape)
        raise ValueError(
            f"The batch shapes do not broadcast: {listing}. Batch axes come first in each array."
        ) from None


def per_row(flags: Array, like: Array) -> Array:
    """Adds trailing axes to `flags`, so that it selects whole rows of `like`."""
    return flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim))


def lookup(table: Array, index: Array) -> Array:
    """Returns `table[index]`, with NaN for an index that is out of range or not a whole number.

    Plain indexing in JAX would silently wrap or clamp an index that is out of range.
    """
    is_valid = (index >= 0) & (index < len(table)) & (index % 1 == 0)
    index = jnp.where(is_valid, index.astype(int), len(table))
    return jnp.take(table, index, axis=0, mode="fill", fill_value=jnp.nan)
