"""The groups from the model's densities: the data, their terms and draws, and the log prior."""

from __future__ import annotations

import warnings
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._data.containers import as_array
from .._numpyro.series_sites import Draws, failed_entries, series_site
from .._numpyro.sites import Role, Trace, is_latent, is_observed, role_of, values_of
from .._posterior.posterior import Posterior
from .coordinates import Axes, at_steps
from .groups import Options, label
from .tied_terms import without_ties

if TYPE_CHECKING:
    from xarray import DataArray, Dataset


def density_groups(
    key: PRNGKeyArray,
    posterior: Posterior,
    trace: Trace,
    axes: dict[str, Axes],
    options: Options,
    posterior_group: Dataset,
) -> dict[str, dict[str, DataArray]]:
    """The sites that are no series come first, so that they keep their coordinates' names."""
    at_draw = partial(_densities, _sites_with_a_prior(posterior, trace))
    terms, draws, log_priors = posterior.map(at_draw, key, "terms")
    log_likelihood, predictive, data = (dict[str, "DataArray"]() for _ in range(3))
    is_one_point = _is_one_point(posterior)
    smoothable = (lambda terms: terms) if is_one_point else without_ties
    dims = options.site_dims(trace) if options.dims is None else options.dims
    for name in (name for name in terms if name not in axes):
        arrays = {name: as_array(name, trace[name]["value"])}
        data[label(name)] = options.dataset(arrays, dims, has_draws=False)[label(name)]
        checked = posterior.checked("log-likelihood", name, terms[name])
        log_likelihood[label(name)] = _like(data[label(name)], smoothable(checked))
    not_data = posterior.series_made_of_parameters(trace)
    for name, site_axes in axes.items():
        site, title = site_axes.site, label(name)
        is_scored = np.broadcast_to(site.is_scored, terms[name].shape[2:])
        posterior.checked("log-likelihood", name, terms[name], counts=is_scored)
        own_terms = at_steps(title, site_axes, is_scored, terms[name], True)
        log_likelihood[title] = own_terms.copy(data=smoothable(own_terms.values))
        if is_one_point:
            warnings.warn(
                f"Every draw gives '{title}' the same likelihood, as a point estimate does, so "
                "`az.loo` cannot use it.",
                stacklevel=4,
            )
        if name in draws:
            posterior.checked("one-step draws", name, *draws[name], counts=site.by_entry(is_scored))
        if name in not_data:
            continue
        values = np.broadcast_to(site.value, is_scored.shape + site.layout.step_shape)
        data[title] = at_steps(title, site_axes, is_scored, values, False)
        if name in draws:
            predictive[title] = at_steps(title, site_axes, is_scored, draws[name].values, True)
    groups = {
        "log_likelihood": log_likelihood,
        "posterior_predictive": predictive,
        "observed_data": data,
        "log_prior": {
            label(name): _like(
                posterior_group[label(name)].isel(chain=0, draw=0), smoothable(log_prior)
            )
            for name, log_prior in log_priors.items()
        },
    }
    return {name: group for name, group in groups.items() if group}


def terms_and_draws(trace: Trace, key: PRNGKeyArray) -> tuple[dict[str, Any], dict[str, Draws]]:
    terms, draws = {}, {}
    for i, (name, message) in enumerate(trace.items()):
        if not is_observed(message):
            continue
        if (site := series_site(message)) is None:
            terms[name] = message["fn"].log_prob(message["value"])
            continue
        terms[name] = site.terms()
        if site.has_sampler:
            values = site.one_step_draws(jax.random.fold_in(key, i))
            draws[name] = Draws(site.as_recorded(values), failed_entries(site.d, values))
    return terms, draws


def _log_priors(names: list[str], trace: Trace) -> dict[str, Any]:
    return {name: trace[name]["fn"].log_prob(trace[name]["value"]) for name in names}


def _densities(with_a_prior: list[str], trace: Trace, key: PRNGKeyArray) -> tuple[Any, Any, Any]:
    return *terms_and_draws(trace, key), _log_priors(with_a_prior, trace)


def _sites_with_a_prior(posterior: Posterior, trace: Trace) -> list[str]:
    """A gap has none of its own. Nor has a site whose prior reads one that kept no draws."""
    latent = values_of(trace, lambda site: is_latent(site) and role_of(site) is not Role.GAPS)
    absent = values_of(trace, lambda site: is_latent(site) and site["name"] not in posterior.draws)
    return [
        name
        for name in latent
        if name not in absent and not posterior.needed(absent, partial(_log_priors, [name]))
    ]


def _is_one_point(posterior: Posterior) -> bool:
    """Whether there are several draws, which are all the same."""
    draws = map(np.asarray, posterior.draws.values())
    return np.prod(posterior.sample_shape) > 1 and all((x == x[:1, :1]).all() for x in draws)  # type: ignore[return-value]


def _like(values: DataArray, terms: np.ndarray) -> DataArray:
    """A site's log densities, with the dims that ArviZ gave its values."""
    import xarray as xr

    shape = terms.shape[2:]
    matches = values.shape[: len(shape)] == shape
    dims = (
        values.dims[: len(shape)]
        if matches
        else [f"{values.name}_term_{i}" for i in range(len(shape))]
    )
    labels = {str(dim): values[dim].variable for dim in dims if matches}
    return xr.DataArray(terms, labels, ["chain", "draw", *dims])
