"""Forecasts and hidden components at each posterior draw, with their times."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._data.alignment import rows_in_time_order
from .._data.calendars import Calendar
from .._data.frames import with_plain_dtype
from .._data.timelines import Timeline
from .._data.times import for_results
from .._data.timeseries.derived import with_blank_future
from .._data.timeseries.record import schedule_of
from .._labelling.future import future_of
from .._numpyro.continuation import StepAxis, has_sites_by_step, map_series, series_in
from .._numpyro.single_steps import Stepwise
from .._numpyro.sites import Trace, observed_series
from .._posterior.forecasts import forecast
from .._posterior.invalid_draws import failed_values, refuse_failures
from .._posterior.posterior import Posterior
from .._util.arrays import Shape, is_float
from ..distribution import AutoregressiveDistribution, events_of, labels_of, layout_of
from ..heads._adapter import as_head
from .coordinates import Axes, of_draws, require_one_time_axis
from .groups import Options, label

if TYPE_CHECKING:
    from xarray import DataArray


def forecasts(
    key: PRNGKeyArray,
    posterior: Posterior,
    trace: Trace,
    axes: dict[str, Axes],
    options: Options,
    horizon: int,
    covariates: Any,
) -> dict[str, "DataArray"]:
    handler = forecast(posterior.model, horizon, covariates=covariates)
    posterior = replace(posterior, model=handler)
    futures = {name: _future(own, options, horizon) for name, own in axes.items()}
    for name, own in axes.items():
        if own.timeline is None and own.d.covariates is not None:  # Only `coords` has the times.
            rows = covariates.get(name) if isinstance(covariates, dict) else covariates
            _require_the_same_times(rows, futures[name])
    if has_sites_by_step(trace) or any(
        own.d.covariates is not None or own.d.order is not None for own in axes.values()
    ):
        posterior.first_trace()  # whose numbers are concrete, so that bad ones raise
    handler.is_checked, latent = True, {k: x for k, x in handler.step_axes.items() if k not in axes}
    paths = posterior.map(lambda at, _: {k: failed_values(at, k) for k in (*axes, *latent)}, key)
    found = {}
    for name, own in axes.items():
        counts = own.mask[(..., *[None] * own.d.event_dim)]
        draws = refuse_failures("forecast", name, *paths[name], counts=counts)
        found[label(name)] = _described(_dated(draws, own.labels, own.time, futures[name]), own)
        found[label(name)].attrs["observed"] = 1
    for name, step_axis in latent.items():
        data, draws = step_axis.data, refuse_failures("forecast", name, *paths[name])
        own = axes_of(step_axis, axes)
        future = schedule_of(data).future(horizon)
        if not step_axis.is_by_series:
            times = schedule_of(data).extended(horizon).timeline.time[-horizon:]
            future = None if times.hasnans else Timeline(times, np.arange(horizon))
        labels = labels_by_step(name, draws.shape[2:], step_axis, own, options)
        found[label(name)] = _described(_dated(draws, labels, own.time, future), own)
    return found


def draws_of(d: AutoregressiveDistribution) -> "DataArray":
    """1,000 draws of a forecast that `d.forecast` made, a few at a time to bound the memory."""
    require_one_time_axis("`forecast_table`", d)
    draws = np.concatenate(
        [d.sample(key, (50,)) for key in jax.random.split(jax.random.key(0), 20)]
    )
    site = {"name": "y", "fn": d, "value": draws[0], "cond_indep_stack": [], "infer": {}}
    axes = Axes.of(site, Options())
    found = _described(_dated(draws[None], axes.labels, axes.time, axes.timeline), axes)
    return found.assign_attrs(observed=1)


def step_axes(posterior: Posterior, trace: Trace) -> dict[str, StepAxis]:
    """The sites that have an entry for each step, found from their shapes on longer data."""
    if not (has_sites_by_step(trace) and series_in((posterior.args, posterior.kwargs))):
        return {}
    args, kwargs = map_series(
        partial(with_blank_future, horizon=1), (posterior.args, posterior.kwargs)
    )
    handler = forecast(posterior.model, 1)
    handler.forecasts_empty_series = True
    handler.is_checked, longer = True, replace(posterior, model=handler, args=args, kwargs=kwargs)
    with suppress(TypeError, ValueError, NotImplementedError):  # It need not be able to go on.
        jax.eval_shape(lambda: longer.first_trace() and None)
    return handler.step_axes


def axes_of(step_axis: StepAxis, axes: dict[str, Axes]) -> Axes:
    """The axes of the observed site that has the same data, or else of the first."""
    return max(
        axes.values(), key=lambda own: labels_of(own.d).schedule == schedule_of(step_axis.data)
    )


def labels_by_step(
    name: str, shape: Shape, step_axis: StepAxis, axes: Axes, options: Options
) -> dict[str, Any]:
    """The dims of a site that has an entry for each step. The caller labels that of time."""
    dims = [f"{label(name)}_dim_{i}" for i in range(len(shape))]
    known = [*axes.batch * step_axis.is_by_series, axes.time]
    dims[step_axis.axis + 1 - len(known) : step_axis.axis + 1] = known
    return {k: axes.labels.get(k, np.asarray(options.labels(k, n))) for k, n in zip(dims, shape)}


def _described(array: "DataArray", axes: Axes) -> "DataArray":
    """With the user's own names for the dims of time and of ids, for `forecast_table`."""
    time, ids = getattr(axes.timeline, "time", None), labels_of(axes.d).ids
    attrs = {"time_dim": axes.time, "time_name": getattr(time, "name", None)}
    if getattr(time, "tz", None) is not None:
        is_local = time.tz_localize(None).normalize().is_unique  # type: ignore[union-attr]
        attrs["local_zone" if is_local else "zone"] = time.tz  # type: ignore[union-attr]
    if axes.batch and ids is not None:
        attrs |= {"id_dim": axes.batch[-1], "id_name": ids.name}
    return array.assign_attrs(
        {name: str(value) for name, value in attrs.items() if value is not None}
    )


def _future(axes: Axes, options: Options, horizon: int) -> Timeline | None:
    require_one_time_axis("`horizon`", d := axes.d)
    if axes.timeline is not None:
        return future_of(events_of(d), labels_of(d), horizon)
    steps = layout_of(d).steps
    times = with_plain_dtype(options.labels(axes.time, steps))[-steps:]
    if axes.time in (options.coords or {}):
        timeline = Timeline.of_rows(f"`coords['{axes.time}']`", times, "weekdays")
    else:
        timeline = Timeline(times, np.arange(steps), Calendar(times[0], 1), is_time=False)
    return timeline.following(d.lengths, horizon)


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


def _on_one_calendar(draws: np.ndarray, axes: Axes, timeline: Timeline) -> np.ndarray:
    """Draws by step as draws by time, with NaN where a series has no step."""
    batch = draws.shape[2 : 2 + len(axes.batch)]
    shape = *batch, timeline.index.shape[-1]
    *series, steps = np.nonzero(np.broadcast_to(axes.in_series, shape))
    found = np.full(
        (*draws.shape[:2], *batch, len(timeline.time), *draws.shape[2 + len(shape) :]),
        np.nan,
        np.result_type(draws, np.float32),
    )
    places = np.broadcast_to(timeline.index, shape)[(*series, steps)]
    each_series: tuple = (slice(None), slice(None), *series)
    found[*each_series, places] = draws[*each_series, steps]
    return found


def smoothed_components(
    key: PRNGKeyArray, posterior: Posterior, axes: dict[str, Axes], options: Options
) -> dict[str, "DataArray"]:
    """A draw of each component at each step, from its marginal given all the data."""
    names = [
        n
        for n, own in axes.items()
        if events_of(own.d).adapted_network.is_exact_under(as_head(own.d.head))
        and not isinstance(own.d, Stepwise)
    ]
    if not names:
        raise ValueError(
            f"`smooth=True` needs one of `ardist.filters` under its own head, but "
            f"{list(axes)} has none."
        )

    def at_draw(trace: Trace, key: PRNGKeyArray) -> dict[tuple[str, str], Array]:
        series = observed_series(trace)
        components = {
            (n, k): component
            for n in names
            for k, component in series[n].smooth(trace[n]["value"]).items()
        }
        keys = jax.random.split(key, len(components))
        return {
            name: component.sample(key) for (name, component), key in zip(components.items(), keys)
        }

    found = {}
    for (name, component), draws in jax.device_get(posterior.map(at_draw, key)).items():
        own, title = axes[name], f"{label(name)}_{component}"
        require_one_time_axis("`smooth=True`", own.d)
        labels: dict[str, Any] = {dim: own.labels[dim] for dim in (*own.batch, own.time)}
        if draws.ndim > 2 + len(labels):
            labels[f"{title}_dim"] = np.asarray(options.labels(f"{title}_dim", draws.shape[-1]))
        steps = range(-len(labels[own.time]), 0)  # The prefix has no labels.
        draws = draws.take(steps, 2 + len(own.batch))
        counts = (own.in_series & own.mask[..., None])[(..., *[None] * (f"{title}_dim" in labels))]
        failed = ~np.isfinite(draws) if is_float(draws) else draws < 0  # Regimes count from 0.
        draws = refuse_failures(f"smoothed {component}", name, draws, failed, counts=counts)
        if own.timeline is not None and not own.has_shared_times:
            labels[own.time] = for_results(own.timeline.time)
            draws = _on_one_calendar(draws, own, own.timeline)
        found[title] = of_draws(draws, labels)
    return found
