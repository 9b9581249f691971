"""Checks the values that a distribution's methods are given."""

import jax
import numpy as np
from jaxtyping import Array

from .._base.arrays import Mask, broadcast_batch_shapes, is_concrete, is_float, leading
from .._base.columns import matched, require_order
from .._base.containers import Data, as_array
from .batching import TABLE, Events


def as_value(name: str, value: Data, events: Events) -> Array:
    """An array of whole events, whose batch axes fit the distribution's."""
    names, event_shape = events.names("prefix"), events.layout.event_shape
    require_order(name, value, events.names(TABLE))
    has_columns = len(events.layout.step_shape) == 1
    value = matched(name, value, names) if has_columns else as_array(name, value)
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


def _in_support(value: Array, events: Events) -> np.ndarray | None:
    """For each position, or None if that cannot be known here and now."""
    layout = events.layout
    if not is_concrete(value) or value.size == 0:
        return None
    support = events.step_support
    if not is_concrete(support):
        return None
    values = np.asarray(value)
    if layout.step_shape and "observed" in events.parts:  # whose steps may be partly missing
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

    Left to the compiler, this test on a large constant takes it many seconds.
    """
    is_plain = events.layout.support is not None and "transform" not in events.parts
    if not is_plain or (inside := _in_support(value, events)) is None:
        return False
    if inside.all() and "observed" not in events.parts:
        return True
    if not is_concrete(counted := events.counted):
        return False
    has_steps = (
        "lengths" not in events.parts or counted.reshape(-1, events.layout.steps).any(1).all()
    )
    return bool(has_steps and (inside | ~counted).all())


def refuse_gaps(name: str, value: Array, events: Events) -> None:
    """Raises on a concrete NaN that is not padding."""
    if not (is_float(value) and is_concrete(value) and (gaps := np.isnan(np.asarray(value))).any()):
        return
    if is_concrete(exists := events.exists) and (count := (gaps & exists).sum()):
        advice = (
            "To integrate gaps out, pass `observed=~np.isnan(y)` to the distribution, or write "
            "`ardist.observe(name, d, y)` in place of `obs=y`."
            if events.takes_gaps
            else "For gaps in discrete data, write `ardist.observe(name, d, y)` and sample with "
            "`ardist.GapGibbs`; outside a model, fill them with `d.impute`."
            if events.layout.is_discrete
            else "To make gaps latent, write `ardist.observe(name, d, y)` in place of `obs=y`; "
            "outside a model, fill them with `d.impute`."
        )
        raise ValueError(
            f"`{name}` holds {count} NaN. {advice} For padding at the end, pass `lengths=`."
            + " For a table with holes, use `networks.AnyOrder`." * (not events.takes_gaps)
        )


def refuse_invalid(name: str, value: Array, events: Events, read: Mask | bool = True) -> None:
    """Raises on a concrete value outside the support, since nothing can be said of later steps."""
    counted = events.counted
    if not is_concrete(counted, read) or (inside := _in_support(value, events)) is None:
        return
    if (wrong := ~inside & counted & np.asarray(read)).any():
        layout, index = events.layout, tuple(np.argwhere(wrong)[0].tolist())
        found = np.broadcast_to(value, wrong.shape + layout.step_shape)[index]
        support = "" if layout.support is None else f" {layout.support.tree}"
        support += " under the `transform`" * ("transform" in events.parts)
        raise ValueError(
            f"`{name}` holds {found} at {index}, which is outside the head's support{support}. "
            "Correct it, use a head that allows it, or mark padding with `lengths=`."
        )
