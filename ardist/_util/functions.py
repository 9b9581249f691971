"""Decides whether a distribution can share compiled programs, or must be traced again."""

from __future__ import annotations

import dataclasses
import functools
from enum import Enum

import equinox as eqx
import numpy as np
from numpyro.distributions.transforms import Transform

_LIBRARIES = "ardist", "equinox", "jax", "numpy", "numpyro"
_PLAIN_VALUES = str, bytes, range, slice, Enum, np.dtype, type(None)


def code_token(*parts: object) -> object | None:
    """Returns a unique token if any part holds a user's function or object, and otherwise None.

    A user's function may read state that has changed since JAX traced it, and JAX would still reuse
    the old program. So each new distribution keeps a new token among its static values, which makes
    JAX trace again.
    """
    return None if _is_determined_by_value(parts) else object()


def _is_determined_by_value(node: object) -> bool:
    """Returns True if `node` holds only plain data and library code, and so no hidden state."""
    if isinstance(node, _PLAIN_VALUES) or (eqx.is_array_like(node) and not isinstance(node, type)):
        return True
    if isinstance(node, type):  # A user's class may be called, as a head is.
        return node in (bool, int, float) or _is_from_a_library(node)
    if isinstance(node, Transform):
        children = [value for value in vars(node).values() if isinstance(value, Transform | list)]
        return _is_from_a_library(node) and _is_determined_by_value(children)
    if isinstance(node, dict):
        return all(map(_is_determined_by_value, node.values()))
    if isinstance(node, list | tuple | frozenset):
        return all(map(_is_determined_by_value, node))
    if isinstance(node, eqx.Module) or (
        dataclasses.is_dataclass(node) and _is_from_a_library(node)
    ):
        fields = dataclasses.fields(node)  # type: ignore[arg-type]
        return all(_is_determined_by_value(getattr(node, field.name, None)) for field in fields)
    may_wrap_a_function = (
        isinstance(node, functools.partial)
        or hasattr(node, "__self__")
        or getattr(node, "__closure__", None)
    )
    return _is_from_a_library(node) and not may_wrap_a_function


def _is_from_a_library(node: object) -> bool:
    """Returns True if `node` was defined in one of `_LIBRARIES`."""
    return str(getattr(node, "__module__", "")).partition(".")[0] in _LIBRARIES
