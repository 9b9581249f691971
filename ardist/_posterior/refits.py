"""Fits a model again with the settings of an `MCMC` or an `SVI`, in a program compiled once."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree
from numpyro import handlers
from numpyro.infer import HMCECS, MCMC, SA, SVI, BarkerMH, Gibbs, autoguide
from numpyro.infer.ensemble import EnsembleSampler
from numpyro.infer.mcmc import MCMCKernel

from .._numpyro.gibbs import GapGibbs
from .._numpyro.latent_gaps import DiscreteGaps, guessed_gaps
from .._numpyro.sites import Model, is_latent
from .._util.arrays import as_count, is_float
from .._util.compat import with_model
from .._util.compiling import quick_jit
from .chains import posterior_of_mcmc
from .guides import latent_draws, posterior_of_svi, trained_values
from .origins import WholeData
from .posterior import Fit, Posterior, SiteValues
from .replay import WholePlates

_KERNELS_WITHOUT_WRAP_MODEL = BarkerMH, SA, EnsembleSampler
_MIN_WARMUP = 500
_MIN_DRAWS_TO_DETECT_STUCK_CHAIN = 50  # Fewer draws may all be equal by chance.
_MAX_ATTEMPTS = 3
# The three DAIS guides evaluate the model's density themselves, so a refit cannot cut their data.
# The Laplace approximation needs concrete numbers.
_UNSUPPORTED_GUIDES = (
    autoguide.AutoDAIS,
    autoguide.AutoSemiDAIS,
    autoguide.AutoSurrogateLikelihoodDAIS,
    autoguide.AutoLaplaceApproximation,
)


def refittable(key: PRNGKeyArray, fit: MCMC | SVI | Posterior, **svi_options: Any) -> Posterior:
    """Returns the posterior of `fit`, with a `refit` that uses the same kernel or guide."""
    if isinstance(fit, SVI):
        refit = _SVIRefit(fit, svi_options.pop("num_steps", None))
        return replace(posterior_of_svi(key, fit, **svi_options), refit=refit)
    if svi_options:
        raise TypeError(f"Only an `SVI` takes the arguments {list(svi_options)}.")
    if isinstance(fit, Posterior):
        return fit
    posterior = posterior_of_mcmc(fit)
    latent_names = [name for name, site in posterior.first_trace().items() if is_latent(site)]
    return replace(posterior, refit=_MCMCRefit(fit, latent_names))


class _MCMCRefit:
    """Refits with the settings of `mcmc`, and keeps the draws of the sites in `latent_names`.

    Each run of the compiled program gives one chain, or a whole ensemble.
    """

    def __init__(self, mcmc: MCMC, latent_names: list[str]) -> None:
        _refuse_unsupported_kernel(mcmc.sampler)
        self.mcmc = mcmc
        self.latent_names = latent_names
        self.compiled_run = quick_jit(self._run)
        self.num_runs = 1 if mcmc.sampler.is_ensemble_kernel else mcmc.num_chains

    def __call__(self, key: PRNGKeyArray, posterior: Posterior) -> Fit:
        keys = jax.random.split(key, self.num_runs)
        fits = [self._run_until_it_moves(key, posterior, i) for i, key in enumerate(keys)]
        draws = jax.tree.map(lambda *chains: np.concatenate(chains), *(fit.draws for fit in fits))
        return Fit(draws, posterior.fixed, sum(int(fit.divergences) for fit in fits))

    def _run_until_it_moves(self, key: PRNGKeyArray, posterior: Posterior, run_index: int) -> Fit:
        """Runs one chain, and restarts it if it is stuck, as one among many refits may be."""
        assert posterior.origin is not None
        start = self._start(run_index) if isinstance(posterior.origin, WholeData) else None
        for attempt in range(_MAX_ATTEMPTS):
            attempt_key = jax.random.fold_in(key, attempt) if attempt else key
            fit = self.compiled_run(attempt_key, posterior, start)
            if _all_chains_moved(fit.draws):
                return fit
        raise ValueError(
            f"A chain of the refit at step {posterior.origin.index} never moved, from any of "
            f"{_MAX_ATTEMPTS} starts. Let the kernel adapt its step size in a longer warm-up, or "
            "give it an `init_strategy` with a finite density."
        )

    def _start(self, run_index: int) -> PyTree:
        """Returns a run's point in `mcmc.post_warmup_state`, or None if that state is not set."""
        if (state := self.mcmc.post_warmup_state) is None:
            return None
        start = getattr(state, self.mcmc.sampler.sample_field)
        return start if self.num_runs == 1 else jax.tree.map(lambda z: z[run_index], start)

    def _run(self, key: PRNGKeyArray, posterior: Posterior, start: PyTree) -> Fit:
        mcmc = self.mcmc
        kernel = mcmc.sampler

        def cut_at_origin(model: Model) -> Model:
            assert posterior.origin is not None
            return posterior.origin.scoring(handlers.substitute(model, posterior.fixed))

        if isinstance(kernel, GapGibbs) and not _has_discrete_gaps(posterior):
            # This slice of the data has no gap, so the inner NUTS or HMC runs alone.
            kernel = kernel.blocks[1][0]
        has_inner_state = kernel is mcmc.sampler and hasattr(mcmc.last_state, "hmc_state")
        if isinstance(kernel, _KERNELS_WITHOUT_WRAP_MODEL):
            kernel = with_model(kernel, cut_at_origin(kernel.model))
        else:
            kernel = kernel.wrap_model(cut_at_origin)
        num_warmup = mcmc.num_warmup
        if mcmc.post_warmup_state is not None:
            # That state was tuned to all the data, perhaps in far more than `num_warmup` steps.
            num_warmup = max(num_warmup, _MIN_WARMUP)
        refit = MCMC(
            kernel,
            num_warmup=num_warmup,
            num_samples=mcmc.num_samples,
            thinning=mcmc.thinning,
            num_chains=mcmc.num_chains if kernel.is_ensemble_kernel else 1,
            chain_method="vectorized",
            progress_bar=False,
        )
        extra_fields = ["hmc_state.diverging"] if has_inner_state else []
        args, kwargs = posterior.fitted_arguments
        refit.run(key, *args, extra_fields=extra_fields, init_params=start, **kwargs)
        is_diverging = [
            flags for name, flags in refit.get_extra_fields().items() if name.endswith("diverging")
        ]
        samples = refit.get_samples(group_by_chain=True)
        draws = {name: values for name, values in samples.items() if name in self.latent_names}
        return Fit(draws, {}, jnp.array(is_diverging).sum())


def _has_discrete_gaps(posterior: Posterior) -> bool:
    model = handlers.substitute(posterior.model, substitute_fn=guessed_gaps)
    trace = replace(posterior, model=model).trace({}, jax.random.key(0))
    return any(isinstance(site.get("fn"), DiscreteGaps) for site in trace.values())


def _all_chains_moved(draws: SiteValues) -> bool:
    """Returns False if some chain has the same values at all its draws, of which it has enough."""
    real_draws = [
        np.asarray(x)
        for x in draws.values()
        if is_float(x) and x.shape[1] >= _MIN_DRAWS_TO_DETECT_STUCK_CHAIN
    ]
    if not real_draws:
        return True
    # This has one row for each site, and one column for each chain.
    has_moved = [(np.abs(x - x[:, :1]) > 0).reshape(len(x), -1).any(1) for x in real_draws]
    return bool(np.any(has_moved, 0).all())


class _SVIRefit:
    """Refits with the guide, optimiser and loss of `svi`.

    Each refit starts afresh, since the parameters of the user's fit have seen all the data.
    """

    def __init__(self, svi: SVI, num_steps: int | None) -> None:
        if num_steps is None:
            raise TypeError("For an `SVI`, pass `svi_result=` and each refit's `num_steps=`.")
        guides = [svi.guide]
        if hasattr(svi.guide, "__iter__"):  # An `AutoGuideList` holds other guides.
            guides.extend(svi.guide)
        for guide in guides:
            if isinstance(guide, _UNSUPPORTED_GUIDES):
                raise NotImplementedError(
                    f"A refit cannot use {type(guide).__name__}. Use `AutoMultivariateNormal`."
                )
        self.svi = svi
        self.num_steps = as_count("num_steps", num_steps)
        self.compiled_run = quick_jit(self._run)

    def __call__(self, key: PRNGKeyArray, posterior: Posterior) -> Fit:
        return self.compiled_run(key, posterior)

    def _run(self, key: PRNGKeyArray, posterior: Posterior) -> Fit:
        assert posterior.origin is not None
        model = posterior.origin.scoring(self.svi.model)
        fit_key, draw_key = jax.random.split(key)
        svi = SVI(model, _fresh_guide(self.svi.guide, model), self.svi.optim, self.svi.loss)
        args, kwargs = posterior.fitted_arguments
        svi_result = svi.run(fit_key, self.num_steps, *args, progress_bar=False, **kwargs)
        fixed_values = trained_values(svi_result)
        guide = replace(posterior, model=WholePlates(svi.guide), fixed=fixed_values)
        return Fit(latent_draws(draw_key, guide), fixed_values)


def _fresh_guide(guide: Model, model: Model) -> Model:
    """Returns a copy of an autoguide that is set up anew for `model`, or any other guide as it is.

    An autoguide remembers the shapes and the starting values of the first model that it met.
    """
    if not isinstance(guide, autoguide.AutoGuide) or isinstance(guide, autoguide.AutoGuideList):
        return guide
    fresh_guide: autoguide.AutoGuide = copy.copy(guide)
    # The setup fills these dicts in place, which must not change the user's guide.
    dicts = {name: copy.copy(x) for name, x in vars(guide).items() if isinstance(x, dict)}
    vars(fresh_guide).update(dicts)
    fresh_guide.model = model
    fresh_guide.prototype_trace = None
    return fresh_guide


def _refuse_unsupported_kernel(kernel: MCMCKernel) -> None:
    """Raises an error unless every update of `kernel` takes its density from a wrappable model.

    A refit hides the future by wrapping the model, so any other source of density would see it.
    """
    name = type(kernel).__name__
    if getattr(kernel, "model", None) is None:
        raise NotImplementedError(
            f"A refit cannot hide the future from {name}: the `gibbs_fn` of an HMCGibbs or a Gibbs "
            "block reads the data by itself. Fit with NUTS, or with DiscreteHMCGibbs."
        )
    has_wrap_model = type(kernel).wrap_model is not MCMCKernel.wrap_model
    can_wrap = has_wrap_model or isinstance(kernel, _KERNELS_WITHOUT_WRAP_MODEL)
    if isinstance(kernel, HMCECS) or not can_wrap:
        raise NotImplementedError(
            f"A refit cannot cut the data that {name} sees. Fit with NUTS, without subsampling."
        )
    if isinstance(kernel, Gibbs):
        for block_kernel, _ in kernel.blocks:
            _refuse_unsupported_kernel(block_kernel)
