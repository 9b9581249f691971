"""Holds any object, such as a function or a module, as a pytree whose leaves are all arrays."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np

from ._parameters import declared_constraints


class Skeleton:
    """A pytree without arrays, made hashable so that compiled code can be keyed on it."""

    def __init__(self, tree: Any) -> None:
        self.leaves = jax.tree.leaves(tree)
        self.treedef: Any = jax.tree.structure(tree)
        self._key = tuple(
            (type(leaf), leaf) if isinstance(leaf, Hashable) else id(leaf) for leaf in self.leaves
        )

    @property
    def tree(self) -> Any:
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
    def ranks(self) -> list[int]:
        return [slot.rank for slot in self.slots]

    @property
    def value(self) -> Any:
        arrays = iter(self.arrays)
        leaves = [next(arrays) if isinstance(x, Slot) else x for x in self.skeleton.leaves]
        return self.skeleton.treedef.unflatten(leaves)

    def with_arrays(self, arrays: Sequence[Any]) -> Self:
        return type(self)(tuple(arrays), self.skeleton)

    def tree_flatten(self) -> tuple[tuple[Any, ...], Skeleton]:
        return self.arrays, self.skeleton

    @classmethod
    def tree_unflatten(cls, skeleton: Skeleton, arrays: Sequence[Any]) -> Self:
        return cls(tuple(arrays), skeleton)
