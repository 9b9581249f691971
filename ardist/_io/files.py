"""Saves and loads a distribution. docs/files.md describes the formats."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors
import safetensors.numpy

from .._distribution import AutoregressiveDistribution, require_distribution
from .._distribution.access import column_names, require_same_columns
from . import matching
from .contents import Header, Tensors, contents, restore

FORMAT = 2


def save(path: str | os.PathLike[str], d: AutoregressiveDistribution) -> None:
    """Writes `d` to a safetensors file, atomically: its parts, and all its other arguments.

    Those include the prefix, the covariates and the context, which may be your data.
    """
    require_distribution("d", d)
    tensors, header = contents(d)
    entries = {"settings": matching.settings_of(d), "columns": column_names(d), "model": header}
    metadata = {name: json.dumps(x) for name, x in (entries | {"ardist_format": FORMAT}).items()}
    path = Path(path)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.write(safetensors.numpy.save(tensors, metadata))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)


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
        return _alone(path, tensors, header)
    with _blaming(path):
        differences = matching.compare_parts(like, tensors, entries["settings"])
        if header is not None:
            differences |= matching.compare_arguments(like, tensors, header)
    _refuse(path, differences)
    require_same_columns(like, entries.get("columns", {}), str(path))
    loaded = matching.with_saved_weights(like, tensors, header)
    if header is not None:
        with _blaming(path, "does not match `like`"):
            differences = matching.compare_code(loaded, tensors, header)
        _refuse(path, differences)
    return loaded


def _read(path: str | os.PathLike[str]) -> tuple[Tensors, Header]:
    """safetensors refuses a tensor that is larger than the file, before it reads any."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from error
    if (version := metadata.get("ardist_format")) not in ("1", "2"):
        raise ValueError(
            f"{path} has the ardist format {version}, but this release reads formats 1 to "
            f"{FORMAT}. Either `ardist.save` did not write it, or a newer release did: upgrade."
        )
    with _blaming(path):
        names = ("settings", *["model"] * (version != "1"), *{"columns"} & metadata.keys())
        return tensors, {name: json.loads(metadata[name]) for name in names}


def _alone(
    path: str | os.PathLike[str], tensors: Tensors, header: Header | None
) -> AutoregressiveDistribution:
    if header is None:
        lacks = "only the arrays, as format 1 does"
    else:
        with _blaming(path):
            if not header["foreign"]:
                return restore(tensors, header)
            lacks = f"no copy of {', '.join(header['foreign'])}"
    raise ValueError(
        f"{path} holds {lacks}. Pass `like=`: a distribution that is built as the saved one was."
    )


@contextmanager
def _blaming(path: str | os.PathLike[str], what: str = "is damaged") -> Iterator[None]:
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
