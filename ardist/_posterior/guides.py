"""The posterior that a fitted guide stands for."""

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

from .._numpyro.model_arguments import Arguments
from .._numpyro.sites import Site, Trace, is_latent, is_observed, traced, values_of
from .._util.compiling import quick_jit
from .posterior import Posterior
from .replay import FIXED_BOUNDS, WholePlates, moving_bounds


def posterior_of_svi(
    key: PRNGKeyArray,
    svi: SVI,
    svi_result: Any = None,
    model_args: tuple[Any, ...] = (),
    model_kwargs: dict[str, Any] | None = None,
    num_samples: int = 1000,
) -> Posterior:
    if svi_result is None:
        raise TypeError("For an `SVI`, pass what `svi.run` returned as `svi_result=`.")
    fixed, (normal_key, guide_key, model_key) = trained_values(svi_result), jax.random.split(key, 3)
    arguments = Arguments(tuple(model_args), svi.static_kwargs | (model_kwargs or {}))
    _refuse_unsupported_guide(svi, trace := traced(svi.guide, arguments, fixed, jax.random.key(0)))
    model = Posterior(WholePlates(svi.model), arguments, {}, (1, num_samples), fixed)
    guide = replace(model, model=WholePlates(svi.guide))
    if modes := values_of(trace, _is_mode):
        guide = replace(guide, draws=_laplace_draws(normal_key, model, guide, modes))
    model = replace(model, draws=latent_draws(guide_key, guide))
    if isinstance(svi.guide, AutoGuide) and (
        names := moving_bounds(lambda values: model.trace(values, key), fixed | model.first_draw)
    ):
        raise NotImplementedError(
            f"The bounds of {names} depend on other sites, but {type(svi.guide).__name__} keeps "
            f"the first ones. {FIXED_BOUNDS}"
        )
    model.require_draws(
        lambda at: [s["fn"].log_prob(s["value"]) for s in at.values() if is_observed(s)]
    )
    return replace(model, draws=model.map(lambda at, _: _unknowns(at), model_key))


def trained_values(svi_result: Any) -> dict[str, PyTree]:
    """Each `param` and each `mutable` state, of the model and of the guide."""
    return svi_result.params | (svi_result.state.mutable_state or {})


def latent_draws(key: PRNGKeyArray, guide: Posterior) -> dict[str, Array]:
    return guide.map(lambda at, _: values_of(at, is_latent), key)


def _is_mode(site: Site) -> bool:
    """`AutoLaplaceApproximation` is trained as a point mass, at an auxiliary site."""
    return is_latent(site) and "is_auxiliary" in site["infer"] and isinstance(site["fn"], Delta)


def _unknowns(trace: Trace) -> dict[str, Array]:
    """The latent and deterministic sites, or else the parameters that are single arrays."""
    return values_of(trace, lambda s: is_latent(s) or s["type"] == "deterministic") or values_of(
        trace, lambda s: s["type"] == "param" and isinstance(s["value"], jax.Array)
    )


def _refuse_unsupported_guide(svi: SVI, guide: Trace) -> None:
    names = [name for name, s in guide.items() if is_latent(s) and not s["fn"].has_rsample]
    if names and not svi.loss.can_infer_discrete:
        raise ValueError(
            f"The guide's draws of {names} are not reparameterised, so {type(svi.loss).__name__} "
            "followed a wrong gradient. Fit again with `TraceGraph_ELBO`, or with another guide."
        )
    if getattr(svi.loss, "multi_sample_guide", False):
        raise NotImplementedError(
            "A `multi_sample_guide` gives several draws at once. Use `num_particles` in its place."
        )
    plates = values_of(guide, lambda s: s["type"] == "plate" and len(s["value"]) < s["args"][0])
    if plates and isinstance(svi.guide, AutoSemiDAIS):
        raise NotImplementedError(
            f"AutoSemiDAIS draws only a subsample of {list(plates)}. Fit again without "
            "`subsample_size`, or with `AutoNormal`."
        )


def _laplace_draws(
    key: PRNGKeyArray, model: Posterior, guide: Posterior, modes: dict[str, Array]
) -> dict[str, Array]:
    """The curvature is that of all the data, averaged over the draws of any other guides.

    NumPyro's own would take one subsample, and in an `AutoGuideList` the other sites' priors.
    """
    (mode, unravel), (loss_key, key) = ravel_pytree(modes), jax.random.split(key)
    is_alone = all(isinstance(s["fn"], Delta) for s in guide.first_trace().values() if is_latent(s))
    elbo = Trace_ELBO(1 if is_alone else 256, vectorize_particles=False)

    def loss(z: Array) -> Array:
        trained = (handlers.substitute(part.model, model.fixed) for part in (model, guide))
        args, kwargs = model.arguments
        return elbo.loss(loss_key, unravel(z), *trained, *args, **kwargs)

    precision = quick_jit(jax.hessian(loss))(mode)
    normal = MultivariateNormal(mode, precision_matrix=precision, validate_args=False)
    if not np.isfinite(normal.scale_tril).all():
        raise ValueError(
            "AutoLaplaceApproximation did not end at a mode: the Hessian there is not positive "
            f"definite (its diagonal is {jnp.diag(precision)}). Run more steps, or use "
            "`AutoMultivariateNormal`."
        )
    return jax.vmap(jax.vmap(unravel))(normal.sample(key, guide.sample_shape))
