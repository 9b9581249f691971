"""Structural time series: a trend, a season, and the sum of any such parts (Harvey, 1989)."""

import math
import numbers
from dataclasses import replace
from itertools import accumulate
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float
from numpyro.distributions import constraints

from .._base.arrays import as_count, per_row
from .._base.containers import Data
from .._base.parameters import Scalar, as_parameter
from ..networks import Traits
from ..networks._adapter import as_network
from ..networks._linear import as_slopes, regression
from ._kalman import Dynamics, Model, Rows, Start, loadings
from ._linear import LinearFilter, Part
from ._polynomials import companion


def _unknown(size: int) -> Start:
    return Start(jnp.zeros(size), jnp.zeros((size, size)), jnp.eye(size))


class Trend(LinearFilter):
    """`level[t] = level[t-1] + slope[t-1] + noise`, and `slope[t] = damping * slope[t-1] + noise`.

    Both start unknown, so it takes one value of the prefix, or two with a slope. `smooth` gives
    `"level"` and any `"slope"`. Leading axes of the parameters are batch axes.

    Args:
        level: `(...)`: the sd of the level's noise.
        slope: `(...)`: the sd of the slope's noise. With None there is no slope, and with 0 it is
            constant.
        damping: `(...)`, from 0 to 1.
    """

    level: Scalar
    slope: Scalar | None
    damping: Scalar

    arg_constraints: ClassVar = {
        "level": constraints.nonnegative,
        "slope": constraints.nonnegative,
        "damping": constraints.unit_interval,
    }

    def __init__(self, level: Data, slope: Data | None = None, *, damping: Data = 1.0) -> None:
        self.level, self.slope = as_parameter("level", level), as_parameter("slope", slope)
        self.damping = as_parameter("damping", damping)
        if slope is None and not (isinstance(self.damping, float) and self.damping == 1):
            raise ValueError(
                f"`damping` is {damping}, but there is no slope to damp. Pass `slope`."
            )

    def model(self) -> Model:
        def advance(state: Array) -> Array:
            if self.slope is None:
                return state
            return jnp.stack([state[0] + state[1], self.damping * state[1]])

        sds = jnp.array([self.level] if self.slope is None else [self.level, self.slope])
        drift, noise = jnp.zeros(len(sds)), jnp.diag(sds**2)
        dynamics = Dynamics(advance, drift, noise, lambda state: state[:1], jnp.zeros((1, 1)))
        return lambda covariates: dynamics

    def start(self, covariates: Array | None) -> Start:
        return _unknown(1 if self.slope is None else 2)

    def hidden(self, rows: Rows, count: int) -> dict[str, Part]:
        size = len(self.start(None).mean)
        picks = jnp.broadcast_to(jnp.eye(size)[:, None, None], (size, count, 1, size))
        return {name: (pick, 0.0, False) for name, pick in zip(("level", "slope"), picks)}


class Seasonal(LinearFilter):
    """Seasons that sum to noise over any one period, or Fourier pairs that each drift.

    They start unknown, so it takes `period - 1` values of the prefix, or `2 * harmonics`. A row
    costs the square of that number: for a long period, such as 168 hours, use `harmonics`.
    `smooth` gives `"season"`. Leading axes of `scale` are batch axes.

    Args:
        period: The steps in a cycle. With `harmonics` it may be a fraction, such as 52.18 weeks.
        scale: `(...)`: the sd of the noise, for each Fourier term if there are any. With 0 the
            pattern is fixed.
        harmonics: How many Fourier pairs, up to half of `period`.
    """

    scale: Scalar
    period: float = eqx.field(static=True)
    harmonics: int | None = eqx.field(static=True)

    arg_constraints: ClassVar = {"scale": constraints.nonnegative}

    def __init__(self, period: float, scale: Data, *, harmonics: int | None = None) -> None:
        if not isinstance(period, numbers.Real):
            raise TypeError(f"`period` must be a concrete number, but got {period!r:.80}.")
        if not 2 <= period < math.inf:
            raise ValueError(f"`period` must be at least 2, but got {period}.")
        self.period, self.scale = float(period), as_parameter("scale", scale)
        self.harmonics = None if harmonics is None else as_count("harmonics", harmonics)
        if harmonics is None and period % 1:
            raise ValueError(f"`period` {period} is no whole number, so it needs `harmonics`.")
        if harmonics is not None and harmonics > period / 2:
            raise ValueError(
                f"`harmonics` must be at most {period // 2:g}, half of `period`: got {harmonics}."
            )

    @property
    def lag_states(self) -> int:
        if self.harmonics is None:
            return int(self.period) - 1
        return 2 * self.harmonics - (2 * self.harmonics == self.period)  # whose sine is always 0

    def model(self) -> Model:
        size, pairs, none = self.lag_states, self.harmonics, jnp.zeros((1, 1))
        if pairs is None:
            noise = jnp.zeros((size, size)).at[0, 0].set(self.scale**2)
            dynamics = Dynamics(
                companion(-jnp.ones(size)), jnp.zeros(size), noise, lambda s: s[:1], none
            )
            return lambda covariates: dynamics
        # The state is all the cosine terms, and then the sine terms.
        angles = 2 * np.pi / self.period * np.arange(1, pairs + 1)
        cos, sin = (
            jnp.asarray(a[:size])
            for a in (np.tile(np.cos(angles), 2), np.r_[np.sin(angles), -np.sin(angles)])
        )

        def rotate(state: Array) -> Array:
            absent = jnp.zeros_like(state[: 2 * pairs - size])
            partners = jnp.concatenate([state[pairs:], absent, state[:pairs]])[:size]
            return per_row(cos, state) * state + per_row(sin, state) * partners

        def add_up(state: Array) -> Array:
            return state[:pairs].sum(0, keepdims=True)

        dynamics = Dynamics(rotate, jnp.zeros(size), self.scale**2 * jnp.eye(size), add_up, none)
        return lambda covariates: dynamics

    def start(self, covariates: Array | None) -> Start:
        return _unknown(self.lag_states)

    def hidden(self, rows: Rows, count: int) -> dict[str, Part]:
        return {"season": (loadings(self.model(), rows, count), 0.0, False)}


class Structural(LinearFilter):
    """The sum of named parts, a regression and white noise.

    The prefix must be as long as the parts' own, added up. `smooth` gives each part's share of the
    sum, under its name. Leading axes of the parameters are batch axes.

    Args:
        noise: `(...)`: the sd of the white noise.
        covariate_coef: `(..., C)`, for a distribution with covariates.
        **parts: Each a `Trend`, `Seasonal`, `SARIMA` or `StateSpace`.
    """

    noise: Scalar
    covariate_coef: Float[Array, "*batch covariates"] | None
    parts: dict[str, LinearFilter]

    arg_constraints: ClassVar = {
        "noise": constraints.nonnegative,
        "covariate_coef": constraints.real_vector,
    }

    def __init__(
        self, noise: Data, *, covariate_coef: Data | None = None, **parts: LinearFilter
    ) -> None:
        if not parts:
            raise ValueError("Structural needs a part, as in `level=filters.Trend(0.1)`: got none.")
        for name, part in parts.items():
            if not isinstance(as_network(part), LinearFilter):
                raise TypeError(
                    f"The part `{name}` must be a Trend, Seasonal, SARIMA or StateSpace, but got "
                    f"{part!r:.80}."
                )
        if len({part.size for part in parts.values()} - {None}) > 1:
            sizes = {name: part.size for name, part in parts.items()}
            raise ValueError(f"The parts must have steps of one size, but have {sizes}.")
        self.noise, self.covariate_coef = as_parameter("noise", noise), as_slopes(covariate_coef)
        self.parts = dict(sorted(parts.items()))  # as JAX will keep them

    @property
    def size(self) -> int | None:
        return next((part.size for part in self.parts.values() if part.size is not None), None)

    @property
    def lag_states(self) -> int:
        return sum(part.lag_states for part in self.parts.values())

    @property
    def traits(self) -> Traits:
        stays_finite = all(part.traits.stays_finite for part in self.parts.values())
        return replace(super().traits, stays_finite=stays_finite)

    def model(self) -> Model:
        models = [part.model() for part in self.parts.values()]

        def of_row(covariates: Array | None) -> Dynamics:
            parts = [model(covariates) for model in models]
            ends = list(accumulate(len(part.drift) for part in parts))

            def pieces(state: Array) -> zip:
                return zip(parts, jnp.split(state, ends[:-1]))

            noise = self.noise**2 * jnp.eye(len(parts[0].observation_cov))
            return Dynamics(
                lambda state: jnp.concatenate([part.advance(own) for part, own in pieces(state)]),
                jnp.concatenate([part.drift for part in parts]),
                block_diag(*(part.state_cov for part in parts)),
                lambda state: sum(
                    (part.observe(own) for part, own in pieces(state)), jnp.zeros(())
                ),
                sum((part.observation_cov for part in parts), noise),
            )

        if self.varies:
            return of_row
        dynamics = of_row(None)
        return lambda covariates: dynamics

    @property
    def varies(self) -> bool:
        return any(part.varies for part in self.parts.values())

    def start(self, covariates: Array | None) -> Start:
        means, covs, diffuse, valid = zip(*(part.start(covariates) for part in self.parts.values()))
        is_valid = jnp.array(valid).all()
        return Start(jnp.concatenate(means), block_diag(*covs), block_diag(*diffuse), is_valid)

    def offset(self, covariates: Array | None) -> Array | float:
        total = sum(part.offset(covariates) for part in self.parts.values())
        if self.covariate_coef is None:
            return total
        return total + regression(self, self.covariate_coef, covariates)[..., None]

    def hidden(self, rows: Rows, count: int) -> dict[str, Part]:
        own = [loadings(part.model(), rows, count) for part in self.parts.values()]
        return {
            name: (
                jnp.concatenate([each * (j == i) for j, each in enumerate(own)], -1),
                part.offset(rows.covariates),
                own[i].shape[1] > 1,
            )
            for i, (name, part) in enumerate(self.parts.items())
        }
