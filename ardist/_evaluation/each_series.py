"""Cuts the data of a `PerSeries` fit at each origin, so that all the refits share one program."""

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
from .views import PlannedForecast


@dataclass(frozen=True)
class PerSeriesRolling(Rolling):
    """A rolling origin for `PerSeries`.

    The model gets each series as it stood at the origin, padded to the same length at all origins.
    """

    posterior: PanelPosterior

    @cached_property
    def sliced_sites(self) -> dict[str, int | None]:
        return dict.fromkeys(self.sites, 0)  # The model has only one `TimeSeries`.

    @property
    def padded_length(self) -> int:
        panel_length = len(self.posterior.panel)
        return panel_length if self.window is None else min(panel_length, self.window)

    def origin(self, index: int, horizon: int, refit_origin: int | None = None) -> Origin:
        origin = super().origin(index, horizon, refit_origin)
        panel = self.posterior.panel
        assert isinstance(origin, SlicedData)
        (fitted,) = origin.slices.fitted
        (longer,) = origin.slices.longer
        length = max(self.padded_length, len(fitted))
        padded_longer = members(unmasked(longer), length + horizon, panel)
        if isinstance(longer, MaskedSeries):
            padded_longer = jax.vmap(MaskedSeries.of)(padded_longer, longer.lengths)  # type: ignore[assignment]
        return replace(origin, slices=Slices([members(fitted, length, panel)], [padded_longer]))

    def undated_if_possible(self, origin: Origin) -> Origin:
        return origin  # The padded series share their programs already.

    def refuse_reading_the_padding(self) -> None:
        """Raises if the model would depend on the padding at the first origin."""
        (first_slice,) = self.slices(self.first_origin, self.first_origin)
        arguments = self.posterior.arguments.with_series([first_slice])
        refuse_reading_the_padding(
            self.posterior.model, arguments, self.padded_length, self.posterior.panel
        )

    def of_one_series(
        self, forecasts: list[PlannedForecast]
    ) -> tuple[Rolling, list[PlannedForecast]]:
        """Returns the backtest of the one series that has the most of the `forecasts`.

        The checks that run the model need concrete data, so they run on this series. The origins of
        the returned forecasts count the steps of the series, not the times of the panel.
        """
        panel = self.posterior.panel
        name = self.site.name
        horizon = forecasts[0].horizon

        def steps_of_each_series(origin: int) -> np.ndarray:
            return np.broadcast_to(np.ravel(self.steps_before(origin)[name]), len(panel.lengths))

        # These have the shape (forecasts, series).
        origins = np.array([steps_of_each_series(forecast.origin) for forecast in forecasts])
        refits = np.array([steps_of_each_series(forecast.refit_origin) for forecast in forecasts])
        is_usable = (refits > 0) & (origins + horizon <= panel.lengths) & ~self.posterior.has_failed
        if not is_usable.any():
            raise ValueError(
                f"No series has both steps before an origin and {horizon} steps after it. Choose "
                "another `start`, or a shorter `horizon`."
            )
        # A tie goes to the series with the most steps at the first refit.
        series = int(np.lexsort([refits[0], is_usable.sum(0)])[-1])
        series_forecasts = [
            PlannedForecast(int(origins[i, series]), horizon, int(refits[i, series]))
            for i in np.flatnonzero(is_usable[:, series])
        ]
        first_origin = series_forecasts[0].refit_origin
        rolling = Rolling.of(
            self.posterior.of_series(series), name, None, first_origin, self.window
        )
        return rolling, series_forecasts
