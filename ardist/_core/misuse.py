"""Warns when NumPyro's per-element tools are aimed at steps, though they act on whole series."""

import warnings

import numpy as np
from numpyro.util import find_stack_level

from .._base.arrays import Shape, leading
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
