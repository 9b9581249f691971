"""The arrays of a distribution's network and head, by name."""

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
    value: Any  # an array, or a declared Python number
    constraint: Constraint | None


def weights_of(**parts: PyTree) -> dict[str, Weight]:
    """Names read as the attributes do, such as `network.layers[0].weight`."""
    weights = {}
    for part, tree in parts.items():
        for (path, leaf), constraint in zip(
            jax.tree.leaves_with_path(tree), declared_constraints(tree)
        ):
            if constraint is not None or eqx.is_array(leaf):
                weights[part + jax.tree_util.keystr(path)] = Weight(leaf, constraint)
    return weights


def with_weights(values: list[Any], **parts: PyTree) -> dict[str, PyTree]:
    """The parts with other weights: one for each of `weights_of(**parts)`, in that order."""
    remaining, packed = iter(values), {name: Packed.of(tree) for name, tree in parts.items()}
    return {
        name: part.with_arrays([next(remaining) for _ in part.arrays]).value
        for name, part in packed.items()
    }


def is_under(name: str, prefix: str) -> bool:
    """Whether `name` is that of the weight or module `prefix`, or of something inside it."""
    return name == prefix or name.startswith((f"{prefix}.", f"{prefix}["))


def modules_of(parts: dict[str, PyTree]) -> Iterator[tuple[str, eqx.Module]]:
    """Every module by its name, each before those inside it."""
    for name, tree in parts.items():
        if isinstance(tree, eqx.Module):
            yield name, tree
        children = jax.tree.leaves_with_path(tree, is_leaf=lambda x, tree=tree: x is not tree)
        yield from modules_of({name + jax.tree_util.keystr(k): x for k, x in children if k})


def hints_in(part: PyTree) -> list[Hints]:
    """The hints of a network or a head, and those of every part inside it."""
    return [hints_of(module) for _, module in modules_of({"": part})]
