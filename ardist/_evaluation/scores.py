"""Proper scores and calibration of draws against what was observed."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float


def crps(draws: Float[np.ndarray, "draws ..."], observed: np.ndarray) -> np.ndarray:
    """`E|X - y| - E|X - X'| / 2` over the draws. The second term comes from their order."""
    count = len(draws)
    weights = (2 * np.arange(count) + 1 - count) / count**2
    errors = np.sort(draws - observed, 0)
    return np.abs(errors).mean(0) - np.tensordot(weights, errors, 1)


def pit(
    draws: Float[np.ndarray, "draws ..."], observed: np.ndarray, ties: np.ndarray
) -> np.ndarray:
    """The value's rank among the draws, with ties broken at random. It should be uniform."""
    rank = (draws < observed).sum(0) + ties * (1 + (draws == observed).sum(0))
    return np.where(np.isnan(draws - observed).any(0), np.nan, rank / (len(draws) + 1))
