"""Every private name of another library that ardist reads. A test fails if one of them changes."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import jax
from jax._src.core import trace_state_clean
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, PyTree
from numpyro import primitives
from numpyro.distributions import Distribution, MaskedDistribution, biject_to, constraints
from numpyro.distributions.constraints import Constraint
from numpyro.infer import HMCECS, MCMC

from .arrays import Shape


def trace_dependence(fn: Callable[..., PyTree], *args: PyTree) -> tuple[PyTree, PyTree]:
    """The shapes of the results, and for each argument whether they depend on it."""
    traced, results = jax.make_jaxpr(fn, return_shape=True)(*args)
    _, used = dce_jaxpr(traced.jaxpr, [True] * len(traced.jaxpr.outvars))
    return results, jax.tree.unflatten(
        jax.tree.structure(args), used[-len(jax.tree.leaves(args)) :]
    )


def depends_on(fn: Callable[[PyTree], PyTree], argument: PyTree) -> bool:
    """Whether the results depend on any leaf of the argument."""
    return any(jax.tree.leaves(trace_dependence(fn, argument)[1]))


def is_eager() -> bool:
    """Whether this code runs at once: not under `jit`, `scan`, `vmap` or `grad`."""
    return trace_state_clean()


def varying_axes(array: Any) -> frozenset[Any]:
    """Under `shard_map`, the mesh axes over which it may differ. JAX 0.8 calls them `vma`."""
    kind = jax.typeof(array)
    return kind.mat.varying if hasattr(kind, "mat") else kind.vma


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


def max_tree_depth(kernel: Any) -> int | None:
    """NUTS's limit while it samples, which may differ from the one in warm-up."""
    depth = getattr(kernel, "_max_tree_depth", None)
    return depth[-1] if isinstance(depth, tuple) else depth


def has_proxy(kernel: HMCECS) -> bool:
    return kernel._proxy is not None


def with_model(kernel: Any, model: Callable[..., Any]) -> Any:
    """A fresh copy of one of NumPyro's kernels that lack `wrap_model`."""
    kernel = copy.copy(kernel)
    kernel._model, kernel._sample_fn, kernel._postprocess_fn = model, None, None
    return kernel


def active_handlers() -> list[primitives.Messenger]:
    """NumPyro's own list, outermost first."""
    return primitives._PYRO_STACK


class _MovingSupport(constraints.independent, constraints.greater_than):  # type: ignore[misc, valid-type]
    """A support whose bounds may depend on latent values.

    NumPyro maps every draw through the first bounds that it met, unless a site's support is a
    `greater_than` or an `interval` with an array as its bound. So this class inherits from one.
    """

    lower_bound = None

    def __init__(self, base: Constraint, ndim: int) -> None:
        self.__dict__.update(vars(constraints.independent(base, ndim)))


biject_to.register(
    _MovingSupport,
    lambda s: biject_to(constraints.independent(s.base_constraint, s.reinterpreted_batch_ndims)),
)


def has_array_bounds(support: Constraint) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(support))


def independent_support(base: Constraint, ndim: int, may_move: bool) -> Constraint:
    """`may_move` tells NumPyro's kernels that the bounds may depend on latent values."""
    return (_MovingSupport if may_move else constraints.independent)(base, ndim)


def is_known_to_move(support: Constraint) -> bool:
    """Whether it makes NumPyro's kernels find every site's bounds again at each draw."""
    is_bounded = isinstance(support, constraints.greater_than | constraints.interval)
    return is_bounded and not all(isinstance(b, int | float) for b in jax.tree.leaves(support))
