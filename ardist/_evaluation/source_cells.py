"""Finds the cells from which a model computes a series, by changing them and running it."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from jaxtyping import Int

from .matches import Line, Match

# For other numbers in the array, the series that the model observes as `(lines, steps)`, or None
# if it does not run on them.
Observe = Callable[[np.ndarray], np.ndarray | None]
_MOST_COLUMNS = 20


class PastMoves(Exception):
    """The earlier values of the series change with either end of the array."""


def source_cells(
    array: np.ndarray, observe: Observe, series: Line, origins: Sequence[int]
) -> list[Match]:
    """Empty if the `series`, which has a row for each of its lines, does not come from `array`."""
    search = _Search(array, observe, series)
    if not search.is_source(np.arange(array.size)):
        return []
    if matches := search.selected():
        return matches
    long_axes = [i for i, size in enumerate(array.shape) if size >= series.values.shape[1]]
    for axis in long_axes:
        for direction in (1, -1):
            cells = np.moveaxis(np.arange(array.size).reshape(array.shape), axis, -1)
            cells = cells.reshape(-1, array.shape[axis])[:, ::direction]
            if matches := list(search.computed(cells, origins)):
                return matches
    if long_axes:
        raise PastMoves
    return []


class _Search:
    def __init__(self, array: np.ndarray, observe: Observe, series: Line) -> None:
        self.array, self.observe = array, observe
        self.series, self.first_to_see = series

    def moves(self, cells: Int[np.ndarray, "lines size"], start: int) -> np.ndarray | None:
        """The steps that change with the cells from `start` on, or None if the model refuses that.

        The cells take each extreme of their line in turn, since a threshold may hide either.
        """
        values, moved = self.array.flat[cells], []
        low, high = (extreme.reduce(values, 1, keepdims=True) for extreme in (np.fmin, np.fmax))
        for fill in (low, high + (low == high)):
            other = self.array.copy()
            other.flat[cells[:, start:]] = np.where(np.isnan(values[:, start:]), np.nan, fill)
            if (series := self.observe(other)) is not None:
                moved.append((series != self.series) & np.isfinite(self.series))
        return np.any(moved, 0) if moved else None

    def is_source(self, cells: Int[np.ndarray, " size"]) -> bool:
        """It changes one half at a time, since a model may refuse a constant series."""
        halves = (self.moves(line[None], len(cells) // 2) for line in (cells, cells[::-1]))
        return any(moved is not None and moved.any() for moved in halves)

    def selected(self) -> list[Match]:
        """Numbers the cells, and sees where the numbers come out, however the model sorts them."""
        numbers = np.arange(self.array.size).reshape(self.array.shape) + 1.0
        seen = self.observe(np.where(np.isfinite(self.array), numbers, np.nan))
        if seen is None:
            return []
        is_ours = np.isfinite(self.series) & (seen != self.series)
        if not np.isin(seen[is_ours], numbers).all():
            return []
        cells = np.where(is_ours, seen, 1).astype(int) - 1
        if not np.allclose(self.array.flat[cells[is_ours]], self.series[is_ours], 1e-6, 0):
            return []
        lines = zip(cells, self.first_to_see, is_ours)
        return [Match(line[kept], origins[kept]) for line, origins, kept in lines if kept.any()]

    def computed(
        self, cells: Int[np.ndarray, "lines size"], origins: Sequence[int]
    ) -> Iterator[Match]:
        """An origin's future is the longest end of the lines that leaves its past as it is."""
        if len(self.series) < len(cells) <= _MOST_COLUMNS:  # Some are other variables.
            cells = cells[list(map(self.is_source, cells))]
        size = cells.shape[1]

        def keeps_the_past(origin: int, start: int) -> bool:
            moved = self.moves(cells, start)
            return moved is not None and not moved[self.first_to_see <= origin].any()

        def start(origin: int) -> int:
            return bisect.bisect(range(size), False, key=partial(keeps_the_past, origin))

        first = start(origins[0])
        if first == size or not np.any(self.moves(cells, first)):
            return
        if start(origins[-1]) - first == origins[-1] - origins[0]:  # One cell is one step.
            starts = first + np.asarray(origins) - origins[0]
        else:
            starts = np.array(list(map(start, origins)))
        first_to_see = np.append(origins, origins[-1] + 1)[
            np.searchsorted(starts, np.arange(size), "right")
        ]
        yield from (Match(line, first_to_see) for line in cells)
