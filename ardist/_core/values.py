"""Checks the values that a distribution's methods are given."""

import jax
import numpy as np
from jaxtyping import Array

from .._base.arrays import (
    Data,
    Mask,
    as_array,
    broadcast_batch_shapes,
    is_concrete,
    is_float,
    leading,
)
from .batching import Events


def as_value(name: str, value: Data, events: Events) -> Array:
    """An array of whole events, whose batch axes fit the distribution's."""
    value, event_shape = as_array(name, value), events.layout.event_shape
    if value.shape[value.ndim - len(event_shape) :] != event_shape:
        hint = " The prefix is not part of it." if "prefix" in events.parts else ""
        raise ValueError(
            f"`{name}` must end in the event shape {event_shape}, but has shape {value.shape}."
            + hint
        )
    shapes = {"the distribution": events.shape, name: leading(value, len(event_shape))}
    broadcast_batch_shapes(shapes)
    return value


def selected(values: np.ndarray, rows: Mask, step_rank: int) -> np.ndarray:
    """The entries of the chosen rows, flat."""
    values, rows = np.broadcast_arrays(values, rows.reshape(rows.shape + (1,) * step_rank))
    return values[rows]


def is_clean(value: Array, events: Events) -> bool:
    """Whether concrete values are in the support, as is step 0, which stands in for padding.

    Left to the compiler, this test on a large constant takes it many seconds.
    """
    layout = events.layout
    if layout.support is None or not is_concrete(value) or value.size == 0:
        return False
    values = np.asarray(value)
    with jax.ensure_compile_time_eval(), np.errstate(invalid="ignore"):
        inside = np.asarray(layout.support.tree(values))
        if layout.is_discrete:
            same = values.astype(layout.dtype) == values
            inside = inside & same.all(tuple(range(-len(layout.step_shape), 0)))
    if inside.all():
        return True
    if not is_concrete(counted := events.counted):
        return False
    has_steps = counted.reshape(-1, layout.steps).any(1).all()
    return bool(has_steps and (inside | ~counted).all())


def refuse_gaps(name: str, value: Array, events: Events) -> None:
    """Raises on a concrete NaN that is not padding."""
    if not (is_float(value) and is_concrete(value) and (gaps := np.isnan(np.asarray(value))).any()):
        return
    layout, counted = events.layout, events.counted
    if is_concrete(counted) and (count := selected(gaps, counted, len(layout.step_shape)).sum()):
        advice = (
            "NUTS cannot sample a gap in discrete data: fill gaps with `d.impute`, or split the "
            "series at them."
            if layout.is_discrete
            else "To make gaps latent, write `ardist.observe(name, d, y)` in place of `obs=y`; "
            "outside a model, fill them with `d.impute`."
        )
        raise ValueError(
            f"`{name}` holds {count} NaN. {advice} For padding at the end, pass `lengths=`."
        )
