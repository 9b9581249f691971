"""The summary that `fit` prints, and its errors and warnings about data that would mislead it."""

from __future__ import annotations

import math
import warnings

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._util.arrays import is_concrete
from .._util.compiling import quick_jit
from .._util.parameters import Default, hints_of
from .._util.supports import finite_range, has_mass
from .._util.ties import FEWEST_TIES, ties
from .._util.weights import hints_in
from ..distribution import AutoregressiveDistribution, events_of, layout_of
from .losses import Dataset
from .policy import (
    converts_values_to,
    count_entries,
    has_fading_memory,
    has_neural_part,
    is_scale_equivariant,
)
from .unconstrained import WeightValues, all_weights, trainable_names

_MAX_LISTED = 6  # names in one message
_READ_LOGS = "Wrap it: `networks.Transformed(network, jnp.log1p)`."
_USE_TABULAR = "For a table with columns of several kinds, use `ardist.tabular`."
# A neural network cannot learn from values whose typical size or spread is beyond these limits.
_LARGEST_SIZE = 100
_LARGEST_COUNT = 256
_LEAST_SPREAD = 0.01
_LARGEST_RAW_COUNT = 30  # A neural network that reads a larger count as it is gets a warning.
# A repeated value is a spike if its density, spread over the gap around it, has this much mass.
_SPIKE_MASS = 5
_MAX_COLUMNS_SEARCHED = 2000  # for spikes
_FEWEST_TABLE_ROWS = 30  # With fewer events than this, all the positions are taken as one column.


def describe(d: AutoregressiveDistribution, trained: WeightValues) -> str:
    """Returns the summary that names the weights that are trained, and those that are not."""
    count = count_entries(trained)
    noun = "number" if count == 1 else "numbers"
    text = f"fit trains {count:,} {noun}: {_listed(list(trained))}."
    frozen = [name for name in trainable_names(d) if name not in trained]
    if frozen:
        text += f"\nIt keeps these fixed, as `trainable` does not name them: {_listed(frozen)}."
    defaults = [
        f"{name} = {value:g}"
        for name, (value, _) in all_weights(d).items()
        if isinstance(value, Default)
    ]
    if defaults:
        text += f"\nIt keeps the defaults: {_listed(defaults)}. Pass a value to train one."
    return text


def _listed(names: list[str]) -> str:
    text = ", ".join(names[:_MAX_LISTED])
    if len(names) > _MAX_LISTED:
        text += f" and {len(names) - _MAX_LISTED} more"
    return text


def _real_values(data: Dataset) -> np.ndarray | None:
    """Returns the values as `(events, positions)`, with NaN where one is discrete or not scored.

    Returns None unless the steps are concrete, continuous scalars that `tabular` has not encoded.
    """
    d = data.d
    if (
        d.step_shape
        or d.is_discrete
        or converts_values_to(d, "encoded")
        or not is_concrete(d, data.values)
    ):
        return None
    is_real = np.asarray(d.counted) & ~np.asarray(has_mass(d.support.base_constraint, data.values))
    values = np.where(is_real, np.asarray(data.values, float), np.nan)
    return np.broadcast_to(values, data.shape + layout_of(d).position_shape).reshape(
        -1, data.num_steps
    )


def _typical_sizes(columns: np.ndarray) -> np.ndarray:
    """Returns the median absolute value of each column, ignoring NaN."""
    return np.ma.median(np.ma.masked_invalid(np.abs(columns)), 0).filled(0)


def refuse_raw_scales(data: Dataset) -> None:
    """Raises if a neural network would read values that are far from 1 in size.

    The network starts from weights that suit values of about 1, and training moves them slowly.
    """
    d = data.d
    network = events_of(d).adapted_network
    for name in ("covariates", "context"):
        if name == "context" and converts_values_to(
            d, "encoded"
        ):  # `tabular` standardises its context.
            continue
        inputs = getattr(d, name)
        if inputs is not None and inputs.size and is_concrete(inputs):
            sizes = _typical_sizes(np.asarray(inputs).reshape(-1, inputs.shape[-1]))
            if sizes.max() > _LARGEST_SIZE:
                raise ValueError(
                    f"Column {sizes.argmax()} of `{name}` is typically {sizes.max():.4g}, but a "
                    "neural network cannot learn from values so far from 1. Standardise it."
                )
    if network.traits.vocab_size or converts_values_to(d, "encoded") or not is_concrete(data):
        return
    # An output that is a loc must be as large as the data. Under a head with other outputs, large
    # values do no harm if the network reads them transformed, for example as logs.
    link = hints_of(d.head).link
    is_transformed = hints_of(network).reads == "transformed"
    if is_transformed and (d.is_discrete or link is not None):
        return
    raw_values = data.on_the_models_scale()
    assert raw_values is not None  # The data are concrete.
    values = np.ma.masked_invalid(raw_values).reshape(-1, data.num_steps, math.prod(d.step_shape))
    is_table = (
        len(values) >= _FEWEST_TABLE_ROWS
        and network.traits.memory is None
        and not has_fading_memory(d)
    )
    columns = values.reshape(len(values), -1) if is_table else values.reshape(-1, values.shape[-1])
    sizes = _typical_sizes(columns)
    spreads = columns.std(0).filled(0)
    if d.is_discrete or link == "log":
        is_badly_scaled = sizes > _LARGEST_COUNT
        advice = _READ_LOGS
    else:
        is_small = (spreads > 0) & (spreads < _LEAST_SPREAD) & (columns.count(0) >= FEWEST_TIES)
        largest = np.ma.filled(abs(columns).max(0), 0)
        # A nearly constant column, such as an image's corner, is harmless beside ordinary ones.
        is_small &= (largest < 10 * spreads + sizes) | is_small.all()
        is_badly_scaled = (np.maximum(sizes, spreads) > _LARGEST_SIZE) | is_small
        advice = (
            "Give the distribution `transform=AffineTransform(x.mean(0), x.std(0))`. For series "
            "on many scales, wrap the network in `networks.Scaled`."
        )
        if layout_of(d).has_masses:
            advice = _USE_TABULAR
    if is_badly_scaled.any() and not is_scale_equivariant(data):
        column = is_badly_scaled.argmax()
        location = f" in column {column}" if columns.shape[1] > 1 else ""
        raise ValueError(
            f"The network would read a mean of {columns[:, column].mean():.3g} and an sd of "
            f"{spreads[column]:.3g}{location}, but a neural network cannot learn from values so "
            f"far from 1. {advice}"
        )
    if not is_transformed:
        _warn_of_raw_integers(d, raw_values)


def _warn_of_raw_integers(d: AutoregressiveDistribution, values: np.ndarray) -> None:
    """Warns if a neural network reads classes or large counts as plain numbers.

    Such a model is valid but weak: it depends on the coding of the classes, and its draws of counts
    may explode.
    """
    num_classes = max((hints.num_classes for hints in hints_in(d.head)), default=0)
    is_count = np.asarray(has_mass(events_of(d).step_support, 1))
    is_count = np.broadcast_to(is_count, d.shape()).reshape(*d.batch_shape, *values.shape[-2:])
    if num_classes > 2:
        inputs = "classes as numbers"
        advice = f"Build it with `vocab_size={num_classes}`."
    elif not finite_range(d.support) and (values * is_count > _LARGEST_RAW_COUNT).any():
        inputs = "raw counts"
        advice = _READ_LOGS
    else:
        return
    if has_neural_part(d):
        if events_of(d).adapted_head.traits.num_positions:
            advice = _USE_TABULAR
        warnings.warn(f"The network reads {inputs}, and so will fit poorly. {advice}", stacklevel=4)


def refuse_unseen_positions(data: Dataset) -> None:
    """Raises if the network has weights for a position that no row of `data` has observed."""
    d = data.d
    has_value = events_of(d).has_value
    if not events_of(d).adapted_network.traits.reads_positions or not is_concrete(has_value):
        return
    has_value = np.broadcast_to(has_value, d.batch_shape + layout_of(d).position_shape)
    unseen = np.flatnonzero(~has_value.reshape(-1, data.num_steps).any(0))
    if unseen.size:
        raise ValueError(
            f"No row of `data` has a value at position {_listed([str(i) for i in unseen])}, so "
            "the model's draws and densities there would mean nothing. Drop such columns."
        )


def _step_log_probs(data: Dataset) -> np.ndarray:
    """Returns the log density of each step. It works in mini-batches, to limit the memory used."""
    if data.num_batches == 1:
        return np.asarray(data.d.step_log_probs(data.values))
    by_batch = np.stack([_batch_step_log_probs(data, i) for i in range(data.num_batches)], 1)
    return by_batch.reshape(-1, *by_batch.shape[2:])[: data.num_rows]


@quick_jit
def _batch_step_log_probs(data: Dataset, i: int) -> Array:
    batch = data.batch(data.d, jnp.full(data.batch_size, i), None)
    return batch.d.step_log_probs(batch.values)


def warn_of_spikes(data: Dataset) -> None:
    """Warns if the fitted density has collapsed onto a value that the data repeat.

    A density can grow without limit at a repeated value. Early stopping does not prevent that,
    since the held-out rows hold the value too.
    """
    values = _real_values(data)
    if values is None:
        return
    is_pooled = len(values) < _FEWEST_TABLE_ROWS
    columns = values.reshape(1, -1) if is_pooled else values.T
    stride = math.ceil(len(columns) / _MAX_COLUMNS_SEARCHED)
    searched_columns = range(0, len(columns), stride)
    repeats = [(i, *tie) for i in searched_columns for tie in ties(columns[i])]
    if not repeats:
        return
    log_probs = _step_log_probs(data)
    log_probs = log_probs.reshape(1, -1) if is_pooled else log_probs.reshape(values.shape).T
    for i, value, gap in repeats:
        is_tied = columns[i] == value
        if np.median(log_probs[i][is_tied]) + np.log(gap) > np.log(_SPIKE_MASS):
            location = "" if is_pooled else f" at position {i}"
            warnings.warn(
                f"The density has collapsed onto the value {value:g}, which `data` holds "
                f"{is_tied.sum()} times{location}. So `log_prob` rewards that spike, and is no "
                "measure of fit. Dequantise rounded values with uniform noise, or for a table, use "
                "`ardist.tabular`. For zeros use `heads.Hurdle`, and for padding pass `lengths=`.",
                stacklevel=3,
            )
            return
