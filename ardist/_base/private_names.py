"""Every private name of another library that ardist reads. Each has a test that sees it move."""

from collections.abc import Callable
from typing import Any

import jax
from jax._src.core import trace_state_clean
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, PyTree
from numpyro.distributions import Distribution, MaskedDistribution, biject_to
from numpyro.distributions.constraints import Constraint
from numpyro.infer import MCMC

from .arrays import Shape


def trace_dependence(fn: Callable[..., PyTree], *args: PyTree) -> tuple[PyTree, PyTree]:
    """The shapes of the results, and for each argument whether they depend on it."""
    traced, results = jax.make_jaxpr(fn, return_shape=True)(*args)
    _, used = dce_jaxpr(traced.jaxpr, [True] * len(traced.jaxpr.outvars))
    return results, jax.tree.unflatten(
        jax.tree.structure(args), used[-len(jax.tree.leaves(args)) :]
    )


def is_eager() -> bool:
    """Whether this code runs at once: not under `jit`, `scan`, `vmap` or `grad`."""
    return trace_state_clean()


def has_unconstrained_form(constraint: Constraint) -> bool:
    return type(constraint) in biject_to._registry


def mask_of(distribution: MaskedDistribution) -> Array | bool:
    return distribution._mask


def set_batch_shape(distribution: Distribution, shape: Shape) -> None:
    distribution._batch_shape = shape


def has_run(mcmc: MCMC) -> bool:
    return mcmc._states is not None


def model_arguments(mcmc: MCMC) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What `mcmc.run` passed to the model."""
    return mcmc._args, mcmc._kwargs


def max_tree_depth(mcmc: MCMC) -> int | None:
    """NUTS's limit while it samples, which may differ from the one in warm-up."""
    depth = getattr(mcmc.sampler, "_max_tree_depth", None)
    return depth[-1] if isinstance(depth, tuple) else depth
