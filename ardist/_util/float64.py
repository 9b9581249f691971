"""Runs one function in float64, inside a program whose floats are float32.

`jax.enable_x64` alone does not do that. JAX differentiates a function after its `with` block has
ended, and then mixes the two widths. So the function becomes a JAX primitive, and each of the
primitive's rules enters the block again. Only 32-bit values go in and out.

The differentiation rules work on a subset of a flat list of arrays, such as the inputs that have a
tangent. They hold such a subset as a dict that is keyed by position in the list.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from .arrays import full_precision

_Subset = dict[int, Array]

_primitive = Primitive("in_float64")
_primitive.multiple_results = True


class _Body:
    """A traced function, wrapped so that JAX transforms it only through the rules below."""

    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        self.run = jaxpr_as_fun(jaxpr)
        self.out_avals = jaxpr.out_avals


def in_float64(fn: Callable[..., PyTree], *args: Array) -> PyTree:
    """Calls `fn(*args)` with float32 arguments widened, and narrows 64-bit results to 32 bits."""

    def narrow(result: ArrayLike) -> Array:
        result = jnp.asarray(result)
        is_wide = result.dtype in (np.float64, np.int64)
        return result.astype(f"{result.dtype.kind}4") if is_wide else result

    return _call_as_primitive(lambda *args: jax.tree.map(narrow, fn(*as_float64_tree(args))), *args)


def as_float64_tree(tree: PyTree) -> PyTree:
    """Returns `tree` with each float32 array cast to float64, for use under `jax.enable_x64`.

    Other NumPy arrays are copied, because JAX 0.12 fails on one that a float32 program holds too.
    """

    def widen(leaf: object) -> object:
        if isinstance(leaf, jax.Array | np.ndarray | np.generic) and leaf.dtype == np.float32:
            return leaf.astype(np.float64)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return jax.tree.map(widen, tree)


def _call_as_primitive(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Traces `fn(*args)` with x64 enabled, and runs the trace as one call of the primitive."""
    args = jax.tree.map(jnp.asarray, args)
    with jax.enable_x64(), full_precision():
        closed_jaxpr, result_shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        # A tracer that `fn` closes over must be an argument, or the rules would not see it.
        outer_tracers = {
            i: constant
            for i, constant in enumerate(closed_jaxpr.consts)
            if isinstance(constant, jax.core.Tracer)
        }

        def evaluate(outer_tracers: _Subset, leaves: list[Array]) -> list[Array]:
            constants = _with_replacements(closed_jaxpr.consts, outer_tracers)
            return jax.core.eval_jaxpr(closed_jaxpr.jaxpr, constants, *leaves)

        inputs = outer_tracers, jax.tree.leaves(args)
        body_jaxpr = jax.make_jaxpr(evaluate)(*inputs) if outer_tracers else closed_jaxpr
    results = _primitive.bind(*jax.tree.leaves(inputs), body=_Body(body_jaxpr))
    return jax.tree.unflatten(jax.tree.structure(result_shapes), results)


def _with_replacements(items: Iterable, replacements: Mapping[int, object]) -> list:
    """Returns `items` as a list, with `replacements[i]` at each position `i` that has one."""
    return [replacements.get(i, item) for i, item in enumerate(items)]


@_primitive.def_impl
def _evaluate(*args: Array, body: _Body) -> list[Array]:
    with jax.enable_x64():
        return body.run(*args)


@_primitive.def_abstract_eval
def _abstract_eval(*args: object, body: _Body) -> list:
    return body.out_avals


@partial(mlir.register_lowering, _primitive)
def _lower(context: mlir.LoweringRuleContext, *args: object, body: _Body) -> Any:
    with jax.enable_x64():
        return mlir.lower_fun(body.run)(context, *args)


def _batch(
    _: object, args: Sequence[Array], axes: Sequence[int | None], body: _Body
) -> tuple[list, list]:
    """The rule for `vmap`. It returns the results, and the batch axis of each."""
    if all(axis is None for axis in axes):
        return _primitive.bind(*args, body=body), [None] * len(body.out_avals)
    results = _call_as_primitive(jax.vmap(body.run, tuple(axes)), *args)
    return results, [0] * len(results)


def _jvp(primals: Sequence[Array], tangents: Sequence, body: _Body) -> tuple[list, list]:
    """The rule for forward differentiation. An input is active if it has a tangent."""
    active_tangents = {i: t for i, t in enumerate(tangents) if type(t) is not ad.Zero}
    float_outputs = [i for i, aval in enumerate(body.out_avals) if aval.dtype.kind == "f"]

    def restrict_to_active(primals: Sequence[Array]) -> tuple[Callable, _Subset]:
        """Returns the body as a function of the active inputs alone, and those inputs."""

        def active_fn(active_inputs: _Subset) -> _Subset:
            results = body.run(*_with_replacements(primals, active_inputs))
            return {i: results[i] for i in float_outputs}

        return active_fn, {i: primals[i] for i in active_tangents}

    def value_and_gradient(primals: Sequence[Array]) -> tuple[Array, _Subset]:
        active_fn, active_inputs = restrict_to_active(primals)
        return jax.value_and_grad(lambda inputs: active_fn(inputs)[0])(active_inputs)

    def push_forward(primals: Sequence[Array], active_tangents: _Subset) -> _Subset:
        _, linear_fn = jax.linearize(*restrict_to_active(primals))
        return linear_fn(active_tangents)

    # The general rule runs the body twice. One scalar, such as NUTS's log density, needs one run.
    if float_outputs and [aval.shape for aval in body.out_avals] == [()]:
        value, gradient = _call_as_primitive(value_and_gradient, primals)
        value_tangent = sum((gradient[i] * t).sum() for i, t in active_tangents.items())
        return [value], [value_tangent]
    zero_tangents = (ad.Zero(aval.to_tangent_aval()) for aval in body.out_avals)
    float_tangents = _call_as_primitive(push_forward, primals, active_tangents)
    return _primitive.bind(*primals, body=body), _with_replacements(zero_tangents, float_tangents)


def _transpose(cotangents: Sequence, *args: Any, body: _Body) -> list:
    """The rule for reverse mode. It returns a cotangent for each linear input, and else None."""
    linear_avals = {i: arg.aval for i, arg in enumerate(args) if ad.is_undefined_primal(arg)}
    active_cotangents = {i: c for i, c in enumerate(cotangents) if type(c) is not ad.Zero}

    def pull_back(constant_inputs: list, active_cotangents: _Subset) -> _Subset:
        def linear_fn(linear_inputs: _Subset) -> _Subset:
            results = body.run(*_with_replacements(constant_inputs, linear_inputs))
            return {i: results[i] for i in active_cotangents}

        return jax.linear_transpose(linear_fn, linear_avals)(active_cotangents)[0]

    constant_inputs = _with_replacements(args, dict.fromkeys(linear_avals))  # None where linear
    input_cotangents = _call_as_primitive(pull_back, constant_inputs, active_cotangents)
    return [input_cotangents.get(i) for i in range(len(args))]


batching.fancy_primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
