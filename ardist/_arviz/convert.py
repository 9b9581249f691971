"""Conversion to ArviZ, with one log-likelihood for each scored step."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from numpyro.diagnostics import split_gelman_rubin
from numpyro.infer import MCMC, SVI, Predictive

from .._data.containers import Data
from .._data.times import for_results
from .._data.timeseries.record import schedule_of
from .._numpyro.series_sites import check_starts, observed_series
from .._posterior.chains import posterior_of_mcmc
from .._posterior.guides import posterior_of_svi
from .._posterior.per_series.kernel import named
from .._posterior.per_series.panel_posterior import PanelPosterior
from .._posterior.posterior import Posterior
from .._posterior.saved_draws import PER_SERIES, fixed_arrays, group_of, posterior_of_arviz
from .._posterior.step_axes import StepAxis
from .._util.arrays import as_count, as_key
from .._util.compat import max_tree_depth
from .components import smoothed_components
from .coordinates import Axes, of_draws, refuse_taken_names, with_id_columns, with_labels_of
from .earlier_fits import refuse_another_past
from .groups import Options, as_arviz, given_groups, label, labelled, merged, sample_stats
from .observed import density_groups, terms_and_draws
from .predictions import Request, axes_of, labels_by_step, predictions
from .priors import prior_groups, prior_predictions

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

_FEWEST_DRAWS, _LARGEST_R_HAT = 100, 1.2
_OF_THE_SOURCE = frozenset({"svi_result", "model", "model_args", "model_kwargs", "num_samples"})


def to_arviz(
    mcmc: MCMC | SVI | Predictive | Any,
    *,
    key: PRNGKeyArray | None = None,
    horizon: int | None = None,
    until: Any = None,
    paths_per_draw: int = 1,
    covariates: Data | dict[str, Data] | None = None,
    smooth: bool = False,
    progress: bool = True,
    **kwargs: Any,
) -> Any:
    """ArviZ data for `az.loo`, `az.compare` and `az.loo_pit`.

    For each observed autoregressive site, `log_likelihood`, `observed_data` and
    `posterior_predictive` hold one entry per scored step, and none for the prefix, padding or
    gaps. The predictive draws are one step ahead, given the observed past, and a head without a
    sampler has none. `log_prior` holds each latent site's log density, for `az.psense`.

    Dims are named after the plates, then `"time"`, unless `dims=` or the site's
    `infer={"event_dims": ...}` name them. The data's own ids, times and names of columns label
    them. In a ragged panel the scored steps share the dim `<site>_step`, and those dims are
    coordinates. On ArviZ 1.x, which forbids it, a `/` in a name becomes a dot.

    LOO on one-step terms compares fits. It is not a test of forecasting, because the value left
    out still feeds the later terms.

    Args:
        mcmc: An `MCMC` that has run. Under `PerSeries`, every site gains a dim of series. Or an
            `SVI`, with the keywords `svi_result` and, as needed, `model_args`, `model_kwargs` and
            `num_samples` (1,000 by default). Or ArviZ data of an earlier fit, with `model` and its
            arguments, whose data may have grown since. Or a `Predictive` with those arguments, for
            the prior and its predictions.
        key: Seeds the draws. Without it the seed is fixed.
        horizon: Adds the group `predictions`: each series' next steps, under its site's name. Its
            `time` continues `coords["time"]`, or else the data's own. If the series end at
            different times, the dim is `lead`, and `time` differs by series.
        until: In place of `horizon`: every series is forecast to this time, on one dim of times
            that starts after the earliest end. A step that a series has observed holds its value,
            and one that it lacks is NaN. Text such as `"2025-03"` includes all of that month.
        paths_per_draw: More paths sharpen the tails of a forecast without a longer chain. If there
            are several, `predictions` has the dim `path`.
        covariates: A scenario, `(..., horizon, C)`, or a dict of them by site. If the model's
            `TimeSeries` has covariates, it replaces their future rows, in the same units.
            Otherwise it holds the network's own rows.
        smooth: Adds a filter's hidden components to `posterior`, as `<site>_<component>`, on the
            model's scale. Each step is drawn from its own marginal, so the draws are no paths.
        progress: Shows a progress bar for any part that takes more than a few seconds.
        **kwargs: Those of `az.from_numpyro`, such as `coords`, `dims`, `prior` and `predictions`.
    """
    source_key, key = jax.random.split(jax.random.key(0) if key is None else as_key(key))
    of_source = {name: kwargs.pop(name) for name in kwargs.keys() & _OF_THE_SOURCE}
    options, request = Options(**kwargs), _request(horizon, until, covariates, paths_per_draw)
    if isinstance(mcmc, Predictive):
        _refuse_for_a_prior(horizon=horizon, until=until, smooth=smooth or None)
        return as_arviz(prior_groups(key, mcmc, options, progress, **of_source))
    if isinstance(mcmc, MCMC) and of_source:  # Its draws are wanted on other data.
        of_source = {"model": mcmc.sampler.model} | of_source
        mcmc = to_arviz(mcmc, progress=progress, **kwargs)
    posterior = replace(_posterior(source_key, mcmc, of_source), shows_progress=progress)
    groups = _groups(key, posterior, options, request, smooth, mcmc)
    refuse_another_past(mcmc, groups)
    if not options.log_likelihood:
        del groups["log_likelihood"]
    return as_arviz(groups)


def _request(horizon: int | None, until: Any, covariates: Any, paths: int) -> Request | None:
    paths = as_count("paths_per_draw", paths)
    if horizon is not None and until is not None:
        raise TypeError(f"Pass either `horizon` or `until`, but got {horizon!r} and {until!r}.")
    if horizon is not None or until is not None:
        horizon = None if horizon is None else as_count("horizon", horizon)
        return Request(horizon, until, covariates, paths)
    if covariates is not None or paths > 1:
        raise ValueError(
            f"`{'paths_per_draw' if covariates is None else 'covariates'}` is for a forecast, but "
            "`horizon` is None. Pass it too, or `until`."
        )
    return None


def _refuse_for_a_prior(**arguments: Any) -> None:
    if names := [name for name, value in arguments.items() if value is not None]:
        raise ValueError(
            f"`{names[0]}` needs a fit, but a `Predictive` stands for the prior. For prior draws "
            "of later steps, use `Predictive(ardist.forecast(model, horizon), num_samples=n)`."
        )


def _posterior(key: PRNGKeyArray, fit: Any, of_source: dict[str, Any]) -> Posterior:
    if isinstance(fit, SVI):
        return posterior_of_svi(key, fit, **of_source)
    if isinstance(fit, MCMC):
        _warn_unless_mixed(posterior := posterior_of_mcmc(fit))
        return posterior
    return fit if isinstance(fit, Posterior) else posterior_of_arviz(fit, **of_source)


def _sample_stats(fit: Any, options: Options, series_dims: list[str]) -> Dataset:
    if not isinstance(fit, MCMC):
        return group_of(fit, "sample_stats") or options.dataset({}, {})
    kernel = fit.sampler.kernel if series_dims else fit.sampler
    stats = sample_stats(fit.get_extra_fields(group_by_chain=True), max_tree_depth(kernel))
    return options.dataset(stats, dict.fromkeys(stats, series_dims))


def _warn_unless_mixed(posterior: Posterior) -> None:
    """`forecast_table` hides the draws, so a user may never see that a chain was still moving."""
    if posterior.sample_shape[1] < _FEWEST_DRAWS:
        return
    is_panel = isinstance(posterior, PanelPosterior)
    with np.errstate(all="ignore"):
        by_entry = {k: split_gelman_rubin(np.asarray(x, float)) for k, x in posterior.draws.items()}
    r_hats = {
        name: np.nan_to_num(x).max(tuple(range(is_panel, np.ndim(x))), initial=0)
        for name, x in by_entry.items()
    }
    whose = ""
    if isinstance(posterior, PanelPosterior):
        r_hats = {name: np.where(posterior.has_failed, 0, x) for name, x in r_hats.items()}
        whose = f" of {named(posterior.panel, np.max([*r_hats.values()], 0) > _LARGEST_R_HAT)}"
    worst = max(r_hats, key=lambda name: r_hats[name].max())
    if r_hats[worst].max() > _LARGEST_R_HAT:
        warnings.warn(
            f"The chains{whose} have not converged: R-hat of '{worst}' is "
            f"{r_hats[worst].max():.3g}. Run a longer warm-up, or start them with "
            "`init_strategy=init_to_median`.",
            stacklevel=4,
        )


def _groups(
    key: PRNGKeyArray,
    posterior: Posterior,
    options: Options,
    request: Request | None,
    smooth: bool,
    fit: Any,
) -> dict[str, Dataset]:
    check_starts(trace := posterior.first_trace())
    sites = observed_series(trace)
    if clash := sorted(sites.keys() & (options.posterior_predictive or {}).keys()):
        raise ValueError(
            f"`posterior_predictive` has draws of {clash}, where `az.loo_pit` needs the one-step "
            "draws that `to_arviz` makes. Pass whole series as `predictions=`."
        )
    posterior.require_draws(lambda trace: terms_and_draws(trace, key))
    axes = {name: Axes.of(site, options) for name, site in sites.items()}
    for name, site_axes in axes.items():
        refuse_taken_names([*site_axes.dims, *site_axes.id_columns], [label(name)], "ArviZ")
    options, prior = with_labels_of(axes.values(), options), dict(options.prior or {})
    prior_draws = {name: prior.pop(name) for name in axes if name in prior}
    constants = fixed_arrays(posterior, trace) | (options.constant_data or {})
    groups = given_groups(replace(options, prior=prior, constant_data=constants), trace, posterior)
    groups["posterior"] = _with_times(
        groups["posterior"], posterior.step_axes(trace), axes, options
    )

    ours: dict[str, dict[str, DataArray]] = {}
    if prior_draws:
        ours["prior_predictive"] = {
            label(name): prior_predictions(axes[name], draws) for name, draws in prior_draws.items()
        }
    if request is not None:
        future_key = jax.random.fold_in(key, 1)
        ours["predictions"] = predictions(future_key, posterior, axes, options, request)
    if smooth:
        smooth_key = jax.random.fold_in(key, 2)
        ours["posterior"] = smoothed_components(smooth_key, posterior, axes, options)
    ours |= density_groups(key, posterior, trace, axes, options, groups["posterior"])
    for group, arrays in ours.items():
        arrays = {name: labelled(array, options) for name, array in arrays.items()}
        groups[group] = merged(groups.get(group), arrays, groups["posterior"].attrs)
    first = next(iter(axes.values()))
    series_dims = first.batch if isinstance(posterior, PanelPosterior) else []
    groups["sample_stats"] = _sample_stats(fit, options, series_dims)
    if series_dims:
        groups["posterior"] = groups["posterior"].assign_attrs({PER_SERIES: series_dims[0]})
    return with_id_columns(groups, axes.values())


def _with_times(
    posterior: Dataset, step_axes: dict[str, StepAxis], axes: dict[str, Axes], options: Options
) -> Dataset:
    """Gives each site that has an entry for each step its ids, and any times that they share."""
    for name, step_axis in step_axes.items():
        if label(name) not in posterior or name in axes or label(name) in (options.dims or {}):
            continue
        site_axes, data, array = axes_of(step_axis, axes), step_axis.data, posterior[label(name)]
        labels = labels_by_step(name, array.shape[2:], step_axis, site_axes, options)
        size, dim = array.shape[2 + step_axis.axis], str(array.dims[2 + step_axis.axis])
        if size != len(data.time) or (
            step_axis.is_by_series and not schedule_of(data).timeline.is_shared
        ):
            labels = {
                (dim if k == site_axes.time else k): array[dim].values if k == site_axes.time else x
                for k, x in labels.items()
            }
        elif not dim.startswith(f"{label(name)}_dim"):  # It is a plate's, which other sites share.
            posterior = posterior.assign_coords({dim: for_results(data.time)})
            continue
        else:
            labels[site_axes.time] = for_results(data.time)
        unnamed = [k for k in array.dims if str(k).startswith(f"{label(name)}_dim")]
        posterior = posterior.drop_vars([label(name), *unnamed])
        posterior = merged(
            posterior, {label(name): labelled(of_draws(array.values, labels), options)}, {}
        )
    return posterior
