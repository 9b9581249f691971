"""The linear autoregressions, and the helpers that all the statistical networks share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, TypeVar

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

_Mean = TypeVar("_Mean", bound=Scalar)


def as_coefficients(name: str, value: Data) -> Float[Array, "*batch lags"]:
    """Converts a parameter whose last axis lists the lags. A single number stands for one lag."""
    return with_axes(name, value, 1)


def as_covariate_coef(value: Data | None) -> Float[Array, "*batch covariates"] | None:
    return None if value is None else as_coefficients("covariate_coef", value)


def at_first_lag(coefficients: Float[Array, "*batch lags"], value: float) -> np.ndarray:
    """Returns `[value, 0, 0, ...]`, with one entry for each lag of `coefficients`."""
    return value * (np.arange(coefficients.shape[-1]) == 0)


def regression(
    network: AbstractNetwork, coef: Float[Array, "C ..."], covariates: Array | None
) -> Array:
    """Returns `covariates @ coef`. Raises if the covariates are missing or of the wrong size."""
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
    network: AbstractNetwork, mean: _Mean, coef: Array | None, covariates: Array | None
) -> _Mean | Array:
    """Returns `mean + covariates @ coef`, or `mean` if there are no covariates and no `coef`."""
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
    """A linear autoregression, with any set of lags and optional covariates.

    The network maps `(rows,)` values to `(rows,)` means:

        mean[t] = intercept + sum_k coef[k] * x[t - lags[k]] + covariates[t] @ covariate_coef

    Values before the first row count as zero, so put the first values of a series in the
    distribution's `prefix` to condition on them. A series that is far from zero is refused if the
    prefix is shorter than the largest lag. `StationaryAR` scores the first values too.

    Leading axes of the parameters, written `...` below, are batch axes.

    Args:
        coef: The coefficient of each lag, of shape `(..., p)`. A single number is one lag.
        intercept: The constant term, of shape `(...)`. If it is left out it is 0, and `fit` does
            not train it.
        lags: `p` distinct positive integers, by default 1, 2, ..., p. Lags that are not listed
            cost nothing, so `[1, 2, 24, 168]` is as fast as `[1, 2, 3, 4]`.
        covariate_coef: The coefficient of each covariate, of shape `(..., C)`, for a distribution
            with `covariates`.

    Examples:
        >>> from ardist import heads, networks
        >>> network = networks.AR([0.5], intercept=1.0)
        >>> d = ardist.AutoregressiveDistribution(network, heads.Gaussian(1.0), 3, prefix=[2.0])
        >>> d.conditionals([4.0, 0.0, 1.0]).mean.tolist()
        [2.0, 3.0, 1.0]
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
        num_lags = self.coef.shape[-1]
        if lags is None:
            lags = first_lags(num_lags)
        if np.shape(lags) != (num_lags,) or len(set(np.asarray(lags).tolist())) != num_lags:
            raise ValueError(
                f"`lags` must list {num_lags} distinct lags, one for each entry of the last axis "
                f"of `coef` {self.coef.shape}, but got {lags}."
            )
        if isinstance(lags, Array):
            lags = lags.tolist()  # Under `jit`, iterating over a JAX array would give tracers.
        self.lags = tuple(as_count("lags", lag) for lag in lags)
        # The methods see only one series, but `weighted_lags` has a faster form for a panel.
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
    """Runs the Durbin-Levinson recursion on partial autocorrelations.

    Row `k` of the result holds the coefficients that predict best from `k` values, so the last row
    holds those of the AR(p) process.
    """

    def add_lag(state: tuple[Array, Array], pacf_k: Array) -> tuple[tuple[Array, Array], Array]:
        # Carrying the reversed coefficients along saves a gather, whose gradient is slow.
        coef, reversed_coef = state
        next_coef = coef - pacf_k * reversed_coef
        next_reversed_coef = delay(reversed_coef - pacf_k * coef, 1, pacf_k)
        return (next_coef, next_reversed_coef), coef

    zeros = jnp.zeros_like(pacf)
    initial_state = zeros, delay(zeros, 1, -1)
    (final_coef, _), earlier_coefs = loops.scan(add_lag, initial_state, pacf, unroll=8)
    return jnp.vstack([earlier_coefs, final_coef])


def log_relative_sds(pacf: Float[Array, " lags"]) -> Float[Array, " lags+1"]:
    """Returns the log of the sd given 0, 1, ..., p values, in units of the innovations' sd."""
    log_shrinkage = jnp.append(jnp.log((1 - pacf) * (1 + pacf)), 0) / 2
    return -jax.lax.cumsum(log_shrinkage, reverse=True)


def stationary_means(x: Float[Array, " rows"], pacf: Array, mean: Scalar) -> tuple[Array, Array]:
    """Returns the conditional means of the first `p` rows, and those of the later rows."""
    num_early = min(len(pacf), len(x))
    lags = first_lags(len(pacf))
    coefs = levinson(pacf)
    early_means = mean + (lagged(x[:num_early] - mean, lags) * coefs[:num_early]).sum(1)
    # The mean goes into an intercept. That way the lags are those of the data, which the compiler
    # lays out once, and not those of `x - mean`, which change at every step of NUTS.
    later_means = weighted_lags(x, coefs[-1], mean * jnp.prod(1 - pacf), lags, num_early)
    return early_means, later_means


class StationaryAR(AbstractNetwork):
    """A stationary AR(p) process with its exact likelihood, which needs no prefix.

    The first `p` rows follow the stationary distribution. That matters for a short or a latent
    series. From then on, with `coef = filters.from_pacf(pacf)`:

        x[t] - mean = sum_k coef[k] * (x[t-1-k] - mean) + scale * noise[t]

    Any partial autocorrelations between -1 and 1 give a stationary process, so they are easy to put
    a prior on. The network maps `(rows,)` values to `(rows, 2)` outputs, a loc and a log scale, so
    use it with `heads.Gaussian()`.

    Leading axes of the parameters, written `...` below, are batch axes.

    Args:
        pacf: The partial autocorrelations, of shape `(..., p)`, each strictly between -1 and 1.
        scale: The standard deviation of the innovations, of shape `(...)`.
        mean: The mean of the series, of shape `(...)`. If it is left out it is 0, and `fit` does
            not train it.
        covariate_coef: The coefficient of each covariate, of shape `(..., C)`.
            `covariates[t] @ covariate_coef` is added to the mean of row `t`, which gives a
            regression with AR errors.

    Examples:
        The first value has the stationary standard deviation, `0.8 / sqrt(1 - 0.6**2)`.

        >>> from ardist import heads, networks
        >>> network = networks.StationaryAR([0.6], scale=0.8)
        >>> d = ardist.AutoregressiveDistribution(network, heads.Gaussian(), 3)
        >>> steps = d.conditionals([1.0, 2.0, 0.0])
        >>> print(np.array(steps.loc, float).round(2))
        [0.  0.6 1.2]
        >>> print(np.array(steps.scale, float).round(2))
        [1.  0.8 0.8]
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
        self.scale = as_parameter("scale", scale)
        self.mean = as_parameter("mean", mean)

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        return {
            "pacf": 0.0,
            "scale": moments.sd[..., 0],
            "mean": moments.level[..., 0],
            "covariate_coef": 0.0,
        }

    def effects(self, covariates: Float[Array, "*rows C"] | None) -> Scalar:
        """Returns what the covariates add to the mean, which is 0 if there are none."""
        return with_regression(self, 0.0, self.covariate_coef, covariates)

    def __call__(self, x: Array, covariates: Array | None = None) -> Float[Array, "rows 2"]:
        require_scalar_steps(self, x)
        effects = self.effects(covariates)
        early_means, later_means = stationary_means(x - effects, self.pacf, self.mean)
        log_scales = jnp.log(self.scale) + log_relative_sds(self.pacf)
        row_log_scales = jnp.append(
            log_scales[: len(early_means)], jnp.full(len(later_means), log_scales[-1])
        )
        return jnp.stack([jnp.append(early_means, later_means) + effects, row_log_scales], 1)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> tuple[Array, Array, Array]:
        """Caches the latest errors, and the coefficients and log scale for each number of lags."""
        log_scales = jnp.log(self.scale) + log_relative_sds(self.pacf)
        errors = prefix - self.mean - self.effects(inputs.get("covariates"))
        return ring_of(errors, len(self.pacf)), levinson(self.pacf), log_scales

    def predict(self, cache: Cache, t: Row, **inputs: Array) -> tuple[Array, Cache]:
        error_ring, coefs, log_scales = cache
        num_lags = jnp.minimum(t, len(self.pacf))
        recent_errors = ring_read(error_ring, t, first_lags(len(self.pacf)))
        loc = self.mean + matmul(recent_errors, coefs[num_lags])
        loc = loc + self.effects(inputs.get("covariates"))
        return jnp.stack([loc, log_scales[num_lags]]), cache

    def absorb(self, cache: Cache, t: Row, value: Array, **inputs: Array) -> Cache:
        error_ring, coefs, log_scales = cache
        error = value - self.mean - self.effects(inputs.get("covariates"))
        return ring_write(error_ring, t, error), coefs, log_scales


class VAR(Lagged):
    """A vector autoregression, for several series that drive each other.

    The network maps `(rows, K)` values to `(rows, K)` means:

        mean[t] = intercept + sum_k coef[k] @ x[t-1-k] + covariate_coef @ covariates[t]

    Use it with a head for vectors whose scale is fixed, such as
    `heads.MultivariateGaussian(K, scale_tril)`. Values before the first row count as zero, so put
    the first `p` values in the distribution's `prefix` to condition on them. A series that is far
    from zero is refused if the prefix is shorter than that.

    Leading axes of the parameters, written `...` below, are batch axes.

    Args:
        coef: A matrix for each lag, of shape `(..., p, K, K)`. Entry `[k, i, j]` is the effect of
            variable `j` on variable `i`, `k + 1` steps later.
        intercept: The constant term, of shape `(..., K)`, or one number for all the variables. If
            it is left out it is 0, and `fit` does not train it.
        covariate_coef: The effect of each covariate on each variable, of shape `(..., K, C)`.

    Examples:
        Each variable keeps half of its last value, and the second also follows the first.

        >>> from ardist import heads, networks
        >>> network = networks.VAR([[[0.5, 0.0], [1.0, 0.5]]])
        >>> head = heads.MultivariateGaussian(2, np.eye(2))
        >>> d = ardist.AutoregressiveDistribution(network, head, (2, 2))
        >>> d.conditionals([[2.0, 4.0], [0.0, 0.0]]).mean.tolist()
        [[0.0, 0.0], [1.0, 4.0]]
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
        if is_number(intercept):
            self.intercept = as_parameter("intercept", intercept)
        else:
            self.intercept = as_coefficients("intercept", intercept)
        coef_shape, intercept_shape = np.shape(self.coef), np.shape(self.intercept)
        has_square_matrices = len(coef_shape) >= 3 and coef_shape[-1] == coef_shape[-2]
        if not has_square_matrices or intercept_shape[-1:] not in ((), (1,), coef_shape[-1:]):
            raise ValueError(
                f"VAR needs `coef` of shape (..., lags, K, K) and `intercept` of shape (..., K), "
                f"but got {coef_shape} and {intercept_shape}. For one lag, use `coef[None]`."
            )
        self.covariate_coef = as_parameter("covariate_coef", covariate_coef)
        if covariate_coef is not None and np.shape(self.covariate_coef)[-2:-1] != coef_shape[-1:]:
            raise ValueError(
                f"`covariate_coef` of VAR must have shape (..., {coef_shape[-1]}, C), but has "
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
        num_lags, num_variables = self.coef.shape[:2]
        window = jnp.moveaxis(lagged(x, self._lags(), from_row), 0, -1)
        num_rows = window.shape[-1]
        lag_rows = window.reshape(num_lags * num_variables, num_rows)
        regressors = jnp.vstack([lag_rows, jnp.ones(num_rows, x.dtype)])
        weights = jnp.column_stack(
            [*jnp.unstack(self.coef), jnp.broadcast_to(self.intercept, num_variables)]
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
