"""The conditions under which a fit ran its model, which a replay must keep."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import PyTree
from numpyro.primitives import Messenger

from .._numpyro.sites import Site, Trace, is_latent
from .._util.compat import depends_on, has_array_bounds

FIXED_BOUNDS = "Sample a value with fixed bounds, and shift or scale that in the model."


class WholePlates(Messenger):
    """Turns subsampling off: every observation is scored."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "plate":
            size = msg["args"][0]
            msg["args"], msg["value"] = (size, None), jnp.arange(size)


class FixedKey(Messenger):
    """Gives `numpyro.prng_key()` the key that it has throughout an MCMC run."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = jax.random.key(0)


def log_densities(trace: Trace) -> list[PyTree]:
    return [s["fn"].log_prob(s["value"]) for s in trace.values() if s["type"] == "sample"]


def moving_bounds(run: Callable[[PyTree], Trace], values: PyTree) -> list[str]:
    """The latent sites whose bounds depend on `values`."""

    def moves(name: str) -> bool:
        return depends_on(lambda v: jax.tree.leaves(run(v)[name]["fn"].support), values)

    supports = {name: site["fn"].support for name, site in run(values).items() if is_latent(site)}
    return [
        name
        for name, support in supports.items()
        if not support.is_discrete and has_array_bounds(support) and moves(name)
    ]
