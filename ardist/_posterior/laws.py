"""Reduces each site of a trace to numbers, its *law*, so that two runs of a model can be compared.

If two runs give a site the same log densities at the same values, the site is taken to have the
same distribution in both.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from .._numpyro.continuation import single_entries
from .._numpyro.latent_gaps import interpolated
from .._numpyro.series_sites import Ends, SeriesSite, series_site
from .._numpyro.sites import Role, Site, Trace, role_of
from .._util.arrays import Shape


class Span(NamedTuple):
    """The steps of an observed series that a forecast covers, from `start` up to before `stop`."""

    start: Ends
    stop: Ends


class Law(NamedTuple):
    """A sample site's log densities, or a deterministic site's values.

    Attributes:
        past: The numbers for the steps that were fitted.
        future: The numbers for the steps of the forecast. Unless the site is an observed series,
            they include those of the past.
        unit: The scale of the absolute tolerance: 1 nat, or the magnitude of the largest value.
    """

    past: np.ndarray
    future: np.ndarray
    unit: float = 1.0


def laws(trace: Trace, baseline: Trace, past: Trace, spans: Mapping[str, Span]) -> dict[str, Law]:
    """Returns the law of each site of `trace`, other than the sites of gaps.

    Args:
        trace: A run of the model on data that reach over the forecast.
        baseline: The run whose values the observed series are scored at. It may be `trace` itself.
        past: A run of the model on the data that were fitted.
        spans: The future steps of each observed series. A series without an entry has no future.
    """
    return {
        name: _law(site, baseline[name], past[name], spans.get(name))
        for name, site in trace.items()
        if site["type"] in ("sample", "deterministic")
        and name in baseline.keys() & past.keys()
        and role_of(site) is not Role.GAPS
    }


def _law(site: Site, baseline_site: Site, past_site: Site, span: Span | None) -> Law:
    if site["type"] == "deterministic":
        values = _as_float_array(site["value"])
        unit = np.abs(values).max(initial=0, where=np.isfinite(values))
        return Law(cropped(values, _as_float_array(past_site["value"]).shape), values, unit)
    series = series_site(site)
    past_series = series_site(past_site)
    if series is None or past_series is None:
        fn = single_entries(site["fn"])
        terms = np.asarray(fn.log_prob(site["value"]), float)
        past_shape = np.shape(past_site["value"])
        return Law(cropped(terms, past_shape[: len(past_shape) - fn.event_dim]), terms)
    past_position_shape = past_series.layout.position_shape
    if not series.is_observed:
        terms = np.asarray(series.scoring_all_after(past_series.ends).terms(), float)
        return Law(cropped(terms, past_position_shape), terms)
    start, stop = (past_series.ends, past_series.ends) if span is None else span
    if np.shape(baseline_site["value"]) == np.shape(site["value"]):
        series = series.with_value(baseline_site["value"])
    terms = np.asarray(_without_gaps(series).scoring_all_after(start).up_to(stop).terms(), float)
    is_past = np.asarray(series.is_before(start))
    past_terms = cropped(np.where(is_past, terms, 0), past_position_shape)
    return Law(past_terms, np.where(is_past, 0, terms))


def _as_float_array(value: object) -> np.ndarray:
    """Converts a deterministic site's value. Any pytree but an array has no steps, so is empty."""
    return np.asarray(value if hasattr(value, "shape") else (), float)


def _without_gaps(site: SeriesSite) -> SeriesSite:
    """Returns the site with its gaps interpolated.

    Any value in the support would do, but the density near the data shows a change most clearly.
    """
    layout = site.layout
    values = np.asarray(site.value, float)
    if np.isfinite(values).all():
        return site
    guess = interpolated(values, layout.steps, layout.step_shape, layout.is_discrete)
    return site.with_value(np.where(np.isfinite(values), values, guess))


def cropped(array: Array | np.ndarray, shape: Shape) -> np.ndarray:
    """Keeps the first entries along the last axes of `array`, up to the sizes in `shape`."""
    sizes = shape[max(len(shape) - np.ndim(array), 0) :]
    index: tuple = (..., *(slice(size) for size in sizes))
    return np.asarray(array)[index]


def differ(a: np.ndarray, b: np.ndarray, tolerance: float, unit: float = 1.0) -> bool:
    """Returns True if the shapes differ, or if `|a - b| > tolerance * (unit + |b|)` anywhere."""
    if a.shape != b.shape:
        return True
    return not np.allclose(a, b, rtol=tolerance, atol=tolerance * unit, equal_nan=True)
