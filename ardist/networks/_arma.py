"""A mean that follows the earlier values and the earlier errors."""

from typing import ClassVar

from jaxtyping import Array, Float
from numpyro.distributions import constraints

from .._base.containers import Data
from .._base.parameters import as_parameter
from ._interface import AbstractNetwork, Cache, Row, Traits
from ._lags import pushed, recent
from ._lfilter import convolve, recur
from ._linear import as_coefficients, as_slopes, require_scalar_steps, with_regression


class ARMA(AbstractNetwork):
    """The mean `intercept + sum_k ar[k] * x[t-1-k] + sum_k ma[k] * error[t-1-k]`.

    Maps `(rows,)` values to `(rows,)` outputs. An error is a value minus its mean. Values and
    errors are zero before the first row. Leading axes of the parameters are batch axes.

    Do not write a trend or a season into `ar` as unit roots. From the start at zero, the first
    errors are then as large as the series itself. To forget them the fit drives `ma` towards 0,
    with no complaint, and forecasts badly. Use `filters.SARIMA`, whose start is exact.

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

    def __init__(
        self, ar: Data, ma: Data, intercept: Data = 0.0, *, covariate_coef: Data | None = None
    ) -> None:
        self.ar, self.ma = as_coefficients("ar", ar), as_coefficients("ma", ma)
        self.intercept = as_parameter("intercept", intercept)
        self.covariate_coef = as_slopes(covariate_coef)

    def by_values(self, x: Array, covariates: Array | None) -> Float[Array, " rows"]:
        """The mean without its moving-average terms."""
        mean = convolve(x, self.ar, self.intercept)
        return with_regression(self, mean, self.covariate_coef, covariates)

    def __call__(self, x: Array, covariates: Array | None = None) -> Float[Array, " rows"]:
        require_scalar_steps(self, x)
        by_values = self.by_values(x, covariates)
        return by_values + recur(convolve(x - by_values, self.ma), -self.ma)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> tuple[Array, Array]:
        return recent(prefix, len(self.ar)), recent(prefix - self(prefix, **inputs), len(self.ma))

    def predict(self, cache: tuple[Array, Array], t: Row, **inputs: Array) -> tuple[Array, Cache]:
        mean = self.intercept + (self.ar * cache[0]).sum() + (self.ma * cache[1]).sum()
        return with_regression(self, mean, self.covariate_coef, inputs.get("covariates")), cache

    def absorb(self, cache: tuple[Array, Array], t: Row, value: Array, **inputs: Array) -> Cache:
        error = value - self.predict(cache, t, **inputs)[0]
        return pushed(cache[0], value), pushed(cache[1], error)
