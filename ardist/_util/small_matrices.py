"""Linear algebra for the few variables of a vector step.

On a CPU, a library call for a matrix of a few rows costs several times its arithmetic. So for small
matrices these functions write out the rows, which XLA can fuse with the operations round them.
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
    """Returns `matrix @ series`."""
    if len(matrix) > _FEW_ROWS:
        return matmul(matrix, series)
    return jnp.stack([matmul(row, series) for row in jnp.unstack(matrix)])


def lower_inverse(factor: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """Returns the inverse of a lower triangular matrix."""
    identity = jnp.eye(len(factor), dtype=factor.dtype)
    if len(factor) > _FEW_ROWS:
        return solve_triangular(factor, identity, lower=True)
    # The derivative of a quotient squares the divisor, which might overflow in the data's units. So
    # each row is scaled to a diagonal of 1 before the forward substitution.
    scales = lax.stop_gradient(factor.diagonal())
    inverse_rows: list[Array] = []
    for i, row in enumerate(jnp.unstack(factor / scales[:, None])):
        entries = jnp.unstack(row)
        earlier_terms = sum(entry * earlier for entry, earlier in zip(entries, inverse_rows))
        inverse_rows.append((identity[i] - earlier_terms) / entries[i])
    return jnp.stack(inverse_rows) / scales
