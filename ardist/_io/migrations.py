"""Converts the headers of earlier file formats to the current format.

This module works on JSON and looks at no network or head class, so those classes are free to
change.

| format | what it added |
|-|-|
| 1 | The weights and the settings. It has no header. |
| 2 | A header that lists the fields of each class. |
| 3 | Constructors' arguments in place of fields, and whether the times have a calendar. |
| 4 | The calendar itself, bounds on a table's real columns, and whether a sequence has stopped. |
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
from .parts import Node

_RENAMED_CLASSES = MappingProxyType(
    {
        "Tempered": "tempered",
        "NormalOfAnySize": "StateSpace.head",
        "OfRegimes": "Switching.head",
    }
)
_RENAMED_ROLES = MappingProxyType({"prefix": "columns", "data": "columns"})
_NEURAL_CLASSES = ("AnyOrder", "CausalConv", "GRU", "MADE", "PixelCNN", "Transformer")
_LAYER_CLASSES = ("Dense", "Encoder", "LayerNorm")
# The code of the first real kind of table column. Those with higher codes are never negative.
_FIRST_REAL_KIND = 2
_LAYERS_WITHOUT_BIAS = (".context", ".covariates", ".link")
_DEFAULTS = MappingProxyType(
    {"intercept": 0.0, "mean": 0.0, "state_intercept": 0.0, "damping": 1.0}
)


def with_old_defaults(like: AutoregressiveDistribution) -> AutoregressiveDistribution:
    """Gives `like` the default from before format 3: a volatility model holds no row back."""
    return with_prefix_settings(like, 0)


def from_format_3(header: Header) -> Header:
    """Converts a header of format 3 to the current format."""
    labels = _with_zone_names(header["labels"])
    if "time" in labels:
        labels["time"]["calendar"] = _calendar_of(labels)
    if "schema" in labels:
        header = header | {part: _without_real_bounds(header[part]) for part in PARTS}
    return header | {"labels": labels}


def _without_real_bounds(node: Node) -> Node:
    """Widens the range of each real column of a table to the whole support of its kind.

    Format 3 holds a range for every column, but applied it only to columns of integers.
    """
    if isinstance(node, list):
        return list(map(_without_real_bounds, node))
    if not isinstance(node, dict):
        return node
    if node.get("class") in ("tabular.network", "tabular.head"):
        for column_node in node["arguments"]["scales"]["tuple"]:
            column = column_node["tuple"]  # It starts with the kind and the two bounds.
            if column[0] >= _FIRST_REAL_KIND:
                lower = -math.inf if column[0] == _FIRST_REAL_KIND else 0.0
                column[1:3] = lower, math.inf
    return {key: _without_real_bounds(child) for key, child in node.items()}


def without_scales_of_columns(settings: dict[str, str]) -> dict[str, str]:
    """Drops a table's scales from `settings`, since widening its bounds changes their text."""
    return {
        name: text
        for name, text in settings.items()
        if name not in ("network.scales", "head.scales")
    }


def with_stopped_prefix(header: Header, tensors: Tensors) -> Tensors:
    """Adds `stopped_with`. In format 3, a prefix that ends in the stop token has stopped."""
    stop_token = header.get("stop_token")
    prefix = tensors.get("prefix")
    if stop_token is None or prefix is None or not prefix.shape[-1]:
        return tensors
    prefix_lengths = tensors.get("prefix_lengths", np.array(prefix.shape[-1]))
    is_last = np.arange(1, prefix.shape[-1] + 1) == prefix_lengths[..., None]
    has_stopped = (is_last & (prefix == stop_token)).any(-1)
    return tensors | {"stopped_with": np.where(has_stopped, stop_token, -1).astype(np.int32)}


def _calendar_of(labels: dict[str, Any]) -> dict[str, Any] | None:
    """Infers the calendar from the saved times. Times that skip holidays may give None."""
    if not labels["time"]["has_calendar"]:
        return None
    schedule = labels.get("schedule", {})
    earlier, later = (schedule.get(k, {"values": []})["values"] for k in ("earlier", "later"))
    times = decode_index(labels["time"] | {"values": earlier + labels["time"]["values"] + later})
    with suppress(ValueError):
        return encode_calendar(find_calendar("", times)[0], len(earlier))
    return None


def _with_zone_names(node: Node) -> Node:
    """Replaces each time zone in `node` by a name that `decode_zone` accepts."""
    if isinstance(node, list):
        return list(map(_with_zone_names, node))
    if not isinstance(node, dict):
        return node
    if "zone" in node and "values" in node:
        zone = node["zone"]
        return node | {"zone": _zone_name(zone) if zone else zone}
    return {key: _with_zone_names(child) for key, child in node.items()}


def _zone_name(text: str) -> str:
    """Returns the name of a time zone that format 3 stored as Python prints it.

    A bare abbreviation such as CEST identifies no zone, so it becomes UTC.
    """
    if offset := re.fullmatch(r"tzoffset\(.*, (-?\d+)\)", text):
        return str(timezone(timedelta(seconds=int(offset[1]))))
    if offset := re.fullmatch(r"pytz.FixedOffset\((-?\d+)\)", text):
        return str(timezone(timedelta(minutes=int(offset[1]))))
    name = key_in_path(text) or text
    with suppress(LookupError, ValueError):
        decode_zone(name)
        return name
    return "UTC"


def from_format_2(header: Header, tensors: Tensors) -> Header:
    """Converts a header of format 2 to the current format."""
    foreign = list(header["foreign"])
    ranks: dict[str, int] = {}
    for part, part_ranks in zip(PARTS, header["ranks"], strict=True):
        # The ranks are listed in the order of the weights. The header does not list the weights of
        # a user's class, and then the ranks cannot be matched to names.
        names = [name for name, _ in _leaves(header[part], part) if name in tensors]
        if len(names) == len(part_ranks):
            ranks |= dict(zip(names, part_ranks))
    nodes = {k: _migrate_node(header[k], k, tensors, foreign) for k in (*PARTS, "transform")}
    names_by_role = {
        _RENAMED_ROLES.get(k, k): _decode_names(text) for k, text in header["names"].items()
    }
    return header | nodes | {"foreign": foreign, "ranks": ranks, "labels": {"names": names_by_role}}


def _decode_names(text: str) -> list[str]:
    """Decodes the names of columns that format 2 stored in hex.

    Each name has 32 bytes: its first 28 bytes, and its CRC-32. A longer name comes back shortened.
    """
    names = []
    records = bytes.fromhex(text)
    for record in (records[i : i + 32] for i in range(0, len(records), 32)):
        start = record[:28].decode(errors="ignore").rstrip()
        checksum = int.from_bytes(record[28:])
        is_complete = zlib.crc32(start.encode()) == checksum
        names.append(start if is_complete else f"{start}...{checksum:08x}")
    return names


def _leaves(node: Node, name: str) -> Iterator[tuple[str, Node]]:
    """Yields the path and the node of each leaf under a node of format 2, whose path is `name`."""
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
    for path, child in children.items():
        yield from _leaves(child, path)


def _migrate_node(node: Node, name: str, tensors: Tensors, foreign: list[str]) -> Node:
    """Converts a node of format 2, and adds what cannot be rebuilt from it to `foreign`."""

    def migrate_child(child: Node, suffix: str) -> Node:
        return _migrate_node(child, name + suffix, tensors, foreign)

    match node:
        case {"list": list(nodes)} | {"tuple": list(nodes)}:
            return {next(iter(node)): [migrate_child(x, f"[{i}]") for i, x in enumerate(nodes)]}
        case {"dict": dict(nodes)}:
            return {"dict": {key: migrate_child(x, f"[{key!r}]") for key, x in nodes.items()}}
        case {"transform": str(kind), "fields": dict(fields)}:
            arguments = {
                "transform" if k == "inv" else k: migrate_child(x, "") for k, x in fields.items()
            }
            return {"class": kind, "arguments": arguments}
        case {"module": str(kind)} if kind in _NEURAL_CLASSES and _is_as_built(node, name):
            return {
                "class": kind,
                "arguments": _neural_arguments(node, name, tensors),
                "weights": name,
            }
        case {"module": str(kind)} if kind in _NEURAL_CLASSES + _LAYER_CLASSES:
            foreign.append(f"`{name}` ({kind})")
            return {"foreign": kind}
        case {"module": str(kind), "fields": dict(fields)}:
            arguments = {key: migrate_child(x, f".{key}") for key, x in fields.items()}
            return {
                "class": _RENAMED_CLASSES.get(kind, kind),
                "arguments": _arguments_from_fields(kind, arguments),
            }
    return node


def _arguments_from_fields(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Converts the fields of the class `kind` in format 2 to the arguments of its constructor."""
    if kind == "Table" and not fields["_axes_are_positions"]:
        del fields["order"]
    if kind == "Reordered":
        fields["order"] = fields.pop("expected_order")
    if kind == "StateSpace" and not fields["_drifts"]:
        del fields["state_intercept"]
    if kind in ("GARCH", "EGARCH"):
        fields["hold_back"] = 0
    arguments = {
        key: node
        for key, node in fields.items()
        if key[0] != "_" and key != "greedy" and node != _DEFAULTS.get(key, math.nan)
    }
    if kind == "Structural":  # Its components are keyword arguments.
        components = arguments.pop("parts")["dict"]
        return components | arguments
    return arguments


def _is_as_built(node: Node, name: str) -> bool:
    """Returns True if every layer of a neural network is one that its constructor builds."""
    leaves = dict(_leaves(node, name))
    has_only_tensors = not any(
        isinstance(leaf, dict) and "tensor" not in leaf for leaf in leaves.values()
    )
    epsilons = (leaf for path, leaf in leaves.items() if path.endswith(".eps"))
    head_counts = (leaf for path, leaf in leaves.items() if path.endswith(".num_heads"))
    has_usual_biases = all(
        (leaf is None) == any(layer in path.removeprefix(name) for layer in _LAYERS_WITHOUT_BIAS)
        for path, leaf in leaves.items()
        if path.endswith(".bias")
    )
    return (
        has_only_tensors
        and set(epsilons) <= {1e-5}
        and len(set(head_counts)) <= 1
        and has_usual_biases
    )


def _neural_arguments(node: Node, name: str, tensors: Tensors) -> dict[str, Any]:
    """Infers the arguments of a neural network's constructor from its node of format 2."""

    def axis_size(weight: str, axis: int = -1) -> int:
        return tensors[f"{name}.{weight}"].shape[axis]

    kind, fields = node["module"], node["fields"]
    encoder_fields = fields if kind == "MADE" else fields["encoder"]["fields"]
    inputs = encoder_fields["inputs"]["fields"]
    layers = next(fields[key]["list"] for key in ("layers", "cells", "blocks") if key in fields)
    if kind == "MADE":
        made_sizes = {
            "size": fields["size"],
            "out_size": axis_size("direct"),
            "depth": len(layers) - 1,
        }
        return inputs | made_sizes | {"width": axis_size("layers[0].weight")}
    sizes = inputs | {"width": axis_size("encoder.values"), "depth": len(layers)}
    if kind == "AnyOrder":
        return sizes | {
            "size": axis_size("pairs"),
            "out_size": axis_size("output"),
            "depth": len(layers) + 1,
        }
    sizes["out_size"] = axis_size("output.weight")
    if kind == "CausalConv":
        lags = [layer["fields"]["lags"]["tuple"] for layer in layers]
        del sizes["depth"]
        sizes |= {"dilations": {"list": [(*x, 1)[1] for x in lags]}, "kernel_size": len(lags[0])}
    if kind == "Transformer":
        sizes |= {
            "num_heads": layers[0]["fields"]["num_heads"],
            "max_steps": axis_size("positions", -2),
        }
    if kind == "PixelCNN":
        sizes["out_size"] //= math.prod(fields["image_shape"]["tuple"][2:])
        sizes["image_shape"] = fields["image_shape"]
    return sizes
