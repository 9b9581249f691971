"""Decides what becomes of a gap: it is integrated out, made latent, or refused."""

from dataclasses import replace
from enum import Enum

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._data.containers import Data, as_array, as_flags
from .._util.arrays import Mask, gap_bound, is_concrete, is_float
from .._util.packing import Packed, unpack
from ..heads._interface import name_of
from .batch import Events
from .layout import Layout, before_end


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

    `most_gaps` is for a `value` that is traced, whose gaps cannot be counted here.
    """
    if not integrates_gaps(events) or not is_float(value):
        return events
    if not is_concrete(value):
        return with_observed(~jnp.isnan(value), events, most_gaps)
    gaps, exists = np.isnan(np.asarray(value)), events.exists
    if not (gaps & exists if is_concrete(exists) else gaps).any():
        return events
    return with_observed(~gaps, events, _gap_bound(~gaps, events.layout))


def with_observed(observed: Data | Mask, events: Events, most_gaps: int | None = None) -> Events:
    """Keeps only the values that `observed` marks, of those that were observed so far.

    `most_gaps` bounds the steps that it leaves out of any series, before the last that it keeps.
    """
    events = events.aligned()
    flags = _as_observed(observed, events)
    if events.observed is not None:
        most_gaps = None
        with jax.ensure_compile_time_eval():
            flags = events.observed.value & flags
    _refuse_partial_steps("observed", flags, events)
    layout = events.layout
    if events.adapted_network.traits.counts_gaps:
        layout = replace(layout, most_gaps=most_gaps)
    events = replace(events, observed=Packed.of(flags, [len(layout.event_shape)]), layout=layout)
    _ = events.shape  # raises if the batch axes do not broadcast
    return events


def most_gaps_of(events: Events) -> int | None:
    """A bound on the steps of any series that are gaps, if it is known and the network uses it."""
    layout = events.layout
    counts = events.observed is not None and events.adapted_network.traits.counts_gaps
    if not counts or layout.prefix_has_gaps or events.order is not None or not layout.steps:
        return None
    observed = unpack(events.observed)
    return _gap_bound(np.asarray(observed), layout) if is_concrete(observed) else layout.most_gaps


def _gap_bound(observed: np.ndarray, layout: Layout) -> int | None:
    """The gaps after a series' last value do not count, since no term depends on them."""
    is_whole = observed.all(layout.step_axes).reshape(-1, layout.steps)
    has_later_value = np.maximum.accumulate(is_whole[:, ::-1], 1)[:, ::-1]
    return gap_bound((has_later_value & ~is_whole).sum(1).max(initial=0))


def with_prefix_gaps(events: Events) -> Events:
    """Marks the prefix as having gaps, if the network can take them and it holds a NaN."""
    prefix, lengths, layout = unpack(events.prefix), unpack(events.prefix_lengths), events.layout
    if prefix is None or events.adapted_network.traits.gaps is None or not is_float(prefix):
        return events
    if is_concrete(prefix, lengths):
        exists = before_end(layout.prefix_size, lengths)
        gaps = np.isnan(np.asarray(prefix)) & exists[(..., *[None] * len(layout.step_shape))]
        _refuse_partial_steps("prefix", gaps, events)
        if not gaps.any():
            return events
    return replace(events, layout=replace(layout, prefix_has_gaps=True))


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
