"""The moments of a table's columns, from which its linear path follows."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float

from .._util.columns import Rows

Table = Float[np.ndarray, "rows columns"]
_ROUNDS, _LEAST_RIDGE = 30, 1e-9


def moments_of(values: Table) -> Rows:
    """Each column's mean and sd. A constant has the sd 1, or its own size if that is larger."""
    means, sds = np.nanmean(values, 0), np.nanstd(values, 0)
    is_constant = np.nanmin(values, 0) == np.nanmax(values, 0)
    sds = np.where(is_constant, np.maximum(np.abs(means), 1), sds)
    return tuple(zip(means.tolist(), sds.tolist()))


def joint_normal(
    values: Table, is_number: Bool[np.ndarray, " columns"]
) -> tuple[Rows, Float[np.ndarray, "columns columns"]]:
    """The columns' moments, and a Cholesky factor of their correlations.

    Those have a ridge that fades as the rows outnumber the columns of numbers. A class is
    correlated with nothing. Missing cells are filled by mean-field EM, since pairwise correlations
    would contradict each other, and spoil a regression on nearly collinear columns.
    """
    means, sds = np.array(moments_of(values)).T
    standard = np.where(is_number, (values - means) / sds, 0)
    is_missing, rows = np.isnan(standard), len(values)
    standard[is_missing] = 0
    ridge = max((is_number.sum() / rows) ** 3, _LEAST_RIDGE)
    variances = np.ones(len(means))  # of a missing cell, given the rest of its row
    for _ in range(_ROUNDS if is_missing.any() else 1):
        means += sds * standard.mean(0)
        standard -= standard.mean(0)
        extra = np.where(is_number, ridge + is_missing.mean(0) * variances, 1 + ridge)
        correlations = (standard.T @ standard / rows + np.diag(extra)) / (1 + ridge)
        precision = np.linalg.inv(correlations)
        variances = 1 / precision.diagonal()
        for column in np.flatnonzero(is_missing.any(0)):
            own = is_missing[:, column]
            standard[own, column] -= standard[own] @ precision[column] * variances[column]
    return tuple(zip(means.tolist(), sds.tolist())), np.linalg.cholesky(correlations)
