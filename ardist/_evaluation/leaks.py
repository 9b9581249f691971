"""Refuses a model that carries later values of a series into a refit or a forecast.

A refit cuts the likelihood and each `TimeSeries` among the arguments. But the model's own code
still sees every other array whole, and may take a scale, a prior or a lag from it. So a copy of the
model runs with other values after each origin, and all that a forecast rests on must stay.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from .._data.timeseries.derived import covariate_rows_of, with_covariate_rows
from .._numpyro.continuation import continued, replayed
from .._numpyro.model_arguments import Arguments
from .._numpyro.series_sites import AutoregressiveSite, SeriesSite, observed_series
from .._numpyro.sites import Role, Trace, role_of
from .._posterior.laws import differ, laws
from .._posterior.posterior import Posterior
from .matches import Line, Match, matches_in
from .model_copies import Changes, Inputs
from .rolling import Rolling, first_trace
from .source_cells import PastMoves, source_cells

Fill = Callable[[np.ndarray, np.ndarray], np.ndarray]
# Other later values may give the terms another program, which rounds otherwise.
_TERMS_TOLERANCE = 1e-5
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
        return (
            _lines(site, site.observation.values)
            if site.shape == self.rolling.sites[name].shape
            else None
        )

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
        run, error = _Run(self.rolling, index, self.horizon), None
        for fill in _FILLS:
            if not (changes := self._changes(index, fill)):
                return
            try:
                fact = run.first_change(self._copy(changes))
            except Exception as raised:  # The model may assert things of its data.
                error = raised
                continue
            if fact is None:
                return
            places = (k for k in changes if self._shows(run, {k: changes[k]}))
            raise _leak(index, fact, self.inputs.arrays[next(places, min(changes))].where)
        raise ValueError(
            f"The model fails if its series has other values after step {index}, so it cannot be "
            "tested for leaks from the future. Pass the data to `mcmc.run` as a `TimeSeries`, "
            f"which is cut at each origin. The error was {type(error).__name__}: {error}"
        ) from error

    def _shows(self, run: "_Run", changes: Changes) -> bool:
        try:
            return run.first_change(self._copy(changes)) is not None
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
    entries = int(np.prod(site.layout.step_shape))
    array = np.broadcast_to(np.asarray(by_entry, float), site.shape)
    return (
        array.reshape(-1, site.layout.steps, entries).swapaxes(1, 2).reshape(-1, site.layout.steps)
    )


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


class _Run:
    """The model at one origin and one draw, against which its copies are compared."""

    def __init__(self, rolling: Rolling, index: int, horizon: int) -> None:
        self.rolling, self.index, self.horizon = rolling, index, horizon
        posterior = self._at_origin(rolling.posterior)
        self.past, origin = first_trace(posterior), posterior.origin
        assert origin is not None
        self.spans, self.baseline = origin.spans(self.past, horizon), None
        self.baseline = self._longer(posterior, self.past)
        self.expected = dict(self._facts(self.past, self.baseline))

    def _at_origin(self, posterior: Posterior) -> Posterior:
        return posterior.at(self.rolling.with_posterior(posterior).origin(self.index, self.horizon))

    def _longer(self, posterior: Posterior, past: Trace) -> Trace:
        """A trace that reaches over the forecast."""
        origin, model = posterior.origin, posterior.model
        assert origin is not None
        if not origin.runs_again(past):
            return past | {origin.site: origin.moved(observed_series(past)[origin.site]).message}
        longer = origin.longer(posterior.arguments)
        if self.baseline is not None:
            return replayed(model, longer, self.baseline)
        return continued(
            jax.random.key(0), model, longer, past, origin.stretches(past, self.horizon)
        )

    def first_change(self, copy: Posterior) -> str | None:
        posterior = self._at_origin(copy)
        with np.errstate(all="ignore"):
            past = first_trace(posterior)
            for name, (values, tolerance) in self._facts(past, self._longer(posterior, past)):
                if name not in self.expected or differ(self.expected[name][0], values, tolerance):
                    return name
        return None

    def _facts(self, past: Trace, longer: Trace) -> Iterator[tuple[str, tuple[np.ndarray, float]]]:
        """All that the posterior and the forecast are made of, the plainest first."""
        sites = observed_series(past)
        for name, message in past.items():
            if message["type"] != "sample" or role_of(message) is Role.GAPS:
                continue
            scale = 1 if message["scale"] is None else message["scale"]
            yield f"the scale of '{name}'", (np.asarray(scale, float), 0)
            if name in sites:
                for what, values in _inputs(sites[name], self.spans[name].start):
                    yield f"{what} of '{name}'", (np.asarray(values, float), 0)
            else:
                terms = message["fn"].log_prob(message["value"])
                yield f"the density of '{name}'", (np.asarray(terms, float), 0)
        assert self.baseline is not None
        series = {name: longer[name] for name in sites}
        for name, law in laws(series, self.baseline, self.past, self.spans).items():
            yield f"the earlier terms of '{name}'", (law.past, _TERMS_TOLERANCE)
            yield f"the next steps of '{name}'", (law.future, _TERMS_TOLERANCE)


def _inputs(site: SeriesSite, ends: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(site, AutoregressiveSite):
        for i, parameter in enumerate(jax.tree.leaves(site.d.transform)):
            if np.shape(parameter)[-site.d.event_dim :][:1] != site.layout.position_shape[:1]:
                yield f"parameter {i} of the `transform`", parameter
    if site.prefix is not None:
        yield "the `prefix`", site.prefix
    is_past = np.asarray(site.by_entry(site.is_before(ends)))
    yield "the mask", site.mask
    yield "the earlier values", np.where(is_past, site.observation.values, 0)
    for side, bound in zip(("lower", "upper"), site.observation.bounds or ()):
        yield f"the `{side}` bound", np.where(is_past, bound, 0)
