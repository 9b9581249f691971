"""Encodes networks, heads and transforms as JSON, and decodes them.

A part is stored as the name of a class from a closed list, and the arguments of its constructor. So
decoding runs no code that the file chooses.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree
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

# A piece of JSON in a file's header. What is read from a file may have any structure.
Node: TypeAlias = Any

PUBLIC_CLASSES = MappingProxyType(
    {
        name: part
        for module in (filters, heads, networks)
        for name in module.__all__
        if isinstance(part := getattr(module, name), type)
        and issubclass(part, eqx.Module)
        and not name.startswith("Abstract")
    }
)
# These names, and the names of the constructors' arguments, are in users' files. Never change one.
CLASSES: Mapping[str, type] = MappingProxyType(
    PUBLIC_CLASSES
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
_CLASS_NAMES = MappingProxyType({cls: name for name, cls in CLASSES.items()})
_WITHOUT_BATCH_AXES = networks.Markov, networks.Table
_FUNCTIONS = "abs arcsinh cbrt exp log log10 log1p sign sqrt square tanh"
_CONSTANTS = MappingProxyType(
    {name: getattr(jnp, name) for name in _FUNCTIONS.split()}
    | {name: getattr(constraints, name) for name in ("real", "positive", "nonnegative")}
)
_JSON_SCALARS = (type(None), bool, int, float, str)


@dataclasses.dataclass
class Stored:
    """Stands for an array whose tensor is named `name`, and not after its path in the tree."""

    name: str


def constant_name(value: object) -> str | None:
    """Returns the name under which a file stores a listed function or constraint, or None."""
    # A constraint is rebuilt along with its transform, so it is recognised by its type.
    is_constraint = isinstance(value, constraints.ParameterFreeConstraint)
    for name, constant in _CONSTANTS.items():
        if value is constant or (is_constraint and type(value) is type(constant)):
            return name
    return None


def _is_neural(cls: type) -> bool:
    """Returns True for a neural network, whose constructor takes sizes and a key, not weights."""
    return "key" in inspect.signature(cls).parameters


def _neural_arguments(network: Any) -> dict[str, Any]:
    """Infers the arguments with which a built-in neural network was constructed."""
    arguments = dataclasses.asdict(
        network.inputs if isinstance(network, networks.MADE) else network.encoder.inputs
    )
    if isinstance(network, networks.MADE):
        sizes = {
            "size": network.size,
            "out_size": network.direct.shape[-1],
            "depth": len(network.layers) - 1,
        }
        return arguments | sizes | {"width": network.layers[0].weight.shape[-1]}
    arguments["width"] = network.encoder.values.shape[-1]
    if isinstance(network, networks.AnyOrder):
        sizes = {"size": network.pairs.shape[-1], "out_size": network.output.shape[-1]}
        return arguments | sizes | {"depth": len(network.layers) + 1}
    arguments["out_size"] = network.output.weight.shape[-1]
    if isinstance(network, networks.GRU):
        return arguments | {"depth": len(network.cells)}
    if isinstance(network, networks.CausalConv):
        dilations = [(*layer.lags, 1)[1] for layer in network.layers]
        return arguments | {"dilations": dilations, "kernel_size": len(network.layers[0].lags)}
    if isinstance(network, networks.Transformer):
        sizes = {"num_heads": network.blocks[0].num_heads, "max_steps": network.positions.shape[-2]}
        return arguments | sizes | {"depth": len(network.blocks)}
    arguments["out_size"] //= math.prod(network.image_shape[2:])
    return arguments | {"image_shape": network.image_shape, "depth": len(network.layers)}


def _constructor_arguments(part: Any, name: str) -> dict[str, tuple[Any, str]]:
    """Returns the value and the path of each argument of `part`, other than a `Default`."""
    if _CLASS_NAMES[type(part)] == "inverse":
        return {"transform": (part.inv, name)}
    arguments: dict[str, tuple[Any, str]] = {}
    for key, parameter in inspect.signature(type(part)).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            for keyword, value in getattr(part, key, {}).items():
                arguments[keyword] = value, f"{name}.{key}[{keyword!r}]"
        elif key == "order":  # A `Table` holds an order even if the user passed none.
            has_user_order = part.required_order(0, 0) is not None
            arguments[key] = (part.order if has_user_order else None), name
        elif parameter.kind is not parameter.VAR_POSITIONAL or isinstance(part, heads.Joint):
            arguments[key] = getattr(part, key), f"{name}.{key}"
    return {
        key: (value, path)
        for key, (value, path) in arguments.items()
        if not isinstance(value, Default)
    }


def _abstract_network(cls: type, sizes: dict[str, Any]) -> eqx.Module:
    """Builds a neural network that has shapes in place of its weights."""
    return jax.eval_shape(lambda: cls(**sizes, key=jax.random.key(0)))


def encode(tree: PyTree, name: str, foreign: list[str]) -> Node:
    """Returns the node for `tree`, whose path in the distribution is `name`.

    An array is encoded as the name of its tensor. An object that is not on ardist's lists is
    described in `foreign`, which this function appends to.
    """
    cls = type(tree)
    if cls in _JSON_SCALARS:
        return tree
    if cls is Stored or eqx.is_array(tree):
        return {"tensor": tree.name if cls is Stored else name}
    if cls in (list, tuple):
        return {cls.__name__: [encode(x, f"{name}[{i}]", foreign) for i, x in enumerate(tree)]}
    if cls is dict and all(isinstance(key, str) for key in tree):
        return {"dict": {k: encode(x, f"{name}[{k!r}]", foreign) for k, x in tree.items()}}
    constant = constant_name(tree)
    if constant is not None:
        return {"constant": constant}
    if cls in _CLASS_NAMES and not _is_neural(cls):
        arguments = {
            key: encode(value, path, foreign)
            for key, (value, path) in _constructor_arguments(tree, name).items()
        }
        return {"class": _CLASS_NAMES[cls], "arguments": arguments}
    # A network whose layers were replaced afterwards is no longer what its constructor builds.
    if cls in _CLASS_NAMES and same_structure(
        tree, _abstract_network(cls, _neural_arguments(tree))
    ):
        arguments = {k: encode(x, name, foreign) for k, x in _neural_arguments(tree).items()}
        return {"class": _CLASS_NAMES[cls], "arguments": arguments, "weights": name}
    foreign.append(f"`{name}` ({getattr(tree, '__name__', cls.__name__)})")
    return {"foreign": cls.__name__}


@dataclasses.dataclass
class Decoder:
    """Inverts `encode`.

    Attributes:
        tensors: The file's arrays, by name.
        ranks: How many trailing axes of each weight are not batch axes.
        largest: The limit on any size, lag or count, so that a small file cannot allocate much.
    """

    tensors: Mapping[str, Array]
    ranks: Mapping[str, int]
    largest: int

    def __call__(self, node: Node) -> PyTree:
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
                arguments = {
                    key: self._checked_size(name, key, self(x)) for key, x in nodes.items()
                }
                if _is_neural(CLASSES[name]):
                    return self._build_neural(CLASSES[name], arguments, node["weights"])
                return self._build(CLASSES[name], arguments, nodes)
        raise ValueError(f"it names something that is not on ardist's lists: {node!r:.80}")

    def _checked_size(self, name: str, key: str, value: PyTree) -> PyTree:
        """Returns `value`, the argument `key` of the class `name`. Raises if it is too large."""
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

    def _build_neural(self, cls: type, sizes: dict[str, Any], name: str) -> eqx.Module:
        """Builds a neural network, and fills in its weights from the tensors under `name`."""

        def weight(path: jax.tree_util.KeyPath, _: jax.ShapeDtypeStruct) -> Array:
            return self.tensors[name + jax.tree_util.keystr(path)]

        return jax.tree.map_with_path(weight, _abstract_network(cls, sizes))

    def _build(self, cls: type, arguments: dict[str, PyTree], nodes: dict[str, Node]) -> PyTree:
        """Calls the constructor of a part that is not a neural network.

        `jit` and `vmap` turn numbers into arrays, and add batch axes that a constructor may refuse.
        So the constructor gets only the first member of such an array, and the whole array is put
        in afterwards.
        """
        first_members = {}
        for key, array in arguments.items():
            rank = self.ranks.get(nodes[key]["tensor"]) if eqx.is_array(array) else None
            if rank is not None and array.size and (rank == 0 or cls in _WITHOUT_BATCH_AXES):
                first = jax.device_get(array)[(0,) * (array.ndim - rank)]
                first_members[key] = first if rank else first.item()
        if cls is heads.Joint:
            return cls(*arguments["heads"])
        part = copy.copy(cls(**arguments | first_members))
        for key in first_members:
            object.__setattr__(part, key, arguments[key])
        return part
