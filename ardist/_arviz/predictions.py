"""The group `predictions`: forecasts with their times."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._data.alignment import rows_in_time_order
from .._data.calendars import Calendar
from .._data.frames import with_plain_dtype
from .._data.timelines import Timeline
from .._data.times import keeps_local_time
from .._data.timeseries.record import schedule_of
from .._data.zones import zone_name
from .._labelling.future import future_of
from .._numpyro.series_sites import site_outside_a_model
from .._posterior.invalid_draws import refuse_failures
from .._posterior.posterior import Posterior
from .._posterior.step_axes import StepAxis
from .._util.arrays import Shape
from ..distribution import AutoregressiveDistribution, layout_of
from .coordinates import Axes, of_draws, refuse_taken_names, require_one_time_axis
from .groups import Options, label

if TYPE_CHECKING:
    from xarray import DataArray


def predictions(
    key: PRNGKeyArray,
    posterior: Posterior,
    axes: dict[str, Axes],
    options: Options,
    horizon: int,
    covariates: Any,
) -> dict[str, "DataArray"]:
    """The forecast of each observed series in `axes`, and of each site with an entry by step."""
    futures = {name: _future(site_axes, options, horizon) for name, site_axes in axes.items()}
    for name, site_axes in axes.items():
        if site_axes.timeline is None:  # Only `coords` has the times.
            rows = covariates.get(name) if isinstance(covariates, dict) else covariates
            _require_the_same_times(rows, futures[name])
    forecasts, arrays = posterior.forecast(key, horizon, covariates), {}
    for name, site_axes in axes.items():
        is_kept = site_axes.mask[(..., *[None] * site_axes.site.d.event_dim)]
        draws = refuse_failures("forecast", name, *forecasts.draws[name], counts=is_kept)
        array = _dated(draws, site_axes.labels, site_axes.time, futures[name])
        arrays[label(name)] = _described(array, site_axes, futures[name]).assign_attrs(observed=1)
    for name, step_axis in forecasts.step_axes.items():
        draws = refuse_failures("forecast", name, *forecasts.draws[name])
        schedule, site_axes = schedule_of(step_axis.data), axes_of(step_axis, axes)
        future = schedule.future(horizon)
        if not step_axis.is_by_series:
            times = schedule.extended(horizon).timeline.time[-horizon:]
            future = None if times.hasnans else Timeline(times, np.arange(horizon))
        labels = labels_by_step(name, draws.shape[2:], step_axis, site_axes, options)
        array = _dated(draws, labels, site_axes.time, future)
        arrays[label(name)] = _described(array, site_axes, future)
    return arrays


def draws_of(d: AutoregressiveDistribution) -> "DataArray":
    """1,000 draws of a forecast that `d.forecast` made, a few at a time to bound the memory."""
    require_one_time_axis("`forecast_table`", layout_of(d))
    draws = np.concatenate(
        [d.sample(key, (50,)) for key in jax.random.split(jax.random.key(0), 20)]
    )
    axes = Axes.of(site_outside_a_model(d, draws[0]), Options())
    array = _dated(draws[None], axes.labels, axes.time, axes.timeline)
    return _described(array, axes, axes.timeline).assign_attrs(observed=1)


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


def _described(array: "DataArray", axes: Axes, future: Timeline | None) -> "DataArray":
    """With the user's own names for the dims of time and of ids, for `forecast_table`."""
    time, ids = getattr(axes.timeline, "time", None), axes.site.labels.ids
    attrs = {"time_dim": axes.time, "time_name": getattr(time, "name", None)}
    if future is not None and (zone := getattr(future.time, "tz", None)) is not None:
        attrs["local_zone" if keeps_local_time(future.time) else "zone"] = zone_name(zone) or zone
    if axes.batch and ids is not None:
        attrs |= {"id_dim": axes.batch[-1], "id_name": ids.name}
    return array.assign_attrs(
        {name: str(value) for name, value in attrs.items() if value is not None}
    )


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
    draws: np.ndarray, labels: dict[str, Any], time: str, future: Timeline | None
) -> "DataArray":
    """If the series' futures differ, or have no times, the dim `time` becomes `lead`."""
    if future is not None and future.is_shared:
        return of_draws(draws, labels | {time: future.dates})
    refuse_taken_names(labels, ["lead"], "A forecast without one axis of times")
    axis = list(labels).index(time)
    leads = np.arange(1, draws.shape[2 + axis] + 1)
    array = of_draws(
        draws, dict(("lead", leads) if k == time else (k, x) for k, x in labels.items())
    )
    if future is None:
        return array
    first = axis + 1 - future.index.ndim
    dates = np.broadcast_to(future.dates, draws.shape[2 + first : 3 + axis])
    return array.assign_coords({time: (array.dims[2 + first : 3 + axis], dates)})
