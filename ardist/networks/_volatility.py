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
from ._interface import AbstractNetwork, Cache, Inputs, Network, Row, Traits, outputs_from_row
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
    """The base of `GARCH` and `EGARCH`. It handles the mean, and a subclass the variance."""

    _hints = Hints(axes={"covariate_coef": ("covariates",)})

    if TYPE_CHECKING:  # Each subclass declares these fields itself, in its arguments' order.

        @property
        def mean(self) -> Any: ...

        @property
        def covariate_coef(self) -> Array | None: ...

        @property
        def hold_back(self) -> int | None: ...

    @abc.abstractmethod
    def log_variances(self, errors: Float[Array, " rows"]) -> Float[Array, " rows"]:
        """Returns the log variance of each row, given the errors of the earlier rows."""

    @abc.abstractmethod
    def _state_after(self, errors: Float[Array, " rows"]) -> Cache:
        """Returns the state of the variance recursion after `errors`."""

    @abc.abstractmethod
    def _update_state(self, state: Cache, error: Float[Array, ""]) -> Cache:
        """Returns the state of the variance recursion after one more error."""

    @abc.abstractmethod
    def _next_log_variance(self, state: Cache) -> Float[Array, ""]:
        """Returns the log variance of the row that follows `state`."""

    @property
    def _inner(self) -> AbstractNetwork | None:
        """The network that gives the mean, or None if the mean is a constant."""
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
        hold_back = self.with_prefix(before).hold_back or 0
        variance_error = _SLOW_DECAY**before if self._inner.start_error(hold_back) > 0 else 0.0
        return max(self._inner.start_error(before), variance_error)

    def after_hold_back(self, recursion: Callable[[Array], Array], errors: Array) -> Array:
        """Runs `recursion` on the errors after `hold_back`. Earlier rows copy its first result."""
        num_skipped = min(self.hold_back or 0, len(errors) - 1)
        if not num_skipped:
            return recursion(errors)
        return jnp.pad(recursion(errors[num_skipped:]), (num_skipped, 0), mode="edge")

    def required_order(self, before: int, steps: int) -> tuple[int, ...] | None:
        return None if self._inner is None else self._inner.required_order(before, steps)

    def _mean_inputs(self, inputs: Inputs) -> Inputs:
        """Returns the mean network's inputs, without the covariates if `covariate_coef` is set."""
        if self.covariate_coef is None:
            return inputs
        return {name: array for name, array in inputs.items() if name != "covariates"}

    def _add_regression(self, mean: Array, inputs: Inputs) -> Array:
        if self._inner is not None and self.covariate_coef is None:
            return mean  # The mean network has read any covariates.
        return with_regression(self, mean, self.covariate_coef, inputs.get("covariates"))

    def means(self, x: Array, **inputs: Array) -> Float[Array, " rows"] | Scalar:
        """Returns the conditional mean of each row, or one number if the mean is constant."""
        if self._inner is None:
            return self._add_regression(self.mean, inputs)
        means = outputs_from_row(self._inner, x, 0, self._mean_inputs(inputs))
        if getattr(means, "shape", None) not in ((len(x),), (len(x), 1)):
            raise ValueError(
                f"The `mean` of {type(self).__name__} must give one number for each row, as `AR` "
                f"does, but gives the shape {jax.tree.map(jnp.shape, means)} for {len(x)} rows."
            )
        return self._add_regression(means.reshape(len(x)), inputs)

    def __call__(self, x: Array, **inputs: Array) -> Float[Array, "rows 2"]:
        require_scalar_steps(self, x)
        means = jnp.broadcast_to(self.means(x, **inputs), x.shape)
        log_variances = self.after_hold_back(self.log_variances, as_floats(x) - means)
        return jnp.stack([means, log_variances / 2], -1)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Cache:
        """Caches the variance's state, the mean network's cache, and the last predicted mean."""
        errors = as_floats(prefix) - (self.means(prefix, **inputs) if len(prefix) else 0)
        mean_cache = None
        if self._inner is not None:
            mean_cache = self._inner.prefill(prefix, rows, **self._mean_inputs(inputs))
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
        next_state = self._update_state(state, value - mean)
        if self.hold_back:
            next_state = jax.tree.map(partial(jnp.where, t >= self.hold_back), next_state, state)
        return next_state, mean_cache, mean

    def _shared_constraints(self) -> dict[str, constraints.Constraint]:
        """Returns the constraints of the parameters that every subclass has."""
        shared_constraints: dict[str, constraints.Constraint] = {
            "initial_variance": constraints.positive,
            "covariate_coef": constraints.real_vector,
        }
        if not callable(self.mean):
            shared_constraints["mean"] = constraints.real
        return shared_constraints


def _as_mean(mean: Data | Network) -> Scalar | Network:
    return mean if callable(mean) else as_parameter("mean", mean)


class GARCH(Volatility):
    """A GARCH or GJR-GARCH model, whose variance follows the earlier squared errors.

    With `error[t] = x[t] - mean[t]`:

        variance[t] = omega + sum_k alpha[k] * error[t-1-k]**2
                      + sum_k gamma[k] * min(error[t-1-k], 0)**2
                      + sum_k beta[k] * variance[t-1-k]

    The network maps `(rows,)` values to `(rows, 2)` outputs: the mean, and the log of the standard
    deviation. Use it with `heads.Gaussian()`, or for heavy tails with
    `heads.StudentT(df, standardized=True)`. The errors are squared, so in float32 an error above
    about 1e19 overflows.

    Leading axes of the parameters, written `...` below, are batch axes.

    Args:
        omega: The constant term of the variance, of shape `(...)`. It must be positive.
        alpha: The weights of the earlier squared errors, of shape `(..., p)`, none of them
            negative. A single number is one lag. For one lag in each of `N` series, pass the shape
            `(N, 1)`.
        beta: The weights of the earlier variances, of shape `(..., q)`, none of them negative. It
            may be empty, which gives an ARCH model.
        mean: A constant mean of shape `(...)`, or a network that gives the mean, such as `AR` or
            `ARMA`. If it is left out it is 0, and `fit` does not train it.
        initial_variance: The variance of the first row, of shape `(...)`. It also stands for all
            the variances and squared errors before that row. The default is the unconditional
            variance, never the sample's. That exists only if
            `sum(alpha) + sum(beta) + sum(gamma) / 2 < 1`.
        gamma: What is added to `alpha` after a negative error, of shape `(..., o)`, for a GJR
            model. It must be at least `-alpha`. Before the first row, it multiplies half of
            `initial_variance`.
        covariate_coef: The coefficient of each covariate, of shape `(..., C)`.
            `covariates[t] @ covariate_coef` is added to the mean. Without it, the covariates are
            passed to `mean` if that is a network.
        hold_back: How many initial rows the variance recursion skips, as in the `arch` package. By
            default it skips the rows of the prefix that only fill the lags of an `AR` mean.

    Examples:
        The variance starts at `0.1 / (1 - 0.2 - 0.7)`, jumps after the error of 2, and then decays.

        >>> from ardist import heads, networks
        >>> network = networks.GARCH(omega=0.1, alpha=0.2, beta=0.7)
        >>> d = ardist.AutoregressiveDistribution(network, heads.Gaussian(), 3)
        >>> variances = d.conditionals([2.0, 0.0, 0.0]).variance
        >>> print(np.array(variances, float).round(2))
        [1.   1.6  1.22]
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
        self.omega = as_parameter("omega", omega)
        self.mean = _as_mean(mean)
        self.alpha = as_coefficients("alpha", alpha)
        self.beta = as_coefficients("beta", beta)
        self.initial_variance = as_parameter("initial_variance", initial_variance)
        self.gamma = None if gamma is None else as_coefficients("gamma", gamma)
        self.covariate_coef = as_covariate_coef(covariate_coef)
        self.hold_back = None if hold_back is None else as_count("hold_back", hold_back, 0)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {
            "omega": constraints.positive,
            "alpha": _NONNEGATIVE,
            "beta": _NONNEGATIVE,
            "gamma": constraints.real_vector,
            **self._shared_constraints(),
        }

    @property
    def dependent_bounds(self) -> dict[str, DependentBound]:
        def above_minus_alpha(alpha: Array) -> constraints.Constraint:
            num_lags = self._gamma.shape[-1]  # `gamma` may have more lags than `alpha`.
            padded_alpha = jnp.pad(alpha, [(0, 0)] * (alpha.ndim - 1) + [(0, num_lags)])
            return constraints.greater_than(-padded_alpha[..., :num_lags])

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
                "`gamma` must be at least minus `alpha`, or the variance could be negative, but "
                f"got gamma={gamma} and alpha={alpha}."
            )
        persistence = alpha.sum(-1) + np.asarray(self.beta).sum(-1) + gamma.sum(-1) / 2
        if self.initial_variance is None and np.any(persistence >= 1):
            names = (
                "`alpha` and `beta`" if self.gamma is None else "`alpha`, `beta` and half `gamma`"
            )
            raise ValueError(
                f"{names} sum to {persistence.max():g} over their last axes, so GARCH has no "
                "unconditional variance. Keep the sum below 1, or pass `initial_variance=`."
            )

    @property
    def _gamma(self) -> Array:
        """`gamma`, or an empty array if the model has none."""
        return self.alpha[:0] if self.gamma is None else self.gamma

    @property
    def _presample_variance(self) -> Scalar:
        """`initial_variance`, or else the unconditional variance, which is NaN if there is none."""
        if self.initial_variance is not None:
            return self.initial_variance
        slack = 1 - self.alpha.sum() - self.beta.sum() - self._gamma.sum() / 2
        return self.omega / jnp.where(slack > 0, slack, jnp.nan)

    def variances(self, errors: Float[Array, " rows"]) -> Float[Array, " rows"]:
        """Returns the variance of each row, given the errors of the earlier rows."""
        presample_variance = self._presample_variance
        # The forcing is all of the variance except the terms in `beta`, which `recur` adds.
        forcing = convolve(errors**2, self.alpha, self.omega, presample_variance)
        if self.gamma is not None:
            negative_squares = jnp.minimum(errors, 0) ** 2
            forcing += convolve(negative_squares, self.gamma, fill=presample_variance / 2)
        if len(self.beta) > 1:  # `recur` assumes presample variances of 0, so add their terms here.
            presample_weights = jnp.cumsum(self.beta[::-1])[::-1][: len(forcing)]
            forcing = forcing.at[: len(presample_weights)].add(
                presample_variance * presample_weights
            )
        is_first_row = jnp.arange(len(forcing)) == 0
        return recur(jnp.where(is_first_row, presample_variance, forcing), self.beta)

    def log_variances(self, errors: Array) -> Array:
        # A variance that has overflowed becomes NaN, which is reported. An infinite one would pass
        # for a density of 0, which a Student-t head never has.
        variances = self.variances(errors)
        return jnp.log(variances) + jnp.where(variances == jnp.inf, jnp.nan, 0)

    def _state_after(self, errors: Array) -> Cache:
        """Returns the latest squared errors, squared negative errors and variances.

        Each array is latest first, and the variances begin with that of the next row.
        """
        variances = self.variances(jnp.append(errors, 0))
        errors = errors.astype(variances.dtype)
        return (
            recent(errors**2, len(self.alpha), self._presample_variance),
            recent(jnp.minimum(errors, 0) ** 2, len(self._gamma), self._presample_variance / 2),
            recent(variances, max(len(self.beta), 1), self._presample_variance),
        )

    def _update_state(self, state: Cache, error: Array) -> Cache:
        squares, negative_squares, variances = state
        squares = pushed(squares, error**2)
        negative_squares = pushed(negative_squares, jnp.minimum(error, 0) ** 2)
        shock_terms = (self.alpha * squares).sum() + (self._gamma * negative_squares).sum()
        beta_terms = (self.beta * variances[: len(self.beta)]).sum()
        return squares, negative_squares, pushed(variances, self.omega + shock_terms + beta_terms)

    def _next_log_variance(self, state: Cache) -> Array:
        _, _, variances = state
        return jnp.log(variances[0])


class EGARCH(Volatility):
    """Nelson's exponential GARCH, a model of the log variance, as in the `arch` package.

    With `h[t]` the log variance and `z[t] = (x[t] - mean[t]) / exp(h[t] / 2)`:

        h[t] = omega + sum_k alpha[k] * (|z[t-1-k]| - sqrt(2 / pi)) + sum_k gamma[k] * z[t-1-k]
               + sum_k beta[k] * h[t-1-k]

    The variance is positive whatever the signs of the parameters. The network maps `(rows,)` values
    to `(rows, 2)` outputs: the mean, and the log of the standard deviation. Use it with
    `heads.Gaussian()`, or for heavy tails with `heads.StudentT(df, standardized=True)`.

    Leading axes of the parameters, written `...` below, are batch axes.

    Args:
        omega: The constant term of the log variance, of shape `(...)`.
        alpha: The weights of the sizes of the earlier standardised errors, of shape `(..., p)`. A
            single number is one lag.
        gamma: The weights of the earlier standardised errors, of shape `(..., o)`. With a negative
            weight, a fall raises the variance more than a rise does. It may be empty.
        beta: The weights of the earlier log variances, of shape `(..., q)`. It may be empty.
        mean: A constant mean of shape `(...)`, or a network that gives the mean, such as `AR` or
            `ARMA`. If it is left out it is 0, and `fit` does not train it.
        initial_variance: The variance of the first row, of shape `(...)`. It also stands for the
            variances before that row, and the errors before that row add nothing. By default its
            log is `omega / (1 - sum(beta))`, which needs `sum(beta)` strictly between -1 and 1.
        covariate_coef: The coefficient of each covariate, of shape `(..., C)`.
            `covariates[t] @ covariate_coef` is added to the mean. Without it, the covariates are
            passed to `mean` if that is a network.
        hold_back: How many initial rows the variance recursion skips, as in the `arch` package. By
            default it skips the rows of the prefix that only fill the lags of an `AR` mean.

    Examples:
        The variance starts at 1. It is higher after a fall of 2 than after a rise of 2.

        >>> from ardist import heads, networks
        >>> network = networks.EGARCH(omega=0.0, alpha=0.2, beta=0.9, gamma=-0.1)
        >>> d = ardist.AutoregressiveDistribution(network, heads.Gaussian(), 2)
        >>> variances = d.conditionals([[-2.0, 0.0], [2.0, 0.0]]).variance
        >>> print(np.array(variances, float).round(2))
        [[1.   1.55]
         [1.   1.04]]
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
        *,  # Papers and libraries order `gamma` and `beta` differently, so both are named.
        gamma: Data,
        beta: Data,
        mean: Data | Network = ZERO,
        initial_variance: Data | None = None,
        covariate_coef: Data | None = None,
        hold_back: int | None = None,
    ) -> None:
        self.omega = as_parameter("omega", omega)
        self.mean = _as_mean(mean)
        self.alpha = as_coefficients("alpha", alpha)
        self.gamma = as_coefficients("gamma", gamma)
        self.beta = as_coefficients("beta", beta)
        self.covariate_coef = as_covariate_coef(covariate_coef)
        self.initial_variance = as_parameter("initial_variance", initial_variance)
        self.hold_back = None if hold_back is None else as_count("hold_back", hold_back, 0)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {
            "omega": constraints.real,
            "alpha": constraints.real_vector,
            "gamma": constraints.real_vector,
            "beta": constraints.real_vector,
            **self._shared_constraints(),
        }

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        beta = at_first_lag(self.beta, (0.95, 0.7, 0.2)[attempt])
        return super().starting_values(moments, attempt) | {
            "omega": np.log(moments.sd[..., 0] ** 2) * (1 - beta.sum()),
            "alpha": at_first_lag(self.alpha, 0.1),
            "beta": beta,
            "gamma": 0.0,
        }

    def __check_init__(self) -> None:
        if self.initial_variance is not None or not is_concrete(self.beta):
            return
        persistence = np.asarray(self.beta).sum(-1)
        if np.any(abs(persistence) >= 1):
            raise ValueError(
                f"`beta` sums to {persistence}, so EGARCH's log variance has no mean. Keep the sum "
                "between -1 and 1, or pass `initial_variance=`."
            )

    def _initial_state(self, dtype: np.dtype) -> Cache:
        """Returns the state before the first row.

        A state holds the latest values of `|z| - sqrt(2 / pi)`, of `z` and of `h`. Each array is
        latest first, and `h` begins with the log variance of the next row.
        """
        if self.initial_variance is None:
            slack = jnp.where(abs(self.beta.sum()) < 1, 1 - self.beta.sum(), jnp.nan)
            initial_h = self.omega / slack
        else:
            initial_h = jnp.log(self.initial_variance)
        dtype = jnp.result_type(dtype, initial_h, self.alpha)
        recent_h = jnp.full(max(len(self.beta), 1), initial_h, dtype)
        return jnp.zeros(len(self.alpha), dtype), jnp.zeros(len(self.gamma), dtype), recent_h

    def _run(self, errors: Array) -> tuple[Cache, Array]:
        """Returns the state after the last row, and the log variance of each row."""

        def step(state: Cache, error: Array) -> tuple[Cache, Array]:
            return self._update_state(state, error), self._next_log_variance(state)

        return loops.scan(step, self._initial_state(errors.dtype), errors)

    def log_variances(self, errors: Array) -> Array:
        _, log_variances = self._run(errors)
        return log_variances

    def _state_after(self, errors: Array) -> Cache:
        state, _ = self._run(errors)
        return state

    def _update_state(self, state: Cache, error: Array) -> Cache:
        magnitudes, recent_z, recent_h = state
        z = error * jnp.exp(-recent_h[0] / 2)
        magnitudes = pushed(magnitudes, jnp.abs(z) - math.sqrt(2 / math.pi))
        recent_z = pushed(recent_z, z)
        shock_terms = (self.alpha * magnitudes).sum() + (self.gamma * recent_z).sum()
        beta_terms = (self.beta * recent_h[: len(self.beta)]).sum()
        return magnitudes, recent_z, pushed(recent_h, self.omega + shock_terms + beta_terms)

    def _next_log_variance(self, state: Cache) -> Array:
        _, _, recent_h = state
        return recent_h[0]
