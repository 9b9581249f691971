"""Defines `backtest`, which refits a model and forecasts from each of a sequence of origins."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from numpyro.infer import MCMC, SVI
from numpyro.infer.svi import SVIRunResult
from tqdm.auto import tqdm

from .._arviz.convert import without_none
from .._arviz.coordinates import require_one_time_axis
from .._arviz.until import Time
from .._numpyro.series_sites import series_site
from .._numpyro.sites import Role, is_latent, role_of
from .._posterior.per_series.panel_posterior import PanelPosterior
from .._posterior.refits import refittable
from .._posterior.soundness import refuse_series_made_of_parameters
from .._util.arrays import as_count, as_key
from .._util.compiling import quick_jit
from .each_series import PerSeriesRolling
from .leaks import refuse_leaks
from .results import ForecastCollector
from .rolling import Rolling, View, require_one_start, warn_of_divergences
from .views import CHEAPER_VIEWS, PlannedForecast, with_cheapest_view

if TYPE_CHECKING:
    from xarray import Dataset


def backtest(
    key: PRNGKeyArray,
    mcmc: MCMC | SVI,
    *,
    start: Time | None = None,
    min_observations: int | None = None,
    horizon: int = 1,
    stride: int = 1,
    refit_every: int = 1,
    window: int | None = None,
    paths_per_draw: int = 1,
    site: str | None = None,
    progress: bool = True,
    svi_result: SVIRunResult | None = None,
    num_steps: int | None = None,
    num_samples: int | None = None,
    model_args: tuple[Any, ...] | None = None,
    model_kwargs: dict[str, Any] | None = None,
) -> Dataset:
    """Forecasts from a rolling origin, and scores each forecast against what then happened.

    At each origin, the model is fitted again to only the steps before the origin, with the settings
    of `mcmc`. It then forecasts the next `horizon` steps.

    Every observed series is cut at the origin's date, and series without dates are taken to end
    together. Covariates are taken as known ahead. For each `TimeSeries` among its arguments, the
    model gets `data.before(origin)`, so it may take a scale or a prior from `data.values`. The
    refits are compiled once if it does so with `jax.numpy`. NumPy makes every origin compile.

    Every other array reaches the model uncut. So before any refit, a copy of the model runs with
    other values after each origin, and an error is raised if a forecast would change. This test
    covers arguments, globals, closures and lags made by hand. It cannot see a number that you took
    from all the data beforehand, or a second copy of the series that is in other units.

    Args:
        key: Seeds the refits and the forecasts.
        mcmc: An `MCMC` that has run on all the data, with or without `PerSeries`, or an `SVI`.
        start: The first time that is forecast. Pass either this or `min_observations`.
        min_observations: How many steps the first fit sees, counting gaps but not the prefix. In a
            panel whose series start at different times, it counts the times of `data.time`.
        horizon: How many steps each forecast covers.
        stride: The number of steps from one origin to the next.
        refit_every: The number of origins from one refit to the next. In between, the data grow,
            while the draws stay the same, as does any scale that the model takes from the data. A
            latent gap among the new rows brings the next refit forward. A model with a latent
            series needs `refit_every=1`, so give it a larger `stride` to save time.
        window: How many of the latest steps of each `TimeSeries` a refit sees. By default, all.
        paths_per_draw: How many forecasts to simulate from each posterior draw. They all lie along
            the dim `draw`.
        site: The name of the series to forecast, if the model observes several.
        progress: If True, shows a progress bar.
        svi_result: What `svi.run` returned on all the data. An `SVI` needs it.
        num_steps: The number of optimisation steps in each refit, which starts afresh. An `SVI`
            needs it.
        num_samples: For an `SVI`, how many draws to take from each guide. The default is 1,000.
        model_args: For an `SVI`, the model's positional arguments, with all the data.
        model_kwargs: For an `SVI`, the model's keyword arguments.

    Returns:
        An `xarray.Dataset`, for `compare_backtests`, `totals` and `plots.backtest`:

        | name | dims | holds |
        |-|-|-|
        | `draws` | `draw`, `origin`, `lead` | The forecasts, on the data's scale. |
        | `observed` | `origin`, `lead` | What then happened. |
        | `crps` | `origin`, `lead` | The continuous ranked probability score. Lower is better. |
        | `pit` | `origin`, `lead` | The value's rank among the draws. Uniform if calibrated. |
        | `history` | `row` | All the data, including the prefix. |
        | `rows_seen` | `origin` | How many rows of `history` each origin saw. |
        | `time` | `origin`, `lead` | The time that each forecast is for, if the data have times. |
        | `row_time` | `row` | The time of each row of `history`, if the data have times. |

        `origin` counts the steps seen after the prefix, and `lead` counts from 1. A panel's series
        and a vector's variables are further dims. `observed` and the scores are NaN at a gap or a
        censored value. A series has no forecast before it begins, or after it ends.

    Examples:
        A random walk with an unknown drift, on sales that rise by 10 each month:

        >>> from numpyro.infer import MCMC, NUTS
        >>> from ardist import AutoregressiveDistribution, heads, networks
        >>> def model(data):
        ...     walk = networks.AR([1.0], numpyro.sample("drift", dist.Normal(0, 20)))
        ...     d = AutoregressiveDistribution(walk, heads.Gaussian(0.1), data=data)
        ...     ardist.observe("sales", d, data)
        >>> months = pd.date_range("2024-01", periods=8, freq="MS")
        >>> sales = ardist.TimeSeries(pd.Series(10.0 * np.arange(8), months), condition_on=1)
        >>> mcmc = MCMC(NUTS(model), num_warmup=100, num_samples=50, progress_bar=False)
        >>> key = jax.random.key(0)
        >>> mcmc.run(key, sales)
        >>> result = ardist.backtest(key, mcmc, start="2024-06-01", horizon=2, progress=False)
        >>> result["draws"].mean("draw").round().to_pandas()
        lead       1     2
        origin
        4       50.0  60.0
        5       60.0  70.0
    """
    horizon = as_count("horizon", horizon)
    refit_every = as_count("refit_every", refit_every)
    paths = as_count("paths_per_draw", paths_per_draw)
    require_one_start(start, min_observations)
    source_key, refit_key, draw_key, tie_key = jax.random.split(as_key(key), 4)
    svi_kwargs = without_none(
        svi_result=svi_result,
        num_steps=num_steps,
        num_samples=num_samples,
        model_args=model_args,
        model_kwargs=model_kwargs,
    )
    posterior = refittable(source_key, mcmc, **svi_kwargs)
    representative = posterior.representative
    refuse_series_made_of_parameters(
        representative.model, representative.arguments, representative.first_trace()
    )
    rolling_type = PerSeriesRolling if isinstance(posterior, PanelPosterior) else Rolling
    rolling = rolling_type.of(posterior, site, start, min_observations, window)
    forecasts = _plan_forecasts(rolling, horizon, as_count("stride", stride), refit_every)
    if isinstance(rolling, PerSeriesRolling):
        rolling.refuse_reading_the_padding()
        one_series = _with_checked_view(*rolling.of_one_series(forecasts), cheaper_views=())
        rolling = replace(rolling, view=one_series.view)
    else:
        rolling = _with_checked_view(rolling, forecasts, cheaper_views=CHEAPER_VIEWS)

    draw_forecast = quick_jit(lambda refit, key: refit.forecast(key, horizon, paths=paths).draws)
    collector = ForecastCollector(rolling, horizon)
    refit = posterior  # The first origin always replaces this.
    divergences = 0
    for forecast in tqdm(forecasts, desc="backtest", unit="origin", disable=not progress):
        origin = rolling.undated_if_possible(rolling.origin(*forecast))
        if forecast.is_at_refit:
            refit = posterior.before(jax.random.fold_in(refit_key, forecast.origin), origin)
            divergences += int(refit.divergences)
        draws = draw_forecast(refit.at(origin), jax.random.fold_in(draw_key, forecast.origin))
        collector.add(forecast.origin, refit, draws[origin.site])
    warn_of_divergences(divergences)
    return collector.dataset(tie_key)


def _plan_forecasts(
    rolling: Rolling, horizon: int, stride: int, refit_every: int
) -> list[PlannedForecast]:
    """Lists the origins whose horizon lies within the data, each with the refit that it uses."""
    require_one_time_axis("`backtest`", rolling.site.layout)
    first_origin = rolling.first_origin
    num_steps = rolling.calendar.count
    forecasts = []
    refit_origin = first_origin
    for i, origin in enumerate(range(first_origin, num_steps - horizon + 1, stride)):
        if i % refit_every == 0 or _gains_latent_values(rolling, refit_origin, origin):
            refit_origin = origin
        forecasts.append(PlannedForecast(origin, horizon, refit_origin))
    if not forecasts:
        raise ValueError(
            f"A first origin after {first_origin} steps and `horizon` {horizon} need "
            f"{first_origin + horizon} steps, but '{rolling.site.name}' has {num_steps}. Start "
            "earlier, or shorten `horizon`."
        )
    return forecasts


def _gains_latent_values(rolling: Rolling, refit_origin: int, origin: int) -> bool:
    """Returns True if the rows between the two origins hold a latent gap or censored value."""
    for name, site in rolling.sites.items():
        first_to_see = rolling.first_to_see[name]
        is_new = (first_to_see > refit_origin) & (first_to_see <= origin)
        if (site.is_latent_entry & site.by_entry(is_new)).any():
            return True
    return False


def _with_checked_view(
    rolling: Rolling, forecasts: list[PlannedForecast], cheaper_views: tuple[View, ...]
) -> Rolling:
    """Runs every check of the model, so that any error comes before the first refit.

    Returns `rolling` with the first of `cheaper_views` that is right, or else with slices.
    """
    skips_refits = not all(forecast.is_at_refit for forecast in forecasts)
    if skips_refits:
        _refuse_latent_steps(rolling)
    origins = [forecast.origin for forecast in forecasts]
    forecasts_by_view = dict.fromkeys((*cheaper_views, View.SLICED), forecasts)
    rolling = with_cheapest_view(rolling, origins, forecasts_by_view)
    if skips_refits:
        rolling.refuse_derived_series("`refit_every`")
    refuse_leaks(rolling, origins, forecasts[0].horizon)
    return rolling


def _refuse_latent_steps(rolling: Rolling) -> None:
    """Raises if a latent site has a value for each step, which rows after a refit would lack."""
    if not any(site.has_inputs_by_step for site in rolling.sites.values()):
        return
    if rolling.view.is_sliced:
        cut_trace = rolling.sliced_trace(rolling.first_origin)
    else:
        cut_trace = rolling.trace
    steps = rolling.site.layout.steps
    step_axis_sizes = range(steps - 1, steps + rolling.site.prefix_size + 1)
    names = []
    for name, site in rolling.trace.items():
        if is_latent(site) and role_of(site) is not Role.GAPS:
            shape = np.shape(site["value"])
            shrinks = name not in cut_trace or np.shape(cut_trace[name]["value"]) != shape
            # Bare arrays are never cut, so with those only its size reveals an axis of steps.
            has_step_axis = rolling.view is View.WHOLE and any(
                size in step_axis_sizes for size in shape
            )
            if shrinks or has_step_axis or series_site(site) is not None:
                names.append(name)
    if names:
        raise ValueError(
            f"Between refits, the new rows would need the latent values of {names} for each step, "
            "which only a fit gives. Use `refit_every=1`, with a larger `stride` if that is too "
            "slow."
        )
