"""Prior predictive checks, with the labels of the data."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from numpyro import handlers
from numpyro.infer import Predictive

from .._numpyro.latent_gaps import Gaps
from .._numpyro.sites import (
    Site,
    Trace,
    as_recorded,
    convert_data,
    is_latent,
    is_observed,
    observed_series,
    rewrap,
    scored_steps,
    unwrap,
)
from .._posterior.invalid_draws import failed_draws, refuse_failures
from .._posterior.posterior import Posterior, WholePlates
from .coordinates import Axes, at_steps, with_labels_of
from .groups import Options, label, labelled, merged

if TYPE_CHECKING:
    from xarray import DataArray, Dataset


def _guess(site: Site) -> Any:
    """The gaps are drawn with the rest of their series, and need no draws of their own."""
    fn = site.get("fn")
    return fn.guess[fn.gaps] if isinstance(fn, Gaps) else None


def _is_unknown(site: Site) -> bool:
    is_own = is_latent(site) and not isinstance(site["fn"], Gaps)
    return is_own or site["type"] == "deterministic"


def _drawn(site: Site) -> tuple[Any, Any]:
    """The draw of a series as it would be recorded, and which of its entries failed."""
    d, value = unwrap(site["fn"])[0], site["value"]
    assert d is not None
    return as_recorded(site, value).astype(value.dtype), failed_draws(d, value)


def prior_groups(
    key: PRNGKeyArray,
    predictive: Predictive,
    options: Options,
    model_args: tuple[Any, ...] = (),
    model_kwargs: dict[str, Any] | None = None,
) -> dict[str, "Dataset"]:
    if predictive.posterior_samples or predictive.guide is not None:
        raise ValueError("A `Predictive` stands for the prior here, so give it only `num_samples`.")
    model = WholePlates(handlers.substitute(predictive.model, substitute_fn=_guess))
    arguments: tuple = tuple(model_args), model_kwargs or {}, {}, (1, predictive.num_samples)
    trace = Posterior(model, *arguments).first_trace()
    axes = {name: Axes.of(trace[name], options) for name in observed_series(trace)}
    options = with_labels_of(axes.values(), options)

    def at_draw(at: Trace, _: PRNGKeyArray) -> tuple[dict[str, Any], dict[str, Any]]:
        latent = {name: at[name]["value"] for name, site in trace.items() if _is_unknown(site)}
        return latent, {name: _drawn(at[name]) for name in axes}

    # The data give each site its shape, so they are read before they are taken away.
    unconditioned = handlers.uncondition(_WithShapes(model))
    latent, draws = jax.device_get(Posterior(unconditioned, *arguments).map(at_draw, key))
    groups = {"prior": options.dataset(latent, options.site_dims(trace))}
    found: dict[str, dict[str, DataArray]] = {"prior_predictive": {}, "observed_data": {}}
    for name, own in axes.items():
        step_axes = (..., *[None] * len(own.d.step_shape))
        shape = draws[name][0].shape[2 : 2 + len(own.dims) - len(own.d.step_shape)]
        scored = np.broadcast_to(scored_steps(trace[name]), shape)
        values = refuse_failures("prior draws", name, *draws[name], counts=scored[step_axes])
        data = np.broadcast_to(trace[name]["value"], values.shape[2:])
        for group, array, has_draws in zip(found.values(), (values, data), (True, False)):
            group[label(name)] = labelled(
                at_steps(label(name), own, scored, array, has_draws), options
            )
    return groups | {
        name: merged(None, arrays, groups["prior"].attrs) for name, arrays in found.items()
    }


class _WithShapes(handlers.Messenger):
    def process_message(self, msg: Site) -> None:
        convert_data(msg)
        if is_observed(msg) and (d := unwrap(msg["fn"])[0]) is not None:
            batch = np.broadcast_shapes(d.batch_shape, msg["value"].shape[: -d.event_dim])
            msg["fn"] = rewrap(msg["fn"], d.expand(batch))


def prior_predictions(site: Site, axes: Axes, draws: Any) -> "DataArray":
    """The user's own draws of an observed series, as the steps of `observed_data`."""
    draws, value = np.asarray(draws), np.asarray(site["value"])
    draws = draws if draws.ndim == len(axes.dims) + 2 else draws[None]
    keep = np.broadcast_to(scored_steps(site), draws.shape[2 : draws.ndim - len(axes.d.step_shape)])
    if draws.shape[1] > 1 and (draws == value)[:, :, keep].all():
        raise ValueError(
            f"`prior` holds copies of the data of '{site['name']}', since the model observed them. "
            "Draw from `Predictive(numpyro.handlers.uncondition(model), ...)`."
        )
    return at_steps(label(site["name"]), axes, keep, draws, has_draws=True)
