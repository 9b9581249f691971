"""Tracing and compiling, for calls whose cost is mostly that."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from .private_names import is_eager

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


def with_copied_constants(fn: Callable[..., PyTree], *args: Array) -> PyTree:
    """`fn(*args)` under a trace, whose program holds copies of the NumPy arrays that `fn` reads.

    While a program holds an array itself, JAX 0.12 reuses its conversion of that array. A later
    trace would miss an edit in place, and would fail under the other precision.
    """
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    copies = [np.array(c) if isinstance(c, np.ndarray) else c for c in traced.consts]
    results = jax.core.eval_jaxpr(traced.jaxpr, copies, *args)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
