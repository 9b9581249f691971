"""Saves and loads the arrays of a network and a head.

Format 1 is a safetensors file with one tensor per array, named as in `weights_of`. Its metadata
holds `ardist_format`, and `settings`: the classes, and the constructor arguments such as lags or
bin edges, that change what the arrays mean without changing their shapes. If the inputs'
columns have names, `columns` lists them.
"""

import dataclasses
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from .. import filters, heads, networks
from .._base.arrays import is_float
from .._base.weights import weights_of, with_weights
from .._distribution import (
    AutoregressiveDistribution,
    column_names,
    require_distribution,
    require_same_columns,
)

FORMAT = 1
_PUBLIC = {
    getattr(module, name) for module in (filters, heads, networks) for name in module.__all__
}


def save(path: str | os.PathLike[str], d: AutoregressiveDistribution) -> None:
    """Writes the arrays of `d.network` and `d.head` to a safetensors file, atomically."""
    require_distribution("d", d)
    arrays = {
        name: _as_tensor(weight.value)
        for name, weight in weights_of(network=d.network, head=d.head).items()
    }
    if not arrays:
        raise ValueError(
            "The network and the head hold no arrays to save. A function hides those that it "
            "closes over: use an Equinox module or `jax.tree_util.Partial`."
        )
    metadata = {"ardist_format": str(FORMAT), "settings": json.dumps(_settings(d))}
    if names := column_names(d):
        metadata["columns"] = json.dumps(names)
    path = Path(path)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.write(safetensors.numpy.save(arrays, metadata))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)


def load(
    path: str | os.PathLike[str], like: AutoregressiveDistribution
) -> AutoregressiveDistribution:
    """`like`, with the arrays that `save` wrote. Its order, prefix and other inputs stay."""
    require_distribution("like", like)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            saved = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from error
    if (version := metadata.get("ardist_format")) != str(FORMAT):
        raise ValueError(
            f"{path} has the ardist format {version}, but this release reads format {FORMAT}. "
            "Either `ardist.save` did not write it, or a newer release did: upgrade."
        )
    parts = {"network": like.network, "head": like.head}
    current = {name: weight.value for name, weight in weights_of(**parts).items()}
    in_file, in_like = (
        {name: _describe(value) for name, value in arrays.items()} for arrays in (saved, current)
    )
    settings, own_settings = json.loads(metadata["settings"]), _settings(like)
    for name in settings.keys() & own_settings.keys():
        in_file[name], in_like[name] = settings[name], own_settings[name]
    differences = [
        f"\n  {name}: {in_file.get(name, 'absent')} in the file, "
        f"{in_like.get(name, 'absent')} in `like`"
        for name in in_like | in_file
        if in_file.get(name) != in_like.get(name)
    ]
    if differences:
        raise ValueError(
            f"{path} does not match `like`; build it as the saved one was:" + "".join(differences)
        )
    require_same_columns(like, json.loads(metadata.get("columns", "{}")), str(path))
    values = [_restore(saved[name], value) for name, value in current.items()]
    return like.replace(**with_weights(values, **parts))


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _as_tensor(value: Any) -> np.ndarray:
    return np.array(jax.random.key_data(value) if _is_key(value) else value, order="C")


def _describe(value: Any) -> str:
    """Floats of any width match each other, so that a float32 file opens in float64."""
    value = jax.random.key_data(value) if _is_key(value) else value
    kind = (
        "float"
        if isinstance(value, float) or is_float(value)
        else np.asarray(value).dtype.name.rstrip("0123456789")
    )
    return f"{kind} of shape {np.shape(value)}"


def _restore(tensor: np.ndarray, like: Any) -> Any:
    if _is_key(like):
        return jax.random.wrap_key_data(jnp.asarray(tensor), impl=jax.random.key_impl(like))
    if type(like) in (int, float):
        return tensor.item()
    return jnp.asarray(tensor, jax.dtypes.canonicalize_dtype(like.dtype))


def _settings(d: AutoregressiveDistribution) -> dict[str, str]:
    """The classes and public static fields of ardist's own modules."""
    found = {}

    def visit(prefix: str, tree: Any) -> None:
        for path, node in jax.tree.leaves_with_path(
            tree, is_leaf=lambda n: isinstance(n, eqx.Module)
        ):
            if not isinstance(node, eqx.Module):
                continue
            if type(node) in _PUBLIC:
                found[prefix + jax.tree_util.keystr(path)] = type(node).__name__
            for field in dataclasses.fields(node):
                name, value = (
                    f"{prefix}{jax.tree_util.keystr(path)}.{field.name}",
                    getattr(node, field.name, None),
                )
                if not field.metadata.get("static"):
                    visit(name, value)
                elif type(node).__module__.startswith("ardist.") and field.name[0] != "_":
                    found[name] = str(_rounded(value))

    for part in ("network", "head"):
        visit(part, getattr(d, part))
    return found


def _rounded(setting: Any) -> Any:
    return jax.tree.map(
        lambda x: float(f"{np.float32(x):.7g}") if isinstance(x, float) else x, setting
    )
