"""Maximum likelihood by teacher forcing."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from .._core.validation import check_first_values, check_values
from .._data.containers import Data, as_array, as_unrounded
from .._data.labels import Labels, require_same_names
from .._data.timeseries.record import TimeSeries
from .._labelling.reading import read_flags
from .._util.arrays import as_count, as_key, is_concrete
from ..distribution import (
    AutoregressiveDistribution,
    checked_data,
    events_of,
    labels_of,
    layout_of,
    read_data,
    require_distribution,
    with_events,
)
from . import estimate, train
from .losses import Dataset
from .messages import describe, refuse_raw_scales, refuse_unseen_positions, warn_of_spikes
from .policy import Kind, kind_of
from .task import DEFAULT_BATCH_SIZE, Task, in_batches
from .trained_leaks import refuse_leak_at_start, refuse_trained_leak
from .unconstrained import trained_weights, with_fitted

_HELD_OUT = 0.1


def fit(
    key: PRNGKeyArray,
    d: AutoregressiveDistribution,
    data: Data,
    *,
    validation: Data | tuple[AutoregressiveDistribution, Data] | None = None,
    weights: Data | None = None,
    window: int | None = None,
    trainable: str | Sequence[str] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_epochs: int | None = None,
    patience: int = 20,
    scheduled_sampling: float = 0.0,
    progress: bool = True,
) -> tuple[AutoregressiveDistribution, dict[str, list[float]]]:
    """Trains the network and the head by maximum likelihood.

    It trains every real parameter that you gave them, as a number, a list or an array, and keeps
    it within its constraint. A parameter left out keeps its default. Bin edges, and the
    distribution's prefix, covariates, context and transform, are never trained. Nor is an array
    whose gradient is always zero. It raises if a test finds a leak, before or after training.

    A statistical model is fitted in float64, from your start and from a few in the data's units.
    If that does not converge, it raises. A parameter that the data cannot identify keeps its start.
    On Ctrl-C it warns and returns the best weights so far.

    Args:
        key: Seeds the shuffling.
        d: The distribution, with its starting weights.
        data: A `TimeSeries`, or `(..., *event_shape)`: one event or many. Mini-batches cut the
            first batch axis, of the data and of every array of `d` that has it. For a filter or
            `AnyOrder`, a NaN is a gap.
        validation: Data for `d`; or `(d_validation, data)` where it has its own prefix, covariates
            or lengths; or the share of `data` to hold out. Its loss picks the best weights;
            without any, the training loss does. By default the share is 0.1 for a neural network,
            and 0 for a statistical model. The same data always have the same rows held out.
        weights: `(...)`: how much each event of `data` counts, from 0 up. Only their ratios matter.
            Held-out events keep theirs.
        window: Trains on random windows of so many steps, each with the rows before it as its
            prefix. For long or ragged series, and those with gaps, which no window spans.
        trainable: Names such as `"head"` or `"network.layers[0]"`: only these are trained.
        optimizer: Any Optax optimiser, which is run as it is. By default a statistical model, or a
            network of up to 200 weights, is fitted by L-BFGS on all the data. Larger networks,
            fresh orders and scheduled sampling get AdamW, with weights averaged over time, as does
            a neural network on mini-batches or windows. Its rate is 0.01, or less past 100,000
            weights, and is halved whenever a quarter of `patience` passes without a better loss.
        batch_size: Events or windows per mini-batch; 64 unless L-BFGS is used. For a statistical
            model it only saves memory.
        max_epochs: The most passes over the data, or steps of L-BFGS. By default a network gets
            1,000, or 10,000 under L-BFGS, with a warning if its loss is still falling then.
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
    if scheduled_sampling and layout_of(d).is_restricted:
        raise NotImplementedError("`scheduled_sampling` would break a stop token or a constraint.")
    start = trained_weights(d, trainable)
    batch_size = None if batch_size is None else as_count("batch_size", batch_size)
    max_epochs = None if max_epochs is None else as_count("max_epochs", max_epochs)

    dataset = _dataset("data", d, data, allows_gaps=window is not None)
    dataset = replace(
        dataset,
        scheduled_sampling=scheduled_sampling or None,
        event_weights=None if weights is None else _relative(weights, dataset),
    )
    d, dataset = _with_labels_of_weights(d, dataset.d), _without_labels(dataset)
    kind = kind_of(dataset, start)
    if kind is Kind.NEURAL:
        refuse_raw_scales(dataset)
    refuse_unseen_positions(dataset)
    check_first_values("`data`", dataset.values, events_of(dataset.d))
    refuse_leak_at_start(dataset)
    task = Task(
        key=key,
        data=dataset,
        validation=_read_validation(d, validation, kind, window),
        start=start,
        window=window,
        batch_size=batch_size,
        max_epochs=max_epochs,
        progress=progress,
    )
    if progress:
        print(describe(d, start), file=sys.stderr)

    if kind is Kind.STATISTICAL and optimizer is None:
        outcome = estimate.estimate(task)
    else:
        outcome = train.train(task, kind, optimizer, patience)

    refuse_trained_leak(dataset, start, outcome.weights)
    fitted = replace(dataset, d=with_fitted(dataset.d, outcome.weights))
    if fitted.gaps is None:
        warn_of_spikes(in_batches(fitted, batch_size or DEFAULT_BATCH_SIZE))
    return _with_labels_of_weights(with_fitted(d, outcome.weights), d), outcome.losses


def _with_labels_of_weights(
    d: AutoregressiveDistribution, read: AutoregressiveDistribution
) -> AutoregressiveDistribution:
    """`d` with those labels of the data that its weights are for: columns, and any series."""
    parts = [name for name in labels_of(read).ids_from if name in ("network", "head")]
    own = labels_of(read)
    labels = replace(labels_of(d), names=own.names, coding=own.coding).with_ids(own.ids, parts)
    return with_events(d, events_of(d), labels)


def _without_labels(data: Dataset) -> Dataset:
    """Labels are static, so other dates would compile the loss again."""
    return replace(data, d=with_events(data.d, events_of(data.d), Labels()))


def _relative(weights: Data, data: Dataset) -> Array:
    aligned = read_flags("weights", weights, events_of(data.d), labels_of(data.d))
    values = np.asarray(as_unrounded("weights", aligned), float)
    if values.shape != data.shape:
        raise ValueError(
            f"`weights` must have one entry for each event of `data`, in the shape {data.shape}, "
            f"but has shape {values.shape}."
        )
    if (wrong := values[~(np.isfinite(values) & (values >= 0))]).size or not values.any():
        raise ValueError(
            f"`weights` must be finite, at least 0 and not all 0, but hold {(*wrong, 0)[0]}."
        )
    return as_array("weights", values / values.mean())


def _dataset(name: str, d: AutoregressiveDistribution, data: Data, allows_gaps: bool) -> Dataset:
    whole = Dataset(*read_data(d, name, data, with_gaps=True, reorders=True))
    if allows_gaps and (gaps := whole.gaps) is not None:  # The windows avoid them.
        check_values(name, whole.values, events_of(whole.d), is_read=~gaps, allows_nan=True)
    else:
        checked_data(whole.d, name, whole.values)
    if math.prod(whole.shape) * whole.steps == 0:
        raise ValueError(f"`{name}` is empty: it has shape {whole.values.shape}.")
    if is_concrete(whole.d.scored) and not events_of(whole.d).asks_for_terms.any():
        raise ValueError(f"`scored` is false at every step of `{name}`, so there is no likelihood.")
    return whole


def _read_validation(
    d: AutoregressiveDistribution, validation: Any, kind: Kind, window: int | None
) -> Dataset | float:
    """The validation set, or the share of the data to hold out."""
    if validation is None:
        return _HELD_OUT if kind is Kind.NEURAL else 0.0
    if not isinstance(validation, numbers.Real):
        return _validation_set(d, validation, window)
    if not 0 <= (share := float(validation)) < 1:
        raise ValueError(f"As a share, `validation` must be from 0 to below 1, but got {share}.")
    return share


def _validation_set(d: AutoregressiveDistribution, validation: Any, window: int | None) -> Dataset:
    kept = (
        "network",
        "head",
        *(labels_of(d).from_data if isinstance(validation, TimeSeries) else ()),
    )
    inputs = (argument for name, argument in events_of(d).arguments.items() if name not in kept)
    if isinstance(validation, tuple) and isinstance(validation[0], AutoregressiveDistribution):
        d_validation, validation = validation
        require_same_names(labels_of(d_validation).names, labels_of(d).names, "the training data")
        d = _with_labels_of_weights(d_validation.replace(network=d.network, head=d.head), d)
    elif d.observed is not None or any(any(argument.batch_shapes) for argument in inputs):
        raise ValueError(
            "`d` has a prefix, covariates, context, lengths, gaps or `scored` for each training "
            "series, which do not belong to `validation`. Pass "
            "`validation=(d.replace(...), data)`."
        )
    return _without_labels(_dataset("validation", d, validation, allows_gaps=window is not None))
