"""Turns the labelled values that a method is given into arrays, in the distribution's order."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Array

from .._core.batch import Events
from .._core.gaps import with_gaps_of
from .._core.layout import ValueLayout
from .._core.validation import check_digits
from .._core.values import require_whole_events
from .._data.alignment import Alignment, Role, as_one_series, is_labelled
from .._data.containers import as_unrounded
from .._data.frames import is_frame, is_instance
from .._data.labels import Labels
from .._data.timeseries.record import (
    TimeSeries,
    facts_of,
    prefix_size_of,
    rows_of,
    schedule_of,
    unmasked,
)
from .._util.arrays import is_concrete
from .._util.precision import refuse_lost_noise
from .construction import FROM_DATA, build, flag_roles, value_roles, with_ids_of_batches
from .seasons import allowed_uneven


def read_value(
    name: str, value: Any, events: Events, labels: Labels, reorders: bool
) -> tuple[Events, Labels, Array | np.ndarray]:
    """`value` as an array with all its digits, with the events and the labels that go with it."""
    if isinstance(value, TimeSeries):
        return _read_series(name, unmasked(value), events, labels)
    if labels.schema is not None and _is_rows(value):
        value = labels.schema.encode(name, value)
    if not is_labelled(value):
        return events, labels, _as_events(name, value, events)
    layout = events.layout
    if len(layout.event_shape) == 1 and layout.steps != 1:
        value = as_one_series(name, value, is_ambiguous=False)
    alignment = Alignment(labels.without(["value"]), 0, allowed_uneven(events.network.value))
    array = alignment.read(name, value, value_roles(layout), key="value", reorders=reorders)
    array = _as_events(name, array, events)
    if array.ndim == len(layout.event_shape):
        _refuse_one_series_for_a_panel(name, events)
    return events, with_ids_of_batches(alignment.finish(), events), array


def _as_events(name: str, value: Any, events: Events) -> Array | np.ndarray:
    require_whole_events(name, array := as_unrounded(name, value), events)
    return array


def _is_rows(value: Any) -> bool:
    return is_frame(value) or is_instance(value, "pandas", "Series")


def _read_series(
    name: str, data: TimeSeries, events: Events, labels: Labels
) -> tuple[Events, Labels, Array | np.ndarray]:
    """A `TimeSeries` brings its own prefix, covariates and lengths, unless others were given."""
    keeps = {k for k in (*FROM_DATA, "observed") if getattr(events, k) is not None}
    keeps -= labels.from_data
    keeps |= {"prefix_lengths"} if "prefix" in keeps else set()
    keeps |= {"covariates"} if events.covariates is None else set()
    events, labels = build(events, labels, {"data": data}, events.token, keeps)
    values, own = data.values, facts_of(data).names.get("columns")
    if own is not None and own != labels.names["columns"]:
        order = Alignment(labels, 0, "any").match_names(name, "columns", own, is_strict=True)
        values = values if order is None else values[..., order]
    if not facts_of(data).batch_shape:
        _refuse_one_series_for_a_panel(name, events)
    array = _as_events(name, values, events)
    facts = facts_of(data)
    if facts.is_ragged and "lengths" in keeps:  # Those may reach into the data's padding.
        events = with_gaps_of(array, events)
    elif facts.has_gaps:
        events = with_gaps_of(array, events, facts.most_gaps)
    return events, labels, array


def check_digits_of_series(
    name: str, data: TimeSeries, layout: ValueLayout, covariates: Array | None
) -> None:
    """The rule of precision for a `TimeSeries`. Any `covariates` take the place of its own."""
    # It was measured when it was read, and so is refused even if `jit` has rounded it since.
    may_be_rounded = not isinstance(data.values, np.ndarray) or data.values.dtype == np.float32
    holds_counts = layout.is_discrete or (layout.has_masses and not facts_of(data).has_fractions)
    if may_be_rounded and not holds_counts:
        refuse_lost_noise(f"`{name}`", facts_of(data).lost_noise)
    if is_concrete(data) and facts_of(data).schedule is not None:
        values, rows = schedule_of(data).unfolded(rows_of(data)), prefix_size_of(data) + len(data)
        inputs = data.covariates if covariates is None else covariates
        check_digits(name, values, np.array(True), layout, rows, inputs)


def _refuse_one_series_for_a_panel(name: str, events: Events) -> None:
    if events.lengths is not None and np.size(events.lengths.value) > 1:
        raise ValueError(
            f"`{name}` is one series, but `lengths` has shape {np.shape(events.lengths.value)}, as "
            "for a panel. Pass all the series, or `.to_numpy()` to score this one at each length."
        )


def read_flags(name: str, flags: Any, events: Events, labels: Labels) -> Any:
    """`observed=`, or an entry for each series such as `mask=`, in the distribution's order."""
    if not is_labelled(flags):
        return flags
    alignment = Alignment(labels, 0, allowed_uneven(events.network.value))
    if labels.schema is not None and name == "observed" and is_frame(flags):
        flags = labels.schema.in_order(name, flags)
    roles: list[Role] = flag_roles(flags, events.layout) if name == "observed" else ["series"]
    flags = alignment.read(name, flags, roles, key="flags")
    alignment.finish()
    return flags


def read_like_values(name: str, array: Any, layout: ValueLayout, labels: Labels) -> Any:
    """An array that broadcasts against the values, in the order of their `labels`."""
    if not is_labelled(array):
        return array
    alignment = Alignment(labels, 0, "any")
    array = alignment.read(name, array, value_roles(layout), key="bounds")
    alignment.finish()
    return array


def read_single_steps(
    name: str, value: Any, layout: ValueLayout
) -> tuple[Labels, Array | np.ndarray]:
    """The labels and the unrounded array of values that have no network or prefix to match."""
    if isinstance(value, TimeSeries):
        check_digits_of_series(name, data := unmasked(value), layout, None)
        return labels_of_series(data), data.values
    alignment = Alignment(Labels(), 0, "weekdays")
    array = as_unrounded(name, alignment.read(name, value, value_roles(layout), key="value"))
    check_digits(name, array, np.array(True), layout, layout.steps)
    return alignment.finish(), array


def labels_of_series(data: TimeSeries) -> Labels:
    facts = facts_of(data)
    labels = Labels(names=facts.names, schedule=facts.schedule, from_data=frozenset({"lengths"}))
    labels = replace(labels, coding=facts.coding).with_ids(data.ids, ["data"])
    if facts.schedule is None:
        return labels
    return labels.with_times(facts.schedule.timeline, ["data"])
