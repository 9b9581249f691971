"""Covariates that are functions of the date, for `TimeSeries(..., covariates=[...])`.

Each maps a `DatetimeIndex` to a Series or a frame, on the dates' own local clock.
"""

from __future__ import annotations

import copy
import datetime
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ._data.date_codes import decoded
from ._data.frames import is_frame, is_instance
from ._data.times import as_times, show_time
from ._util.arrays import as_count

if TYPE_CHECKING:
    from pandas import DataFrame, DatetimeIndex, Series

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
_YEARS = range(1900, 2101)  # for which a calendar that fills itself on demand is read
_ORDINARY_DAY, _MOST_DAYS, _HIGHEST_ORDER = "no event", 366, 500


def _classes(name: str, codes: Any, classes: Iterable[Any], dates: DatetimeIndex) -> Series:
    import pandas as pd

    return pd.Series(pd.Categorical.from_codes(codes, list(classes)), dates, name=name)


@dataclass(frozen=True)
class weekday:
    """The day of the week, as classes from Monday on."""

    def __call__(self, dates: DatetimeIndex) -> Series:
        return _classes("weekday", dates.day_of_week, _WEEKDAYS, dates)


@dataclass(frozen=True)
class month:
    """The month of the year, as classes from January on."""

    def __call__(self, dates: DatetimeIndex) -> Series:
        return _classes("month", dates.month - 1, _MONTHS, dates)


@dataclass(frozen=True)
class hour:
    """The hour of the day, as classes from 0 on."""

    def __call__(self, dates: DatetimeIndex) -> Series:
        return _classes("hour", dates.hour, range(24), dates)


@dataclass(frozen=True, init=False)
class fourier:
    """A smooth season: the sine and the cosine of each harmonic, in phase with 1 January 1970.

    Args:
        period: A duration, such as `"365.25D"` or `"24h"`.
        order: How many harmonics there are. Keep it under half the steps in a period.
    """

    period: str
    order: int

    def __init__(self, period: str | datetime.timedelta, order: int) -> None:
        duration = _as_duration(period)
        if as_count("order", order) > _HIGHEST_ORDER:
            raise ValueError(f"`order` must be at most {_HIGHEST_ORDER}, but got {order}.")
        text = period if isinstance(period, str) else duration.isoformat()
        vars(self).update(period=text, order=int(order))

    def __call__(self, dates: DatetimeIndex) -> DataFrame:
        import pandas as pd

        local, period = dates.tz_localize(None), pd.Timedelta(self.period)
        elapsed = (local - pd.Timestamp(0).as_unit("s")) / pd.Timedelta(1, "s").as_unit("s")
        turns = np.asarray(elapsed) % period.total_seconds() / period.total_seconds()
        columns = {
            # Rounding makes a wave that is zero at every step exactly so.
            f"{wave.__name__}_{k}_{self.period}": wave(2 * np.pi * k * turns).round(12)
            for k in range(1, self.order + 1)
            for wave in (np.sin, np.cos)
        }
        return pd.DataFrame(columns, dates)


def _as_duration(period: Any) -> Any:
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
    """Holidays and other special days, as classes such as `Easter` and `Easter-1`, the day before.

    A day has one class: its own event, or else that of the nearest event, or else none. For steps
    that are longer than a day, each event must have the date of its step.

    Args:
        dates: A list, whose days share one effect. Or a mapping from dates to names, with an effect
            for each name. A calendar of the package `holidays` is read from 1900 to 2100.
        before: How many days before an event have an effect of their own.
        after: The same, for the days after it.
        name: That of the covariate, which must differ between two lists of events.
    """

    dates: tuple[tuple[str, str], ...]  # each ISO day with the name of its event, in order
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
        before, after = as_count("before", before, 0), as_count("after", after, 0)
        if max(before, after) > _MOST_DAYS:
            raise ValueError(
                f"`before` and `after` must be at most {_MOST_DAYS} days, but got {before} and "
                f"{after}."
            )
        vars(self).update(dates=_named_days(dates), before=before, after=after, name=str(name))

    def __repr__(self) -> str:
        return f"events({len(self.dates):,} dates, before={self.before}, after={self.after})"

    def __call__(self, dates: DatetimeIndex) -> Series:
        days = dates.tz_localize(None).to_numpy().astype("datetime64[D]")
        own = np.array([day for day, _ in self.dates], "datetime64[D]")
        names, events = np.unique([name for _, name in self.dates], return_inverse=True)
        offsets, codes = range(-self.before, self.after + 1), np.zeros(len(days), int)
        for offset in sorted(offsets, key=lambda offset: (abs(offset), offset), reverse=True):
            _refuse_days_between_steps(special := own + np.timedelta64(offset, "D"), days)
            places = np.searchsorted(special, days).clip(max=len(own) - 1)
            code = 1 + events[places] * len(offsets) + offset + self.before
            codes = np.where(special[places] == days, code, codes)
        classes = [f"{name}{k:+}" if k else str(name) for name in names for k in offsets]
        return _classes(self.name, codes, [_ORDINARY_DAY, *classes], dates)


def _named_days(dates: Any) -> tuple[tuple[str, str], ...]:
    import pandas as pd

    if isinstance(dates, Mapping):
        dates = copy.deepcopy(dates)
        with warnings.catch_warnings(action="ignore"):  # of years that nobody has asked for
            for year in _YEARS:
                dates.get(datetime.date(year, 1, 1))
    if is_instance(dates, "pandas", "Series") and dates.dtype.kind == "b":
        dates = dates.index[dates.fillna(False)]
    is_named = isinstance(dates, Mapping) or (
        is_instance(dates, "pandas", "Series") and dates.index.dtype.kind not in "iu"
    )
    if isinstance(dates, str) or not np.iterable(dates) or is_frame(dates):
        raise TypeError(f"`dates` must be a list of dates, or a mapping, but got {dates!r:.60}.")
    pairs = list(dates.items()) if is_named else [(day, "day") for day in dates]  # type: ignore[attr-defined]
    if not pairs:
        raise ValueError("`dates` holds no event. Leave this covariate out.")
    days = [str(day)[:10] if isinstance(day, datetime.date) else day for day, _ in pairs]
    times = decoded(as_times("`dates`", days))
    times = times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times
    if not isinstance(times, pd.DatetimeIndex):
        raise TypeError(f"`dates` must hold dates, but holds {pairs[0][0]!r}.")
    names: dict[str, set[str]] = {}
    for day, (_, name) in zip(times.strftime("%Y-%m-%d"), pairs):
        names.setdefault(day, set()).add(str(name))
    return tuple((day, "; ".join(sorted(names[day]))) for day in sorted(names))


def _refuse_days_between_steps(special: np.ndarray, days: np.ndarray) -> None:
    """A week may be dated by its first day or by its last, so its events cannot be placed."""
    steps = np.unique(days)
    if len(steps) < 2 or np.diff(steps).min().astype(int) < 7:
        return
    if (between := np.setdiff1d(special[(special > steps[0]) & (special < steps[-1])], steps)).size:
        raise ValueError(
            f"The event on {show_time(between[0])} falls between two steps, which are longer than "
            "a day. Give each event the date of the step that holds it, without `before` or "
            "`after`."
        )
