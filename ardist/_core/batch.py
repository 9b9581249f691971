"""Holds the arguments of a batch of events, and maps functions of one event over the batch.

Networks, heads, samplers and checks are all written for one event. Only this module batches them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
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
    batch_shape_of,
    broadcast_batch_shapes,
    default_float,
    gap_bound,
    is_concrete,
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
from .tokens import restricted_parts

# An array and its event rank, which is the number of its trailing axes that belong to one event.
Ranked = tuple[PyTree, int]
_SCORING_METHODS = Event.log_prob, Event.step_log_probs, Event.conditionals


def broadcast_map(fn: Callable[..., PyTree], args: Sequence[Ranked], shape: Shape = ()) -> PyTree:
    """Maps `fn` over the broadcast of `shape` and the batch axes of `args`.

    An argument is not copied along an axis on which it is shared. So the work that depends only on
    shared arguments is done once.
    """
    shape = np.broadcast_shapes(shape, *(batch_shape_of(*arg) for arg in args))
    arrays = []
    is_mapped = []  # For each argument, this has a flag for each axis of `shape`.
    for array, rank in args:
        sizes = batch_shape_of(array, rank)
        arrays.append(jnp.squeeze(array, [axis for axis, size in enumerate(sizes) if size == 1]))
        is_mapped.append([False] * (len(shape) - len(sizes)) + [size != 1 for size in sizes])
    for axis in reversed(range(len(shape))):
        in_axes = tuple(0 if flags[axis] else None for flags in is_mapped)
        fn = jax.vmap(fn, in_axes, axis_size=shape[axis])
    return fn(*arrays)


def keys_for(key: PRNGKeyArray | None, shape: Shape) -> Ranked:
    """Splits `key` into one key for each event of a batch, ready for `Events.map`."""
    key = as_key(key)
    keys = jax.random.split(key, shape) if shape else key
    return keys, key.ndim


def batch_marker(shape: Shape) -> Packed:
    """Returns an empty array whose leading axes are the batch axes that `expand` asked for.

    `vmap` and `scan` stack their axes in front of those. So the marker shows the batch shape even
    if no argument of the distribution holds an array.
    """
    return Packed.of(np.zeros((*shape, 0), np.float32), [1])


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Events:
    """The checked arguments of a distribution, each with its batch axes.

    Most fields are the arguments of `AutoregressiveDistribution`. The others are listed here.

    Attributes:
        order: The order of generation, as the floats that `encode_order` returns.
        stopped_with: For a forecast, the stop token that ended each series in the past, or -1.
        marker: The empty array from `batch_marker`.
        layout: The shapes and other static facts of one event.
        token: The result of `code_token`, which keeps JAX from reusing a stale trace of user code.
    """

    network: Packed
    head: Packed
    order: Packed | None = None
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
    token: object | None = field(metadata={"static": True})

    @property
    def arguments(self) -> dict[str, Packed]:
        """The arguments that are not None, by the names that `Event` takes."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "marker"}
        return {name: value for name, value in values.items() if isinstance(value, Packed)}

    def _map_arguments(self, fn: Callable[[Packed], Packed]) -> Self:
        """Returns a copy in which `fn` has been applied to each argument and to the marker."""
        arguments: dict[str, Any] = {name: fn(packed) for name, packed in self.arguments.items()}
        return replace(self, marker=fn(self.marker), **arguments)

    @property
    def adapted_network(self) -> AbstractNetwork:
        return as_network(self.network.value)

    @property
    def adapted_head(self) -> AbstractHead:
        return as_head(self.head.value)

    @property
    def memory(self) -> int | None:
        """The furthest number of rows back on which a term can depend, or None for no limit."""
        if self.layout.is_constrained:
            return None
        memory = self.adapted_network.traits.memory
        if memory is not None and self.layout.stop_token is not None:
            return max(memory, 1)  # Each step reads whether the previous value was a stop token.
        return memory

    def aligned(self) -> Self:
        """Returns a copy in which any axes that `vmap` or `scan` stacked on are batch axes.

        The stacked axes go to the left of all the declared batch axes, so that every array
        broadcasts against every other.
        """
        all_packed = (self.marker, *self.arguments.values())
        batch_rank = max(slot.batch_rank for packed in all_packed for slot in packed.slots)

        def align(packed: Packed) -> Packed:
            stacked_ranks = [
                np.ndim(array) - slot.rank - slot.batch_rank
                for array, slot in zip(packed.arrays, packed.slots)
            ]
            if max(stacked_ranks, default=0) <= 0:
                return packed
            arrays = []
            for array, stacked_rank, slot in zip(packed.arrays, stacked_ranks, packed.slots):
                if stacked_rank > 0:
                    new_axes = range(stacked_rank, stacked_rank + batch_rank - slot.batch_rank)
                    array = jnp.expand_dims(array, new_axes)
                arrays.append(array)
            return Packed.of(packed.with_arrays(arrays).value, packed.ranks)

        return self._map_arguments(align)

    @property
    def shape(self) -> Shape:
        """The batch shape. Reading it raises an error if the arguments do not broadcast."""
        events = self.aligned()
        argument_shapes = {}
        for name, packed in (events.arguments | {"expand": events.marker}).items():
            array_shapes = {f"{name}[{i}]": shape for i, shape in enumerate(packed.batch_shapes)}
            argument_shapes[name] = broadcast_batch_shapes(array_shapes)
        return broadcast_batch_shapes(argument_shapes)

    @property
    def counted(self) -> Mask:
        """A `(..., *positions)` mask of the positions that add a term to the log density."""
        return self.has_value & self.scored_mask

    @property
    def scored_mask(self) -> Mask:
        """The mask `scored=`, or true if there is none. It broadcasts against `(..., *positions)`.

        A concrete mask is returned as a NumPy array, so that it stays concrete under `jit`.
        """
        if self.scored is None:
            return np.ones((), bool)
        is_scored = self.aligned().arguments["scored"].value
        return np.asarray(is_scored) if is_concrete(is_scored) else is_scored

    @property
    def has_value(self) -> Mask:
        """A `(..., *positions)` mask of the positions at which at least one entry exists."""
        return self.exists.any(self.layout.step_axes)  # type: ignore[return-value]

    @property
    def exists(self) -> Mask:
        """A `(..., *event_shape)` mask of the entries that are neither padding nor gaps."""
        events = self.aligned()
        step_shape = self.layout.step_shape
        order = None if events.order is None else decode_order(events.order.value)
        is_in_series = before_end(self.layout.steps, unpack(events.lengths), order)
        is_in_series = is_in_series.reshape(
            is_in_series.shape[:-1] + self.layout.position_shape + (1,) * len(step_shape)
        )
        observed = np.ones(step_shape, bool) if events.observed is None else events.observed.value
        return is_in_series & (np.asarray(observed) if is_concrete(observed) else observed)

    @property
    def max_gaps(self) -> int | None:
        """An upper bound on the number of gaps in any one series, including its prefix.

        It is None if there are no gaps, if no bound is known, or if the network cannot use one.
        """
        layout = self.layout
        has_gaps = layout.prefix_has_gaps or self.observed is not None
        if not (has_gaps and counts_gaps(self.adapted_network)) or layout.is_restricted:
            return None
        prefix_bound = self._most_prefix_gaps
        steps_bound = self.most_gaps_in_steps
        return None if prefix_bound is None or steps_bound is None else prefix_bound + steps_bound

    @property
    def _most_prefix_gaps(self) -> int | None:
        layout = self.layout
        if not layout.prefix_has_gaps:
            return 0
        if self.prefix_lengths is not None:
            return None
        if layout.max_prefix_gaps is not None:
            return layout.max_prefix_gaps
        prefix = unpack(self.prefix)
        if not is_concrete(prefix):
            return layout.prefix_size
        is_gap = np.isnan(np.asarray(prefix)).any(layout.step_axes)
        return gap_bound(is_gap.sum(-1).max(initial=0))

    @property
    def most_gaps_in_steps(self) -> int | None:
        """An upper bound on the number of gaps among the steps of any one series, or None.

        Concrete gaps are counted. For traced gaps, the layout may hold a bound from earlier.
        """
        if self.observed is None:
            return 0
        exists = self.exists
        if not is_concrete(exists):
            return self.layout.max_gaps
        is_in_series = replace(self, observed=None).has_value
        is_gap = is_in_series & ~exists.all(self.layout.step_axes)
        position_axes = tuple(range(-len(self.layout.position_shape), 0))
        return gap_bound(np.sum(is_gap, position_axes).max(initial=0))

    @property
    def step_support(self) -> Constraint:
        """The support of one step, on the data's scale.

        If its bounds are arrays, they broadcast against whole events.
        """
        static_support = self.layout.support
        support = self.map(Event.supports) if static_support is None else static_support.tree
        transform = self.aligned().transform
        return support if transform is None else image(support, transform.value)

    def expand(self, shape: Shape) -> Self:
        """Returns a copy whose batch shape is broadcast to `shape`, without copying any array."""
        return replace(self.aligned(), marker=batch_marker(shape))

    def member(self, index: tuple[int, ...]) -> Self:
        """Returns the arguments of the event at `index` of the batch, with no batch axes."""

        def select_array(array: Array, batch_shape: Shape) -> Array:
            if not batch_shape:
                return array
            # As in broadcasting, axes are matched from the right, and those of size 1 are shared.
            trailing_index = index[len(index) - len(batch_shape) :]
            return array[tuple(i % size for i, size in zip(trailing_index, batch_shape))]

        def select_argument(packed: Packed) -> Packed:
            arrays = list(map(select_array, packed.arrays, packed.batch_shapes))
            return Packed.of(packed.with_arrays(arrays).value)

        return self.aligned()._map_arguments(select_argument)

    def event(self, index: tuple[int, ...]) -> Event:
        """Returns the `Event` at `index` of the batch, for use outside `map`."""
        arguments = {name: packed.value for name, packed in self.member(index).arguments.items()}
        return _build_event(self.layout, **arguments)

    def map(self, fn: Callable[..., PyTree], *args: Ranked, **options: Hashable) -> PyTree:
        """Computes `fn(event, *args, **options)` for each event, and stacks the results.

        The batch axes of `args` broadcast with those of the events, and `options` are static. The
        whole map is one program, which is compiled once for each `fn` and set of shapes.
        """
        arrays = [array for array, _ in args]
        ranks = tuple(rank for _, rank in args)
        max_gaps = self.max_gaps if fn in (*_SCORING_METHODS, Event.can_start) else None
        return _map(self, arrays, fn, ranks, tuple(options.items()), max_gaps)


def _build_event(layout: Layout, network: Network, head: Head, **arrays: Array) -> Event:
    """Builds an `Event` from the unpacked arguments of one member of a batch."""
    if "order" in arrays:
        arrays["order"] = decode_order(arrays["order"])
    event = Event(layout=layout, network=as_network(network), head=as_head(head), **arrays)  # type: ignore[arg-type]
    event = replace(event, network=event.network.with_prefix(layout.prefix_size))
    if layout.is_restricted:
        tracked_network, restricted_head = restricted_parts(event, event.network, event.head)
        return replace(event, network=tracked_network, head=restricted_head)
    return event.with_gaps_last()


@partial(quick_jit, static_argnums=(2, 3, 4, 5))
def _map(
    events: Events,
    args: list[PyTree],
    fn: Callable[..., PyTree],
    ranks: tuple[int, ...],
    options: tuple[tuple[str, Hashable], ...],
    max_gaps: int | None,
) -> PyTree:
    """The compiled body of `Events.map`. `ranks` holds the event rank of each of `args`."""
    arguments = events.aligned().arguments
    needs_widening = events.layout.in_float64 and default_float() == np.float32
    layout = events.layout.widened() if needs_widening else events.layout

    # The arrays of the distribution and of the call are flattened into one list, and mapped alike.
    model_leaves = [
        ranked for packed in arguments.values() for ranked in zip(packed.arrays, packed.ranks)
    ]
    call_leaves = [(leaf, rank) for arg, rank in zip(args, ranks) for leaf in jax.tree.leaves(arg)]
    ranked_leaves = model_leaves + call_leaves
    structure = jax.tree.structure((list(arguments.values()), args))

    def apply_to_event(*leaves: Array) -> PyTree:
        packed_arguments, event_args = jax.tree.unflatten(structure, leaves)
        values = {name: packed.value for name, packed in zip(arguments, packed_arguments)}
        event = _build_event(layout, **values)
        return fn(replace(event, max_gaps=max_gaps), *event_args, **dict(options))

    leaf_ranks = [rank for _, rank in ranked_leaves]
    batch_shape = np.broadcast_shapes(
        events.shape, *(batch_shape_of(*ranked) for ranked in call_leaves)
    )
    may_overflow_in_padding = (
        fn in _SCORING_METHODS
        and (events.lengths is not None or events.prefix_lengths is not None)
        and not events.adapted_network.traits.stays_finite
    )

    def apply_to_batch(*leaves: Array) -> PyTree:
        ranked = list(zip(leaves, leaf_ranks))
        compute = with_copied_constants(partial(broadcast_map, apply_to_event, ranked, batch_shape))
        # The guard goes outside the `vmap`, because JAX cannot batch the tangent of a network's
        # `custom_vjp`.
        return with_finite_gradients(compute) if may_overflow_in_padding else compute()

    device_layout = batch_layout(ranked_leaves, len(batch_shape))
    program = partial(in_float64, apply_to_batch) if needs_widening else apply_to_batch
    return with_layout(device_layout, program, *(leaf for leaf, _ in ranked_leaves))
