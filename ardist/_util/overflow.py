"""Keeps an overflow out of the gradient, when the result does not use what overflowed."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, PyTree

from .arrays import is_float


def with_finite_gradients(fn: Callable[[], PyTree]) -> PyTree:
    """`fn()`, differentiable in all that it closes over.

    A recursion may overflow in rows that are then masked out. Reverse mode multiplies their zero
    cotangents by the infinite derivatives that it stored for them, and gets NaN. So the stored
    derivatives are made finite. That needs nothing from `fn`, and so serves any network.
    """
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)()

    def evaluate(inputs: list[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, inputs)

    def with_tangents(primals: tuple[list], tangents: tuple[list]) -> tuple[list, list]:
        moving = {i: t for i, t in enumerate(tangents[0]) if type(t) is not SymbolicZero}

        def of_moved(moved: dict[int, Array]) -> list[Array]:
            return evaluate([moved.get(i, x) for i, x in enumerate(primals[0])])

        # A second derivative differentiates the derivatives, which overflow in the same rows.
        at = {i: primals[0][i] for i in moving}
        results, linear = with_finite_gradients(lambda: jax.linearize(of_moved, at))
        return results, jax.tree.map(_finite, linear)(moving)

    guarded = jax.custom_jvp(evaluate)
    guarded.defjvp(with_tangents, symbolic_zeros=True)
    return jax.tree.unflatten(jax.tree.structure(shapes), guarded(list(traced.consts)))


def _finite(derivative: Array) -> Array:
    """Replaces values that overflow, or whose derivative could, by 1: they may be divisors."""
    if not is_float(derivative := jnp.asarray(derivative)):
        return derivative
    return jnp.where(
        jnp.abs(derivative) < float(jnp.finfo(derivative.dtype).max) ** 0.85, derivative, 1
    )
