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
    level: Float[Array, ""]
    trend: Float[Array, ""]
    seasons: Float[Array, " period"]  # from the next row's on


class ETS(AbstractNetwork):
    """Exponential smoothing: each error moves a level, a trend and that step's season.

    With `base = level + damping * trend` and `error = value - mean`, the additive model is:

        mean = base + season                level = base + alpha * error
        season += gamma * error             trend = damping * trend + beta * error

    Under a multiplicative season the mean is `base * season`. The error is then divided by the
    season for the level and the trend, and by `base` for the season.

    Maps `(rows,)` values to `(rows, 2)` outputs: loc and log scale. Leading axes of the parameters
    are batch axes. `fit` keeps `beta` below `alpha`, and `gamma` below `1 - alpha`.

    Args:
        alpha: `(...)`, from 0 to 1.
        level: `(...)`: the level before the first row.
        beta: `(...)`, from 0 to 1. Without it the trend does not learn.
        trend: `(...)`: the trend before the first row; by default 0.
        damping: `(...)`, from 0 to 1.
        gamma: `(...)`, from 0 to 1. Without it the seasons are fixed.
        season: `(..., period)`: the first seasons, of which `season[..., 0]` belongs to row 0.
        scale: `(...)`: the sd of the errors.
        error: With `"mul"`, the sd is `scale` times the size of the mean.
        seasonality: `"add"` or `"mul"`.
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
        self.alpha, self.level = as_parameter("alpha", alpha), as_parameter("level", level)
        self.beta, self.trend = as_parameter("beta", beta), as_parameter("trend", trend)
        self.gamma, self.season = as_parameter("gamma", gamma), as_parameter("season", season)
        self.damping, self.scale = as_parameter("damping", damping), as_parameter("scale", scale)
        self.error, self.seasonality = error, seasonality
        for name, form in {"error": error, "seasonality": seasonality}.items():
            if form not in ("add", "mul"):
                raise ValueError(f'`{name}` of ETS must be "add" or "mul", but got {form!r}.')
        has_seasons = season is not None or gamma is not None or seasonality == "mul"
        if has_seasons and np.shape(self.season)[-1:] < (2,):
            raise ValueError(
                "A seasonal ETS needs `season`, with one first state for each step of the period, "
                f"as in `np.zeros(12)`, but got {season}."
            )
        is_damped = is_concrete(self.damping) and np.any(np.asarray(self.damping) != 1)
        if is_damped and beta is None and trend is None:
            raise ValueError(
                f"`damping` is {damping}, but there is no trend to damp. Pass `beta` or `trend`."
            )

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        season = constraints.positive if self.seasonality == "mul" else constraints.real
        return dict.fromkeys(("alpha", "beta", "gamma", "damping"), constraints.unit_interval) | {
            "level": constraints.real,
            "trend": constraints.real,
            "season": constraints.independent(season, 1),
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

    def _first_state(self) -> State:
        trend = 0 if self.trend is None else self.trend
        seasons = np.zeros(1) if self.season is None else self.season
        return State(*(jnp.asarray(own, default_float()) for own in (self.level, trend, seasons)))

    def _mean(self, state: State) -> Array:
        base = state.level + self.damping * state.trend
        return base * state.seasons[0] if self.seasonality == "mul" else base + state.seasons[0]

    def _outputs(self, mean: Array) -> Float[Array, "*rows 2"]:
        log_size = jnp.log(jnp.abs(mean)) if self.error == "mul" else jnp.zeros_like(mean)
        return jnp.stack([mean, jnp.log(self.scale) + log_size], -1)

    def _updated(self, state: State, value: Array) -> State:
        trend, season = self.damping * state.trend, state.seasons[:1]
        base, error = state.level + trend, value.astype(trend.dtype) - self._mean(state)
        errors = (error / season[0], error / base) if self.seasonality == "mul" else (error, error)
        if self.beta is not None:
            trend += self.beta * errors[0]
        if self.gamma is not None:
            season += self.gamma * errors[1]
        return State(base + self.alpha * errors[0], trend, jnp.append(state.seasons[1:], season))

    def _run(self, x: Array) -> tuple[State, Float[Array, " rows"]]:
        require_scalar_steps(self, x)
        return loops.scan(lambda s, y: (self._updated(s, y), self._mean(s)), self._first_state(), x)

    def __call__(self, x: Array) -> Float[Array, "rows 2"]:
        return self._outputs(self._run(x)[1])

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> State:
        return self._run(prefix)[0]

    def predict(self, cache: State, t: Row, **inputs: Array) -> tuple[Array, State]:
        return self._outputs(self._mean(cache)), cache

    def absorb(self, cache: State, t: Row, value: Array, **inputs: Array) -> State:
        return self._updated(cache, value)
