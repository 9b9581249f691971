"""Refuses a model that carries later values of a series into a refit or a forecast.

A refit cuts the likelihood and each `TimeSeries` among the arguments. But the model's own code
still sees every other array whole, and may take a scale, a prior or a lag from it. The test for
such a leak has three steps:

1. `model_copies.py` finds every array that the model can reach.
2. `matches.py` and `source_cells.py` find the cells of those arrays that hold an observed series.
3. At each origin, a copy of the model runs with other values in the later cells. Nothing that
   `baselines.py` records may change.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from .._data.timeseries.derived import covariate_rows_of, with_covariate_rows
from .._numpyro.model_arguments import Arguments
from .._numpyro.series_sites import SeriesSite, observed_series
from .._posterior.laws import differ
from .._posterior.posterior import Posterior
from .baselines import Baseline
from .matches import Line, Match, matches_in
from .model_copies import Changes, ModelInputs
from .rolling import Rolling, cropped_first_trace
from .source_cells import PastDependsOnFuture, source_cells

# Maps the values of a line, and a mask of its later steps, to other values for those steps.
Fill = Callable[[np.ndarray, np.ndarray], np.ndarray]
_COVARIATES = "covariates"


def refuse_leaks(rolling: Rolling, origins: Sequence[int], horizon: int) -> None:
    """Raises if a forecast depends on later values, or if that cannot be tested."""
    test = _LeakTest(rolling, horizon)
    test.find_series(origins)
    if test.matches:
        for origin in origins:
            test.refuse_leaks_at(origin)


class _SeriesPlaceholder:
    """Stands in for a `TimeSeries` among the arguments, whose values are cut and need no test."""


class _LeakTest:
    """The state of the leak test of one model.

    Attributes:
        inputs: The arrays that the model can reach.
        matches: The cells that hold an observed series, by their array's index in `inputs.arrays`.
    """

    def __init__(self, rolling: Rolling, horizon: int) -> None:
        self.rolling = rolling
        self.horizon = horizon
        model = rolling.posterior.model
        arguments = rolling.posterior.arguments
        args, kwargs = arguments.with_series(_SeriesPlaceholder() for _ in arguments.series)
        # `_perturbed_posterior` relies on the order of these roots.
        roots = {f"argument {name!r}": value for name, value in (*enumerate(args), *kwargs.items())}
        roots |= {_COVARIATES: list(map(covariate_rows_of, arguments.series)), "code": model}
        self.inputs = ModelInputs(roots, getattr(model, "__module__", None))
        self.matches: dict[int, list[Match]] = {}

    def _perturbed_posterior(self, changes: Changes) -> Posterior:
        """Returns the same draws, with a copy of the model and its arguments that has `changes`."""
        posterior = self.rolling.posterior
        *values, covariates, model = self.inputs.copy(changes).values()
        args, kwargs = posterior.arguments
        arguments = Arguments(tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :])))
        all_series = map(with_covariate_rows, posterior.arguments.series, covariates)
        arguments = jax.tree.map(
            lambda leaf: next(all_series) if isinstance(leaf, _SeriesPlaceholder) else leaf,
            arguments,
        )
        return replace(posterior, model=model, arguments=arguments)

    def _observed_after(self, name: str, changes: Changes) -> np.ndarray | None:
        """Returns the lines that the site `name` observes after `changes`.

        The result is None if the model then fails, or if the site changes its shape.
        """
        try:
            with np.errstate(all="ignore"):
                site = observed_series(cropped_first_trace(self._perturbed_posterior(changes)))[
                    name
                ]
        except Exception:  # The model is the user's code, and may raise anything.
            return None
        if site.shape != self.rolling.sites[name].shape:
            return None
        return _as_lines(site, site.observation.values)

    def _observed_with_array(self, name: str, index: int, numbers: np.ndarray) -> np.ndarray | None:
        return self._observed_after(name, {index: numbers})

    def find_series(self, origins: Sequence[int]) -> None:
        """Fills `matches` with the cells that hold each observed series, or that it comes from."""
        first_origin = origins[0]
        for name, site in self.rolling.sites.items():
            values = _as_lines(site, site.observation.values)
            first_to_see = self._first_to_see(name)
            self._match_by_value(name, values, first_to_see)
            is_scored = _as_lines(site, site.by_entry(site.is_scored)) > 0
            has_later_terms = (is_scored & (first_to_see > first_origin)).any()
            if name in self.rolling.sliced_sites or not has_later_terms:
                continue
            if not self._has_found_source(name, values, first_origin):
                self._match_by_running(name, Line(values, first_to_see), origins)

    def _has_found_source(self, name: str, values: np.ndarray, origin: int) -> bool:
        """Returns True if the `values` that a site observes change with the cells in `matches`."""
        for fill in _FILLS:
            perturbed_values = self._observed_after(name, self._changes_after(origin, fill))
            if perturbed_values is not None and differ(perturbed_values, values, 0):
                return True
        return False

    def _first_to_see(self, name: str) -> np.ndarray:
        """Returns the first origin that sees each entry of a site, as `(lines, steps)`."""
        site = self.rolling.sites[name]
        by_step = self.rolling.first_to_see[name]
        by_position = by_step.reshape(*by_step.shape[:-1], *site.layout.position_shape)
        return _as_lines(site, site.by_entry(by_position)).astype(int)

    def _match_by_value(self, name: str, values: np.ndarray, first_to_see: np.ndarray) -> None:
        """Searches every array of the model for the lines `values` of the site `name`."""
        lines = list(map(Line, values, first_to_see))
        if len(lines) > 1:  # A long table may be sorted by time first, which interleaves the lines.
            order = first_to_see.T.ravel().argsort(kind="stable")
            lines.append(Line(values.T.ravel()[order], first_to_see.T.ravel()[order]))
        for index, array in enumerate(self.inputs.arrays):
            # Covariates are known ahead, unless they hold the very series that is forecast.
            if array.location == _COVARIATES and name != self.rolling.site.name:
                continue
            if matches := matches_in(array.numbers, lines):
                self.matches.setdefault(index, []).extend(matches)

    def _match_by_running(self, name: str, series: Line, origins: Sequence[int]) -> None:
        """Finds the cells from which the model computes a series, or raises if there are none."""
        is_found = False
        for index, (location, numbers) in enumerate(self.inputs.arrays):
            if numbers.size < series.values.shape[1]:
                continue
            observe = partial(self._observed_with_array, name, index)
            try:
                matches = source_cells(numbers, observe, series, origins)
            except PastDependsOnFuture:
                raise _leak_error(origins[0], f"the earlier values of '{name}'", location) from None
            self.matches.setdefault(index, []).extend(matches)
            for cells, first_to_see in matches:  # The model may read a copy of the source too.
                self._match_by_value(name, numbers.flat[cells][None], first_to_see[None])
            is_found |= bool(matches)
        if not is_found:
            raise ValueError(
                f"The data of {[name]} are not among the model's arguments or variables, so the "
                "model cannot be tested for a scale, prior or prefix that it takes from their "
                "later values. Pass the data to `mcmc.run` as a `TimeSeries`, an array or a frame."
            )

    def _changes_after(self, origin: int, fill: Fill) -> Changes:
        """Returns the arrays in which `fill` has replaced the matched cells after `origin`."""
        changes = {}
        for index, matches in self.matches.items():
            numbers = self.inputs.arrays[index].numbers
            perturbed = numbers.copy()
            for cells, first_to_see in matches:
                values = numbers.flat[cells]
                is_later = (first_to_see > origin) & np.isfinite(values)
                if is_later.any():
                    perturbed.flat[cells[is_later]] = fill(values, is_later)
            if differ(perturbed, numbers, 0):
                changes[index] = perturbed
        return changes

    def refuse_leaks_at(self, origin: int) -> None:
        """Tests one origin, with the first of `_FILLS` on which the model runs."""
        baseline = Baseline(self.rolling, origin, self.horizon)
        last_error = None
        for fill in _FILLS:
            changes = self._changes_after(origin, fill)
            if not changes:
                return
            try:
                changed_quantity = baseline.first_change(self._perturbed_posterior(changes))
            except Exception as error:  # The model may assert things of its data.
                last_error = error
                continue
            if changed_quantity is None:
                return
            leaking_array = self.inputs.arrays[self._leaking_array(baseline, changes)]
            raise _leak_error(origin, changed_quantity, leaking_array.location)
        raise ValueError(
            f"The model fails if its series has other values after step {origin}, so it cannot be "
            "tested for leaks from the future. Pass the data to `mcmc.run` as a `TimeSeries`, "
            f"which is cut at each origin. The error was {type(last_error).__name__}: {last_error}"
        ) from last_error

    def _leaking_array(self, baseline: Baseline, changes: Changes) -> int:
        """Returns the index of an array whose change alone shows the leak, or else the lowest."""
        for index, numbers in changes.items():
            try:
                if baseline.first_change(self._perturbed_posterior({index: numbers})) is not None:
                    return index
            except Exception:  # The model may require that two copies of its series agree.
                continue
        return min(changes)


def _leak_error(origin: int, quantity: str, location: str) -> ValueError:
    return ValueError(
        f"The forecast from step {origin} would see its future: {quantity} would change with the "
        f"later values in the model's {location}. Take scales, priors and the prefix from the "
        "values before the first origin, or from a `TimeSeries` among the model's arguments, which "
        "is cut at each origin. For lags, use a network such as `networks.Window`."
    )


def _as_lines(site: SeriesSite, by_entry: ArrayLike) -> Float[np.ndarray, "lines steps"]:
    """Broadcasts an array to the site's shape, and gives each series and variable one row."""
    num_steps = site.layout.steps
    entries_per_step = int(np.prod(site.layout.step_shape))
    array = np.broadcast_to(np.asarray(by_entry, float), site.shape)
    return array.reshape(-1, num_steps, entries_per_step).swapaxes(1, 2).reshape(-1, num_steps)


def _farthest_extreme(values: np.ndarray, is_later: np.ndarray) -> np.ndarray:
    """Replaces each later value with the least or the greatest earlier one, whichever is farther.

    Such values are plausible to the model, and every cell changes.
    """
    reference = values[np.isfinite(values) & ~is_later]
    if len(np.unique(reference)) <= 1:
        reference = values[np.isfinite(values)]
    low, high = reference.min(), reference.max()
    is_nearer_high = values[is_later] - low > high - values[is_later]
    return np.where(is_nearer_high, low, high + 1 if low == high else high)


def _last_value(values: np.ndarray, is_later: np.ndarray) -> np.ndarray:
    """Repeats the last earlier value.

    A monotone series then stays monotone, and any relation between the series at one time holds.
    """
    earlier = values[np.isfinite(values) & ~is_later]
    return earlier[-1:] if earlier.size else values[is_later][:1]


_FILLS = _farthest_extreme, _last_value
