"""Reads and prepares NumPyro's site messages, and the distributions of series inside them."""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum, auto
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpyro import handlers
from numpyro.distributions import (
    Distribution,
    ExpandedDistribution,
    Independent,
    MaskedDistribution,
)
from numpyro.primitives import Messenger

from .._data.timeseries.record import TimeSeries
from .._util.arrays import Mask, Shape, with_new_containers
from .._util.compat import active_handlers, mask_of
from ..distribution import AutoregressiveDistribution, events_of, labels_of, read_unrounded
from .model_arguments import Arguments
from .single_steps import SingleSteps

Model = Callable[..., Any]
Site = dict[str, Any]  # A site is one of NumPyro's messages.
Trace = dict[str, Site]
SeriesDistribution = AutoregressiveDistribution | SingleSteps
NumPyroWrapper = ExpandedDistribution | Independent | MaskedDistribution
Bound = Array | np.ndarray | float  # A censoring bound is NaN where there is none.

# A site's `infer` dict holds its `Observation` and its `Role` under these keys.
OBSERVATION = "ardist_observation"
ROLE = "ardist_role"


class Observation(NamedTuple):
    """Records what was known about the data of an observed series when they were read.

    `scored` and `has_sampler` matter only where the site's distribution cannot give them, because
    it merely stands in for those of several series, as under `PerSeries`.

    Attributes:
        values: The values in their original precision, before any latent entry was filled.
        data: The `TimeSeries` that held the values, or None.
        is_latent: A mask of the entries that are drawn at a site of gaps, or None if none are.
        bounds: The lower and upper bounds of censoring, or None.
        scored: A mask of the positions that have a term in the likelihood.
        has_sampler: Whether the series can be sampled.
    """

    values: Array | np.ndarray
    data: TimeSeries | None = None
    is_latent: np.ndarray | None = None
    bounds: tuple[Bound, Bound] | None = None
    scored: Any = np.True_
    has_sampler: bool = True


class Role(Enum):
    """Says what a latent site stands for, if ardist added that site to the model."""

    GAPS = auto()  # The site holds the latent entries of the observed series that comes next.
    INNOVATIONS = auto()  # The site holds the noise of a non-centred series.


def role_of(site: Site) -> Role | None:
    """Returns the role of a site that ardist added, or None for a site of the user's."""
    return site.get("infer", {}).get(ROLE)


def is_observed(site: Site) -> bool:
    return site["type"] == "sample" and site["is_observed"]


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_held_fixed(site: Site) -> bool:
    """Returns True for a `param` or `mutable` site, whose value is the same at every draw."""
    return site["type"] in ("param", "mutable")


def values_of(trace: Trace, is_wanted: Callable[[Site], bool]) -> dict[str, PyTree]:
    """Returns the values of the sites that `is_wanted` selects, by name."""
    return {name: site["value"] for name, site in trace.items() if is_wanted(site)}


def series_of_gaps(trace: Trace) -> dict[str, str]:
    """Maps the name of each site of gaps to the name of the observed series that it fills."""
    names = [name for name, site in trace.items() if site["type"] == "sample"]
    return {
        name: next_name for name, next_name in pairwise(names) if role_of(trace[name]) is Role.GAPS
    }


def unwrap(fn: Distribution) -> tuple[SeriesDistribution | None, Mask | bool]:
    """Returns the distribution of a series under NumPyro's wrappers, and their mask on its batch.

    The distribution is None if `fn` wraps anything else.
    """
    if isinstance(fn, SeriesDistribution):
        return fn, True
    if not isinstance(fn, NumPyroWrapper):
        return None, True
    d, mask = unwrap(fn.base_dist)
    if d is None:
        return None, True
    # `to_event` has reinterpreted these batch axes of `d` as event axes of `fn`.
    reinterpreted_shape = fn.event_shape[: fn.event_dim - d.event_dim]
    if isinstance(fn, MaskedDistribution):
        mask_shape = jnp.shape(mask_of(fn)) + (1,) * len(reinterpreted_shape)
        mask = mask & jnp.reshape(mask_of(fn), mask_shape)
    return d.expand(fn.batch_shape + reinterpreted_shape), mask


def rewrap(fn: Distribution, d: SeriesDistribution) -> Distribution:
    """Returns `d` with the mask and the event axes that the wrappers of `fn` add."""
    _, mask = unwrap(fn)
    return d.mask(mask).to_event(fn.event_dim - d.event_dim)


def convert_data(site: Site) -> None:
    """Converts an observed series' value to an unrounded array, in place.

    NumPyro keeps `obs=` as it was passed, and JAX cannot return a frame or a `TimeSeries`. The
    labels of the value move to the site's distribution.
    """
    if not is_observed(site):
        return
    d, _ = unwrap(site["fn"])
    if isinstance(d, AutoregressiveDistribution):
        data = site["value"] if isinstance(site["value"], TimeSeries) else None
        labelled_d, site["value"] = read_unrounded(d, "obs", site["value"], reorders=True)
        site["infer"] = {OBSERVATION: Observation(site["value"], data)} | site["infer"]
        if labels_of(labelled_d) is not labels_of(d) or events_of(labelled_d) is not events_of(d):
            site["fn"] = rewrap(site["fn"], labelled_d)


class _PrepareForTrace(Messenger):
    """Converts observed data to arrays, and keeps the model from changing traced mutable state."""

    def process_message(self, msg: Site) -> None:
        convert_data(msg)

    def postprocess_message(self, msg: Site) -> None:
        # The model gets a copy to change, so the trace keeps the state that the model read.
        if msg["type"] == "mutable":
            msg["value"] = with_new_containers(msg["value"])


def trace_model(
    model: Model, arguments: Arguments, values: dict[str, PyTree], key: PRNGKeyArray
) -> Trace:
    """Returns the trace of `model`, with `values` at its sample, `param` and `mutable` sites."""

    def value_for(site: Site) -> PyTree:
        return values.get(site["name"]) if site["type"] == "sample" or is_held_fixed(site) else None

    seeded_model = handlers.seed(_PrepareForTrace(model), key)
    model = handlers.substitute(seeded_model, substitute_fn=value_for)
    return handlers.trace(model).get_trace(*arguments.args, **arguments.kwargs)


def refuse_repeated_series(trace: Trace) -> None:
    """Raises an error if broadcasting would count a series several times by mistake.

    NumPyro sums a site's `log_prob` over every batch axis, and over every entry of its scale.
    """
    for name, site in trace.items():
        if site["type"] != "sample":
            continue
        fn = site["fn"]
        d, _ = unwrap(fn)
        if d is None:
            continue
        scale_shape = np.shape(site["scale"])
        value_shape = np.shape(site["value"])
        batch_shape = np.broadcast_shapes(fn.batch_shape, value_shape[: -fn.event_dim])
        if _broadcast_axes(scale_shape, batch_shape):
            raise ValueError(
                f"`handlers.scale` has shape {scale_shape} at '{name}', whose batch shape is "
                f"{batch_shape}, so a whole series is counted once for each entry. Give one weight "
                "for each series, or weigh steps with "
                "`numpyro.factor(name, weights @ d.step_log_probs(y))`."
            )
        reinterpreted_rank = fn.event_dim - d.event_dim
        data_batch_shape = value_shape[: -d.event_dim]
        repeated_axes = {
            axis + reinterpreted_rank for axis in _broadcast_axes(d.batch_shape, data_batch_shape)
        }
        # A plate or an enumerated site repeats the data on purpose.
        repeated_axes -= {frame.dim for frame in site["cond_indep_stack"]}
        if any(axis > _first_enumerated_dim() for axis in repeated_axes):
            raise ValueError(
                f"'{name}' has the batch shape {d.batch_shape}, but its data have "
                f"{data_batch_shape}, so several models would each score the same series. A "
                "parameter's leading axes are for series, never for steps. For a mean that changes "
                "over time, use `covariates=` and `covariate_coef=`. To count the data several "
                "times, declare a `plate`."
            )


def _broadcast_axes(shape: Shape, target: Shape) -> list[int]:
    """Returns the negative axes of `shape` along which an array of shape `target` would repeat."""
    sizes = zip_longest(shape[::-1], target[::-1], fillvalue=1)
    return [-1 - i for i, (size, target_size) in enumerate(sizes) if size not in (1, target_size)]


def _first_enumerated_dim() -> float:
    """Returns the rightmost axis that NumPyro's `enum` handler gives to discrete sites, or -inf."""
    dims = (getattr(handler, "first_available_dim", None) for handler in active_handlers())
    return next((dim for dim in dims if dim is not None), -math.inf)


def for_latent_draws(d: AutoregressiveDistribution) -> AutoregressiveDistribution:
    """Turns the validation of `d` off while NumPyro searches for a start.

    The search tries again after a draw that fails, whereas an error would end it.
    """
    is_searching = any(isinstance(handler, handlers.substitute) for handler in active_handlers())
    return d.replace(validate_args=False) if is_searching else d
