"""Small facts about arrays, shapes and counts."""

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


# Flags that are NumPy's while they are concrete, so that they stay so under `jit`.
Mask: TypeAlias = Bool[Array, "..."] | Bool[np.ndarray, "..."]


@contextmanager
def full_precision() -> Iterator[None]:
    """By default a recent GPU rounds the factors of a product to 10 bits.

    A CPU does not round them, and takes a slower route if it is asked not to.
    """
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        yield


matmul = full_precision()(jnp.matmul)


def is_concrete(*trees: PyTree) -> bool:
    """Whether the values can be read here and now: not traced, nor split over devices."""
    return not any(
        isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_replicated", True)
        for leaf in jax.tree.leaves(trees)
    )


def with_new_containers(tree: PyTree) -> PyTree:
    """A copy that shares only the leaves, so that setting an item leaves `tree` as it is."""
    return jax.tree.map(lambda leaf: leaf, tree)


def default_float() -> np.dtype:
    return jnp.result_type(float)


def is_float(array: Array | np.ndarray) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def to_device(values: np.ndarray) -> Array:
    """A copy of `values` in JAX's precision, which stays concrete under `jit`."""
    with jax.ensure_compile_time_eval(), np.errstate(over="ignore"):
        # Not `jnp.array`, which compiles a program for each shape.
        return jax.device_put(np.array(values, jax.dtypes.canonicalize_dtype(values.dtype)))


def reshaped(array: Array, shape: Shape) -> Array:
    """A concrete array stays so under `jit`, and compiles nothing."""
    return (
        to_device(np.asarray(array).reshape(shape)) if is_concrete(array) else array.reshape(shape)
    )


def like_array(values: Array | np.ndarray, like: Array | np.ndarray) -> Array:
    """`values` on the device, in the dtype that `like` has there."""
    dtype = jax.dtypes.canonicalize_dtype(like.dtype)
    if values.dtype == np.float64 and dtype == default_float() == np.float32:
        return to_device(np.asarray(values))
    return jnp.asarray(values, dtype)


def as_floats(array: ArrayLike) -> Array:
    array = jnp.asarray(array)
    return array if is_float(array) else array.astype(default_float())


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


def gap_bound(count: int | np.integer) -> int | None:
    """A series' number of gaps, rounded up so that few programs are compiled. None is many."""
    return next((bound for bound in (4, 8, 16, 32) if count <= bound), None)


def as_key(key: PRNGKeyArray | None) -> PRNGKeyArray:
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"`key` must be a JAX random key, as from `jax.random.key(0)`: got {key}.")
    return key


def as_shape(name: str, value: Any) -> Shape:
    sizes = value if isinstance(value, tuple | list) else [value]
    return tuple(as_count(name, size, minimum=0) for size in sizes)


def leading(array: ArrayLike | None, rank: int) -> Shape:
    """The batch shape of an array whose last `rank` axes belong to one event."""
    return () if array is None else np.shape(array)[: max(np.ndim(array) - rank, 0)]


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    sizes = zip(shape[::-1], target[::-1])
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in sizes)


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
