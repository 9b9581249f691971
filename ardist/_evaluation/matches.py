"""Finds the cells of an array that hold the steps of a series, by their values."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .._util.arrays import default_float

# A match counts if chance would give it about once in a million arrays.
_SURPLUS_BITS = 20
_SHORTEST_NEEDLE, _NEEDLES, _FEWEST_SCATTERED, _MOST = 2, 4, 3, 0.9


class Line(NamedTuple):
    """The values of a series in the order of time, and the first origin that sees each."""

    values: Float[np.ndarray, "*lines steps"]
    first_to_see: Int[np.ndarray, "*lines steps"]


class Match(NamedTuple):
    """The cells of an array that hold one line or a part of it, in the order of time."""

    cells: Int[np.ndarray, " steps"]  # places in the flattened array
    first_to_see: Int[np.ndarray, " steps"]


def matches_in(array: np.ndarray, lines: list[Line]) -> list[Match]:
    """As runs along any axis in either direction, or for real numbers, in any order."""
    numbers, matches = _rounded(array).ravel(), []
    is_matched = np.zeros(array.size, bool)
    orders = [cells[np.isfinite(numbers[cells])] for cells in _orders(array.shape)]
    haystacks = [(cells, numbers[cells], numbers[cells].tobytes()) for cells in orders]
    bits = _bits(numbers)
    for values, first_to_see in lines:
        has_value = np.isfinite(values)
        values, first_to_see = _rounded(values)[has_value], first_to_see[has_value]
        runs = [
            (cells[places], steps)
            for cells, haystack, text in haystacks
            for places, steps in _runs(haystack, text, values)
        ]
        runs = [run for run in runs if bits[run[0]].sum() >= np.log2(array.size) + _SURPLUS_BITS]
        for cells, steps in runs or _scattered(numbers, values):
            if not is_matched[cells].all():
                is_matched[cells] = True
                matches.append(Match(cells, first_to_see[steps]))
    return matches


def _rounded(values: np.ndarray) -> np.ndarray:
    """A model may hold a series in JAX's precision. Adding 0 gives -0 the same bytes."""
    with np.errstate(over="ignore"):
        return np.asarray(values, default_float()) + 0


def _orders(shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    cells = np.arange(np.prod(shape)).reshape(shape)
    for axis in (axis for axis, size in enumerate(shape) if size > 1):
        yield (forwards := np.moveaxis(cells, axis, -1).ravel())
        yield forwards[::-1]


def _bits(numbers: np.ndarray) -> np.ndarray:
    """The evidence that each cell gives by agreeing. A rare value gives more."""
    _, inverse, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    is_real = (counts[inverse] == 1) & (numbers != np.round(numbers))
    return np.log2(len(numbers) / counts[inverse]) + is_real * _SURPLUS_BITS / 2


def _runs(haystack: np.ndarray, text: bytes, values: np.ndarray) -> Iterator[tuple]:
    """The places and the steps of each stretch that agrees over a quarter of `values` or more."""
    size, shifts = max(len(values) // _NEEDLES, _SHORTEST_NEEDLE), set()
    for step in range(0, len(values) - size + 1, size):
        needle = values[step : step + size]
        at = text.find(needle.tobytes()) if np.ptp(needle) else -1
        while at >= 0:
            place, misalignment = divmod(at, haystack.itemsize)
            if not misalignment and (shift := place - step) not in shifts:
                shifts.add(shift)
                steps = np.arange(max(-shift, 0), min(len(values), len(haystack) - shift))
                # Each disagreement starts a new stretch, and belongs to none.
                differs = haystack[steps + shift] != values[steps]
                stretches = np.cumsum(differs)
                steps = steps[(stretches == stretches[step - steps[0]]) & ~differs]
                yield steps + shift, steps
            at = text.find(needle.tobytes(), at + (1 if misalignment else needle.nbytes))


def _scattered(numbers: np.ndarray, values: np.ndarray) -> list[tuple]:
    """Distinct real numbers identify their steps, as in a table whose rows are shuffled."""
    distinct, steps, counts = np.unique(values, return_index=True, return_counts=True)
    is_telling = (counts == 1) & (distinct != np.round(distinct))
    if is_telling.sum() < max(_MOST * len(values), 1):
        return []
    distinct, steps = distinct[is_telling], steps[is_telling]
    cells = np.flatnonzero(np.isin(numbers, distinct))
    possible = min(len(distinct), int(np.isfinite(numbers).sum()))
    if len(np.unique(numbers[cells])) < max(_MOST * possible, _FEWEST_SCATTERED):
        return []
    steps = steps[np.searchsorted(distinct, numbers[cells])]
    return [(cells[steps.argsort()], np.sort(steps))]
