"""Parts as JSON, by names from closed lists."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from numpyro.distributions import constraints, transforms

from .. import filters, heads, networks
from .._base.parameters import definers
from ..filters._heads import NormalOfAnySize, OfRegimes
from ..heads._tempering import Tempered
from ..networks._conv import Gated
from ..networks._gru import Cell
from ..networks._neural import Dense, Encoder, Sizes
from ..networks._pixelcnn import Stacks
from ..networks._transformer import Block

PUBLIC = {
    name: part
    for module in (filters, heads, networks)
    for name in module.__all__
    if isinstance(part := getattr(module, name), type)
    and issubclass(part, eqx.Module)
    and not name.startswith("Abstract")
}
# These names, and those of the classes' fields, are in users' files: to change one, migrate it.
_MODULES = PUBLIC | {
    "Tempered": Tempered,
    "NormalOfAnySize": NormalOfAnySize,
    "OfRegimes": OfRegimes,
    "Dense": Dense,
    "Encoder": Encoder,
    "Sizes": Sizes,
    "LayerNorm": eqx.nn.LayerNorm,
    "CausalConv.Layer": Gated,
    "GRU.Cell": Cell,
    "PixelCNN.Layer": Stacks,
    "Transformer.Block": Block,
}
# Each with its constructor's arguments, which are attributes too.
_TRANSFORMS = {
    "AffineTransform": (transforms.AffineTransform, ("loc", "scale", "domain")),
    "ComposeTransform": (transforms.ComposeTransform, ("parts",)),
    "ExpTransform": (transforms.ExpTransform, ("domain",)),
    "IdentityTransform": (transforms.IdentityTransform, ()),
    "PowerTransform": (transforms.PowerTransform, ("exponent",)),
    "SigmoidTransform": (transforms.SigmoidTransform, ()),
    "SoftplusTransform": (transforms.SoftplusTransform, ()),
    "inverse": (type(transforms.ExpTransform().inv), ("inv",)),
}
_FUNCTIONS = (
    "abs",
    "arcsinh",
    "cbrt",
    "exp",
    "log",
    "log10",
    "log1p",
    "sign",
    "sqrt",
    "square",
    "tanh",
)
_CONSTANTS = {name: getattr(jnp, name) for name in _FUNCTIONS}
_CONSTANTS |= {name: getattr(constraints, name) for name in ("real", "positive", "nonnegative")}
_PLAIN = (type(None), bool, int, float)


@dataclasses.dataclass
class Stored:
    """Stands for an array whose tensor is not named after its place."""

    name: str


def constant_name(value: object) -> str | None:
    # A constraint is rebuilt when its transform is, so only its type stays.
    is_constraint = isinstance(value, constraints.ParameterFreeConstraint)
    for name, known in _CONSTANTS.items():
        if value is known or (is_constraint and type(value) is type(known)):
            return name
    return None


def encode(tree: Any, name: str, foreign: list[str]) -> Any:
    """Arrays stand as their tensors' names. What is on no list is added to `foreign`."""

    def fields(names: Any) -> dict[str, Any]:
        return {k: encode(getattr(tree, k), f"{name}.{k}", foreign) for k in names}

    kind = type(tree)
    if kind in _PLAIN:
        return tree
    if kind is Stored or eqx.is_array(tree):
        return {"tensor": tree.name if kind is Stored else name}
    if kind in (list, tuple):
        return {kind.__name__: [encode(x, f"{name}[{i}]", foreign) for i, x in enumerate(tree)]}
    if kind is dict and all(isinstance(key, str) for key in tree):
        return {"dict": {k: encode(x, f"{name}[{k!r}]", foreign) for k, x in tree.items()}}
    if (constant := constant_name(tree)) is not None:
        return {"constant": constant}
    for label, module in _MODULES.items():
        if kind is module:
            return {"module": label, "fields": fields(f.name for f in dataclasses.fields(tree))}
    for label, (transform, arguments) in _TRANSFORMS.items():
        if kind is transform:
            return {"transform": label, "fields": fields(arguments)}
    foreign.append(f"`{name}` ({getattr(tree, '__name__', kind.__name__)})")
    return {"foreign": kind.__name__}


def decode(node: Any, tensors: Mapping[str, Any], largest: int) -> Any:
    """Undoes `encode`. No size, lag or count in a part may be above `largest`."""

    def each(nodes: Any) -> Any:
        if isinstance(nodes, dict):
            return {key: decode(node, tensors, largest) for key, node in nodes.items()}
        return [decode(node, tensors, largest) for node in nodes]

    match node:
        case None | bool() | int() | float():
            return node
        case {"tensor": str(name)} if name in tensors:
            return tensors[name]
        case {"list": list(nodes)} | {"dict": dict(nodes)}:
            return each(nodes)
        case {"tuple": list(nodes)}:
            return tuple(each(nodes))
        case {"constant": str(name)} if name in _CONSTANTS:
            return _CONSTANTS[name]
        case {"module": str(name), "fields": dict(nodes)} if name in _MODULES:
            return _module(_MODULES[name], each(nodes), largest)
        case {"transform": str(name), "fields": dict(nodes)} if name in _TRANSFORMS:
            kind, arguments = _TRANSFORMS[name]
            return kind(*(each(nodes)[argument] for argument in arguments))
    raise ValueError(f"it names something that is not on ardist's lists: {node!r:.80}")


def _module(kind: type, values: dict[str, Any], largest: int) -> eqx.Module:
    if values.keys() != (names := {field.name for field in dataclasses.fields(kind)}):
        raise ValueError(f"its {kind.__name__} has the fields {list(values)}, not {sorted(names)}")
    module: Any = object.__new__(kind)
    for field in dataclasses.fields(kind):
        value = values[field.name]
        if field.metadata.get("static"):
            sizes = [abs(size) for size in jax.tree.leaves(value) if type(size) is int]
            size = math.prod(sizes) if field.name.endswith("shape") else max(sizes, default=0)
            if size > largest:
                raise ValueError(
                    f"`{field.name}` of its {kind.__name__} is {value!r:.60}, and the limit for a "
                    f"file of this size is {largest:,}"
                )
        object.__setattr__(module, field.name, value)
    for owner in definers(module, "__check_init__"):
        owner.__check_init__(module)  # type: ignore[attr-defined]
    return module
