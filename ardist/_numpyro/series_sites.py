"""Defines `SeriesSite`, one view of a site that holds autoregressive steps or independent steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution, TransformedDistribution

from .._core.layout import Layout, ValueLayout
from .._core.tokens import after_stop
from .._core.validation import check_first_values
from .._data.labels import Labels
from .._data.timeseries.record import TimeSeries, unmasked
from .._labelling.future import Lengths
from .._util.arrays import Mask, Shape, is_concrete, per_row
from .._util.compiling import quick_jit
from .._util.packing import unpack
from ..distribution import (
    AutoregressiveDistribution,
    events_of,
    labels_of,
    layout_of,
    read_data,
    with_arguments,
    with_events,
)
from .single_steps import SingleSteps
from .sites import (
    OBSERVATION,
    NumPyroWrapper,
    Observation,
    SeriesDistribution,
    Site,
    Trace,
    refuse_repeated_series,
    unwrap,
)

Ends = Int[Array | np.ndarray, "*batch"]  # For each series, this counts the steps that are known.
D = TypeVar("D", AutoregressiveDistribution, SingleSteps)


class Draws(NamedTuple):
    """Holds draws, and a mask of the entries that failed, since under `jit` those cannot raise."""

    values: Array
    failed: Mask


@dataclass(frozen=True)
class SeriesSite(ABC, Generic[D]):
    """A site that holds an observed or latent series, or a batch of them.

    Attributes:
        message: NumPyro's message for the site.
        d: The site's distribution, without NumPyro's wrappers.
        mask: Which series those wrappers keep.
        value: The site's values, with any latent entries filled.
    """

    message: Site
    d: D
    mask: Mask | bool
    value: Any

    @property
    @abstractmethod
    def layout(self) -> ValueLayout: ...

    @property
    @abstractmethod
    def labels(self) -> Labels: ...

    @property
    @abstractmethod
    def exists(self) -> Mask:
        """A mask of the data and the latent values. It is False at padding and at other gaps."""

    @property
    @abstractmethod
    def prefix(self) -> Any:
        """The values before the first step, or None."""

    @property
    @abstractmethod
    def has_inputs_by_step(self) -> bool:
        """Whether the model computes an input for each step, as a forecast then must too."""

    @abstractmethod
    def terms(self) -> Float[Array, "*batch steps"]:
        """Returns the log density of each step, given the earlier steps."""

    @abstractmethod
    def one_step_draws(self, key: PRNGKeyArray) -> Array:
        """Draws the uncensored value of each step, given the values before that step."""

    @abstractmethod
    def up_to(self, ends: Ends) -> Self:
        """Returns a copy of the site that scores only the first `ends` steps of each series."""

    @abstractmethod
    def scoring_all_after(self, ends: Ends) -> Self:
        """Returns a copy that scores `value` at every step from `ends` on, even at a gap."""

    @abstractmethod
    def draw_after(self, key: PRNGKeyArray, ends: Ends, horizon: int) -> Draws:
        """Draws the `horizon` steps from `ends` on, given only the values before `ends`."""

    @abstractmethod
    def with_parameters_of(self, other: Self) -> Self:
        """Returns a copy with the same data, gaps and bounds, under the distribution of `other`."""

    @property
    def name(self) -> str:
        return self.message["name"]

    @property
    def is_observed(self) -> bool:
        return self.message["is_observed"]

    @property
    def observation(self) -> Observation:
        return self.message["infer"].get(OBSERVATION) or Observation(self.value)

    @property
    def lengths(self) -> Lengths:
        """The number of steps in each series, or None if no series is padded."""
        return self.d.lengths

    @property
    def ends(self) -> Ends:
        """The number of steps in each series. Unlike `lengths`, this is never None."""
        lengths = self.layout.steps if self.lengths is None else self.lengths
        return np.asarray(lengths) if is_concrete(lengths) else lengths  # type: ignore[return-value]

    @property
    def shape(self) -> Shape:
        """The shape of all the series, to which the distribution and the values both broadcast."""
        return np.broadcast_shapes(self.d.shape(), np.shape(self.value))

    @property
    def prefix_size(self) -> int:
        return 0 if self.prefix is None else self.prefix.shape[-1 - len(self.layout.step_shape)]

    @property
    def prefix_lengths(self) -> Lengths:
        """How many rows of each series' prefix exist, or None if they all do."""
        return None

    @property
    def scored_mask(self) -> Mask:
        """A mask of the positions that `scored=` keeps. It broadcasts to `(..., *positions)`."""
        return self.observation.scored

    @property
    def has_sampler(self) -> bool:
        return self.observation.has_sampler

    @property
    def is_latent_entry(self) -> np.ndarray:
        """A mask of the entries of an observed series that are drawn at its site of gaps."""
        is_latent = self.observation.is_latent
        return np.zeros(self.layout.event_shape, bool) if is_latent is None else is_latent

    @property
    def is_scored(self) -> np.ndarray:
        """A mask of the positions whose data count in the likelihood, `(..., *positions)`."""
        position_shape = self.layout.position_shape
        step_axes = self.layout.step_axes
        has_data = np.asarray(self.exists).any(step_axes) & ~self.is_latent_entry.any(step_axes)
        is_unmasked = np.reshape(self.mask, np.shape(self.mask) + (1,) * len(position_shape))
        has_term = has_data & np.asarray(self.scored_mask)
        return has_term & is_unmasked & np.ones(self.d.batch_shape + position_shape, bool)

    @property
    def true_values(self) -> np.ndarray:
        """The data, with NaN at the gaps and at the censored values."""
        is_known = np.asarray(self.exists) & ~self.is_latent_entry
        if isinstance(self.d, SingleSteps) and self.d.censoring is not None:
            is_known = is_known & (np.asarray(self.d.censoring.side) == 0)
        values = np.where(is_known, np.asarray(self.value, float), np.nan)
        return np.broadcast_to(values, self.shape)

    @property
    def history(self) -> np.ndarray:
        """The prefix followed by `true_values`."""
        prefix_size = self.prefix_size
        if not prefix_size:
            return self.true_values
        time_axis: int = -self.d.event_dim
        prefix_shape = (*self.shape[:time_axis], prefix_size, *self.layout.step_shape)
        prefix = np.broadcast_to(self.prefix, prefix_shape)
        if self.prefix_lengths is not None:
            # A shorter prefix becomes NaN, since padding separates its rows from the first step.
            prefix_lengths = np.asarray(self.prefix_lengths)[(..., *[None] * self.d.event_dim)]
            prefix = np.where(prefix_lengths == prefix_size, prefix, np.nan)
        return np.concatenate([prefix, self.true_values], time_axis)

    def is_before(self, ends: Ends) -> Mask:
        """Returns a mask of the positions that come before `ends`, `(..., *positions)`."""
        steps = np.arange(self.layout.steps).reshape(self.layout.position_shape)
        return steps < ends.reshape(ends.shape + (1,) * steps.ndim)

    def by_entry(self, flags: Any) -> Any:
        """Adds axes to a mask of positions, so that it broadcasts against each step's entries."""
        return flags[(..., *[None] * len(self.layout.step_shape))]

    def take(self, array: Array | np.ndarray, ends: Ends, horizon: int) -> Array:
        """Returns the `horizon` steps from `ends` on, of an `array` that is shaped like `value`."""
        return take_steps(array, ends[..., None] + np.arange(horizon), len(self.layout.step_shape))

    def take_draws_after(self, ends: Ends, horizon: int) -> Draws:
        """Returns the `horizon` steps from `ends` on, when `value` already holds draws of them."""
        has_failed = failed_entries(self.d, self.value)
        return Draws(self.take(self.value, ends, horizon), self.take(has_failed, ends, horizon))

    def with_value(self, value: Array | np.ndarray) -> Self:
        return replace(self, value=value)

    def as_recorded(self, values: Array) -> Array:
        """Clips true `values` to the bounds of censoring, as the data would record them."""
        if self.observation.bounds is None:
            return values
        lower, upper = self.observation.bounds
        if self.d.is_discrete:  # `Censoring` rounds the bounds of counts outwards too.
            lower, upper = jnp.floor(lower), jnp.ceil(upper)
        return jnp.fmin(jnp.fmax(values, lower), upper).astype(values.dtype)


class AutoregressiveSite(SeriesSite[AutoregressiveDistribution]):
    """A site whose distribution is an `AutoregressiveDistribution`."""

    @property
    def layout(self) -> Layout:
        return layout_of(self.d)

    @property
    def labels(self) -> Labels:
        return labels_of(self.d)

    @property
    def exists(self) -> Mask:
        exists = events_of(self.d).exists
        if self.d.stop_token is None:
            return exists
        stopped_with = unpack(events_of(self.d).aligned().stopped_with)
        return exists & ~after_stop(self.value, self.layout, stopped_with)

    @property
    def scored_mask(self) -> Mask:
        return events_of(self.d).scored_mask

    @property
    def has_sampler(self) -> bool:
        return self.layout.has_sampler

    @property
    def prefix(self) -> Array | None:
        return self.d.prefix

    @property
    def prefix_lengths(self) -> Lengths:
        return self.d.prefix_lengths

    @property
    def has_inputs_by_step(self) -> bool:
        return self.d.covariates is not None and "covariates" not in self.labels.from_data

    def terms(self) -> Float[Array, "*batch steps"]:
        return self.d.step_log_probs(self.value)

    def one_step_draws(self, key: PRNGKeyArray) -> Array:
        self.layout.require_sampler()
        return self.d.conditionals(self.value).sample(key).astype(self.d.dtype)

    def up_to(self, ends: Ends) -> Self:
        return replace(self, d=with_arguments(self.d, lengths=jnp.minimum(self.ends, ends)))

    def scoring_all_after(self, ends: Ends) -> Self:
        d = self._unchecked_distribution()
        if d.observed is not None:
            d = with_arguments(d, observed=d.observed | self.by_entry(~self.is_before(ends)))
        if d.scored is not None:
            d = with_arguments(d, scored=d.scored | ~self.is_before(ends))
        if self.layout.covariates_have_gaps:
            d = with_arguments(d, covariates=jnp.nan_to_num(d.covariates))
        return replace(self, d=d)

    def draw_after(self, key: PRNGKeyArray, ends: Ends, horizon: int) -> Draws:
        future_covariates = None
        if self.d.covariates is not None:
            rows = self.layout.prefix_size + ends[..., None] + np.arange(horizon)
            # Only a gap or the padding may lack covariates, and no caller keeps their draws.
            future_covariates = jnp.nan_to_num(take_steps(self.d.covariates, rows, 1))
        past_d = replace(self, d=self._unchecked_distribution()).up_to(ends).d
        return draw_series(key, past_d.forecast(self.value, horizon, covariates=future_covariates))

    def with_parameters_of(self, other: Self) -> Self:
        return replace(self, d=other.d)

    def moved_to(self, data: TimeSeries) -> Self:
        """Returns the site on `data`, which extend the site's data, with the same latent values.

        Every step then has a term, so the caller must select the terms that it scores.
        """
        # The times are dropped, because their check would refuse a series that has only now begun.
        d = with_events(self.d, events_of(self.d), self.labels.without_times())
        d = with_arguments(d.replace(validate_args=False), data=data, scored=None)
        d, values = read_data(d, "value", data)
        if (is_latent := self.observation.is_latent) is not None:
            values = values.at[is_latent.nonzero()].set(self.value[is_latent.nonzero()])
        message = self.message | {"infer": {}, "fn": d, "value": values}
        return replace(self, message=message, d=d, value=values)

    def _unchecked_distribution(self) -> AutoregressiveDistribution:
        """Returns `d` without labels or validation, since a cut series may not have begun yet."""
        return with_events(self.d, events_of(self.d), Labels()).replace(validate_args=False)


class SingleStepsSite(SeriesSite[SingleSteps]):
    """A site at which `observe` was given a distribution of independent steps."""

    @property
    def layout(self) -> ValueLayout:
        return self.d.layout

    @property
    def labels(self) -> Labels:
        return self.d.labels

    @property
    def exists(self) -> Mask:
        return self.d.exists

    @property
    def prefix(self) -> Array | np.ndarray | None:
        data = self.observation.data
        return None if data is None else unmasked(data).prefix

    @property
    def has_inputs_by_step(self) -> bool:
        return True

    def terms(self) -> Float[Array, "*batch steps"]:
        return self.d.step_log_probs(self.value)

    def one_step_draws(self, key: PRNGKeyArray) -> Array:
        return self.d.sample(key)

    def up_to(self, ends: Ends) -> Self:
        exists = self.exists & self.by_entry(self.is_before(ends))
        return replace(self, d=self.d.replace(exists=exists, lengths=jnp.minimum(self.ends, ends)))

    def scoring_all_after(self, ends: Ends) -> Self:
        is_later = self.is_before(self.ends) & ~self.is_before(ends)
        exists = self.exists | self.by_entry(is_later)
        return replace(self, d=self.d.replace(exists=exists, censoring=None, _validate_args=False))

    def draw_after(self, key: PRNGKeyArray, ends: Ends, horizon: int) -> Draws:
        return self.with_value(self.d.sample(key)).take_draws_after(ends, horizon)

    def with_parameters_of(self, other: Self) -> Self:
        return replace(self, d=self.d.replace(steps=other.d.steps))


def series_site(message: Site) -> SeriesSite | None:
    """Returns the `SeriesSite` of a NumPyro message, or None if the site holds no series."""
    if message["type"] != "sample":
        return None
    d, mask = unwrap(message["fn"])
    if d is None:
        return None
    if isinstance(d, AutoregressiveDistribution):
        return AutoregressiveSite(message, d, mask, message["value"])
    return SingleStepsSite(message, d, mask, message["value"])


def site_outside_a_model(d: SeriesDistribution, value: Array | np.ndarray) -> SeriesSite:
    """Returns the site that would observe `value` under `d`, without running a model."""
    message = {"type": "sample", "name": "y", "fn": d, "value": value, "is_observed": True}
    site = series_site(message | {"infer": {}, "cond_indep_stack": []})
    assert site is not None
    return site


def series_sites(trace: Trace) -> dict[str, SeriesSite]:
    """Returns the observed and latent series of a trace, by name."""
    sites = {name: series_site(message) for name, message in trace.items()}
    return {name: site for name, site in sites.items() if site is not None}


def observed_series(trace: Trace) -> dict[str, SeriesSite]:
    """Returns the observed series of a trace, by name.

    It raises an error if there are none, or if a series is counted repeatedly or hides its steps.
    """
    refuse_repeated_series(trace)
    observed_names = [name for name, site in trace.items() if site.get("is_observed")]
    hidden_names = [name for name in observed_names if _is_transformed_series(trace[name]["fn"])]
    if hidden_names:
        raise ValueError(
            f"The steps of {hidden_names} are hidden inside a `TransformedDistribution`. Pass the "
            "transform to the AutoregressiveDistribution itself, as `transform=`."
        )
    if series := {name: site for name, site in series_sites(trace).items() if site.is_observed}:
        return series
    if observed_names:
        raise ValueError(
            f"The model observes no series, so there is nothing to continue or to score by step. "
            f"If one of {observed_names} has a distribution for each step, write "
            "`ardist.observe(name, d, data)` in place of `numpyro.sample(name, d, obs=...)`."
        )
    raise ValueError(
        "The model observes nothing, so there is nothing to continue or to score by step. Pass it "
        "the data, as when it was fitted."
    )


def check_starts(trace: Trace) -> None:
    """Raises an error if an observed series starts too far from the zeros that fill its lags."""
    for name, site in observed_series(trace).items():
        if isinstance(site, AutoregressiveSite):
            check_first_values(f"'{name}'", site.value, events_of(site.d))


def _is_transformed_series(fn: Distribution) -> bool:
    """Returns True if `fn` is a `TransformedDistribution` of a series, which hides the steps."""
    if isinstance(fn, NumPyroWrapper):
        return _is_transformed_series(fn.base_dist)
    return isinstance(fn, TransformedDistribution) and unwrap(fn.base_dist)[0] is not None


@partial(quick_jit, static_argnums=(2,))
def take_steps(array: Array, steps: Int[Array, "..."], step_rank: int) -> Array:
    """Indexes the time axis of `array`, which is followed by the `step_rank` axes of one step.

    `steps` may have batch axes, to take other steps from each series. Indices are clipped.
    """
    index = steps[(..., *[None] * step_rank)]
    rank = max(array.ndim, index.ndim)
    array, index = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (array, index))
    return jnp.take_along_axis(array, index, -1 - step_rank, mode="clip")


def failed_entries(d: SeriesDistribution, draws: Array) -> Mask:
    """Returns a mask of the `draws` of `d` that failed: NaN, inf, or a -1 outside the support."""
    support = d.support.base_constraint
    numpy: Any = np if is_concrete(draws, support) else jnp  # JAX would compile each operation.
    draws = numpy.asarray(draws)
    with np.errstate(invalid="ignore"):
        is_outside = ~per_row(support(draws), draws)
    return ~numpy.isfinite(draws) | ((draws == -1) & is_outside)


def draw_series(key: PRNGKeyArray, d: AutoregressiveDistribution) -> Draws:
    """Samples `d`, and flags the entries that failed."""
    values = d.sample(key)
    has_failed = failed_entries(d, values)
    if d.is_discrete:  # The support may include -1, so a failure may show only in the density.
        has_failed |= per_row(jnp.isnan(d.step_log_probs(values)), values)
    return Draws(values, has_failed)
