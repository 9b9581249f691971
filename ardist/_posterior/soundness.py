"""Refuses a forecast that would be wrong, by what the model does on longer data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro import handlers

from .._numpyro.continuation import ModelFailed, Stretch, continued
from .._numpyro.model_arguments import Arguments
from .._numpyro.series_sites import Ends, observed_series
from .._numpyro.sites import Model, Role, Trace, is_latent, role_of, traced, values_of
from .._util.compat import depends_on
from .future_cells import Cells, readers_of_the_future
from .laws import Span, differ, laws

_LONGER_RUN = 1e-3  # in nats: other shapes round otherwise


def series_made_of_parameters(model: Model, arguments: Arguments, past: Trace) -> list[str]:
    """The observed series whose values depend on a parameter, and so are not the data."""
    gaps = values_of(past, lambda site: role_of(site) is Role.GAPS)
    unknowns = values_of(past, lambda site: is_latent(site) or site["type"] == "param")
    unknowns = {name: value for name, value in unknowns.items() if name not in gaps}

    def observed_values(name: str, unknowns: dict[str, Any]) -> Any:
        with handlers.block():
            return traced(model, arguments, gaps | unknowns, jax.random.key(0))[name]["value"]

    return [
        name
        for name in observed_series(past)
        if depends_on(partial(observed_values, name), unknowns)
    ]


def refuse_series_made_of_parameters(model: Model, arguments: Arguments, past: Trace) -> None:
    if names := series_made_of_parameters(model, arguments, past):
        raise ValueError(
            f"The observed values of '{names[0]}' depend on a parameter, as `y - b * x` does, so "
            "their forecast would not be one of the data. Observe the data themselves, and give "
            "the distribution `covariates=` or `transform=`."
        )


def checked_continuation(
    model: Model,
    longer: Arguments,
    visible: Sequence[Ends],
    past: Trace,
    stretches: Mapping[str, Stretch],
    spans: Mapping[str, Span],
) -> Trace:
    """The model's trace on the `longer` data, without any deterministic site that has no future.

    Args:
        model: A NumPyro model.
        longer: Its arguments, in which each `TimeSeries` reaches over the forecast.
        visible: For each `TimeSeries`, the steps whose values the model's own code sees.
        past: Its trace on the data that were fitted. The values must be concrete.
        stretches: The steps of the observed series that are drawn.
        spans: Those whose law must be right.
    """
    key = jax.random.key(0)
    try:
        trace = continued(key, model, longer, past, stretches)
    except ModelFailed as error:
        filled = longer.with_series(x.filled(np.fmax) for x in map(Cells, longer.series, visible))
        try:
            continued(key, model, filled, past, stretches)
        except ModelFailed:
            raise error from error.__cause__
        raise _reads_the_future(error.site) from error.__cause__
    readers = readers_of_the_future(model, longer, visible, trace, past, spans)
    if names := [name for name in readers if trace[name]["type"] == "sample"]:
        raise _reads_the_future(names[0])
    _refuse_changed_past(past, trace)
    return {name: site for name, site in trace.items() if name not in readers}


def _reads_the_future(name: str) -> ValueError:
    return ValueError(
        f"The forecast of '{name}' would rest on values of a `TimeSeries` that do not exist yet. "
        "If the model takes lags from `data.values`, let a network read them, such as "
        "`networks.Window`. To use another series' forecast, take what `ardist.observe` returns "
        "for it. For a mean or a scale, use `nanmean` and the like."
    )


def _refuse_changed_past(past: Trace, longer: Trace) -> None:
    """The draws are from the posterior only if the horizon leaves the past's density as it was."""
    before, after = laws(past, past, past, {}), laws(longer, longer, past, {})
    for name, law in after.items():
        if longer[name]["type"] == "sample" and differ(before[name].past, law.past, _LONGER_RUN):
            raise ValueError(
                f"The density of the past of '{name}' changes with the horizon, so the draws do "
                "not hold for the longer data. Do not scale by `len(data)`, or by a mean over all "
                "the steps or over `data.covariates`: use a fixed number, or `nanmean` and the "
                "like on `data.values`."
            )
