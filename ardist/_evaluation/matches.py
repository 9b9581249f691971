"""Finds the cells of an array that hold the steps of a series, by their values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .._util.arrays import default_float

# A run counts if chance would give it about once in a million searches.
_SURPLUS_BITS = 20
_NEEDLES, _SHORTEST_NEEDLE = 4, 2
_FEWEST_SCATTERED, _LEAST_OVERLAP = 3, 0.9


class Line(NamedTuple):
    """The values of a series in the order of time, and the first origin that sees each."""

    values: Float[np.ndarray, "*lines steps"]
    first_to_see: Int[np.ndarray, "*lines steps"]


class Match(NamedTuple):
    """The cells of an array that hold one line or a part of it, in the order of time."""

    cells: Int[np.ndarray, " steps"]  # places in the flattened array
    first_to_see: Int[np.ndarray, " steps"]


_Found = tuple[np.ndarray, np.ndarray]  # cells, and the steps of a line that they hold


def matches_in(array: np.ndarray, lines: list[Line]) -> list[Match]:
    """As runs along any axis in either direction, or for real numbers, in any order."""
    haystack, is_matched, matches = _Haystack(array), np.zeros(array.size, bool), []
    least_bits = np.log2(array.size * len(lines)) + _SURPLUS_BITS
    for values, first_to_see in lines:
        has_value = np.isfinite(values)
        values, first_to_see = _rounded(values)[has_value], first_to_see[has_value]
        for cells, steps in list(haystack.runs(values, least_bits)) or haystack.scattered(values):
            if not is_matched[cells].all():
                is_matched[cells] = True
                matches.append(Match(cells, first_to_see[steps]))
    return matches


def _rounded(values: np.ndarray) -> np.ndarray:
    """A model may hold a series in JAX's precision."""
    with np.errstate(over="ignore"):
        return np.asarray(values, default_float())


def _evidence(values: np.ndarray) -> np.ndarray:
    """The bits that each step gives by agreeing: more for a rare value, and none for a repeat."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    is_real = (counts[inverse] == 1) & (values != np.round(values))
    bits = np.log2(len(values) / counts[inverse]) + is_real * _SURPLUS_BITS / 2
    return np.where(np.diff(values, prepend=np.nan) == 0, 0, bits)


class _Haystack:
    """An array's finite cells, with each value as its rank, so that a byte search finds a run."""

    def __init__(self, array: np.ndarray) -> None:
        numbers, cells = _rounded(array).ravel(), np.arange(array.size).reshape(array.shape)
        self.distinct = np.concatenate([np.unique(numbers[np.isfinite(numbers)]), [np.inf]])
        self.ranks, self.orders = self._ranks(numbers), []
        for axis in (axis for axis, size in enumerate(array.shape) if size > 1):
            order = np.moveaxis(cells, axis, -1).ravel()
            order = order[np.isfinite(numbers[order])]
            self.orders += [(way, self.ranks[way].tobytes()) for way in (order, order[::-1])]

    def _ranks(self, values: np.ndarray) -> np.ndarray:
        """The last rank stands for any value that the array lacks."""
        last = len(self.distinct) - 1
        ranks = np.searchsorted(self.distinct, values).clip(max=last)
        return np.where(self.distinct[ranks] == values, ranks, last).astype(
            np.min_scalar_type(last)
        )

    def runs(self, values: np.ndarray, least_bits: float) -> Iterator[_Found]:
        """Each stretch that agrees over a quarter of `values` or more, and not by chance."""
        ranks, bits = self._ranks(values), _evidence(values)
        size = max(len(values) // _NEEDLES, _SHORTEST_NEEDLE)
        is_covered = np.zeros(len(values), bool)
        for order, text in self.orders:
            for start in range(0, len(values) - size + 1, size):
                needle = ranks[start : start + size]
                is_absent = (needle == len(self.distinct) - 1).any()
                if is_absent or not np.ptp(needle) or is_covered[start : start + size].all():
                    continue
                for place in _places(text, needle):
                    steps = _stretch(self.ranks, order, ranks, start, place - start)
                    if bits[steps].sum() >= least_bits:
                        is_covered[steps] = True
                        yield order[steps + place - start], steps

    def scattered(self, values: np.ndarray) -> list[_Found]:
        """Distinct real numbers identify their steps, as in a table whose rows are shuffled."""
        distinct, steps, counts = np.unique(values, return_index=True, return_counts=True)
        is_telling = (counts == 1) & (distinct != np.round(distinct))
        ranks, last = self._ranks(distinct[is_telling]), len(self.distinct) - 1
        fewest = max(_LEAST_OVERLAP * min(len(ranks), last), _FEWEST_SCATTERED)
        if is_telling.sum() < _LEAST_OVERLAP * len(values) or (ranks < last).sum() < fewest:
            return []
        ranks, steps = ranks[ranks < last], steps[is_telling][ranks < last]
        cells = np.flatnonzero(np.isin(self.ranks, ranks))
        steps = steps[np.searchsorted(ranks, self.ranks[cells])]
        return [(cells[steps.argsort()], np.sort(steps))]


def _places(text: bytes, needle: np.ndarray) -> Iterator[int]:
    at = text.find(pattern := needle.tobytes())
    while at >= 0:
        place, misalignment = divmod(at, needle.itemsize)
        if not misalignment:
            yield place
        at = text.find(pattern, at + (1 if misalignment else len(pattern)))


def _stretch(
    of_cells: np.ndarray, order: np.ndarray, of_steps: np.ndarray, start: int, shift: int
) -> np.ndarray:
    """The steps round `start` whose ranks agree with those of the cells `shift` places on."""
    steps = np.arange(max(-shift, 0), min(len(of_steps), len(order) - shift))
    differs = of_cells[order[steps + shift]] != of_steps[steps]
    stretches = np.cumsum(differs)  # Each disagreement starts a new one, and belongs to none.
    return steps[(stretches == stretches[start - steps[0]]) & ~differs]
