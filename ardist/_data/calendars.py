"""Evenly spaced times: finding their spacing, and continuing them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Int

from .times import show_time

if TYPE_CHECKING:
    from pandas import Index

# A calendar may have so many steps for each time that is given, or else `_ALWAYS_ALLOWED` in all.
_STEPS_PER_TIME, _ALWAYS_ALLOWED = 20, 1000
_TOLERANCE = 0.1  # as a share of the step, for fractions such as 1990.08 that were rounded


class MissingWeekdays(ValueError):
    """The dates are weekdays with some missing, which may be gaps or no steps at all."""


@dataclass(frozen=True)
class Calendar:
    """`first`, `first + step`, and so on."""

    first: Any  # a Timestamp, Period, Timedelta or number
    step: Any  # for a Timestamp, a pandas offset
    zone: Any = None  # if the steps follow the local clock, of which `first` is a reading
    day: int | None = None  # of the month, or the last day of a month that is too short

    def labels(self, count: int) -> "Index":
        import pandas as pd

        if isinstance(self.first, pd.Timestamp):
            return self._dates(periods=count)
        if isinstance(self.first, pd.Period):
            ordinals = self.first.ordinal + self.step * np.arange(count)
            return pd.PeriodIndex.from_ordinals(ordinals, freq=self.first.freq)
        return pd.Index(self.first + self.step * np.arange(count))

    def _dates(self, **end: Any) -> "Index":
        import pandas as pd

        dates = pd.date_range(self.first, freq=self.step, **end)
        if self.day is not None:
            dates += pd.to_timedelta(np.minimum(self.day, dates.days_in_month) - 1, "D")
        return dates if self.zone is None else _localize(dates, self.zone)

    def steps_to(self, times: "Index") -> np.ndarray:
        """How many steps each time is after the first; for uneven ones such as months, roughly."""
        import pandas as pd

        if isinstance(times, pd.PeriodIndex):
            return (times.asi8 - self.first.ordinal) / self.step
        if not isinstance(times, pd.DatetimeIndex):
            return np.asarray((times - self.first) / self.step)
        times = times if self.zone is None else times.tz_localize(None)
        return np.asarray((times - self.first) / ((self.first + 10 * self.step - self.first) / 10))

    def seasons(self) -> tuple[int, ...]:
        """The steps in a day and in a week or, if a step is no shorter than a week, in a year."""
        import pandas as pd

        if isinstance(self.first, pd.Period):
            seconds = np.ptp(self.labels(11).asfreq("s", "start").asi8)
        elif isinstance(self.first, pd.Timestamp | pd.Timedelta):
            seconds = (self.first + 10 * self.step - self.first).total_seconds()
        else:
            return ()
        days = seconds / 10 / 86_400  # Ten steps even out weekends and the lengths of months.
        counts = (1 / days, 7 / days) if days < 7 else (365.25 / days,)
        return tuple(round(n) for n in counts if n > 1.5 and abs(n - round(n)) < 0.2)

    def places(self, name: str, times: "Index") -> Int[np.ndarray, " times"]:
        """The step of each of the sorted `times`, or -1 for one that falls between two steps."""
        steps = self.steps_to(times)
        _refuse_sparse(name, times, steps)
        if times.dtype.kind == "M":
            last = times[-1] if self.zone is None else times[-1].tz_localize(None)
            dates = self._dates(end=last)
            return dates.get_indexer(times) if dates.is_unique else np.full(len(times), -1)
        tolerance = _TOLERANCE if times.dtype.kind == "f" else 0
        return np.where(np.abs(steps - steps.round()) <= tolerance, steps.round(), -1).astype(int)


def _localize(dates: Any, zone: Any) -> "Index":
    """Where clocks change, a time that is skipped moves forward, and one that repeats is first."""
    is_summer = np.ones(len(dates), bool)
    return dates.tz_localize(zone, ambiguous=is_summer, nonexistent="shift_forward")


def _refuse_sparse(name: str, times: "Index", steps: np.ndarray) -> None:
    if steps[-1] > max(_ALWAYS_ALLOWED, _STEPS_PER_TIME * len(times)):
        jump = np.diff(steps).argmax()
        stray, other = (jump, jump + 1) if 2 * (jump + 1) < len(times) else (jump + 1, jump)
        raise ValueError(
            f"{name} holds {show_time(times[stray])}, which is {np.diff(steps)[jump]:,.0f} steps "
            f"from {show_time(times[other])}. The calendar would have {steps[-1]:,.0f} steps for "
            f"{len(times):,} times, and the limit is {_STEPS_PER_TIME} for each. Correct or drop "
            'that time, or make each row a step with `TimeSeries(..., freq="rows")`.'
        )


def _refuse_swapped(name: str, times: Any) -> None:
    """Monthly dates whose day was read as the month all fall in 12 days of one month."""
    days, months, years = (getattr(times, k).nunique() for k in ("day", "month", "year"))
    if months == 1 and years > 1 and days > 2 and times.day.max() <= 12 and len(times) > years:
        raise ValueError(
            f"{name} holds only the first 12 days of {times[0].month_name()}, such as "
            f"{show_time(times[1])}, so the day and the month seem swapped. Read the dates with "
            'their format, as in `pd.to_datetime(column, format="%d/%m/%Y")`, or pass `freq`.'
        )


def _mode(values: Any) -> Any:
    """The most common value, and of several the least."""
    distinct, counts = np.unique(np.asarray(values), return_counts=True)
    return distinct[counts.argmax()]


def find_calendar(
    name: str, times: "Index", freq: Any = None
) -> tuple[Calendar | None, Int[np.ndarray, " times"]]:
    """The calendar of sorted, distinct times, and their places in it.

    Without `freq`, its step is the most common distance between neighbours. One time has none.
    """
    if freq is None and (freq := getattr(times, "freq", None)) is not None:
        freq = freq if times.dtype.kind == "M" else None  # A period's is not its spacing.
    if freq is None and len(times) < 2:
        return None, np.zeros(len(times), int)
    if freq is None and times.dtype.kind == "M":
        _refuse_swapped(name, times)
    closest = np.full(len(times), -1)
    for calendar in _inferred(name, times) if freq is None else _given(name, times, freq):
        if (places := calendar.places(name, times)).min() >= 0 and np.diff(places).all():
            return calendar, places
        closest = max(closest, places, key=lambda places: (places >= 0).sum())
    # If most times are off the calendar, it is the first one, where that starts, which is odd.
    odd = times[0 if (closest < 0).mean() > 0.5 else (closest < 0).argmax()]
    spacing = "the spacing of the others" if freq is None else f"the steps of `freq={freq!r}`"
    raise ValueError(
        f"{name} holds {show_time(odd)}, which does not fit {spacing}. Correct it, give "
        '`TimeSeries` a `freq` that fits all the times, or make each row a step with `freq="rows"`.'
    )


def _given(name: str, times: Any, freq: Any) -> Iterator[Calendar]:
    import pandas as pd

    if times.dtype.kind in "iuf" and isinstance(freq, int | float) and freq > 0:
        yield Calendar(times[0], freq)
    elif times.dtype.kind == "m":
        yield Calendar(times[0], pd.Timedelta(pd.tseries.frequencies.to_offset(freq)))
    elif times.dtype.kind != "M":
        raise ValueError(f"`freq={freq!r}` is for dates, but {name} holds {times[0]!r}.")
    else:
        step = pd.tseries.frequencies.to_offset(freq)
        if isinstance(step, pd.offsets.Week):  # "W" alone would be Sundays.
            step = pd.offsets.Day(7 * step.n)
        if isinstance(step, pd.offsets.Tick) and not isinstance(step, pd.offsets.Day):
            yield Calendar(times[0], step)
        local = times.tz_localize(None)
        yield Calendar(_daily_start(times) or local[0], step, times.tz)


def _daily_start(times: Any) -> Any:
    """The first date at the usual time of day, if all the dates have that, or else None."""
    local = times.tz_localize(None)
    usual = local.normalize() + _mode(local - local.normalize())
    are_same = usual == local if times.tz is None else _localize(usual, times.tz) == times
    return usual[0] if are_same.all() else None


def _inferred(name: str, times: Any) -> Iterator[Calendar]:
    """Candidates, the likeliest first."""
    import pandas as pd

    if times.dtype.kind == "f":
        gaps = np.diff(times)
        rough = _mode(np.round(gaps / gaps.min())) * gaps.min()
        count = np.maximum(np.round(gaps / np.median(gaps[np.abs(gaps / rough - 1) < 0.5])), 1)
        yield Calendar(times[0], gaps.sum() / count.sum())
    elif times.dtype.kind != "M":
        numbers = times.asi8 if isinstance(times, pd.PeriodIndex) else times
        yield Calendar(times[0], _mode(np.diff(numbers)))
    else:
        if (first := _daily_start(times)) is not None:
            yield from _by_days(name, times, first)
        else:
            as_offset, local = pd.tseries.frequencies.to_offset, times.tz_localize(None)
            yield Calendar(times[0], as_offset(pd.Timedelta(_mode(times[1:] - times[:-1]))))
            if times.tz is not None and local.is_unique:
                yield Calendar(local[0], as_offset(pd.Timedelta(_mode(np.diff(local)))), times.tz)
        if len(times) > 2 and (rare := pd.infer_freq(times)):  # such as each third Friday
            yield from _given(name, times, rare)


def _by_days(name: str, times: Any, first: Any) -> Iterator[Calendar]:
    """Candidates for dates at one time of day."""
    from pandas import offsets

    local, zone = times.tz_localize(None), times.tz
    days = local.to_numpy().astype("datetime64[D]")
    gaps = np.diff(days).astype(int)
    if (months := np.diff(12 * local.year + local.month)).all():
        count = int(_mode(months))
        yield Calendar(first, offsets.MonthEnd(count), zone)
        yield Calendar(first.replace(day=1), offsets.MonthBegin(count), zone, local.day.max())
        yield Calendar(first, offsets.BusinessMonthEnd(count), zone)
        yield Calendar(first, offsets.BusinessMonthBegin(count), zone)
    if 13 <= _mode(gaps) <= 18 and np.ptp(gaps):
        yield Calendar(first, offsets.SemiMonthBegin(), zone)
        yield Calendar(first, offsets.SemiMonthEnd(), zone)
    workdays = np.busday_count(days[:-1], days[1:])
    if np.ptp(gaps) and _mode(gaps) < 7 and np.is_busday(days).all() and (workdays < gaps).any():
        if np.ptp(workdays):
            _refuse_sparse(name, times, np.r_[0, workdays.cumsum()])
            missing = np.busday_offset(days[workdays.argmax()], 1)
            raise MissingWeekdays(
                f"{name} holds only weekdays, and some are missing, such as {missing}. Give "
                '`TimeSeries` `freq="B"` if those are gaps, or `freq="rows"` if each row is a '
                "step, as with trading days."
            )
        yield Calendar(first, offsets.BusinessDay(int(workdays[0])), zone)
    yield Calendar(first, offsets.Day(int(_mode(gaps))), zone)
