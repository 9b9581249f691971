"""Makes sure that `fit` never returns a network that leaks, that is, reads its own future.

A causal network can start to leak in training, for example if its masks are arrays of floats.
"""

from __future__ import annotations

import math
from functools import partial

import equinox as eqx
import jax
import numpy as np

from .._checks.causality import find_leak
from .._util.weights import modules_of
from ..distribution import AutoregressiveDistribution, events_of, layout_of, with_events
from .history import Weights
from .losses import Dataset
from .unconstrained import WeightValues, with_fitted

_MAX_EVENTS_TESTED = 4


def refuse_leak_at_start(data: Dataset) -> None:
    leak = _find_leak_in_data(data, data.d)
    if leak is not None:
        raise ValueError(f"The network is not causal, so it has no likelihood to maximise. {leak}")


def refuse_trained_leak(data: Dataset, start: WeightValues, fitted: Weights) -> None:
    """Raises if the network leaks with the `fitted` weights.

    To name the arrays that cause the leak, it adds the fitted arrays to the start one at a time.
    """
    leak = _find_leak_in_data(data, with_fitted(data.d, fitted))
    if leak is None:
        return
    harmless: Weights = {}
    # An array of two distinct values is probably a mask. Masks are tried last, because a mask's
    # leak may show only through the other fitted weights.
    for name in sorted(fitted, key=lambda name: len(np.unique(start[name])) == 2):
        if _find_leak_in_data(data, with_fitted(data.d, harmless | {name: fitted[name]})) is None:
            harmless[name] = fitted[name]
    culprits = sorted(fitted.keys() - harmless.keys())
    raise ValueError(
        f"Training made a causal network leak, by changing {culprits}. If those are masks, make "
        "them boolean, put them behind `jax.lax.stop_gradient`, or name only the other arrays in "
        f"`trainable=`. {leak}"
    )


def _find_leak_in_data(data: Dataset, d: AutoregressiveDistribution) -> str | None:
    """Tests `d` on a few events of `data`. Returns a description of a leak, or None."""
    if _is_causal_by_construction(d) or jax.process_count() > 1:
        return None
    events, values = jax.device_get((events_of(d).expand(data.shape), data.values))
    values = np.broadcast_to(values, data.shape + d.event_shape)
    num_events = math.prod(data.shape)
    for flat_index in np.linspace(0, num_events - 1, min(num_events, _MAX_EVENTS_TESTED)).astype(
        int
    ):
        index = tuple(map(int, np.unravel_index(flat_index, data.shape)))
        if leak := find_leak(events.member(index), values[index], partial(with_events, d)):
            return leak
    return None


def _is_causal_by_construction(d: AutoregressiveDistribution) -> bool:
    """Returns True if the network has only built-in parts, and requires no particular order."""
    layout = layout_of(d)
    network = events_of(d).adapted_network
    classes = [type(module) for _, module in modules_of({"network": d.network})]
    return (
        bool(classes)
        and all(cls.__module__.startswith("ardist.") for cls in classes)
        and not any(map(callable, jax.tree.leaves(d.network, _is_function)))
        and network.required_order(layout.prefix_size, layout.steps) is None
    )


def _is_function(node: object) -> bool:
    return callable(node) and not isinstance(node, eqx.Module)
