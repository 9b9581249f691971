"""Ready-made values for the `order=` of an `AutoregressiveDistribution`.

An order is a permutation in which `order[t]` is the flat position that is generated at step `t`.
Every order gives an exact density, but the conditionals of some orders are easier to learn.
"""

from __future__ import annotations

from collections import deque

import jax
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from ._data.containers import Data, as_array, as_flags, as_permutation
from ._util.arrays import as_count, as_shape, broadcast_batch_shapes
from ._util.permutations import moved_first

__all__ = ["breadth_first", "observed_first", "random", "reverse", "snake"]


def reverse(n: int) -> Int[np.ndarray, " n"]:
    """Returns the order that generates the last position first.

    Args:
        n: The number of positions.

    Returns:
        The positions from `n - 1` down to 0, with shape `(n,)`.

    Examples:
        >>> ardist.orderings.reverse(4).tolist()
        [3, 2, 1, 0]
    """
    return np.arange(as_count("n", n, minimum=0))[::-1].copy()


def random(key: PRNGKeyArray, n: int) -> Int[Array, " n"]:
    """Draws an order uniformly from all the permutations of `n` positions.

    If the positions have no natural order, draw several and mix the densities that they give.

    Args:
        key: A JAX random key.
        n: The number of positions.

    Returns:
        A permutation of `range(n)`, with shape `(n,)`.

    Examples:
        >>> order = ardist.orderings.random(jax.random.key(0), 4)
        >>> sorted(order.tolist())
        [0, 1, 2, 3]
    """
    return jax.random.permutation(key, as_count("n", n, minimum=0))


def observed_first(observed: Data, order: Data | None = None) -> Int[Array, "*batch positions"]:
    """Returns the order that generates the observed positions before the missing ones.

    In this order, the conditional of each missing position is given all the observed values. Both
    arguments may be traced, and their batch axes broadcast.

    Args:
        observed: Booleans of shape `(..., positions)` that are true at the observed positions.
            Flatten the mask of an image first.
        order: The order to keep among the observed positions, and among the missing ones, with
            shape `(..., positions)`. By default each group is in ascending order.

    Returns:
        The observed positions and then the missing ones, with shape `(..., positions)`.

    Examples:
        >>> ardist.orderings.observed_first([False, True, False, True]).tolist()
        [1, 3, 0, 2]
        >>> ardist.orderings.observed_first([False, True, False, True], order=[3, 2, 1, 0]).tolist()
        [3, 1, 2, 0]
    """
    is_observed = as_flags("observed", observed)
    if is_observed.ndim == 0:
        raise ValueError(f"`observed` must have shape (..., positions), but got {is_observed}.")
    if order is not None:
        order = as_permutation("order", order, is_observed.shape[-1])
        broadcast_batch_shapes({"observed": is_observed.shape[:-1], "order": order.shape[:-1]})
    return moved_first(is_observed, order)


def snake(shape: int | tuple[int, ...]) -> Int[np.ndarray, " positions"]:
    """Returns the order that runs back and forth through a grid.

    Every second row is walked backwards, so each step moves to a neighbouring cell.

    Args:
        shape: The shape of the grid, with any number of axes.

    Returns:
        The cells' flat, row-major positions in the order of the walk, with shape `(prod(shape),)`.

    Examples:
        >>> ardist.orderings.snake((2, 3)).tolist()
        [0, 1, 2, 5, 4, 3]
    """
    order = np.zeros(1, int)
    for size in as_shape("shape", shape):
        rows = order[:, None] * size + np.arange(size)
        rows[1::2] = rows[1::2, ::-1]
        order = rows.ravel()
    return order


def breadth_first(adjacency: Data) -> Int[np.ndarray, " n"]:
    """Returns the order of a breadth-first search of a graph.

    The search starts at node 0, and visits the neighbours of a node in ascending order. When it
    runs out of edges, it starts again at the lowest node that it has not visited.

    Args:
        adjacency: A matrix of shape `(n, n)`, which is nonzero at `[i, j]` if an edge leads from
            node `i` to node `j`.

    Returns:
        The nodes in the order of their visits, with shape `(n,)`.

    Examples:
        >>> adjacency = [[0, 0, 1], [0, 0, 0], [0, 1, 0]]  # The edges are 0 -> 2 and 2 -> 1.
        >>> ardist.orderings.breadth_first(adjacency).tolist()
        [0, 2, 1]
    """
    edges = np.asarray(as_array("adjacency", adjacency))
    if edges.ndim != 2 or edges.shape[0] != edges.shape[1]:
        raise ValueError(f"`adjacency` must be a square matrix, but has shape {edges.shape}.")
    is_unseen = np.ones(len(edges), bool)
    order = []
    while is_unseen.any():
        root = int(is_unseen.argmax())
        is_unseen[root] = False
        queue = deque([root])
        while queue:
            node = queue.popleft()
            order.append(node)
            neighbours = np.flatnonzero(is_unseen & (edges[node] != 0))
            is_unseen[neighbours] = False
            queue.extend(neighbours)
    return np.array(order, int)
