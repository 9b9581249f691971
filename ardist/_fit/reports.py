"""What `fit` tells its user: what it trains, and what in the data would mislead it."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._base.arrays import is_concrete
from .._base.compiling import light_jit
from .._base.supports import holds_integers
from .._base.weights import weights_of
from .._distribution import AutoregressiveDistribution
from .._distribution.access import position_shape
from ..networks._adapter import as_network
from .datasets import Dataset

_LISTED = 6
_LARGEST_SIZE, _LEAST_SPREAD = 100, 0.01
# A spike: the density at a repeated value would give this much mass to the gap around it.
_SPIKE = 5
_FEWEST_TIES, _MOST_COLUMNS = 5, 2000
_TABLE = 30  # With fewer events than this, all positions are taken as one column.


def describe(d: AutoregressiveDistribution, free: dict[str, Array]) -> str:
    """The arrays that are trained and the numbers that are not, by name."""
    parts = {"network": d.network, "head": d.head}
    size = sum(array.size for array in free.values())
    text = f"fit trains {size:,} number{'s' * (size != 1)}: {_listed(list(free))}."
    arrays = [
        name
        for name, weight in weights_of(**parts).items()
        if name not in free and getattr(weight.value, "dtype", np.dtype(int)).kind == "f"
    ]
    numbers = [
        f"{part}{jax.tree_util.keystr(path)} = {leaf:g}"
        for part, tree in parts.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
        if type(leaf) is float
    ]
    if arrays:
        text += f"\nIt leaves what `trainable` does not name: {_listed(arrays)}."
    if numbers:
        text += f"\nIt leaves Python numbers fixed: {_listed(numbers)}. Pass an array to train one."
    return text


def _listed(names: list[str]) -> str:
    rest = len(names) - _LISTED
    return ", ".join(names[:_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def _real_values(data: Dataset) -> np.ndarray | None:
    """`(events, positions)` of scalar steps: NaN where a value is discrete, or does not count."""
    d = data.d
    if d.step_shape or d.is_discrete or not is_concrete(d, data.values):
        return None
    is_real = np.asarray(d.counted) & ~np.asarray(holds_integers(d.support.base_constraint))
    values = np.where(is_real, np.asarray(data.values, float), np.nan)
    return np.broadcast_to(values, data.shape + position_shape(d)).reshape(-1, data.steps)


def _typical_sizes(columns: np.ndarray) -> np.ndarray:
    return np.ma.median(np.ma.masked_invalid(np.abs(columns)), 0).filled(0)


def warn_of_raw_scales(data: Dataset) -> None:
    """A neural network starts from weights that suit values of about 1, and moves them slowly."""
    d = data.d
    for name in ("covariates", "context"):
        if (given := getattr(d, name)) is not None and given.size and is_concrete(given):
            sizes = _typical_sizes(np.asarray(given).reshape(-1, given.shape[-1]))
            if sizes.max() > _LARGEST_SIZE:
                warnings.warn(
                    f"Column {sizes.argmax()} of `{name}` is typically {sizes.max():.4g}, but a "
                    "neural network learns badly from values so far from 1. Standardise it.",
                    stacklevel=3,
                )
    if d.transform is not None or as_network(d.network).traits.scales_itself:
        return
    if (found := _real_values(data)) is None:
        return
    values = np.ma.masked_invalid(found)
    columns = values if len(values) >= _TABLE else values.reshape(-1, 1)
    sizes, spreads = _typical_sizes(columns), columns.std(0).filled(0)
    is_odd = (sizes > _LARGEST_SIZE) | ((spreads > 0) & (spreads < _LEAST_SPREAD))
    if is_odd.any():
        column = is_odd.argmax()
        where = f" at position {column}" * (columns.shape[1] > 1)
        warnings.warn(
            f"`data` has a mean of {columns[:, column].mean():.3g} and an sd of "
            f"{spreads[column]:.3g}{where}, but a neural network learns badly from values so far "
            "from 1. For a table, give the distribution `transform=AffineTransform(x.mean(0), "
            "x.std(0))`. For series, wrap the network in `networks.Scaled`.",
            stacklevel=3,
        )


def warn_of_unseen_positions(data: Dataset) -> None:
    """A network with weights for each position learns none for one that is never observed."""
    d = data.d
    if not as_network(d.network).traits.reads_positions or not is_concrete(d.counted):
        return
    counted = np.broadcast_to(d.counted, d.batch_shape + position_shape(d))
    unseen = np.flatnonzero(~counted.reshape(-1, data.steps).any(0))
    if unseen.size:
        warnings.warn(
            f"No row of `data` has a value at position {_listed([str(i) for i in unseen])}, so "
            "the model's draws and densities there mean nothing. Drop such columns.",
            stacklevel=3,
        )


def _ties(column: np.ndarray) -> list[tuple[float, float]]:
    """The few most repeated values, each with the distance within which as many others lie."""
    known = column[~np.isnan(column)]
    values, counts = np.unique(known, return_counts=True)
    ties = []
    for i in np.argsort(-counts)[:3]:
        if counts[i] >= max(_FEWEST_TIES, len(known) / 100):
            others = np.sort(np.abs(known[known != values[i]] - values[i]))[: counts[i]]
            ties.append((values[i], others[-1] if others.size else max(abs(values[i]), 1)))
    return ties


def _terms(data: Dataset) -> np.ndarray:
    """In mini-batches, because all the rows at once may not fit in memory."""
    if data.batches == 1:
        return np.asarray(data.d.step_log_probs(data.values))
    by_batch = np.stack([_terms_of_batch(data, i) for i in range(data.batches)], 1)
    return by_batch.reshape(-1, *by_batch.shape[2:])[: data.rows]


@light_jit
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
    ties = [(i, *tie) for i in searched for tie in _ties(columns[i])]
    if not ties:
        return
    terms = _terms(data).reshape(1, -1) if pooled else _terms(data).reshape(values.shape).T
    for i, value, gap in ties:
        is_tied = columns[i] == value
        if np.median(terms[i][is_tied]) + np.log(gap) > np.log(_SPIKE):
            where = f" at position {i}" * (not pooled)
            warnings.warn(
                f"The density has collapsed onto the value {value:g}, which `data` holds "
                f"{is_tied.sum()} times{where}. So `log_prob` flatters the model. Spread rounded "
                "values over their step with uniform noise, drop a constant column, or use a "
                "discrete head there, through `heads.PerPosition`. For padding, pass `lengths=`.",
                stacklevel=3,
            )
            return
