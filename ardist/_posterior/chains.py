"""Builds a `Posterior` from an `MCMC` that has run."""

from __future__ import annotations

from dataclasses import replace
from operator import itemgetter

import jax
import numpy as np
from jaxtyping import PyTree
from numpyro import handlers
from numpyro.infer import HMC, HMCECS, MCMC, Gibbs
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.util import potential_energy

from .._numpyro.model_arguments import Arguments
from .._numpyro.sites import is_held_fixed, is_latent, values_of
from .._util.compat import has_proxy, has_run, is_known_to_move, model_arguments
from .per_series.kernel import PerSeries
from .per_series.panel_posterior import PanelPosterior
from .posterior import Posterior
from .replay import FIXED_BOUNDS_ADVICE, FixedKey, WholePlates, log_densities, moving_bounds


def posterior_of_mcmc(mcmc: object) -> Posterior:
    """Returns the posterior of `mcmc`, or raises an error if its draws cannot be replayed."""
    if not isinstance(mcmc, MCMC):
        raise TypeError(f"Expected a NumPyro `MCMC` that has run, but got {mcmc!r:.80}.")
    hmc_state = getattr(mcmc.last_state, "hmc_state", mcmc.last_state)
    iteration = getattr(hmc_state, "i", -1)
    # After `mcmc.warmup` alone, an `MCMC` has run but has no draws.
    if not has_run(mcmc) or (
        mcmc.last_state is mcmc.post_warmup_state and np.all(iteration == mcmc.num_warmup)
    ):
        raise ValueError("This `MCMC` has no draws yet. Call `mcmc.run(key, ...)` first.")
    if getattr(mcmc.sampler, "model", None) is None:
        raise ValueError("This `MCMC` has no model to replay. Build its kernel from a model.")
    model = WholePlates(mcmc.sampler.model)
    draws = mcmc.get_samples(group_by_chain=True)
    sample_shape = np.shape(next(iter(draws.values())))[:2]
    arguments = Arguments(*model_arguments(mcmc))
    if isinstance(mcmc.sampler, PerSeries):
        panel_posterior = PanelPosterior(model, arguments, jax.device_get(draws), sample_shape)
        return _checked_panel_posterior(mcmc, panel_posterior)
    posterior = Posterior(model, arguments, draws, sample_shape)
    posterior = replace(posterior, model=FixedKey(model), fixed=_fixed_values(mcmc, posterior))
    if isinstance(mcmc.sampler, HMCECS):
        posterior = _without_subsamples(mcmc.sampler, posterior)
    _refuse_stale_bounds(mcmc.sampler, posterior)
    return posterior


def _checked_panel_posterior(mcmc: MCMC, posterior: PanelPosterior) -> PanelPosterior:
    """Marks the failed chains of `PerSeries`, and runs the checks on one representative series."""
    posterior = posterior.without_failed_chains()
    # This call is only a check. A `param` may differ by series, so each replay computes it again.
    _fixed_values(mcmc, posterior.representative)
    posterior = replace(posterior, model=FixedKey(posterior.model))
    _refuse_stale_bounds(mcmc.sampler.kernel, posterior.representative)
    return posterior


def _fixed_values(mcmc: MCMC, posterior: Posterior) -> dict[str, PyTree]:
    """Returns the values that the chains used for the `param` and `mutable` sites.

    A kernel runs the model once, and then keeps those values as that run left them. If the density
    depends on a value that may differ between runs, the values must be recovered from the kernel.
    """
    trace = posterior.first_trace()
    fixed_values = values_of(trace, is_held_fixed)
    if not fixed_values:
        return {}
    reseeded_trace = posterior.trace(posterior.first_draw, jax.random.key(1))
    varying_values = {
        name: value
        for name, value in fixed_values.items()
        if trace[name]["type"] == "mutable"
        or not jax.tree.all(jax.tree.map(np.array_equal, value, reseeded_trace[name]["value"]))
    }
    needed_names = posterior.sites_needed_by(varying_values, log_densities)
    if not needed_names:
        return fixed_values
    kernel_values = _values_in_kernel(mcmc, posterior)
    if kernel_values is None:
        raise ValueError(
            f"The `param` or `mutable` sites {needed_names} start at random or change in each run, "
            "and the values that the chains used cannot be recovered. Give each a fixed value, or "
            "run one chain of a new NUTS kernel."
        )
    return kernel_values


def _values_in_kernel(mcmc: MCMC, posterior: Posterior) -> dict[str, PyTree] | None:
    """Reads the `param` and `mutable` values from the kernel's potential function.

    Returns None unless those values reproduce the potential energy of every chain's last state.
    """
    kernel = mcmc.sampler
    state = mcmc.last_state
    args, kwargs = posterior.arguments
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
    replayed_energies = [potential_energy(model, args, kwargs, point) for point in points]
    return values if np.allclose(replayed_energies, energies, rtol=1e-4, atol=1e-3) else None


def _refuse_stale_bounds(kernel: MCMCKernel, posterior: Posterior) -> None:
    """Raises an error if a site has latent bounds, but the kernel constrained it to fixed ones."""
    trace = posterior.first_trace()
    # These sites make NumPyro run the model again at each draw, except under a Gibbs kernel.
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
            f"through the bounds that it saw first. {FIXED_BOUNDS_ADVICE}"
        )


def _without_subsamples(kernel: HMCECS, posterior: Posterior) -> Posterior:
    """Returns the posterior with its deterministic sites computed again, from all the data."""
    if not has_proxy(kernel):
        raise NotImplementedError(
            "HMCECS without a proxy favours the subsamples that fit best, so its draws are not the "
            "posterior's. Pass `proxy=HMCECS.taylor_proxy(...)`, or use NUTS on all the data."
        )
    draws = posterior.map(
        lambda trace, _: {name: trace[name]["value"] for name in posterior.draws}, jax.random.key(0)
    )
    return replace(posterior, draws=draws)
