"""Builds a `Posterior` by drawing from the guide that an `SVI` has fitted."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpyro import handlers
from numpyro.distributions import Delta, MultivariateNormal
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoGuide, AutoSemiDAIS
from numpyro.infer.svi import SVIRunResult

from .._numpyro.model_arguments import Arguments
from .._numpyro.sites import Site, Trace, is_latent, is_observed, trace_model, values_of
from .._util.compiling import quick_jit
from .posterior import Posterior
from .replay import FIXED_BOUNDS_ADVICE, WholePlates, moving_bounds


def posterior_of_svi(
    key: PRNGKeyArray,
    svi: SVI,
    svi_result: SVIRunResult | None = None,
    model_args: tuple[Any, ...] = (),
    model_kwargs: dict[str, Any] | None = None,
    num_samples: int = 1000,
) -> Posterior:
    """Returns a posterior with one chain of `num_samples` draws from the fitted guide."""
    if svi_result is None:
        raise TypeError("For an `SVI`, pass what `svi.run` returned as `svi_result=`.")
    fixed_values = trained_values(svi_result)
    laplace_key, guide_key, model_key = jax.random.split(key, 3)
    arguments = Arguments(tuple(model_args), svi.static_kwargs | (model_kwargs or {}))
    guide_trace = trace_model(svi.guide, arguments, fixed_values, jax.random.key(0))
    _refuse_unsupported_guide(svi, guide_trace)
    posterior = Posterior(WholePlates(svi.model), arguments, {}, (1, num_samples), fixed_values)
    # A `Posterior` whose model is the guide runs the guide once for each draw.
    guide = replace(posterior, model=WholePlates(svi.guide))
    if modes := values_of(guide_trace, _is_laplace_mode):
        guide = replace(guide, draws=_laplace_draws(laplace_key, posterior, guide, modes))
    posterior = replace(posterior, draws=latent_draws(guide_key, guide))
    if isinstance(svi.guide, AutoGuide):
        first_values = fixed_values | posterior.first_draw
        if names := moving_bounds(lambda values: posterior.trace(values, key), first_values):
            raise NotImplementedError(
                f"The bounds of {names} depend on other sites, but {type(svi.guide).__name__} "
                f"keeps the bounds that it saw first. {FIXED_BOUNDS_ADVICE}"
            )
    posterior.require_draws(_log_likelihoods)
    return replace(posterior, draws=posterior.map(lambda trace, _: _unknowns(trace), model_key))


def trained_values(svi_result: SVIRunResult) -> dict[str, PyTree]:
    """Returns the value of each `param` and `mutable` site, in the model and in the guide."""
    return svi_result.params | (svi_result.state.mutable_state or {})


def latent_draws(key: PRNGKeyArray, guide: Posterior) -> dict[str, Array]:
    """Runs the guide once for each draw, and returns the values of its latent sites."""
    return guide.map(lambda trace, _: values_of(trace, is_latent), key)


def _log_likelihoods(trace: Trace) -> list[Array]:
    return [site["fn"].log_prob(site["value"]) for site in trace.values() if is_observed(site)]


def _is_laplace_mode(site: Site) -> bool:
    """Returns True for the auxiliary point mass that `AutoLaplaceApproximation` trains."""
    return is_latent(site) and "is_auxiliary" in site["infer"] and isinstance(site["fn"], Delta)


def _unknowns(trace: Trace) -> dict[str, Array]:
    """Returns the latent and deterministic values, or failing those, each array `param`."""
    if values := values_of(trace, lambda site: is_latent(site) or site["type"] == "deterministic"):
        return values
    return values_of(
        trace, lambda site: site["type"] == "param" and isinstance(site["value"], jax.Array)
    )


def _is_subsampled_plate(site: Site) -> bool:
    return site["type"] == "plate" and len(site["value"]) < site["args"][0]


def _refuse_unsupported_guide(svi: SVI, guide_trace: Trace) -> None:
    names = [
        name for name, site in guide_trace.items() if is_latent(site) and not site["fn"].has_rsample
    ]
    if names and not svi.loss.can_infer_discrete:
        raise ValueError(
            f"The guide's draws of {names} are not reparameterised, so {type(svi.loss).__name__} "
            "followed a wrong gradient. Fit again with `TraceGraph_ELBO`, or with another guide."
        )
    if getattr(svi.loss, "multi_sample_guide", False):
        raise NotImplementedError(
            "A `multi_sample_guide` gives several draws at once. Use `num_particles` in its place."
        )
    plates = values_of(guide_trace, _is_subsampled_plate)
    if plates and isinstance(svi.guide, AutoSemiDAIS):
        raise NotImplementedError(
            f"AutoSemiDAIS draws only a subsample of {list(plates)}. Fit again without "
            "`subsample_size`, or with `AutoNormal`."
        )


def _laplace_draws(
    key: PRNGKeyArray, posterior: Posterior, guide: Posterior, modes: dict[str, Array]
) -> dict[str, Array]:
    """Draws from the normal approximation round `modes`.

    The Hessian uses all the data, and is averaged over the draws of any other guides. NumPyro's
    Hessian would use one subsample, and in an `AutoGuideList` the priors of the other sites.
    """
    mode, unravel = ravel_pytree(modes)
    loss_key, draw_key = jax.random.split(key)
    latent_sites = [site for site in guide.first_trace().values() if is_latent(site)]
    is_point_mass = all(isinstance(site["fn"], Delta) for site in latent_sites)
    elbo = Trace_ELBO(1 if is_point_mass else 256, vectorize_particles=False)

    def loss(z: Array) -> Array:
        trained_model = handlers.substitute(posterior.model, posterior.fixed)
        trained_guide = handlers.substitute(guide.model, posterior.fixed)
        args, kwargs = posterior.arguments
        return elbo.loss(loss_key, unravel(z), trained_model, trained_guide, *args, **kwargs)

    precision = quick_jit(jax.hessian(loss))(mode)
    normal = MultivariateNormal(mode, precision_matrix=precision, validate_args=False)
    if not np.isfinite(normal.scale_tril).all():
        raise ValueError(
            "AutoLaplaceApproximation did not end at a mode: the Hessian there is not positive "
            f"definite (its diagonal is {jnp.diag(precision)}). Run more steps, or use "
            "`AutoMultivariateNormal`."
        )
    return jax.vmap(jax.vmap(unravel))(normal.sample(draw_key, guide.sample_shape))
