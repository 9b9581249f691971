"""Wrappers of `jit` and of tracing, for calls that spend most of their time compiling."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jaxtyping import Array, PyTree

from .compat import is_eager

T = TypeVar("T")

# A level in `XLA_FLAGS` is the user's choice, which a compiler option would override.
_HAS_USER_LEVEL = "optimization_level" in os.environ.get("XLA_FLAGS", "")
# On a CPU, a lower optimisation level saves up to half of the compile time, and most programs run
# as fast. Before JAX 0.9 it fails under AVX-512, on a sum over a concatenation.
_USES_LOWER_LEVEL = jax.__version_info__ >= (0, 9) and not _HAS_USER_LEVEL
# A compiled program holds up to some hundreds of memory maps, and Linux allows a process 65,530.
MOST_PROGRAMS = 96


def quick_jit(fn: Callable[..., Any], static_argnums: tuple[int, ...] = ()) -> Callable[..., Any]:
    """Compiles `fn` as `jax.jit` does, but at a lower optimisation level.

    A call inside a larger program uses a plain `jit`, so that the outer program's settings hold.
    After more than `MOST_PROGRAMS` traces, the compiled programs are freed, so that the process
    does not run out of memory maps. The result takes positional arguments only.
    """
    num_traces = 0

    def jit_afresh() -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Returns a jitted `fn` for eager calls, and one for calls within a trace.

        Both wrap a new function, because JAX frees programs only together with their function.
        """

        @functools.wraps(fn)
        def counting_fn(*args: Any) -> Any:
            nonlocal num_traces
            num_traces += 1
            return fn(*args)

        jit = functools.partial(jax.jit, counting_fn, static_argnums=static_argnums)
        options = {"xla_backend_optimization_level": 1} if _USES_LOWER_LEVEL else None
        return jit(compiler_options=options), jit()

    eager_fn, nested_fn = jit_afresh()

    @functools.wraps(fn)
    def call(*args: Any) -> Any:
        nonlocal eager_fn, nested_fn, num_traces
        if num_traces > MOST_PROGRAMS:
            eager_fn, nested_fn = jit_afresh()
            num_traces = 0
        return eager_fn(*args) if is_eager() else nested_fn(*args)

    return call


def as_one_program(fn: Callable[..., PyTree], *args: PyTree) -> Callable[..., PyTree]:
    """Returns `fn` as one compiled program, for arguments with the shapes and dtypes of `args`.

    The arrays that `fn` closes over become inputs of the program. So XLA does not constant-fold
    large data, and JAX's persistent cache can reuse the program for other data of the same shape.
    """
    closed_jaxpr, result_shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    program = quick_jit(lambda *inputs: jax.core.eval_jaxpr(closed_jaxpr.jaxpr, *inputs))

    def call(*args: PyTree) -> PyTree:
        results = program(closed_jaxpr.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(result_shapes), results)

    return call


def with_copied_constants(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Wraps `fn` so that a program that traces it holds copies of the NumPy arrays that it reads.

    While any program holds a NumPy array, JAX 0.12 reuses its conversion of that same array. A
    later trace would then miss an edit in place, and would fail if x64 had been switched on or off.
    """

    def call(*args: Array) -> PyTree:
        structures = []

        def flat_fn(*args: Array) -> list[Array]:
            """Flattens the result, since some distributions cannot be rebuilt from shapes alone."""
            leaves, structure = jax.tree.flatten(fn(*args))
            structures.append(structure)
            return leaves

        closed_jaxpr = jax.make_jaxpr(flat_fn)(*args)
        # A jaxpr holds a scalar array as a literal, and any other array among its constants.
        for literal in _literals(closed_jaxpr.jaxpr):
            literal.val = _copied(literal.val)
        constants = [_copied(constant) for constant in closed_jaxpr.consts]
        results = jax.core.eval_jaxpr(closed_jaxpr.jaxpr, constants, *args)
        return jax.tree.unflatten(structures[0], results)

    return call


def _copied(constant: T) -> T:
    return constant.copy() if isinstance(constant, np.ndarray) else constant


def _literals(jaxpr: Jaxpr | ClosedJaxpr) -> Iterator[Literal]:
    """Yields the literals of `jaxpr`, and those of the jaxprs nested in it."""
    for equation in jaxpr.eqns:
        yield from (atom for atom in equation.invars if isinstance(atom, Literal))
        for parameter in jax.tree.leaves(equation.params):
            if isinstance(parameter, Jaxpr | ClosedJaxpr):
                yield from _literals(parameter)
