"""Linear autoregressions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpyro.distributions import constraints

from .._data.containers import Data
from .._data.labelled_parameters import as_parameter, with_axes
from .._util import loops
from .._util.arrays import as_count, full_precision, matmul
from .._util.hints import Hints
from .._util.inputs import UnreadInput
from .._util.moments import Moments, StartingValues
from .._util.parameters import ZERO, Scalar, is_number
from .._util.small_matrices import times_series
from ._interface import AbstractNetwork, Cache, Row, Traits
from ._lags import Lagged, delay, first_lags, lagged, ring_of, ring_read, ring_write, weighted_lags


def as_coefficients(name: str, value: Data) -> Float[Array, "*batch lags"]:
    """A parameter that ends in a lag axis. A lone number is one lag."""
    return with_axes(name, value, 1)


def as_covariate_coef(value: Data | None) -> Float[Array, "*batch covariates"] | None:
    return None if value is None else as_coefficients("covariate_coef", value)


def at_first_lag(coefficients: Float[Array, "*batch lags"], value: float) -> np.ndarray:
    """As many coefficients as these have lags: `value` for the first, and 0 for the others."""
    return value * (np.arange(coefficients.shape[-1]) == 0)


def regression(
    network: AbstractNetwork, coef: Float[Array, "C ..."], covariates: Array | None
) -> Array:
    """`covariates @ coef`."""
    if covariates is None:
        raise ValueError(
            f"{type(network).__name__} has `covariate_coef`, so the distribution needs "
            "`covariates=`."
        )
    if covariates.shape[-1] != len(coef):
        raise ValueError(
            f"`covariates` has {covariates.shape[-1]} columns, but `covariate_coef` has "
            f"{len(coef)} entries."
        )
    return matmul(covariates, coef)


def with_regression(
    network: AbstractNetwork, mean: Any, coef: Array | None, covariates: Array | None
) -> Any:
    """`mean + covariates @ coef`, if there are any."""
    if coef is not None:
        return mean + regression(network, coef, covariates)
    if covariates is not None:
        raise UnreadInput(
            f"{type(network).__name__} would ignore the `covariates`. Give it `covariate_coef=`."
        )
    return mean


def require_scalar_steps(network: AbstractNetwork, x: Array) -> None:
    if x.ndim != 1:
        raise ValueError(
            f"{type(network).__name__} reads one number per step, but got steps of shape "
            f"{x.shape[1:]}. Use `VAR` or `Window` for vector steps."
        )


class AR(Lagged):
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
    _is_panel: bool = eqx.field(static=True, repr=False)

    arg_constraints: ClassVar = {
        "coef": constraints.real_vector,
        "intercept": constraints.real,
        "covariate_coef": constraints.real_vector,
    }
    _hints = Hints(axes={"covariate_coef": ("covariates",)})

    def __init__(
        self,
        coef: Data,
        intercept: Data = ZERO,
        *,
        lags: Sequence[int] | None = None,
        covariate_coef: Data | None = None,
    ) -> None:
        self.coef = as_coefficients("coef", coef)
        self.intercept = as_parameter("intercept", intercept)
        self.covariate_coef = as_covariate_coef(covariate_coef)
        count = self.coef.shape[-1]
        if lags is None:
            lags = first_lags(count)
        if np.shape(lags) != (count,) or len(set(np.asarray(lags).tolist())) != count:
            raise ValueError(
                f"`lags` must list {count} distinct lags, one for each entry of the last axis of "
                f"`coef` {self.coef.shape}, but got {lags}."
            )
        if isinstance(lags, Array):
            lags = lags.tolist()  # Iterating over it under `jit` would give tracers.
        self.lags = tuple(as_count("lags", lag) for lag in lags)
        # Its methods see only one series, but `weighted_lags` has a faster form for a panel.
        self._is_panel = self.coef.ndim > 1

    def __call__(
        self, x: Array, covariates: Array | None = None, *, from_row: int = 0
    ) -> Float[Array, " rows"]:
        require_scalar_steps(self, x)
        covariates = None if covariates is None else covariates[from_row:]
        mean = weighted_lags(
            x, self.coef, self.intercept, self.lags, from_row, by_slices=self._is_panel
        )
        return with_regression(self, mean, self.covariate_coef, covariates)

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        return {"coef": 0.0, "intercept": moments.level[..., 0], "covariate_coef": 0.0}

    def start_error(self, before: int) -> float:
        return float(before < max(self.lags, default=0))

    def _lags(self) -> Sequence[int]:
        return self.lags

    def _from_lags(self, window: Array, covariates: Array | None = None, **_: Array) -> Array:
        return with_regression(
            self, self.intercept + matmul(window, self.coef), self.covariate_coef, covariates
        )


def levinson(pacf: Float[Array, " lags"]) -> Float[Array, "lags+1 lags"]:
    """The coefficients that predict best from 0, 1, ..., p values (Durbin-Levinson)."""

    def add_lag(filters: tuple[Array, Array], partial: Array) -> tuple[tuple[Array, Array], Array]:
        # Carrying the mirrored coefficients along saves a gather, and its slow gradient.
        coef, mirrored = filters
        return (coef - partial * mirrored, delay(mirrored - partial * coef, 1, partial)), coef

    zeros = jnp.zeros_like(pacf)
    (last, _), coefs = loops.scan(add_lag, (zeros, delay(zeros, 1, -1)), pacf, unroll=8)
    return jnp.vstack([coefs, last])


def log_relative_sds(pacf: Float[Array, " lags"]) -> Float[Array, " lags+1"]:
    """The log of the sd given 0, 1, ..., p values, in units of the innovations' sd."""
    shrinkage = jnp.append(jnp.log((1 - pacf) * (1 + pacf)), 0) / 2
    return -jax.lax.cumsum(shrinkage, reverse=True)


def stationary_means(x: Float[Array, " rows"], pacf: Array, mean: Scalar) -> tuple[Array, Array]:
    """The conditional means of the first `p` rows, and those of the later ones."""
    early, lags, coefs = min(len(pacf), len(x)), first_lags(len(pacf)), levinson(pacf)
    first = mean + (lagged(x[:early] - mean, lags) * coefs[:early]).sum(1)
    # The mean goes into an intercept. That way the lags are those of the data, which the compiler
    # lays out once, and not those of `x - mean`, which change at every step of NUTS.
    return first, weighted_lags(x, coefs[-1], mean * jnp.prod(1 - pacf), lags, early)


class StationaryAR(AbstractNetwork):
    """The exact stationary AR(p): the first `p` rows follow the stationary distribution.

    Maps `(rows,)` values to `(rows, 2)` outputs: loc and log scale. Leading axes of the
    parameters are batch axes.

    Args:
        pacf: `(..., p)` partial autocorrelations, each strictly between -1 and 1.
        scale: `(...)`: the sd of the innovations.
        mean: `(...)`: the mean of the series.
        covariate_coef: `(..., C)`: `covariates[t] @ covariate_coef` is added to the mean. That is
            a regression with AR errors.
    """

    pacf: Float[Array, "*batch lags"]
    scale: Float[Array, "*batch"] | float
    mean: Float[Array, "*batch"] | float
    covariate_coef: Float[Array, "*batch covariates"] | None = None

    arg_constraints: ClassVar = {
        "pacf": constraints.independent(constraints.open_interval(-1.0, 1.0), 1),
        "scale": constraints.positive,
        "mean": constraints.real,
        "covariate_coef": constraints.real_vector,
    }
    traits = Traits(has_cache=True, stays_finite=True)
    _hints = Hints(axes={"covariate_coef": ("covariates",)})

    def __init__(
        self, pacf: Data, scale: Data, mean: Data = ZERO, *, covariate_coef: Data | None = None
    ) -> None:
        self.covariate_coef = as_covariate_coef(covariate_coef)
        self.pacf = as_coefficients("pacf", pacf)
        self.scale, self.mean = as_parameter("scale", scale), as_parameter("mean", mean)

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        return {
            "pacf": 0.0,
            "scale": moments.sd[..., 0],
            "mean": moments.level[..., 0],
            "covariate_coef": 0.0,
        }

    def effects(self, covariates: Float[Array, "*rows C"] | None) -> Scalar:
        """What the covariates add to the mean."""
        return with_regression(self, 0.0, self.covariate_coef, covariates)

    def __call__(self, x: Array, covariates: Array | None = None) -> Float[Array, "rows 2"]:
        require_scalar_steps(self, x)
        effects = self.effects(covariates)
        first, later = stationary_means(x - effects, self.pacf, self.mean)
        log_scales = jnp.log(self.scale) + log_relative_sds(self.pacf)
        log_scale = jnp.append(log_scales[: len(first)], jnp.full(len(later), log_scales[-1]))
        return jnp.stack([jnp.append(first, later) + effects, log_scale], 1)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> tuple[Array, Array, Array]:
        log_scales = jnp.log(self.scale) + log_relative_sds(self.pacf)
        errors = prefix - self.mean - self.effects(inputs.get("covariates"))
        return ring_of(errors, len(self.pacf)), levinson(self.pacf), log_scales

    def predict(self, cache: Cache, t: Row, **inputs: Array) -> tuple[Array, Cache]:
        (ring, coefs, log_scales), known = cache, jnp.minimum(t, len(self.pacf))
        loc = self.mean + matmul(ring_read(ring, t, first_lags(len(self.pacf))), coefs[known])
        return jnp.stack([loc + self.effects(inputs.get("covariates")), log_scales[known]]), cache

    def absorb(self, cache: Cache, t: Row, value: Array, **inputs: Array) -> Cache:
        error = value - self.mean - self.effects(inputs.get("covariates"))
        return ring_write(cache[0], t, error), *cache[1:]


class VAR(Lagged):
    """`intercept + sum_k coef[..., k, :, :] @ x[t-1-k]`.

    Maps `(rows, K)` values to `(rows, K)` outputs. Leading axes of the parameters are batch axes.

    Args:
        coef: `(..., p, K, K)`. Entry `[k, i, j]` is the effect of variable `j` on variable `i`.
        intercept: `(..., K)`, or one number for all.
        covariate_coef: `(..., K, C)`: `covariate_coef @ covariates[t]` is added to the intercept.
    """

    coef: Float[Array, "*batch lags size size"]
    intercept: Float[Array, "*batch size"] | float
    covariate_coef: Float[Array, "*batch size covariates"] | None = None

    arg_constraints: ClassVar = {
        "coef": constraints.independent(constraints.real, 3),
        "intercept": constraints.real_vector,
        "covariate_coef": constraints.independent(constraints.real, 2),
    }
    _hints = Hints(axes={"intercept": ("columns",), "covariate_coef": ("columns", "covariates")})

    def __init__(
        self, coef: Data, intercept: Data = ZERO, *, covariate_coef: Data | None = None
    ) -> None:
        self.coef = as_parameter("coef", coef)
        convert = as_parameter if is_number(intercept) else as_coefficients
        self.intercept = convert("intercept", intercept)
        shape, own = np.shape(self.coef), np.shape(self.intercept)
        if len(shape) < 3 or shape[-1] != shape[-2] or own[-1:] not in ((), (1,), shape[-1:]):
            raise ValueError(
                f"VAR needs `coef` of shape (..., lags, K, K) and `intercept` of shape (..., K), "
                f"but got {shape} and {own}. For one lag, use `coef[None]`."
            )
        self.covariate_coef = as_parameter("covariate_coef", covariate_coef)
        if covariate_coef is not None and np.shape(self.covariate_coef)[-2:-1] != shape[-1:]:
            raise ValueError(
                f"`covariate_coef` of VAR must have shape (..., {shape[-1]}, C), but has "
                f"{np.shape(self.covariate_coef)}."
            )

    def __call__(
        self, x: Array, covariates: Array | None = None, *, from_row: int = 0
    ) -> Float[Array, "rows size"]:
        if x.shape[1:] != self.coef.shape[-1:]:
            raise ValueError(
                f"This VAR reads steps of shape {self.coef.shape[-1:]}, but got {x.shape[1:]}. Use "
                "a head for vectors of that size, such as `MultivariateGaussian`."
            )
        covariates = None if covariates is None else covariates[from_row:]
        # With time as the last axis, each operation runs along a whole series.
        lags, size = self.coef.shape[:2]
        window = jnp.moveaxis(lagged(x, self._lags(), from_row), 0, -1)
        steps = window.shape[-1]
        regressors = jnp.vstack([window.reshape(lags * size, steps), jnp.ones(steps, x.dtype)])
        weights = jnp.column_stack(
            [*jnp.unstack(self.coef), jnp.broadcast_to(self.intercept, size)]
        )
        return self._with_regression(times_series(weights, regressors).T, covariates)

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        return {"coef": 0.0, "intercept": moments.level, "covariate_coef": 0.0}

    def start_error(self, before: int) -> float:
        return float(before < self.coef.shape[-3])

    def _lags(self) -> Sequence[int]:
        return first_lags(self.coef.shape[-3])

    def _from_lags(self, window: Array, covariates: Array | None = None, **_: Array) -> Array:
        with full_precision():
            mean = self.intercept + jnp.einsum("...kj,kij->...i", window, self.coef)
        return self._with_regression(mean, covariates)

    def _with_regression(self, mean: Array, covariates: Array | None) -> Array:
        coef = None if self.covariate_coef is None else self.covariate_coef.T
        return with_regression(self, mean, coef, covariates)
