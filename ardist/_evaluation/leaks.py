"""Refuses a model that carries later values of a series into a refit or a forecast.

A refit cuts the likelihood and each `TimeSeries` among the arguments. But the model's own code
still sees every other array whole, and may take a scale, a prior or a lag from it. So a copy of the
model runs with other values after each origin, and all that a forecast rests on must stay.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from .._data.timeseries.derived import covariate_rows_of, with_covariate_rows
from .._numpyro.model_arguments import Arguments
from .._numpyro.series_sites import SeriesSite, observed_series
from .._posterior.laws import differ
from .._posterior.posterior import Posterior
from .baselines import Baseline
from .matches import Line, Match, matches_in
from .model_copies import Changes, Inputs
from .rolling import Rolling, first_trace
from .source_cells import PastMoves, source_cells

Fill = Callable[[np.ndarray, np.ndarray], np.ndarray]
_COVARIATES = "covariates"


def refuse_leaks(rolling: Rolling, origins: Sequence[int], horizon: int) -> None:
    """Raises if a forecast depends on later values, or if that cannot be tested."""
    test = _LeakTest(rolling, horizon)
    test.find_series(origins)
    for origin in origins if test.matches else ():
        test.refuse_leaks_at(origin)


class _CutSeries:
    """Stands for a `TimeSeries` among the arguments, whose values are cut and need no test."""


class _LeakTest:
    """`matches` has the cells that hold an observed series, by their array's place in `inputs`."""

    def __init__(self, rolling: Rolling, horizon: int) -> None:
        self.rolling, self.horizon, arguments = rolling, horizon, rolling.posterior.arguments
        args, kwargs = arguments.with_series(_CutSeries() for _ in arguments.series)
        roots = {f"argument {name!r}": value for name, value in (*enumerate(args), *kwargs.items())}
        model = rolling.posterior.model
        roots |= {_COVARIATES: list(map(covariate_rows_of, arguments.series)), "code": model}
        self.inputs = Inputs(roots, getattr(model, "__module__", None))
        self.matches: dict[int, list[Match]] = {}

    def _copy(self, changes: Changes) -> Posterior:
        posterior = self.rolling.posterior
        *values, covariates, model = self.inputs.copy(changes).values()
        args, kwargs = posterior.arguments
        arguments = Arguments(tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :])))
        series = map(with_covariate_rows, posterior.arguments.series, covariates)
        arguments = jax.tree.map(
            lambda x: next(series) if isinstance(x, _CutSeries) else x, arguments
        )
        return replace(posterior, model=model, arguments=arguments)

    def _observed(self, name: str, changes: Changes) -> np.ndarray | None:
        """The values that a copy of the model observes, or None if it does not take the changes."""
        try:
            with np.errstate(all="ignore"):
                site = observed_series(first_trace(self._copy(changes)))[name]
        except Exception:  # The model is the user's code, and may raise anything.
            return None
        if site.shape != self.rolling.sites[name].shape:
            return None
        return _lines(site, site.observation.values)

    def find_series(self, origins: Sequence[int]) -> None:
        rolling, first = self.rolling, origins[0]
        for name, site in rolling.sites.items():
            values, first_to_see = _lines(site, site.observation.values), self._first_to_see(name)
            self._match_by_value(name, values, first_to_see)
            is_later = _lines(site, site.by_entry(site.is_scored)) * (first_to_see > first) > 0
            if name in rolling.sliced_sites or not is_later.any():
                continue
            copies = (self._observed(name, self._changes(first, fill)) for fill in _FILLS)
            if not any(x is not None and differ(x, values, 0) for x in copies):
                self._match_by_running(name, Line(values, first_to_see), origins)

    def _first_to_see(self, name: str) -> np.ndarray:
        site, steps = self.rolling.sites[name], self.rolling.first_to_see[name]
        by_position = steps.reshape(*steps.shape[:-1], *site.layout.position_shape)
        return _lines(site, site.by_entry(by_position)).astype(int)

    def _match_by_value(self, name: str, values: np.ndarray, first_to_see: np.ndarray) -> None:
        lines = list(map(Line, values, first_to_see))
        if len(lines) > 1:  # A long table may be sorted by time first.
            order = first_to_see.T.ravel().argsort(kind="stable")
            lines.append(Line(values.T.ravel()[order], first_to_see.T.ravel()[order]))
        for place, array in enumerate(self.inputs.arrays):
            # Covariates are known ahead, unless they hold the very series that is forecast.
            is_known = array.where == _COVARIATES and name != self.rolling.site.name
            if not is_known and (matches := matches_in(array.numbers, lines)):
                self.matches.setdefault(place, []).extend(matches)

    def _match_by_running(self, name: str, series: Line, origins: Sequence[int]) -> None:
        is_found = False
        for place, (where, numbers) in enumerate(self.inputs.arrays):
            if numbers.size < series.values.shape[1]:
                continue
            try:
                observe = partial(self._observed_with, name, place)
                matches = source_cells(numbers, observe, series, origins)
            except PastMoves:
                raise _leak(origins[0], f"the earlier values of '{name}'", where) from None
            self.matches.setdefault(place, []).extend(matches)
            for cells, steps in matches:  # The model may read a copy of the source too.
                self._match_by_value(name, numbers.flat[cells][None], steps[None])
            is_found |= bool(matches)
        if not is_found:
            raise ValueError(
                f"The data of {[name]} are not among the model's arguments or variables, so a "
                "scale, prior or prefix might be taken from their later values unseen. Pass them "
                "to `mcmc.run` as a `TimeSeries`, an array or a frame."
            )

    def _observed_with(self, name: str, place: int, numbers: np.ndarray) -> np.ndarray | None:
        return self._observed(name, {place: numbers})

    def _changes(self, origin: int, fill: Fill) -> Changes:
        changes = {}
        for place, matches in self.matches.items():
            numbers = self.inputs.arrays[place].numbers
            new = numbers.copy()
            for cells, first_to_see in matches:
                values = numbers.flat[cells]
                is_later = (first_to_see > origin) & np.isfinite(values)
                if is_later.any():
                    new.flat[cells[is_later]] = fill(values, is_later)
            if differ(new, numbers, 0):
                changes[place] = new
        return changes

    def refuse_leaks_at(self, index: int) -> None:
        baseline, error = Baseline(self.rolling, index, self.horizon), None
        for fill in _FILLS:
            if not (changes := self._changes(index, fill)):
                return
            try:
                fact = baseline.first_change(self._copy(changes))
            except Exception as raised:  # The model may assert things of its data.
                error = raised
                continue
            if fact is None:
                return
            places = (k for k in changes if self._shows(baseline, {k: changes[k]}))
            raise _leak(index, fact, self.inputs.arrays[next(places, min(changes))].where)
        raise ValueError(
            f"The model fails if its series has other values after step {index}, so it cannot be "
            "tested for leaks from the future. Pass the data to `mcmc.run` as a `TimeSeries`, "
            f"which is cut at each origin. The error was {type(error).__name__}: {error}"
        ) from error

    def _shows(self, baseline: Baseline, changes: Changes) -> bool:
        try:
            return baseline.first_change(self._copy(changes)) is not None
        except Exception:  # The model may compare two copies of its series.
            return False


def _leak(origin: int, fact: str, where: str) -> ValueError:
    return ValueError(
        f"The forecast from step {origin} would see its future: {fact} would change with the "
        f"later values in the model's {where}. Take scales, priors and the prefix from the values "
        "before the first origin, or from a `TimeSeries` among the model's arguments, which is cut "
        "at each origin. For lags, use a network such as `networks.Window`."
    )


def _lines(site: SeriesSite, by_entry: Any) -> np.ndarray:
    """An array that broadcasts to the values as `(lines, steps)`, one for each series and entry."""
    steps, entries = site.layout.steps, int(np.prod(site.layout.step_shape))
    array = np.broadcast_to(np.asarray(by_entry, float), site.shape)
    return array.reshape(-1, steps, entries).swapaxes(1, 2).reshape(-1, steps)


def _farthest_extreme(values: np.ndarray, is_later: np.ndarray) -> np.ndarray:
    """The least or the greatest earlier value. Those are plausible, and each cell changes."""
    known = values[np.isfinite(values)]
    earlier = values[np.isfinite(values) & ~is_later]
    low, high = (f(earlier if len(np.unique(earlier)) > 1 else known) for f in (np.min, np.max))
    return np.where(values[is_later] - low > high - values[is_later], low, high + (low == high))


def _last_value(values: np.ndarray, is_later: np.ndarray) -> np.ndarray:
    """It keeps a series monotone, and keeps any relation between the series at one time."""
    earlier = values[np.isfinite(values) & ~is_later]
    return earlier[-1:] if earlier.size else values[is_later][:1]


_FILLS = _farthest_extreme, _last_value
