"""Finds a model that carries later values of its data into earlier steps.

A refit cuts the likelihood, but the model's own code still gets the whole series, and may take a
scale, a prior or a prefix from it. So the later values are changed, and all that a forecast rests
on must stay as it was.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from .._base.rewriting import Put, changed, members, numbers_in, put_inside
from .._numpyro.gaps import Gaps
from .._numpyro.replay import Posterior
from .._numpyro.sites import GAPS, Trace, observed_series, unwrap
from .refits import Refits

Facts = dict[str, np.ndarray]


class Verdict(NamedTuple):
    """What came of one change to an argument, which did reach a series."""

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
            unused = refits.steps - origin - horizon * (name == refits.name)
            rows = d.covariates[..., : max(d.covariates.shape[-2] - unused, 0), :]
            facts[f"the `covariates` of '{name}'"] = rows
        terms = np.asarray(d.step_log_probs(site["value"]))
        terms = terms.reshape(-1, refits.sizes[name])[:, : int(cutoffs[name])]
        facts[f"the earlier values or terms of '{name}'"] = terms
    return {name: np.asarray(values, float) for name, values in facts.items()}


def _later_as_least(values: np.ndarray, axis: int, cutoff: int) -> np.ndarray:
    """NaN, but for the least earlier value in place of each value from `cutoff` on."""
    values = np.moveaxis(values, axis, -1)
    least = np.fmin.reduce(values[..., :cutoff], -1, keepdims=True, initial=np.nan)
    is_later = (np.arange(values.shape[-1]) >= cutoff) & np.isfinite(values)
    return np.moveaxis(np.where(is_later, least, np.nan), -1, axis)


class _Search:
    """Tries each array in the model's arguments. `tested` lists the series that it changed."""

    def __init__(self, refits: Refits, origin: int, horizon: int) -> None:
        self.refits, self.origin, self.horizon = refits, origin, horizon
        self.expected = _facts(refits.trace, refits, origin, horizon)
        self.series = self._series(refits.trace)
        self.tested: set[str] = set()

    def _series(self, trace: Trace) -> Facts:
        return {
            name: np.where(trace[name]["infer"].get(GAPS, False), np.nan, trace[name]["value"])
            for name in self.refits.sizes
        }

    def _run(self, argument: Any, value: Any, read: Callable[[Trace], Any]) -> Any:
        posterior = self.refits.posterior
        given = _arguments(posterior) | {argument: value}
        args = tuple(given.pop(i) for i in range(len(posterior.args)))
        try:
            return read(replace(posterior, args=args, kwargs=given).first_trace())
        except (TypeError, ValueError, LookupError):  # So the change was not one of its series.
            return None

    def _judge(self, is_sure: bool, trace: Trace) -> Verdict | None:
        """None if no series changed at all."""
        now = self._series(trace)
        if not (names := {n for n, before in self.series.items() if not _agree(before, now[n])}):
            return None
        found = _facts(trace, self.refits, self.origin, self.horizon)
        self.tested |= names
        moved = (name for name, fact in self.expected.items() if not _agree(fact, found[name]))
        return Verdict(next(moved, None), is_sure)

    def _traced_future(self, values: np.ndarray, run: Callable[..., Any]) -> np.ndarray | None:
        """Numbers the entries, and sees where the numbers come out in the series.

        That finds the future however the model selects and sorts, unless it computes on the values.
        """
        numbers = np.arange(values.size).reshape(values.shape) + 1.0
        found = run(np.where(np.isfinite(values), numbers, np.nan), self._series) or {}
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
            cutoff = int(self.refits.cutoffs(self.origin)[name])
            new[entries] = _later_as_least(before, axis, cutoff)[is_own]
        return None if np.isnan(new).all() else new.reshape(values.shape)

    def verdicts(self, argument: Any, data: Any, put: Put) -> Iterator[Verdict | None]:
        """One for each way to read `data` as holding a series."""

        def run(new: np.ndarray, read: Callable[[Trace], Any]) -> Any:
            return self._run(argument, put(changed(data, new)), read)

        values, steps = numbers_in(data), self.refits.steps
        if values is not None and values.size >= min(self.refits.sizes.values()):
            if (new := self._traced_future(values, run)) is not None:
                yield run(new, partial(self._judge, True))
                return
            # Any axis that is long enough may be time, with the series at its end.
            for axis in (axis for axis, size in enumerate(values.shape) if size >= steps):
                cutoff = values.shape[axis] - steps + self.origin
                yield run(_later_as_least(values, axis, cutoff), partial(self._judge, False))
        for member, put_member in members(data):
            yield from self.verdicts(argument, member, partial(put_inside, put, put_member))


def _arguments(posterior: Posterior) -> dict[Any, Any]:
    return dict(enumerate(posterior.args)) | posterior.kwargs


def refuse_leaks(refits: Refits, origins: set[int], horizon: int) -> None:
    tested: set[str] = set()
    for origin in sorted(origins):
        search = _Search(refits, origin, horizon)
        for argument, value in _arguments(refits.posterior).items():
            verdicts = list(filter(None, search.verdicts(argument, value, lambda new: new)))
            leaks = [leak for leak, is_sure in verdicts if leak and is_sure]
            # A guessed reading may change the past too. So one that finds nothing clears them all.
            if all(leak for leak, _ in verdicts):
                leaks += [leak for leak, _ in verdicts if leak]
            if leaks:
                raise ValueError(
                    f"The forecast from step {origin} would see its future: {leaks[0]} changes "
                    f"with the later values of the model's argument {argument!r}. Take scales, "
                    "priors and the prefix from the values before `min_observations` alone."
                )
        tested |= search.tested
    if untested := sorted(refits.sizes.keys() - tested):
        warnings.warn(
            f"`backtest` did not find the later values of {untested} among the model's arguments, "
            "so it cannot tell whether a scale, prior or prefix was taken from them. Pass the data "
            "to `mcmc.run`, and select them in the model without computing on them.",
            stacklevel=3,
        )


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and np.allclose(
        a, b, rtol=1e-5, atol=1e-5 * min(1, np.nanmax(np.abs(a), initial=0)), equal_nan=True
    )
