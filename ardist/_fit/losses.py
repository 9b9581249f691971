"""Defines the loss that `fit` minimises, and the mini-batches in which it is computed."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._util.arrays import Shape, batch_shape_of, is_concrete, per_row
from .._util.float64 import as_float64_tree
from .._util.overflow import with_finite_gradients
from .._util.packing import map_ranked
from .._util.sharding import with_layout
from ..distribution import AutoregressiveDistribution, events_of, layout_of
from .unconstrained import with_free_weights


class Batch(NamedTuple):
    """One mini-batch. The fields are those of `Dataset`, for the batch's rows alone."""

    d: AutoregressiveDistribution
    values: Array
    is_real_row: Bool[Array, "*rows"]  # False for the rows that only pad a batch to its size.
    skipped: Int[Array, "*batch"] | None = None
    event_weights: Float[Array, "*batch"] | None = None


def weighted(log_probs: Array, weights: Array | None) -> Array:
    """Multiplies each event's log density by its weight. A weight of 0 gives 0, even with -inf."""
    return log_probs if weights is None else jnp.where(weights > 0, weights * log_probs, 0)


def _scheduled_log_prob(
    d: AutoregressiveDistribution, values: Array, probability: Array | float, key: PRNGKeyArray
) -> Array:
    """Scores `values` while the network reads its own draws in place of a random share of them."""
    layout_of(d).require_sampler()
    draw_key, coin_key = jax.random.split(key)
    draws = jax.lax.stop_gradient(d.conditionals(values).sample(draw_key))
    is_replaced = jax.random.bernoulli(
        coin_key, probability, batch_shape_of(draws, len(d.step_shape))
    )
    # The model does not generate a step that is not scored, so such a step keeps its value.
    is_replaced &= events_of(d).scored_mask
    conditionals = d.conditionals(jnp.where(per_row(is_replaced, draws), draws, values))
    is_scored = jnp.broadcast_to(d.counted, is_replaced.shape)
    # Padding may lie outside the support, so a draw takes its place.
    values = jnp.where(per_row(is_scored, draws), values, draws)
    terms = jnp.where(conditionals.support(values), conditionals.log_prob(values), -jnp.inf)
    return terms.sum(range(-len(layout_of(d).position_shape), 0), where=is_scored)


def _in_random_orders(batch: Batch, key: PRNGKeyArray) -> AutoregressiveDistribution:
    """Gives each event a random order, in which skipped steps stay first and padding stays last."""
    d = batch.d
    shape = np.broadcast_shapes(d.batch_shape, batch_shape_of(batch.values, d.event_dim))
    ranks = _ranks(d)
    sort_keys = jax.random.uniform(key, (*shape, layout_of(d).steps))
    for end in (batch.skipped, d.lengths):
        if end is not None:  # The steps from `end` on sort after all the steps before it.
            sort_keys += 2 * (ranks >= end[..., None])
    return d.replace(order=sort_keys.argsort(-1))


def _ranks(d: AutoregressiveDistribution) -> Int[Array, "*batch steps"]:
    """Returns the step at which each flat position is generated."""
    return jnp.arange(layout_of(d).steps) if d.order is None else d.order.argsort(-1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dataset:
    """A distribution and its observed values, cut into mini-batches along the first batch axis.

    The entries along that axis are called rows. They are split into `batch_size` contiguous blocks,
    and a mini-batch takes one row from each block. Its `picks` are the indices of those rows within
    their blocks. So if the rows are sharded, every row stays on its device.

    Attributes:
        d: The distribution, with its starting weights.
        values: The observed events.
        skipped: For each event, the number of first steps that are read but not scored.
        scheduled_sampling: The probability that the network reads its own draw, or None for never.
        event_weights: How much each event counts. The mean is 1.
        batch_size: The number of rows in a mini-batch.
    """

    d: AutoregressiveDistribution
    values: Array
    skipped: Int[Array, "*batch"] | None = None
    scheduled_sampling: Array | float | None = None
    event_weights: Float[Array, "*batch"] | None = None
    batch_size: int = field(default=1, metadata={"static": True})

    @property
    def shape(self) -> Shape:
        """The batch shape of the events."""
        return np.broadcast_shapes(
            self.d.batch_shape, batch_shape_of(self.values, self.d.event_dim)
        )

    @property
    def num_steps(self) -> int:
        return layout_of(self.d).steps

    @property
    def num_rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def num_batches(self) -> int:
        return -(-self.num_rows // self.batch_size)

    @property
    def has_random_loss(self) -> bool:
        """True if each pass draws random orders, or random values for the network to read."""
        reads_positions = events_of(self.d).adapted_network.traits.reads_positions
        return reads_positions or self.scheduled_sampling is not None

    @property
    def gaps(self) -> Bool[np.ndarray, "*batch steps"] | None:
        """A mask of the steps with a NaN that `d` cannot integrate out, or None without any."""
        exists = events_of(self.d).exists
        if not is_concrete(self.values, exists):
            return None
        is_gap = (np.isnan(np.asarray(self.values)) & exists).any(layout_of(self.d).step_axes)
        return is_gap if is_gap.any() else None

    def on_the_models_scale(self) -> np.ndarray | None:
        """Returns the values with the transform undone, as `(..., steps, entries)` in float64.

        Padding and gaps are NaN. Returns None if the data are not concrete.
        """
        events = events_of(self.d)
        if not is_concrete(events, self.values):
            return None
        x = np.asarray(self.values, float)
        transform = events.aligned().transform
        if transform is not None:
            with jax.enable_x64(), np.errstate(all="ignore"):
                x = as_float64_tree(transform.value).inv(x)
        x = np.where(events.exists, x, np.nan)
        return x.reshape(*x.shape[: x.ndim - self.d.event_dim], self.num_steps, -1)

    @property
    def weight_batch_shapes(self) -> list[Shape]:
        """The batch shape of each array of the network and the head."""
        events = events_of(self.d).aligned()
        return events.network.batch_shapes + events.head.batch_shapes

    def has_rows(self, array: Array, rank: int) -> bool:
        """Returns True if `array`, with `rank` event axes, varies along the first batch axis."""
        sizes = batch_shape_of(array, rank)
        return len(sizes) == len(self.shape) > 0 and sizes[0] != 1

    def batch(
        self, d: AutoregressiveDistribution, picks: Int[Array, " batch"], key: PRNGKeyArray | None
    ) -> Batch:
        """Returns the mini-batch of these `picks`. `d` is `self.d` with the current weights.

        Only `Windows` uses `key`, to shift its windows. Without a key, no value is in two batches.
        """
        if self.num_batches == 1:
            return Batch(d, self.values, jnp.ones((), bool), self.skipped, self.event_weights)

        def take(array: Array, rank: int) -> Array:
            if not self.has_rows(array, rank):
                return array
            num_padding_rows = self.num_batches * self.batch_size - self.num_rows
            padded = jnp.pad(
                array, [(0, num_padding_rows)] + [(0, 0)] * (array.ndim - 1), mode="edge"
            )
            blocks = padded.reshape(self.batch_size, self.num_batches, *array.shape[1:])
            return jax.vmap(lambda block, i: block[i])(blocks, picks)

        values = take(self.values, d.event_dim)
        return Batch(
            d=map_ranked(take, d),
            values=values,
            is_real_row=self.is_real_row(picks),
            skipped=None if self.skipped is None else take(self.skipped, 0),
            event_weights=None if self.event_weights is None else take(self.event_weights, 0),
        )

    def is_real_row(self, picks: Int[Array, " batch"]) -> Bool[Array, " batch"]:
        """Returns a mask that is false where a pick lands on the padding after the last row."""
        return jnp.arange(self.batch_size) * self.num_batches + picks < self.num_rows

    def loss(
        self, free_weights: dict[str, Array], picks: Array, key: PRNGKeyArray, shuffles: bool = True
    ) -> Array:
        """Returns one mini-batch's estimate of the loss per step.

        The mean over an epoch's mini-batches is the exact loss.
        """

        def batch_loss(
            dataset: Dataset, free_weights: dict[str, Array], picks: Array, key: Array
        ) -> Array:
            shift_key = jax.random.fold_in(key, 1) if shuffles else None
            batch = dataset.batch(with_free_weights(dataset.d, free_weights), picks, shift_key)
            log_probs = weighted(dataset._log_probs(batch, key), batch.event_weights)
            total = jnp.where(per_row(batch.is_real_row, log_probs), log_probs, 0).sum()
            return -total * (dataset.num_batches / (math.prod(dataset.shape) * dataset.num_steps))

        return with_layout(PartitionSpec(), batch_loss, self, free_weights, picks, key)

    def _log_probs(self, batch: Batch, key: PRNGKeyArray) -> Array:
        """Returns the log density of each event of `batch`, without its skipped steps."""
        d, values = batch.d, batch.values
        probability = self.scheduled_sampling
        if events_of(d).adapted_network.traits.reads_positions:
            d = _in_random_orders(batch, jax.random.fold_in(key, 2))
        if batch.skipped is not None:
            terms = d.step_log_probs(values)
            terms = terms.reshape(*batch_shape_of(terms, len(layout_of(d).position_shape)), -1)
            return jnp.where(_ranks(d) >= batch.skipped[..., None], terms, 0).sum(-1)
        if probability is None:
            return d.log_prob(values)
        return with_finite_gradients(lambda: _scheduled_log_prob(d, values, probability, key))

    def mean_loss(self, free_weights: dict[str, Array], key: PRNGKeyArray) -> Array:
        """Returns the mean loss per event, over all the mini-batches."""

        def batch_loss(i: Array) -> Array:
            return self.loss(
                free_weights, jnp.full(self.batch_size, i), jax.random.fold_in(key, i), False
            )

        return jax.lax.map(batch_loss, jnp.arange(self.num_batches)).mean() * self.num_steps
