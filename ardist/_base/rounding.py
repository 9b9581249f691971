"""Remembers the float64 numbers behind a float32 array.

Data and parameters arrive as float64, and become JAX arrays at once. Whether a model needs the
digits that this drops shows only later, when all of them meet. JAX arrays are immutable, so the
originals can be looked up by identity. Any computation on an array gives one without an original.
"""

import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

# By the `id` of a living array. None means that the rounding changed nothing.
_ORIGINALS: dict[int, np.ndarray | None] = {}


def to_device(values: np.ndarray) -> Array:
    """`values` as a JAX array, which stays concrete under `jit`."""
    with jax.ensure_compile_time_eval(), np.errstate(over="ignore"):
        # Not `jnp.array`, which compiles a program for each shape.
        array = jax.device_put(np.array(values))
        if values.dtype == np.float64 and array.dtype == np.float32:
            is_exact = np.array_equal(values.astype(np.float32), values, equal_nan=True)
            _ORIGINALS[id(array)] = None if is_exact else values.copy()
            weakref.finalize(array, _ORIGINALS.pop, id(array))
    return array


def like_array(values: Array | np.ndarray, like: Array | np.ndarray) -> Array:
    """`values` on the device, in the dtype that `like` has there."""
    dtype = jax.dtypes.canonicalize_dtype(like.dtype)
    if dtype == np.float32 and values.dtype == np.float64 and not jax.config.jax_enable_x64:
        return to_device(np.asarray(values))
    return jnp.asarray(values, dtype)


def is_float32(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and leaf.dtype == np.float32


def may_have_lost_digits(leaf: Any) -> bool:
    """Whether it is float32, and was so before it reached ardist."""
    return is_float32(leaf) and id(leaf) not in _ORIGINALS


def original(leaf: Any) -> Any:
    """The float64 NumPy array that `leaf` was rounded from, if there is one, or else `leaf`."""
    found = _ORIGINALS.get(id(leaf))
    return leaf if found is None else found


def rearranged(fn: Callable[[Any], Any], array: Array) -> Array:
    """`fn(array)`, for a reshape or a selection, with its original rearranged alike."""
    if id(array) in _ORIGINALS:
        return to_device(fn(np.asarray(original(array), float)))
    with jax.ensure_compile_time_eval():
        return fn(array)


def unrounded(tree: PyTree) -> PyTree:
    """With float64 in place of each float32 array, for use under `jax.enable_x64`."""

    def widen(leaf: Any) -> Any:
        return original(leaf).astype(np.float64) if is_float32(leaf) else leaf

    return jax.tree.map(widen, tree)


def remainder(leaf: Any) -> np.ndarray | None:
    """What float32 drops of a concrete real number or array, as a second float32."""
    is_real = isinstance(leaf, float) or getattr(leaf, "dtype", None) in (np.float32, np.float64)
    if not is_real or isinstance(leaf, jax.core.Tracer):
        return None
    if isinstance(values := original(leaf), jax.Array):
        return np.zeros(values.shape, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        dropped = np.asarray(values - np.asarray(values, np.float32).astype(float), np.float32)
    return np.where(np.isfinite(dropped), dropped, np.float32(0))
