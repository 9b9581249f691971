"""Matches labelled arrays to each other by the ids of series, by times, and by column names."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jaxtyping import Int

from .._util.arrays import is_concrete
from .._util.labelled_arrays import Axes
from .calendars import Calendar
from .containers import as_unrounded
from .frames import axis_labels, is_frame, is_instance, is_range_from_zero, show, with_plain_dtype
from .ids import as_plain_ids, is_named, is_named_multiindex, spelled_as
from .labels import Labels, Names, shortened
from .timelines import Timeline, Uneven
from .times import as_times, comparable, is_time, show_span, step_of_row_numbers

if TYPE_CHECKING:
    from pandas import DataFrame, Index
    from xarray import DataArray

# What an axis of an array runs over. "steps" are times, or the columns of a table. "rows" are the
# prefix followed by the steps. The labels of an axis whose role is None are ignored.
Role = Literal["series", "prefix", "steps", "rows", "columns", "covariates", "context"] | None
_Order = Int[np.ndarray, " labels"]  # the indices that put an axis in the known order
_BY_POSITION = "To match them by position, pass `.to_numpy()`."


def is_labelled(value: object) -> bool:
    """Returns True if `value`, or any item of a list or tuple, has labels on its axes."""
    if isinstance(value, list | tuple):
        has_only_numbers = set(map(type, value)) <= {bool, int, float}  # fast for a long list
        return not has_only_numbers and any(map(is_labelled, value))
    return value is not None and bool(axis_labels(value))


def as_one_series(name: str, value: Any, is_ambiguous: bool) -> Any:
    """Returns the only column of a frame that stands for one series, and otherwise `value` itself.

    The caller passes `is_ambiguous` if a frame with one column could also be a panel with one step
    for each series. The frame's labels must then decide, and an error is raised if they cannot.
    """
    if not is_frame(value):
        return value
    rows, columns = axis_labels(value)
    assert columns is not None
    if len(columns) != 1:
        return value
    if not is_ambiguous or (rows is not None and rows.dtype.kind not in "iuf" and is_time(rows)):
        return value if is_time(columns) else value[columns[0]]
    has_ids = rows is not None and with_plain_dtype(rows).inferred_type == "string"
    if has_ids or len(value) == 1 or is_time(columns) or not isinstance(columns[0], str):
        return value
    raise ValueError(
        f"`{name}` is a frame with the one column {columns[0]!r} and no dates, so it may be one "
        f"series or {len(value)} series of one step. For one series, pass that column. Otherwise "
        "pass `.to_numpy()`."
    )


class Alignment:
    """Reads labelled arrays one at a time, and puts them all in the same order.

    The first ids, times or names that it meets become the known ones. Each later array is reordered
    to match those, or is refused.

    Attributes:
        labels: The labels that are known so far.
        prefix_size: The number of rows before the first step, on an axis with the role "rows".
        uneven: Which unevenly spaced times are accepted.
    """

    def __init__(self, labels: Labels, prefix_size: int, uneven: Uneven) -> None:
        self.labels = labels
        self.prefix_size = prefix_size
        self.uneven = uneven

    def read(
        self, name: str, value: Any, roles: Sequence[Role], *, key: str = "", reorders: bool = True
    ) -> Any:
        """Returns `value` as an array in the known order, or unchanged if it has no labels.

        Args:
            name: The name of the argument, for error messages.
            value: The argument, in any container.
            roles: The roles of the last axes of `value`.
            key: The name under which `labels` records the argument. By default it is `name`.
            reorders: If False, another order of the series or of a table's columns is an error.
                This is for methods whose result the user will read by position.
        """
        key = key or name
        if not is_labelled(value):
            return value
        if isinstance(value, list | tuple):
            return self._read_list(name, value, roles, key, reorders)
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
        """Does what `read` does for a bare array with the labels `axes`, and reorders both."""
        reordered_axes = list(axes)
        for axis in range(-1, -min(len(axes), len(roles)) - 1, -1):
            index, role = axes[axis], roles[axis]
            if index is None or role is None:
                continue
            if (order := self._match(name, key, role, index)) is None:
                continue
            if not reorders and role in ("series", "steps"):
                raise ValueError(
                    f"`{name}` has {show(index)}, but the distribution has {show(index[order])}, "
                    f"and its results would be in that order. Put `{name}` in that order. "
                    f"{_BY_POSITION}"
                )
            array = (np.asarray(array) if is_concrete(array) else array).take(order, axis)
            reordered_axes[axis] = index[order]
        return array, tuple(reordered_axes)

    def _read_list(
        self, name: str, items: Sequence[Any], roles: Sequence[Role], key: str, reorders: bool
    ) -> Any:
        """Reads and stacks the items of a list, which must have the same columns.

        The items may have different times. The times are recorded only if they are all the same.
        """
        initial_labels = self.labels
        arrays, item_labels = [], []
        for item in items:
            self.labels = self.labels.without_times()
            arrays.append(self.read(name, item, roles, key=key, reorders=reorders))
            item_labels.append(self.labels)
        self.labels = replace(
            self.labels,
            timeline=initial_labels.timeline,
            times_from=initial_labels.times_from,
            prefix_times=initial_labels.prefix_times,
        )
        timelines = [labels.timeline for labels in item_labels]
        if _are_all_equal([None if timeline is None else timeline.time for timeline in timelines]):
            self.match_times(key, timelines[0])  # type: ignore[arg-type]
        if _are_all_equal([labels.prefix_times for labels in item_labels]):
            self.labels = replace(self.labels, prefix_times=item_labels[0].prefix_times)
        return as_unrounded(name, arrays)

    def _match(self, name: str, key: str, role: Role, index: Index) -> _Order | None:
        """Matches the labels of one axis. Returns None if the axis needs no reordering."""
        if role == "series":
            return self.match_ids(name, key, as_plain_ids(index))
        if role in ("columns", "covariates", "context"):
            is_parameter = key in ("network", "head", "transform")
            return self.match_names(name, role, index, is_strict=not is_parameter)
        if not is_time(index):
            if role == "steps" and with_plain_dtype(index).inferred_type == "string":
                return self.match_names(name, "columns", index, is_strict=False)
            if key == "value" and index.dtype.kind in "iu":
                self.match_times(key, _timeline_of_row_numbers(index))
            return None
        timeline = Timeline.of_rows(f"`{name}`", index, self.uneven)
        if role == "prefix":
            self.labels = replace(self.labels, prefix_times=timeline.time)
        else:
            first_step = self.prefix_size if role == "rows" else 0
            self.match_times(key, timeline.from_step(first_step))
        return None

    def match_names(
        self, name: str, role: str, labels: Index | Names, is_strict: bool
    ) -> _Order | None:
        """Returns the order that sorts `labels` into the known names of `role`, or None to keep it.

        Labels that are not a permutation of the known names are an error if `is_strict`. Otherwise
        they go by position, unless a known name appears in the wrong position.
        """
        if not isinstance(labels, tuple) and is_range_from_zero(with_plain_dtype(labels)):
            return None
        names = tuple(map(str, labels))
        known_names = self.labels.names.get(role, names)
        self.labels = replace(self.labels, names=self.labels.names | {role: known_names})
        # The known names may come from an old file, which shortened the long ones.
        names = tuple(shortened(n) if shortened(n) in known_names else n for n in names)
        if names == known_names:
            return None
        if sorted(names) == sorted(known_names) and len(set(names)) == len(names):
            return np.array([names.index(column) for column in known_names])
        has_misplaced_name = any(
            column != expected and column in known_names
            for column, expected in zip(names, known_names)
        )
        if not is_strict and not has_misplaced_name:
            return None
        raise ValueError(
            f"`{name}` has the columns {list(map(str, labels))}, but must have each of "
            f"{list(known_names)} once, in any order. {_BY_POSITION}"
        )

    def match_ids(self, name: str, key: str, ids: Index) -> _Order | None:
        """Returns the order that sorts `ids` into the known ids, or None to keep their order."""
        known_ids = ids if self.labels.ids is None else self.labels.ids
        if is_named_multiindex(known_ids):
            ids = spelled_as(ids, known_ids)
        elif is_named_multiindex(ids) and len(known_ids) == len(ids):
            known_ids = spelled_as(known_ids, ids)
        if ids.equals(known_ids):
            self.labels = self.labels.with_ids(known_ids if is_named(known_ids) else ids, [key])
            return None
        is_permutation = ids.is_unique and len(ids) == len(known_ids) and ids.isin(known_ids).all()
        has_default_index = _is_default_index(ids) or _is_default_index(known_ids)
        if is_permutation and not has_default_index:
            self.labels = self.labels.with_ids(known_ids, [key])
            return ids.get_indexer(known_ids)
        # A default index goes by position. But if the other ids are a permutation of it, it could
        # number their rows either after `reset_index` or before a shuffle, which is an error.
        if has_default_index and not is_permutation:
            if _is_default_index(known_ids) and len(ids) == len(known_ids):
                self.labels = self.labels.with_ids(ids, [key])
            return None
        raise ValueError(
            f"`{name}` is for the series {show(ids)}, but `{self.labels.ids_from[0]}` is for "
            f"{show(known_ids)}. Give both the same labels. {_BY_POSITION}"
        )

    def match_times(self, key: str, timeline: Timeline) -> None:
        """Records the times of the argument `key`, and raises if they differ from the known times.

        Row numbers are never compared, and real times replace them.
        """
        labels, known_timeline = self.labels, self.labels.timeline
        if known_timeline is None or not known_timeline.is_time:
            self.labels = replace(labels, timeline=timeline, times_from=(key,))
            return
        if not timeline.is_time:
            return
        if difference := timeline.first_difference(f"`{key}`", known_timeline):
            time, known_time = difference
            raise ValueError(
                f"A step of `{key}` is at {time}, but `{labels.times_from[0]}` puts that step "
                f"at {known_time}. Select the same times, and `shift` a lagged covariate to the "
                f"time that it explains. {_BY_POSITION}"
            )
        # Results take their times from `data`, or else from the values.
        takes_precedence = key == "data" or (key == "value" and "data" not in labels.times_from)
        self.labels = labels.with_times(timeline if takes_precedence else known_timeline, [key])

    def finish(self) -> Labels:
        """Returns all the labels, after checking that the prefix's times lead up to the steps."""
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
        prefix_times, step_times = comparable(
            "`prefix`", labels.prefix_times, timeline.time[timeline.index]
        )
        row_times = _concatenate_times(prefix_times, step_times, labels.prefix_times)
        # This raises if the times overlap, or skip a step.
        row_timeline = Timeline.of_rows(
            f"`prefix` followed by `{labels.times_from[-1]}`", row_times, self.uneven
        )
        # The steps alone may have no calendar, as when there is one step. The prefix supplies it.
        if timeline.calendar is None and "data" not in labels.times_from:
            return replace(labels, timeline=row_timeline.from_step(len(prefix_times)))
        return labels


def _is_default_index(labels: Index) -> bool:
    return is_range_from_zero(labels) and labels.name is None


def _are_all_equal(indexes: list[Index | None]) -> bool:
    """Returns True if the indexes are all equal, and none of them is None."""
    return all(index is not None and index.equals(indexes[0]) for index in indexes)


def _concatenate_times(earlier_times: Index, later_times: Index, freq_source: Index) -> Index:
    """Joins times, with the `freq` of `freq_source` if it fits, since that may know of holidays."""
    import pandas as pd

    times = earlier_times.append(later_times)
    if isinstance(times, pd.DatetimeIndex) and isinstance(freq_source, pd.DatetimeIndex):
        with suppress(ValueError):
            return pd.DatetimeIndex(times, freq=freq_source.freq)
    return times


def _timeline_of_row_numbers(row_numbers: Index) -> Timeline:
    """Returns a timeline that labels results, and continues in a forecast if it is even."""
    step = step_of_row_numbers(row_numbers) if len(row_numbers) > 1 else None
    calendar = None if step is None else Calendar(row_numbers[0], step)
    return Timeline(row_numbers, np.arange(len(row_numbers)), calendar, is_time=False)


def rows_in_time_order(name: str, covariates: Any, future: Timeline | None) -> Any:
    """Selects the rows of a forecast's covariates that are at the times of `future`.

    If the times of the future are unknown, it returns all the rows, sorted by time. If the series
    have different futures, the result has an axis of series. Covariates without times are returned
    unchanged.
    """
    axes = axis_labels(covariates)
    if len(axes) < 2 or axes[-2] is None or not is_time(axes[-2]):
        return covariates
    times = as_times(f"`{name}`", axes[-2])
    if future is None or not future.is_time:
        rows = times.argsort()
    else:
        covariate_times, future_times = comparable(f"`{name}`", times, future.time)
        Timeline.of_rows(f"`{name}`", covariate_times.sort_values(), "any")  # refuses duplicates
        rows = covariate_times.get_indexer(future_times)[future.index]
        if (rows < 0).any():
            raise ValueError(
                f"The rows of `{name}` are for {show_span(times)}, but the forecast is for "
                f"{show_span(future.time[future.index.ravel()])}. Pass rows for those times."
            )
    if rows.ndim > 1:
        return _select_for_each_series(covariates, rows)
    is_xarray = is_instance(covariates, "xarray", "DataArray")
    return covariates[..., rows, :] if is_xarray else covariates.iloc[rows]


def _select_for_each_series(
    covariates: DataFrame | DataArray, rows: Int[np.ndarray, "series horizon"]
) -> DataArray:
    import xarray as xr

    array = xr.DataArray(covariates)
    time_dim, covariate_dim = array.dims[-2:]
    series_dim = array.dims[-3] if array.ndim > 2 else "series"
    indexer = xr.DataArray(rows, dims=[series_dim, "lead"])
    return array.isel({time_dim: indexer}).transpose(..., series_dim, "lead", covariate_dim)
