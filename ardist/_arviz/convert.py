"""Conversion to ArviZ, with one log-likelihood for each scored step."""

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from numpyro.diagnostics import split_gelman_rubin
from numpyro.infer import MCMC, SVI, Predictive

from .._data.containers import Data, as_array
from .._data.times import for_results
from .._data.timeseries.record import schedule_of
from .._numpyro.continuation import StepAxis
from .._numpyro.sites import (
    Site,
    Trace,
    as_recorded,
    is_observed,
    observed_series,
    scored_steps,
    unwrap,
)
from .._posterior.guides import posterior_of_svi
from .._posterior.invalid_draws import failed_draws, refuse_failures
from .._posterior.posterior import Posterior, check_starts
from .._util.arrays import as_count, as_key
from .._util.compat import max_tree_depth
from .coordinates import Axes, at_steps, of_draws, with_labels_of
from .earlier_fits import group_of, posterior_of_arviz, refuse_another_past
from .groups import Options, as_arviz, given_groups, label, labelled, merged, sample_stats
from .predictions import axes_of, forecasts, labels_by_step, smoothed_components, step_axes
from .priors import prior_groups, prior_predictions

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

_FEWEST_DRAWS, _LARGEST_R_HAT = 100, 1.2


def to_arviz(
    mcmc: MCMC | SVI | Predictive | Any,
    *,
    key: PRNGKeyArray | None = None,
    horizon: int | None = None,
    covariates: Data | dict[str, Data] | None = None,
    smooth: bool = False,
    **kwargs: Any,
) -> Any:
    """ArviZ data for `az.loo`, `az.compare` and `az.loo_pit`.

    For each observed autoregressive site, `log_likelihood`, `observed_data` and
    `posterior_predictive` hold one entry per scored step, and none for the prefix, padding or
    gaps. The predictive draws are one step ahead, given the observed past. Dims are named after
    the plates, then `"time"`, unless `dims=` or the site's `infer={"event_dims": ...}` name them.
    The data's own ids, times and names of columns label them. In a ragged panel the scored steps
    share the dim `<site>_step`, and those dims are coordinates. On ArviZ 1.x, which forbids it, a
    `/` in a name becomes a dot.

    LOO on one-step terms compares fits. It is not a test of forecasting, because the value left
    out still feeds the later terms.

    Args:
        mcmc: An `MCMC` that has run. Or an `SVI`, with the keywords `svi_result` and, as needed,
            `model_args`, `model_kwargs` and `num_samples` (1,000 by default). Or ArviZ data of an
            earlier fit, with `model` and its arguments, whose data may have grown since. Or a
            `Predictive` with those arguments, for the prior and its predictions.
        key: Seeds the draws. Without it the seed is fixed.
        horizon: Adds the group `predictions`: each series' next steps, under its site's name. Its
            `time` continues `coords["time"]`, or else the data's own. If the series end at
            different times, the dim is `lead`, and `time` differs by series.
        covariates: The forecast's rows, `(..., horizon, C)`, or a dict of them by site. A
            `TimeSeries` brings its own.
        smooth: Adds a filter's hidden components to `posterior`, as `<site>_<component>`, on the
            model's scale. Each step is drawn from its own marginal, so the draws are no paths.
        **kwargs: Those of `az.from_numpyro`, such as `coords`, `dims`, `prior` and `predictions`.
    """
    guide_key, key = jax.random.split(jax.random.key(0) if key is None else as_key(key))
    names = kwargs.keys() & {"svi_result", "model", "model_args", "model_kwargs", "num_samples"}
    given, earlier, stats = {name: kwargs.pop(name) for name in names}, None, {}
    if isinstance(mcmc, Predictive):
        return as_arviz(prior_groups(key, mcmc, Options(**kwargs), **given))
    if isinstance(mcmc, SVI):
        if "svi_result" not in given:
            raise TypeError("For an `SVI`, pass what `svi.run` returned as `svi_result=`.")
        posterior = posterior_of_svi(guide_key, mcmc, **given)
    elif isinstance(mcmc, MCMC) and not given:
        _warn_unless_mixed(posterior := Posterior.of_mcmc(mcmc))
        stats = sample_stats(mcmc.get_extra_fields(group_by_chain=True), max_tree_depth(mcmc))
    else:
        if isinstance(earlier := mcmc, MCMC):
            earlier, given = to_arviz(mcmc, **kwargs), {"model": mcmc.sampler.model} | given
        posterior = posterior_of_arviz(earlier, **given)

    check_starts(trace := posterior.first_trace())
    groups = _groups(key, posterior, trace, Options(**kwargs), horizon, covariates, smooth)
    groups["sample_stats"] = Options(**kwargs).dataset(stats, {})
    if earlier is not None:
        refuse_another_past(earlier, groups)
        groups["sample_stats"] = group_of(earlier, "sample_stats") or groups["sample_stats"]
    if not Options(**kwargs).log_likelihood:
        del groups["log_likelihood"]
    return as_arviz(groups)


def _warn_unless_mixed(posterior: Posterior) -> None:
    """`forecast_table` hides the draws, so a user may never see that a chain was still moving."""
    if posterior.sample_shape[1] < _FEWEST_DRAWS:
        return
    with np.errstate(all="ignore"):
        found = {
            name: np.nan_to_num(split_gelman_rubin(np.asarray(x, float))).max(initial=0)
            for name, x in posterior.draws.items()
        }
    if found[worst := max(found, key=found.__getitem__)] > _LARGEST_R_HAT:
        warnings.warn(
            f"The chains have not converged: R-hat of '{worst}' is {found[worst]:.3g}. Run a "
            "longer warm-up, or start them with `init_strategy=init_to_median`.",
            stacklevel=3,
        )


def _groups(
    key: PRNGKeyArray,
    posterior: Posterior,
    trace: Trace,
    options: Options,
    horizon: int | None,
    covariates: Data | dict[str, Data] | None,
    smooth: bool,
) -> dict[str, "Dataset"]:
    if clash := sorted(observed_series(trace).keys() & (options.posterior_predictive or {}).keys()):
        raise ValueError(
            f"`posterior_predictive` has draws of {clash}, where `az.loo_pit` needs the one-step "
            "draws that `to_arviz` makes. Pass whole series as `predictions=`."
        )
    if horizon is None and covariates is not None:
        raise ValueError(
            "`covariates` are those of a forecast, but `horizon` is None. Pass it too."
        )
    axes = {name: Axes.of(trace[name], options) for name in observed_series(trace)}
    options, prior = with_labels_of(axes.values(), options), dict(options.prior or {})
    prior_draws = {name: prior.pop(name) for name in axes if name in prior}
    groups = given_groups(replace(options, prior=prior), trace, posterior)
    groups["posterior"] = _with_times(
        groups["posterior"], step_axes(posterior, trace), axes, options
    )
    posterior.require_draws(lambda trace: _terms_and_draws(trace, key))
    ours: dict[str, dict[str, DataArray]] = {}
    if prior_draws:
        ours["prior_predictive"] = {
            label(k): prior_predictions(trace[k], axes[k], x) for k, x in prior_draws.items()
        }
    if horizon is not None:
        future_key, horizon = jax.random.fold_in(key, 1), as_count("horizon", horizon)
        ours["predictions"] = forecasts(
            future_key, posterior, trace, axes, options, horizon, covariates
        )
    if smooth:
        ours["posterior"] = smoothed_components(
            jax.random.fold_in(key, 2), posterior, axes, options
        )
    terms, draws = jax.device_get(posterior.map(_terms_and_draws, key))
    ours |= _observed_groups(trace, axes, terms, draws, options)
    for group, arrays in ours.items():
        arrays = {name: labelled(array, options) for name, array in arrays.items()}
        groups[group] = merged(groups.get(group), arrays, groups["posterior"].attrs)
    return groups


def _with_times(
    posterior: "Dataset", found: dict[str, StepAxis], axes: dict[str, Axes], options: Options
) -> "Dataset":
    """Gives each site that has an entry for each step its ids, and any times that they share."""
    for name, step_axis in found.items():
        if label(name) not in posterior or name in axes or label(name) in (options.dims or {}):
            continue
        own, data, array = axes_of(step_axis, axes), step_axis.data, posterior[label(name)]
        labels = labels_by_step(name, array.shape[2:], step_axis, own, options)
        size, dim = array.shape[2 + step_axis.axis], str(array.dims[2 + step_axis.axis])
        if size != len(data.time) or (
            step_axis.is_by_series and not schedule_of(data).timeline.is_shared
        ):
            labels = {
                (dim if k == own.time else k): array[dim].values if k == own.time else x
                for k, x in labels.items()
            }
        elif not dim.startswith(f"{label(name)}_dim"):  # It is a plate's, which other sites share.
            posterior = posterior.assign_coords({dim: for_results(data.time)})
            continue
        else:
            labels[own.time] = for_results(data.time)
        unnamed = [k for k in array.dims if str(k).startswith(f"{label(name)}_dim")]
        posterior = posterior.drop_vars([label(name), *unnamed])
        posterior = merged(
            posterior, {label(name): labelled(of_draws(array.values, labels), options)}, {}
        )
    return posterior


def _observed_groups(
    trace: Trace,
    axes: dict[str, Axes],
    terms: dict[str, np.ndarray],
    draws: dict[str, tuple[np.ndarray, np.ndarray]],
    options: Options,
) -> dict[str, dict[str, "DataArray"]]:
    """The other sites come first, so that they keep their coordinates' names."""
    groups: dict[str, dict[str, DataArray]]
    groups = {"log_likelihood": {}, "posterior_predictive": {}, "observed_data": {}}
    named = options.site_dims(trace) if options.dims is None else options.dims
    for name in (name for name in terms if name not in axes):
        values = {name: as_array(name, trace[name]["value"])}
        data = options.dataset(values, named, has_draws=False)[label(name)]
        groups["observed_data"][label(name)] = data
        groups["log_likelihood"][label(name)] = _like(
            data, refuse_failures("log-likelihood", name, terms[name])
        )
    for name, own in axes.items():
        scored = scored_steps(trace[name])
        entries = scored[(..., *[None] * len(own.d.step_shape))]
        refuse_failures("log-likelihood", name, terms[name], counts=scored)
        refuse_failures("one-step draws", name, *draws[name], counts=entries)
        found = _by_step(trace[name], own, terms[name], draws[name][0])
        for group, array in zip(groups.values(), found):
            group[label(name)] = array
    return groups


def _terms_and_draws(trace: Trace, key: PRNGKeyArray) -> tuple[dict[str, Any], dict[str, Any]]:
    terms, draws = {}, {}
    for i, (name, site) in enumerate(trace.items()):
        if not is_observed(site):
            continue
        d, _ = unwrap(site["fn"])
        if d is None:
            terms[name] = site["fn"].log_prob(site["value"])
            continue
        terms[name] = d.step_log_probs(site["value"])
        one_step = d.conditionals(site["value"]).sample(jax.random.fold_in(key, i))
        draws[name] = as_recorded(site, one_step).astype(d.dtype), failed_draws(d, one_step)
    return terms, draws


def _by_step(site: Site, axes: Axes, terms: np.ndarray, draws: np.ndarray) -> list["DataArray"]:
    """The log-likelihood, the draws and the data, at the scored steps alone."""
    name = label(site["name"])
    keep = np.broadcast_to(scored_steps(site), terms.shape[2:])
    constant = keep & (terms == terms[:1, :1]).all((0, 1)) & (terms.shape[0] * terms.shape[1] > 1)
    if constant.any() and (constant == keep).all():
        warnings.warn(
            f"Every draw gives '{name}' the same likelihood, as a point estimate does, so `az.loo` "
            "cannot use it.",
            stacklevel=4,
        )
        constant[:] = False
    elif constant.any():
        warnings.warn(
            f"{constant.sum()} step(s) of '{name}' do not depend on any parameter, which breaks "
            "`az.loo`, so they are left out. Models are comparable only on the same steps: move "
            "the first values into `prefix=` in each of them.",
            stacklevel=4,
        )
    keep = keep & ~constant
    values = np.broadcast_to(site["value"], draws.shape[2:])
    return [
        at_steps(name, axes, keep, x, has_draws)
        for x, has_draws in ((terms, True), (draws, True), (values, False))
    ]


def _like(observed: "DataArray", terms: np.ndarray) -> "DataArray":
    """Another site's log-likelihood, with the dims that ArviZ gave its data."""
    import xarray as xr

    shape = terms.shape[2:]
    matches = observed.shape[: len(shape)] == shape
    dims = (
        observed.dims[: len(shape)]
        if matches
        else [f"{observed.name}_term_{i}" for i in range(len(shape))]
    )
    labels = {str(dim): observed[dim].values for dim in dims if matches}
    return xr.DataArray(terms, labels, ["chain", "draw", *dims])
