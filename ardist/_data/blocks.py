"""Groups the steps of a calendar into blocks, such as months, and keeps the complete blocks."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Int

from .calendars import Frequency, as_offset

if TYPE_CHECKING:
    from pandas import DatetimeIndex, Timestamp


class Blocks(NamedTuple):
    """Block `i` has the label `labels[i]`, and the steps `bounds[i] : bounds[i + 1]`."""

    labels: DatetimeIndex
    bounds: Int[np.ndarray, " blocks+1"]


def whole_blocks(
    steps: DatetimeIndex, freq: Frequency, step_before: Timestamp, step_after: Timestamp
) -> Blocks:
    """Groups `steps` as `DataFrame.resample(freq)` does, and returns the complete blocks.

    `step_before` and `step_after` are the steps of the calendar on either side of `steps`. A block
    that holds one of those is incomplete. A block without any steps is left out too.
    """
    import pandas as pd

    grouper = pd.Grouper(freq=as_offset(freq, "`over` must be a number of steps"))
    counts = pd.Series(0, steps.append(pd.DatetimeIndex([step_after]))).groupby(grouper).size()
    if counts.max() == 1 and (counts == 0).mean() >= 0.5:
        raise ValueError(f"`over` is {freq!r}, which is shorter than a step. Pass a longer time.")
    first_label = counts.index[0]
    if grouper.closed == "left":
        is_first_incomplete = step_before >= first_label
    else:  # Each block is labelled by its last day.
        is_first_incomplete = step_before.normalize() > (first_label - grouper.freq).normalize()
    counts = counts[counts > 0]
    complete = slice(1 if is_first_incomplete else 0, -1)  # The last block holds `step_after`.
    return Blocks(counts.index[complete], np.r_[0, counts.cumsum()][complete])
