"""Runs one program for each series, with the series split over the devices."""

from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec, auto_axes
from jaxtyping import PyTree


def over_series(fn: Callable[..., PyTree], *stacked: PyTree) -> PyTree:
    """`fn` of each series' slice of the arguments.

    A device takes its series in turn. Under `vmap`, each would wait for the deepest tree of all.
    """

    def in_turn(*stacked: PyTree) -> PyTree:
        return jax.lax.map(lambda own: fn(*own), stacked)

    context = jax.sharding.get_abstract_mesh()
    mesh = Mesh(np.array(jax.local_devices()), ("series",)) if context.empty else context
    if mesh.size == 1 or context.manual_axes:  # Parallel chains have taken the devices.
        return in_turn(*stacked)
    count, split = len(jax.tree.leaves(stacked)[0]), PartitionSpec(mesh.axis_names)
    filled = np.arange(-(-count // mesh.size) * mesh.size).clip(max=count - 1)

    def on_devices(*stacked: PyTree) -> PyTree:
        run = jax.shard_map(
            in_turn,
            mesh=None if not context.empty else mesh,
            in_specs=split,
            out_specs=split,
            check_vma=False,
        )
        if len(filled) == count:
            return run(*stacked)
        results = run(*jax.tree.map(lambda array: jax.numpy.asarray(array)[filled], stacked))
        return jax.tree.map(lambda array: array[:count], results)

    if context.explicit_axes:
        return auto_axes(on_devices, out_sharding=PartitionSpec())(*stacked)
    return on_devices(*stacked)
