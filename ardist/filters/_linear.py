"""The base class of the linear Gaussian filters, which turns a model's matrices into a network."""

from __future__ import annotations

import abc
import bisect
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from numpyro.distributions import Distribution, MultivariateNormal, Normal

from .._util import loops
from .._util.arrays import default_float, full_precision, per_row
from .._util.compiling import quick_jit
from .._util.covariances import lower_root
from ..heads import AbstractHead, Gaussian, MultivariateGaussian
from ..networks import AbstractNetwork, Traits
from ..networks._interface import Row
from . import _kalman as kalman
from . import _smoothing as smoothing
from ._arima import Arima
from ._diffuse import resolve_diffuse_start
from ._heads import NormalOfAnySize, normal_outputs
from ._kalman import Model, Rows, Start

# Each row's predicted mean and variance, and whether that prediction is valid.
Predictions = tuple[Float[Array, "rows K"], Float[Array, "rows K K"], Bool[Array, " rows"]]
# An error looks at least this many rows past the data for a prefix that would be long enough.
_LONGEST_PREFIX_SEARCHED = 2000
_MAX_STATES = 2048
# With more gaps than this, the Kalman filter is faster than a regressor for each gap.
_MAX_GAPS_PER_STATE = 2 / 3


class Component(NamedTuple):
    """A hidden component that `smooth` reports. In each row it is `offset + loading @ state`."""

    loading: Float[Array, "rows K S"]
    offset: Float[Array, "rows K"] | float = 0.0
    is_vector: bool = False


class State(NamedTuple):
    """The normal distribution of the hidden state. It is also the network's cache."""

    mean: Float[Array, " S"]
    cov: Float[Array, "S S"]
    is_valid: Bool[Array, ""]


def _first_covariates(covariates: Array | None) -> Array | None:
    """Returns the covariates of the first row, which are zeros if there are no rows."""
    return None if covariates is None else covariates[:1].sum(0)


class LinearFilter(AbstractNetwork):
    """A network that predicts each value by the Kalman filter of a linear Gaussian model.

    A subclass defines the model's matrices, its first state and its components. Inside this class a
    scalar step is a vector of size K = 1.
    """

    _counts_gaps: ClassVar[bool] = True

    @abc.abstractmethod
    def model(self) -> Model:
        """Returns the function from a row's covariates to the row's matrices.

        Anything that all the rows share is computed here, outside the filter's loop.
        """

    @abc.abstractmethod
    def start(self, covariates: Array | None) -> Start:
        """Returns the distribution of the first state, given the first row's covariates."""

    @abc.abstractmethod
    def components(self, rows: Rows, num_rows: int) -> dict[str, Component]:
        """Returns the components that `smooth` reports, by name."""

    def offset(self, covariates: Float[Array, "*rows C"] | None) -> Array | float:
        """Returns the intercept and regression that are added to each value, `(*rows, K)`."""
        return 0.0

    def as_arima(self) -> Arima | None:
        """Returns the model as an `Arima`, or None if it has no such form.

        The form exists only if the differences are the only diffuse part of the start.
        """
        return None

    @property
    def size(self) -> int | None:
        """The size K of a step, or None if only a function of the covariates determines K."""
        return 1

    @property
    def lag_states(self) -> int:
        """The number of states that the model's periods, lags and differences require."""
        return 0

    def __check_init__(self) -> None:
        if self.lag_states > _MAX_STATES:
            raise ValueError(
                f"This {type(self).__name__} needs {self.lag_states:,} states, and the limit is "
                f"{_MAX_STATES:,}. For a long season, use `Seasonal(..., harmonics=)`."
            )

    @property
    def varies(self) -> bool:
        """True if the matrices depend on the covariates."""
        return False

    @property
    def head(self) -> AbstractHead:
        """The head under which the filter is exact."""
        if self.size is None:
            return NormalOfAnySize()
        return Gaussian() if self.size == 1 else MultivariateGaussian(self.size)

    @property
    def traits(self) -> Traits:
        return Traits(
            has_cache=True,
            skips_rows=True,
            stays_finite=True,
            gaps="entries",
            checks_prefix=True,
            needs_float64=True,  # Each variance is a small difference of larger variances.
        )

    def is_exact_under(self, head: object) -> bool:
        # The outputs fit these heads only when none of their parameters is fixed.
        return isinstance(head, Gaussian | MultivariateGaussian | NormalOfAnySize)

    def _read(
        self, x: Array, covariates: Array | None, observed: Array | None
    ) -> tuple[Float[Array, "rows K"], Rows]:
        """Returns the values less their offsets, with 0 in the gaps, and the `Rows` for them."""
        size = len(self.model()(_first_covariates(covariates)).observation_cov)
        step_shape = (size,) if size > 1 else ()
        if x.shape[1:] != step_shape:
            raise ValueError(
                f"This {type(self).__name__} reads steps of shape {step_shape}, but got "
                f"{x.shape[1:]}. Use its own `head`, and end `event_shape` with that shape."
            )
        y = x.reshape(len(x), size).astype(default_float()) - self._offsets(covariates, observed)
        if observed is not None:
            observed = observed.reshape(y.shape)
            y = jnp.where(observed, y, 0)
        return y, Rows(covariates, observed, jnp.arange(len(x)) > 0)

    def _offsets(self, covariates: Array | None, observed: Array | None) -> Array | float:
        """Returns `offset(covariates)`, with any NaN among the covariates of a gap set to 0.

        A gap needs no covariates, and the NaN must not reach the gradient.
        """
        if covariates is not None and observed is not None:
            is_gap = ~observed.any(range(1, observed.ndim))
            covariates = jnp.where(is_gap[:, None] & jnp.isnan(covariates), 0, covariates)
        return self.offset(covariates)

    def _initial_state(self, covariates: Array | None) -> State:
        """Returns the state before any row is read. It is invalid if the start is diffuse."""
        mean, cov, diffuse, is_valid = self.start(covariates)
        is_valid = jnp.asarray(is_valid) & (diffuse.shape[1] == 0)
        return State(mean.astype(default_float()), cov.astype(default_float()), is_valid)

    def _run_filter(self, state: State, rows: Rows, y: Array) -> tuple[State, Array, Array]:
        """Returns the state after the rows `y`, and each row's predicted mean and variance."""
        (mean, cov), (locs, variances) = kalman.predict(self.model(), rows, state[:2], y)
        return State(mean, cov, state.is_valid), locs, variances

    def _state_after(self, rows: Rows, y: Array, length: Row | None = None) -> State:
        """Returns the state after the rows `y`, or after the first `length` of them."""
        start = self.start(_first_covariates(rows.covariates))
        if length is not None:
            rows = _only_rows(rows, jnp.arange(len(y)) < length, y)
        if len(y) == 0 or start.diffuse.shape[1] == 0:
            return self._run_filter(
                self._initial_state(_first_covariates(rows.covariates)), rows, y
            )[0]
        last_row = len(y) - 1 if length is None else length - 1
        mean, cov, is_determined = resolve_diffuse_start(self.model(), rows, start, y, last_row)
        return State(mean, cov, is_determined & start.is_valid)

    def _arima_predictions(
        self, rows: Rows, y: Array, from_row: int, max_gaps: int | None
    ) -> Predictions | None:
        """Returns `predictions` by the ARIMA filter, or None if that is slower or inaccurate."""
        if rows.observed is not None:
            num_states = len(self.start(_first_covariates(rows.covariates)).mean)
            if max_gaps is None or max_gaps > _MAX_GAPS_PER_STATE * num_states:
                return None
        arima = self.as_arima()
        if not (arima and arima.is_accurate(y) and len(y) > arima.num_lost_rows):
            return None
        if rows.observed is None or max_gaps is None:
            locs, variances = arima.predictions(y[:, 0], arima.mean)
            is_valid = jnp.ones(len(y) - arima.num_lost_rows, bool)
        else:
            locs, variances, is_valid = arima.predictions_with_gaps(
                y[:, 0], rows.observed[:, 0], max_gaps, from_row
            )
        locs, variances, is_valid = (
            jnp.pad(array, (arima.num_lost_rows, 0))[from_row:]
            for array in (locs, variances, is_valid)
        )
        return locs[:, None], variances[:, None, None], is_valid & arima.is_valid

    def predictions(
        self, rows: Rows, y: Array, from_row: int, prefix_length: Row | None, max_gaps: int | None
    ) -> Predictions:
        """Returns the mean, variance and validity of each row's prediction from `from_row` on."""
        if arima_predictions := self._arima_predictions(rows, y, from_row, max_gaps):
            return arima_predictions
        index = jnp.arange(len(y))
        num_unknowns = self.start(_first_covariates(rows.covariates)).diffuse.shape[1]
        if num_unknowns == 0:
            state = self._initial_state(_first_covariates(rows.covariates))
            state, locs, variances = self._run_filter(state, rows, y)
            return locs[from_row:], variances[from_row:], state.is_valid & (index[from_row:] >= 0)
        if prefix_length is not None:
            is_after_prefix = index >= prefix_length
            state = self._state_after(rows, y, prefix_length)
            _, locs, variances = self._run_filter(state, _only_rows(rows, is_after_prefix, y), y)
            return (
                locs[from_row:],
                variances[from_row:],
                (state.is_valid & is_after_prefix)[from_row:],
            )
        # The rows before `split` determine the diffuse states, and have no valid predictions.
        fewest_rows = math.ceil(num_unknowns / y.shape[1])
        split = min(max(from_row, fewest_rows), len(y))
        early_rows, early_y = jax.tree.map(lambda array: array[:split], (rows, y))
        later_rows, later_y = jax.tree.map(lambda array: array[split:], (rows, y))
        state = self._state_after(early_rows, early_y)
        later_rows = later_rows._replace(advances=None)
        state, locs, variances = self._run_filter(state, later_rows, later_y)
        locs = jnp.pad(locs, [(split - from_row, 0), (0, 0)])
        variances = jnp.pad(variances, [(split - from_row, 0), (0, 0), (0, 0)])
        return locs, variances, state.is_valid & (index[from_row:] >= split)

    @full_precision()
    def __call__(
        self,
        x: Array,
        covariates: Array | None = None,
        *,
        observed: Array | None = None,
        prefix_length: Row | None = None,
        from_row: int = 0,
        max_gaps: int | None = None,
    ) -> Float[Array, "rows outputs"]:
        y, rows = self._read(x, covariates, observed)
        locs, variances, is_valid = self.predictions(rows, y, from_row, prefix_length, max_gaps)
        locs = locs + jnp.broadcast_to(self._offsets(covariates, observed), y.shape)[from_row:]
        return jax.vmap(normal_outputs)(locs, variances, is_valid)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> State:
        y, prefix_rows = self._read(prefix, inputs.get("covariates"), inputs.get("observed"))
        return self._state_after(prefix_rows, y, inputs.get("prefix_length"))

    def predict(self, cache: State, t: Row, **inputs: Array) -> tuple[Array, State]:
        covariates = inputs.get("covariates")
        if covariates is not None:  # An empty prefix had no covariates to build the start from.
            cache = loops.cond(t == 0, lambda: self._initial_state(covariates), lambda: cache)
        dynamics = self.model()(covariates)
        row = Rows(covariates, None, t > 0)
        mean = kalman.advance_mean(dynamics, row, cache.mean)
        cov = kalman.advance_cov(dynamics, row, cache.cov)
        variance = kalman.update_cov(dynamics, row, cov)[1].variance
        loc = dynamics.observe(mean) + self.offset(covariates)
        return normal_outputs(loc, variance, cache.is_valid), State(mean, cov, cache.is_valid)

    def absorb(self, cache: State, t: Row, value: Array, **inputs: Array) -> State:
        covariates = inputs.get("covariates")
        dynamics = self.model()(covariates)
        cov, gains = kalman.update_cov(dynamics, Rows(covariates, None, None), cache.cov)
        error = value - self.offset(covariates) - dynamics.observe(cache.mean)
        return State(kalman.update_mean(gains.gain, cache.mean, error), cov, cache.is_valid)

    def can_start(self, x: Array, before: int, **inputs: Any) -> Bool[Array, ""]:
        y, rows = self._read(x, inputs.get("covariates"), inputs.get("observed"))
        start = self.start(_first_covariates(rows.covariates))
        if start.diffuse.shape[1] == 0:
            return jnp.asarray(start.is_valid)
        if "prefix_length" not in inputs:  # The ARIMA filter is tried first, as it compiles sooner.
            rows, y = jax.tree.map(lambda a: a[: before + 1], (rows, y))
            max_gaps = inputs.get("max_gaps")
            if arima_predictions := self._arima_predictions(rows, y, before, max_gaps):
                _, variances, is_valid = arima_predictions
                return is_valid.all() & (variances > 0).all()
        rows, y = jax.tree.map(lambda a: a[:before], (rows, y))
        return self._state_after(rows, y, inputs.get("prefix_length")).is_valid

    def why_not(self, x: Array, before: int, **inputs: Array) -> str:
        y, rows = self._read(x, inputs.get("covariates"), inputs.get("observed"))
        start = self.start(_first_covariates(rows.covariates))
        name = type(self).__name__
        if not start.is_valid:
            return (
                f"{name} starts from its stationary distribution, but its `transition` is not "
                "stationary: it has an eigenvalue of size 1 or more. Mark such states as "
                "`diffuse`, or pass `initial_mean` and `initial_cov`."
            )
        prefix_length = int(inputs.get("prefix_length", before))
        num_unknowns = start.diffuse.shape[1]
        if rows.observed is None:
            num_observed = prefix_length * y.shape[1]
        else:
            num_observed = int(rows.observed[:prefix_length].sum())
        opening = f"{name} works out its {num_unknowns} starting state(s) from the `prefix`"
        needed_length = self._rows_needed(rows, y, prefix_length)
        if needed_length is None:
            names = ", ".join(self.components(rows, len(y)))
            return (
                f"{opening}, but its components ({names}) cannot be told apart, however long the "
                "prefix is. Do two of them have a level, or the same season? Drop one, or make it "
                "stationary."
            )
        hint = ""
        if num_observed >= num_unknowns:
            hint = " Some of those numbers repeat what the others say, or differ too little."
        return (
            f"{opening}, which needs {needed_length} values, but has {prefix_length}, with "
            f"{num_observed} number(s) observed.{hint} The first values have no density, so move "
            f"{needed_length - prefix_length} more into the prefix, or more still if those have "
            "gaps. For a latent series, give the model a proper start, as with `initial_scale=`."
        )

    def _rows_needed(self, rows: Rows, y: Array, prefix_length: int) -> int | None:
        """Returns the shortest length of prefix that determines the start, or None if none does.

        Past the end of `y`, the series is taken to have no gaps and to repeat its covariates.
        """
        num_states = len(self.start(_first_covariates(rows.covariates)).mean)
        num_rows = len(y) + max(_LONGEST_PREFIX_SEARCHED, 4 * num_states)
        index = np.arange(num_rows)
        observed = np.ones((num_rows, y.shape[1]), bool)
        if rows.observed is not None:
            observed[: len(y)] = rows.observed
        extended_rows = Rows(
            None if rows.covariates is None else rows.covariates[index % len(y)],
            jnp.asarray(observed),
            jnp.asarray(index > 0),
        )

        @quick_jit
        def suffices(length: Row) -> Bool[Array, ""]:
            return self._state_after(extended_rows, jnp.zeros(observed.shape), length).is_valid

        if not suffices(num_rows):
            return None
        return bisect.bisect(
            range(num_rows), False, prefix_length + 1, key=lambda length: bool(suffices(length))
        )

    def smooth(self, x: Array, **inputs: Array) -> dict[str, Distribution]:
        y, rows = self._read(x, inputs.get("covariates"), inputs.get("observed"))
        model = self.model()
        start = self.start(_first_covariates(rows.covariates))
        means, covs = smoothing.marginals(model, rows, start, y)
        posteriors: dict[str, Distribution] = {}
        for name, (loading, offset, is_vector) in self.components(rows, len(y)).items():
            loc = offset + (loading @ means[..., None])[..., 0]
            root = jax.vmap(lower_root)(loading @ covs @ loading.mT)
            if is_vector:
                posteriors[name] = MultivariateNormal(loc, scale_tril=root, validate_args=False)
            else:
                posteriors[name] = Normal(loc[:, 0], root[:, 0, 0], validate_args=False)
        return posteriors

    def impute(self, key: PRNGKeyArray, x: Array, **inputs: Array) -> Array:
        y, rows = self._read(x, inputs.get("covariates"), inputs.get("observed"))
        draws = smoothing.draw(
            key, self.model(), rows, self.start(_first_covariates(rows.covariates)), y
        )
        return (draws + self.offset(rows.covariates)).reshape(x.shape)


def _only_rows(rows: Rows, is_included: Bool[Array, " rows"], y: Array) -> Rows:
    """Marks the other rows as unobserved and not advancing, so they leave the state unchanged."""
    observed = jnp.ones(y.shape, bool) if rows.observed is None else rows.observed
    observed = per_row(is_included, y) & observed
    advances = is_included if rows.advances is None else is_included & rows.advances
    return Rows(rows.covariates, observed, advances)
