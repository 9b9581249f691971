"""The labels of a distribution's arguments, which travel beside its arrays."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from jaxtyping import Float

from .._util.labelled_arrays import ComparedByValue
from .schema import Schema
from .timelines import Timeline
from .times import comparable
from .timeseries.coding import Coding
from .timeseries.schedules import Schedule

if TYPE_CHECKING:
    from pandas import Index

Names = tuple[str, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Labels(ComparedByValue):
    """The names, ids and times on which all the arguments agree. They are static under `jit`.

    Attributes:
        names: Those of the `"covariates"`, the `"context"`, and the `"columns"` of the values.
        ids: The labels of the series.
        ids_from: The arguments that are for those series. The ids go when the last of them does.
        timeline: The times of the steps.
        times_from: The arguments that are for those times.
        prefix_times: The times of the prefix's own rows.
        schema: The dtypes and class labels of the frame that `tabular` was given.
        from_data: The arguments that a `TimeSeries` gave, and that another one would replace.
        schedule: That of the `TimeSeries`.
        future_covariates: Its rows after each series' end, with NaN where it has none.
        coding: How its classes and functions became the covariates that have those names.
    """

    names: dict[str, Names] = field(default_factory=dict)
    ids: Index | None = None
    ids_from: Names = ()
    timeline: Timeline | None = None
    times_from: Names = ()
    prefix_times: Index | None = None
    schema: Schema | None = None
    from_data: frozenset[str] = frozenset()
    schedule: Schedule | None = None
    future_covariates: Float[np.ndarray, "series rows C"] | None = None
    coding: Coding | None = None

    def with_ids(self, ids: Index | None, arguments: Iterable[str]) -> Self:
        """Records that these arguments are for `ids` too."""
        if ids is None or not (arguments := tuple(arguments)):
            return self
        return replace(self, ids=ids, ids_from=_joined(self.ids_from, arguments))

    def with_times(self, timeline: Timeline, arguments: Iterable[str]) -> Self:
        """Records that these arguments are for `timeline` too."""
        return replace(self, timeline=timeline, times_from=_joined(self.times_from, arguments))

    def without(self, arguments: Collection[str]) -> Self:
        """Forgets these arguments' ids and times. Names belong to the network, and stay."""
        ids_from = tuple(name for name in self.ids_from if name not in arguments)
        times_from = tuple(name for name in self.times_from if name not in arguments)
        return replace(
            self,
            ids=self.ids if ids_from else None,
            ids_from=ids_from,
            timeline=self.timeline if times_from else None,
            times_from=times_from,
            prefix_times=None if "prefix" in arguments else self.prefix_times,
            from_data=self.from_data - set(arguments),
            schedule=None if "data" in arguments else self.schedule,
            future_covariates=None if "data" in arguments else self.future_covariates,
        )

    def times_of_rows(self, prefix_size: int) -> Timeline | None:
        """Those of the prefix and then of the steps, if all are known. Padding repeats a time."""
        schedule, timeline = self.schedule, self.timeline
        if timeline is None or not prefix_size:
            return timeline
        if schedule is not None and schedule.prefix_size == prefix_size:
            places = schedule.places_up_to(prefix_size + schedule.steps)
            count = schedule.first + len(schedule.timeline.time)
            index = schedule.unfolded(np.minimum(places, count - 1))
            return Timeline(schedule.times_up_to(count)[:count], index, schedule.calendar)
        if self.prefix_times is None or not (timeline.is_time and timeline.is_shared):
            return None
        earlier, steps = comparable("`prefix`", self.prefix_times, timeline.time[timeline.index])
        return Timeline(earlier.append(steps), np.arange(len(earlier) + len(steps)))

    def without_times(self) -> Self:
        return replace(self, timeline=None, times_from=(), prefix_times=None)


def _joined(first: Names, second: Iterable[str]) -> Names:
    return tuple(dict.fromkeys([*first, *second]))


def shortened(name: str) -> str:
    """A long name as files of format 2 hold it: its first 28 bytes, and a checksum."""
    text = name.encode()
    return f"{text[:28].decode(errors='ignore').rstrip()}...{zlib.crc32(text):08x}"


def require_same_names(own: dict[str, Names], others: dict[str, Names], owner: str) -> None:
    for role in own.keys() & others.keys():
        pairs = zip(own[role], others[role])
        if len(own[role]) != len(others[role]) or any(b not in (a, shortened(a)) for a, b in pairs):
            raise ValueError(
                f"The names of the {role} are {list(others[role])} in {owner}, but "
                f"{list(own[role])} here. Put them in the same order."
            )
