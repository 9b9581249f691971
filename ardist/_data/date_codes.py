"""Recognises numbers that spell dates, such as 202403. Two forms are read, and the rest refused."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from pandas import Index


class _Field(NamedTuple):
    """One part of a date, such as the month: its number of digits, and its range."""

    digits: int
    minimum: int
    maximum: int


class _DateCode(NamedTuple):
    """One way to write a date as a number."""

    description: str
    fields: tuple[_Field, ...]
    format: str | None  # for `pd.to_datetime`, if that has one


_RECENT_YEAR = _Field(4, 1800, 2200)
_YEAR = _Field(4, 1500, 2200)
_SHORT_YEAR = _Field(2, 10, 99)
_QUARTER = _Field(1, 1, 4)
_MONTH = _Field(2, 1, 12)
_WEEK = _Field(2, 1, 53)
_DAY_OF_YEAR = _Field(3, 1, 366)
_DAY = _Field(2, 1, 31)
_HOUR = _Field(2, 0, 24)
_MINUTE = _SECOND = _Field(2, 0, 59)
_ACCEPTED_CODES = (
    _DateCode("a year and a month", (_RECENT_YEAR, _MONTH), "%Y%m"),
    _DateCode("a year, a month and a day", (_RECENT_YEAR, _MONTH, _DAY), "%Y%m%d"),
)
_REFUSED_CODES = (
    _DateCode("a year and a quarter", (_YEAR, _QUARTER), None),
    _DateCode("a year and a month", (_YEAR, _MONTH), "%Y%m"),
    _DateCode("a year and a week", (_YEAR, _WEEK), None),
    _DateCode("a year, a month and a day", (_SHORT_YEAR, _MONTH, _DAY), "%y%m%d"),
    _DateCode("a year and a day of the year", (_YEAR, _DAY_OF_YEAR), "%Y%j"),
    _DateCode("a year, a month and a day", (_YEAR, _MONTH, _DAY), "%Y%m%d"),
    _DateCode("a date and an hour", (_YEAR, _MONTH, _DAY, _HOUR), "%Y%m%d%H"),
    _DateCode("a date and a time", (_YEAR, _MONTH, _DAY, _HOUR, _MINUTE), "%Y%m%d%H%M"),
    _DateCode("a date and a time", (_YEAR, _MONTH, _DAY, _HOUR, _MINUTE, _SECOND), "%Y%m%d%H%M%S"),
)
_MOST_DECIMALS = 4


def _all_fit(numbers: np.ndarray, code: _DateCode) -> bool:
    """Returns True if every number consists of exactly the fields of `code`, each in its range."""
    for field in reversed(code.fields):
        numbers, field_values = np.divmod(numbers, 10**field.digits)
        if field_values.min() < field.minimum or field_values.max() > field.maximum:
            return False
    return not numbers.any()


def decode_integer_dates(times: Index) -> Index:
    """Converts integers such as 202312 or 20231231 to dates, and returns other times unchanged."""
    import pandas as pd

    if times.dtype.kind in "iu" and len(times):
        for code in _ACCEPTED_CODES:
            if _all_fit(times.to_numpy(), code):
                dates = pd.to_datetime(times.astype(str), format=code.format, errors="coerce")
                if not dates.hasnans:
                    return dates
    return times


def refuse_other_codes(name: str, times: Index) -> None:
    """Raises if `times` are numbers that spell dates in a way that ardist does not read.

    As plain numbers they would have gaps between the years, and a forecast would reach a week 54.
    """
    if times.dtype.kind not in "iuf" or len(times) < 2:
        return
    integers, decimals = _remove_decimal_point(times.to_numpy())
    if integers is None:
        return
    for code in _REFUSED_CODES:
        digits_after_year = sum(field.digits for field in code.fields[1:])
        # The same date in every year is evenly spaced as a number too, so it does no harm.
        is_yearly = not np.ptp(integers % 10**digits_after_year)
        if decimals in (0, digits_after_year) and _all_fit(integers, code) and not is_yearly:
            raise ValueError(
                f"{name} runs from {times.min()} to {times.max()}, which looks like "
                f"{code.description}. {_conversion_advice(code, decimals)} If the times are plain "
                f"numbers, give `TimeSeries` their step, as in `freq={10**-decimals}`."
            )


def _remove_decimal_point(numbers: np.ndarray) -> tuple[np.ndarray | None, int]:
    """Returns the digits as integers, and the number of decimals: 201501 and 2 for 2015.01.

    The integers are None if the numbers have too many digits to be codes of dates.
    """
    if numbers.dtype.kind != "f":
        return numbers, 0
    for decimals in range(_MOST_DECIMALS + 1):
        integers = np.round(numbers.astype(float) * 10**decimals)
        if np.abs(integers).max() < 2**53 and np.array_equal(
            (integers / 10**decimals).astype(numbers.dtype), numbers
        ):
            return integers.astype(np.int64), decimals
    return None, 0


def _conversion_advice(code: _DateCode, decimals: int) -> str:
    """Returns a sentence with the pandas expression that converts such numbers to dates."""
    if decimals:
        text = f'column.map("{{:.{decimals}f}}".format).str.replace(".", "")'
    else:
        text = "column.astype(str)"
    if code.format is not None:
        call = f'pd.to_datetime({text}, format="{code.format}")'
        return f"Convert it with `{call}`, and correct any value that is not a date."
    if code.fields[-1] == _QUARTER:
        return (
            f'Convert it with `pd.PeriodIndex([f"{{t[:4]}}Q{{t[4]}}" for t in {text}], freq="Q")`.'
        )
    return f'For ISO weeks, convert it with `pd.to_datetime({text} + "1", format="%G%V%u")`.'
