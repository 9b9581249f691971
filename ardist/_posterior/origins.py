"""What a refit may see of the data, and how its forecast reaches the steps after that.

An origin is a pytree. Origins of one structure share the programs of their refits and forecasts.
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
from .._numpyro.continuation import Stretch, continued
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

    Attributes:
        site: The name of that series.
        index: How many of its times the refit sees.
        cutoffs: For each site whose data go on past the refit, the steps that are scored.
        ends: For each observed series, the steps that are known. Between refits they are more.
            A series that the model derives from a `TimeSeries` which is cut has no entry.
    """

    site: str = eqx.field(static=True)
    index: int
    cutoffs: Mapping[str, Ends]
    ends: Mapping[str, Ends]

    @abstractmethod
    def fitted(self, arguments: Arguments) -> Arguments:
        """What the model gets in the refit, in place of the `arguments` of the whole fit."""

    @abstractmethod
    def longer(self, arguments: Arguments) -> Arguments:
        """What it gets when it runs again, over the steps of the forecast."""

    @abstractmethod
    def runs_again(self, past: Trace) -> bool:
        """Whether the next steps need that second run."""

    @abstractmethod
    def moved(self, site: SeriesSite) -> SeriesSite:
        """The site of the refit on data that reach over the forecast, without a second run."""

    def for_refit(self) -> Self:
        """Without what only a forecast needs, whose shapes would make the refit compile again."""
        return replace(self, ends={})

    def scoring(self, model: Model) -> Model:
        """The model whose density is that of the data before the origin."""
        return _ScoreBefore(model, self.cutoffs)

    def stretches(self, past: Trace, horizon: int) -> dict[str, Stretch]:
        """Another series is drawn to its end, since it may have more steps in the same time."""
        sites = observed_series(past)
        return {
            name: Stretch(
                ends,
                sites[name].layout.steps if name in self.cutoffs and name != self.site else horizon,
            )
            for name, ends in self.ends.items()
        }

    def spans(self, past: Trace, horizon: int) -> dict[str, Span]:
        """The steps after the refit's that the forecast reads or draws."""
        sites = observed_series(past)
        drawn = sites if self.runs_again(past) else [self.site]
        return {
            name: Span(self.seen(site), self.ends.get(name, site.ends) + horizon * (name in drawn))
            for name, site in sites.items()
        }

    def seen(self, site: SeriesSite) -> Ends:
        """The steps of a site of the refit that it scored."""
        return jnp.minimum(self.cutoffs.get(site.name, site.ends), site.ends)

    def forecast(
        self, key: PRNGKeyArray, model: Model, arguments: Arguments, past: Trace, horizon: int
    ) -> Draws:
        """The next steps of the site, at the draw whose trace on the `fitted` data is `past`."""
        site = observed_series(past)[self.site]
        ends = self.ends.get(self.site)
        if self.runs_again(past):
            trace = continued(
                key, model, self.longer(arguments), past, self.stretches(past, horizon)
            )
            longer = observed_series(trace)[self.site]
            if ends is not None or longer.layout.steps > site.layout.steps:
                return longer.drawn_after(site.ends if ends is None else ends, horizon)
        if ends is None:
            return draw_series(key, next_steps(site, horizon, None))
        return self.moved(site).draw_after(key, ends, horizon)

    def later_site(
        self, key: PRNGKeyArray, model: Model, arguments: Arguments, past: Trace
    ) -> SeriesSite:
        """The site with the true values of its later steps. All else after the refit is drawn."""
        sites = observed_series(past)
        if not self.runs_again(past):
            return self.moved(sites[self.site])
        longer = self.longer(arguments)
        most = max([site.layout.steps for site in sites.values()] + list(map(len, longer.series)))
        stretches = {name: Stretch(self.seen(site), most) for name, site in sites.items()}
        stretches[self.site] = Stretch(self.ends[self.site], 0)
        site = observed_series(continued(key, model, longer, past, stretches))[self.site]
        return sites[self.site].with_parameters_of(site) if self.site in self.cutoffs else site


class WholeData(Origin):
    """The model gets data of their full length, and only the steps before the origin are scored.

    Attributes:
        visible: For each `TimeSeries`, the steps whose values the model's own code sees. The later
            ones are NaN to it. With None it sees them all, and so must not use them.
    """

    visible: Sequence[Ends] | None

    def fitted(self, arguments: Arguments) -> Arguments:
        if self.visible is None:
            return arguments
        return arguments.with_series(map(MaskedSeries.of, arguments.series, self.visible))

    def longer(self, arguments: Arguments) -> Arguments:
        return self.fitted(arguments)

    def runs_again(self, past: Trace) -> bool:
        """The refit has drawn the latent future. But the site may read another observed series."""
        sites = observed_series(past)
        return len(sites) > 1 and sites[self.site].has_inputs_by_step

    def moved(self, site: SeriesSite) -> SeriesSite:
        return site


class Slices(NamedTuple):
    """For each `TimeSeries` among a model's arguments, what stands in its place."""

    fitted: list[TimeSeries]
    longer: list[TimeSeries]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class DatedSlices:
    """`Slices` that stay concrete under `jit`, and so compile again at each origin."""

    fitted: list[TimeSeries]
    longer: list[TimeSeries]


class SlicedData(Origin):
    """The model gets each `TimeSeries` as it stood at the origin.

    Attributes:
        slices: Those series, and the same with the steps up to the end of the forecast.
        places: The name of each site that observes one of them, and which.
    """

    slices: Slices | DatedSlices
    places: tuple[tuple[str, int], ...] = eqx.field(static=True)

    def fitted(self, arguments: Arguments) -> Arguments:
        return arguments.with_series(self.slices.fitted)

    def longer(self, arguments: Arguments) -> Arguments:
        return arguments.with_series(self.slices.longer)

    def runs_again(self, past: Trace) -> bool:
        return observed_series(past)[self.site].has_inputs_by_step

    def moved(self, site: SeriesSite) -> SeriesSite:
        place = dict(self.places).get(site.name)
        if place is None or not isinstance(site, AutoregressiveSite):
            return site
        return site.moved_to(unmasked(self.slices.longer[place]))

    def for_refit(self) -> Self:
        if isinstance(self.slices, DatedSlices):
            return self  # whose one program serves all the chains
        return replace(self, ends={}, slices=Slices(self.slices.fitted, []))


class _ScoreBefore(Messenger):
    """Scores each named site only before its cutoff, which is traced so that no shape changes."""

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
