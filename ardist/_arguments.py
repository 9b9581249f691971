"""Checks the arguments of a distribution and of its methods."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ._arrays import (
    Shape,
    as_array,
    as_permutation,
    as_shape,
    broadcast_batch_shapes,
    is_concrete,
    is_float,
)
from ._batching import Events, leading
from ._event import Layout
from ._packing import Packed
from ._probe import Shapes, probe

ARRAYS = ("prefix", "covariates", "context", "lengths", "prefix_lengths")


def build_events(
    network: Packed, head: Packed, event_shape: Any, order: Any, expanded: Shape, **given: Any
) -> Events:
    arrays = {name: as_array(name, given[name]) for name in ARRAYS if given[name] is not None}
    event_shape = as_shape("event_shape", event_shape)
    if not event_shape:
        raise ValueError("`event_shape` needs at least one axis, but got (). Use 1 for one step.")
    if "context" in arrays and arrays["context"].ndim == 0:
        raise ValueError(
            "`context` must have shape (..., C), but has (). Use `context[..., None]`."
        )
    structs = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in arrays.items()}
    prefix_shape = arrays["prefix"].shape if "prefix" in arrays else None
    shapes = Shapes(event_shape, prefix_shape, structs.get("covariates"), structs.get("context"))
    layout = probe(network, head, shapes)

    parts = {"network": network, "head": head, "marker": Packed.of(np.zeros((), np.float32))}
    if order is not None:
        order = as_permutation("order", order, layout.steps)
        if is_concrete(order):
            layout = replace(layout, order=np.asarray(order, np.int32).tobytes())
        else:
            parts["traced_order"] = Packed.of(order)
    _check_positions(network.value, head.value, layout, order)
    before = _prefix_size(arrays, layout)
    if "prefix_lengths" in arrays and "prefix" not in arrays:
        raise ValueError("`prefix_lengths` says how much of `prefix` exists, but there is none.")
    for name, limit in {"lengths": layout.steps, "prefix_lengths": before}.items():
        if name in arrays:
            arrays[name] = _as_lengths(name, arrays[name], limit)
    ranks = {"prefix": 1 + len(layout.step_shape), "covariates": 2, "context": 1}
    parts |= {name: Packed.of(array, [ranks.get(name, 0)]) for name, array in arrays.items()}
    events = Events(parts, layout, expanded)
    _ = events.shape  # raises if the batch axes do not broadcast
    _check_inputs(arrays, layout, order, getattr(network.value, "vocab_size", None))
    return events


def _check_positions(network: Any, head: Any, layout: Layout, order: Any) -> None:
    """A part may declare the positions, or the order, that it was built for."""
    if (count := getattr(head, "num_positions", layout.steps)) != layout.steps:
        raise ValueError(
            f"The head is for {count} positions, but `event_shape` {layout.event_shape} has "
            f"{layout.steps}."
        )
    expected = getattr(network, "expected_order", None)
    if expected is not None and is_concrete(order):
        found = tuple(range(layout.steps) if order is None else order.tolist())
        if found != expected:
            raise ValueError(
                f"The network is causal under the order {np.array(expected)}, but the "
                f"distribution's is {np.array(found)}. Pass the same `order` to both."
            )


def _prefix_size(arrays: dict[str, Array], layout: Layout) -> int:
    return arrays["prefix"].shape[-1 - len(layout.step_shape)] if "prefix" in arrays else 0


def _as_lengths(name: str, lengths: Array, limit: int) -> Array:
    if lengths.dtype == bool or (is_float(lengths) and not is_concrete(lengths)):
        raise TypeError(f"`{name}` must hold integers, one per series, but is {lengths.dtype}.")
    if not is_concrete(lengths):
        return lengths.astype(int)
    values = np.asarray(lengths)
    if not np.all((values >= 0) & (values <= limit) & (values == np.round(values))):
        raise ValueError(f"`{name}` must hold integers from 0 to {limit}, but got {values}.")
    return as_array(name, values.astype(int))


def _within(lengths: Any, size: int, order: Any = None) -> np.ndarray:
    """Which of `size` stored positions come before each series' end."""
    steps = np.arange(size) if order is None else np.argsort(np.asarray(order))
    return steps < np.asarray(size if lengths is None else lengths)[..., None]


def _select(values: Any, rows: np.ndarray, step_rank: int) -> np.ndarray:
    values, rows = np.broadcast_arrays(values, rows.reshape(rows.shape + (1,) * step_rank))
    return values[rows]


def _check_inputs(arrays: dict[str, Array], layout: Layout, order: Any, vocab: int | None) -> None:
    """Checks the values that the network will read, where they are concrete and not padding."""
    lengths, prefix_lengths = arrays.get("lengths"), arrays.get("prefix_lengths")
    if not is_concrete(lengths, prefix_lengths, order):
        return
    before = _prefix_size(arrays, layout)
    exists, counted = _within(prefix_lengths, before), _within(lengths, layout.steps, order)
    concrete = {name: np.asarray(array) for name, array in arrays.items() if is_concrete(array)}
    read = {"context": concrete.get("context", np.zeros(0)).ravel()}
    if "prefix" in concrete:
        read["prefix"] = _select(concrete["prefix"], exists, len(layout.step_shape))
    if "covariates" in concrete:
        halves = np.split(concrete["covariates"], [before], axis=-2)
        read["covariates"] = np.concatenate(list(map(_select, halves, (exists, counted), (1, 1))))
    for name, values in read.items():
        if (bad := values[~np.isfinite(values)]).size:
            raise ValueError(
                f"`{name}` must be finite, but holds {bad[0]}. Fill the gap, or mark padding at "
                "the end with `lengths=` or `prefix_lengths=`."
            )
    prefix = read.get("prefix", np.zeros(0))
    if not jnp.issubdtype(layout.dtype, jnp.floating) and (bad := prefix[prefix % 1 != 0]).size:
        raise ValueError(f"The head is discrete, so `prefix` must hold integers, not {bad[0]}.")
    if vocab is not None:
        _check_vocabulary(prefix, layout, vocab)


def _check_vocabulary(prefix: np.ndarray, layout: Layout, vocab: int) -> None:
    reads = f"The network reads the integers 0..{vocab - 1} (its `vocab_size` is {vocab})"
    if (bad := prefix[(prefix < 0) | (prefix >= vocab)]).size:
        raise ValueError(f"{reads}, but `prefix` holds {bad[0]}.")
    if not layout.is_discrete:
        raise ValueError(f"{reads}, but the head is continuous. Use a discrete head.")
    support = None if layout.support is None else layout.support.tree
    if (largest := getattr(support, "upper_bound", 0)) >= vocab:
        raise ValueError(f"{reads}, but the head gives values up to {largest}.")


def as_value(name: str, value: Any, events: Events) -> Array:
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


def counted_positions(events: Events, order: Any) -> np.ndarray | None:
    """Which positions are not padding, `(..., *positions)`; None if that is traced."""
    layout, part = events.layout, events.aligned().get("lengths")
    lengths = None if part is None else part.value
    if not is_concrete(lengths, order):
        return None
    counted = _within(lengths, layout.steps, order)
    return counted.reshape(counted.shape[:-1] + layout.position_shape)


def is_clean(value: Array, events: Events, order: Any) -> bool:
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
    if (counted := counted_positions(events, order)) is None:
        return False
    has_steps = counted.reshape(-1, layout.steps).any(1).all()
    return bool(has_steps and (inside | ~counted).all())


def refuse_gaps(name: str, value: Array, events: Events, order: Any) -> None:
    """Raises on a concrete NaN that is not padding."""
    if not (is_float(value) and is_concrete(value) and (gaps := np.isnan(np.asarray(value))).any()):
        return
    layout, counted = events.layout, counted_positions(events, order)
    if counted is not None and (count := _select(gaps, counted, len(layout.step_shape)).sum()):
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
