"""Reads and compares the dates, periods and numbers that label steps, however they are written.

Throughout, `name` names the times in error messages.
"""

from __future__ import annotations

import datetime
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool

from .date_codes import decode_integer_dates
from .frames import with_plain_dtype
from .ids import as_text, is_named_multiindex
from .zones import on_local_clock

if TYPE_CHECKING:
    from pandas import DatetimeIndex, Index, PeriodIndex

# Group 1 is a date and a time of day, and an offset from UTC follows it.
_TIME_WITH_OFFSET = r"^(.*[T ]\d[\d:.]*)\s*(?:Z|[+-]\d\d(?::?\d\d)?)$"
_QUARTER = r"^(\d{4})[- ]?[Qq]([1-4])$"


def as_times(name: str, labels: object) -> Index:
    """Converts labels to an index of dates, periods, durations or numbers, with none missing.

    Numbers stay numbers, since only the caller knows whether 202403 may stand for a date.
    """
    import pandas as pd

    index = with_plain_dtype(labels)
    if index.hasnans:
        raise ValueError(f"{name} has a missing time, at position {index.isna().argmax()}.")
    if index.dtype == object:  # Let pandas infer a dtype.
        index = pd.Index(index.tolist(), name=index.name, tupleize_cols=False)
    inferred_type = index.inferred_type
    if inferred_type == "string":
        return _parse_text(name, index.str.strip())
    if inferred_type in ("date", "datetime"):
        return _from_python_dates(name, index)
    if index.dtype.kind in "iu" or (index.dtype.kind == "f" and np.all(index % 1 == 0)):
        return index.astype(np.int64)
    if index.dtype.kind not in "fmM" and inferred_type != "period":
        odd_label = next((label for label in index if type(label) is not type(index[0])), index[0])
        raise TypeError(
            f"{name} must hold dates, periods or numbers, all of one kind, but holds "
            f"{odd_label!r}. Convert it, as with `pd.to_datetime`."
        )
    return index


def _from_python_dates(name: str, dates: Index) -> Index:
    """Converts Python's dates and datetimes, each of which may have its own offset from UTC."""
    import pandas as pd

    has_offset = np.array([getattr(date, "tzinfo", None) is not None for date in dates])
    if not has_offset.any():
        return pd.to_datetime(dates)
    _require_all_offsets(name, dates, has_offset)
    local_times = pd.DatetimeIndex([date.replace(tzinfo=None) for date in dates], name=dates.name)
    return on_local_clock(name, local_times, pd.to_datetime(dates, utc=True))


def _require_all_offsets(name: str, labels: Index, has_offset: Bool[np.ndarray, " _"]) -> None:
    if not has_offset.all():
        raise ValueError(
            f"{name} holds {labels[has_offset][0]}, with an offset from UTC, and "
            f"{labels[~has_offset][0]}, without one. Write them all alike."
        )


def _parse_text(name: str, texts: Index) -> Index:
    """Parses integers of five or more digits, quarters such as 2024Q1, or ISO dates."""
    import pandas as pd

    if texts.str.fullmatch(r"\d{5,18}").all():
        return texts.astype(np.int64)
    if texts.str.match(_QUARTER).all():
        return pd.PeriodIndex(texts.str.replace(_QUARTER, r"\1Q\2", regex=True), freq="Q")
    _refuse_fiscal_years(name, texts)
    texts_without_offsets = texts.str.replace(_TIME_WITH_OFFSET, r"\1", regex=True)
    has_offset = np.asarray(texts_without_offsets != texts)
    if not has_offset.any():
        return _parse_iso(name, texts)
    local_times = _parse_iso(name, texts_without_offsets)
    _require_all_offsets(name, texts, has_offset)
    return on_local_clock(name, local_times, _parse_iso(name, texts, utc=True))


def _parse_iso(name: str, texts: Index, utc: bool = False) -> DatetimeIndex:
    import pandas as pd

    dates = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=utc)
    if (is_invalid := dates.isna() | ~texts.str.match(r"\d{4}")).any():
        raise ValueError(
            f"{name} holds the text {texts[is_invalid][0]!r}, which is no ISO date such as "
            "2024-03-31. Correct it. If your dates are all written that way, convert them with "
            '`pd.to_datetime` and their format: `format="%d/%m/%Y"` if the day comes first, or '
            '`format="%m/%d/%Y"` if the month does.'
        )
    return dates


def _refuse_fiscal_years(name: str, texts: Index) -> None:
    """Raises for fiscal years such as 2001-02, which up to 2011-12 would parse as months."""
    if len(texts) < 2 or not texts.str.fullmatch(r"\d{4}[-/]\d\d").all():
        return
    if all((int(text[:4]) + 1) % 100 == int(text[5:]) for text in texts):
        raise ValueError(
            f"{name} holds {texts[0]!r} and {texts[1]!r}, which look like fiscal years. Keep the "
            "first year of each, with `column.str[:4].astype(int)`."
        )


def last_moment(name: str, time: Any) -> Index:
    """Returns an index that holds one time: the last moment that `time` covers.

    As in pandas' slices, a period, a Python date, or text such as "2024-03" lasts to its end. Any
    other time is one instant.
    """
    import pandas as pd

    if np.ndim(time):
        raise TypeError(f"{name} must be one time, but got {time!r:.60}.")
    times = as_times(name, [time])
    is_text_without_clock = isinstance(time, str) and times.dtype.kind == "M" and ":" not in time
    if is_text_without_clock or type(time) is datetime.date:
        time = pd.Period(str(time).strip())
    elif isinstance(times, pd.PeriodIndex):
        time = times[0]
    return pd.DatetimeIndex([time.end_time.floor("s")]) if isinstance(time, pd.Period) else times


def are_row_numbers(labels: Index) -> bool:
    """Returns True for integers without a name, which number a frame's rows and are not times."""
    return labels.name is None and with_plain_dtype(labels).dtype.kind in "iu"


def step_of_row_numbers(row_numbers: Index) -> int | None:
    """Returns the step of row numbers that rise evenly, and otherwise None.

    Only such row numbers can label the steps of a series. A single row has the step 1.
    """
    if row_numbers.hasnans:
        return None
    steps = np.unique(np.diff(row_numbers.to_numpy(np.int64)))
    if len(steps) == 0:
        return 1
    return int(steps[0]) if len(steps) == 1 and steps[0] >= 1 else None


def is_time(labels: Index) -> bool:
    """Returns True if the labels of an axis are times, and not ids, names or row numbers."""
    labels = with_plain_dtype(labels)
    if labels.inferred_type == "string":
        return bool(labels.str.match(r"\s*\d{4}(-\d\d|/\d\d?/\d|[- ]?[Qq][1-4])").all())
    is_date = labels.inferred_type in ("date", "datetime", "period")
    return is_date or (labels.dtype.kind in "iufmM" and not are_row_numbers(labels))


def _kind_of_time(times: Index) -> str:
    """Returns "number", "duration" or "date". Periods count as dates."""
    if times.dtype.kind in "iuf":
        return "number"
    return "duration" if times.dtype.kind == "m" else "date"


def comparable(name: str, first: Index, second: Index) -> tuple[Index, Index]:
    """Converts two indexes of times to one type, so that they can be compared.

    Beside dates, integers such as 202403 become dates. Beside periods, dates become periods. Zones
    are kept only if both have one, and fractions are rounded.
    """
    first_times, second_times = first, second
    if "date" in (_kind_of_time(first), _kind_of_time(second)):
        first_times, second_times = decode_integer_dates(first), decode_integer_dates(second)
    kind = _kind_of_time(first_times)
    if kind != _kind_of_time(second_times):
        raise TypeError(
            f"{name} has times such as {first[0]!r}, which cannot be compared with "
            f"{second[0]!r}. Use one kind of time for both."
        )
    if kind == "date":
        return _comparable_dates(name, first_times, second_times)
    if kind == "number" and "f" in (first.dtype.kind, second.dtype.kind):
        return _rounded(first), _rounded(second)
    return first, second


def _comparable_dates(name: str, first: Index, second: Index) -> tuple[Index, Index]:
    import pandas as pd

    first_zone, second_zone = getattr(first, "tz", None), getattr(second, "tz", None)
    if first_zone and second_zone:
        return first.tz_convert(second_zone), second
    if first_zone:
        first = first.tz_localize(None)
    if second_zone:
        second = second.tz_localize(None)
    if isinstance(first, pd.PeriodIndex) and isinstance(second, pd.PeriodIndex):
        return _as_longer_periods(name, first, second)
    if isinstance(first, pd.PeriodIndex):
        return first, second.to_period(first.freq)
    if isinstance(second, pd.PeriodIndex):
        return first.to_period(second.freq), second
    return first, second


def _rounded(numbers: Index) -> Index:
    """Rounds to about 12 significant digits, since a calendar's 12 * 0.1 is not the user's 1.2."""
    import pandas as pd

    mantissas, exponents = np.frexp(numbers.to_numpy(float))
    return pd.Index(np.ldexp(mantissas.round(12), exponents), name=numbers.name)


def _as_longer_periods(name: str, first: PeriodIndex, second: PeriodIndex) -> tuple[Index, Index]:
    """Converts both to the longer of their periods: a month has one quarter, but not vice versa."""
    if first.freqstr != second.freqstr and first.freqstr[0] == second.freqstr[0] == "Q":
        raise ValueError(
            f"{name} has quarters of {first.freqstr}, and the others are of {second.freqstr}, in "
            f"which {first[0]} is another time. Convert one to the other, with `asfreq`."
        )
    # A frequency serves if every period starts and ends within one period of that frequency.
    for freq in (first.freq, second.freq):
        first_starts, second_starts = first.asfreq(freq, "start"), second.asfreq(freq, "start")
        first_ends, second_ends = first.asfreq(freq, "end"), second.asfreq(freq, "end")
        if first_starts.equals(first_ends) and second_starts.equals(second_ends):
            return first_starts, second_starts
    raise ValueError(
        f"{name} has periods such as {first[0]}, which overlap those such as {second[0]} only in "
        "part. Convert one to the other, as with `asfreq`."
    )


def for_results(labels: Any) -> Index:
    """Converts times or ids to labels that netCDF can hold, which excludes periods and zones.

    A period becomes its first moment, and a tuple becomes text. Zoned times keep their local clock
    if each is on another day. Otherwise they are converted to UTC, in which no hour repeats.
    """
    import pandas as pd

    index = (
        as_text(labels) if is_named_multiindex(labels) else with_plain_dtype(labels).rename(None)
    )
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if index.inferred_type in ("date", "datetime"):
        index = as_times("`coords`", index)
    if getattr(index, "tz", None) is not None:
        return index.tz_localize(None) if keeps_local_time(index) else index.tz_convert(None)
    return index if index.dtype.kind in "biufmM" else pd.Index(list(map(str, index)), object)


def keeps_local_time(dates: DatetimeIndex) -> bool:
    """Returns True if `for_results` gives these zoned dates on their local clock, and not UTC."""
    return bool(dates.tz_localize(None).normalize().is_unique)


def show_time(time: object) -> str:
    """Formats a time for a message, without its time of day if that is midnight."""
    return str(time).removesuffix(" 00:00:00")


def show_span(times: Index) -> str:
    return f"{show_time(times.min())} to {show_time(times.max())}"
