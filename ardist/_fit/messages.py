"""What `fit` tells its user: what it trains, and what in the data would mislead it."""

from __future__ import annotations

import math
import warnings
from typing import Any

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
from .policy import count_numbers, forgets, has_neural_part, is_scale_equivariant, reads
from .unconstrained import all_weights, given_weights

_LISTED, _FEW_COUNTS = 6, 30
_READ_LOGS = "Wrap it: `networks.Transformed(network, jnp.log1p)`."
_USE_TABULAR = "For a table with columns of several kinds, use `ardist.tabular`."
_LARGEST_SIZE, _LARGEST_COUNT, _LEAST_SPREAD = 100, 256, 0.01
# A spike: the density at a repeated value would give this much mass to the gap around it.
_SPIKE = 5
_MOST_COLUMNS = 2000
_TABLE = 30  # With fewer events than this, all positions are taken as one column.


def describe(d: AutoregressiveDistribution, trained: dict[str, Any]) -> str:
    """The weights that are trained and those that are not, by name."""
    count = count_numbers(trained)
    text = f"fit trains {count:,} number{'s' * (count != 1)}: {_listed(list(trained))}."
    if others := [name for name in given_weights(d) if name not in trained]:
        text += f"\nIt leaves what `trainable` does not name: {_listed(others)}."
    defaults = [f"{k} = {x:g}" for k, (x, _) in all_weights(d).items() if isinstance(x, Default)]
    if defaults:
        text += f"\nIt leaves the defaults: {_listed(defaults)}. Pass a value to train one."
    return text


def _listed(names: list[str]) -> str:
    rest = len(names) - _LISTED
    return ", ".join(names[:_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def _real_values(data: Dataset) -> np.ndarray | None:
    """`(events, positions)` of scalar steps: NaN where a value is discrete, or does not count."""
    d = data.d
    if d.step_shape or d.is_discrete or reads(d, "encoded") or not is_concrete(d, data.values):
        return None
    is_real = np.asarray(d.counted) & ~np.asarray(has_mass(d.support.base_constraint, data.values))
    values = np.where(is_real, np.asarray(data.values, float), np.nan)
    return np.broadcast_to(values, data.shape + layout_of(d).position_shape).reshape(-1, data.steps)


def _typical_sizes(columns: np.ndarray) -> np.ndarray:
    return np.ma.median(np.ma.masked_invalid(np.abs(columns)), 0).filled(0)


def refuse_raw_scales(data: Dataset) -> None:
    """A neural network starts from weights that suit values of about 1, and moves them slowly."""
    d, network = data.d, events_of(data.d).adapted_network
    for name in ("covariates", "context"):
        if name == "context" and reads(d, "encoded"):  # A table standardises its own.
            continue
        if (inputs := getattr(d, name)) is not None and inputs.size and is_concrete(inputs):
            sizes = _typical_sizes(np.asarray(inputs).reshape(-1, inputs.shape[-1]))
            if sizes.max() > _LARGEST_SIZE:
                raise ValueError(
                    f"Column {sizes.argmax()} of `{name}` is typically {sizes.max():.4g}, but a "
                    "neural network cannot learn from values so far from 1. Standardise it."
                )
    if network.traits.vocab_size or reads(d, "encoded") or not is_concrete(data):
        return
    # Only a loc must be of the data's size. Other heads take a network that reads their logs.
    link, is_transformed = hints_of(d.head).link, hints_of(network).reads == "transformed"
    if is_transformed and (d.is_discrete or link is not None):
        return
    raw_values = data.on_the_models_scale()
    assert raw_values is not None  # since the data are concrete
    values = np.ma.masked_invalid(raw_values).reshape(-1, data.steps, math.prod(d.step_shape))
    is_table = len(values) >= _TABLE and network.traits.memory is None and not forgets(d)
    columns = values.reshape(len(values), -1) if is_table else values.reshape(-1, values.shape[-1])
    sizes, spreads = _typical_sizes(columns), columns.std(0).filled(0)
    if d.is_discrete or link == "log":
        is_odd, fix = sizes > _LARGEST_COUNT, _READ_LOGS
    else:
        is_small = (spreads > 0) & (spreads < _LEAST_SPREAD) & (columns.count(0) >= FEWEST_TIES)
        largest = np.ma.filled(abs(columns).max(0), 0)
        # A nearly constant column, such as an image's corner, is harmless beside ordinary ones.
        is_small &= (largest < 10 * spreads + sizes) | is_small.all()
        is_odd = (np.maximum(sizes, spreads) > _LARGEST_SIZE) | is_small
        fix = (
            "Give the distribution `transform=AffineTransform(x.mean(0), x.std(0))`. For series "
            "on many scales, wrap the network in `networks.Scaled`."
        )
        fix = _USE_TABULAR if layout_of(d).has_masses else fix
    if is_odd.any() and not is_scale_equivariant(data):
        column = is_odd.argmax()
        where = f" in column {column}" * (columns.shape[1] > 1)
        raise ValueError(
            f"The network would read a mean of {columns[:, column].mean():.3g} and an sd of "
            f"{spreads[column]:.3g}{where}, but a neural network cannot learn from values so far "
            f"from 1. {fix}"
        )
    if not is_transformed:
        _warn_of_raw_integers(d, raw_values)


def _warn_of_raw_integers(d: AutoregressiveDistribution, values: np.ndarray) -> None:
    """Such a model is right, but weak: it depends on the coding, and its draws may explode."""
    classes = max((hints.num_classes for hints in hints_in(d.head)), default=0)
    is_count = np.asarray(has_mass(events_of(d).step_support, 1))
    is_count = np.broadcast_to(is_count, d.shape()).reshape(*d.batch_shape, *values.shape[-2:])
    if classes > 2:
        what, fix = "classes as numbers", f"Build it with `vocab_size={classes}`."
    elif not finite_range(d.support) and (values * is_count > _FEW_COUNTS).any():
        what, fix = "raw counts", _READ_LOGS
    else:
        return
    if has_neural_part(d):
        fix = _USE_TABULAR if events_of(d).adapted_head.traits.num_positions else fix
        warnings.warn(f"The network reads {what}, and so will fit poorly. {fix}", stacklevel=4)


def refuse_unseen_positions(data: Dataset) -> None:
    """A network with weights for each position learns none for one that is never observed."""
    d, has_value = data.d, events_of(data.d).has_value
    if not events_of(d).adapted_network.traits.reads_positions or not is_concrete(has_value):
        return
    has_value = np.broadcast_to(has_value, d.batch_shape + layout_of(d).position_shape)
    unseen = np.flatnonzero(~has_value.reshape(-1, data.steps).any(0))
    if unseen.size:
        raise ValueError(
            f"No row of `data` has a value at position {_listed([str(i) for i in unseen])}, so "
            "the model's draws and densities there would mean nothing. Drop such columns."
        )


def _terms(data: Dataset) -> np.ndarray:
    """In mini-batches, because all the rows at once may not fit in memory."""
    if data.batches == 1:
        return np.asarray(data.d.step_log_probs(data.values))
    by_batch = np.stack([_terms_of_batch(data, i) for i in range(data.batches)], 1)
    return by_batch.reshape(-1, *by_batch.shape[2:])[: data.rows]


@quick_jit
def _terms_of_batch(data: Dataset, i: int) -> Array:
    batch = data.batch(data.d, jnp.full(data.batch_size, i), None)
    return batch.d.step_log_probs(batch.values)


def warn_of_spikes(data: Dataset) -> None:
    """A density can grow without limit at a repeated value, and held-out rows reward that too."""
    if (values := _real_values(data)) is None:
        return
    pooled = len(values) < _TABLE
    columns = values.reshape(1, -1) if pooled else values.T
    searched = range(0, len(columns), -(-len(columns) // _MOST_COLUMNS))
    repeats = [(i, *tie) for i in searched for tie in ties(columns[i])]
    if not repeats:
        return
    terms = _terms(data).reshape(1, -1) if pooled else _terms(data).reshape(values.shape).T
    for i, value, gap in repeats:
        is_tied = columns[i] == value
        if np.median(terms[i][is_tied]) + np.log(gap) > np.log(_SPIKE):
            where = f" at position {i}" * (not pooled)
            warnings.warn(
                f"The density has collapsed onto the value {value:g}, which `data` holds "
                f"{is_tied.sum()} times{where}. So `log_prob` rewards that spike, and is no "
                "measure of fit. Dequantise rounded values with uniform noise, or for a table, use "
                "`ardist.tabular`. For zeros use `heads.Hurdle`, and for padding pass `lengths=`.",
                stacklevel=3,
            )
            return
