"""What the linear Gaussian filters share: from a model's matrices to a network."""

from __future__ import annotations

import abc
import bisect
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
from ._diffuse import resolve
from ._heads import NormalOfAnySize, normal_outputs
from ._kalman import Model, Rows, Start

# A hidden component, row by row: `offset + loading @ state`, and whether it is a vector.
Component = tuple[Float[Array, "rows K S"], Float[Array, "rows K"] | float, bool]
Predictions = tuple[Float[Array, "rows K"], Float[Array, "rows K K"], Bool[Array, " rows"]]
_LONGEST_SEARCH, _MOST_STATES = 2000, 2048
# With more gaps than this, the Kalman filter is faster than a regressor for each.
_MOST_GAPS_PER_STATE = 2 / 3


class State(NamedTuple):
    mean: Float[Array, " S"]
    cov: Float[Array, "S S"]
    is_valid: Bool[Array, ""]


def _first(covariates: Array | None) -> Array | None:
    return None if covariates is None else covariates[:1].sum(0)


class LinearFilter(AbstractNetwork):
    """A subclass gives its matrices and its start. Scalar steps are vectors of K = 1 here."""

    _counts_gaps: ClassVar[bool] = True

    @abc.abstractmethod
    def model(self) -> Model:
        """Each row's matrices. What the rows share is computed here, outside the loop."""

    @abc.abstractmethod
    def start(self, covariates: Array | None) -> Start:
        """The first state, given the first row's covariates."""

    @abc.abstractmethod
    def components(self, rows: Rows, count: int) -> dict[str, Component]:
        """The components that `smooth` reports, by name."""

    def offset(self, covariates: Float[Array, "*rows C"] | None) -> Array | float:
        """What is added to each value, `(*rows, K)`."""
        return 0.0

    def as_arima(self) -> Arima | None:
        """The same model, if it is an ARIMA whose start is diffuse in its differences alone."""
        return None

    @property
    def size(self) -> int | None:
        """K, the size of a step; None if it depends on a function of the covariates."""
        return 1

    @property
    def lag_states(self) -> int:
        """How many states its periods, lags and differences ask for."""
        return 0

    def __check_init__(self) -> None:
        if (states := self.lag_states) > _MOST_STATES:
            raise ValueError(
                f"This {type(self).__name__} needs {states:,} states, and the limit is "
                f"{_MOST_STATES:,}. For a long season, use `Seasonal(..., harmonics=)`."
            )

    @property
    def varies(self) -> bool:
        """Whether the matrices depend on the covariates."""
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
            needs_float64=True,  # Each variance is a small difference of larger ones.
        )

    def is_exact_under(self, head: object) -> bool:
        # The outputs fit these heads only when none of their parameters is fixed.
        return isinstance(head, Gaussian | MultivariateGaussian | NormalOfAnySize)

    def _read(
        self, x: Array, covariates: Array | None, observed: Array | None
    ) -> tuple[Float[Array, "rows K"], Rows]:
        """The values less their offsets, and their rows."""
        size = len(self.model()(_first(covariates)).observation_cov)
        if x.shape[1:] != ((size,) if size > 1 else ()):
            raise ValueError(
                f"This {type(self).__name__} reads steps of shape {(size,)[: size > 1]}, but got "
                f"{x.shape[1:]}. Use its own `head`, and end `event_shape` with that shape."
            )
        y = x.reshape(len(x), size).astype(default_float()) - self._offsets(covariates, observed)
        if observed is not None:
            observed = observed.reshape(y.shape)
            y = jnp.where(observed, y, 0)
        return y, Rows(covariates, observed, jnp.arange(len(x)) > 0)

    def _offsets(self, covariates: Array | None, observed: Array | None) -> Array | float:
        """A gap needs no covariates, so a NaN among those is kept out of the gradient."""
        if covariates is not None and observed is not None:
            is_gap = ~observed.any(range(1, observed.ndim))
            covariates = jnp.where(is_gap[:, None] & jnp.isnan(covariates), 0, covariates)
        return self.offset(covariates)

    def _fresh(self, covariates: Array | None) -> State:
        mean, cov, diffuse, is_valid = self.start(covariates)
        is_valid = jnp.asarray(is_valid) & (diffuse.shape[1] == 0)
        return State(mean.astype(default_float()), cov.astype(default_float()), is_valid)

    def _run(self, state: State, rows: Rows, y: Array) -> tuple[State, Array, Array]:
        """The state after some rows, and the mean and variance of each."""
        (mean, cov), (locs, variances) = kalman.predict(self.model(), rows, state[:2], y)
        return State(mean, cov, state.is_valid), locs, variances

    def _after(self, rows: Rows, y: Array, length: Row | None = None) -> State:
        """The state after these rows, or after the first `length` of them."""
        start = self.start(_first(rows.covariates))
        if length is not None:
            rows = _only(rows, jnp.arange(len(y)) < length, y)
        if len(y) == 0 or start.diffuse.shape[1] == 0:
            return self._run(self._fresh(_first(rows.covariates)), rows, y)[0]
        last = len(y) - 1 if length is None else length - 1
        mean, cov, is_fixed = resolve(self.model(), rows, start, y, last)
        return State(mean, cov, is_fixed & start.is_valid)

    def _arima_predictions(
        self, rows: Rows, y: Array, first: int, most_gaps: int | None
    ) -> Predictions | None:
        """`predictions` without a covariance matrix, or None if that would be slower or wrong."""
        if rows.observed is not None:
            states = len(self.start(_first(rows.covariates)).mean)
            if most_gaps is None or most_gaps > _MOST_GAPS_PER_STATE * states:
                return None
        arima = self.as_arima()
        if not (arima and arima.is_accurate(y) and len(y) > arima.lost):
            return None
        if rows.observed is None or most_gaps is None:
            found = *arima.predictions(y[:, 0], arima.mean), jnp.ones(len(y) - arima.lost, bool)
        else:
            found = arima.predictions_with_gaps(y[:, 0], rows.observed[:, 0], most_gaps, first)
        locs, variances, is_valid = (jnp.pad(a, (arima.lost, 0))[first:] for a in found)
        return locs[:, None], variances[:, None, None], is_valid & arima.is_valid

    def predictions(
        self, rows: Rows, y: Array, first: int, prefix_length: Row | None, most_gaps: int | None
    ) -> Predictions:
        """The mean and variance of each row from `first` on, and whether it has them."""
        if by_arima := self._arima_predictions(rows, y, first, most_gaps):
            return by_arima
        index, unknowns = jnp.arange(len(y)), self.start(_first(rows.covariates)).diffuse.shape[1]
        if unknowns == 0:
            state, locs, variances = self._run(self._fresh(_first(rows.covariates)), rows, y)
            return locs[first:], variances[first:], state.is_valid & (index[first:] >= 0)
        if prefix_length is not None:
            later, state = index >= prefix_length, self._after(rows, y, prefix_length)
            _, locs, variances = self._run(state, _only(rows, later, y), y)
            return locs[first:], variances[first:], (state.is_valid & later)[first:]
        split = min(max(first, -(-unknowns // y.shape[1])), len(y))
        before, after = (
            jax.tree.map(lambda a, span=span: a[span], (rows, y))
            for span in (slice(split), slice(split, None))
        )
        state, *found = self._run(self._after(*before), after[0]._replace(moves=None), after[1])
        locs, variances = (
            jnp.pad(a, [(split - first, 0)] + [(0, 0)] * (a.ndim - 1)) for a in found
        )
        return locs, variances, state.is_valid & (index[first:] >= split)

    @full_precision()
    def __call__(
        self,
        x: Array,
        covariates: Array | None = None,
        *,
        observed: Array | None = None,
        prefix_length: Row | None = None,
        from_row: int = 0,
        most_gaps: int | None = None,
    ) -> Float[Array, "rows outputs"]:
        y, rows = self._read(x, covariates, observed)
        locs, variances, is_valid = self.predictions(rows, y, from_row, prefix_length, most_gaps)
        locs = locs + jnp.broadcast_to(self._offsets(covariates, observed), y.shape)[from_row:]
        return jax.vmap(normal_outputs)(locs, variances, is_valid)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> State:
        y, known = self._read(prefix, inputs.get("covariates"), inputs.get("observed"))
        return self._after(known, y, inputs.get("prefix_length"))

    def predict(self, cache: State, t: Row, **inputs: Array) -> tuple[Array, State]:
        covariates = inputs.get("covariates")
        if covariates is not None:  # After an empty prefix, the start must be built from these.
            cache = loops.cond(t == 0, lambda: self._fresh(covariates), lambda: cache)
        dynamics, row = self.model()(covariates), Rows(covariates, None, t > 0)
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
        start = self.start(_first(rows.covariates))
        if start.diffuse.shape[1] == 0:
            return jnp.asarray(start.is_valid)
        if "prefix_length" not in inputs:  # The faster route also compiles sooner.
            rows, y = jax.tree.map(lambda a: a[: before + 1], (rows, y))
            if by_arima := self._arima_predictions(rows, y, before, inputs.get("most_gaps")):
                _, variances, is_valid = by_arima
                return is_valid.all() & (variances > 0).all()
        rows, y = jax.tree.map(lambda a: a[:before], (rows, y))
        return self._after(rows, y, inputs.get("prefix_length")).is_valid

    def why_not(self, x: Array, before: int, **inputs: Array) -> str:
        y, rows = self._read(x, inputs.get("covariates"), inputs.get("observed"))
        start, name = self.start(_first(rows.covariates)), type(self).__name__
        if not start.is_valid:
            return (
                f"{name} starts from its stationary distribution, but its `transition` is not "
                "stationary: it has an eigenvalue of size 1 or more. Mark such states as "
                "`diffuse`, or pass `initial_mean` and `initial_cov`."
            )
        before, unknowns = int(inputs.get("prefix_length", before)), start.diffuse.shape[1]
        seen = before * y.shape[1] if rows.observed is None else int(rows.observed[:before].sum())
        facts = f"{name} starts from {unknowns} unknown state(s), which `prefix` must fix"
        if (needed := self._rows_needed(rows, y, before)) is None:
            names = ", ".join(self.components(rows, len(y)))
            return (
                f"{facts}, but its components ({names}) cannot be told apart, however long that "
                "is. Do two of them have a level, or the same season? Drop one, or make it "
                "stationary."
            )
        hint = "" if seen < unknowns else " The rest repeat what is known, or differ too little."
        return (
            f"{facts}. It needs {needed} values, but has {before}, with {seen} number(s) observed."
            f"{hint} The first values have no density, so move {needed - before} more into it, or "
            "more if those have gaps. For a latent series, give it a proper start, as with "
            "`initial_scale=`."
        )

    def _rows_needed(self, rows: Rows, y: Array, before: int) -> int | None:
        """The shortest prefix that would do, if the series went on without gaps."""
        count = len(y) + max(_LONGEST_SEARCH, 4 * len(self.start(_first(rows.covariates)).mean))
        index, covariates = np.arange(count), rows.covariates
        observed = np.ones((count, y.shape[1]), bool)
        observed[: len(y)] = True if rows.observed is None else rows.observed
        longer = Rows(
            None if covariates is None else covariates[index % len(y)],
            jnp.asarray(observed),
            jnp.asarray(index > 0),
        )
        suffices = quick_jit(lambda n: self._after(longer, jnp.zeros(observed.shape), n).is_valid)
        if not suffices(count):
            return None
        return bisect.bisect(range(count), False, before + 1, key=lambda n: bool(suffices(n)))

    def smooth(self, x: Array, **inputs: Array) -> dict[str, Distribution]:
        y, rows = self._read(x, inputs.get("covariates"), inputs.get("observed"))
        means, covs = smoothing.marginals(
            self.model(), rows, self.start(_first(rows.covariates)), y
        )
        found = {}
        for name, (loading, offset, is_vector) in self.components(rows, len(y)).items():
            loc, cov = offset + (loading @ means[..., None])[..., 0], loading @ covs @ loading.mT
            root = jax.vmap(lower_root)(cov)
            found[name] = (
                MultivariateNormal(loc, scale_tril=root, validate_args=False)
                if is_vector
                else Normal(loc[:, 0], root[:, 0, 0], validate_args=False)
            )
        return found

    def impute(self, key: PRNGKeyArray, x: Array, **inputs: Array) -> Array:
        y, rows = self._read(x, inputs.get("covariates"), inputs.get("observed"))
        drawn = smoothing.draw(key, self.model(), rows, self.start(_first(rows.covariates)), y)
        return (drawn + self.offset(rows.covariates)).reshape(x.shape)


def _only(rows: Rows, kept: Bool[Array, " rows"], y: Array) -> Rows:
    """Skips the rows that are not `kept`, which then leave the state as it is."""
    observed = per_row(kept, y) & (
        jnp.ones(y.shape, bool) if rows.observed is None else rows.observed
    )
    return Rows(rows.covariates, observed, kept if rows.moves is None else kept & rows.moves)
