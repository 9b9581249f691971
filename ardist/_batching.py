"""Batches of events: the only place that knows of batch axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ._arrays import Shape, broadcast_batch_shapes
from ._event import Event, Layout
from ._packing import Packed
from ._sharding import batch_layout, with_layout

# An array, and how many of its trailing axes belong to one event.
Ranked = tuple[Any, int]


def leading(array: Any, rank: int) -> Shape:
    return np.shape(array)[: max(np.ndim(array) - rank, 0)]


def broadcast_map(fn: Callable[..., Any], args: Sequence[Ranked], shape: Shape = ()) -> Any:
    """Maps `fn` over the broadcast leading axes. What is shared is computed once."""
    shape = np.broadcast_shapes(shape, *(leading(*arg) for arg in args))
    arrays, mapped = [], []
    for array, rank in args:
        sizes = leading(array, rank)
        arrays.append(jnp.squeeze(array, [axis for axis, size in enumerate(sizes) if size == 1]))
        mapped.append([False] * (len(shape) - len(sizes)) + [size != 1 for size in sizes])
    for axis in reversed(range(len(shape))):
        fn = jax.vmap(fn, tuple(0 if m[axis] else None for m in mapped), axis_size=shape[axis])
    return fn(*arrays)


def keys_for(key: PRNGKeyArray | None, shape: Shape) -> Ranked:
    """One key for each event."""
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"`key` must be a JAX random key, as from `jax.random.key(0)`: got {key}.")
    return (jax.random.split(key, shape) if shape else key), key.ndim


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Events:
    """The parts of an `Event`, each with any batch axes.

    One part, the marker, is a lone zero. It shows which axes `vmap` or `scan` have stacked on,
    even if no other part holds an array.
    """

    parts: dict[str, Packed]
    layout: Layout = field(metadata={"static": True})
    expanded: Shape = field(metadata={"static": True})

    def aligned(self) -> dict[str, Packed]:
        """The parts, with any stacked axes turned into batch axes to the left of all others."""
        slots = [slot for part in self.parts.values() for slot in part.slots]
        depth = max(len(self.expanded), *(slot.batch_rank for slot in slots))

        def align(part: Packed) -> Packed:
            stacked = [np.ndim(a) - s.rank - s.batch_rank for a, s in zip(part.arrays, part.slots)]
            if max(stacked, default=0) <= 0:
                return part
            arrays = [
                jnp.expand_dims(a, range(n, n + depth - slot.batch_rank)) if n > 0 else a
                for a, n, slot in zip(part.arrays, stacked, part.slots)
            ]
            return Packed.of(part.with_arrays(arrays).value, part.ranks)

        return {name: align(part) for name, part in self.parts.items()}

    @property
    def shape(self) -> Shape:
        shapes = {"expand": self.expanded}
        for name, part in self.aligned().items():
            own = {
                f"{name}[{i}]": leading(*arg) for i, arg in enumerate(zip(part.arrays, part.ranks))
            }
            shapes[name] = broadcast_batch_shapes(own)
        return broadcast_batch_shapes(shapes)

    def expand(self, shape: Shape) -> Self:
        return replace(self, parts=self.aligned(), expanded=shape)

    def member(self, index: tuple[int, ...]) -> Self:
        """The event at `index` of the batch."""

        def select(array: Any, rank: int) -> Array:
            sizes = leading(array, rank)
            own = index[len(index) - len(sizes) :]
            return array[tuple(i % size for i, size in zip(own, sizes))] if sizes else array

        parts = {
            name: Packed.of(part.with_arrays(list(map(select, part.arrays, part.ranks))).value)
            for name, part in self.aligned().items()
        }
        return replace(self, parts=parts, expanded=())

    def map(self, fn: Callable[..., Any], *args: Ranked, **options: Any) -> Any:
        """`fn(event, *args, **options)` for each event, compiled once for each `fn` and shape."""
        arrays, ranks = [array for array, _ in args], tuple(rank for _, rank in args)
        return _map(self, arrays, fn, ranks, tuple(options.items()))


@partial(jax.jit, static_argnums=(2, 3, 4))
def _map(
    events: Events,
    args: list[Any],
    fn: Callable[..., Any],
    ranks: tuple[int, ...],
    options: tuple[tuple[str, Any], ...],
) -> Any:
    parts = events.aligned()
    del parts["marker"]
    own = [arg for part in parts.values() for arg in zip(part.arrays, part.ranks)]
    given = [(leaf, rank) for arg, rank in zip(args, ranks) for leaf in jax.tree.leaves(arg)]
    structure = jax.tree.structure((list(parts.values()), args))

    def one_event(*arrays: Array) -> Any:
        values, own_args = jax.tree.unflatten(structure, arrays)
        event = Event(events.layout, **{name: part.value for name, part in zip(parts, values)})
        return fn(event, *own_args, **dict(options))

    arrays, array_ranks = [a for a, _ in own + given], [rank for _, rank in own + given]
    shape = np.broadcast_shapes(events.shape, *(leading(*arg) for arg in given))

    def each_event(*arrays: Array) -> Any:
        return broadcast_map(one_event, list(zip(arrays, array_ranks)), shape)

    return with_layout(batch_layout(own + given, len(shape)), each_event, *arrays)
