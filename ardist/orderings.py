"""Values for `order=`. In each, `order[t]` is the flat position generated at step `t`."""

from __future__ import annotations

from collections import deque
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from ._data.containers import Data, as_array, as_flags, as_permutation
from ._util.arrays import as_count, as_shape, broadcast_batch_shapes
from ._util.permutations import moved_first

__all__ = ["breadth_first", "observed_first", "random", "reverse", "snake"]


def reverse(n: int) -> Int[np.ndarray, " n"]:
    """The last of `n` positions first. Shape `(n,)`."""
    return np.arange(as_count("n", n, minimum=0))[::-1].copy()


def random(key: PRNGKeyArray, n: int) -> Int[Array, " n"]:
    """A uniformly random order of `n` positions. Shape `(n,)`."""
    return jax.random.permutation(key, as_count("n", n, minimum=0))


def observed_first(observed: Data, order: Data | None = None) -> Int[Array, "*batch positions"]:
    """The observed positions and then the others, each in `order`. Shape `(..., positions)`.

    `observed` is `(..., positions)` booleans: flatten an image's. Both arguments may be traced.
    """
    flags = as_flags("observed", observed)
    if flags.ndim == 0:
        raise ValueError(f"`observed` must have shape (..., positions), but got {flags}.")
    if order is not None:
        order = as_permutation("order", order, flags.shape[-1])
        broadcast_batch_shapes({"observed": flags.shape[:-1], "order": order.shape[:-1]})
    return moved_first(flags, order)


def snake(shape: int | tuple[int, ...]) -> Int[np.ndarray, " positions"]:
    """Back and forth through a grid, always to a neighbouring cell. Shape `(prod(shape),)`."""
    order = np.zeros(1, int)
    for size in as_shape("shape", shape):
        lines = order[:, None] * size + np.arange(size)
        lines[1::2] = lines[1::2, ::-1]
        order = lines.ravel()
    return order


def breadth_first(adjacency: Any) -> Int[np.ndarray, " n"]:
    """A breadth-first walk of a graph from node 0, lower nodes first. Shape `(n,)`.

    `adjacency` is `(n, n)`, and nonzero at `[i, j]` where an edge leads from `i` to `j`. When
    the walk runs out of edges, it starts again at the lowest node that is left.
    """
    edges = np.asarray(as_array("adjacency", adjacency))
    if edges.ndim != 2 or edges.shape[0] != edges.shape[1]:
        raise ValueError(f"`adjacency` must be a square matrix, but has shape {edges.shape}.")
    unseen = np.ones(len(edges), bool)
    order = []
    while unseen.any():
        queue = deque([int(unseen.argmax())])
        unseen[queue[0]] = False
        while queue:
            order.append(queue.popleft())
            reached = np.flatnonzero(unseen & (edges[order[-1]] != 0))
            unseen[reached] = False
            queue.extend(reached)
    return np.array(order, int)
