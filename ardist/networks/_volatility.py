"""Conditional variances that follow the earlier errors."""

import abc
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpyro.distributions import constraints

from .._base.arrays import as_floats, is_concrete
from .._base.containers import Data
from .._base.parameters import Scalar, as_parameter
from ._adapter import as_network
from ._interface import AbstractNetwork, Cache, Inputs, Network, Row, Traits
from ._lags import pushed, recent
from ._lfilter import convolve, recur
from ._linear import as_coefficients, as_slopes, require_scalar_steps, with_regression

_NONNEGATIVE = constraints.independent(constraints.nonnegative, 1)


class Volatility(AbstractNetwork):
    """A mean, and a variance that a subclass works out from the errors."""

    if TYPE_CHECKING:  # A subclass has these fields, in the order of its own arguments.

        @property
        def mean(self) -> Any: ...

        @property
        def covariate_coef(self) -> Array | None: ...

    @abc.abstractmethod
    def log_variances(self, errors: Float[Array, " rows"]) -> Float[Array, " rows"]: ...

    @abc.abstractmethod
    def _memory(self, errors: Float[Array, " rows"]) -> Cache:
        """All that later rows need of these."""

    @abc.abstractmethod
    def _remember(self, memory: Cache, error: Float[Array, ""]) -> Cache: ...

    @abc.abstractmethod
    def _next_log_variance(self, memory: Cache) -> Float[Array, ""]: ...

    @property
    def _inner(self) -> AbstractNetwork | None:
        return as_network(self.mean) if callable(self.mean) else None

    @property
    def traits(self) -> Traits:
        own = Traits(has_cache=True) if self._inner is None else self._inner.traits
        return Traits(has_cache=own.has_cache, vocab_size=own.vocab_size)

    def required_order(self, before: int, steps: int) -> tuple[int, ...] | None:
        return None if self._inner is None else self._inner.required_order(before, steps)

    def _for_inner(self, inputs: Inputs) -> Inputs:
        """The covariates go to `covariate_coef` if there is one, and otherwise to the mean."""
        return {k: v for k, v in inputs.items() if k != "covariates" or self.covariate_coef is None}

    def _regressed(self, mean: Array, inputs: Inputs) -> Array:
        if self._inner is not None and self.covariate_coef is None:
            return mean
        return with_regression(self, mean, self.covariate_coef, inputs.get("covariates"))

    def means(self, x: Array, **inputs: Array) -> Float[Array, " rows"] | Scalar:
        if self._inner is None:
            return self._regressed(self.mean, inputs)
        means = self._inner(x, **self._for_inner(inputs))
        if getattr(means, "shape", None) not in ((len(x),), (len(x), 1)):
            raise ValueError(
                f"The `mean` of {type(self).__name__} must give one number for each row, as `AR` "
                f"does, but gives {jax.tree.map(jnp.shape, means)} for {len(x)} rows."
            )
        return self._regressed(means.reshape(len(x)), inputs)

    def __call__(self, x: Array, **inputs: Array) -> Float[Array, "rows 2"]:
        require_scalar_steps(self, x)
        means = jnp.broadcast_to(self.means(x, **inputs), x.shape)
        return jnp.stack([means, self.log_variances(as_floats(x) - means) / 2], -1)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Cache:
        """The variance's memory, the mean's cache, and the last mean."""
        errors = as_floats(prefix) - (self.means(prefix, **inputs) if len(prefix) else 0)
        own = self._for_inner(inputs)
        inner = None if self._inner is None else self._inner.prefill(prefix, rows, **own)
        memory = self._memory(errors)
        return memory, inner, jnp.zeros_like(self._next_log_variance(memory))

    def predict(self, cache: Cache, t: Row, **inputs: Array) -> tuple[Array, Cache]:
        memory, inner, last = cache
        mean = self.mean
        if self._inner is not None:
            mean, inner = self._inner.predict(inner, t, **self._for_inner(inputs))
        mean = self._regressed(jnp.reshape(mean, ()), inputs).astype(last.dtype)
        return jnp.stack([mean, self._next_log_variance(memory) / 2]), (memory, inner, mean)

    def absorb(self, cache: Cache, t: Row, value: Array, **inputs: Array) -> Cache:
        memory, inner, mean = cache
        if self._inner is not None:
            inner = self._inner.absorb(inner, t, value, **self._for_inner(inputs))
        return self._remember(memory, value - mean), inner, mean

    def _constraints(self, **own: constraints.Constraint) -> dict[str, constraints.Constraint]:
        shared = {
            "initial_variance": constraints.positive,
            "covariate_coef": constraints.real_vector,
        }
        return own | shared | ({} if callable(self.mean) else {"mean": constraints.real})


def _as_mean(mean: Data | Network) -> Scalar | Network:
    return mean if callable(mean) else as_parameter("mean", mean)


class GARCH(Volatility):
    """`variance[t] = omega + sum_k alpha[k] * error[t-1-k]**2 + sum_k beta[k] * variance[t-1-k]`.

    Maps `(rows,)` values to `(rows, 2)` outputs: the mean, and the log of the sd. An error is a
    value minus its mean. Leading axes of the parameters are batch axes.

    Args:
        omega: `(...)`, positive.
        alpha: `(..., p)`, not negative. For one lag in each of `N` series, that is `(N, 1)`.
        beta: `(..., q)`, not negative; may be empty.
        mean: `(...)`, or a network such as `AR` or `ARMA`.
        initial_variance: `(...)`: the first row's variance, which also stands for all earlier
            variances and squared errors. By default the unconditional variance, which exists
            only while `sum(alpha) + sum(beta) + sum(gamma) / 2 < 1`.
        gamma: `(..., o)`, for GJR: what is added to `alpha` when the error is negative. Before the
            first row, it multiplies half of `initial_variance`.
        covariate_coef: `(..., C)`: `covariates[t] @ covariate_coef` is added to the mean. Without
            it, a network that is the mean reads the covariates.
    """

    omega: Scalar
    alpha: Float[Array, "*batch p"]
    beta: Float[Array, "*batch q"]
    mean: Scalar | Network
    initial_variance: Scalar | None
    gamma: Float[Array, "*batch o"] | None = None
    covariate_coef: Float[Array, "*batch covariates"] | None = None

    def __init__(
        self,
        omega: Data,
        alpha: Data,
        beta: Data,
        mean: Data | Network = 0.0,
        *,
        initial_variance: Data | None = None,
        gamma: Data | None = None,
        covariate_coef: Data | None = None,
    ) -> None:
        self.omega, self.mean = as_parameter("omega", omega), _as_mean(mean)
        self.alpha, self.beta = as_coefficients("alpha", alpha), as_coefficients("beta", beta)
        self.initial_variance = as_parameter("initial_variance", initial_variance)
        self.gamma = None if gamma is None else as_coefficients("gamma", gamma)
        self.covariate_coef = as_slopes(covariate_coef)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return self._constraints(
            omega=constraints.positive,
            alpha=_NONNEGATIVE,
            beta=_NONNEGATIVE,
            gamma=constraints.real_vector,
        )

    def __check_init__(self) -> None:
        if not is_concrete(self.alpha, self.beta, self.gamma):
            return
        alpha, gamma = (
            np.asarray(self.alpha),
            np.zeros(0) if self.gamma is None else np.asarray(self.gamma),
        )
        own = np.pad(alpha, [(0, 0)] * (alpha.ndim - 1) + [(0, gamma.shape[-1])])
        if np.any(own[..., : gamma.shape[-1]] + gamma < 0):
            raise ValueError(
                f"`gamma` must be at least minus `alpha`, but got {gamma} and {alpha}."
            )
        total = alpha.sum(-1) + np.asarray(self.beta).sum(-1) + gamma.sum(-1) / 2
        if self.initial_variance is None and np.any(total >= 1):
            names = (
                "`alpha` and `beta`" if self.gamma is None else "`alpha`, `beta` and half `gamma`"
            )
            raise ValueError(
                f"{names} sum to {total.max():g} over their last axes, so GARCH has no "
                "unconditional variance. Keep the sum below 1, or pass `initial_variance=`."
            )

    @property
    def _gamma(self) -> Array:
        return self.alpha[:0] if self.gamma is None else self.gamma

    @property
    def _first(self) -> Scalar:
        if self.initial_variance is not None:
            return self.initial_variance
        slack = 1 - self.alpha.sum() - self.beta.sum() - self._gamma.sum() / 2
        return self.omega / jnp.where(slack > 0, slack, jnp.nan)

    def variances(self, errors: Float[Array, " rows"]) -> Float[Array, " rows"]:
        """Each row's variance."""
        first, beta = self._first, self.beta
        drive = convolve(errors**2, self.alpha, self.omega, first)
        if self.gamma is not None:
            drive += convolve(jnp.minimum(errors, 0) ** 2, self.gamma, fill=first / 2)
        if len(beta) > 1:  # `recur` takes the variances before the start for 0, so they are added
            earlier = jnp.cumsum(beta[::-1])[::-1][: len(drive)]
            drive = drive.at[: len(earlier)].add(first * earlier)
        return recur(jnp.where(jnp.arange(len(drive)) == 0, first, drive), beta)

    def log_variances(self, errors: Array) -> Array:
        return jnp.log(self.variances(errors))

    def _memory(self, errors: Array) -> Cache:
        """The recent squared errors, the negative ones', and the variances from the next row's."""
        variances = self.variances(jnp.append(errors, 0))
        errors = errors.astype(variances.dtype)
        return (
            recent(errors**2, len(self.alpha), self._first),
            recent(jnp.minimum(errors, 0) ** 2, len(self._gamma), self._first / 2),
            recent(variances, max(len(self.beta), 1), self._first),
        )

    def _remember(self, memory: Cache, error: Array) -> Cache:
        squares, falls = pushed(memory[0], error**2), pushed(memory[1], jnp.minimum(error, 0) ** 2)
        shocks = (self.alpha * squares).sum() + (self._gamma * falls).sum()
        carried = (self.beta * memory[2][: len(self.beta)]).sum()
        return squares, falls, pushed(memory[2], self.omega + shocks + carried)

    def _next_log_variance(self, memory: Cache) -> Array:
        return jnp.log(memory[2][0])


class EGARCH(Volatility):
    """Nelson's model of the log variance `h`, as in the `arch` package. With `z = error / sd`:

        h[t] = omega + sum_k alpha[k] * (|z[t-1-k]| - sqrt(2 / pi)) + sum_k gamma[k] * z[t-1-k]
               + sum_k beta[k] * h[t-1-k]

    Maps `(rows,)` values to `(rows, 2)` outputs: the mean, and the log of the sd. Leading axes of
    the parameters are batch axes.

    Args:
        omega: `(...)`.
        alpha: `(..., p)`.
        gamma: `(..., o)`; may be empty.
        beta: `(..., q)`; may be empty.
        mean: `(...)`, or a network such as `AR` or `ARMA`.
        initial_variance: `(...)`: the first row's variance, which also stands for the earlier ones.
            Earlier errors add nothing. By default its log is `omega / (1 - sum(beta))`.
        covariate_coef: `(..., C)`, as in `GARCH`.
    """

    omega: Scalar
    alpha: Float[Array, "*batch p"]
    gamma: Float[Array, "*batch o"]
    beta: Float[Array, "*batch q"]
    mean: Scalar | Network
    initial_variance: Scalar | None
    covariate_coef: Float[Array, "*batch covariates"] | None

    def __init__(
        self,
        omega: Data,
        alpha: Data,
        gamma: Data,
        beta: Data,
        mean: Data | Network = 0.0,
        *,
        initial_variance: Data | None = None,
        covariate_coef: Data | None = None,
    ) -> None:
        self.omega, self.mean = as_parameter("omega", omega), _as_mean(mean)
        self.alpha, self.gamma = as_coefficients("alpha", alpha), as_coefficients("gamma", gamma)
        self.beta, self.covariate_coef = as_coefficients("beta", beta), as_slopes(covariate_coef)
        self.initial_variance = as_parameter("initial_variance", initial_variance)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        lags = dict.fromkeys(("alpha", "gamma", "beta"), constraints.real_vector)
        return self._constraints(omega=constraints.real, **lags)

    def __check_init__(self) -> None:
        is_read = self.initial_variance is None and is_concrete(self.beta)
        if is_read and np.any(abs(total := np.asarray(self.beta).sum(-1)) >= 1):
            raise ValueError(
                f"`beta` sums to {total}, so EGARCH's log variance has no mean. Keep the sum "
                "between -1 and 1, or pass `initial_variance=`."
            )

    def _blank(self, dtype: np.dtype) -> Cache:
        """The recent sizes and signs of the standardised errors, and the log variances."""
        if self.initial_variance is None:
            first = self.omega / jnp.where(abs(self.beta.sum()) < 1, 1 - self.beta.sum(), jnp.nan)
        else:
            first = jnp.log(self.initial_variance)
        dtype = jnp.result_type(dtype, first, self.alpha)
        logs = jnp.full(max(len(self.beta), 1), first, dtype)
        return jnp.zeros(len(self.alpha), dtype), jnp.zeros(len(self.gamma), dtype), logs

    def _run(self, errors: Array) -> tuple[Cache, Array]:
        def step(memory: Cache, error: Array) -> tuple[Cache, Array]:
            return self._remember(memory, error), self._next_log_variance(memory)

        return jax.lax.scan(step, self._blank(errors.dtype), errors)

    def log_variances(self, errors: Array) -> Array:
        return self._run(errors)[1]

    def _memory(self, errors: Array) -> Cache:
        return self._run(errors)[0]

    def _remember(self, memory: Cache, error: Array) -> Cache:
        z = error * jnp.exp(-memory[2][0] / 2)
        sizes, signs = pushed(memory[0], jnp.abs(z) - math.sqrt(2 / math.pi)), pushed(memory[1], z)
        shocks = (self.alpha * sizes).sum() + (self.gamma * signs).sum()
        carried = (self.beta * memory[2][: len(self.beta)]).sum()
        return sizes, signs, pushed(memory[2], self.omega + shocks + carried)

    def _next_log_variance(self, memory: Cache) -> Array:
        return memory[2][0]
