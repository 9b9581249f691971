"""The functions through which the other packages reach the private state of a distribution."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Array
from numpyro.distributions import Distribution

from .._core.batch import Events, Ranked
from .._core.layout import Layout
from .._data.containers import Data
from .._data.labels import Labels
from .autoregressive import AutoregressiveDistribution, D


def events_of(d: AutoregressiveDistribution) -> Events:
    return d._events


def layout_of(d: AutoregressiveDistribution) -> Layout:
    return d._events.layout


def labels_of(d: AutoregressiveDistribution) -> Labels:
    return d._labels


def from_events(events: Events, labels: Labels) -> AutoregressiveDistribution:
    """Builds a distribution from arguments that have been checked already."""
    d = AutoregressiveDistribution.__new__(AutoregressiveDistribution)
    d._events = events
    d._labels = labels
    Distribution.__init__(d, validate_args=d._validate_args)
    return d


def with_events(d: D, events: Events, labels: Labels | None = None) -> D:
    """Returns a copy of `d` that holds `events`, and `labels` if they are passed."""
    return d._with_events(events, labels)


def with_arguments(d: D, **arguments: Any) -> D:
    """Does what `d.replace` does, but keeps the programs that were compiled for `d`.

    The new arguments must be derived from those of `d`, and bring no new user code.
    """
    return d._replace(**arguments)


def read_data(
    d: D, name: str, value: Data, *, with_gaps: bool = False, reorders: bool = False
) -> tuple[D, Array]:
    """Does what `read_unrounded` does, and rounds the array to JAX's precision."""
    return d._read(name, value, with_gaps=with_gaps, reorders=reorders)


def read_unrounded(
    d: D, name: str, value: Data, *, with_gaps: bool = False, reorders: bool = False
) -> tuple[D, Array | np.ndarray]:
    """Returns `d` with the labels of `value`, and `value` as an array with all its digits.

    `AutoregressiveDistribution._read_unrounded` describes the arguments.
    """
    return d._read_unrounded(name, value, with_gaps=with_gaps, reorders=reorders)


def checked_data(d: AutoregressiveDistribution, name: str, x: Array) -> Ranked:
    """Returns `x` with its event rank. Raises if `x` holds a NaN or a value outside the support."""
    return d._check_values(name, x)


def require_distribution(name: str, d: object) -> None:
    if not isinstance(d, AutoregressiveDistribution):
        raise TypeError(f"`{name}` must be an AutoregressiveDistribution, but got {d!r:.80}.")
