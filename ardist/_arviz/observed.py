"""Builds the groups that come from the model's densities at each posterior draw.

These are `log_likelihood`, `posterior_predictive`, `observed_data` and `log_prior`.
"""

from __future__ import annotations

import warnings
from functools import partial
from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._data.containers import as_array
from .._numpyro.series_sites import Draws, failed_entries, series_site
from .._numpyro.sites import Role, Trace, is_latent, is_observed, role_of, values_of
from .._posterior.posterior import Posterior
from .coordinates import SiteAxes, select_steps
from .groups import Options, arviz_name
from .tied_terms import without_ties

if TYPE_CHECKING:
    from xarray import DataArray, Dataset


def density_groups(
    key: PRNGKeyArray,
    posterior: Posterior,
    trace: Trace,
    axes_by_site: dict[str, SiteAxes],
    options: Options,
    posterior_group: Dataset,
) -> dict[str, dict[str, DataArray]]:
    """Returns the arrays of the four groups, by group and by site. An empty group is left out."""
    densities_at_draw = partial(_densities, _sites_with_a_prior(posterior, trace))
    terms, one_step_draws, log_priors = posterior.map(densities_at_draw, key, "terms")
    is_point_estimate = _is_point_estimate(posterior)

    def break_ties(log_probs: np.ndarray) -> np.ndarray:
        return log_probs if is_point_estimate else without_ties(log_probs)

    log_likelihood: dict[str, DataArray] = {}
    predictive: dict[str, DataArray] = {}
    observed_data: dict[str, DataArray] = {}

    # Sites that are not series go first, since a later array's coordinate is renamed on a clash.
    dims = options.site_dims(trace) if options.dims is None else options.dims
    for name in terms:
        if name in axes_by_site:
            continue
        variable = arviz_name(name)
        arrays = {name: as_array(name, trace[name]["value"])}
        observed_data[variable] = options.dataset(arrays, dims, has_draws=False)[variable]
        site_terms = posterior.checked("log-likelihood", name, terms[name])
        log_likelihood[variable] = _labelled_like(observed_data[variable], break_ties(site_terms))

    made_of_parameters = posterior.series_made_of_parameters(trace)
    for name, axes in axes_by_site.items():
        site = axes.site
        variable = arviz_name(name)
        is_scored = np.broadcast_to(site.is_scored, terms[name].shape[2:])
        scored_steps = partial(select_steps, variable, axes, is_scored)
        posterior.checked("log-likelihood", name, terms[name], counts=is_scored)
        scored_terms = scored_steps(terms[name], has_draws=True)
        log_likelihood[variable] = scored_terms.copy(data=break_ties(scored_terms.values))
        if is_point_estimate:
            warnings.warn(
                f"Every draw gives '{variable}' the same likelihood, as a point estimate does, so "
                "`az.loo` cannot use it.",
                stacklevel=4,
            )
        if name in one_step_draws:
            posterior.checked(
                "one-step draws", name, *one_step_draws[name], counts=site.by_entry(is_scored)
            )
        if name in made_of_parameters:  # Its values differ by draw, so they are not data.
            continue
        values = np.broadcast_to(site.value, is_scored.shape + site.layout.step_shape)
        observed_data[variable] = scored_steps(values, has_draws=False)
        if name in one_step_draws:
            predictive[variable] = scored_steps(one_step_draws[name].values, has_draws=True)

    log_prior = {}
    for name, log_probs in log_priors.items():
        first_draw = posterior_group[arviz_name(name)].isel(chain=0, draw=0)
        log_prior[arviz_name(name)] = _labelled_like(first_draw, break_ties(log_probs))
    groups = {
        "log_likelihood": log_likelihood,
        "posterior_predictive": predictive,
        "observed_data": observed_data,
        "log_prior": log_prior,
    }
    return {name: group for name, group in groups.items() if group}


def terms_and_draws(trace: Trace, key: PRNGKeyArray) -> tuple[dict[str, Array], dict[str, Draws]]:
    """Returns each observed site's log-likelihood terms, and each series' one-step draws."""
    terms: dict[str, Array] = {}
    draws: dict[str, Draws] = {}
    for i, (name, message) in enumerate(trace.items()):
        if not is_observed(message):
            continue
        site = series_site(message)
        if site is None:
            terms[name] = message["fn"].log_prob(message["value"])
            continue
        terms[name] = site.terms()
        if site.has_sampler:
            values = site.one_step_draws(jax.random.fold_in(key, i))
            draws[name] = Draws(site.as_recorded(values), failed_entries(site.d, values))
    return terms, draws


def _log_priors(names: list[str], trace: Trace) -> dict[str, Array]:
    return {name: trace[name]["fn"].log_prob(trace[name]["value"]) for name in names}


def _densities(
    prior_names: list[str], trace: Trace, key: PRNGKeyArray
) -> tuple[dict[str, Array], dict[str, Draws], dict[str, Array]]:
    return *terms_and_draws(trace, key), _log_priors(prior_names, trace)


def _sites_with_a_prior(posterior: Posterior, trace: Trace) -> list[str]:
    """Returns the latent sites whose log prior can be computed from the draws.

    A site of gaps has no prior of its own. A site is also left out if the run kept no draws of it,
    or of a site that its prior depends on.
    """
    latent = values_of(trace, lambda site: is_latent(site) and role_of(site) is not Role.GAPS)
    without_draws = values_of(
        trace, lambda site: is_latent(site) and site["name"] not in posterior.draws
    )
    return [
        name
        for name in latent
        if name not in without_draws
        and not posterior.sites_needed_by(without_draws, partial(_log_priors, [name]))
    ]


def _is_point_estimate(posterior: Posterior) -> bool:
    """Returns True if there are several draws, and they are all the same."""
    if np.prod(posterior.sample_shape) <= 1:
        return False
    return all(
        (draws == draws[:1, :1]).all() for draws in map(np.asarray, posterior.draws.values())
    )


def _labelled_like(values: DataArray, log_probs: np.ndarray) -> DataArray:
    """Gives a site's log densities the leading dims of its `values`, if the shapes agree."""
    import xarray as xr

    shape = log_probs.shape[2:]
    if values.shape[: len(shape)] == shape:
        dims = list(values.dims[: len(shape)])
        labels = {str(dim): values[dim].variable for dim in dims}
    else:
        dims = [f"{values.name}_term_{i}" for i in range(len(shape))]
        labels = {}
    return xr.DataArray(log_probs, labels, ["chain", "draw", *dims])
