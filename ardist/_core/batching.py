"""Batches of events: the only place that knows of batch axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpyro.distributions.constraints import Constraint

from .._base.arrays import Mask, Shape, as_key, broadcast_batch_shapes, is_concrete, leading
from .._base.columns import Names
from .._base.compiling import light_jit
from .._base.packing import Packed
from .._base.sharding import batch_layout, with_layout
from .._base.transforms import image
from ..heads._adapter import as_head
from ..heads._interface import Head
from ..networks._adapter import as_network
from ..networks._interface import Network
from .event import Event
from .series import Layout, before_end, decode_order

# An array, and how many of its trailing axes belong to one event.
Ranked = tuple[PyTree, int]
NAMES = " names"  # ends the key of the part that holds the names of another's columns
TABLE = "data"  # what has the names, if the positions are a table's columns


def broadcast_map(fn: Callable[..., PyTree], args: Sequence[Ranked], shape: Shape = ()) -> PyTree:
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
    key = as_key(key)
    return (jax.random.split(key, shape) if shape else key), key.ndim


def marker(shape: Shape) -> Packed:
    return Packed.of(np.zeros((*shape, 0), np.float32), [1])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Events:
    """The parts of an `Event`, each with any batch axes.

    One part, the marker, is an empty array. Its leading axes are those that `expand` asked for,
    after any that `vmap` or `scan` have stacked on. So the batch shape shows even if no other part
    holds an array.
    """

    parts: dict[str, Packed]
    layout: Layout = field(metadata={"static": True})

    def aligned(self) -> dict[str, Packed]:
        """The parts, with any stacked axes turned into batch axes to the left of all others."""
        slots = [slot for part in self.parts.values() for slot in part.slots]
        depth = max(slot.batch_rank for slot in slots)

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
        shapes = {}
        for name, part in self.aligned().items():
            own = {
                f"{name}[{i}]": leading(*arg) for i, arg in enumerate(zip(part.arrays, part.ranks))
            }
            shapes["expand" if name == "marker" else name] = broadcast_batch_shapes(own)
        return broadcast_batch_shapes(shapes)

    @property
    def counted(self) -> Mask:
        """Which positions have a term, `(..., *positions)`."""
        return self.exists.any(self.layout.step_axes)  # type: ignore[return-value]

    @property
    def exists(self) -> Mask:
        """Which entries are neither padding nor gaps, `(..., *event_shape)`."""
        parts, step_shape = self.aligned(), self.layout.step_shape
        lengths, order = (parts[k].value if k in parts else None for k in ("lengths", "order"))
        order = None if order is None else decode_order(order)
        if lengths is not None and is_concrete(lengths):
            lengths = np.asarray(lengths)
        flags = before_end(self.layout.steps, lengths, order)
        flags = flags.reshape(
            flags.shape[:-1] + self.layout.position_shape + (1,) * len(step_shape)
        )
        observed = parts["observed"].value if "observed" in parts else np.ones(step_shape, bool)
        return flags & (np.asarray(observed) if is_concrete(observed) else observed)

    @property
    def takes_gaps(self) -> bool:
        """Whether the network and the head allow `observed=`."""
        network, head = as_network(self.parts["network"].value), as_head(self.parts["head"].value)
        is_exact = network.traits.gaps is not None and network.is_exact_under(head)
        return is_exact or network.traits.reads_positions

    @property
    def step_support(self) -> Constraint:
        """On the data's scale, with any bounds laid out to broadcast against whole events."""
        own = self.layout.support
        support = self.map(Event.supports) if own is None else own.tree
        transform = self.aligned().get("transform")
        return support if transform is None else image(support, transform.value)

    def names(self, argument: str) -> Names | None:
        """The names of the columns of an array argument that has columns."""
        if (part := self.parts.get(argument + NAMES)) is None:
            return None
        return part.value[(0,) * (part.value.ndim - 2)]  # `vmap` stacks copies of them

    def named(self, argument: str, names: Names) -> Self:
        return replace(self, parts=self.parts | {argument + NAMES: Packed.of(names)})

    def expand(self, shape: Shape) -> Self:
        return replace(self, parts=self.aligned() | {"marker": marker(shape)})

    def without(self, name: str) -> Self:
        return replace(self, parts={k: part for k, part in self.parts.items() if k != name})

    def member(self, index: tuple[int, ...]) -> Self:
        """The event at `index` of the batch."""

        def select(array: Array, rank: int) -> Array:
            sizes = leading(array, rank)
            own = index[len(index) - len(sizes) :]
            return array[tuple(i % size for i, size in zip(own, sizes))] if sizes else array

        parts = {
            name: Packed.of(part.with_arrays(list(map(select, part.arrays, part.ranks))).value)
            for name, part in self.aligned().items()
        }
        return replace(self, parts=parts | {"marker": marker(())})

    def event(self, index: tuple[int, ...]) -> Event:
        return _event(self.layout, **{k: p.value for k, p in _of_event(self.member(index)).items()})

    def map(self, fn: Callable[..., PyTree], *args: Ranked, **options: Any) -> PyTree:
        """`fn(event, *args, **options)` for each event, compiled once for each `fn` and shape."""
        arrays, ranks = [array for array, _ in args], tuple(rank for _, rank in args)
        return _map(self, arrays, fn, ranks, tuple(options.items()))


def _of_event(events: Events) -> dict[str, Packed]:
    return {k: part for k, part in events.aligned().items() if not k.endswith(("marker", NAMES))}


def _event(layout: Layout, network: Network, head: Head, **arrays: Array) -> Event:
    if "order" in arrays:
        arrays["order"] = decode_order(arrays["order"])
    event = Event(layout=layout, network=as_network(network), head=as_head(head), **arrays)  # type: ignore[arg-type]
    return event.with_gaps_last()


@partial(light_jit, static_argnums=(2, 3, 4))
def _map(
    events: Events,
    args: list[PyTree],
    fn: Callable[..., PyTree],
    ranks: tuple[int, ...],
    options: tuple[tuple[str, Any], ...],
) -> PyTree:
    parts = _of_event(events)
    own = [arg for part in parts.values() for arg in zip(part.arrays, part.ranks)]
    given = [(leaf, rank) for arg, rank in zip(args, ranks) for leaf in jax.tree.leaves(arg)]
    structure = jax.tree.structure((list(parts.values()), args))

    def one_event(*arrays: Array) -> PyTree:
        values, own_args = jax.tree.unflatten(structure, arrays)
        event = _event(events.layout, **{name: part.value for name, part in zip(parts, values)})
        return fn(event, *own_args, **dict(options))

    arrays, array_ranks = [a for a, _ in own + given], [rank for _, rank in own + given]
    shape = np.broadcast_shapes(events.shape, *(leading(*arg) for arg in given))

    def each_event(*arrays: Array) -> PyTree:
        return broadcast_map(one_event, list(zip(arrays, array_ranks)), shape)

    return with_layout(batch_layout(own + given, len(shape)), each_event, *arrays)
