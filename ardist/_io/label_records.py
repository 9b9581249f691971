"""Encodes a distribution's labels, such as its ids and times, as JSON and tensors."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from jaxtyping import Array

from .._data.calendars import Calendar
from .._data.ids import is_named_multiindex
from .._data.labels import Labels
from .._data.schema import Column, Library, Schema
from .._data.timelines import Timeline
from .._data.timeseries.schedules import Schedule
from .._util.labelled_arrays import Axes
from .calendar_records import decode_step, decode_zone, encode_step, encode_zone
from .coding_records import decode_coding, encode_coding
from .parts import Node

if TYPE_CHECKING:
    from pandas import Index

_TIME_INDEX_TENSOR = "time_index"
_PLACES_TENSOR = "schedule.places"
_LENGTHS_TENSOR = "schedule.lengths"
_FUTURE_COVARIATES_TENSOR = "future_covariates"
# A forecast lists every time from the calendar's start, so a huge offset would exhaust the memory.
_LARGEST_OFFSET = 2**26


def encode_index(index: Any) -> dict[str, Any]:
    """Encodes a pandas index. Times become integers, with their dtype, zone and frequency."""
    if is_named_multiindex(index):
        return {"columns": [encode_index(index.get_level_values(i)) for i in range(index.nlevels)]}
    is_time = index.dtype.kind in "mM" or index.inferred_type == "period"
    values = index.asi8.tolist() if is_time else index.tolist()
    if not is_time and index.dtype.kind not in "iuf":
        values = [x if isinstance(x, int | float | str) else str(x) for x in values]
    zone = getattr(index, "tz", None)
    if zone:
        dtype = f"datetime64[{index.unit}]"
    elif is_time:
        dtype = str(index.dtype)
    else:
        dtype = None
    name = None if index.name is None else str(index.name)
    node = {"values": values, "dtype": dtype, "zone": encode_zone(zone), "name": name}
    if index.dtype.kind == "M" and index.freq is not None:
        node["freq"] = encode_step(index.freq)
    return node


def decode_index(node: dict[str, Any]) -> Index:
    import pandas as pd

    if "columns" in node:
        return pd.MultiIndex.from_arrays(list(map(decode_index, node["columns"])))
    values, dtype, name = node["values"], node["dtype"], node["name"]
    if dtype is None:
        return pd.Index(values, name=name)
    if dtype.startswith("period"):
        return pd.PeriodIndex.from_ordinals(values, freq=pd.PeriodDtype(dtype).freq, name=name)
    index: Any = pd.Index(np.array(values, np.int64).astype(dtype), name=name)
    if node["zone"]:
        index = index.tz_localize("UTC").tz_convert(node["zone"])
    if "freq" in node:
        index = pd.DatetimeIndex(index, freq=decode_step(node["freq"]))
    return index


def encode_calendar(calendar: Calendar | None, offset: int) -> dict[str, Any] | None:
    """Encodes a calendar. `offset` is the place of the distribution's first step in it."""
    import pandas as pd

    if calendar is None:
        return None
    return {
        "first": encode_index(pd.Index([calendar.first])),
        "step": encode_step(calendar.step),
        "zone": encode_zone(calendar.zone),
        "day": None if calendar.day is None else int(calendar.day),
        "offset": int(offset),
    }


def _decode_timeline(node: dict[str, Any], index: np.ndarray) -> Timeline:
    time = decode_index(node)
    calendar = node["calendar"]
    if calendar is None:
        return Timeline(time, index)
    if calendar["offset"] > _LARGEST_OFFSET:
        raise ValueError(f"its first step is {calendar['offset']:,} steps into its calendar")
    zone = decode_zone(calendar["zone"])
    first = decode_index(calendar["first"])[0]
    step = decode_step(calendar["step"])
    return Timeline(time, index, Calendar(first, step, zone, calendar["day"]), calendar["offset"])


def _encode_label(label: object) -> Node:
    """Encodes the name of a column or the label of a class.

    A label that is not a number, a string or an interval is stored as its text, which is also how
    such labels are matched.
    """
    import pandas as pd

    if isinstance(label, pd.Interval):
        return [_encode_label(label.left), _encode_label(label.right), label.closed]
    if isinstance(label, np.generic):
        label = label.item()
    return label if isinstance(label, int | float | str) else str(label)


def _decode_class_labels(nodes: list[Node]) -> tuple[Hashable, ...]:
    import pandas as pd

    return tuple(pd.Interval(*node) if isinstance(node, list) else node for node in nodes)


def _encode_column(column: Column) -> list[Node]:
    name, kind, dtype, classes, categories, is_ordered = column
    # An empty or absent list of labels is stored as it is.
    label_lists = [labels and list(map(_encode_label, labels)) for labels in (classes, categories)]
    return [_encode_label(name), kind, dtype, *label_lists, is_ordered]


def _decode_column(node: list[Node]) -> Column:
    name, kind, dtype, classes, categories, is_ordered = node
    if categories:
        categories = _decode_class_labels(categories)
    return Column(name, kind, dtype, _decode_class_labels(classes), categories, is_ordered)


def _encode_schema(schema: Schema) -> dict[str, Any]:
    columns = list(map(_encode_column, schema.columns))
    return {"columns": columns, "library": schema.library, "arrow_schema": schema.arrow_schema}


def _decode_schema(node: dict[str, Any]) -> Schema:
    if node["library"] not in get_args(Library):
        raise ValueError(f"it names the frame library {node['library']!r:.40}")
    columns = tuple(map(_decode_column, node["columns"]))
    return Schema(columns, node["library"], node["arrow_schema"])


def encode_axes(labels: dict[str, Axes]) -> dict[str, Any]:
    """Encodes the labels along the axes of each weight."""
    return {
        name: [None if axis is None else encode_index(axis) for axis in axes]
        for name, axes in labels.items()
    }


def decode_axes(node: dict[str, Any]) -> dict[str, Axes]:
    return {
        name: tuple(axis and decode_index(axis) for axis in axes) for name, axes in node.items()
    }


def _encode_schedule(schedule: Schedule) -> dict[str, Any]:
    """Encodes a schedule. Of its times, only those before and after the timeline's are stored."""
    return {
        "earlier": encode_index(schedule.times[: schedule.first]),
        "later": encode_index(schedule.times[schedule.first + len(schedule.timeline.time) :]),
        "batch_shape": schedule.batch_shape,
        "prefix_size": schedule.prefix_size,
        "steps_as_read": schedule.steps_as_read,
        "has_ids": schedule.ids is not None,
    }


def _decode_schedule(
    labels: dict[str, Any],
    tensors: Mapping[str, Array | np.ndarray],
    timeline: Timeline,
    ids: Index | None,
) -> Schedule:
    node = labels["schedule"]
    earlier, later = decode_index(node["earlier"]), decode_index(node["later"])
    pieces = [times for times in (earlier, timeline.time, later) if len(times)]
    times = pieces[0].append(pieces[1:])
    places = np.asarray(tensors[_PLACES_TENSOR], int)
    lengths = np.asarray(tensors[_LENGTHS_TENSOR], int)
    limit = len(times) + places.shape[1]
    if max(places.max(), lengths.max(), node["prefix_size"]) > limit:
        raise ValueError(f"its series reach past its {len(times):,} times")
    return Schedule(
        ids=ids if node["has_ids"] else None,
        batch_shape=tuple(node["batch_shape"]),
        prefix_size=node["prefix_size"],
        lengths=lengths,
        places=places,
        times=times,
        calendar=timeline.calendar,
        first=len(earlier),
        steps_as_read=node["steps_as_read"],
    )


def encode_labels(labels: Labels) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns the node and the tensors that hold `labels`."""
    node: dict[str, Any] = {"names": labels.names, "from_data": sorted(labels.from_data)}
    tensors = {}
    if labels.schema is not None:
        node["schema"] = _encode_schema(labels.schema)
    if labels.ids is not None:
        node["ids"] = encode_index(labels.ids) | {"of": list(labels.ids_from)}
    if labels.prefix_times is not None:
        node["prefix_times"] = encode_index(labels.prefix_times)
    timeline = labels.timeline
    if timeline is not None and timeline.is_time:
        node["time"] = encode_index(timeline.time) | {"of": list(labels.times_from)}
        node["time"]["calendar"] = encode_calendar(timeline.calendar, timeline.offset)
        tensors[_TIME_INDEX_TENSOR] = np.ascontiguousarray(timeline.index, np.int32)
    schedule = labels.schedule
    if schedule is not None:
        node["schedule"] = _encode_schedule(schedule)
        tensors[_PLACES_TENSOR] = np.ascontiguousarray(schedule.places, np.int32)
        tensors[_LENGTHS_TENSOR] = np.ascontiguousarray(schedule.lengths, np.int32)
    if labels.future_covariates is not None:
        tensors[_FUTURE_COVARIATES_TENSOR] = np.ascontiguousarray(labels.future_covariates)
    if labels.coding is not None:
        node["coding"] = encode_coding(labels.coding)
    return node, tensors


def decode_labels(node: dict[str, Any], tensors: Mapping[str, Array | np.ndarray]) -> Labels:
    """Inverts `encode_labels`."""
    fields: dict[str, Any] = {
        "names": {role: tuple(names) for role, names in node["names"].items()}
    }
    if "schema" in node:
        fields["schema"] = _decode_schema(node["schema"])
    if "ids" in node:
        fields["ids"] = decode_index(node["ids"])
        fields["ids_from"] = tuple(node["ids"]["of"])
    if "prefix_times" in node:
        fields["prefix_times"] = decode_index(node["prefix_times"])
    if "time" in node:
        fields["timeline"] = _decode_timeline(node["time"], np.asarray(tensors[_TIME_INDEX_TENSOR]))
        fields["times_from"] = tuple(node["time"]["of"])
    if "schedule" in node:
        fields["schedule"] = _decode_schedule(node, tensors, fields["timeline"], fields.get("ids"))
        fields["timeline"] = fields["schedule"].timeline
    if _FUTURE_COVARIATES_TENSOR in tensors:
        fields["future_covariates"] = np.asarray(tensors[_FUTURE_COVARIATES_TENSOR])
    if "coding" in node:
        fields["coding"] = decode_coding(node["coding"])
    return Labels(from_data=frozenset(node.get("from_data", ())), **fields)
