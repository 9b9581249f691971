"""Leave-future-out cross-validation, through `az.lfo_cv`."""

import math
import warnings
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpyro.infer import MCMC
from numpyro.primitives import Messenger
from tqdm.auto import tqdm

from .._base.arrays import as_count, as_key
from .._base.private_names import model_arguments
from .._distribution import position_shape
from .._numpyro.gaps import Gaps
from .._numpyro.replay import Posterior
from .._numpyro.sites import (
    GAPS,
    Site,
    Trace,
    convert_data,
    gap_steps,
    observed_series,
    rewrap,
    scored_steps,
    unwrap,
)


def lfo(
    key: PRNGKeyArray,
    mcmc: MCMC,
    *,
    min_observations: int,
    horizon: int = 1,
    method: str = "approx",
    site: str | None = None,
    progress: bool = True,
) -> Any:
    """The leave-future-out ELPD of a fitted model, ready for `az.compare`. Needs ArviZ 1.3.

    At each origin it scores the next `horizon` steps under the posterior given the steps before.
    A panel is cut at the same step in every series, and its terms are summed. Gaps after an
    origin are integrated out, and steps at which nothing is observed are not counted.

    Args:
        key: Seeds the refits, which use the settings of `mcmc` and are compiled once.
        mcmc: An `MCMC` that has run on all the data.
        min_observations: How many steps the first fit sees, not counting the prefix.
        horizon: How many steps each forecast covers.
        method: `"exact"` refits at each origin, `"approx"` when importance sampling fails.
        site: The series to cut, if the model observes several. The others are kept whole.
        progress: Shows a progress bar.
    """
    import arviz as az

    if not hasattr(az, "lfo_cv"):
        raise ImportError(
            f"`lfo` needs ArviZ 1.3 or newer (and so Python 3.12), but this is {az.__version__}."
        )
    min_observations = as_count("min_observations", min_observations)
    horizon = as_count("horizon", horizon)
    refits = _Refits(key, mcmc, site, min_observations)
    bar = tqdm(total=len(refits.times), desc="lfo", unit="step", disable=not progress)

    class Wrapper(az.SamplingWrapper):
        def sel_observations(self, idx: np.ndarray) -> tuple[int, np.ndarray]:
            return int(idx[0]), idx

        def sample(self, origin: int) -> Any:
            bar.update(origin - bar.n)
            return refits.given_steps_before(origin)

        def get_inference_data(self, fitted: Any) -> Any:
            return fitted

        def log_likelihood__i(self, excluded: np.ndarray, data: Any) -> Any:
            return data["log_likelihood"]["terms"].isel(time=excluded)

    with bar:
        result = az.lfo_cv(
            refits.given_all(),
            Wrapper(None),
            min_observations,
            horizon,
            pointwise=True,
            method=method,
        )
        bar.update(bar.total - bar.n)
    if refits.divergences:
        warnings.warn(f"The refits had {refits.divergences} divergent transitions.", stacklevel=2)
    return result


class _Before(Messenger):
    """Scores a site only before the step `cutoff`, which is traced so that no shape changes."""

    def __init__(self, model: Any, name: str, cutoff: Array) -> None:
        super().__init__(model)
        self.name, self.cutoff = name, cutoff

    def process_message(self, msg: Site) -> None:
        if msg["type"] != "sample":
            return
        convert_data(msg)
        if msg["name"] == f"{self.name}_missing" and isinstance(msg["fn"], Gaps):
            msg["fn"] = msg["fn"].scored_before(self.cutoff)
        elif msg["name"] == self.name and (d := unwrap(msg["fn"])[0]) is not None:
            lengths = self.cutoff if d.lengths is None else jnp.minimum(d.lengths, self.cutoff)
            msg["fn"] = rewrap(msg["fn"], d.replace(lengths=lengths))


class _Refits:
    """The model's posterior given its first steps, and the terms of the later ones."""

    def __init__(self, key: PRNGKeyArray, mcmc: MCMC, site: str | None, first: int) -> None:
        self.mcmc, self.posterior, self.divergences = mcmc, Posterior.of_mcmc(mcmc), 0
        self.keys = jax.random.split(as_key(key), mcmc.num_chains)
        trace = self.posterior.first_trace()
        series = observed_series(trace)
        site = next(iter(series)) if site is None and len(series) == 1 else site
        if site is None or site not in series:
            raise ValueError(f"`site` must be one of {list(series)}, but got {site!r}.")
        self.name, d = site, series[site]
        if d.order is not None and (np.diff(d.order) != 1).any():
            raise NotImplementedError("`lfo` needs the default `order`, which has a future.")
        self.positions, self.step_shape = position_shape(d), d.step_shape
        self.steps, self.gaps = math.prod(self.positions), gap_steps(trace[self.name])
        self.scored = scored_steps(trace[self.name])
        self.times = np.flatnonzero(self.scored.reshape(-1, self.steps).any(0))
        self._refuse_partial_gaps(trace[self.name], first)
        self.posterior.require_draws(
            lambda at: at[self.name]["fn"].log_prob(at[self.name]["value"])
        )
        self.latent = [name for name in self.posterior.draws if trace[name]["type"] == "sample"]
        self.run_chain, self.terms = jax.jit(self._run_chain), jax.jit(self._terms)

    def _refuse_partial_gaps(self, site: Site, first: int) -> None:
        if GAPS not in site["infer"] or first >= len(self.times):
            return
        gaps = site["infer"][GAPS].reshape(-1, self.steps, math.prod(self.step_shape))
        partial = np.flatnonzero((gaps.any(2) & ~gaps.all(2)).any(0))
        if partial.size and partial[-1] >= self.times[first]:
            raise NotImplementedError(
                f"`lfo` cannot score step {partial[-1]}, which is partly missing. Make it "
                "wholly missing, or raise `min_observations` past it."
            )

    def _run_chain(self, key: PRNGKeyArray, cutoff: Array) -> tuple[dict[str, Array], Array]:
        kernel = self.mcmc.sampler.wrap_model(lambda model: _Before(model, self.name, cutoff))
        sizes = {
            name: getattr(self.mcmc, name) for name in ("num_warmup", "num_samples", "thinning")
        }
        chain = MCMC(kernel, **sizes, progress_bar=False)
        args, kwargs = model_arguments(self.mcmc)
        chain.run(key, *args, **kwargs)
        draws = {name: chain.get_samples()[name] for name in self.latent}
        return draws, jnp.sum(chain.get_extra_fields().get("diverging", 0))

    def _terms(self, draws: dict[str, Array], cutoff: Array, key: PRNGKeyArray) -> Array:
        is_past = jnp.arange(self.steps).reshape(self.positions) < cutoff

        def at_draw(trace: Trace, key: PRNGKeyArray) -> Array:
            d: Any = unwrap(trace[self.name]["fn"])[0]
            value = trace[self.name]["value"]
            if self.gaps.any():
                # A lone particle draws each later gap given its past, and the terms after the gap
                # then weigh that draw.
                value = d.impute(key, value, is_past | ~self.gaps, 1, num_particles=1).draws[0]
            terms = jnp.where(self.scored, d.step_log_probs(value), 0)
            return terms.reshape(-1, self.steps).sum(0)[self.times]

        return replace(self.posterior, draws=draws).map(at_draw, key)

    def _as_arviz(self, draws: dict[str, Any], cutoff: int) -> Any:
        import arviz as az

        terms = self.terms(draws, cutoff, jax.random.fold_in(self.keys[0], self.steps + cutoff))
        posterior = {f"latent_{i}": values for i, values in enumerate(draws.values())}
        groups = {"posterior": posterior, "log_likelihood": {"terms": np.asarray(terms, float)}}
        return az.from_dict(groups, coords={"time": self.times}, dims={"terms": ["time"]})

    def given_all(self) -> Any:
        draws = {name: np.asarray(self.posterior.draws[name]) for name in self.latent}
        return self._as_arviz(draws, self.steps)

    def given_steps_before(self, origin: int) -> Any:
        cutoff = int(self.times[origin])
        chains = [self.run_chain(jax.random.fold_in(key, cutoff), cutoff) for key in self.keys]
        draws, divergences = jax.tree.map(lambda *parts: np.stack(parts), *chains)
        self.divergences += int(divergences.sum())
        return self._as_arviz(draws, cutoff)
