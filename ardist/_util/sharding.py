"""Support for meshes with explicit axes, which `jax.make_mesh` builds by default.

On those, JAX refuses to map over a sharded array beside a replicated one, as every batch does. So
the compiler is left to place the work, and only the result's layout is stated.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, auto_axes


def batch_layout(arrays: Sequence[tuple[Any, int]], batch_rank: int) -> PartitionSpec:
    """For each batch axis, the mesh axis that splits it in any `(array, event rank)`."""
    names = [None] * batch_rank
    for array, rank in arrays:
        own = tuple(jax.typeof(array).sharding.spec)[: max(jax.typeof(array).ndim - rank, 0)]
        for axis, name in enumerate(own, batch_rank - len(own)):
            names[axis] = names[axis] or name
    return PartitionSpec(*names)


def with_layout(layout: PartitionSpec, fn: Callable[..., Any], *args: Any) -> Any:
    for leaf in jax.tree.leaves(args):
        if (mesh := jax.typeof(leaf).sharding.mesh).explicit_axes:
            return auto_axes(fn, out_sharding=NamedSharding(mesh, layout))(*args)
    return fn(*args)


def like_rows(fn: Callable[[Any], Any], array: Any) -> Any:
    """`fn(array)`, which has as many axes, split over the devices as `array` is."""
    placed = lambda array: with_layout(jax.typeof(array).sharding.spec, fn, array)  # noqa: E731
    return jax.jit(placed, out_shardings=getattr(array, "sharding", None))(array)
