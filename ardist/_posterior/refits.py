"""Fits a model again with the settings of an `MCMC` or of an `SVI`, compiled once."""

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
from .posterior import Fit, Posterior
from .replay import WholePlates

_WITHOUT_WRAP_MODEL = BarkerMH, SA, EnsembleSampler
_LEAST_WARMUP, _FEWEST_DRAWS, _ATTEMPTS = 500, 50, 3
# The first three read the model's density by themselves. The last needs concrete numbers.
_UNSUPPORTED_GUIDES = (
    autoguide.AutoDAIS,
    autoguide.AutoSemiDAIS,
    autoguide.AutoSurrogateLikelihoodDAIS,
    autoguide.AutoLaplaceApproximation,
)


def refittable(key: PRNGKeyArray, fit: MCMC | SVI | Posterior, **of_svi: Any) -> Posterior:
    """The posterior of `fit`, with its way to fit the model again."""
    if isinstance(fit, SVI):
        refit = _Variational(fit, of_svi.pop("num_steps", None))
        return replace(posterior_of_svi(key, fit, **of_svi), refit=refit)
    if of_svi:
        raise TypeError(f"Only an `SVI` takes the arguments {list(of_svi)}.")
    if isinstance(fit, Posterior):
        return fit
    posterior = posterior_of_mcmc(fit)
    latent = [name for name, site in posterior.first_trace().items() if is_latent(site)]
    return replace(posterior, refit=_Sampling(fit, latent))


class _Sampling:
    """It keeps the draws of the `latent` sites. Each run gives one chain, or a whole ensemble."""

    def __init__(self, mcmc: MCMC, latent: list[str]) -> None:
        _refuse_unsupported_kernel(mcmc.sampler)
        self.mcmc, self.latent, self.compiled_run = mcmc, latent, quick_jit(self._run)
        self.runs = 1 if mcmc.sampler.is_ensemble_kernel else mcmc.num_chains

    def __call__(self, key: PRNGKeyArray, posterior: Posterior) -> Fit:
        keys = jax.random.split(key, self.runs)
        fits = [self._moving_run(key, posterior, run) for run, key in enumerate(keys)]
        draws = jax.tree.map(lambda *chains: np.concatenate(chains), *(fit.draws for fit in fits))
        return Fit(draws, posterior.fixed, sum(int(fit.divergences) for fit in fits))

    def _moving_run(self, key: PRNGKeyArray, posterior: Posterior, run: int) -> Fit:
        """Among many refits, one may start where its chain is stuck. That one starts again."""
        assert posterior.origin is not None
        start = self._start(run) if isinstance(posterior.origin, WholeData) else None
        for attempt in range(_ATTEMPTS):
            attempt_key = jax.random.fold_in(key, attempt) if attempt else key
            if _has_moved((fit := self.compiled_run(attempt_key, posterior, start)).draws):
                return fit
        raise ValueError(
            f"A chain of the refit at step {posterior.origin.index} never moved, from any of "
            f"{_ATTEMPTS} starts. Let the kernel adapt its step size in a longer warm-up, or give "
            "it an `init_strategy` with a finite density."
        )

    def _start(self, run: int) -> PyTree:
        if (state := self.mcmc.post_warmup_state) is None:
            return None
        start = getattr(state, self.mcmc.sampler.sample_field)
        return start if self.runs == 1 else jax.tree.map(lambda z: z[run], start)

    def _run(self, key: PRNGKeyArray, posterior: Posterior, start: PyTree) -> Fit:
        mcmc, kernel = self.mcmc, self.mcmc.sampler

        def cut(model: Model) -> Model:
            assert posterior.origin is not None
            return posterior.origin.scoring(handlers.substitute(model, posterior.fixed))

        if isinstance(kernel, GapGibbs) and not _has_discrete_gaps(posterior):
            kernel = kernel.blocks[1][0]  # A slice of the data need not hold one.
        has_inner_state = kernel is mcmc.sampler and hasattr(mcmc.last_state, "hmc_state")
        if isinstance(kernel, _WITHOUT_WRAP_MODEL):
            kernel = with_model(kernel, cut(kernel.model))
        else:
            kernel = kernel.wrap_model(cut)
        chain = MCMC(
            kernel,
            # A given state was tuned to all the data, and `num_warmup` need not be what that took.
            num_warmup=max(mcmc.num_warmup, _LEAST_WARMUP * (mcmc.post_warmup_state is not None)),
            num_samples=mcmc.num_samples,
            thinning=mcmc.thinning,
            num_chains=mcmc.num_chains if kernel.is_ensemble_kernel else 1,
            chain_method="vectorized",
            progress_bar=False,
        )
        fields = ["hmc_state.diverging"] * has_inner_state
        args, kwargs = posterior.fitted_arguments
        chain.run(key, *args, extra_fields=fields, init_params=start, **kwargs)
        flags = [v for name, v in chain.get_extra_fields().items() if name.endswith("diverging")]
        draws = {name: x for name, x in chain.get_samples(True).items() if name in self.latent}
        return Fit(draws, {}, jnp.array(flags).sum())


def _has_discrete_gaps(posterior: Posterior) -> bool:
    model = handlers.substitute(posterior.model, substitute_fn=guessed_gaps)
    trace = replace(posterior, model=model).trace({}, jax.random.key(0))
    return any(isinstance(site.get("fn"), DiscreteGaps) for site in trace.values())


def _has_moved(draws: dict[str, Any]) -> bool:
    """Whether every chain has. A few draws may all be equal by chance."""
    reals = [np.asarray(x) for x in draws.values() if is_float(x) and x.shape[1] >= _FEWEST_DRAWS]
    moved = [(np.abs(x - x[:, :1]) > 0).reshape(len(x), -1).any(1) for x in reals]
    return not reals or bool(np.any(moved, 0).all())


class _Variational:
    """Each refit starts afresh, since the parameters of the given fit have seen all the data."""

    def __init__(self, svi: SVI, num_steps: int | None) -> None:
        if num_steps is None:
            raise TypeError("For an `SVI`, pass `svi_result=` and each refit's `num_steps=`.")
        guides = [svi.guide, *getattr(svi.guide, "__iter__", tuple)()]
        if unsupported := [guide for guide in guides if isinstance(guide, _UNSUPPORTED_GUIDES)]:
            raise NotImplementedError(
                f"A refit cannot use {type(unsupported[0]).__name__}. Use `AutoMultivariateNormal`."
            )
        self.svi, self.num_steps = svi, as_count("num_steps", num_steps)
        self.compiled_run = quick_jit(self._run)

    def __call__(self, key: PRNGKeyArray, posterior: Posterior) -> Fit:
        return self.compiled_run(key, posterior)

    def _run(self, key: PRNGKeyArray, posterior: Posterior) -> Fit:
        assert posterior.origin is not None
        model, (fit_key, draw_key) = posterior.origin.scoring(self.svi.model), jax.random.split(key)
        svi = SVI(model, _unfitted(self.svi.guide, model), self.svi.optim, self.svi.loss)
        args, kwargs = posterior.fitted_arguments
        fixed = trained_values(
            svi.run(fit_key, self.num_steps, *args, progress_bar=False, **kwargs)
        )
        guide = replace(posterior, model=WholePlates(svi.guide), fixed=fixed)
        return Fit(latent_draws(draw_key, guide), fixed)


def _unfitted(guide: Any, model: Model) -> Any:
    """An autoguide remembers the shapes and the start of the first model that it met."""
    if not isinstance(guide, autoguide.AutoGuide) or isinstance(guide, autoguide.AutoGuideList):
        return guide
    guide = copy.copy(guide)
    vars(guide).update({k: copy.copy(x) for k, x in vars(guide).items() if isinstance(x, dict)})
    guide.model, guide.prototype_trace = model, None
    return guide


def _refuse_unsupported_kernel(kernel: MCMCKernel) -> None:
    """A refit cuts the data in the model, so every update must take its density from there."""
    name = type(kernel).__name__
    if getattr(kernel, "model", None) is None:
        raise NotImplementedError(
            f"A refit cannot hide the future from {name}: the `gibbs_fn` of an HMCGibbs or a Gibbs "
            "block reads the data by itself. Fit with NUTS, or with DiscreteHMCGibbs."
        )
    can_wrap = type(kernel).wrap_model is not MCMCKernel.wrap_model
    if isinstance(kernel, HMCECS) or not (can_wrap or isinstance(kernel, _WITHOUT_WRAP_MODEL)):
        raise NotImplementedError(
            f"A refit cannot cut the data that {name} sees. Fit with NUTS, without subsampling."
        )
    for block, _ in kernel.blocks if isinstance(kernel, Gibbs) else ():
        _refuse_unsupported_kernel(block)
