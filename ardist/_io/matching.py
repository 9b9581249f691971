"""Compares a file with the distribution `like`, and puts the saved arrays into it."""

from __future__ import annotations

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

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
from .parts import PUBLIC, constant_name

# For each name, what the file has and what `like` has.
Differences = dict[str, tuple[Any, Any]]
# Between the arcsinh of two terms. It allows for half precision and for other hardware.
_TOLERANCE = 0.01


def _weights(d: AutoregressiveDistribution) -> dict[str, Any]:
    return {name: w.value for name, w in weights_of(network=d.network, head=d.head).items()}


def settings_of(d: AutoregressiveDistribution) -> dict[str, str]:
    """The classes and public static fields of ardist's own modules, and all plain leaves."""
    found, weights = {}, _weights(d)

    def visit(prefix: str, tree: Any) -> None:
        is_module = lambda node: isinstance(node, eqx.Module)  # noqa: E731
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_module):
            name = prefix + jax.tree_util.keystr(path)
            if is_module(node):
                visit_module(name, node)
            elif type(node) in (bool, int, float) and name not in weights:
                found[name] = str(_rounded(node + 0.0))
            elif (constant := constant_name(node)) is not None:
                found[name] = constant

    def visit_module(name: str, module: eqx.Module) -> None:
        if type(module) in PUBLIC.values():
            found[name] = type(module).__name__
        for field in dataclasses.fields(module):
            value = getattr(module, field.name, None)
            if not field.metadata.get("static"):
                visit(f"{name}.{field.name}", value)
            elif type(module).__module__.startswith("ardist.") and field.name[0] != "_":
                found[f"{name}.{field.name}"] = str(_rounded(value))

    for part in PARTS:
        visit(part, getattr(d, part))
    return found


def _rounded(setting: Any) -> Any:
    return jax.tree.map(
        lambda x: float(f"{np.float32(x):.7g}") if isinstance(x, float) else x, setting
    )


def _describe(value: Any) -> str:
    """Floats of any width match each other, so that a float32 file opens in float64."""
    value = jax.random.key_data(value) if is_key(value) else value
    kind = (
        "float"
        if isinstance(value, float) or is_float(value)
        else np.asarray(value).dtype.name.rstrip("0123456789")
    )
    return f"{kind} of shape {np.shape(value)}"


def as_table_of_format_3(
    like: AutoregressiveDistribution, tensors: Tensors, header: Any
) -> AutoregressiveDistribution:
    """For a table that was first saved without a linear path, which `tabular` no longer builds.

    It takes only the inner network from `like`.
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
    in_file = {name: _describe(x) for name, x in tensors.items() if name.startswith(PARTS)}
    in_like, own = {name: _describe(x) for name, x in _weights(like).items()}, settings_of(like)
    for name in settings.keys() & own.keys():
        in_file[name], in_like[name] = settings[name], own[name]
    pairs = {k: (in_file.get(k, "absent"), in_like.get(k, "absent")) for k in in_like | in_file}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def compare_arguments(
    like: AutoregressiveDistribution, tensors: Tensors, header: Header
) -> Differences:
    """The order, the stop token, the transform, and the shape of all but the series' length."""
    found: Differences = {}
    shape = tuple(header["event_shape"])
    if len(shape) == like.event_dim and shape[1:] != like.event_shape[1:]:
        found["event_shape"] = shape, like.event_shape
    if set(np.ravel(header.get("stop_token"))) != set(np.ravel(like.stop_token)):  # type: ignore[arg-type]
        found["stop_token"] = header.get("stop_token"), like.stop_token
    before, now = (_order_or_default(order) for order in (tensors.get("order"), like.order))
    are_for_two_lengths = np.ndim(before) and np.ndim(now) and len(before.T) != len(now.T)
    if not (are_for_two_lengths or np.array_equal(before, now)):
        found["order"] = before, now
    tree, parameters = encode_transform(like, [])
    if tree != header["transform"]:
        return found | {"transform": (_outline(header["transform"]), _outline(tree))}
    for name, own in parameters.items():
        saved = tensors.get(name, np.array(np.nan))
        if own.shape != saved.shape or not np.allclose(own, saved, rtol=1e-5, atol=0):
            found[name] = saved, own
    return found


def _order_or_default(order: Any) -> np.ndarray:
    is_default = order is None or (np.diff(order) == 1).all()
    return np.asarray("the default" if is_default else order)


def _outline(node: Any) -> str:
    """The names in an encoded transform."""
    names = [leaf for leaf in jax.tree.leaves(node) if not str(leaf).startswith("transform")]
    return ", ".join(map(str, names)) or "None"


def compare_code(
    loaded: AutoregressiveDistribution, tensors: Tensors, header: Header
) -> Differences:
    """A user's own functions have no names to go by, so they must score one event as they did."""
    if "fingerprint" not in header:
        return {}
    x, saved = map(np.array, header["fingerprint"])
    try:
        parts = [loaded.network, loaded.head]
        d = assemble(parts, loaded.transform, as_arrays(tensors, header), header)
        own = fingerprint(events_of(d), x)[1]
    except (TypeError, ValueError, IndexError):
        if loaded.event_shape == tuple(header["event_shape"]):
            raise
        return {}  # They were written for a series of another length.
    before, now = [np.arcsinh(np.clip(terms, -1e6, 1e6)) for terms in (saved, own)]
    if (is_same := np.isclose(before, now, rtol=0, atol=_TOLERANCE, equal_nan=True)).all():
        return {}
    step = is_same.argmin()
    return {
        f"your own functions, on step {step} of a test event": (
            f"{saved[step]:.4g}",
            f"{own[step]:.4g}",
        )
    }


def with_saved_labels(
    d: AutoregressiveDistribution, like: AutoregressiveDistribution, saved: Labels, path: str
) -> AutoregressiveDistribution:
    """`d` with the labels of `like`, and with those that the saved weights are for."""
    own, parts = labels_of(like), [name for name in saved.ids_from if name in PARTS]
    require_same_names(own.names, saved.names, path)
    if own.coding is not None and saved.coding is not None:
        own.coding.with_classes_of(saved.coding)  # It raises if their first classes differ.
    if parts and own.ids is not None and not own.ids.equals(saved.ids):
        raise ValueError(
            f"The {parts[0]} in {path} is for the series {show(saved.ids)}, but `like` is for "
            f"{show(own.ids)}."
        )
    fits = {k: x for k, x in saved.names.items() if k != "columns" or len(x) == d.event_shape[-1]}
    labels = dataclasses.replace(own, names=fits | own.names, schema=saved.schema)
    return with_events(d, events_of(d), labels.with_ids(saved.ids, parts))


def with_saved_weights(
    like: AutoregressiveDistribution, tensors: Tensors
) -> AutoregressiveDistribution:
    values = [_restore(tensors[name], value) for name, value in _weights(like).items()]
    return like.replace(**with_weights(values, network=like.network, head=like.head))


def _restore(tensor: np.ndarray, like: Any) -> Any:
    if is_key(like):
        return jax.random.wrap_key_data(jnp.asarray(tensor), impl=jax.random.key_impl(like))
    if is_number(like):
        return like if like == tensor.item() else tensor.item()  # so that a default stays one
    return like_array(tensor, like)
