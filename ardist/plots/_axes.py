"""Helpers that the plots share. Matplotlib is imported only when a plot is drawn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from .._data.times import for_results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import Index, Series

# The labels of a plot's horizontal axis, such as dates.
Times: TypeAlias = "Index | Series | np.ndarray | Sequence[object]"


def one_panel(ax: Axes | None, size: tuple[float, float] = (9, 3.2)) -> Axes:
    """Returns the caller's `ax`, or the axes of a new figure if it is None."""
    import matplotlib.pyplot as plt

    if ax is None:
        _, ax = plt.subplots(figsize=size, layout="constrained")
    return ax


def row_of_panels(
    axes: Sequence[Axes] | None, count: int, size: tuple[float, float] = (9, 3.2)
) -> Sequence[Axes]:
    """Returns the caller's `axes`, or `count` axes side by side in a new figure if it is None."""
    import matplotlib.pyplot as plt

    if axes is not None:
        return axes
    return plt.subplots(1, count, figsize=size, layout="constrained")[1]


def as_time(time: Times | None, count: int) -> np.ndarray:
    """Returns `count` labels that Matplotlib can plot. If `time` is None, they count from 0."""
    labels = np.asarray(for_results(np.arange(count) if time is None else time))
    if labels.shape != (count,):
        raise ValueError(f"`time` must have shape ({count},), but has {labels.shape}.")
    return labels


def shorten_date_labels(ax: Axes) -> None:
    """If the horizontal axis holds dates, labels them briefly, since full dates would overlap."""
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

    if isinstance(ax.xaxis.get_major_locator(), AutoDateLocator):
        locator = AutoDateLocator(minticks=3, maxticks=9)
        ax.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))
