"""Finds a model that carries later values of a bare array into earlier steps.

A refit cuts the likelihood, but the model's own code still gets the whole series, and may take a
scale, a prior or a prefix from it. So the later values are changed, and all that a forecast rests
on must stay as it was.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from .._data.rewriting import Put, changed, members, numbers_in, put_inside
from .._numpyro.continuation import is_series
from .._numpyro.latent_gaps import Gaps
from .._numpyro.sites import GAPS, Trace, observed_series, scored_steps, unwrap
from .._util.arrays import leading
from ..distribution import AutoregressiveDistribution, layout_of
from .model_copies import Variable, closed_over, entries
from .refits import CANNOT_RUN, Refits
from .views import cut_trace

Facts = dict[str, np.ndarray]
_TERMS = "the earlier values or terms"


class Verdict(NamedTuple):
    """What came of one change to a variable, which did reach a series."""

    leak: str | None  # the fact that moved with it
    is_sure: bool  # that it changed the future alone


def _facts(trace: Trace, refits: Refits, origin: int, horizon: int) -> Facts:
    """All that the posterior and the forecast at `origin` are made of, at one draw."""
    facts, cutoffs = {}, refits.cutoffs(origin)
    for name, site in trace.items():
        if site["type"] != "sample" or isinstance(site["fn"], Gaps):
            continue
        d = unwrap(site["fn"])[0]
        if d is None or name not in cutoffs:
            facts[f"the density of '{name}'"] = site["fn"].log_prob(site["value"])
            continue
        for i, leaf in enumerate(jax.tree.leaves(d.transform)):
            facts[f"parameter {i} of the `transform` of '{name}'"] = leaf
        if d.prefix is not None:
            facts[f"the `prefix` of '{name}'"] = d.prefix
        if d.covariates is not None:
            end = (
                layout_of(d).prefix_size
                + cutoffs[name][..., None]
                + horizon * (name == refits.name)
            )
            is_used = (np.arange(d.covariates.shape[-2]) < end)[..., None]
            facts[f"the `covariates` of '{name}'"] = np.where(is_used, d.covariates, 0)
        terms = _flat_steps(np.asarray(d.step_log_probs(site["value"])), d)
        is_past = refits.first_to_see[name] <= origin
        facts[f"{_TERMS} of '{name}'"] = np.where(is_past, terms, 0)
    return {name: np.asarray(values, float) for name, values in facts.items()}


def _values(trace: Trace, refits: Refits) -> Facts:
    return {
        name: np.where(trace[name]["infer"].get(GAPS, False), np.nan, trace[name]["value"])
        for name in refits.sizes
    }


def _another_future(values: np.ndarray, axis: int, cutoff: int) -> np.ndarray:
    """NaN, but for a new value in place of each from `cutoff` on.

    An earlier value is sure to be in the support. The least is tried first.
    """
    values = np.moveaxis(values, axis, -1)
    least = np.fmin.reduce(values[..., :cutoff], -1, keepdims=True, initial=np.nan)
    most = np.fmax.reduce(values[..., :cutoff], -1, keepdims=True, initial=np.nan)
    is_later = (np.arange(values.shape[-1]) >= cutoff) & np.isfinite(values + least)
    new = next((x for x in (least, most) if np.any(is_later & (values != x))), least + 1)
    return np.moveaxis(np.where(is_later, new, np.nan), -1, axis)


class _Search:
    """Tries each array in some variables. `tested` lists the series that it changed."""

    def __init__(self, refits: Refits, arguments: dict, origin: int, horizon: int) -> None:
        self.refits, self.arguments, self.origin, self.horizon = refits, arguments, origin, horizon
        self.expected = _facts(refits.trace, refits, origin, horizon)
        self.series = _values(refits.trace, refits)
        self.tested: set[str] = set()

    def _run(self, variable: Variable, value: Any, read: Callable[[Trace], Any]) -> Any:
        posterior = self.refits.posterior
        try:
            with variable.holding(value):
                given = dict(self.arguments)
                args = tuple(given.pop(i) for i in range(len(posterior.args)))
                return read(replace(posterior, args=args, kwargs=given).first_trace())
        except CANNOT_RUN:  # So the change was not one of its series.
            return None

    def _judge(self, is_sure: bool, trace: Trace) -> Verdict | None:
        """None if no series changed at all."""
        now = _values(trace, self.refits)
        if not (names := {n for n, before in self.series.items() if not _agree(before, now[n], 0)}):
            return None
        found = _facts(trace, self.refits, self.origin, self.horizon)
        self.tested |= names
        # Other later values may give the terms another program, which rounds otherwise.
        moved = (
            k
            for k, fact in self.expected.items()
            if not _agree(fact, found[k], 1e-5 * k.startswith(_TERMS))
        )
        return Verdict(next(moved, None), is_sure)

    def _traced_future(self, values: np.ndarray, run: Callable[..., Any]) -> np.ndarray | None:
        """Numbers the entries, and sees where the numbers come out in the series.

        That finds the future however the model selects and sorts, unless it computes on the values.
        """
        numbers = np.arange(values.size).reshape(values.shape) + 1.0
        read = partial(_values, refits=self.refits)
        found = run(np.where(np.isfinite(values), numbers, np.nan), read) or {}
        new = np.full(values.size, np.nan)
        for name, seen in found.items():
            before = self.series[name]
            if seen.shape != before.shape:
                return None
            is_own = np.isfinite(before) & (seen != before)
            if not np.isin(seen[is_own], numbers).all():
                return None
            entries = seen[is_own].astype(int) - 1
            if not np.allclose(values.flat[entries], before[is_own], rtol=1e-6, atol=0):
                return None
            axis = -observed_series(self.refits.trace)[name].event_dim
            cutoff = int(np.min(self.refits.cutoffs(self.origin)[name]))
            new[entries] = _another_future(before, axis, cutoff)[is_own]
        return None if np.isnan(new).all() else new.reshape(values.shape)

    def _verdicts(self, variable: Variable, data: Any, put: Put) -> Iterator[Verdict | None]:
        """One for each way to read `data` as holding a series."""

        def run(new: np.ndarray, read: Callable[[Trace], Any]) -> Any:
            return self._run(variable, put(changed(data, new)), read)

        if is_series(data):  # An argument is cut at each origin, and any other is refused.
            return
        values, steps = numbers_in(data), layout_of(self.refits.d).steps
        if values is not None and values.size >= min(self.refits.sizes.values()):
            if (new := self._traced_future(values, run)) is not None:
                yield run(new, partial(self._judge, True))
                return
            # Any axis that is long enough may be time, with the series at its end.
            for axis in (axis for axis, size in enumerate(values.shape) if size >= steps):
                cutoff = values.shape[axis] - steps + self.origin
                yield run(_another_future(values, axis, cutoff), partial(self._judge, False))
        for member, put_member in members(data):
            yield from self._verdicts(variable, member, partial(put_inside, put, put_member))

    def refuse_leaks(self, variables: list[Variable]) -> set[str]:
        """Returns the series that it found, and so could test."""
        for variable in variables:
            verdicts = list(filter(None, self._verdicts(variable, variable.value, lambda new: new)))
            leaks = [leak for leak, is_sure in verdicts if leak and is_sure]
            # A guessed reading may change the past too. So one that finds nothing clears them all.
            if all(leak for leak, _ in verdicts):
                leaks += [leak for leak, _ in verdicts if leak]
            if leaks:
                raise ValueError(
                    f"The forecast from step {self.origin} would see its future: {leaks[0]} "
                    f"changes with the later values of the model's {variable.name}. Take scales, "
                    "priors and the prefix from the values before `min_observations` alone, or "
                    "pass the data to `mcmc.run` as a `TimeSeries`, which is cut at each origin."
                )
        return self.tested


def refuse_leaks(refits: Refits, origins: Sequence[int], horizon: int) -> None:
    """Raises if a forecast depends on later values, or if that cannot be tested."""
    outside = list(closed_over(refits.posterior.model))
    if refits.series_arguments:
        _refuse_uncut_aliases(refits, outside, origins[0])
    untested = {name for name in refits.sizes if _has_a_future(refits, name, origins[0])}
    untested -= refits.of_arguments.keys()
    if untested and refits.series_arguments:  # The model may compute a series from those.
        whole, past = (
            _values(trace, refits) for trace in (refits.trace, cut_trace(refits, origins[0]))
        )
        untested = {name for name in untested if _agree(whole[name], past[name], 0)}

    arguments = dict(enumerate(refits.posterior.args)) | refits.posterior.kwargs

    def search(variables: list[Variable]) -> set[str]:
        searches = (_Search(refits, arguments, origin, horizon) for origin in origins)
        return set().union(*(own.refuse_leaks(variables) for own in searches))

    leaves = jax.tree.leaves(list(arguments.values()), is_series)
    if not all(is_series(x) or np.isscalar(x) for x in leaves):
        untested -= search([own.with_aliases(outside) for own in entries("argument", arguments)])
    if untested:
        untested -= search(outside)
    if untested:
        raise ValueError(
            f"The data of {sorted(untested)} are not among the model's arguments, so a scale, "
            "prior or prefix might be taken from their later values unseen. Pass them to "
            "`mcmc.run` as a `TimeSeries`, an array or a frame, and select them in the model."
        )


def _refuse_uncut_aliases(refits: Refits, outside: list[Variable], origin: int) -> None:
    """Only the argument is cut, so no density may rest on another name for the same series."""

    def densities() -> Facts:
        return {
            name: np.asarray(site["fn"].log_prob(site["value"]))
            for name, site in cut_trace(refits, origin).items()
            if site["type"] == "sample"
        }

    for whole, past in zip(refits.series_arguments, refits.past(origin)):
        for variable in (variable for variable in outside if variable.value is whole):
            with variable.holding(past):
                expected = densities()
            for name, found in densities().items():
                if name not in expected or not _agree(expected[name], found, 0):
                    raise ValueError(
                        f"The forecast from step {origin} would see its future: the density of "
                        f"'{name}' changes with the model's {variable.name}, which is the whole "
                        "`TimeSeries`. Read it from the model's argument, which is cut."
                    )


def _has_a_future(refits: Refits, name: str, origin: int) -> bool:
    is_scored = scored_steps(refits.trace[name])
    is_scored = _flat_steps(is_scored, observed_series(refits.trace)[name])
    return bool(np.any(is_scored & (refits.first_to_see[name] > origin)))


def _flat_steps(terms: np.ndarray, d: AutoregressiveDistribution) -> np.ndarray:
    return terms.reshape(*leading(terms, len(layout_of(d).position_shape)), -1)


def _agree(a: np.ndarray, b: np.ndarray, tolerance: float) -> bool:
    return a.shape == b.shape and np.allclose(a, b, tolerance, tolerance, equal_nan=True)
