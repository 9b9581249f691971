"""Regression with seasonal ARIMA errors."""

from __future__ import annotations

from collections import Counter
from fractions import Fraction
from functools import reduce
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float
from numpyro.distributions import constraints

from .._data.containers import Data
from .._data.labelled_parameters import as_parameter
from .._util.arrays import as_count, default_float, is_concrete
from .._util.hints import Hints
from .._util.moments import Moments, StartingValues
from .._util.parameters import ZERO, Scalar
from ..networks._arma import arma_start
from ..networks._linear import as_coefficients, as_covariate_coef, regression
from ._arima import Arima, first_row, seasonal_roots
from ._kalman import Dynamics, Model, Rows, Start, loadings
from ._linear import Component, LinearFilter
from ._polynomials import (
    StationaryRegion,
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
        "ar": StationaryRegion(1),
        "ma": StationaryRegion(-1),
        "seasonal_ar": StationaryRegion(1),
        "seasonal_ma": StationaryRegion(-1),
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
        mean: Data = ZERO,
        covariate_coef: Data | None = None,
    ) -> None:
        self.scale, self.mean = as_parameter("scale", scale), as_parameter("mean", mean)
        self.ar, self.ma = as_coefficients("ar", ar), as_coefficients("ma", ma)
        self.seasonal_ar = as_coefficients("seasonal_ar", seasonal_ar)
        self.seasonal_ma = as_coefficients("seasonal_ma", seasonal_ma)
        self.d, self.seasonal_d = as_count("d", d, 0), as_count("seasonal_d", seasonal_d, 0)
        self.period = None if period is None else as_count("period", period, 2)
        self.covariate_coef = as_covariate_coef(covariate_coef)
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
    def _hints(self) -> Hints:
        cycle = self.period if self.period and self.seasonal_d else min(self.d, 1)
        return Hints(
            has_period=self.period is not None,
            diffuse_frequencies=frozenset(
                Fraction(k, cycle) for k in range(cycle // 2 + bool(cycle))
            ),
            axes={"covariate_coef": ("covariates",)},
        )

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        ar, ma = arma_start(self.ar, self.ma, attempt)
        seasonal_ar, seasonal_ma = arma_start(self.seasonal_ar, self.seasonal_ma, attempt)
        is_differenced = self.d + self.seasonal_d > 0
        return {
            "scale": (moments.change if is_differenced else moments.sd)[..., 0],
            "mean": 0.0 if is_differenced else moments.level[..., 0],
            "ar": ar,
            "ma": ma,
            "seasonal_ar": seasonal_ar,
            "seasonal_ma": seasonal_ma,
            "covariate_coef": 0.0,
        }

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
        size, (coef, first) = self._states(ar, ma), first_row(ar, [ma])
        shock = padded(ma, len(coef))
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

    def components(self, rows: Rows, count: int) -> dict[str, Component]:
        return {"errors": (loadings(self.model(), rows, count), 0.0, False)}

    def as_arima(self) -> Arima:
        ar, ma, is_valid = self._arma()
        roots = sum(
            [seasonal_roots(self.period or 1)] * self.seasonal_d, Counter({Fraction(0): self.d})
        )
        return Arima(self._differences, +roots, [ma], ar, self.mean, is_valid)
