"""Checks a network that allows any order, by running it in random orders."""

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
from .event_under_test import EventUnderTest
from .report import Result

_NUM_ORDERS = 8
_NUM_DRAWS = 256


def check_orders(
    subject: EventUnderTest, as_distribution: Callable[[Events], Distribution]
) -> Result:
    """Tests causality and the cache in a random order, and reports how far the orders disagree."""

    def with_order(order: np.ndarray) -> EventUnderTest:
        packed_order = Packed.of(encode_order(order), [1])  # type: ignore[arg-type]
        events = replace(subject.events, order=packed_order)
        return EventUnderTest(events, as_distribution(events), subject.rng)

    reorderings = [with_order(subject.rng.permutation(subject.steps)) for _ in range(_NUM_ORDERS)]
    for check in (check_causality, check_incremental):
        result = check(reorderings[0])
        if not result.passed:
            return Result(False, f"in a random order, {result.message}")
    values = subject.run(Event.to_stored, subject.draws[:_NUM_DRAWS])
    log_probs = np.asarray(subject.distribution.log_prob(values), float)
    reordered_log_probs = np.stack([other.distribution.log_prob(values) for other in reorderings])
    differences = log_probs - reordered_log_probs
    if np.isnan(differences).any():
        return Result(False, "in a random order, `log_prob` is NaN for some of the model's draws")
    return Result(
        True,
        f"each order has its own joint. On {len(values)} draws, `log_prob` in {_NUM_ORDERS} random "
        f"orders is {np.abs(differences).mean():.3g} nats from this order's on average, and "
        f"{differences.mean():.3g} lower (the KL divergence)",
    )
