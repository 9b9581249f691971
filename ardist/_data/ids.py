"""Handles the ids of series: one column of labels, or several as the levels of a `MultiIndex`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from jaxtyping import Int

from .frames import is_instance, with_plain_dtype

if TYPE_CHECKING:
    from pandas import Index

# The `id=` of a `TimeSeries` that reads a frame: the name of a column, a list of names, or None.
IdArgument: TypeAlias = Hashable | list[Hashable]


def is_named_multiindex(ids: Any) -> bool:
    """Returns True if `ids` is a `MultiIndex` whose levels all have names."""
    return is_instance(ids, "pandas", "MultiIndex") and None not in ids.names


def is_named(ids: Index) -> bool:
    return None not in ids.names


def id_argument(ids: Index | None) -> IdArgument:
    """Returns the `id=` that would read these ids from a frame."""
    if ids is None:
        return None
    return list(ids.names) if is_named_multiindex(ids) else ids.name


def as_plain_ids(labels: Index) -> Index:
    return labels if is_named_multiindex(labels) else with_plain_dtype(labels)


def as_text(ids: Index) -> Index:
    """Joins each row of a `MultiIndex` into a label such as `north/7`, which netCDF can hold."""
    import pandas as pd

    texts = ["/".join(str(label).replace("/", r"\/") for label in row) for row in ids]
    return pd.Index(texts, object)


def combine_id_columns(
    columns: Mapping[Any, tuple[Int[np.ndarray, " rows"], Index]],
) -> tuple[Int[np.ndarray, " rows"], Index]:
    """Returns the series of each row, and a sorted `MultiIndex` of the ids that occur.

    `columns` maps the name of each id column to its codes and its sorted labels. A row that has the
    code -1 in any column belongs to no series, and gets -1.
    """
    import pandas as pd

    codes_by_column, labels_by_column = zip(*columns.values())
    has_id = np.stack(codes_by_column).min(0) >= 0
    code_table = pd.DataFrame(np.stack(codes_by_column, 1)[has_id])
    series = np.full(len(has_id), -1)
    series[has_id] = code_table.groupby(list(code_table), sort=True).ngroup()
    _, first_rows = np.unique(series[has_id], return_index=True)
    levels = [
        labels[codes[has_id][first_rows]]
        for codes, labels in zip(codes_by_column, labels_by_column)
    ]
    return series, pd.MultiIndex.from_arrays(levels, names=list(columns))


def grouped(columns: dict[str, Index]) -> tuple[Int[np.ndarray, " rows"], Index]:
    """Groups rows by columns of labels. Returns each row's group, and the groups' sorted labels."""
    return combine_id_columns(
        {name: labels.factorize(sort=True) for name, labels in columns.items()}
    )


def positions_of_ids(available_ids: Index, ids: Index) -> Int[np.ndarray, " ids"]:
    """Returns the position in `available_ids` of each of `ids`, or -1 if it is absent.

    If `available_ids` has only some of the columns of `ids`, only those columns are compared.
    """
    if is_named_multiindex(ids) and set(available_ids.names) <= set(ids.names):
        import pandas as pd

        columns = [ids.get_level_values(ids.names.index(name)) for name in available_ids.names]
        ids = (
            pd.MultiIndex.from_arrays(columns) if is_named_multiindex(available_ids) else columns[0]
        )
    return available_ids.get_indexer(ids)


def spelled_as(labels: Index, ids: Index) -> Index:
    """Rewrites `labels` in the form of the `MultiIndex` `ids`, so that the two can be compared.

    `labels` may have the same columns in another order, or be the texts that `as_text` gives. Any
    other labels are returned unchanged.
    """
    if is_named_multiindex(labels):
        has_same_columns = set(labels.names) == set(ids.names)
        return labels.reorder_levels(ids.names) if has_same_columns else labels  # type: ignore[attr-defined]
    if not ids.is_unique:
        return labels
    positions = as_text(ids).get_indexer(labels)
    return labels if (positions < 0).any() else ids[positions]
