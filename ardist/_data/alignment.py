"""Matches labelled arrays to each other: by the ids of series, by times, and by columns' names."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .._util.arrays import is_concrete
from .._util.labelled_arrays import Axes
from .calendars import Calendar
from .containers import as_unrounded
from .frames import axis_labels, is_frame, is_instance, only_counts, show, with_plain_dtype
from .ids import as_plain_ids, has_columns, is_named, spelled_as
from .labels import Labels, shortened
from .timelines import Timeline, Uneven
from .times import as_times, comparable, is_time, show_span, step_of_row_numbers

if TYPE_CHECKING:
    from pandas import Index

# What an axis of an array lists. "steps" are times or, in a table, columns. "rows" are the prefix
# and then the steps.
Role = Literal["series", "prefix", "steps", "rows", "columns", "covariates", "context"] | None
_BY_POSITION = "To match them by position, pass `.to_numpy()`."


def is_labelled(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not set(map(type, value)) <= {bool, int, float} and any(map(is_labelled, value))
    return value is not None and bool(axis_labels(value))


def as_one_series(name: str, value: Any, is_ambiguous: bool) -> Any:
    """A frame's only column, where the frame stands for a series of scalar steps.

    If it `is_ambiguous`, the frame could also be a panel of one step, and its labels must decide.
    """
    if not is_frame(value) or len((axes := axis_labels(value))[1]) != 1:  # type: ignore[arg-type]
        return value
    rows, columns = axes
    assert columns is not None
    if not is_ambiguous or (rows is not None and rows.dtype.kind not in "iuf" and is_time(rows)):
        return value if is_time(columns) else value[columns[0]]
    has_ids = rows is not None and with_plain_dtype(rows).inferred_type == "string"
    if has_ids or len(value) == 1 or is_time(columns) or not isinstance(columns[0], str):
        return value
    raise ValueError(
        f"`{name}` is a frame with the one column {columns[0]!r} and no dates, so it may be one "
        f"series or {len(value)} series of one step. Pass that column, or else `.to_numpy()`."
    )


class Alignment:
    """Reads arrays one by one. The first labels of each kind set the order for all later arrays."""

    def __init__(self, labels: Labels, prefix_size: int, uneven: Uneven) -> None:
        self.labels, self.prefix_size, self.uneven = labels, prefix_size, uneven

    def read(
        self, name: str, value: Any, roles: Sequence[Role], *, key: str = "", reorders: bool = True
    ) -> Any:
        """`value` in the known order. `roles` are those of its last axes.

        Its labels are kept under `key`, by default its `name`. Unless it `reorders`, another order
        of series or of a table's columns is refused: a result by position would mislead.
        """
        key = key or name
        if not is_labelled(value):
            return value
        if isinstance(value, list | tuple):
            return self._read_each(name, value, roles, key, reorders)
        axes = tuple(axis_labels(value))
        return self.read_axes(name, as_unrounded(name, value), axes, roles, key, reorders)[0]

    def read_axes(
        self,
        name: str,
        array: Any,
        axes: Axes,
        roles: Sequence[Role],
        key: str,
        reorders: bool = True,
    ) -> tuple[Any, Axes]:
        """`read` for an array whose labels come apart. It returns those too, in the new order."""
        ordered = list(axes)
        for axis, role, own in zip(range(-1, -len(axes) - 1, -1), roles[::-1], axes[::-1]):
            if own is None or role is None or (order := self._match(name, key, role, own)) is None:
                continue
            if not reorders and role in ("series", "steps"):
                raise ValueError(
                    f"`{name}` has {show(own)}, but the distribution has {show(own[order])}, and "
                    f"its results would be in that order. Put them in that order. {_BY_POSITION}"
                )
            array = (np.asarray(array) if is_concrete(array) else array).take(order, axis)
            ordered[axis] = own[order]
        return array, tuple(ordered)

    def _read_each(self, name: str, items: Any, roles: Any, key: str, reorders: bool) -> Any:
        """The members of a list must have the same columns, but each may have its own times."""
        before, arrays, members = self.labels, [], []
        for item in items:
            self.labels = self.labels.without_times()
            arrays.append(self.read(name, item, roles, key=key, reorders=reorders))
            members.append(self.labels)
        self.labels = replace(
            self.labels,
            timeline=before.timeline,
            times_from=before.times_from,
            prefix_times=before.prefix_times,
        )
        if _are_all_equal([member.timeline and member.timeline.time for member in members]):
            self.match_times(key, members[0].timeline)  # type: ignore[arg-type]
        if _are_all_equal([member.prefix_times for member in members]):
            self.labels = replace(self.labels, prefix_times=members[0].prefix_times)
        return as_unrounded(name, arrays)

    def _match(self, name: str, key: str, role: Role, own: Index) -> np.ndarray | None:
        """The order that puts an axis right, or None if it is right as it is."""
        if role == "series":
            return self.match_ids(name, key, as_plain_ids(own))
        if role in ("columns", "covariates", "context"):
            return self.match_names(
                name, role, own, is_strict=key not in ("network", "head", "transform")
            )
        if not is_time(own):
            if role == "steps" and with_plain_dtype(own).inferred_type == "string":
                return self.match_names(name, "columns", own, is_strict=False)
            if key == "value" and own.dtype.kind in "iu":
                self.match_times(key, _row_numbers(own))
            return None
        timeline = Timeline.of_rows(f"`{name}`", own, self.uneven)
        if role == "prefix":
            self.labels = replace(self.labels, prefix_times=timeline.time)
        else:
            self.match_times(key, timeline.from_step(self.prefix_size * (role == "rows")))
        return None

    def match_names(self, name: str, role: str, labels: Any, is_strict: bool) -> np.ndarray | None:
        """Unless it `is_strict`, names that say nothing of the known ones go by position."""
        if not isinstance(labels, tuple) and only_counts(with_plain_dtype(labels)):
            return None
        known = self.labels.names.get(role, own := tuple(map(str, labels)))
        self.labels = replace(self.labels, names=self.labels.names | {role: known})
        own = tuple(shortened(n) if shortened(n) in known else n for n in own)
        if own == known:
            return None
        if sorted(own) == sorted(known) and len(set(own)) == len(own):
            return np.array([own.index(column) for column in known])
        if not is_strict and not any(a != b and a in known for a, b in zip(own, known)):
            return None
        raise ValueError(
            f"`{name}` has the columns {list(map(str, labels))}, but must have each of "
            f"{list(known)} once, in any order. {_BY_POSITION}"
        )

    def match_ids(self, name: str, key: str, own: Index) -> np.ndarray | None:
        known = own if self.labels.ids is None else self.labels.ids
        if has_columns(known):
            own = spelled_as(own, known)
        elif has_columns(own) and len(known) == len(own):
            known = spelled_as(known, own)
        if own.equals(known):
            self.labels = self.labels.with_ids(known if is_named(known) else own, [key])
            return None
        is_permutation = own.is_unique and len(own) == len(known) and own.isin(known).all()
        is_count = [only_counts(labels) and labels.name is None for labels in (own, known)]
        if is_permutation and not any(is_count):
            self.labels = self.labels.with_ids(known, [key])
            return own.get_indexer(known)
        # Labels that count from 0 may be the others' rows after `reset_index`, or before a shuffle.
        if any(is_count) and not is_permutation:
            if is_count[1] and len(own) == len(known):
                self.labels = self.labels.with_ids(own, [key])
            return None
        raise ValueError(
            f"`{name}` is for the series {show(own)}, but `{self.labels.ids_from[0]}` is for "
            f"{show(known)}. Give both the same labels. {_BY_POSITION}"
        )

    def match_times(self, key: str, timeline: Timeline) -> None:
        """Refuses times that differ from the known ones. Row numbers give way to any times."""
        labels, known = self.labels, self.labels.timeline
        if known is None or not known.is_time:
            self.labels = replace(labels, timeline=timeline, times_from=(key,))
            return
        if not timeline.is_time:
            return
        if found := timeline.first_difference(f"`{key}`", known):
            raise ValueError(
                f"A step of `{key}` is at {found[0]}, but `{labels.times_from[0]}` puts that step "
                f"at {found[1]}. Select the same times, and `shift` a lagged covariate to the "
                f"time that it explains. {_BY_POSITION}"
            )
        # Results are labelled as the data are, or else as the values.
        labels_results = key == "data" or (key == "value" and "data" not in labels.times_from)
        self.labels = labels.with_times(timeline if labels_results else known, [key])

    def finish(self) -> Labels:
        """Refuses a prefix that does not lead up to the steps, and returns all the labels."""
        labels, timeline = self.labels, self.labels.timeline
        if labels.prefix_times is None or not len(labels.prefix_times):
            return labels
        if labels.ids is not None and labels.ids.equals(labels.prefix_times):
            raise ValueError(
                "`prefix` has one dated column, so it is one series, but other arguments have a "
                "series for each of its rows. For one step of each, pass `prefix.to_numpy()`."
            )
        if timeline is None or not (
            timeline.is_time and timeline.is_shared and timeline.index.size
        ):
            return labels
        before, times = comparable("`prefix`", labels.prefix_times, timeline.time[timeline.index])
        both = _joined(before, times, labels.prefix_times)
        whole = Timeline.of_rows(
            f"`prefix` followed by `{labels.times_from[-1]}`", both, self.uneven
        )
        if timeline.calendar is None and "data" not in labels.times_from:  # as when it has one step
            return replace(labels, timeline=whole.from_step(len(before)))
        return labels


def _are_all_equal(indexes: list[Any]) -> bool:
    return all(index is not None and index.equals(indexes[0]) for index in indexes)


def _joined(before: Index, times: Index, like: Any) -> Index:
    """Both, with the `freq` of `like` if that fits: it may know of holidays."""
    import pandas as pd

    both = before.append(times)
    if isinstance(both, pd.DatetimeIndex) and isinstance(like, pd.DatetimeIndex):
        with suppress(ValueError):
            return pd.DatetimeIndex(both, freq=like.freq)
    return both


def _row_numbers(labels: Index) -> Timeline:
    """They label results, and go on in a forecast if they are evenly spaced."""
    step = step_of_row_numbers(labels) if len(labels) > 1 else None
    calendar = None if step is None else Calendar(labels[0], step)
    return Timeline(labels, np.arange(len(labels)), calendar, is_time=False)


def rows_in_time_order(name: str, covariates: Any, future: Timeline | None) -> Any:
    """A forecast's dated covariates: the rows at the times of `future`, or else all, sorted.

    If each series has its own future, the result has a row of them for each.
    """
    axes = axis_labels(covariates)
    if len(axes) < 2 or axes[-2] is None or not is_time(axes[-2]):
        return covariates
    times = as_times(f"`{name}`", axes[-2])
    if future is None or not future.is_time:
        rows = times.argsort()
    else:
        own, wanted = comparable(f"`{name}`", times, future.time)
        Timeline.of_rows(f"`{name}`", own.sort_values(), "any")  # which refuses a repeated time
        if ((rows := own.get_indexer(wanted)[future.index]) < 0).any():
            raise ValueError(
                f"The rows of `{name}` are for {show_span(times)}, but the forecast is for "
                f"{show_span(future.time[future.index.ravel()])}. Pass rows for those times."
            )
    if rows.ndim > 1:
        return _for_each_series(covariates, rows)
    is_xarray = is_instance(covariates, "xarray", "DataArray")
    return covariates[..., rows, :] if is_xarray else covariates.iloc[rows]


def _for_each_series(covariates: Any, rows: np.ndarray) -> Any:
    import xarray as xr

    array = xr.DataArray(covariates)
    series = array.dims[-3] if array.ndim > 2 else "series"
    picks = xr.DataArray(rows, dims=[series, "lead"])
    return array.isel({array.dims[-2]: picks}).transpose(..., series, "lead", array.dims[-1])
