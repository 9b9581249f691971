"""Calendar covariates: weekdays, months, hours, smooth seasons and special days.

Pass them to `TimeSeries(..., covariates=[...])`. Each feature is a function from a `DatetimeIndex`
to a Series or a frame, so a forecast needs no future rows for it. Dates with a time zone are read
on their local clock.
"""

from __future__ import annotations

import copy
import datetime
import warnings
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Int

from ._data.date_codes import decode_integer_dates
from ._data.frames import is_frame, is_instance
from ._data.times import as_times, show_time
from ._util.arrays import as_count

if TYPE_CHECKING:
    from pandas import DataFrame, DatetimeIndex, Index, Series, Timedelta

__all__ = ["events", "fourier", "hour", "month", "weekday"]

_WEEKDAYS = "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"
_MONTHS = (
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
)
_HOLIDAY_YEARS = range(1900, 2101)  # The years that are read from a calendar of `holidays`.
_ORDINARY_DAY = "no event"
_MAX_DAYS_FROM_EVENT = 366
_MAX_FOURIER_ORDER = 500


def _categorical_series(
    name: str,
    codes: Int[np.ndarray, " dates"] | Index,
    classes: Iterable[Hashable],
    dates: DatetimeIndex,
) -> Series:
    """Returns a categorical Series whose value at `dates[i]` is `classes[codes[i]]`."""
    import pandas as pd

    return pd.Series(pd.Categorical.from_codes(codes, list(classes)), dates, name=name)


@dataclass(frozen=True)
class weekday:
    """Gives the day of the week as a categorical covariate.

    The classes run from Monday to Sunday, on the local clock. `TimeSeries` makes an indicator
    column for each class that occurs in the data, except the first, which is the baseline.

    Examples:
        >>> sales = pd.Series(np.arange(14.0), pd.date_range("2024-01-01", periods=14))
        >>> ardist.TimeSeries(sales, covariates=[ardist.features.weekday()]).covariate_names
        ['weekday_Tuesday', 'weekday_Wednesday', 'weekday_Thursday', 'weekday_Friday',
         'weekday_Saturday', 'weekday_Sunday']
    """

    def __call__(self, dates: DatetimeIndex) -> Series:
        """Returns the weekday of each date, as a categorical Series."""
        return _categorical_series("weekday", dates.day_of_week, _WEEKDAYS, dates)


@dataclass(frozen=True)
class month:
    """Gives the month of the year as a categorical covariate.

    The classes run from January to December, on the local clock. `TimeSeries` makes an indicator
    column for each class that occurs in the data, except the first, which is the baseline.

    Examples:
        >>> sales = pd.Series(np.arange(90.0), pd.date_range("2024-01-01", periods=90))
        >>> ardist.TimeSeries(sales, covariates=[ardist.features.month()]).covariate_names
        ['month_February', 'month_March']
    """

    def __call__(self, dates: DatetimeIndex) -> Series:
        """Returns the month of each date, as a categorical Series."""
        return _categorical_series("month", dates.month - 1, _MONTHS, dates)


@dataclass(frozen=True)
class hour:
    """Gives the hour of the day as a categorical covariate.

    The classes run from 0 to 23, on the local clock. `TimeSeries` makes an indicator column for
    each class that occurs in the data, except the first, which is the baseline.

    Examples:
        >>> load = pd.Series(np.arange(8.0), pd.date_range("2024-01-01", periods=8, freq="6h"))
        >>> ardist.TimeSeries(load, covariates=[ardist.features.hour()]).covariate_names
        ['hour_6', 'hour_12', 'hour_18']
    """

    def __call__(self, dates: DatetimeIndex) -> Series:
        """Returns the hour of each date, as a categorical Series."""
        return _categorical_series("hour", dates.hour, range(24), dates)


@dataclass(frozen=True, init=False)
class fourier:
    """Gives the sines and cosines of a smooth season as covariates.

    For each harmonic `k` from 1 to `order` there are two columns, `sin(2 pi k t / period)` and
    `cos(2 pi k t / period)`. Here `t` is the time since 1 January 1970 on the local clock, so the
    phase does not depend on where a series starts.

    Args:
        period: The length of the season: a `timedelta`, or a string with a unit such as
            `"365.25D"` or `"24h"`.
        order: The number of harmonics, from 1 to 500. Keep it under half the number of steps in a
            period, or the columns are collinear.

    Examples:
        >>> daily_cycle = ardist.features.fourier("24h", order=1)
        >>> daily_cycle(pd.date_range("2024-01-01", periods=3, freq="6h"))
                             sin_1_24h  cos_1_24h
        2024-01-01 00:00:00        0.0        1.0
        2024-01-01 06:00:00        1.0        0.0
        2024-01-01 12:00:00        0.0       -1.0
    """

    period: str
    order: int

    def __init__(self, period: str | datetime.timedelta, order: int) -> None:
        duration = _as_duration(period)
        if as_count("order", order) > _MAX_FOURIER_ORDER:
            raise ValueError(f"`order` must be at most {_MAX_FOURIER_ORDER}, but got {order}.")
        period_text = period if isinstance(period, str) else duration.isoformat()
        vars(self).update(period=period_text, order=int(order))  # The dataclass is frozen.

    def __call__(self, dates: DatetimeIndex) -> DataFrame:
        """Returns a frame with a row for each date, and a sine and a cosine for each harmonic."""
        import pandas as pd

        local_dates = dates.tz_localize(None)
        period_seconds = pd.Timedelta(self.period).total_seconds()
        epoch = pd.Timestamp(0).as_unit("s")
        elapsed_seconds = (local_dates - epoch) / pd.Timedelta(1, "s").as_unit("s")
        phase = np.asarray(elapsed_seconds) % period_seconds / period_seconds
        columns = {
            # Without the rounding, a wave that is zero at every step would be rounding noise.
            f"{wave.__name__}_{k}_{self.period}": wave(2 * np.pi * k * phase).round(12)
            for k in range(1, self.order + 1)
            for wave in (np.sin, np.cos)
        }
        return pd.DataFrame(columns, dates)


def _as_duration(period: object) -> Timedelta:
    """Parses a positive duration. A bare number is refused, as pandas would read nanoseconds."""
    import pandas as pd

    has_unit = isinstance(period, datetime.timedelta | np.timedelta64) or (
        isinstance(period, str) and any(map(str.isalpha, period))
    )
    try:
        duration = pd.Timedelta(period) if has_unit else None
    except ValueError:
        duration = None
    if duration is None or not duration > pd.Timedelta(0):
        raise ValueError(
            f'`period` must be a positive duration, such as "365.25D" or "24h", but got {period!r}.'
        )
    return duration


@dataclass(frozen=True, init=False, repr=False)
class events:
    """Gives holidays and other special days as a categorical covariate.

    Each name of an event is a class, such as `Easter`. With `before` or `after`, so is each day
    near the event: `Easter-1` is the day before, and `Easter+1` the day after. Every other day has
    the class `no event`, which is the baseline. A day that is near several events takes its class
    from the nearest, or from the later of two that are equally near.

    If the steps of the series are longer than a day, give each event the date of the step that
    holds it. A forecast can only reach events whose names occur in the past, because the effect of
    any other is unknown.

    Args:
        dates: The days of the events, in one of these forms:

            - a list of dates or ISO strings, which all share one effect;
            - a boolean Series indexed by date, whose true days all share one effect;
            - a mapping or a Series from dates to names, with one effect for each name;
            - a calendar of the package `holidays`, such as `holidays.Germany()`, which is read
              from 1900 to 2100.
        before: How many days before an event each have a separate effect, at most 366.
        after: How many days after an event each have a separate effect, at most 366.
        name: The name of the covariate. Two `events` in one `TimeSeries` need different names.

    Examples:
        >>> christmas = ardist.features.events({"2024-12-25": "Christmas"}, before=1)
        >>> christmas(pd.date_range("2024-12-23", "2024-12-26")).tolist()
        ['no event', 'Christmas-1', 'Christmas', 'no event']
    """

    dates: tuple[tuple[str, str], ...]  # Pairs of an ISO day and its event's name, sorted by day.
    before: int
    after: int
    name: str

    def __init__(
        self,
        dates: Iterable[Any] | Mapping[Any, str],
        before: int = 0,
        after: int = 0,
        *,
        name: str = "event",
    ) -> None:
        before = as_count("before", before, minimum=0)
        after = as_count("after", after, minimum=0)
        if max(before, after) > _MAX_DAYS_FROM_EVENT:
            raise ValueError(
                f"`before` and `after` must be at most {_MAX_DAYS_FROM_EVENT} days, but got "
                f"{before} and {after}."
            )
        vars(self).update(dates=_named_days(dates), before=before, after=after, name=str(name))

    def __repr__(self) -> str:
        return f"events({len(self.dates):,} dates, before={self.before}, after={self.after})"

    def __call__(self, dates: DatetimeIndex) -> Series:
        """Returns the class of each date, as a categorical Series."""
        days = dates.tz_localize(None).to_numpy().astype("datetime64[D]")
        event_days = np.array([day for day, _ in self.dates], "datetime64[D]")
        names, name_indices = np.unique([name for _, name in self.dates], return_inverse=True)
        offsets = range(-self.before, self.after + 1)
        codes = np.zeros(len(days), int)
        # The farthest offsets come first, so that nearer events overwrite them.
        for offset in sorted(offsets, key=lambda offset: (abs(offset), offset), reverse=True):
            shifted_days = event_days + np.timedelta64(offset, "D")
            _refuse_days_between_steps(shifted_days, days)
            next_event = np.searchsorted(shifted_days, days).clip(max=len(event_days) - 1)
            event_codes = 1 + name_indices[next_event] * len(offsets) + offset + self.before
            codes = np.where(shifted_days[next_event] == days, event_codes, codes)
        classes = [_ORDINARY_DAY]
        for name in names:
            classes += [f"{name}{offset:+}" if offset else str(name) for offset in offsets]
        return _categorical_series(self.name, codes, classes, dates)


def _named_days(dates: Any) -> tuple[tuple[str, str], ...]:
    """Converts any form of `dates` that `events` takes to sorted pairs of an ISO day and a name.

    The names of several events on one day are joined into one.
    """
    import pandas as pd

    if isinstance(dates, Mapping):
        # A calendar of `holidays` fills in a year when a date in that year is looked up.
        dates = copy.deepcopy(dates)
        with warnings.catch_warnings(action="ignore"):  # It warns of years that nobody asked for.
            for year in _HOLIDAY_YEARS:
                dates.get(datetime.date(year, 1, 1))
    if is_instance(dates, "pandas", "Series") and dates.dtype.kind == "b":
        dates = dates.index[dates.fillna(False)]
    has_names = isinstance(dates, Mapping) or (
        is_instance(dates, "pandas", "Series") and dates.index.dtype.kind not in "iu"
    )
    if isinstance(dates, str) or not np.iterable(dates) or is_frame(dates):
        raise TypeError(f"`dates` must be a list of dates, or a mapping, but got {dates!r:.60}.")
    pairs = list(dates.items()) if has_names else [(day, "day") for day in dates]  # type: ignore[attr-defined]
    if not pairs:
        raise ValueError("`dates` holds no event. Leave this covariate out.")
    days = [str(day)[:10] if isinstance(day, datetime.date) else day for day, _ in pairs]
    times = decode_integer_dates(as_times("`dates`", days))
    if isinstance(times, pd.PeriodIndex):
        times = times.to_timestamp()
    if not isinstance(times, pd.DatetimeIndex):
        raise TypeError(f"`dates` must hold dates, but holds {pairs[0][0]!r}.")
    names_by_day: dict[str, set[str]] = {}
    for day, (_, name) in zip(times.strftime("%Y-%m-%d"), pairs):
        names_by_day.setdefault(day, set()).add(str(name))
    return tuple((day, "; ".join(sorted(names_by_day[day]))) for day in sorted(names_by_day))


def _refuse_days_between_steps(event_days: np.ndarray, days: np.ndarray) -> None:
    """Raises if the steps are longer than a day, and an event falls between two of them.

    A week may be dated by its first day or by its last, so such an event could belong to either.
    """
    step_days = np.unique(days)
    # Two dates alone may be daily steps with a weekend between them.
    min_days_apart = 7 if len(step_days) == 2 else 2
    if len(step_days) < 2 or np.diff(step_days).min().astype(int) < min_days_apart:
        return
    is_within_series = (event_days > step_days[0]) & (event_days < step_days[-1])
    unmatched_days = np.setdiff1d(event_days[is_within_series], step_days)
    if unmatched_days.size:
        raise ValueError(
            f"The event on {show_time(unmatched_days[0])} falls between two steps, which are "
            "longer than a day. Give each event the date of the step that holds it, without "
            "`before` or `after`."
        )
