"""Posteriors that need no sampler. `to_arviz`, `backtest` and `lfo` take them in place of a fit."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.infer.util import log_density

from ardist._numpyro.latent_gaps import guessed_gaps
from ardist._numpyro.model_arguments import Arguments
from ardist._numpyro.sites import is_latent, trace_model, values_of
from ardist._posterior.posterior import Fit, Posterior
from ardist._util.compiling import quick_jit


def _latent_values(model, arguments):
    model = handlers.substitute(model, substitute_fn=guessed_gaps)
    return values_of(trace_model(model, arguments, {}, jax.random.key(0)), is_latent)


def _normal_posterior(posterior):
    """Its mean and the precision, which are exact if the log density is quadratic."""
    model, arguments = posterior.model, posterior.fitted_arguments
    model = model if posterior.origin is None else posterior.origin.scoring(model)
    shapes = jax.eval_shape(lambda: _latent_values(model, arguments))
    zero, unravel = ravel_pytree({name: jnp.zeros(x.shape) for name, x in shapes.items()})
    gradient = jax.grad(lambda z: -log_density(model, *arguments, unravel(z))[0])
    # The gradient is linear, so its differences are the Hessian.
    gradients = jax.lax.map(gradient, jnp.vstack([zero, jnp.eye(len(zero))]))
    return gradients[0], gradients[1:] - gradients[0], unravel(jnp.arange(len(zero), dtype=float))


def _exact_fit(normal_posterior, count, key, posterior):
    gradient, precision, places = jax.device_get(normal_posterior(posterior))
    cov = np.linalg.inv(np.asarray(precision + precision.T, float) / 2)
    noise = np.random.default_rng(np.asarray(jax.random.key_data(key))).normal(
        size=(count, len(cov))
    )
    noise -= noise.mean(0)
    if count > len(cov):  # So the draws have exactly the posterior's mean and covariance.
        noise = noise @ np.linalg.inv(np.linalg.cholesky(noise.T @ noise / count)).T
    draws = (noise @ np.linalg.cholesky(cov).T - cov @ gradient).astype(gradient.dtype)
    return Fit({name: draws[None, :, at.astype(int)] for name, at in places.items()}, {})


def exact(model, *args, draws=4000, **kwargs):
    """For a model that is jointly normal in its latent values. Its refits are exact too."""
    refit = partial(_exact_fit, quick_jit(_normal_posterior), draws)
    unfitted = Posterior(model, Arguments(args, kwargs), {}, (1, draws), refit=refit)
    return replace(unfitted, draws=refit(jax.random.key(0), unfitted).draws)


def at_point(model, *args, draws=2, values=None, **kwargs):
    """All its draws, and those of its refits, are all but at `values` or at one prior draw."""
    arguments, rng = Arguments(args, kwargs), np.random.default_rng(0)
    point = _latent_values(handlers.substitute(model, values or {}), arguments)
    near = {
        name: (np.asarray(x) + 1e-4 * rng.random((1, draws, *np.shape(x)))).astype(np.float32)
        for name, x in point.items()
    }
    return Posterior(model, arguments, near, (1, draws), refit=lambda key, _: Fit(near, {}))


def with_deterministic_sites(posterior):
    """An `MCMC` keeps the draws of those too."""

    def at_draw(trace, key):
        return values_of(trace, lambda site: site["type"] == "deterministic")

    return replace(posterior, draws=posterior.draws | posterior.map(at_draw, jax.random.key(0)))
