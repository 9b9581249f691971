"""Works out the times and the covariates of the steps of a forecast."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from jaxtyping import Array, Int

from .._core.batch import Events
from .._core.layout import decode_order
from .._core.transform_shapes import refuse_varying
from .._data.alignment import Alignment, rows_in_time_order
from .._data.containers import Data, as_unrounded
from .._data.frames import axis_labels
from .._data.labels import Labels
from .._data.timelines import Timeline
from .._data.times import is_time, show_time
from .._data.timeseries.future_rows import dated_scenario, future_rows, undated_scenario
from .._util.arrays import Shape, is_concrete

Lengths = Int[Array | np.ndarray, "*batch"] | None


def prepare_for_forecast(events: Events) -> Events:
    """Prepares `events` for a forecast, or raises if they cannot be continued.

    A concrete `order` must equal the default one, and is dropped.
    """
    if events.order is not None and is_concrete(events.order):
        order = decode_order(events.order.value)
        if (np.diff(order) != 1).any():
            raise NotImplementedError(
                "`forecast` needs the default `order`, because no other order says which steps "
                f"come next, but got {order}."
            )
        events = replace(events.expand(events.shape), order=None)
    if events.layout.is_constrained:
        raise NotImplementedError(
            "`forecast` cannot extend a constrained distribution, because the automaton's steps "
            "end with the event. Call `forecast` first, and constrain its result."
        )
    if events.layout.uses_position:
        raise NotImplementedError(
            "`forecast` cannot extend a head that reads `position=`. Use `covariates=`."
        )
    transform = events.aligned().transform
    if transform is not None:
        refuse_varying(transform, events.layout, "`forecast`")
    return events


def _check_future_covariates(rows: Array | np.ndarray | None, expected_shape: Shape | None) -> None:
    """Raises unless `rows` is finite and ends in `expected_shape`, or both are None."""
    actual_shape = None if rows is None else rows.shape[-2:]
    if actual_shape != expected_shape:
        requirement = f"end in shape {expected_shape}" if expected_shape else "be None"
        raise ValueError(
            f"The forecast's `covariates` must {requirement}, to match those of the past, but got "
            f"{getattr(rows, 'shape', None)}."
        )
    if rows is not None and is_concrete(rows):
        values = np.asarray(rows)
        is_finite = np.isfinite(values)
        if not is_finite.all():
            raise ValueError(f"`covariates` must be finite, but holds {values[~is_finite][0]}.")


def timeline_after_end(lengths: Lengths, labels: Labels, horizon: int) -> Timeline | None:
    """Returns the times of the `horizon` steps after each series' end, or None if unknown."""
    if labels.timeline is None or not is_concrete(lengths):
        return None
    if labels.schedule is not None and _ends_with_its_data(lengths, labels):
        return labels.schedule.future(horizon)
    return labels.timeline.following(lengths, horizon)


def _ends_with_its_data(lengths: Lengths, labels: Labels) -> bool:
    """Returns True if the series come from a `TimeSeries`, and have the lengths that it gave."""
    return labels.schedule is not None and ("lengths" in labels.from_data or lengths is None)


def read_future(
    covariates: Data | None,
    horizon: int,
    past_covariates: Array | np.ndarray | None,
    lengths: Lengths,
    labels: Labels,
) -> tuple[Array | np.ndarray | None, Labels]:
    """Reads the covariates of a forecast, and matches them to the past by name, id and time.

    Returns:
        The future covariates as an unrounded array, or None, and the labels of the forecast.
    """
    future_timeline = timeline_after_end(lengths, labels, horizon)
    # These arguments describe only the past. In the forecast, the past values are the prefix.
    past_arguments = "data", "value", "lengths", "observed", "scored"
    ids_from = [name for name in labels.ids_from if name not in past_arguments]
    future_labels = Labels(names=labels.names).with_ids(labels.ids, [*ids_from, "prefix"])
    if future_timeline is not None:
        future_labels = future_labels.with_times(future_timeline, ["prefix"])
    alignment = Alignment(future_labels, 0, "any")
    if _ends_with_its_data(lengths, labels):
        covariates = _covariates_after_data(covariates, horizon, labels)
    is_dated = future_timeline is not None and future_timeline.is_time
    if not is_dated and lengths is not None and is_concrete(lengths):
        _refuse_one_future_for_ragged_ends(covariates, lengths)
    covariates = rows_in_time_order("covariates", covariates, future_timeline)
    covariates = alignment.read("covariates", covariates, ["series", None, "covariates"])
    rows = None if covariates is None else as_unrounded("covariates", covariates)
    expected_shape = None if past_covariates is None else (horizon, past_covariates.shape[-1])
    _check_future_covariates(rows, expected_shape)
    return rows, alignment.labels


def _covariates_after_data(covariates: Data | None, horizon: int, labels: Labels) -> Data | None:
    """Returns the covariates of the steps after the end of a `TimeSeries`.

    Without `covariates`, these are the future rows that the `TimeSeries` holds. If `covariates` is
    a scenario, they are its rows. Any other `covariates` are returned unchanged.
    """
    assert labels.schedule is not None
    if covariates is None:
        rows = labels.future_covariates if "covariates" in labels.from_data else None
    else:
        rows = scenario_rows(covariates, horizon, labels)
    if rows is None:
        return covariates
    names = labels.names.get("covariates", ())
    return future_rows(labels.schedule, labels.coding, names, rows, horizon)


def is_dated_scenario(covariates: Data, labels: Labels) -> bool:
    """Returns True if `covariates` is a table with times, in which future rows can be looked up."""
    assert labels.schedule is not None
    return dated_scenario(labels.schedule, labels.coding, covariates, 0) is not None


def scenario_rows(covariates: Data, horizon: int, labels: Labels) -> np.ndarray | None:
    """Encodes a scenario as the covariates of the `horizon` steps after each series' end.

    A *scenario* holds future covariates in the form in which the `TimeSeries` was given them. It is
    a table with times, or rows whose classes and functions have not been encoded yet.

    Returns:
        An array of shape `(series, horizon, C)`, with NaN wherever the scenario has no value. None
        if `covariates` is not a scenario, and should be used as it is.
    """
    schedule, coding = labels.schedule, labels.coding
    assert schedule is not None
    scenario = dated_scenario(schedule, coding, covariates, horizon)
    if scenario is None and coding is not None and is_concrete(covariates):
        scenario = undated_scenario(schedule, coding, covariates, horizon)
    if scenario is None:
        return None
    rows, names = scenario
    if not names:
        return rows
    alignment = Alignment(Labels(names=labels.names), 0, "any")
    order = alignment.match_names("covariates", "covariates", names, is_strict=True)
    return rows if order is None else rows[..., order]


def refuse_empty_series(lengths: Lengths, labels: Labels) -> None:
    """Raises if a series has no steps. Its prefix may be borrowed, so it cannot be forecast."""
    schedule = labels.schedule
    if schedule is not None and _ends_with_its_data(lengths, labels) and not schedule.lengths.all():
        empty_series = schedule.describe(schedule.lengths.argmin())
        raise ValueError(
            f"There is no step of {empty_series} from which to forecast. Drop that series."
        )


def _refuse_one_future_for_ragged_ends(covariates: Data | None, lengths: Lengths) -> None:
    """Raises if one dated table of covariates is given for series of different lengths.

    Each series is forecast from its own end, so the same dates cannot be right for all of them.
    """
    axes = axis_labels(covariates)
    times = axes[0] if len(axes) == 2 else None
    if times is not None and is_time(times) and np.ptp(np.asarray(lengths)):
        raise ValueError(
            f"Every series would get the `covariates` that begin at {show_time(times[0])}, but "
            "their `lengths` differ, and each is forecast from its own end. Read the data with "
            "`ardist.TimeSeries`, or pass rows for each series, of shape (series, horizon, C)."
        )
