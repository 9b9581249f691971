"""Repeated values, onto which a density can collapse."""

from __future__ import annotations

import numpy as np

FEWEST_TIES = 5


def ties(column: np.ndarray) -> list[tuple[float, float]]:
    """The few most repeated values, each with the distance within which as many others lie."""
    known = column[~np.isnan(column)]
    values, counts = np.unique(known, return_counts=True)
    found = []
    for i in np.argsort(-counts)[:3]:
        if counts[i] >= max(FEWEST_TIES, len(known) / 100):
            # In one expression, NumPy's overloads would take mypy a minute to resolve.
            distances = np.abs(known - values[i])
            others = np.sort(distances[distances > 0])[: int(counts[i])]
            found.append((values[i], others[-1] if others.size else max(abs(values[i]), 1)))
    return found
