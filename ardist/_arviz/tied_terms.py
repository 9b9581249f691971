"""Breaks ties among the draws of a log density, on which ArviZ's Pareto smoothing would raise."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

_SHORTEST_TAIL = 5  # ArviZ fits a Pareto distribution to at least this many draws.
_RELATIVE_SPREAD = 1e-9


def without_ties(terms: Float[np.ndarray, "chains draws ..."]) -> np.ndarray:
    """Adds tiny offsets of mean zero to each term whose lowest value recurs in many draws.

    The offsets change the tenth digit. So the term's importance weights stay bounded and almost
    equal, and its ELPD is unaffected.
    """
    num_chains, num_draws = terms.shape[:2]
    lowest = terms.min((0, 1), initial=np.inf)
    is_tied = ((terms == lowest).sum((0, 1)) >= _SHORTEST_TAIL) & np.isfinite(lowest)
    if not is_tied.any():
        return terms
    offsets = np.random.default_rng(0).permutation(np.linspace(-0.5, 0.5, num_chains * num_draws))
    spreads = np.where(is_tied, _RELATIVE_SPREAD * np.maximum(np.abs(lowest), 1), 0).astype(float)
    return terms + np.multiply.outer(offsets.reshape(num_chains, num_draws), spreads)
