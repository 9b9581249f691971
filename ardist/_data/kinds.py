"""Decides what kind of values a column of a table holds: classes, integers or real numbers."""

from __future__ import annotations

import numbers
import re
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jaxtyping import Float

from .containers import as_numbers
from .frames import with_plain_dtype

if TYPE_CHECKING:
    from pandas import Series

Kind = Literal["class", "integer", "real", "positive", "nonnegative"]
# These are values of `Index.inferred_type`.
_TIME_TYPES = ("date", "datetime", "datetime64", "period", "time", "timedelta", "timedelta64")
_NUMBER_TYPES = ("integer", "floating", "mixed-integer-float", "decimal")
_DAY = r"(?:0?[1-9]|[12]\d|3[01])"  # It matches a month too.
# A date with dots must have a full year or leading zeros, unlike a version such as 12.1.11.
_WRITTEN_DATE = (
    rf"\s*(?:\d{{4}}[-/.]{_DAY}[-/.]{_DAY}|{_DAY}[-/.]{_DAY}[-/.]\d{{4}}|{_DAY}/{_DAY}/\d\d"
    r"|[0-3]\d\.[01]\d\.\d\d)(?:$|[\sT])"
)
_NAME_OF_AN_ID = r"(^|[\W_])[Ii][Dd]$|[a-z]I[Dd]$"  # such as id, user_id and userID


def blanks_as_missing(cells: Series) -> Series:
    """Marks the cells that hold only blank text as missing."""
    if cells.dtype.kind in "biufmM":
        return cells
    labels = cells.dropna().unique()
    blanks = [label for label in labels if isinstance(label, str) and not label.strip()]
    return cells.mask(cells.isin(blanks)) if blanks else cells


def label_key(label: object) -> Any:
    """Returns the key by which class labels are matched.

    Numbers match by value, so 1 still matches after a NaN has turned its column into floats. All
    other labels match by their text.
    """
    return label if isinstance(label, numbers.Real | np.bool_) else str(label)


def numbers_of(name: Hashable, cells: Series) -> Float[np.ndarray, " rows"]:
    """Converts a column to floats, with NaN in its missing cells. It raises for an infinity."""
    is_present = cells.notna().to_numpy()
    values = np.full(len(cells), np.nan)
    values[is_present] = as_numbers(f"The column {name!r}", cells[is_present].to_numpy())
    if np.isinf(values).any():
        raise ValueError(f"The column {name!r} holds inf. Correct it, or make that cell missing.")
    return values


def default_kind(name: Hashable, cells: Series, is_categorical: bool) -> Kind:
    """Infers the kind of a column from its `cells`, none of which may be missing.

    It raises for a column that looks like dates, ids or free text.
    """
    import pandas as pd

    labels = with_plain_dtype(cells.unique())
    row_count = len(cells)
    inferred_type = labels.infer_objects().inferred_type
    if inferred_type in _TIME_TYPES or (
        inferred_type == "string" and labels.str.match(_WRITTEN_DATE).all()
    ):
        raise TypeError(
            f"The column {name!r} holds dates or times, such as {labels[0]}. Drop it, or make "
            "numbers of it, such as the days since the first. For series, use `TimeSeries`."
        )
    if is_categorical or inferred_type not in _NUMBER_TYPES:
        if not is_categorical:
            _refuse_numbers_with_text(name, cells)
        if len(labels) > max(20, row_count / 2) or len(labels) == row_count >= 10:
            if pd.to_numeric(labels.astype(str), errors="coerce").notna().all():
                numbers_of(name, cells)  # For digits as text, this raises a more useful error.
            evidence = f"{len(labels):,} labels in {row_count:,} rows"
            raise _looks_like_ids_error(name, evidence, "class")
        return "class"
    values = numbers_of(name, cells)
    if (values % 1 == 0).all() and np.abs(values).max() < 2**53:
        # So many counts in so short a range would all differ with a chance of only 1 in 22,000.
        is_dense = row_count**2 > 20 * (np.ptp(values) + 1)
        is_named_as_id = re.search(_NAME_OF_AN_ID, str(name))
        if len(labels) == row_count > 1 and (is_dense or is_named_as_id):
            evidence = f"a different integer in each of {row_count:,} rows"
            raise _looks_like_ids_error(name, evidence, "integer")
        return "integer"
    if len(labels) == 1:  # A density would collapse onto the one value.
        return "class"
    has_many_zeros = values.min() == 0 and (values == 0).sum() >= max(2, row_count / 100)
    return "nonnegative" if has_many_zeros else "real"


def _refuse_numbers_with_text(name: Hashable, cells: Series) -> None:
    """Raises if most labels, or most cells, spell numbers, but some do not.

    One marker such as "?" makes the reader of a file take the whole column for text.
    """
    import pandas as pd

    counts = cells.astype(str).value_counts()
    is_number = np.asarray(pd.to_numeric(counts.index, errors="coerce").notna())
    share_of_numbers = max(is_number.mean(), np.average(is_number, weights=counts))
    if share_of_numbers > 0.5 and not is_number.all():
        raise TypeError(
            f"The column {name!r} must hold real numbers or classes, but holds numbers and text "
            f"such as {min(counts.index[~is_number])!r}. If that marks a missing cell, name it in "
            f"`read_csv`'s `na_values`. If they are all classes, pass "
            f"`kinds={{{name!r}: 'class'}}`."
        )


def _looks_like_ids_error(name: Hashable, evidence: str, suggested_kind: Kind) -> ValueError:
    return ValueError(
        f"The column {name!r} has {evidence}, as ids or free text do. Drop it, or pass "
        f"`kinds={{{name!r}: {suggested_kind!r}}}`."
    )
