"""Batches of events: the only place that knows of batch axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpyro.distributions.constraints import Constraint

from .._util.arrays import (
    Mask,
    Shape,
    as_key,
    broadcast_batch_shapes,
    default_float,
    gap_bound,
    is_concrete,
    leading,
)
from .._util.compiling import quick_jit, with_copied_constants
from .._util.elementwise import image
from .._util.float64 import in_float64
from .._util.overflow import with_finite_gradients
from .._util.packing import Packed, unpack
from .._util.sharding import batch_layout, with_layout
from ..heads._adapter import as_head
from ..heads._interface import AbstractHead, Head
from ..networks._adapter import as_network
from ..networks._interface import AbstractNetwork, Network, counts_gaps
from .event import Event
from .layout import Layout, before_end, decode_order
from .tokens import restricted

# An array, and how many of its trailing axes belong to one event.
Ranked = tuple[PyTree, int]
_SCORING = Event.log_prob, Event.step_log_probs, Event.conditionals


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


def batch_marker(shape: Shape) -> Packed:
    """An empty array whose leading axes are the batch axes that `expand` asked for.

    `vmap` and `scan` stack their own axes in front of those. So the batch shape shows even if no
    argument holds an array.
    """
    return Packed.of(np.zeros((*shape, 0), np.float32), [1])


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Events:
    """The checked arguments of a distribution, each with any batch axes."""

    network: Packed
    head: Packed
    order: Packed | None = None  # as from `encode_order`
    prefix: Packed | None = None
    covariates: Packed | None = None
    context: Packed | None = None
    lengths: Packed | None = None
    prefix_lengths: Packed | None = None
    observed: Packed | None = None
    scored: Packed | None = None
    stopped_with: Packed | None = None
    transform: Packed | None = None
    marker: Packed
    layout: Layout = field(metadata={"static": True})
    token: object | None = field(metadata={"static": True})  # from `code_token`

    @property
    def arguments(self) -> dict[str, Packed]:
        """Those that were given, by the names that `Event` takes."""
        found = {own.name: getattr(self, own.name) for own in fields(self) if own.name != "marker"}
        return {name: value for name, value in found.items() if isinstance(value, Packed)}

    def _map_arguments(self, fn: Callable[[Packed], Packed]) -> Self:
        changed: dict[str, Any] = {name: fn(packed) for name, packed in self.arguments.items()}
        return replace(self, marker=fn(self.marker), **changed)

    @property
    def adapted_network(self) -> AbstractNetwork:
        return as_network(self.network.value)

    @property
    def adapted_head(self) -> AbstractHead:
        return as_head(self.head.value)

    @property
    def memory(self) -> int | None:
        """No term depends on a value more than so many rows back. None is no limit."""
        own = None if self.layout.is_constrained else self.adapted_network.traits.memory
        return None if own is None else max(own, self.layout.stop_token is not None)

    def aligned(self) -> Self:
        """With the axes that `vmap` or `scan` stacked on as batch axes, left of all others."""
        slots = [slot for own in (self.marker, *self.arguments.values()) for slot in own.slots]
        depth = max(slot.batch_rank for slot in slots)

        def align(own: Packed) -> Packed:
            stacked = [np.ndim(a) - s.rank - s.batch_rank for a, s in zip(own.arrays, own.slots)]
            if max(stacked, default=0) <= 0:
                return own
            arrays = [
                jnp.expand_dims(a, range(n, n + depth - slot.batch_rank)) if n > 0 else a
                for a, n, slot in zip(own.arrays, stacked, own.slots)
            ]
            return Packed.of(own.with_arrays(arrays).value, own.ranks)

        return self._map_arguments(align)

    @property
    def shape(self) -> Shape:
        events, shapes = self.aligned(), {}
        for name, packed in (events.arguments | {"expand": events.marker}).items():
            own = {f"{name}[{i}]": shape for i, shape in enumerate(packed.batch_shapes)}
            shapes[name] = broadcast_batch_shapes(own)
        return broadcast_batch_shapes(shapes)

    @property
    def counted(self) -> Mask:
        """Which positions have a term, `(..., *positions)`."""
        return self.has_value & self.asks_for_terms

    @property
    def asks_for_terms(self) -> Mask:
        """`scored=`, which broadcasts against `(..., *positions)`. It is concrete if it can be."""
        if self.scored is None:
            return np.ones((), bool)
        flags = self.aligned().arguments["scored"].value
        return np.asarray(flags) if is_concrete(flags) else flags

    @property
    def has_value(self) -> Mask:
        """Which positions have an entry that exists, `(..., *positions)`."""
        return self.exists.any(self.layout.step_axes)  # type: ignore[return-value]

    @property
    def exists(self) -> Mask:
        """Which entries are neither padding nor gaps, `(..., *event_shape)`."""
        events, step_shape = self.aligned(), self.layout.step_shape
        lengths, observed = unpack(events.lengths), unpack(events.observed)
        order = None if events.order is None else decode_order(events.order.value)
        flags = before_end(self.layout.steps, lengths, order)
        flags = flags.reshape(
            flags.shape[:-1] + self.layout.position_shape + (1,) * len(step_shape)
        )
        observed = np.ones(step_shape, bool) if observed is None else observed
        return flags & (np.asarray(observed) if is_concrete(observed) else observed)

    @property
    def most_gaps(self) -> int | None:
        """A bound on any series' gaps, in its prefix and its steps, if the network can use one."""
        layout = self.layout
        has_gaps = layout.prefix_has_gaps or self.observed is not None
        if not (has_gaps and counts_gaps(self.adapted_network)) or layout.is_restricted:
            return None
        in_prefix, in_steps = self._most_prefix_gaps, self.most_gaps_in_steps
        return None if in_prefix is None or in_steps is None else in_prefix + in_steps

    @property
    def _most_prefix_gaps(self) -> int | None:
        layout, prefix = self.layout, unpack(self.prefix)
        if not layout.prefix_has_gaps:
            return 0
        if self.prefix_lengths is not None:
            return None
        if layout.most_prefix_gaps is not None:
            return layout.most_prefix_gaps
        if not is_concrete(prefix):
            return layout.prefix_size
        return gap_bound(np.isnan(np.asarray(prefix)).any(layout.step_axes).sum(-1).max(initial=0))

    @property
    def most_gaps_in_steps(self) -> int | None:
        """They are counted if they are concrete. Otherwise the layout may know a bound."""
        if self.observed is None:
            return 0
        if not is_concrete(exists := self.exists):
            return self.layout.most_gaps
        is_gap = replace(self, observed=None).has_value & ~exists.all(self.layout.step_axes)
        position_axes = tuple(range(-len(self.layout.position_shape), 0))
        return gap_bound(np.sum(is_gap, position_axes).max(initial=0))

    @property
    def step_support(self) -> Constraint:
        """On the data's scale, with any bounds laid out to broadcast against whole events."""
        own = self.layout.support
        support = self.map(Event.supports) if own is None else own.tree
        transform = self.aligned().transform
        return support if transform is None else image(support, transform.value)

    def expand(self, shape: Shape) -> Self:
        return replace(self.aligned(), marker=batch_marker(shape))

    def member(self, index: tuple[int, ...]) -> Self:
        """The event at `index` of the batch."""

        def select(array: Array, sizes: Shape) -> Array:
            own = index[len(index) - len(sizes) :]
            return array[tuple(i % size for i, size in zip(own, sizes))] if sizes else array

        def of_argument(own: Packed) -> Packed:
            return Packed.of(own.with_arrays(list(map(select, own.arrays, own.batch_shapes))).value)

        return self.aligned()._map_arguments(of_argument)

    def event(self, index: tuple[int, ...]) -> Event:
        arguments = self.member(index).arguments
        return _event(self.layout, **{name: packed.value for name, packed in arguments.items()})

    def map(self, fn: Callable[..., PyTree], *args: Ranked, **options: Any) -> PyTree:
        """`fn(event, *args, **options)` for each event, compiled once for each `fn` and shape."""
        arrays, ranks = [array for array, _ in args], tuple(rank for _, rank in args)
        most_gaps = self.most_gaps if fn in (*_SCORING, Event.can_start) else None
        return _map(self, arrays, fn, ranks, tuple(options.items()), most_gaps)


def _event(layout: Layout, network: Network, head: Head, **arrays: Array) -> Event:
    if "order" in arrays:
        arrays["order"] = decode_order(arrays["order"])
    event = Event(layout=layout, network=as_network(network), head=as_head(head), **arrays)  # type: ignore[arg-type]
    event = replace(event, network=event.network.with_prefix(layout.prefix_size))
    if layout.is_restricted:
        return replace(event, **restricted(event, event.network, event.head))
    return event.with_gaps_last()


@partial(quick_jit, static_argnums=(2, 3, 4, 5))
def _map(
    events: Events,
    args: list[PyTree],
    fn: Callable[..., PyTree],
    ranks: tuple[int, ...],
    options: tuple[tuple[str, Any], ...],
    most_gaps: int | None,
) -> PyTree:
    arguments = events.aligned().arguments
    widens = events.layout.in_float64 and default_float() == np.float32
    layout = events.layout.widened() if widens else events.layout
    own = [arg for packed in arguments.values() for arg in zip(packed.arrays, packed.ranks)]
    given = [(leaf, rank) for arg, rank in zip(args, ranks) for leaf in jax.tree.leaves(arg)]
    structure = jax.tree.structure((list(arguments.values()), args))

    def one_event(*arrays: Array) -> PyTree:
        values, own_args = jax.tree.unflatten(structure, arrays)
        event = _event(layout, **{name: packed.value for name, packed in zip(arguments, values)})
        return fn(replace(event, most_gaps=most_gaps), *own_args, **dict(options))

    arrays, array_ranks = [a for a, _ in own + given], [rank for _, rank in own + given]
    shape = np.broadcast_shapes(events.shape, *(leading(*arg) for arg in given))
    may_overflow = (
        fn in _SCORING
        and (events.lengths is not None or events.prefix_lengths is not None)
        and not events.adapted_network.traits.stays_finite
    )

    def each_event(*arrays: Array) -> PyTree:
        ranked = list(zip(arrays, array_ranks))
        mapped = with_copied_constants(partial(broadcast_map, one_event, ranked, shape))
        # Outside the `vmap`, because JAX cannot batch the tangent of a network's `custom_vjp`.
        return with_finite_gradients(mapped) if may_overflow else mapped()

    placement = batch_layout(own + given, len(shape))
    return with_layout(
        placement, partial(in_float64, each_event) if widens else each_event, *arrays
    )
