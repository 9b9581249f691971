"""Builds the groups of a prior predictive check, with the ids and times of the data."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray
from numpyro import handlers
from numpyro.infer import Predictive

from .._numpyro.latent_gaps import guessed_gaps
from .._numpyro.model_arguments import Arguments
from .._numpyro.series_sites import (
    Draws,
    failed_entries,
    observed_series,
    series_site,
    series_sites,
)
from .._numpyro.sites import Role, Site, Trace, convert_data, is_latent, rewrap, role_of
from .._posterior.invalid_draws import refuse_failures
from .._posterior.posterior import Posterior
from .._posterior.replay import WholePlates
from .coordinates import SiteAxes, select_steps, with_id_columns, with_series_coords
from .groups import Options, arviz_name, with_all_dims_labelled, with_arrays

if TYPE_CHECKING:
    from xarray import DataArray, Dataset


def prior_groups(
    key: PRNGKeyArray,
    predictive: Predictive,
    options: Options,
    progress: bool,
    model_args: tuple[Any, ...] = (),
    model_kwargs: dict[str, Any] | None = None,
) -> dict[str, Dataset]:
    """Returns the groups `prior`, `prior_predictive` and `observed_data` of a `Predictive`."""
    if predictive.posterior_samples or predictive.guide is not None:
        raise ValueError(
            "A `Predictive` stands for the prior here, so give it only `num_samples`, and no "
            "`posterior_samples` or `guide`. To convert a fit, pass the `MCMC` or the `SVI`."
        )
    # The gaps are drawn with the rest of their series, and need no draws of their own.
    model = WholePlates(handlers.substitute(predictive.model, substitute_fn=guessed_gaps))
    arguments = Arguments(tuple(model_args), model_kwargs or {})
    sample_shape = 1, predictive.num_samples
    # A `Posterior` without draws samples every latent site from its prior.
    prior = Posterior(
        model, arguments, {}, sample_shape, predictive.params, shows_progress=progress
    )
    trace = prior.first_trace()
    sites = observed_series(trace)
    axes_by_site = {name: SiteAxes.of(site, options) for name, site in sites.items()}
    options = with_series_coords(axes_by_site.values(), options)
    prior_names = [name for name, site in trace.items() if _belongs_in_prior(site)]

    def collect_draw(
        prior_trace: Trace, _: PRNGKeyArray
    ) -> tuple[dict[str, Array], dict[str, Draws]]:
        latent_values = {name: prior_trace[name]["value"] for name in prior_names}
        series_values = {
            site.name: Draws(site.as_recorded(site.value), failed_entries(site.d, site.value))
            for name, site in series_sites(prior_trace).items()
            if name in axes_by_site
        }
        return latent_values, series_values

    # The data give each site its shape, so they are read before `uncondition` takes them away.
    unconditioned = replace(prior, model=handlers.uncondition(_ExpandToData(model)))
    latent_draws, series_draws = unconditioned.map(collect_draw, key, "prior")
    groups = {"prior": options.dataset(latent_draws, options.site_dims(trace))}
    prior_predictive: dict[str, DataArray] = {}
    observed_data: dict[str, DataArray] = {}
    for name, axes in axes_by_site.items():
        site = axes.site
        variable = arviz_name(name)
        is_scored = _is_scored(axes, series_draws[name].values)
        draws = refuse_failures(
            "prior draws", name, *series_draws[name], counts=site.by_entry(is_scored)
        )
        observed = np.broadcast_to(site.value, draws.shape[2:])
        prior_predictive[variable] = select_steps(variable, axes, is_scored, draws, has_draws=True)
        observed_data[variable] = select_steps(variable, axes, is_scored, observed, has_draws=False)
    for group, arrays in [("prior_predictive", prior_predictive), ("observed_data", observed_data)]:
        arrays = {name: with_all_dims_labelled(array, options) for name, array in arrays.items()}
        groups[group] = with_arrays(None, arrays, groups["prior"].attrs)
    return with_id_columns(groups, axes_by_site.values())


def _belongs_in_prior(site: Site) -> bool:
    return site["type"] == "deterministic" or (is_latent(site) and role_of(site) is not Role.GAPS)


def _is_scored(axes: SiteAxes, draws: np.ndarray) -> np.ndarray:
    """Returns the site's mask of scored steps, broadcast to the series and steps of `draws`."""
    shape = draws.shape[2 : draws.ndim - len(axes.site.layout.step_shape)]
    return np.broadcast_to(axes.site.is_scored, shape)


class _ExpandToData(handlers.Messenger):
    """Expands the distribution of each observed series to the batch shape of its data."""

    def process_message(self, msg: Site) -> None:
        convert_data(msg)
        site = series_site(msg)
        if site is not None and site.is_observed:
            msg["fn"] = rewrap(msg["fn"], site.d.expand(site.shape[: -site.d.event_dim]))


def labelled_prior_predictions(axes: SiteAxes, user_draws: ArrayLike) -> DataArray:
    """Returns the draws of an observed series in `prior=`, at the steps of `observed_data`."""
    site = axes.site
    draws = np.asarray(user_draws)
    if draws.ndim != len(axes.dims) + 2:
        draws = draws[None]  # one chain
    is_scored = _is_scored(axes, draws)
    if draws.shape[1] > 1 and (draws == np.asarray(site.value))[:, :, is_scored].all():
        raise ValueError(
            f"`prior` holds copies of the data of '{site.name}', since the model observed them. "
            "Draw from `Predictive(numpyro.handlers.uncondition(model), ...)`."
        )
    return select_steps(arviz_name(site.name), axes, is_scored, draws, has_draws=True)
