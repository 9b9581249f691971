"""The stationary covariance of a linear recursion."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._util import loops


def _by_doubling(transition: Array, cov: Array) -> tuple[Array, Bool[Array, ""]]:
    """`sum_k T^k cov T'^k`, with twice the terms after each pass, and whether it converged."""
    precision = jnp.finfo(cov.dtype)

    def goes_on(state: tuple[Array, Array, Array]) -> Array:
        return (jnp.abs(state[0]).max() > precision.eps**2) & (state[2] < precision.nmant + 3)

    def double(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        power, total, passes = state
        return power @ power, total + power @ total @ power.T, passes + 1

    power, total, _ = loops.while_loop(goes_on, double, (transition, cov, jnp.zeros((), int)))
    return total, jnp.abs(power).max() <= precision.eps**2


def is_stable(transition: Float[Array, "S S"]) -> Bool[Array, ""]:
    transition = lax.stop_gradient(transition)
    return _by_doubling(transition, jnp.zeros_like(transition))[1]


def stationary_cov(transition: Float[Array, "S S"], cov: Float[Array, "S S"]) -> Array:
    """Solves `P = transition @ P @ transition.T + cov`, for a stable transition."""
    return jax.lax.custom_linear_solve(
        lambda total: total - transition @ total @ transition.T,
        cov,
        lambda _, b: _by_doubling(transition, b)[0],
        lambda _, b: _by_doubling(transition.T, b)[0],
    )
