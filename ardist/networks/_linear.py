"""Linear autoregressions."""

from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float
from numpyro.distributions import constraints

from .._arrays import as_count
from .._parameters import Parameterized, as_parameter
from ._lags import Lagged, delay, first_lags, lagged, ring_of, ring_read, ring_write, weighted_lags
from ._protocol import Row

# Up to here, calling LAPACK and a matrix product costs more than the arithmetic that they do.
_FEW_VARIABLES = 5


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
    _is_panel: bool = eqx.field(static=True, repr=False)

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
        self._is_panel = self.coef.ndim > 1

    def __call__(
        self, x: Array, covariates: Array | None = None, *, from_row: int = 0
    ) -> Float[Array, " rows"]:
        require_scalar_steps(self, x)
        covariates = None if covariates is None else covariates[from_row:]
        mean = weighted_lags(
            x, self.coef, self.intercept, self.lags, from_row, by_slices=self._is_panel
        )
        return self._with_covariates(mean, covariates)

    def _lags(self) -> Sequence[int]:
        return self.lags

    def _from_lags(self, window: Array, covariates: Array | None = None, **_: Any) -> Array:
        return self._with_covariates(self.intercept + window @ self.coef, covariates)

    def _with_covariates(self, mean: Array, covariates: Array | None) -> Array:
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


class StationaryAR(Parameterized):
    """The exact stationary AR(p): the first `p` rows follow the stationary distribution.

    Maps `(rows,)` values to `(rows, 2)` outputs: loc and log scale. Leading axes of the
    parameters are batch axes.

    Args:
        pacf: `(..., p)` partial autocorrelations, each strictly between -1 and 1.
        scale: `(...)`: the sd of the innovations.
        mean: `(...)`: the mean of the series.
    """

    pacf: Float[Array, "*batch lags"]
    scale: Float[Array, "*batch"] | float
    mean: Float[Array, "*batch"] | float

    arg_constraints: ClassVar = {
        "pacf": constraints.independent(constraints.open_interval(-1.0, 1.0), 1),
        "scale": constraints.positive,
        "mean": constraints.real,
    }

    def __init__(self, pacf: Any, scale: Any, mean: Any = 0.0) -> None:
        self.pacf = as_coefficients("pacf", pacf)
        self.scale, self.mean = as_parameter("scale", scale), as_parameter("mean", mean)

    def _by_history(self) -> tuple[Float[Array, "lags+1 lags"], Float[Array, " lags+1"]]:
        """The coefficients and the log scale after 0, 1, ..., p values (Durbin-Levinson)."""

        def add_lag(filters: tuple[Array, Array], partial: Array) -> Any:
            # Carrying the mirrored coefficients along saves a gather, and its slow gradient.
            coef, mirrored = filters
            return (coef - partial * mirrored, delay(mirrored - partial * coef, 1, partial)), coef

        zeros = jnp.zeros_like(self.pacf)
        (last, _), coefs = jax.lax.scan(add_lag, (zeros, delay(zeros, 1, -1)), self.pacf, unroll=8)
        return jnp.vstack([coefs, last]), jnp.log(self.scale) + self._log_widths()

    def _log_widths(self) -> Float[Array, " lags+1"]:
        """The log of the sd after 0, 1, ..., p values, in units of `scale`."""
        shrinkage = jnp.append(jnp.log((1 - self.pacf) * (1 + self.pacf)), 0) / 2
        return -jax.lax.cumsum(shrinkage, reverse=True)

    def _locs(self, x: Array, coefs: Array) -> tuple[Array, Array]:
        """Of the first `p` rows, and of the later ones."""
        early = min(len(self.pacf), len(x))
        lags = first_lags(len(self.pacf))
        first = self.mean + (lagged(x[:early] - self.mean, lags) * coefs[:early]).sum(1)
        # Lags of `x` itself are constants under NUTS, where those of `x - mean` would not be.
        intercept = self.mean * jnp.prod(1 - self.pacf)
        return first, weighted_lags(x, coefs[-1], intercept, lags, early)

    def __call__(self, x: Array) -> Float[Array, "rows 2"]:
        require_scalar_steps(self, x)
        coefs, log_scales = self._by_history()
        first, later = self._locs(x, coefs)
        log_scale = jnp.append(log_scales[: len(first)], jnp.full(len(later), log_scales[-1]))
        return jnp.stack([jnp.append(first, later), log_scale], 1)

    def _innovations(self, x: Array) -> Float[Array, " rows"]:
        """The errors, with those of the first rows narrowed to the sd of the later ones."""
        first, later = self._locs(x, self._by_history()[0])
        early = len(first)
        narrowed = (x[:early] - first) * jnp.exp(-self._log_widths()[:early])
        return jnp.append(narrowed, x[early:] - later)

    def _log_widening(self, first_row: Any, count: Any) -> Float[Array, ""]:
        """The log of that narrowing's factor, summed over some rows."""
        rows = np.arange(len(self.pacf) + 1)
        return self._log_widths().sum(where=(rows >= first_row) & (rows < first_row + count))

    def prefill(self, prefix: Array, rows: int) -> tuple[Array, Array, Array]:
        return ring_of(prefix - self.mean, len(self.pacf)), *self._by_history()

    def predict(self, cache: Any, t: Row) -> tuple[Array, Any]:
        (ring, coefs, log_scales), known = cache, jnp.minimum(t, len(self.pacf))
        loc = self.mean + ring_read(ring, t, first_lags(len(self.pacf))) @ coefs[known]
        return jnp.stack([loc, log_scales[known]]), cache

    def absorb(self, cache: Any, t: Row, value: Array) -> Any:
        return ring_write(cache[0], t, value - self.mean), *cache[1:]


def _substitute(factor: Float[Array, "size size"], rows: Float[Array, "size n"]) -> list[Array]:
    """The rows of `solve_triangular(factor, rows, lower=True)`."""
    solved: list[Array] = []
    for k, row in enumerate(rows):
        known = sum(factor[k, j] * earlier for j, earlier in enumerate(solved))
        solved.append((row - known) / factor[k, k])
    return solved


class VAR(Lagged, Parameterized):
    """`intercept + sum_k coef[..., k, :, :] @ x[t-1-k]`.

    Maps `(rows, K)` values to `(rows, K)` outputs. Leading axes of the parameters are batch axes.

    Args:
        coef: `(..., p, K, K)`. Entry `[k, i, j]` is the effect of variable `j` on variable `i`.
        intercept: `(..., K)`, or one number for all.
    """

    coef: Float[Array, "*batch lags size size"]
    intercept: Float[Array, "*batch size"] | float

    arg_constraints: ClassVar = {
        "coef": constraints.independent(constraints.real, 3),
        "intercept": constraints.real_vector,
    }

    def __init__(self, coef: Any, intercept: Any = 0.0) -> None:
        self.coef = as_parameter("coef", coef)
        is_number = type(intercept) in (int, float)
        self.intercept = (as_parameter if is_number else as_coefficients)("intercept", intercept)
        shape, own = np.shape(self.coef), np.shape(self.intercept)
        if len(shape) < 3 or shape[-1] != shape[-2] or own[-1:] not in ((), (1,), shape[-1:]):
            raise ValueError(
                f"VAR needs `coef` of shape (..., lags, K, K) and `intercept` of shape (..., K), "
                f"but got {shape} and {own}. For one lag, use `coef[None]`."
            )

    def __call__(self, x: Array, *, from_row: int = 0) -> Float[Array, "rows size"]:
        if x.shape[1:] != self.coef.shape[-1:]:
            raise ValueError(
                f"This VAR reads steps of shape {self.coef.shape[-1:]}, but got {x.shape[1:]}. Use "
                "a head for vectors of that size, such as `MultivariateGaussian`."
            )
        return self._from_lags(lagged(x, self._lags(), from_row))

    def _lags(self) -> Sequence[int]:
        return first_lags(len(self.coef))

    def _from_lags(self, window: Array, **_: Any) -> Array:
        return self.intercept + jnp.einsum("...kj,kij->...i", window, self.coef)

    def _normal_terms(
        self, x: Array, *, scale_tril: Array, from_row: int = 0
    ) -> Float[Array, " rows"]:
        """Whitens the coefficients once, in place of every row's error."""
        size, dtype = len(scale_tril), jnp.result_type(x, self.coef, scale_tril)
        coef, scale_tril = self.coef.astype(dtype), scale_tril.astype(dtype)
        centre = jax.lax.stop_gradient(x.mean(0))  # or data far from zero would lose digits
        by_lag = [(delay(x, lag)[from_row:] - centre).T for lag in (0, *self._lags())]
        data = jnp.vstack([*by_lag, jnp.ones(len(x) - from_row, x.dtype)])
        identity = jnp.eye(size, dtype=x.dtype)
        error_at_centre = (identity - coef.sum(0)) @ centre - self.intercept
        to_errors = jnp.hstack([identity, *-coef, error_at_centre[:, None]])
        squares: Any
        if size > _FEW_VARIABLES:
            squares = ((solve_triangular(scale_tril, to_errors, lower=True) @ data) ** 2).sum(0)
        else:
            squares = sum((row @ data) ** 2 for row in _substitute(scale_tril, to_errors))
        return -0.5 * squares - (jnp.log(scale_tril.diagonal()) + np.log(2 * np.pi) / 2).sum()
