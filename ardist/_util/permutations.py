"""Rearranging an order."""

from __future__ import annotations

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


def moved_first(
    chosen: Bool[Array, "*batch positions"], order: Int[Array, "*batch positions"] | None
) -> Int[Array, "*batch positions"]:
    """`order`, with the `chosen` positions before the others and no other change."""
    if order is None:
        return jnp.argsort(~chosen, stable=True)
    chosen, order = jnp.broadcast_arrays(chosen, order)
    steps = moved_first(jnp.take_along_axis(chosen, order, -1), None)
    return jnp.take_along_axis(order, steps, -1)
