"""Checks the values that a distribution's methods are given."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from .._base.arrays import Mask, broadcast_batch_shapes, is_concrete, is_float, leading
from .._base.rounding import original
from .._data.containers import Data, as_array
from .batching import Events
from .series import Layout
from .tokens import after_stop


def as_value(name: str, value: Data, events: Events) -> Array:
    """An array of whole events, whose batch axes fit the distribution's."""
    value, event_shape = as_array(name, value), events.layout.event_shape
    if value.shape[value.ndim - len(event_shape) :] != event_shape:
        hint = " The prefix is not part of it." if events.prefix is not None else ""
        raise ValueError(
            f"`{name}` must end in the event shape {event_shape}, but has shape {value.shape}."
            + hint
        )
    shapes = {"the distribution": events.shape, name: leading(value, len(event_shape))}
    broadcast_batch_shapes(shapes)
    refuse_large_integers(name, value, events.layout)
    return value


def refuse_large_integers(name: str, value: Array, layout: Layout) -> None:
    if layout.is_discrete and layout.dtype == np.int32 and is_float(value) and is_concrete(value):
        values = np.asarray(original(value))
        if (large := values[np.isfinite(values) & (np.abs(values) >= 2**31)]).size:
            raise ValueError(
                f"`{name}` holds {large[0]:.0f}, which does not fit in int32. "
                "Call `numpyro.enable_x64()` first."
            )


def selected(values: np.ndarray, rows: Mask, step_rank: int) -> np.ndarray:
    """The entries of the chosen rows, flat."""
    values, rows = np.broadcast_arrays(values, rows.reshape(rows.shape + (1,) * step_rank))
    return values[rows]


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
    if not is_concrete(counted := events.counted):
        return False
    has_steps = events.lengths is None or counted.reshape(-1, events.layout.steps).any(1).all()
    return bool(has_steps and (inside | ~counted).all())


def refuse_invalid(
    name: str, value: Array, events: Events, read: Mask | bool = True, names: Any = None
) -> None:
    """Raises on a concrete value outside the support, since nothing can be said of later steps."""
    counted = events.counted
    if not is_concrete(counted, read) or (inside := in_support(value, events)) is None:
        return
    stop = events.layout.stop_token
    if (stray := after_stop(value, events.layout)).any():
        stray = stray & (np.asarray(value) != stop) & counted & np.asarray(read)
    if stray.any():
        index = tuple(np.argwhere(stray)[0].tolist())
        raise ValueError(
            f"`{name}` holds {np.broadcast_to(value, stray.shape)[index]} at {index}, after the "
            f"stop token, which is outside the support. Pad each sequence with {stop}."
        )
    if (wrong := ~inside & counted & np.asarray(read)).any():
        layout, index = events.layout, tuple(np.argwhere(wrong)[0].tolist())
        found = np.broadcast_to(value, wrong.shape + layout.step_shape)[index]
        support = "" if layout.support is None else f" {layout.support.tree}"
        support += " under the `transform`" * (events.transform is not None)
        where = f", in the column {names[index[-1]]!r}" if names and not layout.step_shape else ""
        raise ValueError(
            f"`{name}` holds {found} at {index}{where}, which is outside the head's "
            f"support{support}. Correct it, use a head that allows it, or mark padding with "
            "`lengths=`."
        )
