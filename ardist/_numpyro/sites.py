"""Finds autoregressive distributions among a NumPyro model's sites."""

import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import (
    Distribution,
    ExpandedDistribution,
    Independent,
    MaskedDistribution,
    TransformedDistribution,
)

from .._base.arrays import Mask
from .._base.containers import index_of
from .._base.private_names import mask_of
from .._distribution import AutoregressiveDistribution
from .._distribution.access import as_events, position_shape

Site = dict[str, Any]  # one of NumPyro's messages
Trace = dict[str, Site]

# The key under which `observe` marks the latent entries in a site's `infer`.
GAPS = "ardist_gaps"
# The one under which the data's own index is kept, once the data have become an array.
TIMES = "ardist_times"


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


def is_observed(site: Site) -> bool:
    return site["type"] == "sample" and site["is_observed"]


def times_of(d: AutoregressiveDistribution, data: Any) -> dict[str, Any]:
    """For a site's `infer`: the labels of the data's positions, if they have any."""
    times = index_of(data, -d.event_dim) if len(position_shape(d)) == 1 else None
    return {} if times is None else {TIMES: times}


def convert_data(site: Site) -> None:
    """NumPyro keeps `obs=` as it came, and JAX cannot return a pandas or xarray object."""
    if is_observed(site) and (d := unwrap(site["fn"])[0]) is not None:
        site["infer"] = site["infer"] | times_of(d, site["value"])
        site["value"] = as_events("obs", d, site["value"], may_have_gaps=True)


def _is_transformed(fn: Distribution) -> bool:
    """Whether it is ours inside a `TransformedDistribution`, where no step can be told apart."""
    if isinstance(fn, ExpandedDistribution | Independent | MaskedDistribution):
        return _is_transformed(fn.base_dist)
    return isinstance(fn, TransformedDistribution) and unwrap(fn.base_dist)[0] is not None


def observed_series(trace: Trace) -> dict[str, AutoregressiveDistribution]:
    sites = {name: unwrap(site["fn"])[0] for name, site in trace.items() if is_observed(site)}
    ours = {name: d for name, d in sites.items() if d is not None}
    if hidden := [name for name in sites if _is_transformed(trace[name]["fn"])]:
        message = (
            f"The steps of {hidden} are hidden inside a `TransformedDistribution`. Pass the "
            "transform to the AutoregressiveDistribution itself, as `transform=`."
        )
        if not ours:
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)
    if ours:
        return ours
    raise ValueError(
        f"The model observes no AutoregressiveDistribution (only {list(sites)}), so there is "
        "nothing to continue or to score by step. Pass it the data, as when it was fitted."
    )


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
    mask = np.reshape(mask, np.shape(mask) + (1,) * len(position_shape(d)))
    return np.broadcast_to(d.counted, d.batch_shape + position_shape(d)) & mask & ~gap_steps(site)
