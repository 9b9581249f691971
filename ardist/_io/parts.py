"""Networks, heads and transforms as JSON: a class from a closed list, and its arguments."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from numpyro.distributions import constraints, transforms

from .. import filters, heads, networks
from .._util.automata import Automaton
from .._util.packing import same_structure
from .._util.parameters import Default
from ..filters._heads import NormalOfAnySize, OfRegimes
from ..heads._cells import Cells
from ..heads._constrained import Constrained
from ..heads._tempering import Tempered
from ..networks._encoded import Encoded
from ..transforms import BoxCox

PUBLIC = MappingProxyType(
    {
        name: part
        for module in (filters, heads, networks)
        for name in module.__all__
        if isinstance(part := getattr(module, name), type)
        and issubclass(part, eqx.Module)
        and not name.startswith("Abstract")
    }
)
# These names, and those of the constructors' arguments, are in users' files.
CLASSES: Mapping[str, type] = MappingProxyType(
    PUBLIC
    | {
        "tempered": Tempered,
        "constrained": Constrained,
        "automaton": Automaton,
        "StateSpace.head": NormalOfAnySize,
        "Switching.head": OfRegimes,
        "tabular.network": Encoded,
        "tabular.head": Cells,
        "BoxCox": BoxCox,
        "AffineTransform": transforms.AffineTransform,
        "ComposeTransform": transforms.ComposeTransform,
        "ExpTransform": transforms.ExpTransform,
        "IdentityTransform": transforms.IdentityTransform,
        "PowerTransform": transforms.PowerTransform,
        "SigmoidTransform": transforms.SigmoidTransform,
        "SoftplusTransform": transforms.SoftplusTransform,
        "inverse": type(transforms.ExpTransform().inv),
    }
)
_NAMES = MappingProxyType({kind: name for name, kind in CLASSES.items()})
_WITHOUT_BATCH_AXES = networks.Markov, networks.Table
_FUNCTIONS = "abs arcsinh cbrt exp log log10 log1p sign sqrt square tanh"
_CONSTANTS = MappingProxyType(
    {name: getattr(jnp, name) for name in _FUNCTIONS.split()}
    | {name: getattr(constraints, name) for name in ("real", "positive", "nonnegative")}
)
_PLAIN = (type(None), bool, int, float, str)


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


def _is_neural(kind: type) -> bool:
    """Its constructor takes sizes and a key, and not its weights."""
    return "key" in inspect.signature(kind).parameters


def _sizes(n: Any) -> dict[str, Any]:
    """The arguments that a neural network was built with."""
    inputs = dataclasses.asdict(n.inputs if isinstance(n, networks.MADE) else n.encoder.inputs)
    if isinstance(n, networks.MADE):
        own = {"size": n.size, "out_size": n.direct.shape[-1], "depth": len(n.layers) - 1}
        return inputs | own | {"width": n.layers[0].weight.shape[-1]}
    inputs["width"] = n.encoder.values.shape[-1]
    if isinstance(n, networks.AnyOrder):
        own = {"size": n.pairs.shape[-1], "out_size": n.output.shape[-1]}
        return inputs | own | {"depth": len(n.layers) + 1}
    inputs["out_size"] = n.output.weight.shape[-1]
    if isinstance(n, networks.GRU):
        return inputs | {"depth": len(n.cells)}
    if isinstance(n, networks.CausalConv):
        dilations = [(*layer.lags, 1)[1] for layer in n.layers]
        return inputs | {"dilations": dilations, "kernel_size": len(n.layers[0].lags)}
    if isinstance(n, networks.Transformer):
        own = {"num_heads": n.blocks[0].num_heads, "max_steps": n.positions.shape[-2]}
        return inputs | own | {"depth": len(n.blocks)}
    inputs["out_size"] //= math.prod(n.image_shape[2:])
    return inputs | {"image_shape": n.image_shape, "depth": len(n.layers)}


def _arguments(part: Any, name: str) -> dict[str, tuple[Any, str]]:
    """Each argument that was given, and the name of its place."""
    if _NAMES[type(part)] == "inverse":
        return {"transform": (part.inv, name)}
    found: dict[str, tuple[Any, str]] = {}
    for key, parameter in inspect.signature(type(part)).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            found |= {k: (x, f"{name}.{key}[{k!r}]") for k, x in getattr(part, key, {}).items()}
        elif key == "order":  # A `Table` has one even if it was given none.
            is_given = part.required_order(0, 0) is not None
            found[key] = (part.order if is_given else None), name
        elif parameter.kind is not parameter.VAR_POSITIONAL or isinstance(part, heads.Joint):
            found[key] = getattr(part, key), f"{name}.{key}"
    return {key: pair for key, pair in found.items() if not isinstance(pair[0], Default)}


def _blank(kind: type, sizes: dict[str, Any]) -> eqx.Module:
    """A neural network, with shapes in place of its weights."""
    return jax.eval_shape(lambda: kind(**sizes, key=jax.random.key(0)))


def encode(tree: Any, name: str, foreign: list[str]) -> Any:
    """Arrays stand as their tensors' names. What is on no list is added to `foreign`."""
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
    if kind in _NAMES and not _is_neural(kind):
        arguments = {k: encode(*pair, foreign) for k, pair in _arguments(tree, name).items()}
        return {"class": _NAMES[kind], "arguments": arguments}
    # A network whose layers were replaced afterwards is no longer what its constructor builds.
    if kind in _NAMES and same_structure(tree, _blank(kind, _sizes(tree))):
        arguments = {k: encode(x, name, foreign) for k, x in _sizes(tree).items()}
        return {"class": _NAMES[kind], "arguments": arguments, "weights": name}
    foreign.append(f"`{name}` ({getattr(tree, '__name__', kind.__name__)})")
    return {"foreign": kind.__name__}


@dataclasses.dataclass
class Decoder:
    """Undoes `encode`. No size, lag or count may be above `largest`."""

    tensors: Mapping[str, Any]
    ranks: Mapping[str, int]  # how many axes of a tensor are no batch axes
    largest: int

    def __call__(self, node: Any) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case {"tensor": str(name)} if name in self.tensors:
                return self.tensors[name]
            case {"list": list(nodes)}:
                return list(map(self, nodes))
            case {"tuple": list(nodes)}:
                return tuple(map(self, nodes))
            case {"dict": dict(nodes)}:
                return {key: self(node) for key, node in nodes.items()}
            case {"constant": str(name)} if name in _CONSTANTS:
                return _CONSTANTS[name]
            case {"class": str(name), "arguments": dict(nodes)} if name in CLASSES:
                arguments = {key: self._bounded(name, key, self(x)) for key, x in nodes.items()}
                if _is_neural(CLASSES[name]):
                    return self._network(CLASSES[name], arguments, node["weights"])
                return self._built(CLASSES[name], arguments, nodes)
        raise ValueError(f"it names something that is not on ardist's lists: {node!r:.80}")

    def _bounded(self, name: str, key: str, value: Any) -> Any:
        items = value if isinstance(value, list | tuple) else [value]
        sizes = [abs(size) for size in items if type(size) is int and key not in ("start", "state")]
        size = math.prod(sizes) if key.endswith("shape") else max(sizes, default=0)
        limit = len(self.tensors) if key == "depth" else self.largest
        if size > limit:
            raise ValueError(
                f"`{key}` of its {name} is {value!r:.60}, and the limit for a file of this size is "
                f"{limit:,}"
            )
        return value

    def _network(self, kind: type, sizes: dict[str, Any], name: str) -> eqx.Module:
        def weight(path: tuple, _: Any) -> Any:
            return self.tensors[name + jax.tree_util.keystr(path)]

        return jax.tree.map_with_path(weight, _blank(kind, sizes))

    def _built(self, kind: type, arguments: dict[str, Any], nodes: dict[str, Any]) -> Any:
        """`jit` and `vmap` turn numbers into arrays, and add axes that a constructor may refuse.

        So it gets the first member of such an array, and the whole one is put in afterwards.
        """
        members = {}
        for key, array in arguments.items():
            rank = self.ranks.get(nodes[key]["tensor"]) if eqx.is_array(array) else None
            if rank is not None and array.size and (rank == 0 or kind in _WITHOUT_BATCH_AXES):
                first = jax.device_get(array)[(0,) * (array.ndim - rank)]
                members[key] = first if rank else first.item()
        if kind is heads.Joint:
            return kind(*arguments["heads"])
        part = copy.copy(kind(**arguments | members))
        for key in members:
            object.__setattr__(part, key, arguments[key])
        return part
