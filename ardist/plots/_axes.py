"""Helpers that the plots share. Matplotlib is loaded only when one is drawn."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._data.times import for_results


def new_axes(given: Any, columns: int = 1, size: tuple[float, float] = (9, 3.2)) -> Any:
    import matplotlib.pyplot as plt

    return (
        plt.subplots(1, columns, figsize=size, layout="constrained")[1] if given is None else given
    )


def as_time(time: Any, count: int) -> np.ndarray:
    time = np.arange(count) if time is None else time
    time = np.asarray(for_results(time))
    if time.shape != (count,):
        raise ValueError(f"`time` must have shape ({count},), but has {time.shape}.")
    return time
