"""Numbers the forecast origins, and finds which steps of each series come before each origin."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from .._arviz.until import Time
from .._data.timelines import Timeline
from .._data.times import as_times, comparable, show_span
from .._numpyro.series_sites import SeriesSite


@dataclass(frozen=True)
class OriginCalendar:
    """The forecast origins of one reference site, by which all the other series are cut too.

    Origin `k` has seen the site's first `k` steps, or for a panel, its first `k` calendar times.

    Attributes:
        count: The number of those steps or times, which is also the last origin.
        timeline: The site's times, or None if it has none.
    """

    count: int
    timeline: Timeline | None

    @classmethod
    def of(cls, site: SeriesSite) -> OriginCalendar:
        timeline = _timeline_of(site)
        return cls(site.layout.steps if timeline is None else len(timeline.time), timeline)

    def first_to_see(
        self, name: str, timeline: Timeline | None, steps: int
    ) -> Int[np.ndarray, "*batch steps"]:
        """Returns, for each step of a series, the first origin that has seen the step.

        If the series or the reference site has no times, the two are assumed to end together.
        """
        if timeline is None or self.timeline is None:
            return np.arange(steps) + 1 + self.count - steps
        times, reference_times = comparable(f"'{name}'", timeline.time, self.timeline.time)
        return reference_times.searchsorted(times, "right")[timeline.index]

    def first_to_see_site(self, site: SeriesSite) -> Int[np.ndarray, "*batch steps"]:
        """Returns `first_to_see` for the steps of an observed site."""
        return self.first_to_see(site.name, _timeline_of(site), site.layout.steps)

    def origin_at(self, start: Time) -> int:
        """Returns the first origin whose forecast begins at the time `start` or later."""
        if self.timeline is None:
            raise ValueError(
                f"`start` is {start!r}, but the data have no times. Pass `min_observations`."
            )
        start_times, times = comparable("`start`", as_times("`start`", [start]), self.timeline.time)
        origin = int(times.searchsorted(start_times[0]))
        if not 0 < origin < len(times):
            raise ValueError(
                f"`start` must be after the first of the times {show_span(times)}, and no later "
                f"than the last, but got {start!r}."
            )
        return origin


def _timeline_of(site: SeriesSite) -> Timeline | None:
    """Returns the site's timeline, or None if it has none or its labels only number the rows."""
    timeline = site.labels.timeline
    return timeline if timeline is not None and timeline.is_time else None


def steps_before(first_to_see: np.ndarray, origin: int) -> Int[np.ndarray, "*batch"]:
    """Counts the steps of each series that come before `origin`."""
    return np.asarray(np.sum(first_to_see <= origin, -1))
