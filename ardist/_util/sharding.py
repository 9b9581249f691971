"""Lets batched code run on a mesh with explicit axes, which `jax.make_mesh` builds by default.

On such a mesh, JAX refuses to map over a sharded array together with a replicated one, which every
batch needs to do. So these functions leave the compiler to place the work, and state only the
layout of the result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
from jax.sharding import NamedSharding, PartitionSpec, auto_axes
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree


def batch_layout(arrays: Sequence[tuple[ArrayLike, int]], batch_rank: int) -> PartitionSpec:
    """Returns the layout of a result that has the broadcast batch axes of several arrays.

    `arrays` holds pairs of an array and its event rank. Each of the `batch_rank` batch axes is
    split over the same mesh axis as in the first array that splits it.
    """
    mesh_axes = [None] * batch_rank
    for array, event_rank in arrays:
        array_type = jax.typeof(array)
        batch_spec = tuple(array_type.sharding.spec)[: max(array_type.ndim - event_rank, 0)]
        for axis, mesh_axis in enumerate(batch_spec, batch_rank - len(batch_spec)):
            if not mesh_axes[axis]:
                mesh_axes[axis] = mesh_axis
    return PartitionSpec(*mesh_axes)


def with_layout(layout: PartitionSpec, fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Calls `fn(*args)`. If an argument is on a mesh with explicit axes, results get `layout`."""
    for leaf in jax.tree.leaves(args):
        mesh = jax.typeof(leaf).sharding.mesh
        if mesh.explicit_axes:
            return auto_axes(fn, out_sharding=NamedSharding(mesh, layout))(*args)
    return fn(*args)


def like_rows(fn: Callable[[Array], Array], array: Array) -> Array:
    """Returns `fn(array)`, sharded as `array` is. `fn` must keep the number of axes."""

    def sharded_fn(array: Array) -> Array:
        return with_layout(jax.typeof(array).sharding.spec, fn, array)

    return jax.jit(sharded_fn, out_shardings=getattr(array, "sharding", None))(array)
