"""The filter without a covariance matrix, for a series that is a stationary ARMA once differenced.

That covers `SARIMA`, and by their reduced form the sums of trends and seasons (Harvey, 1989). A row
then costs S and not S squared. A gap cannot be differenced, so each one becomes a regressor.
"""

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
        self, y: Float[Array, " rows"], observed: Bool[Array, " rows"], most_gaps: int
    ) -> tuple[Array, Array, Bool[Array, " _"]]:
        """`predictions` given the `observed` rows alone, and whether each row has them.

        The rows after the first `most_gaps` gaps and one more have none. The series is `y` plus an
        unknown multiple of each gap's indicator, with a flat prior (Gómez, Maravall and Peña,
        1999). So the errors of `y` are a regression on those of the indicators.
        """
        earlier_gaps = jnp.cumsum(~observed) - ~observed * 1
        indicators = ~observed[:, None] & (earlier_gaps[:, None] == jnp.arange(most_gaps))
        columns = jnp.column_stack([y, indicators.astype(y.dtype)])
        means = padded(jnp.atleast_1d(self.mean), 1 + most_gaps)
        locs, variances = jax.vmap(self.predictions, (1, 0), (1, None))(columns, means)
        errors, variances = _recursive_least_squares(
            columns[self.lost :] - locs, variances, indicators[self.lost :]
        )
        is_valid = observed[: self.lost].all() & (earlier_gaps[self.lost :] <= most_gaps)
        return y[self.lost :] - errors, variances, is_valid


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


def _recursive_least_squares(
    errors: Float[Array, "rows 1+G"],
    variances: Float[Array, " rows"],
    indicators: Bool[Array, "rows G"],
) -> tuple[Float[Array, " rows"], Float[Array, " rows"]]:
    """The first column's errors and their variances, with the gaps' coefficients integrated out.

    It is the Kalman filter of those coefficients. A gap's own row is the first that its
    coefficient enters, so all of that row's error goes to the coefficient.
    """

    def step(state: tuple[Array, Array], row: tuple[Array, ...]) -> tuple[tuple, tuple]:
        (coef, cov), (own_error, regressors, own_variance, indicator) = state, row
        cross = (cov * regressors).sum(1)
        error = own_error + (coef * regressors).sum()
        variance = own_variance + (cross * regressors).sum()
        gain = jnp.where(indicator.any(), indicator, cross / variance)
        cov += gain[:, None] * (variance * gain - cross) - cross[:, None] * gain
        return (coef - gain * error, cov), (error, variance)

    zeros = jnp.zeros(indicators.shape[1], errors.dtype)
    rows = errors[:, 0], errors[:, 1:], variances, indicators
    return loops.scan(step, (zeros, jnp.outer(zeros, zeros)), rows)[1]
