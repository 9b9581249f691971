"""Versions of JAX's loops and of `cond` that also run under `shard_map`.

Under `shard_map`, an array's type says along which mesh axes it may differ between devices, and a
loop's state must keep one type throughout. A state that starts as zeros does not differ at first,
so these functions cast it to the type that it will have. Outside `shard_map` the casts do nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from .compat import varying_axes


def _cast_for(step: Callable, state: PyTree, *inputs: PyTree) -> Callable[[PyTree], PyTree]:
    """Returns a cast that makes a state vary along the same mesh axes as all that `step` reads."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return lambda state: state

    def first_row(rows: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype)

    closed_over = jax.make_jaxpr(step)(state, *jax.tree.map(first_row, inputs)).consts
    return lambda carry: varying_with(carry, state, inputs, closed_over)


def varying_with(tree: PyTree, *others: PyTree) -> PyTree:
    """Casts `tree` to vary along each mesh axis along which a leaf of any argument varies."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    axes = set().union(*map(varying_axes, jax.tree.leaves((tree, others))))
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - varying_axes(x)), to="varying"), tree)


def scan(
    step: Callable, state: PyTree, rows: PyTree = None, **options: Any
) -> tuple[PyTree, PyTree]:
    """Runs `lax.scan(step, state, rows, **options)`."""
    cast = _cast_for(step, state, rows)

    def cast_step(state: PyTree, row: PyTree) -> tuple[PyTree, PyTree]:
        state, output = step(state, row)
        return cast(state), output

    return lax.scan(cast_step, cast(state), rows, **options)


def while_loop(should_continue: Callable, step: Callable, state: PyTree) -> PyTree:
    """Runs `lax.while_loop(should_continue, step, state)`."""
    cast = _cast_for(step, state)
    return lax.while_loop(should_continue, lambda state: cast(step(state)), cast(state))


def fori_loop(count: int, step: Callable, state: PyTree) -> PyTree:
    """Runs `state = step(i, state)` for each `i` in `range(count)`, and returns the last state."""
    return scan(lambda state, i: (step(i, state), None), state, lax.iota("int32", count))[0]


def cond(
    predicate: ArrayLike, if_true: Callable[[], PyTree], if_false: Callable[[], PyTree]
) -> PyTree:
    """Runs `lax.cond(predicate, if_true, if_false)`, with both results cast to one type."""
    cast = _cast_for(lambda _: (if_true(), if_false()), predicate)
    return lax.cond(predicate, lambda: cast(if_true()), lambda: cast(if_false()))
