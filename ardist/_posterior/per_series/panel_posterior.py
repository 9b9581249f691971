"""The posterior of `PerSeries`: one `Posterior` for each series, which share a program."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, PRNGKeyArray, PyTree
from numpyro import handlers

from ..._data.timeseries.derived import covariate_rows_of, with_covariate_rows
from ..._data.timeseries.members import Member, alone, members
from ..._data.timeseries.record import TimeSeries, facts_of, future_covariates_of, schedule_of
from ..._numpyro.series_sites import AutoregressiveSite, Draws, observed_series
from ..._numpyro.sites import Site, Trace, is_latent
from ..._util.arrays import is_float
from ..._util.compiling import as_one_program
from ..invalid_draws import refuse_failures
from ..laws import cropped
from ..origins import SlicedData
from ..plans import Plan
from ..posterior import Forecasts, Posterior, several_paths, with_paths_as_draws
from ..scenarios import Scenario
from ..step_axes import StepAxis
from .devices import over_series
from .kernel import named, panel_in
from .panel_trace import observations, panel_trace, require_the_data_themselves

_FEWEST_DRAWS = 50  # Fewer may all be equal by chance.


def failed_series(draws: dict[str, Any]) -> Bool[np.ndarray, " series"]:
    """Those of which a chain has no start, or never moved."""
    reals = [np.asarray(x) for x in draws.values() if is_float(x)]
    reals = [x.reshape(*x.shape[:3], -1) for x in reals]
    has_moved = np.any([(np.abs(x - x[:, :1]) > 0).any((1, 3)) for x in reals], 0)
    has_numbers = np.any([np.isfinite(x).any((1, 3)) for x in reals], 0)
    return ~(has_moved if reals[0].shape[1] >= _FEWEST_DRAWS else has_numbers).all(0)


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class PanelPosterior(Posterior):
    """Its draws and its results have the series as the axis after the draws.

    Its `model` is for one series, and its `arguments` hold the panel. The slices of any `origin`
    are stacked members.
    """

    @cached_property
    def panel(self) -> TimeSeries:
        return panel_in(self.arguments)

    @cached_property
    def has_failed(self) -> Bool[np.ndarray, " series"]:
        return failed_series(self.draws)

    def without_failed_chains(self) -> PanelPosterior:
        """It names them, and their draws become NaN."""
        if self.has_failed.all():
            raise ValueError("No series has a chain that moved. Run a longer warm-up.")
        if not self.has_failed.any():
            return self
        warnings.warn(
            f"The chains of {named(self.panel, self.has_failed)} failed: they had no start, or "
            "never moved. Their draws and forecasts are NaN, and they have no terms. Fit one of "
            "them by itself to see why.",
            stacklevel=5,
        )

        def marked(draws: np.ndarray) -> np.ndarray:
            has_failed = self.has_failed.reshape(-1, *[1] * (draws.ndim - 3))
            return np.where(has_failed, np.nan, draws) if is_float(draws) else draws

        return replace(self, draws={name: marked(x) for name, x in self.draws.items()})

    @cached_property
    def representative(self) -> Posterior:
        """That of the longest series which has draws."""
        return self.of_series(self.longest)

    @property
    def longest(self) -> int:
        return int(np.argmax(schedule_of(self.panel).lengths * ~self.has_failed))

    def of_series(self, series: int) -> Posterior:
        """The posterior of one series by itself, with one draw, of which the padding is cut off."""
        draw = {name: np.asarray(x)[0, 0, series] for name, x in self.draws.items()}

        def value(site: Site) -> Any:
            if not is_latent(site) or (name := site["name"]) not in draw:
                return None
            draw[name] = cropped(draw[name], site["fn"].shape())
            return jax.device_put(draw[name])

        arguments = self.arguments.with_series([alone(self.panel, series)])
        one = Posterior(self.model, arguments, {}, (1, 1), refit=self.refit)
        replace(one, model=handlers.substitute(self.model, substitute_fn=value)).first_trace()
        return replace(one, draws={name: x[None, None] for name, x in draw.items()})

    def _member(self, data: Member, origin: Any = None) -> Posterior:
        """The posterior of one traced series, which gets its draws one by one."""
        return Posterior(self.model, self.arguments.with_series([data]), {}, (), origin=origin)

    def first_trace(self) -> Trace:
        return self._first_trace

    @cached_property
    def _first_trace(self) -> Trace:
        one = self.representative.first_trace()
        require_the_data_themselves(one, self.representative.arguments.series[0])
        draw = {name: np.asarray(x)[0, 0] for name, x in self.draws.items()}

        def of_all(draw: dict[str, Any], key: PRNGKeyArray) -> PyTree:
            return self.at_draw(lambda trace, _: observations(trace), draw, key)

        arguments = draw, jax.random.key(0)
        observed = jax.device_get(as_one_program(of_all, *arguments)(*arguments))
        return panel_trace(one, self.panel, draw, observed, ~self.has_failed)

    def at_draw(
        self, fn: Callable[[Trace, PRNGKeyArray], Any], draw: dict[str, Any], key: PRNGKeyArray
    ) -> Any:
        def of_one(data: Member, draw: dict[str, Any], key: PRNGKeyArray) -> Any:
            return self._member(data).at_draw(fn, draw, key)

        return _each_series(of_one, [members(self.panel)], draw, key)

    def forecast(
        self, key: PRNGKeyArray, horizon: int, covariates: Any = None, paths: int = 1
    ) -> Forecasts:
        if self.origin is None:
            prepare, stacked, step_axes = self._from_the_end(horizon, covariates)
        else:
            prepare, stacked, step_axes = *self._from_the_origin(horizon), {}

        def of_one(*arguments: Any) -> dict[str, Draws]:
            *own, draw, key = arguments
            posterior, draw_paths = prepare(*own)
            return posterior.at_draw(partial(several_paths, draw_paths, paths), draw, key)

        draws = self.over_draws(partial(_each_series, of_one, stacked), key, "forecasts")
        return Forecasts(with_paths_as_draws(draws, 3), step_axes)

    def _from_the_origin(self, horizon: int) -> tuple[Callable[..., tuple], list[PyTree]]:
        origin = self.origin
        assert isinstance(origin, SlicedData)

        def prepare(slices: Any, ends: Any) -> tuple[Posterior, Callable[..., Any]]:
            posterior = self._member(slices.fitted[0], replace(origin, slices=slices, ends=ends))
            return posterior, partial(posterior.from_origin, horizon)

        return prepare, [origin.slices, origin.ends]

    def _from_the_end(
        self, horizon: int, covariates: Any
    ) -> tuple[Callable[..., tuple], list[PyTree], dict[str, StepAxis]]:
        """The plan is checked on the representative, since every series runs the same code."""
        one, panel = self.representative, self.panel
        sites = observed_series(one.first_trace())
        scenario = Scenario.of(covariates, one.arguments.series, sites)
        (longer,) = scenario.extended([panel], horizon)
        panel = with_covariate_rows(panel, covariate_rows_of(longer))
        one = replace(one, arguments=self.arguments.with_series([alone(panel, self.longest)]))
        past = one.first_trace()
        plan = Plan.of(one.model, one.arguments, past, horizon, scenario.by_site or None)
        plan = plan.checked(past)
        if plan.longer is None:
            scenario.require_a_reader(self.representative.arguments.series, sites)
        rows = {
            name: _future_rows(panel, site, horizon)
            for name, site in sites.items()
            if plan.longer is None
            and isinstance(site, AutoregressiveSite)
            and site.d.covariates is not None
            and name not in scenario.by_site
        }

        def prepare(data: Member, longer: Any, rows: Any) -> tuple[Posterior, Callable[..., Any]]:
            posterior = self._member(data)
            own = replace(
                plan,
                arguments=posterior.arguments,
                scenario=Scenario({}, scenario.by_site | rows),
                longer=None if longer is None else self.arguments.with_series([longer]),
                step_axes={k: axis._replace(data=data) for k, axis in plan.step_axes.items()},
            )
            return posterior, partial(_with_steps_first, own)

        stacked = [members(self.panel), None if plan.longer is None else members(longer), rows]
        return prepare, stacked, dict.fromkeys(plan.step_axes, StepAxis(1, self.panel, True))

    def checked(
        self, what: str, name: str, values: Any, failed: Any = None, *, counts: Any = True
    ) -> np.ndarray:
        """A series with a failure that `counts` is named and becomes NaN. The others stay."""
        values = np.asarray(values)
        failed = ~np.isfinite(values) if failed is None else np.asarray(failed)
        others = tuple(range(1, values.ndim - 2))
        counts = np.broadcast_to(counts, values.shape[2:])
        is_lost, is_due = (failed.any((0, 1)) & counts).any(others), counts.any(others)
        if (is_lost | self.has_failed | ~is_due).all():
            refuse_failures(what, name, values, failed, counts=counts)
        # The chains that failed on all the data have been named already.
        is_new = is_lost & ~self.has_failed if self.origin is None else is_lost | self.has_failed
        if (is_new := is_new & is_due).any():
            warnings.warn(
                f"The {what} of '{name}' failed for {named(self.panel, is_new)} and is NaN for "
                "them. Fit one of them by itself to see why.",
                stacklevel=2,
            )
        failed = failed | np.expand_dims(is_lost | self.has_failed, others)
        return np.where(failed, np.nan, values) if failed.any() else values

    def require_draws(self, fn: Callable[[Trace], PyTree]) -> None:
        self.representative.require_draws(fn)

    def series_made_of_parameters(self, trace: Trace) -> list[str]:
        return []  # Each observes the `TimeSeries` itself.

    def step_axes(self, trace: Trace) -> dict[str, StepAxis]:
        own = self.representative.step_axes(self.representative.first_trace())
        return {k: StepAxis(1, self.panel, True) for k, axis in own.items() if axis.axis == 0}


def _each_series(
    fn: Callable[..., Any], stacked: list[PyTree], draw: dict[str, Any], key: PRNGKeyArray
) -> Any:
    keys = jax.random.split(key, len(jax.tree.leaves(stacked)[0]))
    return over_series(fn, *stacked, draw, keys)


def _future_rows(panel: TimeSeries, site: AutoregressiveSite, horizon: int) -> np.ndarray:
    """In the order in which the network reads them."""
    rows, names = future_covariates_of(panel), facts_of(panel).names.get("covariates")
    assert rows is not None
    order = (
        slice(None) if names is None else list(map(names.index, site.labels.names["covariates"]))
    )
    return rows[:, :horizon, order]


def _with_steps_first(plan: Plan, past: Trace, key: PRNGKeyArray) -> dict[str, Draws]:
    """So that in a result, the steps follow the series."""
    draws = plan.draw(past, key)
    for name, step_axis in plan.step_axes.items():
        move = partial(jax.numpy.moveaxis, source=step_axis.axis, destination=0)
        draws[name] = jax.tree.map(move, draws[name])
    return draws
