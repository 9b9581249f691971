"""Which series of a `TimeSeries` has a row at which time."""

from __future__ import annotations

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
    """A series' rows are its prefix, then its steps, and then any future rows.

    The arrays have one flat axis of series.

    Attributes:
        ids: The series' names, or None.
        batch_shape: The shape into which the axis of series unfolds.
        prefix_size: How many rows come before each series' first step.
        lengths: How many steps each series has.
        places: For each row that was read, the place of its time in `times`.
        times: All the times that were read, in order.
        calendar: What continues `times`, or None.
        first: The place of the earliest step.
        steps_as_read: The steps of the longest series before any cut or extension, or None if its
            start was cut too.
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
        """Those of the longest series."""
        return int(self.lengths.max())

    @cached_property
    def timeline(self) -> Timeline:
        """The times of the steps. The padding of a series repeats the last time."""
        places = (
            self.places_up_to(self.prefix_size + self.steps)[:, self.prefix_size :] - self.first
        )
        count = int(places.max(where=np.arange(self.steps) < self.lengths[:, None], initial=0)) + 1
        time = self.times_up_to(self.first + count)[self.first : self.first + count]
        return Timeline(
            time, self.unfolded(np.clip(places, 0, count - 1)), self.calendar, self.first
        )

    def unfolded(self, array: np.ndarray) -> np.ndarray:
        """With the batch axes in place of the flat axis of series."""
        return array.reshape(self.batch_shape + array.shape[1:])

    def flat(self, array: Any) -> np.ndarray:
        """Undoes `unfolded`. It is a NumPy array, unless it is traced."""
        array = np.asarray(array) if is_concrete(array) else array
        return array.reshape(len(self.lengths), *array.shape[len(self.batch_shape) :])

    def places_up_to(self, rows: int) -> Int[np.ndarray, "series rows"]:
        """Without a calendar, rows that were not given get places past the last time."""
        last = self.places[:, -1:]
        last = last if self.calendar is not None else np.maximum(last, len(self.times) - 1)
        later = last + 1 + np.arange(max(rows - self.places.shape[1], 0))
        return np.hstack([self.places[:, :rows], later])

    def times_up_to(self, count: int) -> Index:
        """Without a calendar, the times that were not given are missing values."""
        times = self.times
        if count <= len(times):
            return times
        if self.calendar is None:
            import pandas as pd

            return pd.Index(pd.Series(times).reindex(range(count)), name=times.name)
        return times.append(self.calendar.labels(count)[len(times) :]).rename(times.name)

    @property
    def known_times(self) -> Index:
        """The times that were read, and those of any steps that were added since."""
        return self.times_up_to(self.first + len(self.timeline.time)).dropna()

    def rows_before(self, time: Any) -> Int[np.ndarray, " series"]:
        """How many rows of each series come before `time`, up to its end."""
        cut, times = comparable("`time`", as_times("`time`", [time]), self.known_times)
        is_past = self.places_up_to(self.prefix_size + self.steps) < times.searchsorted(cut[0])
        return np.minimum(is_past.sum(1), self.prefix_size + self.lengths)

    def extended(self, horizon: int | np.ndarray) -> Self:
        return replace(self, lengths=self.lengths + horizon)

    def describe(self, series: Any, row: int | None = None) -> str:
        """A series and the time of one of its rows, for an error."""
        name = describe_series(self.ids, self.batch_shape, series)
        if row is None:
            return name
        place = self.places_up_to(row + 1)[series, row]
        if self.calendar is None and place >= len(self.times):
            last = self.places[series].max(where=self.places[series] < len(self.times), initial=0)
            return f"{name} after {show_time(self.times[last])}"
        return f"{name} at {show_time(self.times_up_to(place + 1)[place])}"

    def future_rows(self, horizon: int) -> Int[np.ndarray, "series horizon"]:
        return self.prefix_size + self.lengths[:, None] + np.arange(horizon)

    def future_places(self, horizon: int) -> tuple[Index, Int[np.ndarray, "series horizon"]]:
        rows = self.future_rows(horizon)
        places = np.take_along_axis(self.places_up_to(rows.max(initial=0) + 1), rows, 1)
        return self.times_up_to(places.max(initial=0) + 1), places

    def future(self, horizon: int) -> Timeline | None:
        """The steps after each series' end, or None if their times are not known."""
        times, places = self.future_places(horizon)
        if times.hasnans and times[places.ravel()].hasnans:
            return None
        return Timeline(times, self.unfolded(places), self.calendar)


def resized(rows: np.ndarray, count: int) -> np.ndarray:
    """Cut, or padded with NaN, to `count` rows along the second axis."""
    if count <= rows.shape[1]:
        return rows[:, :count]
    blank = np.full((len(rows), count - rows.shape[1], *rows.shape[2:]), np.nan, np.float32)
    return np.concatenate([rows, blank], 1)
