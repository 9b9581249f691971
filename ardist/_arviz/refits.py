"""A fitted model's posterior given only its first steps, compiled once for every origin."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpyro.infer import MCMC
from numpyro.primitives import Messenger

from .._base.arrays import as_key
from .._base.compiling import light_jit
from .._base.private_names import model_arguments
from .._distribution import AutoregressiveDistribution
from .._distribution.access import step_count
from .._numpyro.gaps import Gaps
from .._numpyro.replay import Posterior
from .._numpyro.sites import Site, convert_data, observed_series, rewrap, unwrap


def up_to(d: AutoregressiveDistribution, cutoff: Array | int) -> AutoregressiveDistribution:
    return d.replace(lengths=cutoff if d.lengths is None else jnp.minimum(d.lengths, cutoff))


class _Before(Messenger):
    """Scores each named site only before its cutoff, which is traced so that no shape changes."""

    def __init__(self, model: Callable[..., Any], cutoffs: dict[str, Array]) -> None:
        super().__init__(model)
        self.cutoffs = cutoffs

    def process_message(self, msg: Site) -> None:
        if msg["type"] != "sample":
            return
        convert_data(msg)
        name = msg["name"]
        if isinstance(msg["fn"], Gaps) and name.removesuffix("_missing") in self.cutoffs:
            msg["fn"] = msg["fn"].scored_before(self.cutoffs[name.removesuffix("_missing")])
        elif name in self.cutoffs and (d := unwrap(msg["fn"])[0]) is not None:
            msg["fn"] = rewrap(msg["fn"], up_to(d, self.cutoffs[name]))


class Refits:
    """`site` is the series whose steps count the origins. `cuts_all` cuts the other series too."""

    def __init__(self, key: PRNGKeyArray, mcmc: MCMC, site: str | None, cuts_all: bool) -> None:
        self.mcmc, self.posterior, self.divergences = mcmc, Posterior.of_mcmc(mcmc), 0
        self.keys = jax.random.split(as_key(key), mcmc.num_chains)
        self.trace = self.posterior.first_trace()
        series = observed_series(self.trace)
        site = next(iter(series)) if site is None and len(series) == 1 else site
        if site is None or site not in series:
            raise ValueError(f"`site` must be one of {list(series)}, but got {site!r}.")
        self.name, self.d = site, series[site]
        cut = series if cuts_all else {site: self.d}
        if any(d.order is not None and (np.diff(d.order) != 1).any() for d in cut.values()):
            raise NotImplementedError("A refit needs the default `order`, which has a future.")
        self.sizes = {name: step_count(d) for name, d in cut.items()}
        self.steps = self.sizes[site]
        self.posterior.require_draws(lambda at: at[site]["fn"].log_prob(at[site]["value"]))
        draws = self.posterior.draws
        self.latent = [name for name in draws if self.trace[name]["type"] == "sample"]
        self.run_chain = light_jit(self._run_chain)

    def cutoffs(self, origin: Any) -> dict[str, Any]:
        """Series of different lengths are taken to end at the same time."""
        return {
            name: jnp.maximum(size - self.steps + origin, 0) for name, size in self.sizes.items()
        }

    def _run_chain(self, key: PRNGKeyArray, origin: Array) -> tuple[dict[str, Array], Array]:
        kernel = self.mcmc.sampler.wrap_model(lambda model: _Before(model, self.cutoffs(origin)))
        sizes = {
            name: getattr(self.mcmc, name) for name in ("num_warmup", "num_samples", "thinning")
        }
        chain = MCMC(kernel, **sizes, progress_bar=False)
        args, kwargs = model_arguments(self.mcmc)
        chain.run(key, *args, **kwargs)
        flags = [v for name, v in chain.get_extra_fields().items() if name.endswith("diverging")]
        return {name: chain.get_samples()[name] for name in self.latent}, jnp.array(flags).sum()

    def given_all(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(self.posterior.draws[name]) for name in self.latent}

    def given_steps_before(self, origin: int) -> dict[str, np.ndarray]:
        """Draws with chain and draw axes."""
        chains = [self.run_chain(jax.random.fold_in(key, origin), origin) for key in self.keys]
        draws, divergences = jax.tree.map(lambda *parts: np.stack(parts), *chains)
        self.divergences += int(divergences.sum())
        return draws

    def map(self, fn: Callable[..., Any], draws: dict[str, Array], key: PRNGKeyArray) -> Any:
        return replace(self.posterior, draws=draws).map(fn, key)

    def report(self) -> None:
        if self.divergences:
            warnings.warn(f"The refits had {self.divergences} divergent transitions.", stacklevel=3)
