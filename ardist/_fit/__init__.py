"""Maximum likelihood by teacher forcing."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray
from optax.contrib import reduce_on_plateau
from tqdm.auto import trange

from .._base.arrays import as_count, as_key, leading
from .._base.containers import Data
from .._base.weights import weights_of
from .._distribution import (
    AutoregressiveDistribution,
    as_events,
    column_names,
    require_distribution,
    require_same_columns,
    with_gaps,
)
from .problem import Dataset, free_weights, with_free_weights

_BATCH_SIZE = 64
_FEW_WEIGHTS = 200
_EPOCHS, _LBFGS_EPOCHS = 1000, 10_000
_LBFGS = optax.lbfgs(memory_size=30)
_ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3, weight_decay=0.01))


def fit(
    key: PRNGKeyArray,
    d: AutoregressiveDistribution,
    data: Data,
    *,
    validation: Data | tuple[AutoregressiveDistribution, Data] | None = None,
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
            the data and of every array of `d` that has it. For a filter, a NaN is a gap.
        validation: Data for `d`, or `(d_validation, data)` where it has its own prefix,
            covariates or lengths. Its loss picks the best weights; without it, the training
            loss does.
        trainable: Names such as `"head"` or `"network.layers[0]"`: only these are trained.
        optimizer: Any Optax optimiser. By default, a statistical model or one of up to 200
            weights is fitted by L-BFGS on all the data at once. Larger networks, mini-batches and
            scheduled sampling get AdamW at 0.003, halved whenever a quarter of `patience` passes
            without a better loss.
        batch_size: Events per mini-batch; 64 unless L-BFGS is used.
        max_epochs: The most passes over the data. By default 1,000, or 10,000 for L-BFGS, with a
            warning if the loss is still falling then.
        patience: Stops after this many epochs without a better loss.
        scheduled_sampling: The probability that the network reads its own one-step draw in
            place of a value. Above 0, this is no longer maximum likelihood.
        progress: Shows a progress bar.

    Returns:
        The distribution with the best weights, and the `"train"` and `"validation"` loss after
        each epoch: minus the mean `log_prob` of an event.
    """
    require_distribution("d", d)
    as_key(key)
    patience = as_count("patience", patience)
    if not 0 <= scheduled_sampling <= 1:
        raise ValueError(f"`scheduled_sampling` must be from 0 to 1, but got {scheduled_sampling}.")
    free = free_weights(d, trainable)
    is_small = sum(array.size for array in free.values()) <= _FEW_WEIGHTS
    weights = weights_of(network=d.network, head=d.head)
    is_statistical = all(weights[name].constraint is not None for name in free)
    at_once = (is_small or is_statistical) and optimizer is None and not scheduled_sampling
    size = math.inf if at_once else _BATCH_SIZE
    size = size if batch_size is None else as_count("batch_size", batch_size)
    train = _dataset("data", d, data, size, scheduled_sampling or None)
    held_out = None if validation is None else _validation_set(d, validation, size)
    if optimizer is None:
        optimizer = _LBFGS if at_once and train.batches == 1 else _ADAM
    epochs = _LBFGS_EPOCHS if optimizer is _LBFGS else _EPOCHS
    epochs = epochs if max_epochs is None else as_count("max_epochs", max_epochs)

    history: dict[str, list[float]] = {"train": [], "validation": []}
    state, best, best_loss, stale = optimizer.init(free), None, math.inf, 0
    plateau = reduce_on_plateau(0.5, max(patience // 4, 1), rtol=0, atol=np.finfo(float).tiny)
    schedule, lower_rate = plateau.init(jnp.zeros(())), jax.jit(plateau.update)
    try:
        for epoch in (bar := trange(epochs, disable=not progress, desc="fit", unit="epoch")):
            rate = schedule.scale
            free, state, losses = _epoch(optimizer, free, state, train, held_out, rate, key, epoch)
            losses = {name: float(loss) for name, loss in losses.items()}
            for name, loss in losses.items():
                history[name].append(loss)
            bar.set_postfix(losses, refresh=False)
            if not all(map(math.isfinite, losses.values())):
                _warn(
                    f"The loss became non-finite in epoch {epoch + 1} ({losses}). Look for data "
                    "outside the head's support, standardise it, or lower the learning rate",
                    best,
                )
                break
            loss, stale = losses.get("validation", losses["train"]), stale + 1
            if loss < best_loss:
                best, best_loss, stale = free, loss, 0
            if stale >= patience:
                break
            if optimizer is _ADAM:
                _, schedule = lower_rate({}, schedule, value=loss)
        else:
            if max_epochs is None:
                _warn(f"The loss was still falling after {epochs} epochs: raise `max_epochs`", best)
    except KeyboardInterrupt:
        _warn(f"Training was interrupted after {len(history['train'])} epochs", best)
    return d if best is None else with_free_weights(d, best), history


def _warn(what: str, best: dict[str, Array] | None) -> None:
    weights = "starting weights" if best is None else "best weights so far"
    warnings.warn(f"{what}. `fit` returns the {weights}.", stacklevel=3)


def _dataset(
    name: str,
    d: AutoregressiveDistribution,
    data: Data,
    size: float,
    scheduled_sampling: float | None = None,
) -> Dataset:
    d = with_gaps(name, d, data)
    whole = Dataset(d, as_events(name, d, data), scheduled_sampling, 1)
    if math.prod(whole.shape) * whole.steps == 0:
        raise ValueError(f"`{name}` is empty: it has shape {whole.values.shape}.")
    return replace(whole, batch_size=int(min(size, whole.rows)))


def _validation_set(d: AutoregressiveDistribution, validation: Any, size: float) -> Dataset:
    ranks = {"prefix": 1 + len(d.step_shape), "covariates": 2, "context": 1, "order": 1}
    ranks |= {"lengths": 0, "prefix_lengths": 0}
    if isinstance(validation, tuple) and isinstance(validation[0], AutoregressiveDistribution):
        own, validation = validation
        require_same_columns(own, column_names(d), "the training data")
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
    return _dataset("validation", d, validation, size)


@partial(jax.jit, static_argnums=0)
def _epoch(
    optimizer: optax.GradientTransformation,
    free: dict[str, Array],
    state: optax.OptState,
    train: Dataset,
    held_out: Dataset | None,
    rate: Array,
    key: PRNGKeyArray,
    epoch: int,
) -> tuple[dict[str, Array], optax.OptState, dict[str, Array]]:
    def step(carry: tuple, batch: tuple[Array, PRNGKeyArray]) -> tuple[tuple, Array]:
        free, state = carry
        loss_of = lambda free: train.loss(free, *batch)  # noqa: E731
        loss, grad = jax.value_and_grad(loss_of)(free)
        updates, state = optax.with_extra_args_support(optimizer).update(
            grad, state, free, value=loss, grad=grad, value_fn=loss_of
        )
        return (
            optax.apply_updates(free, jax.tree.map(lambda u: rate.astype(u.dtype) * u, updates)),
            state,
        ), loss

    order_key, noise_key = jax.random.split(jax.random.fold_in(key, epoch))
    in_order = jnp.tile(jnp.arange(train.batches)[:, None], train.batch_size)
    picks = jax.random.permutation(order_key, in_order, independent=True)
    batches = picks, jax.random.split(noise_key, train.batches)
    (free, state), losses = jax.lax.scan(step, (free, state), batches)
    if held_out is None:
        return free, state, {"train": train.mean_loss(free, key)}
    running = losses.mean() * train.steps
    return free, state, {"train": running, "validation": held_out.mean_loss(free, key)}
