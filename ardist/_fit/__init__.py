"""`fit`: maximum likelihood by teacher forcing.

This module reads and checks the arguments. It then hands a `Task` to `estimate`, for a statistical
model, or to `train`, for a neural network or a user's optimiser.
"""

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
from .policy import Kind, kind_of_fit
from .task import DEFAULT_BATCH_SIZE, Task, in_batches
from .trained_leaks import refuse_leak_at_start, refuse_trained_leak
from .unconstrained import weights_to_train, with_fitted

_DEFAULT_VALIDATION_SHARE = 0.1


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
    """Trains the network and the head of a distribution by maximum likelihood.

    Every real parameter that you gave the network or the head, as a number, a list or an array, is
    trained and kept within its constraint. These stay as they are:

    - a parameter that you left out: `AR([0.0], 0.0)` learns an intercept, and `AR([0.0])` has none;
    - bin edges, and the distribution's prefix, covariates, context and transform;
    - an array whose gradient is always zero, such as a buffer behind `stop_gradient`.

    A **statistical model** is fitted by L-BFGS in float64, from your starting values and from a few
    others in the data's units. If the best of these fits has not converged, `fit` raises an error.
    A parameter that the data cannot identify keeps its starting value, or becomes 0 if that value
    is far too large for the data's units. The search for such parameters covers models of up to 600
    parameters for each series.

    A **neural network** is trained by AdamW, and stopped early on held-out data. It needs inputs of
    about 1 in size. So standardise the covariates and the context, and give data on another scale a
    `transform=`, or wrap the network in `networks.Scaled` or `networks.Transformed`.

    If the network holds code of your own, `fit` tests that it is causal before and after training,
    on up to 128 steps of four events. Across several processes, call `check` yourself. On Ctrl-C,
    `fit` warns and returns the best weights so far.

    Args:
        key: The random key for shuffling, and for any random windows, orders or draws.
        d: The distribution, with its starting weights.
        data: A `TimeSeries`, or an array `(..., *event_shape)` of one event or many. Mini-batches
            cut the first batch axis of the data, and of every array of `d` that has this axis. For
            a filter or `AnyOrder`, a NaN is a gap.
        validation: The data whose loss picks the best weights. Without any, the training loss does.
            By default a neural network, or a network of your own with over 200 weights, holds out a
            share of 0.1, and a statistical model holds out nothing. Pass one of:

            - a share of `data` to hold out, from 0 to below 1;
            - other data for `d`;
            - `(d.replace(...), other_data)`, if the other data have their own prefix, covariates or
              lengths.

            A share is normally random rows, and always the same rows of the same data, so `fit` can
            continue from its own result. It is instead the end of each series if there is one
            series, if there are fewer than 10 series of at least 50 steps, or if each series has
            its own parameters.
        weights: `(...)`: how much each event of `data` counts, from 0 up. Only the ratios matter.
            Held-out events keep their weights.
        window: If given, training runs on random windows of this many steps, each with the rows
            before it as its prefix. Use it for long or ragged series, and for series with gaps,
            which no window spans. The prefix is as long as the network can read, or `window` rows
            for a `GRU`. A network with no such limit gets all the earlier rows, and so is no
            faster.
        trainable: A name or a list of names, such as `"head"` or `"network.layers[0]"`. Only the
            weights under these names are trained.
        optimizer: Any Optax optimiser, which is run as it is. The default depends on the model:

            - A statistical model gets L-BFGS on all the data, unless it uses scheduled sampling.
            - So does a network of up to 200 weights, unless it is trained on mini-batches, on
              windows, in random orders (`AnyOrder`) or with scheduled sampling.
            - Anything else gets AdamW, with the weights averaged over about the last tenth of the
              steps. The learning rate is 0.01, or less past 100,000 weights, and is halved whenever
              a quarter of `patience` passes without a better loss. A neural network gets more
              weight decay the fewer the data are.
        batch_size: The number of events or windows in a mini-batch. By default it is 64, and L-BFGS
            takes all the events at once. For a statistical model it only saves memory. For data
            that are split over devices, make it a multiple of the devices and a divisor of the
            rows.
        max_epochs: The most passes over the data, or steps of L-BFGS. By default a network gets
            1,000, or 10,000 under L-BFGS, with a warning if its loss is still falling then.
        patience: Training a network stops after this many epochs without a better loss.
        scheduled_sampling: The probability that the network reads its own one-step draw in place of
            a value. Above 0, the fit is no longer maximum likelihood, and the conditionals are
            biased.
        progress: Whether to show a progress bar, and to print what is trained, what stays fixed and
            what is held out.

    Returns:
        A pair `(fitted, history)`. `fitted` is `d` with the best weights. `history` maps `"train"`
        and `"validation"` to lists of the loss after each epoch, which is minus the mean `log_prob`
        of an event. With validation data, the training loss is the mean over the epoch's
        mini-batches. The two losses are not comparable if their events differ in length or in
        units.

    Examples:
        The coefficient of an AR(1) is the least-squares slope, here 12 / 24.

        >>> from ardist import AutoregressiveDistribution, heads, networks
        >>> d = AutoregressiveDistribution(networks.AR([0.0]), heads.Gaussian(1.0), 3, prefix=[4.0])
        >>> fitted, history = ardist.fit(jax.random.key(0), d, [2.0, 2.0, 0.0], progress=False)
        >>> round(float(fitted.network.coef[0]), 2)
        0.5
        >>> list(history)
        ['train', 'validation']
    """
    require_distribution("d", d)
    as_key(key)
    patience = as_count("patience", patience)
    if not 0 <= scheduled_sampling <= 1:
        raise ValueError(f"`scheduled_sampling` must be from 0 to 1, but got {scheduled_sampling}.")
    if scheduled_sampling and layout_of(d).is_restricted:
        raise NotImplementedError(
            "`scheduled_sampling` would break a stop token or a constraint, and `d` has one. Leave "
            "`scheduled_sampling` out."
        )
    start_weights = weights_to_train(d, trainable)
    batch_size = None if batch_size is None else as_count("batch_size", batch_size)
    max_epochs = None if max_epochs is None else as_count("max_epochs", max_epochs)

    dataset = _read_dataset("data", d, data, allows_gaps=window is not None)
    dataset = replace(
        dataset,
        scheduled_sampling=scheduled_sampling or None,
        event_weights=None if weights is None else _relative_event_weights(weights, dataset),
    )
    d = _with_labels_of_weights(d, dataset.d)
    dataset = _without_labels(dataset)
    kind = kind_of_fit(dataset, start_weights)
    if kind is Kind.NEURAL:
        refuse_raw_scales(dataset)
    refuse_unseen_positions(dataset)
    check_first_values("`data`", dataset.values, events_of(dataset.d))
    refuse_leak_at_start(dataset)
    task = Task(
        key=key,
        data=dataset,
        validation=_read_validation(d, validation, kind, window),
        start=start_weights,
        window=window,
        batch_size=batch_size,
        max_epochs=max_epochs,
        progress=progress,
    )
    if progress:
        print(describe(d, start_weights), file=sys.stderr)

    if kind is Kind.STATISTICAL and optimizer is None:
        outcome = estimate.estimate(task)
    else:
        outcome = train.train(task, kind, optimizer, patience)

    refuse_trained_leak(dataset, start_weights, outcome.weights)
    fitted_dataset = replace(dataset, d=with_fitted(dataset.d, outcome.weights))
    if fitted_dataset.gaps is None:
        warn_of_spikes(in_batches(fitted_dataset, batch_size or DEFAULT_BATCH_SIZE))
    return _with_labels_of_weights(with_fitted(d, outcome.weights), d), outcome.losses


def _with_labels_of_weights(
    d: AutoregressiveDistribution, source: AutoregressiveDistribution
) -> AutoregressiveDistribution:
    """Returns `d` with the labels from `source` that say what the weights were fitted to.

    Those labels are the names and the coding of the columns, and the ids of the series if the
    network or the head has weights for each series.
    """
    source_labels = labels_of(source)
    per_series_parts = [name for name in source_labels.ids_from if name in ("network", "head")]
    labels = replace(labels_of(d), names=source_labels.names, coding=source_labels.coding).with_ids(
        source_labels.ids, per_series_parts
    )
    return with_events(d, events_of(d), labels)


def _without_labels(data: Dataset) -> Dataset:
    """Drops the labels, which are static: with them, other dates would compile the loss again."""
    return replace(data, d=with_events(data.d, events_of(data.d), Labels()))


def _relative_event_weights(weights: Data, data: Dataset) -> Array:
    """Checks the user's `weights` of the events, and scales them to a mean of 1."""
    aligned = read_flags("weights", weights, events_of(data.d), labels_of(data.d))
    values = np.asarray(as_unrounded("weights", aligned), float)
    if values.shape != data.shape:
        raise ValueError(
            f"`weights` must have one entry for each event of `data`, in the shape {data.shape}, "
            f"but has shape {values.shape}."
        )
    invalid = values[~(np.isfinite(values) & (values >= 0))]
    if invalid.size or not values.any():
        example = invalid[0] if invalid.size else "only zeros"
        raise ValueError(f"`weights` must be finite, at least 0 and not all 0, but hold {example}.")
    return as_array("weights", values / values.mean())


def _read_dataset(
    name: str, d: AutoregressiveDistribution, data: Data, allows_gaps: bool
) -> Dataset:
    """Reads and checks the argument `name`, which holds values of `d`."""
    dataset = Dataset(*read_data(d, name, data, with_gaps=True, reorders=True))
    gaps = dataset.gaps if allows_gaps else None
    if gaps is not None:  # The windows will avoid the gaps.
        check_values(name, dataset.values, events_of(dataset.d), is_read=~gaps, allows_nan=True)
    else:
        checked_data(dataset.d, name, dataset.values)
    if math.prod(dataset.shape) * dataset.num_steps == 0:
        raise ValueError(f"`{name}` is empty: it has shape {dataset.values.shape}.")
    if is_concrete(dataset.d.scored) and not events_of(dataset.d).scored_mask.any():
        raise ValueError(f"`scored` is false at every step of `{name}`, so there is no likelihood.")
    return dataset


def _read_validation(
    d: AutoregressiveDistribution, validation: Any, kind: Kind, window: int | None
) -> Dataset | float:
    """Returns the validation set, or the share of the data to hold out."""
    if validation is None:
        return _DEFAULT_VALIDATION_SHARE if kind is Kind.NEURAL else 0.0
    if not isinstance(validation, numbers.Real):
        return _validation_set(d, validation, window)
    share = float(validation)
    if not 0 <= share < 1:
        raise ValueError(f"As a share, `validation` must be from 0 to below 1, but got {share}.")
    return share


def _validation_set(d: AutoregressiveDistribution, validation: Any, window: int | None) -> Dataset:
    """Reads `validation`, which is data for `d` or a pair of a distribution and its data."""
    # A `TimeSeries` brings its own values of the arguments that `d` took from the training data.
    transferable = ["network", "head"]
    if isinstance(validation, TimeSeries):
        transferable += labels_of(d).from_data
    arguments = events_of(d).arguments
    inputs = (argument for name, argument in arguments.items() if name not in transferable)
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
    return _without_labels(
        _read_dataset("validation", d, validation, allows_gaps=window is not None)
    )
