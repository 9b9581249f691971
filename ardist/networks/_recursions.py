"""Linear recursions with state: moving-average errors, and conditional variances."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpyro.distributions import constraints

from .._base.arrays import as_floats, is_concrete
from .._base.containers import Data
from .._base.parameters import Scalar, as_parameter
from ._interface import AbstractNetwork, Cache, Row, Traits
from ._lfilter import convolve, recur
from ._linear import as_coefficients, require_scalar_steps

_NONNEGATIVE = constraints.independent(constraints.nonnegative, 1)


def _recent(x: Float[Array, " rows"], count: int, fill: Scalar = 0) -> Float[Array, " count"]:
    """The last `count` values, latest first."""
    return jnp.concatenate([x[::-1], jnp.full(count, fill, x.dtype)])[:count]


def _pushed(recent: Array, value: Array) -> Array:
    return jnp.concatenate([value[None].astype(recent.dtype), recent])[:-1]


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
    """

    ar: Float[Array, "*batch p"]
    ma: Float[Array, "*batch q"]
    intercept: Float[Array, "*batch"] | float

    arg_constraints: ClassVar = {
        "ar": constraints.real_vector,
        "ma": constraints.real_vector,
        "intercept": constraints.real,
    }
    traits = Traits(has_cache=True)

    def __init__(self, ar: Data, ma: Data, intercept: Data = 0.0) -> None:
        self.ar, self.ma = as_coefficients("ar", ar), as_coefficients("ma", ma)
        self.intercept = as_parameter("intercept", intercept)

    def __call__(self, x: Array) -> Float[Array, " rows"]:
        require_scalar_steps(self, x)
        by_values = convolve(x, self.ar, self.intercept)
        return by_values + recur(convolve(x - by_values, self.ma), -self.ma)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> tuple[Array, Array]:
        return _recent(prefix, len(self.ar)), _recent(prefix - self(prefix), len(self.ma))

    def predict(self, cache: tuple[Array, Array], t: Row, **inputs: Array) -> tuple[Array, Cache]:
        return self.intercept + (self.ar * cache[0]).sum() + (self.ma * cache[1]).sum(), cache

    def absorb(self, cache: tuple[Array, Array], t: Row, value: Array, **inputs: Array) -> Cache:
        return _pushed(cache[0], value), _pushed(cache[1], value - self.predict(cache, t)[0])


class GARCH(AbstractNetwork):
    """`variance[t] = omega + sum_k alpha[k] * error[t-1-k]**2 + sum_k beta[k] * variance[t-1-k]`.

    Maps `(rows,)` values to `(rows, 2)` outputs: `mean`, and the log of the sd. An error is a
    value minus `mean`. Leading axes of the parameters are batch axes.

    Args:
        omega: `(...)`, positive.
        alpha: `(..., p)`, not negative. For one lag in each of `N` series, that is `(N, 1)`.
        beta: `(..., q)`, not negative; may be empty.
        mean: `(...)`.
        initial_variance: `(...)`: the first row's variance, which also stands for all earlier
            variances and squared errors. By default the unconditional variance, which exists
            only while `sum(alpha) + sum(beta) < 1`.
    """

    omega: Float[Array, "*batch"] | float
    alpha: Float[Array, "*batch p"]
    beta: Float[Array, "*batch q"]
    mean: Float[Array, "*batch"] | float
    initial_variance: Float[Array, "*batch"] | float | None

    arg_constraints: ClassVar = {
        "omega": constraints.positive,
        "alpha": _NONNEGATIVE,
        "beta": _NONNEGATIVE,
        "mean": constraints.real,
        "initial_variance": constraints.positive,
    }
    traits = Traits(has_cache=True)

    def __init__(
        self,
        omega: Data,
        alpha: Data,
        beta: Data,
        mean: Data = 0.0,
        *,
        initial_variance: Data | None = None,
    ) -> None:
        self.omega, self.mean = as_parameter("omega", omega), as_parameter("mean", mean)
        self.alpha, self.beta = as_coefficients("alpha", alpha), as_coefficients("beta", beta)
        self.initial_variance = as_parameter("initial_variance", initial_variance)

    def __check_init__(self) -> None:
        if self.initial_variance is None and is_concrete(self.alpha, self.beta):
            total = np.asarray(self.alpha).sum(-1) + np.asarray(self.beta).sum(-1)
            if np.any(total >= 1):
                raise ValueError(
                    f"`alpha` and `beta` sum to {total.max():g} over their last axes, so GARCH has "
                    "no unconditional variance. Keep the sum below 1, or pass `initial_variance=`."
                )

    def _outputs(self, variance: Array) -> Array:
        return jnp.stack([jnp.full_like(variance, self.mean), jnp.log(variance) / 2], -1)

    def __call__(self, x: Array) -> Float[Array, "rows 2"]:
        require_scalar_steps(self, x)
        return self._outputs(garch_variances(self, (as_floats(x) - self.mean) ** 2))

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> tuple[Array, Array]:
        """The recent squared errors, and the variances from the coming row's backwards."""
        squares = (as_floats(prefix) - self.mean) ** 2
        variances = garch_variances(self, jnp.append(squares, 0))
        return (
            _recent(squares.astype(variances.dtype), len(self.alpha), _first_variance(self)),
            _recent(variances, max(len(self.beta), 1), _first_variance(self)),
        )

    def predict(self, cache: tuple[Array, Array], t: Row, **inputs: Array) -> tuple[Array, Cache]:
        return self._outputs(cache[1][0]), cache

    def absorb(self, cache: tuple[Array, Array], t: Row, value: Array, **inputs: Array) -> Cache:
        squares, variances = _pushed(cache[0], (value - self.mean) ** 2), cache[1]
        carried = (self.beta * variances[: len(self.beta)]).sum()
        return squares, _pushed(variances, self.omega + (self.alpha * squares).sum() + carried)


def _first_variance(network: GARCH) -> Scalar:
    if network.initial_variance is not None:
        return network.initial_variance
    slack = 1 - network.alpha.sum() - network.beta.sum()
    return network.omega / jnp.where(slack > 0, slack, jnp.nan)


def garch_variances(network: GARCH, squares: Float[Array, " rows"]) -> Float[Array, " rows"]:
    """Each row's variance, from the squared errors."""
    first, beta = _first_variance(network), network.beta
    drive = convolve(squares, network.alpha, network.omega, first)
    if len(beta) > 1:  # `recur` takes the variances before the start for 0, so they are added here
        earlier = jnp.cumsum(beta[::-1])[::-1][: len(drive)]
        drive = drive.at[: len(earlier)].add(first * earlier)
    return recur(jnp.where(jnp.arange(len(drive)) == 0, first, drive), beta)
