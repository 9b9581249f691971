"""Wraps every private name of JAX and NumPyro that ardist uses.

No other module may read one. If a library changes such a name, `tests/util/test_compat.py` fails.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax._src.core import trace_state_clean
from jax.interpreters.partial_eval import dce_jaxpr
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree
from numpyro import primitives
from numpyro.distributions import Distribution, MaskedDistribution, biject_to, constraints
from numpyro.distributions.constraints import Constraint
from numpyro.infer import HMCECS, MCMC
from numpyro.infer.mcmc import MCMCKernel

from .arrays import Shape


def trace_dependence(fn: Callable[..., PyTree], *args: PyTree) -> tuple[PyTree, PyTree]:
    """Traces `fn(*args)` to find which arguments its results depend on.

    Returns:
        The shapes of the results, and a tree like `args` that is True at each leaf that is used.
    """
    closed_jaxpr, result_shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    _, is_input_used = dce_jaxpr(closed_jaxpr.jaxpr, [True] * len(closed_jaxpr.jaxpr.outvars))
    is_leaf_used = is_input_used[-len(jax.tree.leaves(args)) :]
    return result_shapes, jax.tree.unflatten(jax.tree.structure(args), is_leaf_used)


def depends_on(fn: Callable[[PyTree], PyTree], argument: PyTree) -> bool:
    """Returns True if the results of `fn(argument)` depend on any leaf of `argument`."""
    return any(jax.tree.leaves(trace_dependence(fn, argument)[1]))


def is_eager() -> bool:
    """Returns True if the caller is not being traced by `jit`, `scan`, `vmap` or `grad`."""
    return trace_state_clean()


def varying_axes(array: ArrayLike) -> frozenset[Hashable]:
    """Returns the mesh axes along which `array` may differ between devices, under `shard_map`."""
    array_type = jax.typeof(array)
    if hasattr(array_type, "mat"):
        return array_type.mat.varying
    return array_type.vma  # This is the name in JAX 0.8.


def has_unconstrained_form(constraint: Constraint) -> bool:
    """Returns True if NumPyro's `biject_to` has a transform for `constraint`."""
    return type(constraint) in biject_to._registry


def mask_of(distribution: MaskedDistribution) -> Array | bool:
    return distribution._mask


def set_batch_shape(distribution: Distribution, shape: Shape) -> None:
    distribution._batch_shape = shape


def has_run(mcmc: MCMC) -> bool:
    return mcmc._states is not None


def model_arguments(mcmc: MCMC) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the positional and the keyword arguments that `mcmc.run` passed to the model."""
    return mcmc._args, mcmc._kwargs


def max_tree_depth(kernel: MCMCKernel) -> int | None:
    """Returns NUTS's limit on the tree depth after warm-up, or None if the kernel has none."""
    depth = getattr(kernel, "_max_tree_depth", None)
    return depth[-1] if isinstance(depth, tuple) else depth


def has_proxy(kernel: HMCECS) -> bool:
    return kernel._proxy is not None


def with_model(kernel: MCMCKernel, model: Callable[..., object]) -> MCMCKernel:
    """Returns a copy of `kernel` that samples `model`, for kernels that lack `wrap_model`."""
    kernel = copy.copy(kernel)
    kernel._model = model
    kernel._sample_fn = kernel._postprocess_fn = None  # These were built for the old model.
    return kernel


def active_handlers() -> list[primitives.Messenger]:
    """Returns NumPyro's stack of effect handlers, outermost first. The list is not a copy."""
    return primitives._PYRO_STACK


class _MovingSupport(constraints.independent, constraints.greater_than):  # type: ignore[misc, valid-type]
    """A support whose bounds may depend on latent values.

    NumPyro's kernels constrain every draw with the bounds from their first run of the model,
    unless some site's support is a `greater_than` or an `interval` with an array as its bound. So
    this class behaves as `independent`, and inherits from `greater_than` only to pass that test.
    """

    lower_bound = None

    def __init__(self, base: Constraint, ndim: int) -> None:
        self.__dict__.update(vars(constraints.independent(base, ndim)))


biject_to.register(
    _MovingSupport,
    lambda support: biject_to(
        constraints.independent(support.base_constraint, support.reinterpreted_batch_ndims)
    ),
)


def has_array_bounds(support: Constraint) -> bool:
    """Returns True if `support` holds a JAX array, which may have come from a latent value."""
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(support))


def independent_support(base: Constraint, ndim: int, may_move: bool) -> Constraint:
    """Returns `constraints.independent(base, ndim)`.

    With `may_move`, the result also tells NumPyro's kernels that its bounds may depend on latent
    values.
    """
    if may_move:
        return _MovingSupport(base, ndim)
    return constraints.independent(base, ndim)


def is_known_to_move(support: Constraint) -> bool:
    """Returns True if `support` makes NumPyro recompute every site's bounds at each draw."""
    if not isinstance(support, constraints.greater_than | constraints.interval):
        return False
    return not all(isinstance(bound, int | float) for bound in jax.tree.leaves(support))
