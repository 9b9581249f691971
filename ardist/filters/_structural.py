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
from ._polynomials import Polynomial, companion, multiply


def _normal_or_diffuse_start(size: int, scale: Scalar | None) -> Start:
    """Returns a start of independent `N(0, scale**2)` states, or a diffuse one without `scale`."""
    if scale is None:
        return Start(jnp.zeros(size), jnp.zeros((size, size)), jnp.eye(size))
    return Start(jnp.zeros(size), scale**2 * jnp.eye(size), jnp.zeros((size, 0)))


class Trend(LinearFilter):
    """A level that follows a random walk, with an optional slope that may be damped.

        x[t] = mu[t]
        mu[t] = mu[t-1] + beta[t-1] + N(0, level**2)
        beta[t] = damping * beta[t-1] + N(0, slope**2)

    A `Trend` has no observation noise: to add noise or seasons, put it in a `Structural`. The first
    level and slope are exactly diffuse, so the distribution's prefix needs one value, or two with a
    slope. `smooth` gives the component `"level"`, and `"slope"` if there is a slope. Leading axes
    of the parameters are batch axes.

    Args:
        level: `(...)`: the standard deviation of the level's noise. It may be 0.
        slope: `(...)`: the standard deviation of the slope's noise. With None there is no slope,
            and with 0 an undamped slope is constant.
        damping: `(...)`: the share of the slope that carries over to the next step, from 0 to 1. It
            requires a `slope`. If it is left out, it is 1 and `fit` does not train it.
        initial_scale: `(...)`: if given, the first level and slope are normal with mean 0 and this
            standard deviation. The trend then needs no prefix, and can be a latent series.

    Examples:
        A constant slope is estimated by the average change so far: first 2, and then 3.

        >>> from ardist import AutoregressiveDistribution, filters
        >>> f = filters.Trend(level=1.0, slope=0.0)
        >>> d = AutoregressiveDistribution(f, f.head, 2, prefix=[1.0, 3.0])
        >>> print(d.conditionals([7.0, 9.0]).mean.round(2))
        [ 5. 10.]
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
        self.level = as_parameter("level", level)
        self.slope = as_parameter("slope", slope)
        self.damping = as_parameter("damping", damping)
        if slope is None and not (isinstance(self.damping, float) and self.damping == 1):
            raise ValueError(
                f"`damping` is {damping}, but there is no slope to damp. Pass `slope`."
            )
        if slope is None:
            self.damping = ONE

    @property
    def _hints(self) -> Hints:
        return Hints(
            diffuse_frequencies=frozenset([Fraction(0)] if self.initial_scale is None else [])
        )

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        level_share, slope_share = ((0.5, 0.05), (1, 0.002), (0.02, 0.2))[attempt]
        change = moments.change[..., 0]
        return {"level": level_share * change, "slope": slope_share * change, "damping": 0.9}

    def model(self) -> Model:
        def advance(state: Array) -> Array:
            if self.slope is None:
                return state
            return jnp.stack([state[0] + state[1], self.damping * state[1]])

        sds = jnp.array([self.level] if self.slope is None else [self.level, self.slope])
        drift = jnp.zeros(len(sds))
        state_cov = jnp.diag(sds**2)
        dynamics = Dynamics(advance, drift, state_cov, lambda state: state[:1], jnp.zeros((1, 1)))
        return lambda covariates: dynamics

    def start(self, covariates: Array | None) -> Start:
        return _normal_or_diffuse_start(1 if self.slope is None else 2, self.initial_scale)

    def as_arima(self) -> Arima | None:
        if self.initial_scale is not None:
            return None
        difference = np.array([1.0, -1])
        level = jnp.array([self.level])
        if self.slope is None:
            return Arima(difference, Counter({Fraction(0): 1}), [level])
        # The first slope is diffuse, so `1 - damping * B` counts as a second difference.
        damping = jnp.array([1.0, -self.damping])
        moving_averages: list[Polynomial] = [level * damping, jnp.array([self.slope])]
        return Arima(multiply(difference, damping), Counter({Fraction(0): 2}), moving_averages)

    def components(self, rows: Rows, num_rows: int) -> dict[str, Component]:
        num_states = len(self.start(None).mean)
        selectors = jnp.broadcast_to(
            jnp.eye(num_states)[:, None, None], (num_states, num_rows, 1, num_states)
        )
        return {name: Component(selector) for name, selector in zip(("level", "slope"), selectors)}


class Seasonal(LinearFilter):
    """A seasonal pattern that may drift over time.

    It has two forms:

    - Without `harmonics`, there is one effect for each season, and the effects of any `period`
      consecutive steps sum to noise: `x[t] = -(x[t-1] + ... + x[t-period+1]) + N(0, scale**2)`.
    - With `harmonics`, the pattern is a sum of Fourier terms. Pair `k` of cosine and sine states is
      rotated by `2 pi k / period` at each step, and each state gets `N(0, scale**2)` noise.

    A `Seasonal` has no level and no observation noise, so it is usually a component of a
    `Structural`. Its start is exactly diffuse, so the distribution's prefix needs one value for
    each state: `period - 1`, or `2 * harmonics`. A row of the Kalman filter costs the square of the
    number of states, which is limited to 2,048. So for a long period, such as 168 hours, use
    `harmonics`.

    `smooth` gives the component `"season"`. Leading axes of the parameters are batch axes.

    Args:
        period: The number of steps in a cycle, at least 2. With `harmonics` it may be a fraction,
            such as 52.18 weeks.
        scale: `(...)`: the standard deviation of the noise. With 0 the pattern is fixed.
        harmonics: The number of Fourier pairs, up to half of `period`.
        initial_scale: `(...)`: if given, the first states are normal with mean 0 and this standard
            deviation. The pattern then needs no prefix, and can be a latent series.

    Examples:
        Three quarters determine the fourth, since the four sum to about 0.

        >>> from ardist import AutoregressiveDistribution, filters
        >>> f = filters.Seasonal(4, scale=0.1)
        >>> d = AutoregressiveDistribution(f, f.head, 2, prefix=[3.0, 1.0, -2.5])
        >>> print(d.conditionals([-1.5, 3.0]).mean.round(2))
        [-1.5  3. ]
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
        self.period = float(period)
        self.scale = as_parameter("scale", scale)
        self.harmonics = None if harmonics is None else as_count("harmonics", harmonics)
        if harmonics is None and period % 1:
            raise ValueError(f"`period` {period} is not a whole number, so pass `harmonics`.")
        if harmonics is not None and harmonics > period / 2:
            raise ValueError(
                f"`harmonics` must be at most {period // 2:g}, half of `period`: got {harmonics}."
            )

    @property
    def lag_states(self) -> int:
        if self.harmonics is None:
            return int(self.period) - 1
        if 2 * self.harmonics == self.period:  # The sine of the last harmonic is always 0.
            return 2 * self.harmonics - 1
        return 2 * self.harmonics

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
        num_states = self.lag_states
        num_pairs = self.harmonics
        observation_cov = jnp.zeros((1, 1))
        if num_pairs is None:
            state_cov = jnp.zeros((num_states, num_states)).at[0, 0].set(self.scale**2)
            dynamics = Dynamics(
                companion(-jnp.ones(num_states)),
                jnp.zeros(num_states),
                state_cov,
                lambda state: state[:1],
                observation_cov,
            )
            return lambda covariates: dynamics
        # The state holds all the cosine terms, and then all the sine terms.
        angles = 2 * np.pi / self.period * np.arange(1, num_pairs + 1)
        cos = jnp.asarray(np.tile(np.cos(angles), 2)[:num_states])
        sin = jnp.asarray(np.r_[np.sin(angles), -np.sin(angles)][:num_states])

        def rotate(state: Array) -> Array:
            omitted_sine = jnp.zeros_like(state[: 2 * num_pairs - num_states])
            partners = jnp.concatenate([state[num_pairs:], omitted_sine, state[:num_pairs]])[
                :num_states
            ]
            return per_row(cos, state) * state + per_row(sin, state) * partners

        def sum_cosines(state: Array) -> Array:
            return state[:num_pairs].sum(0, keepdims=True)

        state_cov = self.scale**2 * jnp.eye(num_states)
        dynamics = Dynamics(rotate, jnp.zeros(num_states), state_cov, sum_cosines, observation_cov)
        return lambda covariates: dynamics

    def start(self, covariates: Array | None) -> Start:
        return _normal_or_diffuse_start(self.lag_states, self.initial_scale)

    def as_arima(self) -> Arima | None:
        # The roots of a few harmonics lie close together, so their polynomial would lose digits.
        if self.initial_scale is not None or self.harmonics is not None:
            return None
        roots = seasonal_roots(int(self.period)) - seasonal_roots(1)
        return Arima(np.ones(int(self.period)), roots, [jnp.array([self.scale])])

    def components(self, rows: Rows, num_rows: int) -> dict[str, Component]:
        return {"season": Component(loadings(self.model(), rows, num_rows))}


def _shared_harmonic_message(
    shared: Fraction, frequencies: dict[str, frozenset[Fraction]], *names: str
) -> str:
    """Explains that the two components `names` both have the frequency `shared`."""
    harmonic = {name: shared / min(frequencies[name] - {0}) for name in names}
    shorter, longer = sorted(harmonic, key=harmonic.__getitem__)  # in the order of their periods
    if harmonic[longer] > 1:
        advice = f"Give `{longer}` `harmonics={harmonic[longer] - 1}` or fewer"
    else:
        advice = "Drop one"
    return (
        f"Harmonic {harmonic[longer]} of `{longer}` is also harmonic {harmonic[shorter]} of "
        f"`{shorter}`: both repeat every {float(1 / shared):g} steps, so no data can tell them "
        f"apart. {advice}, or give one of them a proper start with `initial_scale=`."
    )


class Structural(LinearFilter):
    """A sum of named components, a regression and white noise.

        x[t] = sum of the components at t + covariates[t] @ covariate_coef + N(0, noise**2)

    The components are independent and hidden, and are integrated out exactly, as are gaps. The
    distribution's prefix must be as long as the prefixes that the components need, added up. It may
    have to be longer if it has gaps, or if slow harmonics must be told from a trend. The error for
    a short prefix says how many values are needed. No prefix can tell apart two diffuse components
    that each have a level, or that share a harmonic.

    `smooth` gives each component's contribution to the sum, under the component's name. Leading
    axes of the parameters are batch axes.

    Args:
        noise: `(...)`: the standard deviation of the white noise. It may be 0.
        covariate_coef: `(..., C)`: the regression coefficients, for a distribution with covariates.
        **parts: One or more components, under names of your choice. Each is a `Trend`, `Seasonal`,
            `SARIMA` or `StateSpace`.

    Examples:
        Split a series with one gap into a constant level and a fixed pattern of period 2.

        >>> from ardist import AutoregressiveDistribution, filters
        >>> f = filters.Structural(1.0, level=filters.Trend(0.0), season=filters.Seasonal(2, 0.0))
        >>> d = AutoregressiveDistribution(f, f.head, 2, prefix=[12.0, 8.0])
        >>> components = d.smooth([np.nan, 8.0])
        >>> print(components["level"].mean.round(2), components["season"].mean.round(2))
        [10. 10. 10. 10.] [ 2. -2.  2. -2.]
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
        self.parts = dict(sorted(parts.items()))  # JAX sorts the keys of a dict in any case.

    @property
    def size(self) -> int | None:
        for component in self.parts.values():
            if component.size is not None:
                return component.size
        return None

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

        def dynamics_at(covariates: Array | None) -> Dynamics:
            blocks = [model(covariates) for model in models]
            ends = list(accumulate(len(block.drift) for block in blocks))

            def advance(state: Array) -> Array:
                pieces = jnp.split(state, ends[:-1])
                return jnp.concatenate([block.advance(x) for block, x in zip(blocks, pieces)])

            def observe(state: Array) -> Array:
                pieces = jnp.split(state, ends[:-1])
                return sum((block.observe(x) for block, x in zip(blocks, pieces)), jnp.zeros(()))

            noise_cov = self.noise**2 * jnp.eye(len(blocks[0].observation_cov))
            return Dynamics(
                advance=advance,
                drift=jnp.concatenate([block.drift for block in blocks]),
                state_cov=block_diag(*(block.state_cov for block in blocks)),
                observe=observe,
                observation_cov=sum((block.observation_cov for block in blocks), noise_cov),
            )

        if self.varies:
            return dynamics_at
        dynamics = dynamics_at(None)
        return lambda covariates: dynamics

    def as_arima(self) -> Arima | None:
        total: Arima | None = Arima(np.ones(1), Counter(), [jnp.array([self.noise])])
        for component in self.parts.values():
            arima = component.as_arima()
            if total is None or arima is None:
                return None
            total = total.plus(arima)
        return total

    @property
    def varies(self) -> bool:
        return any(component.varies for component in self.parts.values())

    def start(self, covariates: Array | None) -> Start:
        means, covs, diffuse_directions, are_valid = zip(
            *(component.start(covariates) for component in self.parts.values())
        )
        is_valid = jnp.array(are_valid).all()
        return Start(
            jnp.concatenate(means), block_diag(*covs), block_diag(*diffuse_directions), is_valid
        )

    def why_not(self, x: Array, before: int, **inputs: Array) -> str:
        frequencies = {
            name: hints_of(part).diffuse_frequencies for name, part in self.parts.items()
        }
        for first, second in combinations(frequencies, 2):
            shared = (frequencies[first] & frequencies[second]) - {0}
            if shared:
                return _shared_harmonic_message(min(shared), frequencies, first, second)
        return super().why_not(x, before, **inputs)

    def offset(self, covariates: Array | None) -> Array | float:
        total = sum(component.offset(covariates) for component in self.parts.values())
        if self.covariate_coef is None:
            return total
        return total + regression(self, self.covariate_coef, covariates)[..., None]

    def components(self, rows: Rows, num_rows: int) -> dict[str, Component]:
        blocks = [loadings(component.model(), rows, num_rows) for component in self.parts.values()]
        components = {}
        for i, (name, component) in enumerate(self.parts.items()):
            # A component's loading is 0 on the states of all the other components.
            loading = jnp.concatenate([block * (j == i) for j, block in enumerate(blocks)], -1)
            offset = component.offset(rows.covariates)
            components[name] = Component(loading, offset, is_vector=blocks[i].shape[1] > 1)
        return components
