"""A model of a raw frame."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from .._data.containers import Data, as_array, as_unrounded
from .._data.frames import show
from .._data.kinds import Kind
from .._data.schema import Schema
from .._util.arrays import as_key
from .._util.columns import LINEAR_OUTPUTS, Rows
from ..distribution import AutoregressiveDistribution, events_of, labels_of, with_events
from ..heads._cells import Cells
from ..networks import AnyOrder
from ..networks._encoded import FEATURES, Encoded
from ..networks._interface import Network
from ..networks._neural import normal
from .correlations import joint_normal, moments_of
from .marginals import Bounds, marginal


def tabular(
    key: PRNGKeyArray,
    frame: Any,
    *,
    kinds: Mapping[Any, Kind] | None = None,
    bounds: Mapping[Any, tuple[float | None, float | None]] | None = None,
    context: Data | None = None,
    network: Callable[..., Network] = AnyOrder,
    **sizes: Any,
) -> AutoregressiveDistribution:
    """A distribution of the rows of `frame`, ready for `fit`.

    Each column gets a head, a scale and an input encoding for its kind, and starts from its own
    marginal distribution. Each number also has a linear path from the other numbers. The methods
    then take frames, match their columns by name, and take any missing cell for a gap.
    `d.to_frame` turns draws back into a frame.

    Args:
        key: Seeds the weights.
        frame: A pandas, polars or pyarrow frame. Dates, ids and free text are refused.
        kinds: For some columns, `"class"`, `"integer"`, `"real"`, `"nonnegative"` or `"positive"`.
            By default booleans, text and categoricals are classes, and whole numbers are integers.
            Other numbers are real, or nonnegative if none is below 0 and at least 1% are 0.
        bounds: For some columns of numbers, `(low, high)`, outside which they have no mass. None is
            no bound. By default a column with no negative value has no mass below 0.
        context: `(rows, C)` numbers in any units, on which each row is conditioned. For other rows,
            use `d.replace(context=...)`.
        network: The class of a neural network. Only `AnyOrder` takes missing cells.
        **sizes: Its arguments. By default the `width` is 128 and the `depth` 2.
    """
    schema = Schema.of(frame, dict(kinds or {}))
    values, count = np.asarray(schema.encode("frame", frame)), len(schema.columns)
    ranges = _read_bounds(dict(bounds or {}), schema)
    scales, starts = zip(*map(marginal, schema.columns, values.T, ranges))
    head, keys = Cells(scales, starts, has_linear_path=True), jax.random.split(as_key(key))
    defaults = {"size": count, "max_steps": count, "width": 128, "depth": 2}
    taken = {k: x for k, x in defaults.items() if k in inspect.signature(network).parameters}
    context_moments = None
    if context is not None:
        context_moments = _moments_of_context(context, len(values))
        taken["context_size"] = len(context_moments)
    elif "context_size" in sizes:
        raise TypeError("Pass `context=`, with a row for each of `frame`, and not `context_size=`.")
    out_size = head.num_params - LINEAR_OUTPUTS
    inner = network(**taken | sizes, out_size=out_size, in_size=FEATURES, key=keys[0])
    classes = max(sum(len(column.classes) for column in schema.columns), 1)
    embedding = normal(keys[1], (classes, FEATURES))
    is_number = np.array([column.kind != "class" for column in schema.columns])
    moments, root = joint_normal(values, is_number)
    factor = as_array("frame", root)
    readout = jnp.zeros((count, out_size + 1, LINEAR_OUTPUTS))
    encoded = Encoded(inner, embedding, scales, factor, readout, moments, context_moments)
    d = AutoregressiveDistribution(encoded, head, count, context=context)
    labels = labels_of(d)
    names = {**labels.names, "columns": schema.names}
    return with_events(d, events_of(d), replace(labels, names=names, schema=schema))


def _read_bounds(bounds: dict[Any, Any], schema: Schema) -> list[Bounds | None]:
    """Those of each column, with an infinity for None."""
    numeric = [column.name for column in schema.columns if column.kind != "class"]
    found = {}
    for name, pair in bounds.items():
        if name not in numeric:
            raise ValueError(
                f"`bounds` names {name!r}, but the columns of numbers are {show(numeric, 12)}."
            )
        is_pair = isinstance(pair, tuple | list | np.ndarray) and len(pair) == 2
        if not is_pair or not all(x is None or isinstance(x, numbers.Real) for x in pair):
            raise TypeError(
                f"The `bounds` of {name!r} must be a pair (low, high), each a number or None, but "
                f"got {pair!r}."
            )
        low = -np.inf if pair[0] is None else float(pair[0])
        high = np.inf if pair[1] is None else float(pair[1])
        if not low < high:
            raise ValueError(f"The `bounds` of {name!r} must have low < high, but got {pair!r}.")
        found[name] = low, high
    return [found.get(column.name) for column in schema.columns]


def _moments_of_context(context: Data, rows: int) -> Rows:
    values = np.asarray(as_unrounded("context", context), float)
    if values.ndim != 2 or len(values) != rows:
        raise ValueError(
            f"`context` must have shape ({rows}, C), with a row for each of `frame`, but has "
            f"{values.shape}. For one column, use `frame[[name]]`."
        )
    if not np.isfinite(values).all():
        raise ValueError(
            f"`context` must be finite, but holds {values[~np.isfinite(values)][0]}. A column with "
            "missing cells belongs in `frame`."
        )
    return moments_of(values)
