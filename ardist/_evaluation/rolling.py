"""Cuts a fitted model's data at each forecast origin, for `backtest` and `lfo`."""

from __future__ import annotations

import copy
import warnings
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Self

import jax
import numpy as np
from jaxtyping import Array, Int
from numpyro import handlers

from .._arviz.until import Time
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

# A model that cannot run on some form of its data raises one of these errors.
CANNOT_RUN = TypeError, ValueError, LookupError, AttributeError, AssertionError

StepCounts = Int[np.ndarray, "*batch"]  # a number of steps for each series


class View(Enum):
    """What the model's own code sees of each `TimeSeries` at an origin.

    Attributes:
        WHOLE: All the data. This is right if the model computes nothing from the later values.
        MASKED: Traced arrays of the full shape, with NaN from the origin on.
        SLICED: `data.before(origin)`. Each origin compiles again, unless a window fixes the shape.
        SLICED_AND_MASKED: As `SLICED`, but the values that came after the last refit are NaN.
    """

    WHOLE = auto()
    MASKED = auto()
    SLICED = auto()
    SLICED_AND_MASKED = auto()

    @property
    def is_sliced(self) -> bool:
        return self in (View.SLICED, View.SLICED_AND_MASKED)


@dataclass(frozen=True)
class Rolling:
    """A fit under a rolling origin, which gives the model's data as they stood at any origin.

    The origins count the steps of `site`. Every other observed series is cut at the same time.

    Attributes:
        posterior: The fit to all the data.
        trace: The model's trace at the first draw of that fit.
        site: The series that is forecast or scored.
        first_origin: The earliest origin.
        window: How many of the latest steps a refit sees, or None for all.
        view: How the data are cut. `SLICED` is always right, and `with_cheapest_view` finds out
            whether a cheaper view is right too.
    """

    posterior: Posterior
    trace: Trace
    site: SeriesSite
    first_origin: int
    window: int | None
    view: View

    @classmethod
    def of(
        cls,
        posterior: Posterior,
        site: str | None,
        start: Time | None,
        min_observations: int | None,
        window: int | None,
    ) -> Self:
        """Checks the arguments of `backtest` or `lfo`, and takes the view that is always right."""
        trace = posterior.first_trace()
        sites = observed_series(trace)
        name = next(iter(sites)) if site is None and len(sites) == 1 else site
        if name is None or name not in sites:
            raise ValueError(f"`site` must be one of {list(sites)}, but got {site!r}.")
        _refuse_series_that_cannot_be_cut(trace, sites)
        check_starts(trace)
        posterior.require_draws(lambda trace: trace[name]["fn"].log_prob(trace[name]["value"]))
        if posterior.arguments.series and sites[name].labels.schedule is None:
            raise ValueError(
                f"The model has a `TimeSeries` among its arguments, but '{name}' does not observe "
                "one, so it cannot be cut by date. Pass the `TimeSeries` itself to "
                "`ardist.observe`, not its `values`."
            )
        if start is None:
            first_origin = as_count("min_observations", min_observations)
        else:
            first_origin = OriginCalendar.of(sites[name]).origin_at(start)
        window = None if window is None else as_count("window", window)
        if window is not None:
            _refuse_sequences_that_stop(sites)
        view = View.SLICED if posterior.arguments.series else View.WHOLE
        return cls(posterior, trace, sites[name], first_origin, window, view)

    @cached_property
    def sites(self) -> dict[str, SeriesSite]:
        """All the observed series."""
        return observed_series(self.trace)

    @cached_property
    def whole_trace(self) -> Trace:
        """The trace on all the data. Unlike `trace`, it fills gaps as `sliced_trace` does."""
        return cropped_first_trace(self.posterior)

    @cached_property
    def calendar(self) -> OriginCalendar:
        return OriginCalendar.of(self.site)

    @cached_property
    def first_to_see(self) -> dict[str, Int[np.ndarray, "*batch steps"]]:
        """For each step of each observed series, the first origin that has seen the step."""
        return {name: self.calendar.first_to_see_site(site) for name, site in self.sites.items()}

    def with_posterior(self, posterior: Posterior) -> Self:
        """Swaps in the posterior of a copy of the model, which has the same sites and times."""
        rolling = copy.copy(self)  # `replace` would compute the cached properties again.
        vars(rolling).update(posterior=posterior)
        return rolling

    def steps_before(self, origin: int) -> dict[str, StepCounts]:
        """Counts the steps before `origin`, for each observed site."""
        return {name: steps_before(origins, origin) for name, origins in self.first_to_see.items()}

    @cached_property
    def sliced_sites(self) -> dict[str, int | None]:
        """The observed sites that get shorter when each `TimeSeries` is sliced.

        Each name maps to the index, in `arguments.series`, of the `TimeSeries` that the site
        observes. The index is None if the site observes values that the model derives from one.
        """
        if not self.posterior.arguments.series:
            return {}
        slices = self.slices(self.first_origin, self.first_origin)
        series_indices = {}
        for name, site in observed_series(self._trace_on(slices, self.first_origin)).items():
            index = next(
                (i for i, data in enumerate(slices) if data is site.observation.data), None
            )
            if index is not None or np.any(site.ends != self.sites[name].ends):
                series_indices[name] = index
        return series_indices

    def sliced_trace(self, origin: int) -> Trace:
        """Returns the model's trace on the data as they stood at `origin`."""
        return self._trace_on(self.slices(origin, origin), origin)

    def _trace_on(self, slices: list[TimeSeries], origin: int) -> Trace:
        arguments = self.posterior.arguments.with_series(slices)
        try:
            return cropped_first_trace(replace(self.posterior, arguments=arguments))
        except CANNOT_RUN as error:
            if all(np.all(data.lengths) for data in slices):
                advice = "Take each size and each array of steps from the `TimeSeries`."
            else:
                advice = "A series has no values yet, so give it a default with `nan_to_num`."
            raise ValueError(
                f"The model fails on the data before step {origin}. {advice} The error was "
                f"{type(error).__name__}: {error}"
            ) from error

    def origin(self, index: int, horizon: int, refit_origin: int | None = None) -> Origin:
        """Returns what a refit and a forecast see of the data, in this `view`.

        The forecast covers `horizon` steps from the origin `index`. It uses the draws of a refit at
        `refit_origin`, which by default is the same origin.
        """
        if refit_origin is None:
            refit_origin = index
        cutoffs = self.steps_before(refit_origin)
        ends = self.steps_before(index)
        if not self.view.is_sliced:
            visible = self.visible_steps(refit_origin) if self.view is View.MASKED else None
            return WholeData(
                self.site.name, refit_origin, self._with_gap_sites(cutoffs), ends, visible
            )

        at_refit = self.slices(refit_origin, refit_origin)
        at_origin = self.slices(index, refit_origin)
        has_begun = [steps > 0 for steps in self.visible_steps(index + 1)]
        longer = [with_steps_ahead(data, horizon, mask) for data, mask in zip(at_origin, has_begun)]
        if self.view is View.SLICED_AND_MASKED and index != refit_origin:
            longer = [MaskedSeries.of(data, past.lengths) for data, past in zip(longer, at_refit)]
        series_indices = {}
        for name, series_index in self.sliced_sites.items():
            del cutoffs[name], ends[name]  # The slices have cut this site already.
            if series_index is not None:
                ends[name] = at_origin[series_index].lengths
                series_indices[name] = series_index
        slices = DatedSlices([with_stand_in_future(data, horizon) for data in at_refit], longer)
        return SlicedData(
            self.site.name,
            refit_origin,
            self._with_gap_sites(cutoffs),
            ends,
            slices,
            tuple(series_indices.items()),
        )

    def undated_if_possible(self, origin: Origin) -> Origin:
        """Strips the dates from a window's data, if the model runs without them.

        Dates are static under `jit`, so only undated windows share their compiled programs.
        """
        if not isinstance(origin, SlicedData) or self.window is None:
            return origin
        fitted, longer = origin.slices.fitted, origin.slices.longer
        has_prefix_gaps = any(facts_of(data).prefix_gaps is not None for data in fitted)
        if has_prefix_gaps or None in self.sliced_sites.values():
            return origin
        undated_slices = Slices(list(map(undated, fitted)), list(map(undated, longer)))
        undated_origin = replace(origin, slices=undated_slices)

        def run_model(traced_origin: Origin) -> None:
            cropped_first_trace(self.posterior.at(traced_origin))

        try:
            jax.eval_shape(run_model, undated_origin)
        except CANNOT_RUN:
            return origin
        return undated_origin

    def _with_gap_sites(self, cutoffs: dict[str, StepCounts]) -> dict[str, StepCounts]:
        """Gives each site of latent gaps the cutoff of the series that it belongs to."""
        return cutoffs | {
            gap_site: cutoffs[series_site]
            for gap_site, series_site in series_of_gaps(self.trace).items()
            if series_site in cutoffs
        }

    def visible_steps(self, origin: int) -> list[StepCounts]:
        """Counts the steps before `origin`, for each `TimeSeries` among the model's arguments."""
        return [
            steps_before(
                self.calendar.first_to_see("data", schedule_of(data).timeline, len(data)), origin
            )
            for data in self.posterior.arguments.series
        ]

    def slices(self, origin: int, refit_origin: int) -> list[TimeSeries]:
        """Returns each `TimeSeries` from the start of the refit's window up to `origin`."""
        all_series = self.posterior.arguments.series
        times = self.calendar.timeline.time  # type: ignore[union-attr]
        if origin < len(times):
            all_series = [cut_before(data, times[origin]) for data in all_series]
        start = 0 if self.window is None else refit_origin - self.window
        return [since(data, times[start]) if start > 0 else data for data in all_series]

    def refuse_uncut_data(self) -> None:
        """Raises if the model observes data that the origin, or the window, would not cut."""
        steps = self.site.layout.steps
        cut_trace = self.sliced_trace(self.first_origin) if self.view.is_sliced else self.trace
        for name, site in self.trace.items():
            if not is_observed(site) or name in self.sites or name not in cut_trace:
                continue
            shape = np.shape(site["value"])
            has_step_axis = any(0 <= size - steps <= self.site.prefix_size for size in shape)
            if has_step_axis and np.shape(cut_trace[name]["value"]) == shape:
                raise ValueError(
                    f"'{name}' observes an array of shape {shape}, with an entry for each step, "
                    "which a refit cannot cut at its origin. Write `ardist.observe(name, d, y)` in "
                    "place of `numpyro.sample(name, d, obs=y)`."
                )
        unsliced_names = sorted(self.sites.keys() - self.sliced_sites.keys())
        if self.window is not None and unsliced_names:
            raise ValueError(
                f"`window` cuts each `TimeSeries` among the model's arguments, but "
                f"{unsliced_names} observe other data. Read those data with `ardist.TimeSeries`."
            )

    def refuse_derived_series(self, needed_by: str) -> None:
        """Raises if a sliced site observes values that the model derives from a `TimeSeries`.

        Rows after a refit reach a site only through the `TimeSeries` that the site observes.
        """
        derived_names = [name for name, index in self.sliced_sites.items() if index is None]
        if self.view.is_sliced and derived_names:
            raise ValueError(
                f"{needed_by} needs the later values of {derived_names}, but the model computes "
                "those from a `TimeSeries`. Pass the `TimeSeries` itself to `ardist.observe`, with "
                "`transform=` for logs."
            )


def cropped_first_trace(posterior: Posterior) -> Trace:
    """Returns the trace at the first draw, on data that may be shorter than those of the fit.

    A latent site that has shrunk takes the first entries of its draw, and gaps take a guess.
    """

    def first_value(site: Site) -> Array | np.ndarray | None:
        guess = guessed_gaps(site)
        if guess is not None:
            return guess
        if not is_latent(site) or site["name"] not in posterior.draws:
            return None
        draws = np.asarray(posterior.draws[site["name"]])
        shape = site["fn"].shape()
        # Inside a `scan` the site is one step, and every step takes the value of the first.
        return jax.device_put(cropped(draws[(0,) * (draws.ndim - len(shape))], shape))

    model = handlers.substitute(posterior.model, substitute_fn=first_value)
    return replace(posterior, model=model).trace({}, jax.random.key(0))


def warn_of_divergences(count: int) -> None:
    if count:
        warnings.warn(f"The refits had {count} divergent transitions.", stacklevel=3)


def require_one_start(start: Time | None, min_observations: int | None) -> None:
    if (start is None) == (min_observations is None):
        raise TypeError("Pass either `start`, the first time to forecast, or `min_observations`.")


def _refuse_sequences_that_stop(sites: dict[str, SeriesSite]) -> None:
    """Raises for a stop token, since a window would score the padding of a sequence as a stop."""
    for name, site in sites.items():
        if isinstance(site, AutoregressiveSite) and site.d.stop_token is not None:
            raise ValueError(
                f"'{name}' has a `stop_token`, so it cannot take `window`: a sequence may have "
                "stopped before the window. Leave `window` out. Or drop `stop_token`, and end each "
                "series at the step at which it stops."
            )


def _refuse_series_that_cannot_be_cut(trace: Trace, sites: dict[str, SeriesSite]) -> None:
    """Raises for a series inside another distribution, or one that is not in the order of time."""

    def is_autoregressive(node: object) -> bool:
        return isinstance(node, AutoregressiveDistribution)

    for name, message in trace.items():
        if not is_observed(message) or name in sites:
            continue
        if any(map(is_autoregressive, jax.tree.leaves(message["fn"], is_autoregressive))):
            raise NotImplementedError(
                f"A refit cannot cut the series inside {[name]}, which is a "
                f"{type(message['fn']).__name__}. Observe each series by itself."
            )
    orders = [site.d.order for site in sites.values() if isinstance(site, AutoregressiveSite)]
    if any(order is not None and (np.diff(order) != 1).any() for order in orders):
        raise NotImplementedError(
            "A refit needs the default `order`, since it cuts a series into a past and a future. "
            "Leave out `order=`."
        )
