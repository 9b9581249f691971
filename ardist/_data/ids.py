"""The ids of series: one column of labels, or several as the named levels of a `MultiIndex`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Int

from .frames import is_instance, with_plain_dtype

if TYPE_CHECKING:
    from pandas import Index


def has_columns(ids: Any) -> bool:
    return is_instance(ids, "pandas", "MultiIndex") and None not in ids.names


def is_named(ids: Index) -> bool:
    return None not in ids.names


def id_argument(ids: Index | None) -> Any:
    """The `id=` that reads these ids from a frame."""
    return None if ids is None else list(ids.names) if has_columns(ids) else ids.name


def as_plain_ids(labels: Any) -> Index:
    return labels if has_columns(labels) else with_plain_dtype(labels)


def as_text(ids: Index) -> Index:
    """One label for each series, such as `north/7`, since netCDF cannot hold a `MultiIndex`."""
    import pandas as pd

    escaped = ((str(label).replace("/", r"\/") for label in row) for row in ids)
    return pd.Index(["/".join(row) for row in escaped], object)


def combined(
    columns: dict[Any, tuple[Int[np.ndarray, " rows"], Index]],
) -> tuple[Int[np.ndarray, " rows"], Index]:
    """Each row's series and the sorted ids, from each column's codes and sorted labels.

    A row with a code of -1 has no series, and gets -1.
    """
    import pandas as pd

    codes, levels = zip(*columns.values())
    is_placed = np.stack(codes).min(0) >= 0
    rows = pd.DataFrame(np.stack(codes, 1)[is_placed])
    series = np.full(len(is_placed), -1)
    series[is_placed] = rows.groupby(list(rows), sort=True).ngroup()
    firsts = np.unique(series[is_placed], return_index=True)[1]
    labels = [level[own[is_placed][firsts]] for own, level in zip(codes, levels)]
    return series, pd.MultiIndex.from_arrays(labels, names=list(columns))


def grouped(columns: dict[str, Index]) -> tuple[Int[np.ndarray, " rows"], Index]:
    """`combined`, for columns of labels."""
    return combined({name: labels.factorize(sort=True) for name, labels in columns.items()})


def places_in(own: Index, wanted: Index) -> Int[np.ndarray, " wanted"]:
    """The place of each of `wanted` among `own`, or -1. `own` may have only some of the columns."""
    if has_columns(wanted) and set(own.names) <= set(wanted.names):
        import pandas as pd

        columns = [wanted.get_level_values(wanted.names.index(name)) for name in own.names]
        wanted = pd.MultiIndex.from_arrays(columns) if has_columns(own) else columns[0]
    return own.get_indexer(wanted)


def spelled_as(labels: Index, ids: Any) -> Index:
    """`labels` in the form of `ids`, if they are those as text, or have reordered columns."""
    if has_columns(labels):
        return labels.reorder_levels(ids.names) if set(labels.names) == set(ids.names) else labels  # type: ignore[attr-defined]
    places = as_text(ids).get_indexer(labels) if ids.is_unique else np.array([-1])
    return labels if (places < 0).any() else ids[places]
