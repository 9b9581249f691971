"""Groups the steps of a calendar into blocks, such as months, and says which blocks are whole."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Int

from .calendars import as_offset

if TYPE_CHECKING:
    from pandas import DatetimeIndex


class Blocks(NamedTuple):
    """Block `i` has the label `labels[i]`, and the steps from `bounds[i]` to `bounds[i + 1]`."""

    labels: DatetimeIndex
    bounds: Int[np.ndarray, " blocks+1"]


def whole_blocks(steps: DatetimeIndex, freq: Any, before: Any, after: Any) -> Blocks:
    """The blocks of `DataFrame.resample` that hold no step but those among `steps`.

    `before` and `after` are the steps on either side of those. A block without steps is left out.
    """
    import pandas as pd

    grouper = pd.Grouper(freq=as_offset(freq, "`over` must be a number of steps"))
    counts = pd.Series(0, steps.append(pd.DatetimeIndex([after]))).groupby(grouper).size()
    if counts.max() == 1 and (counts == 0).mean() >= 0.5:
        raise ValueError(f"`over` is {freq!r}, which is shorter than a step. Pass a longer time.")
    label = counts.index[0]
    if grouper.closed == "left":
        is_cut = before >= label
    else:  # It is labelled by its last day.
        is_cut = before.normalize() > (label - grouper.freq).normalize()
    counts = counts[counts > 0]
    bounds = np.r_[0, counts.cumsum()][int(is_cut) : -1]
    return Blocks(counts.index[int(is_cut) : -1], bounds)
