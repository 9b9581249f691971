"""Converts a distribution to the tensors and the header of a saved file, and back."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree
from numpyro.distributions.transforms import Transform

from .._core.arguments import ALL_ARRAYS, build_events
from .._data.labelled_parameters import parameter_labels, with_parameter_labels
from .._util.arrays import default_float, to_device
from .._util.functions import code_token
from .._util.packing import Packed, unpack
from .._util.weights import weights_of
from ..distribution import AutoregressiveDistribution, events_of, from_events, labels_of, layout_of
from .coding_records import foreign_features
from .fingerprint import fingerprint
from .label_records import decode_axes, decode_labels, encode_axes, encode_labels
from .parts import Decoder, Node, Stored, encode

Tensors = dict[str, np.ndarray]
Header = dict[str, Any]
PARTS = ("network", "head")
_INPUTS = ("order", *ALL_ARRAYS)
# Limits on the sizes that a file may declare, unless it holds that many array entries.
_LARGEST_SETTING = 2**20
_LARGEST_EVENTS = 2**26


def is_key(value: object) -> bool:
    """Returns True if `value` is a typed random key, which a file holds as its raw data."""
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_tensor(value: ArrayLike) -> np.ndarray:
    return np.array(jax.random.key_data(value) if is_key(value) else value, order="C")


def encode_transform(d: AutoregressiveDistribution, foreign: list[str]) -> tuple[Node, Tensors]:
    """Returns the node and tensors of `d.transform`, and adds any foreign object to `foreign`."""
    arrays = jax.tree.leaves(d.transform)
    tensors = {f"transform[{i}]": as_tensor(array) for i, array in enumerate(arrays)}
    with_tensor_names = jax.tree.unflatten(jax.tree.structure(d.transform), map(Stored, tensors))
    return encode(with_tensor_names, "transform", foreign), tensors


def contents(d: AutoregressiveDistribution) -> tuple[Tensors, Header]:
    """Returns the tensors and the header that describe `d`."""
    d = d.replace()  # This turns the axes that `vmap` stacked into batch axes.
    # `foreign` collects the objects that a file cannot describe, which `load` takes from `like=`.
    foreign: list[str] = []
    parts = {name: getattr(d, name) for name in PARTS}
    weights = weights_of(**parts)
    tensors = {name: as_tensor(weight.value) for name, weight in weights.items()}
    header = {name: encode(part, name, foreign) for name, part in parts.items()}
    if foreign and not tensors:
        raise ValueError(
            "The network and the head hold no arrays to save. A function hides those that it "
            "closes over: use an Equinox module or `jax.tree_util.Partial`."
        )
    header["transform"], transform_tensors = encode_transform(d, foreign)
    arrays = {name: unpack(getattr(events_of(d), name)) for name in _INPUTS} | {"order": d.order}
    inputs = {name: x for name, x in arrays.items() if x is not None}
    nonlocal_inputs = [name for name, x in inputs.items() if not _is_local(x)]
    tensors |= transform_tensors
    tensors |= {name: as_tensor(x) for name, x in inputs.items() if name not in nonlocal_inputs}
    labels, label_tensors = encode_labels(labels_of(d))
    tensors |= label_tensors
    foreign_inputs = foreign_features(labels_of(d).coding)
    foreign_inputs += [f"`{name}` (split over processes)" for name in nonlocal_inputs]
    header |= {
        "foreign": foreign + foreign_inputs,
        "event_shape": d.event_shape,
        "batch_shape": d.batch_shape,
        "ranks": dict(zip(weights, events_of(d).network.ranks + events_of(d).head.ranks)),
        "labels": labels | {"weights": encode_axes(parameter_labels(**parts))},
        "covariates_have_gaps": layout_of(d).covariates_have_gaps,
        "stop_token": d.stop_token,
        "float": default_float().name,
    }
    # Built-in functions need a fingerprint too, since `like=` may supply a user's own instead.
    has_code = any(callable(leaf) for leaf in jax.tree.leaves(parts)) or bool(foreign)
    if has_code and not nonlocal_inputs and math.prod(d.event_shape) <= _LARGEST_EVENTS:
        header["fingerprint"] = [array.tolist() for array in fingerprint(events_of(d))]
    return tensors, header


def _is_local(array: ArrayLike) -> bool:
    """Returns True if this process can read the whole array."""
    return (
        not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated
    )


def restore(tensors: Tensors, header: Header) -> AutoregressiveDistribution:
    """Rebuilds a distribution from a file alone. All its parts must be built in."""
    decode = decoder_of(tensors, header)
    arrays = dict(decode.tensors)
    weight_labels = decode_axes(header["labels"].get("weights", {}))
    parts = with_parameter_labels(weight_labels, **{name: decode(header[name]) for name in PARTS})
    return assemble([parts[name] for name in PARTS], decode(header["transform"]), arrays, header)


def decoder_of(tensors: Tensors, header: Header) -> Decoder:
    """Returns the decoder of a file's nodes, with a limit on sizes that suits the file."""
    largest = max(_LARGEST_SETTING, sum(tensor.size for tensor in tensors.values()))
    return Decoder(as_arrays(tensors, header), header["ranks"], largest)


def as_arrays(tensors: Tensors, header: Header) -> dict[str, jax.Array]:
    """Moves tensors to the device. Floats saved at the default precision get the current one."""

    def was_default_float32(tensor: np.ndarray) -> bool:
        return tensor.dtype.name == header["float"] == "float32"

    for name, tensor in tensors.items():
        if not tensor.size and math.prod(filter(None, tensor.shape)) > _LARGEST_SETTING:
            raise ValueError(f"its array `{name}` is empty, but has the shape {tensor.shape}")
    return {
        name: to_device(tensor.astype(default_float()) if was_default_float32(tensor) else tensor)
        for name, tensor in tensors.items()
    }


def assemble(
    parts: list[PyTree], transform: Transform | None, arrays: dict[str, jax.Array], header: Header
) -> AutoregressiveDistribution:
    """Builds a distribution from `parts` (network, head) and the saved shapes and inputs."""
    event_shape = tuple(header["event_shape"])
    batch_shape = tuple(header["batch_shape"])
    packed = []
    for name, part in zip(PARTS, parts):
        default_ranks = zip(weights_of(**{name: part}), Packed.of(part).ranks)
        ranks = [header["ranks"].get(weight, rank) for weight, rank in default_ranks]
        packed.append(Packed.of(part, ranks))
    weight_batch_shapes = [shape for part in packed for shape in part.batch_shapes]
    largest_array = max(array.size for array in arrays.values()) if arrays else 0
    shapes = {"event": event_shape, "batch": np.broadcast_shapes(batch_shape, *weight_batch_shapes)}
    for kind, shape in shapes.items():
        if math.prod(max(size, 1) for size in shape) > max(_LARGEST_EVENTS, largest_array):
            raise ValueError(
                f"its {kind} shape is {shape}, and the limit is {_LARGEST_EVENTS:,} entries"
            )
    inputs: dict[str, Any] = {name: arrays.get(name) for name in _INPUTS}
    inputs |= {
        "transform": transform,
        "stop_token": header.get("stop_token"),
        "covariates_have_gaps": header.get("covariates_have_gaps", False),
    }
    events = build_events(
        packed[0], packed[1], event_shape, token=code_token(*parts, transform), **inputs
    )
    labels = decode_labels(header["labels"], arrays)
    return from_events(events, labels).expand(batch_shape)
