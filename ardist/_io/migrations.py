"""What the files of earlier formats mean today. It reads no class, so that classes can change.

Format 1 has only the weights. Format 2 lists each class's fields, where format 3 has its arguments.
Format 3 says only whether its times have a calendar, where format 4 holds the calendar.
Format 4 also bounds a table's real columns, and says whether a sequence has stopped.
"""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta, timezone
from types import MappingProxyType
from typing import Any

import numpy as np

from .._data.calendars import find_calendar
from .._data.zones import key_in_path
from ..distribution import AutoregressiveDistribution, with_prefix_settings
from .calendar_records import decode_zone
from .contents import PARTS, Header, Tensors
from .label_records import decode_index, encode_calendar

_RENAMED = MappingProxyType(
    {
        "Tempered": "tempered",
        "NormalOfAnySize": "StateSpace.head",
        "OfRegimes": "Switching.head",
    }
)
_ROLES = MappingProxyType({"prefix": "columns", "data": "columns"})
_NEURAL = ("AnyOrder", "CausalConv", "GRU", "MADE", "PixelCNN", "Transformer")
_LAYERS = ("Dense", "Encoder", "LayerNorm")
_FIRST_REAL_KIND = 2
_UNBIASED = (".context", ".covariates", ".link")
_DEFAULTS = MappingProxyType(
    {"intercept": 0.0, "mean": 0.0, "state_intercept": 0.0, "damping": 1.0}
)


def with_old_defaults(like: AutoregressiveDistribution) -> AutoregressiveDistribution:
    """Before format 3, a volatility's recursion held no row back."""
    return with_prefix_settings(like, 0)


def from_format_3(header: Header) -> Header:
    labels = _with_zone_names(header["labels"])
    if "time" in labels:
        labels["time"]["calendar"] = _calendar_of(labels)
    if "schema" in labels:
        header = header | {part: _without_real_bounds(header[part]) for part in PARTS}
    return header | {"labels": labels}


def _without_real_bounds(node: Any) -> Any:
    """Format 3 holds a range for each column of a table, and applies it only to integers."""
    if isinstance(node, list):
        return list(map(_without_real_bounds, node))
    if not isinstance(node, dict):
        return node
    if node.get("class") in ("tabular.network", "tabular.head"):
        for row in (row["tuple"] for row in node["arguments"]["scales"]["tuple"]):
            if row[0] >= _FIRST_REAL_KIND:
                row[1:3] = -math.inf if row[0] == _FIRST_REAL_KIND else 0.0, math.inf
    return {key: _without_real_bounds(child) for key, child in node.items()}


def without_scales_of_columns(settings: dict[str, str]) -> dict[str, str]:
    """Those of a table have changed with its bounds, and so cannot be compared as text."""
    return {k: x for k, x in settings.items() if k not in ("network.scales", "head.scales")}


def with_stopped_prefix(header: Header, tensors: Tensors) -> Tensors:
    """In format 3, a prefix that ends in the stop token has stopped its sequence."""
    stop, prefix = header.get("stop_token"), tensors.get("prefix")
    if stop is None or prefix is None or not prefix.shape[-1]:
        return tensors
    ends = tensors.get("prefix_lengths", np.array(prefix.shape[-1]))
    is_last = np.arange(1, prefix.shape[-1] + 1) == ends[..., None]
    has_stopped = (is_last & (prefix == stop)).any(-1)
    return tensors | {"stopped_with": np.where(has_stopped, stop, -1).astype(np.int32)}


def _calendar_of(labels: dict[str, Any]) -> dict[str, Any] | None:
    """The calendar that the times show. A calendar of holidays may show none."""
    if not labels["time"]["has_calendar"]:
        return None
    schedule = labels.get("schedule", {})
    earlier, later = (schedule.get(k, {"values": []})["values"] for k in ("earlier", "later"))
    times = decode_index(labels["time"] | {"values": earlier + labels["time"]["values"] + later})
    with suppress(ValueError):
        return encode_calendar(find_calendar("", times)[0], len(earlier))
    return None


def _with_zone_names(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_with_zone_names, node))
    if not isinstance(node, dict):
        return node
    if "zone" in node and "values" in node:
        return node | {"zone": node["zone"] and _zone_name(node["zone"])}
    return {key: _with_zone_names(child) for key, child in node.items()}


def _zone_name(text: str) -> str:
    """Format 3 holds a zone as Python prints it. Of a bare name such as CEST, UTC is all it has."""
    if fixed := re.fullmatch(r"tzoffset\(.*, (-?\d+)\)", text):
        return str(timezone(timedelta(seconds=int(fixed[1]))))
    if fixed := re.fullmatch(r"pytz.FixedOffset\((-?\d+)\)", text):
        return str(timezone(timedelta(minutes=int(fixed[1]))))
    name = key_in_path(text) or text
    with suppress(LookupError, ValueError):
        decode_zone(name)
        return name
    return "UTC"


def from_format_2(header: Header, tensors: Tensors) -> Header:
    foreign, ranks = list(header["foreign"]), dict[str, int]()
    for part, own in zip(PARTS, header["ranks"], strict=True):
        # The ranks are in the order of the weights, which a user's own class does not show.
        names = [name for name, _ in _leaves(header[part], part) if name in tensors]
        ranks |= dict(zip(names, own)) if len(names) == len(own) else {}
    nodes = {k: _node(header[k], k, tensors, foreign) for k in (*PARTS, "transform")}
    names_by_role = {_ROLES.get(k, k): _names(text) for k, text in header["names"].items()}
    return header | nodes | {"foreign": foreign, "ranks": ranks, "labels": {"names": names_by_role}}


def _names(text: str) -> list[str]:
    """Format 2 holds 32 bytes for each name, in hex: its first 28, and its CRC-32."""
    found, rows = [], bytes.fromhex(text)
    for row in (rows[i : i + 32] for i in range(0, len(rows), 32)):
        start, checksum = row[:28].decode(errors="ignore").rstrip(), int.from_bytes(row[28:])
        is_whole = zlib.crc32(start.encode()) == checksum
        found.append(start if is_whole else f"{start}...{checksum:08x}")
    return found


def _leaves(node: Any, name: str) -> Iterator[tuple[str, Any]]:
    match node:
        case {"fields": dict(nodes)}:
            children = {f"{name}.{key}": x for key, x in nodes.items()}
        case {"dict": dict(nodes)}:
            children = {f"{name}[{key!r}]": nodes[key] for key in sorted(nodes)}
        case {"list": list(nodes)} | {"tuple": list(nodes)}:
            children = {f"{name}[{i}]": x for i, x in enumerate(nodes)}
        case _:
            children = {}
            yield name, node
    for own, child in children.items():
        yield from _leaves(child, own)


def _node(node: Any, name: str, tensors: Tensors, foreign: list[str]) -> Any:
    def inside(child: Any, place: str) -> Any:
        return _node(child, name + place, tensors, foreign)

    match node:
        case {"list": list(nodes)} | {"tuple": list(nodes)}:
            return {next(iter(node)): [inside(x, f"[{i}]") for i, x in enumerate(nodes)]}
        case {"dict": dict(nodes)}:
            return {"dict": {key: inside(x, f"[{key!r}]") for key, x in nodes.items()}}
        case {"transform": str(kind), "fields": dict(fields)}:
            own = {"transform" if k == "inv" else k: inside(x, "") for k, x in fields.items()}
            return {"class": kind, "arguments": own}
        case {"module": str(kind)} if kind in _NEURAL and _is_as_built(node, name):
            return {"class": kind, "arguments": _sizes(node, name, tensors), "weights": name}
        case {"module": str(kind)} if kind in _NEURAL + _LAYERS:
            foreign.append(f"`{name}` ({kind})")
            return {"foreign": kind}
        case {"module": str(kind), "fields": dict(fields)}:
            own = {key: inside(x, f".{key}") for key, x in fields.items()}
            return {"class": _RENAMED.get(kind, kind), "arguments": _arguments(kind, own)}
    return node


def _arguments(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    if kind == "Table" and not fields["_axes_are_positions"]:
        del fields["order"]
    if kind == "Reordered":
        fields["order"] = fields.pop("expected_order")
    if kind == "StateSpace" and not fields["_drifts"]:
        del fields["state_intercept"]
    if kind in ("GARCH", "EGARCH"):
        fields["hold_back"] = 0
    kept = {
        key: node
        for key, node in fields.items()
        if key[0] != "_" and key != "greedy" and node != _DEFAULTS.get(key, math.nan)
    }
    return kept.pop("parts")["dict"] | kept if kind == "Structural" else kept


def _is_as_built(node: Any, name: str) -> bool:
    """Whether no layer of a neural network was replaced by one that its constructor cannot give."""
    leaves = dict(_leaves(node, name))
    biases = {k.removeprefix(name): x for k, x in leaves.items() if k.endswith(".bias")}
    return (
        not any(isinstance(x, dict) and "tensor" not in x for x in leaves.values())
        and {x for k, x in leaves.items() if k.endswith(".eps")} <= {1e-5}
        and len({x for k, x in leaves.items() if k.endswith(".num_heads")}) <= 1
        and all((x is None) == any(s in k for s in _UNBIASED) for k, x in biases.items())
    )


def _sizes(node: Any, name: str, tensors: Tensors) -> dict[str, Any]:
    def last(weight: str, axis: int = -1) -> int:
        return tensors[f"{name}.{weight}"].shape[axis]

    kind, fields = node["module"], node["fields"]
    inputs = (fields if kind == "MADE" else fields["encoder"]["fields"])["inputs"]["fields"]
    layers = next(fields[key]["list"] for key in ("layers", "cells", "blocks") if key in fields)
    if kind == "MADE":
        own = {"size": fields["size"], "out_size": last("direct"), "depth": len(layers) - 1}
        return inputs | own | {"width": last("layers[0].weight")}
    sizes = inputs | {"width": last("encoder.values"), "depth": len(layers)}
    if kind == "AnyOrder":
        return sizes | {"size": last("pairs"), "out_size": last("output"), "depth": len(layers) + 1}
    sizes["out_size"] = last("output.weight")
    if kind == "CausalConv":
        lags = [layer["fields"]["lags"]["tuple"] for layer in layers]
        del sizes["depth"]
        sizes |= {"dilations": {"list": [(*x, 1)[1] for x in lags]}, "kernel_size": len(lags[0])}
    if kind == "Transformer":
        sizes |= {"num_heads": layers[0]["fields"]["num_heads"], "max_steps": last("positions", -2)}
    if kind == "PixelCNN":
        sizes["out_size"] //= math.prod(fields["image_shape"]["tuple"][2:])
        sizes["image_shape"] = fields["image_shape"]
    return sizes
