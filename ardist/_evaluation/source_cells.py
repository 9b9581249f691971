"""Finds the cells from which a model computes a series, by changing cells and running the model.

This is for a series that a search by value misses, such as the logs of an array.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from jaxtyping import Bool, Int

from .matches import Line, Match

# Runs the model with other numbers in the array, and returns the series that it then observes, as
# `(lines, steps)`. It returns None if the model fails on those numbers.
Observe = Callable[[np.ndarray], np.ndarray | None]
_MAX_COLUMNS = 20  # Only an array with at most this many lines has them tested one by one.


class PastDependsOnFuture(Exception):
    """The earlier values of the series change with either end of the array."""


def source_cells(
    array: np.ndarray, observe: Observe, series: Line, origins: Sequence[int]
) -> list[Match]:
    """Returns the cells of `array` from which the model computes `series`, a stack of lines.

    The list is empty if the series does not come from this array.
    """
    search = _Search(array, observe, series)
    if not search.is_source(np.arange(array.size)):
        return []
    if matches := search.match_selected_cells():
        return matches
    long_axes = [axis for axis, size in enumerate(array.shape) if size >= series.values.shape[1]]
    for axis in long_axes:
        for direction in (1, -1):
            cells = np.moveaxis(np.arange(array.size).reshape(array.shape), axis, -1)
            cells = cells.reshape(-1, array.shape[axis])[:, ::direction]
            if matches := list(search.match_transformed_cells(cells, origins)):
                return matches
    if long_axes:
        raise PastDependsOnFuture
    return []


class _Search:
    """Experiments on one array, which show how an observed series depends on its cells."""

    def __init__(self, array: np.ndarray, observe: Observe, series: Line) -> None:
        self.array = array
        self.observe = observe
        self.values, self.first_to_see = series

    def changed_steps(
        self, cells: Int[np.ndarray, "rows size"], start: int
    ) -> Bool[np.ndarray, "lines steps"] | None:
        """Returns a mask of the steps that change with `cells[:, start:]`.

        The cells take the least and then the greatest value of their row, since a threshold in the
        model may hide either. The result is None if the model fails on both.
        """
        cell_values = self.array.flat[cells]
        low = np.fmin.reduce(cell_values, 1, keepdims=True)
        high = np.fmax.reduce(cell_values, 1, keepdims=True)
        masks = []
        for fill in (low, np.where(low == high, high + 1, high)):
            perturbed = self.array.copy()
            is_gap = np.isnan(cell_values[:, start:])
            perturbed.flat[cells[:, start:]] = np.where(is_gap, np.nan, fill)
            observed = self.observe(perturbed)
            if observed is not None:
                masks.append((observed != self.values) & np.isfinite(self.values))
        return np.any(masks, 0) if masks else None

    def is_source(self, cells: Int[np.ndarray, " size"]) -> bool:
        """Returns True if the series depends on `cells`.

        One half of the cells is changed at a time, since a model may refuse a constant series.
        """
        for ordered_cells in (cells, cells[::-1]):
            is_changed = self.changed_steps(ordered_cells[None], len(cells) // 2)
            if is_changed is not None and is_changed.any():
                return True
        return False

    def match_selected_cells(self) -> list[Match]:
        """Finds the cells of a series that the model only selects and sorts, or else returns [].

        Each cell is filled with its own number, so the series then shows where its steps came from.
        """
        cell_numbers = np.arange(self.array.size).reshape(self.array.shape) + 1.0
        observed = self.observe(np.where(np.isfinite(self.array), cell_numbers, np.nan))
        if observed is None:
            return []
        is_from_array = np.isfinite(self.values) & (observed != self.values)
        if not np.isin(observed[is_from_array], cell_numbers).all():
            return []
        cells = np.where(is_from_array, observed, 1).astype(int) - 1
        cell_values = self.array.flat[cells[is_from_array]]
        if not np.allclose(cell_values, self.values[is_from_array], rtol=1e-6, atol=0):
            return []
        return [
            Match(line_cells[mask], first_to_see[mask])
            for line_cells, first_to_see, mask in zip(cells, self.first_to_see, is_from_array)
            if mask.any()
        ]

    def match_transformed_cells(
        self, cells: Int[np.ndarray, "rows size"], origins: Sequence[int]
    ) -> Iterator[Match]:
        """Yields a match for each row of `cells`, if time runs along those rows.

        An origin's future is taken to be the longest tail of the rows that can change without
        changing the series before that origin.
        """
        if len(self.values) < len(cells) <= _MAX_COLUMNS:  # Some rows hold other variables.
            cells = cells[list(map(self.is_source, cells))]
        size = cells.shape[1]

        def keeps_the_past(origin: int, start: int) -> bool:
            is_changed = self.changed_steps(cells, start)
            return is_changed is not None and not is_changed[self.first_to_see <= origin].any()

        def start_of_future(origin: int) -> int:
            return bisect.bisect(range(size), False, key=partial(keeps_the_past, origin))

        first_start = start_of_future(origins[0])
        if first_start == size or not np.any(self.changed_steps(cells, first_start)):
            return
        if start_of_future(origins[-1]) - first_start == origins[-1] - origins[0]:
            starts = first_start + np.asarray(origins) - origins[0]  # One cell is one step.
        else:
            starts = np.array(list(map(start_of_future, origins)))
        num_blind_origins = np.searchsorted(starts, np.arange(size), "right")
        first_to_see = np.append(origins, origins[-1] + 1)[num_blind_origins]
        for row in cells:
            yield Match(row, first_to_see)
