"""Maximum likelihood by teacher forcing."""

import math
import numbers
import sys
import warnings
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray
from tqdm.auto import tqdm

from .._core.validation import check_first_values, check_values
from .._data.containers import Data, as_array, as_unrounded
from .._data.labels import Labels, require_same_names
from .._data.timeseries.record import TimeSeries
from .._labelling.reading import read_flags
from .._util.arrays import as_count, as_key, default_float
from .._util.float64 import widened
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
from . import policy
from .estimate import Estimation, estimate
from .history import History
from .holdout import hold_out
from .losses import Dataset
from .messages import describe, refuse_raw_scales, refuse_unseen_positions, warn_of_spikes
from .train import ADAM, LBFGS, TrainingSchedule, mean_loss, train
from .unconstrained import constrained, trained_weights, unconstrained, with_fitted
from .windows import cut_into_windows

_BATCH_SIZE = 64
_HELD_OUT = 0.1
_LARGEST_EXPECTED_GAIN = 1.0  # in nats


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
    distribution's prefix, covariates, context and transform, are never trained.

    A statistical model is fitted in float64, from your start and from a few in the data's units.
    If that does not converge, it raises. On Ctrl-C it warns and returns the best weights so far.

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
    start, traits = trained_weights(d, trainable), events_of(d).adapted_network.traits
    count = sum(map(np.size, start.values()))
    is_small, is_neural = count <= policy.FEW_WEIGHTS, policy.is_neural(d, start)
    is_statistical = policy.is_statistical(d, start)
    is_random = scheduled_sampling or traits.reads_positions
    is_estimated = (is_small or is_statistical) and not (is_neural or is_random)
    at_once = is_small and optimizer is None and not is_random and window is None
    at_once |= is_estimated and optimizer is None and window is None
    size = math.inf if at_once else _BATCH_SIZE
    size = size if batch_size is None else as_count("batch_size", batch_size)
    max_epochs = None if max_epochs is None else as_count("max_epochs", max_epochs)

    whole = _dataset("data", d, data, allows_gaps=window is not None)
    whole = replace(whole, scheduled_sampling=scheduled_sampling or None)
    whole = whole if weights is None else replace(whole, event_weights=_relative(weights, whole))
    d, whole = _with_labels_of_weights(d, whole.d), _without_labels(whole)
    if is_neural:
        refuse_raw_scales(whole)
    refuse_unseen_positions(whole)
    check_first_values("`data`", whole.values, events_of(whole.d))
    validation = _HELD_OUT * is_neural if validation is None else validation
    given = None if isinstance(validation, numbers.Real) else _validation_set(d, validation, window)

    eps = float(np.finfo(default_float()).eps)
    with jax.enable_x64() if is_estimated and optimizer is None else nullcontext():
        kept, held_out, start = (whole, given, start)
        if jax.config.jax_enable_x64:
            kept = _in_float64(kept)
            held_out = given and _in_float64(given)
            start = widened(start)
        free, description = unconstrained(kept.d, start), ""
        if given is None:
            kept, held_out, description = _split(kept, float(validation), size)  # type: ignore[arg-type]
        is_shuffled = not is_estimated or optimizer is not None
        kept = _in_batches(kept, size, window, is_training=is_shuffled)
        held_out = held_out and _in_batches(held_out, size, window)
        if progress:
            print(describe(d, list(start), count) + description, file=sys.stderr)
        validate = None if held_out is None else lambda free: float(mean_loss(held_out, free, key))
        with tqdm(total=max_epochs, disable=not progress, desc="fit", unit="epoch") as bar:
            history = History(bar, validate)
            try:
                if not is_shuffled:
                    estimate(kept, free, max_epochs, history, eps)
                else:
                    default = LBFGS if at_once and kept.batches == 1 else ADAM
                    steps = optimizer or default, TrainingSchedule.of(free, kept, is_neural)
                    train(key, free, *steps, kept, held_out, max_epochs, patience, history)
                    if validate is not None:  # A fitted model is not made worse.
                        history.keep_if_best(free, validate(free))
            except KeyboardInterrupt:
                history.warn(f"Training was interrupted after {len(history)} epochs")
        best = {} if history.best is None else constrained(kept.d, history.best)
    fitted = replace(whole, d=with_fitted(whole.d, best))
    if is_estimated and is_shuffled and held_out is None and max_epochs is None:
        _require_a_maximum(_in_batches(fitted, size, window), start)
    if fitted.gaps is None:
        warn_of_spikes(_in_batches(fitted, size))
    return _with_labels_of_weights(with_fitted(d, best), d), history.losses


def _with_labels_of_weights(
    d: AutoregressiveDistribution, read: AutoregressiveDistribution
) -> AutoregressiveDistribution:
    """`d` with those labels of the data that its weights are for: columns, and any series."""
    parts = [name for name in labels_of(read).ids_from if name in ("network", "head")]
    labels = replace(labels_of(d), names=labels_of(read).names).with_ids(labels_of(read).ids, parts)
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


def _in_float64(data: Dataset) -> Dataset:
    data = widened(data)
    return replace(data, d=data.d.replace(), values=jnp.asarray(data.values))


def _require_a_maximum(data: Dataset, names: Iterable[str]) -> None:
    """An optimiser of the user's own may stall, as Adam does in the wrong units."""
    with jax.enable_x64():
        data = _in_float64(data)
        estimation = Estimation(data, unconstrained(data.d, trained_weights(data.d, list(names))))
        expected_gain = estimation.problem.expected_gain(estimation.start)
    if not expected_gain < _LARGEST_EXPECTED_GAIN:
        raise RuntimeError(
            f"`optimizer` stopped about {expected_gain:.3g} nats short of the maximum likelihood. "
            "Leave it out: the default works in any units. Or set `max_epochs`, to accept where it "
            "stops."
        )


def _dataset(name: str, d: AutoregressiveDistribution, data: Data, allows_gaps: bool) -> Dataset:
    whole = Dataset(*read_data(d, name, data, with_gaps=True, reorders=True))
    if allows_gaps and (gaps := whole.gaps) is not None:  # The windows avoid them.
        check_values(name, whole.values, events_of(whole.d), is_read=~gaps, allows_nan=True)
    else:
        checked_data(whole.d, name, whole.values)
    if math.prod(whole.shape) * whole.steps == 0:
        raise ValueError(f"`{name}` is empty: it has shape {whole.values.shape}.")
    return whole


def _in_batches(
    data: Dataset, size: float, window: int | None = None, is_training: bool = False
) -> Dataset:
    data = data if window is None else cut_into_windows(data, window, is_training)
    return replace(data, batch_size=int(min(size, data.rows)))


def _split(whole: Dataset, share: float, size: float) -> tuple[Dataset, Dataset | None, str]:
    """The training set, the validation set, and a line for the user about them."""
    if not 0 <= share < 1:
        raise ValueError(f"As a share, `validation` must be from 0 to below 1, but got {share}.")
    if not share:
        return whole, None, ""
    if (split := hold_out(whole, share, size)) is None:
        warnings.warn(
            f"`data` of shape {whole.values.shape} is too small to hold any out, so there is no "
            "early stopping to prevent overfitting. Pass `validation=0` to accept that.",
            stacklevel=3,
        )
        return whole, None, ""
    kept, held_out, what = split
    return (
        kept,
        held_out,
        f"\nIt holds out {what} for early stopping. `validation=0` trains on all.",
    )


def _validation_set(d: AutoregressiveDistribution, validation: Any, window: int | None) -> Dataset:
    kept = (
        "network",
        "head",
        *(labels_of(d).from_data if isinstance(validation, TimeSeries) else ()),
    )
    inputs = (own for name, own in events_of(d).arguments.items() if name not in kept)
    if isinstance(validation, tuple) and isinstance(validation[0], AutoregressiveDistribution):
        own, validation = validation
        require_same_names(labels_of(own).names, labels_of(d).names, "the training data")
        d = _with_labels_of_weights(own.replace(network=d.network, head=d.head), d)
    elif d.observed is not None or any(any(own.batch_shapes) for own in inputs):
        raise ValueError(
            "`d` has a prefix, covariates, context, lengths or gaps for each training series, "
            "which do not belong to `validation`. Pass `validation=(d.replace(...), data)`."
        )
    return _without_labels(_dataset("validation", d, validation, allows_gaps=window is not None))
