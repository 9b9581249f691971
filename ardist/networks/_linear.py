"""Linear autoregressions."""

from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpyro.distributions import constraints

from .._arrays import as_count
from .._parameters import Parameterized, as_parameter
from ._lags import Lagged, first_lags, lagged


def as_coefficients(name: str, value: Any) -> Float[Array, "*batch lags"]:
    """A parameter that ends in a lag axis. A lone number is one lag."""
    with jax.ensure_compile_time_eval():
        return jnp.atleast_1d(as_parameter(name, value))


def require_scalar_steps(network: Any, x: Array) -> None:
    if x.ndim != 1:
        raise ValueError(
            f"{type(network).__name__} reads one number per step, but got steps of shape "
            f"{x.shape[1:]}. Use `VAR` or `Window` for vector steps."
        )


class AR(Lagged, Parameterized):
    """`intercept + sum_k coef[..., k] * x[t - lags[k]] + covariates[t] @ covariate_coef`.

    Maps `(rows,)` values to `(rows,)` outputs. Leading axes of the parameters are batch axes.

    Args:
        coef: `(..., p)`.
        intercept: `(...)`.
        lags: `p` distinct positive integers; by default 1, 2, ..., p.
        covariate_coef: `(..., C)`, for a distribution with covariates.
    """

    coef: Float[Array, "*batch lags"]
    intercept: Float[Array, "*batch"] | float
    covariate_coef: Float[Array, "*batch covariates"] | None
    lags: tuple[int, ...] = eqx.field(static=True)

    arg_constraints: ClassVar = {
        "coef": constraints.real_vector,
        "intercept": constraints.real,
        "covariate_coef": constraints.real_vector,
    }

    def __init__(
        self,
        coef: Any,
        intercept: Any = 0.0,
        *,
        lags: Sequence[int] | None = None,
        covariate_coef: Any = None,
    ) -> None:
        self.coef = as_coefficients("coef", coef)
        self.intercept = as_parameter("intercept", intercept)
        self.covariate_coef = (
            None if covariate_coef is None else as_coefficients("covariate_coef", covariate_coef)
        )
        count = self.coef.shape[-1]
        if lags is None:
            lags = first_lags(count)
        if np.shape(lags) != (count,) or len(set(np.asarray(lags).tolist())) != count:
            raise ValueError(
                f"`lags` must list {count} distinct lags, one for each entry of the last axis of "
                f"`coef` {self.coef.shape}, but got {lags}."
            )
        self.lags = tuple(as_count("lags", lag) for lag in lags)

    def __call__(
        self, x: Array, covariates: Array | None = None, *, from_row: int = 0
    ) -> Float[Array, " rows"]:
        require_scalar_steps(self, x)
        covariates = None if covariates is None else covariates[from_row:]
        return self._from_lags(lagged(x, self.lags, from_row), covariates=covariates)

    def _lags(self) -> Sequence[int]:
        return self.lags

    def _from_lags(self, window: Array, covariates: Array | None = None, **_: Any) -> Array:
        mean = self.intercept + window @ self.coef
        if covariates is None and self.covariate_coef is None:
            return mean
        if covariates is None:
            raise ValueError("AR has `covariate_coef`, so the distribution needs `covariates=`.")
        if self.covariate_coef is None:
            raise ValueError("AR would ignore the `covariates`. Give it `covariate_coef=`.")
        if covariates.shape[-1] != len(self.covariate_coef):
            raise ValueError(
                f"`covariates` has {covariates.shape[-1]} columns, but `covariate_coef` has "
                f"{len(self.covariate_coef)} entries."
            )
        return mean + covariates @ self.covariate_coef
