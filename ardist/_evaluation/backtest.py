"""Forecasts from rolling origins."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from numpyro.infer import MCMC, SVI
from tqdm.auto import tqdm

from .._arviz.coordinates import require_one_time_axis
from .._numpyro.series_sites import series_site
from .._numpyro.sites import Role, is_latent, role_of
from .._posterior.per_series.panel_posterior import PanelPosterior
from .._posterior.refits import refittable
from .._posterior.soundness import refuse_series_made_of_parameters
from .._util.arrays import as_count, as_key
from .._util.compiling import quick_jit
from .each_series import EachSeries
from .leaks import refuse_leaks
from .results import Results
from .rolling import Rolling, View, require_one_start, warn_of_divergences
from .views import CHEAPER_VIEWS, Reach, with_cheapest_view

if TYPE_CHECKING:
    from xarray import Dataset


def backtest(
    key: PRNGKeyArray,
    mcmc: MCMC | SVI,
    *,
    start: Any = None,
    min_observations: int | None = None,
    horizon: int = 1,
    stride: int = 1,
    refit_every: int = 1,
    window: int | None = None,
    paths_per_draw: int = 1,
    site: str | None = None,
    progress: bool = True,
    **kwargs: Any,
) -> Dataset:
    """Forecasts from a rolling origin, each from a posterior that saw only the steps before it.

    Every observed series is cut at the origin, by date if it has dates. The model gets
    `data.before(origin)` for each `TimeSeries` among its arguments, so it may take a scale or a
    prior from that. Covariates are taken as known ahead. Any other dependence on a series' later
    values is refused: through an argument, a variable that the model reads, or lags made by hand.

    Args:
        key: Seeds the refits, which use the settings of `mcmc`. They are compiled once, unless the
            model needs a `TimeSeries`' values in NumPy.
        mcmc: An `MCMC` that has run on all the data, with or without `PerSeries`, or an `SVI`.
        start: The first time that is forecast.
        min_observations: In place of `start`: how many steps the first fit sees, gaps too, not
            counting the prefix. In a panel with late starts, it counts the times of `data.time`.
        horizon: How many steps each forecast covers.
        stride: The steps from one origin to the next.
        refit_every: Refits at every so many origins. In between, the draws stay and the data grow.
            A latent gap among the new rows brings a refit forward, and latent series need each.
        window: A refit sees only so many of the latest steps of each `TimeSeries`.
        paths_per_draw: How many forecasts each posterior draw gives. They all count as `draw`.
        site: The series to forecast, if the model observes several.
        progress: Shows a progress bar.
        **kwargs: For an `SVI`: those of `to_arviz`, and `num_steps` for each refit.

    Returns:
        `observed`, `crps` and `pit` over `origin` (the steps seen) and `lead` (from 1), and then
        over any series and variables. `draws` has `draw` in front. The scores are NaN where no
        value was observed. If the data have times, `time` labels what each forecast is for.
        `history` has the data, of which each origin saw `rows_seen`, and `row_time` their times.
    """
    horizon, refit_every = as_count("horizon", horizon), as_count("refit_every", refit_every)
    paths = as_count("paths_per_draw", paths_per_draw)
    require_one_start(start, min_observations)
    source_key, refit_key, draw_key, tie_key = jax.random.split(as_key(key), 4)
    posterior = refittable(source_key, mcmc, **kwargs)
    one = posterior.representative
    refuse_series_made_of_parameters(one.model, one.arguments, one.first_trace())
    kind = EachSeries if isinstance(posterior, PanelPosterior) else Rolling
    rolling = kind.of(posterior, site, start, min_observations, window)
    reaches = _reaches(rolling, horizon, as_count("stride", stride), refit_every)
    if isinstance(rolling, EachSeries):
        rolling.refuse_reading_the_padding()
        view = _checked(*rolling.of_one_series(reaches), views=()).view
        rolling = replace(rolling, view=view)
    else:
        rolling = _checked(rolling, reaches, views=CHEAPER_VIEWS)

    forecast = quick_jit(lambda past, key: past.forecast(key, horizon, paths=paths).draws)
    results, past, divergences = Results(rolling, horizon), posterior, 0
    for reach in tqdm(reaches, desc="backtest", unit="origin", disable=not progress):
        origin = rolling.shared(rolling.origin(*reach))
        if reach.refit == reach.origin:
            past = posterior.before(jax.random.fold_in(refit_key, reach.origin), origin)
            divergences += int(past.divergences)
        draws = forecast(past.at(origin), jax.random.fold_in(draw_key, reach.origin))
        results.add(reach.origin, past, draws[origin.site])
    warn_of_divergences(divergences)
    return results.dataset(tie_key)


def _reaches(rolling: Rolling, horizon: int, stride: int, refit_every: int) -> list[Reach]:
    require_one_time_axis("`backtest`", rolling.site.layout)
    first, count, reaches = rolling.first, rolling.calendar.count, list[Reach]()
    for i, origin in enumerate(range(first, count - horizon + 1, stride)):
        is_due = i % refit_every == 0 or _gains_latent_values(rolling, reaches[-1].refit, origin)
        reaches.append(Reach(origin, horizon, origin if is_due else reaches[-1].refit))
    if not reaches:
        raise ValueError(
            f"A first origin after {first} steps and `horizon` {horizon} need {first + horizon} "
            f"steps, but '{rolling.site.name}' has {count}."
        )
    return reaches


def _gains_latent_values(rolling: Rolling, refit: int, origin: int) -> bool:
    """Whether the rows between the two origins hold a latent gap or censored value."""
    for name, site in rolling.sites.items():
        is_new = (rolling.first_to_see[name] > refit) & (rolling.first_to_see[name] <= origin)
        if (site.is_latent_entry & site.by_entry(is_new)).any():
            return True
    return False


def _checked(rolling: Rolling, reaches: list[Reach], views: tuple[View, ...]) -> Rolling:
    """With the first of `views` that is right, or else with slices. It raises before any refit."""
    between_refits = [reach for reach in reaches if reach.refit != reach.origin]
    if between_refits:
        _refuse_latent_steps(rolling)
    origins = [reach.origin for reach in reaches]
    rolling = with_cheapest_view(rolling, origins, dict.fromkeys((*views, View.SLICED), reaches))
    if between_refits:
        rolling.require_growing_data("`refit_every`")
    refuse_leaks(rolling, origins, reaches[0].horizon)
    return rolling


def _refuse_latent_steps(rolling: Rolling) -> None:
    """Between refits the draws stay, so they must say all that the new rows need."""
    if not any(site.has_inputs_by_step for site in rolling.sites.values()):
        return
    shorter = rolling.sliced_trace(rolling.first) if rolling.view.is_sliced else rolling.trace
    steps = rolling.site.layout.steps
    sizes = range(steps - 1, steps + rolling.site.prefix_size + 1)
    names = []
    for name, site in rolling.trace.items():
        if is_latent(site) and role_of(site) is not Role.GAPS:
            shape = np.shape(site["value"])
            shrinks = name not in shorter or np.shape(shorter[name]["value"]) != shape
            # Bare arrays are never cut, so there only a size shows an axis of steps.
            is_as_long = rolling.view is View.WHOLE and any(size in sizes for size in shape)
            if shrinks or is_as_long or series_site(site) is not None:
                names.append(name)
    if names:
        raise ValueError(
            f"Between refits, the new rows would need the latent values of {names} for each step, "
            "which only a fit gives. Use `refit_every=1`, with a larger `stride` if that is too "
            "slow."
        )
