"""What a model says of its past and of its next steps, as numbers that two runs can compare."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._numpyro.continuation import single_entries
from .._numpyro.latent_gaps import interpolated
from .._numpyro.series_sites import Ends, SeriesSite, series_site
from .._numpyro.sites import Role, Site, Trace, role_of


class Span(NamedTuple):
    """The steps of an observed series that a forecast covers."""

    start: Ends
    stop: Ends


class Law(NamedTuple):
    """A site's log densities, or a deterministic site's values."""

    past: np.ndarray
    future: np.ndarray  # For a site that is no observed series, it holds the past too.
    unit: float = 1.0  # of a difference


def laws(trace: Trace, baseline: Trace, past: Trace, spans: Mapping[str, Span]) -> dict[str, Law]:
    """The law of each site of `trace`, at the values that it has in `baseline`.

    Args:
        trace: A run on data that reach over the forecast.
        baseline: Another such run, or the same.
        past: A run on the data that were fitted.
        spans: For observed series. One that is left out has no future.
    """
    return {
        name: _law(site, baseline[name], past[name], spans.get(name))
        for name, site in trace.items()
        if site["type"] in ("sample", "deterministic")
        and name in baseline.keys() & past.keys()
        and role_of(site) is not Role.GAPS
    }


def _law(site: Site, baseline: Site, past: Site, span: Span | None) -> Law:
    if site["type"] == "deterministic":
        values = _numbers(site["value"])
        unit = np.abs(values).max(initial=0, where=np.isfinite(values))
        return Law(cropped(values, _numbers(past["value"]).shape), values, unit)
    series, fitted = series_site(site), series_site(past)
    if series is None or fitted is None:
        fn = single_entries(site["fn"])
        terms = np.asarray(fn.log_prob(site["value"]), float)
        shape = np.shape(past["value"])
        return Law(cropped(terms, shape[: len(shape) - fn.event_dim]), terms)
    if not series.is_observed:
        terms = np.asarray(series.scoring_all_after(fitted.ends).terms(), float)
        return Law(cropped(terms, fitted.layout.position_shape), terms)
    start, stop = span or (fitted.ends, fitted.ends)
    if np.shape(baseline["value"]) == np.shape(site["value"]):
        series = series.with_value(baseline["value"])
    terms = np.asarray(_without_gaps(series).scoring_all_after(start).up_to(stop).terms(), float)
    is_past = np.asarray(series.is_before(start))
    earlier = cropped(np.where(is_past, terms, 0), fitted.layout.position_shape)
    return Law(earlier, np.where(is_past, 0, terms))


def _numbers(value: Any) -> np.ndarray:
    """A deterministic site may hold any pytree, but only an array has steps."""
    return np.asarray(value if hasattr(value, "shape") else (), float)


def _without_gaps(site: SeriesSite) -> SeriesSite:
    """Any value in the support would do, but one near the others has the most telling density."""
    layout, values = site.layout, np.asarray(site.value, float)
    if np.isfinite(values).all():
        return site
    guess = interpolated(values, layout.steps, layout.step_shape, layout.is_discrete)
    return site.with_value(np.where(np.isfinite(values), values, guess))


def cropped(array: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The first entries along each of the last axes."""
    sizes = shape[max(len(shape) - np.ndim(array), 0) :]
    index: tuple = (..., *(slice(size) for size in sizes))
    return np.asarray(array)[index]


def differ(a: np.ndarray, b: np.ndarray, tolerance: float, unit: float = 1.0) -> bool:
    return a.shape != b.shape or not np.allclose(a, b, tolerance, tolerance * unit, equal_nan=True)
