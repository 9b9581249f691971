"""Defines `to_arviz`, which converts a fit to ArviZ data with one term for each scored step."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray
from numpyro.diagnostics import split_gelman_rubin
from numpyro.infer import MCMC, SVI, Predictive
from numpyro.infer.svi import SVIRunResult

from .._data.containers import Data
from .._data.times import for_results
from .._data.timeseries.record import schedule_of
from .._numpyro.series_sites import check_starts, observed_series
from .._posterior.chains import posterior_of_mcmc
from .._posterior.guides import posterior_of_svi
from .._posterior.per_series.kernel import describe_series
from .._posterior.per_series.panel_posterior import PanelPosterior
from .._posterior.posterior import Posterior
from .._posterior.saved_draws import PER_SERIES, fixed_arrays, group_of, posterior_of_arviz
from .._posterior.step_axes import StepAxis
from .._util.arrays import as_count, as_key
from .._util.compat import max_tree_depth
from .components import smoothed_components
from .coordinates import (
    SiteAxes,
    labelled_draws,
    refuse_taken_names,
    with_dim_replaced,
    with_id_columns,
    with_series_coords,
)
from .earlier_fits import refuse_changed_past
from .groups import (
    Options,
    arviz_name,
    as_arviz,
    posterior_and_user_groups,
    sample_stats,
    with_all_dims_labelled,
    with_arrays,
)
from .observed import density_groups, terms_and_draws
from .predictions import ForecastRequest, forecast_arrays, matching_axes, per_step_labels
from .priors import labelled_prior_predictions, prior_groups
from .until import Scenario, Time

if TYPE_CHECKING:
    from arviz import InferenceData
    from xarray import DataArray, Dataset, DataTree

_MIN_DRAWS_FOR_R_HAT = 100
_MAX_R_HAT = 1.2


def to_arviz(
    mcmc: MCMC | SVI | Predictive | DataTree | InferenceData,
    *,
    key: PRNGKeyArray | None = None,
    horizon: int | None = None,
    until: Time | None = None,
    paths_per_draw: int = 1,
    covariates: Data | dict[str, Data] | None = None,
    smooth: bool = False,
    progress: bool = True,
    svi_result: SVIRunResult | None = None,
    num_samples: int | None = None,
    model: Callable[..., object] | None = None,
    model_args: tuple[Any, ...] | None = None,
    model_kwargs: dict[str, Any] | None = None,
    coords: dict[str, Any] | None = None,
    dims: dict[str, list[str]] | None = None,
    pred_dims: dict[str, list[str]] | None = None,
    extra_event_dims: dict[str, list[str]] | None = None,
    index_origin: int | None = None,
    log_likelihood: bool = True,
    prior: dict[str, ArrayLike] | None = None,
    posterior_predictive: dict[str, ArrayLike] | None = None,
    predictions: dict[str, ArrayLike] | None = None,
    constant_data: dict[str, ArrayLike] | None = None,
    predictions_constant_data: dict[str, ArrayLike] | None = None,
    sample_dims: list[str] | None = None,
    num_chains: int | None = None,
) -> DataTree | InferenceData:
    """Converts a fit to ArviZ data, with one log-likelihood term for each step, and forecasts.

    `az.from_numpyro` takes a whole series for one observation. Here each scored step is one, as
    `az.loo`, `az.compare` and `az.loo_pit` need. The prefix, padding, gaps and steps that are not
    `scored` are left out. LOO on these one-step terms compares fits of the same steps. It is not a
    test of forecasting, because the value left out still feeds the later terms: for that, use
    `lfo` or `backtest`.

    The first argument is one of four sources:

    | source | what else to pass | what is converted |
    |-|-|-|
    | an `MCMC` that has run | nothing | its draws |
    | an `SVI` | `svi_result`, and the model's arguments | draws from the fitted guide |
    | an earlier result | `model`, and the model's arguments | its draws, on the data passed |
    | `Predictive(model, num_samples=n)` | the model's arguments | draws from the prior |

    The model's arguments are `model_args` and `model_kwargs`. An earlier result may be read from
    netCDF, and its data may have grown since the fit: the draws stay, and a forecast starts at the
    new end. Passing the model's arguments with an `MCMC` does the same. If a past value has been
    revised, or the new rows need latent values, an error tells you to fit again.

    Dims are named after the model's plates, and then `time`, unless `dims` or a site's
    `infer={"event_dims": [...]}` names them. They are labelled with the data's ids, times and names
    of columns. In a ragged panel the scored steps share one dim, `<site>_step`, on which the series
    and the time are coordinates. On ArviZ 1.x, a `/` in a name becomes a dot.

    An `MCMC` with at least 100 draws gets a warning if an R-hat is above 1.2. A term or a draw that
    fails, as when a recursion overflows, raises an error. Under `PerSeries`, every site gains a dim
    of series, and a series that fails gets a warning and NaN in place of the error.

    Args:
        mcmc: The source of the draws, from the table above.
        key: Seeds the predictive draws, the forecasts and a guide's draws. By default the seed is
            fixed.
        horizon: How many steps to forecast after the end of each series. The forecast's `time`
            continues `coords["time"]`, or else the data's calendar. If the series end at different
            times, the dim is `lead`, and `time` is a coordinate that differs by series.
        until: The last time to forecast, in place of `horizon`. All the series then share one dim
            of times, which starts after the earliest end. Before its own end, a series holds its
            observed values, with NaN at a gap. Text such as `"2025-03"` includes all of that month.
        paths_per_draw: How many forecasts to simulate from each posterior draw. More paths sharpen
            the tails without a longer chain. With several, `predictions` has the dim `path`.
        covariates: A scenario for the forecast, of shape `(..., horizon, C)`, or a dict of
            scenarios by site. If the model's `TimeSeries` has covariates, the scenario replaces
            their future rows, in the same units, and the model runs on it. Otherwise pass the
            future rows of the distribution's `covariates=`.
        smooth: If True, adds each filter's hidden components to `posterior`, as
            `<site>_<component>`, on the model's scale. Each step is drawn from its own marginal
            given all the data, so a draw is not a joint path.
        progress: If True, shows a progress bar for any pass over the draws that takes more than
            three seconds.
        svi_result: For an `SVI`, what `svi.run` returned.
        num_samples: For an `SVI`, how many draws to take from the guide. The default is 1,000.
        model: For an earlier result, the model that was fitted.
        model_args: The model's positional arguments. An `MCMC` remembers those of its run.
        model_kwargs: The model's keyword arguments.
        coords: The labels of each dim, such as `{"time": dates}`. They replace the data's labels.
        dims: The names of each site's dims after `chain` and `draw`, such as `{"y": ["year"]}`.
        pred_dims: The names of the dims of the arrays that you pass as `predictions` and
            `predictions_constant_data`.
        extra_event_dims: The names of each site's dims after its plates. Use it for a deterministic
            site, which cannot declare `event_dims`.
        index_origin: The first label of any dim that only counts. The default is ArviZ's setting.
        log_likelihood: If False, the result has no group `log_likelihood`. If you forecast again
            from such a result, a revised prefix, covariate or model goes unnoticed.
        prior: Your own prior draws, by site, as `Predictive` returns them. The sites of the
            posterior go into the group `prior`, and the others into `prior_predictive`.
        posterior_predictive: Your own draws to add to that group, by site. They may not be of an
            observed series, for which the group holds one-step draws.
        predictions: Your own draws to add to that group, by name.
        constant_data: Arrays without draws to add to that group, by name.
        predictions_constant_data: Arrays without draws that go with `predictions`, by name.
        sample_dims: Ignored. It is accepted because `az.from_numpyro` takes it.
        num_chains: Ignored too, since the source knows its number of chains.

    Returns:
        An `xarray.DataTree` on ArviZ 1.x, or an `arviz.InferenceData` on 0.x, with these groups:

        | group | holds |
        |-|-|
        | `posterior` | The draws of the latent and deterministic sites. |
        | `sample_stats` | Each extra field of an `MCMC` that is one array, such as `diverging`. |
        | `log_likelihood` | The log density of each scored step, given the steps before it. |
        | `observed_data` | The value of each scored step. |
        | `posterior_predictive` | A draw of each scored step, given the observed steps before it. |
        | `log_prior` | Each latent site's log density, for `az.psense`. |
        | `predictions` | With `horizon` or `until`: each series' forecast, under its site's name. |
        | `constant_data` | The values of any `param` and `mutable` sites. |

        `predictions` also continues any other site that has an entry for each step, such as a
        latent trend, but not a deterministic site that reads `data.values`, such as a residual.
        A head without a sampler has no predictive draws. ArviZ raises an error on tied terms, so a
        term that is the same in many draws gets a relative jitter of 1e-9.
        A `Predictive` gives only the groups `prior`, `prior_predictive` and `observed_data`.

    Examples:
        A random walk with an unknown drift, fitted to sales that rise by 10 each month:

        >>> from numpyro.infer import MCMC, NUTS
        >>> from ardist import AutoregressiveDistribution, heads, networks
        >>> def model(data):
        ...     walk = networks.AR([1.0], numpyro.sample("drift", dist.Normal(0, 20)))
        ...     d = AutoregressiveDistribution(walk, heads.Gaussian(0.1), data=data)
        ...     ardist.observe("sales", d, data)
        >>> months = pd.date_range("2024-01", periods=6, freq="MS")
        >>> sales = ardist.TimeSeries(pd.Series(10.0 * np.arange(6), months), condition_on=1)
        >>> mcmc = MCMC(NUTS(model), num_warmup=100, num_samples=50, progress_bar=False)
        >>> mcmc.run(jax.random.key(0), sales)
        >>> fit = ardist.to_arviz(mcmc, horizon=2, progress=False)
        >>> dict(fit.log_likelihood["sales"].sizes)
        {'chain': 1, 'draw': 50, 'time': 5}
        >>> fit.predictions["sales"].mean(["chain", "draw"]).round().values.tolist()
        [60.0, 70.0]
    """
    source_key, key = jax.random.split(jax.random.key(0) if key is None else as_key(key))
    source_kwargs = without_none(
        svi_result=svi_result,
        num_samples=num_samples,
        model=model,
        model_args=model_args,
        model_kwargs=model_kwargs,
    )
    _refuse_keywords_of_other_sources(mcmc, source_kwargs)
    options = Options(
        prior=prior,
        posterior_predictive=posterior_predictive,
        predictions=predictions,
        constant_data=constant_data,
        predictions_constant_data=predictions_constant_data,
        log_likelihood=log_likelihood,
        index_origin=index_origin,
        coords=coords,
        dims=dims,
        pred_dims=pred_dims,
        extra_event_dims=extra_event_dims,
    )
    request = _forecast_request(horizon, until, covariates, paths_per_draw)
    if isinstance(mcmc, Predictive):
        _refuse_for_a_prior(horizon, until, smooth)
        return as_arviz(prior_groups(key, mcmc, options, progress, **source_kwargs))
    source = mcmc
    if isinstance(mcmc, MCMC) and source_kwargs:
        # The draws are wanted on other data, so they are treated as an earlier result.
        source_kwargs = {"model": mcmc.sampler.model} | source_kwargs
        with_terms = replace(options, log_likelihood=True)  # They show whether the past changed.
        source = to_arviz(mcmc, progress=progress, **vars(with_terms))
    posterior = replace(_posterior_of(source_key, source, source_kwargs), shows_progress=progress)
    groups = _groups_of_fit(key, posterior, options, request, smooth, source)
    refuse_changed_past(source, groups)
    if not options.log_likelihood:
        del groups["log_likelihood"]
    return as_arviz(groups)


def without_none(**keywords: object) -> dict[str, Any]:
    """Returns the keywords that the caller passed, out of some whose default is None."""
    return {name: value for name, value in keywords.items() if value is not None}


def _refuse_keywords_of_other_sources(source: object, keywords: Iterable[str]) -> None:
    """Raises if a keyword does not apply to this kind of source, as `svi_result` to an `MCMC`."""
    accepted = ["model_args", "model_kwargs"]
    if isinstance(source, SVI):
        accepted += ["svi_result", "num_samples"]
    elif not isinstance(source, Predictive):
        accepted.append("model")
    if refused := [name for name in keywords if name not in accepted]:
        owner = "an earlier result" if refused[0] == "model" else "an `SVI`"
        raise TypeError(
            f"`{refused[0]}` is for {owner}, but the first argument has the type "
            f"{type(source).__name__}. Leave `{refused[0]}` out."
        )


def _forecast_request(
    horizon: int | None, until: Time | None, covariates: Scenario | None, paths_per_draw: int
) -> ForecastRequest | None:
    """Checks the arguments that describe a forecast. Returns None if no forecast is wanted."""
    paths_per_draw = as_count("paths_per_draw", paths_per_draw)
    if horizon is not None and until is not None:
        raise TypeError(f"Pass either `horizon` or `until`, but got {horizon!r} and {until!r}.")
    if horizon is not None or until is not None:
        horizon = None if horizon is None else as_count("horizon", horizon)
        return ForecastRequest(horizon, until, covariates, paths_per_draw)
    if covariates is not None or paths_per_draw > 1:
        argument = "paths_per_draw" if covariates is None else "covariates"
        raise ValueError(
            f"`{argument}` is for a forecast, but `horizon` is None. Pass `horizon` or `until` too."
        )
    return None


def _refuse_for_a_prior(horizon: int | None, until: Time | None, smooth: bool) -> None:
    """Raises if an argument that needs a fit was passed with a `Predictive`."""
    is_passed = {"horizon": horizon is not None, "until": until is not None, "smooth": smooth}
    if names := [name for name in is_passed if is_passed[name]]:
        raise ValueError(
            f"`{names[0]}` needs a fit, but a `Predictive` stands for the prior. For prior draws "
            "of later steps, use `Predictive(ardist.forecast(model, horizon), num_samples=n)`."
        )


def _posterior_of(key: PRNGKeyArray, source: object, source_kwargs: dict[str, Any]) -> Posterior:
    if isinstance(source, SVI):
        return posterior_of_svi(key, source, **source_kwargs)
    if isinstance(source, MCMC):
        posterior = posterior_of_mcmc(source)
        _warn_unless_converged(posterior)
        return posterior
    if isinstance(source, Posterior):
        return source
    return posterior_of_arviz(source, **source_kwargs)


def _sample_stats_group(source: object, options: Options, per_series_dims: list[str]) -> Dataset:
    """Returns the statistics of an `MCMC` or of an earlier result, or else an empty group.

    `per_series_dims` has the dim of the series under `PerSeries`, and is empty otherwise.
    """
    if not isinstance(source, MCMC):
        saved_stats = group_of(source, "sample_stats")
        return saved_stats if saved_stats else options.dataset({}, {})
    kernel = source.sampler.kernel if per_series_dims else source.sampler
    stats = sample_stats(source.get_extra_fields(group_by_chain=True), max_tree_depth(kernel))
    return options.dataset(stats, dict.fromkeys(stats, per_series_dims))


def _warn_unless_converged(posterior: Posterior) -> None:
    """Warns of a high R-hat, which a user who only reads `forecast_table` would never see."""
    if posterior.sample_shape[1] < _MIN_DRAWS_FOR_R_HAT:
        return
    # Each site gets the largest R-hat of its entries: under `PerSeries`, one for each series.
    num_series_axes = 1 if isinstance(posterior, PanelPosterior) else 0
    r_hats = {}
    for name, draws in posterior.draws.items():
        with np.errstate(all="ignore"):
            by_entry = split_gelman_rubin(np.asarray(draws, float))
        entry_axes = tuple(range(num_series_axes, np.ndim(by_entry)))
        r_hats[name] = np.nan_to_num(by_entry).max(entry_axes, initial=0)
    of_series = ""
    if isinstance(posterior, PanelPosterior):
        r_hats = {name: np.where(posterior.has_failed, 0, r_hat) for name, r_hat in r_hats.items()}
        is_unconverged = np.max([*r_hats.values()], 0) > _MAX_R_HAT
        of_series = f" of {describe_series(posterior.panel, is_unconverged)}"
    worst_site = max(r_hats, key=lambda name: r_hats[name].max())
    if r_hats[worst_site].max() > _MAX_R_HAT:
        warnings.warn(
            f"The chains{of_series} have not converged: R-hat of '{worst_site}' is "
            f"{r_hats[worst_site].max():.3g}. Run a longer warm-up, or start them with "
            "`init_strategy=init_to_median`.",
            stacklevel=4,
        )


def _groups_of_fit(
    key: PRNGKeyArray,
    posterior: Posterior,
    options: Options,
    request: ForecastRequest | None,
    smooth: bool,
    source: object,
) -> dict[str, Dataset]:
    """Returns every group of the result, for any source but a `Predictive`."""
    trace = posterior.first_trace()
    check_starts(trace)
    sites = observed_series(trace)
    if clashes := sorted(sites.keys() & (options.posterior_predictive or {}).keys()):
        raise ValueError(
            f"`posterior_predictive` has draws of {clashes}, where `az.loo_pit` needs the one-step "
            "draws that `to_arviz` makes. Pass whole series as `predictions=`."
        )
    posterior.require_draws(lambda trace: terms_and_draws(trace, key))
    axes_by_site = {name: SiteAxes.of(site, options) for name, site in sites.items()}
    for name, axes in axes_by_site.items():
        refuse_taken_names([*axes.dims, *axes.id_columns], [arviz_name(name)], "ArviZ")
    options = with_series_coords(axes_by_site.values(), options)

    # The user's prior draws of an observed series are set aside, to get the labels of its steps.
    prior = dict(options.prior or {})
    prior_of_series = {name: prior.pop(name) for name in axes_by_site if name in prior}
    constants = fixed_arrays(posterior, trace) | (options.constant_data or {})
    groups = posterior_and_user_groups(
        replace(options, prior=prior, constant_data=constants), trace, posterior
    )
    groups["posterior"] = _with_per_step_labels(
        groups["posterior"], posterior.step_axes(trace), axes_by_site, options
    )

    arrays_by_group: dict[str, dict[str, DataArray]] = {}
    if prior_of_series:
        arrays_by_group["prior_predictive"] = {
            arviz_name(name): labelled_prior_predictions(axes_by_site[name], draws)
            for name, draws in prior_of_series.items()
        }
    if request is not None:
        forecast_key = jax.random.fold_in(key, 1)
        arrays_by_group["predictions"] = forecast_arrays(
            forecast_key, posterior, axes_by_site, options, request
        )
    if smooth:
        smooth_key = jax.random.fold_in(key, 2)
        arrays_by_group["posterior"] = smoothed_components(
            smooth_key, posterior, axes_by_site, options
        )
    arrays_by_group |= density_groups(
        key, posterior, trace, axes_by_site, options, groups["posterior"]
    )
    for group, arrays in arrays_by_group.items():
        arrays = {name: with_all_dims_labelled(array, options) for name, array in arrays.items()}
        groups[group] = with_arrays(groups.get(group), arrays, groups["posterior"].attrs)

    first_axes = next(iter(axes_by_site.values()))
    per_series_dims = first_axes.batch_dims if isinstance(posterior, PanelPosterior) else []
    groups["sample_stats"] = _sample_stats_group(source, options, per_series_dims)
    if per_series_dims:
        groups["posterior"] = groups["posterior"].assign_attrs({PER_SERIES: per_series_dims[0]})
    return with_id_columns(groups, axes_by_site.values())


def _with_per_step_labels(
    group: Dataset,
    step_axes: dict[str, StepAxis],
    axes_by_site: dict[str, SiteAxes],
    options: Options,
) -> Dataset:
    """Labels each site of the posterior `group` that has an entry for each step.

    Such a site gets the ids of its series. It gets their times too, if all its series share them.
    """
    for name, step_axis in step_axes.items():
        variable = arviz_name(name)
        if variable not in group or name in axes_by_site or variable in (options.dims or {}):
            continue
        axes = matching_axes(step_axis, axes_by_site)
        data = step_axis.data
        array = group[variable]
        labels = per_step_labels(name, array.shape[2:], step_axis, axes, options)
        num_steps = array.shape[2 + step_axis.axis]
        step_dim = str(array.dims[2 + step_axis.axis])
        times_differ = step_axis.is_by_series and not schedule_of(data).timeline.is_shared
        if num_steps != len(data.time) or times_differ:
            # No one axis of times fits, so the dim of steps keeps its name and its labels.
            labels = with_dim_replaced(labels, axes.time_dim, step_dim, array[step_dim].values)
        elif not step_dim.startswith(f"{variable}_dim"):
            # The dim is a plate's, which other sites share, so it keeps its name.
            group = group.assign_coords({step_dim: for_results(data.time)})
            continue
        else:
            labels[axes.time_dim] = for_results(data.time)
        default_dims = [dim for dim in array.dims if str(dim).startswith(f"{variable}_dim")]
        relabelled = with_all_dims_labelled(labelled_draws(array.values, labels), options)
        group = with_arrays(group.drop_vars([variable, *default_dims]), {variable: relabelled}, {})
    return group
