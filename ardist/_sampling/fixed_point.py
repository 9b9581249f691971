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
    """Iterates `update` from `filler` until every row is final.

    `update` returns the new rows, and a mask of the rows that it computed from NaN.

    Consider the first row that a pass changes. The rows before it were already final, and it reads
    only those, so it is now final too. Each pass thus makes at least one more row final, and
    usually many.
    """
    num_rows = len(filler)
    index = jnp.arange(num_rows)

    def first_true(flags: Array) -> Array:
        return jnp.where(flags, index, num_rows).min()

    def one_pass(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # The first `num_final` rows of `x` are final, and the rest are guesses. `is_fresh` says
        # that every guess is still the placeholder `filler`.
        x, num_final, is_fresh = carry
        updated_x, has_nan = update(x)
        has_nan |= _any_in_row(~jnp.isfinite(updated_x))
        is_guess = index >= num_final
        first_changed_row = first_true(is_guess & _any_in_row(updated_x != x))
        num_converged = jnp.minimum(first_changed_row + 1, num_rows)
        # A row that ignores a later guess can still get NaN from it: a masked weight of 0 times
        # a guess that overflowed is NaN. So a NaN row is not taken as final, unless it directly
        # follows the final rows and all the guesses are fresh, so that none can have caused it.
        num_trusted = jnp.maximum(first_true(is_guess & has_nan), num_final + is_fresh)
        new_num_final = jnp.minimum(num_converged, num_trusted)
        x = jnp.where(per_row(is_guess, x), updated_x, x)

        # A guess that diverges is reset. If this pass made no row final, all the guesses are reset.
        is_final = index < new_num_final
        largest_final = jnp.max(jnp.abs(x), where=per_row(is_final, x), initial=1).astype(float)
        is_diverging = has_nan | _any_in_row(~(jnp.abs(x) <= _GUESS_LIMIT * largest_final))
        is_stuck = new_num_final == num_final
        x = jnp.where(per_row(~is_final & (is_diverging | is_stuck), x), filler, x)
        return x, new_num_final, is_stuck

    def has_guesses(carry: tuple[Array, Array, Array]) -> Array:
        _, num_final, _ = carry
        return num_final < num_rows

    start = filler, jnp.zeros((), int), jnp.ones((), bool)
    solution, _, _ = loops.while_loop(has_guesses, one_pass, start)
    return solution


def differentiable_at(update: Callable[[Array], Array], solution: Array) -> Array:
    """Returns `solution`, with derivatives of every order by the implicit function theorem.

    A tangent solves `v = b + J v`, where `J` is the Jacobian of `update`. `J` is strictly lower
    triangular, so `solve_fixed_point` solves that too, but only if its diagonal is exactly 0.
    Recovering `J` from the residual `update(x) - x` would leave rounding errors there. So the root
    is sought in a pair `(x, x_copy)`, whose linearised residual gives `J` alone.
    """

    def residual(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        x, x_copy = pair
        return update(x) - x_copy, x - x_copy

    def solve_tangent(
        linearised_residual: Callable, targets: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        update_target, copy_target = targets
        zeros = jnp.zeros_like(solution)

        def apply_jacobian(v: Array) -> Array:
            return linearised_residual((v, zeros))[0]

        def solve(apply_matrix: Callable[[Array], Array], b: Array) -> Array:
            """Solves `v = b + apply_matrix(v)`, for a strictly lower triangular matrix."""
            return solve_fixed_point(
                lambda v: (b + apply_matrix(v), jnp.zeros(len(b), bool)), zeros
            )

        def solve_transposed(_: Callable, b: Array) -> Array:
            # The transpose is upper triangular, and reversing the rows makes it lower triangular.
            pull_back = jax.vjp(apply_jacobian, zeros)[1]
            return solve(lambda v: pull_back(v[::-1])[0][::-1], b[::-1])[::-1]

        tangent = lax.custom_linear_solve(
            lambda v: v - apply_jacobian(v),
            copy_target - update_target,
            lambda _, b: solve(apply_jacobian, b),
            solve_transposed,
        )
        return tangent, tangent - copy_target

    return lax.custom_root(residual, (solution, solution), lambda _, pair: pair, solve_tangent)[0]
