"""A trace for the whole panel, from which results take their shapes and labels."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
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

_LEFTMOST = -100  # a plate's dim, before that of any plate in the model


def series_dim(panel: TimeSeries) -> str:
    return "series" if panel.ids is None else series_dim_for(panel.ids)


def require_the_data_themselves(trace: Trace, data: TimeSeries) -> None:
    for name, site in observed_series(trace).items():
        if site.observation.data is not data or site.shape != data.shape:
            raise ValueError(
                f"Under `PerSeries`, results take their labels from the `TimeSeries`, but '{name}' "
                f"observes something else, of shape {site.shape}. Pass the `TimeSeries` itself to "
                "`ardist.observe`, outside any plate, with `transform=` for logs."
            )


def observations(trace: Trace) -> dict[str, dict[str, Any]]:
    """All that may differ between the observed sites of one series and those of another."""
    found: dict[str, dict[str, Any]] = {}
    for name, message in trace.items():
        if not is_observed(message):
            continue
        if (site := series_site(message)) is None:
            found[name] = {"value": jnp.asarray(message["value"])}
            continue
        found[name] = {"exists": jnp.broadcast_to(site.exists, site.shape), "mask": site.mask}
        found[name]["scored"] = jnp.broadcast_to(site.asks_for_terms, site.layout.position_shape)
        if isinstance(site.d, SingleSteps):
            found[name]["censoring"] = site.d.censoring
        elif _may_jump(site):
            transform = site.d.transform
            found[name]["inner"] = site.value if transform is None else transform.inv(site.value)
    return found


def _may_jump(site: SeriesSite) -> bool:
    return bool(events_of(site.d).adapted_network.start_error(site.prefix_size))


def panel_trace(
    one: Trace, panel: TimeSeries, draw: dict[str, Any], observed: dict[str, Any], is_kept: Any
) -> Trace:
    """The trace `one` of a single series, with the series of `panel` as a plate round every site.

    Args:
        one: Its sites give the names, the order and the plates.
        panel: The data.
        draw: One draw of every series.
        observed: The `observations` of every series.
        is_kept: Which series have draws.
    """
    plate, trace = CondIndepStackFrame(series_dim(panel), _LEFTMOST, len(is_kept)), Trace()
    for name, message in one.items():
        if message["type"] not in ("sample", "deterministic"):
            continue
        if is_observed(message) and (site := series_site(message)) is not None:
            _check_starts(site, panel, observed[name], is_kept)
            own = _stand_in(site, panel, observed[name], is_kept)
            trace[name] = own | {"cond_indep_stack": [plate._replace(dim=-1)]}
            continue
        if any(frame.name == plate.name for frame in message["cond_indep_stack"]):
            raise ValueError(
                f"A result needs the name {plate.name!r} for the series, but a plate has it. The "
                "model is for one series, so drop that plate, or rename it."
            )
        value = observed[name]["value"] if name in observed else draw.get(name, message["value"])
        plates = [plate, *message["cond_indep_stack"]]
        trace[name] = message | {"value": value, "cond_indep_stack": plates}
    return trace


def _check_starts(
    site: SeriesSite, panel: TimeSeries, observed: dict[str, Any], is_kept: np.ndarray
) -> None:
    if isinstance(site, AutoregressiveSite) and "inner" in observed:
        events = replace(events_of(site.d), transform=None, lengths=None, observed=None)
        for series in np.flatnonzero(is_kept):
            values = observed["inner"][series, : site.layout.steps]
            check_first_values(schedule_of(panel).describe(series), values, events)


def _stand_in(site: SeriesSite, panel: TimeSeries, observed: dict[str, Any], is_kept: Any) -> Site:
    """A site that describes the data of all the series. It has no density."""
    names, facts, values = site.labels.names, facts_of(panel), panel.values
    if "columns" in facts.names:
        values = values[..., list(map(facts.names["columns"].index, names["columns"]))]
    own = site.layout
    layout = ValueLayout(
        position_shape=(len(panel),),
        step_shape=own.step_shape,
        dtype=own.dtype,
        is_discrete=own.is_discrete,
        has_masses=own.has_masses,
    )
    labels = replace(labels_of_series(panel), names=names)
    lengths = panel.lengths if facts.is_ragged else None
    d = SingleSteps(None, np.asarray(observed["exists"]), lengths, layout, labels)  # type: ignore[arg-type]
    d = d.replace(censoring=observed.get("censoring"))
    mask = is_kept & np.asarray(observed["mask"])
    scored = np.asarray(observed["scored"])
    infer = {OBSERVATION: Observation(values, panel, scored=scored, has_sampler=site.has_sampler)}
    return site.message | {"fn": d.mask(mask), "value": values, "infer": infer, "scale": None}
