"""Builds the group `predictions`: it draws the forecasts, and labels them with their times."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._data.alignment import rows_in_time_order
from .._data.calendars import Calendar
from .._data.frames import with_plain_dtype
from .._data.result_axes import time_attributes, with_attributes
from .._data.timelines import Timeline
from .._data.timeseries.record import schedule_of
from .._labelling.future import timeline_after_end
from .._numpyro.series_sites import site_outside_a_model
from .._posterior.posterior import Posterior
from .._posterior.step_axes import StepAxis
from .._util.arrays import Shape
from ..distribution import AutoregressiveDistribution, layout_of
from .coordinates import (
    SiteAxes,
    labelled_draws,
    refuse_taken_names,
    require_one_time_axis,
    with_dim_replaced,
)
from .groups import Coords, Options, arviz_name
from .until import FutureTimes, Scenario, StepsUntil, Time, with_covariates_until

if TYPE_CHECKING:
    from xarray import DataArray


class ForecastRequest(NamedTuple):
    """The arguments of `to_arviz` that describe a forecast. Either `horizon` or `until` is None."""

    horizon: int | None
    until: Time | None
    covariates: Scenario | None
    paths_per_draw: int


def forecast_arrays(
    key: PRNGKeyArray,
    posterior: Posterior,
    axes_by_site: dict[str, SiteAxes],
    options: Options,
    request: ForecastRequest,
) -> dict[str, DataArray]:
    """Forecasts each observed series, and each other site that has an entry for each step."""
    horizon, until, covariates, paths_per_draw = request
    future_times: dict[str, FutureTimes] = {
        name: partial(_future_times_of_series, axes, options) for name, axes in axes_by_site.items()
    }
    if horizon is None:
        assert until is not None
        horizon = _horizon_until(future_times, until)
        posterior, covariates = with_covariates_until(posterior, until, horizon, covariates)
    for name, axes in axes_by_site.items():
        if axes.timeline is None:  # Only `coords` can have the times.
            rows = covariates.get(name) if isinstance(covariates, dict) else covariates
            _require_only_forecast_rows(rows, future_times[name](horizon))

    forecasts = posterior.forecast(key, horizon, covariates, paths_per_draw)
    arrays = {}
    for name, axes in axes_by_site.items():
        is_checked = axes.mask[(..., *[None] * axes.site.d.event_dim)]
        draws = posterior.checked("forecast", name, *forecasts.draws[name], counts=is_checked)
        array = _on_calendar(draws, axes.labels, axes, future_times[name], until, is_observed=True)
        arrays[arviz_name(name)] = array.assign_attrs(observed=1)
    for name, step_axis in forecasts.step_axes.items():
        draws = posterior.checked("forecast", name, *forecasts.draws[name])
        axes = matching_axes(step_axis, axes_by_site)
        labels = per_step_labels(name, draws.shape[2:], step_axis, axes, options)
        site_times = partial(_future_times_of_step_axis, step_axis)
        arrays[arviz_name(name)] = _on_calendar(
            draws, labels, axes, site_times, until, is_observed=False
        )
    return {name: _with_path_dim(array, paths_per_draw) for name, array in arrays.items()}


def _horizon_until(future_times: Mapping[str, FutureTimes], until: Time) -> int:
    """Returns the number of steps that takes every series of every site to `until`."""
    steps = {name: StepsUntil.of(times, until) for name, times in future_times.items()}
    longest = max(steps, key=lambda name: steps[name].leads.shape[-1])
    steps[longest].require_a_step(until, future_times[longest](1))  # type: ignore[arg-type]
    return steps[longest].leads.shape[-1]


def _future_times_of_step_axis(step_axis: StepAxis, horizon: int) -> Timeline | None:
    """Returns the next times of a site that has an entry for each step, or None if unknown."""
    schedule = schedule_of(step_axis.data)
    if step_axis.is_by_series:
        return schedule.future(horizon)
    timeline = schedule.extended(horizon).timeline
    steps = np.arange(len(timeline.time))[-horizon:]
    return None if timeline.time[steps].hasnans else replace(timeline, index=steps)


def _on_calendar(
    draws: np.ndarray,
    labels: Coords,
    axes: SiteAxes,
    future_times: FutureTimes,
    until: Time | None,
    *,
    is_observed: bool,
) -> DataArray:
    """Dates forecasts that start at each series' end.

    With `until`, they are first moved onto one axis of times. An observed site then holds its data
    at the times before a series' end.
    """
    time_axis = 2 + list(labels).index(axes.time_dim)
    if until is None:
        timeline = future_times(draws.shape[time_axis])
    else:
        steps = StepsUntil.of(future_times, until)
        observed = _last_values(axes, steps.leads) if is_observed else None
        draws = steps.aligned(draws, time_axis, observed)
        timeline = steps.timeline
    return _labelled_forecast(draws, labels, axes, timeline)


def _last_values(axes: SiteAxes, leads: np.ndarray) -> np.ndarray:
    """Returns the values at negative `leads` from each series' end, with NaN where unknown."""
    site = axes.site
    time_axis = len(axes.batch_dims)
    history = site.history
    rows = np.broadcast_to(site.prefix_size + site.ends, site.shape[:time_axis])[..., None] + leads
    rows_in_range = rows.clip(0, history.shape[time_axis] - 1)
    values = np.take_along_axis(history, site.by_entry(rows_in_range), time_axis)
    return np.where(site.by_entry(rows >= 0), values, np.nan)


def _with_path_dim(array: DataArray, paths_per_draw: int) -> DataArray:
    """Splits the dim `draw`, in which the paths of one draw are adjacent, into draw and path."""
    import xarray as xr

    if paths_per_draw == 1:
        return array
    refuse_taken_names(map(str, array.dims), ["path"], "`paths_per_draw`")
    values = array.to_numpy().reshape(len(array), -1, paths_per_draw, *array.shape[2:])
    dims = "chain", "draw", "path", *array.dims[2:]
    return xr.DataArray(values, array.coords, dims, attrs=array.attrs)


def sample_forecast(key: PRNGKeyArray, d: AutoregressiveDistribution) -> DataArray:
    """Returns 1,000 labelled draws of a distribution that `d.forecast` made."""
    require_one_time_axis("`forecast_table`", layout_of(d))
    batch_keys = jax.random.split(key, 20)  # Small batches bound the memory.
    draws = np.concatenate([d.sample(batch_key, (50,)) for batch_key in batch_keys])
    axes = SiteAxes.of(site_outside_a_model(d, draws[0]), Options())
    array = _labelled_forecast(draws[None], axes.labels, axes, axes.timeline)
    return axes.with_id_columns(array).assign_attrs(observed=1)


def matching_axes(step_axis: StepAxis, axes_by_site: dict[str, SiteAxes]) -> SiteAxes:
    """Returns the axes of the observed site with the times of `step_axis`, or else of the first."""
    schedule = schedule_of(step_axis.data)
    for axes in axes_by_site.values():
        if axes.site.labels.schedule == schedule:
            return axes
    return next(iter(axes_by_site.values()))


def per_step_labels(
    name: str, shape: Shape, step_axis: StepAxis, axes: SiteAxes, options: Options
) -> Coords:
    """Returns the dims and labels of a site that has an entry for each step.

    The caller must replace the labels of the dim of time.
    """
    dims = [f"{arviz_name(name)}_dim_{i}" for i in range(len(shape))]
    data_dims = [*axes.batch_dims, axes.time_dim] if step_axis.is_by_series else [axes.time_dim]
    dims[step_axis.axis + 1 - len(data_dims) : step_axis.axis + 1] = data_dims
    return {
        dim: axes.labels.get(dim, np.asarray(options.labels(dim, size)))
        for dim, size in zip(dims, shape)
    }


def _future_times_of_series(axes: SiteAxes, options: Options, horizon: int) -> Timeline | None:
    """Continues the data's times, or else the times in `coords`, or else the count of steps."""
    site = axes.site
    require_one_time_axis("`horizon`", site.layout)
    if axes.timeline is not None:
        return timeline_after_end(site.lengths, site.labels, horizon)
    steps = site.layout.steps
    times = with_plain_dtype(options.labels(axes.time_dim, steps))[-steps:]
    if axes.time_dim in (options.coords or {}):
        timeline = Timeline.of_rows(f"`coords['{axes.time_dim}']`", times, "weekdays")
    else:
        timeline = Timeline(times, np.arange(steps), Calendar(times[0], 1), is_time=False)
    return timeline.following(site.lengths, horizon)


def _require_only_forecast_rows(covariates: Any, future: Timeline | None) -> None:
    """Raises if dated `covariates` have more rows than the forecast, whose dates are `future`."""
    if future is not None and future.is_time and future.time.dtype.kind not in "iuf":
        forecast_rows = rows_in_time_order("covariates", covariates, future)
        if np.shape(forecast_rows) != np.shape(covariates):
            raise ValueError(
                "`covariates` must have only the rows of the forecast, since the times come from "
                f"`coords`, but has shape {np.shape(covariates)}."
            )


def _labelled_forecast(
    draws: np.ndarray, labels: Coords, axes: SiteAxes, future: Timeline | None
) -> DataArray:
    """Labels the draws of a forecast whose times are `future`.

    If the times differ by series, or there are none, the dim of time becomes `lead`.
    """
    time_dim = axes.time_dim
    time_axis = list(labels).index(time_dim)  # not counting the chain and the draw
    if future is not None and future.is_shared:
        array = labelled_draws(draws, labels | {time_dim: future.dates})
    else:
        refuse_taken_names(labels, ["lead"], "A forecast without one axis of times")
        leads = np.arange(1, draws.shape[2 + time_axis] + 1)
        array = labelled_draws(draws, with_dim_replaced(labels, time_dim, "lead", leads))
    array = axes.with_roles(array)
    if future is None:
        return with_attributes(array, "lead", ends_differ=int(axes.ends_differ))
    if not future.is_shared:
        series_and_lead = slice(3 + time_axis - future.index.ndim, 3 + time_axis)
        dates = np.broadcast_to(future.dates, draws.shape[series_and_lead])
        array = array.assign_coords({time_dim: (array.dims[series_and_lead], dates)})
    column = None if axes.timeline is None else axes.timeline.time.name
    attributes = time_attributes(future.time.rename(time_dim if column is None else column))
    return with_attributes(array, time_dim, **attributes, **future.surroundings())
