"""Defines the posterior of `PerSeries`, which runs the model for each series in one program."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree
from numpyro import handlers

from ..._data.timeseries.derived import covariate_rows_of, with_covariate_rows
from ..._data.timeseries.members import Member, members, single_series
from ..._data.timeseries.record import TimeSeries, facts_of, future_covariates_of, schedule_of
from ..._numpyro.series_sites import AutoregressiveSite, Draws, observed_series
from ..._numpyro.sites import Site, Trace, is_latent
from ..._util.arrays import Mask, is_float
from ..._util.compiling import as_one_program
from ..invalid_draws import refuse_failures
from ..laws import cropped
from ..origins import Origin, SlicedData, Slices
from ..plans import Plan
from ..posterior import (
    Forecasts,
    Posterior,
    SiteValues,
    TraceFunction,
    several_paths,
    with_paths_as_draws,
)
from ..scenarios import FutureCovariates, Scenario
from ..step_axes import StepAxis
from .devices import over_series
from .kernel import describe_series, panel_in
from .panel_trace import observed_site_data, panel_trace, require_the_data_themselves

_MIN_DRAWS_TO_DETECT_STUCK_CHAIN = 50  # Fewer draws may all be equal by chance.


def failed_series(draws: SiteValues) -> Bool[np.ndarray, " series"]:
    """Returns a mask of the series that have a chain which could not start, or never moved."""
    real_draws = [np.asarray(x) for x in draws.values() if is_float(x)]
    real_draws = [x.reshape(*x.shape[:3], -1) for x in real_draws]  # (chain, draw, series, entry)
    if real_draws[0].shape[1] >= _MIN_DRAWS_TO_DETECT_STUCK_CHAIN:
        # A chain that could not start has NaN draws, which do not count as moving either.
        is_working = np.any([(np.abs(x - x[:, :1]) > 0).any((1, 3)) for x in real_draws], 0)
    else:
        is_working = np.any([np.isfinite(x).any((1, 3)) for x in real_draws], 0)
    return ~is_working.all(0)


class _PanelForecast(NamedTuple):
    """Says how each series of a panel is forecast.

    Attributes:
        prepare: Takes one series' slice of each of `stacked_inputs`. It returns the posterior of
            that series, and the function that draws one of its paths.
        stacked_inputs: Pytrees whose leading axis counts the series.
        step_axes: The time axis of each site in the result that is not an observed series.
    """

    prepare: Callable[..., tuple[Posterior, TraceFunction]]
    stacked_inputs: list[PyTree]
    step_axes: dict[str, StepAxis]


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class PanelPosterior(Posterior):
    """A `Posterior` whose `model` is for one series, while its `arguments` hold a panel.

    In its draws and its results, the axis after the draws counts the series. The slices of any
    `origin` hold the series padded and stacked, as a `Member`.
    """

    @cached_property
    def panel(self) -> TimeSeries:
        return panel_in(self.arguments)

    @cached_property
    def has_failed(self) -> Bool[np.ndarray, " series"]:
        return failed_series(self.draws)

    def without_failed_chains(self) -> PanelPosterior:
        """Warns of the series whose chains failed, and returns the posterior with NaN for them."""
        if self.has_failed.all():
            raise ValueError("No series has a chain that moved. Run a longer warm-up.")
        if not self.has_failed.any():
            return self
        warnings.warn(
            f"The chains of {describe_series(self.panel, self.has_failed)} failed: they had no "
            "start, or never moved. Their draws and forecasts are NaN, and they have no terms. Fit "
            "one of them by itself to see why.",
            stacklevel=5,
        )

        def nan_if_failed(draws: np.ndarray) -> np.ndarray:
            has_failed = self.has_failed.reshape(-1, *[1] * (draws.ndim - 3))
            return np.where(has_failed, np.nan, draws) if is_float(draws) else draws

        return replace(self, draws={name: nan_if_failed(x) for name, x in self.draws.items()})

    @cached_property
    def representative(self) -> Posterior:
        """The posterior of the longest series whose chains did not fail."""
        return self.of_series(self.longest)

    @property
    def longest(self) -> int:
        """The index of the longest series whose chains did not fail."""
        return int(np.argmax(np.where(self.has_failed, 0, schedule_of(self.panel).lengths)))

    def of_series(self, series: int) -> Posterior:
        """Returns the posterior of the series at this index, with one draw and without padding."""
        draw = {name: np.asarray(x)[0, 0, series] for name, x in self.draws.items()}

        def crop_draw(site: Site) -> Array | None:
            if not is_latent(site) or site["name"] not in draw:
                return None
            name = site["name"]
            draw[name] = cropped(draw[name], site["fn"].shape())
            return jax.device_put(draw[name])

        arguments = self.arguments.with_series([single_series(self.panel, series)])
        posterior = Posterior(self.model, arguments, {}, (1, 1), refit=self.refit)
        # This run crops each latent value in `draw` to the shape that it has without padding.
        cropping_model = handlers.substitute(self.model, substitute_fn=crop_draw)
        replace(posterior, model=cropping_model).first_trace()
        return replace(posterior, draws={name: x[None, None] for name, x in draw.items()})

    def _member_posterior(self, data: TimeSeries, origin: Origin | None = None) -> Posterior:
        """Returns a posterior of one traced series. It holds no draws: `at_draw` is given each."""
        return Posterior(self.model, self.arguments.with_series([data]), {}, (), origin=origin)

    def first_trace(self) -> Trace:
        return self._first_trace

    @cached_property
    def _first_trace(self) -> Trace:
        series_trace = self.representative.first_trace()
        require_the_data_themselves(series_trace, self.representative.arguments.series[0])
        draw = {name: np.asarray(x)[0, 0] for name, x in self.draws.items()}

        def stacked_site_data(draw: SiteValues, key: PRNGKeyArray) -> PyTree:
            return self.at_draw(lambda trace, _: observed_site_data(trace), draw, key)

        key = jax.random.key(0)
        program = as_one_program(stacked_site_data, draw, key)
        data_by_site = jax.device_get(program(draw, key))
        return panel_trace(series_trace, self.panel, draw, data_by_site, ~self.has_failed)

    def at_draw(self, fn: TraceFunction, draw: SiteValues, key: PRNGKeyArray) -> PyTree:
        def at_series_draw(data: Member, draw: SiteValues, key: PRNGKeyArray) -> PyTree:
            return self._member_posterior(data).at_draw(fn, draw, key)

        return _map_series(at_series_draw, [members(self.panel)], draw, key)

    def forecast(
        self, key: PRNGKeyArray, horizon: int, covariates: FutureCovariates = None, paths: int = 1
    ) -> Forecasts:
        if self.origin is None:
            prepare, stacked_inputs, step_axes = self._forecast_from_end(horizon, covariates)
        else:
            prepare, stacked_inputs, step_axes = self._forecast_from_origin(horizon)

        def forecast_series(*arguments: PyTree) -> dict[str, Draws]:
            *series_inputs, draw, key = arguments
            posterior, draw_path = prepare(*series_inputs)
            return posterior.at_draw(partial(several_paths, draw_path, paths), draw, key)

        forecast_panel = partial(_map_series, forecast_series, stacked_inputs)
        draws = self.over_draws(forecast_panel, key, "forecasts")
        return Forecasts(with_paths_as_draws(draws, 3), step_axes)

    def _forecast_from_origin(self, horizon: int) -> _PanelForecast:
        origin = self.origin
        assert isinstance(origin, SlicedData)

        def prepare(slices: Slices, ends: dict[str, Array]) -> tuple[Posterior, TraceFunction]:
            series_origin = replace(origin, slices=slices, ends=ends)
            posterior = self._member_posterior(slices.fitted[0], series_origin)
            return posterior, partial(posterior.draw_from_origin, horizon)

        return _PanelForecast(prepare, [origin.slices, origin.ends], {})

    def _forecast_from_end(self, horizon: int, covariates: FutureCovariates) -> _PanelForecast:
        # The plan is made and checked on one series, since every series runs the same code.
        representative = self.representative
        sites = observed_series(representative.first_trace())
        scenario = Scenario.of(covariates, representative.arguments.series, sites)
        (longer_panel,) = scenario.extended([self.panel], horizon)
        # From here on the panel carries the scenario, as its future rows of covariates.
        panel = with_covariate_rows(self.panel, covariate_rows_of(longer_panel))
        arguments = self.arguments.with_series([single_series(panel, self.longest)])
        past = replace(representative, arguments=arguments).first_trace()
        plan = Plan.of(representative.model, arguments, past, horizon, scenario.by_site or None)
        plan = plan.checked(past)
        future_rows = {}
        if plan.longer is None:
            scenario.require_a_reader(representative.arguments.series, sites)
            future_rows = {
                name: _future_rows(panel, site, horizon)
                for name, site in sites.items()
                if isinstance(site, AutoregressiveSite)
                and site.d.covariates is not None
                and name not in scenario.by_site
            }

        def prepare(
            data: Member, longer_data: Member | None, rows: dict[str, Array]
        ) -> tuple[Posterior, TraceFunction]:
            posterior = self._member_posterior(data)
            series_plan = replace(
                plan,
                arguments=posterior.arguments,
                scenario=Scenario({}, scenario.by_site | rows),
                longer=None if longer_data is None else self.arguments.with_series([longer_data]),
                step_axes={name: axis._replace(data=data) for name, axis in plan.step_axes.items()},
            )
            return posterior, partial(_draw_with_steps_first, series_plan)

        stacked_series = members(self.panel)
        stacked_longer_series = None if plan.longer is None else members(longer_panel)
        step_axes = dict.fromkeys(plan.step_axes, StepAxis(1, self.panel, True))
        stacked_inputs = [stacked_series, stacked_longer_series, future_rows]
        return _PanelForecast(prepare, stacked_inputs, step_axes)

    def checked(
        self,
        what: str,
        name: str,
        values: Array | np.ndarray,
        has_failed: Mask | None = None,
        *,
        counts: Mask | bool = True,
    ) -> np.ndarray:
        """Works like `Posterior.checked`, but a failure costs only the series that it is in.

        A warning names each such series, and its results become NaN. An error is raised only if no
        series is left.
        """
        values = np.asarray(values)
        has_failed = ~np.isfinite(values) if has_failed is None else np.asarray(has_failed)
        counts = np.broadcast_to(counts, values.shape[2:])
        # These masks have one entry for each series.
        entry_axes = tuple(range(1, values.ndim - 2))
        has_failed_result = (has_failed.any((0, 1)) & counts).any(entry_axes)
        has_failed_chain = self.has_failed
        is_lost = has_failed_result | has_failed_chain
        is_expected = counts.any(entry_axes)
        if (is_lost | ~is_expected).all():
            refuse_failures(what, name, values, has_failed, counts=counts)
        needs_warning = is_lost & is_expected
        if self.origin is None:
            # `without_failed_chains` has already named the chains that failed on all the data.
            needs_warning = needs_warning & ~has_failed_chain
        if needs_warning.any():
            warnings.warn(
                f"The {what} of '{name}' failed for {describe_series(self.panel, needs_warning)} "
                "and is NaN for them. Fit one of them by itself to see why.",
                stacklevel=2,
            )
        is_nan = has_failed | np.expand_dims(is_lost, entry_axes)
        return np.where(is_nan, np.nan, values) if is_nan.any() else values

    def require_draws(self, fn: Callable[[Trace], PyTree]) -> None:
        self.representative.require_draws(fn)

    def series_made_of_parameters(self, trace: Trace) -> list[str]:
        return []  # `first_trace` has checked that each site observes the `TimeSeries` itself.

    def step_axes(self, trace: Trace) -> dict[str, StepAxis]:
        series_axes = self.representative.step_axes(self.representative.first_trace())
        return {
            name: StepAxis(1, self.panel, True)
            for name, step_axis in series_axes.items()
            if step_axis.axis == 0
        }


def _map_series(
    fn: Callable[..., PyTree], stacked_inputs: list[PyTree], draw: SiteValues, key: PRNGKeyArray
) -> PyTree:
    """Calls `fn(*inputs, draw, key)` for each series, with its slices and a key of its own."""
    keys = jax.random.split(key, len(jax.tree.leaves(stacked_inputs)[0]))
    return over_series(fn, *stacked_inputs, draw, keys)


def _future_rows(panel: TimeSeries, site: AutoregressiveSite, horizon: int) -> np.ndarray:
    """Returns the panel's future covariates, in the column order of the network of `site`."""
    rows = future_covariates_of(panel)
    assert rows is not None
    panel_names = facts_of(panel).names.get("covariates")
    if panel_names is None:
        return rows[:, :horizon]
    column_order = [panel_names.index(name) for name in site.labels.names["covariates"]]
    return rows[:, :horizon, column_order]


def _draw_with_steps_first(plan: Plan, past: Trace, key: PRNGKeyArray) -> dict[str, Draws]:
    """Draws one path with each time axis first, so that in a result the steps follow the series."""
    draws = plan.draw(past, key)
    for name, step_axis in plan.step_axes.items():
        move_to_front = partial(jax.numpy.moveaxis, source=step_axis.axis, destination=0)
        draws[name] = jax.tree.map(move_to_front, draws[name])
    return draws
