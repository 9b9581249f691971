"""Builds a trace for a whole panel from one series' trace, to give results shapes and labels."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, PyTree
from numpyro.primitives import CondIndepStackFrame

from ..._core.layout import ValueLayout
from ..._core.validation import check_first_values
from ..._data.result_axes import series_dim_for
from ..._data.timeseries.record import TimeSeries, facts_of, schedule_of
from ..._labelling.reading import labels_of_series
from ..._numpyro.series_sites import AutoregressiveSite, SeriesSite, observed_series, series_site
from ..._numpyro.single_steps import SingleSteps
from ..._numpyro.sites import OBSERVATION, Observation, Site, Trace, is_observed
from ...distribution import events_of

# This holds, for one observed site, the arrays that may differ from series to series.
SiteData = dict[str, PyTree]
_LEFTMOST_DIM = -100  # A plate with this dim comes before every plate in the model.


def series_dim(panel: TimeSeries) -> str:
    """Returns the name of the dim that counts the series of `panel` in a result."""
    return "series" if panel.ids is None else series_dim_for(panel.ids)


def require_the_data_themselves(trace: Trace, data: TimeSeries) -> None:
    """Raises an error unless every observed series in `trace` observes `data` itself."""
    for name, site in observed_series(trace).items():
        if site.observation.data is not data or site.shape != data.shape:
            raise ValueError(
                f"Under `PerSeries`, results take their labels from the `TimeSeries`, but '{name}' "
                f"observes something else, of shape {site.shape}. Pass the `TimeSeries` itself to "
                "`ardist.observe`, outside any plate, with `transform=` for logs."
            )


def observed_site_data(trace: Trace) -> dict[str, SiteData]:
    """Returns, for each observed site, the arrays that may differ from series to series."""
    data_by_site: dict[str, SiteData] = {}
    for name, message in trace.items():
        if not is_observed(message):
            continue
        site = series_site(message)
        if site is None:
            data_by_site[name] = {"value": jnp.asarray(message["value"])}
            continue
        site_data: SiteData = {
            "exists": jnp.broadcast_to(site.exists, site.shape),
            "mask": site.mask,
            "scored": jnp.broadcast_to(site.scored_mask, site.layout.position_shape),
        }
        if isinstance(site.d, SingleSteps):
            site_data["censoring"] = site.d.censoring
        elif _starts_from_zero_lags(site):
            transform = site.d.transform
            site_data["untransformed"] = (
                site.value if transform is None else transform.inv(site.value)
            )
        data_by_site[name] = site_data
    return data_by_site


def _starts_from_zero_lags(site: SeriesSite) -> bool:
    """Returns True if the zeros that fill missing lags still affect the site's first step."""
    return bool(events_of(site.d).adapted_network.start_error(site.prefix_size))


def panel_trace(
    series_trace: Trace,
    panel: TimeSeries,
    draw: dict[str, PyTree],
    data_by_site: dict[str, SiteData],
    has_draws: Bool[np.ndarray, " series"],
) -> Trace:
    """Returns a trace in which every site is inside a plate over the series of `panel`.

    Args:
        series_trace: The trace of one series, which gives the sites' names, order and plates.
        panel: The data.
        draw: One draw of every series.
        data_by_site: The `observed_site_data` of all the series, stacked.
        has_draws: A mask of the series whose chains did not fail.
    """
    plate = CondIndepStackFrame(series_dim(panel), _LEFTMOST_DIM, len(has_draws))
    trace: Trace = {}
    for name, message in series_trace.items():
        if message["type"] not in ("sample", "deterministic"):
            continue
        if is_observed(message) and (site := series_site(message)) is not None:
            _check_starts(site, panel, data_by_site[name], has_draws)
            panel_site = _stand_in_site(site, panel, data_by_site[name], has_draws)
            trace[name] = panel_site | {"cond_indep_stack": [plate._replace(dim=-1)]}
            continue
        if any(frame.name == plate.name for frame in message["cond_indep_stack"]):
            raise ValueError(
                f"A result needs the name {plate.name!r} for the series, but a plate has it. The "
                "model is for one series, so drop that plate, or rename it."
            )
        if name in data_by_site:
            value = data_by_site[name]["value"]
        else:
            value = draw.get(name, message["value"])
        plates = [plate, *message["cond_indep_stack"]]
        trace[name] = message | {"value": value, "cond_indep_stack": plates}
    return trace


def _check_starts(
    site: SeriesSite, panel: TimeSeries, site_data: SiteData, has_draws: np.ndarray
) -> None:
    """Raises an error if a series starts too far from the zeros that fill its missing lags."""
    if isinstance(site, AutoregressiveSite) and "untransformed" in site_data:
        events = replace(events_of(site.d), transform=None, lengths=None, observed=None)
        for index in np.flatnonzero(has_draws):
            values = site_data["untransformed"][index, : site.layout.steps]
            check_first_values(schedule_of(panel).describe(index), values, events)


def _stand_in_site(
    site: SeriesSite, panel: TimeSeries, site_data: SiteData, has_draws: np.ndarray
) -> Site:
    """Returns an observed site that describes the data of all the series, but has no density."""
    names = site.labels.names
    facts = facts_of(panel)
    values = panel.values
    if "columns" in facts.names:
        column_order = [facts.names["columns"].index(column) for column in names["columns"]]
        values = values[..., column_order]
    layout = ValueLayout(
        position_shape=(len(panel),),
        step_shape=site.layout.step_shape,
        dtype=site.layout.dtype,
        is_discrete=site.layout.is_discrete,
        has_masses=site.layout.has_masses,
    )
    labels = replace(labels_of_series(panel), names=names)
    lengths = panel.lengths if facts.is_ragged else None
    d = SingleSteps(None, np.asarray(site_data["exists"]), lengths, layout, labels)  # type: ignore[arg-type]
    d = d.replace(censoring=site_data.get("censoring"))
    mask = has_draws & np.asarray(site_data["mask"])
    is_scored = np.asarray(site_data["scored"])
    observation = Observation(values, panel, scored=is_scored, has_sampler=site.has_sampler)
    infer = {OBSERVATION: observation}
    return site.message | {"fn": d.mask(mask), "value": values, "infer": infer, "scale": None}
