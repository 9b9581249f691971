"""Forecasts of series that end apart, to one date and on one axis of times."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from .._data.timelines import Timeline
from .._data.times import comparable, last_moment, show_time
from .._data.timeseries.derived import with_future
from .._data.timeseries.future_rows import future_rows
from .._data.timeseries.record import TimeSeries, facts_of, future_covariates_of, schedule_of
from .._labelling.future import is_dated_scenario, scenario_rows
from .._labelling.reading import labels_of_series
from .._posterior.posterior import Posterior

Future = Callable[[int], Timeline | None]  # so many steps after each series' end
_MOST_STEPS = 100_000


class Reach(NamedTuple):
    """The steps from the earliest end of a panel up to a date.

    Attributes:
        timeline: Their times.
        leads: For each series and each of those, its place in the series' forecast. It is negative
            where the series has not ended yet.
    """

    timeline: Timeline
    leads: Int[np.ndarray, "*batch steps"]

    @classmethod
    def of(cls, future: Future, until: Any) -> Reach:
        end, horizon = last_moment("`until`", until), 1
        while True:
            timeline = future(horizon)
            if timeline is None or timeline.calendar is None or not timeline.is_time:
                raise ValueError(
                    f"`until` is {until!r}, but the data have no calendar that leads there. Pass "
                    "`horizon`, or give `TimeSeries` times and their `freq`."
                )
            last, times = comparable("`until`", end, timeline.time)
            if times[-1] > last[0]:
                break
            if horizon > _MOST_STEPS:
                raise ValueError(
                    f"`until` is {until!r}, which is over {_MOST_STEPS:,} steps ahead, the limit."
                )
            horizon = min(8 * horizon, _MOST_STEPS + 1)
        firsts = timeline.index[..., :1]
        places = np.arange(firsts.min(), times.searchsorted(last[0], "right"))
        return cls(replace(timeline, index=places), places - firsts)

    def require_a_step(self, until: Any, first: Timeline) -> None:
        if not self.leads.size:
            raise ValueError(
                f"`until` is {until!r}, but the first step to forecast is at "
                f"{show_time(first.time[first.index.min()])}. Pass that time, or a later one."
            )

    def arranged(self, draws: np.ndarray, axis: int, known: np.ndarray | None) -> np.ndarray:
        """Forecasts that go on from each series' end along `axis`, on the one axis of times.

        `known` has what stands at the earlier steps. Without it they are NaN.
        """
        leads = self.leads[(..., *[None] * (draws.ndim - 1 - axis))]
        leads = leads.reshape((1,) * (draws.ndim - leads.ndim) + leads.shape)
        found = np.take_along_axis(draws, np.maximum(leads, 0), axis)
        if leads.min(initial=0) >= 0:
            return found
        known = np.full((), np.nan) if known is None else known
        is_whole = not (np.isnan(known) & (leads < 0)).any()
        dtype = found.dtype if is_whole or found.dtype.kind == "f" else float
        return np.where(
            leads < 0, (np.nan_to_num(known) if is_whole else known).astype(dtype), found
        )


def with_covariates_until(
    posterior: Posterior, until: Any, horizon: int, covariates: Any
) -> tuple[Posterior, Any]:
    """Every series is drawn for `horizon` steps, but needs covariates only up to `until`.

    It returns the posterior on data with stand-ins after that, and what is left of the scenario.
    """
    series = posterior.arguments.series
    needs = [
        None if data.covariates is None else _steps_until(data, until, horizon) for data in series
    ]
    if all(needed is None or needed.min() == horizon for needed in needs):
        return posterior, covariates
    longer = [
        data if needed is None else _with_stand_ins(data, horizon, needed, covariates)
        for data, needed in zip(series, needs)
    ]
    return replace(posterior, arguments=posterior.arguments.with_series(longer)), None


def _steps_until(data: TimeSeries, until: Any, horizon: int) -> Int[np.ndarray, " series"]:
    schedule = schedule_of(data)
    steps = (Reach.of(schedule.future, until).leads >= 0).sum(-1)
    return np.minimum(np.broadcast_to(steps, schedule.batch_shape).ravel(), horizon)


def _with_stand_ins(
    data: TimeSeries, horizon: int, needed: np.ndarray, covariates: Any
) -> TimeSeries:
    labels, rows = labels_of_series(data), future_covariates_of(data)
    if covariates is not None:
        if not is_dated_scenario(covariates, labels):
            raise ValueError(
                "The series end apart, so with `until` each needs other rows of `covariates`. Pass "
                f"one frame that has their times, in place of {covariates!r:.60}."
            )
        rows = scenario_rows(covariates, horizon, labels)
    assert rows is not None
    names, coding = labels.names.get("covariates", ()), facts_of(data).coding
    return with_future(data, future_rows(schedule_of(data), coding, names, rows, horizon, needed))
