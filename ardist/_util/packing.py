"""Holds any object, such as a function or a module, as a pytree whose leaves are all arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from .arrays import leading
from .parameters import declared_constraints


def same_structure(first: PyTree, second: PyTree) -> bool:
    return len({jax.tree.structure(first), jax.tree.structure(second)}) == 1


class Skeleton:
    """The static half of a pytree, made hashable so that compiled code can be keyed on it."""

    def __init__(self, tree: PyTree) -> None:
        self.leaves = jax.tree.leaves(tree)
        self.treedef: Any = jax.tree.structure(tree)
        # A part with an unhashable leaf has a token from `code_token`, which tells it from others.
        self._key = tuple(
            (type(leaf), leaf if isinstance(leaf, Hashable) else None) for leaf in self.leaves
        )

    @property
    def tree(self) -> PyTree:
        return self.treedef.unflatten(self.leaves)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Skeleton)
            and self._key == other._key
            and self.treedef == other.treedef
        )

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        # Equinox's tree definitions do not survive pickling, but its modules do.
        return Skeleton, (self.tree,)


@dataclass(frozen=True)
class Slot:
    """The place of an array whose last `rank` axes belong to one event.

    The `batch_rank` axes before those are its batch axes. Any further ones were stacked on by
    `vmap` or `scan` after it was packed.
    """

    rank: int
    batch_rank: int


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Packed:
    """An object split into its arrays and the rest.

    It is split once, because JAX later puts placeholders where the arrays were.
    """

    arrays: tuple[Any, ...]
    skeleton: Skeleton

    @classmethod
    def of(cls, value: Any, ranks: Sequence[int] = ()) -> Self:
        """`ranks` overrides the rank of the first arrays. Undeclared ones have no batch axes."""
        if isinstance(value, cls):
            return value
        leaves, treedef = jax.tree.flatten(value)
        arrays: list[Any] = []
        for i, constraint in enumerate(declared_constraints(value)):
            leaf = leaves[i]
            if constraint is None and not eqx.is_array(leaf):
                continue
            rank = np.ndim(leaf) if constraint is None else min(constraint.event_dim, np.ndim(leaf))
            rank = ranks[len(arrays)] if len(arrays) < len(ranks) else rank
            leaves[i] = Slot(rank, np.ndim(leaf) - rank)
            arrays.append(leaf)
        return cls(tuple(arrays), Skeleton(jax.tree.unflatten(treedef, leaves)))

    @property
    def slots(self) -> list[Slot]:
        return [leaf for leaf in self.skeleton.leaves if isinstance(leaf, Slot)]

    @property
    def paths(self) -> list[str]:
        """The place of each array, such as `.layers[0].weight`."""
        leaves = jax.tree.leaves_with_path(self.skeleton.tree)
        return [jax.tree_util.keystr(path) for path, leaf in leaves if isinstance(leaf, Slot)]

    @property
    def ranks(self) -> list[int]:
        return [slot.rank for slot in self.slots]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [np.shape(array) for array in self.arrays]

    @property
    def batch_shapes(self) -> list[tuple[int, ...]]:
        return [leading(array, rank) for array, rank in zip(self.arrays, self.ranks)]

    @property
    def value(self) -> Any:
        arrays = iter(self.arrays)
        leaves = [next(arrays) if isinstance(x, Slot) else x for x in self.skeleton.leaves]
        return self.skeleton.treedef.unflatten(leaves)

    def with_arrays(self, arrays: Sequence[Any]) -> Self:
        return type(self)(tuple(arrays), self.skeleton)

    def repacked(self, value: PyTree) -> Self:
        """Packs `value` in place of this object. Axes that `vmap` stacked stay batch axes.

        An array counts as the old one if it has the same shape and the same place, in any wrapper.
        """
        new = type(self).of(value)
        if type(self).of(self.value).slots == self.slots:
            return new
        old = list(zip(self.paths, self.shapes, self.slots))

        def slot_at(path: str, shape: tuple[int, ...], default: Slot) -> Slot:
            known = (slot for end, size, slot in old if path.endswith(end) and size == shape)
            return next(known, default)

        slots = map(slot_at, new.paths, new.shapes, new.slots)
        leaves = [next(slots) if isinstance(x, Slot) else x for x in new.skeleton.leaves]
        return type(self)(new.arrays, Skeleton(new.skeleton.treedef.unflatten(leaves)))

    def tree_flatten(self) -> tuple[tuple[Any, ...], Skeleton]:
        return self.arrays, self.skeleton

    @classmethod
    def tree_unflatten(cls, skeleton: Skeleton, arrays: Sequence[Any]) -> Self:
        return cls(tuple(arrays), skeleton)


def unpack(packed: Packed | None) -> Any:
    return None if packed is None else packed.value


def map_ranked(fn: Callable[[Array, int], Array], tree: PyTree) -> PyTree:
    """Like `jax.tree.map` on a distribution, but `fn` also learns each array's event rank."""
    return jax.tree.map(
        lambda own: own.with_arrays(list(map(fn, own.arrays, own.ranks))),
        tree,
        is_leaf=lambda node: isinstance(node, Packed),
    )
