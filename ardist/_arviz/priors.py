"""Prior predictive checks, with the labels of the data."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import PRNGKeyArray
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
from .coordinates import Axes, at_steps, with_id_columns, with_labels_of
from .groups import Options, label, labelled, merged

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
    if predictive.posterior_samples or predictive.guide is not None:
        raise ValueError("A `Predictive` stands for the prior here, so give it only `num_samples`.")
    # The gaps are drawn with the rest of their series, and need no draws of their own.
    model = WholePlates(handlers.substitute(predictive.model, substitute_fn=guessed_gaps))
    arguments, shape = Arguments(tuple(model_args), model_kwargs or {}), (1, predictive.num_samples)
    prior = Posterior(model, arguments, {}, shape, predictive.params, shows_progress=progress)
    trace = prior.first_trace()
    axes = {name: Axes.of(site, options) for name, site in observed_series(trace).items()}
    options = with_labels_of(axes.values(), options)

    def at_draw(at: Trace, _: PRNGKeyArray) -> tuple[dict[str, Any], dict[str, Draws]]:
        latent = {name: at[name]["value"] for name, site in trace.items() if _is_unknown(site)}
        sites = [site for name, site in series_sites(at).items() if name in axes]
        return latent, {
            site.name: Draws(site.as_recorded(site.value), failed_entries(site.d, site.value))
            for site in sites
        }

    # The data give each site its shape, so they are read before they are taken away.
    unconditioned = replace(prior, model=handlers.uncondition(_WithShapes(model)))
    latent, draws = unconditioned.map(at_draw, key, "prior")
    groups = {"prior": options.dataset(latent, options.site_dims(trace))}
    predictive_draws, data = dict[str, "DataArray"](), dict[str, "DataArray"]()
    for name, site_axes in axes.items():
        site, title = site_axes.site, label(name)
        is_scored = _is_scored(site_axes, draws[name].values)
        values = refuse_failures("prior draws", name, *draws[name], counts=site.by_entry(is_scored))
        observed = np.broadcast_to(site.value, values.shape[2:])
        predictive_draws[title] = at_steps(title, site_axes, is_scored, values, True)
        data[title] = at_steps(title, site_axes, is_scored, observed, False)
    for group, arrays in {"prior_predictive": predictive_draws, "observed_data": data}.items():
        arrays = {name: labelled(array, options) for name, array in arrays.items()}
        groups[group] = merged(None, arrays, groups["prior"].attrs)
    return with_id_columns(groups, axes.values())


def _is_unknown(site: Site) -> bool:
    return site["type"] == "deterministic" or (is_latent(site) and role_of(site) is not Role.GAPS)


def _is_scored(axes: Axes, draws: np.ndarray) -> np.ndarray:
    shape = draws.shape[2 : draws.ndim - len(axes.site.layout.step_shape)]
    return np.broadcast_to(axes.site.is_scored, shape)


class _WithShapes(handlers.Messenger):
    def process_message(self, msg: Site) -> None:
        convert_data(msg)
        if (site := series_site(msg)) is not None and site.is_observed:
            msg["fn"] = rewrap(msg["fn"], site.d.expand(site.shape[: -site.d.event_dim]))


def prior_predictions(axes: Axes, draws: Any) -> DataArray:
    """The user's own draws of an observed series, as the steps of `observed_data`."""
    draws, site = np.asarray(draws), axes.site
    draws = draws if draws.ndim == len(axes.dims) + 2 else draws[None]
    is_scored = _is_scored(axes, draws)
    if draws.shape[1] > 1 and (draws == np.asarray(site.value))[:, :, is_scored].all():
        raise ValueError(
            f"`prior` holds copies of the data of '{site.name}', since the model observed them. "
            "Draw from `Predictive(numpyro.handlers.uncondition(model), ...)`."
        )
    return at_steps(label(site.name), axes, is_scored, draws, has_draws=True)
