"""Serves `to_arviz(until=...)`, which forecasts series that may end apart to one date.

Every series is drawn for the same number of steps after its own end. The draws are then moved onto
one axis of times, and those after `until` are dropped.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from datetime import date
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Int

from .._data.containers import Data
from .._data.timelines import Timeline
from .._data.times import comparable, last_moment, show_time
from .._data.timeseries.derived import with_future
from .._data.timeseries.future_rows import future_rows
from .._data.timeseries.record import TimeSeries, facts_of, future_covariates_of, schedule_of
from .._labelling.future import is_dated_scenario, scenario_rows
from .._labelling.reading import labels_of_series
from .._posterior.posterior import Posterior

if TYPE_CHECKING:
    from pandas import Period

Time: TypeAlias = "str | float | date | np.datetime64 | Period"
Scenario: TypeAlias = Data | dict[str, Data]  # future covariates, or a dict of them by site
# Maps a horizon to the times of that many steps after each series' end, or to None without times.
FutureTimes = Callable[[int], Timeline | None]
_MAX_STEPS = 100_000


class StepsUntil(NamedTuple):
    """The steps from just after the earliest end in a panel, up to a date.

    Attributes:
        timeline: The times of the steps.
        leads: For each series and step, the index of that step in the series' forecast. It is
            negative where the series has not ended yet.
    """

    timeline: Timeline
    leads: Int[np.ndarray, "*batch steps"]

    @classmethod
    def of(cls, future_times: FutureTimes, until: Time) -> StepsUntil:
        """Extends the calendar until it passes `until`, and takes the steps up to there."""
        end = last_moment("`until`", until)
        horizon = 1
        while True:
            timeline = future_times(horizon)
            if timeline is None or timeline.calendar is None or not timeline.is_time:
                raise ValueError(
                    f"`until` is {until!r}, but the data have no calendar that leads there. Pass "
                    "`horizon`, or give `TimeSeries` times and their `freq`."
                )
            end_times, times = comparable("`until`", end, timeline.time)
            if times[-1] > end_times[0]:
                break
            if horizon > _MAX_STEPS:
                raise ValueError(
                    f"`until` is {until!r}, which is over {_MAX_STEPS:,} steps ahead, the limit."
                )
            horizon = min(8 * horizon, _MAX_STEPS + 1)
        first_indices = timeline.index[..., :1]
        time_indices = np.arange(first_indices.min(), times.searchsorted(end_times[0], "right"))
        return cls(replace(timeline, index=time_indices), time_indices - first_indices)

    def require_a_step(self, until: Time, next_step: Timeline) -> None:
        """Raises if `until` is before `next_step`, the first step after each series' end."""
        if not self.leads.size:
            raise ValueError(
                f"`until` is {until!r}, but the first step to forecast is at "
                f"{show_time(next_step.time[next_step.index.min()])}. Pass that time, or a later "
                "one."
            )

    def aligned(self, draws: np.ndarray, axis: int, observed: np.ndarray | None) -> np.ndarray:
        """Moves forecasts, which run along `axis` from each series' end, onto `timeline`.

        The steps at which a series has not ended yet get its `observed` values, or else NaN.
        """
        leads = self.leads[(..., *[None] * (draws.ndim - 1 - axis))]
        leads = leads.reshape((1,) * (draws.ndim - leads.ndim) + leads.shape)
        forecasts = np.take_along_axis(draws, np.maximum(leads, 0), axis)
        if leads.min(initial=0) >= 0:
            return forecasts
        if observed is None:
            observed = np.full((), np.nan)
        dtype = forecasts.dtype
        needs_nan = (np.isnan(observed) & (leads < 0)).any()
        if not needs_nan:
            observed = np.nan_to_num(observed)  # Unused cells may be NaN, which no integer holds.
        elif dtype.kind != "f":
            dtype = np.dtype(float)
        return np.where(leads < 0, observed.astype(dtype), forecasts)


def with_covariates_until(
    posterior: Posterior, until: Time, horizon: int, covariates: Scenario | None
) -> tuple[Posterior, Scenario | None]:
    """Pads the future covariates, which the user need supply only up to `until`, to `horizon`.

    Returns:
        The posterior and the scenario with which to forecast. If any series needs padding, the
        scenario is written into the posterior's data, and None is returned in its place.
    """
    all_series = posterior.arguments.series
    steps_needed = [
        None if data.covariates is None else _count_steps_until(data, until, horizon)
        for data in all_series
    ]
    if all(steps is None or steps.min() == horizon for steps in steps_needed):
        return posterior, covariates
    padded_series = [
        data if steps is None else _with_padded_covariates(data, horizon, steps, covariates)
        for data, steps in zip(all_series, steps_needed)
    ]
    return replace(posterior, arguments=posterior.arguments.with_series(padded_series)), None


def _count_steps_until(data: TimeSeries, until: Time, horizon: int) -> Int[np.ndarray, " series"]:
    """Counts each series' steps from its end to `until`, up to at most `horizon`."""
    schedule = schedule_of(data)
    steps = (StepsUntil.of(schedule.future, until).leads >= 0).sum(-1)
    return np.minimum(np.broadcast_to(steps, schedule.batch_shape).ravel(), horizon)


def _with_padded_covariates(
    data: TimeSeries, horizon: int, steps_needed: np.ndarray, covariates: Any
) -> TimeSeries:
    """Gives `data` future covariates for `horizon` steps, with stand-ins after `steps_needed`."""
    labels = labels_of_series(data)
    rows = future_covariates_of(data)
    if covariates is not None:
        if not is_dated_scenario(covariates, labels):
            raise ValueError(
                "The series end apart, so with `until` each needs other rows of `covariates`. Pass "
                f"one frame that has their times, in place of {covariates!r:.60}."
            )
        rows = scenario_rows(covariates, horizon, labels)
    assert rows is not None
    names = labels.names.get("covariates", ())
    coding = facts_of(data).coding
    padded_rows = future_rows(schedule_of(data), coding, names, rows, horizon, steps_needed)
    return with_future(data, padded_rows)
