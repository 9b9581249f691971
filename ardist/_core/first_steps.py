"""Checks that a network can start from its prefix, and that a start from zeros does no harm."""

from __future__ import annotations

from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Float

from .._util.float64 import as_float64_tree
from .._util.packing import Packed
from ..heads._interface import name_of
from .batch import Events
from .event import Event

# The largest error that a start from zeros may cause, as a multiple of the series' typical change.
_MAX_START_ERROR = 10


class CannotStart(ValueError):
    """The network cannot start from the prefix of the series at `index` of the batch."""

    def __init__(self, reason: str, index: tuple[int, ...] = ()) -> None:
        super().__init__(reason + (f" (Series {index}.)" if index else ""))
        self.reason = reason
        self.index = index


def check_start(events: Events) -> None:
    """Raises if the network cannot start from the prefix. All of `events` must be concrete."""
    if events.layout.steps == 0:
        return
    can_start = np.asarray(_cut_to_first_step(events).map(Event.can_start))
    if not can_start.all():
        index = tuple(np.argwhere(~can_start)[0].tolist())
        raise CannotStart(_why_cannot_start(events.member(index)), index)


def _why_cannot_start(events: Events) -> str:
    """Asks the network why one series cannot start.

    The network is asked in the precision in which it runs, because the precision decides how long
    a prefix must be.
    """
    if not events.layout.in_float64:
        return events.event(()).why_cannot_start()
    with jax.enable_x64():
        float64_events = replace(as_float64_tree(events), layout=events.layout.widened())
        return float64_events.event(()).why_cannot_start()


def _cut_to_first_step(events: Events) -> Events:
    """Drops the later steps if possible, so that series of all lengths share one compiled check."""
    layout = events.layout
    events = events.aligned()
    if events.order is not None or events.prefix is None or len(layout.position_shape) > 1:
        return events
    covariates = events.covariates
    if covariates is not None:
        first_rows = np.asarray(covariates.value)[..., : layout.prefix_size + 1, :]
        covariates = Packed.of(jax.device_put(first_rows), [2])
    layout = replace(layout, position_shape=(1,))
    events = replace(events.expand(events.shape), lengths=None, observed=None)
    return replace(events, covariates=covariates, layout=layout)


def refuse_jump_from_zero(
    name: str,
    series: Float[np.ndarray, "series steps entries"],
    start_error: float,
    events: Events,
) -> None:
    """Raises if the network's lags of zero would cause a large error at the start of a series.

    Args:
        name: How the error message refers to the data.
        series: The data on the model's scale, with NaN where there is no value.
        start_error: The network's `start_error`, which is a share of the series' level.
        events: The distribution's arguments.
    """
    level = np.abs(series[:, 0])
    changes = np.diff(series, axis=1)
    has_change = ~np.isnan(changes)
    with np.errstate(invalid="ignore", over="ignore"):
        typical_change = np.sqrt(np.square(changes).sum(1, where=has_change) / has_change.sum(1))
    is_error_large = start_error * level > _MAX_START_ERROR * typical_change
    # If the series really started from zero, its second change is nearly as large as its first.
    is_jump = np.abs(changes[:, 0]) < level / 5
    is_refused = is_error_large & is_jump & (typical_change > 0)
    if is_refused.any():
        raise ValueError(
            f"{name_of(events.adapted_network)} starts from values of 0, but {name} starts near "
            f"{series[:, 0][is_refused][0]:.4g}, and changes by about "
            f"{typical_change[is_refused][0]:.2g} in a step. With a `prefix` of "
            f"{events.layout.prefix_size} values, that jump would pass for an error. Move more "
            "values into `prefix`, centre the data with `transform=`, or use `filters.SARIMA`, "
            "whose start is exact."
        )
