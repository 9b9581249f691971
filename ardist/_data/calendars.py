"""Finds the spacing of evenly spaced times, and continues them.

Throughout, `name` names the times in error messages, and a *place* is the number of a step of a
calendar, counted from 0.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import tzinfo
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from .times import show_time
from .zones import localize

if TYPE_CHECKING:
    from pandas import DateOffset, DatetimeIndex, Index, PeriodIndex, Timestamp

# A calendar may have this many steps for each time in the data, or this many in all.
_MOST_STEPS_PER_TIME = 100
_STEPS_ALWAYS_ALLOWED = 10_000
# A rounded fraction, such as 1990.08, may miss its step by this share of the spacing.
_ROUNDING_TOLERANCE = 0.1
# What a user may pass as `freq`: a pandas frequency, the step of numbers, or "rows".
Frequency: TypeAlias = "str | float | DateOffset"
# Each column holds two times that follow each other in a series, as positions in the sorted times.
Neighbours = Int[np.ndarray, "2 pairs"]


class MissingWeekdays(ValueError):
    """Raised for weekdays with some missing, since each missing day may be a gap or no step."""


@dataclass(frozen=True)
class Calendar:
    """The evenly spaced times `first`, `first + step`, `first + 2 * step` and so on.

    Attributes:
        first: A Timestamp, a Period, a Timedelta or a number.
        step: A pandas offset for a Timestamp, a Timedelta for a Timedelta, and otherwise a number.
        zone: The time zone, if the steps follow its local clock. `first` is then a reading of that
            clock, without a zone.
        day: For steps of months, the day of the month. A month that is too short has its last day.
    """

    first: Any
    step: Any
    zone: tzinfo | None = None
    day: int | None = None

    def labels(self, count: int) -> Index:
        """Returns the first `count` times."""
        import pandas as pd

        if isinstance(self.first, pd.Timestamp):
            return self._dates(periods=count)
        if isinstance(self.first, pd.Period):
            ordinals = self.first.ordinal + self.step * np.arange(count)
            return pd.PeriodIndex.from_ordinals(ordinals, freq=self.first.freq)
        return pd.Index(self.first + self.step * np.arange(count))

    def _dates(self, periods: int | None = None, end: Timestamp | None = None) -> DatetimeIndex:
        """Returns the first `periods` dates, or the dates up to `end`."""
        import pandas as pd

        dates = pd.date_range(self.first, end=end, periods=periods, freq=self.step)
        if self.day is not None:
            dates += pd.to_timedelta(np.minimum(self.day, dates.days_in_month) - 1, "D")
        return dates if self.zone is None else localize(dates, self.zone)

    def steps_to(self, times: Index) -> Float[np.ndarray, " times"]:
        """Counts the steps from `first` to each time. For uneven steps such as months, roughly."""
        import pandas as pd

        if isinstance(times, pd.PeriodIndex):
            return (times.asi8 - self.first.ordinal) / self.step
        if not isinstance(times, pd.DatetimeIndex):
            return np.asarray((times - self.first) / self.step)
        times = times if self.zone is None else times.tz_localize(None)
        mean_step = (self.first + 10 * self.step - self.first) / 10
        return np.asarray((times - self.first) / mean_step)

    def seasons(self) -> tuple[int, ...]:
        """Returns the number of steps in a day and in a week, or for longer steps in a year.

        A cycle is left out unless it is close to a whole number of at least two steps.
        """
        import pandas as pd

        # The mean of ten steps evens out weekends and the lengths of months.
        if isinstance(self.first, pd.Period):
            seconds_in_ten_steps = np.ptp(self.labels(11).asfreq("s", "start").asi8)
        elif isinstance(self.first, pd.Timestamp | pd.Timedelta):
            seconds_in_ten_steps = (self.first + 10 * self.step - self.first).total_seconds()
        else:
            return ()
        days_per_step = seconds_in_ten_steps / 10 / 86_400
        days_per_cycle = (1, 7) if days_per_step < 7 else (365.25,)
        steps_per_cycle = [days / days_per_step for days in days_per_cycle]
        return tuple(round(n) for n in steps_per_cycle if n > 1.5 and abs(n - round(n)) < 0.2)

    @property
    def freq(self) -> str | float:
        """The `freq` that a user would pass to get this calendar."""
        import pandas as pd

        if isinstance(self.first, pd.Period):
            return (self.first.freq.base * int(self.step)).freqstr
        if isinstance(self.first, pd.Timestamp):
            return self.step.freqstr
        if isinstance(self.first, pd.Timedelta):
            return as_offset(pd.Timedelta(self.step)).freqstr
        return float(f"{self.step:.12g}") if self.step % 1 else int(self.step)

    def places(self, name: str, times: Index) -> Int[np.ndarray, " times"]:
        """Returns the place of each of the sorted `times`, or -1 if it falls between two steps."""
        steps = self.steps_to(times)
        _refuse_too_many_steps(name, times, steps)
        if times.dtype.kind == "M":
            last_time = times[-1] if self.zone is None else times[-1].tz_localize(None)
            dates = self._dates(end=last_time)
            return dates.get_indexer(times) if dates.is_unique else np.full(len(times), -1)
        tolerance = _ROUNDING_TOLERANCE if times.dtype.kind == "f" else 0
        return np.where(np.abs(steps - steps.round()) <= tolerance, steps.round(), -1).astype(int)


def _refuse_too_many_steps(name: str, times: Index, steps: np.ndarray) -> None:
    """Raises if the calendar would be far longer than the data, as one mistyped year makes it."""
    if steps[-1] <= max(_STEPS_ALWAYS_ALLOWED, _MOST_STEPS_PER_TIME * len(times)):
        return
    jump = np.diff(steps).argmax()
    # The side of the longest jump that has fewer times is blamed.
    if 2 * (jump + 1) < len(times):
        stray_time, nearest_time = times[jump], times[jump + 1]
    else:
        stray_time, nearest_time = times[jump + 1], times[jump]
    raise ValueError(
        f"{name} holds {show_time(stray_time)}, which is {np.diff(steps)[jump]:,.0f} steps "
        f"from {show_time(nearest_time)}. The calendar would have {steps[-1]:,.0f} steps for "
        f"{len(times):,} times, and the limit is {_MOST_STEPS_PER_TIME} for each. Correct or drop "
        'that time, or make each row a step with `TimeSeries(..., freq="rows")`.'
    )


def _mode(values: Index | np.ndarray) -> Any:
    """Returns the most common value, or the smallest of those that tie."""
    distinct_values, counts = np.unique(np.asarray(values), return_counts=True)
    return distinct_values[counts.argmax()]


def find_calendar(
    name: str, times: Index, freq: Frequency | None = None, neighbours: Neighbours | None = None
) -> tuple[Calendar | None, Int[np.ndarray, " times"]]:
    """Returns the calendar of sorted, distinct times, and the place of each time in it.

    Without `freq`, the step is the most common distance between `neighbours`, and a single time has
    no calendar. Without `neighbours`, all the times are taken for one series.
    """
    if freq is None and times.dtype.kind == "M":  # The `freq` of periods is not their spacing.
        freq = getattr(times, "freq", None)
    if freq is None and len(times) < 2:
        return None, np.zeros(len(times), int)
    if freq is not None:
        candidates = _calendars_for_freq(name, times, freq)
    elif neighbours is not None:
        candidates = _inferred_calendars(name, times, neighbours)
    else:
        positions = np.arange(len(times))
        candidates = _inferred_calendars(name, times, np.stack([positions[:-1], positions[1:]]))
    is_on_best_calendar = np.zeros(len(times), bool)
    for calendar in candidates:
        places = calendar.places(name, times)
        if places.min() >= 0 and np.diff(places).all():
            return calendar, places
        if (places >= 0).sum() > is_on_best_calendar.sum():
            is_on_best_calendar = places >= 0

    # Every calendar starts at the first time. So if most times are off it, the first is to blame.
    is_off = ~is_on_best_calendar
    odd_time = times[0 if is_off.mean() > 0.5 else is_off.argmax()]
    spacing = "the spacing of the others" if freq is None else f"the steps of `freq={freq!r}`"
    message = (
        f"{name} holds {show_time(odd_time)}, which does not fit {spacing}. Correct it, give "
        '`TimeSeries` a `freq` that fits all the times, or make each row a step with `freq="rows"`.'
    )
    if neighbours is not None and times.dtype.kind == "M":
        message += (
            " If the series are dated on different days, as with other year ends, make the dates "
            'periods, as with `column.dt.to_period("Y")`.'
        )
    raise ValueError(message)


def is_number(freq: object) -> bool:
    return isinstance(freq, int | float | np.integer | np.floating)


def as_offset(
    freq: Frequency, other_choice: str = 'For these times `freq` must be "rows"'
) -> DateOffset:
    """Converts `freq` to a pandas offset that goes forward in time.

    `other_choice` begins the error message, and says what else the user's argument may be.
    """
    import pandas as pd

    # pandas accepts "M", "Q" and "Y" only for periods, and wants "ME", "QE" and "YE" for dates.
    alias = re.sub(r"^(\d*[MQY])(-\w+)?$", r"\1E\2", freq) if isinstance(freq, str) else freq
    try:
        offset = pd.tseries.frequencies.to_offset(alias)
    except (TypeError, ValueError):
        offset = None
    if offset is None or offset.n < 1:
        raise ValueError(
            f'{other_choice} or a pandas frequency that goes forward, such as "D" or "MS", but '
            f"got {freq!r}."
        )
    return offset


def periods_per_step(periods: PeriodIndex, freq: Frequency) -> int | None:
    """Returns how many of these periods make one step of `freq`, or None if their units differ."""
    offset = as_offset(freq)
    return offset.n if type(offset) is type(periods.freq) else None


def _calendars_for_freq(name: str, times: Index, freq: Any) -> Iterator[Calendar]:
    """Yields the calendars that start at the first time and have the spacing `freq`."""
    import pandas as pd

    if times.dtype.kind in "iuf":
        if not (is_number(freq) and freq > 0):
            raise ValueError(
                f"{name} holds numbers such as {times[0]}, so `freq` must be their step or "
                f'"rows", but got {freq!r}. To use a pandas frequency, convert them to dates.'
            )
        yield Calendar(times[0], freq)
    elif isinstance(times, pd.PeriodIndex):
        yield Calendar(times[0], periods_per_step(times, freq))
    elif times.dtype.kind == "m":
        offset = as_offset(freq)
        if not isinstance(offset, pd.offsets.Tick | pd.offsets.Day):
            raise ValueError(
                f'For durations, `freq` must have a fixed length, such as "7D", but got {freq!r}.'
            )
        yield Calendar(times[0], pd.Timedelta(offset.nanos))
    else:
        yield from _calendars_for_offset(times, as_offset(freq))


def _calendars_for_offset(times: DatetimeIndex, offset: DateOffset) -> Iterator[Calendar]:
    """Yields the calendars of dates that have the spacing `offset`.

    For weeks, months, quarters and years, the offset gives only the spacing. The dates decide on
    which day the steps fall.
    """
    from pandas import offsets

    if isinstance(offset, offsets.Week):
        offset = offsets.Day(7 * offset.n)
    if isinstance(offset, offsets.Tick) and not isinstance(offset, offsets.Day):
        yield Calendar(times[0], offset)
    first = _first_date_at_common_time(times)
    yield Calendar(times[0].tz_localize(None) if first is None else first, offset, times.tz)
    unit = re.fullmatch(r"(Month|Quarter|Year)(Begin|End)", type(offset).__name__)
    months = offset.n * {"Month": 1, "Quarter": 3, "Year": 12}[unit[1]] if unit else 0
    if offset.kwds.keys() == {"months"}:
        months = offset.n * offset.kwds["months"]
    if first is not None and months:
        yield from _monthly_calendars(times, first, months)


def _first_date_at_common_time(times: DatetimeIndex) -> Timestamp | None:
    """Returns the first date on the local clock, or None unless all share one time of day.

    A date counts as being at that time of day if a change of clocks skipped the time.
    """
    local_times = times.tz_localize(None)
    at_common_time = local_times.normalize() + _mode(local_times - local_times.normalize())
    if times.tz is None:
        is_at_common_time = at_common_time == local_times
    else:
        is_at_common_time = localize(at_common_time, times.tz) == times
    return at_common_time[0] if is_at_common_time.all() else None


def _distances(values: Index | np.ndarray, neighbours: Neighbours) -> np.ndarray:
    """Returns the later value less the earlier one, for each pair of neighbours."""
    return np.diff(np.asarray(values)[neighbours], axis=0)[0]


def _inferred_calendars(name: str, times: Index, neighbours: Neighbours) -> Iterator[Calendar]:
    """Yields the calendars that the distances between neighbours suggest, the likeliest first."""
    import pandas as pd

    if times.dtype.kind == "f":
        # Fractions may be rounded, so a rough step is refined by averaging over all the distances.
        distances = _distances(times, neighbours)
        rough_step = _mode(np.round(distances / distances.min())) * distances.min()
        median_step = np.median(distances[np.abs(distances / rough_step - 1) < 0.5])
        step_counts = np.maximum(np.round(distances / median_step), 1)
        yield Calendar(times[0], distances.sum() / step_counts.sum())
    elif times.dtype.kind != "M":
        numbers = times.asi8 if isinstance(times, pd.PeriodIndex) else times
        yield Calendar(times[0], _mode(_distances(numbers, neighbours)))
    else:
        if (first := _first_date_at_common_time(times)) is not None:
            yield from _calendars_of_days(name, times, first, neighbours)
        else:
            yield from _calendars_within_days(times, neighbours)
        # pandas knows some rare calendars, such as each third Friday, if no step is skipped.
        are_consecutive = (neighbours[1] - neighbours[0] == 1).all()
        if are_consecutive and len(times) > 2 and (pandas_freq := pd.infer_freq(times)):
            yield from _calendars_for_freq(name, times, pandas_freq)


def _calendars_within_days(times: DatetimeIndex, neighbours: Neighbours) -> Iterator[Calendar]:
    """Yields calendars for several times of day: even in elapsed time, or on the local clock."""
    import pandas as pd

    local_times = times.tz_localize(None)
    instants = local_times if times.tz is None else times.tz_convert(None)
    yield Calendar(times[0], as_offset(pd.Timedelta(_mode(_distances(instants, neighbours)))))
    if times.tz is not None and local_times.is_unique and local_times.is_monotonic_increasing:
        offset = as_offset(pd.Timedelta(_mode(_distances(local_times, neighbours))))
        yield Calendar(local_times[0], offset, times.tz)


def _monthly_calendars(times: DatetimeIndex, first: Timestamp, months: int) -> Iterator[Calendar]:
    """Yields the calendars whose steps are `months` months apart."""
    from pandas import offsets

    yield Calendar(first, offsets.MonthEnd(months), times.tz)
    yield Calendar(first.replace(day=1), offsets.MonthBegin(months), times.tz, times.day.max())
    yield Calendar(first, offsets.BusinessMonthEnd(months), times.tz)
    yield Calendar(first, offsets.BusinessMonthBegin(months), times.tz)


def _calendars_of_days(
    name: str, times: DatetimeIndex, first: Timestamp, neighbours: Neighbours
) -> Iterator[Calendar]:
    """Yields the calendars for dates that all have the same time of day."""
    from pandas import offsets

    local_times = times.tz_localize(None)
    days = local_times.to_numpy().astype("datetime64[D]")
    days_apart = _distances(days, neighbours).astype(int)
    months_apart = _distances(12 * local_times.year + local_times.month, neighbours)
    if months_apart.all():
        yield from _monthly_calendars(times, first, int(_mode(months_apart)))
    usual_days_apart = int(_mode(days_apart))
    is_uneven = np.ptp(days_apart) > 0
    if is_uneven and 13 <= usual_days_apart <= 18:
        yield Calendar(first, offsets.SemiMonthBegin(), times.tz)
        yield Calendar(first, offsets.SemiMonthEnd(), times.tz)
    if is_uneven and usual_days_apart < 7 and np.is_busday(days).all():
        yield from _calendars_of_weekdays(name, times, first, days, neighbours)
    yield Calendar(first, offsets.Day(usual_days_apart), times.tz)


def _calendars_of_weekdays(
    name: str, times: DatetimeIndex, first: Timestamp, days: np.ndarray, neighbours: Neighbours
) -> Iterator[Calendar]:
    """Yields a calendar of business days, or raises `MissingWeekdays` if they are uneven."""
    from pandas import offsets

    places = np.busday_count(days[0], days)
    weekdays_apart = _distances(places, neighbours)
    spans_a_weekend = (weekdays_apart < _distances(days, neighbours).astype(int)).any()
    if not spans_a_weekend:
        return
    if np.ptp(weekdays_apart):
        _refuse_too_many_steps(name, times, places)
        missing_day = np.busday_offset(days[neighbours[0, weekdays_apart.argmax()]], 1)
        raise MissingWeekdays(
            f"{name} holds only weekdays, and some are missing, such as {missing_day}. Give "
            '`TimeSeries` `freq="B"` if those are gaps, or `freq="rows"` if each row is a '
            "step, as with trading days."
        )
    yield Calendar(first, offsets.BusinessDay(int(weekdays_apart[0])), times.tz)
