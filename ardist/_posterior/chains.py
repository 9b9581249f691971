"""The posterior of an `MCMC` that has run."""

from __future__ import annotations

from dataclasses import replace
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree
from numpyro import handlers
from numpyro.infer import HMC, HMCECS, MCMC, Gibbs
from numpyro.infer.util import potential_energy

from .._numpyro.model_arguments import Arguments
from .._numpyro.sites import is_held_fixed, is_latent, values_of
from .._util.compat import has_proxy, has_run, is_known_to_move, model_arguments
from .per_series.kernel import PerSeries
from .per_series.panel_posterior import PanelPosterior
from .posterior import Posterior
from .replay import FIXED_BOUNDS, FixedKey, WholePlates, log_densities, moving_bounds


def posterior_of_mcmc(mcmc: Any) -> Posterior:
    if not isinstance(mcmc, MCMC):
        raise TypeError(f"Expected a NumPyro `MCMC` that has run, but got {mcmc!r:.80}.")
    steps = getattr(getattr(mcmc.last_state, "hmc_state", mcmc.last_state), "i", -1)
    if not has_run(mcmc) or (
        mcmc.last_state is mcmc.post_warmup_state and np.all(steps == mcmc.num_warmup)
    ):
        raise ValueError("This `MCMC` has no draws yet. Call `mcmc.run(key, ...)` first.")
    if getattr(mcmc.sampler, "model", None) is None:
        raise ValueError("This `MCMC` has no model to replay. Build its kernel from a model.")
    model, draws = WholePlates(mcmc.sampler.model), mcmc.get_samples(True)
    shape, arguments = np.shape(next(iter(draws.values())))[:2], Arguments(*model_arguments(mcmc))
    if isinstance(mcmc.sampler, PerSeries):
        return _of_each_series(mcmc, PanelPosterior(model, arguments, jax.device_get(draws), shape))
    posterior = Posterior(model, arguments, draws, shape)
    posterior = replace(posterior, model=FixedKey(model), fixed=_held_fixed(mcmc, posterior))
    if isinstance(mcmc.sampler, HMCECS):
        posterior = _without_subsamples(mcmc.sampler, posterior)
    _refuse_stale_bounds(mcmc.sampler, posterior)
    return posterior


def _of_each_series(mcmc: MCMC, posterior: PanelPosterior) -> PanelPosterior:
    """A `param` may differ by series, so each replay takes its value from the model again."""
    posterior = posterior.without_failed_chains()
    _held_fixed(mcmc, posterior.representative)
    posterior = replace(posterior, model=FixedKey(posterior.model))
    _refuse_stale_bounds(mcmc.sampler.kernel, posterior.representative)
    return posterior


def _held_fixed(mcmc: MCMC, posterior: Posterior) -> dict[str, PyTree]:
    """A kernel runs the model once, and keeps each `param` and `mutable` state as that left it."""
    trace = posterior.first_trace()
    if not (fixed := values_of(trace, is_held_fixed)):
        return {}
    other = posterior.trace(posterior.first_draw, jax.random.key(1))
    varying = {
        name: value
        for name, value in fixed.items()
        if trace[name]["type"] == "mutable"
        or not jax.tree.all(jax.tree.map(np.array_equal, value, other[name]["value"]))
    }
    if not (names := posterior.needed(varying, log_densities)):
        return fixed
    if (in_kernel := _values_in_kernel(mcmc, posterior)) is None:
        raise ValueError(
            f"The `param` or `mutable` sites {names} start at random or change in each run, and "
            "the values that the chains used cannot be recovered. Give each a fixed value, or run "
            "one chain of a new NUTS kernel."
        )
    return in_kernel


def _values_in_kernel(mcmc: MCMC, posterior: Posterior) -> dict[str, PyTree] | None:
    """None unless they give each chain's last state the energy that it has."""
    kernel, state, (args, kwargs) = mcmc.sampler, mcmc.last_state, posterior.arguments
    is_parallel = mcmc.num_chains > 1 and mcmc.chain_method not in ("sequential", "vectorized")
    if not isinstance(kernel, HMC) or is_parallel:
        return None
    energies = np.reshape(state.potential_energy, -1)
    points = [state.z]
    if mcmc.num_chains > 1:
        points = [jax.tree.map(itemgetter(i), state.z) for i in range(mcmc.num_chains)]
    with handlers.trace() as trace:
        kernel.get_potential_fn(args, kwargs)(points[0])
    values = values_of(trace, is_held_fixed)
    model = FixedKey(handlers.substitute(kernel.model, values))
    replayed = [potential_energy(model, args, kwargs, point) for point in points]
    return values if np.allclose(replayed, energies, rtol=1e-4, atol=1e-3) else None


def _refuse_stale_bounds(kernel: Any, posterior: Posterior) -> None:
    trace = posterior.first_trace()
    is_replayed = any(
        site["type"] == "deterministic"
        or (is_latent(site) and is_known_to_move(site["fn"].support))
        for site in trace.values()
    )
    if is_replayed and not isinstance(kernel, Gibbs):
        return
    key = jax.random.key(0)
    if names := moving_bounds(lambda draw: posterior.trace(draw, key), posterior.first_draw):
        raise ValueError(
            f"The bounds of {names} are latent, but {type(kernel).__name__} mapped every draw "
            f"through the first ones. {FIXED_BOUNDS}"
        )


def _without_subsamples(kernel: HMCECS, posterior: Posterior) -> Posterior:
    """The deterministic sites are computed again, from all the data."""
    if not has_proxy(kernel):
        raise NotImplementedError(
            "HMCECS without a proxy favours the subsamples that fit best, so its draws are not the "
            "posterior's. Pass `proxy=HMCECS.taylor_proxy(...)`, or use NUTS on all the data."
        )
    draws = posterior.map(
        lambda at, _: {n: at[n]["value"] for n in posterior.draws}, jax.random.key(0)
    )
    return replace(posterior, draws=draws)
