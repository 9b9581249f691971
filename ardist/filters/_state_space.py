"""A linear Gaussian state-space model that is specified by its matrices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from types import MappingProxyType

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpyro.distributions import constraints

from .._data.containers import Data, as_flags
from .._data.labelled_parameters import as_parameter, with_axes
from .._util.arrays import default_float, is_concrete
from .._util.covariances import covariance
from .._util.hints import Hints
from .._util.moments import Moments, StartingValues
from .._util.parameters import ZERO, Default, is_number
from ..networks import Traits
from ..networks._linear import as_coefficients, regression
from ._covariances import is_stable, stationary_cov
from ._kalman import Dynamics, Model, Rows, Start
from ._linear import Component, LinearFilter

Matrix = Float[Array, "*batch rows columns"] | Callable[[Array], Array]
_REAL_MATRIX = constraints.independent(constraints.real, 2)
# Each argument's constraint and trailing axes. An axis runs over the states (S), the entries of a
# step (K) or the covariates (C).
_ARGUMENTS = MappingProxyType(
    {
        "transition": (_REAL_MATRIX, "SS"),
        "observation": (_REAL_MATRIX, "KS"),
        "state_cov": (covariance, "SS"),
        "observation_cov": (covariance, "KK"),
        "state_intercept": (constraints.real_vector, "S"),
        "intercept": (constraints.real_vector, "K"),
        "covariate_coef": (_REAL_MATRIX, "KC"),
        "initial_mean": (constraints.real_vector, "S"),
        "initial_cov": (covariance, "SS"),
    }
)


def _as_matrix(name: str, value: Data | Callable | None) -> Matrix | None:
    """Converts an argument to a matrix. A vector becomes one row, and a number stays a number."""
    if value is None or callable(value):
        return value
    return as_parameter(name, value) if is_number(value) else with_axes(name, value, 2)


def _as_vector(name: str, value: Data | None) -> Array | float | None:
    if value is None or is_number(value):
        return as_parameter(name, value)
    return as_coefficients(name, value)


def _multiplier(matrix: Array) -> Callable[[Array], Array]:
    """Returns the function that multiplies a state by `matrix`, along the state's first axis."""
    if matrix.size > 64:
        return lambda state: matrix @ state
    # For a small matrix this beats a call of `dot`, because XLA fuses it with its neighbours.
    return lambda state: (matrix.reshape(matrix.shape + (1,) * (state.ndim - 1)) * state).sum(1)


class StateSpace(LinearFilter):
    """A linear Gaussian state-space model with `S` hidden states and steps of size `K`.

        s[t] = state_intercept + transition @ s[t-1] + N(0, state_cov)
        x[t] = intercept + covariate_coef @ covariates[t] + observation @ s[t]
               + N(0, observation_cov)

    The Kalman filter integrates the states and any gaps out. With K = 1 the steps are scalars. A
    vector step may be partly observed, and the covariances may be singular. A number may stand for
    a 1 by 1 matrix, and a vector for a matrix of one row.

    Each of the first four arguments may instead be a function from row `t`'s covariates to the
    matrix. Use such functions for drifting regression coefficients or unevenly spaced times.

    `smooth` gives the component `"state"`. Leading axes of the arrays are batch axes.

    Args:
        transition: `(..., S, S)`: the matrix that advances the state.
        observation: `(..., K, S)`: the matrix that maps the state to a step.
        state_cov: `(..., S, S)`: the covariance of the state's noise.
        observation_cov: `(..., K, K)`: the covariance of the observation noise. By default 0.
        state_intercept: `(..., S)`, or one number for all the states.
        intercept: `(..., K)`, or one number for all the entries of a step.
        covariate_coef: `(..., K, C)`: the regression coefficients, for a distribution with
            covariates.
        initial_mean: `(..., S)`: the mean of `s[0]`. By default it is the stationary mean under row
            0's matrices.
        initial_cov: `(..., S, S)`: the covariance of `s[0]`. By default it is the stationary
            covariance under row 0's matrices.
        diffuse: `(S,)` booleans that mark the states about which nothing is known at first, such as
            a random walk. The distribution's prefix must be long enough to determine them. The
            stationary distribution of the other states is then computed from their block of the
            matrices.

    Examples:
        This AR(1) starts from its stationary variance, `0.75 / (1 - 0.5**2) = 1`.

        >>> from ardist import AutoregressiveDistribution, filters
        >>> f = filters.StateSpace(transition=0.5, observation=1.0, state_cov=0.75)
        >>> steps = AutoregressiveDistribution(f, f.head, 2).conditionals([4.0, 1.0])
        >>> print(steps.mean.round(2), steps.variance.round(2))
        [0. 2.] [1.   0.75]
    """

    transition: Matrix
    observation: Matrix
    state_cov: Matrix
    observation_cov: Matrix | None
    state_intercept: Float[Array, "*batch S"] | float
    intercept: Float[Array, "*batch K"] | float
    covariate_coef: Float[Array, "*batch K C"] | None
    initial_mean: Float[Array, "*batch S"] | float | None
    initial_cov: Float[Array, "*batch S S"] | None
    diffuse: tuple[bool, ...] | None = eqx.field(static=True)
    _drifts: bool = eqx.field(static=True, repr=False)

    def __init__(
        self,
        transition: Data | Callable[[Array], Array],
        observation: Data | Callable[[Array], Array],
        state_cov: Data | Callable[[Array], Array],
        observation_cov: Data | Callable[[Array], Array] | None = None,
        *,
        state_intercept: Data = ZERO,
        intercept: Data = ZERO,
        covariate_coef: Data | None = None,
        initial_mean: Data | None = None,
        initial_cov: Data | None = None,
        diffuse: Data | None = None,
    ) -> None:
        arguments = {
            "transition": transition,
            "observation": observation,
            "state_cov": state_cov,
            "observation_cov": observation_cov,
            "state_intercept": state_intercept,
            "intercept": intercept,
            "covariate_coef": covariate_coef,
            "initial_mean": initial_mean,
            "initial_cov": initial_cov,
        }
        for name, (_, axes) in _ARGUMENTS.items():
            convert: Callable = _as_matrix if len(axes) == 2 else _as_vector
            setattr(self, name, convert(name, arguments[name]))
        self._drifts = not isinstance(self.state_intercept, Default)
        self.diffuse = None
        if diffuse is not None:
            flags = as_flags("diffuse", diffuse)
            if not is_concrete(flags) or flags.ndim != 1:
                raise ValueError(f"`diffuse` must be concrete, of shape (S,), but got {flags}.")
            self.diffuse = tuple(flags.tolist())
        self._sizes({})  # This raises if the shapes disagree.

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        declared = {}
        for name, (constraint, _) in _ARGUMENTS.items():
            value = getattr(self, name)
            if callable(value):
                continue
            is_scalar_variance = constraint is covariance and getattr(value, "ndim", 0) == 0
            declared[name] = constraints.nonnegative if is_scalar_variance else constraint
        return declared

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        """Returns starts that rescale each covariance to the data, and keep its pattern.

        The meaning of the states is unknown, so no better guess is possible.
        """
        values: StartingValues = {"intercept": moments.level, "covariate_coef": 0.0}
        variance = (moments.change**2).mean(-1)
        shares = {"state_cov": (0.5, 1, 0.05), "observation_cov": (0.5, 0.05, 1)}
        for name, share in shares.items():
            cov = getattr(self, name)
            if cov is None or callable(cov):
                continue
            cov = np.asarray(cov)
            pattern = cov / cov.max() if cov.any() else 1.0
            matrix_axes = (None,) * min(cov.ndim, 2)
            values[name] = share[attempt] * variance[(..., *matrix_axes)] * pattern
        return values

    def _sizes(self, evaluated: dict[str, Array]) -> dict[str, int]:
        """Returns the sizes of the axes that the arrays determine, and raises if two disagree.

        `evaluated` holds one row's matrices, which take the place of the fields of the same names.
        """
        sizes = {} if self.diffuse is None else {"S": len(self.diffuse)}
        for name, (_, axes) in _ARGUMENTS.items():
            value = evaluated.get(name, getattr(self, name))
            if value is None or callable(value):
                continue
            if len(axes) == 1 and np.shape(value)[-1:] in ((), (1,)):  # One number fits any size.
                continue
            shape = np.shape(value)[-len(axes) :] or (1, 1)
            expected = tuple(sizes.setdefault(axis, size) for axis, size in zip(axes, shape))
            if shape != expected or (name in evaluated and np.ndim(value) != 2):
                raise ValueError(
                    f"`{name}` of StateSpace must end in the shape ({', '.join(axes)}) = "
                    f"{expected}, to match the other arguments, but has shape {np.shape(value)}."
                )
        return sizes

    @property
    def size(self) -> int | None:
        return self._sizes({}).get("K")

    @property
    def varies(self) -> bool:
        return any(map(callable, self._matrices))

    @property
    def traits(self) -> Traits:
        return replace(super().traits, stays_finite=False)

    @property
    def _hints(self) -> Hints:
        return Hints(
            reads_elapsed_time=self.varies,
            axes={"intercept": ("columns",), "covariate_coef": ("columns", "covariates")},
        )

    @property
    def _matrices(self) -> tuple[Matrix | None, ...]:
        return self.transition, self.observation, self.state_cov, self.observation_cov

    def _matrices_at(self, covariates: Array | None) -> list[Array]:
        """Returns one row's `transition`, `observation`, `state_cov` and `observation_cov`."""
        if self.varies and covariates is None:
            raise ValueError("A matrix of StateSpace is a function, so it needs `covariates=`.")
        matrices = {}
        for name, matrix in zip(_ARGUMENTS, self._matrices):
            if matrix is not None:
                value = matrix(covariates) if callable(matrix) else matrix  # type: ignore[arg-type]
                matrices[name] = jnp.atleast_2d(jnp.asarray(value, default_float()))
        step_size = self._sizes(matrices)["K"]
        matrices.setdefault("observation_cov", jnp.zeros((step_size, step_size)))
        return list(matrices.values())

    def model(self) -> Model:
        def dynamics_at(covariates: Array | None) -> Dynamics:
            transition, observation, state_cov, observation_cov = self._matrices_at(covariates)
            drift = jnp.broadcast_to(self.state_intercept, len(transition))
            return Dynamics(
                _multiplier(transition), drift, state_cov, _multiplier(observation), observation_cov
            )

        return dynamics_at

    def start(self, covariates: Array | None) -> Start:
        transition, _, state_cov, _ = self._matrices_at(covariates)
        num_states = len(transition)
        is_proper = ~np.array(self.diffuse or [False] * num_states)
        mean, cov = self.initial_mean, self.initial_cov
        is_valid = jnp.array(True)
        if is_proper.any() and (cov is None or (mean is None and self._drifts)):
            block = transition * np.outer(is_proper, is_proper)
            is_valid = is_stable(block)
            block = jnp.where(is_valid, block, 0)  # This keeps the gradient finite.
            if cov is None:
                cov = stationary_cov(block, state_cov * np.outer(is_proper, is_proper))
            if mean is None and self._drifts:
                mean = jnp.linalg.solve(
                    jnp.eye(num_states) - block, self.state_intercept * is_proper
                )
        mean = jnp.broadcast_to(0.0 if mean is None else mean, num_states)
        cov = jnp.broadcast_to(0.0 if cov is None else cov, (num_states, num_states))
        return Start(
            mean=mean * is_proper,
            cov=cov * np.outer(is_proper, is_proper),
            diffuse=jnp.eye(num_states)[:, ~is_proper],
            is_valid=is_valid,
        )

    def offset(self, covariates: Array | None) -> Array | float:
        if self.covariate_coef is None:
            return self.intercept
        return self.intercept + regression(self, jnp.atleast_2d(self.covariate_coef).T, covariates)

    def components(self, rows: Rows, num_rows: int) -> dict[str, Component]:
        transition, *_ = self._matrices_at(None if rows.covariates is None else rows.covariates[0])
        num_states = len(transition)
        loading = jnp.broadcast_to(jnp.eye(num_states), (num_rows, num_states, num_states))
        return {"state": Component(loading, is_vector=True)}
