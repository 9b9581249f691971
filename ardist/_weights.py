"""The arrays of a distribution's network and head, by name."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
from numpyro.distributions.constraints import Constraint

from ._batching import Events
from ._parameters import declared_constraints

PARTS = ("network", "head")


class Weight(NamedTuple):
    value: Any
    constraint: Constraint | None


def weights_of(events: Events) -> dict[str, Weight]:
    """Names read as the attributes do, such as `network.layers[0].weight`."""
    weights = {}
    for part in PARTS:
        tree = events.parts[part].value
        for (path, leaf), constraint in zip(
            jax.tree.leaves_with_path(tree), declared_constraints(tree)
        ):
            if constraint is not None or eqx.is_array(leaf):
                weights[part + jax.tree_util.keystr(path)] = Weight(leaf, constraint)
    return weights


def with_weights(events: Events, values: list[Any]) -> Events:
    """`values` holds one for each of `weights_of(events)`, in that order."""
    remaining = iter(values)
    parts = {
        name: events.parts[name].with_arrays([next(remaining) for _ in events.parts[name].arrays])
        for name in PARTS
    }
    return replace(events, parts=events.parts | parts)
