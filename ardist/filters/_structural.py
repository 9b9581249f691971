"""Structural time series: a trend, a season, and the sum of any such components (Harvey, 1989)."""

from __future__ import annotations

import math
import numbers
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate, combinations
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float
from numpyro.distributions import constraints

from .._data.containers import Data
from .._data.labelled_parameters import as_parameter
from .._util.arrays import as_count, per_row
from .._util.hints import Hints
from .._util.moments import Moments, StartingValues
from .._util.parameters import ONE, Scalar, hints_of
from ..networks import Traits
from ..networks._adapter import as_network
from ..networks._linear import as_covariate_coef, regression
from ._arima import Arima, seasonal_roots
from ._kalman import Dynamics, Model, Rows, Start, loadings
from ._linear import Component, LinearFilter
from ._polynomials import Polynomial, companion, times


def _start(size: int, scale: Scalar | None) -> Start:
    """Independent normals round 0, or without a scale, a diffuse start."""
    if scale is None:
        return Start(jnp.zeros(size), jnp.zeros((size, size)), jnp.eye(size))
    return Start(jnp.zeros(size), scale**2 * jnp.eye(size), jnp.zeros((size, 0)))


class Trend(LinearFilter):
    """`level[t] = level[t-1] + slope[t-1] + noise`, and `slope[t] = damping * slope[t-1] + noise`.

    Both have a diffuse start, so it takes one value of the prefix, or two with a slope. `smooth`
    gives `"level"` and any `"slope"`. Leading axes of the parameters are batch axes.

    Args:
        level: `(...)`: the sd of the level's noise.
        slope: `(...)`: the sd of the slope's noise. With None there is no slope, and with 0 it is
            constant.
        damping: `(...)`, from 0 to 1.
        initial_scale: `(...)`: the first level and slope are normal round 0, with this sd. Then it
            needs no prefix, and can be a latent series.
    """

    level: Scalar
    slope: Scalar | None
    damping: Scalar
    initial_scale: Scalar | None

    arg_constraints: ClassVar = {
        "level": constraints.nonnegative,
        "slope": constraints.nonnegative,
        "damping": constraints.unit_interval,
        "initial_scale": constraints.positive,
    }

    def __init__(
        self,
        level: Data,
        slope: Data | None = None,
        *,
        damping: Data = ONE,
        initial_scale: Data | None = None,
    ) -> None:
        self.initial_scale = as_parameter("initial_scale", initial_scale)
        self.level, self.slope = as_parameter("level", level), as_parameter("slope", slope)
        self.damping = as_parameter("damping", damping)
        if slope is None and not (isinstance(self.damping, float) and self.damping == 1):
            raise ValueError(
                f"`damping` is {damping}, but there is no slope to damp. Pass `slope`."
            )
        self.damping = ONE if slope is None else self.damping

    @property
    def _hints(self) -> Hints:
        return Hints(
            diffuse_frequencies=frozenset([Fraction(0)] if self.initial_scale is None else [])
        )

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        level, slope = ((0.5, 0.05), (1, 0.002), (0.02, 0.2))[attempt]
        change = moments.change[..., 0]
        return {"level": level * change, "slope": slope * change, "damping": 0.9}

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
        return _start(1 if self.slope is None else 2, self.initial_scale)

    def as_arima(self) -> Arima | None:
        if self.initial_scale is not None:
            return None
        difference, level = np.array([1.0, -1]), jnp.array([self.level])
        if self.slope is None:
            return Arima(difference, Counter({Fraction(0): 1}), [level])
        # The first slope is diffuse, so the damping counts as a difference.
        damping = jnp.array([1.0, -self.damping])
        noises: list[Polynomial] = [level * damping, jnp.array([self.slope])]
        return Arima(times(difference, damping), Counter({Fraction(0): 2}), noises)

    def components(self, rows: Rows, count: int) -> dict[str, Component]:
        size = len(self.start(None).mean)
        picks = jnp.broadcast_to(jnp.eye(size)[:, None, None], (size, count, 1, size))
        return {name: (pick, 0.0, False) for name, pick in zip(("level", "slope"), picks)}


class Seasonal(LinearFilter):
    """Seasons that sum to noise over any one period, or Fourier pairs that each drift.

    They have a diffuse start, so it takes `period - 1` values of the prefix, or `2 * harmonics`. A
    row costs the square of that number: for a long period, such as 168 hours, use `harmonics`.
    `smooth` gives `"season"`. Leading axes of `scale` are batch axes.

    Args:
        period: The steps in a cycle. With `harmonics` it may be a fraction, such as 52.18 weeks.
        scale: `(...)`: the sd of the noise, for each Fourier term if there are any. With 0 the
            pattern is fixed.
        harmonics: How many Fourier pairs, up to half of `period`.
        initial_scale: `(...)`: the first states are normal round 0, with this sd. Then it needs no
            prefix, and can be a latent series.
    """

    scale: Scalar
    period: float = eqx.field(static=True)
    harmonics: int | None = eqx.field(static=True)
    initial_scale: Scalar | None

    arg_constraints: ClassVar = {
        "scale": constraints.nonnegative,
        "initial_scale": constraints.positive,
    }

    def __init__(
        self,
        period: float,
        scale: Data,
        *,
        harmonics: int | None = None,
        initial_scale: Data | None = None,
    ) -> None:
        self.initial_scale = as_parameter("initial_scale", initial_scale)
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

    @property
    def _hints(self) -> Hints:
        harmonics = range(1, (self.harmonics or int(self.period) // 2) + 1)
        frequencies = frozenset(k / Fraction(str(self.period)) for k in harmonics)
        is_diffuse = self.initial_scale is None
        return Hints(
            has_period=True, diffuse_frequencies=frequencies if is_diffuse else frozenset()
        )

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        return {"scale": (0.1, 0.01, 0.1)[attempt] * moments.change[..., 0]}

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
        return _start(self.lag_states, self.initial_scale)

    def as_arima(self) -> Arima | None:
        """The roots of a few harmonics lie close together, so their product would lose digits."""
        if self.initial_scale is not None or self.harmonics is not None:
            return None
        roots = seasonal_roots(int(self.period)) - seasonal_roots(1)
        return Arima(np.ones(int(self.period)), roots, [jnp.array([self.scale])])

    def components(self, rows: Rows, count: int) -> dict[str, Component]:
        return {"season": (loadings(self.model(), rows, count), 0.0, False)}


def _about_a_shared_harmonic(
    shared: Fraction, frequencies: dict[str, frozenset[Fraction]], *names: str
) -> str:
    orders = {name: shared / min(frequencies[name] - {0}) for name in names}
    short, long = sorted(orders, key=orders.__getitem__)
    fewer = (
        f"Give `{long}` `harmonics={orders[long] - 1}` or fewer" if orders[long] > 1 else "Drop one"
    )
    return (
        f"Harmonic {orders[long]} of `{long}` is also harmonic {orders[short]} of `{short}`: both "
        f"repeat every {float(1 / shared):g} steps, so no data can tell them apart. {fewer}, or "
        "give one of them a proper start with `initial_scale=`."
    )


class Structural(LinearFilter):
    """The sum of named components, a regression and white noise.

    The prefix must be as long as the components' own, added up. `smooth` gives each component's
    share of the sum, under its name. Leading axes of the parameters are batch axes.

    Args:
        noise: `(...)`: the sd of the white noise.
        covariate_coef: `(..., C)`, for a distribution with covariates.
        **parts: The components. Each is a `Trend`, `Seasonal`, `SARIMA` or `StateSpace`.
    """

    noise: Scalar
    covariate_coef: Float[Array, "*batch covariates"] | None
    parts: dict[str, LinearFilter]

    arg_constraints: ClassVar = {
        "noise": constraints.nonnegative,
        "covariate_coef": constraints.real_vector,
    }
    _hints = Hints(axes={"covariate_coef": ("covariates",)})

    def __init__(
        self, noise: Data, *, covariate_coef: Data | None = None, **parts: LinearFilter
    ) -> None:
        if not parts:
            raise ValueError(
                "Structural needs a component, as in `level=filters.Trend(0.1)`: got none."
            )
        for name, component in parts.items():
            if not isinstance(as_network(component), LinearFilter):
                raise TypeError(
                    f"The component `{name}` must be a Trend, Seasonal, SARIMA or StateSpace, but "
                    f"got {component!r:.80}."
                )
        if len({component.size for component in parts.values()} - {None}) > 1:
            sizes = {name: component.size for name, component in parts.items()}
            raise ValueError(f"The components must have steps of one size, but have {sizes}.")
        self.noise = as_parameter("noise", noise)
        self.covariate_coef = as_covariate_coef(covariate_coef)
        self.parts = dict(sorted(parts.items()))  # as JAX will keep them

    @property
    def size(self) -> int | None:
        return next(
            (component.size for component in self.parts.values() if component.size is not None),
            None,
        )

    @property
    def lag_states(self) -> int:
        return sum(component.lag_states for component in self.parts.values())

    @property
    def traits(self) -> Traits:
        stays_finite = all(component.traits.stays_finite for component in self.parts.values())
        return replace(super().traits, stays_finite=stays_finite)

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        return {"noise": (0.5, 0.1, 0.5)[attempt] * moments.change.mean(-1), "covariate_coef": 0.0}

    def model(self) -> Model:
        models = [component.model() for component in self.parts.values()]

        def of_row(covariates: Array | None) -> Dynamics:
            blocks = [model(covariates) for model in models]
            ends = list(accumulate(len(block.drift) for block in blocks))

            def pieces(state: Array) -> zip:
                return zip(blocks, jnp.split(state, ends[:-1]))

            noise = self.noise**2 * jnp.eye(len(blocks[0].observation_cov))
            return Dynamics(
                lambda state: jnp.concatenate([block.advance(own) for block, own in pieces(state)]),
                jnp.concatenate([block.drift for block in blocks]),
                block_diag(*(block.state_cov for block in blocks)),
                lambda state: sum(
                    (block.observe(own) for block, own in pieces(state)), jnp.zeros(())
                ),
                sum((block.observation_cov for block in blocks), noise),
            )

        if self.varies:
            return of_row
        dynamics = of_row(None)
        return lambda covariates: dynamics

    def as_arima(self) -> Arima | None:
        total: Arima | None = Arima(np.ones(1), Counter(), [jnp.array([self.noise])])
        for component in self.parts.values():
            own = component.as_arima()
            total = total and own and total.plus(own)
        return total

    @property
    def varies(self) -> bool:
        return any(component.varies for component in self.parts.values())

    def start(self, covariates: Array | None) -> Start:
        means, covs, diffuse, valid = zip(
            *(component.start(covariates) for component in self.parts.values())
        )
        is_valid = jnp.array(valid).all()
        return Start(jnp.concatenate(means), block_diag(*covs), block_diag(*diffuse), is_valid)

    def why_not(self, x: Array, before: int, **inputs: Array) -> str:
        frequencies = {
            name: hints_of(part).diffuse_frequencies for name, part in self.parts.items()
        }
        for first, second in combinations(frequencies, 2):
            if shared := frequencies[first] & frequencies[second] - {0}:
                return _about_a_shared_harmonic(min(shared), frequencies, first, second)
        return super().why_not(x, before, **inputs)

    def offset(self, covariates: Array | None) -> Array | float:
        total = sum(component.offset(covariates) for component in self.parts.values())
        if self.covariate_coef is None:
            return total
        return total + regression(self, self.covariate_coef, covariates)[..., None]

    def components(self, rows: Rows, count: int) -> dict[str, Component]:
        own = [loadings(component.model(), rows, count) for component in self.parts.values()]
        return {
            name: (
                jnp.concatenate([each * (j == i) for j, each in enumerate(own)], -1),
                component.offset(rows.covariates),
                own[i].shape[1] > 1,
            )
            for i, (name, component) in enumerate(self.parts.items())
        }
