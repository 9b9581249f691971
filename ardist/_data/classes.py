"""Reads the column of a covariate, either as numbers or as classes with a code for each."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from .containers import as_numbers
from .frames import as_series, show

if TYPE_CHECKING:
    from pandas import Index, Series

MOST_CLASSES = 1000
_SPELLS_A_NUMBER = r"[^A-Za-z]*\d(?:[eE][+-]?\d+)?[^A-Za-z]*"  # such as 1,5 and $3 and 2024-03


class Coded(NamedTuple):
    """One column of a covariate.

    Attributes:
        numbers: The number in each cell, or its position in `classes`. An empty cell is NaN.
        classes: The names of the classes, or None for a column of numbers.
    """

    numbers: Float[np.ndarray, " rows"]
    classes: tuple[str, ...] | None = None


def read_column(subject: str, column: Series) -> Coded:
    """Reads text and categoricals as classes, and any other column as numbers.

    A categorical keeps the order of its categories, and text is sorted. `subject` names the column
    in error messages.
    """
    import pandas as pd

    column = as_series(column)
    if isinstance(column.dtype, pd.CategoricalDtype):
        if column.cat.categories.inferred_type == "boolean":
            return Coded(as_numbers(subject, column))
        codes, labels = column.cat.codes.to_numpy(), column.cat.categories
    elif column.dtype.kind in "OU":
        labels = pd.Index(column.dropna().unique())
        if not any(isinstance(label, str) for label in labels):
            return Coded(as_numbers(subject, column))
        labels = pd.Index(sorted(labels, key=lambda label: str(label).strip()), object)
        _refuse_numbers_as_text(subject, labels.astype(str))
        codes = labels.get_indexer(column)
    else:
        return Coded(as_numbers(subject, column))
    # Labels that differ only by surrounding spaces are one class, and a blank label is no class.
    stripped_labels = np.array([str(label).strip() or None for label in labels], object)
    code_map, classes = pd.factorize(stripped_labels)
    codes = np.append(code_map, -1)[codes]  # The appended entry is for the code -1.
    return Coded(np.where(codes < 0, np.nan, codes), tuple(classes))


def _refuse_numbers_as_text(subject: str, labels: Index) -> None:
    """Raises if at least half of the labels look like numbers.

    One stray cell turns a column of prices into text, and every price would then become a class.
    """
    labels = labels[labels.str.strip() != ""]
    is_number = np.asarray(labels.str.fullmatch(_SPELLS_A_NUMBER), bool)
    if is_number.any() and 2 * is_number.sum() >= len(labels):
        examples = repr(labels[is_number][0])
        if not is_number.all():
            examples += f", beside {show(labels[~is_number])}"
        raise TypeError(
            f"{subject} holds numbers or dates as text, such as {examples}. "
            "Turn it into numbers, as with `read_csv`'s `na_values`, `thousands` and `decimal`. If "
            'each is a class, say so with `.astype("category")`.'
        )
