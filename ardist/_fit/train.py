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
from .policy import FEW_WEIGHTS, Kind, count_numbers
from .task import DEFAULT_BATCH_SIZE, Outcome, Task
from .unconstrained import unconstrained

LBFGS = optax.lbfgs(memory_size=30)
# The learning rate is 1 here, because `_epoch` multiplies the updates by `TrainingSchedule.rate`.
ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1.0))
_EPOCHS, _LBFGS_EPOCHS = 1000, 10_000
# The moving average of the weights spans about the last tenth of the steps so far.
_AVERAGING_RATIO = 10
_WARM_UP_STEPS = 20


class TrainingSchedule(NamedTuple):
    """The learning rate and the weight decay of `ADAM`."""

    rate: float
    decay: float

    @classmethod
    def of(cls, weights: Weights, data: Dataset, is_neural: bool) -> TrainingSchedule:
        """The rate falls with the network's size. The decay, like a prior, fades as data grow."""
        size, values = sum(a.size for a in weights.values()), math.prod(data.shape) * data.steps
        return cls(0.01 * min(1, math.sqrt(1e5 / size)), is_neural * min(0.3, 2000 / values))


class _State(NamedTuple):
    weights: Weights
    average: Weights  # the moving average, which is what gets validated and returned
    optimizer: optax.OptState
    has_had_gradient: dict[str, ArrayLike]  # Any other array is a buffer, which must not decay.


def train(
    task: Task, kind: Kind, optimizer: optax.GradientTransformation | None, patience: int
) -> Outcome:
    """Fits a network, or any model by the user's `optimizer`, in JAX's precision."""
    if jax.config.jax_enable_x64:
        task = task.in_float64()
    free = unconstrained(task.data.d, task.start)
    prefers_lbfgs = optimizer is None and _suits_lbfgs(task)
    batch_size = math.inf if prefers_lbfgs else DEFAULT_BATCH_SIZE
    training, held_out = task.datasets(batch_size, shifts_windows=True)
    if optimizer is None:
        optimizer = LBFGS if prefers_lbfgs and training.batches == 1 else ADAM
    schedule = TrainingSchedule.of(free, training, kind is Kind.NEURAL)
    with task.new_history(held_out) as history:
        _run_epochs(task, free, optimizer, schedule, training, held_out, patience, history)
        if history.validate is not None:  # A fitted model is not made worse.
            history.keep_if_best(free, history.validate(free))
    outcome = Outcome.of(history, training, free)
    if kind is Kind.STATISTICAL and held_out is None and task.max_epochs is None:
        return outcome._replace(weights=at_a_maximum(task, outcome.weights))
    return outcome


def _suits_lbfgs(task: Task) -> bool:
    """Its line search needs the same loss at every call, and pays only for a few weights."""
    is_random = task.data.has_random_loss or task.window is not None
    return not is_random and count_numbers(task.start) <= FEW_WEIGHTS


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
    epochs = task.max_epochs or (_LBFGS_EPOCHS if optimizer is LBFGS else _EPOCHS)
    state = _State(
        weights, weights, _init_optimizer(optimizer, weights), dict.fromkeys(weights, np.False_)
    )
    for epoch in range(epochs):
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
        if history.epochs_since_best and history.epochs_since_best % max(patience // 4, 1) == 0:
            schedule = schedule._replace(rate=schedule.rate / 2)
    if task.max_epochs is None:
        history.warn(f"The loss was still falling after {epochs} epochs: raise `max_epochs`")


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
    def step(state: _State, batch: tuple[Array, Array, PRNGKeyArray]) -> tuple[_State, Array]:
        count, indices, key = batch
        loss_of = lambda weights: data.loss(weights, indices, key)  # noqa: E731
        loss, grad = jax.value_and_grad(loss_of)(state.weights)
        updates, opt_state = optax.with_extra_args_support(optimizer).update(
            grad, state.optimizer, state.weights, value=loss, grad=grad, value_fn=loss_of
        )
        if optimizer is ADAM:
            rate = schedule.rate * jnp.minimum(1, (count + 1) / _WARM_UP_STEPS)
            updates = jax.tree.map(
                lambda u, w: rate * (u - schedule.decay * (w.ndim > 1) * w), updates, state.weights
            )
        is_live = {
            name: had | (grad[name] != 0).any() for name, had in state.has_had_gradient.items()
        }
        updates = {name: jnp.where(is_live[name], update, 0) for name, update in updates.items()}
        weights = optax.apply_updates(state.weights, updates)
        if optimizer is not ADAM:
            return _State(weights, weights, opt_state, is_live), loss
        step_size = _AVERAGING_RATIO / (count + _AVERAGING_RATIO)
        moves = jax.tree.map(lambda new, old: step_size * (new - old), weights, state.average)
        return _State(weights, optax.apply_updates(state.average, moves), opt_state, is_live), loss

    order_key, noise_key = jax.random.split(jax.random.fold_in(key, epoch))
    in_order = jnp.tile(jnp.arange(data.batches)[:, None], data.batch_size)
    indices = jax.random.permutation(order_key, in_order, independent=True)
    counts = epoch * data.batches + jnp.arange(data.batches)
    state, losses = jax.lax.scan(
        step, state, (counts, indices, jax.random.split(noise_key, data.batches))
    )
    if held_out is None:
        return state, {"train": data.mean_loss(state.average, key)}
    running = losses.mean() * data.steps
    return state, {"train": running, "validation": held_out.mean_loss(state.average, key)}
