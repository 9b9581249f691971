"""The training loop, with early stopping and a learning rate that halves on plateaus."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray

from .._util.compiling import quick_jit
from .estimate import at_a_maximum
from .history import History, Weights
from .losses import Dataset
from .policy import FEW_WEIGHTS, Kind, count_entries
from .task import DEFAULT_BATCH_SIZE, Outcome, Task
from .unconstrained import unconstrained

LBFGS = optax.lbfgs(memory_size=30)
# The learning rate is 1 here, because `_epoch` multiplies the updates by `TrainingSchedule.rate`.
ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1.0))
# The defaults of `max_epochs`.
_EPOCHS = 1000
_LBFGS_EPOCHS = 10_000
# The moving average of the weights spans about the last tenth of the steps so far.
_AVERAGING_RATIO = 10
_WARM_UP_STEPS = 20


class TrainingSchedule(NamedTuple):
    """The learning rate and the weight decay of `ADAM`."""

    rate: float
    decay: float

    @classmethod
    def of(cls, weights: Weights, data: Dataset, is_neural: bool) -> TrainingSchedule:
        """Returns the first schedule for these weights and data.

        A larger network gets a lower rate. The decay, like a prior, fades as the data grow.
        """
        num_weights = sum(array.size for array in weights.values())
        num_values = math.prod(data.shape) * data.num_steps
        rate = 0.01 * min(1, math.sqrt(1e5 / num_weights))
        decay = min(0.3, 2000 / num_values) if is_neural else 0.0
        return cls(rate, decay)


class _State(NamedTuple):
    weights: Weights
    average: Weights  # The moving average of the weights, which is what is validated and returned.
    optimizer: optax.OptState
    # An array that has never had a gradient is a buffer, which must not decay.
    has_had_gradient: dict[str, ArrayLike]


def train(
    task: Task, kind: Kind, optimizer: optax.GradientTransformation | None, patience: int
) -> Outcome:
    """Fits a network, or any model under the user's `optimizer`, in JAX's default precision."""
    if jax.config.jax_enable_x64:
        task = task.in_float64()
    free_start = unconstrained(task.data.d, task.start)
    prefers_lbfgs = optimizer is None and _suits_lbfgs(task)
    batch_size = math.inf if prefers_lbfgs else DEFAULT_BATCH_SIZE
    training, held_out = task.datasets(batch_size, shifts_windows=True)
    if optimizer is None:
        optimizer = LBFGS if prefers_lbfgs and training.num_batches == 1 else ADAM
    schedule = TrainingSchedule.of(free_start, training, kind is Kind.NEURAL)
    with task.new_history(held_out) as history:
        _run_epochs(task, free_start, optimizer, schedule, training, held_out, patience, history)
        if history.validate is not None:  # The start competes too, so a good one is not lost.
            history.keep_if_best(free_start, history.validate(free_start))
    outcome = Outcome.of(history, training, free_start)
    if kind is Kind.STATISTICAL and held_out is None and task.max_epochs is None:
        return outcome._replace(weights=at_a_maximum(task, outcome.weights))
    return outcome


def _suits_lbfgs(task: Task) -> bool:
    """Returns True if the loss is deterministic and there are few weights.

    The line search of L-BFGS needs the same loss at every call, and pays off only in a small model.
    """
    is_random = task.data.has_random_loss or task.window is not None
    return not is_random and count_entries(task.start) <= FEW_WEIGHTS


def _run_epochs(
    task: Task,
    weights: Weights,
    optimizer: optax.GradientTransformation,
    schedule: TrainingSchedule,
    data: Dataset,
    held_out: Dataset | None,
    patience: int,
    history: History,
) -> None:
    """Trains until the loss stops improving, and records each epoch in `history`."""
    max_epochs = task.max_epochs or (_LBFGS_EPOCHS if optimizer is LBFGS else _EPOCHS)
    state = _State(
        weights=weights,
        average=weights,
        optimizer=_init_optimizer(optimizer, weights),
        has_had_gradient=dict.fromkeys(weights, np.False_),
    )
    epochs_per_halving = max(patience // 4, 1)
    for epoch in range(max_epochs):
        state, epoch_losses = _epoch(optimizer, state, data, held_out, schedule, task.key, epoch)
        losses = {name: float(loss) for name, loss in epoch_losses.items()}
        history.record(state.average, **losses)
        if not all(map(math.isfinite, losses.values())):
            message = (
                f"The loss became non-finite in epoch {epoch + 1} ({losses}). Look for data "
                "outside the head's support, standardise it, or lower the learning rate"
            )
            if history.best is None:
                raise FloatingPointError(f"{message}.")
            return history.warn(message)
        if history.epochs_since_best >= patience:
            return None
        if history.epochs_since_best and history.epochs_since_best % epochs_per_halving == 0:
            schedule = schedule._replace(rate=schedule.rate / 2)
    if task.max_epochs is None:
        history.warn(f"The loss was still falling after {max_epochs} epochs: raise `max_epochs`")


@partial(quick_jit, static_argnums=(0,))
def _init_optimizer(optimizer: optax.GradientTransformation, weights: Weights) -> optax.OptState:
    return optimizer.init(weights)


@partial(jax.jit, static_argnums=0)
def _epoch(
    optimizer: optax.GradientTransformation,
    state: _State,
    data: Dataset,
    held_out: Dataset | None,
    schedule: TrainingSchedule,
    key: PRNGKeyArray,
    epoch: int,
) -> tuple[_State, dict[str, Array]]:
    """Takes one step for each mini-batch. Returns the new state and the epoch's losses."""

    def step(state: _State, batch: tuple[Array, Array, PRNGKeyArray]) -> tuple[_State, Array]:
        step_number, picks, key = batch

        def batch_loss(weights: Weights) -> Array:
            return data.loss(weights, picks, key)

        loss, grad = jax.value_and_grad(batch_loss)(state.weights)
        updates, opt_state = optax.with_extra_args_support(optimizer).update(
            grad, state.optimizer, state.weights, value=loss, grad=grad, value_fn=batch_loss
        )
        if optimizer is ADAM:
            rate = schedule.rate * jnp.minimum(1, (step_number + 1) / _WARM_UP_STEPS)

            def with_rate_and_decay(update: Array, weight: Array) -> Array:
                is_matrix = weight.ndim > 1  # Biases and other vectors do not decay.
                return rate * (update - schedule.decay * is_matrix * weight)

            updates = jax.tree.map(with_rate_and_decay, updates, state.weights)
        has_had_gradient = {
            name: had_gradient | (grad[name] != 0).any()
            for name, had_gradient in state.has_had_gradient.items()
        }
        updates = {
            name: jnp.where(has_had_gradient[name], update, 0) for name, update in updates.items()
        }
        weights = optax.apply_updates(state.weights, updates)
        if optimizer is not ADAM:
            return _State(weights, weights, opt_state, has_had_gradient), loss
        step_size = _AVERAGING_RATIO / (step_number + _AVERAGING_RATIO)
        average_updates = jax.tree.map(
            lambda weight, mean: step_size * (weight - mean), weights, state.average
        )
        average = optax.apply_updates(state.average, average_updates)
        return _State(weights, average, opt_state, has_had_gradient), loss

    order_key, noise_key = jax.random.split(jax.random.fold_in(key, epoch))
    in_order = jnp.tile(jnp.arange(data.num_batches)[:, None], data.batch_size)
    picks = jax.random.permutation(order_key, in_order, independent=True)
    step_numbers = epoch * data.num_batches + jnp.arange(data.num_batches)
    state, losses = jax.lax.scan(
        step, state, (step_numbers, picks, jax.random.split(noise_key, data.num_batches))
    )
    if held_out is None:
        return state, {"train": data.mean_loss(state.average, key)}
    running_loss = losses.mean() * data.num_steps
    return state, {"train": running_loss, "validation": held_out.mean_loss(state.average, key)}
