"""Warns when NumPyro's per-element tools are aimed at steps, though they act on whole series."""

import warnings
from typing import Any

import numpy as np
from jaxtyping import Array
from numpyro.distributions import MaskedDistribution
from numpyro.util import find_stack_level

from ._arguments import as_value
from ._arrays import Shape
from ._batching import Events, leading


def warn_if_time_is_a_batch_axis(events: Events, value_batch: Shape) -> None:
    """A real panel has a value for each series; a plate or mask over time repeats a single one."""
    positions = events.layout.position_shape
    rank = len(positions)
    if events.layout.steps <= 1 or events.expanded[-rank:] != positions:
        return
    parts = events.aligned().values()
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


class SeriesMask(MaskedDistribution):
    """NumPyro's mask, which checks the value before broadcasting hides its shape."""

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        base: Any = self.base_dist
        value = as_value("value", value, base._events)
        warn_if_time_is_a_batch_axis(base._events, leading(value, self.event_dim))
        return super().log_prob(value)
