"""Defines `Labels`: the names, ids and times that a distribution keeps beside its bare arrays."""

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
        names: The names of the `"covariates"`, of the `"context"`, and of the values' `"columns"`.
        ids: The labels of the series.
        ids_from: The arguments that came with `ids`. When the last is replaced, `ids` is dropped.
        timeline: The times of the steps.
        times_from: The arguments that came with the times of `timeline`.
        prefix_times: The times that labelled the rows of the prefix.
        schema: The dtypes and class labels of the frame that `tabular` was given.
        from_data: The arguments that a `TimeSeries` supplied, and that another one would replace.
        schedule: The schedule of that `TimeSeries`.
        future_covariates: Its covariates after the end of each series, with NaN where it has none.
        coding: How its classes and functions of dates became the columns of covariates.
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
        """Sets the ids, and adds `arguments` to those that came with them."""
        if ids is None:
            return self
        arguments = tuple(arguments)
        if not arguments:
            return self
        return replace(self, ids=ids, ids_from=_ordered_union(self.ids_from, arguments))

    def with_times(self, timeline: Timeline, arguments: Iterable[str]) -> Self:
        """Sets the timeline, and adds `arguments` to those that came with its times."""
        times_from = _ordered_union(self.times_from, arguments)
        return replace(self, timeline=timeline, times_from=times_from)

    def without(self, arguments: Collection[str]) -> Self:
        """Forgets the ids and times of `arguments`. The names belong to the network, and stay."""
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
        """Returns the times of the prefix followed by the steps, or None if any is unknown.

        Padding that runs past the last time repeats that time.
        """
        schedule, timeline = self.schedule, self.timeline
        if timeline is None or not prefix_size:
            return timeline
        if schedule is not None and schedule.prefix_size == prefix_size:
            places = schedule.places_up_to(prefix_size + schedule.steps)
            time_count = schedule.first + len(schedule.timeline.time)
            index = schedule.unfolded(np.minimum(places, time_count - 1))
            return Timeline(schedule.times_up_to(time_count)[:time_count], index, schedule.calendar)
        if self.prefix_times is None or not (timeline.is_time and timeline.is_shared):
            return None
        prefix_times, step_times = comparable(
            "`prefix`", self.prefix_times, timeline.time[timeline.index]
        )
        row_times = prefix_times.append(step_times)
        return Timeline(row_times, np.arange(len(row_times)))

    def without_times(self) -> Self:
        return replace(self, timeline=None, times_from=(), prefix_times=None)


def _ordered_union(first: Names, second: Iterable[str]) -> Names:
    return tuple(dict.fromkeys([*first, *second]))


def shortened(name: str) -> str:
    """Returns a long name as files of format 2 hold it: its first 28 bytes, and a checksum."""
    utf8 = name.encode()
    return f"{utf8[:28].decode(errors='ignore').rstrip()}...{zlib.crc32(utf8):08x}"


def require_same_names(
    names: dict[str, Names], reference_names: dict[str, Names], reference: str
) -> None:
    """Raises unless both have the same names in the same order, for each role that both name.

    `reference` says where `reference_names` come from. Those may have been `shortened`.
    """
    for role in names.keys() & reference_names.keys():
        are_same = len(names[role]) == len(reference_names[role]) and all(
            reference_name in (name, shortened(name))
            for name, reference_name in zip(names[role], reference_names[role])
        )
        if not are_same:
            raise ValueError(
                f"The names of the {role} are {list(reference_names[role])} in {reference}, but "
                f"{list(names[role])} here. Put them in the same order."
            )
