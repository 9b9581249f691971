"""JAX's loops, in a form that runs under `shard_map`.

There a loop's state must be typed from the start as differing between devices, if it ever will.
A state that starts as zeros is not, so these cast it. Elsewhere they are JAX's own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jaxtyping import PyTree

from .compat import varying_axes


def _cast_for(step: Callable, state: PyTree, *inputs: PyTree) -> Callable[[PyTree], PyTree]:
    """Makes a state vary over each mesh axis over which anything that `step` reads does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return lambda state: state

    def first_row(rows: Any) -> Any:
        return jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype)

    closed_over = jax.make_jaxpr(step)(state, *jax.tree.map(first_row, inputs)).consts
    return lambda carried: varying_with(carried, state, inputs, closed_over)


def varying_with(tree: PyTree, *others: PyTree) -> PyTree:
    """Under `shard_map`, `tree` typed as varying over each mesh axis over which any leaf does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    axes = set().union(*map(varying_axes, jax.tree.leaves((tree, others))))
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - varying_axes(x)), to="varying"), tree)


def scan(step: Callable, state: PyTree, rows: PyTree = None, **options: Any) -> tuple[Any, Any]:
    cast = _cast_for(step, state, rows)

    def cast_step(state: PyTree, row: PyTree) -> tuple[PyTree, PyTree]:
        state, output = step(state, row)
        return cast(state), output

    return lax.scan(cast_step, cast(state), rows, **options)


def while_loop(goes_on: Callable, step: Callable, state: PyTree) -> Any:
    cast = _cast_for(step, state)
    return lax.while_loop(goes_on, lambda state: cast(step(state)), cast(state))


def fori_loop(count: int, step: Callable, state: PyTree) -> Any:
    return scan(lambda state, i: (step(i, state), None), state, lax.iota("int32", count))[0]


def cond(flag: Any, if_true: Callable[[], PyTree], if_false: Callable[[], PyTree]) -> Any:
    cast = _cast_for(lambda _: (if_true(), if_false()), flag)
    return lax.cond(flag, lambda: cast(if_true()), lambda: cast(if_false()))
