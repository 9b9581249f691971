"""A faster filter for series that are a stationary ARMA once they are differenced.

It serves `SARIMA`, and also sums of trends and seasons, through their reduced form (Harvey, 1989).
It carries no covariance matrix, so a row costs O(S) operations for S states, where the Kalman
filter costs O(S^2). A missing value cannot be differenced, so each gap becomes a regressor (Gómez,
Maravall and Peña, 1999).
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
from ._polynomials import Polynomial, hankel, multiply, padded, shifted, toeplitz

# A state up to this size is held as a list of scalars, which stay in the processor's registers.
# The filter is then up to twice as fast, but its compile time grows with the size of the state.
_MAX_UNROLLED_STATES = 4
Vector = Array | list[Array]


class Arima(NamedTuple):
    """The model `ar(B) (differences(B) y - mean) = sum_i moving_averages[i](B) e_i`.

    `B` is the lag operator, and the `e_i` are independent standard normal noises.
    """

    differences: Polynomial
    unit_roots: Counter[Fraction]  # How often `differences` has a root at each frequency.
    moving_averages: list[Polynomial]
    ar: Polynomial = np.ones(1)
    mean: Scalar = 0.0
    is_valid: Bool[Array, ""] | bool = True

    def plus(self, other: Arima) -> Arima | None:
        """Returns the model of the sum of two independent series.

        Returns None if the two models share a unit root, since no prefix could then tell them
        apart.
        """
        if self.unit_roots & other.unit_roots:
            return None
        pairs = (self, other), (other, self)
        # Each model's noises are filtered by the other model's AR and differencing polynomials.
        return Arima(
            differences=multiply(self.differences, other.differences),
            unit_roots=self.unit_roots + other.unit_roots,
            moving_averages=[
                multiply(ma, multiply(partner.ar, partner.differences))
                for model, partner in pairs
                for ma in model.moving_averages
            ],
            ar=multiply(self.ar, other.ar),
            mean=sum(model.mean * partner.differences.sum() for model, partner in pairs),
            is_valid=self.is_valid & other.is_valid,
        )

    def is_accurate(self, y: Array) -> bool:
        """Returns True if this filter keeps enough digits for the length and the dtype of `y`.

        If one component of a sum has a noise of 0, the sum's moving average has unit roots. A root
        of multiplicity `k` amplifies rounding errors by `len(y) ** (2 * k)`.
        """
        if len(self.moving_averages) == 1 and len(self.ar) == 1:
            return True
        is_sum = len(self.moving_averages) > 1
        k = max(self.unit_roots.values(), default=0) if is_sum else 0
        return y.dtype == np.float64 and len(y) ** (2 * k) < 1e14

    @property
    def num_lost_rows(self) -> int:
        """The number of rows that differencing uses up."""
        return len(self.differences) - 1

    def predictions(self, y: Float[Array, " rows"], mean: Scalar) -> tuple[Array, Array]:
        """Returns the predicted mean and variance of each row after the first `num_lost_rows`.

        The argument `mean` is used in place of `self.mean`.
        """
        if isinstance(self.differences, np.ndarray):  # Its zeros are known, and can be skipped.
            lags = np.flatnonzero(self.differences)[1:]
        else:
            lags = np.arange(1, self.num_lost_rows + 1)
        weights = jnp.asarray(-self.differences[lags], y.dtype)
        from_lags = weighted_lags(
            y, weights, mean, lags.tolist(), self.num_lost_rows, by_slices=True
        )
        coef, cov_row = harvey_form(jnp.asarray(self.ar, y.dtype), self.moving_averages)
        differenced = y[self.num_lost_rows :] - from_lags
        locs, variances = _chandrasekhar(coef, cov_row, len(self.ar) > 1, differenced)
        return locs + from_lags, variances

    def predictions_with_gaps(
        self,
        y: Float[Array, " rows"],
        observed: Bool[Array, " rows"],
        max_gaps: int,
        from_row: int,
    ) -> tuple[Array, Array, Bool[Array, " _"]]:
        """Returns `predictions` given only the `observed` rows, and a mask of the valid ones.

        No prediction is valid unless the rows before `from_row` determine the start. A prediction
        that follows more than `max_gaps` gaps is not valid either.

        The true series is `y` plus an unknown multiple of each gap's indicator. So the prediction
        errors of `y` are a regression on the prediction errors of the indicators.
        """
        earlier_gaps = jnp.cumsum(~observed) - ~observed * 1
        indicators = ~observed[:, None] & (earlier_gaps[:, None] == jnp.arange(max_gaps))
        columns = jnp.column_stack([y, indicators.astype(y.dtype)])
        means = padded(jnp.atleast_1d(self.mean), 1 + max_gaps)
        locs, variances = jax.vmap(self.predictions, (1, 0), (1, None))(columns, means)
        errors = columns[self.num_lost_rows :] - locs
        from_row = max(from_row, self.num_lost_rows)
        # A gap after the prefix is determined by its own row, the first row that it enters.
        early_gains = diffuse_gains(errors[: from_row - self.num_lost_rows, 1:])
        is_start_determined = early_gains.any(1).sum() == (~observed[:from_row]).sum()
        gains = jnp.concatenate([early_gains, columns[from_row:, 1:]])
        errors, variances = recursive_least_squares(errors[:, 0], errors[:, 1:], variances, gains)
        return (
            y[self.num_lost_rows :] - errors,
            variances,
            is_start_determined & (earlier_gaps[self.num_lost_rows :] <= max_gaps),
        )


def seasonal_roots(period: int) -> Counter[Fraction]:
    """Returns the frequencies of the unit roots of `1 - B^period`."""
    return Counter(Fraction(k, period) for k in range(period))


def harvey_form(ar: Array, moving_averages: list[Polynomial]) -> tuple[Array, Array]:
    """Returns the transition's first column and the stationary covariance's first row.

    Both are for the ARMA in Harvey's state-space form. Each entry of the stationary covariance
    equals the entry below and to its right, plus terms from the first row. Summing along the
    diagonals gives a linear system for the first row.
    """
    size = max(len(ar) - 1, *map(len, moving_averages))
    coef = padded(-ar[1:], size)
    shocks = (padded(ma, size) for ma in moving_averages)
    autocovariances = sum(((hankel(shock) * shock).sum(1) for shock in shocks), 0 * coef)
    if len(ar) == 1:
        return coef, autocovariances
    later_columns = (hankel(coef) + toeplitz(coef).T)[:, :-1]
    feedback = jnp.column_stack([(hankel(coef) * coef).sum(1), later_columns])
    return coef, jnp.linalg.solve(jnp.eye(size) - feedback, autocovariances)


def _chandrasekhar(
    coef: Array, first_cov_row: Array, has_ar: bool, y: Array
) -> tuple[Array, Array]:
    """Returns the predicted mean and variance of each value of a stationary ARMA.

    `coef` and `first_cov_row` are the results of `harvey_form`. The state's covariance shrinks by a
    matrix of rank one at each row, so it is enough to track the first row of the covariance and the
    direction in which it shrinks. Without AR terms, Chandrasekhar's recursion is the Schur
    recursion.
    """
    is_unrolled = len(first_cov_row) <= _MAX_UNROLLED_STATES

    def as_vector(array: Array) -> Vector:
        return list(jnp.unstack(array)) if is_unrolled else array

    def shift(vector: Vector) -> Vector:
        if isinstance(vector, list):
            return [*vector[1:], jnp.zeros_like(vector[0])]
        return shifted(vector)

    def add_scaled(vector: Vector, weight: Array, other: Vector) -> Vector:
        return jax.tree.map(lambda a, b: a + weight * b, vector, other)

    def advance(state: Vector, first_entry: Array) -> Vector:
        return add_scaled(shift(state), first_entry, weights) if has_ar else shift(state)

    # Recomputing a step in the backward pass costs less than storing its intermediate values.
    @partial(jax.checkpoint, prevent_cse=False)
    def step(state: tuple[Vector, ...], value: Array) -> tuple[tuple[Vector, ...], tuple]:
        cov_row, direction, mean = state
        precision = 1 / cov_row[0]
        reflection = direction[0] * precision
        next_state = (
            add_scaled(cov_row, -reflection, direction),
            shift(add_scaled(direction, -reflection, cov_row)),
            advance(add_scaled(mean, (value - mean[0]) * precision, cov_row), value),
        )
        return next_state, (mean[0], cov_row[0])

    weights = as_vector(coef)
    cov_row = as_vector(first_cov_row)
    initial = cov_row, advance(cov_row, cov_row[0]), as_vector(jnp.zeros_like(first_cov_row))
    return loops.scan(step, initial, y)[1]
