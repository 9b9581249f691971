"""How `fit` treats each kind of network. No network declares this: it follows from what it is."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from .. import networks
from .._util.arrays import is_concrete
from .._util.weights import modules_of
from ..distribution import AutoregressiveDistribution, events_of, layout_of, with_events
from .losses import Dataset
from .unconstrained import all_weights

FEW_WEIGHTS = 200
NEURAL = (
    networks.AnyOrder,
    networks.CausalConv,
    networks.GRU,
    networks.MADE,
    networks.PixelCNN,
    networks.Transformer,
)


def contains(d: AutoregressiveDistribution, kind: type | tuple[type, ...]) -> bool:
    """Whether the network, or one that it wraps, is of this class."""
    return any(isinstance(module, kind) for _, module in modules_of({"network": d.network}))


def is_statistical(d: AutoregressiveDistribution, trained: Iterable[str]) -> bool:
    """Whether every trained weight is a parameter that is declared in `arg_constraints`."""
    weights = all_weights(d)
    return all(weights[name].constraint is not None for name in trained)


def is_neural(d: AutoregressiveDistribution, trained: Iterable[str]) -> bool:
    """Whether it needs a validation set and weight decay, to prevent overfitting."""
    if is_statistical(d, trained) or contains(d, networks.Markov):
        return False
    weights = all_weights(d)
    return contains(d, NEURAL) or sum(np.size(weights[k].value) for k in trained) > FEW_WEIGHTS


def is_scale_equivariant(data: Dataset) -> bool:
    """Whether doubling the data only lowers the density of a typical value by its Jacobian."""
    if contains(data.d, networks.Scaled):
        return True
    if layout_of(data.d).has_masses or data.d.transform is not None:
        return False
    first = (0,) * len(data.shape)
    events = events_of(data.d).member(first)
    x = np.broadcast_to(data.values, data.shape + data.d.event_shape)[first]
    prefix = events.prefix and events.prefix.with_arrays([2 * events.prefix.value])
    own, doubled = (
        with_events(data.d, own).replace(validate_args=False)
        for own in (events, replace(events, prefix=prefix))
    )
    changes = np.asarray(doubled.step_log_probs(2 * x) - own.step_log_probs(x))[events.counted]
    return bool(np.median(np.abs(changes + np.log(2) * np.prod(data.d.step_shape))) < 1e-3)


def window_prefix_size(data: Dataset, window: int) -> int:
    """The most rows before a window that its network is given."""
    d = data.d
    whole, memory = layout_of(d).prefix_size + data.steps - 1, events_of(d).memory
    if memory is None:  # A GRU forgets by degrees, so its backpropagation is truncated.
        memory = window if contains(d, networks.GRU) else whole
    if contains(d, networks.Scaled) and is_concrete(data.values, d.counted):
        # Through a run of zeros it keeps the scale of the values before them.
        is_zero = (np.asarray(data.values) == 0) & np.asarray(d.counted)
        steps = np.arange(data.steps)
        memory += int((steps - np.maximum.accumulate(np.where(is_zero, -1, steps), -1)).max())
    return min(memory, whole)


def steps_to_restart(d: AutoregressiveDistribution) -> int:
    """How many steps after a gap a window reads without scoring them, as a new prefix."""
    if contains(d, NEURAL):  # It learns to predict from a short past too.
        return 1
    memory = events_of(d).memory
    return max(layout_of(d).prefix_size, 1) if memory is None else memory
