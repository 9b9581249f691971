"""Regression with seasonal ARIMA errors."""

from functools import reduce
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float
from numpyro.distributions import constraints

from .._base.arrays import as_count, default_float, is_concrete
from .._base.containers import Data
from .._base.parameters import Scalar, as_parameter
from ..networks._interface import Row
from ..networks._lags import weighted_lags
from ..networks._linear import as_coefficients, as_slopes, regression
from ._kalman import Dynamics, Model, Rows, Start, loadings
from ._linear import LinearFilter, Part
from ._polynomials import (
    Region,
    companion,
    hankel,
    is_stationary,
    padded,
    product,
    shifted,
    toeplitz,
)


class SARIMA(LinearFilter):
    """Regression with seasonal ARIMA errors, by the exact likelihood.

    The errors `x[t] - covariates[t] @ covariate_coef` are differenced. Less `mean`, they then are a
    stationary ARMA, whose MA terms are added, as in statsmodels. The prefix must have at least
    `d + seasonal_d * period` values. Leading axes of the parameters are batch axes.

    Args:
        scale: `(...)`: the sd of the innovations.
        ar: `(..., p)`, stationary: see `from_pacf`.
        ma: `(..., q)`.
        d: How often neighbours are differenced.
        seasonal_ar: `(..., P)`, stationary, at the lags `period`, `2 * period` and so on.
        seasonal_ma: `(..., Q)`, at the same lags.
        seasonal_d: How often values one `period` apart are differenced.
        period: The steps in a season.
        mean: `(...)`: the mean of the differenced errors.
        covariate_coef: `(..., C)`, for a distribution with covariates.
    """

    scale: Scalar
    ar: Float[Array, "*batch p"]
    ma: Float[Array, "*batch q"]
    seasonal_ar: Float[Array, "*batch P"]
    seasonal_ma: Float[Array, "*batch Q"]
    mean: Scalar
    covariate_coef: Float[Array, "*batch covariates"] | None
    d: int = eqx.field(static=True)
    seasonal_d: int = eqx.field(static=True)
    period: int | None = eqx.field(static=True)

    arg_constraints: ClassVar = {
        "scale": constraints.nonnegative,
        "ar": Region(1),
        "ma": Region(-1),
        "seasonal_ar": Region(1),
        "seasonal_ma": Region(-1),
        "mean": constraints.real,
        "covariate_coef": constraints.real_vector,
    }

    def __init__(
        self,
        scale: Data,
        *,
        ar: Data = (),
        ma: Data = (),
        d: int = 0,
        seasonal_ar: Data = (),
        seasonal_ma: Data = (),
        seasonal_d: int = 0,
        period: int | None = None,
        mean: Data = 0.0,
        covariate_coef: Data | None = None,
    ) -> None:
        self.scale, self.mean = as_parameter("scale", scale), as_parameter("mean", mean)
        self.ar, self.ma = as_coefficients("ar", ar), as_coefficients("ma", ma)
        self.seasonal_ar = as_coefficients("seasonal_ar", seasonal_ar)
        self.seasonal_ma = as_coefficients("seasonal_ma", seasonal_ma)
        self.d, self.seasonal_d = as_count("d", d, 0), as_count("seasonal_d", seasonal_d, 0)
        self.period = None if period is None else as_count("period", period, 2)
        self.covariate_coef = as_slopes(covariate_coef)
        if period is None and self.seasonal_ar.shape[-1] + self.seasonal_ma.shape[-1] + seasonal_d:
            raise ValueError("SARIMA has seasonal terms, so it needs `period`, but got None.")

    def __check_init__(self) -> None:
        for name, ar in {"ar": self.ar, "seasonal_ar": self.seasonal_ar}.items():
            is_usable = ar.size and is_concrete(ar) and is_concrete(stays := is_stationary(ar))
            if is_usable and not np.all(stays):
                raise ValueError(
                    f"`{name}` of SARIMA must be stationary, but {np.asarray(ar)[~stays][0]} is "
                    "not. For a unit root use `d` or `seasonal_d`. For a prior that stays inside "
                    "the region, use `filters.from_pacf`."
                )

    @property
    def lag_states(self) -> int:
        period = self.period or 0
        ar = self.ar.shape[-1] + period * self.seasonal_ar.shape[-1]
        ma = self.ma.shape[-1] + period * self.seasonal_ma.shape[-1]
        return max(ar, ma + 1) + self.d + period * self.seasonal_d

    @property
    def _differences(self) -> np.ndarray:
        """The differencing polynomial, from the power 0 up."""
        factors = [[1, -1]] * self.d + [[1, *[0] * ((self.period or 1) - 1), -1]] * self.seasonal_d
        return reduce(np.convolve, factors, np.ones(1))

    def _arma(self) -> tuple[Array, Array, Bool[Array, ""]]:
        """The AR and MA polynomials. A stand-in for an invalid AR keeps the gradient finite."""
        is_valid = is_stationary(self.ar) & is_stationary(self.seasonal_ar)
        own = (jnp.where(is_valid, -ar, 0) for ar in (self.ar, self.seasonal_ar))
        ar = product(next(own), next(own), self.period or 1)
        ma = self.scale * product(self.ma, self.seasonal_ma, self.period or 1)
        return ar.astype(default_float()), ma.astype(default_float()), is_valid

    def _states(self, ar: Array, ma: Array) -> int:
        return max(len(ar) + len(self._differences) - 2, len(ma))

    def model(self) -> Model:
        ar, ma, _ = self._arma()
        size = self._states(ar, ma)
        advance = companion(padded(-jnp.convolve(ar, self._differences)[1:], size))
        drift, shock = padded(self.mean * ar.sum(keepdims=True), size), padded(ma, size)
        noise = jnp.outer(shock, shock)
        dynamics = Dynamics(advance, drift, noise, lambda state: state[:1], jnp.zeros((1, 1)))
        return lambda covariates: dynamics

    def start(self, covariates: Array | None) -> Start:
        """The state is linear in the differenced series' state and in the unknown past values."""
        ar, ma, is_valid = self._arma()
        size, coef, shock = self._states(ar, ma), *_harvey_form(ar, ma)
        first = _first_row(coef, shock, has_ar=len(ar) > 1)
        mixed = hankel(coef) @ hankel(shifted(first) + first[0] / 2 * coef)
        cov = hankel(shock) @ hankel(shock) + mixed + mixed.T
        mean = self.mean * lax.cumsum(coef, reverse=True).at[0].set(1)
        unknowns = len(self._differences) - 1
        diffuse = toeplitz(padded(ar, size + 1))[:size, :unknowns]
        return Start(padded(mean, size), padded(cov, size), diffuse, is_valid)

    def offset(self, covariates: Array | None) -> Array | float:
        if self.covariate_coef is None:
            return 0.0
        return regression(self, self.covariate_coef, covariates)[..., None]

    def hidden(self, rows: Rows, count: int) -> dict[str, Part]:
        return {"errors": (loadings(self.model(), rows, count), 0.0, False)}

    def predictions(
        self, rows: Rows, y: Array, first: int, prefix_length: Row | None
    ) -> tuple[Array, Array, Array]:
        """Without gaps the series can be differenced first, and then a row costs S, not S squared.

        That recursion never forgets its rounding, which in float32 is too large near a unit root.
        """
        ar, ma, is_valid = self._arma()
        differences = self._differences
        lost, is_accurate = len(differences) - 1, len(ar) == 1 or y.dtype == np.float64
        if rows.observed is not None or not is_accurate or len(y) <= lost:
            return super().predictions(rows, y, first, prefix_length)
        lags = np.flatnonzero(differences)[1:]
        weights = jnp.asarray(-differences[lags], y.dtype)
        known = weighted_lags(y[:, 0], weights, self.mean, lags.tolist(), lost, by_slices=True)
        locs, variances = _chandrasekhar(*_harvey_form(ar, ma), len(ar) > 1, y[lost:, 0] - known)
        locs, variances = (jnp.pad(a, (lost, 0))[first:, None] for a in (locs + known, variances))
        return locs, variances[..., None], is_valid & (jnp.arange(first, len(y)) >= lost)


def _harvey_form(ar: Array, ma: Array) -> tuple[Float[Array, " S"], Float[Array, " S"]]:
    """The transition's first column, and the shock's loadings."""
    size = max(len(ar) - 1, len(ma))
    return padded(-ar[1:], size), padded(ma, size)


def _first_row(coef: Array, shock: Array, has_ar: bool) -> Float[Array, " S"]:
    """Of the stationary covariance.

    Each entry of that is the one below and to its right, plus terms of the first row. Summed along
    the diagonals, this gives the first row in terms of itself.
    """
    from_shocks = (hankel(shock) * shock).sum(1)
    if not has_ar:
        return from_shocks
    later = (hankel(coef) + toeplitz(coef).T)[:, :-1]
    itself = jnp.column_stack([(hankel(coef) * coef).sum(1), later])
    return jnp.linalg.solve(jnp.eye(len(coef)) - itself, from_shocks)


def _chandrasekhar(coef: Array, shock: Array, has_ar: bool, y: Array) -> tuple[Array, Array]:
    """The means and variances of a stationary ARMA.

    Its state's covariance shrinks by rank one at each row. So it is enough to follow its first row,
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

    first = _first_row(coef, shock, has_ar)
    _, rows = lax.scan(shrink, (first, advance(first)), length=len(y))
    return lax.scan(follow, jnp.zeros_like(first), (rows / rows[:, :1], y))[1], rows[:, 0]
