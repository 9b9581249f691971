"""The times and the covariates of the steps that a forecast is for."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Array, Int

from .._core.batch import Events
from .._core.layout import decode_order
from .._core.transform_shapes import refuse_varying
from .._data.alignment import Alignment, rows_in_time_order
from .._data.containers import as_unrounded
from .._data.frames import axis_labels
from .._data.labels import Labels
from .._data.timelines import Timeline
from .._data.times import is_time, show_time
from .._data.timeseries.future_rows import dated_scenario, future_rows, undated_scenario
from .._util.arrays import Shape, is_concrete

Lengths = Int[Array | np.ndarray, "*batch"] | None


def with_a_future(events: Events) -> Events:
    """`events` without a concrete default order. It raises if they cannot be continued."""
    if events.order is not None and is_concrete(events.order):
        if (np.diff(order := decode_order(events.order.value)) != 1).any():
            raise NotImplementedError(
                f"`forecast` needs the default `order`, which has a future, but got {order}."
            )
        events = replace(events.expand(events.shape), order=None)
    if events.layout.is_constrained:
        raise NotImplementedError(
            "An automaton's steps end with the event. Call `forecast` first, and constrain that."
        )
    if events.layout.uses_position:
        raise NotImplementedError(
            "`forecast` cannot extend a head that reads `position=`. Use `covariates=`."
        )
    if (transform := events.aligned().transform) is not None:
        refuse_varying(transform, events.layout, "`forecast`")
    return events


def _check_future_covariates(rows: Array | np.ndarray | None, expected: Shape | None) -> None:
    if expected != (None if rows is None else rows.shape[-2:]):
        wanted = f"end in shape {expected}" if expected else "be None"
        raise ValueError(
            f"The forecast's `covariates` must {wanted}, to match those of the past, but got "
            f"{getattr(rows, 'shape', None)}."
        )
    if rows is not None and is_concrete(rows) and not np.isfinite(values := np.asarray(rows)).all():
        raise ValueError(
            f"`covariates` must be finite, but holds {values[~np.isfinite(values)][0]}."
        )


def future_of(lengths: Lengths, labels: Labels, horizon: int) -> Timeline | None:
    """The times of the steps after each series' end, if they are known."""
    if labels.timeline is None or not is_concrete(lengths):
        return None
    if _ends_with_its_data(lengths, labels):
        return labels.schedule.future(horizon)  # type: ignore[union-attr]
    return labels.timeline.following(lengths, horizon)


def _ends_with_its_data(lengths: Lengths, labels: Labels) -> bool:
    return labels.schedule is not None and ("lengths" in labels.from_data or lengths is None)


def read_future(
    covariates: Any, horizon: int, past_covariates: Any, lengths: Lengths, labels: Labels
) -> tuple[Array | np.ndarray | None, Labels]:
    """A forecast's covariates as an array with all its digits, and the forecast's labels."""
    future = future_of(lengths, labels, horizon)
    of_the_past = "data", "value", "lengths", "observed", "scored"
    ids_from = [k for k in labels.ids_from if k not in of_the_past]
    # The values become the prefix.
    new = Labels(names=labels.names).with_ids(labels.ids, [*ids_from, "prefix"])
    alignment = Alignment(new if future is None else new.with_times(future, ["prefix"]), 0, "any")
    if _ends_with_its_data(lengths, labels):
        covariates = _rows_after_the_data(covariates, horizon, labels)
    is_dated = future is not None and future.is_time
    if not is_dated and lengths is not None and is_concrete(lengths):
        _refuse_one_future_for_ragged_ends(covariates, lengths)
    covariates = rows_in_time_order("covariates", covariates, future)
    covariates = alignment.read("covariates", covariates, ["series", None, "covariates"])
    rows = None if covariates is None else as_unrounded("covariates", covariates)
    expected = None if past_covariates is None else (horizon, past_covariates.shape[-1])
    _check_future_covariates(rows, expected)
    return rows, alignment.labels


def _rows_after_the_data(covariates: Any, horizon: int, labels: Labels) -> Any:
    """The future rows of a `TimeSeries`, or a scenario of them. Other `covariates` stay."""
    schedule, coding, names = labels.schedule, labels.coding, labels.names.get("covariates", ())
    assert schedule is not None
    if covariates is None:
        rows = labels.future_covariates if "covariates" in labels.from_data else None
    else:
        rows = scenario_rows(covariates, horizon, labels)
    return covariates if rows is None else future_rows(schedule, coding, names, rows, horizon)


def is_dated_scenario(covariates: Any, labels: Labels) -> bool:
    assert labels.schedule is not None
    return dated_scenario(labels.schedule, labels.coding, covariates, 0) is not None


def scenario_rows(covariates: Any, horizon: int, labels: Labels) -> np.ndarray | None:
    """A scenario for a `TimeSeries`, with NaN for what it lacks. None if it is rows as they are."""
    schedule, coding = labels.schedule, labels.coding
    assert schedule is not None
    found = dated_scenario(schedule, coding, covariates, horizon)
    if found is None and coding is not None and is_concrete(covariates):
        found = undated_scenario(schedule, coding, covariates, horizon)
    if found is None:
        return None
    rows, names = found
    alignment = Alignment(Labels(names=labels.names), 0, "any")
    order = alignment.match_names("covariates", "covariates", names, True) if names else None
    return rows if order is None else rows[..., order]


def refuse_empty_series(lengths: Lengths, labels: Labels) -> None:
    """A series that had not begun has another's prefix as a stand-in, and so no forecast."""
    schedule = labels.schedule
    if schedule is not None and _ends_with_its_data(lengths, labels) and not schedule.lengths.all():
        empty = schedule.describe(schedule.lengths.argmin())
        raise ValueError(f"There is no step of {empty} to go on from. Drop it.")


def _refuse_one_future_for_ragged_ends(covariates: Any, lengths: Lengths) -> None:
    """Each series is forecast from its own end, so one dated table cannot serve them all."""
    axes = axis_labels(covariates)
    if len(axes) == 2 and axes[0] is not None and is_time(axes[0]) and np.ptp(np.asarray(lengths)):
        raise ValueError(
            f"Every series would get the `covariates` that begin at {show_time(axes[0][0])}, but "
            "their `lengths` differ, and each goes on from its own end. Read the data with "
            "`ardist.TimeSeries`, or pass rows for each series, (series, horizon, C)."
        )
