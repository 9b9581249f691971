"""What `fit` minimises: the data in mini-batches, and the weights in unconstrained form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray
from numpyro.distributions import biject_to, constraints

from .._base.arrays import Shape, is_float, leading, per_row
from .._base.overflow import despite_unused_overflow
from .._base.packing import map_ranked
from .._base.sharding import with_layout
from .._base.weights import Weight, weights_of, with_weights
from .._distribution import AutoregressiveDistribution, position_shape

# The unconstrained stand-in for a value on its constraint's boundary. Any further out, its
# gradient would be too flat to bring it back.
_FAR = 4.0


def _is_under(name: str, prefix: str) -> bool:
    return name == prefix or name.startswith((f"{prefix}.", f"{prefix}["))


def free_weights(
    d: AutoregressiveDistribution, trainable: str | Sequence[str] | None
) -> dict[str, Array]:
    """The weights to train, in unconstrained form."""
    floats = {
        name: weight
        for name, weight in weights_of(network=d.network, head=d.head).items()
        if hasattr(weight.value, "dtype") and is_float(weight.value)
    }
    if not floats:
        raise ValueError(
            "The network and the head hold no float arrays to train. Python floats stay fixed, "
            "and a function hides what it closes over: use arrays, in an Equinox module or "
            "`jax.tree_util.Partial`."
        )
    chosen = (
        ("network", "head")
        if trainable is None
        else [trainable]
        if isinstance(trainable, str)
        else trainable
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


def with_free_weights(
    d: AutoregressiveDistribution, free: dict[str, Array]
) -> AutoregressiveDistribution:
    def value(name: str, weight: Weight) -> Any:
        if name not in free:
            return weight.value
        if weight.constraint is None:
            # A logit of -inf marks something impossible, and stays.
            return jnp.where(jnp.isinf(weight.value), weight.value, free[name])
        return biject_to(weight.constraint)(free[name])

    parts = {"network": d.network, "head": d.head}
    return d.replace(
        **with_weights([value(*item) for item in weights_of(**parts).items()], **parts)
    )


def _scheduled_log_prob(
    d: AutoregressiveDistribution, values: Array, probability: Array | float, key: PRNGKeyArray
) -> Array:
    """The network reads its own one-step draws in place of a random share of the values."""
    draw_key, coin_key = jax.random.split(key)
    own = jax.lax.stop_gradient(d.conditionals(values).sample(draw_key))
    coins = jax.random.bernoulli(coin_key, probability, leading(own, len(d.step_shape)))
    conditionals = d.conditionals(jnp.where(per_row(coins, own), own, values))
    counted = jnp.broadcast_to(d.counted, coins.shape)
    values = jnp.where(per_row(counted, own), values, own)  # A draw is harmless padding.
    terms = jnp.where(conditionals.support(values), conditionals.log_prob(values), -jnp.inf)
    return terms.sum(range(-len(position_shape(d)), 0), where=counted)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dataset:
    """Events and their values, cut into mini-batches along the first batch axis.

    The rows are dealt into `batch_size` runs of neighbours, and each mini-batch takes one row
    from each run. So if the rows are sharded, every row stays on its device.
    """

    d: AutoregressiveDistribution
    values: Array
    scheduled_sampling: Array | float | None
    batch_size: int = field(metadata={"static": True})

    @property
    def shape(self) -> Shape:
        return np.broadcast_shapes(self.d.batch_shape, leading(self.values, self.d.event_dim))

    @property
    def steps(self) -> int:
        return math.prod(position_shape(self.d))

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
        d, values, counts = with_free_weights(self.d, free), self.values, jnp.ones((), bool)
        if self.batches > 1:

            def take(array: Array, rank: int) -> Array:
                runs = self._runs(array, rank)
                return array if runs is None else jax.vmap(lambda run, i: run[i])(runs, picks)

            d, values = map_ranked(take, d), take(values, d.event_dim)
            counts = jnp.arange(self.batch_size) * self.batches + picks < self.rows
        if self.scheduled_sampling is None:
            log_probs = d.log_prob(values)
        else:
            share = self.scheduled_sampling
            log_probs = despite_unused_overflow(lambda: _scheduled_log_prob(d, values, share, key))
        total = jnp.where(per_row(counts, log_probs), log_probs, 0).sum()
        return -total * (self.batches / (math.prod(self.shape) * self.steps))

    def mean_loss(self, free: dict[str, Array], key: PRNGKeyArray) -> Array:
        """The loss per event."""

        def of_batch(i: Array) -> Array:
            return self.loss(free, jnp.full(self.batch_size, i), jax.random.fold_in(key, i))

        return jax.lax.map(of_batch, jnp.arange(self.batches)).mean() * self.steps
