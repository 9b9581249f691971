"""How `fit` treats a model, given what its parts declare."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum, auto
from typing import Any, Literal

import numpy as np

from .._util.arrays import is_concrete
from .._util.weights import hints_in
from ..distribution import AutoregressiveDistribution, events_of, layout_of, with_events
from .losses import Dataset
from .unconstrained import all_weights

FEW_WEIGHTS = 200


class Kind(Enum):
    """The kinds of fit, which differ in their defaults and in what they promise."""

    STATISTICAL = auto()  # The result must be the maximum of the likelihood.
    NEURAL = auto()  # It would overfit, so it gets a validation set and weight decay.
    OTHER = auto()  # It gets neither. It is a large table, or its loss is random.


def kind_of(data: Dataset, trained: dict[str, Any]) -> Kind:
    weights, is_small = all_weights(data.d), count_numbers(trained) <= FEW_WEIGHTS
    are_declared = all(weights[name].constraint is not None for name in trained)
    denies_being_neural = any(hints.is_neural is False for hints in hints_in(data.d.network))
    if not (are_declared or denies_being_neural) and (has_neural_part(data.d) or not is_small):
        return Kind.NEURAL
    if (are_declared or is_small) and not data.has_random_loss:
        return Kind.STATISTICAL
    return Kind.OTHER


def count_numbers(weights: dict[str, Any]) -> int:
    return sum(map(np.size, weights.values()))


def has_neural_part(d: AutoregressiveDistribution) -> bool:
    """Whether the network, or one that it wraps, says that it is neural."""
    return any(hints.is_neural for hints in hints_in(d.network))


def forgets(d: AutoregressiveDistribution) -> bool:
    return any(hints.forgets for hints in hints_in(d.network))


def reads(d: AutoregressiveDistribution, form: Literal["rescaled", "encoded"]) -> bool:
    """Whether a wrapper in the network puts the values into this form."""
    return any(hints.reads == form for hints in hints_in(d.network))


def is_scale_equivariant(data: Dataset) -> bool:
    """Whether doubling the data only lowers the density of a typical value by its Jacobian."""
    if reads(data.d, "rescaled"):
        return True
    if layout_of(data.d).has_masses or data.d.transform is not None:
        return False
    first = (0,) * len(data.shape)
    events = events_of(data.d).member(first)
    x = np.broadcast_to(data.values, data.shape + data.d.event_shape)[first]
    prefix = events.prefix and events.prefix.with_arrays([2 * events.prefix.value])
    original, doubled = (
        with_events(data.d, version).replace(validate_args=False)
        for version in (events, replace(events, prefix=prefix))
    )
    changes = np.asarray(doubled.step_log_probs(2 * x) - original.step_log_probs(x))[events.counted]
    return bool(np.median(np.abs(changes + np.log(2) * np.prod(data.d.step_shape))) < 1e-3)


def window_prefix_size(data: Dataset, window: int) -> int:
    """The most rows before a window that its network is given."""
    d = data.d
    whole, memory = layout_of(d).prefix_size + data.steps - 1, events_of(d).memory
    if memory is None:  # If it forgets by degrees, its backpropagation is truncated.
        memory = window if forgets(d) else whole
    if reads(d, "rescaled") and is_concrete(data.values, has_value := events_of(d).has_value):
        # Through a run of zeros it keeps the scale of the values before them.
        is_zero = (np.asarray(data.values) == 0) & np.asarray(has_value)
        steps = np.arange(data.steps)
        memory += int((steps - np.maximum.accumulate(np.where(is_zero, -1, steps), -1)).max())
    return min(memory, whole)


def steps_to_restart(d: AutoregressiveDistribution) -> int:
    """How many steps after a gap a window reads without scoring them, as a new prefix."""
    if has_neural_part(d):  # It learns to predict from a short past too.
        return 1
    memory = events_of(d).memory
    return max(layout_of(d).prefix_size, 1) if memory is None else memory
