"""A distribution as tensors and a header, and back."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import default_float, leading
from .._base.packing import Packed
from .._base.weights import weights_of
from .._distribution import AutoregressiveDistribution
from .._distribution.access import INPUTS, encoded_names, fingerprint, packed_parts, with_names
from . import trees

Tensors = dict[str, np.ndarray]
Header = dict[str, Any]
PARTS = ("network", "head")
# A size that no array in the file accounts for is refused above these.
_LARGEST_SETTING, LARGEST_EVENTS = 2**20, 2**26


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_tensor(value: Any) -> np.ndarray:
    return np.array(jax.random.key_data(value) if is_key(value) else value, order="C")


def encode_transform(d: AutoregressiveDistribution, foreign: list[str]) -> tuple[Any, Tensors]:
    arrays = jax.tree.leaves(d.transform)
    tensors = {f"transform[{i}]": as_tensor(array) for i, array in enumerate(arrays)}
    named = jax.tree.unflatten(jax.tree.structure(d.transform), map(trees.Stored, tensors))
    return trees.encode(named, "transform", foreign), tensors


def contents(d: AutoregressiveDistribution) -> tuple[Tensors, Header]:
    d = d.replace()  # which turns the axes that `vmap` stacked into batch axes
    parts, foreign = {name: getattr(d, name) for name in PARTS}, list[str]()
    tensors = {name: as_tensor(weight.value) for name, weight in weights_of(**parts).items()}
    header = {name: trees.encode(part, name, foreign) for name, part in parts.items()}
    if foreign and not tensors:
        raise ValueError(
            "The network and the head hold no arrays to save. A function hides those that it "
            "closes over: use an Equinox module or `jax.tree_util.Partial`."
        )
    header["transform"], parameters = encode_transform(d, foreign)
    inputs = {name: x for name in INPUTS if (x := getattr(d, name)) is not None}
    elsewhere = [name for name, x in inputs.items() if not _is_here(x)]
    tensors |= parameters | {k: as_tensor(x) for k, x in inputs.items() if k not in elsewhere}
    header |= {
        "foreign": foreign + [f"`{name}` (split over processes)" for name in elsewhere],
        "event_shape": d.event_shape,
        "batch_shape": d.batch_shape,
        "ranks": [part.ranks for part in packed_parts(d)],
        "names": encoded_names(d),
        "float": default_float().name,
    }
    # A listed function may come back as one that is not listed.
    has_code = any(callable(leaf) for leaf in jax.tree.leaves(parts)) or bool(foreign)
    if has_code and not elsewhere and math.prod(d.event_shape) <= LARGEST_EVENTS:
        header["fingerprint"] = [array.tolist() for array in fingerprint(d)]
    return tensors, header


def _is_here(array: Any) -> bool:
    return (
        not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated
    )


def restore(tensors: Tensors, header: Header) -> AutoregressiveDistribution:
    """A distribution of built-in parts."""
    arrays = as_arrays(tensors, header)
    largest = max(_LARGEST_SETTING, sum(tensor.size for tensor in tensors.values()))
    *parts, transform = (trees.decode(header[k], arrays, largest) for k in (*PARTS, "transform"))
    return assemble(parts, transform, arrays, header)


def as_arrays(tensors: Tensors, header: Header) -> dict[str, jax.Array]:
    """Floats of the width that was the default get that of today's."""
    for name, tensor in tensors.items():
        if not tensor.size and math.prod(filter(None, tensor.shape)) > _LARGEST_SETTING:
            raise ValueError(f"its array `{name}` is empty, but has the shape {tensor.shape}")
    return {
        name: jnp.asarray(tensor, float if tensor.dtype.name == header["float"] else None)
        for name, tensor in tensors.items()
    }


def assemble(
    parts: list[Any], transform: Any, arrays: dict[str, jax.Array], header: Header
) -> AutoregressiveDistribution:
    """These parts, on the saved event shape, order and inputs."""
    event_shape, batch_shape = tuple(header["event_shape"]), tuple(header["batch_shape"])
    packed = [Packed.of(part, ranks) for part, ranks in zip(parts, header["ranks"], strict=True)]
    batches = [leading(*array) for part in packed for array in zip(part.arrays, part.ranks)]
    stored = max(array.size for array in arrays.values()) if arrays else 0
    shapes = {"event": event_shape, "batch": np.broadcast_shapes(batch_shape, *batches)}
    for what, shape in shapes.items():
        if math.prod(max(size, 1) for size in shape) > max(LARGEST_EVENTS, stored):
            raise ValueError(
                f"its {what} shape is {shape}, and the limit is {LARGEST_EVENTS:,} entries"
            )
    inputs = {name: arrays.get(name) for name in INPUTS}
    d = AutoregressiveDistribution(packed[0], packed[1], event_shape, transform=transform, **inputs)  # type: ignore[arg-type]
    return with_names(d, header["names"]).expand(batch_shape)
