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

ARRAYS = ("prefix", "covariates", "context", "lengths", "prefix_lengths", "observed", "scored")
# A forecast has one more, which says with which token its past has stopped. No user passes it.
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
    most_prefix_gaps: int | None = None,
    most_gaps: int | None = None,
    covariates_have_gaps: bool = False,
    **given: Data | None,
) -> Events:
    """Checks a distribution's arguments, of which `given` holds those in `ALL_ARRAYS`.

    `token` is from `code_token`. `expanded` is the batch shape that `expand` asked for.
    `most_prefix_gaps` and `most_gaps` bound the gaps of any one series in its prefix and in its
    steps, which may be traced by now.
    `covariates_have_gaps` allows a NaN among the covariates of a step whose value is a gap.
    """
    arrays = {name: as_array(name, value) for name, value in given.items() if value is not None}
    layout = find_layout(network, head, as_shape("event_shape", event_shape), arrays, token)
    layout = replace(layout, covariates_have_gaps=covariates_have_gaps and "covariates" in arrays)
    names = {*arrays, *["order"] * (order is not None)}
    layout = with_restrictions(layout, as_network(network.value), head.value, stop_token, names)
    if "prefix_lengths" in arrays and "prefix" not in arrays:
        raise ValueError("`prefix_lengths` says how much of `prefix` exists, but there is none.")
    for name, limit in {"lengths": layout.steps, "prefix_lengths": layout.prefix_size}.items():
        if name in arrays:
            arrays[name] = _as_lengths(name, arrays[name], limit)
    if "scored" in arrays:
        arrays["scored"] = _as_scored(arrays["scored"], layout)
    observed, ranks = arrays.pop("observed", None), array_ranks(layout)
    packed: dict[str, Any] = {name: Packed.of(x, [ranks[name]]) for name, x in arrays.items()}
    if order is not None:
        order = as_permutation("order", order, layout.steps)
        packed["order"] = Packed.of(encode_order(order), [1])
    if transform is not None:
        packed["transform"] = pack_transform(transform, layout)
    marker = batch_marker(expanded)
    events = Events(network=network, head=head, marker=marker, layout=layout, token=token, **packed)
    _ = events.shape  # raises if the batch axes do not broadcast

    _check_head(events.adapted_head, events.adapted_network, layout)
    if events.transform is not None and events.prefix is not None:
        refuse_varying(events.transform, layout, "`prefix`")
    events = events if observed is None else with_observed(observed, events, most_gaps)
    events = with_prefix_gaps(events, most_prefix_gaps)
    check_arguments(events)
    return events


def rebuild_events(old: Events, changes: dict[str, Any]) -> Events:
    """`build_events` on the arguments of `old`, with some of them changed."""
    parts = {k: getattr(old, k).repacked(changes[k]) for k in changes.keys() & {"network", "head"}}
    # Packing the arguments again would forget which axes `vmap` had stacked on them. So those
    # become ordinary batch axes first.
    events = replace(old, **parts).aligned()
    current = {name: unpack(getattr(events, name)) for name in (*ALL_ARRAYS, "transform")}
    current["order"] = None if events.order is None else decode_order(events.order.value)
    current["event_shape"], current["stop_token"] = old.layout.event_shape, old.layout.stop_token
    current["covariates_have_gaps"] = (
        old.layout.covariates_have_gaps and "covariates" not in changes
    )
    # New lengths may take in padding, but no term depends on it. Without any, conditionals do.
    if "observed" not in changes and changes.get("lengths", ...) is not None:
        current["most_gaps"] = old.layout.most_gaps
    if changes.keys() & {"prefix", "prefix_lengths", "stop_token"}:
        current["stopped_with"] = None  # A new prefix is a prompt.
    if not changes.keys() & {"prefix", "prefix_lengths"}:
        has_gaps = old.layout.prefix_has_gaps
        current["most_prefix_gaps"] = old.layout.most_prefix_gaps if has_gaps else 0
    return build_events(
        events.network,
        events.head,
        token=old.token,
        expanded=events.marker.batch_shapes[0],
        **current | {name: value for name, value in changes.items() if name not in parts},
    )


def array_ranks(layout: Layout) -> dict[str, int]:
    """For each of `ALL_ARRAYS`, how many trailing axes belong to one event."""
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
    if not event_shape:
        raise ValueError("`event_shape` needs at least one axis, but got (). Use 1 for one step.")
    if "context" in arrays and arrays["context"].ndim == 0:
        raise ValueError(
            "`context` must have shape (..., C), but has (). Use `context[..., None]`."
        )
    narrow = jax.dtypes.canonicalize_dtype
    structs = {name: jax.ShapeDtypeStruct(a.shape, narrow(a.dtype)) for name, a in arrays.items()}
    prefix_shape = arrays["prefix"].shape if "prefix" in arrays else None
    shapes = Shapes(
        event_shape, prefix_shape, structs.get("covariates"), structs.get("context"), token
    )
    layout = probe(network, head, shapes)
    needs_float64 = as_network(network.value).traits.needs_float64
    return replace(layout, in_float64=needs_float64 and layout.dtype == np.float32)


def _check_head(head: AbstractHead, network: AbstractNetwork, layout: Layout) -> None:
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
    flags, shape = as_flags("scored", scored), layout.position_shape
    if flags.shape[-len(shape) :] != shape:
        hint = " The prefix is not part of it." * bool(layout.prefix_size)
        raise ValueError(
            f"`scored` must end in the positions' shape {shape}, with a flag for each step, but "
            f"has shape {flags.shape}.{hint}"
        )
    return flags


def _as_lengths(name: str, lengths: Array, limit: int) -> Array:
    if lengths.dtype == bool or (is_float(lengths) and not is_concrete(lengths)):
        raise TypeError(f"`{name}` must hold integers, one per series, but is {lengths.dtype}.")
    if not is_concrete(lengths):
        return lengths.astype(int)
    values = np.asarray(lengths)
    if not np.all((values >= 0) & (values <= limit) & (values == np.round(values))):
        raise ValueError(f"`{name}` must hold integers from 0 to {limit}, but got {values}.")
    return as_array(name, values.astype(int))
