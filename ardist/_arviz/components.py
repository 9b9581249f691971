"""Draws a filter's hidden components at each posterior draw, for `to_arviz(smooth=True)`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._data.timelines import Timeline
from .._data.times import for_results
from .._numpyro.series_sites import AutoregressiveSite, SeriesSite, observed_series
from .._numpyro.sites import Trace
from .._posterior.posterior import Posterior
from .._util.arrays import is_float
from ..distribution import events_of
from ..heads._adapter import as_head
from .coordinates import SiteAxes, labelled_draws, require_one_time_axis
from .groups import Coords, Options, arviz_name

if TYPE_CHECKING:
    from xarray import DataArray


def smoothed_components(
    key: PRNGKeyArray, posterior: Posterior, axes_by_site: dict[str, SiteAxes], options: Options
) -> dict[str, DataArray]:
    """Draws each component at each step from its marginal given all the data.

    The arrays are named `<site>_<component>`.
    """
    sites = observed_series(posterior.representative.first_trace())
    filter_names = [name for name in axes_by_site if _is_a_filter(sites[name])]
    if not filter_names:
        raise ValueError(
            f"`smooth=True` needs one of `ardist.filters` under its own head, but "
            f"{list(axes_by_site)} has none."
        )

    def draw_components(trace: Trace, key: PRNGKeyArray) -> dict[tuple[str, str], Array]:
        sites = observed_series(trace)
        marginals = {
            (name, component): marginal
            for name in filter_names
            for component, marginal in sites[name].d.smooth(sites[name].value).items()
        }
        keys = jax.random.split(key, len(marginals))
        return {name: marginals[name].sample(key) for name, key in zip(marginals, keys)}

    arrays = {}
    for (name, component), draws in posterior.map(draw_components, key, "components").items():
        array = _labelled_component(posterior, component, draws, axes_by_site[name], options)
        arrays[f"{arviz_name(name)}_{component}"] = array
    return arrays


def _is_a_filter(site: SeriesSite) -> bool:
    if not isinstance(site, AutoregressiveSite):
        return False
    return events_of(site.d).adapted_network.is_exact_under(as_head(site.d.head))


def _labelled_component(
    posterior: Posterior, component: str, draws: np.ndarray, axes: SiteAxes, options: Options
) -> DataArray:
    """Checks the draws of one component for failures, and gives them the site's ids and times."""
    require_one_time_axis("`smooth=True`", axes.site.layout)
    labels: Coords = {dim: axes.labels[dim] for dim in (*axes.batch_dims, axes.time_dim)}
    is_checked = axes.is_before_end & axes.mask[..., None]
    if draws.ndim > 2 + len(labels):  # The component is a vector at each step.
        vector_dim = f"{arviz_name(axes.site.name)}_{component}_dim"
        labels[vector_dim] = np.asarray(options.labels(vector_dim, draws.shape[-1]))
        is_checked = is_checked[..., None]
    steps_after_prefix = range(-len(labels[axes.time_dim]), 0)  # The prefix has no labels.
    draws = draws.take(steps_after_prefix, 2 + len(axes.batch_dims))

    attributes = {"component": component, "steps": axes.time_dim}  # `plots.components` reads these.
    if is_float(draws):
        has_failed = ~np.isfinite(draws)
    else:
        attributes["regimes"] = "from 0"
        has_failed = draws < 0
    draws = posterior.checked(
        f"smoothed {component}", axes.site.name, draws, has_failed, counts=is_checked
    )
    if axes.timeline is not None and not axes.has_shared_times:
        labels[axes.time_dim] = for_results(axes.timeline.time)
        draws = _on_one_calendar(draws, axes, axes.timeline)
    return labelled_draws(draws, labels).assign_attrs(attributes)


def _on_one_calendar(draws: np.ndarray, axes: SiteAxes, timeline: Timeline) -> np.ndarray:
    """Moves each series' steps to their times in the panel, with NaN where it has no step."""
    batch_shape = draws.shape[2 : 2 + len(axes.batch_dims)]
    shape = *batch_shape, timeline.index.shape[-1]
    *series_indices, steps = np.nonzero(np.broadcast_to(axes.is_before_end, shape))
    by_time = np.full(
        (*draws.shape[:2], *batch_shape, len(timeline.time), *draws.shape[2 + len(shape) :]),
        np.nan,
        np.result_type(draws, np.float32),
    )
    time_indices = np.broadcast_to(timeline.index, shape)[(*series_indices, steps)]
    leading_index: tuple = (slice(None), slice(None), *series_indices)
    by_time[*leading_index, time_indices] = draws[*leading_index, steps]
    return by_time
