"""Makes the other forms of a `TimeSeries` that refits, forecasts and censoring bounds need."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from ..._util.arrays import is_concrete
from ..frames import show
from ..times import comparable
from .coding import Coding
from .record import TimeSeries, assemble
from .schedules import Schedule, resized

# This sentence names no series or time, so that data which share a program have equal facts.
SOME_COVARIATE_IS_MISSING = "A covariate is missing for a step"


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, init=False, repr=False)
class MaskedSeries(TimeSeries):
    """A `TimeSeries` that hides its later values from a model's code, but keeps its shapes.

    It shows the values that `TimeSeries.before` would, and its lengths may be traced. A
    distribution reads the unmasked data, `whole`, in its place, so a handler must cut those.
    """

    whole: TimeSeries

    @classmethod
    def of(cls, data: TimeSeries, lengths: Int[Array | np.ndarray, "*batch"]) -> MaskedSeries:
        """Shows only the first `lengths` steps of each series, with NaN after them."""
        numpy: Any = np if is_concrete(data, lengths) else jnp
        lengths = numpy.minimum(lengths, data.lengths)
        is_shown = np.arange(len(data)) < lengths[..., None]
        has_begun = lengths[..., None] > 0
        if data.columns is not None:  # The steps are vectors.
            is_shown, has_begun = is_shown[..., None], has_begun[..., None]
        masked_fields = {
            "values": numpy.where(is_shown, data.values, jnp.nan),
            "prefix": numpy.where(has_begun, data.prefix, jnp.nan),
            "lengths": lengths,
        }
        return cls._of(vars(data) | masked_fields | {"whole": data})

    @property
    def covariates(self) -> Float[np.ndarray, "*batch rows C"] | None:
        """The unmasked covariates, since covariates count as known in advance."""
        return self.whole.covariates

    @property
    def _unmasked(self) -> TimeSeries:
        return self.whole


def with_shown_values(data: TimeSeries, values: Array | np.ndarray) -> MaskedSeries:
    """Returns data that show `values` to a model's code, while a distribution reads `data`."""
    return MaskedSeries._of(vars(data) | {"values": values, "whole": data._unmasked})


def undated(data: TimeSeries) -> TimeSeries:
    """Removes the times and future rows, so that windows of one shape share a compiled program."""
    if isinstance(data, MaskedSeries):
        unmasked = undated(data.whole)
        return data._with(
            whole=unmasked, _facts=unmasked._facts, _covariate_rows=unmasked._covariate_rows
        )
    missing_covariate = SOME_COVARIATE_IS_MISSING if data._facts.missing_covariate else None
    facts = replace(data._facts, schedule=None, missing_covariate=missing_covariate)
    return data._with(_facts=facts, _covariate_rows=data.covariates)


def covariate_rows_of(data: TimeSeries) -> Float[np.ndarray, "*batch rows C"] | None:
    """Returns the covariates of `data`, including the future rows."""
    return data._covariate_rows


def with_covariate_rows(data: TimeSeries, rows: Array | np.ndarray | None) -> TimeSeries:
    """Replaces the covariates of `data`, including the future rows."""
    return data._with(_covariate_rows=rows)


def with_classes_of(data: TimeSeries, fitted_coding: Coding) -> TimeSeries:
    """Recodes the covariates of `data` into the indicators that a model was fitted to.

    `data` may have fewer classes than the model has seen.
    """
    old_coding = data._facts.coding
    if old_coding is None:
        return data
    new_coding = old_coding.with_classes_of(fitted_coding)
    if new_coding == old_coding:
        return data
    facts = replace(data._facts, coding=new_coding, covariate_names=tuple(new_coding.columns))
    rows = old_coding.recoded(data._covariate_rows, new_coding)
    return data._with(_facts=facts, _covariate_rows=rows)


def with_stand_in_future(data: TimeSeries, horizon: int) -> TimeSeries:
    """Fills any missing covariates of the next `horizon` steps with each series' last ones.

    The caller must discard whatever it forecasts for the filled steps.
    """
    if data._covariate_rows is None or not horizon:
        return data
    schedule = data._schedule
    rows = schedule.future_rows(horizon)[..., None]
    covariates = resized(schedule.flat(data._covariate_rows), rows.max() + 1)
    future_covariates = np.take_along_axis(covariates, rows, 1)
    last_covariates = np.take_along_axis(covariates, np.maximum(rows[:, :1] - 1, 0), 1)
    filled_covariates = np.where(
        np.isnan(future_covariates), np.nan_to_num(last_covariates), future_covariates
    )
    return with_future(data, schedule.unfolded(filled_covariates))


def with_steps_ahead(data: TimeSeries, horizon: int, begins_next: ArrayLike = False) -> TimeSeries:
    """Extends `data` as `TimeSeries.extended` does, but fills in covariates that are missing.

    The caller must discard the steps whose covariates were missing. A series of length 0 stays
    empty, and will borrow the prefix of another series, unless `begins_next` says that its first
    step is the next one.
    """
    has_prefix = (data._schedule.lengths > 0) | np.ravel(begins_next)
    schedule = data._schedule.extended(np.where(has_prefix, horizon, 0))
    return with_stand_in_future(data, horizon)._with_rows(schedule, data._rows)


def with_future(data: TimeSeries, covariates: Float[np.ndarray, "... horizon C"]) -> TimeSeries:
    """Returns a copy of `data` that has `covariates` in the rows after the end of each series."""
    shape = (*data._facts.batch_shape, *covariates.shape[-2:])
    try:
        future_covariates = np.broadcast_to(covariates, shape)
    except ValueError:
        raise ValueError(
            f"`covariates` replaces the future rows of the `TimeSeries`, so it must broadcast to "
            f"{shape}, but has shape {covariates.shape}. Forecast one scenario at a time."
        ) from None
    return data._with_future(future_covariates)


def since(data: TimeSeries, time: Hashable) -> TimeSeries:
    """Drops the steps before `time`, except for the last few, which become the prefix.

    If that prefix would have a gap, a series starts earlier, at the latest prefix that has none.
    """
    schedule, rows = data._schedule, data._rows
    prefix_size, steps = data._prefix_size, len(data)
    largest_shift = np.maximum(schedule.rows_before(time) - prefix_size, 0)
    is_gap = np.isnan(rows).reshape(*rows.shape[:2], -1).any(-1)
    gaps_before_row = np.pad(is_gap.cumsum(1), [(0, 0), (1, 0)])
    # Dropping `s` rows of a series leaves it the prefix `rows[s : s + prefix_size]`.
    candidate_shifts = np.arange(steps + 1)
    has_complete_prefix = gaps_before_row[:, prefix_size:] == gaps_before_row[:, : steps + 1]
    is_allowed = has_complete_prefix & (candidate_shifts <= largest_shift[:, None])
    shift = np.where(is_allowed, candidate_shifts, 0).max(1)

    def shift_left(array: np.ndarray) -> np.ndarray:
        source_rows = np.minimum(shift[:, None] + np.arange(array.shape[1]), array.shape[1] - 1)
        return array[np.arange(len(array))[:, None], source_rows]

    width = schedule.places.shape[1]
    lengths = schedule.lengths - shift
    places = shift_left(schedule.places_up_to(width + prefix_size + steps))[:, :width]
    covariates = data._covariate_rows
    if covariates is not None:
        covariates = shift_left(resized(schedule.flat(covariates), width + prefix_size + steps))
    first = int(places[lengths > 0, prefix_size].min())
    schedule = replace(schedule, lengths=lengths, places=places, first=first, steps_as_read=None)
    return assemble(data._facts, schedule, shift_left(rows), covariates)


def at_steps_of(name: str, data: TimeSeries, schedule: Schedule) -> Float[np.ndarray, "... steps"]:
    """Looks up the values of `data` at the steps of another schedule, by id and time.

    The result is NaN where `data` has no value. `name` names `data` in error messages.
    """
    if data.ids is not None and (schedule.ids is None or not data.ids.equals(schedule.ids)):
        expected = "one series" if schedule.ids is None else show(schedule.ids)
        raise ValueError(
            f"{name} is for the series {show(data.ids)}, but the data have {expected}. Under "
            "`PerSeries`, make it a covariate of the panel, and read it from `data.covariates`."
        )
    rows, timeline = data._rows, schedule.timeline
    series = np.arange(len(rows))[:, None]
    places = data._schedule.places_up_to(rows.shape[1])
    data_times, step_times = comparable(name, data._schedule.known_times, timeline.time)
    # The last column stays NaN, for the index -1 of a time that `data` lacks.
    time_count = max(places.max(), len(data_times)) + 2
    values_by_time = np.full((len(rows), time_count, *rows.shape[2:]), np.nan)
    values_by_time[series, places] = rows
    time_index = np.broadcast_to(timeline.index, (*schedule.batch_shape, schedule.steps))
    step_places = data_times.get_indexer(step_times)[schedule.flat(time_index)]
    return schedule.unfolded(values_by_time[series, step_places])
