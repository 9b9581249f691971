"""A model of a raw frame."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._data.kinds import Kind
from .._data.labels import Labels
from .._data.schema import Schema
from .._util.arrays import as_key
from ..distribution import AutoregressiveDistribution, events_of, with_events
from ..heads._cells import Cells
from ..networks import AnyOrder
from ..networks._encoded import FEATURES, Encoded
from ..networks._interface import Network
from ..networks._neural import normal
from .marginals import marginal


def tabular(
    key: PRNGKeyArray,
    frame: Any,
    *,
    kinds: Mapping[Any, Kind] | None = None,
    network: Callable[..., Network] = AnyOrder,
    **sizes: Any,
) -> AutoregressiveDistribution:
    """A distribution of the rows of `frame`, ready for `fit`.

    Each column gets a head, a scale and an input encoding for its kind, and starts from its own
    marginal distribution. The methods then take frames, match their columns by name, and take any
    missing cell for a gap. `d.to_frame` turns draws back into a frame.

    Args:
        key: Seeds the weights.
        frame: A pandas, polars or pyarrow frame. Dates, ids and free text are refused.
        kinds: For some columns, `"class"`, `"integer"`, `"real"`, `"nonnegative"` or `"positive"`.
            By default booleans, text and categoricals are classes, and whole numbers are integers.
            Other numbers are real, or nonnegative if none is below 0 and at least 1% are 0.
        network: The class of a neural network. Only `AnyOrder` takes missing cells.
        **sizes: Its arguments. By default the `width` is 128 and the `depth` 2.
    """
    schema = Schema.of(frame, dict(kinds or {}))
    values, count = np.asarray(schema.encode("frame", frame)), len(schema.columns)
    scales, starts = zip(*map(marginal, schema.columns, values.T))
    head, keys = Cells(scales, starts), jax.random.split(as_key(key))
    defaults = {"size": count, "max_steps": count, "width": 128, "depth": 2}
    taken = {k: x for k, x in defaults.items() if k in inspect.signature(network).parameters}
    inner = network(**taken | sizes, out_size=head.num_params, in_size=FEATURES, key=keys[0])
    classes = max(sum(len(column.classes) for column in schema.columns), 1)
    encoded = Encoded(inner, normal(keys[1], (classes, FEATURES)), scales)
    d = AutoregressiveDistribution(encoded, head, count)
    return with_events(d, events_of(d), Labels(names={"columns": schema.names}, schema=schema))
