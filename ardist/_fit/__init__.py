"""Maximum likelihood by teacher forcing."""

import math
import numbers
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import optax
from jaxtyping import PRNGKeyArray

from .._base.arrays import as_count, as_key, leading
from .._base.containers import Data
from .._base.weights import weights_of
from .._distribution import AutoregressiveDistribution, require_distribution
from .._distribution.access import (
    as_events,
    column_names,
    require_same_columns,
    with_gaps,
    with_table_names,
)
from ..networks._adapter import as_network
from .datasets import Dataset
from .holding_out import hold_out
from .reports import describe, warn_of_raw_scales, warn_of_spikes, warn_of_unseen_positions
from .training import ADAM, LBFGS, Pace, train
from .weights import free_weights, with_free_weights
from .windows import cut_into_windows

_BATCH_SIZE = 64
_FEW_WEIGHTS = 200
_HELD_OUT = 0.1


def fit(
    key: PRNGKeyArray,
    d: AutoregressiveDistribution,
    data: Data,
    *,
    validation: Data | tuple[AutoregressiveDistribution, Data] | None = None,
    window: int | None = None,
    trainable: str | Sequence[str] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_epochs: int | None = None,
    patience: int = 20,
    scheduled_sampling: float = 0.0,
    progress: bool = True,
) -> tuple[AutoregressiveDistribution, dict[str, list[float]]]:
    """Trains the float arrays of the network and the head by maximum likelihood.

    Constrained arrays are trained in their unconstrained form. Python floats, bin edges, and the
    distribution's prefix, covariates and context are never trained. On Ctrl-C or a non-finite
    loss it warns and returns the best weights so far.

    Args:
        key: Seeds the shuffling.
        d: The distribution, with its starting weights.
        data: `(..., *event_shape)`: one event or many. Mini-batches cut the first batch axis, of
            the data and of every array of `d` that has it. For a filter or `AnyOrder`, a NaN is a
            gap.
        validation: Data for `d`; or `(d_validation, data)` where it has its own prefix, covariates
            or lengths; or the share of `data` to hold out. Its loss picks the best weights;
            without any, the training loss does. By default the share is 0.1 for a neural network,
            and 0 for a statistical model.
        window: Trains on random windows of so many steps, each with the rows before it as its
            prefix. For long or ragged series.
        trainable: Names such as `"head"` or `"network.layers[0]"`: only these are trained.
        optimizer: Any Optax optimiser. By default, a statistical model or one of up to 200
            weights is fitted by L-BFGS on all the data at once. Larger networks, mini-batches,
            windows, fresh orders and scheduled sampling get AdamW, with weights averaged over time.
            Its rate is 0.01, or less past 100,000 weights, and is halved whenever a quarter of
            `patience` passes without a better loss.
        batch_size: Events or windows per mini-batch; 64 unless L-BFGS is used.
        max_epochs: The most passes over the data. By default 1,000, or 10,000 for L-BFGS, with a
            warning if the loss is still falling then.
        patience: Stops after this many epochs without a better loss.
        scheduled_sampling: The probability that the network reads its own one-step draw in
            place of a value. Above 0, this is no longer maximum likelihood.
        progress: Shows what is trained, what stays fixed and what is held out, and a progress bar.

    Returns:
        The distribution with the best weights, and the `"train"` and `"validation"` loss after
        each epoch: minus the mean `log_prob` of an event. Beside a validation loss, the training
        loss is the mean over the epoch's steps. The two differ if their events differ in length or
        in units.
    """
    require_distribution("d", d)
    as_key(key)
    patience = as_count("patience", patience)
    if not 0 <= scheduled_sampling <= 1:
        raise ValueError(f"`scheduled_sampling` must be from 0 to 1, but got {scheduled_sampling}.")
    free, traits = free_weights(d, trainable), as_network(d.network).traits
    is_small = sum(array.size for array in free.values()) <= _FEW_WEIGHTS
    weights = weights_of(network=d.network, head=d.head)
    is_statistical = all(weights[name].constraint is not None for name in free)
    is_neural = not is_statistical and (
        not is_small if traits.is_neural is None else traits.is_neural
    )
    is_random = scheduled_sampling or window is not None or traits.reads_positions
    at_once = (is_small or is_statistical) and optimizer is None and not is_random
    size = math.inf if at_once else _BATCH_SIZE
    size = size if batch_size is None else as_count("batch_size", batch_size)
    max_epochs = None if max_epochs is None else as_count("max_epochs", max_epochs)

    whole = replace(_dataset("data", d, data), scheduled_sampling=scheduled_sampling or None)
    d = with_table_names(d, data)
    validation = _HELD_OUT * is_neural if validation is None else validation
    kept, held_out, words = _split(key, d, whole, validation, size)
    kept = _in_batches(kept, size, window, is_training=True)
    held_out = held_out and _in_batches(held_out, size, window)
    if is_neural:
        warn_of_raw_scales(whole)
    warn_of_unseen_positions(whole)
    if progress:
        print(describe(d, free) + words, file=sys.stderr)
    if optimizer is None:
        optimizer = LBFGS if at_once and kept.batches == 1 else ADAM
    pace = Pace.of(free, kept, is_neural)
    best, history = train(
        key, free, optimizer, pace, kept, held_out, max_epochs, patience, progress
    )
    if best is None:
        return d, history
    warn_of_spikes(_in_batches(replace(whole, d=with_free_weights(whole.d, best)), size))
    return with_free_weights(d, best), history


def _dataset(name: str, d: AutoregressiveDistribution, data: Data) -> Dataset:
    d = with_gaps(name, d, data)
    whole = Dataset(d, as_events(name, d, data))
    if math.prod(whole.shape) * whole.steps == 0:
        raise ValueError(f"`{name}` is empty: it has shape {whole.values.shape}.")
    return whole


def _in_batches(
    data: Dataset, size: float, window: int | None = None, is_training: bool = False
) -> Dataset:
    data = data if window is None else cut_into_windows(data, window, is_training)
    return replace(data, batch_size=int(min(size, data.rows)))


def _split(
    key: PRNGKeyArray, d: AutoregressiveDistribution, whole: Dataset, validation: Any, size: float
) -> tuple[Dataset, Dataset | None, str]:
    """The data to train on, those to stop by, and a line for the user if `fit` chose them."""
    if not isinstance(validation, numbers.Real):
        return whole, _validation_set(d, validation), ""
    if not 0 <= (share := float(validation)) < 1:
        raise ValueError(f"As a share, `validation` must be from 0 to below 1, but got {share}.")
    if not share:
        return whole, None, ""
    if (parts := hold_out(key, whole, share, size)) is None:
        warnings.warn(
            f"`data` of shape {whole.values.shape} is too small to hold any out, so nothing stops "
            "the network from learning it by heart. Pass `validation=0` to accept that.",
            stacklevel=3,
        )
        return whole, None, ""
    return *parts[:2], f"\nIt holds out {parts[2]} to stop by. `validation=0` trains on all."


def _validation_set(d: AutoregressiveDistribution, validation: Any) -> Dataset:
    ranks = {"prefix": 1 + len(d.step_shape), "covariates": 2, "context": 1, "order": 1}
    ranks |= {"lengths": 0, "prefix_lengths": 0}
    if isinstance(validation, tuple) and isinstance(validation[0], AutoregressiveDistribution):
        own, validation = validation
        require_same_columns(
            with_table_names(own, validation), column_names(d), "the training data"
        )
        d = own.replace(network=d.network, head=d.head)
    elif (
        d.observed is not None
        or any(leading(a, d.event_dim) for a in jax.tree.leaves(d.transform))
        or any(leading(getattr(d, name), rank) for name, rank in ranks.items())
    ):
        raise ValueError(
            "`d` has a prefix, covariates, context, lengths or gaps for each training series, "
            "which do not belong to `validation`. Pass `validation=(d.replace(...), data)`."
        )
    return _dataset("validation", d, validation)
