"""Finds the cheapest way to give a model each `TimeSeries` as it stood at an origin.

`before` is always right, but its shapes differ by origin, so each refit would compile again. A
cheaper way is taken only if it gives the same model at every origin.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree
from numpyro import handlers

from .._numpyro.latent_gaps import Gaps
from .._numpyro.single_steps import Stepwise
from .._numpyro.sites import Site, Trace, is_observed, unwrap, up_to
from .._posterior.posterior import Posterior
from ..distribution import AutoregressiveDistribution, labels_of, layout_of
from .refits import CANNOT_RUN, Refits, Shows


def cheapest_cut(refits: Refits, origins: Iterable[int]) -> Shows:
    if not refits.series_arguments or refits.window is not None:
        return refits.shows
    whole, pasts = _trace(refits.posterior), {}
    for shows in (Shows.ALL, Shows.MASKED):
        if shows is Shows.MASKED and not _can_be_traced(refits):
            break
        for origin in origins:
            if origin not in pasts:
                pasts[origin] = cut_trace(refits, origin)
            try:
                trace = whole if shows is Shows.ALL else _trace(refits.at(origin, shows))
                # What is masked cannot leak, but is summed in float32 and in another order.
                rtol = 0 if shows is Shows.ALL else 1e-5
                if not _is_same_model(pasts[origin], trace, refits.cutoffs(origin), rtol):
                    break
            except CANNOT_RUN:
                break
        else:
            return shows
    return Shows.PAST


def cut_trace(refits: Refits, origin: int) -> Trace:
    return _trace(refits.at(origin, Shows.PAST))


def _can_be_traced(refits: Refits) -> bool:
    """False if the model needs the values in NumPy."""
    try:
        jax.eval_shape(lambda origin: refits.at(origin, Shows.MASKED).first_trace() and None, 1)
    except CANNOT_RUN:
        return False
    return True


def _trace(posterior: Posterior) -> Trace:
    """At the first draw, of which a site that is shorter than it was takes the first entries."""
    draw = posterior.first_draw

    def value(site: Site) -> Any:
        if site["type"] != "sample" or site["is_observed"]:
            return None
        if isinstance(site["fn"], Gaps):
            return site["fn"].guess[site["fn"].gaps]
        return _cropped(draw[site["name"]], site["fn"].shape()) if site["name"] in draw else None

    model = handlers.substitute(posterior.model, substitute_fn=value)
    return replace(posterior, model=model).trace({}, jax.random.key(0))


def _cropped(array: Any, shape: tuple[int, ...]) -> np.ndarray:
    sizes = shape[max(len(shape) - np.ndim(array), 0) :]
    index: tuple = (..., *(slice(size) for size in sizes))
    return np.asarray(array)[index]


def _agree(past: PyTree, other: PyTree, rtol: float) -> bool:
    """Whether the arrays of `other` begin with those of `past`, wherever those have numbers."""
    leaves = [jax.tree.leaves(tree) for tree in (past, other)]
    if len(leaves[0]) != len(leaves[1]):
        return False
    for a, b in zip(*leaves):
        a, b = np.asarray(a, float), _cropped(b, np.shape(a)).astype(float)
        if a.shape != b.shape or not np.all(np.isclose(a, b, rtol=rtol, atol=0) | np.isnan(a)):
            return False
    return True


def _is_same_model(past: Trace, other: Trace, cutoffs: dict[str, Any], rtol: float) -> bool:
    """A latent site of `other` may go on past the origin, where nothing that is scored reads it."""
    agree = partial(_agree, rtol=rtol)
    sites = [
        {k: s for k, s in trace.items() if s["type"] == "sample" and not isinstance(s["fn"], Gaps)}
        for trace in (past, other)
    ]
    if sites[0].keys() != sites[1].keys():
        return False
    for name, site in sites[0].items():
        own, (d, mask) = sites[1][name], unwrap(site["fn"])
        if not agree((site["scale"], mask), (own["scale"], unwrap(own["fn"])[1])):
            return False
        if d is None:
            is_whole = not is_observed(site) or np.shape(site["value"]) == np.shape(own["value"])
            if not (is_whole and agree((site["fn"], site["value"]), (own["fn"], own["value"]))):
                return False
        elif not _is_same_series(d, site, own, cutoffs.get(name, layout_of(d).steps), rtol):
            return False
    return True


def _is_same_series(
    past: AutoregressiveDistribution, site: Site, other: Site, cutoffs: Any, rtol: float
) -> bool:
    d = unwrap(other["fn"])[0]
    assert d is not None
    cut = up_to(d, cutoffs)
    lengths = np.broadcast_to(np.asarray(cut.lengths), cut.batch_shape)
    if np.any(
        lengths != (layout_of(past).steps if past.lengths is None else np.asarray(past.lengths))
    ):
        return False
    if isinstance(past, Stepwise):
        terms = past.step_log_probs(site["value"]), cut.step_log_probs(other["value"])
        return np.allclose(terms[0], _cropped(terms[1], terms[0].shape), 1e-6 + 10 * rtol, 1e-6)
    # What came from a `TimeSeries` is the same by construction.
    given = [k for k in ("prefix", "covariates", "context") if k not in labels_of(past).from_data]
    if not _agree([getattr(past, k) for k in given], [getattr(d, k) for k in given], rtol):
        return False
    if labels_of(past).schedule is None and not _agree(site["value"], other["value"], rtol):
        return False
    if not _agree(past.transform, d.transform, rtol):
        return False
    # A function hides the numbers that it closes over, so the two must score alike.
    moved = cut.replace(network=past.network, head=past.head)
    found, expected = (own.step_log_probs(other["value"]) for own in (moved, cut))
    return np.allclose(found, expected, 10 * rtol, 10 * rtol)
