"""Leave-future-out cross-validation, through `az.lfo_cv`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray
from numpyro.infer import MCMC, SVI
from tqdm.auto import tqdm

from .._arviz.tied_terms import without_ties
from .._data.times import for_results
from .._numpyro.series_sites import SeriesSite, observed_series
from .._numpyro.sites import Trace, is_latent
from .._posterior.invalid_draws import refuse_failures
from .._posterior.origins import Origin
from .._posterior.per_series.panel_posterior import PanelPosterior
from .._posterior.posterior import Posterior
from .._posterior.refits import refittable
from .._sampling.imputation import drawn_given_the_past
from .._util.arrays import as_count, as_key
from .._util.compiling import quick_jit
from ..distribution import events_of
from .leaks import refuse_leaks
from .rolling import Rolling, View, require_one_start, warn_of_divergences
from .views import Reach, with_cheapest_view


def lfo(
    key: PRNGKeyArray,
    mcmc: MCMC | SVI,
    *,
    start: Any = None,
    min_observations: int | None = None,
    horizon: int = 1,
    method: str = "approx",
    window: int | None = None,
    site: str | None = None,
    progress: bool = True,
    **kwargs: Any,
) -> Any:
    """The leave-future-out ELPD of a fitted model, ready for `az.compare`. Needs ArviZ 1.3.

    At each origin it scores the next `horizon` steps under the posterior given the steps before.
    A panel is cut at the same time in every series, and its terms at each time are summed. Gaps
    after an origin are integrated out, and a step at which nothing is observed is no origin.

    Args:
        key: Seeds the refits, which use the settings of `mcmc` and are compiled once.
        mcmc: An `MCMC` that has run on all the data, or an `SVI`.
        start: The first time that is scored.
        min_observations: In place of `start`: how many steps the first fit sees, gaps too, not
            counting the prefix.
        horizon: How many steps each forecast covers.
        method: `"exact"` refits at each origin, `"approx"` when importance sampling fails. Each
            origin has a refit anyway under a `window`, for several series, and for a model that
            takes a scale from the data.
        window: A refit sees only so many of the latest steps of each `TimeSeries`.
        site: The series to score, if the model observes several. All are then cut at the origin.
        progress: Shows a progress bar.
        **kwargs: For an `SVI`: those of `to_arviz`, and `num_steps` for each refit.

    Returns:
        ArviZ's `ELPDData`, whose `elpd_i` has a term for each origin.
    """
    import arviz as az

    if not hasattr(az, "lfo_cv"):
        raise ImportError(
            f"`lfo` needs ArviZ 1.3 or newer (and so Python 3.12), but this is {az.__version__}."
        )
    horizon = as_count("horizon", horizon)
    require_one_start(start, min_observations)
    source_key, key = jax.random.split(as_key(key))
    posterior = refittable(source_key, mcmc, **kwargs)
    if isinstance(posterior, PanelPosterior):
        raise NotImplementedError(
            "`lfo` sums the terms of all the series, which would need the weights of all their "
            "chains at once, so it does not take `PerSeries`. Use `backtest`."
        )
    terms = _Terms(key, Rolling.of(posterior, site, start, min_observations, window), horizon)
    if method == "approx" and (
        len(terms.rolling.sites) > 1 or terms.rolling.view is not View.WHOLE
    ):
        method = "exact"  # ArviZ reweights the draws as if only the one series' terms changed.
    bar = tqdm(total=len(terms.times), desc="lfo", unit="step", disable=not progress)

    class Wrapper(az.SamplingWrapper):
        def sel_observations(self, idx: np.ndarray) -> tuple[int, np.ndarray]:
            return int(idx[0]), idx

        def sample(self, seen: int) -> Any:
            bar.update(seen - bar.n)
            return terms.given_the_first(seen)

        def get_inference_data(self, fitted: Any) -> Any:
            return fitted

        def log_likelihood__i(self, excluded: np.ndarray, data: Any) -> Any:
            return data["log_likelihood"]["terms"].isel(time=excluded)

    with bar:
        result = az.lfo_cv(
            terms.given_all(), Wrapper(None), terms.first, horizon, pointwise=True, method=method
        )
        bar.update(bar.total - bar.n)
    refuse_failures("predictive density", terms.site.name, result.elpd_i.values)
    warn_of_divergences(terms.divergences)
    if (timeline := terms.rolling.calendar.timeline) is not None:
        dates = np.asarray(for_results(timeline.time))[result.elpd_i["time"].values]
        for name in ("elpd_i", "pareto_k", "p_lfo_i"):
            if (array := getattr(result, name)) is not None:
                setattr(result, name, array.assign_coords(time=dates))
    return result


class _Terms:
    """The terms at each time, under each posterior that `az.lfo_cv` asks for.

    Attributes:
        times: The places in the calendar at which the site has a term. ArviZ counts only those.
        first: How many of them the first refit sees.
        columns: For each step, which of `times` it is at, or -1 if it has no term.
    """

    def __init__(self, key: PRNGKeyArray, rolling: Rolling, horizon: int) -> None:
        self.key, self.site, self.horizon, self.divergences = key, rolling.site, horizon, 0
        is_scored = self.site.is_scored
        is_scored = is_scored.reshape(*_batch(self.site, is_scored), -1)
        places, is_scored = np.broadcast_arrays(rolling.first_to_see[self.site.name] - 1, is_scored)
        self.times = np.unique(places[is_scored])
        self.first = int(np.searchsorted(self.times, rolling.first))
        self.columns = np.where(is_scored, np.searchsorted(self.times, places), -1)
        if (count := len(self.times) - self.first) < horizon:
            raise ValueError(
                f"`horizon` is {horizon}, but '{self.site.name}' has {count} observed steps after "
                f"`min_observations`={rolling.first}. Lower one of them."
            )
        self.rolling = self._checked(rolling)
        self.compiled = quick_jit(self._terms)

    def _reach(self, seen: int) -> Reach:
        """From the refit to the end of the last step that it scores."""
        return Reach(int(self.times[seen + self.horizon - 1]) + 1, 0, int(self.times[seen]))

    def _checked(self, rolling: Rolling) -> Rolling:
        _refuse_unscorable_steps(rolling, self.times[self.first])
        reaches = [
            self._reach(seen) for seen in range(self.first, len(self.times) - self.horizon + 1)
        ]
        origins = self.times[self.first :].tolist()
        # By the chain rule, a term may read the steps before it, but only those of its own series.
        is_alone = len(rolling.sites) == 1 and len(rolling.posterior.arguments.series) <= 1
        unknown = [Reach(refit, 1 if is_alone else end - refit, refit) for end, _, refit in reaches]
        by_view = {View.WHOLE: unknown, View.MASKED: reaches, View.SLICED: unknown + reaches}
        rolling = with_cheapest_view(rolling, origins, by_view)
        rolling.require_growing_data("`lfo`")
        if rolling.view.is_sliced and self.site.observation.bounds is not None:
            raise NotImplementedError(
                f"`lfo` cannot score the censored series '{self.site.name}' under a `window`, or "
                "if the model needs the data's values in NumPy for a scale. Use `backtest`."
            )
        refuse_leaks(rolling, origins, 1 if is_alone else self.horizon)
        return rolling

    def _terms(
        self, posterior: Posterior, columns: Int[Array, "... steps"], key: PRNGKeyArray
    ) -> Array:
        origin = posterior.origin
        assert origin is not None

        def at_draw(past: Trace, key: PRNGKeyArray) -> Array:
            run_key, gap_key = jax.random.split(key)
            site = origin.later_site(run_key, posterior.model, posterior.arguments, past)
            if self.site.is_latent_entry.any():
                seen = origin.seen(observed_series(past)[origin.site])
                site = _with_later_gaps_drawn(gap_key, site, seen)
            terms = site.terms()
            terms, at = jnp.broadcast_arrays(terms.reshape(*_batch(site, terms), -1), columns)
            return jax.ops.segment_sum(terms.ravel(), at.ravel(), len(self.times))

        return posterior.map(at_draw, key)

    def _as_arviz(self, posterior: Posterior, columns: np.ndarray, key: PRNGKeyArray) -> Any:
        import arviz as az

        terms = np.asarray(self.compiled(posterior, columns, key), float)
        # ArviZ's sums would skip a NaN. One after a value that a draw rules out has no weight.
        is_ruled_out = np.logical_or.accumulate(np.isneginf(terms), -1)
        terms = np.where(is_ruled_out & np.isnan(terms), -np.inf, terms)
        refuse_failures("log-likelihood", self.site.name, terms, ~(terms < np.inf))
        draws = {f"latent_{i}": np.asarray(x) for i, x in enumerate(posterior.draws.values())}
        groups = {
            "posterior": draws or {"terms": terms},
            "log_likelihood": {"terms": without_ties(terms)},
        }
        return az.from_dict(groups, coords={"time": self.times}, dims={"terms": ["time"]})

    def given_all(self) -> Any:
        rolling, posterior = self.rolling, self.rolling.posterior
        if rolling.view.is_sliced:
            rolling = replace(rolling, view=View.WHOLE)
        latent = {k: x for k, x in posterior.draws.items() if is_latent(rolling.trace[k])}
        origin = rolling.origin(rolling.calendar.count, 0)
        return self._as_arviz(replace(posterior, draws=latent).at(origin), self.columns, self.key)

    def given_the_first(self, seen: int) -> Any:
        """Under a refit to so many of `times`. In a slice, only the horizon has terms."""
        rolling, reach = self.rolling, self._reach(seen)
        refit_key, key = jax.random.split(jax.random.fold_in(self.key, seen))
        if rolling.view.is_sliced:
            origin = rolling.origin(*reach)
            origin, columns = rolling.shared(origin), self._columns_of_slice(origin, reach)
        else:
            origin, columns = rolling.origin(reach.refit, 0), self.columns
        past = rolling.posterior.before(refit_key, origin)
        self.divergences += int(past.divergences)
        return self._as_arviz(past, columns, key)

    def _columns_of_slice(self, origin: Origin, reach: Reach) -> np.ndarray:
        name, ends = self.site.name, np.asarray(origin.ends[self.site.name])
        if name in origin.cutoffs:  # It is a bare array, and stays whole.
            return self.columns
        dropped = np.minimum(self.rolling.steps_before(reach.origin)[name], self.site.ends) - ends
        steps = np.arange(ends.max())
        index = np.minimum(dropped[..., None] + steps, self.columns.shape[-1] - 1)
        index = np.broadcast_to(index, (*self.columns.shape[:-1], len(steps)))
        return np.where(steps < ends[..., None], np.take_along_axis(self.columns, index, -1), -1)


def _batch(site: SeriesSite, by_position: Any) -> tuple[int, ...]:
    return by_position.shape[: -len(site.layout.position_shape)]


def _with_later_gaps_drawn(key: PRNGKeyArray, site: SeriesSite, seen: Any) -> SeriesSite:
    """Each later gap is drawn given its past, and the terms after it weigh that draw."""
    is_gap = (site.is_latent_entry | jnp.isnan(site.value)).any(site.layout.step_axes)
    is_known = site.is_before(seen) | ~is_gap
    return site.with_value(drawn_given_the_past(events_of(site.d), key, site.value, is_known))


def _refuse_unscorable_steps(rolling: Rolling, first: int) -> None:
    site, is_latent = rolling.site, rolling.site.observation.is_latent
    if is_latent is None:
        return
    if (is_latent & ~np.isnan(np.asarray(site.observation.values))).any():
        raise NotImplementedError(
            f"`lfo` cannot score the censored values of '{site.name}', which are latent. Use "
            "`backtest`, or observe a latent series through a distribution of single steps."
        )
    is_partial = is_latent.any(site.layout.step_axes) & ~is_latent.all(site.layout.step_axes)
    is_partial = is_partial.reshape(*_batch(site, is_partial), -1)
    places = np.broadcast_to(rolling.first_to_see[site.name] - 1, is_partial.shape)[is_partial]
    if places.size and places.max() >= first:
        raise NotImplementedError(
            f"`lfo` cannot score step {places.max()}, which is partly missing. Make it wholly "
            "missing, or raise `min_observations` past it."
        )
