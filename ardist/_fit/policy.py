"""Decides how `fit` treats a model, from what the model's parts declare."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum, auto
from typing import Literal

import numpy as np

from .._util.arrays import is_concrete
from .._util.weights import hints_in
from ..distribution import AutoregressiveDistribution, events_of, layout_of, with_events
from .losses import Dataset
from .unconstrained import WeightValues, all_weights

FEW_WEIGHTS = 200  # A network with at most this many entries counts as small.


class Kind(Enum):
    """The kinds of fit, which differ in their defaults and in what they promise."""

    STATISTICAL = auto()  # The result must be the maximum of the likelihood.
    NEURAL = auto()  # The model would overfit, so it gets a validation set and weight decay.
    OTHER = auto()  # A large table, or a model with a random loss. It gets neither safeguard.


def kind_of_fit(data: Dataset, trained: WeightValues) -> Kind:
    """Returns the kind of fit for the weights in `trained`."""
    weights = all_weights(data.d)
    is_small = count_entries(trained) <= FEW_WEIGHTS
    have_constraints = all(weights[name].constraint is not None for name in trained)
    denies_being_neural = any(hints.is_neural is False for hints in hints_in(data.d.network))
    may_be_neural = not (have_constraints or denies_being_neural)
    if may_be_neural and (has_neural_part(data.d) or not is_small):
        return Kind.NEURAL
    if (have_constraints or is_small) and not data.has_random_loss:
        return Kind.STATISTICAL
    return Kind.OTHER


def count_entries(weights: WeightValues) -> int:
    return sum(map(np.size, weights.values()))


def has_neural_part(d: AutoregressiveDistribution) -> bool:
    """Returns True if the network, or a network inside it, declares that it is neural."""
    return any(hints.is_neural for hints in hints_in(d.network))


def has_fading_memory(d: AutoregressiveDistribution) -> bool:
    """Returns True if the network, or a network inside it, has a memory that fades."""
    return any(hints.forgets for hints in hints_in(d.network))


def converts_values_to(d: AutoregressiveDistribution, form: Literal["rescaled", "encoded"]) -> bool:
    """Returns True if a wrapper in the network converts the values to this `form`."""
    return any(hints.reads == form for hints in hints_in(d.network))


def is_scale_equivariant(data: Dataset) -> bool:
    """Returns True if the model is indifferent to the units of the data.

    The test is that doubling the first event lowers the log density of a typical step by exactly
    the log Jacobian.
    """
    if converts_values_to(data.d, "rescaled"):
        return True
    if layout_of(data.d).has_masses or data.d.transform is not None:
        return False
    first_event = (0,) * len(data.shape)
    events = events_of(data.d).member(first_event)
    x = np.broadcast_to(data.values, data.shape + data.d.event_shape)[first_event]
    doubled_prefix = events.prefix
    if doubled_prefix is not None:
        doubled_prefix = doubled_prefix.with_arrays([2 * doubled_prefix.value])
    original, doubled = (
        with_events(data.d, version).replace(validate_args=False)
        for version in (events, replace(events, prefix=doubled_prefix))
    )
    changes = np.asarray(doubled.step_log_probs(2 * x) - original.step_log_probs(x))[events.counted]
    return bool(np.median(np.abs(changes + np.log(2) * np.prod(data.d.step_shape))) < 1e-3)


def window_prefix_size(data: Dataset, window: int) -> int:
    """Returns the most rows that a window gets as its prefix."""
    d = data.d
    longest_past = layout_of(d).prefix_size + data.num_steps - 1
    memory = events_of(d).memory
    if memory is None:  # A network whose memory fades gets truncated backpropagation.
        memory = window if has_fading_memory(d) else longest_past
    if converts_values_to(d, "rescaled") and is_concrete(data.values, events_of(d).has_value):
        # Through a run of zeros, the network keeps the scale of the values before the run.
        is_zero = (np.asarray(data.values) == 0) & np.asarray(events_of(d).has_value)
        steps = np.arange(data.num_steps)
        last_nonzero = np.maximum.accumulate(np.where(is_zero, -1, steps), -1)
        memory += int((steps - last_nonzero).max())
    return min(memory, longest_past)


def steps_to_restart(d: AutoregressiveDistribution) -> int:
    """Returns how many steps after a gap are read as a new prefix, and not scored."""
    if has_neural_part(d):  # A neural network also learns to predict from a short past.
        return 1
    memory = events_of(d).memory
    return max(layout_of(d).prefix_size, 1) if memory is None else memory
