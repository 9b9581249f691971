"""NumPyro's messages, and the distributions of series inside them."""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum, auto
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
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
Site = dict[str, Any]  # one of NumPyro's messages
Trace = dict[str, Site]
SeriesDistribution = AutoregressiveDistribution | SingleSteps
NumPyroWrapper = ExpandedDistribution | Independent | MaskedDistribution

# The keys under which a site's `infer` holds its `Observation` and its `Role`.
OBSERVATION, ROLE = "ardist_observation", "ardist_role"


class Observation(NamedTuple):
    """What was known of an observed series' data when they were read."""

    values: Array | np.ndarray  # with all their digits, and before any latent entry was filled
    data: TimeSeries | None = None  # that held them
    is_latent: np.ndarray | None = None  # for each entry, if some are drawn at a site of gaps
    bounds: tuple[Any, Any] | None = None  # of censoring, with NaN where there is none
    # These two describe a site that only stands in for the distributions of several series.
    scored: Any = np.True_
    has_sampler: bool = True


class Role(Enum):
    """What a latent site that ardist adds to a model stands for."""

    GAPS = auto()  # the latent entries of the observed series that comes next
    INNOVATIONS = auto()  # the noise of a non-centred series


def role_of(site: Site) -> Role | None:
    return site.get("infer", {}).get(ROLE)


def is_observed(site: Site) -> bool:
    return site["type"] == "sample" and site["is_observed"]


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_held_fixed(site: Site) -> bool:
    return site["type"] in ("param", "mutable")


def values_of(trace: Trace, is_wanted: Callable[[Site], bool]) -> dict[str, Any]:
    return {name: site["value"] for name, site in trace.items() if is_wanted(site)}


def series_of_gaps(trace: Trace) -> dict[str, str]:
    """For each site of gaps, the name of the observed series that it fills."""
    samples = [name for name, site in trace.items() if site["type"] == "sample"]
    return {name: after for name, after in pairwise(samples) if role_of(trace[name]) is Role.GAPS}


def unwrap(fn: Distribution) -> tuple[SeriesDistribution | None, Mask | bool]:
    """The distribution under NumPyro's wrappers, if it is ours, and the mask on its series."""
    if isinstance(fn, SeriesDistribution):
        return fn, True
    if not isinstance(fn, NumPyroWrapper):
        return None, True
    d, mask = unwrap(fn.base_dist)
    if d is None:
        return None, True
    absorbed = fn.event_shape[: fn.event_dim - d.event_dim]
    if isinstance(fn, MaskedDistribution):
        mask = mask & jnp.reshape(mask_of(fn), jnp.shape(mask_of(fn)) + (1,) * len(absorbed))
    return d.expand(fn.batch_shape + absorbed), mask


def rewrap(fn: Distribution, d: SeriesDistribution) -> Distribution:
    """`d`, with the mask and the event axes that the wrappers of `fn` add."""
    return d.mask(unwrap(fn)[1]).to_event(fn.event_dim - d.event_dim)


def convert_data(site: Site) -> None:
    """Makes an observed value an array with all its digits, and gives the distribution its labels.

    NumPyro keeps `obs=` as it came, and JAX cannot return a frame or a `TimeSeries`.
    """
    if not is_observed(site):
        return
    if isinstance(d := unwrap(site["fn"])[0], AutoregressiveDistribution):
        data = site["value"] if isinstance(site["value"], TimeSeries) else None
        labelled, site["value"] = read_unrounded(d, "obs", site["value"], reorders=True)
        site["infer"] = {OBSERVATION: Observation(site["value"], data)} | site["infer"]
        if labels_of(labelled) is not labels_of(d) or events_of(labelled) is not events_of(d):
            site["fn"] = rewrap(site["fn"], labelled)


class _Prepared(Messenger):
    def process_message(self, msg: Site) -> None:
        convert_data(msg)

    def postprocess_message(self, msg: Site) -> None:
        if msg["type"] == "mutable":  # The model changes a copy, so the trace keeps what it read.
            msg["value"] = with_new_containers(msg["value"])


def traced(model: Model, arguments: Arguments, values: dict[str, Any], key: PRNGKeyArray) -> Trace:
    """The trace of `model`, with these values of its samples, parameters and mutable states."""

    def value(site: Site) -> Any:
        return values.get(site["name"]) if site["type"] == "sample" or is_held_fixed(site) else None

    model = handlers.substitute(handlers.seed(_Prepared(model), key), substitute_fn=value)
    return handlers.trace(model).get_trace(*arguments.args, **arguments.kwargs)


def refuse_repeated_series(trace: Trace) -> None:
    """NumPyro adds up a `log_prob` over every batch axis, and over every entry of a scale."""
    for name, site in trace.items():
        if site["type"] != "sample" or (d := unwrap(site["fn"])[0]) is None:
            continue
        fn, shape = site["fn"], np.shape(site["scale"])
        batch = np.broadcast_shapes(fn.batch_shape, np.shape(site["value"])[: -fn.event_dim])
        if _broadcast_axes(shape, batch):
            raise ValueError(
                f"`handlers.scale` has shape {shape} at '{name}', whose batch shape is {batch}, so "
                "a whole series is counted once for each entry. Give one weight for each series, "
                "or weigh steps with `numpyro.factor(name, weights @ d.step_log_probs(y))`."
            )
        absorbed, own = fn.event_dim - d.event_dim, np.shape(site["value"])[: -d.event_dim]
        axes = {axis + absorbed for axis in _broadcast_axes(d.batch_shape, own)}
        axes -= {frame.dim for frame in site["cond_indep_stack"]}
        if any(axis > _first_enumerated_dim() for axis in axes):
            raise ValueError(
                f"'{name}' has the batch shape {d.batch_shape}, but its data have {own}, so "
                "several models would each score the same series. A parameter's leading axes are "
                "for series, never for steps. For a mean that changes over time, use `covariates=` "
                "and `covariate_coef=`. To count the data several times, declare a `plate`."
            )


def _broadcast_axes(shape: Shape, target: Shape) -> list[int]:
    """Counted back from -1, the axes of `shape` along which an array of `target` would repeat."""
    sizes = zip_longest(shape[::-1], target[::-1], fillvalue=1)
    return [-1 - axis for axis, (size, own) in enumerate(sizes) if size not in (1, own)]


def _first_enumerated_dim() -> float:
    """NumPyro's `enum` handler gives each discrete site an axis, from this one leftwards."""
    dims = (getattr(handler, "first_available_dim", None) for handler in active_handlers())
    return next((dim for dim in dims if dim is not None), -math.inf)


def for_latent_draws(d: AutoregressiveDistribution) -> AutoregressiveDistribution:
    """`d` without validation while NumPyro searches for a start, since it retries a failure."""
    is_search = any(isinstance(handler, handlers.substitute) for handler in active_handlers())
    return d.replace(validate_args=False) if is_search else d
