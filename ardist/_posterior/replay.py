"""Holds the handlers and checks with which a model is replayed at the draws of its fit."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import PyTree
from numpyro.primitives import Messenger

from .._numpyro.sites import Site, Trace, is_latent
from .._util.compat import depends_on, has_array_bounds

FIXED_BOUNDS_ADVICE = "Sample a value with fixed bounds, and shift or scale that in the model."


class WholePlates(Messenger):
    """Turns subsampling off, so that every observation is scored."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "plate":
            size = msg["args"][0]
            msg["args"] = (size, None)
            msg["value"] = jnp.arange(size)


class FixedKey(Messenger):
    """Makes `numpyro.prng_key()` return the key that it returns throughout an MCMC run."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = jax.random.key(0)


def log_densities(trace: Trace) -> list[PyTree]:
    """Returns the log density of each sample site at its value."""
    sites = [site for site in trace.values() if site["type"] == "sample"]
    return [site["fn"].log_prob(site["value"]) for site in sites]


def moving_bounds(trace_at: Callable[[PyTree], Trace], values: PyTree) -> list[str]:
    """Returns the names of the continuous latent sites whose bounds depend on `values`."""

    def has_moving_bounds(name: str) -> bool:
        return depends_on(lambda x: jax.tree.leaves(trace_at(x)[name]["fn"].support), values)

    trace = trace_at(values)
    supports = {name: site["fn"].support for name, site in trace.items() if is_latent(site)}
    return [
        name
        for name, support in supports.items()
        if not support.is_discrete and has_array_bounds(support) and has_moving_bounds(name)
    ]
