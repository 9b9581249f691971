"""The summary of the data from which networks and heads compute their starting values."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

# A likelihood may have several maxima, so `fit` asks each part for this many starts.
NUM_ATTEMPTS = 3
_FIRST_STEPS = 12

StartingValues = dict[str, Any]  # a number or an array for each parameter, by its field's name


class Moments(NamedTuple):
    """The moments of each series, on the model's scale. A scalar step has one entry.

    Attributes:
        level: The mean of the values.
        sd: Their standard deviation. It is positive even for a constant series.
        change: The standard deviation of their differences, which is positive too.
        first: The mean of the first few values.
    """

    level: Float[np.ndarray, "*batch entries"]
    sd: Float[np.ndarray, "*batch entries"]
    change: Float[np.ndarray, "*batch entries"]
    first: Float[np.ndarray, "*batch entries"]

    @classmethod
    def of(cls, values: Float[np.ndarray, "*batch steps entries"]) -> Moments:
        """The moments of the values that are not NaN."""
        known = np.ma.masked_invalid(values)
        level = known.mean(-2).filled(0)
        sd, change = (x.std(-2).filled(0) for x in (known, np.ma.diff(known, axis=-2)))
        sd = np.where(sd > 0, sd, np.where(level == 0, 1, np.abs(level)))
        first = np.ma.filled(known[..., :_FIRST_STEPS, :].mean(-2), level)
        return cls(level, sd, np.where(change > 0, change, sd), first)
