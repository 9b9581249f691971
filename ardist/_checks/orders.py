"""Checks a network that allows any order in random ones, and measures how far they disagree."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpyro.distributions import Distribution

from .._core.batch import Events
from .._core.event import Event
from .._core.layout import encode_order
from .._util.packing import Packed
from .causality import check_causality
from .consistency import check_incremental
from .event_under_test import Subject
from .report import Result

_ORDERS, _DRAWS = 8, 256


def check_orders(subject: Subject, as_distribution: Callable[[Events], Distribution]) -> Result:
    def in_order(order: np.ndarray) -> Subject:
        code = Packed.of(encode_order(order), [1])  # type: ignore[arg-type]
        events = replace(subject.events, order=code)
        return Subject(events, as_distribution(events), subject.rng)

    others = [in_order(subject.rng.permutation(subject.steps)) for _ in range(_ORDERS)]
    for check in (check_causality, check_incremental):
        if not (result := check(others[0])).passed:
            return Result(False, f"in a random order, {result.message}")
    values = subject.run(Event.to_stored, subject.draws[:_DRAWS])
    own = np.asarray(subject.distribution.log_prob(values), float)
    differences = own - np.stack([other.distribution.log_prob(values) for other in others])
    if np.isnan(differences).any():
        return Result(False, "in a random order, `log_prob` is NaN for some of the model's draws")
    return Result(
        True,
        f"each order has its own joint. On {len(values)} draws, `log_prob` in {_ORDERS} random "
        f"orders is {np.abs(differences).mean():.3g} nats from this order's on average, and "
        f"{differences.mean():.3g} lower (the KL divergence)",
    )
