"""`save` and `load`, and the layout of the file that they write and read.

The file's metadata has these entries, of which all but the checksum are JSON:

- `ardist_format`: the number of the format.
- `settings`: the classes and static settings, which are compared with those of `like`.
- `model`: the header, from format 2 on. In format 4 its labels are in a tensor.
- `checksum`: the SHA-256 of everything else, from format 3 on.
"""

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
# The labels are JSON inside a tensor, because safetensors limits the metadata to 100 MB.
_LABELS_TENSOR = "labels"


def save(path: str | os.PathLike[str], d: AutoregressiveDistribution) -> None:
    """Writes a distribution to a safetensors file.

    The file holds the network, the head and all the distribution's other arguments. **Those may be
    your data**: the prefix, the covariates with any future rows, the context, and the ids, dates
    and class labels. Your own functions and classes are not stored, only their arrays, so `load`
    then needs `like=`.

    The file uses no pickle, and has a checksum. Each array is one tensor, named as its attribute
    is, such as `network.layers[0].weight`. Every later release of ardist can read the file. A time
    zone must have a name, and a frequency must be one of pandas' own.

    Args:
        path: Where to write. The write is atomic. If a file is already there, it is replaced and
            its mode is kept. A symbolic link is followed.
        d: The distribution.

    Examples:
        >>> from ardist import AutoregressiveDistribution, heads, networks
        >>> d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), 3, prefix=[2.0])
        >>> ardist.save("model.safetensors", d)
        >>> loaded = ardist.load("model.safetensors")
        >>> print(loaded.network.coef, loaded.prefix)
        [0.5] [2.]
    """
    require_distribution("d", d)
    tensors, header = contents(d)
    tensors[_LABELS_TENSOR] = np.frombuffer(json.dumps(header.pop("labels")).encode(), np.uint8)
    entries = {"settings": matching.settings_of(d), "model": header, "ardist_format": FORMAT}
    metadata = {name: json.dumps(entry) for name, entry in entries.items()}
    metadata["checksum"] = checksum(tensors, metadata)
    _write_atomically(Path(path).resolve(), safetensors.numpy.save(tensors, metadata))


def _write_atomically(path: Path, content: bytes) -> None:
    # `tempfile` would create a file that only its owner can read, and on Windows it would stay so.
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
    """Returns the SHA-256 of a file's tensors and of its metadata, except the checksum itself."""
    texts = {name: text for name, text in metadata.items() if name != "checksum"}
    layout = {name: (tensor.dtype.name, tensor.shape) for name, tensor in tensors.items()}
    digest = hashlib.sha256(json.dumps([texts, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].tobytes())
    return digest.hexdigest()


def load(
    path: str | os.PathLike[str], like: AutoregressiveDistribution | None = None
) -> AutoregressiveDistribution:
    """Reads a distribution that `save` wrote, in this release or an earlier one.

    Loading imports nothing and runs no code that the file chooses. A file opens without `like` if
    it holds only:

    - the parts in `networks`, `heads` and `filters`, which may be tempered or constrained, and what
      `tabular` builds;
    - the functions `abs`, `arcsinh`, `cbrt`, `exp`, `log`, `log10`, `log1p`, `sign`, `sqrt`,
      `square` and `tanh` of `jax.numpy`;
    - the calendar covariates in `features`;
    - `BoxCox`, and NumPyro's affine, exp, power, sigmoid, softplus and identity transforms, with
      their inverses and compositions.

    A damaged file is refused. So is one that declares a lag or a size above 2^20, or an event or a
    batch above 2^26 entries, unless its arrays are that large. Arrays in float64 are rounded to
    JAX's precision: to keep all their digits, call `numpyro.enable_x64()` first.

    Args:
        path: The file to read.
        like: A distribution that is built as the saved one was. It is needed if the saved one had
            functions or classes of your own, and for a file of format 1. Its classes, shapes,
            settings, order and transform must match the saved ones. Your own functions must also
            give the saved log densities, to within about 1%, on 32 steps of a stored test event. A
            file of format 1 cannot check the order, the transform or the functions.

    Returns:
        The saved distribution. With `like`, it is `like` with the saved weights, so the length, the
        prefix and the other inputs are those of `like`. Use `replace` to move a loaded model to a
        new series.

    Examples:
        A network with a function of your own needs `like`, whose weights are then replaced.

        >>> from ardist import AutoregressiveDistribution, heads, networks
        >>> def build(coef):
        ...     network = networks.Transformed(networks.AR([coef]), lambda x: x / 10)
        ...     return AutoregressiveDistribution(network, heads.Gaussian(1.0), 3)
        >>> ardist.save("model.safetensors", build(0.5))
        >>> loaded = ardist.load("model.safetensors", like=build(0.0))
        >>> print(loaded.network.network.coef)
        [0.5]
    """
    if like is not None:
        require_distribution("like", like)
    tensors, entries = _read_file(path)
    header = entries.get("model")
    if like is None:
        return _load_without_like(path, tensors, header)
    if entries["ardist_format"] < 3:
        like = migrations.with_old_defaults(like)
    with _reported_as_fault_of(path):
        if header is not None and "network.factor" not in tensors:
            like = matching.as_table_of_format_3(like, tensors, header)
        differences = matching.compare_parts(like, tensors, entries["settings"])
        if header is not None:
            differences |= matching.compare_arguments(like, tensors, header)
    _refuse_differences(path, differences)
    with _reported_as_fault_of(path):
        saved_labels = Labels() if header is None else decode_labels(header["labels"], tensors)
    loaded = matching.with_saved_weights(like, tensors)
    loaded = matching.with_saved_labels(loaded, like, saved_labels, str(path))
    if header is not None:
        with _reported_as_fault_of(path, "does not match `like`"):
            differences = matching.compare_code(loaded, tensors, header)
        _refuse_differences(path, differences)
    return loaded


def _read_file(path: str | os.PathLike[str]) -> tuple[Tensors, Header]:
    """Returns a file's tensors and its metadata's entries, migrated to the current format.

    safetensors refuses a tensor that claims to be larger than the file, before it reads any.
    """
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:
        raise ValueError(
            f"{path} is damaged or truncated, or is not a safetensors file: {error}"
        ) from error
    version = metadata.get("ardist_format")
    if version not in ("1", "2", "3", "4"):
        raise ValueError(
            f"{path} has the ardist format {version}, but this release reads formats 1 to "
            f"{FORMAT}. If a newer release wrote it, upgrade ardist. Otherwise the file is "
            "damaged, or `ardist.save` did not write it."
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
            labels = json.loads(tensors.pop(_LABELS_TENSOR).tobytes())
            entries["model"] = json.loads(metadata["model"]) | {"labels": labels}
        return tensors, entries


def _load_without_like(
    path: str | os.PathLike[str], tensors: Tensors, header: Header | None
) -> AutoregressiveDistribution:
    if header is None:
        holdings = "only the arrays, as format 1 does"
    else:
        with _reported_as_fault_of(path):
            if not header["foreign"]:
                return restore(tensors, header)
            holdings = f"no copy of {', '.join(header['foreign'])}"
    raise ValueError(
        f"{path} holds {holdings}. Pass `like=`: a distribution that is built as the saved one was."
    )


@contextmanager
def _reported_as_fault_of(
    path: str | os.PathLike[str], complaint: str = "is damaged"
) -> Iterator[None]:
    """Turns an error that a malformed file could cause into a `ValueError` that names the file."""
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
        raise ValueError(f"{path} {complaint}: {type(error).__name__}: {error}") from error


def _refuse_differences(path: str | os.PathLike[str], differences: matching.Differences) -> None:
    if differences:
        lines = (
            f"\n  {name}: {in_file} in the file, {in_like} in `like`"
            for name, (in_file, in_like) in differences.items()
        )
        raise ValueError(
            f"{path} does not match `like`. Build it as the saved one was, and `replace` what "
            "should differ afterwards:" + "".join(lines)
        )
