"""Compares a file with the distribution `like`, and puts the saved arrays into it."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._data.frames import show
from .._data.labels import Labels, require_same_names
from .._util.arrays import is_float, like_array
from .._util.parameters import is_number
from .._util.weights import weights_of, with_weights
from ..distribution import AutoregressiveDistribution, events_of, labels_of, with_events
from ..networks._encoded import Encoded
from .contents import (
    PARTS,
    Header,
    Tensors,
    as_arrays,
    assemble,
    decoder_of,
    encode_transform,
    is_key,
)
from .fingerprint import fingerprint
from .parts import PUBLIC_CLASSES, Node, constant_name

# For each name that differs, what the file has and what `like` has.
_NEGATIVE_ZERO = re.compile(r"-0\.0\b")
Differences = dict[str, tuple[object, object]]
# The largest difference allowed between the arcsinh of a saved log density and of a recomputed one.
# It leaves room for half precision and for other hardware.
_TOLERANCE = 0.01


def _weight_values(d: AutoregressiveDistribution) -> dict[str, Any]:
    return {
        name: weight.value for name, weight in weights_of(network=d.network, head=d.head).items()
    }


def settings_of(d: AutoregressiveDistribution) -> dict[str, str]:
    """Returns, as text, all besides the weights that gives the parts of `d` their meaning.

    That is the classes and the public static fields of ardist's modules, and every leaf that is a
    plain number or a listed function.
    """
    settings = {}
    weights = _weight_values(d)

    def is_module(node: object) -> bool:
        return isinstance(node, eqx.Module)

    def visit(prefix: str, tree: PyTree) -> None:
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_module):
            name = prefix + jax.tree_util.keystr(path)
            if is_module(node):
                visit_module(name, node)
            elif type(node) in (bool, int, float) and name not in weights:
                settings[name] = str(_rounded(node + 0.0))
            elif (constant := constant_name(node)) is not None:
                settings[name] = constant

    def visit_module(name: str, module: eqx.Module) -> None:
        if type(module) in PUBLIC_CLASSES.values():
            settings[name] = type(module).__name__
        for field in dataclasses.fields(module):
            value = getattr(module, field.name, None)
            if not field.metadata.get("static"):
                visit(f"{name}.{field.name}", value)
            elif type(module).__module__.startswith("ardist.") and field.name[0] != "_":
                settings[f"{name}.{field.name}"] = str(_rounded(value))

    for part in PARTS:
        visit(part, getattr(d, part))
    return settings


def _rounded(setting: PyTree) -> PyTree:
    """Rounds the floats in a setting to float32's digits, so that both precisions agree."""
    return jax.tree.map(
        lambda x: float(f"{np.float32(x):.7g}") if isinstance(x, float) else x, setting
    )


def _describe(value: Any) -> str:
    """Describes the kind and the shape of a weight.

    The width of the dtype is left out, so that a file saved in float32 opens in float64.
    """
    if is_key(value):
        value = jax.random.key_data(value)
    if isinstance(value, float) or is_float(value):
        kind = "float"
    else:
        kind = np.asarray(value).dtype.name.rstrip("0123456789")
    return f"{kind} of shape {np.shape(value)}"


def as_table_of_format_3(
    like: AutoregressiveDistribution, tensors: Tensors, header: Header
) -> AutoregressiveDistribution:
    """Adapts `like` to a table that was first saved in format 3. Other models pass unchanged.

    Such a table has no linear path, but `tabular` now always builds one. So the result takes only
    the inner network from `like`, and the encoding and the head from the file.
    """
    if not isinstance(like.network, Encoded) or header["network"].get("class") != "tabular.network":
        return like
    decode = decoder_of(tensors, header)
    embedding, scales = (decode(header["network"]["arguments"][k]) for k in ("embedding", "scales"))
    network = Encoded(like.network.network, embedding, scales)
    return like.replace(network=network, head=decode(header["head"]))


def compare_parts(
    like: AutoregressiveDistribution, tensors: Tensors, settings: dict[str, str]
) -> Differences:
    """Returns the differences in the weights' kinds and shapes, and in the parts' settings."""
    in_file = {name: _describe(x) for name, x in tensors.items() if name.startswith(PARTS)}
    in_like = {name: _describe(x) for name, x in _weight_values(like).items()}
    like_settings = settings_of(like)
    for name in settings.keys() & like_settings.keys():
        # Settings are compared as text, in which -0.0 would differ from 0.0.
        in_file[name] = _NEGATIVE_ZERO.sub("0.0", settings[name])
        in_like[name] = _NEGATIVE_ZERO.sub("0.0", like_settings[name])
    pairs = {k: (in_file.get(k, "absent"), in_like.get(k, "absent")) for k in in_like | in_file}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def compare_arguments(
    like: AutoregressiveDistribution, tensors: Tensors, header: Header
) -> Differences:
    """Returns the differences in the event shape, the stop token, the order and the transform.

    The length of the series may differ.
    """
    differences: Differences = {}
    saved_shape = tuple(header["event_shape"])
    if len(saved_shape) == like.event_dim and saved_shape[1:] != like.event_shape[1:]:
        differences["event_shape"] = saved_shape, like.event_shape
    if set(np.ravel(header.get("stop_token"))) != set(np.ravel(like.stop_token)):  # type: ignore[arg-type]
        differences["stop_token"] = header.get("stop_token"), like.stop_token
    saved_order = _order_or_default(tensors.get("order"))
    like_order = _order_or_default(like.order)
    are_for_two_lengths = (
        np.ndim(saved_order) and np.ndim(like_order) and len(saved_order.T) != len(like_order.T)
    )
    if not (are_for_two_lengths or np.array_equal(saved_order, like_order)):
        differences["order"] = saved_order, like_order
    like_transform, like_parameters = encode_transform(like, [])
    if like_transform != header["transform"]:
        return differences | {
            "transform": (_outline(header["transform"]), _outline(like_transform))
        }
    for name, like_parameter in like_parameters.items():
        saved_parameter = tensors.get(name, np.array(np.nan))
        if like_parameter.shape != saved_parameter.shape or not np.allclose(
            like_parameter, saved_parameter, rtol=1e-5, atol=0
        ):
            differences[name] = saved_parameter, like_parameter
    return differences


def _order_or_default(order: Array | np.ndarray | None) -> np.ndarray:
    is_default = order is None or (np.diff(order) == 1).all()
    return np.asarray("the default" if is_default else order)


def _outline(node: Node) -> str:
    """Lists the class names and the plain values in an encoded transform, for a message."""
    names = [leaf for leaf in jax.tree.leaves(node) if not str(leaf).startswith("transform")]
    return ", ".join(map(str, names)) or "None"


def compare_code(
    loaded: AutoregressiveDistribution, tensors: Tensors, header: Header
) -> Differences:
    """Returns the first step of the saved test event that `loaded` scores differently.

    A user's functions cannot be compared by name, so they are compared by their results.
    """
    if "fingerprint" not in header:
        return {}
    x, saved_terms = map(np.array, header["fingerprint"])
    try:
        parts = [loaded.network, loaded.head]
        d = assemble(parts, loaded.transform, as_arrays(tensors, header), header)
        loaded_terms = fingerprint(events_of(d), x)[1]
    except (TypeError, ValueError, IndexError):
        if loaded.event_shape == tuple(header["event_shape"]):
            raise
        return {}  # The functions of `like` were written for a series of another length.
    saved_scaled, loaded_scaled = [
        np.arcsinh(np.clip(terms, -1e6, 1e6)) for terms in (saved_terms, loaded_terms)
    ]
    is_same = np.isclose(saved_scaled, loaded_scaled, rtol=0, atol=_TOLERANCE, equal_nan=True)
    if is_same.all():
        return {}
    step = is_same.argmin()
    name = f"your own functions, on step {step} of a test event"
    return {name: (f"{saved_terms[step]:.4g}", f"{loaded_terms[step]:.4g}")}


def with_saved_labels(
    d: AutoregressiveDistribution, like: AutoregressiveDistribution, saved: Labels, path: str
) -> AutoregressiveDistribution:
    """Returns `d` with the labels of `like`, plus the labels that the saved weights are for."""
    like_labels = labels_of(like)
    per_series_parts = [name for name in saved.ids_from if name in PARTS]
    require_same_names(like_labels.names, saved.names, path)
    if like_labels.coding is not None and saved.coding is not None:
        like_labels.coding.with_classes_of(saved.coding)  # This raises if the first classes differ.
    if per_series_parts and like_labels.ids is not None and not like_labels.ids.equals(saved.ids):
        raise ValueError(
            f"The {per_series_parts[0]} in {path} is for the series {show(saved.ids)}, but "
            f"`like` is for {show(like_labels.ids)}."
        )
    saved_names = {
        role: names
        for role, names in saved.names.items()
        if role != "columns" or len(names) == d.event_shape[-1]
    }
    labels = dataclasses.replace(
        like_labels, names=saved_names | like_labels.names, schema=saved.schema
    )
    return with_events(d, events_of(d), labels.with_ids(saved.ids, per_series_parts))


def with_saved_weights(
    like: AutoregressiveDistribution, tensors: Tensors
) -> AutoregressiveDistribution:
    values = [_restore_weight(tensors[name], value) for name, value in _weight_values(like).items()]
    return like.replace(**with_weights(values, network=like.network, head=like.head))


def _restore_weight(tensor: np.ndarray, like: Any) -> Any:
    """Converts a tensor to the type of the weight `like`."""
    if is_key(like):
        return jax.random.wrap_key_data(jnp.asarray(tensor), impl=jax.random.key_impl(like))
    if is_number(like):
        # An unchanged number is kept as it is, so that a `Default` stays a `Default`.
        return like if like == tensor.item() else tensor.item()
    return like_array(tensor, like)
