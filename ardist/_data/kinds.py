"""What kind of values a table's column holds."""

from __future__ import annotations

import numbers
import re
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jaxtyping import Float

from .containers import as_numbers
from .frames import with_plain_dtype

if TYPE_CHECKING:
    from pandas import Series

Kind = Literal["class", "integer", "real", "positive", "nonnegative"]
_TIMES = ("date", "datetime", "datetime64", "period", "time", "timedelta", "timedelta64")
_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal")
_DAY = r"(?:0?[1-9]|[12]\d|3[01])"  # or a month
# With dots, a date has a whole year or leading zeros, unlike a version such as 12.1.11.
_WRITTEN_DATE = (
    rf"\s*(?:\d{{4}}[-/.]{_DAY}[-/.]{_DAY}|{_DAY}[-/.]{_DAY}[-/.]\d{{4}}|{_DAY}/{_DAY}/\d\d"
    r"|[0-3]\d\.[01]\d\.\d\d)(?:$|[\sT])"
)


def with_gaps(cells: Series) -> Series:
    """Blank text is a missing cell too."""
    if cells.dtype.kind in "biufmM":
        return cells
    blanks = [x for x in cells.dropna().unique() if isinstance(x, str) and not x.strip()]
    return cells.mask(cells.isin(blanks)) if blanks else cells


def label_key(label: Any) -> Any:
    """Labels match if these are equal, so 1 matches 1.0, as after a column gains a NaN."""
    return label if isinstance(label, numbers.Real | np.bool_) else str(label)


def numbers_of(name: Any, cells: Series) -> Float[np.ndarray, " rows"]:
    values, is_known = np.full(len(cells), np.nan), cells.notna().to_numpy()
    values[is_known] = as_numbers(f"The column {name!r}", cells[is_known].to_numpy())
    if np.isinf(values).any():
        raise ValueError(f"The column {name!r} holds inf. Correct it, or make that cell missing.")
    return values


def default_kind(name: Any, known: Series, is_categorical: bool) -> Kind:
    """From the cells that are not missing. It raises for dates, ids and free text."""
    import pandas as pd

    labels, rows = with_plain_dtype(known.unique()), len(known)
    found = labels.infer_objects().inferred_type
    if found in _TIMES or (found == "string" and labels.str.match(_WRITTEN_DATE).all()):
        raise TypeError(
            f"The column {name!r} holds dates or times, such as {labels[0]}. Drop it, or make "
            "numbers of it, such as the days since the first. For series, use `TimeSeries`."
        )
    if is_categorical or found not in _NUMBERS:
        if not is_categorical:
            _refuse_numbers_with_text(name, known)
        if len(labels) > max(20, rows / 2) or len(labels) == rows >= 10:
            if pd.to_numeric(labels.astype(str), errors="coerce").notna().all():
                numbers_of(name, known)  # which refuses digits as text
            raise _no_kind(name, f"{len(labels):,} labels in {rows:,} rows", "class")
        return "class"
    values = numbers_of(name, known)
    if (values % 1 == 0).all() and np.abs(values).max() < 2**53:
        # So many counts in so short a range would repeat a value, but for a chance of 1 in 22,000.
        is_dense = rows**2 > 20 * (np.ptp(values) + 1)
        is_named = re.search(r"(^|[\W_])[Ii][Dd]$|[a-z]I[Dd]$", str(name))
        if len(labels) == rows > 1 and (is_dense or is_named):
            raise _no_kind(name, f"a different integer in each of {rows:,} rows", "integer")
        return "integer"
    if len(labels) == 1:  # A density would collapse onto it.
        return "class"
    has_many_zeros = values.min() == 0 and (values == 0).sum() >= max(2, rows / 100)
    return "nonnegative" if has_many_zeros else "real"


def _refuse_numbers_with_text(name: Any, known: Series) -> None:
    """A marker such as "?" makes a file's reader take the whole column for text."""
    import pandas as pd

    counts = known.astype(str).value_counts()
    is_number = np.asarray(pd.to_numeric(counts.index, errors="coerce").notna())
    share = max(is_number.mean(), np.average(is_number, weights=counts))
    if share > 0.5 and not is_number.all():
        raise TypeError(
            f"The column {name!r} must hold real numbers or classes, but holds numbers and text "
            f"such as {min(counts.index[~is_number])!r}. If that marks a missing cell, name it in "
            f"`read_csv`'s `na_values`. If they are all classes, pass "
            f"`kinds={{{name!r}: 'class'}}`."
        )


def _no_kind(name: Any, what: str, kind: Kind) -> ValueError:
    return ValueError(
        f"The column {name!r} has {what}, as ids or free text do. Drop it, or pass "
        f"`kinds={{{name!r}: {kind!r}}}`."
    )
