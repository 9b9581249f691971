"""A mean that follows the earlier values and the earlier errors."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from jaxtyping import Array, Float
from numpyro.distributions import constraints

from .._data.containers import Data
from .._data.labelled_parameters import as_parameter
from .._util.arrays import is_concrete
from .._util.hints import Hints
from .._util.moments import Moments, StartingValues
from .._util.parameters import ZERO
from ._interface import AbstractNetwork, Cache, Row, Traits
from ._lags import pushed, recent
from ._lfilter import convolve, recur
from ._linear import (
    as_coefficients,
    as_covariate_coef,
    at_first_lag,
    require_scalar_steps,
    with_regression,
)


def arma_start(ar: Array, ma: Array, attempt: int) -> tuple[np.ndarray, np.ndarray]:
    """Starts at zero, or where an AR and an MA root nearly cancel, as at many local maxima."""
    sign = (0, 1, -1)[attempt] if ar.shape[-1] and ma.shape[-1] else 0
    return at_first_lag(ar, 0.9 * sign), at_first_lag(ma, -0.8 * sign)


class ARMA(AbstractNetwork):
    """The mean `intercept + sum_k ar[k] * x[t-1-k] + sum_k ma[k] * error[t-1-k]`.

    Maps `(rows,)` values to `(rows,)` outputs. An error is a value minus its mean. Values and
    errors are zero before the first row. Leading axes of the parameters are batch axes.

    On a series far from zero, the first errors are then as large as the series itself, and `ma`
    carries them on. Such a series is refused unless the prefix is long enough to forget them. Use
    `filters.SARIMA` for it, whose start is exact.

    Args:
        ar: `(..., p)`; may be empty.
        ma: `(..., q)`; may be empty.
        intercept: `(...)`.
        covariate_coef: `(..., C)`: `covariates[t] @ covariate_coef` is added to the intercept.
    """

    ar: Float[Array, "*batch p"]
    ma: Float[Array, "*batch q"]
    intercept: Float[Array, "*batch"] | float
    covariate_coef: Float[Array, "*batch covariates"] | None = None

    arg_constraints: ClassVar = {
        "ar": constraints.real_vector,
        "ma": constraints.real_vector,
        "intercept": constraints.real,
        "covariate_coef": constraints.real_vector,
    }
    traits = Traits(has_cache=True)
    _hints = Hints(axes={"covariate_coef": ("covariates",)})

    def __init__(
        self, ar: Data, ma: Data, intercept: Data = ZERO, *, covariate_coef: Data | None = None
    ) -> None:
        self.ar, self.ma = as_coefficients("ar", ar), as_coefficients("ma", ma)
        self.intercept = as_parameter("intercept", intercept)
        self.covariate_coef = as_covariate_coef(covariate_coef)

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        ar, ma = arma_start(self.ar, self.ma, attempt)
        intercept = moments.level[..., 0] * (1 - ar.sum())
        return {"ar": ar, "ma": ma, "intercept": intercept, "covariate_coef": 0.0}

    def start_error(self, before: int) -> float:
        """The decay is taken to be at least 0.5, since a bad start biases a fitted `ma` to 0."""
        lags, terms = self.ar.shape[-1], self.ma.shape[-1]
        if before < lags or not (lags and terms):
            return float(before < lags)
        rows = np.reshape(self.ma, (-1, terms)) if is_concrete(self.ma) else ()
        decay = max((np.abs(np.roots([1, *row])).max(initial=0.5) for row in rows), default=0.5)
        return min(decay, 1.0) ** (before - lags + 1)

    def __call__(self, x: Array, covariates: Array | None = None) -> Float[Array, " rows"]:
        require_scalar_steps(self, x)
        ar_mean = convolve(x, self.ar, self.intercept)
        ar_mean = with_regression(self, ar_mean, self.covariate_coef, covariates)
        return ar_mean + recur(convolve(x - ar_mean, self.ma), -self.ma)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> tuple[Array, Array]:
        return recent(prefix, len(self.ar)), recent(prefix - self(prefix, **inputs), len(self.ma))

    def predict(self, cache: tuple[Array, Array], t: Row, **inputs: Array) -> tuple[Array, Cache]:
        mean = self.intercept + (self.ar * cache[0]).sum() + (self.ma * cache[1]).sum()
        return with_regression(self, mean, self.covariate_coef, inputs.get("covariates")), cache

    def absorb(self, cache: tuple[Array, Array], t: Row, value: Array, **inputs: Array) -> Cache:
        error = value - self.predict(cache, t, **inputs)[0]
        return pushed(cache[0], value), pushed(cache[1], error)
