"""Builds `Events` from the arguments of a distribution, and checks their shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from numpyro.distributions.transforms import Transform

from .._data.containers import Data, as_array, as_flags, as_permutation
from .._util.arrays import Shape, as_shape, is_concrete, is_float
from .._util.packing import Packed, unpack
from ..heads._interface import AbstractHead, name_of
from ..networks._adapter import as_network
from ..networks._interface import AbstractNetwork
from .batch import Events, batch_marker
from .gaps import with_observed, with_prefix_gaps
from .layout import Layout, decode_order, encode_order
from .probe import Shapes, probe
from .tokens import with_restrictions
from .transform_shapes import pack_transform, refuse_varying
from .validation import check_arguments

# The constructor's arguments that are plain arrays.
ARRAYS = ("prefix", "covariates", "context", "lengths", "prefix_lengths", "observed", "scored")
# A forecast also holds the stop token that ended its past. Users never pass that array.
ALL_ARRAYS = (*ARRAYS, "stopped_with")


def build_events(
    network: Packed,
    head: Packed,
    event_shape: int | Shape,
    *,
    token: object | None,
    order: Data | None = None,
    transform: Transform | None = None,
    stop_token: int | Sequence[int] | None = None,
    expanded: Shape = (),
    max_prefix_gaps: int | None = None,
    max_gaps: int | None = None,
    covariates_have_gaps: bool = False,
    **array_arguments: Data | None,
) -> Events:
    """Checks the arguments of a distribution, and packs them into `Events`.

    The arguments that are not listed here are those of `AutoregressiveDistribution`.

    Args:
        token: The result of `code_token` for the network, the head and the transform.
        expanded: The batch shape that `expand` asked for.
        max_prefix_gaps: An upper bound on the number of gaps in the prefix of any one series. The
            caller passes it because a traced prefix cannot be counted.
        max_gaps: The same bound for the steps.
        covariates_have_gaps: Whether the covariates may be NaN at a step whose value is a gap.
        **array_arguments: The arguments that `ALL_ARRAYS` names.
    """
    arrays = {
        name: as_array(name, value) for name, value in array_arguments.items() if value is not None
    }
    layout = find_layout(network, head, as_shape("event_shape", event_shape), arrays, token)
    layout = replace(layout, covariates_have_gaps=covariates_have_gaps and "covariates" in arrays)
    argument_names = set(arrays)
    if order is not None:
        argument_names.add("order")
    layout = with_restrictions(
        layout, as_network(network.value), head.value, stop_token, argument_names
    )

    if "prefix_lengths" in arrays and "prefix" not in arrays:
        raise ValueError("`prefix_lengths` says how much of `prefix` exists, but there is none.")
    for name, limit in {"lengths": layout.steps, "prefix_lengths": layout.prefix_size}.items():
        if name in arrays:
            arrays[name] = _as_lengths(name, arrays[name], limit)
    if "scored" in arrays:
        arrays["scored"] = _as_scored(arrays["scored"], layout)

    observed = arrays.pop("observed", None)  # `with_observed` checks it against the other fields.
    ranks = _event_ranks(layout)
    fields: dict[str, Any] = {name: Packed.of(x, [ranks[name]]) for name, x in arrays.items()}
    if order is not None:
        order = as_permutation("order", order, layout.steps)
        fields["order"] = Packed.of(encode_order(order), [1])
    if transform is not None:
        fields["transform"] = pack_transform(transform, layout)
    marker = batch_marker(expanded)
    events = Events(network=network, head=head, marker=marker, layout=layout, token=token, **fields)
    _ = events.shape  # This raises if the batch axes do not broadcast.

    _check_head(events.adapted_head, events.adapted_network, layout)
    if events.transform is not None and events.prefix is not None:
        refuse_varying(events.transform, layout, "`prefix`")
    if observed is not None:
        events = with_observed(observed, events, max_gaps)
    events = with_prefix_gaps(events, max_prefix_gaps)
    check_arguments(events)
    return events


def rebuild_events(old_events: Events, changes: dict[str, Any]) -> Events:
    """Calls `build_events` with the arguments of `old_events`, overridden by `changes`."""
    old_layout = old_events.layout
    new_parts = {
        name: getattr(old_events, name).repacked(changes[name])
        for name in changes.keys() & {"network", "head"}
    }
    # Packing the arguments again would forget which of their axes `vmap` had stacked on. So those
    # axes become ordinary batch axes first.
    events = replace(old_events, **new_parts).aligned()
    arguments = {name: unpack(getattr(events, name)) for name in (*ALL_ARRAYS, "transform")}
    arguments["order"] = None if events.order is None else decode_order(events.order.value)
    arguments["event_shape"] = old_layout.event_shape
    arguments["stop_token"] = old_layout.stop_token
    arguments["covariates_have_gaps"] = (
        old_layout.covariates_have_gaps and "covariates" not in changes
    )
    # New lengths may reach into the old padding, whose gaps the bound did not count. No term
    # depends on those gaps, so the bound is kept. If the lengths are removed, the conditionals do
    # depend on them.
    removes_lengths = "lengths" in changes and changes["lengths"] is None
    if "observed" not in changes and not removes_lengths:
        arguments["max_gaps"] = old_layout.max_gaps
    if changes.keys() & {"prefix", "prefix_lengths", "stop_token"}:
        arguments["stopped_with"] = None  # A new prefix is a prompt, which stops nothing.
    if not changes.keys() & {"prefix", "prefix_lengths"}:
        has_gaps = old_layout.prefix_has_gaps
        arguments["max_prefix_gaps"] = old_layout.max_prefix_gaps if has_gaps else 0
    arguments |= {name: value for name, value in changes.items() if name not in new_parts}
    return build_events(
        events.network,
        events.head,
        token=old_events.token,
        expanded=events.marker.batch_shapes[0],
        **arguments,
    )


def _event_ranks(layout: Layout) -> dict[str, int]:
    """Returns, for each of `ALL_ARRAYS`, the number of trailing axes that belong to one event."""
    return dict.fromkeys(ALL_ARRAYS, 0) | {
        "prefix": 1 + len(layout.step_shape),
        "covariates": 2,
        "context": 1,
        "observed": len(layout.event_shape),
        "scored": len(layout.position_shape),
    }


def find_layout(
    network: Packed,
    head: Packed,
    event_shape: Shape,
    arrays: dict[str, Array],
    token: object | None,
) -> Layout:
    """Finds the layout of an event by tracing the network and the head on the arrays' shapes."""
    if not event_shape:
        raise ValueError("`event_shape` needs at least one axis, but got (). Use 1 for one step.")
    if "context" in arrays and arrays["context"].ndim == 0:
        raise ValueError(
            "`context` must have shape (..., C), but has (). Use `context[..., None]`."
        )
    structs = {
        name: jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(array.dtype))
        for name, array in arrays.items()
    }
    prefix_shape = arrays["prefix"].shape if "prefix" in arrays else None
    shapes = Shapes(
        event_shape, prefix_shape, structs.get("covariates"), structs.get("context"), token
    )
    layout = probe(network, head, shapes)
    needs_float64 = as_network(network.value).traits.needs_float64
    return replace(layout, in_float64=needs_float64 and layout.dtype == np.float32)


def _check_head(head: AbstractHead, network: AbstractNetwork, layout: Layout) -> None:
    """Raises if the head's traits do not suit the network or the number of positions."""
    if network.traits.needs_loc_scale and not head.traits.is_loc_scale:
        raise ValueError(
            f"{name_of(network)} gives a loc and a log scale first, but {name_of(head)} reads "
            "other outputs there. Use `StudentT()`, `Spline` or `Gaussian()`."
        )
    if head.traits.num_positions not in (None, layout.steps):
        raise ValueError(
            f"The head is for {head.traits.num_positions} positions, but `event_shape` "
            f"{layout.event_shape} has {layout.steps}."
        )


def _as_scored(scored: Array, layout: Layout) -> Array:
    flags = as_flags("scored", scored)
    position_shape = layout.position_shape
    if flags.shape[-len(position_shape) :] != position_shape:
        hint = " The prefix is not part of it." if layout.prefix_size else ""
        raise ValueError(
            f"`scored` must end in the positions' shape {position_shape}, with a flag for each "
            f"step, but has shape {flags.shape}.{hint}"
        )
    return flags


def _as_lengths(name: str, lengths: Array, limit: int) -> Array:
    """Returns `lengths` as integers. Concrete ones must be whole numbers from 0 to `limit`."""
    if lengths.dtype == bool or (is_float(lengths) and not is_concrete(lengths)):
        raise TypeError(f"`{name}` must hold integers, one per series, but is {lengths.dtype}.")
    if not is_concrete(lengths):
        return lengths.astype(int)
    values = np.asarray(lengths)
    if not np.all((values >= 0) & (values <= limit) & (values == np.round(values))):
        raise ValueError(f"`{name}` must hold integers from 0 to {limit}, but got {values}.")
    return as_array(name, values.astype(int))
