"""Refuses a plate or a mask over the steps. NumPyro applies both to whole events, here series."""

from __future__ import annotations

import numpy as np

from .._util.arrays import Shape
from .batch import Events


def refuse_time_as_a_batch_axis(events: Events, value_batch_shape: Shape) -> None:
    """Raises if `expand` gave the distribution batch axes that seem to be meant for its steps.

    A plate or a mask over time expands the batch to the shape of the positions, and so repeats one
    series for each step. A real panel of that shape differs: its value, or one of its arguments,
    has those batch axes too.
    """
    position_shape = events.layout.position_shape
    rank = len(position_shape)
    (marker,) = events.marker.arrays
    (slot,) = events.marker.slots
    expanded_shape = marker.shape[-1 - slot.batch_rank : -1]
    if events.layout.steps <= 1 or expanded_shape[-rank:] != position_shape:
        return
    arguments = events.aligned().arguments.values()
    argument_shapes = [shape for packed in arguments for shape in packed.batch_shapes]
    unexpanded_shape = np.broadcast_shapes(value_batch_shape, *argument_shapes)
    if unexpanded_shape[-rank:] != position_shape:
        raise ValueError(
            f"A `plate`, `mask` or `obs_mask` gave the distribution batch axes {position_shape}, "
            f"the shape of its steps, but the value has batch shape {value_batch_shape}: the whole "
            "series would be counted once for each step. These tools act on whole series. Drop the "
            "plate over time, and use `lengths=` for padding or `ardist.observe` for gaps."
        )
