"""Any linear Gaussian state-space model."""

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
# Each argument's constraint and last axes: of the state, the step or the covariates.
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
    """A number or a vector is one row."""
    if value is None or callable(value):
        return value
    return as_parameter(name, value) if is_number(value) else with_axes(name, value, 2)


def _as_vector(name: str, value: Data | None) -> Array | float | None:
    if value is None or is_number(value):
        return as_parameter(name, value)
    return as_coefficients(name, value)


def _times(matrix: Array) -> Callable[[Array], Array]:
    if matrix.size > 64:
        return lambda state: matrix @ state
    # For a small matrix this beats a call of `dot`, because XLA fuses it with its neighbours.
    return lambda state: (matrix.reshape(matrix.shape + (1,) * (state.ndim - 1)) * state).sum(1)


class StateSpace(LinearFilter):
    """A linear Gaussian model of `S` hidden states and steps of size `K`.

        s[t] = state_intercept + transition @ s[t-1] + N(0, state_cov)
        x[t] = intercept + covariate_coef @ covariates[t] + observation @ s[t]
               + N(0, observation_cov)

    K = 1 gives scalar steps. Vector steps may be partly observed, and covariances may be singular.
    Each of the first four arguments may be a function of row `t`'s covariates. `smooth` gives
    `"state"`. Leading axes of the arrays are batch axes.

    Args:
        transition: `(..., S, S)`.
        observation: `(..., K, S)`.
        state_cov: `(..., S, S)`.
        observation_cov: `(..., K, K)`; by default 0.
        state_intercept: `(..., S)`, or one number for all.
        intercept: `(..., K)`, or one number for all.
        covariate_coef: `(..., K, C)`.
        initial_mean: `(..., S)`: of `s[0]`. By default the stationary one, under row 0's matrices.
        initial_cov: `(..., S, S)`: likewise.
        diffuse: `(S,)` booleans: the states of which nothing is known at first. The prefix must
            fix them. The others' stationary distribution is that of their own block of the
            matrices.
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
        given = transition, observation, state_cov, observation_cov, state_intercept, intercept
        for name, value in zip(_ARGUMENTS, (*given, covariate_coef, initial_mean, initial_cov)):
            convert: Callable = _as_matrix if len(_ARGUMENTS[name][1]) == 2 else _as_vector
            setattr(self, name, convert(name, value))
        self._drifts = not isinstance(self.state_intercept, Default)
        self.diffuse = None
        if diffuse is not None:
            if not is_concrete(flags := as_flags("diffuse", diffuse)) or flags.ndim != 1:
                raise ValueError(f"`diffuse` must be concrete, of shape (S,), but got {flags}.")
            self.diffuse = tuple(flags.tolist())
        self._sizes({})

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        def of(name: str, constraint: constraints.Constraint) -> constraints.Constraint:
            if constraint is covariance and getattr(getattr(self, name), "ndim", 0) == 0:
                return constraints.nonnegative
            return constraint

        own = {name: of(name, constraint) for name, (constraint, _) in _ARGUMENTS.items()}
        return {name: kind for name, kind in own.items() if not callable(getattr(self, name))}

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        """Nothing is known of the states, so each covariance is only rescaled."""
        values: StartingValues = {"intercept": moments.level, "covariate_coef": 0.0}
        variance = (moments.change**2).mean(-1)
        shares = {"state_cov": (0.5, 1, 0.05), "observation_cov": (0.5, 0.05, 1)}
        for name, share in shares.items():
            if (cov := getattr(self, name)) is None or callable(cov):
                continue
            cov = np.asarray(cov)
            pattern = cov / cov.max() if cov.any() else 1.0
            values[name] = share[attempt] * variance[(..., *[None] * min(cov.ndim, 2))] * pattern
        return values

    def _sizes(self, evaluated: dict[str, Array]) -> dict[str, int]:
        """S and K, as far as the arrays tell them. Raises if those disagree."""
        sizes = {} if self.diffuse is None else {"S": len(self.diffuse)}
        for name, (_, axes) in _ARGUMENTS.items():
            value = evaluated.get(name, getattr(self, name))
            if (
                value is None
                or callable(value)
                or (len(axes) == 1 and np.shape(value)[-1:] in ((), (1,)))
            ):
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

    def _at(self, covariates: Array | None) -> list[Array]:
        """The four matrices of one row."""
        if self.varies and covariates is None:
            raise ValueError("A matrix of StateSpace is a function, so it needs `covariates=`.")
        found = {}
        for name, matrix in zip(_ARGUMENTS, self._matrices):
            if matrix is not None:
                value = matrix(covariates) if callable(matrix) else matrix  # type: ignore[arg-type]
                found[name] = jnp.atleast_2d(jnp.asarray(value, default_float()))
        size = self._sizes(found)["K"]
        return [*found.values(), jnp.zeros((size, size))][:4]

    def model(self) -> Model:
        def of_row(covariates: Array | None) -> Dynamics:
            transition, observation, state_cov, observation_cov = self._at(covariates)
            drift = jnp.broadcast_to(self.state_intercept, len(transition))
            return Dynamics(
                _times(transition), drift, state_cov, _times(observation), observation_cov
            )

        return of_row

    def start(self, covariates: Array | None) -> Start:
        transition, _, state_cov, _ = self._at(covariates)
        size = len(transition)
        known = ~np.array(self.diffuse or [False] * size)
        mean, cov, is_valid = self.initial_mean, self.initial_cov, jnp.array(True)
        if known.any() and (cov is None or (mean is None and self._drifts)):
            block = transition * np.outer(known, known)
            is_valid = is_stable(block)
            block = jnp.where(is_valid, block, 0)  # which keeps the gradient finite
            if cov is None:
                cov = stationary_cov(block, state_cov * np.outer(known, known))
            if mean is None and self._drifts:
                mean = jnp.linalg.solve(jnp.eye(size) - block, self.state_intercept * known)
        mean = jnp.broadcast_to(0.0 if mean is None else mean, size)
        cov = jnp.broadcast_to(0.0 if cov is None else cov, (size, size))
        return Start(mean * known, cov * np.outer(known, known), jnp.eye(size)[:, ~known], is_valid)

    def offset(self, covariates: Array | None) -> Array | float:
        if self.covariate_coef is None:
            return self.intercept
        return self.intercept + regression(self, jnp.atleast_2d(self.covariate_coef).T, covariates)

    def components(self, rows: Rows, count: int) -> dict[str, Component]:
        size = len(self._at(None if rows.covariates is None else rows.covariates[0])[0])
        return {"state": (jnp.broadcast_to(jnp.eye(size), (count, size, size)), 0.0, True)}
