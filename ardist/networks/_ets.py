"""Exponential smoothing in innovations form (Hyndman, Koehler, Ord and Snyder, 2008)."""

from __future__ import annotations

from typing import ClassVar, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpyro.distributions import constraints

from .._data.containers import Data
from .._data.labelled_parameters import as_parameter
from .._util import loops
from .._util.arrays import default_float, is_concrete
from .._util.hints import Hints
from .._util.moments import Moments, StartingValues
from .._util.parameters import ONE, Scalar
from ._interface import AbstractNetwork, Row, Traits
from ._linear import require_scalar_steps

Form = Literal["add", "mul"]


class State(NamedTuple):
    """The state of exponential smoothing before a row."""

    level: Float[Array, ""]
    trend: Float[Array, ""]
    seasons: Float[Array, " period"]  # starting with the season of the next row


class ETS(AbstractNetwork):
    """Exponential smoothing, in which each error updates a level, a trend and a season.

    With `base = level + damping * trend` and `error = x[t] - mean`, the additive model is:

        mean = base + season
        level = base + alpha * error
        trend = damping * trend + beta * error
        season = season + gamma * error

    Here `season` is the seasonal state of row `t`, which is next used a whole period later. With a
    multiplicative season the mean is `base * season`. The error is then divided by `season` when it
    updates the level and the trend, and by `base` when it updates the season. That follows Hyndman
    and others (2008), whereas statsmodels updates a multiplicative season from the new level.

    The network maps `(rows,)` values to `(rows, 2)` outputs, a loc and a log scale, so use it with
    a head such as `heads.Gaussian()`. It takes no covariates. `fit` keeps `beta` below `alpha` and
    `gamma` below `1 - alpha`, and does not train a parameter that is left out.

    Leading axes of the parameters, written `...` below, are batch axes.

    Args:
        alpha: The weight of the error in the level, from 0 to 1, of shape `(...)`.
        level: The level before the first row, of shape `(...)`.
        beta: The weight of the error in the trend, from 0 to 1, of shape `(...)`. Without it, the
            errors do not change the trend.
        trend: The trend before the first row, of shape `(...)`. By default 0.
        damping: The factor by which the trend shrinks at each step, from 0 to 1, of shape `(...)`.
        gamma: The weight of the error in the season, from 0 to 1, of shape `(...)`. Without it, the
            seasons are fixed.
        season: The initial seasonal states, of shape `(..., period)`. `season[..., 0]` belongs to
            the first row. Without it, the model has no season.
        scale: The standard deviation of the errors, of shape `(...)`.
        error: `"add"` or `"mul"`. With `"mul"`, the standard deviation is `scale * abs(mean)`.
        seasonality: `"add"` to add the season to the base, or `"mul"` to multiply the base by it.

    Examples:
        The level moves halfway to each value.

        >>> from ardist import heads, networks
        >>> network = networks.ETS(0.5, level=2.0)
        >>> d = ardist.AutoregressiveDistribution(network, heads.Gaussian(), 3)
        >>> d.conditionals([4.0, 1.0, 0.0]).mean.tolist()
        [2.0, 3.0, 2.0]
    """

    alpha: Scalar
    level: Scalar
    beta: Scalar | None
    trend: Scalar | None
    damping: Scalar
    gamma: Scalar | None
    season: Float[Array, "*batch period"] | None
    scale: Scalar
    error: Form = eqx.field(static=True)
    seasonality: Form = eqx.field(static=True)

    traits = Traits(has_cache=True)
    dependent_bounds: ClassVar = {
        "beta": ("alpha", lambda alpha: constraints.interval(0, alpha)),
        "gamma": ("alpha", lambda alpha: constraints.interval(0, 1 - alpha)),
    }

    def __init__(
        self,
        alpha: Data,
        *,
        level: Data,
        beta: Data | None = None,
        trend: Data | None = None,
        damping: Data = ONE,
        gamma: Data | None = None,
        season: Data | None = None,
        scale: Data = ONE,
        error: Form = "add",
        seasonality: Form = "add",
    ) -> None:
        self.alpha = as_parameter("alpha", alpha)
        self.level = as_parameter("level", level)
        self.beta = as_parameter("beta", beta)
        self.trend = as_parameter("trend", trend)
        self.gamma = as_parameter("gamma", gamma)
        self.season = as_parameter("season", season)
        self.damping = as_parameter("damping", damping)
        self.scale = as_parameter("scale", scale)
        self.error = error
        self.seasonality = seasonality
        for name, form in {"error": error, "seasonality": seasonality}.items():
            if form not in ("add", "mul"):
                raise ValueError(f'`{name}` of ETS must be "add" or "mul", but got {form!r}.')
        has_seasons = season is not None or gamma is not None or seasonality == "mul"
        has_period = np.ndim(self.season) > 0 and np.shape(self.season)[-1] >= 2
        if has_seasons and not has_period:
            raise ValueError(
                "A seasonal ETS needs `season`, with an initial state for each step of the "
                f"period, as in `np.zeros(12)`, but got {season}."
            )
        is_damped = is_concrete(self.damping) and np.any(np.asarray(self.damping) != 1)
        if is_damped and beta is None and trend is None:
            raise ValueError(
                f"`damping` is {damping}, but there is no trend to damp. Pass `beta` or `trend`."
            )

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        season_constraint = constraints.positive if self.seasonality == "mul" else constraints.real
        return {
            "alpha": constraints.unit_interval,
            "beta": constraints.unit_interval,
            "gamma": constraints.unit_interval,
            "damping": constraints.unit_interval,
            "level": constraints.real,
            "trend": constraints.real,
            "season": constraints.independent(season_constraint, 1),
            "scale": constraints.positive,
        }

    @property
    def _hints(self) -> Hints:
        shape = None if self.season is None else np.shape(self.season)
        return Hints(starts="at_first_row", has_period=shape is not None, first_seasons_shape=shape)

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        alpha = (0.3, 0.8, 0.05)[attempt]
        error_unit = np.hypot(moments.level, moments.sd) if self.error == "mul" else 1
        return {
            "alpha": alpha,
            "beta": alpha / 10,
            "gamma": (1 - alpha) / 10,
            "damping": 0.95,
            "level": moments.first[..., 0],
            "trend": 0.0,
            "season": 1.0 if self.seasonality == "mul" else 0.0,
            "scale": (moments.change / error_unit)[..., 0],
        }

    def _initial_state(self) -> State:
        trend = 0 if self.trend is None else self.trend
        seasons = np.zeros(1) if self.season is None else self.season
        return State(*(jnp.asarray(x, default_float()) for x in (self.level, trend, seasons)))

    def _mean(self, state: State) -> Array:
        base = state.level + self.damping * state.trend
        return base * state.seasons[0] if self.seasonality == "mul" else base + state.seasons[0]

    def _loc_and_log_scale(self, mean: Array) -> Float[Array, "*rows 2"]:
        log_factor = jnp.log(jnp.abs(mean)) if self.error == "mul" else jnp.zeros_like(mean)
        return jnp.stack([mean, jnp.log(self.scale) + log_factor], -1)

    def _update_state(self, state: State, value: Array) -> State:
        trend = self.damping * state.trend
        season = state.seasons[:1]
        base = state.level + trend
        error = value.astype(trend.dtype) - self._mean(state)
        if self.seasonality == "mul":
            level_error, season_error = error / season[0], error / base
        else:
            level_error = season_error = error
        if self.beta is not None:
            trend += self.beta * level_error
        if self.gamma is not None:
            season += self.gamma * season_error
        # The updated season goes to the back of the queue.
        return State(base + self.alpha * level_error, trend, jnp.append(state.seasons[1:], season))

    def _run(self, x: Array) -> tuple[State, Float[Array, " rows"]]:
        """Returns the state after the last row, and the predicted mean of each row."""

        def step(state: State, value: Array) -> tuple[State, Array]:
            return self._update_state(state, value), self._mean(state)

        require_scalar_steps(self, x)
        return loops.scan(step, self._initial_state(), x)

    def __call__(self, x: Array) -> Float[Array, "rows 2"]:
        _, means = self._run(x)
        return self._loc_and_log_scale(means)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> State:
        state, _ = self._run(prefix)
        return state

    def predict(self, cache: State, t: Row, **inputs: Array) -> tuple[Array, State]:
        return self._loc_and_log_scale(self._mean(cache)), cache

    def absorb(self, cache: State, t: Row, value: Array, **inputs: Array) -> State:
        return self._update_state(cache, value)
