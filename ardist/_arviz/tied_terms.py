"""Terms that are the same in many draws, on which ArviZ's Pareto smoothing raises an error."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

_SHORTEST_TAIL = 5  # to which ArviZ fits a Pareto distribution
_SPREAD = 1e-9


def without_ties(terms: Float[np.ndarray, "chains draws ..."]) -> np.ndarray:
    """Spreads each term whose lowest values are tied, in its tenth digit and about the same mean.

    Its importance weights stay bounded and all but equal, so its ELPD is as it should be.
    """
    chains, draws = terms.shape[:2]
    lowest = terms.min((0, 1), initial=np.inf)
    is_tied = ((terms == lowest).sum((0, 1)) >= _SHORTEST_TAIL) & np.isfinite(lowest)
    if not is_tied.any():
        return terms
    offsets = np.random.default_rng(0).permutation(np.linspace(-0.5, 0.5, chains * draws))
    sizes = np.where(is_tied, _SPREAD * np.maximum(np.abs(lowest), 1), 0).astype(float)
    return terms + np.multiply.outer(offsets.reshape(chains, draws), sizes)
