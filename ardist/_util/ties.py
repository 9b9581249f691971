"""Finds the repeated values in data, onto which a fitted density can collapse."""

from __future__ import annotations

import numpy as np

FEWEST_TIES = 5


def ties(column: np.ndarray) -> list[tuple[float, float]]:
    """Finds up to three values that each fill at least 1% of `column`, and `FEWEST_TIES` cells.

    Returns:
        Pairs of a value and a radius, with the most frequent value first. For a value that occurs
        `n` times, the radius is the distance within which the `n` nearest other cells lie.
    """
    cells = column[~np.isnan(column)]
    values, counts = np.unique(cells, return_counts=True)
    values_and_radii = []
    for i in np.argsort(-counts)[:3]:
        if counts[i] >= max(FEWEST_TIES, len(cells) / 100):
            # If these two lines were one, mypy would take a minute to resolve NumPy's overloads.
            distances = np.abs(cells - values[i])
            nearest_distances = np.sort(distances[distances > 0])[: int(counts[i])]
            radius = nearest_distances[-1] if nearest_distances.size else max(abs(values[i]), 1)
            values_and_radii.append((values[i], radius))
    return values_and_radii
