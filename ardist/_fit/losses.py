"""What `fit` minimises: the loss of some data, in mini-batches."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._util.arrays import Shape, is_concrete, leading, per_row
from .._util.float64 import widened
from .._util.overflow import with_finite_gradients
from .._util.packing import map_ranked
from .._util.sharding import with_layout
from ..distribution import AutoregressiveDistribution, events_of, layout_of
from .unconstrained import with_free_weights


class Batch(NamedTuple):
    d: AutoregressiveDistribution
    values: Array
    counts: Bool[Array, "*rows"]  # false for the rows that only fill the last batch up
    skipped: Int[Array, "*batch"] | None = None
    event_weights: Float[Array, "*batch"] | None = None


def weighted(log_probs: Array, weights: Array | None) -> Array:
    return log_probs if weights is None else jnp.where(weights > 0, weights * log_probs, 0)


def _scheduled_log_prob(
    d: AutoregressiveDistribution, values: Array, probability: Array | float, key: PRNGKeyArray
) -> Array:
    """The network reads its own one-step draws in place of a random share of the values."""
    layout_of(d).require_sampler()
    draw_key, coin_key = jax.random.split(key)
    own = jax.lax.stop_gradient(d.conditionals(values).sample(draw_key))
    coins = jax.random.bernoulli(coin_key, probability, leading(own, len(d.step_shape)))
    coins &= events_of(d).asks_for_terms  # A step that is not scored is not the model's to draw.
    conditionals = d.conditionals(jnp.where(per_row(coins, own), own, values))
    counted = jnp.broadcast_to(d.counted, coins.shape)
    # A draw is in the support, unlike padding.
    values = jnp.where(per_row(counted, own), values, own)
    terms = jnp.where(conditionals.support(values), conditionals.log_prob(values), -jnp.inf)
    return terms.sum(range(-len(layout_of(d).position_shape), 0), where=counted)


def _in_fresh_orders(batch: Batch, key: PRNGKeyArray) -> AutoregressiveDistribution:
    """A random order for each event. Skipped steps stay first, and padding last."""
    d, steps = batch.d, layout_of(batch.d).steps
    shape = np.broadcast_shapes(d.batch_shape, leading(batch.values, d.event_dim))
    ranks, draws = _ranks(d), jax.random.uniform(key, (*shape, steps))
    for end in (batch.skipped, d.lengths):
        draws += 0 if end is None else 2 * (ranks >= end[..., None])
    return d.replace(order=draws.argsort(-1))


def _ranks(d: AutoregressiveDistribution) -> Int[Array, "*batch steps"]:
    """The step at which each flat position comes."""
    return jnp.arange(layout_of(d).steps) if d.order is None else d.order.argsort(-1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dataset:
    """Events and their values, cut into mini-batches along the first batch axis.

    The rows are split into `batch_size` contiguous blocks, and each mini-batch takes one row
    from each block. So if the rows are sharded, every row stays on its device.
    """

    d: AutoregressiveDistribution
    values: Array
    skipped: Int[Array, "*batch"] | None = None  # so many first steps are read, but not scored
    scheduled_sampling: Array | float | None = None
    event_weights: Float[Array, "*batch"] | None = None  # whose mean is 1
    batch_size: int = field(default=1, metadata={"static": True})

    @property
    def shape(self) -> Shape:
        return np.broadcast_shapes(self.d.batch_shape, leading(self.values, self.d.event_dim))

    @property
    def steps(self) -> int:
        return layout_of(self.d).steps

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def batches(self) -> int:
        return -(-self.rows // self.batch_size)

    @property
    def has_random_loss(self) -> bool:
        """Whether each pass draws fresh orders, or fresh values for the network to read."""
        reads_positions = events_of(self.d).adapted_network.traits.reads_positions
        return reads_positions or self.scheduled_sampling is not None

    @property
    def gaps(self) -> Bool[np.ndarray, "*batch steps"] | None:
        """The steps with a NaN that the distribution cannot integrate out, if there are any."""
        if not is_concrete(self.values, exists := events_of(self.d).exists):
            return None
        found = (np.isnan(np.asarray(self.values)) & exists).any(layout_of(self.d).step_axes)
        return found if found.any() else None

    def on_the_models_scale(self) -> np.ndarray | None:
        """Concrete values as `(..., steps, entries)` in float64, with NaN where none counts."""
        events = events_of(self.d)
        if not is_concrete(events, self.values):
            return None
        x = np.asarray(self.values, float)
        if (transform := events.aligned().transform) is not None:
            with jax.enable_x64(), np.errstate(all="ignore"):
                x = widened(transform.value).inv(x)
        x = np.where(events.exists, x, np.nan)
        return x.reshape(*x.shape[: x.ndim - self.d.event_dim], self.steps, -1)

    @property
    def weight_batch_shapes(self) -> list[Shape]:
        """The batch shape of each array of the network and the head."""
        events = events_of(self.d).aligned()
        return events.network.batch_shapes + events.head.batch_shapes

    def has_rows(self, array: Array, rank: int) -> bool:
        """Whether an array differs along the first batch axis."""
        sizes = leading(array, rank)
        return len(sizes) == len(self.shape) > 0 and sizes[0] != 1

    def batch(
        self, d: AutoregressiveDistribution, picks: Int[Array, " batch"], key: PRNGKeyArray | None
    ) -> Batch:
        """`d` is `self.d` with other weights. Without a `key`, no value is in two batches."""
        if self.batches == 1:
            return Batch(d, self.values, jnp.ones((), bool), self.skipped, self.event_weights)

        def take(array: Array, rank: int) -> Array:
            if not self.has_rows(array, rank):
                return array
            spare = self.batches * self.batch_size - self.rows
            padded = jnp.pad(array, [(0, spare)] + [(0, 0)] * (array.ndim - 1), mode="edge")
            blocks = padded.reshape(self.batch_size, self.batches, *array.shape[1:])
            return jax.vmap(lambda block, i: block[i])(blocks, picks)

        by_event = (x if x is None else take(x, 0) for x in (self.skipped, self.event_weights))
        values = take(self.values, d.event_dim)
        return Batch(map_ranked(take, d), values, self.exist(picks), *by_event)

    def exist(self, picks: Int[Array, " batch"]) -> Bool[Array, " batch"]:
        return jnp.arange(self.batch_size) * self.batches + picks < self.rows

    def loss(
        self, free: dict[str, Array], picks: Array, key: PRNGKeyArray, shuffles: bool = True
    ) -> Array:
        """An estimate of the loss per step. Over an epoch's picks, it averages to the exact one."""

        def loss(dataset: Dataset, free: dict[str, Array], picks: Array, key: Array) -> Array:
            cuts = jax.random.fold_in(key, 1) if shuffles else None
            batch = dataset.batch(with_free_weights(dataset.d, free), picks, cuts)
            log_probs = weighted(dataset._log_probs(batch, key), batch.event_weights)
            total = jnp.where(per_row(batch.counts, log_probs), log_probs, 0).sum()
            return -total * (dataset.batches / (math.prod(dataset.shape) * dataset.steps))

        return with_layout(PartitionSpec(), loss, self, free, picks, key)

    def _log_probs(self, batch: Batch, key: PRNGKeyArray) -> Array:
        d, values, share = batch.d, batch.values, self.scheduled_sampling
        if events_of(d).adapted_network.traits.reads_positions:
            d = _in_fresh_orders(batch, jax.random.fold_in(key, 2))
        if batch.skipped is not None:
            terms = d.step_log_probs(values)
            terms = terms.reshape(*leading(terms, len(layout_of(d).position_shape)), -1)
            return jnp.where(_ranks(d) >= batch.skipped[..., None], terms, 0).sum(-1)
        if share is None:
            return d.log_prob(values)
        return with_finite_gradients(lambda: _scheduled_log_prob(d, values, share, key))

    def mean_loss(self, free: dict[str, Array], key: PRNGKeyArray) -> Array:
        """The loss per event."""

        def of_batch(i: Array) -> Array:
            return self.loss(free, jnp.full(self.batch_size, i), jax.random.fold_in(key, i), False)

        return jax.lax.map(of_batch, jnp.arange(self.batches)).mean() * self.steps
