"""The filter without a covariance matrix, for a series that is a stationary ARMA once differenced.

That covers `SARIMA`, and by their reduced form the sums of trends and seasons (Harvey, 1989). A row
then costs S and not S squared. A gap cannot be differenced, so each one becomes a regressor
(Gómez, Maravall and Peña, 1999).
"""

from __future__ import annotations

from collections import Counter
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._util import loops
from .._util.parameters import Scalar
from ..networks._lags import weighted_lags
from ._least_squares import diffuse_gains, recursive_least_squares
from ._polynomials import Polynomial, hankel, padded, shifted, times, toeplitz

# A state up to this size is held as separate numbers, which stay in the processor's registers.
# That is up to twice as fast, but its compiling grows with the size.
_SHORT_STATE = 4
Vector = Array | list[Array]


class Arima(NamedTuple):
    """`ar(B) (differences(B) y - mean)` is a sum of moving averages of independent unit noises."""

    differences: Polynomial
    unit_roots: Counter[Fraction]  # of `differences`, by frequency
    moving_averages: list[Polynomial]
    ar: Polynomial = np.ones(1)
    mean: Scalar = 0.0
    is_valid: Bool[Array, ""] | bool = True

    def plus(self, other: Arima) -> Arima | None:
        """None if they share a unit root, since no prefix could then tell them apart."""
        if self.unit_roots & other.unit_roots:
            return None
        pairs = (self, other), (other, self)
        return Arima(
            times(self.differences, other.differences),
            self.unit_roots + other.unit_roots,
            [times(ma, times(b.ar, b.differences)) for a, b in pairs for ma in a.moving_averages],
            times(self.ar, other.ar),
            sum(a.mean * b.differences.sum() for a, b in pairs),
            self.is_valid & other.is_valid,
        )

    def is_accurate(self, y: Array) -> bool:
        """In a sum, a noise of 0 leaves a moving average with unit roots.

        A root of multiplicity `k` amplifies rounding by the length to the power `2 k`.
        """
        if len(self.moving_averages) == 1 and len(self.ar) == 1:
            return True
        k = max(self.unit_roots.values(), default=0) * (len(self.moving_averages) > 1)
        return y.dtype == np.float64 and len(y) ** (2 * k) < 1e14

    @property
    def lost(self) -> int:
        """How many rows the differences use up."""
        return len(self.differences) - 1

    def predictions(self, y: Float[Array, " rows"], mean: Scalar) -> tuple[Array, Array]:
        """The means and variances of the rows after the `lost` ones, with `mean` for its own."""
        is_fixed = isinstance(self.differences, np.ndarray)
        lags = np.flatnonzero(self.differences)[1:] if is_fixed else np.arange(1, self.lost + 1)
        weights = jnp.asarray(-self.differences[lags], y.dtype)
        known = weighted_lags(y, weights, mean, lags.tolist(), self.lost, by_slices=True)
        coef, first = first_row(jnp.asarray(self.ar, y.dtype), self.moving_averages)
        locs, variances = _chandrasekhar(coef, first, len(self.ar) > 1, y[self.lost :] - known)
        return locs + known, variances

    def predictions_with_gaps(
        self, y: Float[Array, " rows"], observed: Bool[Array, " rows"], most_gaps: int, first: int
    ) -> tuple[Array, Array, Bool[Array, " _"]]:
        """`predictions` given the `observed` rows alone, and whether each row has them.

        None has them unless the rows before `first` fix the start, and none that follows more than
        `most_gaps` gaps. The series is `y` plus an unknown multiple of each gap's indicator, so its
        errors are a regression on those of the indicators.
        """
        earlier_gaps = jnp.cumsum(~observed) - ~observed * 1
        indicators = ~observed[:, None] & (earlier_gaps[:, None] == jnp.arange(most_gaps))
        columns = jnp.column_stack([y, indicators.astype(y.dtype)])
        means = padded(jnp.atleast_1d(self.mean), 1 + most_gaps)
        locs, variances = jax.vmap(self.predictions, (1, 0), (1, None))(columns, means)
        errors, first = columns[self.lost :] - locs, max(first, self.lost)
        # A later gap is fixed by its own row, which is the first that it enters.
        early_gains = diffuse_gains(errors[: first - self.lost, 1:])
        is_fixed = early_gains.any(1).sum() == (~observed[:first]).sum()
        gains = jnp.concatenate([early_gains, columns[first:, 1:]])
        errors, variances = recursive_least_squares(errors[:, 0], errors[:, 1:], variances, gains)
        return (
            y[self.lost :] - errors,
            variances,
            is_fixed & (earlier_gaps[self.lost :] <= most_gaps),
        )


def seasonal_roots(period: int) -> Counter[Fraction]:
    """Those of `1 - B^period`."""
    return Counter(Fraction(k, period) for k in range(period))


def first_row(ar: Array, moving_averages: list[Polynomial]) -> tuple[Array, Array]:
    """In Harvey's form, the transition's first column and the stationary covariance's first row.

    Each entry of that covariance is the one below and to its right, plus terms of the first row.
    Summed along the diagonals, this gives the first row in terms of itself.
    """
    size = max(len(ar) - 1, *map(len, moving_averages))
    coef, shocks = padded(-ar[1:], size), (padded(ma, size) for ma in moving_averages)
    autocovariances = sum(((hankel(shock) * shock).sum(1) for shock in shocks), 0 * coef)
    if len(ar) == 1:
        return coef, autocovariances
    later = (hankel(coef) + toeplitz(coef).T)[:, :-1]
    itself = jnp.column_stack([(hankel(coef) * coef).sum(1), later])
    return coef, jnp.linalg.solve(jnp.eye(size) - itself, autocovariances)


def _chandrasekhar(coef: Array, first: Array, has_ar: bool, y: Array) -> tuple[Array, Array]:
    """The means and variances of a stationary ARMA. Without `coef` it is the Schur recursion.

    The state's covariance shrinks by rank one at each row. So it is enough to follow its first row,
    and the direction in which it shrinks.
    """
    is_short = len(first) <= _SHORT_STATE

    def as_vector(array: Array) -> Vector:
        return list(jnp.unstack(array)) if is_short else array

    def shift(vector: Vector) -> Vector:
        if isinstance(vector, list):
            return [*vector[1:], jnp.zeros_like(vector[0])]
        return shifted(vector)

    def plus(vector: Vector, weight: Array, other: Vector) -> Vector:
        return jax.tree.map(lambda a, b: a + weight * b, vector, other)

    def advance(state: Vector, first_entry: Array) -> Vector:
        return plus(shift(state), first_entry, weights) if has_ar else shift(state)

    # Computing a row again for the gradient costs less than storing what it computed.
    @partial(jax.checkpoint, prevent_cse=False)
    def step(state: tuple[Vector, ...], value: Array) -> tuple[tuple[Vector, ...], tuple]:
        row, direction, mean = state
        precision = 1 / row[0]
        share = direction[0] * precision
        later = (
            plus(row, -share, direction),
            shift(plus(direction, -share, row)),
            advance(plus(mean, (value - mean[0]) * precision, row), value),
        )
        return later, (mean[0], row[0])

    weights, row = as_vector(coef), as_vector(first)
    return loops.scan(step, (row, advance(row, row[0]), as_vector(jnp.zeros_like(first))), y)[1]
