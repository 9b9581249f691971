"""The record of a site that holds a series, whether its steps are autoregressive or single."""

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
    Site,
    Trace,
    refuse_repeated_series,
    unwrap,
)

Ends = Int[Array | np.ndarray, "*batch"]  # how many steps of each series are known
D = TypeVar("D", AutoregressiveDistribution, SingleSteps)


class Draws(NamedTuple):
    """Under `jit` a draw that fails cannot raise, so its entries are flagged."""

    values: Array
    failed: Mask


@dataclass(frozen=True)
class SeriesSite(ABC, Generic[D]):
    """An observed or latent series.

    Attributes:
        message: NumPyro's own record of the site.
        d: The distribution, without NumPyro's wrappers.
        mask: Which series those wrappers keep.
        value: The values, with any latent entries filled.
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
        """Which entries are data or latent values: no padding, and no gap that is left out."""

    @property
    @abstractmethod
    def prefix(self) -> Any:
        """The values before the first step, or None."""

    @property
    @abstractmethod
    def has_inputs_by_step(self) -> bool:
        """Whether the model computes something for each step, which later steps need too."""

    @abstractmethod
    def terms(self) -> Float[Array, "*batch steps"]:
        """Each step's log density given the earlier ones."""

    @abstractmethod
    def one_step_draws(self, key: PRNGKeyArray) -> Array:
        """A draw of each step's true value, given the values before it."""

    @abstractmethod
    def up_to(self, ends: Ends) -> Self:
        """The site that scores only so many steps of each series."""

    @abstractmethod
    def scoring_all_after(self, ends: Ends) -> Self:
        """The site that scores `value` from `ends` on, even where the data have no value."""

    @abstractmethod
    def draw_after(self, key: PRNGKeyArray, ends: Ends, horizon: int) -> Draws:
        """The `horizon` steps from `ends` on, given only the values before those."""

    @abstractmethod
    def with_parameters_of(self, other: Self) -> Self:
        """The site with its own data, gaps and bounds, under the distribution of `other`."""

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
        return self.d.lengths

    @property
    def ends(self) -> Ends:
        """`lengths`, also where every series is whole."""
        lengths = self.layout.steps if self.lengths is None else self.lengths
        return np.asarray(lengths) if is_concrete(lengths) else lengths  # type: ignore[return-value]

    @property
    def shape(self) -> Shape:
        """That of all the series, to which both the distribution and the values broadcast."""
        return np.broadcast_shapes(self.d.shape(), np.shape(self.value))

    @property
    def prefix_size(self) -> int:
        return 0 if self.prefix is None else self.prefix.shape[-1 - len(self.layout.step_shape)]

    @property
    def prefix_lengths(self) -> Lengths:
        """How many rows of each series' prefix exist, or None if they all do."""
        return None

    @property
    def asks_for_terms(self) -> Mask:
        """Which positions are not only read. It broadcasts against `(..., *positions)`."""
        return self.observation.scored

    @property
    def has_sampler(self) -> bool:
        return self.observation.has_sampler

    @property
    def is_latent_entry(self) -> np.ndarray:
        """Which entries of an observed series are drawn at its site of gaps."""
        flags = self.observation.is_latent
        return np.zeros(self.layout.event_shape, bool) if flags is None else flags

    @property
    def is_scored(self) -> np.ndarray:
        """Which positions hold data that the likelihood counts, `(..., *positions)`."""
        positions, step_axes = self.layout.position_shape, self.layout.step_axes
        has_values = np.asarray(self.exists).any(step_axes) & ~self.is_latent_entry.any(step_axes)
        is_kept = np.reshape(self.mask, np.shape(self.mask) + (1,) * len(positions))
        has_values = has_values & np.asarray(self.asks_for_terms)
        return has_values & is_kept & np.ones(self.d.batch_shape + positions, bool)

    @property
    def true_values(self) -> np.ndarray:
        """The data, with NaN at the gaps and where the true value is censored."""
        is_known = np.asarray(self.exists) & ~self.is_latent_entry
        if isinstance(self.d, SingleSteps) and self.d.censoring is not None:
            is_known = is_known & (np.asarray(self.d.censoring.side) == 0)
        values = np.where(is_known, np.asarray(self.value, float), np.nan)
        return np.broadcast_to(values, self.shape)

    @property
    def history(self) -> np.ndarray:
        """The prefix, and then the `true_values`."""
        if not (size := self.prefix_size):
            return self.true_values
        axis: int = -self.d.event_dim
        prefix = np.broadcast_to(self.prefix, (*self.shape[:axis], size, *self.layout.step_shape))
        if self.prefix_lengths is not None:  # Its rows do not all lead up to the first step.
            is_whole = np.asarray(self.prefix_lengths)[(..., *[None] * self.d.event_dim)] == size
            prefix = np.where(is_whole, prefix, np.nan)
        return np.concatenate([prefix, self.true_values], axis)

    def is_before(self, ends: Ends) -> Mask:
        """Which positions come before `ends`, `(..., *positions)`."""
        steps = np.arange(self.layout.steps).reshape(self.layout.position_shape)
        return steps < ends.reshape(ends.shape + (1,) * steps.ndim)

    def by_entry(self, flags: Any) -> Any:
        """Flags of positions, with axes that broadcast against the entries of each step."""
        return flags[(..., *[None] * len(self.layout.step_shape))]

    def take(self, array: Any, ends: Ends, horizon: int) -> Array:
        """The `horizon` steps from `ends` on, of an array in the shape of the values."""
        return take_steps(array, ends[..., None] + np.arange(horizon), len(self.layout.step_shape))

    def drawn_after(self, ends: Ends, horizon: int) -> Draws:
        """The steps from `ends` on, where `value` holds draws of them already."""
        failed = failed_entries(self.d, self.value)
        return Draws(self.take(self.value, ends, horizon), self.take(failed, ends, horizon))

    def with_value(self, value: Any) -> Self:
        return replace(self, value=value)

    def as_recorded(self, values: Array) -> Array:
        """True values as the site would record them: at the bound, where they are censored."""
        if (bounds := self.observation.bounds) is None:
            return values
        return jnp.fmin(jnp.fmax(values, bounds[0]), bounds[1]).astype(values.dtype)


class AutoregressiveSite(SeriesSite[AutoregressiveDistribution]):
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
    def asks_for_terms(self) -> Mask:
        return events_of(self.d).asks_for_terms

    @property
    def has_sampler(self) -> bool:
        return self.layout.has_sampler

    @property
    def prefix(self) -> Any:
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
        d = self._unchecked()
        if d.observed is not None:
            d = with_arguments(d, observed=d.observed | self.by_entry(~self.is_before(ends)))
        if d.scored is not None:
            d = with_arguments(d, scored=d.scored | ~self.is_before(ends))
        if self.layout.covariates_have_gaps:
            d = with_arguments(d, covariates=jnp.nan_to_num(d.covariates))
        return replace(self, d=d)

    def draw_after(self, key: PRNGKeyArray, ends: Ends, horizon: int) -> Draws:
        rows = None
        if self.d.covariates is not None:
            steps = self.layout.prefix_size + ends[..., None] + np.arange(horizon)
            # Only a gap or the padding may lack covariates, and no caller keeps their draws.
            rows = jnp.nan_to_num(take_steps(self.d.covariates, steps, 1))
        past = replace(self, d=self._unchecked()).up_to(ends).d
        return draw_series(key, past.forecast(self.value, horizon, covariates=rows))

    def with_parameters_of(self, other: Self) -> Self:
        return replace(self, d=other.d)

    def moved_to(self, data: TimeSeries) -> Self:
        """The site on `data` that go on from its own. It keeps its values of latent entries.

        Every step then has a term, of which the caller takes those that it scores.
        """
        # A series that has begun since then moves, which the times would refuse.
        d = with_events(self.d, events_of(self.d), self.labels.without_times())
        d = with_arguments(d.replace(validate_args=False), data=data, scored=None)
        d, values = read_data(d, "value", data)
        if (is_latent := self.observation.is_latent) is not None:
            values = values.at[is_latent.nonzero()].set(self.value[is_latent.nonzero()])
        message = self.message | {"infer": {}, "fn": d, "value": values}
        return replace(self, message=message, d=d, value=values)

    def _unchecked(self) -> AutoregressiveDistribution:
        """Without labels or validation, since a series that is cut may not have begun."""
        return with_events(self.d, events_of(self.d), Labels()).replace(validate_args=False)


class SingleStepsSite(SeriesSite[SingleSteps]):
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
    def prefix(self) -> Any:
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
        return self.with_value(self.d.sample(key)).drawn_after(ends, horizon)

    def with_parameters_of(self, other: Self) -> Self:
        return replace(self, d=self.d.replace(steps=other.d.steps))


def series_site(message: Site) -> SeriesSite | None:
    """The record of a site, or None if it holds no series."""
    d, mask = unwrap(message["fn"]) if message["type"] == "sample" else (None, True)
    if isinstance(d, AutoregressiveDistribution):
        return AutoregressiveSite(message, d, mask, message["value"])
    return None if d is None else SingleStepsSite(message, d, mask, message["value"])


def site_outside_a_model(d: AutoregressiveDistribution | SingleSteps, value: Any) -> SeriesSite:
    message = {"type": "sample", "name": "y", "fn": d, "value": value, "is_observed": True}
    site = series_site(message | {"infer": {}, "cond_indep_stack": []})
    assert site is not None
    return site


def series_sites(trace: Trace) -> dict[str, SeriesSite]:
    sites = {name: series_site(message) for name, message in trace.items()}
    return {name: site for name, site in sites.items() if site is not None}


def observed_series(trace: Trace) -> dict[str, SeriesSite]:
    """The observed series of a model. It raises if there is none, or if one has no clear steps."""
    refuse_repeated_series(trace)
    observed = [name for name, site in trace.items() if site.get("is_observed")]
    if hidden := [name for name in observed if _is_transformed(trace[name]["fn"])]:
        raise ValueError(
            f"The steps of {hidden} are hidden inside a `TransformedDistribution`. Pass the "
            "transform to the AutoregressiveDistribution itself, as `transform=`."
        )
    if series := {name: site for name, site in series_sites(trace).items() if site.is_observed}:
        return series
    if observed:
        raise ValueError(
            f"The model observes no series, so there is nothing to continue or to score by step. "
            f"If one of {observed} has a distribution for each step, write "
            "`ardist.observe(name, d, data)` in place of `numpyro.sample(name, d, obs=...)`."
        )
    raise ValueError(
        "The model observes nothing, so there is nothing to continue or to score by step. Pass it "
        "the data, as when it was fitted."
    )


def check_starts(trace: Trace) -> None:
    """Raises if an observed series starts too far from its network's lags of zero."""
    for name, site in observed_series(trace).items():
        if isinstance(site, AutoregressiveSite):
            check_first_values(f"'{name}'", site.value, events_of(site.d))


def _is_transformed(fn: Distribution) -> bool:
    """Whether it is ours inside a `TransformedDistribution`, where no step can be told apart."""
    if isinstance(fn, NumPyroWrapper):
        return _is_transformed(fn.base_dist)
    return isinstance(fn, TransformedDistribution) and unwrap(fn.base_dist)[0] is not None


@partial(quick_jit, static_argnums=(2,))
def take_steps(array: Any, steps: Any, step_rank: int) -> Array:
    """`array[..., steps, :]` with `step_rank` last axes, where `steps` has batch axes too."""
    index = steps[(..., *[None] * step_rank)]
    rank = max(array.ndim, index.ndim)
    array, index = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (array, index))
    return jnp.take_along_axis(array, index, -1 - step_rank, mode="clip")


def failed_entries(d: AutoregressiveDistribution | SingleSteps, draws: Array) -> Mask:
    """Which entries of draws of `d` stand for a failure. Among integers that is a stray -1."""
    support = d.support.base_constraint
    numpy: Any = np if is_concrete(draws, support) else jnp  # JAX would compile each operation.
    draws = numpy.asarray(draws)
    with np.errstate(invalid="ignore"):
        is_outside = ~per_row(support(draws), draws)
    return ~numpy.isfinite(draws) | ((draws == -1) & is_outside)


def draw_series(key: PRNGKeyArray, d: AutoregressiveDistribution) -> Draws:
    values = d.sample(key)
    failed = failed_entries(d, values)
    if d.is_discrete:  # -1 may be in the support, so the density is asked too.
        failed |= per_row(jnp.isnan(d.step_log_probs(values)), values)
    return Draws(values, failed)
