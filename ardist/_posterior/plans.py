"""Chooses, checks and follows the route by which a model is forecast from the end of its data.

The first route continues the distribution of each observed series. The second runs the model again
on longer data, which is needed if it has a latent series or computes something for each step.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import constraints

from .._data.containers import Data
from .._labelling.future import refuse_empty_series
from .._numpyro.continuation import CannotContinue, Stretch, continued_trace
from .._numpyro.model_arguments import Arguments
from .._numpyro.series_sites import (
    AutoregressiveSite,
    Draws,
    SeriesSite,
    draw_series,
    observed_series,
    series_sites,
    site_outside_a_model,
)
from .._numpyro.sites import Model, Site, Trace
from ..distribution import AutoregressiveDistribution
from .indices import check_indices_of_model, check_indices_of_parts, has_custom_parts
from .laws import Span
from .scenarios import FutureCovariates, Scenario
from .soundness import checked_continuation, refuse_series_made_of_parameters
from .step_axes import StepAxis, find_step_axes


@dataclass(frozen=True)
class Plan:
    """Says how a model is forecast from the end of its data. The plan is the same at every draw.

    In the methods, `past` is a trace of the model on `arguments`.

    Attributes:
        model: A NumPyro model.
        arguments: The arguments that the model was fitted to.
        horizon: How many steps are drawn.
        scenario: The future covariates that the user passed.
        longer: The arguments on which the model runs again, or None if it need not.
        extended_sites: The names of the observed series that the run on `longer` draws. The other
            observed series have their distributions continued.
        step_axes: The time axis of each latent or deterministic site that has a forecast.
    """

    model: Model
    arguments: Arguments
    horizon: int
    scenario: Scenario
    longer: Arguments | None
    extended_sites: tuple[str, ...] = ()
    step_axes: dict[str, StepAxis] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        model: Model,
        arguments: Arguments,
        past: Trace,
        horizon: int,
        covariates: FutureCovariates,
    ) -> Plan:
        """Chooses the route. Unless `needs_a_check` is False, use only the `checked` plan."""
        series = arguments.series
        observed_sites = observed_series(past)
        refuse_series_made_of_parameters(model, arguments, past)
        scenario = Scenario.of(covariates, series, observed_sites)
        needs_longer_data = any(
            not site.is_observed or (site.has_inputs_by_step and name not in scenario.by_site)
            for name, site in series_sites(past).items()
        )
        if not (series and needs_longer_data):
            scenario.require_a_reader(series, observed_sites)
            return cls(model, arguments, horizon, scenario, None)
        longer = arguments.with_series(scenario.extended(series, horizon))
        return cls(model, arguments, horizon, scenario, longer)

    def checked(self, past: Trace) -> Plan:
        """Returns the plan with `extended_sites` and `step_axes` filled in.

        It raises an error if the forecast would be wrong. `past` must be concrete.
        """
        plan = self if self.longer is None else self._checked_on_longer_data(self.longer, past)
        for name, site in observed_series(past).items():
            if name not in plan.extended_sites and _needs_concrete_check(site):
                d = plan._next_steps(site)
                placeholder = d.support.feasible_like(np.zeros(d.shape()))
                check_indices_of_parts(site, site_outside_a_model(d, placeholder))
        return plan

    def needs_a_check(self, past: Trace) -> bool:
        """Returns False if merely tracing the forecast raises every error that `checked` would."""
        sites = observed_series(past).values()
        return self.longer is not None or any(map(has_custom_parts, sites))

    def _checked_on_longer_data(self, longer: Arguments, past: Trace) -> Plan:
        """Runs the model once on `longer`, checks that run, and records which sites it extends."""
        series = self.arguments.series
        past_sites = observed_series(past)
        for site in past_sites.values():
            if isinstance(site, AutoregressiveSite):
                refuse_empty_series(site.lengths, site.labels)
        spans = {
            name: Span(site.ends, site.ends + self.horizon) for name, site in past_sites.items()
        }
        visible = [data.lengths for data in series]
        trace = checked_continuation(self.model, longer, visible, past, self._stretches, spans)
        check_indices_of_model(self.model, longer, trace)
        for name, site in observed_series(trace).items():
            check_indices_of_parts(past_sites[name], site)
        extended_sites = tuple(
            name
            for name, site in observed_series(trace).items()
            if site.layout.steps >= past_sites[name].layout.steps + self.horizon
        )
        step_axes = find_step_axes(past, trace, series, self.horizon)
        return replace(self, extended_sites=extended_sites, step_axes=step_axes)

    @property
    def _stretches(self) -> dict[str, Stretch]:
        """The stretches of the sites whose networks get their covariates from the scenario."""
        by_site = self.scenario.by_site
        return {name: Stretch(None, self.horizon, rows) for name, rows in by_site.items()}

    def distributions(self, past: Trace) -> dict[str, AutoregressiveDistribution]:
        """Returns the distribution of the next steps of each observed series on the first route."""
        return {
            name: self._next_steps(site)
            for name, site in observed_series(past).items()
            if name not in self.extended_sites
        }

    def _next_steps(self, site: SeriesSite) -> AutoregressiveDistribution:
        return next_steps(site, self.horizon, self.scenario.rows_for(site, self.arguments.series))

    def draws_on_longer_data(self, key: PRNGKeyArray, past: Trace) -> dict[str, Draws]:
        """Draws the next steps of each site on the second route."""
        if self.longer is None:
            return {}
        trace = continued_trace(key, self.model, self.longer, past, self._stretches)
        past_sites = series_sites(past)
        longer_sites = series_sites(trace)
        draws = {
            name: longer_sites[name].take_draws_after(past_sites[name].ends, self.horizon)
            for name in self.extended_sites
        }
        for name, step_axis in self.step_axes.items():
            values = step_axis.future(jnp.asarray(trace[name]["value"]), self.horizon)
            draws[name] = Draws(values, _failed_values(trace[name], values))
        return draws

    def draw(self, past: Trace, key: PRNGKeyArray) -> dict[str, Draws]:
        """Draws one path of every site that has a forecast, on either route."""
        distributions = self.distributions(past)
        longer_key, *keys = jax.random.split(key, 1 + len(distributions))
        draws = {name: draw_series(key, d) for key, (name, d) in zip(keys, distributions.items())}
        return draws | self.draws_on_longer_data(longer_key, past)


def next_steps(
    site: SeriesSite, horizon: int, covariates: Data | None
) -> AutoregressiveDistribution:
    """Returns the distribution of the `horizon` steps that follow the value of `site`."""
    if not isinstance(site, AutoregressiveSite):
        raise CannotContinue(
            f"'{site.name}' has a distribution for each step, so its forecast needs the model to "
            "run on longer data. Pass the model an `ardist.TimeSeries` as an argument, and observe "
            "that."
        )
    return site.d.forecast(site.value, horizon, covariates=covariates)


def _needs_concrete_check(site: SeriesSite) -> bool:
    """Returns True if the site's forecast may be refused, so that a check is worth compiling."""
    if not isinstance(site, AutoregressiveSite):
        return True
    return site.d.covariates is not None or site.d.order is not None or has_custom_parts(site)


def _failed_values(site: Site, values: Array) -> Array:
    """Returns a mask of the failed `values` of a latent or deterministic site."""
    support = getattr(site.get("fn"), "support", None)
    is_count = getattr(support, "base_constraint", support) is constraints.nonnegative_integer
    return ~jnp.isfinite(values) | (is_count & (values == -1))
