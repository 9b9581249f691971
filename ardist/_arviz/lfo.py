"""Leave-future-out cross-validation, through `az.lfo_cv`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpyro.infer import MCMC
from tqdm.auto import tqdm

from .._base.arrays import as_count
from .._base.compiling import light_jit
from .._distribution.access import position_shape
from .._numpyro.sites import (
    GAPS,
    Site,
    Trace,
    gap_steps,
    observed_series,
    scored_steps,
)
from .refits import Refits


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
    refits = Refits(key, mcmc, site, cuts_all=False)
    terms = _Terms(refits, min_observations)
    bar = tqdm(total=len(terms.times), desc="lfo", unit="step", disable=not progress)

    class Wrapper(az.SamplingWrapper):
        def sel_observations(self, idx: np.ndarray) -> tuple[int, np.ndarray]:
            return int(idx[0]), idx

        def sample(self, origin: int) -> Any:
            bar.update(origin - bar.n)
            return terms.given_steps_before(origin)

        def get_inference_data(self, fitted: Any) -> Any:
            return fitted

        def log_likelihood__i(self, excluded: np.ndarray, data: Any) -> Any:
            return data["log_likelihood"]["terms"].isel(time=excluded)

    with bar:
        result = az.lfo_cv(
            terms.given_all(),
            Wrapper(None),
            min_observations,
            horizon,
            pointwise=True,
            method=method,
        )
        bar.update(bar.total - bar.n)
    refits.report()
    return result


class _Terms:
    """The terms of all the steps, under each posterior that `az.lfo_cv` asks for."""

    def __init__(self, refits: Refits, first: int) -> None:
        self.refits, self.steps, site = refits, refits.steps, refits.trace[refits.name]
        self.gaps, self.scored = gap_steps(site), scored_steps(site)
        self.times = np.flatnonzero(self.scored.reshape(-1, self.steps).any(0))
        self._refuse_partial_gaps(site, first)
        self.terms = light_jit(self._terms)

    def _refuse_partial_gaps(self, site: Site, first: int) -> None:
        if GAPS not in site["infer"] or first >= len(self.times):
            return
        gaps = site["infer"][GAPS].reshape(-1, self.steps, math.prod(self.refits.d.step_shape))
        partial = np.flatnonzero((gaps.any(2) & ~gaps.all(2)).any(0))
        if partial.size and partial[-1] >= self.times[first]:
            raise NotImplementedError(
                f"`lfo` cannot score step {partial[-1]}, which is partly missing. Make it "
                "wholly missing, or raise `min_observations` past it."
            )

    def _terms(self, draws: dict[str, Array], cutoff: Array, key: PRNGKeyArray) -> Array:
        name = self.refits.name
        is_past = jnp.arange(self.steps).reshape(position_shape(self.refits.d)) < cutoff

        def at_draw(trace: Trace, key: PRNGKeyArray) -> Array:
            d, value = observed_series(trace)[name], trace[name]["value"]
            if self.gaps.any():
                # A lone particle draws each later gap given its past, and the terms after the gap
                # then weigh that draw.
                value = d.impute(key, value, is_past | ~self.gaps, 1, num_particles=1).draws[0]
            terms = jnp.where(self.scored, d.step_log_probs(value), 0)
            return terms.reshape(-1, self.steps).sum(0)[self.times]

        return self.refits.map(at_draw, draws, key)

    def _as_arviz(self, draws: dict[str, np.ndarray], cutoff: int) -> Any:
        import arviz as az

        key = jax.random.fold_in(self.refits.keys[0], self.steps + cutoff)
        terms = np.asarray(self.terms(draws, cutoff, key), float)
        posterior = {f"latent_{i}": values for i, values in enumerate(draws.values())}
        groups = {"posterior": posterior, "log_likelihood": {"terms": terms}}
        return az.from_dict(groups, coords={"time": self.times}, dims={"terms": ["time"]})

    def given_all(self) -> Any:
        return self._as_arviz(self.refits.given_all(), self.steps)

    def given_steps_before(self, origin: int) -> Any:
        cutoff = int(self.times[origin])
        return self._as_arviz(self.refits.given_steps_before(cutoff), cutoff)
