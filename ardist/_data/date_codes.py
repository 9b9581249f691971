"""Numbers that spell dates, such as 202403: those that ardist reads, and those that it refuses."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from pandas import Index


class _Field(NamedTuple):
    """Some digits of a number, and the range that they must be in."""

    digits: int
    least: int
    most: int


class _Code(NamedTuple):
    description: str
    fields: tuple[_Field, ...]
    format: str | None  # for `pd.to_datetime`


_RECENT_YEAR, _YEAR, _SHORT_YEAR = _Field(4, 1800, 2200), _Field(4, 1500, 2200), _Field(2, 10, 99)
_MONTH, _DAY, _HOUR, _SIXTY = _Field(2, 1, 12), _Field(2, 1, 31), _Field(2, 0, 24), _Field(2, 0, 59)
_READ = (
    _Code("a year and a month", (_RECENT_YEAR, _MONTH), "%Y%m"),
    _Code("a year, a month and a day", (_RECENT_YEAR, _MONTH, _DAY), "%Y%m%d"),
)
_REFUSED = (
    _Code("a year and a quarter", (_YEAR, _Field(1, 1, 4)), None),
    _Code("a year and a month", (_YEAR, _MONTH), "%Y%m"),
    _Code("a year and a week", (_YEAR, _Field(2, 1, 53)), None),
    _Code("a year, a month and a day", (_SHORT_YEAR, _MONTH, _DAY), "%y%m%d"),
    _Code("a year and a day of the year", (_YEAR, _Field(3, 1, 366)), "%Y%j"),
    _Code("a year, a month and a day", (_YEAR, _MONTH, _DAY), "%Y%m%d"),
    _Code("a date and an hour", (_YEAR, _MONTH, _DAY, _HOUR), "%Y%m%d%H"),
    _Code("a date and a time", (_YEAR, _MONTH, _DAY, _HOUR, _SIXTY), "%Y%m%d%H%M"),
    _Code("a date and a time", (_YEAR, _MONTH, _DAY, _HOUR, _SIXTY, _SIXTY), "%Y%m%d%H%M%S"),
)
_MOST_DECIMALS = 4


def _spells(numbers: np.ndarray, code: _Code) -> bool:
    for field in reversed(code.fields):
        numbers, digits = np.divmod(numbers, 10**field.digits)
        if digits.min() < field.least or digits.max() > field.most:
            return False
    return not numbers.any()


def decoded(times: Index) -> Index:
    """Integers such as 202312 as months, and such as 20231231 as days. Other times are kept."""
    import pandas as pd

    if times.dtype.kind in "iu" and len(times):
        for code in (code for code in _READ if _spells(times.to_numpy(), code)):
            dates = pd.to_datetime(times.astype(str), format=code.format, errors="coerce")
            if not dates.hasnans:
                return dates
    return times


def refuse_other_codes(name: str, times: Index) -> None:
    """As plain numbers they would have gaps between the years, or go on to a week 54."""
    if times.dtype.kind not in "iuf" or len(times) < 2:
        return
    digits, decimals = _without_point(times.to_numpy())
    if digits is None:
        return
    for code in _REFUSED:
        within_year = sum(field.digits for field in code.fields[1:])
        # The same date in every year is evenly spaced as a number too.
        is_yearly = not np.ptp(digits % 10**within_year)
        if decimals in (0, within_year) and _spells(digits, code) and not is_yearly:
            raise ValueError(
                f"{name} runs from {times.min()} to {times.max()}, which looks like "
                f"{code.description}. {_conversion(code, decimals)} If they are plain numbers, "
                f"give `TimeSeries` their step, as in `freq={10**-decimals}`."
            )


def _without_point(numbers: np.ndarray) -> tuple[np.ndarray | None, int]:
    """The digits of 2015.01 are 201501, of which 2 are decimals. None if there are too many."""
    if numbers.dtype.kind != "f":
        return numbers, 0
    for decimals in range(_MOST_DECIMALS + 1):
        digits = np.round(numbers.astype(float) * 10**decimals)
        if np.abs(digits).max() < 2**53 and np.array_equal(
            (digits / 10**decimals).astype(numbers.dtype), numbers
        ):
            return digits.astype(np.int64), decimals
    return None, 0


def _conversion(code: _Code, decimals: int) -> str:
    text = f'column.map("{{:.{decimals}f}}".format).str.replace(".", "")'
    text = text if decimals else "column.astype(str)"
    if code.format is not None:
        call = f'pd.to_datetime({text}, format="{code.format}")'
        return f"Convert it with `{call}`, and correct any value that is no date."
    if code.fields[-1].digits == 1:
        return (
            f'Convert it with `pd.PeriodIndex([f"{{t[:4]}}Q{{t[4]}}" for t in {text}], freq="Q")`.'
        )
    return f'For ISO weeks, convert it with `pd.to_datetime({text} + "1", format="%G%V%u")`.'
