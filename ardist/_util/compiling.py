"""Tracing and compiling, for calls whose cost is mostly that."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jaxtyping import Array, PyTree

from .compat import is_eager

# On a CPU this saves up to half of the compiling, and most programs run as fast. Before JAX 0.9
# it fails under AVX-512, on a sum over a concatenation.
# A level in `XLA_FLAGS` is the user's own choice, which an option would override.
_LOWERS_LEVEL = jax.__version_info__ >= (0, 9) and "optimization_level" not in os.environ.get(
    "XLA_FLAGS", ""
)
# A compiled program holds up to some hundreds of memory maps, and Linux allows a process 65,530.
MOST_PROGRAMS = 96


def quick_jit(fn: Callable[..., Any], static_argnums: tuple[int, ...] = ()) -> Callable[..., Any]:
    """A `jit` at a lower optimisation level. Inside a larger program it is a plain one.

    After `MOST_PROGRAMS` shapes it frees its programs, so that memory maps do not run out.
    """
    traces = 0

    def fresh() -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Wraps `fn` anew, because JAX frees a function's programs only with the function."""

        @functools.wraps(fn)
        def counted(*args: Any) -> Any:
            nonlocal traces
            traces += 1
            return fn(*args)

        jit = functools.partial(jax.jit, counted, static_argnums=static_argnums)
        options = {"xla_backend_optimization_level": 1} if _LOWERS_LEVEL else None
        return jit(compiler_options=options), jit()

    outermost, nested = fresh()

    @functools.wraps(fn)
    def call(*args: Any) -> Any:
        nonlocal outermost, nested, traces
        if traces > MOST_PROGRAMS:
            (outermost, nested), traces = fresh(), 0
        return (outermost if is_eager() else nested)(*args)

    return call


def as_one_program(fn: Callable[..., PyTree], *args: PyTree) -> Callable[..., PyTree]:
    """`fn` for arguments like `args`. Its program takes the arrays that `fn` closes over too.

    So XLA does not fold large data, and JAX's persistent cache serves other data of their shape.
    """
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    program = quick_jit(lambda *inputs: jax.core.eval_jaxpr(traced.jaxpr, *inputs))

    def call(*args: PyTree) -> PyTree:
        results = program(traced.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def with_copied_constants(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fn` for use in a trace, whose program then holds copies of the NumPy arrays that `fn` reads.

    While a program holds an array itself, JAX 0.12 reuses its conversion of that array. A later
    trace would miss an edit in place, and would fail under the other precision.
    """

    def call(*args: Array) -> PyTree:
        structures = []

        def flat(*args: Array) -> list[Array]:
            """Returns leaves, since some distributions cannot be rebuilt from shapes."""
            leaves, structure = jax.tree.flatten(fn(*args))
            structures.append(structure)
            return leaves

        traced = jax.make_jaxpr(flat)(*args)
        # A program holds an array with no axes as a literal, and any other among its constants.
        for literal in _literals(traced.jaxpr):
            literal.val = _copied(literal.val)
        results = jax.core.eval_jaxpr(traced.jaxpr, list(map(_copied, traced.consts)), *args)
        return jax.tree.unflatten(structures[0], results)

    return call


def _copied(constant: Any) -> Any:
    return constant.copy() if isinstance(constant, np.ndarray) else constant


def _literals(jaxpr: Jaxpr | ClosedJaxpr) -> Iterator[Literal]:
    for equation in jaxpr.eqns:
        yield from (atom for atom in equation.invars if isinstance(atom, Literal))
        for parameter in jax.tree.leaves(equation.params):
            if isinstance(parameter, Jaxpr | ClosedJaxpr):
                yield from _literals(parameter)
