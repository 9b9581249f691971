"""Evenly spaced times: finding their spacing, and continuing them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Int

from .times import show_time
from .zones import localize

if TYPE_CHECKING:
    from pandas import Index

# A calendar may have so many steps for each time that is given, or else `_ALWAYS_ALLOWED` in all.
_STEPS_PER_TIME, _ALWAYS_ALLOWED = 100, 10_000
_TOLERANCE = 0.1  # as a share of the step, for fractions such as 1990.08 that were rounded
# The places, among sorted and distinct times, of each two times that follow each other in a series.
Neighbours = Int[np.ndarray, "2 pairs"]


class MissingWeekdays(ValueError):
    """The dates are weekdays with some missing, which may be gaps or no steps at all."""


@dataclass(frozen=True)
class Calendar:
    """`first`, `first + step`, and so on."""

    first: Any  # a Timestamp, Period, Timedelta or number
    step: Any  # for a Timestamp, a pandas offset
    zone: Any = None  # if the steps follow the local clock, of which `first` is a reading
    day: int | None = None  # of the month, or the last day of a month that is too short

    def labels(self, count: int) -> Index:
        import pandas as pd

        if isinstance(self.first, pd.Timestamp):
            return self._dates(periods=count)
        if isinstance(self.first, pd.Period):
            ordinals = self.first.ordinal + self.step * np.arange(count)
            return pd.PeriodIndex.from_ordinals(ordinals, freq=self.first.freq)
        return pd.Index(self.first + self.step * np.arange(count))

    def _dates(self, **end: Any) -> Index:
        import pandas as pd

        dates = pd.date_range(self.first, freq=self.step, **end)
        if self.day is not None:
            dates += pd.to_timedelta(np.minimum(self.day, dates.days_in_month) - 1, "D")
        return dates if self.zone is None else localize(dates, self.zone)

    def steps_to(self, times: Index) -> np.ndarray:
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

    @property
    def freq(self) -> Any:
        """What to pass as `freq` for this calendar."""
        import pandas as pd

        if isinstance(self.first, pd.Period):
            return (self.first.freq.base * int(self.step)).freqstr
        if isinstance(self.first, pd.Timestamp):
            return self.step.freqstr
        if isinstance(self.first, pd.Timedelta):
            return as_offset(pd.Timedelta(self.step)).freqstr
        return float(f"{self.step:.12g}") if self.step % 1 else int(self.step)

    def places(self, name: str, times: Index) -> Int[np.ndarray, " times"]:
        """The step of each of the sorted `times`, or -1 for one that falls between two steps."""
        steps = self.steps_to(times)
        _refuse_sparse(name, times, steps)
        if times.dtype.kind == "M":
            last = times[-1] if self.zone is None else times[-1].tz_localize(None)
            dates = self._dates(end=last)
            return dates.get_indexer(times) if dates.is_unique else np.full(len(times), -1)
        tolerance = _TOLERANCE if times.dtype.kind == "f" else 0
        return np.where(np.abs(steps - steps.round()) <= tolerance, steps.round(), -1).astype(int)


def _refuse_sparse(name: str, times: Index, steps: np.ndarray) -> None:
    if steps[-1] > max(_ALWAYS_ALLOWED, _STEPS_PER_TIME * len(times)):
        jump = np.diff(steps).argmax()
        stray, other = (jump, jump + 1) if 2 * (jump + 1) < len(times) else (jump + 1, jump)
        raise ValueError(
            f"{name} holds {show_time(times[stray])}, which is {np.diff(steps)[jump]:,.0f} steps "
            f"from {show_time(times[other])}. The calendar would have {steps[-1]:,.0f} steps for "
            f"{len(times):,} times, and the limit is {_STEPS_PER_TIME} for each. Correct or drop "
            'that time, or make each row a step with `TimeSeries(..., freq="rows")`.'
        )


def _mode(values: Any) -> Any:
    """The most common value, and of several the least."""
    distinct, counts = np.unique(np.asarray(values), return_counts=True)
    return distinct[counts.argmax()]


def find_calendar(
    name: str, times: Index, freq: Any = None, neighbours: Neighbours | None = None
) -> tuple[Calendar | None, Int[np.ndarray, " times"]]:
    """The calendar of sorted, distinct times, and their places in it.

    Without `freq`, its step is the most common distance between `neighbours`, which by default are
    those of one series that has all the times. One time has no calendar.
    """
    if freq is None and (freq := getattr(times, "freq", None)) is not None:
        freq = freq if times.dtype.kind == "M" else None  # A period's is not its spacing.
    if freq is None and len(times) < 2:
        return None, np.zeros(len(times), int)
    pairs = np.arange(len(times) - 1) + np.c_[:2] if neighbours is None else neighbours
    closest = np.full(len(times), -1)
    for calendar in _inferred(name, times, pairs) if freq is None else _given(name, times, freq):
        if (places := calendar.places(name, times)).min() >= 0 and np.diff(places).all():
            return calendar, places
        closest = max(closest, places, key=lambda places: (places >= 0).sum())
    # If most times are off the calendar, it is the first one, where that starts, which is odd.
    odd = times[0 if (closest < 0).mean() > 0.5 else (closest < 0).argmax()]
    spacing = "the spacing of the others" if freq is None else f"the steps of `freq={freq!r}`"
    for_a_panel = (
        " If the series are dated on different days, as with other year ends, make the dates "
        'periods, as with `column.dt.to_period("Y")`.'
    )
    raise ValueError(
        f"{name} holds {show_time(odd)}, which does not fit {spacing}. Correct it, give "
        '`TimeSeries` a `freq` that fits all the times, or make each row a step with `freq="rows"`.'
        + for_a_panel
        * (neighbours is not None and times.dtype.kind == "M")
    )


def is_number(freq: Any) -> bool:
    return isinstance(freq, int | float | np.integer | np.floating)


def as_offset(freq: Any, other_choice: str = 'For these times `freq` must be "rows"') -> Any:
    """pandas takes "M", "Q" and "Y" only for periods, and wants "ME", "QE" and "YE" for dates."""
    import pandas as pd

    alias = re.sub(r"^(\d*[MQY])(-\w+)?$", r"\1E\2", freq) if isinstance(freq, str) else freq
    try:
        step = pd.tseries.frequencies.to_offset(alias)
    except (TypeError, ValueError):
        step = None
    if step is None or step.n < 1:
        raise ValueError(
            f'{other_choice} or a pandas frequency that goes forward, such as "D" or "MS", but '
            f"got {freq!r}."
        )
    return step


def periods_per_step(periods: Any, freq: Any) -> int | None:
    """How many of these periods `freq` is, or None if it is of another kind."""
    step = as_offset(freq)
    return step.n if type(step) is type(periods.freq) else None


def _given(name: str, times: Any, freq: Any) -> Iterator[Calendar]:
    import pandas as pd

    if times.dtype.kind in "iuf":
        if not (is_number(freq) and freq > 0):
            raise ValueError(
                f"{name} holds numbers such as {times[0]}, so `freq` must be their step or "
                f'"rows", but got {freq!r}. Or convert them to dates.'
            )
        yield Calendar(times[0], freq)
    elif isinstance(times, pd.PeriodIndex):
        yield Calendar(times[0], periods_per_step(times, freq))
    elif times.dtype.kind == "m":
        step = as_offset(freq)
        if not isinstance(step, pd.offsets.Tick | pd.offsets.Day):
            raise ValueError(f'For durations, `freq` must be one such as "7D", but got {freq!r}.')
        yield Calendar(times[0], pd.Timedelta(step.nanos))
    else:
        yield from _given_for_dates(times, as_offset(freq))


def _given_for_dates(times: Any, step: Any) -> Iterator[Calendar]:
    """For weeks, months, quarters and years, `freq` gives the spacing, and the dates the day."""
    from pandas import offsets

    if isinstance(step, offsets.Week):
        step = offsets.Day(7 * step.n)
    if isinstance(step, offsets.Tick) and not isinstance(step, offsets.Day):
        yield Calendar(times[0], step)
    first = _daily_start(times)
    yield Calendar(first or times[0].tz_localize(None), step, times.tz)
    unit = re.fullmatch(r"(Month|Quarter|Year)(Begin|End)", type(step).__name__)
    months = step.n * {"Month": 1, "Quarter": 3, "Year": 12}[unit[1]] if unit else 0
    if step.kwds.keys() == {"months"}:
        months = step.n * step.kwds["months"]
    if first is not None and months:
        yield from _by_months(times, first, months)


def _daily_start(times: Any) -> Any:
    """The first date at the usual time of day, if all the dates have that, or else None."""
    local = times.tz_localize(None)
    usual = local.normalize() + _mode(local - local.normalize())
    are_same = usual == local if times.tz is None else localize(usual, times.tz) == times
    return usual[0] if are_same.all() else None


def _distances(values: Any, pairs: Neighbours) -> np.ndarray:
    return np.diff(np.asarray(values)[pairs], axis=0)[0]


def _inferred(name: str, times: Any, pairs: Neighbours) -> Iterator[Calendar]:
    """Candidates, the likeliest first."""
    import pandas as pd

    if times.dtype.kind == "f":
        gaps = _distances(times, pairs)
        rough = _mode(np.round(gaps / gaps.min())) * gaps.min()
        count = np.maximum(np.round(gaps / np.median(gaps[np.abs(gaps / rough - 1) < 0.5])), 1)
        yield Calendar(times[0], gaps.sum() / count.sum())
    elif times.dtype.kind != "M":
        numbers = times.asi8 if isinstance(times, pd.PeriodIndex) else times
        yield Calendar(times[0], _mode(_distances(numbers, pairs)))
    else:
        if (first := _daily_start(times)) is not None:
            yield from _by_days(name, times, first, pairs)
        else:
            local = times.tz_localize(None)
            instants = local if times.tz is None else times.tz_convert(None)
            yield Calendar(times[0], as_offset(pd.Timedelta(_mode(_distances(instants, pairs)))))
            if times.tz is not None and local.is_unique and local.is_monotonic_increasing:
                step = as_offset(pd.Timedelta(_mode(_distances(local, pairs))))
                yield Calendar(local[0], step, times.tz)
        skips_none = (pairs[1] - pairs[0] == 1).all()
        if skips_none and len(times) > 2 and (rare := pd.infer_freq(times)):
            yield from _given(name, times, rare)  # such as each third Friday


def _by_months(times: Any, first: Any, count: int) -> Iterator[Calendar]:
    from pandas import offsets

    yield Calendar(first, offsets.MonthEnd(count), times.tz)
    yield Calendar(first.replace(day=1), offsets.MonthBegin(count), times.tz, times.day.max())
    yield Calendar(first, offsets.BusinessMonthEnd(count), times.tz)
    yield Calendar(first, offsets.BusinessMonthBegin(count), times.tz)


def _by_days(name: str, times: Any, first: Any, pairs: Neighbours) -> Iterator[Calendar]:
    """Candidates for dates at one time of day."""
    from pandas import offsets

    local, zone = times.tz_localize(None), times.tz
    days = local.to_numpy().astype("datetime64[D]")
    gaps = _distances(days, pairs).astype(int)
    if (months := _distances(12 * local.year + local.month, pairs)).all():
        yield from _by_months(times, first, int(_mode(months)))
    usual_gap = int(_mode(gaps))
    if 13 <= usual_gap <= 18 and np.ptp(gaps):
        yield Calendar(first, offsets.SemiMonthBegin(), zone)
        yield Calendar(first, offsets.SemiMonthEnd(), zone)
    if np.ptp(gaps) and usual_gap < 7 and np.is_busday(days).all():
        yield from _by_weekdays(name, times, first, days, pairs)
    yield Calendar(first, offsets.Day(usual_gap), zone)


def _by_weekdays(
    name: str, times: Any, first: Any, days: np.ndarray, pairs: Neighbours
) -> Iterator[Calendar]:
    from pandas import offsets

    places = np.busday_count(days[0], days)
    workdays = _distances(places, pairs)
    if not (workdays < _distances(days, pairs).astype(int)).any():  # No series spans a weekend.
        return
    if np.ptp(workdays):
        _refuse_sparse(name, times, places)
        missing = np.busday_offset(days[pairs[0, workdays.argmax()]], 1)
        raise MissingWeekdays(
            f"{name} holds only weekdays, and some are missing, such as {missing}. Give "
            '`TimeSeries` `freq="B"` if those are gaps, or `freq="rows"` if each row is a '
            "step, as with trading days."
        )
    yield Calendar(first, offsets.BusinessDay(int(workdays[0])), times.tz)
