"""Lists and replaces the weights of a distribution's network and head, by name.

A name is the path of attributes that leads to the weight, such as `network.layers[0].weight`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import PyTree
from numpyro.distributions.constraints import Constraint

from .hints import Hints
from .packing import Packed
from .parameters import declared_constraints, hints_of


class Weight(NamedTuple):
    """An array or a declared Python number in a part, with its constraint if it has one."""

    value: Any
    constraint: Constraint | None


def weights_of(**parts: PyTree) -> dict[str, Weight]:
    """Returns the weights of the `parts` by name. Each name starts with its part's keyword."""
    weights = {}
    for part_name, part in parts.items():
        leaves_with_paths = jax.tree.leaves_with_path(part)
        for (path, leaf), constraint in zip(leaves_with_paths, declared_constraints(part)):
            if constraint is not None or eqx.is_array(leaf):
                weights[part_name + jax.tree_util.keystr(path)] = Weight(leaf, constraint)
    return weights


def with_weights(values: list[Any], **parts: PyTree) -> dict[str, PyTree]:
    """Returns the `parts` with `values` as their weights, in the order of `weights_of(**parts)`."""
    remaining_values = iter(values)
    updated_parts = {}
    for name, part in parts.items():
        packed = Packed.of(part)
        arrays = [next(remaining_values) for _ in packed.arrays]
        updated_parts[name] = packed.with_arrays(arrays).value
    return updated_parts


def is_under(name: str, prefix: str) -> bool:
    """Returns True if `name` is `prefix`, or names something inside the module `prefix`."""
    return name == prefix or name.startswith((f"{prefix}.", f"{prefix}["))


def modules_of(parts: dict[str, PyTree]) -> Iterator[tuple[str, eqx.Module]]:
    """Yields every Equinox module in `parts` with its name, each before the modules inside it."""
    for name, tree in parts.items():
        if isinstance(tree, eqx.Module):
            yield name, tree
        children = jax.tree.leaves_with_path(tree, is_leaf=lambda x, tree=tree: x is not tree)
        # A leaf is listed as its only child, with an empty path, and ends the recursion.
        yield from modules_of(
            {name + jax.tree_util.keystr(path): child for path, child in children if path}
        )


def hints_in(part: PyTree) -> list[Hints]:
    """Returns the hints of a network or a head, and those of every module inside it."""
    return [hints_of(module) for _, module in modules_of({"": part})]
