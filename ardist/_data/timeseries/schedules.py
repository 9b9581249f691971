"""Records the time of each row of each series of a `TimeSeries`."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jaxtyping import Int

from ..._util.arrays import Shape, is_concrete
from ..._util.labelled_arrays import ComparedByValue
from ..calendars import Calendar
from ..timelines import Timeline
from ..times import as_times, comparable, show_time
from .long_tables import describe_series

if TYPE_CHECKING:
    from pandas import Index


@dataclass(frozen=True, eq=False, kw_only=True)
class Schedule(ComparedByValue):
    """The time of each row of each series.

    The rows of a series are its prefix, then its steps, and then any future rows. A *place* is a
    position in `times`. The arrays have one flat axis of series, whatever the batch shape is.

    Attributes:
        ids: The names of the series, or None.
        batch_shape: The shape into which the flat axis of series unfolds.
        prefix_size: The number of rows before the first step of each series.
        lengths: The number of steps of each series.
        places: The place of each row that was read.
        times: All the times that were read, in order.
        calendar: The calendar that continues `times`, or None.
        first: The place of the earliest step of any series.
        steps_as_read: The number of steps that the longest series had before it was cut or
            extended. It is None if the start of the data was cut too.
    """

    ids: Index | None
    batch_shape: Shape
    prefix_size: int
    lengths: Int[np.ndarray, " series"]
    places: Int[np.ndarray, "series rows"]
    times: Index
    calendar: Calendar | None
    first: int
    steps_as_read: int | None

    @property
    def steps(self) -> int:
        """The number of steps of the longest series."""
        return int(self.lengths.max())

    @cached_property
    def timeline(self) -> Timeline:
        """The times of the steps. Padding that runs past the last time repeats that time."""
        step_places = self.places_up_to(self.prefix_size + self.steps)[:, self.prefix_size :]
        time_index = step_places - self.first
        is_in_series = np.arange(self.steps) < self.lengths[:, None]
        time_count = int(time_index.max(where=is_in_series, initial=0)) + 1
        time = self.times_up_to(self.first + time_count)[self.first : self.first + time_count]
        time_index = self.unfolded(np.clip(time_index, 0, time_count - 1))
        return Timeline(time, time_index, self.calendar, self.first)

    def unfolded(self, array: np.ndarray) -> np.ndarray:
        """Reshapes the flat axis of series into the batch axes."""
        return array.reshape(self.batch_shape + array.shape[1:])

    def flat(self, array: Any) -> np.ndarray:
        """Reshapes the batch axes into one axis of series. A concrete array comes back as NumPy."""
        array = np.asarray(array) if is_concrete(array) else array
        return array.reshape(len(self.lengths), *array.shape[len(self.batch_shape) :])

    def places_up_to(self, row_count: int) -> Int[np.ndarray, "series rows"]:
        """Returns the places of the first `row_count` rows, which may be more than were read.

        Without a calendar, the rows that were not read get places past the last time.
        """
        last_places = self.places[:, -1:]
        if self.calendar is None:
            last_places = np.maximum(last_places, len(self.times) - 1)
        later_places = last_places + 1 + np.arange(max(row_count - self.places.shape[1], 0))
        return np.hstack([self.places[:, :row_count], later_places])

    def times_up_to(self, count: int) -> Index:
        """Returns `times`, continued so that it has at least `count` entries.

        Without a calendar, the added entries are missing values.
        """
        times = self.times
        if count <= len(times):
            return times
        if self.calendar is None:
            import pandas as pd

            return pd.Index(pd.Series(times).reindex(range(count)), name=times.name)
        return times.append(self.calendar.labels(count)[len(times) :]).rename(times.name)

    @property
    def known_times(self) -> Index:
        """The times that were read, and the times of any steps that were added later."""
        return self.times_up_to(self.first + len(self.timeline.time)).dropna()

    def rows_before(self, time: Hashable) -> Int[np.ndarray, " series"]:
        """Counts the rows of each series that come before `time`, leaving out future rows."""
        cutoff, times = comparable("`time`", as_times("`time`", [time]), self.known_times)
        is_past = self.places_up_to(self.prefix_size + self.steps) < times.searchsorted(cutoff[0])
        return np.minimum(is_past.sum(1), self.prefix_size + self.lengths)

    def extended(self, horizon: int | Int[np.ndarray, " series"]) -> Self:
        return replace(self, lengths=self.lengths + horizon)

    def describe(self, series: int | np.integer, row: int | None = None) -> str:
        """Names a series, and the time of its row `row` if that is given, for an error message."""
        name = describe_series(self.ids, self.batch_shape, series)
        if row is None:
            return name
        place = self.places_up_to(row + 1)[series, row]
        if self.calendar is None and place >= len(self.times):
            has_time = self.places[series] < len(self.times)
            last_place = self.places[series].max(where=has_time, initial=0)
            return f"{name} after {show_time(self.times[last_place])}"
        return f"{name} at {show_time(self.times_up_to(place + 1)[place])}"

    def future_rows(self, horizon: int) -> Int[np.ndarray, "series horizon"]:
        """Returns the row numbers of the `horizon` steps after the end of each series."""
        return self.prefix_size + self.lengths[:, None] + np.arange(horizon)

    def future_places(self, horizon: int) -> tuple[Index, Int[np.ndarray, "series horizon"]]:
        """Returns the times, continued far enough, and the places of the next `horizon` steps."""
        rows = self.future_rows(horizon)
        places = np.take_along_axis(self.places_up_to(rows.max(initial=0) + 1), rows, 1)
        return self.times_up_to(places.max(initial=0) + 1), places

    def future(self, horizon: int) -> Timeline | None:
        """Returns the times of each series' next `horizon` steps, or None if any is unknown."""
        times, places = self.future_places(horizon)
        if times.hasnans and times[places.ravel()].hasnans:
            return None
        return Timeline(times, self.unfolded(places), self.calendar)


def resized(rows: np.ndarray, count: int) -> np.ndarray:
    """Cuts the second axis of `rows` to `count` entries, or pads it with NaN to that many."""
    if count <= rows.shape[1]:
        return rows[:, :count]
    padding = np.full((len(rows), count - rows.shape[1], *rows.shape[2:]), np.nan, np.float32)
    return np.concatenate([rows, padding], 1)
