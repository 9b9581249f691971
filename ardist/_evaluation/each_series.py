"""The origins of a backtest under `PerSeries`, whose refits all share one program."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np

from .._data.timeseries.derived import MaskedSeries
from .._data.timeseries.members import members
from .._data.timeseries.record import unmasked
from .._posterior.origins import Origin, SlicedData, Slices
from .._posterior.per_series.padding import refuse_reading_the_padding
from .._posterior.per_series.panel_posterior import PanelPosterior
from .rolling import Rolling
from .views import Reach


@dataclass(frozen=True)
class EachSeries(Rolling):
    """The model gets each series as it stood at an origin, padded to one length at all of them."""

    posterior: PanelPosterior

    @cached_property
    def sliced_sites(self) -> dict[str, int | None]:
        return dict.fromkeys(self.sites, 0)

    @property
    def steps(self) -> int:
        return min(len(self.posterior.panel), self.window or len(self.posterior.panel))

    def origin(self, index: int, horizon: int, refit: int | None = None) -> Origin:
        origin, whole = super().origin(index, horizon, refit), self.posterior.panel
        assert isinstance(origin, SlicedData)
        (fitted,), (longer,) = origin.slices.fitted, origin.slices.longer
        steps = max(self.steps, len(fitted))
        stacked = members(unmasked(longer), steps + horizon, whole)
        if isinstance(longer, MaskedSeries):
            stacked = jax.vmap(MaskedSeries.of)(stacked, longer.lengths)  # type: ignore[assignment]
        return replace(origin, slices=Slices([members(fitted, steps, whole)], [stacked]))

    def shared(self, origin: Origin) -> Origin:
        return origin

    def refuse_reading_the_padding(self) -> None:
        (first,) = self.slices(self.first, self.first)
        arguments = self.posterior.arguments.with_series([first])
        refuse_reading_the_padding(
            self.posterior.model, arguments, self.steps, self.posterior.panel
        )

    def of_one_series(self, reaches: list[Reach]) -> tuple[Rolling, list[Reach]]:
        """The backtest of the series that has most of these forecasts, on which the checks run."""
        panel, name = self.posterior.panel, self.site.name
        by_series = np.array(
            [[self.steps_before(k)[name] for k in (reach.origin, reach.refit)] for reach in reaches]
        )
        origins, refits = np.broadcast_to(
            by_series.reshape(len(reaches), 2, -1), (len(reaches), 2, len(panel.lengths))
        ).swapaxes(0, 1)
        horizon = reaches[0].horizon
        is_whole = (refits > 0) & (origins + horizon <= panel.lengths) & ~self.posterior.has_failed
        if not is_whole.any():
            raise ValueError(
                f"No series has both steps before an origin and {horizon} steps after it. Choose "
                "another `start`, or a shorter `horizon`."
            )
        series = int(np.lexsort([refits[0], is_whole.sum(0)])[-1])
        own = [
            Reach(int(origin), horizon, int(refit))
            for origin, refit in np.c_[origins[:, series], refits[:, series]][is_whole[:, series]]
        ]
        posterior = self.posterior.of_series(series)
        return Rolling.of(posterior, name, None, own[0].refit, self.window), own
