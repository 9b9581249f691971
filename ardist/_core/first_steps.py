"""Checks that a network can start from its prefix, and that a start from zeros does no harm."""

from __future__ import annotations

from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Float

from .._util.float64 import widened
from .._util.packing import Packed
from ..heads._interface import name_of
from .batch import Events
from .event import Event

# In units of the series' changes, the largest error that the start may cause.
_LARGEST_ERROR = 10


class CannotStart(ValueError):
    """The network cannot start from the prefix of the series at `index` of the batch."""

    def __init__(self, reason: str, index: tuple[int, ...] = ()) -> None:
        super().__init__(reason + (f" (Series {index}.)" if index else ""))
        self.reason, self.index = reason, index


def check_start(events: Events) -> None:
    """Raises if the network cannot start from the prefix. All of `events` must be concrete."""
    if events.layout.steps == 0:
        return
    if not (can_start := np.asarray(_first_step(events).map(Event.can_start))).all():
        index = tuple(np.argwhere(~can_start)[0].tolist())
        raise CannotStart(_why_not(events.member(index)), index)


def _why_not(events: Events) -> str:
    """In the precision in which the network runs, since that decides how long a prefix must be."""
    if not events.layout.in_float64:
        return events.event(()).why_not()
    with jax.enable_x64():
        return replace(widened(events), layout=events.layout.widened()).event(()).why_not()


def _first_step(events: Events) -> Events:
    """Without the later steps, so that series of every length share one compiled check."""
    layout, events = events.layout, events.aligned()
    if events.order is not None or events.prefix is None or len(layout.position_shape) > 1:
        return events
    covariates, rows = events.covariates, (..., slice(layout.prefix_size + 1), slice(None))
    if covariates is not None:
        covariates = Packed.of(jax.device_put(np.asarray(covariates.value)[rows]), [2])
    layout = replace(layout, position_shape=(1,))
    events = replace(events.expand(events.shape), lengths=None, observed=None)
    return replace(events, covariates=covariates, layout=layout)


def refuse_jump_from_zero(
    name: str, series: Float[np.ndarray, "series steps entries"], share: float, events: Events
) -> None:
    """`share` is the network's `start_error`, and `series` has NaN where there is no value."""
    network, before = events.adapted_network, events.layout.prefix_size
    first, changes = np.abs(series[:, 0]), np.diff(series, axis=1)
    exists = ~np.isnan(changes)
    with np.errstate(invalid="ignore", over="ignore"):
        noise = np.sqrt(np.square(changes).sum(1, where=exists) / exists.sum(1))
    # If the series really started from zero, its second change is nearly as large as its first.
    is_misled = (share * first > _LARGEST_ERROR * noise) & (np.abs(changes[:, 0]) < first / 5)
    if (is_misled := is_misled & (noise > 0)).any():
        raise ValueError(
            f"{name_of(network)} starts from values of 0, but {name} starts near "
            f"{series[:, 0][is_misled][0]:.4g}, and changes by about {noise[is_misled][0]:.2g} in "
            f"a step. With a `prefix` of {before} values, that jump would pass for an error. Move "
            "more values into `prefix`, centre the data with `transform=`, or use "
            "`filters.SARIMA`, whose start is exact."
        )
