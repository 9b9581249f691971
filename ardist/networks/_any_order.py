"""One set of weights for every order.

As in orderless NADE (Uria et al., 2014), a row starts from a sum of the earlier values' embeddings.
Here each pair of positions has a weight in that sum, so a row can single out the values that matter
to it. The full pass works in stored position, where no weight has to be gathered.
"""

from __future__ import annotations

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._util.arrays import as_count
from .._util.hints import Hints
from ._interface import AbstractNetwork, Row, Traits
from ._neural import Dense, Encoder, Sizes, normal, require_rows

# Multiplies the pairwise weights' learning rate, since they must move further than the others.
_PAIR_RATE = 3.0


class AnyOrder(AbstractNetwork):
    """A network that reads each earlier value with its position, and so serves every `order`.

    Maps `(rows, *step_shape)` values to `(rows, out_size)` outputs. It takes `observed=` under any
    head, so any marginal or conditional costs one `log_prob`. Each order is exactly normalised, but
    two orders give slightly different joints. Its cost grows with the square of `size`.

    Args:
        size: The most rows that it can read, prefix included.
        out_size: Outputs per step: the head's `num_params`.
        width: Units per hidden layer.
        depth: The number of hidden layers.
        vocab_size: Embeds the integers `0..vocab_size-1`. Without it values are read as floats.
        in_size: The size of a vector step.
        covariate_size: `C` of the distribution's `covariates`.
        context_size: `C` of the distribution's `context`.
        key: Seeds the weights.
    """

    encoder: Encoder
    presence: Float[Array, "size width"]  # embeds that a position is known, whatever its value
    pairs: Float[Array, "size size"]
    gains: Float[Array, "size width"]
    queries: Float[Array, "size width"]
    layers: list[Dense]
    output: Float[Array, "size width out_size"]
    output_bias: Float[Array, "size out_size"]

    _hints = Hints(is_neural=True)

    def __init__(
        self,
        size: int,
        out_size: int,
        *,
        width: int,
        depth: int,
        vocab_size: int | None = None,
        in_size: int | None = None,
        covariate_size: int | None = None,
        context_size: int | None = None,
        key: PRNGKeyArray,
    ) -> None:
        size, out_size = as_count("size", size), as_count("out_size", out_size)
        width, keys = as_count("width", width), jax.random.split(key, 2 + as_count("depth", depth))
        inputs = Sizes(vocab_size, in_size, covariate_size, context_size)
        encoder = Encoder(inputs, width, keys[0], channels=size)
        self.encoder = eqx.tree_at(lambda e: e.values, encoder, encoder.values / math.sqrt(size))
        self.presence = self.gains = jnp.zeros((size, width))
        self.pairs = jnp.zeros((size, size))
        self.queries = normal(keys[1], (size, width), 1 / 0.3)
        self.layers = [Dense(width, width, key) for key in keys[3:]]
        self.output = normal(keys[2], (size, width, out_size), 10 * math.sqrt(width))
        self.output_bias = jnp.zeros((size, out_size))

    @property
    def size(self) -> int:
        return len(self.pairs)

    @property
    def vocab_size(self) -> int | None:
        return self.encoder.inputs.vocab_size

    @property
    def traits(self) -> Traits:
        return Traits(
            has_cache=True,
            stays_finite=True,
            vocab_size=self.vocab_size,
            gaps="steps",
            reads_positions=True,
        )

    def _embed(self, value: Array, at: Any, covariates: Array | None, observed: Any) -> Array:
        """What one value adds to the later rows' sums."""
        is_seen = True if observed is None else observed.all()
        own = self.encoder.embed(jnp.where(is_seen, value, 0), at) + self.presence[at]
        return jnp.where(is_seen, own + self.encoder.condition(covariates) / self.size, 0)

    def _finish(
        self, sums: Array, at: Any, covariates: Array | None, context: Array | None
    ) -> Array:
        """The outputs at the positions `at`, from their sums."""
        h = sums * (1 + self.gains[at]) + self.queries[at]
        h += self.encoder.condition(covariates, context)
        # Some units stay linear, which suits the many tables whose columns are nearly so.
        h = jnp.where(jnp.arange(h.shape[-1]) < h.shape[-1] // 4, h, jax.nn.gelu(h))
        for layer in self.layers:
            h += jax.nn.gelu(layer(h))
        return jnp.einsum("...w,...wo->...o", h, self.output[at]) + self.output_bias[at]

    def _stored(
        self, x: Array, positions: Array | None, covariates: Array | None, observed: Array | None
    ) -> tuple[Int[Array, " size"], Float[Array, "size width"], Array | None]:
        """For each position, its first row (or one past the last), embedding and covariates."""
        rows = jnp.arange(len(x))
        first = jnp.full(self.size, len(x)).at[rows if positions is None else positions].min(rows)
        seen = jnp.ones(x.shape, bool) if observed is None else observed
        x, covariates, seen = jax.tree.map(
            lambda a: jnp.concatenate([a, jnp.zeros((1, *a.shape[1:]), a.dtype)])[first],
            (x, covariates, seen),
        )
        return first, jax.vmap(self._embed)(x, jnp.arange(self.size), covariates, seen), covariates

    def __call__(
        self,
        x: Array,
        covariates: Array | None = None,
        context: Array | None = None,
        *,
        positions: Int[Array, " rows"] | None = None,
        observed: Bool[Array, "rows *step"] | None = None,
    ) -> Float[Array, "rows out_size"]:
        require_rows(self, "size", self.size, len(x))
        self.encoder.inputs.check(x, covariates, context)
        first, embedded, covariates = self._stored(x, positions, covariates, observed)
        weights = jnp.where(first < first[:, None], 1 + _PAIR_RATE * self.pairs, 0)
        outputs = self._finish(weights @ embedded, slice(None), covariates, context)
        return outputs[: len(x)] if positions is None else outputs[positions]

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Float[Array, "size width"]:
        """The embeddings, with zeros at the positions that are not known yet."""
        require_rows(self, "size", self.size, rows)
        return self._stored(prefix, *map(inputs.get, ("positions", "covariates", "observed")))[1]

    def predict(self, cache: Array, t: Row, **inputs: Array) -> tuple[Array, Array]:
        at = inputs.get("positions", t)
        sums = ((1 + _PAIR_RATE * self.pairs[at])[:, None] * cache).sum(0)
        return self._finish(sums, at, inputs.get("covariates"), inputs.get("context")), cache

    def absorb(self, cache: Array, t: Row, value: Array, **inputs: Array) -> Array:
        at = inputs.get("positions", t)
        embedded = self._embed(value, at, inputs.get("covariates"), inputs.get("observed"))
        return cache.at[at].set(embedded)
