"""Solves `x = update(x)` exactly, where row `t` of `update(x)` reads only `x[:t]`."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .._util import loops
from .._util.arrays import per_row

# A guess this many times larger than every final value is dropped before it can overflow.
_GUESS_LIMIT = 1000


def _any_in_row(flags: Array) -> Bool[Array, " rows"]:
    return flags.any(range(1, flags.ndim))


def solve_fixed_point(update: Callable[[Array], tuple[Array, Array]], filler: Array) -> Array:
    """Iterates from `filler`. `update` also flags the rows that it computed from NaN.

    The rows before the first one that a pass changes were final, so that one is now final too.
    Each pass thus makes at least one more row final, and usually many.
    """
    index = jnp.arange(len(filler))

    def first(flags: Array) -> Array:
        return jnp.where(flags, index, len(filler)).min()

    def one_pass(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # The first `converged` rows are final, and the rest are guesses. `is_fresh` says that every
        # guess is still the placeholder `filler`.
        x, converged, is_fresh = state
        new, has_nan = update(x)
        has_nan |= _any_in_row(~jnp.isfinite(new))
        is_guess = index >= converged
        unchanged_until = jnp.minimum(first(is_guess & _any_in_row(new != x)) + 1, len(filler))
        # A row that ignores a later guess can still get NaN from it: a masked weight of 0 times
        # a guess that overflowed is NaN. So a NaN row is not taken as final, unless it is the
        # first that is not final and no guess could have caused it.
        trusted = jnp.maximum(first(is_guess & has_nan), converged + is_fresh)
        now_converged = jnp.minimum(unchanged_until, trusted)
        x = jnp.where(per_row(is_guess, x), new, x)
        # Guesses that diverge are reset, and all are if this pass made no row final.
        is_final = index < now_converged
        largest = jnp.max(jnp.abs(x), where=per_row(is_final, x), initial=1).astype(float)
        diverges = has_nan | _any_in_row(~(jnp.abs(x) <= _GUESS_LIMIT * largest))
        stuck = now_converged == converged
        return (
            jnp.where(per_row(~is_final & (diverges | stuck), x), filler, x),
            now_converged,
            stuck,
        )

    start = filler, jnp.zeros((), int), jnp.ones((), bool)
    return loops.while_loop(lambda state: state[1] < len(filler), one_pass, start)[0]


def differentiable_at(update: Callable[[Array], Array], solution: Array) -> Array:
    """`solution`, with its derivatives of every order by the implicit function theorem.

    The root is sought in a pair `(x, copy)`. That way the linearised residual gives the
    Jacobian of `update` alone, whose strictly triangular form `settle` needs to the last bit.
    """

    def residual(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        x, copy = pair
        return update(x) - copy, x - copy

    def solve_tangent(linear: Callable, targets: tuple[Array, Array]) -> tuple[Array, Array]:
        zeros = jnp.zeros_like(solution)

        def jacobian(v: Array) -> Array:
            return linear((v, zeros))[0]

        def solve(step: Callable[[Array], Array], b: Array) -> Array:
            return solve_fixed_point(lambda v: (b + step(v), jnp.zeros(len(b), bool)), zeros)

        def solve_transposed(_: Callable, b: Array) -> Array:
            pull_back = jax.vjp(jacobian, zeros)[1]
            return solve(lambda v: pull_back(v[::-1])[0][::-1], b[::-1])[::-1]

        x = lax.custom_linear_solve(
            lambda v: v - jacobian(v),
            targets[1] - targets[0],
            lambda _, b: solve(jacobian, b),
            solve_transposed,
        )
        return x, x - targets[1]

    return lax.custom_root(residual, (solution, solution), lambda _, pair: pair, solve_tangent)[0]
