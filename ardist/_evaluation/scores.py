"""Scores the draws of a forecast against the observed values, for accuracy and calibration."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float


def crps(draws: Float[np.ndarray, "draws ..."], observed: np.ndarray) -> np.ndarray:
    """Returns the continuous ranked probability score, `E|X - y| - E|X - X'| / 2`.

    The second term is a weighted sum of the sorted draws, which avoids forming all the pairs.
    """
    num_draws = len(draws)
    weights = (2 * np.arange(num_draws) + 1 - num_draws) / num_draws**2
    sorted_errors = np.sort(draws - observed, 0)
    return np.abs(sorted_errors).mean(0) - np.tensordot(weights, sorted_errors, 1)


def pit(
    draws: Float[np.ndarray, "draws ..."], observed: np.ndarray, uniforms: np.ndarray
) -> np.ndarray:
    """Returns the probability integral transform: each value's rank among the draws, from 0 to 1.

    `uniforms` has a uniform random number for each value, which breaks ties. The result is uniform
    if the forecasts are calibrated.
    """
    rank = (draws < observed).sum(0) + uniforms * (1 + (draws == observed).sum(0))
    return np.where(np.isnan(draws - observed).any(0), np.nan, rank / (len(draws) + 1))
