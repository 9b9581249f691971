"""Tests the shape and the support of the values that a distribution's methods are passed."""

from __future__ import annotations

import jax
import numpy as np
from jaxtyping import Array

from .._util.arrays import batch_shape_of, broadcast_batch_shapes, is_concrete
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
    shapes = {"the distribution": events.shape, name: batch_shape_of(value, len(event_shape))}
    broadcast_batch_shapes(shapes)


def in_support(value: Array, events: Events) -> np.ndarray | None:
    """Returns a `(..., *positions)` mask of the values that are in the support.

    Returns None if `value` is empty, or if anything that the test needs is traced.
    """
    layout = events.layout
    if not is_concrete(value) or value.size == 0:
        return None
    support = events.step_support
    if not is_concrete(support):
        return None
    values = np.asarray(value)
    if layout.step_shape and events.observed is not None:
        # A vector step may be partly missing, and only its observed entries are tested.
        exists = events.exists
        if not is_concrete(exists):
            return None
        with jax.ensure_compile_time_eval():
            values = np.where(exists, values, support.feasible_like(np.zeros(layout.step_shape)))
    with jax.ensure_compile_time_eval(), np.errstate(invalid="ignore"):
        is_in_support = np.asarray(support(values))
        if layout.is_discrete:
            fits_dtype = values.astype(layout.dtype) == values
            is_in_support = is_in_support & fits_dtype.all(layout.step_axes)
    return is_in_support


def is_clean(value: Array, events: Events) -> bool:
    """Returns True if `value` is known to be in the support wherever the network will read it.

    `Event.log_prob` can then skip its test of the support, which XLA takes many seconds to fold
    for a large constant. A padded series must also have a value, since its step 0 is copied into
    the padding.
    """
    if events.layout.support is None or events.transform is not None:
        return False
    is_in_support = in_support(value, events)
    if is_in_support is None:
        return False
    if is_in_support.all() and events.observed is None:
        return True
    has_value = events.has_value
    if not is_concrete(has_value):
        return False
    has_steps = events.lengths is None or has_value.reshape(-1, events.layout.steps).any(1).all()
    return bool(has_steps and (is_in_support | ~has_value).all())
