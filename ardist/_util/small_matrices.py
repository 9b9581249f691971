"""Linear algebra for the few variables of a vector step.

On a CPU, a library call for a matrix of a few rows costs several times its arithmetic. These forms
are compiled together with their neighbours.
"""

from __future__ import annotations

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from .arrays import matmul

_FEW_ROWS = 5


def times_series(
    matrix: Float[Array, "rows inputs"], series: Float[Array, "inputs steps"]
) -> Float[Array, "rows steps"]:
    """`matrix @ series`."""
    if len(matrix) > _FEW_ROWS:
        return matmul(matrix, series)
    return jnp.stack([matmul(row, series) for row in jnp.unstack(matrix)])


def lower_inverse(factor: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """The inverse of a lower triangular matrix."""
    identity = jnp.eye(len(factor), dtype=factor.dtype)
    if len(factor) > _FEW_ROWS:
        return solve_triangular(factor, identity, lower=True)
    # The derivative of a quotient squares the divisor, which might overflow in the data's units.
    units, inverse = lax.stop_gradient(factor.diagonal()), list[Array]()
    for i, row in enumerate(map(jnp.unstack, jnp.unstack(factor / units[:, None]))):
        known = sum(weight * earlier for weight, earlier in zip(row, inverse))
        inverse.append((identity[i] - known) / row[i])
    return jnp.stack(inverse) / units
