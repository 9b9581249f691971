"""Dates, periods and numbers that label steps, in the forms in which people write them."""

from __future__ import annotations

import datetime
from typing import TYPE_CHECKING, Any

import numpy as np

from .date_codes import decoded
from .frames import with_plain_dtype
from .ids import as_text, has_columns
from .zones import on_local_clock

if TYPE_CHECKING:
    from pandas import Index

# An offset from UTC ends a time of day.
_OFFSET = r"^(.*[T ]\d[\d:.]*)\s*(?:Z|[+-]\d\d(?::?\d\d)?)$"
_QUARTER = r"^(\d{4})[- ]?[Qq]([1-4])$"


def as_times(name: str, labels: Any) -> Index:
    """Dates, periods, durations or numbers, none of which is missing. `name` is for errors.

    Numbers stay numbers, since only their use tells whether they spell dates.
    """
    import pandas as pd

    index = with_plain_dtype(labels)
    if index.hasnans:
        raise ValueError(f"{name} has a missing time, at position {index.isna().argmax()}.")
    if index.dtype == object:
        index = pd.Index(index.tolist(), name=index.name, tupleize_cols=False)
    kind = index.inferred_type
    if kind == "string":
        return _parse(name, index.str.strip())
    if kind in ("date", "datetime"):
        return _of_objects(name, index)
    if index.dtype.kind in "iu" or (index.dtype.kind == "f" and np.all(index % 1 == 0)):
        return index.astype(np.int64)
    if index.dtype.kind not in "fmM" and kind != "period":
        odd = next((label for label in index if type(label) is not type(index[0])), index[0])
        raise TypeError(
            f"{name} must hold dates, periods or numbers, all of one kind, but holds {odd!r}. "
            "Convert it, as with `pd.to_datetime`."
        )
    return index


def _of_objects(name: str, dates: Index) -> Index:
    """Python's own dates, each of which may have its own offset from UTC."""
    import pandas as pd

    has_offset = np.array([getattr(date, "tzinfo", None) is not None for date in dates])
    if not has_offset.any():
        return pd.to_datetime(dates)
    _require_all_offsets(name, dates, has_offset)
    local = pd.DatetimeIndex([date.replace(tzinfo=None) for date in dates], name=dates.name)
    return on_local_clock(name, local, pd.to_datetime(dates, utc=True))


def _require_all_offsets(name: str, labels: Index, has_offset: np.ndarray) -> None:
    if not has_offset.all():
        raise ValueError(
            f"{name} holds {labels[has_offset][0]}, with an offset from UTC, and "
            f"{labels[~has_offset][0]}, without one. Write them all alike."
        )


def _parse(name: str, texts: Index) -> Index:
    import pandas as pd

    if texts.str.fullmatch(r"\d{5,18}").all():
        return texts.astype(np.int64)
    if texts.str.match(_QUARTER).all():
        return pd.PeriodIndex(texts.str.replace(_QUARTER, r"\1Q\2", regex=True), freq="Q")
    _refuse_fiscal_years(name, texts)
    clocks = texts.str.replace(_OFFSET, r"\1", regex=True)
    if not (has_offset := np.asarray(clocks != texts)).any():
        return _parse_iso(name, texts)
    local = _parse_iso(name, clocks)
    _require_all_offsets(name, texts, has_offset)
    return on_local_clock(name, local, _parse_iso(name, texts, utc=True))


def _parse_iso(name: str, texts: Index, utc: bool = False) -> Any:
    import pandas as pd

    dates = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=utc)
    if (is_bad := dates.isna() | ~texts.str.match(r"\d{4}")).any():
        raise ValueError(
            f"{name} holds the text {texts[is_bad][0]!r}, which is no ISO date such as "
            "2024-03-31. Correct or drop that row. If all the dates are so written, convert them "
            'with their format, as in `pd.to_datetime(column, format="%d/%m/%Y")`.'
        )
    return dates


def _refuse_fiscal_years(name: str, texts: Index) -> None:
    """Up to 2011-12, they are also months that are 13 apart."""
    if len(texts) < 2 or not texts.str.fullmatch(r"\d{4}[-/]\d\d").all():
        return
    if all((int(text[:4]) + 1) % 100 == int(text[5:]) for text in texts):
        raise ValueError(
            f"{name} holds {texts[0]!r} and {texts[1]!r}, which look like fiscal years. Keep the "
            "first year of each, with `column.str[:4].astype(int)`."
        )


def last_moment(name: str, time: Any) -> Index:
    """One time. A day, a month or a quarter that is spelled out lasts to its end, as in pandas."""
    import pandas as pd

    if np.ndim(time):
        raise TypeError(f"{name} must be one time, but got {time!r:.60}.")
    times = as_times(name, [time])
    is_text = isinstance(time, str) and times.dtype.kind == "M" and ":" not in time
    if is_text or type(time) is datetime.date:
        time = pd.Period(str(time).strip())
    elif isinstance(times, pd.PeriodIndex):
        time = times[0]
    return pd.DatetimeIndex([time.end_time.floor("s")]) if isinstance(time, pd.Period) else times


def numbers_rows(labels: Index) -> bool:
    """Whether the labels are unnamed integers, which number a frame's rows, and are never times."""
    return labels.name is None and with_plain_dtype(labels).dtype.kind in "iu"


def step_of_row_numbers(numbers: Index) -> int | None:
    """Their step, if they rise evenly. Only then can they label a series' steps."""
    steps = np.unique(np.diff(numbers.to_numpy(np.int64))) if not numbers.hasnans else [0]
    return None if len(steps) > 1 or min(steps, default=1) < 1 else int(min(steps, default=1))


def is_time(labels: Index) -> bool:
    """Whether the labels of an axis are times."""
    labels = with_plain_dtype(labels)
    if labels.inferred_type == "string":
        return bool(labels.str.match(r"\s*\d{4}(-\d\d|/\d\d?/\d|[- ]?[Qq][1-4])").all())
    is_date = labels.inferred_type in ("date", "datetime", "period")
    return is_date or (labels.dtype.kind in "iufmM" and not numbers_rows(labels))


def _kind(times: Index) -> str:
    if times.dtype.kind in "iuf":
        return "number"
    return "duration" if times.dtype.kind == "m" else "date"


def comparable(name: str, first: Index, second: Index) -> tuple[Index, Index]:
    """Both as one kind of time: dates as periods if either is, and with zones only if both have."""
    import pandas as pd

    pair: list[Any] = [first, second]
    if "date" in map(_kind, pair):
        pair = list(map(decoded, pair))
    if _kind(pair[0]) != _kind(pair[1]):
        raise TypeError(
            f"{name} has times such as {first[0]!r}, which cannot be compared with "
            f"{second[0]!r}. Use one kind of time for both."
        )
    if "f" in (first.dtype.kind, second.dtype.kind) and _kind(pair[0]) == "number":
        return _rounded(first), _rounded(second)
    if _kind(pair[0]) != "date":
        return first, second
    if not all(getattr(times, "tz", None) for times in pair):
        pair = [times.tz_localize(None) if getattr(times, "tz", None) else times for times in pair]
    periods = [times for times in pair if isinstance(times, pd.PeriodIndex)]
    if len(periods) == 2:
        return _as_longer_periods(name, *periods)
    if periods:
        pair = [x if x is periods[0] else x.to_period(periods[0].freq) for x in pair]
    elif pair[0].tz is not None:
        pair[0] = pair[0].tz_convert(pair[1].tz)
    return pair[0], pair[1]


def _rounded(numbers: Index) -> Index:
    """To 12 digits, since a calendar's 12 * 0.1 is not the user's 1.2."""
    import pandas as pd

    fractions, exponents = np.frexp(numbers.to_numpy(float))
    return pd.Index(np.ldexp(fractions.round(12), exponents), name=numbers.name)


def _as_longer_periods(name: str, first: Any, second: Any) -> tuple[Index, Index]:
    """A month has one quarter, but a quarter has no one month."""
    if first.freqstr != second.freqstr and first.freqstr[0] == second.freqstr[0] == "Q":
        raise ValueError(
            f"{name} has quarters of {first.freqstr}, and the others are of {second.freqstr}, in "
            f"which {first[0]} is another time. Convert one to the other, with `asfreq`."
        )
    for freq in (first.freq, second.freq):
        pair = [times.asfreq(freq, "start") for times in (first, second)]
        if pair[0].equals(first.asfreq(freq)) and pair[1].equals(second.asfreq(freq)):
            return pair[0], pair[1]
    raise ValueError(
        f"{name} has periods such as {first[0]}, which overlap those such as {second[0]} only in "
        "part. Convert one to the other, as with `asfreq`."
    )


def for_results(labels: Any) -> Index:
    """Labels that netCDF can hold, which has no periods, time zones or tuples.

    A period becomes its first moment. Dates a day or more apart keep their local time, and closer
    ones are in UTC, where no hour repeats.
    """
    import pandas as pd

    index = as_text(labels) if has_columns(labels) else with_plain_dtype(labels).rename(None)
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if index.inferred_type in ("date", "datetime"):
        index = as_times("`coords`", index)
    if getattr(index, "tz", None) is not None:
        return index.tz_localize(None) if keeps_local_time(index) else index.tz_convert(None)
    return index if index.dtype.kind in "biufmM" else pd.Index(list(map(str, index)), object)


def keeps_local_time(dates: Any) -> bool:
    """Whether `for_results` gives these zoned dates on their local clock."""
    return bool(dates.tz_localize(None).normalize().is_unique)


def show_time(time: Any) -> str:
    return str(time).removesuffix(" 00:00:00")


def show_span(times: Index) -> str:
    return f"{show_time(times.min())} to {show_time(times.max())}"
