"""A distribution's labels as JSON and tensors, and back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from .._data.calendars import Calendar
from .._data.ids import has_columns
from .._data.labels import Labels
from .._data.schema import Column, Library, Schema
from .._data.timelines import Timeline
from .._data.timeseries.schedules import Schedule
from .._util.labelled_arrays import Axes
from .calendar_records import decode_step, decode_zone, encode_step, encode_zone
from .coding_records import decode_coding, encode_coding

if TYPE_CHECKING:
    from pandas import Index

_INDEX, _PLACES, _LENGTHS = "time_index", "schedule.places", "schedule.lengths"
_FUTURE = "future_covariates"
_LARGEST_OFFSET = 2**26  # A forecast lists the calendar from its start.


def encode_index(index: Any) -> dict[str, Any]:
    if has_columns(index):
        return {"columns": [encode_index(index.get_level_values(i)) for i in range(index.nlevels)]}
    is_time = index.dtype.kind in "mM" or index.inferred_type == "period"
    values = index.asi8.tolist() if is_time else index.tolist()
    if not is_time and index.dtype.kind not in "iuf":
        values = [x if isinstance(x, int | float | str) else str(x) for x in values]
    zone = getattr(index, "tz", None)
    dtype = f"datetime64[{index.unit}]" if zone else str(index.dtype) if is_time else None
    name = None if index.name is None else str(index.name)
    node = {"values": values, "dtype": dtype, "zone": encode_zone(zone), "name": name}
    has_freq = index.dtype.kind == "M" and index.freq is not None
    return node | {"freq": encode_step(index.freq)} if has_freq else node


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
    index = index.tz_localize("UTC").tz_convert(node["zone"]) if node["zone"] else index
    return pd.DatetimeIndex(index, freq=decode_step(node["freq"])) if "freq" in node else index


def encode_calendar(calendar: Calendar | None, offset: int) -> dict[str, Any] | None:
    """`offset` is the place in it of the first step."""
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
    time, stored = decode_index(node), node["calendar"]
    if stored is None:
        return Timeline(time, index)
    if stored["offset"] > _LARGEST_OFFSET:
        raise ValueError(f"its first step is {stored['offset']:,} steps into its calendar")
    zone = decode_zone(stored["zone"])
    first, step = decode_index(stored["first"])[0], decode_step(stored["step"])
    return Timeline(time, index, Calendar(first, step, zone, stored["day"]), stored["offset"])


def _encode_label(label: Any) -> Any:
    """A label of another type is stored as its text, by which it is matched too."""
    import pandas as pd

    if isinstance(label, pd.Interval):
        return [_encode_label(label.left), _encode_label(label.right), label.closed]
    label = label.item() if isinstance(label, np.generic) else label
    return label if isinstance(label, int | float | str) else str(label)


def _decode_labels(nodes: list[Any]) -> tuple[Any, ...]:
    import pandas as pd

    return tuple(pd.Interval(*node) if isinstance(node, list) else node for node in nodes)


def _encode_schema(schema: Schema) -> dict[str, Any]:
    columns = [
        [
            _encode_label(name),
            kind,
            dtype,
            *(x and list(map(_encode_label, x)) for x in lists),
            flag,
        ]
        for name, kind, dtype, *lists, flag in schema.columns
    ]
    return {"columns": columns, "library": schema.library, "arrow_schema": schema.arrow_schema}


def _decode_schema(node: dict[str, Any]) -> Schema:
    if node["library"] not in get_args(Library):
        raise ValueError(f"it names the frame library {node['library']!r:.40}")
    columns = tuple(
        Column(name, kind, dtype, _decode_labels(seen), every and _decode_labels(every), flag)
        for name, kind, dtype, seen, every, flag in node["columns"]
    )
    return Schema(columns, node["library"], node["arrow_schema"])


def encode_axes(labels: dict[str, Axes]) -> dict[str, Any]:
    """The labels of the weights."""
    return {k: [None if x is None else encode_index(x) for x in axes] for k, axes in labels.items()}


def decode_axes(node: dict[str, Any]) -> dict[str, Axes]:
    return {k: tuple(x and decode_index(x) for x in axes) for k, axes in node.items()}


def _encode_schedule(schedule: Schedule) -> dict[str, Any]:
    """The times of the steps are in the file already, so it adds those before and after them."""
    return {
        "earlier": encode_index(schedule.times[: schedule.first]),
        "later": encode_index(schedule.times[schedule.first + len(schedule.timeline.time) :]),
        "batch_shape": schedule.batch_shape,
        "prefix_size": schedule.prefix_size,
        "steps_as_read": schedule.steps_as_read,
        "has_ids": schedule.ids is not None,
    }


def _decode_schedule(
    labels: dict[str, Any], tensors: dict[str, Any], timeline: Timeline, ids: Index | None
) -> Schedule:
    node, places, lengths = labels["schedule"], tensors[_PLACES], tensors[_LENGTHS]
    earlier, later = decode_index(node["earlier"]), decode_index(node["later"])
    pieces = [times for times in (earlier, timeline.time, later) if len(times)]
    times = pieces[0].append(pieces[1:])
    places, lengths = np.asarray(places, int), np.asarray(lengths, int)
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
    node: dict[str, Any] = {"names": labels.names, "from_data": sorted(labels.from_data)}
    tensors = {}
    if labels.schema is not None:
        node["schema"] = _encode_schema(labels.schema)
    if labels.ids is not None:
        node["ids"] = encode_index(labels.ids) | {"of": list(labels.ids_from)}
    if labels.prefix_times is not None:
        node["prefix_times"] = encode_index(labels.prefix_times)
    if (timeline := labels.timeline) is not None and timeline.is_time:
        node["time"] = encode_index(timeline.time) | {"of": list(labels.times_from)}
        node["time"]["calendar"] = encode_calendar(timeline.calendar, timeline.offset)
        tensors[_INDEX] = np.ascontiguousarray(timeline.index, np.int32)
    if (schedule := labels.schedule) is not None:
        node["schedule"] = _encode_schedule(schedule)
        tensors[_PLACES] = np.ascontiguousarray(schedule.places, np.int32)
        tensors[_LENGTHS] = np.ascontiguousarray(schedule.lengths, np.int32)
    if labels.future_covariates is not None:
        tensors[_FUTURE] = np.ascontiguousarray(labels.future_covariates)
    if labels.coding is not None:
        node["coding"] = encode_coding(labels.coding)
    return node, tensors


def decode_labels(node: dict[str, Any], tensors: dict[str, Any]) -> Labels:
    found: dict[str, Any] = {"names": {role: tuple(own) for role, own in node["names"].items()}}
    if "schema" in node:
        found["schema"] = _decode_schema(node["schema"])
    if "ids" in node:
        found["ids"], found["ids_from"] = decode_index(node["ids"]), tuple(node["ids"]["of"])
    if "prefix_times" in node:
        found["prefix_times"] = decode_index(node["prefix_times"])
    if "time" in node:
        timeline = _decode_timeline(node["time"], np.asarray(tensors[_INDEX]))
        found["timeline"], found["times_from"] = timeline, tuple(node["time"]["of"])
    if "schedule" in node:
        found["schedule"] = _decode_schedule(node, tensors, found["timeline"], found.get("ids"))
        found["timeline"] = found["schedule"].timeline
    if _FUTURE in tensors:
        found["future_covariates"] = np.asarray(tensors[_FUTURE])
    if "coding" in node:
        found["coding"] = decode_coding(node["coding"])
    return Labels(from_data=frozenset(node.get("from_data", ())), **found)
