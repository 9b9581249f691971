"""Builds the network, the head and the distribution that model a raw data frame."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Hashable, Mapping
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
from ..networks._neural import normal_weights
from .correlations import fit_joint_normal, moments_of
from .marginals import Bounds, fit_marginal


def tabular(
    key: PRNGKeyArray,
    frame: Data,
    *,
    kinds: Mapping[Any, Kind] | None = None,
    bounds: Mapping[Any, tuple[float | None, float | None]] | None = None,
    context: Data | None = None,
    network: Callable[..., Network] = AnyOrder,
    **sizes: Any,
) -> AutoregressiveDistribution:
    """Builds a model of the rows of a data frame, ready for `fit`.

    Each row is one event, and each column is one step. A column is modelled according to its kind:

    | kind | the default for | its values |
    |-|-|-|
    | `"class"` | booleans, text, categoricals, a constant column | up to 1,000 labels |
    | `"integer"` | whole numbers | the integers that the column's dtype holds |
    | `"nonnegative"` | numbers from 0 up, of which at least 1% are 0 | a mass at 0, and a density |
    | `"real"` | other numbers | a density, in the column's units |
    | `"positive"` | none | a density above 0 |

    The labels of a class are those that a categorical declares, or else those that occur.
    `d.classes` lists them. For a rating, pass `kinds={"rating": "class"}`.

    Each number is a mixture of normals, on a scale between linear and logarithmic, and starts near
    the column's marginal distribution. One more component starts at the least squares prediction
    from the row's earlier numbers, so that a linear relation need not be learnt. No density can be
    narrower than its column's rounding.

    The model's methods take frames, and match their columns by name. A missing cell is a gap, which
    `log_prob` integrates out and `impute` fills. `d.to_frame` turns draws back into a frame.

    Args:
        key: The random key for the network's initial weights.
        frame: A pandas, polars or pyarrow frame. Drop any dates, ids and free text first.
        kinds: The kinds of any columns that should not have their default, by column name.
        bounds: `(low, high)` for any columns of numbers, by column name. The column has no mass
            outside them, and None means no bound. By default a column without a negative value has
            no mass below 0, so pass `(None, None)` to allow it negative values.
        context: Numbers of shape `(rows, C)`, in any units, on which each row is conditioned, and
            which are not modelled. To move to other rows, use `d.replace(context=...)`.
        network: The class of a neural network, such as `networks.MADE`. Only the default,
            `networks.AnyOrder`, takes missing cells.
        **sizes: Arguments for `network`. By default the `width` is 128 and the `depth` is 2.

    Returns:
        An untrained `AutoregressiveDistribution` with the event shape `(columns,)`.

    Examples:
        >>> frame = pd.DataFrame({"plan": ["basic", "gold"] * 10, "visits": [1, 9, 0, 7] * 5})
        >>> d = ardist.tabular(jax.random.key(0), frame, width=8)
        >>> d.classes
        {'plan': ('basic', 'gold')}
        >>> d.log_prob(frame).shape
        (20,)
        >>> list(d.to_frame(d.sample(jax.random.key(1), (5,))).columns)
        ['plan', 'visits']
    """
    schema = Schema.of(frame, dict(kinds or {}))
    values = np.asarray(schema.encode("frame", frame))
    num_columns = len(schema.columns)
    column_bounds = _read_bounds(dict(bounds or {}), schema)
    scales, starts = zip(*map(fit_marginal, schema.columns, values.T, column_bounds))
    head = Cells(scales, starts, has_linear_path=True)
    network_key, embedding_key = jax.random.split(as_key(key))

    # Each class of network takes only some of these arguments.
    defaults = {"size": num_columns, "max_steps": num_columns, "width": 128, "depth": 2}
    parameters = inspect.signature(network).parameters
    arguments = {name: size for name, size in defaults.items() if name in parameters}
    context_moments = None
    if context is not None:
        context_moments = _moments_of_context(context, len(values))
        arguments["context_size"] = len(context_moments)
    elif "context_size" in sizes:
        raise TypeError(
            "Pass `context=`, with a row for each row of `frame`, and not `context_size=`."
        )
    out_size = head.num_params - LINEAR_OUTPUTS
    inner = network(**(arguments | sizes), out_size=out_size, in_size=FEATURES, key=network_key)

    num_classes = sum(len(column.classes) for column in schema.columns)
    embedding = normal_weights(embedding_key, (max(num_classes, 1), FEATURES))
    is_number = np.array([column.kind != "class" for column in schema.columns])
    moments, correlation_tril = fit_joint_normal(values, is_number)
    factor = as_array("frame", correlation_tril)
    readout = jnp.zeros((num_columns, out_size + 1, LINEAR_OUTPUTS))
    encoded = Encoded(inner, embedding, scales, factor, readout, moments, context_moments)

    d = AutoregressiveDistribution(encoded, head, num_columns, context=context)
    labels = labels_of(d)
    names = {**labels.names, "columns": schema.names}
    return with_events(d, events_of(d), replace(labels, names=names, schema=schema))


def _read_bounds(bounds: dict[Hashable, Any], schema: Schema) -> list[Bounds | None]:
    """Checks the user's bounds, and returns each column's pair, or None if it was given none.

    A side that has no bound becomes infinite.
    """
    numeric_names = [column.name for column in schema.columns if column.kind != "class"]
    bounds_by_name = {}
    for name, pair in bounds.items():
        if name not in numeric_names:
            raise ValueError(
                f"`bounds` names {name!r}, but the columns of numbers are "
                f"{show(numeric_names, 12)}."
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
        bounds_by_name[name] = low, high
    return [bounds_by_name.get(column.name) for column in schema.columns]


def _moments_of_context(context: Data, num_rows: int) -> Rows:
    """Checks the context, and returns the mean and the sd of each of its columns."""
    values = np.asarray(as_unrounded("context", context), float)
    if values.ndim != 2 or len(values) != num_rows:
        raise ValueError(
            f"`context` must have shape ({num_rows}, C), with a row for each row of `frame`, but "
            f"has {values.shape}. For one column, use `frame[[name]]`."
        )
    if not np.isfinite(values).all():
        raise ValueError(
            f"`context` must be finite, but holds {values[~np.isfinite(values)][0]}. A column with "
            "missing cells belongs in `frame`."
        )
    return moments_of(values)
