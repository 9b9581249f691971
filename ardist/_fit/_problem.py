"""What `fit` minimises: the data in mini-batches, and the weights in unconstrained form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray
from numpyro.distributions import biject_to, constraints

from .._arrays import is_float, per_row
from .._batching import Events, keys_for, leading
from .._event import Event
from .._packing import Packed
from .._sampling import redraw
from .._sharding import with_layout
from .._weights import PARTS, Weight, weights_of, with_weights

# The unconstrained stand-in for a value on its constraint's boundary. Any further out, its
# gradient would be too flat to bring it back.
_FAR = 4.0


def _is_under(name: str, prefix: str) -> bool:
    return name == prefix or name.startswith((f"{prefix}.", f"{prefix}["))


def free_weights(events: Events, trainable: str | Sequence[str] | None) -> dict[str, Array]:
    """The weights to train, in unconstrained form."""
    floats = {
        name: weight
        for name, weight in weights_of(events).items()
        if hasattr(weight.value, "dtype") and is_float(weight.value)
    }
    if not floats:
        raise ValueError(
            "The network and the head hold no float arrays to train. Python floats stay fixed, "
            "and a function hides what it closes over: use arrays, in an Equinox module or "
            "`jax.tree_util.Partial`."
        )
    chosen = (
        PARTS if trainable is None else [trainable] if isinstance(trainable, str) else trainable
    )
    if not isinstance(chosen, list | tuple) or not all(isinstance(name, str) for name in chosen):
        raise TypeError(
            f"`trainable` must be a name or a list of names, but got {trainable!r:.80}."
        )
    unknown = [prefix for prefix in chosen if not any(_is_under(name, prefix) for name in floats)]
    if trainable is not None and (unknown or not chosen):
        raise ValueError(f"`trainable` must name some of {list(floats)}, but got {unknown}.")
    return {
        name: _unconstrain(weight)
        for name, weight in floats.items()
        if any(_is_under(name, prefix) for prefix in chosen)
    }


def _unconstrain(weight: Weight) -> Array:
    free = biject_to(weight.constraint or constraints.real).inv(jnp.asarray(weight.value))
    return jnp.nan_to_num(free, posinf=_FAR, neginf=-_FAR).astype(weight.value.dtype)


def with_free_weights(events: Events, free: dict[str, Array]) -> Events:
    def value(name: str, weight: Weight) -> Any:
        if name not in free:
            return weight.value
        if weight.constraint is None:
            # A logit of -inf marks something impossible, and stays.
            return jnp.where(jnp.isinf(weight.value), weight.value, free[name])
        return biject_to(weight.constraint)(free[name])

    return with_weights(events, [value(*item) for item in weights_of(events).items()])


def _scheduled_log_prob(event: Event, value: Array, probability: Array, key: PRNGKeyArray) -> Array:
    """The network reads its own one-step draws in place of a random share of the values."""
    draw_key, coin_key = jax.random.split(key)
    own = jax.lax.stop_gradient(redraw(event, value, draw_key))
    coins = jax.random.bernoulli(coin_key, probability, event.layout.position_shape)
    return event.log_prob(value, reads=jnp.where(per_row(coins, own), own, value))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dataset:
    """Events and their values, cut into mini-batches along the first batch axis.

    The rows are dealt into `batch_size` runs of neighbours, and each mini-batch takes one row
    from each run. So if the rows are sharded, every row stays on its device.
    """

    events: Events
    values: Array
    scheduled_sampling: Any
    batch_size: int = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        own = leading(self.values, len(self.events.layout.event_shape))
        return np.broadcast_shapes(self.events.shape, own)

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def batches(self) -> int:
        return -(-self.rows // self.batch_size)

    def _runs(self, array: Array, rank: int) -> Array | None:
        sizes = leading(array, rank)
        if len(sizes) < len(self.shape) or sizes[0] == 1:
            return None
        spare = self.batches * self.batch_size - self.rows
        padded = jnp.pad(array, [(0, spare)] + [(0, 0)] * (array.ndim - 1), mode="edge")
        return padded.reshape(self.batch_size, self.batches, *array.shape[1:])

    def loss(self, free: dict[str, Array], picks: Int[Array, " batch"], key: PRNGKeyArray) -> Array:
        """An estimate of the loss per step. Over an epoch's picks, it averages to the exact one."""
        return with_layout(PartitionSpec(), Dataset._loss, self, free, picks, key)

    def _loss(self, free: dict[str, Array], picks: Array, key: PRNGKeyArray) -> Array:
        events, values, counts = with_free_weights(self.events, free), self.values, True
        rank = len(events.layout.event_shape)
        if self.batches > 1:

            def take(array: Array, rank: int) -> Array:
                runs = self._runs(array, rank)
                return array if runs is None else jax.vmap(lambda run, i: run[i])(runs, picks)

            def cut(part: Packed) -> Packed:
                return part.with_arrays(list(map(take, part.arrays, part.ranks)))

            parts = {name: cut(part) for name, part in events.aligned().items()}
            events = replace(events, parts=parts, expanded=(self.batch_size, *self.shape[1:]))
            values = take(values, rank)
            counts = jnp.arange(self.batch_size) * self.batches + picks < self.rows  # type: ignore[assignment]
        if self.scheduled_sampling is None:
            log_probs = events.map(Event.log_prob, (values, rank))
        else:
            keys = keys_for(key, np.broadcast_shapes(events.shape, leading(values, rank)))
            log_probs = events.map(
                _scheduled_log_prob, (values, rank), (self.scheduled_sampling, 0), keys
            )
        total = jnp.where(per_row(jnp.asarray(counts), log_probs), log_probs, 0).sum()
        return -total * (self.batches / (math.prod(self.shape) * events.layout.steps))

    def mean_loss(self, free: dict[str, Array], key: PRNGKeyArray) -> Array:
        """The loss per event."""

        def of_batch(i: Array) -> Array:
            return self.loss(free, jnp.full(self.batch_size, i), jax.random.fold_in(key, i))

        return jax.lax.map(of_batch, jnp.arange(self.batches)).mean() * self.events.layout.steps
