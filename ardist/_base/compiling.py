"""A `jit` for the calls that a user waits on, whose cost is mostly their compiling."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from .private_names import is_eager

# On a CPU this saves up to half of the compiling, and most programs run as fast. Before JAX 0.9
# it fails under AVX-512, on a sum over a concatenation.
_LIGHT = {"xla_backend_optimization_level": 1} if jax.__version_info__ >= (0, 9) else None


def light_jit(fn: Callable[..., Any], static_argnums: tuple[int, ...] = ()) -> Callable[..., Any]:
    """Inside a larger program it is a plain `jit`, since only the outermost may have options."""
    light = jax.jit(fn, static_argnums=static_argnums, compiler_options=_LIGHT)
    plain = jax.jit(fn, static_argnums=static_argnums)

    @functools.wraps(fn)
    def call(*args: Any) -> Any:
        return (light if is_eager() else plain)(*args)

    return call
