"""Refuses the draws of an earlier fit if the data that they were fitted to have changed."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .._data.frames import show
from .._posterior.saved_draws import group_of

if TYPE_CHECKING:
    from pandas import Series
    from xarray import DataArray, Dataset


def _first_draw_by_label(terms: DataArray) -> Series:
    """Indexes the first draw's terms by ids and times, even if the steps are flattened."""
    first_draw = terms.isel(chain=0, draw=0, drop=True, missing_dims="ignore")
    coord_names = sorted(str(name) for name in first_draw.coords if not str(name).endswith("_step"))
    return first_draw.to_dataframe("term").reset_index().set_index(coord_names)["term"]


def refuse_changed_past(source: object, groups: dict[str, Dataset]) -> None:
    """Raises unless the steps that a saved fit scored have the same terms in the new `groups`.

    The saved draws are a posterior only for those terms. If `source`, the first argument of
    `to_arviz`, is not ArviZ data, there is nothing to check.
    """
    saved_posterior = group_of(source, "posterior")
    new_posterior = groups["posterior"]
    if saved_posterior is None:
        return
    for dim in saved_posterior.indexes.keys() & new_posterior.indexes.keys() - {"chain", "draw"}:
        saved_labels, new_labels = saved_posterior.indexes[dim], new_posterior.indexes[dim]
        are_names = saved_labels.dtype.kind == new_labels.dtype.kind == "O"
        if are_names and not saved_labels.equals(new_labels):
            raise ValueError(
                f"The fit is for {show(saved_labels)}, but the data have {show(new_labels)}. Fit "
                "again."
            )
    for name, terms in (group_of(source, "log_likelihood") or {}).items():
        if name not in groups["log_likelihood"] or terms.ndim == 2:
            continue
        saved_terms = _first_draw_by_label(terms)
        new_terms = _first_draw_by_label(groups["log_likelihood"][name])
        if saved_terms.index.nlevels != new_terms.index.nlevels:
            continue  # A fit from `az.from_numpyro` has one term for each series, not each step.
        if not np.allclose(saved_terms, new_terms.reindex(saved_terms.index), rtol=1e-3, atol=1e-3):
            raise ValueError(
                f"The steps of '{name}' that were fitted are missing now, or have other terms in "
                "the log-likelihood. So a past value, the model, or a scale that the model takes "
                "from the data has changed. Undo that change, or fit again. To forecast with the "
                "old draws anyway, use `Predictive(ardist.forecast(model, horizon), draws)`."
            )
    if not group_of(source, "log_likelihood"):
        _refuse_changed_values(group_of(source, "observed_data"), groups["observed_data"])


def _refuse_changed_values(saved: Dataset | None, observed: Dataset) -> None:
    """Compares the observed values of a fit that was saved without its log-likelihood."""
    for name, array in (saved or {}).items():
        if name not in observed or array.ndim == 0:
            continue
        saved_values = _first_draw_by_label(array)
        new_values = _first_draw_by_label(observed[name])
        if saved_values.index.names != new_values.index.names:
            continue  # `az.from_numpyro` does not label the steps.
        new_values = new_values.reindex(saved_values.index)
        if not np.allclose(saved_values, new_values, rtol=1e-6, atol=0, equal_nan=True):
            raise ValueError(
                f"The steps of '{name}' that were fitted are missing now, or have other values. "
                "Undo that change, or fit again."
            )
