"""Defines a forecast origin: the data that a refit may see, and how it forecasts the later steps.

An origin is a pytree, so origins of one structure share the programs of their refits and forecasts.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray
from numpyro.primitives import Messenger

from .._data.timeseries.derived import MaskedSeries
from .._data.timeseries.record import TimeSeries, unmasked
from .._numpyro.continuation import Stretch, continued_trace
from .._numpyro.latent_gaps import Gaps
from .._numpyro.model_arguments import Arguments
from .._numpyro.series_sites import (
    AutoregressiveSite,
    Draws,
    Ends,
    SeriesSite,
    draw_series,
    observed_series,
    series_site,
)
from .._numpyro.sites import Model, Site, Trace, convert_data, rewrap
from .laws import Span
from .plans import next_steps


class Origin(eqx.Module):
    """The point from which one observed series is forecast.

    In the methods, `arguments` are those of the fit to all the data, and `past` is the model's
    trace at one draw of the refit.

    Attributes:
        site: The name of the series that is forecast.
        index: How many of that series' times the refit sees.
        cutoffs: For each site whose data go on past the refit, how many steps the refit scores.
        ends: For each observed series, how many steps are known. At an origin between refits, that
            is more than the refit saw. A series that the model derives from a cut `TimeSeries` has
            no entry.
    """

    site: str = eqx.field(static=True)
    index: int
    cutoffs: Mapping[str, Ends]
    ends: Mapping[str, Ends]

    @abstractmethod
    def refit_arguments(self, arguments: Arguments) -> Arguments:
        """Returns the arguments that the model gets in the refit."""

    @abstractmethod
    def forecast_arguments(self, arguments: Arguments) -> Arguments:
        """Returns the arguments for a second run of the model, which reach over the forecast."""

    @abstractmethod
    def runs_again(self, past: Trace) -> bool:
        """Returns True if the forecast needs a second run of the model, on longer data."""

    @abstractmethod
    def extend_site(self, site: SeriesSite) -> SeriesSite:
        """Moves a site of the refit to data that reach over the forecast, without a second run."""

    def for_refit(self) -> Self:
        """Drops the fields that only a forecast needs, whose shapes would recompile the refit."""
        return replace(self, ends={})

    def scoring(self, model: Model) -> Model:
        """Wraps `model`, so that its density is that of the data before the origin."""
        return _ScoreBefore(model, self.cutoffs)

    def stretches(self, past: Trace, horizon: int) -> dict[str, Stretch]:
        """Returns the steps of each observed series that the second run draws."""
        sites = observed_series(past)
        stretches = {}
        for name, ends in self.ends.items():
            if name in self.cutoffs and name != self.site:
                # Another series is drawn to its end, since it may have more steps in the same time.
                stretches[name] = Stretch(ends, sites[name].layout.steps)
            else:
                stretches[name] = Stretch(ends, horizon)
        return stretches

    def spans(self, past: Trace, horizon: int) -> dict[str, Span]:
        """Returns each observed series' steps after the refit that the forecast reads or draws."""
        sites = observed_series(past)
        are_all_drawn = self.runs_again(past)
        spans = {}
        for name, site in sites.items():
            num_drawn = horizon if are_all_drawn or name == self.site else 0
            spans[name] = Span(
                self.num_scored_steps(site), self.ends.get(name, site.ends) + num_drawn
            )
        return spans

    def num_scored_steps(self, site: SeriesSite) -> Ends:
        """Returns how many steps of each series the refit scored at `site`."""
        return jnp.minimum(self.cutoffs.get(site.name, site.ends), site.ends)

    def forecast(
        self, key: PRNGKeyArray, model: Model, arguments: Arguments, past: Trace, horizon: int
    ) -> Draws:
        """Draws the `horizon` steps of the series that follow the origin."""
        site = observed_series(past)[self.site]
        ends = self.ends.get(self.site)
        if self.runs_again(past):
            trace = continued_trace(
                key, model, self.forecast_arguments(arguments), past, self.stretches(past, horizon)
            )
            longer_site = observed_series(trace)[self.site]
            if ends is not None or longer_site.layout.steps > site.layout.steps:
                return longer_site.take_draws_after(site.ends if ends is None else ends, horizon)
        if ends is None:
            return draw_series(key, next_steps(site, horizon, None))
        return self.extend_site(site).draw_after(key, ends, horizon)

    def later_site(
        self, key: PRNGKeyArray, model: Model, arguments: Arguments, past: Trace
    ) -> SeriesSite:
        """Returns the site of the series, with the true values of its steps after the refit.

        Whatever else the site needs after the refit, such as another series, is drawn.
        """
        sites = observed_series(past)
        if not self.runs_again(past):
            return self.extend_site(sites[self.site])
        longer = self.forecast_arguments(arguments)
        site_steps = [site.layout.steps for site in sites.values()]
        max_steps = max(site_steps + [len(data) for data in longer.series])
        stretches = {
            name: Stretch(self.num_scored_steps(site), max_steps) for name, site in sites.items()
        }
        stretches[self.site] = Stretch(self.ends[self.site], 0)
        longer_site = observed_series(continued_trace(key, model, longer, past, stretches))[
            self.site
        ]
        if self.site in self.cutoffs:
            return sites[self.site].with_parameters_of(longer_site)
        return longer_site


class WholeData(Origin):
    """An origin at which the model gets full-length data, and scores only the steps before it.

    Attributes:
        visible: For each `TimeSeries`, the number of steps whose values the model's code sees. The
            later values look like NaN. With None the model sees all the values, and so must not
            use them.
    """

    visible: Sequence[Ends] | None

    def refit_arguments(self, arguments: Arguments) -> Arguments:
        if self.visible is None:
            return arguments
        return arguments.with_series(map(MaskedSeries.of, arguments.series, self.visible))

    def forecast_arguments(self, arguments: Arguments) -> Arguments:
        return self.refit_arguments(arguments)

    def runs_again(self, past: Trace) -> bool:
        # The refit has already drawn the future of the latent sites. So a second run is needed only
        # if the site may read another observed series.
        sites = observed_series(past)
        return len(sites) > 1 and sites[self.site].has_inputs_by_step

    def extend_site(self, site: SeriesSite) -> SeriesSite:
        return site


class Slices(NamedTuple):
    """The slices that replace the `TimeSeries` among a model's arguments, in the same order.

    Attributes:
        fitted: The slices that the refit sees.
        longer: The slices that reach to the end of the forecast.
    """

    fitted: list[TimeSeries]
    longer: list[TimeSeries]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class DatedSlices:
    """`Slices` that stay concrete under `jit`, at the cost of compiling again at each origin."""

    fitted: list[TimeSeries]
    longer: list[TimeSeries]


class SlicedData(Origin):
    """An origin at which the model gets each `TimeSeries` as it stood at that time.

    Attributes:
        slices: The cut `TimeSeries`, for the refit and for the forecast.
        places: For each site that observes one of them, its name and the index of its slice.
    """

    slices: Slices | DatedSlices
    places: tuple[tuple[str, int], ...] = eqx.field(static=True)

    def refit_arguments(self, arguments: Arguments) -> Arguments:
        return arguments.with_series(self.slices.fitted)

    def forecast_arguments(self, arguments: Arguments) -> Arguments:
        return arguments.with_series(self.slices.longer)

    def runs_again(self, past: Trace) -> bool:
        return observed_series(past)[self.site].has_inputs_by_step

    def extend_site(self, site: SeriesSite) -> SeriesSite:
        slice_index = dict(self.places).get(site.name)
        if slice_index is None or not isinstance(site, AutoregressiveSite):
            return site
        return site.moved_to(unmasked(self.slices.longer[slice_index]))

    def for_refit(self) -> Self:
        if isinstance(self.slices, DatedSlices):
            return self  # The refit compiles anyway, and its one program serves all the chains.
        return replace(self, ends={}, slices=Slices(self.slices.fitted, []))


class _ScoreBefore(Messenger):
    """Scores each site in `cutoffs` only before its cutoff, without changing any shape.

    The cutoffs may therefore be traced, and one program serves every origin.
    """

    def __init__(self, model: Model, cutoffs: Mapping[str, Ends]) -> None:
        super().__init__(model)
        self.cutoffs = cutoffs

    def process_message(self, msg: Site) -> None:
        if msg["type"] != "sample":
            return
        convert_data(msg)
        if (cutoff := self.cutoffs.get(msg["name"])) is None:
            return
        if isinstance(msg["fn"], Gaps):
            msg["fn"] = msg["fn"].scored_before(jnp.asarray(cutoff))
        elif (site := series_site(msg)) is not None:
            msg["fn"] = rewrap(msg["fn"], site.up_to(cutoff).d)
