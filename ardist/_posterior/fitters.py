"""The two ways to fit a model again: with the settings of an `MCMC`, or of an `SVI`."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpyro.infer import HMCECS, MCMC, SA, SVI, BarkerMH, Gibbs, autoguide
from numpyro.infer.ensemble import EnsembleSampler
from numpyro.infer.mcmc import MCMCKernel

from .._util.arrays import as_count
from .._util.compat import with_model
from .guides import guide_draws, posterior_of_svi
from .posterior import Posterior

Model = Callable[..., Any]
Draws = dict[str, Array]
_WITHOUT_WRAP_MODEL = BarkerMH, SA, EnsembleSampler
_LEAST_WARMUP = 500
# The first three read the model's density by themselves. The last needs concrete numbers.
_UNSUPPORTED_GUIDES = (
    autoguide.AutoDAIS,
    autoguide.AutoSemiDAIS,
    autoguide.AutoSurrogateLikelihoodDAIS,
    autoguide.AutoLaplaceApproximation,
)


class Sampling:
    """Each of `runs` gives one chain, or all the chains of an ensemble."""

    def __init__(self, mcmc: MCMC) -> None:
        self.mcmc, self.posterior = mcmc, Posterior.of_mcmc(mcmc)
        _refuse_unsupported_kernel(mcmc.sampler)
        self.runs = 1 if mcmc.sampler.is_ensemble_kernel else mcmc.num_chains

    def start(self, run: int) -> PyTree:
        if (state := self.mcmc.post_warmup_state) is None:
            return None
        start = getattr(state, self.mcmc.sampler.sample_field)
        return start if self.runs == 1 else jax.tree.map(lambda z: z[run], start)

    def run(
        self, cut: Callable[[Model], Model], given: Posterior, key: PRNGKeyArray, start: PyTree
    ) -> tuple[Draws, Array]:
        """Draws for the `cut` model on the `given` arguments, and their divergences."""
        mcmc, kernel = self.mcmc, self.mcmc.sampler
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
        fields = ["hmc_state.diverging"] * hasattr(mcmc.last_state, "hmc_state")
        chain.run(key, *given.args, extra_fields=fields, init_params=start, **given.kwargs)
        flags = [v for name, v in chain.get_extra_fields().items() if name.endswith("diverging")]
        return chain.get_samples(True), jnp.array(flags).sum()


class Variational:
    """Each refit starts afresh, since the parameters of the given fit have seen all the data."""

    runs = 1

    def __init__(
        self, key: PRNGKeyArray, svi: SVI, num_steps: int | None = None, **given: Any
    ) -> None:
        if num_steps is None or "svi_result" not in given:
            raise TypeError("For an `SVI`, pass `svi_result=` and each refit's `num_steps=`.")
        guides = [svi.guide, *getattr(svi.guide, "__iter__", tuple)()]
        if found := [
            type(guide).__name__ for guide in guides if isinstance(guide, _UNSUPPORTED_GUIDES)
        ]:
            raise NotImplementedError(
                f"A refit cannot use {found[0]}. Use `AutoMultivariateNormal`."
            )
        self.svi, self.num_steps = svi, as_count("num_steps", num_steps)
        self.posterior = posterior_of_svi(key, svi, **given)

    def start(self, run: int) -> None:
        return None

    def run(
        self, cut: Callable[[Model], Model], given: Posterior, key: PRNGKeyArray, start: None
    ) -> tuple[Draws, Array]:
        model, (fit_key, draw_key) = cut(self.svi.model), jax.random.split(key)
        svi = SVI(model, _unfitted(self.svi.guide, model), self.svi.optim, self.svi.loss)
        result = svi.run(fit_key, self.num_steps, *given.args, progress_bar=False, **given.kwargs)
        return guide_draws(draw_key, svi, result.params, given), jnp.zeros((), int)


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
