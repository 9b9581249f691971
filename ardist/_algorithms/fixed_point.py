"""Solves `x = update(x)` exactly, where row `t` of `update(x)` reads only `x[:t]`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .._base.arrays import per_row

# A guess this many times larger than every final value is dropped before it can overflow.
_GUESS_LIMIT = 1000


def _any_in_row(flags: Array) -> Bool[Array, " rows"]:
    return flags.any(range(1, flags.ndim))


def settle(update: Callable[[Array], tuple[Array, Array]], filler: Array) -> Array:
    """Iterates from `filler`. `update` also flags the rows that it computed from NaN.

    The rows before the first one that a pass changes were final, so that one is now final too.
    Each pass thus settles at least one row, and usually many.
    """
    index = jnp.arange(len(filler))

    def first(flags: Array) -> Array:
        return jnp.where(flags, index, len(filler)).min()

    def one_pass(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # The first `settled` rows are final, and the rest are guesses. `is_fresh` says that every
        # guess is still the harmless `filler`.
        x, settled, is_fresh = state
        new, spoilt = update(x)
        spoilt |= _any_in_row(~jnp.isfinite(new))
        is_open = index >= settled
        reach = jnp.minimum(first(is_open & _any_in_row(new != x)) + 1, len(filler))
        # A row that ignores a later guess can still get NaN from it: a masked weight of 0 times
        # a guess that overflowed is NaN. So a NaN row is not taken as final, unless it is the
        # first open one and no guess could have caused it.
        trusted = jnp.maximum(first(is_open & spoilt), settled + is_fresh)
        now_settled = jnp.minimum(reach, trusted)
        x = jnp.where(per_row(is_open, x), new, x)
        # Guesses that are running away start again, and all do if this pass settled nothing.
        is_final = index < now_settled
        largest = jnp.max(jnp.abs(x), where=per_row(is_final, x), initial=1).astype(float)
        wild = spoilt | _any_in_row(~(jnp.abs(x) <= _GUESS_LIMIT * largest))
        stuck = now_settled == settled
        return jnp.where(per_row(~is_final & (wild | stuck), x), filler, x), now_settled, stuck

    start = filler, jnp.zeros((), int), jnp.ones((), bool)
    return lax.while_loop(lambda state: state[1] < len(filler), one_pass, start)[0]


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
            return settle(lambda v: (b + step(v), jnp.zeros(len(b), bool)), zeros)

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
