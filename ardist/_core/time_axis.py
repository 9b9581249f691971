"""Refuses a plate or a mask over steps. In NumPyro they act on whole events, which are series."""

from __future__ import annotations

import numpy as np

from .._util.arrays import Shape
from .batch import Events


def refuse_time_as_a_batch_axis(events: Events, value_batch: Shape) -> None:
    """A real panel has a value for each series; a plate or mask over time repeats a single one."""
    positions = events.layout.position_shape
    rank = len(positions)
    (marker,), (slot,) = events.marker.arrays, events.marker.slots
    expanded = marker.shape[-1 - slot.batch_rank : -1]
    if events.layout.steps <= 1 or expanded[-rank:] != positions:
        return
    own = [shape for packed in events.aligned().arguments.values() for shape in packed.batch_shapes]
    common = np.broadcast_shapes(value_batch, *own)
    if common[-rank:] != positions:
        raise ValueError(
            f"A `plate`, `mask` or `obs_mask` gave the distribution batch axes {positions}, the "
            f"shape of its steps, but the value has batch shape {value_batch}: the whole series "
            "would be counted once for each step. These tools act on whole series. Drop the plate "
            "over time, and use `lengths=` for padding or `ardist.observe` for gaps."
        )
