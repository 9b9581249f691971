"""The summary of the data from which networks and heads compute their starting values."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

# A likelihood may have several maxima, so `fit` asks each part for this many starts.
NUM_ATTEMPTS = 3
_NUM_FIRST_STEPS = 12

# A number or an array for each parameter, by the name of its field.
StartingValues = dict[str, Any]


class Moments(NamedTuple):
    """The moments of each series, on the model's scale. A scalar step has one entry.

    Attributes:
        level: The mean of the values.
        sd: The standard deviation of the values. It is made positive even for a constant series.
        change: The standard deviation of the first differences, which is made positive too.
        first: The mean of the first few values.
    """

    level: Float[np.ndarray, "*batch entries"]
    sd: Float[np.ndarray, "*batch entries"]
    change: Float[np.ndarray, "*batch entries"]
    first: Float[np.ndarray, "*batch entries"]

    @classmethod
    def of(cls, values: Float[np.ndarray, "*batch steps entries"]) -> Moments:
        """Computes the moments along the steps, leaving out NaN and infinite values."""
        observed = np.ma.masked_invalid(values)
        level = observed.mean(-2).filled(0)
        sd = observed.std(-2).filled(0)
        change = np.ma.diff(observed, axis=-2).std(-2).filled(0)
        sd = np.where(sd > 0, sd, np.where(level == 0, 1, np.abs(level)))
        first = np.ma.filled(observed[..., :_NUM_FIRST_STEPS, :].mean(-2), level)
        return cls(level, sd, np.where(change > 0, change, sd), first)
