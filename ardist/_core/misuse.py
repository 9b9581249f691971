"""Warns when NumPyro's per-element tools are aimed at steps, though they act on whole series."""

import warnings

import numpy as np
from numpyro.util import find_stack_level

from .._base.arrays import Shape, is_concrete, leading
from .._base.containers import Data, dates_of_rows
from .batching import Events


def warn_if_time_is_a_batch_axis(events: Events, value_batch: Shape) -> None:
    """A real panel has a value for each series; a plate or mask over time repeats a single one."""
    positions = events.layout.position_shape
    rank = len(positions)
    (marker,), (slot,) = events.parts["marker"].arrays, events.parts["marker"].slots
    expanded = marker.shape[-1 - slot.batch_rank : -1]
    if events.layout.steps <= 1 or expanded[-rank:] != positions:
        return
    parts = [part for name, part in events.aligned().items() if name != "marker"]
    own = [leading(*arg) for part in parts for arg in zip(part.arrays, part.ranks)]
    common = np.broadcast_shapes(value_batch, *own)
    if common[-rank:] != positions:
        warnings.warn(
            f"A `plate`, `mask` or `obs_mask` gave the distribution batch axes {positions}, the "
            f"shape of its steps, but the value has batch shape {value_batch}: the whole series "
            "is counted once for each step. These tools act on whole series. Drop the plate over "
            "time, and use `lengths=` for padding or `ardist.observe` for gaps.",
            stacklevel=find_stack_level(),
        )


def warn_if_ends_differ(events: Events, covariates: Data) -> None:
    """Each series is forecast from its own end, so one dated table cannot serve a ragged panel."""
    lengths, dates = events.parts.get("lengths"), dates_of_rows(covariates)
    is_shared = dates is not None and np.ndim(covariates) == 2
    if is_shared and lengths is not None and is_concrete(lengths) and np.ptp(lengths.value):
        warnings.warn(
            f"Every series gets the `covariates` that begin at {dates[0]}, but their `lengths` "
            "differ, and each goes on from its own end. Unless all end on one date, pass rows for "
            "each series: (series, horizon, C).",
            stacklevel=3,
        )
