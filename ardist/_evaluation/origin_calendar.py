"""Forecast origins, and which steps of each observed series come before each origin."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int

from .._data.timelines import Timeline
from .._data.times import as_times, comparable, show_span
from .._numpyro.series_sites import SeriesSite


@dataclass(frozen=True)
class OriginCalendar:
    """The forecast origins of one sample site, the reference for all other series.

    Origin `k` has seen that site's first `k` steps, or for a panel, its first `k` calendar times.
    """

    count: int
    timeline: Timeline | None  # the reference site's times, if it has any

    @classmethod
    def of(cls, site: SeriesSite) -> OriginCalendar:
        timeline = _timeline(site)
        return cls(site.layout.steps if timeline is None else len(timeline.time), timeline)

    def first_to_see(
        self, name: str, timeline: Timeline | None, steps: int
    ) -> Int[np.ndarray, "*batch steps"]:
        """For each step of a series, the first origin that comes after it.

        If the series or the reference site has no times, the two are assumed to end together.
        """
        if timeline is None or self.timeline is None:
            return np.arange(steps) + 1 + self.count - steps
        times, origins = comparable(f"'{name}'", timeline.time, self.timeline.time)
        return origins.searchsorted(times, "right")[timeline.index]

    def at(self, time: Any) -> int:
        """The first origin whose forecast is for `time` or later."""
        if self.timeline is None:
            raise ValueError(
                f"`start` is {time!r}, but the data have no times. Pass `min_observations`."
            )
        requested, times = comparable("`start`", as_times("`start`", [time]), self.timeline.time)
        if not 0 < (origin := int(times.searchsorted(requested[0]))) < len(times):
            raise ValueError(
                f"`start` must be after the first of the times {show_span(times)}, and no later "
                f"than the last, but got {time!r}."
            )
        return origin

    def of_site(self, site: SeriesSite) -> Int[np.ndarray, "*batch steps"]:
        return self.first_to_see(site.name, _timeline(site), site.layout.steps)


def _timeline(site: SeriesSite) -> Timeline | None:
    timeline = site.labels.timeline
    return timeline if timeline is not None and timeline.is_time else None


def steps_before(first_to_see: np.ndarray, origin: int) -> Int[np.ndarray, "*batch"]:
    """How many steps of each series come before `origin`."""
    return np.asarray(np.sum(first_to_see <= origin, -1))
