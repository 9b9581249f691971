"""A backtest's forecasts, beside what then happened."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from .._arviz.coordinates import Axes, refuse_taken_names
from .._arviz.groups import Options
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
_NAMES = *_COORDINATES, "draws", "observed", "crps", "pit", "history"


class Results:
    """Collects the forecasts of each origin in turn."""

    def __init__(self, rolling: Rolling, horizon: int) -> None:
        self.rolling, self.site, self.horizon = rolling, rolling.site, horizon
        self.axes, is_wanted = Axes.of(self.site, Options()), np.asarray(self.site.asks_for_terms)
        self.values = np.where(self.site.by_entry(is_wanted), self.site.true_values, np.nan)
        others = [dim for dim in self.axes.dims if dim != self.axes.time]
        refuse_taken_names([*others, *self.axes.id_columns], _NAMES, "The result of `backtest`")
        self.draws: dict[int, np.ndarray] = {}

    def add(self, origin: int, past: Posterior, draws: Draws) -> None:
        """`past` is the posterior that gave the `draws`."""
        has_forecast = self._has_forecast(origin)
        what = f"forecast from step {origin}"
        values = past.checked(what, self.site.name, *draws, counts=has_forecast)
        self.draws[origin] = np.where(has_forecast, np.concatenate(values.astype(float)), np.nan)

    def _steps(self, origin: int) -> Int[np.ndarray, "*batch horizon"]:
        ends = self.rolling.steps_before(origin)[self.site.name]
        batch_shape = self.site.shape[: len(self.axes.batch)]
        return np.broadcast_to(ends, batch_shape)[..., None] + np.arange(self.horizon)

    def _take(self, array: np.ndarray, origin: int) -> np.ndarray:
        """The steps of the forecast, from an array in the shape of the values."""
        steps = self.site.by_entry(np.minimum(self._steps(origin), self.site.layout.steps - 1))
        return np.take_along_axis(array, steps, len(self.axes.batch))

    def _has_forecast(self, origin: int) -> np.ndarray:
        """A series has none before it begins or after it ends, nor at a gap without covariates."""
        site, first_to_see = self.site, self.rolling.first_to_see[self.site.name]
        is_running = (first_to_see[..., 0] <= origin + 1) & self.axes.mask
        exists = is_running[..., None] & (self._steps(origin) < site.ends[..., None])
        has_covariates = np.broadcast_to(_has_covariates(site), site.shape)
        return site.by_entry(exists) & self._take(has_covariates, origin)

    def _observed(self, origin: int) -> np.ndarray:
        return np.where(self._has_forecast(origin), self._take(self.values, origin), np.nan)

    def dataset(self, key: PRNGKeyArray) -> Dataset:
        """`key` breaks the ties of `pit`."""
        import xarray as xr

        axes, origins, time_axis = self.axes, list(self.draws), len(self.axes.batch)
        draws = np.moveaxis(np.stack(list(self.draws.values())), [1, 2 + time_axis], [0, 2])
        observed = np.moveaxis(np.stack(list(map(self._observed, origins))), 1 + time_axis, 1)
        ties = np.random.default_rng(np.asarray(jax.random.key_data(key))).random(observed.shape)
        others = {dim: labels for dim, labels in axes.labels.items() if dim != axes.time}
        dims, steps = ["origin", "lead", *others], np.stack(list(map(self._steps, origins)))
        arrays = {
            "draws": (["draw", *dims], draws),
            "observed": (dims, observed),
            "crps": (dims, crps(draws, observed)),
            "pit": (dims, pit(draws, observed, ties)),
            "history": (["row", *others], np.moveaxis(self.site.history, time_axis, 0)),
        }
        coords: dict[str, Any] = {"origin": origins, "lead": np.arange(self.horizon) + 1, **others}
        if (timeline := axes.timeline) is not None:
            places = np.array(origins)[:, None] + np.arange(self.horizon)
            attributes = time_attributes(timeline.time)
            if (rows := self.site.labels.times_of_rows(self.site.prefix_size)) is not None:
                row_dims = ["row", *axes.batch[len(axes.batch) + 1 - rows.index.ndim :]]
                coords["row_time"] = row_dims, np.moveaxis(rows.dates, -1, 0)
                attributes |= rows.surroundings()
            coords["time"] = *_times(timeline, axes, places, steps), attributes
        coords["rows_seen"] = ("origin", *axes.batch), self.site.prefix_size + steps[..., 0]
        dataset = xr.Dataset(arrays, coords, {"season": _shortest_season(timeline)})
        return axes.with_id_columns(axes.with_roles(dataset))


def _shortest_season(timeline: Timeline | None) -> int:
    is_known = timeline is not None and timeline.is_time and timeline.calendar is not None
    return min(timeline.calendar.seasons(), default=1) if is_known else 1  # type: ignore[union-attr]


def _times(timeline: Timeline, axes: Axes, places: np.ndarray, steps: np.ndarray) -> tuple:
    """The time that each forecast is for. Without a calendar, that may differ by series."""
    if timeline.is_shared or timeline.calendar is not None:
        return ("origin", "lead"), np.asarray(for_results(timeline.time))[places]
    dates = np.take_along_axis(
        timeline.dates[None], np.minimum(steps, timeline.index.shape[-1] - 1), -1
    )
    return ("origin", "lead", *axes.batch), np.moveaxis(dates, -1, 1)


def _has_covariates(site: SeriesSite) -> np.ndarray:
    if isinstance(site, AutoregressiveSite):
        covariates = site.d.covariates if site.layout.covariates_have_gaps else None
    else:
        covariates = getattr(site.observation.data, "covariates", None)
    if covariates is None:
        return np.ones((), bool)
    rows = np.asarray(covariates)[..., site.prefix_size :, :]
    return site.by_entry(~np.isnan(rows).any(-1))


def require_origins_and_leads(result: Dataset) -> None:
    """Selecting one origin or one lead by its label drops that dim."""
    if lost := [dim for dim in ("origin", "lead") if dim not in result["observed"].dims]:
        raise ValueError(
            f"A backtest needs the dim '{lost[0]}', but has only {result['observed'].dims}. Select "
            f"with a list, as in `result.isel({lost[0]}=[0])`."
        )
