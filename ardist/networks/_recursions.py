"""Linear recursions with state: moving-average errors, and conditional variances."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpyro.distributions import constraints

from .._arrays import as_floats, is_concrete
from .._parameters import Parameterized, as_parameter
from ._filters import convolve, recur
from ._linear import as_coefficients, require_scalar_steps
from ._protocol import Row

_NONNEGATIVE = constraints.independent(constraints.nonnegative, 1)


def _recent(x: Float[Array, " rows"], count: int, fill: Any = 0) -> Float[Array, " count"]:
    """The last `count` values, latest first."""
    return jnp.concatenate([x[::-1], jnp.full(count, fill, x.dtype)])[:count]


def _pushed(recent: Array, value: Array) -> Array:
    return jnp.concatenate([value[None].astype(recent.dtype), recent])[:-1]


class ARMA(Parameterized):
    """The mean `intercept + sum_k ar[k] * x[t-1-k] + sum_k ma[k] * error[t-1-k]`.

    Maps `(rows,)` values to `(rows,)` outputs. An error is a value minus its mean. Values and
    errors are zero before the first row. Leading axes of the parameters are batch axes.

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

    def __init__(self, ar: Any, ma: Any, intercept: Any = 0.0) -> None:
        self.ar, self.ma = as_coefficients("ar", ar), as_coefficients("ma", ma)
        self.intercept = as_parameter("intercept", intercept)

    def __call__(self, x: Array) -> Float[Array, " rows"]:
        require_scalar_steps(self, x)
        by_values = convolve(x, self.ar, self.intercept)
        return by_values + recur(convolve(x - by_values, self.ma), -self.ma)

    def _errors(self, x: Array) -> Float[Array, " rows"]:
        return recur(convolve(x, self.ar, self.intercept) - x, -self.ma)

    def prefill(self, prefix: Array, rows: int) -> tuple[Array, Array]:
        return _recent(prefix, len(self.ar)), _recent(prefix - self(prefix), len(self.ma))

    def predict(self, cache: tuple[Array, Array], t: Row) -> tuple[Array, Any]:
        return self.intercept + (self.ar * cache[0]).sum() + (self.ma * cache[1]).sum(), cache

    def absorb(self, cache: tuple[Array, Array], t: Row, value: Array) -> Any:
        return _pushed(cache[0], value), _pushed(cache[1], value - self.predict(cache, t)[0])


class GARCH(Parameterized):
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

    def __init__(
        self, omega: Any, alpha: Any, beta: Any, mean: Any = 0.0, *, initial_variance: Any = None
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

    @property
    def _first(self) -> Any:
        if self.initial_variance is not None:
            return self.initial_variance
        slack = 1 - self.alpha.sum() - self.beta.sum()
        return self.omega / jnp.where(slack > 0, slack, jnp.nan)

    def _variances(self, squares: Array) -> Array:
        first = self._first
        drive = convolve(squares, self.alpha, self.omega, first)
        if len(self.beta) > 1:
            earlier = jnp.cumsum(self.beta[::-1])[::-1][: len(drive)]
            drive = drive.at[: len(earlier)].add(first * earlier)
        return recur(jnp.where(jnp.arange(len(drive)) == 0, first, drive), self.beta)

    def _squares_and_variances(self, x: Array) -> tuple[Array, Array]:
        """What a density needs, without the log that a head would only undo."""
        squares = (x - self.mean) ** 2
        return squares, self._variances(squares)

    def _normal_terms(self, x: Array) -> Float[Array, " rows"]:
        squares, variances = self._squares_and_variances(x)
        return -0.5 * (squares / variances + jnp.log(variances) + np.log(2 * np.pi))

    def _outputs(self, variance: Array) -> Array:
        return jnp.stack([jnp.full_like(variance, self.mean), jnp.log(variance) / 2], -1)

    def __call__(self, x: Array) -> Float[Array, "rows 2"]:
        require_scalar_steps(self, x)
        return self._outputs(self._variances((as_floats(x) - self.mean) ** 2))

    def prefill(self, prefix: Array, rows: int) -> tuple[Array, Array]:
        """The recent squared errors, and the variances from the coming row's backwards."""
        squares = (as_floats(prefix) - self.mean) ** 2
        variances = self._variances(jnp.append(squares, 0))
        return (
            _recent(squares.astype(variances.dtype), len(self.alpha), self._first),
            _recent(variances, max(len(self.beta), 1), self._first),
        )

    def predict(self, cache: tuple[Array, Array], t: Row) -> tuple[Array, Any]:
        return self._outputs(cache[1][0]), cache

    def absorb(self, cache: tuple[Array, Array], t: Row, value: Array) -> Any:
        squares, variances = _pushed(cache[0], (value - self.mean) ** 2), cache[1]
        carried = (self.beta * variances[: len(self.beta)]).sum()
        return squares, _pushed(variances, self.omega + (self.alpha * squares).sum() + carried)
