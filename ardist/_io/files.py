"""Saves and loads a distribution. docs/files.md describes the formats."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from .._data.labels import Labels
from ..distribution import AutoregressiveDistribution, require_distribution
from . import matching, migrations
from .contents import Header, Tensors, contents, restore
from .label_records import decode_labels

FORMAT = 4
_LABELS = "labels"  # a tensor of JSON, because safetensors limits the header to 100 MB


def save(path: str | os.PathLike[str], d: AutoregressiveDistribution) -> None:
    """Writes `d` to a safetensors file, atomically: its network, head and other arguments.

    Those include the prefix, the covariates and the context, which may be your data. A file that is
    there already keeps its mode, and a link is followed.
    """
    require_distribution("d", d)
    tensors, header = contents(d)
    tensors[_LABELS] = np.frombuffer(json.dumps(header.pop("labels")).encode(), np.uint8)
    entries = {"settings": matching.settings_of(d), "model": header}
    metadata = {name: json.dumps(x) for name, x in (entries | {"ardist_format": FORMAT}).items()}
    metadata["checksum"] = checksum(tensors, metadata)
    _write_atomically(Path(path).resolve(), safetensors.numpy.save(tensors, metadata))


def _write_atomically(path: Path, content: bytes) -> None:
    # A file from `tempfile` would be for its owner alone, and on Windows would stay so.
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def checksum(tensors: Tensors, metadata: dict[str, str]) -> str:
    """The SHA-256 of all else that a file holds."""
    texts = {name: text for name, text in metadata.items() if name != "checksum"}
    layout = {name: (tensor.dtype.name, tensor.shape) for name, tensor in tensors.items()}
    digest = hashlib.sha256(json.dumps([texts, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].tobytes())
    return digest.hexdigest()


def load(
    path: str | os.PathLike[str], like: AutoregressiveDistribution | None = None
) -> AutoregressiveDistribution:
    """The distribution that `save` wrote. It imports and runs nothing that the file chooses.

    Args:
        path: The file.
        like: Needed for your own functions and classes, and for a file of format 1. The result is
            `like` with the saved arrays: its length, prefix and other inputs stay. It is refused if
            its parts, its order or its transform differ from the saved ones.
    """
    if like is not None:
        require_distribution("like", like)
    tensors, entries = _read(path)
    header = entries.get("model")
    if like is None:
        return _load_alone(path, tensors, header)
    like = like if entries["ardist_format"] >= 3 else migrations.with_old_defaults(like)
    with _reported_as_fault_of(path):
        if header is not None and "network.factor" not in tensors:
            like = matching.as_table_of_format_3(like, tensors, header)
        differences = matching.compare_parts(like, tensors, entries["settings"])
        if header is not None:
            differences |= matching.compare_arguments(like, tensors, header)
    _refuse(path, differences)
    with _reported_as_fault_of(path):
        saved = Labels() if header is None else decode_labels(header["labels"], tensors)
    loaded = matching.with_saved_labels(
        matching.with_saved_weights(like, tensors), like, saved, str(path)
    )
    if header is not None:
        with _reported_as_fault_of(path, "does not match `like`"):
            differences = matching.compare_code(loaded, tensors, header)
        _refuse(path, differences)
    return loaded


def _read(path: str | os.PathLike[str]) -> tuple[Tensors, Header]:
    """safetensors refuses a tensor that is larger than the file, before it reads any."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:
        raise ValueError(
            f"{path} is damaged or truncated, or is not a safetensors file: {error}"
        ) from error
    if (version := metadata.get("ardist_format")) not in ("1", "2", "3", "4"):
        raise ValueError(
            f"{path} has the ardist format {version}, but this release reads formats 1 to "
            f"{FORMAT}. Either `ardist.save` did not write it, or a newer release did: upgrade. Or "
            "else it is damaged."
        )
    has_checksum = version not in ("1", "2") or "checksum" in metadata
    if has_checksum and metadata.get("checksum") != checksum(tensors, metadata):
        raise ValueError(
            f"{path} is damaged: its contents do not match its checksum. Restore it from a copy."
        )
    with _reported_as_fault_of(path):
        entries = {name: json.loads(metadata[name]) for name in ("ardist_format", "settings")}
        if version == "2":
            entries["model"] = migrations.from_format_2(json.loads(metadata["model"]), tensors)
        elif version == "3":
            entries["model"] = migrations.from_format_3(json.loads(metadata["model"]))
            entries["settings"] = migrations.without_scales_of_columns(entries["settings"])
            tensors = migrations.with_stopped_prefix(entries["model"], tensors)
        elif version != "1":
            labels = json.loads(tensors.pop(_LABELS).tobytes())
            entries["model"] = json.loads(metadata["model"]) | {"labels": labels}
        return tensors, entries


def _load_alone(
    path: str | os.PathLike[str], tensors: Tensors, header: Header | None
) -> AutoregressiveDistribution:
    if header is None:
        lacks = "only the arrays, as format 1 does"
    else:
        with _reported_as_fault_of(path):
            if not header["foreign"]:
                return restore(tensors, header)
            lacks = f"no copy of {', '.join(header['foreign'])}"
    raise ValueError(
        f"{path} holds {lacks}. Pass `like=`: a distribution that is built as the saved one was."
    )


@contextmanager
def _reported_as_fault_of(path: str | os.PathLike[str], what: str = "is damaged") -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RuntimeError,
    ) as error:
        raise ValueError(f"{path} {what}: {type(error).__name__}: {error}") from error


def _refuse(path: str | os.PathLike[str], differences: matching.Differences) -> None:
    if differences:
        lines = (f"\n  {k}: {a} in the file, {b} in `like`" for k, (a, b) in differences.items())
        raise ValueError(
            f"{path} does not match `like`. Build it as the saved one was, and `replace` what "
            "should differ afterwards:" + "".join(lines)
        )
