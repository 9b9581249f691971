"""Leave-future-out cross-validation, through `az.lfo_cv`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpyro.infer import MCMC
from tqdm.auto import tqdm

from .._data.times import for_results
from .._numpyro.latent_gaps import Gaps
from .._numpyro.sites import (
    GAPS,
    Site,
    Trace,
    gap_steps,
    observed_series,
    scored_steps,
)
from .._posterior.invalid_draws import refuse_failures
from .._util.arrays import as_count
from .._util.compiling import quick_jit
from ..distribution import layout_of
from .leaks import refuse_leaks
from .refits import Refits, Shows
from .views import cheapest_cut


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
    A panel is cut at the same time in every series, and its terms at each time are summed. Gaps
    after an origin are integrated out, and a step at which nothing is observed is no origin.

    Args:
        key: Seeds the refits, which use the settings of `mcmc` and are compiled once.
        mcmc: An `MCMC` that has run on all the data.
        min_observations: How many steps the first fit sees, gaps too, not counting the prefix.
        horizon: How many steps each forecast covers.
        method: `"exact"` refits at each origin, `"approx"` when importance sampling fails.
        site: The series to score, if the model observes several. All are then cut at the origin,
            and each origin has a refit.
        progress: Shows a progress bar.
    """
    import arviz as az

    if not hasattr(az, "lfo_cv"):
        raise ImportError(
            f"`lfo` needs ArviZ 1.3 or newer (and so Python 3.12), but this is {az.__version__}."
        )
    min_observations = as_count("min_observations", min_observations)
    horizon = as_count("horizon", horizon)
    refits = Refits(key, mcmc, site)
    terms = _Terms(refits, min_observations)
    # The terms of a horizon are joined by the chain rule, so each may read the steps before it.
    origins = terms.times[terms.first :].tolist()
    if len(origins) < horizon:
        raise ValueError(
            f"`horizon` is {horizon}, but '{refits.name}' has {len(origins)} observed steps after "
            f"`min_observations`={min_observations}. Lower one of them."
        )
    refuse_leaks(refits, origins, 1)
    refits.shows = cheapest_cut(refits, origins)
    if refits.shows is Shows.PAST:
        raise ValueError(
            "The model takes a scale, a prior or a shape from the later values of a `TimeSeries`, "
            "in a way that `lfo` cannot hide. Use `jnp.nanmean` and the like on `data.values`, or "
            "`backtest`."
        )
    if method == "approx" and (len(refits.sizes) > 1 or refits.shows is Shows.MASKED):
        method = "exact"  # ArviZ reweights the draws as if only the one series' terms changed.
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
            terms.first,
            horizon,
            pointwise=True,
            method=method,
        )
        bar.update(bar.total - bar.n)
    refuse_failures("predictive density", refits.name, result.elpd_i.values)
    refits.report()
    if (timeline := refits.origins.timeline) is not None:
        dates = np.asarray(for_results(timeline.time))[result.elpd_i["time"].values]
        for name in ("elpd_i", "pareto_k"):
            if (array := getattr(result, name)) is not None:
                setattr(result, name, array.assign_coords(time=dates))
    return result


class _Terms:
    """The terms of all the steps, under each posterior that `az.lfo_cv` asks for."""

    def __init__(self, refits: Refits, min_observations: int) -> None:
        self.refits, self.steps, site = refits, layout_of(refits.d).steps, refits.trace[refits.name]
        self.gaps, self.scored = gap_steps(site), scored_steps(site)
        # Each step's place among the origins.
        self.places = refits.first_to_see[refits.name] - 1
        self.places = self.places.reshape(
            *self.places.shape[:-1], *layout_of(refits.d).position_shape
        )
        places, scored = np.broadcast_arrays(self.places, self.scored)
        self.times = np.unique(places[scored])
        # ArviZ counts only the steps that have a term.
        self.first = int(np.searchsorted(self.times, min_observations))
        self._refuse_partial_gaps(site, self.first)
        prior = refits.trace.get(f"{refits.name}_missing", {}).get("fn")
        if isinstance(prior, Gaps) and prior.side.any():
            raise NotImplementedError(
                f"`lfo` cannot score the censored values of '{refits.name}', which are latent. Use "
                "`backtest`, or observe a latent series through a distribution of single steps."
            )
        self.terms = quick_jit(self._terms)

    def _refuse_partial_gaps(self, site: Site, first: int) -> None:
        if GAPS not in site["infer"] or first >= len(self.times):
            return
        gaps = site["infer"][GAPS].reshape(-1, self.steps, math.prod(self.refits.d.step_shape))
        is_partial = (gaps.any(2) & ~gaps.all(2)).reshape(self.gaps.shape)
        partial = np.unique(np.broadcast_to(self.places, is_partial.shape)[is_partial])
        if partial.size and partial[-1] >= self.times[first]:
            raise NotImplementedError(
                f"`lfo` cannot score step {partial[-1]}, which is partly missing. Make it "
                "wholly missing, or raise `min_observations` past it."
            )

    def _terms(self, draws: dict[str, Array], cutoff: Array, key: PRNGKeyArray) -> Array:
        name = self.refits.name
        is_past = self.places < cutoff

        def at_draw(trace: Trace, key: PRNGKeyArray) -> Array:
            d, value = observed_series(trace)[name], trace[name]["value"]
            if self.gaps.any():
                # A lone particle draws each later gap given its past, and the terms after the gap
                # then weigh that draw.
                value = d.impute(key, value, is_past | ~self.gaps, 1, num_particles=1).draws[0]
            terms = jnp.where(self.scored, d.step_log_probs(value), 0)
            places = np.broadcast_to(self.places, terms.shape).ravel()
            return jax.ops.segment_sum(terms.ravel(), places, self.refits.origins.count)[self.times]

        return self.refits.map(at_draw, self.refits.at(cutoff), draws, key)

    def _as_arviz(self, draws: dict[str, np.ndarray], cutoff: int) -> Any:
        import arviz as az

        key = jax.random.fold_in(self.refits.keys[0], self.refits.origins.count + cutoff)
        terms = np.asarray(self.terms(draws, cutoff, key), float)
        # ArviZ's sums would skip a NaN. One after a value that a draw rules out has no weight.
        is_ruled_out = np.logical_or.accumulate(np.isneginf(terms), -1)
        terms = np.where(is_ruled_out & np.isnan(terms), -np.inf, terms)
        refuse_failures("log-likelihood", self.refits.name, terms, ~(terms < np.inf))
        posterior = {f"latent_{i}": values for i, values in enumerate(draws.values())}
        groups = {"posterior": posterior, "log_likelihood": {"terms": terms}}
        return az.from_dict(groups, coords={"time": self.times}, dims={"terms": ["time"]})

    def given_all(self) -> Any:
        return self._as_arviz(self.refits.given_all(), self.refits.origins.count)

    def given_steps_before(self, origin: int) -> Any:
        cutoff = int(self.times[origin])
        return self._as_arviz(self.refits.given_steps_before(cutoff), cutoff)
