"""Defines `lfo`, which runs leave-future-out cross-validation through `az.lfo_cv`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray
from numpyro.infer import MCMC, SVI
from numpyro.infer.svi import SVIRunResult
from tqdm.auto import tqdm

from .._arviz.convert import without_none
from .._arviz.tied_terms import without_ties
from .._arviz.until import Time
from .._data.times import for_results
from .._numpyro.series_sites import Ends, SeriesSite, observed_series
from .._numpyro.sites import Trace, is_latent
from .._posterior.invalid_draws import refuse_failures
from .._posterior.origins import Origin
from .._posterior.per_series.panel_posterior import PanelPosterior
from .._posterior.posterior import Posterior
from .._posterior.refits import refittable
from .._sampling.imputation import fill_from_past
from .._util.arrays import as_count, as_key
from .._util.compiling import quick_jit
from ..distribution import events_of
from .leaks import refuse_leaks
from .rolling import Rolling, View, require_one_start, warn_of_divergences
from .views import PlannedForecast, with_cheapest_view

if TYPE_CHECKING:
    from arviz_stats.utils import ELPDData
    from xarray import DataArray, DataTree


def lfo(
    key: PRNGKeyArray,
    mcmc: MCMC | SVI,
    *,
    start: Time | None = None,
    min_observations: int | None = None,
    horizon: int = 1,
    method: str = "approx",
    window: int | None = None,
    site: str | None = None,
    progress: bool = True,
    svi_result: SVIRunResult | None = None,
    num_steps: int | None = None,
    num_samples: int | None = None,
    model_args: tuple[Any, ...] | None = None,
    model_kwargs: dict[str, Any] | None = None,
) -> ELPDData:
    """Estimates the expected log predictive density (ELPD) by leave-future-out cross-validation.

    The ELPD is the sum over origins `t` of `log p(y[t : t + horizon] | y[:t])`, where the posterior
    has seen only `y[:t]`. Each step of a horizon is scored given the true steps before it. Refits
    use the settings of `mcmc`. The model sees the same data as in `backtest`, and is tested in the
    same way for leaks from the future.

    A panel is cut at the same time in every series, and its terms at each time are summed. Gaps
    after an origin are integrated out. A time at which nothing is scored is not an origin, and does
    not count towards a `horizon`.

    This function needs ArviZ 1.3 or newer, and so Python 3.12.

    Args:
        key: Seeds the refits, and the draws of later gaps and latent values.
        mcmc: An `MCMC` that has run on all the data, without `PerSeries`, or an `SVI`.
        start: The first time that is scored. Pass either this or `min_observations`.
        min_observations: How many steps the first fit sees, counting gaps but not the prefix.
        horizon: How many steps are scored jointly at each origin.
        method: `"exact"` refits at every origin. `"approx"` reweights the draws by importance
            sampling, and refits only when that fails. Every origin has a refit anyway under a
            `window`, if the model observes several series, or if it takes a scale from the data.
        window: How many of the latest steps of each `TimeSeries` a refit sees. By default, all.
        site: The name of the series to score, if the model observes several. All are cut at the
            origin, and the future of the others is integrated out.
        progress: If True, shows a progress bar.
        svi_result: What `svi.run` returned on all the data. An `SVI` needs it.
        num_steps: The number of optimisation steps in each refit, which starts afresh. An `SVI`
            needs it.
        num_samples: For an `SVI`, how many draws to take from each guide. The default is 1,000.
        model_args: For an `SVI`, the model's positional arguments, with all the data.
        model_kwargs: For an `SVI`, the model's keyword arguments.

    Returns:
        ArviZ's `ELPDData`, which `az.compare` takes. Its `elpd` is the sum, `se` is the standard
        error, and `elpd_i` has each origin's term, labelled with the first time that it scores.

    Examples:
        A random walk with an unknown drift, on sales that rise by 10 each month. Each forecast is
        about right, so each term is near the log density of a standard normal at zero, -0.92:

        >>> from numpyro.infer import MCMC, NUTS
        >>> from ardist import AutoregressiveDistribution, heads, networks
        >>> def model(data):
        ...     walk = networks.AR([1.0], numpyro.sample("drift", dist.Normal(0, 20)))
        ...     d = AutoregressiveDistribution(walk, heads.Gaussian(1.0), data=data)
        ...     ardist.observe("sales", d, data)
        >>> months = pd.date_range("2024-01", periods=12, freq="MS")
        >>> sales = ardist.TimeSeries(pd.Series(10.0 * np.arange(12), months), condition_on=1)
        >>> mcmc = MCMC(NUTS(model), num_warmup=100, num_samples=200, progress_bar=False)
        >>> key = jax.random.key(0)
        >>> mcmc.run(key, sales)
        >>> result = ardist.lfo(key, mcmc, start="2024-10-01", progress=False)
        >>> result.elpd_i.round().values.tolist()  # October, November and December
        [-1.0, -1.0, -1.0]
    """
    import arviz as az

    if not hasattr(az, "lfo_cv"):
        raise ImportError(
            f"`lfo` needs ArviZ 1.3 or newer (and so Python 3.12), but this is {az.__version__}."
        )
    horizon = as_count("horizon", horizon)
    require_one_start(start, min_observations)
    source_key, key = jax.random.split(as_key(key))
    svi_kwargs = without_none(
        svi_result=svi_result,
        num_steps=num_steps,
        num_samples=num_samples,
        model_args=model_args,
        model_kwargs=model_kwargs,
    )
    posterior = refittable(source_key, mcmc, **svi_kwargs)
    if isinstance(posterior, PanelPosterior):
        raise NotImplementedError(
            "`lfo` does not take a fit of `PerSeries`: it sums the terms of all the series, which "
            "would need the importance weights of all their chains at once. Use `backtest`."
        )
    scorer = _Scorer(key, Rolling.of(posterior, site, start, min_observations, window), horizon)
    rolling = scorer.rolling
    if method == "approx" and (len(rolling.sites) > 1 or rolling.view is not View.WHOLE):
        method = "exact"  # ArviZ reweights the draws as if only the one series' terms changed.
    bar = tqdm(total=len(scorer.scored_times), desc="lfo", unit="step", disable=not progress)

    class Wrapper(az.SamplingWrapper):
        """The interface through which ArviZ asks for a refit, and for its terms."""

        def sel_observations(self, idx: np.ndarray) -> tuple[int, np.ndarray]:
            return int(idx[0]), idx  # The first excluded index is the number of times seen.

        def sample(self, num_seen: int) -> DataTree:
            bar.update(num_seen - bar.n)
            return scorer.under_refit(num_seen)

        def get_inference_data(self, fitted: DataTree) -> DataTree:
            return fitted

        def log_likelihood__i(self, excluded: np.ndarray, data: DataTree) -> DataArray | DataTree:
            return data["log_likelihood"]["terms"].isel(time=excluded)

    with bar:
        result = az.lfo_cv(
            scorer.under_full_fit(),
            Wrapper(None),
            scorer.num_seen_first,
            horizon,
            pointwise=True,
            method=method,
        )
        bar.update(bar.total - bar.n)
    refuse_failures("predictive density", scorer.site.name, result.elpd_i.values)
    warn_of_divergences(scorer.divergences)
    timeline = rolling.calendar.timeline
    if timeline is not None:
        dates = np.asarray(for_results(timeline.time))[result.elpd_i["time"].values]
        for name in ("elpd_i", "pareto_k", "p_lfo_i"):
            array = getattr(result, name)
            if array is not None:
                setattr(result, name, array.assign_coords(time=dates))
    return result


class _Scorer:
    """Computes the log-likelihood at each time, under each posterior that `az.lfo_cv` asks for.

    Attributes:
        scored_times: The indices, in the calendar, of the times at which the site has a term. ArviZ
            counts only these times.
        num_seen_first: How many of `scored_times` the first refit sees.
        time_of_step: For each step of each series, its index in `scored_times`, or -1 if the step
            has no term.
        divergences: The number of divergent transitions in the refits so far.
    """

    def __init__(self, key: PRNGKeyArray, rolling: Rolling, horizon: int) -> None:
        self.key = key
        self.site = rolling.site
        self.horizon = horizon
        self.divergences = 0
        time_indices, is_scored = np.broadcast_arrays(
            rolling.first_to_see[self.site.name] - 1,
            _with_flat_positions(self.site, self.site.is_scored),
        )
        self.scored_times = np.unique(time_indices[is_scored])
        self.num_seen_first = int(np.searchsorted(self.scored_times, rolling.first_origin))
        self.time_of_step = np.where(
            is_scored, np.searchsorted(self.scored_times, time_indices), -1
        )
        num_later = len(self.scored_times) - self.num_seen_first
        if num_later < horizon:
            raise ValueError(
                f"`horizon` is {horizon}, but '{self.site.name}' has {num_later} observed steps "
                f"after `min_observations`={rolling.first_origin}. Lower one of them."
            )
        self.rolling = self._with_checked_view(rolling)
        self.compiled_terms_by_time = quick_jit(self._terms_by_time)

    def _scored_span(self, num_seen: int) -> PlannedForecast:
        """Describes the data that a refit to `num_seen` times needs in order to score its horizon.

        The result has no steps to draw, and its origin lies just after the last scored step.
        """
        end = int(self.scored_times[num_seen + self.horizon - 1]) + 1
        return PlannedForecast(end, 0, int(self.scored_times[num_seen]))

    def _with_checked_view(self, rolling: Rolling) -> Rolling:
        """Runs every check of the model, and returns `rolling` with the cheapest right view."""
        _refuse_unscorable_steps(rolling, self.scored_times[self.num_seen_first])
        last_num_seen = len(self.scored_times) - self.horizon
        scored_spans = [
            self._scored_span(num_seen)
            for num_seen in range(self.num_seen_first, last_num_seen + 1)
        ]
        origins = self.scored_times[self.num_seen_first :].tolist()
        # By the chain rule, a term may read the earlier steps of its own series. So a model of
        # one series must be blind only to the next step, and any other to the whole horizon.
        has_one_series = len(rolling.sites) == 1 and len(rolling.posterior.arguments.series) <= 1
        hidden_spans = [
            PlannedForecast(start, 1 if has_one_series else end - start, start)
            for end, _, start in scored_spans
        ]
        forecasts_by_view = {
            View.WHOLE: hidden_spans,
            View.MASKED: scored_spans,
            View.SLICED: hidden_spans + scored_spans,
        }
        rolling = with_cheapest_view(rolling, origins, forecasts_by_view)
        rolling.refuse_derived_series("`lfo`")
        if rolling.view.is_sliced and self.site.observation.bounds is not None:
            raise NotImplementedError(
                f"`lfo` cannot score the censored series '{self.site.name}' under a `window`, or "
                "if the model computes a scale from the data with NumPy. Use `backtest`."
            )
        refuse_leaks(rolling, origins, 1 if has_one_series else self.horizon)
        return rolling

    def _terms_by_time(
        self, posterior: Posterior, time_of_step: Int[Array, "... steps"], key: PRNGKeyArray
    ) -> Array:
        """Returns the terms summed over the series, with the shape `(chains, draws, times)`."""
        origin = posterior.origin
        assert origin is not None

        def terms_at_draw(past: Trace, key: PRNGKeyArray) -> Array:
            run_key, gap_key = jax.random.split(key)
            site = origin.later_site(run_key, posterior.model, posterior.arguments, past)
            if self.site.is_latent_entry.any():
                steps_seen = origin.num_scored_steps(observed_series(past)[origin.site])
                site = _with_later_gaps_drawn(gap_key, site, steps_seen)
            terms = _with_flat_positions(site, site.terms())
            terms, time_of_term = jnp.broadcast_arrays(terms, time_of_step)
            return jax.ops.segment_sum(terms.ravel(), time_of_term.ravel(), len(self.scored_times))

        return posterior.map(terms_at_draw, key)

    def _as_arviz(
        self, posterior: Posterior, time_of_step: np.ndarray, key: PRNGKeyArray
    ) -> DataTree:
        """Returns the draws and the terms by time, as `az.lfo_cv` takes them."""
        import arviz as az

        terms = np.asarray(self.compiled_terms_by_time(posterior, time_of_step, key), float)
        # ArviZ's sums would skip a NaN, so a NaN is an error. The exception is one that follows a
        # term of -inf: that draw has no weight from there on.
        is_ruled_out = np.logical_or.accumulate(np.isneginf(terms), -1)
        terms = np.where(is_ruled_out & np.isnan(terms), -np.inf, terms)
        refuse_failures("log-likelihood", self.site.name, terms, ~(terms < np.inf))
        draws = {f"latent_{i}": np.asarray(x) for i, x in enumerate(posterior.draws.values())}
        groups = {
            "posterior": draws if draws else {"terms": terms},  # The group may not be empty.
            "log_likelihood": {"terms": without_ties(terms)},
        }
        return az.from_dict(groups, coords={"time": self.scored_times}, dims={"terms": ["time"]})

    def under_full_fit(self) -> DataTree:
        """Returns the terms under the user's fit to all the data."""
        rolling = self.rolling
        posterior = rolling.posterior
        if rolling.view.is_sliced:
            rolling = replace(rolling, view=View.WHOLE)
        latent_draws = {
            name: draws for name, draws in posterior.draws.items() if is_latent(rolling.trace[name])
        }
        last_origin = rolling.origin(rolling.calendar.count, 0)
        posterior = replace(posterior, draws=latent_draws).at(last_origin)
        return self._as_arviz(posterior, self.time_of_step, self.key)

    def under_refit(self, num_seen: int) -> DataTree:
        """Returns the terms under a refit to the first `num_seen` of `scored_times`.

        In a sliced view, the times after the horizon have no terms.
        """
        rolling = self.rolling
        span = self._scored_span(num_seen)
        refit_key, key = jax.random.split(jax.random.fold_in(self.key, num_seen))
        if rolling.view.is_sliced:
            dated_origin = rolling.origin(*span)
            origin = rolling.undated_if_possible(dated_origin)
            time_of_step = self._time_of_sliced_step(dated_origin, span)
        else:
            origin = rolling.origin(span.refit_origin, 0)
            time_of_step = self.time_of_step
        refit = rolling.posterior.before(refit_key, origin)
        self.divergences += int(refit.divergences)
        return self._as_arviz(refit, time_of_step, key)

    def _time_of_sliced_step(self, origin: Origin, span: PlannedForecast) -> np.ndarray:
        """Returns `time_of_step` for the steps of a slice, whose window may drop the first ones."""
        name = self.site.name
        if name in origin.cutoffs:  # The site observes a bare array, which is never sliced.
            return self.time_of_step
        sliced_ends = np.asarray(origin.ends[name])
        ends = np.minimum(self.rolling.steps_before(span.origin)[name], self.site.ends)
        num_dropped = ends - sliced_ends
        sliced_steps = np.arange(sliced_ends.max())
        *batch_shape, num_steps = self.time_of_step.shape
        steps = np.minimum(num_dropped[..., None] + sliced_steps, num_steps - 1)
        steps = np.broadcast_to(steps, (*batch_shape, len(sliced_steps)))
        times = np.take_along_axis(self.time_of_step, steps, -1)
        return np.where(sliced_steps < sliced_ends[..., None], times, -1)


def _with_flat_positions(site: SeriesSite, by_position: Array | np.ndarray) -> Array | np.ndarray:
    """Reshapes an array from `(*batch, *positions)` to `(*batch, steps)`."""
    batch_shape = by_position.shape[: -len(site.layout.position_shape)]
    return by_position.reshape(*batch_shape, -1)


def _with_later_gaps_drawn(key: PRNGKeyArray, site: SeriesSite, steps_seen: Ends) -> SeriesSite:
    """Draws each gap after `steps_seen` given its past. The later terms then weigh that draw."""
    is_gap = (site.is_latent_entry | jnp.isnan(site.value)).any(site.layout.step_axes)
    is_known = site.is_before(steps_seen) | ~is_gap
    return site.with_value(fill_from_past(events_of(site.d), key, site.value, is_known))


def _refuse_unscorable_steps(rolling: Rolling, first_scored_time: int) -> None:
    """Raises for latent censored values, or for a scored vector step that is partly latent."""
    site = rolling.site
    is_latent = site.observation.is_latent
    if is_latent is None:
        return
    if (is_latent & ~np.isnan(np.asarray(site.observation.values))).any():
        raise NotImplementedError(
            f"`lfo` cannot score the censored values of '{site.name}', which are latent. Use "
            "`backtest`, or observe a latent series through a distribution of independent steps."
        )
    is_partial = is_latent.any(site.layout.step_axes) & ~is_latent.all(site.layout.step_axes)
    is_partial = _with_flat_positions(site, is_partial)
    time_indices = np.broadcast_to(rolling.first_to_see[site.name] - 1, is_partial.shape)
    partial_times = time_indices[is_partial]
    if partial_times.size and partial_times.max() >= first_scored_time:
        raise NotImplementedError(
            f"`lfo` cannot score step {partial_times.max()}, which is partly missing. Make it "
            "wholly missing, or raise `min_observations` past it."
        )
