"""The checks that `AutoregressiveDistribution.check` runs."""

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
from .event_under_test import Subject, unpadded
from .orders import check_orders
from .quadrature import integrate
from .report import Report, Result, skip
from .scale import on_the_models_scale, transform_fault
from .statistics import FALSE_ALARM_RATE, check_normalization, check_sampling

NAMES = ("causality", "normalization", "chain_rule", "sampling", "incremental")
MAX_MEMBERS = 8
_NO_SAMPLER = skip("it needs draws, and the head has no sampler")


def run_checks(
    key: PRNGKeyArray, events: Events, as_distribution: Callable[[Events], Distribution]
) -> Report:
    if not (is_eager() and is_concrete(key, events)):
        raise TypeError("`check` needs concrete numbers. Call it outside `jit`, `vmap` and `grad`.")
    shape = events.shape
    if (size := math.prod(shape)) * events.layout.steps == 0:
        return Report(dict.fromkeys(NAMES, skip("there are no steps")))
    chosen = np.linspace(0, size - 1, min(size, MAX_MEMBERS)).astype(int)
    results: dict[str, Result] = {}
    rng = np.random.default_rng(np.asarray(jax.random.key_data(as_key(key))))
    for flat in chosen:
        index = tuple(int(i) for i in np.unravel_index(flat, shape))
        given = unpadded(events.member(index))
        member = on_the_models_scale(given)
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.filterwarnings("ignore", "Out-of-support")
            # Enumeration scores outcomes that some positions cannot take.
            d = as_distribution(member).replace(validate_args=False)
            examples = None if member.layout.has_sampler else member.map(Event.filler)[None]
            found = _check_one(subject := Subject(member, d, rng, examples), len(chosen))
            is_usable = not found["chain_rule"].skipped
            if as_network(d.network).traits.reads_positions and is_usable and examples is None:
                found["orders"] = check_orders(subject, as_distribution)
            if (
                given.transform is not None
                and examples is None
                and (fault := transform_fault(given, subject)) is not None
            ):
                found["normalization"] = fault
        for name, result in found.items():
            if shape and not result.skipped:
                where = f"{len(chosen)} of {size} series" if result.passed else f"series {index}"
                result = replace(result, message=f"{result.message}; in {where}")
            if name not in results or _severity(result) > _severity(results[name]):
                results[name] = result
    return Report(results)


def _severity(result: Result) -> int:
    return 0 if result.skipped else 1 if result.passed else 2


def _check_one(subject: Subject, members: int) -> dict[str, Result]:
    if (random := find_randomness(subject)) is not None:
        return dict.fromkeys(NAMES, skip("the network is random")) | {"causality": random}
    results = dict.fromkeys(NAMES, skip("at temperature 0 a continuous head has no density"))
    results |= {"causality": check_causality(subject), "incremental": check_incremental(subject)}
    if not subject.events.layout.has_sampler:
        results["chain_rule"], results["sampling"] = check_chain_rule(subject), _NO_SAMPLER
        is_small = subject.enumeration is not None
        results["normalization"] = check_normalization(subject, None) if is_small else _NO_SAMPLER
    elif subject.events.layout.has_density:
        integrals = integrate(subject)
        results["normalization"] = check_normalization(subject, integrals)
        results["chain_rule"] = check_chain_rule(subject)
        results["sampling"] = check_sampling(subject, integrals, FALSE_ALARM_RATE / members)
    return results
