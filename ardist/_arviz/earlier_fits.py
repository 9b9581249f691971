"""Refuses the draws of an earlier fit if the data that they were fitted to have changed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .._data.frames import show
from .._posterior.saved_draws import group_of

if TYPE_CHECKING:
    from xarray import DataArray, Dataset


def _by_labels(terms: DataArray) -> Any:
    """The first draw's terms, by their coordinates, whether or not the steps share one dim."""
    first = terms.isel(chain=0, draw=0, drop=True)
    keys = [k for k in first.coords if not str(k).endswith("_step")]
    return first.to_dataframe("term").reset_index().set_index(sorted(map(str, keys)))["term"]


def refuse_another_past(earlier: Any, groups: dict[str, Dataset]) -> None:
    """The draws hold only if the steps that were fitted still have the same terms."""
    old, new = group_of(earlier, "posterior"), groups["posterior"]
    if old is None:  # The fit is no saved one.
        return
    for dim in old.indexes.keys() & new.indexes.keys() - {"chain", "draw"}:
        before, now = old.indexes[dim], new.indexes[dim]
        if before.dtype.kind == now.dtype.kind == "O" and not before.equals(now):
            raise ValueError(
                f"The fit is for {show(before)}, but the data have {show(now)}. Fit again."
            )
    for name, terms in (group_of(earlier, "log_likelihood") or {}).items():
        if name not in groups["log_likelihood"] or terms.ndim == 2:
            continue
        before, now = _by_labels(terms), _by_labels(groups["log_likelihood"][name])
        if before.index.nlevels != now.index.nlevels:
            continue  # `az.from_numpyro` has one term for each series.
        if not np.allclose(before, now.reindex(before.index), 1e-3, 1e-3):
            raise ValueError(
                f"The steps of '{name}' that were fitted are missing now, or have other terms: the "
                "earlier values, the model, or a scale that it takes from the data have changed. "
                "Keep those as they were, or fit again. To forecast with the old draws all the "
                "same, use `Predictive(ardist.forecast(model, horizon), draws)`."
            )
