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
from ._arima import Arima, harvey_form, seasonal_roots
from ._kalman import Dynamics, Model, Rows, Start, loadings
from ._linear import Component, LinearFilter
from ._polynomials import (
    StationaryRegion,
    companion,
    hankel,
    is_stationary,
    padded,
    seasonal_product,
    shifted,
    toeplitz,
)


class SARIMA(LinearFilter):
    """A regression with seasonal ARIMA errors, with its exact likelihood.

    With `B` the lag operator, `s` the period and `e[t]` drawn from `N(0, scale**2)`:

        u[t] = x[t] - covariates[t] @ covariate_coef
        w[t] = (1 - B)^d (1 - B^s)^seasonal_d u[t]
        (1 - ar(B)) (1 - seasonal_ar(B^s)) (w[t] - mean) = (1 + ma(B)) (1 + seasonal_ma(B^s)) e[t]

    Here `ar(B)` is `ar[0] B + ar[1] B^2 + ...`, and likewise for the other coefficients. The signs
    are those of statsmodels. The ARMA starts from its stationary distribution, and the differences
    from an exactly diffuse one. So the first `d + seasonal_d * period` values have no density, and
    must be in the distribution's prefix. Gaps are integrated out, but a gap in the prefix can call
    for a longer prefix.

    `smooth` gives the component `"errors"`, which is `u`. `fit` keeps the AR terms stationary and
    the MA terms invertible. Leading axes of the parameters are batch axes. The lags and differences
    may need at most 2,048 states.

    Args:
        scale: `(...)`: the standard deviation of the innovations `e`.
        ar: `(..., p)`: the AR coefficients, lag 1 first. They must be stationary, which `from_pacf`
            ensures. Under `jit`, others give a log density of -inf.
        ma: `(..., q)`: the MA coefficients, lag 1 first.
        d: How many times neighbouring values are differenced.
        seasonal_ar: `(..., P)`: stationary AR coefficients at the lags `period`, `2 * period` and
            so on.
        seasonal_ma: `(..., Q)`: MA coefficients at the same seasonal lags.
        seasonal_d: How many times values one `period` apart are differenced.
        period: The number of steps in a seasonal cycle. Any seasonal term requires it.
        mean: `(...)`: the mean of the differenced errors `w`. With `d=1` it is the drift per step.
            If it is left out, it is 0 and `fit` does not train it.
        covariate_coef: `(..., C)`: the regression coefficients, for a distribution with covariates.

    Examples:
        In this ARIMA(1, 1, 0), each change is expected to be half of the change before it.

        >>> from ardist import AutoregressiveDistribution, filters
        >>> f = filters.SARIMA(1.0, ar=[0.5], d=1)
        >>> d = AutoregressiveDistribution(f, f.head, 2, prefix=[0.0, 4.0])
        >>> print(d.conditionals([5.0, 7.0]).mean.round(2))
        [6.  5.5]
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
        self.scale = as_parameter("scale", scale)
        self.mean = as_parameter("mean", mean)
        self.ar = as_coefficients("ar", ar)
        self.ma = as_coefficients("ma", ma)
        self.seasonal_ar = as_coefficients("seasonal_ar", seasonal_ar)
        self.seasonal_ma = as_coefficients("seasonal_ma", seasonal_ma)
        self.d = as_count("d", d, 0)
        self.seasonal_d = as_count("seasonal_d", seasonal_d, 0)
        self.period = None if period is None else as_count("period", period, 2)
        self.covariate_coef = as_covariate_coef(covariate_coef)
        num_seasonal_terms = self.seasonal_ar.shape[-1] + self.seasonal_ma.shape[-1] + seasonal_d
        if period is None and num_seasonal_terms:
            raise ValueError("SARIMA has seasonal terms, so it needs `period`, but got None.")

    def __check_init__(self) -> None:
        for name, ar in {"ar": self.ar, "seasonal_ar": self.seasonal_ar}.items():
            if not (ar.size and is_concrete(ar)):
                continue
            is_valid = is_stationary(ar)
            if is_concrete(is_valid) and not np.all(is_valid):
                raise ValueError(
                    f"`{name}` of SARIMA must be stationary, but {np.asarray(ar)[~is_valid][0]} is "
                    "not. For a unit root use `d` or `seasonal_d`. For a prior that stays inside "
                    "the stationary region, use `filters.from_pacf`."
                )

    @property
    def _hints(self) -> Hints:
        if self.period and self.seasonal_d:
            frequencies = [Fraction(k, self.period) for k in range(self.period // 2 + 1)]
        else:
            frequencies = [Fraction(0)] if self.d else []
        return Hints(
            has_period=self.period is not None,
            diffuse_frequencies=frozenset(frequencies),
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
        ar_degree = self.ar.shape[-1] + period * self.seasonal_ar.shape[-1]
        ma_degree = self.ma.shape[-1] + period * self.seasonal_ma.shape[-1]
        return max(ar_degree, ma_degree + 1) + self.d + period * self.seasonal_d

    @property
    def _differences(self) -> np.ndarray:
        """The coefficients of `(1 - B)^d (1 - B^period)^seasonal_d`, from the power 0 up."""
        seasonal_difference = [1, *[0] * ((self.period or 1) - 1), -1]
        factors = [[1, -1]] * self.d + [seasonal_difference] * self.seasonal_d
        return reduce(np.convolve, factors, np.ones(1))

    def _arma_polynomials(self) -> tuple[Array, Array, Bool[Array, ""]]:
        """Returns the AR polynomial, the MA polynomial times `scale`, and whether the AR is valid.

        AR coefficients that are not stationary are replaced by 0, which keeps the gradient finite.
        """
        is_valid = is_stationary(self.ar) & is_stationary(self.seasonal_ar)
        period = self.period or 1
        ar = seasonal_product(
            jnp.where(is_valid, -self.ar, 0), jnp.where(is_valid, -self.seasonal_ar, 0), period
        )
        ma = self.scale * seasonal_product(self.ma, self.seasonal_ma, period)
        return ar.astype(default_float()), ma.astype(default_float()), is_valid

    def _num_states(self, ar: Array, ma: Array) -> int:
        return max(len(ar) + len(self._differences) - 2, len(ma))

    def model(self) -> Model:
        ar, ma, _ = self._arma_polynomials()
        num_states = self._num_states(ar, ma)
        advance = companion(padded(-jnp.convolve(ar, self._differences)[1:], num_states))
        drift = padded(self.mean * ar.sum(keepdims=True), num_states)
        shock = padded(ma, num_states)
        state_cov = jnp.outer(shock, shock)
        dynamics = Dynamics(advance, drift, state_cov, lambda state: state[:1], jnp.zeros((1, 1)))
        return lambda covariates: dynamics

    def start(self, covariates: Array | None) -> Start:
        """Returns the first state, which is linear in two independent parts.

        One is the stationary state of the differenced series. The other is the unknown values
        before the first row, which are diffuse.
        """
        ar, ma, is_valid = self._arma_polynomials()
        num_states = self._num_states(ar, ma)
        coef, cov_row = harvey_form(ar, [ma])
        shock = padded(ma, len(coef))
        cross_terms = hankel(coef) @ hankel(shifted(cov_row) + cov_row[0] / 2 * coef)
        cov = hankel(shock) @ hankel(shock) + cross_terms + cross_terms.T
        mean = self.mean * lax.cumsum(coef, reverse=True).at[0].set(1)
        num_unknowns = len(self._differences) - 1
        diffuse = toeplitz(padded(ar, num_states + 1))[:num_states, :num_unknowns]
        return Start(padded(mean, num_states), padded(cov, num_states), diffuse, is_valid)

    def offset(self, covariates: Array | None) -> Array | float:
        if self.covariate_coef is None:
            return 0.0
        return regression(self, self.covariate_coef, covariates)[..., None]

    def components(self, rows: Rows, num_rows: int) -> dict[str, Component]:
        return {"errors": Component(loadings(self.model(), rows, num_rows))}

    def as_arima(self) -> Arima:
        ar, ma, is_valid = self._arma_polynomials()
        unit_roots = Counter([Fraction(0)] * self.d)
        for _ in range(self.seasonal_d):
            unit_roots += seasonal_roots(self.period or 1)
        return Arima(self._differences, unit_roots, [ma], ar, self.mean, is_valid)
