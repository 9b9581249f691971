"""Packs any object, such as a function or a module, into a pytree whose leaves are all arrays.

A distribution holds its network, its head and its other arguments in this form. Each array is
recorded with its event rank, so that the axes before the event's are known to be batch axes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from .arrays import Shape, batch_shape_of
from .parameters import declared_constraints


def same_structure(first: PyTree, second: PyTree) -> bool:
    """Returns True if the two trees have equal structures, which also hash alike."""
    return len({jax.tree.structure(first), jax.tree.structure(second)}) == 1


class Skeleton:
    """The static half of a pytree, made hashable so that compiled code can be keyed on it."""

    def __init__(self, tree: PyTree) -> None:
        self.leaves = jax.tree.leaves(tree)
        self.treedef: Any = jax.tree.structure(tree)
        # An unhashable leaf is left out of the key. That is safe, because a part with such a leaf
        # has a token from `code_token`, which tells it from other parts.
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

    def __reduce__(self) -> tuple[type, tuple[PyTree]]:
        # Equinox's tree definitions do not survive pickling, but its modules do.
        return Skeleton, (self.tree,)


@dataclass(frozen=True)
class Slot:
    """The placeholder that stands for an array in a `Skeleton`.

    Attributes:
        rank: How many of the array's last axes belong to one event.
        batch_rank: How many batch axes came before those when the array was packed. Any further
            leading axes were stacked on later, by `vmap` or `scan`.
    """

    rank: int
    batch_rank: int


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Packed:
    """An object that has been split into its arrays and a static skeleton.

    The split is made once and kept. It could not be repeated at each flattening, because JAX
    sometimes puts placeholders that are not arrays where the arrays were.

    Attributes:
        arrays: The object's arrays and its declared Python numbers, in the order of its leaves.
        skeleton: The object with a `Slot` in place of each of the `arrays`.
    """

    arrays: tuple[Any, ...]
    skeleton: Skeleton

    @classmethod
    def of(cls, value: Any, ranks: Sequence[int] = ()) -> Self:
        """Packs `value`, unless it is packed already.

        The event rank of a declared parameter is the `event_dim` of its constraint. Any other array
        has no batch axes. `ranks` overrides the event ranks of the first `len(ranks)` arrays.
        """
        if isinstance(value, cls):
            return value
        leaves, treedef = jax.tree.flatten(value)
        arrays: list[Any] = []
        for i, constraint in enumerate(declared_constraints(value)):
            leaf = leaves[i]
            if constraint is None and not eqx.is_array(leaf):
                continue
            if len(arrays) < len(ranks):
                rank = ranks[len(arrays)]
            elif constraint is None:
                rank = np.ndim(leaf)
            else:
                rank = min(constraint.event_dim, np.ndim(leaf))
            leaves[i] = Slot(rank, np.ndim(leaf) - rank)
            arrays.append(leaf)
        return cls(tuple(arrays), Skeleton(jax.tree.unflatten(treedef, leaves)))

    @property
    def slots(self) -> list[Slot]:
        return [leaf for leaf in self.skeleton.leaves if isinstance(leaf, Slot)]

    @property
    def paths(self) -> list[str]:
        """The path of each array within the object, such as `.layers[0].weight`."""
        leaves = jax.tree.leaves_with_path(self.skeleton.tree)
        return [jax.tree_util.keystr(path) for path, leaf in leaves if isinstance(leaf, Slot)]

    @property
    def ranks(self) -> list[int]:
        """The event rank of each array."""
        return [slot.rank for slot in self.slots]

    @property
    def shapes(self) -> list[Shape]:
        return [np.shape(array) for array in self.arrays]

    @property
    def batch_shapes(self) -> list[Shape]:
        return [batch_shape_of(array, rank) for array, rank in zip(self.arrays, self.ranks)]

    @property
    def value(self) -> Any:
        """The object, put together again from the skeleton and the arrays."""
        arrays = iter(self.arrays)
        leaves = [next(arrays) if isinstance(x, Slot) else x for x in self.skeleton.leaves]
        return self.skeleton.treedef.unflatten(leaves)

    def with_arrays(self, arrays: Sequence[Any]) -> Self:
        """Returns the same skeleton with other arrays."""
        return type(self)(tuple(arrays), self.skeleton)

    def repacked(self, value: PyTree) -> Self:
        """Packs `value` as the replacement of this object, keeping the axes that `vmap` stacked.

        Packing afresh would take a stacked axis of a weight for an event axis. So an array of
        `value` inherits the slot of an old array with the same shape and the same path. Only the
        end of the path must match, since `value` may be a wrapper round the old object.
        """
        replacement = type(self).of(value)
        has_stacked_axes = type(self).of(self.value).slots != self.slots
        if not has_stacked_axes:
            return replacement
        old_arrays = list(zip(self.paths, self.shapes, self.slots))

        def inherited_slot(path: str, shape: Shape, default: Slot) -> Slot:
            for old_path, old_shape, old_slot in old_arrays:
                if path.endswith(old_path) and old_shape == shape:
                    return old_slot
            return default

        slots = map(inherited_slot, replacement.paths, replacement.shapes, replacement.slots)
        skeleton = replacement.skeleton
        leaves = [next(slots) if isinstance(x, Slot) else x for x in skeleton.leaves]
        return type(self)(replacement.arrays, Skeleton(skeleton.treedef.unflatten(leaves)))

    def tree_flatten(self) -> tuple[tuple[Any, ...], Skeleton]:
        return self.arrays, self.skeleton

    @classmethod
    def tree_unflatten(cls, skeleton: Skeleton, arrays: Sequence[Any]) -> Self:
        return cls(tuple(arrays), skeleton)


def unpack(packed: Packed | None) -> Any:
    return None if packed is None else packed.value


def map_ranked(fn: Callable[[Array, int], Array], tree: PyTree) -> PyTree:
    """Replaces each packed array in `tree`, such as a distribution, by `fn(array, event_rank)`."""
    return jax.tree.map(
        lambda packed: packed.with_arrays(list(map(fn, packed.arrays, packed.ranks))),
        tree,
        is_leaf=lambda node: isinstance(node, Packed),
    )
