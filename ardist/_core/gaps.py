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
    """How a model can treat gaps. Each member's value is the advice for an error message."""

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
    """Returns the best treatment of gaps that the network and the head allow."""
    network = events.adapted_network
    is_exact = network.traits.gaps is not None and network.is_exact_under(events.adapted_head)
    if (is_exact or network.traits.reads_positions) and not events.layout.is_restricted:
        return GapHandling.INTEGRATED
    return GapHandling.LATENT_DISCRETE if events.layout.is_discrete else GapHandling.LATENT


def integrates_gaps(events: Events) -> bool:
    return gap_handling(events) is GapHandling.INTEGRATED


def with_gaps_of(value: Array | np.ndarray, events: Events, max_gaps: int | None = None) -> Events:
    """Marks each NaN of `value` as not observed, if the model can integrate gaps out.

    `max_gaps` is an upper bound on the number of gaps in any one series. It is needed only if
    `value` is traced, so that the gaps cannot be counted.
    """
    if not integrates_gaps(events) or not is_float(value):
        return events
    if not is_concrete(value):
        return with_observed(~jnp.isnan(value), events, max_gaps)
    is_nan = np.isnan(np.asarray(value))
    exists = events.exists
    is_new_gap = is_nan & exists if is_concrete(exists) else is_nan
    if not is_new_gap.any():
        return events
    events = with_observed(~is_nan, events, max_gaps)
    # The gaps are counted now, because the mask may be traced later on.
    return _with_most_gaps(events, events.most_gaps_in_steps)


def with_observed(observed: Data | Mask, events: Events, max_gaps: int | None = None) -> Events:
    """Adds a gap wherever `observed` is false, and keeps the gaps that `events` already has.

    `max_gaps` is an upper bound on the number of steps of any one series, apart from its padding,
    at which `observed` is false.
    """
    events = events.aligned()
    is_observed = _as_observed(observed, events)
    if events.observed is not None:
        max_gaps = None  # The bound does not include the earlier gaps.
        with jax.ensure_compile_time_eval():
            is_observed = events.observed.value & is_observed
    _refuse_partial_steps("observed", is_observed, events)
    events = replace(events, observed=Packed.of(is_observed, [len(events.layout.event_shape)]))
    _ = events.shape  # This raises if the batch axes do not broadcast.
    return _with_most_gaps(events, max_gaps)


def _with_most_gaps(events: Events, max_gaps: int | None) -> Events:
    """Records the bound only for a network that uses it, since each bound compiles a program."""
    if not counts_gaps(events.adapted_network):
        return events
    return replace(events, layout=replace(events.layout, max_gaps=max_gaps))


def with_prefix_gaps(events: Events, max_gaps: int | None) -> Events:
    """Records that the prefix has gaps, if the network takes gaps and the prefix may hold a NaN.

    `max_gaps` is an upper bound on the number of gaps in the prefix of any one series. It is
    needed only if the prefix is traced, so that the gaps cannot be counted.
    """
    layout = events.layout
    prefix = unpack(events.prefix)
    prefix_lengths = unpack(events.prefix_lengths)
    takes_gaps = events.adapted_network.traits.gaps is not None
    if prefix is None or max_gaps == 0 or not (takes_gaps and is_float(prefix)):
        return events
    if is_concrete(prefix, prefix_lengths):
        exists = before_end(layout.prefix_size, prefix_lengths)
        is_gap = np.isnan(np.asarray(prefix)) & exists[(..., *[None] * len(layout.step_shape))]
        _refuse_partial_steps("prefix", is_gap, events)
        if not is_gap.any():
            return events
    max_gaps = max_gaps if counts_gaps(events.adapted_network) else None
    layout = replace(layout, prefix_has_gaps=True, max_prefix_gaps=max_gaps)
    return replace(events, layout=layout)


def _as_observed(observed: Data | Mask, events: Events) -> Bool[Array, "..."]:
    """Checks that the model takes `observed=`, and returns the mask with a flag for each entry."""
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
    flags = as_flags("observed", observed)
    if flags.shape[-len(layout.event_shape) :] == layout.event_shape:
        return flags
    if flags.shape[-len(layout.position_shape) :] != layout.position_shape:
        raise ValueError(
            f"`observed` must end in the event shape {layout.event_shape} or in the positions' "
            f"shape {layout.position_shape}, but has shape {flags.shape}."
        )
    xp = np if is_concrete(flags) else jnp
    step_flags = xp.asarray(flags).reshape(flags.shape + (1,) * len(layout.step_shape))
    return as_array("observed", xp.broadcast_to(step_flags, flags.shape + layout.step_shape))


def _refuse_partial_steps(name: str, flags: Mask, events: Events) -> None:
    """Raises if `flags` differ within a step, unless the network takes single entries as gaps."""
    network, step_axes = events.adapted_network, events.layout.step_axes
    if network.traits.gaps != "entries" and is_concrete(flags):
        flags = np.asarray(flags)
        if num_partial := (flags.any(step_axes) & ~flags.all(step_axes)).sum():
            raise NotImplementedError(
                f"`{name}` has {num_partial} step(s) that are partly missing, but "
                f"{name_of(network)} takes only whole steps as gaps. Mark every entry of those "
                "steps as missing."
            )
