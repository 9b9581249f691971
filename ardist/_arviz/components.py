"""A filter's hidden components at each posterior draw, with their times."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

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
from .coordinates import Axes, of_draws, require_one_time_axis
from .groups import Options, label

if TYPE_CHECKING:
    from xarray import DataArray


def smoothed_components(
    key: PRNGKeyArray, posterior: Posterior, axes: dict[str, Axes], options: Options
) -> dict[str, DataArray]:
    """A draw of each component at each step, from its marginal given all the data."""
    sites = observed_series(posterior.representative.first_trace())
    if not (names := [name for name in axes if _is_a_filter(sites[name])]):
        raise ValueError(
            f"`smooth=True` needs one of `ardist.filters` under its own head, but "
            f"{list(axes)} has none."
        )

    def at_draw(trace: Trace, key: PRNGKeyArray) -> dict[tuple[str, str], Array]:
        sites = observed_series(trace)
        marginals = {
            (name, component): marginal
            for name in names
            for component, marginal in sites[name].d.smooth(sites[name].value).items()
        }
        keys = jax.random.split(key, len(marginals))
        return {name: marginals[name].sample(key) for name, key in zip(marginals, keys)}

    return {
        f"{label(name)}_{component}": _labelled(posterior, component, draws, axes[name], options)
        for (name, component), draws in posterior.map(at_draw, key, "components").items()
    }


def _is_a_filter(site: SeriesSite) -> bool:
    if not isinstance(site, AutoregressiveSite):
        return False
    return events_of(site.d).adapted_network.is_exact_under(as_head(site.d.head))


def _labelled(
    posterior: Posterior, component: str, draws: np.ndarray, axes: Axes, options: Options
) -> DataArray:
    require_one_time_axis("`smooth=True`", axes.site.layout)
    labels: dict[str, Any] = {dim: axes.labels[dim] for dim in (*axes.batch, axes.time)}
    is_kept = axes.in_series & axes.mask[..., None]
    if draws.ndim > 2 + len(labels):
        dim = f"{label(axes.site.name)}_{component}_dim"
        labels[dim], is_kept = np.asarray(options.labels(dim, draws.shape[-1])), is_kept[..., None]
    steps = range(-len(labels[axes.time]), 0)  # The prefix has no labels.
    draws = draws.take(steps, 2 + len(axes.batch))
    attributes = {"component": component, "steps": axes.time}  # for `plots.components`
    attributes |= {} if is_float(draws) else {"regimes": "from 0"}
    failed = ~np.isfinite(draws) if is_float(draws) else draws < 0  # Regimes count from 0.
    draws = posterior.checked(
        f"smoothed {component}", axes.site.name, draws, failed, counts=is_kept
    )
    if axes.timeline is not None and not axes.has_shared_times:
        labels[axes.time] = for_results(axes.timeline.time)
        draws = _on_one_calendar(draws, axes, axes.timeline)
    return of_draws(draws, labels).assign_attrs(attributes)


def _on_one_calendar(draws: np.ndarray, axes: Axes, timeline: Timeline) -> np.ndarray:
    """Draws by step as draws by time, with NaN where a series has no step."""
    batch = draws.shape[2 : 2 + len(axes.batch)]
    shape = *batch, timeline.index.shape[-1]
    *series, steps = np.nonzero(np.broadcast_to(axes.in_series, shape))
    by_time = np.full(
        (*draws.shape[:2], *batch, len(timeline.time), *draws.shape[2 + len(shape) :]),
        np.nan,
        np.result_type(draws, np.float32),
    )
    places = np.broadcast_to(timeline.index, shape)[(*series, steps)]
    each_series: tuple = (slice(None), slice(None), *series)
    by_time[*each_series, places] = draws[*each_series, steps]
    return by_time
