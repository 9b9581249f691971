"""Decides what becomes of a gap: it is integrated out, made latent, or refused."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._data.containers import Data, as_array, as_flags
from .._util.arrays import Mask, is_concrete, is_float
from .._util.packing import Packed, unpack
from ..heads._interface import name_of
from ..networks._interface import counts_gaps
from .batch import Events
from .layout import before_end


class GapHandling(Enum):
    """What a network and a head allow. Each value tells the user how to get it."""

    INTEGRATED = (
        "To integrate gaps out, pass `observed=~np.isnan(y)` to the distribution, or write "
        "`ardist.observe(name, d, y)` in place of `obs=y`."
    )
    LATENT = (
        "To make gaps latent, write `ardist.observe(name, d, y)` in place of `obs=y`; outside a "
        "model, fill them with `d.impute`; in `fit`, pass `window=`. For a table with missing "
        "cells, use `ardist.tabular` with its default network."
    )
    LATENT_DISCRETE = (
        "For gaps in discrete data, write `ardist.observe(name, d, y)` and sample with "
        "`ardist.GapGibbs`; outside a model, fill them with `d.impute`; in `fit`, pass `window=`. "
        "For a table with missing cells, use `ardist.tabular` with its default network."
    )


def gap_handling(events: Events) -> GapHandling:
    network = events.adapted_network
    is_exact = network.traits.gaps is not None and network.is_exact_under(events.adapted_head)
    if (is_exact or network.traits.reads_positions) and not events.layout.is_restricted:
        return GapHandling.INTEGRATED
    return GapHandling.LATENT_DISCRETE if events.layout.is_discrete else GapHandling.LATENT


def integrates_gaps(events: Events) -> bool:
    return gap_handling(events) is GapHandling.INTEGRATED


def with_gaps_of(value: Array | np.ndarray, events: Events, most_gaps: int | None = None) -> Events:
    """Marks each NaN of `value` as not observed, if gaps can be integrated out.

    `most_gaps` bounds them in any one series, for when they are traced and cannot be counted.
    """
    if not integrates_gaps(events) or not is_float(value):
        return events
    if not is_concrete(value):
        return with_observed(~jnp.isnan(value), events, most_gaps)
    gaps, exists = np.isnan(np.asarray(value)), events.exists
    if not (gaps & exists if is_concrete(exists) else gaps).any():
        return events
    events = with_observed(~gaps, events, most_gaps)
    return _with_most_gaps(events, events.most_gaps_in_steps)  # They may be traced later on.


def with_observed(observed: Data | Mask, events: Events, most_gaps: int | None = None) -> Events:
    """Keeps only the values that `observed` marks, of those that were observed so far.

    `most_gaps` bounds the steps that it leaves out of any series, apart from the padding.
    """
    events = events.aligned()
    flags = _as_observed(observed, events)
    if events.observed is not None:
        most_gaps = None
        with jax.ensure_compile_time_eval():
            flags = events.observed.value & flags
    _refuse_partial_steps("observed", flags, events)
    events = replace(events, observed=Packed.of(flags, [len(events.layout.event_shape)]))
    _ = events.shape  # raises if the batch axes do not broadcast
    return _with_most_gaps(events, most_gaps)


def _with_most_gaps(events: Events, most_gaps: int | None) -> Events:
    """A network that has no use for the bound is not compiled again for each."""
    if not counts_gaps(events.adapted_network):
        return events
    return replace(events, layout=replace(events.layout, most_gaps=most_gaps))


def with_prefix_gaps(events: Events, most_gaps: int | None) -> Events:
    """Marks the prefix as having gaps, if the network can take them and it holds a NaN.

    `most_gaps` bounds those of any one series, for when they are traced and cannot be counted.
    """
    prefix, lengths, layout = unpack(events.prefix), unpack(events.prefix_lengths), events.layout
    takes_gaps = events.adapted_network.traits.gaps is not None
    if prefix is None or most_gaps == 0 or not (takes_gaps and is_float(prefix)):
        return events
    if is_concrete(prefix, lengths):
        exists = before_end(layout.prefix_size, lengths)
        gaps = np.isnan(np.asarray(prefix)) & exists[(..., *[None] * len(layout.step_shape))]
        _refuse_partial_steps("prefix", gaps, events)
        if not gaps.any():
            return events
    most_gaps = most_gaps if counts_gaps(events.adapted_network) else None
    layout = replace(layout, prefix_has_gaps=True, most_prefix_gaps=most_gaps)
    return replace(events, layout=layout)


def _as_observed(observed: Data | Mask, events: Events) -> Bool[Array, "..."]:
    """One flag for each entry of the events."""
    network, layout = events.adapted_network, events.layout
    if network.traits.gaps is None and not integrates_gaps(events):
        raise NotImplementedError(
            f"The network {name_of(network)} cannot integrate gaps out, so it refuses `observed=`. "
            "Make the gaps latent with `ardist.observe`, or use one of `ardist.filters` or "
            "`networks.AnyOrder`."
        )
    if not integrates_gaps(events):
        raise NotImplementedError(
            f"{name_of(network)} is not exact under the head {name_of(events.adapted_head)}, so it "
            "refuses `observed=`. Use the filter itself under its own `head`, or `ardist.observe`."
        )
    flags, shape = as_flags("observed", observed), layout.event_shape
    if flags.shape[-len(shape) :] == shape:
        return flags
    if flags.shape[-len(layout.position_shape) :] != layout.position_shape:
        raise ValueError(
            f"`observed` must end in the event shape {shape} or in the positions' shape "
            f"{layout.position_shape}, but has shape {flags.shape}."
        )
    numpy = np if is_concrete(flags) else jnp
    by_entry = numpy.asarray(flags).reshape(flags.shape + (1,) * len(layout.step_shape))
    return as_array("observed", numpy.broadcast_to(by_entry, flags.shape + layout.step_shape))


def _refuse_partial_steps(name: str, flags: Mask, events: Events) -> None:
    network, axes = events.adapted_network, events.layout.step_axes
    if network.traits.gaps != "entries" and is_concrete(flags):
        flags = np.asarray(flags)
        if count := (flags.any(axes) & ~flags.all(axes)).sum():
            raise NotImplementedError(
                f"`{name}` has {count} step(s) that are partly missing, but {name_of(network)} "
                "takes only whole steps as gaps. Mark all of each such step as missing."
            )
