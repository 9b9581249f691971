"""Runs one program for each series, with the series split over the devices."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec, auto_axes
from jaxtyping import Array, ArrayLike, PyTree


def over_series(fn: Callable[..., PyTree], *stacked: PyTree) -> PyTree:
    """`fn` of each series' slice of the arguments.

    A device takes its series in turn. Under `vmap`, each would wait for the deepest tree of all.
    """
    count, program = len(jax.tree.leaves(stacked)[0]), jax.jit(fn)

    def of_one(place: Array, own: PyTree) -> PyTree:
        # The branch skips the places that only fill the last device. It also keeps the series' work
        # apart from the large arrays, which XLA would hand from thread to thread at each series.
        shapes = jax.eval_shape(program, *own)
        return jax.lax.cond(
            place < count, lambda: program(*own), lambda: jax.tree.map(jnp.zeros_like, shapes)
        )

    def in_turn(places: ArrayLike, stacked: PyTree) -> PyTree:
        return jax.lax.map(lambda pair: of_one(*pair), (places, stacked))

    context = jax.sharding.get_abstract_mesh()
    mesh = Mesh(np.array(jax.local_devices()), ("series",)) if context.empty else context
    if mesh.size == 1 or context.manual_axes:  # Parallel chains have taken the devices.
        return in_turn(jnp.arange(count), stacked)
    places, split = np.arange(-(-count // mesh.size) * mesh.size), PartitionSpec(mesh.axis_names)

    def on_devices(*stacked: PyTree) -> PyTree:
        run = jax.shard_map(
            in_turn,
            mesh=None if not context.empty else mesh,
            in_specs=split,
            out_specs=split,
            check_vma=False,
        )
        if len(places) == count:
            return run(places, stacked)
        filled = jax.tree.map(lambda array: jnp.asarray(array)[places % count], stacked)
        return jax.tree.map(lambda array: array[:count], run(places, filled))

    if context.explicit_axes:
        return auto_axes(on_devices, out_sharding=PartitionSpec())(*stacked)
    return on_devices(*stacked)
