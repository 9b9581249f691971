"""GARCH-type models, whose conditional variance depends on the earlier errors."""

from __future__ import annotations

import abc
import copy
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpyro.distributions import constraints

from .._data.containers import Data
from .._data.labelled_parameters import as_parameter
from .._util import loops
from .._util.arrays import as_count, as_floats, is_concrete
from .._util.hints import Hints
from .._util.moments import Moments, StartingValues
from .._util.parameters import ZERO, DependentBound, Scalar
from ._adapter import as_network
from ._interface import AbstractNetwork, Cache, Inputs, Network, Row, Traits, rows_from
from ._lags import pushed, recent
from ._lfilter import convolve, recur
from ._linear import (
    as_coefficients,
    as_covariate_coef,
    at_first_lag,
    require_scalar_steps,
    with_regression,
)

_NONNEGATIVE = constraints.independent(constraints.nonnegative, 1)
_SLOW_DECAY = 0.95  # the assumed decay per step of a shock's effect on the sd


class Volatility(AbstractNetwork):
    """A conditional mean, and a conditional variance that a subclass computes from the errors."""

    _hints = Hints(axes={"covariate_coef": ("covariates",)})

    if TYPE_CHECKING:  # A subclass has these fields, in the order of its own arguments.

        @property
        def mean(self) -> Any: ...

        @property
        def covariate_coef(self) -> Array | None: ...

        @property
        def hold_back(self) -> int | None: ...

    @abc.abstractmethod
    def log_variances(self, errors: Float[Array, " rows"]) -> Float[Array, " rows"]: ...

    @abc.abstractmethod
    def _state_after(self, errors: Float[Array, " rows"]) -> Cache:
        """The state of the recursion after these errors."""

    @abc.abstractmethod
    def _update_state(self, state: Cache, error: Float[Array, ""]) -> Cache: ...

    @abc.abstractmethod
    def _next_log_variance(self, state: Cache) -> Float[Array, ""]: ...

    @property
    def _inner(self) -> AbstractNetwork | None:
        return as_network(self.mean) if callable(self.mean) else None

    @property
    def traits(self) -> Traits:
        mean_traits = Traits(has_cache=True) if self._inner is None else self._inner.traits
        return Traits(
            has_cache=mean_traits.has_cache,
            vocab_size=mean_traits.vocab_size,
            needs_float64=mean_traits.needs_float64,
        )

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        return {
            "mean": moments.level[..., 0],
            "initial_variance": moments.sd[..., 0] ** 2,
            "covariate_coef": 0.0,
        }

    def with_prefix(self, before: int) -> Self:
        """Sets `hold_back` to skip the prefix rows that lack lags, whose errors are not shocks."""
        if self.hold_back is not None or self._inner is None or not self._inner.traits.memory:
            return self
        network = copy.copy(self)
        object.__setattr__(network, "hold_back", min(self._inner.traits.memory, before))
        return network

    def start_error(self, before: int) -> float:
        if self._inner is None:
            return 0.0
        # An error caused by missing lags persists in the variance unless its row is held back.
        lingers = self._inner.start_error(self.with_prefix(before).hold_back or 0) > 0
        return max(self._inner.start_error(before), lingers * _SLOW_DECAY**before)

    def after_hold_back(self, recursion: Callable[[Array], Array], errors: Array) -> Array:
        """Runs `recursion` on the errors after `hold_back`. Earlier rows copy its first result."""
        if not (count := min(self.hold_back or 0, len(errors) - 1)):
            return recursion(errors)
        return jnp.pad(recursion(errors[count:]), (count, 0), mode="edge")

    def required_order(self, before: int, steps: int) -> tuple[int, ...] | None:
        return None if self._inner is None else self._inner.required_order(before, steps)

    def _mean_inputs(self, inputs: Inputs) -> Inputs:
        """The covariates go to `covariate_coef` if there is one, and otherwise to the mean."""
        return {k: v for k, v in inputs.items() if k != "covariates" or self.covariate_coef is None}

    def _add_regression(self, mean: Array, inputs: Inputs) -> Array:
        if self._inner is not None and self.covariate_coef is None:
            return mean
        return with_regression(self, mean, self.covariate_coef, inputs.get("covariates"))

    def means(self, x: Array, **inputs: Array) -> Float[Array, " rows"] | Scalar:
        if self._inner is None:
            return self._add_regression(self.mean, inputs)
        means = rows_from(self._inner, x, 0, self._mean_inputs(inputs))
        if getattr(means, "shape", None) not in ((len(x),), (len(x), 1)):
            raise ValueError(
                f"The `mean` of {type(self).__name__} must give one number for each row, as `AR` "
                f"does, but gives {jax.tree.map(jnp.shape, means)} for {len(x)} rows."
            )
        return self._add_regression(means.reshape(len(x)), inputs)

    def __call__(self, x: Array, **inputs: Array) -> Float[Array, "rows 2"]:
        require_scalar_steps(self, x)
        means = jnp.broadcast_to(self.means(x, **inputs), x.shape)
        log_variances = self.after_hold_back(self.log_variances, as_floats(x) - means)
        return jnp.stack([means, log_variances / 2], -1)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Cache:
        """The cache holds the variance's state, the mean's cache, and the last predicted mean."""
        errors = as_floats(prefix) - (self.means(prefix, **inputs) if len(prefix) else 0)
        mean_inputs = self._mean_inputs(inputs)
        mean_cache = (
            None if self._inner is None else self._inner.prefill(prefix, rows, **mean_inputs)
        )
        state = self._state_after(errors[self.hold_back :])
        return state, mean_cache, jnp.zeros_like(self._next_log_variance(state))

    def predict(self, cache: Cache, t: Row, **inputs: Array) -> tuple[Array, Cache]:
        state, mean_cache, last_mean = cache
        mean = self.mean
        if self._inner is not None:
            mean, mean_cache = self._inner.predict(mean_cache, t, **self._mean_inputs(inputs))
        mean = self._add_regression(jnp.reshape(mean, ()), inputs).astype(last_mean.dtype)
        return jnp.stack([mean, self._next_log_variance(state) / 2]), (state, mean_cache, mean)

    def absorb(self, cache: Cache, t: Row, value: Array, **inputs: Array) -> Cache:
        state, mean_cache, mean = cache
        if self._inner is not None:
            mean_cache = self._inner.absorb(mean_cache, t, value, **self._mean_inputs(inputs))
        updated = self._update_state(state, value - mean)
        if self.hold_back:
            updated = jax.tree.map(partial(jnp.where, t >= self.hold_back), updated, state)
        return updated, mean_cache, mean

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
            it, the covariates are passed to `mean` if that is a network.
        hold_back: How many initial rows the variance recursion skips, as in `arch`. By default
            these are the rows of the prefix that only fill the lags of an `AR` mean.
    """

    omega: Scalar
    alpha: Float[Array, "*batch p"]
    beta: Float[Array, "*batch q"]
    mean: Scalar | Network
    initial_variance: Scalar | None
    gamma: Float[Array, "*batch o"] | None = None
    covariate_coef: Float[Array, "*batch covariates"] | None = None
    hold_back: int | None = eqx.field(static=True, default=None)

    def __init__(
        self,
        omega: Data,
        alpha: Data,
        beta: Data,
        mean: Data | Network = ZERO,
        *,
        initial_variance: Data | None = None,
        gamma: Data | None = None,
        covariate_coef: Data | None = None,
        hold_back: int | None = None,
    ) -> None:
        self.omega, self.mean = as_parameter("omega", omega), _as_mean(mean)
        self.alpha, self.beta = as_coefficients("alpha", alpha), as_coefficients("beta", beta)
        self.initial_variance = as_parameter("initial_variance", initial_variance)
        self.gamma = None if gamma is None else as_coefficients("gamma", gamma)
        self.covariate_coef = as_covariate_coef(covariate_coef)
        self.hold_back = None if hold_back is None else as_count("hold_back", hold_back, 0)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return self._constraints(
            omega=constraints.positive,
            alpha=_NONNEGATIVE,
            beta=_NONNEGATIVE,
            gamma=constraints.real_vector,
        )

    @property
    def dependent_bounds(self) -> dict[str, DependentBound]:
        def above_minus_alpha(alpha: Array) -> constraints.Constraint:
            lags = self._gamma.shape[-1]  # which may be more than `alpha` has
            padded_alpha = jnp.pad(alpha, [(0, 0)] * (alpha.ndim - 1) + [(0, lags)])
            return constraints.greater_than(-padded_alpha[..., :lags])

        return {"gamma": ("alpha", above_minus_alpha)}

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        alpha, beta = ((0.05, 0.9), (0.15, 0.7), (0.3, 0.2))[attempt]
        return super().starting_values(moments, attempt) | {
            "omega": moments.sd[..., 0] ** 2 * (1 - alpha - (beta if self.beta.size else 0)),
            "alpha": alpha / max(self.alpha.shape[-1], 1),
            "beta": beta / max(self.beta.shape[-1], 1),
            "gamma": 0.01,
        }

    def __check_init__(self) -> None:
        if not is_concrete(self.alpha, self.beta, self.gamma):
            return
        alpha = np.asarray(self.alpha)
        gamma = np.zeros(0) if self.gamma is None else np.asarray(self.gamma)
        padded_alpha = np.pad(alpha, [(0, 0)] * (alpha.ndim - 1) + [(0, gamma.shape[-1])])
        if np.any(padded_alpha[..., : gamma.shape[-1]] + gamma < 0):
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
    def _presample_variance(self) -> Scalar:
        if self.initial_variance is not None:
            return self.initial_variance
        slack = 1 - self.alpha.sum() - self.beta.sum() - self._gamma.sum() / 2
        return self.omega / jnp.where(slack > 0, slack, jnp.nan)

    def variances(self, errors: Float[Array, " rows"]) -> Float[Array, " rows"]:
        """Each row's variance."""
        first, beta = self._presample_variance, self.beta
        forcing = convolve(errors**2, self.alpha, self.omega, first)
        if self.gamma is not None:
            forcing += convolve(jnp.minimum(errors, 0) ** 2, self.gamma, fill=first / 2)
        if len(beta) > 1:  # `recur` assumes presample variances of 0, so add their terms here.
            earlier = jnp.cumsum(beta[::-1])[::-1][: len(forcing)]
            forcing = forcing.at[: len(earlier)].add(first * earlier)
        return recur(jnp.where(jnp.arange(len(forcing)) == 0, first, forcing), beta)

    def log_variances(self, errors: Array) -> Array:
        # A square that overflows would pass for a density of 0, which a Student-t head never has.
        variances = self.variances(errors)
        return jnp.log(variances) + jnp.where(variances == jnp.inf, jnp.nan, 0)

    def _state_after(self, errors: Array) -> Cache:
        """Recent squared errors, squared negative errors and variances (the next row's first)."""
        variances = self.variances(jnp.append(errors, 0))
        errors = errors.astype(variances.dtype)
        return (
            recent(errors**2, len(self.alpha), self._presample_variance),
            recent(jnp.minimum(errors, 0) ** 2, len(self._gamma), self._presample_variance / 2),
            recent(variances, max(len(self.beta), 1), self._presample_variance),
        )

    def _update_state(self, state: Cache, error: Array) -> Cache:
        squares = pushed(state[0], error**2)
        negative_squares = pushed(state[1], jnp.minimum(error, 0) ** 2)
        shocks = (self.alpha * squares).sum() + (self._gamma * negative_squares).sum()
        carried = (self.beta * state[2][: len(self.beta)]).sum()
        return squares, negative_squares, pushed(state[2], self.omega + shocks + carried)

    def _next_log_variance(self, state: Cache) -> Array:
        return jnp.log(state[2][0])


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
            Earlier errors add nothing. By default, the log of this variance is
            `omega / (1 - sum(beta))`.
        covariate_coef: `(..., C)`, as in `GARCH`.
        hold_back: As in `GARCH`.
    """

    omega: Scalar
    alpha: Float[Array, "*batch p"]
    gamma: Float[Array, "*batch o"]
    beta: Float[Array, "*batch q"]
    mean: Scalar | Network
    initial_variance: Scalar | None
    covariate_coef: Float[Array, "*batch covariates"] | None
    hold_back: int | None = eqx.field(static=True)

    def __init__(
        self,
        omega: Data,
        alpha: Data,
        gamma: Data,
        beta: Data,
        mean: Data | Network = ZERO,
        *,
        initial_variance: Data | None = None,
        covariate_coef: Data | None = None,
        hold_back: int | None = None,
    ) -> None:
        self.omega, self.mean = as_parameter("omega", omega), _as_mean(mean)
        self.alpha, self.gamma = as_coefficients("alpha", alpha), as_coefficients("gamma", gamma)
        self.beta = as_coefficients("beta", beta)
        self.covariate_coef = as_covariate_coef(covariate_coef)
        self.initial_variance = as_parameter("initial_variance", initial_variance)
        self.hold_back = None if hold_back is None else as_count("hold_back", hold_back, 0)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        lags = dict.fromkeys(("alpha", "gamma", "beta"), constraints.real_vector)
        return self._constraints(omega=constraints.real, **lags)

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        beta = at_first_lag(self.beta, (0.95, 0.7, 0.2)[attempt])
        return super().starting_values(moments, attempt) | {
            "omega": np.log(moments.sd[..., 0] ** 2) * (1 - beta.sum()),
            "alpha": at_first_lag(self.alpha, 0.1),
            "beta": beta,
            "gamma": 0.0,
        }

    def __check_init__(self) -> None:
        needs_check = self.initial_variance is None and is_concrete(self.beta)
        if needs_check and np.any(abs(total := np.asarray(self.beta).sum(-1)) >= 1):
            raise ValueError(
                f"`beta` sums to {total}, so EGARCH's log variance has no mean. Keep the sum "
                "between -1 and 1, or pass `initial_variance=`."
            )

    def _initial_state(self, dtype: np.dtype) -> Cache:
        """The state holds the recent values of `|z| - sqrt(2 / pi)`, of `z`, and of `h`."""
        if self.initial_variance is None:
            first = self.omega / jnp.where(abs(self.beta.sum()) < 1, 1 - self.beta.sum(), jnp.nan)
        else:
            first = jnp.log(self.initial_variance)
        dtype = jnp.result_type(dtype, first, self.alpha)
        logs = jnp.full(max(len(self.beta), 1), first, dtype)
        return jnp.zeros(len(self.alpha), dtype), jnp.zeros(len(self.gamma), dtype), logs

    def _run(self, errors: Array) -> tuple[Cache, Array]:
        def step(state: Cache, error: Array) -> tuple[Cache, Array]:
            return self._update_state(state, error), self._next_log_variance(state)

        return loops.scan(step, self._initial_state(errors.dtype), errors)

    def log_variances(self, errors: Array) -> Array:
        return self._run(errors)[1]

    def _state_after(self, errors: Array) -> Cache:
        return self._run(errors)[0]

    def _update_state(self, state: Cache, error: Array) -> Cache:
        z = error * jnp.exp(-state[2][0] / 2)
        magnitudes = pushed(state[0], jnp.abs(z) - math.sqrt(2 / math.pi))
        recent_z = pushed(state[1], z)
        shocks = (self.alpha * magnitudes).sum() + (self.gamma * recent_z).sum()
        carried = (self.beta * state[2][: len(self.beta)]).sum()
        return magnitudes, recent_z, pushed(state[2], self.omega + shocks + carried)

    def _next_log_variance(self, state: Cache) -> Array:
        return state[2][0]
