"""The matrix product of one sampling step, shared between two CPU cores when that pays."""

from typing import Any

import jax
from jaxtyping import Array, Float

# With fewer weights or multiplications than these, waking a second core costs more than it saves.
_LEAST_WEIGHTS, _LEAST_WORK = 40_000, 350_000


@jax.custom_jvp
def step_product(
    h: Float[Array, "rows inputs"], weight: Float[Array, "inputs outputs"]
) -> Float[Array, "rows outputs"]:
    """`h @ weight`, where the rows of every enclosing `vmap` count towards its size."""
    return _in_halves(h, weight)


# `custom_vmap` has no reverse mode of its own.
step_product.defjvps(
    lambda tangent, _, h, weight: tangent @ weight, lambda tangent, _, h, weight: h @ tangent
)


@jax.custom_batching.custom_vmap
def _in_halves(h: Array, weight: Array) -> Array:
    rows, (inputs, outputs) = len(h), weight.shape
    if inputs % 2 or weight.size < _LEAST_WEIGHTS or rows * weight.size < _LEAST_WORK:
        return h @ weight
    # XLA gives each half a core. Not `.sum(0)`, with which the gain is lost.
    first, second = h.reshape(rows, 2, -1).swapaxes(0, 1) @ weight.reshape(2, -1, outputs)
    return first + second


@_in_halves.def_vmap
def _as_more_rows(size: int, is_batched: Any, h: Array, weight: Array) -> tuple[Array, bool]:
    if is_batched[1]:
        return h @ weight, True
    rows, (inputs, outputs) = h.shape[1], weight.shape
    return _in_halves(h.reshape(size * rows, inputs), weight).reshape(size, rows, outputs), True
