"""Assembles the dataset that `backtest` returns: the forecasts, the outcomes and the scores."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeGuard

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from .._arviz.coordinates import SiteAxes, refuse_taken_names
from .._arviz.groups import Coords, Options
from .._data.frames import is_instance
from .._data.result_axes import time_attributes
from .._data.timelines import Timeline
from .._data.times import for_results
from .._numpyro.series_sites import AutoregressiveSite, Draws, SeriesSite
from .._posterior.posterior import Posterior
from .rolling import Rolling
from .scores import crps, pit

if TYPE_CHECKING:
    from xarray import Dataset

_COORDINATES = "origin", "lead", "row", "time", "row_time", "rows_seen"
_RESERVED_NAMES = *_COORDINATES, "draws", "observed", "crps", "pit", "history"


class ForecastCollector:
    """Collects the forecast of each origin in turn, and then scores them all."""

    def __init__(self, rolling: Rolling, horizon: int) -> None:
        self.rolling = rolling
        self.site = rolling.site
        self.horizon = horizon
        self.axes = SiteAxes.of(self.site, Options())
        is_scored = self.site.by_entry(np.asarray(self.site.scored_mask))
        self.scored_values = np.where(is_scored, self.site.true_values, np.nan)
        other_dims = [dim for dim in self.axes.dims if dim != self.axes.time_dim]
        refuse_taken_names(
            [*other_dims, *self.axes.id_columns], _RESERVED_NAMES, "The result of `backtest`"
        )
        self.draws_by_origin: dict[int, np.ndarray] = {}

    def add(self, origin: int, refit: Posterior, draws: Draws) -> None:
        """Checks the `draws` that `refit` gave for failures, and stores them with chains pooled."""
        has_forecast = self._has_forecast(origin)
        description = f"forecast from step {origin}"
        values = refit.checked(description, self.site.name, *draws, counts=has_forecast)
        pooled = np.concatenate(values.astype(float))
        self.draws_by_origin[origin] = np.where(has_forecast, pooled, np.nan)

    def _forecast_steps(self, origin: int) -> Int[np.ndarray, "*batch horizon"]:
        """Returns the indices, within each series, of the steps that are forecast from `origin`."""
        ends = self.rolling.steps_before(origin)[self.site.name]
        batch_shape = self.site.shape[: len(self.axes.batch_dims)]
        return np.broadcast_to(ends, batch_shape)[..., None] + np.arange(self.horizon)

    def _at_forecast_steps(self, array: np.ndarray, origin: int) -> np.ndarray:
        """Takes the steps that are forecast from `origin`, out of an array of the site's shape."""
        steps = np.minimum(self._forecast_steps(origin), self.site.layout.steps - 1)
        return np.take_along_axis(array, self.site.by_entry(steps), len(self.axes.batch_dims))

    def _has_forecast(self, origin: int) -> np.ndarray:
        """Returns False before a series begins, after it ends, and at a gap without covariates."""
        site = self.site
        first_to_see = self.rolling.first_to_see[site.name]
        has_begun = (first_to_see[..., 0] <= origin + 1) & self.axes.mask
        exists = has_begun[..., None] & (self._forecast_steps(origin) < site.ends[..., None])
        has_covariates = np.broadcast_to(_has_covariates(site), site.shape)
        return site.by_entry(exists) & self._at_forecast_steps(has_covariates, origin)

    def _observed(self, origin: int) -> np.ndarray:
        values = self._at_forecast_steps(self.scored_values, origin)
        return np.where(self._has_forecast(origin), values, np.nan)

    def dataset(self, key: PRNGKeyArray) -> Dataset:
        """Returns the result of the backtest. `key` breaks the ties of `pit`."""
        import xarray as xr

        axes = self.axes
        origins = list(self.draws_by_origin)
        time_axis = len(axes.batch_dims)
        # The axes go from (origin, draw, *batch, lead, ...) to (draw, origin, lead, *batch, ...).
        draws = np.stack(list(self.draws_by_origin.values()))
        draws = np.moveaxis(draws, [1, 2 + time_axis], [0, 2])
        observed = np.moveaxis(np.stack(list(map(self._observed, origins))), 1 + time_axis, 1)
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        other_coords = {dim: labels for dim, labels in axes.labels.items() if dim != axes.time_dim}
        dims = ["origin", "lead", *other_coords]
        arrays = {
            "draws": (["draw", *dims], draws),
            "observed": (dims, observed),
            "crps": (dims, crps(draws, observed)),
            "pit": (dims, pit(draws, observed, rng.random(observed.shape))),
            "history": (["row", *other_coords], np.moveaxis(self.site.history, time_axis, 0)),
        }

        steps = np.stack(list(map(self._forecast_steps, origins)))
        coords: Coords = {"origin": origins, "lead": np.arange(self.horizon) + 1, **other_coords}
        timeline = axes.timeline
        if timeline is not None:
            time_indices = np.array(origins)[:, None] + np.arange(self.horizon)
            attributes = time_attributes(timeline.time)
            row_times = self.site.labels.times_of_rows(self.site.prefix_size)
            if row_times is not None:
                series_dims = axes.batch_dims[time_axis + 1 - row_times.index.ndim :]
                coords["row_time"] = ["row", *series_dims], np.moveaxis(row_times.dates, -1, 0)
                attributes |= row_times.surroundings()
            coords["time"] = *_forecast_times(timeline, axes, time_indices, steps), attributes
        coords["rows_seen"] = ("origin", *axes.batch_dims), self.site.prefix_size + steps[..., 0]
        dataset = xr.Dataset(arrays, coords, {"season": _shortest_season(timeline)})
        return axes.with_id_columns(axes.with_roles(dataset))


def _shortest_season(timeline: Timeline | None) -> int:
    """Returns the number of steps in the calendar's shortest season, or 1 if it has none."""
    if timeline is None or not timeline.is_time or timeline.calendar is None:
        return 1
    return min(timeline.calendar.seasons(), default=1)


def _forecast_times(
    timeline: Timeline,
    axes: SiteAxes,
    time_indices: Int[np.ndarray, "origins horizon"],
    steps: Int[np.ndarray, "origins *batch horizon"],
) -> tuple[tuple[str, ...], np.ndarray]:
    """Returns the dims and values of `time`. Without a calendar, the times may differ by series."""
    if timeline.is_shared or timeline.calendar is not None:
        return ("origin", "lead"), np.asarray(for_results(timeline.time))[time_indices]
    steps = np.minimum(steps, timeline.index.shape[-1] - 1)
    dates = np.take_along_axis(timeline.dates[None], steps, -1)
    return ("origin", "lead", *axes.batch_dims), np.moveaxis(dates, -1, 1)


def _has_covariates(site: SeriesSite) -> np.ndarray:
    """Returns a mask that is False at each step whose covariates have a NaN."""
    if isinstance(site, AutoregressiveSite):
        covariates = site.d.covariates if site.layout.covariates_have_gaps else None
    else:
        covariates = getattr(site.observation.data, "covariates", None)
    if covariates is None:
        return np.ones((), bool)
    rows = np.asarray(covariates)[..., site.prefix_size :, :]
    return site.by_entry(~np.isnan(rows).any(-1))


def is_backtest(result: Any) -> TypeGuard[Dataset]:
    return is_instance(result, "xarray", "Dataset") and "history" in result


def require_origins_and_leads(result: Dataset) -> None:
    """Raises if the user has dropped `origin` or `lead`, by selecting a single label of it."""
    dims = result["observed"].dims
    if missing := [dim for dim in ("origin", "lead") if dim not in dims]:
        raise ValueError(
            f"A backtest needs the dim '{missing[0]}', but has only {dims}. Select with a list, as "
            f"in `result.isel({missing[0]}=[0])`."
        )
