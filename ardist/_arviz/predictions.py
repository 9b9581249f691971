"""The group `predictions`: forecasts with their times."""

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
from .._labelling.future import future_of
from .._numpyro.series_sites import site_outside_a_model
from .._posterior.posterior import Posterior
from .._posterior.step_axes import StepAxis
from .._util.arrays import Shape
from ..distribution import AutoregressiveDistribution, layout_of
from .coordinates import Axes, of_draws, refuse_taken_names, require_one_time_axis
from .groups import Options, label
from .until import Future, Reach, with_covariates_until

if TYPE_CHECKING:
    from xarray import DataArray


class Request(NamedTuple):
    """The arguments of `to_arviz` that describe a forecast. It has `horizon` or else `until`."""

    horizon: int | None
    until: Any
    covariates: Any
    paths_per_draw: int


def predictions(
    key: PRNGKeyArray,
    posterior: Posterior,
    axes: dict[str, Axes],
    options: Options,
    request: Request,
) -> dict[str, DataArray]:
    """The forecast of each observed series in `axes`, and of each site with an entry by step."""
    horizon, until, covariates, paths = request
    futures: dict[str, Future] = {k: partial(_future, own, options) for k, own in axes.items()}
    if horizon is None:
        horizon = _horizon_until(futures, until)
        posterior, covariates = with_covariates_until(posterior, until, horizon, covariates)
    for name, site_axes in axes.items():
        if site_axes.timeline is None:  # Only `coords` has the times.
            rows = covariates.get(name) if isinstance(covariates, dict) else covariates
            _require_the_same_times(rows, futures[name](horizon))
    forecasts, arrays = posterior.forecast(key, horizon, covariates, paths), {}
    for name, site_axes in axes.items():
        is_kept = site_axes.mask[(..., *[None] * site_axes.site.d.event_dim)]
        draws = posterior.checked("forecast", name, *forecasts.draws[name], counts=is_kept)
        array = _on_calendar(draws, site_axes.labels, site_axes, futures[name], until, True)
        arrays[label(name)] = array.assign_attrs(observed=1)
    for name, step_axis in forecasts.step_axes.items():
        draws = posterior.checked("forecast", name, *forecasts.draws[name])
        site_axes = axes_of(step_axis, axes)
        labels = labels_by_step(name, draws.shape[2:], step_axis, site_axes, options)
        future = partial(_future_of_steps, step_axis)
        arrays[label(name)] = _on_calendar(draws, labels, site_axes, future, until, False)
    return {name: _with_paths(array, paths) for name, array in arrays.items()}


def _horizon_until(futures: Mapping[str, Future], until: Any) -> int:
    reaches = {name: Reach.of(future, until) for name, future in futures.items()}
    name = max(reaches, key=lambda name: reaches[name].leads.shape[-1])
    reaches[name].require_a_step(until, futures[name](1))  # type: ignore[arg-type]
    return reaches[name].leads.shape[-1]


def _future_of_steps(step_axis: StepAxis, horizon: int) -> Timeline | None:
    schedule = schedule_of(step_axis.data)
    if step_axis.is_by_series:
        return schedule.future(horizon)
    timeline = schedule.extended(horizon).timeline
    steps = np.arange(len(timeline.time))[-horizon:]
    return None if timeline.time[steps].hasnans else replace(timeline, index=steps)


def _on_calendar(
    draws: np.ndarray, labels: dict[str, Any], axes: Axes, future: Future, until: Any, is_data: bool
) -> DataArray:
    """Forecasts from each series' end, dated. If the site `is_data`, earlier steps are known."""
    axis = 2 + list(labels).index(axes.time)
    if until is None:
        timeline = future(draws.shape[axis])
    else:
        reach = Reach.of(future, until)
        known = _last_values(axes, reach.leads) if is_data else None
        draws, timeline = reach.arranged(draws, axis, known), reach.timeline
    return _dated(draws, labels, axes, timeline)


def _last_values(axes: Axes, leads: np.ndarray) -> np.ndarray:
    """The values at negative `leads` from each series' end, or NaN where they are not known."""
    site, axis = axes.site, len(axes.batch)
    rows = np.broadcast_to(site.prefix_size + site.ends, site.shape[:axis])[..., None] + leads
    history = site.history
    values = np.take_along_axis(history, site.by_entry(rows.clip(0, history.shape[axis] - 1)), axis)
    return np.where(site.by_entry(rows >= 0), values, np.nan)


def _with_paths(array: DataArray, paths: int) -> DataArray:
    """The paths of each draw, which followed each other, as a dim."""
    import xarray as xr

    if paths == 1:
        return array
    refuse_taken_names(map(str, array.dims), ["path"], "`paths_per_draw`")
    values = array.to_numpy().reshape(len(array), -1, paths, *array.shape[2:])
    dims = "chain", "draw", "path", *array.dims[2:]
    return xr.DataArray(values, array.coords, dims, attrs=array.attrs)


def draws_of(d: AutoregressiveDistribution) -> DataArray:
    """1,000 draws of a forecast that `d.forecast` made, a few at a time to bound the memory."""
    require_one_time_axis("`forecast_table`", layout_of(d))
    draws = np.concatenate(
        [d.sample(key, (50,)) for key in jax.random.split(jax.random.key(0), 20)]
    )
    axes = Axes.of(site_outside_a_model(d, draws[0]), Options())
    array = _dated(draws[None], axes.labels, axes, axes.timeline)
    return axes.with_id_columns(array).assign_attrs(observed=1)


def axes_of(step_axis: StepAxis, axes: dict[str, Axes]) -> Axes:
    """The axes of the observed site that has the same data, or else of the first."""
    schedule = schedule_of(step_axis.data)
    return max(axes.values(), key=lambda site_axes: site_axes.site.labels.schedule == schedule)


def labels_by_step(
    name: str, shape: Shape, step_axis: StepAxis, axes: Axes, options: Options
) -> dict[str, Any]:
    """The dims of a site that has an entry for each step. The caller labels that of time."""
    dims = [f"{label(name)}_dim_{i}" for i in range(len(shape))]
    known = [*axes.batch * step_axis.is_by_series, axes.time]
    dims[step_axis.axis + 1 - len(known) : step_axis.axis + 1] = known
    return {k: axes.labels.get(k, np.asarray(options.labels(k, n))) for k, n in zip(dims, shape)}


def _future(axes: Axes, options: Options, horizon: int) -> Timeline | None:
    require_one_time_axis("`horizon`", (site := axes.site).layout)
    if axes.timeline is not None:
        return future_of(site.lengths, site.labels, horizon)
    steps = site.layout.steps
    times = with_plain_dtype(options.labels(axes.time, steps))[-steps:]
    if axes.time in (options.coords or {}):
        timeline = Timeline.of_rows(f"`coords['{axes.time}']`", times, "weekdays")
    else:
        timeline = Timeline(times, np.arange(steps), Calendar(times[0], 1), is_time=False)
    return timeline.following(site.lengths, horizon)


def _require_the_same_times(covariates: Any, future: Timeline | None) -> None:
    if future is not None and future.is_time and future.time.dtype.kind not in "iuf":
        selected = rows_in_time_order("covariates", covariates, future)
        if np.shape(selected) != np.shape(covariates):
            raise ValueError(
                "`covariates` must have only the rows of the forecast, since the times come from "
                f"`coords`, but has shape {np.shape(covariates)}."
            )


def _dated(
    draws: np.ndarray, labels: dict[str, Any], axes: Axes, future: Timeline | None
) -> DataArray:
    """If the series' futures differ, or have no times, the dim of time becomes `lead`."""
    time, axis = axes.time, list(labels).index(axes.time)
    if future is not None and future.is_shared:
        array = of_draws(draws, labels | {time: future.dates})
    else:
        refuse_taken_names(labels, ["lead"], "A forecast without one axis of times")
        leads = np.arange(1, draws.shape[2 + axis] + 1)
        array = of_draws(
            draws, dict(("lead", leads) if k == time else (k, x) for k, x in labels.items())
        )
    array = axes.with_roles(array)
    if future is None:
        return with_attributes(array, "lead", ends_differ=int(axes.ends_differ))
    if not future.is_shared:
        first = axis + 1 - future.index.ndim
        dates = np.broadcast_to(future.dates, draws.shape[2 + first : 3 + axis])
        array = array.assign_coords({time: (array.dims[2 + first : 3 + axis], dates)})
    column = getattr(getattr(axes.timeline, "time", None), "name", None)
    attributes = time_attributes(future.time.rename(time if column is None else column))
    return with_attributes(array, time, **attributes, **future.surroundings())
