"""Tells the parts whose compiled programs can be shared from those that must be traced anew."""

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
    """A new object if a part holds a user's function or object, and otherwise None.

    A function may read anything, and JAX would reuse the program that it first traced from it. So
    a new distribution keeps a new token among its static values, which makes JAX trace again.
    """
    return None if _is_determined_by_value(parts) else object()


def _is_determined_by_value(node: object) -> bool:
    if isinstance(node, _PLAIN_VALUES) or (eqx.is_array_like(node) and not isinstance(node, type)):
        return True
    if isinstance(node, type):  # A user's class may be called, as a head is.
        return node in (bool, int, float) or _is_from_a_library(node)
    if isinstance(node, Transform):
        inner = [x for x in vars(node).values() if isinstance(x, Transform | list)]
        return _is_from_a_library(node) and _is_determined_by_value(inner)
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
    return str(getattr(node, "__module__", "")).partition(".")[0] in _LIBRARIES
