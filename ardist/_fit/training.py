"""The epochs: steps of an optimiser, until the loss stops falling."""

import math
import warnings
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray
from tqdm.auto import trange

from .._base.compiling import light_jit
from .datasets import Dataset

Weights = dict[str, Array]
History = dict[str, list[float]]

LBFGS = optax.lbfgs(memory_size=30)
ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1.0))  # times `Pace.rate`
_EPOCHS, _LBFGS_EPOCHS = 1000, 10_000
# The average of the weights spans about one part in so many of the steps so far.
_AVERAGED = 10
_WARM_UP = 20


class Pace(NamedTuple):
    """The learning rate and the weight decay of `ADAM`."""

    rate: float
    decay: float

    @classmethod
    def of(cls, weights: Weights, data: Dataset, is_neural: bool) -> "Pace":
        """A larger network takes smaller steps. More data, as under a prior, need less decay."""
        size, values = sum(a.size for a in weights.values()), math.prod(data.shape) * data.steps
        return cls(0.01 * min(1, math.sqrt(1e5 / size)), is_neural * min(0.3, 2000 / values))


class _State(NamedTuple):
    weights: Weights
    average: Weights  # which is what gets scored
    optimizer: optax.OptState


def train(
    key: PRNGKeyArray,
    weights: Weights,
    optimizer: optax.GradientTransformation,
    pace: Pace,
    data: Dataset,
    held_out: Dataset | None,
    max_epochs: int | None,
    patience: int,
    progress: bool,
) -> tuple[Weights | None, History]:
    """The best weights, if any had a finite loss."""
    epochs = max_epochs or (_LBFGS_EPOCHS if optimizer is LBFGS else _EPOCHS)
    history: History = {"train": [], "validation": []}
    state = _State(weights, weights, _start(optimizer, weights))
    best, best_loss, stale = None, math.inf, 0
    try:
        for epoch in (bar := trange(epochs, disable=not progress, desc="fit", unit="epoch")):
            state, found = _epoch(optimizer, state, data, held_out, pace, key, epoch)
            losses = {name: float(loss) for name, loss in found.items()}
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
                best, best_loss, stale = state.average, loss, 0
            if stale >= patience:
                break
            if stale and stale % max(patience // 4, 1) == 0:
                pace = pace._replace(rate=pace.rate / 2)
        else:
            if max_epochs is None:
                _warn(f"The loss was still falling after {epochs} epochs: raise `max_epochs`", best)
    except KeyboardInterrupt:
        _warn(f"Training was interrupted after {len(history['train'])} epochs", best)
    return best, history


def _warn(what: str, best: Weights | None) -> None:
    weights = "starting weights" if best is None else "best weights so far"
    warnings.warn(f"{what}. `fit` returns the {weights}.", stacklevel=4)


@partial(light_jit, static_argnums=(0,))
def _start(optimizer: optax.GradientTransformation, weights: Weights) -> optax.OptState:
    return optimizer.init(weights)


@partial(jax.jit, static_argnums=0)
def _epoch(
    optimizer: optax.GradientTransformation,
    state: _State,
    data: Dataset,
    held_out: Dataset | None,
    pace: Pace,
    key: PRNGKeyArray,
    epoch: int,
) -> tuple[_State, dict[str, Array]]:
    def step(state: _State, given: tuple[Array, Array, PRNGKeyArray]) -> tuple[_State, Array]:
        count, picks, key = given
        loss_of = lambda weights: data.loss(weights, picks, key)  # noqa: E731
        loss, grad = jax.value_and_grad(loss_of)(state.weights)
        updates, inner = optax.with_extra_args_support(optimizer).update(
            grad, state.optimizer, state.weights, value=loss, grad=grad, value_fn=loss_of
        )
        if optimizer is not ADAM:
            weights = optax.apply_updates(state.weights, updates)
            return _State(weights, weights, inner), loss
        rate = pace.rate * jnp.minimum(1, (count + 1) / _WARM_UP)
        updates = jax.tree.map(
            lambda u, w: rate * (u - pace.decay * (w.ndim > 1) * w), updates, state.weights
        )
        weights = optax.apply_updates(state.weights, updates)
        share = _AVERAGED / (count + _AVERAGED)
        moves = jax.tree.map(lambda new, old: share * (new - old), weights, state.average)
        return _State(weights, optax.apply_updates(state.average, moves), inner), loss

    order_key, noise_key = jax.random.split(jax.random.fold_in(key, epoch))
    in_order = jnp.tile(jnp.arange(data.batches)[:, None], data.batch_size)
    picks = jax.random.permutation(order_key, in_order, independent=True)
    counts = epoch * data.batches + jnp.arange(data.batches)
    state, losses = jax.lax.scan(
        step, state, (counts, picks, jax.random.split(noise_key, data.batches))
    )
    if held_out is None:
        return state, {"train": data.mean_loss(state.average, key)}
    running = losses.mean() * data.steps
    return state, {"train": running, "validation": held_out.mean_loss(state.average, key)}
