"""Tests what a model does on longer data, and refuses a forecast that would be wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import jax
import numpy as np
from jaxtyping import Array, PyTree
from numpyro import handlers

from .._numpyro.continuation import ModelFailed, Stretch, continued_trace
from .._numpyro.model_arguments import Arguments
from .._numpyro.series_sites import Ends, observed_series
from .._numpyro.sites import Model, Role, Trace, is_latent, role_of, trace_model, values_of
from .._util.compat import depends_on
from .future_cells import Cells, readers_of_the_future
from .laws import Span, differ, laws

_TOLERANCE = 1e-3  # This is in nats. Arrays of other shapes are rounded differently.


def series_made_of_parameters(model: Model, arguments: Arguments, past: Trace) -> list[str]:
    """Returns the names of the observed series whose values depend on a parameter.

    Such values are not the data. Latent gaps do not count as parameters here.
    """
    gap_values = values_of(past, lambda site: role_of(site) is Role.GAPS)
    unknowns = values_of(past, lambda site: is_latent(site) or site["type"] == "param")
    parameters = {name: value for name, value in unknowns.items() if name not in gap_values}

    def observed_values(name: str, parameters: dict[str, PyTree]) -> Array:
        with handlers.block():
            trace = trace_model(model, arguments, gap_values | parameters, jax.random.key(0))
        return trace[name]["value"]

    return [
        name
        for name in observed_series(past)
        if depends_on(partial(observed_values, name), parameters)
    ]


def refuse_series_made_of_parameters(model: Model, arguments: Arguments, past: Trace) -> None:
    if names := series_made_of_parameters(model, arguments, past):
        raise ValueError(
            f"The observed values of '{names[0]}' depend on a parameter, as `y - b * x` does, so "
            "their forecast would not be a forecast of the data. Observe the data themselves, and "
            "give the distribution `covariates=` or `transform=`."
        )


def checked_continuation(
    model: Model,
    longer: Arguments,
    visible: Sequence[Ends],
    past: Trace,
    stretches: Mapping[str, Stretch],
    spans: Mapping[str, Span],
) -> Trace:
    """Returns the model's trace on `longer`, or raises an error if its forecast would be wrong.

    A deterministic site that reads future values, such as a residual, is left out of the trace.

    Args:
        model: A NumPyro model.
        longer: The model's arguments, in which each `TimeSeries` reaches over the forecast.
        visible: For each `TimeSeries`, the number of steps whose values the model's code sees.
        past: The model's trace on the data that were fitted. Its values must be concrete.
        stretches: For each observed series, the steps that are drawn.
        spans: For each observed series, the steps whose distribution must be right.
    """
    key = jax.random.key(0)
    try:
        trace = continued_trace(key, model, longer, past, stretches)
    except ModelFailed as error:
        # If the model runs once the future cells have values, their NaN was what made it fail.
        all_cells = map(Cells, longer.series, visible)
        filled_arguments = longer.with_series(cells.filled(np.fmax) for cells in all_cells)
        try:
            continued_trace(key, model, filled_arguments, past, stretches)
        except ModelFailed:
            raise error from error.__cause__
        raise _reads_the_future_error(error.site) from error.__cause__
    readers = readers_of_the_future(model, longer, visible, trace, past, spans)
    if names := [name for name in readers if trace[name]["type"] == "sample"]:
        raise _reads_the_future_error(names[0])
    _refuse_changed_past(past, trace)
    return {name: site for name, site in trace.items() if name not in readers}


def _reads_the_future_error(name: str) -> ValueError:
    return ValueError(
        f"The forecast of '{name}' would rest on values of a `TimeSeries` that do not exist yet. "
        "If the model takes lags from `data.values`, let a network read them, such as "
        "`networks.Window`. To use another series' forecast, take what `ardist.observe` returns "
        "for it. For a mean or a scale, use `nanmean` and the like."
    )


def _refuse_changed_past(past: Trace, longer: Trace) -> None:
    """Raises an error if the density of the past differs in the `longer` trace.

    The draws would then not be from the posterior of the model that is forecast.
    """
    past_laws = laws(past, past, past, {})
    for name, law in laws(longer, longer, past, {}).items():
        if longer[name]["type"] == "sample" and differ(past_laws[name].past, law.past, _TOLERANCE):
            raise ValueError(
                f"The density of the past of '{name}' changes with the horizon, so the draws do "
                "not hold for the longer data. Do not scale by `len(data)`, or by a mean over all "
                "the steps or over `data.covariates`: use a fixed number, or `nanmean` and the "
                "like on `data.values`."
            )
