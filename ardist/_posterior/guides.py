"""The posterior that a fitted guide stands for."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray
from numpyro import handlers
from numpyro.distributions import Delta, MultivariateNormal
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoGuide, AutoSemiDAIS

from .._numpyro.sites import Site, Trace, is_latent, is_observed
from .._util.compiling import quick_jit
from .posterior import FIXED_BOUNDS, Posterior, WholePlates, moving_bounds, values_of


def posterior_of_svi(
    key: PRNGKeyArray,
    svi: SVI,
    svi_result: Any,
    model_args: tuple[Any, ...] = (),
    model_kwargs: dict[str, Any] | None = None,
    num_samples: int = 1000,
) -> Posterior:
    params, (normal_key, guide_key, model_key) = svi_result.params, jax.random.split(key, 3)
    args, kwargs = tuple(model_args), svi.static_kwargs | (model_kwargs or {})

    def fitted(fn: Any, params: dict[str, Any]) -> Posterior:
        return Posterior(
            WholePlates(handlers.substitute(fn, params)), args, kwargs, {}, (1, num_samples)
        )

    seeded = handlers.seed(handlers.substitute(svi.guide, params), 0)
    _refuse_unsupported_guide(svi, trace := handlers.trace(seeded).get_trace(*args, **kwargs))
    model, guide = fitted(svi.model, params), fitted(svi.guide, params)
    if modes := values_of(trace, _is_mode):
        guide = replace(guide, draws=_laplace_draws(normal_key, model, guide, modes))
    model = replace(model, draws=guide.map(lambda at, _: values_of(at, is_latent), guide_key))
    if isinstance(svi.guide, AutoGuide) and (
        names := moving_bounds(
            lambda given: fitted(svi.model, given[0]).trace(given[1], key),
            (params, model.first_draw),
        )
    ):
        raise NotImplementedError(
            f"The bounds of {names} depend on other sites, but {type(svi.guide).__name__} keeps "
            f"the first ones. {FIXED_BOUNDS}"
        )
    model.require_draws(
        lambda at: [s["fn"].log_prob(s["value"]) for s in at.values() if is_observed(s)]
    )
    return replace(model, draws=model.map(lambda at, _: _unknowns(at), model_key))


def guide_draws(
    key: PRNGKeyArray, svi: SVI, params: dict[str, Any], like: Posterior
) -> dict[str, Array]:
    """The guide's latent sites and the parameters, with the arguments and size of `like`."""
    guide = replace(like, model=WholePlates(handlers.substitute(svi.guide, params)), draws={})
    own = {name: x for name, x in params.items() if isinstance(x, jax.Array)}
    return guide.map(lambda at, _: own | values_of(at, is_latent), key)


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
        return elbo.loss(
            loss_key, unravel(z), model.model, guide.model, *model.args, **model.kwargs
        )

    precision = quick_jit(jax.hessian(loss))(mode)
    normal = MultivariateNormal(mode, precision_matrix=precision, validate_args=False)
    if not np.isfinite(normal.scale_tril).all():
        raise ValueError(
            "AutoLaplaceApproximation did not end at a mode: the Hessian there is not positive "
            f"definite (its diagonal is {jnp.diag(precision)}). Run more steps, or use "
            "`AutoMultivariateNormal`."
        )
    return jax.vmap(jax.vmap(unravel))(normal.sample(key, guide.sample_shape))
