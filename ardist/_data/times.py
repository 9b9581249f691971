"""Dates, periods and numbers that label steps, in the forms in which people write them."""

from typing import TYPE_CHECKING, Any

import numpy as np

from .frames import with_plain_dtype

if TYPE_CHECKING:
    from pandas import Index

_FIRST_YEAR, _LAST_YEAR = 1800, 2200  # An integer that starts with such a year may be a date.


def as_times(name: str, labels: Any) -> "Index":
    """Dates, periods, durations or numbers, none of which is missing. `name` is for errors."""
    import pandas as pd

    index = with_plain_dtype(labels)
    if index.hasnans:
        raise ValueError(f"{name} has a missing time, at position {index.isna().argmax()}.")
    if index.dtype == object:
        index = pd.Index(index.tolist(), name=index.name, tupleize_cols=False)
    kind = index.inferred_type
    if kind == "string":
        return _parse_iso(name, index)
    if kind in ("date", "datetime"):  # Python's own, whose offsets from UTC may differ
        return pd.to_datetime(index, utc=getattr(index[0], "tzinfo", None) is not None)
    if index.dtype.kind == "f" and np.all(index % 1 == 0):
        index = index.astype(np.int64)
    if index.dtype.kind in "iu":
        return _read_integers(name, index.astype(np.int64))
    if index.dtype.kind not in "fmM" and kind != "period":
        odd = next((label for label in index if type(label) is not type(index[0])), index[0])
        raise TypeError(
            f"{name} must hold dates, periods or numbers, all of one kind, but holds {odd!r}. "
            "Convert it, as with `pd.to_datetime`."
        )
    return index


def _parse_iso(name: str, texts: "Index") -> "Index":
    import pandas as pd

    texts = texts.str.strip()
    has_offsets = texts.str.contains(r":\d\d.*(?:Z|[+-]\d\d:?\d\d)$").any()
    dates = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=bool(has_offsets))
    if (is_bad := dates.isna() | ~texts.str.match(r"\d{4}")).any():
        raise ValueError(
            f"{name} holds the text {texts[is_bad][0]!r}, which is no ISO date such as "
            "2024-03-31. Correct or drop that row. If all the dates are so written, convert them "
            'with their format, as in `pd.to_datetime(column, format="%d/%m/%Y")`.'
        )
    return dates


def _read_integers(name: str, numbers: "Index") -> "Index":
    """Integers such as 202312 are months, and those such as 20231231 are days."""
    import pandas as pd

    def split(digits: int) -> tuple[np.ndarray, np.ndarray] | None:
        years, rest = np.divmod(numbers.to_numpy(), 10**digits)
        are_years = years.size and np.all((years >= _FIRST_YEAR) & (years <= _LAST_YEAR))
        return (years, rest) if are_years and rest.min() > 0 else None

    for digits, pattern in {2: "%Y%m", 4: "%Y%m%d"}.items():
        if split(digits) is not None:
            dates = pd.to_datetime(numbers.astype(str), format=pattern, errors="coerce")
            if not dates.hasnans:
                return dates
    for digits, most in {1: 4, 2: 53, 3: 366, 4: 1231}.items():
        if (found := split(digits)) and np.ptp(found[0]) and found[1].max() <= most:
            raise ValueError(
                f"{name} runs from {numbers.min()} to {numbers.max()}, which looks like a year and "
                f"a number within it, but {numbers[found[1].argmax()]} is no month or day. Convert "
                "it to dates or periods, or number the steps."
            )
    return numbers


def is_time(labels: "Index") -> bool:
    """Whether the labels of an axis are times. Unnamed integers only number a frame's rows."""
    labels = with_plain_dtype(labels)
    if labels.inferred_type == "string":
        return bool(labels.str.match(r"\s*\d{4}-\d\d").all())
    if labels.dtype.kind in "iu" and labels.name is None:
        return bool(len(labels)) and labels.min() > 100 * _FIRST_YEAR and _are_dates(labels)
    return labels.dtype.kind in "iufmM" or labels.inferred_type in ("date", "datetime", "period")


def _are_dates(numbers: "Index") -> bool:
    return _read_integers("The index", numbers).dtype.kind == "M"


def comparable(name: str, first: "Index", second: "Index") -> tuple["Index", "Index"]:
    """Both as one kind of time: dates as periods if either is, and with zones only if both have."""
    import pandas as pd

    pair: list[Any] = [first, second]
    kinds = {"M" if isinstance(own, pd.PeriodIndex) else own.dtype.kind for own in pair}
    if len(kinds) > 1 and not kinds <= set("iuf"):
        raise TypeError(
            f"{name} has times such as {first[0]!r}, which cannot be compared with "
            f"{second[0]!r}. Use one kind of time for both."
        )
    if kinds != {"M"}:
        return first, second
    if not all(getattr(own, "tz", None) for own in pair):
        pair = [own.tz_localize(None) if getattr(own, "tz", None) else own for own in pair]
    if periods := [own for own in pair if isinstance(own, pd.PeriodIndex)]:
        freq = periods[0].freq
        pair = [
            o.asfreq(freq) if isinstance(o, pd.PeriodIndex) else o.to_period(freq) for o in pair
        ]
    elif pair[0].tz is not None:
        pair[0] = pair[0].tz_convert(pair[1].tz)
    return pair[0], pair[1]


def for_results(labels: Any) -> "Index":
    """Labels that netCDF can hold, which has no periods, time zones or tuples.

    A period becomes its first moment. Dates a day or more apart keep their local time, and closer
    ones are in UTC, where no hour repeats.
    """
    import pandas as pd

    index = with_plain_dtype(labels).rename(None)
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if index.inferred_type in ("date", "datetime"):
        index = as_times("`coords`", index)
    if getattr(index, "tz", None) is not None:
        local = index.tz_localize(None)
        return local if local.normalize().is_unique else index.tz_convert(None)
    return index if index.dtype.kind in "biufmM" else pd.Index(list(map(str, index)), object)


def show_time(time: Any) -> str:
    return str(time).removesuffix(" 00:00:00")


def show_span(times: "Index") -> str:
    return f"{show_time(times.min())} to {show_time(times.max())}"
