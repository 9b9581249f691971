"""A fitted model's data as they stood at each origin."""

from __future__ import annotations

import copy
import warnings
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Int
from numpyro import handlers

from .._data.timeseries.derived import (
    MaskedSeries,
    since,
    undated,
    with_stand_in_future,
    with_steps_ahead,
)
from .._data.timeseries.record import TimeSeries, cut_before, facts_of, schedule_of
from .._numpyro.latent_gaps import guessed_gaps
from .._numpyro.series_sites import (
    AutoregressiveSite,
    SeriesSite,
    check_starts,
    observed_series,
)
from .._numpyro.sites import Site, Trace, is_latent, is_observed, series_of_gaps
from .._posterior.laws import cropped
from .._posterior.origins import DatedSlices, Origin, SlicedData, Slices, WholeData
from .._posterior.posterior import Posterior
from .._util.arrays import as_count
from ..distribution import AutoregressiveDistribution
from .origin_calendar import OriginCalendar, steps_before

# A model that cannot run on some form of its data raises one of these.
CANNOT_RUN = TypeError, ValueError, LookupError, AttributeError, AssertionError


class View(Enum):
    """What the model's own code sees of each `TimeSeries` at an origin."""

    WHOLE = auto()  # all of it, since the model takes nothing from the later values
    MASKED = auto()  # NaN from the origin on, in traced arrays of the whole's shapes
    SLICED = auto()  # `before` the origin, which compiles again unless it is a window
    SLICED_AND_MASKED = auto()  # the same, but between refits the new values are NaN to it

    @property
    def is_sliced(self) -> bool:
        return self in (View.SLICED, View.SLICED_AND_MASKED)


@dataclass(frozen=True)
class Rolling:
    """Every observed series is cut at each origin. The steps of `site` count the origins.

    Attributes:
        posterior: The fit to all the data.
        trace: Its trace at the first draw.
        site: The series that is forecast or scored.
        first: The first origin.
        window: How many of the latest steps a refit sees, or None for all.
        view: `SLICED` is always right. `views.py` finds out if a cheaper one is.
    """

    posterior: Posterior
    trace: Trace
    site: SeriesSite
    first: int
    window: int | None
    view: View

    @classmethod
    def of(
        cls,
        posterior: Posterior,
        site: str | None,
        start: Any,
        min_observations: int | None,
        window: int | None,
    ) -> Self:
        """The arguments are those of `backtest` and `lfo`."""
        sites = observed_series(trace := posterior.first_trace())
        name = next(iter(sites)) if site is None and len(sites) == 1 else site
        if name is None or name not in sites:
            raise ValueError(f"`site` must be one of {list(sites)}, but got {site!r}.")
        _refuse_series_without_a_future(trace, sites)
        check_starts(trace)
        posterior.require_draws(lambda at: at[name]["fn"].log_prob(at[name]["value"]))
        if posterior.arguments.series and sites[name].labels.schedule is None:
            raise ValueError(
                f"The model has a `TimeSeries` among its arguments, but '{name}' does not observe "
                "one, so it cannot be cut by date. Pass that to `ardist.observe`, not its `values`."
            )
        if start is None:
            first = as_count("min_observations", min_observations)
        else:
            first = OriginCalendar.of(sites[name]).at(start)
        window = None if window is None else as_count("window", window)
        view = View.SLICED if posterior.arguments.series else View.WHOLE
        return cls(posterior, trace, sites[name], first, window, view)

    @cached_property
    def sites(self) -> dict[str, SeriesSite]:
        return observed_series(self.trace)

    @cached_property
    def whole_trace(self) -> Trace:
        """Unlike `trace`, it fills the gaps as the trace of a slice does."""
        return first_trace(self.posterior)

    @cached_property
    def calendar(self) -> OriginCalendar:
        return OriginCalendar.of(self.site)

    @cached_property
    def first_to_see(self) -> dict[str, Int[np.ndarray, "*batch steps"]]:
        """For each step of each observed series, the first origin that comes after it."""
        return {name: self.calendar.of_site(site) for name, site in self.sites.items()}

    def with_posterior(self, posterior: Posterior) -> Self:
        """For a copy of the model, whose sites and times are the same."""
        rolling = copy.copy(self)  # `replace` would find the cached properties again.
        vars(rolling).update(posterior=posterior)
        return rolling

    def steps_before(self, origin: int) -> dict[str, Int[np.ndarray, "*batch"]]:
        return {name: steps_before(steps, origin) for name, steps in self.first_to_see.items()}

    @cached_property
    def sliced_sites(self) -> dict[str, int | None]:
        """The sites that shrink with the arguments, and any `TimeSeries` that each observes."""
        if not self.posterior.arguments.series:
            return {}
        series, sliced = self.slices(self.first, self.first), {}
        for name, site in observed_series(self._trace_on(series, self.first)).items():
            place = next((i for i, x in enumerate(series) if x is site.observation.data), None)
            if place is not None or np.any(site.ends != self.sites[name].ends):
                sliced[name] = place
        return sliced

    def sliced_trace(self, origin: int) -> Trace:
        """The model's trace on the data as they stood at an origin."""
        return self._trace_on(self.slices(origin, origin), origin)

    def _trace_on(self, series: list[TimeSeries], origin: int) -> Trace:
        arguments = self.posterior.arguments.with_series(series)
        try:
            return first_trace(replace(self.posterior, arguments=arguments))
        except CANNOT_RUN as error:
            has_empty_series = not all(np.all(data.lengths) for data in series)
            advice = "Take each size and each array of steps from the `TimeSeries`."
            if has_empty_series:
                advice = "A series has no values yet, so give it a default with `nan_to_num`."
            raise ValueError(
                f"The model fails on the data before step {origin}. {advice} The error was "
                f"{type(error).__name__}: {error}"
            ) from error

    def origin(self, index: int, horizon: int, refit: int | None = None) -> Origin:
        """The origin `index`, for the draws of the origin `refit`, which is by default the same."""
        refit = index if refit is None else refit
        cutoffs, ends = self.steps_before(refit), self.steps_before(index)
        if not self.view.is_sliced:
            visible = self.visible(refit) if self.view is View.MASKED else None
            return WholeData(self.site.name, refit, self._with_gaps(cutoffs), ends, visible)
        fitted, grown = self.slices(refit, refit), self.slices(index, refit)
        begins = [steps > 0 for steps in self.visible(index + 1)]
        longer = [with_steps_ahead(data, horizon, flags) for data, flags in zip(grown, begins)]
        if self.view is View.SLICED_AND_MASKED and index != refit:
            longer = [MaskedSeries.of(data, old.lengths) for data, old in zip(longer, fitted)]
        for name, place in self.sliced_sites.items():
            del cutoffs[name], ends[name]
            if place is not None:
                ends[name] = grown[place].lengths
        slices = DatedSlices([with_stand_in_future(data, horizon) for data in fitted], longer)
        places = tuple((k, place) for k, place in self.sliced_sites.items() if place is not None)
        return SlicedData(self.site.name, refit, self._with_gaps(cutoffs), ends, slices, places)

    def shared(self, origin: Origin) -> Origin:
        """The origin without its dates if the model runs on that, so windows share programs."""
        if not isinstance(origin, SlicedData) or self.window is None:
            return origin
        series = origin.slices.fitted, origin.slices.longer
        has_prefix_gaps = any(facts_of(data).prefix_gaps is not None for data in series[0])
        if has_prefix_gaps or None in self.sliced_sites.values():
            return origin
        windows = replace(origin, slices=Slices(*(list(map(undated, part)) for part in series)))
        try:
            jax.eval_shape(lambda at: first_trace(self.posterior.at(at)) and None, windows)
        except CANNOT_RUN:
            return origin
        return windows

    def _with_gaps(self, cutoffs: dict[str, Any]) -> dict[str, Any]:
        gaps = series_of_gaps(self.trace)
        return cutoffs | {name: cutoffs[gaps[name]] for name in gaps if gaps[name] in cutoffs}

    def visible(self, origin: int) -> list[Int[np.ndarray, "*batch"]]:
        """For each `TimeSeries` among the arguments, its steps before an origin."""
        return [
            steps_before(
                self.calendar.first_to_see("data", schedule_of(data).timeline, len(data)), origin
            )
            for data in self.posterior.arguments.series
        ]

    def slices(self, origin: int, refit: int) -> list[TimeSeries]:
        """Each `TimeSeries` as it stood at an origin, from the start of the refit's window."""
        series, time = self.posterior.arguments.series, self.calendar.timeline.time  # type: ignore[union-attr]
        if origin < len(time):
            series = [cut_before(data, time[origin]) for data in series]
        start = 0 if self.window is None else refit - self.window
        return [since(data, time[start]) if start > 0 else data for data in series]

    def require_cut_data(self) -> None:
        """Raises for observed data that a refit, or its window, would see whole."""
        steps, shorter = self.site.layout.steps, self.trace
        if self.view.is_sliced:
            shorter = self.sliced_trace(self.first)
        for name, site in self.trace.items():
            if not is_observed(site) or name in self.sites or name not in shorter:
                continue
            shape = np.shape(site["value"])
            is_as_long = any(0 <= size - steps <= self.site.prefix_size for size in shape)
            if is_as_long and np.shape(shorter[name]["value"]) == shape:
                raise ValueError(
                    f"'{name}' observes an array of shape {shape}, with an entry for each step, "
                    "which a refit cannot cut at its origin. Write `ardist.observe(name, d, y)` in "
                    "place of `numpyro.sample(name, d, obs=y)`."
                )
        others = sorted(self.sites.keys() - self.sliced_sites.keys())
        if self.window is not None and others:
            raise ValueError(
                f"`window` cuts each `TimeSeries` among the model's arguments, but {others} "
                "observe other data. Read those with `ardist.TimeSeries`."
            )

    def require_growing_data(self, what: str) -> None:
        """Later rows reach a site only through the `TimeSeries` that it observes."""
        derived = [name for name, place in self.sliced_sites.items() if place is None]
        if self.view.is_sliced and derived:
            raise ValueError(
                f"{what} needs the later values of {derived}, but the model computes those from a "
                "`TimeSeries`. Pass the `TimeSeries` itself to `ardist.observe`, with `transform=` "
                "for logs."
            )


def first_trace(posterior: Posterior) -> Trace:
    """At the first draw, of which a site that is shorter than it was takes the first entries."""

    def value(site: Site) -> Any:
        if (guess := guessed_gaps(site)) is not None:
            return guess
        if not is_latent(site) or site["name"] not in posterior.draws:
            return None
        draws, shape = np.asarray(posterior.draws[site["name"]]), site["fn"].shape()
        # Inside a `scan` the site is one step, and each takes the value of the first.
        return jax.device_put(cropped(draws[(0,) * (draws.ndim - len(shape))], shape))

    model = handlers.substitute(posterior.model, substitute_fn=value)
    return replace(posterior, model=model).trace({}, jax.random.key(0))


def warn_of_divergences(count: int) -> None:
    if count:
        warnings.warn(f"The refits had {count} divergent transitions.", stacklevel=3)


def require_one_start(start: Any, min_observations: int | None) -> None:
    if (start is None) == (min_observations is None):
        raise TypeError("Pass either `start`, the first time to forecast, or `min_observations`.")


def _refuse_series_without_a_future(trace: Trace, sites: dict[str, SeriesSite]) -> None:
    def is_ours(node: object) -> bool:
        return isinstance(node, AutoregressiveDistribution)

    for name, message in trace.items():
        is_other = is_observed(message) and name not in sites
        if is_other and any(map(is_ours, jax.tree.leaves(message["fn"], is_ours))):
            raise NotImplementedError(
                f"A refit cannot cut the series inside {[name]}, which is a "
                f"{type(message['fn']).__name__}. Observe each series by itself."
            )
    orders = [site.d.order for site in sites.values() if isinstance(site, AutoregressiveSite)]
    if any(order is not None and (np.diff(order) != 1).any() for order in orders):
        raise NotImplementedError("A refit needs the default `order`, which has a future.")
