"""Runs one function in float64, inside a program whose floats are float32.

`jax.enable_x64` alone does not do that. JAX differentiates a function after its `with` block has
ended, and then mixes the two widths. So the function becomes a primitive, whose every rule enters
the block again. Only 32-bit values go in and out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from .arrays import full_precision

_primitive = Primitive("in_float64")
_primitive.multiple_results = True


class _Body:
    """A traced function, wrapped so that JAX transforms it only through the rules below."""

    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        self.run, self.results = jaxpr_as_fun(jaxpr), jaxpr.out_avals


def in_float64(fn: Callable[..., PyTree], *args: Array) -> PyTree:
    """`fn(*args)`, with each float32 argument widened, and the results narrowed."""

    def narrow(result: Any) -> Array:
        result = jnp.asarray(result)
        is_wide = result.dtype in (np.float64, np.int64)
        return result.astype(f"{result.dtype.kind}4") if is_wide else result

    return _call(lambda *args: jax.tree.map(narrow, fn(*widened(args))), *args)


def widened(tree: PyTree) -> PyTree:
    """With float64 in place of each float32 array, for use under `jax.enable_x64`.

    NumPy arrays are copied, because JAX 0.12 fails on one that a float32 program holds too.
    """

    def widen(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array | np.ndarray | np.generic) and leaf.dtype == np.float32:
            return leaf.astype(np.float64)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return jax.tree.map(widen, tree)


def _call(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    args = jax.tree.map(jnp.asarray, args)
    with jax.enable_x64(), full_precision():
        traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        # A tracer that `fn` closes over must be an argument, or the rules would not see it.
        outer = {i: c for i, c in enumerate(traced.consts) if isinstance(c, jax.core.Tracer)}

        def closed(outer: dict[int, Array], leaves: list[Array]) -> list[Array]:
            return jax.core.eval_jaxpr(traced.jaxpr, _updated(traced.consts, outer), *leaves)

        inputs = outer, jax.tree.leaves(args)
        jaxpr = jax.make_jaxpr(closed)(*inputs) if outer else traced
    results = _primitive.bind(*jax.tree.leaves(inputs), body=_Body(jaxpr))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _updated(items: Iterable, new: dict[int, Any]) -> list:
    return [new.get(i, item) for i, item in enumerate(items)]


@_primitive.def_impl
def _evaluate(*args: Array, body: _Body) -> list[Array]:
    with jax.enable_x64():
        return body.run(*args)


@_primitive.def_abstract_eval
def _shapes(*args: Any, body: _Body) -> list:
    return body.results


@partial(mlir.register_lowering, _primitive)
def _lower(context: Any, *args: Any, body: _Body) -> Any:
    with jax.enable_x64():
        return mlir.lower_fun(body.run)(context, *args)


def _batch(_: Any, args: Sequence[Array], axes: Sequence, body: _Body) -> tuple[list, list]:
    if all(axis is None for axis in axes):
        return _primitive.bind(*args, body=body), [None] * len(body.results)
    results = _call(jax.vmap(body.run, tuple(axes)), *args)
    return results, [0] * len(results)


def _jvp(primals: Sequence[Array], tangents: Sequence, body: _Body) -> tuple[list, list]:
    moving = {i: t for i, t in enumerate(tangents) if type(t) is not ad.Zero}
    real = [i for i, result in enumerate(body.results) if result.dtype.kind == "f"]

    def as_function_of_moving(primals: Sequence[Array]) -> tuple[Callable, dict[int, Array]]:
        def of_moved(moved: dict[int, Array]) -> dict[int, Array]:
            results = body.run(*_updated(primals, moved))
            return {i: results[i] for i in real}

        return of_moved, {i: primals[i] for i in moving}

    def value_and_gradient(primals: Sequence[Array]) -> tuple[Array, dict[int, Array]]:
        of_moved, at = as_function_of_moving(primals)
        return jax.value_and_grad(lambda moved: of_moved(moved)[0])(at)

    def pushed_forward(primals: Sequence[Array], moving: dict[int, Array]) -> dict[int, Array]:
        return jax.linearize(*as_function_of_moving(primals))[1](moving)

    # The general rule runs the function twice. One log density, as under NUTS, needs one run.
    if real and [result.shape for result in body.results] == [()]:
        value, gradient = _call(value_and_gradient, primals)
        return [value], [sum((gradient[i] * tangent).sum() for i, tangent in moving.items())]
    zeros = (ad.Zero(result.to_tangent_aval()) for result in body.results)
    found = _call(pushed_forward, primals, moving)
    return _primitive.bind(*primals, body=body), _updated(zeros, found)


def _transpose(cotangents: Sequence, *args: Any, body: _Body) -> list:
    linear = {i: arg.aval for i, arg in enumerate(args) if ad.is_undefined_primal(arg)}
    given = {i: c for i, c in enumerate(cotangents) if type(c) is not ad.Zero}

    def pulled_back(fixed: list, given: dict[int, Array]) -> dict[int, Array]:
        def of_linear(moved: dict[int, Array]) -> dict[int, Array]:
            results = body.run(*_updated(fixed, moved))
            return {i: results[i] for i in given}

        return jax.linear_transpose(of_linear, linear)(given)[0]

    found = _call(pulled_back, _updated(args, dict.fromkeys(linear)), given)
    return [found.get(i) for i in range(len(args))]


batching.fancy_primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
