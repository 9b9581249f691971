"""Turns the labelled values that a method receives into arrays, in the distribution's order."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Array

from .._core.batch import Events
from .._core.gaps import with_gaps_of
from .._core.layout import ValueLayout
from .._core.validation import check_digits
from .._core.values import require_whole_events
from .._data.alignment import Alignment, Role, as_one_series, is_labelled
from .._data.containers import Data, as_unrounded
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
from .construction import FROM_DATA, build, flag_roles, tie_batched_arguments_to_ids, value_roles
from .seasons import allowed_uneven


def read_value(
    name: str, value: Data, events: Events, labels: Labels, reorders: bool
) -> tuple[Events, Labels, Array | np.ndarray]:
    """Reads the values that a method of a distribution was passed.

    Args:
        name: The name of the method's argument, for error messages.
        value: The values, in any container. They may be a `TimeSeries`.
        events: The distribution's events.
        labels: The distribution's labels.
        reorders: Whether the series and a table's columns may come in another order than the
            distribution's. If False, another order is refused.

    Returns:
        The events and the labels that go with `value`, and `value` as an unrounded array. Only a
        `TimeSeries` changes the events.
    """
    if isinstance(value, TimeSeries):
        return _read_series(name, unmasked(value), events, labels)
    if labels.schema is not None and _is_frame_or_row(value):
        value = labels.schema.encode(name, value)
    if not is_labelled(value):
        return events, labels, _as_event_array(name, value, events)
    layout = events.layout
    if len(layout.event_shape) == 1 and layout.steps != 1:
        value = as_one_series(name, value, is_ambiguous=False)
    alignment = Alignment(labels.without(["value"]), 0, allowed_uneven(events.network.value))
    array = alignment.read(name, value, value_roles(layout), key="value", reorders=reorders)
    array = _as_event_array(name, array, events)
    if array.ndim == len(layout.event_shape):
        _refuse_one_series_for_a_panel(name, events)
    return events, tie_batched_arguments_to_ids(alignment.finish(), events), array


def require_column_order(name: str, value: Data, labels: Labels) -> None:
    """Raises if a table's columns are in another order, for a result that has an entry for each."""
    if labels.schema is None or not _is_frame_or_row(value):
        return
    if labels.schema.is_shuffled(value):
        raise ValueError(
            f"`{name}` has its columns in another order than the model, whose order the result "
            f"would have. Pass `{name}[{list(labels.schema.names)}]`."
        )


def _as_event_array(name: str, value: Data, events: Events) -> Array | np.ndarray:
    """Converts `value` to an unrounded array, and raises unless it holds whole events."""
    array = as_unrounded(name, value)
    require_whole_events(name, array, events)
    return array


def _is_frame_or_row(value: object) -> bool:
    return is_frame(value) or is_instance(value, "pandas", "Series")


def _read_series(
    name: str, data: TimeSeries, events: Events, labels: Labels
) -> tuple[Events, Labels, Array | np.ndarray]:
    """Does the work of `read_value` for a `TimeSeries`.

    The prefix, covariates and lengths of `data` replace those of the distribution, except for any
    that the user passed to the distribution directly.
    """
    protected_names = {
        argument
        for argument in (*FROM_DATA, "observed")
        if getattr(events, argument) is not None and argument not in labels.from_data
    }
    if "prefix" in protected_names:
        protected_names.add("prefix_lengths")
    if events.covariates is None:  # A model without covariates ignores those of `data`.
        protected_names.add("covariates")
    events, labels = build(events, labels, {"data": data}, events.token, protected_names)
    facts = facts_of(data)
    values = data.values
    columns = facts.names.get("columns")
    if columns is not None and columns != labels.names["columns"]:
        order = Alignment(labels, 0, "any").match_names(name, "columns", columns, is_strict=True)
        if order is not None:
            values = values[..., order]
    if not facts.batch_shape:
        _refuse_one_series_for_a_panel(name, events)
    array = _as_event_array(name, values, events)
    if facts.is_ragged and "lengths" in protected_names:
        # The user's lengths may reach into the padding, whose NaNs `facts.max_gaps` leaves out.
        events = with_gaps_of(array, events)
    elif facts.has_gaps:
        events = with_gaps_of(array, events, facts.max_gaps)
    return events, labels, array


def check_digits_of_series(
    name: str, data: TimeSeries, layout: ValueLayout, covariates: Array | None
) -> None:
    """Raises if float32 would lose the noise of a `TimeSeries`.

    If `covariates` is not None, it takes the place of the covariates of `data`.
    """
    facts = facts_of(data)
    # The noise was measured when the data were read, so this check works even if `jit` has rounded
    # the values since.
    may_be_rounded = not isinstance(data.values, np.ndarray) or data.values.dtype == np.float32
    holds_counts = layout.is_discrete or (layout.has_masses and not facts.has_fractions)
    if may_be_rounded and not holds_counts:
        refuse_lost_noise(f"`{name}`", facts.lost_noise)
    if is_concrete(data) and facts.schedule is not None:
        values = schedule_of(data).unfolded(rows_of(data))
        num_rows = prefix_size_of(data) + len(data)
        row_covariates = data.covariates if covariates is None else covariates
        check_digits(name, values, np.array(True), layout, num_rows, row_covariates)


def _refuse_one_series_for_a_panel(name: str, events: Events) -> None:
    if events.lengths is not None and np.size(events.lengths.value) > 1:
        raise ValueError(
            f"`{name}` is one series, but `lengths` has shape {np.shape(events.lengths.value)}, as "
            "for a panel. Pass all the series, or `.to_numpy()` to score this one at each length."
        )


def read_flags(name: str, flags: Any, events: Events, labels: Labels) -> Any:
    """Puts `flags` in the distribution's order. Flags without labels are returned unchanged.

    If `name` is `"observed"`, the flags are shaped like the values. Any others, such as `mask` or
    `weights`, have one entry for each series.
    """
    if not is_labelled(flags):
        return flags
    alignment = Alignment(labels, 0, allowed_uneven(events.network.value))
    if labels.schema is not None and name == "observed" and is_frame(flags):
        flags = labels.schema.in_order(name, flags)
    roles: list[Role] = flag_roles(flags, events.layout) if name == "observed" else ["series"]
    flags = alignment.read(name, flags, roles, key="flags")
    alignment.finish()
    return flags


def read_like_values(name: str, array: Data, layout: ValueLayout, labels: Labels) -> Data:
    """Puts an array that broadcasts against the values in the order of the values' `labels`."""
    if not is_labelled(array):
        return array
    alignment = Alignment(labels, 0, "any")
    array = alignment.read(name, array, value_roles(layout), key="bounds")
    alignment.finish()
    return array


def read_single_steps(
    name: str, value: Data, layout: ValueLayout
) -> tuple[Labels, Array | np.ndarray]:
    """Returns the labels and the unrounded array of values that have no network and no prefix."""
    if isinstance(value, TimeSeries):
        data = unmasked(value)
        check_digits_of_series(name, data, layout, None)
        return labels_of_series(data), data.values
    alignment = Alignment(Labels(), 0, "weekdays")
    array = as_unrounded(name, alignment.read(name, value, value_roles(layout), key="value"))
    check_digits(name, array, np.array(True), layout, layout.steps)
    return alignment.finish(), array


def labels_of_series(data: TimeSeries) -> Labels:
    """Returns the column names, ids and times of `data`, with no distribution to match them to."""
    facts = facts_of(data)
    labels = Labels(
        names=facts.names,
        schedule=facts.schedule,
        from_data=frozenset({"lengths"}),
        coding=facts.coding,
    ).with_ids(data.ids, ["data"])
    if facts.schedule is None:
        return labels
    return labels.with_times(facts.schedule.timeline, ["data"])
