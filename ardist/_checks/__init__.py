"""Runs the checks of `AutoregressiveDistribution.check`, and gathers their results in a report."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from numpyro.distributions import Distribution

from .._core.batch import Events
from .._core.event import Event
from .._util.arrays import as_key, is_concrete
from .._util.compat import is_eager
from ..networks._adapter import as_network
from .causality import check_causality, find_randomness
from .consistency import check_chain_rule, check_incremental
from .event_under_test import EventUnderTest, unpadded
from .orders import check_orders
from .quadrature import integrate
from .report import Report, Result, skip
from .scale import find_transform_fault, on_the_models_scale
from .statistics import FALSE_ALARM_RATE, check_normalization, check_sampling

CHECK_NAMES = ("causality", "normalization", "chain_rule", "sampling", "incremental")
MAX_SERIES = 8
_NO_SAMPLER = skip("it needs draws, and the head has no sampler")


def run_checks(
    key: PRNGKeyArray, events: Events, as_distribution: Callable[[Events], Distribution]
) -> Report:
    """Checks up to `MAX_SERIES` evenly spaced series, and reports each check's worst result.

    `as_distribution` wraps `Events` in the public class, which this package cannot import.
    """
    if not (is_eager() and is_concrete(key, events)):
        raise TypeError("`check` needs concrete numbers. Call it outside `jit`, `vmap` and `grad`.")
    batch_shape = events.shape
    batch_size = math.prod(batch_shape)
    if batch_size == 0 or events.layout.steps == 0:
        return Report(dict.fromkeys(CHECK_NAMES, skip("there are no steps")))
    num_series = min(batch_size, MAX_SERIES)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(as_key(key))))
    worst_results: dict[str, Result] = {}
    for flat_index in np.linspace(0, batch_size - 1, num_series).astype(int):
        index = tuple(int(i) for i in np.unravel_index(flat_index, batch_shape))
        results = _check_series(unpadded(events.member(index)), as_distribution, rng, num_series)
        for name, result in results.items():
            if batch_shape and not result.skipped:
                scope = (
                    f"{num_series} of {batch_size} series" if result.passed else f"series {index}"
                )
                result = replace(result, message=f"{result.message}; in {scope}")
            if name not in worst_results or _severity(result) > _severity(worst_results[name]):
                worst_results[name] = result
    return Report(worst_results)


def _severity(result: Result) -> int:
    if result.skipped:
        return 0
    return 1 if result.passed else 2


def _check_series(
    events: Events,
    as_distribution: Callable[[Events], Distribution],
    rng: np.random.Generator,
    num_series: int,
) -> dict[str, Result]:
    """Runs every check on one series, which has no batch axes and no padding."""
    untransformed_events = on_the_models_scale(events)
    has_sampler = events.layout.has_sampler
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Out-of-support")
        # Validation is off, because enumeration scores outcomes that some positions cannot take.
        d = as_distribution(untransformed_events).replace(validate_args=False)
        examples = None if has_sampler else untransformed_events.map(Event.filler)[None]
        subject = EventUnderTest(untransformed_events, d, rng, examples)
        results = _run_main_checks(subject, num_series)
        has_density = not results["chain_rule"].skipped
        if as_network(d.network).traits.reads_positions and has_density and has_sampler:
            results["orders"] = check_orders(subject, as_distribution)
        if events.transform is not None and has_sampler:
            fault = find_transform_fault(events, subject)
            if fault is not None:
                results["normalization"] = fault
    return results


def _run_main_checks(subject: EventUnderTest, num_series: int) -> dict[str, Result]:
    """Returns a result for each of `CHECK_NAMES`. The series share the false-alarm rate."""
    randomness = find_randomness(subject)
    if randomness is not None:
        return dict.fromkeys(CHECK_NAMES, skip("the network is random")) | {"causality": randomness}
    # These skips remain only for a head that has a sampler but no density.
    results = dict.fromkeys(CHECK_NAMES, skip("at temperature 0 a continuous head has no density"))
    results["causality"] = check_causality(subject)
    results["incremental"] = check_incremental(subject)
    if not subject.events.layout.has_sampler:
        results["chain_rule"] = check_chain_rule(subject)
        results["sampling"] = _NO_SAMPLER
        is_small = subject.enumeration is not None
        results["normalization"] = check_normalization(subject, None) if is_small else _NO_SAMPLER
    elif subject.events.layout.has_density:
        integrals = integrate(subject)
        results["normalization"] = check_normalization(subject, integrals)
        results["chain_rule"] = check_chain_rule(subject)
        results["sampling"] = check_sampling(subject, integrals, FALSE_ALARM_RATE / num_series)
    return results
