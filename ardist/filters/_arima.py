"""The filter without a covariance matrix, for a series that is a stationary ARMA once differenced.

That covers `SARIMA`, and by their reduced form the sums of trends and seasons (Harvey, 1989). A row
then costs S and not S squared. A gap cannot be differenced, so it needs the Kalman filter.
"""

from collections import Counter
from fractions import Fraction
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._util import loops
from .._util.parameters import Scalar
from ..networks._lags import weighted_lags
from ._polynomials import Polynomial, companion, hankel, padded, shifted, times, toeplitz


class Arima(NamedTuple):
    """`ar(B) (differences(B) y - mean)` is a sum of moving averages of independent unit noises."""

    differences: Polynomial
    unit_roots: Counter[Fraction]  # of `differences`, by frequency
    moving_averages: list[Polynomial]
    ar: Polynomial = np.ones(1)
    mean: Scalar = 0.0
    is_valid: Bool[Array, ""] | bool = True

    def plus(self, other: "Arima") -> "Arima | None":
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

    def predictions(self, y: Float[Array, " rows"]) -> tuple[Array, Array]:
        """The means and variances of the rows after those that the differences use up."""
        lost = len(self.differences) - 1
        is_fixed = isinstance(self.differences, np.ndarray)
        lags = np.flatnonzero(self.differences)[1:] if is_fixed else np.arange(1, lost + 1)
        weights = jnp.asarray(-self.differences[lags], y.dtype)
        known = weighted_lags(y, weights, self.mean, lags.tolist(), lost, by_slices=True)
        coef, first = first_row(jnp.asarray(self.ar, y.dtype), self.moving_averages)
        locs, variances = _chandrasekhar(coef, first, len(self.ar) > 1, y[lost:] - known)
        return locs + known, variances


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
    advance = companion(coef) if has_ar else shifted

    def shrink(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        row, direction = carry
        share = direction[0] / row[0]
        return (row - share * direction, shifted(direction - share * row)), row

    def follow(mean: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
        gain, value = given
        return advance(mean + gain * (value - mean[0])), mean[0]

    _, rows = loops.scan(shrink, (first, advance(first)), length=len(y))
    return loops.scan(follow, jnp.zeros_like(first), (rows / rows[:, :1], y))[1], rows[:, 0]
