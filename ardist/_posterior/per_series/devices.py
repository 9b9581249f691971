"""Runs one program for each series, with the series split over the devices."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec, auto_axes
from jaxtyping import Array, ArrayLike, PyTree


def over_series(fn: Callable[..., PyTree], *stacked_args: PyTree) -> PyTree:
    """Maps `fn` over the leading axis of its arguments, which counts the series.

    Each device takes its series in turn. Under `vmap`, every series would wait for the deepest NUTS
    tree of all.
    """
    num_series = len(jax.tree.leaves(stacked_args)[0])
    program = jax.jit(fn)

    def run_one(index: Array, args: PyTree) -> PyTree:
        # The branch skips the indices that only fill the last device. It also keeps a series' work
        # apart from the large arrays, which XLA would hand from thread to thread at each series.
        shapes = jax.eval_shape(program, *args)
        return jax.lax.cond(
            index < num_series, lambda: program(*args), lambda: jax.tree.map(jnp.zeros_like, shapes)
        )

    def run_in_turn(indices: ArrayLike, stacked_args: PyTree) -> PyTree:
        return jax.lax.map(lambda index_and_args: run_one(*index_and_args), (indices, stacked_args))

    user_mesh = jax.sharding.get_abstract_mesh()
    mesh = Mesh(np.array(jax.local_devices()), ("series",)) if user_mesh.empty else user_mesh
    # Manual axes mean that parallel chains have already taken the devices.
    if mesh.size == 1 or user_mesh.manual_axes:
        return run_in_turn(jnp.arange(num_series), stacked_args)
    series_per_device = -(-num_series // mesh.size)  # This division rounds up.
    indices = np.arange(series_per_device * mesh.size)
    by_device = PartitionSpec(mesh.axis_names)

    def run_on_devices(*stacked_args: PyTree) -> PyTree:
        run = jax.shard_map(
            run_in_turn,
            mesh=mesh if user_mesh.empty else None,
            in_specs=by_device,
            out_specs=by_device,
            check_vma=False,
        )
        if len(indices) == num_series:
            return run(indices, stacked_args)
        padded_args = jax.tree.map(lambda x: jnp.asarray(x)[indices % num_series], stacked_args)
        return jax.tree.map(lambda x: x[:num_series], run(indices, padded_args))

    if user_mesh.explicit_axes:
        return auto_axes(run_on_devices, out_sharding=PartitionSpec())(*stacked_args)
    return run_on_devices(*stacked_args)
