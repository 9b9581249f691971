"""Two kinds of `jit`, for calls whose cost is mostly their compiling."""

import functools
import hashlib
import os
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from .private_names import is_eager

# On a CPU this saves up to half of the compiling, and most programs run as fast. Before JAX 0.9
# it fails under AVX-512, on a sum over a concatenation.
_LOWER_LEVEL = {"xla_backend_optimization_level": 1} if jax.__version_info__ >= (0, 9) else None
# A level in `XLA_FLAGS` is the user's own choice, which an option would override.
COMPILER_OPTIONS = None if "optimization_level" in os.environ.get("XLA_FLAGS", "") else _LOWER_LEVEL
# A compiled program holds up to some hundreds of memory maps, and Linux allows a process 65,530.
MOST_PROGRAMS, _MOST_SHARED = 96, 24
# By the hash of the program, least recently used first.
_SHARED: dict[bytes, Callable[..., Any]] = {}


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
        return jit(compiler_options=COMPILER_OPTIONS), jit()

    outermost, nested = fresh()

    @functools.wraps(fn)
    def call(*args: Any) -> Any:
        nonlocal outermost, nested, traces
        if traces > MOST_PROGRAMS:
            (outermost, nested), traces = fresh(), 0
        return (outermost if is_eager() else nested)(*args)

    return call


def shared_jit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`quick_jit` for a closure, which shares its program with any other that traces alike.

    The arrays that it closes over become arguments. All else is in the program's text, which is the
    key. So a model that has changed in any way cannot meet a stale program.
    """
    known: dict[Any, tuple] = {}

    def call(*args: Any) -> Any:
        if not is_eager():
            return fn(*args)
        leaves, structure = jax.tree.flatten(args)
        kind = structure, tuple(map(jax.typeof, leaves)), jax.config.jax_enable_x64
        if kind not in known:
            traced, results = jax.make_jaxpr(fn, return_shape=True)(*args)
            known[kind] = _program(traced, leaves), traced.consts, jax.tree.structure(results)
        program, constants, results = known[kind]
        return jax.tree.unflatten(results, program(constants, *leaves))

    return call


def _program(traced: ClosedJaxpr, leaves: list[Any]) -> Callable[..., Any]:
    run = functools.partial(jax.core.eval_jaxpr, traced.jaxpr)
    program = jax.jit(run, keep_unused=True, compiler_options=COMPILER_OPTIONS)
    text = program.lower(traced.consts, *leaves).as_text()
    if "callback" in text:  # The text does not say what that does.
        return program
    key = hashlib.sha256(f"{text}{traced.out_avals}".encode()).digest()
    _SHARED[key] = _SHARED.pop(key, program)  # The latest used is the last.
    if len(_SHARED) > _MOST_SHARED:
        del _SHARED[next(iter(_SHARED))]
    return _SHARED[key]
