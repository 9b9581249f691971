"""The groups of the observed sites: their data, their terms and their one-step draws."""

import warnings
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._data.containers import as_array
from .._numpyro.series_sites import Draws, failed_entries, series_site
from .._numpyro.sites import Trace, is_observed
from .._posterior.posterior import Posterior
from .coordinates import Axes, at_steps
from .groups import Options, label

if TYPE_CHECKING:
    from xarray import DataArray


def observed_groups(
    key: PRNGKeyArray, posterior: Posterior, trace: Trace, axes: dict[str, Axes], options: Options
) -> dict[str, dict[str, "DataArray"]]:
    """The sites that are no series come first, so that they keep their coordinates' names."""
    terms, draws = posterior.map(terms_and_draws, key, "terms")
    log_likelihood, predictive, data = (dict[str, "DataArray"]() for _ in range(3))
    dims = options.site_dims(trace) if options.dims is None else options.dims
    for name in (name for name in terms if name not in axes):
        arrays = {name: as_array(name, trace[name]["value"])}
        data[label(name)] = options.dataset(arrays, dims, has_draws=False)[label(name)]
        checked = posterior.checked("log-likelihood", name, terms[name])
        log_likelihood[label(name)] = _like(data[label(name)], checked)
    not_data = posterior.series_made_of_parameters(trace)
    for name, site_axes in axes.items():
        site, title = site_axes.site, label(name)
        is_scored = site.is_scored
        posterior.checked("log-likelihood", name, terms[name], counts=is_scored)
        posterior.checked("one-step draws", name, *draws[name], counts=site.by_entry(is_scored))
        is_kept = _steps_for_loo(title, is_scored, terms[name])
        log_likelihood[title] = at_steps(title, site_axes, is_kept, terms[name], True)
        if name not in not_data:
            values = np.broadcast_to(site.value, draws[name].values.shape[2:])
            predictive[title] = at_steps(title, site_axes, is_kept, draws[name].values, True)
            data[title] = at_steps(title, site_axes, is_kept, values, False)
    groups = {"log_likelihood": log_likelihood, "posterior_predictive": predictive}
    return {name: group for name, group in (groups | {"observed_data": data}).items() if group}


def terms_and_draws(trace: Trace, key: PRNGKeyArray) -> tuple[dict[str, Any], dict[str, Draws]]:
    terms, draws = {}, {}
    for i, (name, message) in enumerate(trace.items()):
        if not is_observed(message):
            continue
        if (site := series_site(message)) is None:
            terms[name] = message["fn"].log_prob(message["value"])
            continue
        terms[name], values = site.terms(), site.one_step_draws(jax.random.fold_in(key, i))
        draws[name] = Draws(site.as_recorded(values), failed_entries(site.d, values))
    return terms, draws


def _steps_for_loo(name: str, is_scored: np.ndarray, terms: np.ndarray) -> np.ndarray:
    is_scored = np.broadcast_to(is_scored, terms.shape[2:])
    has_several_draws = terms.shape[0] * terms.shape[1] > 1
    is_constant = is_scored & (terms == terms[:1, :1]).all((0, 1)) & has_several_draws
    if is_constant.any() and (is_constant == is_scored).all():
        warnings.warn(
            f"Every draw gives '{name}' the same likelihood, as a point estimate does, so `az.loo` "
            "cannot use it.",
            stacklevel=5,
        )
        return is_scored
    if is_constant.any():
        warnings.warn(
            f"{is_constant.sum()} step(s) of '{name}' do not depend on any parameter, which breaks "
            "`az.loo`, so they are left out. Models are comparable only on the same steps: move "
            "the first values into `prefix=` in each of them.",
            stacklevel=5,
        )
    return is_scored & ~is_constant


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
