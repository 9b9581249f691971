"""Computes the stationary covariance of a linear recursion, by solving its Lyapunov equation."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._util import loops


def _sum_by_doubling(transition: Array, cov: Array) -> tuple[Array, Bool[Array, ""]]:
    """Returns `sum_k T^k @ cov @ (T^k)'` for the transition `T`, and whether the sum converged.

    Each pass squares the power of `T`, and so doubles the number of terms in the sum.
    """
    precision = jnp.finfo(cov.dtype)

    def should_continue(state: tuple[Array, Array, Array]) -> Array:
        power, _, passes = state
        return (jnp.abs(power).max() > precision.eps**2) & (passes < precision.nmant + 3)

    def double(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        power, total, passes = state
        return power @ power, total + power @ total @ power.T, passes + 1

    initial = transition, cov, jnp.zeros((), int)
    power, total, _ = loops.while_loop(should_continue, double, initial)
    return total, jnp.abs(power).max() <= precision.eps**2


def is_stable(transition: Float[Array, "S S"]) -> Bool[Array, ""]:
    """Returns True if the powers of `transition` decay to 0."""
    transition = lax.stop_gradient(transition)
    return _sum_by_doubling(transition, jnp.zeros_like(transition))[1]


def stationary_cov(transition: Float[Array, "S S"], cov: Float[Array, "S S"]) -> Array:
    """Solves `P = transition @ P @ transition.T + cov`, for a stable transition."""
    return jax.lax.custom_linear_solve(
        lambda total: total - transition @ total @ transition.T,
        cov,
        lambda _, b: _sum_by_doubling(transition, b)[0],
        lambda _, b: _sum_by_doubling(transition.T, b)[0],
    )
