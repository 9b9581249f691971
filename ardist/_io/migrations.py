"""What the files of earlier formats mean today. It reads no class, so that classes can change.

Format 1 has only the weights. Format 2 lists each class's fields, where format 3 has its arguments.
"""

import math
import zlib
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

from ..distribution import AutoregressiveDistribution, with_prefix_settings
from .contents import PARTS, Header, Tensors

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
_UNBIASED = (".context", ".covariates", ".link")
_DEFAULTS = MappingProxyType(
    {"intercept": 0.0, "mean": 0.0, "state_intercept": 0.0, "damping": 1.0}
)


def with_old_defaults(like: AutoregressiveDistribution) -> AutoregressiveDistribution:
    """Before format 3, a volatility's recursion held no row back."""
    return with_prefix_settings(like, 0)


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
