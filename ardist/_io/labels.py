"""A distribution's labels as JSON and tensors, and back."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from .._data.calendars import find_calendar
from .._data.labels import Labels
from .._data.schema import Column, Library, Schema
from .._data.timelines import Timeline

if TYPE_CHECKING:
    from pandas import Index

_INDEX = "time_index"


def _encode_index(index: Any) -> dict[str, Any]:
    is_time = index.dtype.kind in "mM" or index.inferred_type == "period"
    values = index.asi8.tolist() if is_time else index.tolist()
    plain = [x if isinstance(x, int | float | str) else str(x) for x in values]
    zone = getattr(index, "tz", None)
    dtype = f"datetime64[{index.unit}]" if zone else str(index.dtype) if is_time else None
    name = None if index.name is None else str(index.name)
    return {"values": plain, "dtype": dtype, "zone": zone and str(zone), "name": name}


def _decode_index(node: dict[str, Any]) -> "Index":
    import pandas as pd

    values, dtype, name = node["values"], node["dtype"], node["name"]
    if dtype is None:
        return pd.Index(values, name=name)
    if dtype.startswith("period"):
        return pd.PeriodIndex.from_ordinals(values, freq=pd.PeriodDtype(dtype).freq, name=name)
    index: Any = pd.Index(np.array(values, np.int64).astype(dtype), name=name)
    return index.tz_localize("UTC").tz_convert(node["zone"]) if node["zone"] else index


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


def encode_labels(labels: Labels) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The ids and the times of all the arguments agree, so each is stored once."""
    node: dict[str, Any] = {"names": labels.names, "from_data": sorted(labels.from_data)}
    tensors = {}
    if labels.schema is not None:
        node["schema"] = _encode_schema(labels.schema)
    if labels.series_ids is not None:
        node["ids"] = _encode_index(labels.series_ids) | {"of": list(labels.ids)}
    if labels.prefix_times is not None:
        node["prefix_times"] = _encode_index(labels.prefix_times)
    if (timeline := labels.timeline) is not None and timeline.is_time:
        node["time"] = _encode_index(timeline.time) | {"of": list(labels.timelines)}
        node["time"]["has_calendar"] = timeline.calendar is not None
        tensors[_INDEX] = np.ascontiguousarray(timeline.index, np.int32)
    return node, tensors


def decode_labels(node: dict[str, Any], tensors: dict[str, Any]) -> Labels:
    found: dict[str, Any] = {"names": {role: tuple(own) for role, own in node["names"].items()}}
    if "schema" in node:
        found["schema"] = _decode_schema(node["schema"])
    if "ids" in node:
        found["ids"] = dict.fromkeys(node["ids"]["of"], _decode_index(node["ids"]))
    if "prefix_times" in node:
        found["prefix_times"] = _decode_index(node["prefix_times"])
    if "time" in node:
        time, calendar = _decode_index(node["time"]), None
        with suppress(ValueError):  # as for a calendar of holidays, which is not stored
            calendar = find_calendar("", time)[0] if node["time"]["has_calendar"] else None
        timeline = Timeline(time, np.asarray(tensors[_INDEX]), calendar)
        found["timelines"] = dict.fromkeys(node["time"]["of"], timeline)
    return Labels(from_data=frozenset(node.get("from_data", ())), **found)
