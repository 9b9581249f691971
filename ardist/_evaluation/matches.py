"""Finds the cells of an array that hold the steps of a series, by comparing their values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .._util.arrays import default_float

# A run of equal values is a match only if chance would give it about once in 2**20 searches.
_SURPLUS_BITS = 20
# A line is cut into this many pieces, or needles, and each is searched for.
_NUM_NEEDLES = 4
_MIN_NEEDLE_SIZE = 2
# A match in any order needs at least this many values, and this share of those that could agree.
_MIN_SCATTERED_VALUES = 3
_MIN_SCATTERED_SHARE = 0.9


class Line(NamedTuple):
    """One scalar series, such as one variable of one member of a panel, or a stack of such.

    Attributes:
        values: The values, in the order of time.
        first_to_see: The first origin that sees each value.
    """

    values: Float[np.ndarray, "*lines steps"]
    first_to_see: Int[np.ndarray, "*lines steps"]


class Match(NamedTuple):
    """The cells of an array that hold one line or a part of it.

    Attributes:
        cells: Indices into the flattened array, in the order of time.
        first_to_see: The first origin that sees each cell.
    """

    cells: Int[np.ndarray, " steps"]
    first_to_see: Int[np.ndarray, " steps"]


_CellsAndSteps = tuple[np.ndarray, np.ndarray]  # cells, and the steps of a line that they hold


def matches_in(array: np.ndarray, lines: list[Line]) -> list[Match]:
    """Finds the `lines` in `array`.

    A line may run along any axis, in either direction. If its values are not whole numbers, they
    may also be in any order.
    """
    haystack = _Haystack(array)
    is_matched = np.zeros(array.size, bool)
    matches = []
    min_bits = np.log2(array.size * len(lines)) + _SURPLUS_BITS
    for values, first_to_see in lines:
        has_value = np.isfinite(values)
        values = _in_jax_precision(values)[has_value]
        first_to_see = first_to_see[has_value]
        candidates = list(haystack.find_runs(values, min_bits))
        if not candidates:
            candidates = haystack.find_scattered(values)
        for cells, steps in candidates:
            if not is_matched[cells].all():
                is_matched[cells] = True
                matches.append(Match(cells, first_to_see[steps]))
    return matches


def _in_jax_precision(values: np.ndarray) -> np.ndarray:
    """Rounds `values`, since the model may hold a float32 copy of a float64 series."""
    with np.errstate(over="ignore"):
        return np.asarray(values, default_float())


def _bits_of_evidence(values: np.ndarray) -> np.ndarray:
    """Returns how strongly each step argues against chance, if a cell has the same value.

    A rare value gives more bits, and a unique fraction more still. A value that repeats the step
    before it gives none.
    """
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    is_unique_fraction = (counts[inverse] == 1) & (values != np.round(values))
    bits = np.log2(len(values) / counts[inverse])
    bits += np.where(is_unique_fraction, _SURPLUS_BITS / 2, 0)
    return np.where(np.diff(values, prepend=np.nan) == 0, 0, bits)


class _Haystack:
    """An array to search. Each value is replaced by its rank, so that a byte search finds a run.

    Attributes:
        distinct: The array's distinct finite values in ascending order, and then infinity.
        absent_rank: The rank of that infinity, which stands for any value that the array lacks.
        ranks: The rank of each cell of the flattened array.
        readings: For each axis and direction, the finite cells in that order, and their ranks as
            bytes.
    """

    def __init__(self, array: np.ndarray) -> None:
        numbers = _in_jax_precision(array).ravel()
        self.distinct = np.concatenate([np.unique(numbers[np.isfinite(numbers)]), [np.inf]])
        self.absent_rank = len(self.distinct) - 1
        self.ranks = self._ranks_of(numbers)
        self.readings: list[tuple[np.ndarray, bytes]] = []
        all_cells = np.arange(array.size).reshape(array.shape)
        for axis, size in enumerate(array.shape):
            if size > 1:
                forwards = np.moveaxis(all_cells, axis, -1).ravel()
                forwards = forwards[np.isfinite(numbers[forwards])]
                for cells in (forwards, forwards[::-1]):
                    self.readings.append((cells, self.ranks[cells].tobytes()))

    def _ranks_of(self, values: np.ndarray) -> np.ndarray:
        ranks = np.searchsorted(self.distinct, values).clip(max=self.absent_rank)
        ranks = np.where(self.distinct[ranks] == values, ranks, self.absent_rank)
        return ranks.astype(np.min_scalar_type(self.absent_rank))

    def find_runs(self, values: np.ndarray, min_bits: float) -> Iterator[_CellsAndSteps]:
        """Yields each run of cells that equals a quarter of `values` or more, beyond chance."""
        line_ranks = self._ranks_of(values)
        bits = _bits_of_evidence(values)
        needle_size = max(len(values) // _NUM_NEEDLES, _MIN_NEEDLE_SIZE)
        is_covered = np.zeros(len(values), bool)
        for cells, text in self.readings:
            for start in range(0, len(values) - needle_size + 1, needle_size):
                needle = line_ranks[start : start + needle_size]
                is_absent = (needle == self.absent_rank).any()
                is_constant = np.ptp(needle) == 0
                if is_absent or is_constant or is_covered[start : start + needle_size].all():
                    continue
                for position in _occurrences(text, needle):
                    shift = position - start
                    steps = self._agreeing_steps(cells, line_ranks, start, shift)
                    if bits[steps].sum() >= min_bits:
                        is_covered[steps] = True
                        yield cells[steps + shift], steps

    def _agreeing_steps(
        self, cells: np.ndarray, line_ranks: np.ndarray, start: int, shift: int
    ) -> np.ndarray:
        """Returns the longest run of steps `t` round `start` that equal `cells[t + shift]`."""
        steps = np.arange(max(-shift, 0), min(len(line_ranks), len(cells) - shift))
        differs = self.ranks[cells[steps + shift]] != line_ranks[steps]
        run_of_step = np.cumsum(differs)  # Each disagreement starts a new run, and is in none.
        return steps[(run_of_step == run_of_step[start - steps[0]]) & ~differs]

    def find_scattered(self, values: np.ndarray) -> list[_CellsAndSteps]:
        """Finds `values` in any order, as in a table whose rows are shuffled.

        That is possible if nearly all are unique fractions, each of which identifies its step. The
        result has one match or none.
        """
        distinct, steps, counts = np.unique(values, return_index=True, return_counts=True)
        is_identifying = (counts == 1) & (distinct != np.round(distinct))
        if is_identifying.sum() < _MIN_SCATTERED_SHARE * len(values):
            return []
        ranks = self._ranks_of(distinct[is_identifying])
        is_present = ranks < self.absent_rank
        most_possible = min(len(ranks), self.absent_rank)
        if is_present.sum() < max(_MIN_SCATTERED_SHARE * most_possible, _MIN_SCATTERED_VALUES):
            return []
        ranks = ranks[is_present]
        steps = steps[is_identifying][is_present]
        cells = np.flatnonzero(np.isin(self.ranks, ranks))
        step_of_cell = steps[np.searchsorted(ranks, self.ranks[cells])]
        return [(cells[step_of_cell.argsort()], np.sort(step_of_cell))]


def _occurrences(text: bytes, needle: np.ndarray) -> Iterator[int]:
    """Yields the indices at which `needle` occurs, without overlap, in the bytes of an array."""
    pattern = needle.tobytes()
    byte_offset = text.find(pattern)
    while byte_offset >= 0:
        index, misalignment = divmod(byte_offset, needle.itemsize)
        if misalignment:  # The bytes agree, but they start in the middle of an element.
            byte_offset = text.find(pattern, byte_offset + 1)
        else:
            yield index
            byte_offset = text.find(pattern, byte_offset + len(pattern))
