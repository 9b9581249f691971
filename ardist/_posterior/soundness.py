"""Refuses a forecast that would be wrong, by what the model does on longer data."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental import checkify
from numpyro import handlers

from .._data.timeseries.derived import showing
from .._data.timeseries.record import TimeSeries, unmasked
from .._numpyro.continuation import ModelFailed, Stretch, continued, replayed
from .._numpyro.model_arguments import Arguments
from .._numpyro.series_sites import Ends, observed_series
from .._numpyro.sites import Model, Role, Trace, is_latent, role_of, traced, values_of
from .._util.compat import trace_dependence
from .laws import Law, Span, differ, laws

# In nats. Summing the same values in another order changes a scale's last digits.
_SAME_RUN, _LONGER_RUN, _REORDERED_RUN = 1e-5, 1e-3, 1e-2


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
        if any(jax.tree.leaves(trace_dependence(partial(observed_values, name), unknowns)[1]))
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
        filled = longer.with_series(map(partial(_filled, np.fmax), longer.series, visible))
        try:
            continued(key, model, filled, past, stretches)
        except ModelFailed:
            raise error from error.__cause__
        raise _reads_the_future(error.site) from error.__cause__
    _refuse_indices_past_the_end(model, longer, trace)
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


def readers_of_the_future(
    model: Model,
    longer: Arguments,
    visible: Sequence[Ends],
    baseline: Trace,
    past: Trace,
    spans: Mapping[str, Span],
) -> list[str]:
    """The sites whose next steps change with the cells of a `TimeSeries` after the `visible` ones.

    A summary such as `nanstd` changes with them too, and is harmless while they are NaN. Unlike a
    lag, it changes the past as well, and does not change if the same values come at later steps.
    """

    def laws_on(series: Any) -> dict[str, Law] | None:
        try:
            with np.errstate(all="ignore"):
                trace = replayed(model, longer.with_series(series), baseline)
                return laws(trace, baseline, past, spans)
        except ValueError:  # The model does not take these values.
            return None

    expected = laws_on(longer.series) or {}
    lags, summaries = list[str](), list[str]()
    for extreme in (np.fmax, np.fmin):
        filled = laws_on(map(partial(_filled, extreme), longer.series, visible)) or {}
        for name, law in expected.items():
            if name in filled and differ(law.future, filled[name].future, _SAME_RUN, law.unit):
                moves_past = differ(law.past, filled[name].past, _SAME_RUN, law.unit)
                (summaries if moves_past else lags).append(name)
    if summaries:
        delayed = laws_on(map(_delayed, longer.series, visible))
        for name in summaries:
            law = expected[name]
            if not delayed or differ(law.future, delayed[name].future, _REORDERED_RUN, law.unit):
                lags.append(name)
    return [name for name in expected if name in lags]


def _by_series(data: TimeSeries, visible: Ends) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values as `(series, steps, entries)`, and each series' visible steps and its length."""
    lengths = np.reshape(unmasked(data).lengths, (-1, 1, 1))
    values = np.asarray(data.values, float).reshape(len(lengths), len(data), -1)
    return values, np.minimum(np.reshape(visible, (-1, 1, 1)), lengths), lengths


def _filled(extreme: np.ufunc, data: TimeSeries, visible: Ends) -> TimeSeries:
    """With each series' greatest or least visible value in its later cells."""
    values, visible, lengths = _by_series(data, visible)
    steps = np.arange(len(data))[:, None]
    known = np.where(steps < visible, values, np.nan)
    fill = np.nan_to_num(extreme.reduce(known, 1, keepdims=True))
    if extreme is np.fmax:  # A constant series has no other value.
        fill += fill == np.nan_to_num(np.fmin.reduce(known, 1, keepdims=True))
    is_later = (steps >= visible) & (steps < lengths)
    return showing(data, np.where(is_later, fill, values).reshape(data.shape))


def _delayed(data: TimeSeries, visible: Ends) -> TimeSeries:
    """With each series' visible values moved to its last steps."""
    values, visible, lengths = _by_series(data, visible)
    steps = np.arange(len(data))[:, None]
    sources = steps - (lengths - visible)
    moved = np.take_along_axis(values, np.maximum(sources, 0), 1)
    is_kept = (sources >= 0) & (steps < lengths)
    return showing(data, np.where(is_kept, moved, np.nan).reshape(data.shape))


def _refuse_indices_past_the_end(model: Model, longer: Arguments, trace: Trace) -> None:
    """JAX takes the last entry for such an index, and says nothing."""

    def run() -> None:
        replayed(model, longer, trace)

    error, _ = jax.jit(checkify.checkify(run, checkify.index_checks))()
    if (message := error.get()) is not None:
        raise ValueError(
            f"{list(observed_series(trace))} cannot go on: on longer data the model has "
            f"{message.strip()} Give that array an entry for each step of the forecast, or make "
            "it a covariate of the `TimeSeries`. A latent series must reach as far as every "
            "series that reads it."
        )


def _refuse_changed_past(past: Trace, longer: Trace) -> None:
    """The draws are from the posterior only if the horizon leaves the past's density as it was."""
    before, after = laws(past, past, past, {}), laws(longer, longer, past, {})
    for name, law in after.items():
        if longer[name]["type"] == "sample" and differ(before[name].past, law.past, _LONGER_RUN):
            raise ValueError(
                f"The density of the past of '{name}' changes with the horizon, so the draws do "
                "not hold for the longer data. Do not scale by `len(data)` or by a mean over all "
                "steps, and use `nanmean` and the like on `data.values`."
            )
