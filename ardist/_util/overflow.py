"""Keeps an overflow out of the gradient, when the result does not use what overflowed."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, PyTree

from .arrays import is_float


def with_finite_gradients(fn: Callable[[], PyTree]) -> PyTree:
    """Returns `fn()`, which is differentiable in everything that `fn` closes over.

    A recursion may overflow in rows that are then masked out. Reverse mode multiplies their zero
    cotangents by the infinite derivatives that it stored for them, and gets NaN. So this function
    makes the stored derivatives finite. That needs no help from `fn`, so it serves any network.
    """
    closed_jaxpr, result_shapes = jax.make_jaxpr(fn, return_shape=True)()

    def evaluate(inputs: list[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(closed_jaxpr.jaxpr, inputs)

    def finite_jvp(primals: tuple[list], tangents: tuple[list]) -> tuple[list, list]:
        inputs = primals[0]
        # An input is active if it has a tangent. The active ones are keyed by their positions.
        active_tangents = {i: t for i, t in enumerate(tangents[0]) if type(t) is not SymbolicZero}
        active_inputs = {i: inputs[i] for i in active_tangents}

        def evaluate_active(active_inputs: dict[int, Array]) -> list[Array]:
            return evaluate([active_inputs.get(i, x) for i, x in enumerate(inputs)])

        # A second derivative differentiates the derivatives, which overflow in the same rows.
        results, linear_fn = with_finite_gradients(
            lambda: jax.linearize(evaluate_active, active_inputs)
        )
        # `linear_fn` is a pytree whose leaves are the stored derivatives.
        return results, jax.tree.map(_without_overflow, linear_fn)(active_tangents)

    guarded_evaluate = jax.custom_jvp(evaluate)
    guarded_evaluate.defjvp(finite_jvp, symbolic_zeros=True)
    results = guarded_evaluate(list(closed_jaxpr.consts))
    return jax.tree.unflatten(jax.tree.structure(result_shapes), results)


def _without_overflow(derivative: Array) -> Array:
    """Replaces the entries that have overflowed, or are so large that their derivative could.

    They become 1 and not 0, because a stored value may be used as a divisor.
    """
    derivative = jnp.asarray(derivative)
    if not is_float(derivative):
        return derivative
    limit = float(jnp.finfo(derivative.dtype).max) ** 0.85
    return jnp.where(jnp.abs(derivative) < limit, derivative, 1)
