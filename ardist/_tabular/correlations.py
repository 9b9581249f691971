"""Estimates the means, sds and correlations from which a table's linear path is computed."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float

from .._util.columns import Rows

Table = Float[np.ndarray, "rows columns"]
_EM_ITERATIONS = 30
_MIN_RIDGE = 1e-9


def moments_of(values: Table) -> Rows:
    """Returns each column's mean and sd. A constant column gets the sd `max(abs(mean), 1)`."""
    means, sds = np.nanmean(values, 0), np.nanstd(values, 0)
    is_constant = np.nanmin(values, 0) == np.nanmax(values, 0)
    sds = np.where(is_constant, np.maximum(np.abs(means), 1), sds)
    return tuple(zip(means.tolist(), sds.tolist()))


def fit_joint_normal(
    values: Table, is_number: Bool[np.ndarray, " columns"]
) -> tuple[Rows, Float[np.ndarray, "columns columns"]]:
    """Returns each column's mean and sd, and the Cholesky factor of the columns' correlations.

    The correlations are shrunk by a ridge, which fades as the rows outnumber the columns of
    numbers. A column of classes is correlated with nothing.

    Missing cells are filled by mean-field EM. Correlations that were estimated pair by pair would
    contradict each other, and spoil a regression on nearly collinear columns.
    """
    means, sds = np.array(moments_of(values)).T
    z = np.where(is_number, (values - means) / sds, 0)
    is_missing = np.isnan(z)
    z[is_missing] = 0
    num_rows = len(values)
    ridge = max((is_number.sum() / num_rows) ** 3, _MIN_RIDGE)
    conditional_variances = np.ones(len(means))  # of a missing cell, given the rest of its row
    for _ in range(_EM_ITERATIONS if is_missing.any() else 1):
        # The M step. A filled cell lacks its conditional variance, so that joins the diagonal.
        means += sds * z.mean(0)
        z -= z.mean(0)
        diagonal = np.where(
            is_number, ridge + is_missing.mean(0) * conditional_variances, 1 + ridge
        )
        correlations = (z.T @ z / num_rows + np.diag(diagonal)) / (1 + ridge)
        # The E step moves each missing cell to its mean given the rest of its row.
        precision = np.linalg.inv(correlations)
        conditional_variances = 1 / precision.diagonal()
        for column in np.flatnonzero(is_missing.any(0)):
            is_gap = is_missing[:, column]
            z[is_gap, column] -= z[is_gap] @ precision[column] * conditional_variances[column]
    return tuple(zip(means.tolist(), sds.tolist())), np.linalg.cholesky(correlations)
