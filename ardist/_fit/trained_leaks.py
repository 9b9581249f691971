"""`fit` never returns a network that leaks, though training can make one of a causal network."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._checks.causality import find_leak
from .._util.weights import modules_of
from ..distribution import AutoregressiveDistribution, events_of, layout_of, with_events
from .history import Weights
from .losses import Dataset
from .unconstrained import with_fitted

_MOST_EVENTS = 4


def refuse_leak_at_start(data: Dataset) -> None:
    if (leak := _leak(data, data.d)) is not None:
        raise ValueError(f"The network is not causal, so it has no likelihood to maximise. {leak}")


def refuse_trained_leak(data: Dataset, start: dict[str, Any], fitted: Weights) -> None:
    """Names the arrays whose fitted values cause the leak, by adding one at a time to the start."""
    if (leak := _leak(data, with_fitted(data.d, fitted))) is None:
        return
    harmless: Weights = {}
    # A mask comes after the weights, since its leak shows only through those.
    for name in sorted(fitted, key=lambda name: len(np.unique(start[name])) == 2):
        if _leak(data, with_fitted(data.d, harmless | {name: fitted[name]})) is None:
            harmless[name] = fitted[name]
    culprits = sorted(fitted.keys() - harmless.keys())
    raise ValueError(
        f"Training made a causal network leak, by changing {culprits}. If those are masks, make "
        "them boolean, put them behind `jax.lax.stop_gradient`, or name only the other arrays in "
        f"`trainable=`. {leak}"
    )


def _leak(data: Dataset, d: AutoregressiveDistribution) -> str | None:
    if _is_causal_by_construction(d) or jax.process_count() > 1:
        return None
    events, values = jax.device_get((events_of(d).expand(data.shape), data.values))
    values, count = np.broadcast_to(values, data.shape + d.event_shape), math.prod(data.shape)
    for flat in np.linspace(0, count - 1, min(count, _MOST_EVENTS)).astype(int):
        index = tuple(map(int, np.unravel_index(flat, data.shape)))
        if leak := find_leak(events.member(index), values[index], partial(with_events, d)):
            return leak
    return None


def _is_causal_by_construction(d: AutoregressiveDistribution) -> bool:
    """Whether the network holds no class and no function of the user's, and trusts no order."""
    layout, network = layout_of(d), events_of(d).adapted_network
    classes = [type(module) for _, module in modules_of({"network": d.network})]
    return (
        bool(classes)
        and all(kind.__module__.startswith("ardist.") for kind in classes)
        and not any(map(callable, jax.tree.leaves(d.network, _is_function)))
        and network.required_order(layout.prefix_size, layout.steps) is None
    )


def _is_function(node: object) -> bool:
    return callable(node) and not isinstance(node, eqx.Module)
