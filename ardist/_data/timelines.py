"""Defines `Timeline`, which gives the time of each step of each series."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from .._util.labelled_arrays import ComparedByValue
from .calendars import Calendar, MissingWeekdays, find_calendar
from .date_codes import decode_integer_dates, refuse_other_codes
from .times import as_times, comparable, for_results, keeps_local_time, show_time

if TYPE_CHECKING:
    from pandas import Index

# Which unevenly spaced times a model accepts, as one step for each row. "weekdays" are business
# days with some missing.
Uneven = Literal["none", "weekdays", "any"]


@dataclass(frozen=True, eq=False)
class Timeline(ComparedByValue):
    """The times of the steps: step `t` of a series is at `time[index[..., t]]`.

    Attributes:
        time: The distinct times, in order.
        index: The position in `time` of each step. If all the series agree, it has only one axis.
        calendar: The calendar that continues the times, or None if they cannot be continued.
        offset: The number of steps from the start of the calendar to `time[0]`.
        is_time: False for labels that only number the rows, which are never compared with others.
    """

    time: Index
    index: Int[np.ndarray, "*batch steps"]
    calendar: Calendar | None = None
    offset: int = 0
    is_time: bool = True

    def __post_init__(self) -> None:
        rows = self.index.reshape(-1, self.index.shape[-1]) if self.index.size else self.index[None]
        if self.index.ndim > 1 and (rows == rows[0]).all():
            object.__setattr__(self, "index", rows[0])

    @classmethod
    def of_rows(cls, name: str, labels: object, uneven: Uneven = "none") -> Self:
        """Reads the labels of an array that has one row for each step.

        The times must rise, and must be evenly spaced unless `uneven` allows otherwise. `name`
        names the array in error messages.
        """
        times = decode_integer_dates(as_times(name, labels))
        if times.has_duplicates:
            raise ValueError(
                f"{name} has the time {show_time(times[times.duplicated()][0])} twice. Slices by "
                "label include their end, so cut by position, or use `TimeSeries(..., "
                "condition_on=n)`. If clocks changed, give the times their zone: `tz_localize`."
            )
        if not times.is_monotonic_increasing:
            order = "newest first" if times.is_monotonic_decreasing else "out of order"
            raise ValueError(
                f"{name} is read by position, but its times are {order}: they run from "
                f"{show_time(times[0])} to {show_time(times[-1])}. Call `sort_index()`, or read "
                "the data with `ardist.TimeSeries`."
            )
        try:
            refuse_other_codes(name, times)
            calendar, places = find_calendar(name, times)
            if (is_jump := np.diff(places) > 1).any():
                raise ValueError(
                    f"{name} skips from {show_time(times[:-1][is_jump][0])} to "
                    f"{show_time(times[1:][is_jump][0])}, so every later value would be taken for "
                    "an earlier step. Read the data with `ardist.TimeSeries`, which makes that a "
                    "gap. If each row is a step, pass `.to_numpy()`."
                )
        except ValueError as error:
            are_allowed_weekdays = uneven == "weekdays" and isinstance(error, MissingWeekdays)
            if uneven != "any" and not are_allowed_weekdays:
                raise
            calendar = None
        return cls(times, np.arange(len(times)), calendar)

    @property
    def is_shared(self) -> bool:
        """Whether all the series have the same times."""
        return self.index.ndim == 1

    @property
    def dates(self) -> np.ndarray:
        """The time of each step, in the form that `for_results` gives."""
        return np.asarray(for_results(self.time))[self.index]

    def surroundings(self) -> dict[str, Int[np.ndarray, " _"]]:
        """Returns an attribute for a result, which tells `totals` whether a month is complete.

        The attribute "steps" holds the calendar, in microseconds, from one step before this
        timeline to one step after it. The dict is empty unless the times are dates on a calendar.
        """
        import pandas as pd

        calendar = self.calendar
        are_dates = isinstance(self.time, pd.DatetimeIndex | pd.PeriodIndex)
        if calendar is None or not are_dates or not self.index.size:
            return {}
        earlier_calendar = replace(calendar, first=calendar.first - calendar.step)
        start, stop = self.offset + self.index.min(), self.offset + self.index.max() + 3
        steps = earlier_calendar.labels(stop)[start:]
        if getattr(steps, "tz", None) is not None:
            steps = (
                steps.tz_localize(None) if keeps_local_time(self.time) else steps.tz_convert(None)
            )
        return {"steps": np.asarray(for_results(steps), "datetime64[us]").astype(np.int64)}

    def from_step(self, step: int) -> Self:
        """Drops the first `step` steps of a timeline that all the series share."""
        index = np.arange(len(self.time) - step)
        return replace(self, time=self.time[step:], index=index, offset=self.offset + step)

    def following(self, lengths: ArrayLike | None, horizon: int) -> Self | None:
        """Returns the `horizon` steps after the end of each series, or None without a calendar."""
        if self.calendar is None:
            return None
        step_counts = np.asarray(self.index.shape[-1] if lengths is None else lengths)
        next_place = self.offset + len(self.time)
        time = self.time.append(self.calendar.labels(next_place + horizon)[next_place:])
        starts = self.index[..., :1] if self.index.size else 0
        return replace(self, time=time, index=starts + step_counts[..., None] + np.arange(horizon))

    def first_difference(self, name: str, other: Timeline) -> tuple[str, str] | None:
        """Returns both times of the first step at which two timelines differ, or None if none does.

        Only the steps that both timelines have are compared. The times are returned as text.
        """
        times, other_times = comparable(name, self.time, other.time)
        steps = min(self.index.shape[-1], other.index.shape[-1])
        indexes = np.array(np.broadcast_arrays(self.index[..., :steps], other.index[..., :steps]))
        # Padding that runs past the last time repeats that time, and is not compared.
        is_advancing = (np.diff(indexes, prepend=-1) > 0).all(0)
        index, other_index = indexes[:, is_advancing]
        is_different = times[index] != other_times[other_index]
        if not is_different.any():
            return None
        first = is_different.argmax()
        return show_time(times[index[first]]), show_time(other_times[other_index[first]])
