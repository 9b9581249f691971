"""Finds the cheapest way to give a model each `TimeSeries` as it stood at an origin.

Slices are always right, but their shapes differ by origin, so each refit would compile again. A
cheaper view is taken only if it gives the same posterior and the same forecasts.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from .._numpyro.continuation import continued
from .._numpyro.series_sites import AutoregressiveSite, SeriesSite, observed_series, series_site
from .._numpyro.sites import Role, Site, Trace, is_observed, role_of
from .._posterior.future_cells import readers_of_the_future, reads_values
from .._posterior.indices import check_indices_of_model, check_indices_of_parts
from .._posterior.laws import cropped
from .._posterior.soundness import checked_continuation
from .rolling import CANNOT_RUN, Rolling, View, first_trace

CHEAPER_VIEWS = View.WHOLE, View.MASKED


class Reach(NamedTuple):
    """A forecast of `horizon` steps from `origin`, with the draws of the origin `refit`."""

    origin: int
    horizon: int
    refit: int


def with_cheapest_view(
    rolling: Rolling, origins: Sequence[int], reaches: dict[View, list[Reach]]
) -> Rolling:
    """Raises if no view gives the right forecasts.

    Args:
        rolling: With the view that is always right.
        origins: All those at which the model is fitted again.
        reaches: For each view that may be taken, the forecasts that it would serve.
    """
    rolling.require_cut_data()
    if rolling.view is View.WHOLE:
        return rolling
    posterior, sliced = rolling.posterior, cache(rolling.sliced_trace)
    may_read_the_future = reads_values(posterior.model, posterior.arguments, rolling.whole_trace)
    for view in (view for view in CHEAPER_VIEWS if view in reaches and rolling.window is None):
        cheaper = replace(rolling, view=view)
        if (
            _can_be_traced(cheaper)
            and all(_has_same_past(cheaper, sliced(origin), origin) for origin in origins)
            and not (
                may_read_the_future
                and any(_reads_the_future(cheaper, reach) for reach in reaches[view])
            )
        ):
            return cheaper
    return _with_checked_slices(rolling, reaches[View.SLICED], may_read_the_future)


def _with_checked_slices(rolling: Rolling, reaches: list[Reach], checks_each: bool) -> Rolling:
    """Between refits, the model's own code sees the new values unless they change its past."""
    at_refits = [reach for reach in reaches if reach.origin == reach.refit]
    between = [reach for reach in reaches if reach.origin != reach.refit]
    if not checks_each:
        at_refits, between = at_refits[:1] + at_refits[1:][-1:], between[:1] + between[1:][-1:]
    for reach in at_refits:
        _require_a_future(rolling, reach)
    for view in (View.SLICED, View.SLICED_AND_MASKED):
        try:
            for reach in between:
                _require_a_future(replace(rolling, view=view), reach)
        except ValueError as error:
            if not checks_each:
                raise
            cause = error
            continue
        furthest = max(reaches, key=lambda reach: reach.origin + reach.horizon)
        _check_indices(rolling := replace(rolling, view=view), furthest)
        return rolling
    raise ValueError(
        "The model takes both lags and a scale or a prior from `data.values`. After a refit the "
        "lags would need new values, which would change that scale. Use `refit_every=1` in "
        "`backtest` and `horizon=1` in `lfo`, or let a network such as `networks.Window` read them."
    ) from cause


def _require_a_future(rolling: Rolling, reach: Reach) -> None:
    origin, posterior = rolling.origin(*reach), rolling.posterior
    if origin.runs_again(past := rolling.sliced_trace(reach.refit)):
        seen = reach.refit if rolling.view is View.SLICED_AND_MASKED else reach.origin
        visible = [data.lengths for data in rolling.slices(seen, reach.refit)]
        stretches, spans = origin.stretches(past, reach.horizon), origin.spans(past, reach.horizon)
        longer = origin.longer(posterior.arguments)
        checked_continuation(posterior.model, longer, visible, past, stretches, spans)


def _check_indices(rolling: Rolling, reach: Reach) -> None:
    origin, model, arguments = (
        rolling.origin(*reach),
        rolling.posterior.model,
        rolling.posterior.arguments,
    )
    past = rolling.sliced_trace(reach.refit)
    site = observed_series(past)[origin.site]
    if not origin.runs_again(past):
        return check_indices_of_parts(site, origin.moved(site))
    longer, stretches = origin.longer(arguments), origin.stretches(past, reach.horizon)
    trace = continued(jax.random.key(0), model, longer, past, stretches)
    check_indices_of_model(model, longer, trace)
    check_indices_of_parts(site, observed_series(trace)[origin.site])


def _reads_the_future(rolling: Rolling, reach: Reach) -> bool:
    """In the whole view, the values up to the origin may be read between refits too."""
    refit = reach.origin if rolling.view is View.WHOLE else reach.refit
    origin, posterior = rolling.origin(reach.origin, reach.horizon, refit), rolling.posterior
    trace, longer = first_trace(posterior.at(origin)), origin.longer(posterior.arguments)
    spans, visible = origin.spans(trace, reach.horizon), rolling.visible(refit)
    readers = readers_of_the_future(posterior.model, longer, visible, trace, trace, spans)
    return any(trace[name]["type"] == "sample" for name in readers)


def _can_be_traced(rolling: Rolling) -> bool:
    """False if the model needs masked values in NumPy."""
    if rolling.view is View.WHOLE:
        return True
    origin = rolling.origin(rolling.first, 0)
    try:
        jax.eval_shape(lambda at: rolling.posterior.at(at).first_trace() and None, origin)
    except CANNOT_RUN:
        return False
    return True


def _has_same_past(rolling: Rolling, sliced: Trace, index: int) -> bool:
    """False too if the model cannot run in this view, as when a mean of masked values is NaN."""
    origin, posterior = rolling.origin(index, 0), rolling.posterior
    try:
        if rolling.view is View.WHOLE:
            return _is_same_model(sliced, rolling.whole_trace, origin.cutoffs, 0)
        trace = first_trace(posterior.at(origin))
        # What is masked cannot leak, but it is summed in float32 and in another order.
        return _has_all_its_data(trace, rolling) and _is_same_model(
            sliced, trace, origin.cutoffs, 1e-5
        )
    except CANNOT_RUN:
        return False


def _has_all_its_data(masked: Trace, rolling: Rolling) -> bool:
    """The steps after a refit are scored or read too, so no site may observe masked values."""
    return all(
        _agree(_data_of(rolling.sites[name]), _data_of(site), 0)
        for name, site in observed_series(masked).items()
    )


def _data_of(site: SeriesSite) -> PyTree:
    return site.observation.values, site.observation.bounds


def _agree(past: PyTree, other: PyTree, rtol: float) -> bool:
    """Whether the arrays of `other` begin with those of `past`, wherever those have numbers."""
    leaves = [jax.tree.leaves(tree) for tree in (past, other)]
    if len(leaves[0]) != len(leaves[1]):
        return False
    for a, b in zip(*leaves):
        a, b = np.asarray(a, float), cropped(b, np.shape(a)).astype(float)
        if a.shape != b.shape or not np.all(np.isclose(a, b, rtol=rtol, atol=0) | np.isnan(a)):
            return False
    return True


def _is_same_model(past: Trace, whole: Trace, cutoffs: Mapping[str, Any], rtol: float) -> bool:
    """A latent site of `whole` may go on past the origin, where nothing that is scored reads it."""
    past, whole = (
        {k: s for k, s in trace.items() if s["type"] == "sample" and role_of(s) is not Role.GAPS}
        for trace in (past, whole)
    )
    return past.keys() == whole.keys() and all(
        _is_same_site(past[name], whole[name], cutoffs.get(name), rtol) for name in past
    )


def _is_same_site(past: Site, whole: Site, cutoff: Any, rtol: float) -> bool:
    agree, before, after = partial(_agree, rtol=rtol), series_site(past), series_site(whole)
    if not agree(past["scale"], whole["scale"]):
        return False
    if before is None or after is None:
        is_uncut = not is_observed(past) or np.shape(past["value"]) == np.shape(whole["value"])
        return is_uncut and agree((past["fn"], past["value"]), (whole["fn"], whole["value"]))
    if cutoff is None:
        cutoff = before.layout.steps
    after = after.up_to(cutoff)
    if np.any(np.minimum(before.ends, cutoff) != after.ends) or not agree(before.mask, after.mask):
        return False
    if isinstance(before, AutoregressiveSite) and isinstance(after, AutoregressiveSite):
        return _is_same_autoregression(before, after, rtol)
    terms = before.up_to(cutoff).terms()
    return np.allclose(terms, cropped(after.terms(), terms.shape), 1e-6 + 10 * rtol, 1e-6)


def _is_same_autoregression(past: AutoregressiveSite, cut: AutoregressiveSite, rtol: float) -> bool:
    """It scores only in the whole's shapes, since each other shape would compile a program."""
    # What came from a `TimeSeries` is the same by construction.
    names = [k for k in ("prefix", "covariates", "context") if k not in past.labels.from_data]
    inputs = ([getattr(site.d, name) for name in (*names, "transform")] for site in (past, cut))
    if not _agree(next(inputs), next(inputs), rtol):
        return False
    if not _agree(_data_of(past), _data_of(cut), rtol):
        return False
    # A function hides the numbers that it closes over, so the two must score alike.
    moved = replace(cut, d=cut.d.replace(network=past.d.network, head=past.d.head))
    return np.allclose(moved.terms(), cut.terms(), 10 * rtol, 10 * rtol)
