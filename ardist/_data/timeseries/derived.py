"""The other forms of a `TimeSeries` that refits, forecasts and bounds need."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..._util.arrays import is_concrete
from ..frames import show
from ..times import comparable
from .coding import Coding
from .record import TimeSeries, assembled
from .schedules import Schedule, resized


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, init=False, repr=False)
class MaskedSeries(TimeSeries):
    """What `before` shows a model, with the shapes of the whole and lengths that may be traced.

    A distribution reads `whole` in its place, and a handler must cut that.
    """

    whole: TimeSeries

    @classmethod
    def of(cls, whole: TimeSeries, lengths: Int[Array | np.ndarray, "*batch"]) -> MaskedSeries:
        numpy: Any = np if is_concrete(whole, lengths) else jnp
        lengths = numpy.minimum(lengths, whole.lengths)
        by_entry = (..., *[None] * (whole.columns is not None))
        exists, has_begun = np.arange(len(whole)) < lengths[..., None], lengths[..., None] > 0
        masked = {
            "values": numpy.where(exists[by_entry], whole.values, jnp.nan),
            "prefix": numpy.where(has_begun[by_entry], whole.prefix, jnp.nan),
            "lengths": lengths,
        }
        return cls._of(vars(whole) | masked | {"whole": whole})

    @property
    def covariates(self) -> Float[np.ndarray, "*batch rows C"] | None:
        return self.whole.covariates  # They are known ahead.

    @property
    def _unmasked(self) -> TimeSeries:
        return self.whole


def showing(data: TimeSeries, values: Array | np.ndarray) -> MaskedSeries:
    """A model's own code sees these `values`, while a distribution reads `data` as before."""
    return MaskedSeries._of(vars(data) | {"values": values, "whole": data._unmasked})


def undated(data: TimeSeries) -> TimeSeries:
    """Without its times and its future rows, so that windows of one shape share a program."""
    if isinstance(data, MaskedSeries):
        whole = undated(data.whole)
        return data._with(whole=whole, _facts=whole._facts, _covariate_rows=whole._covariate_rows)
    missing = data._facts.missing_covariate and "A covariate is missing for a step"
    facts = replace(data._facts, schedule=None, missing_covariate=missing)
    return data._with(_facts=facts, _covariate_rows=data.covariates)


def covariate_rows_of(data: TimeSeries) -> Float[np.ndarray, "*batch rows C"] | None:
    """Its covariates, with those of the future."""
    return data._covariate_rows


def with_covariate_rows(data: TimeSeries, rows: Any) -> TimeSeries:
    return data._with(_covariate_rows=rows)


def with_classes_of(data: TimeSeries, fitted: Coding) -> TimeSeries:
    """With the indicators that a model was fitted to. `data` may have fewer of their classes."""
    own = data._facts.coding
    if own is None or (coding := own.with_classes_of(fitted)) == own:
        return data
    facts = replace(data._facts, coding=coding, covariate_names=tuple(coding.columns))
    return data._with(_facts=facts, _covariate_rows=own.recoded(data._covariate_rows, coding))


def with_stand_in_future(data: TimeSeries, horizon: int) -> TimeSeries:
    """Repeats the last covariates where a forecast lacks some, for a caller that discards it."""
    if data._covariate_rows is None or not horizon:
        return data
    schedule = data._schedule
    rows = schedule.future_rows(horizon)[..., None]
    known = resized(schedule.flat(data._covariate_rows), rows.max() + 1)
    future, last = (
        np.take_along_axis(known, at, 1) for at in (rows, np.maximum(rows[:, :1] - 1, 0))
    )
    filled = np.where(np.isnan(future), np.nan_to_num(last), future)
    return with_future(data, schedule.unfolded(filled))


def with_steps_ahead(data: TimeSeries, horizon: int, begins: Any = False) -> TimeSeries:
    """`extended`, for a caller that discards the steps whose covariates are missing.

    An empty series stays so, and borrows another's prefix, unless it `begins` at the next step.
    """
    has_prefix = (data._schedule.lengths > 0) | np.ravel(begins)
    schedule = data._schedule.extended(horizon * has_prefix)
    return with_stand_in_future(data, horizon)._with_rows(schedule, data._rows)


def with_future(data: TimeSeries, covariates: Float[np.ndarray, "... horizon C"]) -> TimeSeries:
    """With these `covariates` in the rows after each series' end."""
    shape = (*data._facts.batch_shape, *covariates.shape[-2:])
    try:
        future = np.broadcast_to(covariates, shape)
    except ValueError:
        raise ValueError(
            f"`covariates` replaces the future rows of the `TimeSeries`, so it must broadcast to "
            f"{shape}, but has shape {covariates.shape}. Forecast one scenario at a time."
        ) from None
    return data._with_future(future)


def since(data: TimeSeries, time: Any) -> TimeSeries:
    """Without the steps before `time`, of which the last become the prefix.

    A series keeps more steps if that gives it a prefix without gaps.
    """
    schedule, rows, before, steps = data._schedule, data._rows, data._prefix_size, len(data)
    wanted = np.maximum(schedule.rows_before(time) - before, 0)
    gaps = np.pad(np.isnan(rows).reshape(*rows.shape[:2], -1).any(-1).cumsum(1), [(0, 0), (1, 0)])
    shifts = np.arange(steps + 1)
    is_whole = (gaps[:, before:] == gaps[:, : steps + 1]) & (shifts <= wanted[:, None])
    shift = (is_whole * shifts).max(1)

    def shifted(array: np.ndarray) -> np.ndarray:
        picks = np.minimum(shift[:, None] + np.arange(array.shape[1]), array.shape[1] - 1)
        return array[np.arange(len(array))[:, None], picks]

    width, lengths = schedule.places.shape[1], schedule.lengths - shift
    places = shifted(schedule.places_up_to(width + before + steps))[:, :width]
    covariates = data._covariate_rows
    if covariates is not None:
        covariates = shifted(resized(schedule.flat(covariates), width + before + steps))
    first = int(places[lengths > 0, before].min())
    schedule = replace(schedule, lengths=lengths, places=places, first=first, steps_as_read=None)
    return assembled(data._facts, schedule, shifted(rows), covariates)


def at_steps_of(name: str, data: TimeSeries, schedule: Schedule) -> Float[np.ndarray, "... steps"]:
    """The values of `data` at the steps of `schedule`, by id and time, or NaN where it has none."""
    if data.ids is not None and (schedule.ids is None or not data.ids.equals(schedule.ids)):
        known = "one series" if schedule.ids is None else show(schedule.ids)
        raise ValueError(f"{name} is for the series {show(data.ids)}, but the data have {known}.")
    rows, timeline = data._rows, schedule.timeline
    series, places = np.arange(len(rows))[:, None], data._schedule.places_up_to(rows.shape[1])
    times, wanted = comparable(name, data._schedule.known_times, timeline.time)
    by_time = np.full((len(rows), max(places.max(), len(times)) + 2, *rows.shape[2:]), np.nan)
    by_time[series, places] = rows
    steps = np.broadcast_to(timeline.index, (*schedule.batch_shape, schedule.steps))
    return schedule.unfolded(by_time[series, times.get_indexer(wanted)[schedule.flat(steps)]])
