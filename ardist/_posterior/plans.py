"""The two routes to a forecast: continue each distribution, or run the model on longer data."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import constraints

from .._labelling.future import refuse_empty_series
from .._numpyro.continuation import CannotContinue, Stretch, continued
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
from .indices import check_indices_of_model, check_indices_of_parts, has_parts_of_the_users
from .laws import Span
from .scenarios import Scenario
from .soundness import checked_continuation, refuse_series_made_of_parameters
from .step_axes import StepAxis, find_step_axes


@dataclass(frozen=True)
class Plan:
    """How a model is forecast from the end of its data. It is the same at every draw.

    Attributes:
        model: A NumPyro model.
        arguments: Those that it was fitted to.
        horizon: How many steps are drawn.
        scenario: The future covariates that the user passed.
        longer: The arguments on which the model runs again, or None if it need not.
        grown: The observed series that this run draws. The others' distributions are continued.
        step_axes: Those of the latent and deterministic sites that this run draws.
    """

    model: Model
    arguments: Arguments
    horizon: int
    scenario: Scenario
    longer: Arguments | None
    grown: tuple[str, ...] = ()
    step_axes: dict[str, StepAxis] = field(default_factory=dict)

    @classmethod
    def of(
        cls, model: Model, arguments: Arguments, past: Trace, horizon: int, covariates: Any
    ) -> Plan:
        """`past` is a trace of the model on its arguments. A plan must be `checked` before use."""
        series, observed = arguments.series, observed_series(past)
        refuse_series_made_of_parameters(model, arguments, past)
        scenario = Scenario.of(covariates, series, observed)
        needs_longer_data = any(
            not site.is_observed or (site.has_inputs_by_step and name not in scenario.by_site)
            for name, site in series_sites(past).items()
        )
        if not (series and needs_longer_data):
            scenario.require_a_reader(series, observed)
            return cls(model, arguments, horizon, scenario, None)
        longer = arguments.with_series(scenario.extended(series, horizon))
        return cls(model, arguments, horizon, scenario, longer)

    def checked(self, past: Trace) -> Plan:
        """Raises if the forecast would be wrong, and finds what grows. `past` must be concrete."""
        plan = self if self.longer is None else self._with_longer_run(self.longer, past)
        for name, site in observed_series(past).items():
            if name not in plan.grown and _may_be_refused(site):
                d = plan._next_steps(site)
                values = d.support.feasible_like(np.zeros(d.shape()))
                check_indices_of_parts(site, site_outside_a_model(d, values))
        return plan

    def needs_a_check(self, past: Trace) -> bool:
        """False if tracing the forecast finds all that `checked` would."""
        sites = observed_series(past).values()
        return self.longer is not None or any(map(has_parts_of_the_users, sites))

    def _with_longer_run(self, longer: Arguments, past: Trace) -> Plan:
        series, observed = self.arguments.series, observed_series(past)
        for site in observed.values():
            if isinstance(site, AutoregressiveSite):
                refuse_empty_series(site.lengths, site.labels)
        spans = {name: Span(site.ends, site.ends + self.horizon) for name, site in observed.items()}
        visible = [data.lengths for data in series]
        trace = checked_continuation(self.model, longer, visible, past, self._stretches, spans)
        check_indices_of_model(self.model, longer, trace)
        for name, site in observed_series(trace).items():
            check_indices_of_parts(observed[name], site)
        grown = [
            name
            for name, site in observed_series(trace).items()
            if site.layout.steps >= observed[name].layout.steps + self.horizon
        ]
        step_axes = find_step_axes(past, trace, series, self.horizon)
        return replace(self, grown=tuple(grown), step_axes=step_axes)

    @property
    def _stretches(self) -> dict[str, Stretch]:
        by_site = self.scenario.by_site
        return {name: Stretch(None, self.horizon, rows) for name, rows in by_site.items()}

    def distributions(self, past: Trace) -> dict[str, AutoregressiveDistribution]:
        """The first route: the distribution of each observed series' next steps."""
        sites = observed_series(past)
        return {name: self._next_steps(sites[name]) for name in sites if name not in self.grown}

    def _next_steps(self, site: SeriesSite) -> AutoregressiveDistribution:
        return next_steps(site, self.horizon, self.scenario.rows_for(site, self.arguments.series))

    def draws_on_longer_data(self, key: PRNGKeyArray, past: Trace) -> dict[str, Draws]:
        """The second route: the next steps of each site that has an entry for each step."""
        if self.longer is None:
            return {}
        trace = continued(key, self.model, self.longer, past, self._stretches)
        before, after = series_sites(past), series_sites(trace)
        draws = {k: after[k].drawn_after(before[k].ends, self.horizon) for k in self.grown}
        for name, axis in self.step_axes.items():
            values = axis.future(jnp.asarray(trace[name]["value"]), self.horizon)
            draws[name] = Draws(values, _failed(trace[name], values))
        return draws

    def draw(self, past: Trace, key: PRNGKeyArray) -> dict[str, Draws]:
        distributions = self.distributions(past)
        key, *keys = jax.random.split(key, 1 + len(distributions))
        draws = {name: draw_series(key, d) for key, (name, d) in zip(keys, distributions.items())}
        return draws | self.draws_on_longer_data(key, past)


def next_steps(site: SeriesSite, horizon: int, covariates: Any) -> AutoregressiveDistribution:
    if not isinstance(site, AutoregressiveSite):
        raise CannotContinue(
            f"'{site.name}' has a distribution for each step, so its forecast needs the model to "
            "run on longer data. Pass the model an `ardist.TimeSeries` as an argument, and observe "
            "that."
        )
    return site.d.forecast(site.value, horizon, covariates=covariates)


def _may_be_refused(site: SeriesSite) -> bool:
    """Whether its next steps need concrete inputs to be checked, which costs a program."""
    if not isinstance(site, AutoregressiveSite):
        return True
    return site.d.covariates is not None or site.d.order is not None or has_parts_of_the_users(site)


def _failed(site: Site, values: Array) -> Array:
    support = getattr(site.get("fn"), "support", None)
    is_count = getattr(support, "base_constraint", support) is constraints.nonnegative_integer
    return ~jnp.isfinite(values) | (is_count & (values == -1))
