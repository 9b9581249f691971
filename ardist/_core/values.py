"""The shape of the values that a distribution's methods are given, and their support."""

from __future__ import annotations

import jax
import numpy as np
from jaxtyping import Array

from .._util.arrays import broadcast_batch_shapes, is_concrete, leading
from .batch import Events


def require_whole_events(name: str, value: Array | np.ndarray, events: Events) -> None:
    """Raises unless `value` holds whole events, whose batch axes fit the distribution's."""
    event_shape = events.layout.event_shape
    if value.shape[value.ndim - len(event_shape) :] != event_shape:
        hint = " The prefix is not part of it." if events.prefix is not None else ""
        raise ValueError(
            f"`{name}` must end in the event shape {event_shape}, but has shape {value.shape}."
            + hint
        )
    shapes = {"the distribution": events.shape, name: leading(value, len(event_shape))}
    broadcast_batch_shapes(shapes)


def in_support(value: Array, events: Events) -> np.ndarray | None:
    """Whether the value at each position is in the support, or None if either is traced."""
    layout = events.layout
    if not is_concrete(value) or value.size == 0:
        return None
    support = events.step_support
    if not is_concrete(support):
        return None
    values = np.asarray(value)
    if layout.step_shape and events.observed is not None:  # whose steps may be partly missing
        if not is_concrete(exists := events.exists):
            return None
        with jax.ensure_compile_time_eval():
            values = np.where(exists, values, support.feasible_like(np.zeros(layout.step_shape)))
    with jax.ensure_compile_time_eval(), np.errstate(invalid="ignore"):
        inside = np.asarray(support(values))
        if layout.is_discrete:
            same = values.astype(layout.dtype) == values
            inside = inside & same.all(layout.step_axes)
    return inside


def is_clean(value: Array, events: Events) -> bool:
    """Whether concrete values are in the support, as is step 0, which stands in for padding.

    It is tested here, because XLA takes many seconds to fold the test of a large constant.
    """
    is_plain = events.layout.support is not None and events.transform is None
    if not is_plain or (inside := in_support(value, events)) is None:
        return False
    if inside.all() and events.observed is None:
        return True
    if not is_concrete(has_value := events.has_value):
        return False
    has_steps = events.lengths is None or has_value.reshape(-1, events.layout.steps).any(1).all()
    return bool(has_steps and (inside | ~has_value).all())
