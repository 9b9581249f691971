"""Finds autoregressive distributions among a NumPyro model's sites."""

import math
from itertools import zip_longest
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro.distributions import (
    Distribution,
    ExpandedDistribution,
    Independent,
    MaskedDistribution,
    TransformedDistribution,
)
from numpyro.handlers import substitute

from .._core.tokens import after_stop
from .._util.arrays import Mask, Shape
from .._util.compat import active_handlers, mask_of
from ..distribution import (
    AutoregressiveDistribution,
    events_of,
    labels_of,
    layout_of,
    read_unrounded,
    with_arguments,
)

Site = dict[str, Any]  # one of NumPyro's messages
Trace = dict[str, Site]

# The key under which `observe` marks the latent entries in a site's `infer`.
GAPS = "ardist_gaps"
# The one under which it keeps the bounds of censoring, to which one-step draws are clipped.
BOUNDS = "ardist_bounds"


def unwrap(fn: Distribution) -> tuple[AutoregressiveDistribution | None, Mask | bool]:
    """The distribution under NumPyro's wrappers, if it is ours, and the mask on its series."""
    if isinstance(fn, AutoregressiveDistribution):
        return fn, True
    if not isinstance(fn, ExpandedDistribution | Independent | MaskedDistribution):
        return None, True
    d, mask = unwrap(fn.base_dist)
    if d is None:
        return None, True
    absorbed = fn.event_shape[: fn.event_dim - d.event_dim]
    if isinstance(fn, MaskedDistribution):
        mask = mask & jnp.reshape(mask_of(fn), jnp.shape(mask_of(fn)) + (1,) * len(absorbed))
    return d.expand(fn.batch_shape + absorbed), mask


def rewrap(fn: Distribution, d: AutoregressiveDistribution) -> Distribution:
    """`d`, with the mask and the event axes that the wrappers of `fn` add."""
    return d.mask(unwrap(fn)[1]).to_event(fn.event_dim - d.event_dim)


def up_to(d: AutoregressiveDistribution, cutoff: Any) -> AutoregressiveDistribution:
    """`d`, scored only before the step `cutoff`."""
    lengths = layout_of(d).steps if d.lengths is None else d.lengths
    return with_arguments(d, lengths=jnp.minimum(lengths, cutoff))


def is_observed(site: Site) -> bool:
    return site["type"] == "sample" and site["is_observed"]


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def convert_data(site: Site) -> None:
    """Makes an observed value an array with all its digits, and gives the distribution its labels.

    NumPyro keeps `obs=` as it came, and JAX cannot return a frame or a `TimeSeries`.
    """
    if is_observed(site) and (d := unwrap(site["fn"])[0]) is not None:
        read, site["value"] = read_unrounded(d, "obs", site["value"], reorders=True)
        if labels_of(read) is not labels_of(d) or events_of(read) is not events_of(d):
            site["fn"] = rewrap(site["fn"], read)


def _is_transformed(fn: Distribution) -> bool:
    """Whether it is ours inside a `TransformedDistribution`, where no step can be told apart."""
    if isinstance(fn, ExpandedDistribution | Independent | MaskedDistribution):
        return _is_transformed(fn.base_dist)
    return isinstance(fn, TransformedDistribution) and unwrap(fn.base_dist)[0] is not None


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
    is_search = any(isinstance(handler, substitute) for handler in active_handlers())
    return d.replace(validate_args=False) if is_search else d


def observed_series(trace: Trace) -> dict[str, AutoregressiveDistribution]:
    refuse_repeated_series(trace)
    sites = {name: unwrap(site["fn"])[0] for name, site in trace.items() if is_observed(site)}
    ours = {name: d for name, d in sites.items() if d is not None}
    if hidden := [name for name in sites if _is_transformed(trace[name]["fn"])]:
        raise ValueError(
            f"The steps of {hidden} are hidden inside a `TransformedDistribution`. Pass the "
            "transform to the AutoregressiveDistribution itself, as `transform=`."
        )
    if ours:
        return ours
    raise ValueError(
        f"The model observes no AutoregressiveDistribution (only {list(sites)}), so there is "
        "nothing to continue or to score by step. Pass it the data, as when it was fitted."
    )


def as_recorded(site: Site, values: Array) -> Array:
    """True values as an observed site would record them: at the bound, where they are censored."""
    lower, upper = site["infer"].get(BOUNDS, (None, None))
    return values if lower is None else jnp.fmin(jnp.fmax(values, lower), upper)


def gap_steps(site: Site) -> np.ndarray:
    """Which positions of an observed site are wholly or partly latent."""
    d, _ = unwrap(site["fn"])
    assert d is not None
    gaps = site["infer"].get(GAPS, np.zeros(d.event_shape, bool))
    return gaps.any(tuple(range(-len(d.step_shape), 0)))


def scored_steps(site: Site) -> np.ndarray:
    """Which positions of an observed site hold data that its likelihood counts."""
    d, mask = unwrap(site["fn"])
    assert d is not None
    mask = np.reshape(mask, np.shape(mask) + (1,) * len(layout_of(d).position_shape))
    return (
        np.broadcast_to(d.counted, d.batch_shape + layout_of(d).position_shape)
        & mask
        & ~gap_steps(site)
        & ~after_stop(site["value"], layout_of(d))
    )
