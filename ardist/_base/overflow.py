"""Keeps an overflow out of the gradient, when the result does not use what overflowed."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, PyTree

from .arrays import is_float


def despite_unused_overflow(fn: Callable[[], PyTree]) -> PyTree:
    """`fn()`, differentiable in all that it closes over.

    A recursion may overflow in rows that are then masked out. Reverse mode multiplies their zero
    cotangents by the infinite slopes that it stored for them, and gets NaN. So the stored slopes
    are made finite. That needs nothing from `fn`, and so serves any network.
    """
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)()

    def evaluate(inputs: list[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, inputs)

    def with_tangents(primals: tuple[list], tangents: tuple[list]) -> tuple[list, list]:
        moving = {i: t for i, t in enumerate(tangents[0]) if type(t) is not SymbolicZero}
        results, linear = jax.linearize(
            lambda moved: evaluate([moved.get(i, x) for i, x in enumerate(primals[0])]),
            {i: primals[0][i] for i in moving},
        )
        return results, jax.tree.map(_finite, linear)(moving)

    guarded = jax.custom_jvp(evaluate)
    guarded.defjvp(with_tangents, symbolic_zeros=True)
    return jax.tree.unflatten(jax.tree.structure(shapes), guarded(list(traced.consts)))


def _finite(slope: Array) -> Array:
    # NaN becomes 1 and not 0, since it may be a divisor.
    slope = jnp.asarray(slope)
    return jnp.nan_to_num(slope, nan=1) if is_float(slope) else slope
