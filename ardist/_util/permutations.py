"""Rearranges an order so that some positions are generated first."""

from __future__ import annotations

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


def moved_first(
    is_chosen: Bool[Array, "*batch positions"], order: Int[Array, "*batch positions"] | None
) -> Int[Array, "*batch positions"]:
    """Returns `order` with the chosen positions moved to the front, by a stable sort.

    An `order` of None stands for the default order, from the first position to the last.
    """
    if order is None:
        return jnp.argsort(~is_chosen, stable=True)
    is_chosen, order = jnp.broadcast_arrays(is_chosen, order)
    steps = moved_first(jnp.take_along_axis(is_chosen, order, -1), None)
    return jnp.take_along_axis(order, steps, -1)
