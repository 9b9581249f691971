"""Finds the cheapest way to give a model each `TimeSeries` as it stood at an origin.

Slices are always right, but their shapes differ by origin, so each refit would compile again. A
cheaper view is taken only if it gives the same posterior and the same forecasts.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from .._numpyro.continuation import continued_trace
from .._numpyro.series_sites import (
    AutoregressiveSite,
    Ends,
    SeriesSite,
    observed_series,
    series_site,
)
from .._numpyro.sites import Role, Site, Trace, is_observed, role_of
from .._posterior.future_cells import readers_of_the_future, reads_values
from .._posterior.indices import check_indices_of_model, check_indices_of_parts
from .._posterior.laws import cropped
from .._posterior.origins import Origin
from .._posterior.soundness import checked_continuation
from .rolling import CANNOT_RUN, Rolling, View, cropped_first_trace

CHEAPER_VIEWS = View.WHOLE, View.MASKED  # the cheapest first


class PlannedForecast(NamedTuple):
    """A forecast of `horizon` steps from `origin`, with the draws of a refit at `refit_origin`."""

    origin: int
    horizon: int
    refit_origin: int

    @property
    def is_at_refit(self) -> bool:
        return self.origin == self.refit_origin


def with_cheapest_view(
    rolling: Rolling, origins: Sequence[int], forecasts_by_view: dict[View, list[PlannedForecast]]
) -> Rolling:
    """Returns `rolling` with the cheapest view that gives the right forecasts, or else raises.

    Args:
        rolling: The rolling fit, with the view that is always right.
        origins: All the origins at which the model may be fitted again.
        forecasts_by_view: For each view that may be taken, the forecasts that it would serve.
    """
    rolling.refuse_uncut_data()
    if rolling.view is View.WHOLE:
        return rolling
    posterior = rolling.posterior
    sliced_trace = cache(rolling.sliced_trace)
    may_read_the_future = reads_values(posterior.model, posterior.arguments, rolling.whole_trace)
    for view in CHEAPER_VIEWS:
        if view not in forecasts_by_view or rolling.window is not None:
            continue
        candidate = replace(rolling, view=view)
        if not _can_be_traced(candidate):
            continue
        if not all(_has_same_past(candidate, sliced_trace(origin), origin) for origin in origins):
            continue
        if may_read_the_future and any(
            _reads_the_future(candidate, forecast) for forecast in forecasts_by_view[view]
        ):
            continue
        return candidate
    return _with_checked_slices(rolling, forecasts_by_view[View.SLICED], may_read_the_future)


def _with_checked_slices(
    rolling: Rolling, forecasts: list[PlannedForecast], may_read_the_future: bool
) -> Rolling:
    """Returns `rolling` with a sliced view under which the model can make the `forecasts`.

    Between refits the model's own code sees the new values, unless they would change its density
    of the past, as through a scale. In that case they are masked.
    """
    at_refits = [forecast for forecast in forecasts if forecast.is_at_refit]
    between_refits = [forecast for forecast in forecasts if not forecast.is_at_refit]
    if not may_read_the_future:
        at_refits = _first_and_last(at_refits)
        between_refits = _first_and_last(between_refits)
    for forecast in at_refits:
        _check_continuation(rolling, forecast)
    for view in (View.SLICED, View.SLICED_AND_MASKED):
        candidate = replace(rolling, view=view)
        try:
            for forecast in between_refits:
                _check_continuation(candidate, forecast)
        except ValueError as error:
            if not may_read_the_future:
                raise
            last_error = error
            continue
        furthest = max(forecasts, key=lambda forecast: forecast.origin + forecast.horizon)
        _check_indices(candidate, furthest)
        return candidate
    raise ValueError(
        "The model takes both lags and a scale or a prior from `data.values`. After a refit the "
        "lags would need new values, which would change that scale. Use `refit_every=1` in "
        "`backtest` and `horizon=1` in `lfo`, or let a network such as `networks.Window` read the "
        "lags."
    ) from last_error


def _first_and_last(forecasts: list[PlannedForecast]) -> list[PlannedForecast]:
    return forecasts if len(forecasts) <= 2 else [forecasts[0], forecasts[-1]]


def _check_continuation(rolling: Rolling, forecast: PlannedForecast) -> None:
    """Raises if the model must run again on longer data, and would then forecast wrongly."""
    origin = rolling.origin(*forecast)
    past = rolling.sliced_trace(forecast.refit_origin)
    if not origin.runs_again(past):
        return
    is_masked = rolling.view is View.SLICED_AND_MASKED
    visible_until = forecast.refit_origin if is_masked else forecast.origin
    visible = [data.lengths for data in rolling.slices(visible_until, forecast.refit_origin)]
    stretches = origin.stretches(past, forecast.horizon)
    spans = origin.spans(past, forecast.horizon)
    longer_arguments = origin.forecast_arguments(rolling.posterior.arguments)
    checked_continuation(rolling.posterior.model, longer_arguments, visible, past, stretches, spans)


def _check_indices(rolling: Rolling, forecast: PlannedForecast) -> None:
    """Raises if the forecast would index an array past its end, in the model or in a part."""
    origin = rolling.origin(*forecast)
    model = rolling.posterior.model
    past = rolling.sliced_trace(forecast.refit_origin)
    site = observed_series(past)[origin.site]
    if not origin.runs_again(past):
        check_indices_of_parts(site, origin.extend_site(site))
        return
    longer_arguments = origin.forecast_arguments(rolling.posterior.arguments)
    stretches = origin.stretches(past, forecast.horizon)
    longer_trace = continued_trace(jax.random.key(0), model, longer_arguments, past, stretches)
    check_indices_of_model(model, longer_arguments, longer_trace)
    check_indices_of_parts(site, observed_series(longer_trace)[origin.site])


def _reads_the_future(rolling: Rolling, forecast: PlannedForecast) -> bool:
    """Returns True if a sample site would read values that the forecast may not see in this view.

    The whole view shows the values up to the origin, and the masked view those up to the refit.
    """
    visible_until = forecast.origin if rolling.view is View.WHOLE else forecast.refit_origin
    origin = rolling.origin(forecast.origin, forecast.horizon, visible_until)
    posterior = rolling.posterior
    trace = cropped_first_trace(posterior.at(origin))
    longer_arguments = origin.forecast_arguments(posterior.arguments)
    spans = origin.spans(trace, forecast.horizon)
    visible = rolling.visible_steps(visible_until)
    readers = readers_of_the_future(posterior.model, longer_arguments, visible, trace, trace, spans)
    return any(trace[name]["type"] == "sample" for name in readers)


def _can_be_traced(rolling: Rolling) -> bool:
    """Returns False if the model passes the masked values, which are traced, to NumPy."""
    if rolling.view is View.WHOLE:
        return True
    origin = rolling.origin(rolling.first_origin, 0)

    def run_model(traced_origin: Origin) -> None:
        rolling.posterior.at(traced_origin).first_trace()

    try:
        jax.eval_shape(run_model, origin)
    except CANNOT_RUN:
        return False
    return True


def _has_same_past(rolling: Rolling, sliced_trace: Trace, index: int) -> bool:
    """Returns True if this view gives a refit at the origin `index` the same model as slices do.

    It returns False if the model cannot run in this view, as when a mean of masked values is NaN.
    """
    origin = rolling.origin(index, 0)
    try:
        if rolling.view is View.WHOLE:
            return _is_same_model(sliced_trace, rolling.whole_trace, origin.cutoffs, rtol=0)
        masked_trace = cropped_first_trace(rolling.posterior.at(origin))
        # Masked values cannot leak. A tolerance is needed because statistics of the visible ones
        # are summed in float32, and in another order.
        return _observes_all_the_data(masked_trace, rolling) and _is_same_model(
            sliced_trace, masked_trace, origin.cutoffs, rtol=1e-5
        )
    except CANNOT_RUN:
        return False


def _observes_all_the_data(masked_trace: Trace, rolling: Rolling) -> bool:
    """Returns False if a site observes masked values, since its later steps are needed too."""
    return all(
        _is_start_of(_data_of(rolling.sites[name]), _data_of(site), rtol=0)
        for name, site in observed_series(masked_trace).items()
    )


def _data_of(site: SeriesSite) -> PyTree:
    return site.observation.values, site.observation.bounds


def _is_start_of(shorter: PyTree, longer: PyTree, rtol: float) -> bool:
    """Returns True if each array of `longer` begins with that of `shorter`, ignoring its NaNs."""
    shorter_leaves = jax.tree.leaves(shorter)
    longer_leaves = jax.tree.leaves(longer)
    if len(shorter_leaves) != len(longer_leaves):
        return False
    for shorter_leaf, longer_leaf in zip(shorter_leaves, longer_leaves):
        expected = np.asarray(shorter_leaf, float)
        actual = cropped(longer_leaf, np.shape(shorter_leaf)).astype(float)
        if expected.shape != actual.shape:
            return False
        if not np.all(np.isclose(expected, actual, rtol=rtol, atol=0) | np.isnan(expected)):
            return False
    return True


def _is_same_model(sliced: Trace, whole: Trace, cutoffs: Mapping[str, Ends], rtol: float) -> bool:
    """Returns True if the trace on full-length data, cut at `cutoffs`, equals the sliced trace.

    A latent site of `whole` may go on past the origin, where nothing that is scored reads it.
    """
    sliced, whole = _sample_sites_but_gaps(sliced), _sample_sites_but_gaps(whole)
    return sliced.keys() == whole.keys() and all(
        _is_same_site(sliced[name], whole[name], cutoffs.get(name), rtol) for name in sliced
    )


def _sample_sites_but_gaps(trace: Trace) -> Trace:
    return {
        name: site
        for name, site in trace.items()
        if site["type"] == "sample" and role_of(site) is not Role.GAPS
    }


def _is_same_site(sliced: Site, whole: Site, cutoff: Ends | None, rtol: float) -> bool:
    """Returns True if the site on full-length data, cut at `cutoff`, equals the sliced site."""
    is_start_of = partial(_is_start_of, rtol=rtol)
    sliced_series, whole_series = series_site(sliced), series_site(whole)
    if not is_start_of(sliced["scale"], whole["scale"]):
        return False
    if sliced_series is None or whole_series is None:
        if is_observed(sliced) and np.shape(sliced["value"]) != np.shape(whole["value"]):
            return False  # Only a slice can cut this site's data.
        return is_start_of((sliced["fn"], sliced["value"]), (whole["fn"], whole["value"]))
    steps = sliced_series.layout.steps if cutoff is None else cutoff
    cut_series = whole_series.up_to(steps)  # type: ignore[arg-type]
    if np.any(np.minimum(sliced_series.ends, steps) != cut_series.ends):
        return False
    if not is_start_of(sliced_series.mask, cut_series.mask):
        return False
    if isinstance(sliced_series, AutoregressiveSite) and isinstance(cut_series, AutoregressiveSite):
        return _is_same_autoregression(sliced_series, cut_series, rtol)
    terms = sliced_series.up_to(steps).terms()  # type: ignore[arg-type]
    cut_terms = cropped(cut_series.terms(), terms.shape)
    return np.allclose(terms, cut_terms, rtol=1e-6 + 10 * rtol, atol=1e-6)


def _is_same_autoregression(
    sliced: AutoregressiveSite, cut: AutoregressiveSite, rtol: float
) -> bool:
    """Returns True if the two sites have the same inputs and data, and parts that score alike.

    Only the full-length site `cut` is scored, since each other shape would compile a program.
    """
    # Inputs that came from a `TimeSeries` are the same by construction.
    names = [
        name for name in ("prefix", "covariates", "context") if name not in sliced.labels.from_data
    ]
    names.append("transform")
    sliced_inputs = [getattr(sliced.d, name) for name in names]
    cut_inputs = [getattr(cut.d, name) for name in names]
    if not _is_start_of(sliced_inputs, cut_inputs, rtol):
        return False
    if not _is_start_of(_data_of(sliced), _data_of(cut), rtol):
        return False
    # A function hides the numbers that it closes over, so the parts are compared by their terms.
    with_sliced_parts = replace(cut, d=cut.d.replace(network=sliced.d.network, head=sliced.d.head))
    return np.allclose(with_sliced_parts.terms(), cut.terms(), rtol=10 * rtol, atol=10 * rtol)
