"""The ARMA network, whose mean follows the earlier values and the earlier errors."""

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
    """Returns the values of `ar` and `ma` from which `fit` starts one of its attempts.

    The first attempt starts at zero. The other two start where an AR root and an MA root nearly
    cancel, because many local maxima of the likelihood lie there.
    """
    sign = (0, 1, -1)[attempt] if ar.shape[-1] and ma.shape[-1] else 0
    return at_first_lag(ar, 0.9 * sign), at_first_lag(ma, -0.8 * sign)


class ARMA(AbstractNetwork):
    """An autoregression with moving-average errors, conditional on a start from zeros.

    The network maps `(rows,)` values to `(rows,)` means. With `error[t] = x[t] - mean[t]`:

        mean[t] = intercept + sum_k ar[k] * x[t-1-k] + sum_k ma[k] * error[t-1-k]

    Values and errors before the first row count as zero. On a series that is far from zero, the
    first errors are therefore as large as the series itself, and `ma` carries them forward. The
    distribution refuses such a series unless its prefix is long enough to forget those errors. Use
    `filters.SARIMA` in that case, because its start is exact.

    Leading axes of the parameters, written `...` below, are batch axes.

    Args:
        ar: The coefficients of the earlier values, of shape `(..., p)`. It may be empty.
        ma: The coefficients of the earlier errors, of shape `(..., q)`. It may be empty. Keep it
            invertible, as a `Uniform(-1, 1)` prior does for one lag. Otherwise the errors explode,
            and NUTS can get stuck.
        intercept: The constant term, of shape `(...)`. If it is left out it is 0, and `fit` does
            not train it.
        covariate_coef: The coefficient of each covariate, of shape `(..., C)`.
            `covariates[t] @ covariate_coef` is added to the intercept.

    Examples:
        The first error is 4, so the second mean is `0.5 * 4 + 0.25 * 4`.

        >>> from ardist import heads, networks
        >>> network = networks.ARMA(ar=[0.5], ma=[0.25])
        >>> d = ardist.AutoregressiveDistribution(network, heads.Gaussian(1.0), 3)
        >>> d.conditionals([4.0, -1.0, 0.0]).mean.tolist()
        [0.0, 3.0, -1.5]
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
        self.ar = as_coefficients("ar", ar)
        self.ma = as_coefficients("ma", ma)
        self.intercept = as_parameter("intercept", intercept)
        self.covariate_coef = as_covariate_coef(covariate_coef)

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        ar, ma = arma_start(self.ar, self.ma, attempt)
        intercept = moments.level[..., 0] * (1 - ar.sum())
        return {"ar": ar, "ma": ma, "intercept": intercept, "covariate_coef": 0.0}

    def start_error(self, before: int) -> float:
        """Lets the error of the start decay with the largest root of the MA polynomial."""
        p, q = self.ar.shape[-1], self.ma.shape[-1]
        if before < p:
            return 1.0
        if p == 0 or q == 0:
            return 0.0
        # A bad start biases a fitted `ma` towards 0, so the decay is taken to be at least 0.5.
        decay = 0.5
        if is_concrete(self.ma):
            for series_ma in np.reshape(self.ma, (-1, q)):
                decay = np.abs(np.roots([1, *series_ma])).max(initial=decay)
        return min(decay, 1.0) ** (before - p + 1)

    def __call__(self, x: Array, covariates: Array | None = None) -> Float[Array, " rows"]:
        require_scalar_steps(self, x)
        ar_mean = convolve(x, self.ar, self.intercept)
        ar_mean = with_regression(self, ar_mean, self.covariate_coef, covariates)
        return ar_mean + recur(convolve(x - ar_mean, self.ma), -self.ma)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> tuple[Array, Array]:
        """Caches the last `p` values and the last `q` errors, latest first."""
        recent_values = recent(prefix, len(self.ar))
        recent_errors = recent(prefix - self(prefix, **inputs), len(self.ma))
        return recent_values, recent_errors

    def predict(self, cache: tuple[Array, Array], t: Row, **inputs: Array) -> tuple[Array, Cache]:
        recent_values, recent_errors = cache
        mean = self.intercept + (self.ar * recent_values).sum() + (self.ma * recent_errors).sum()
        return with_regression(self, mean, self.covariate_coef, inputs.get("covariates")), cache

    def absorb(self, cache: tuple[Array, Array], t: Row, value: Array, **inputs: Array) -> Cache:
        recent_values, recent_errors = cache
        mean, _ = self.predict(cache, t, **inputs)
        error = value - mean
        return pushed(recent_values, value), pushed(recent_errors, error)
