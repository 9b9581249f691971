"""The time of each step of each series."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from jaxtyping import Int

from .._util.labelled_arrays import ComparedByValue
from .calendars import Calendar, MissingWeekdays, find_calendar
from .date_codes import decoded, refuse_other_codes
from .times import as_times, comparable, for_results, keeps_local_time, show_time

if TYPE_CHECKING:
    from pandas import Index

# Which uneven times a model may take as one step for each row.
Uneven = Literal["none", "weekdays", "any"]


@dataclass(frozen=True, eq=False)
class Timeline(ComparedByValue):
    """Step `t` of a series is at `time[index[..., t]]`. If all agree, `index` has one axis."""

    time: Index
    index: Int[np.ndarray, "*batch steps"]
    calendar: Calendar | None = None  # None if the times cannot be continued
    offset: int = 0  # the place of `time[0]` in the calendar
    is_time: bool = True  # false for labels that only number the rows, and match nothing

    def __post_init__(self) -> None:
        rows = self.index.reshape(-1, self.index.shape[-1]) if self.index.size else self.index[None]
        if self.index.ndim > 1 and (rows == rows[0]).all():
            object.__setattr__(self, "index", rows[0])

    @classmethod
    def of_rows(cls, name: str, labels: Any, uneven: Uneven = "none") -> Self:
        """From the labels of an array whose rows are already its steps, so none may be skipped."""
        times = decoded(as_times(name, labels))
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
            if (jumps := np.diff(places) > 1).any():
                raise ValueError(
                    f"{name} skips from {show_time(times[:-1][jumps][0])} to "
                    f"{show_time(times[1:][jumps][0])}, so every later value would be taken for an "
                    "earlier step. Read the data with `ardist.TimeSeries`, which makes that a gap. "
                    "If each row is a step, pass `.to_numpy()`."
                )
        except ValueError as error:
            if uneven != "any" and not (
                uneven == "weekdays" and isinstance(error, MissingWeekdays)
            ):
                raise
            calendar = None
        return cls(times, np.arange(len(times)), calendar)

    @property
    def is_shared(self) -> bool:
        return self.index.ndim == 1

    @property
    def dates(self) -> np.ndarray:
        """The time of each step, as results hold it."""
        return np.asarray(for_results(self.time))[self.index]

    def surroundings(self) -> dict[str, Int[np.ndarray, " _"]]:
        """For a result's attributes: the calendar from one step before these to one step after.

        So `totals` knows whether a month is whole. It is in microseconds, and is only for dates.
        """
        import pandas as pd

        calendar, is_date = self.calendar, isinstance(self.time, pd.DatetimeIndex | pd.PeriodIndex)
        if calendar is None or not is_date or not self.index.size:
            return {}
        earlier = replace(calendar, first=calendar.first - calendar.step)
        start, stop = self.offset + self.index.min(), self.offset + self.index.max() + 3
        steps = earlier.labels(stop)[start:]
        if getattr(steps, "tz", None) is not None:
            steps = (
                steps.tz_localize(None) if keeps_local_time(self.time) else steps.tz_convert(None)
            )
        return {"steps": np.asarray(for_results(steps), "datetime64[us]").astype(np.int64)}

    def from_step(self, step: int) -> Self:
        """For shared times, without the first few."""
        time, index = self.time[step:], np.arange(len(self.time) - step)
        return replace(self, time=time, index=index, offset=self.offset + step)

    def following(self, lengths: Any, horizon: int) -> Self | None:
        """The `horizon` steps after each series' end, or None if there is no calendar."""
        if self.calendar is None:
            return None
        lengths = np.asarray(self.index.shape[-1] if lengths is None else lengths)
        known = self.offset + len(self.time)
        time = self.time.append(self.calendar.labels(known + horizon)[known:])
        first = self.index[..., :1] if self.index.size else 0
        return replace(self, time=time, index=first + lengths[..., None] + np.arange(horizon))

    def first_difference(self, name: str, other: Timeline) -> tuple[str, str] | None:
        """The two times of the first step at which they differ, of the steps that both have."""
        own, theirs = comparable(name, self.time, other.time)
        steps = min(self.index.shape[-1], other.index.shape[-1])
        places = np.array(np.broadcast_arrays(self.index[..., :steps], other.index[..., :steps]))
        # Past the end of its calendar, a series' padding repeats the last time.
        i, j = places[:, (np.diff(places, prepend=-1) > 0).all(0)]
        if not (differs := own[i] != theirs[j]).any():
            return None
        return show_time(own[i[differs][0]]), show_time(theirs[j[differs][0]])
