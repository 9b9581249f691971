"""Reads a covariate as numbers, or as classes with a code for each."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from .containers import as_numbers
from .frames import as_series, show

MOST_CLASSES = 1000
_SPELLS_A_NUMBER = r"[^A-Za-z]*\d(?:[eE][+-]?\d+)?[^A-Za-z]*"  # such as 1,5 and $3 and 2024-03


class Coded(NamedTuple):
    """A column of numbers, or of places in `classes`. Either has NaN where a cell is empty."""

    numbers: Float[np.ndarray, " rows"]
    classes: tuple[str, ...] | None = None


def read_column(title: str, column: Any) -> Coded:
    """A categorical keeps the order of its categories, and text is sorted."""
    import pandas as pd

    column = as_series(column)
    if isinstance(column.dtype, pd.CategoricalDtype):
        if column.cat.categories.inferred_type == "boolean":
            return Coded(as_numbers(title, column))
        codes, labels = column.cat.codes.to_numpy(), column.cat.categories
    elif column.dtype.kind in "OU" and _holds_text(labels := pd.Index(column.dropna().unique())):
        labels = pd.Index(sorted(labels, key=lambda label: str(label).strip()), object)
        _refuse_numbers_as_text(title, labels.astype(str))
        codes = labels.get_indexer(column)
    else:
        return Coded(as_numbers(title, column))
    names = np.array([str(label).strip() or None for label in labels], object)
    places, classes = pd.factorize(names)
    codes = np.append(places, -1)[codes]
    return Coded(np.where(codes < 0, np.nan, codes), tuple(classes))


def _holds_text(labels: Any) -> bool:
    return any(isinstance(label, str) for label in labels)


def _refuse_numbers_as_text(title: str, labels: Any) -> None:
    """One stray cell turns a column of prices into text, whose every price would be a class."""
    labels = labels[labels.str.strip() != ""]
    is_number = np.asarray(labels.str.fullmatch(_SPELLS_A_NUMBER), bool)
    if is_number.any() and 2 * is_number.sum() >= len(labels):
        others = f", beside {show(labels[~is_number])}" * (not is_number.all())
        raise TypeError(
            f"{title} holds numbers or dates as text, such as {labels[is_number][0]!r}{others}. "
            "Turn it into numbers, as with `read_csv`'s `na_values`, `thousands` and `decimal`. If "
            'each is a class, say so with `.astype("category")`.'
        )
