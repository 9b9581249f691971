"""A pre-norm transformer decoder, with the same layout as GPT-2."""

from __future__ import annotations

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._util.arrays import as_count
from ._interface import Cache, Traits
from ._neural import Dense, Sequential, Sizes, normal_weights, require_rows

Keys = Float[Array, "heads size rows"]
Values = Float[Array, "heads rows size"]


def _normalize(norm: eqx.nn.LayerNorm, h: Array) -> Array:
    return norm(h) if h.ndim == 1 else jax.vmap(norm)(h)


def _gelu(h: Array) -> Array:
    # The `where` changes no value. Without it XLA's CPU backend fills an array with each constant.
    return jnp.where(h < -10, 0, jax.nn.gelu(h))


def _softmax_terms(scores: Float[Array, "*queries rows"], last_row: Array) -> Array:
    """Returns the unnormalised softmax weights of the rows up to `last_row`, and 0 after it."""
    scores = jnp.where(jnp.arange(scores.shape[-1]) <= last_row, scores, -jnp.inf)
    return jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True, initial=-jnp.inf)))


def _attend_all(
    queries: Float[Array, "rows heads size"], keys: Keys, values: Values
) -> Float[Array, "rows heads size"]:
    """Computes causal attention for all the rows at once."""
    # With `jax.nn.dot_product_attention`, `log_prob` takes 1.4 times as long on a CPU.
    scores = queries.swapaxes(0, 1) @ keys
    weights = _softmax_terms(scores, jnp.arange(len(queries))[:, None])
    return (weights @ values / weights.sum(-1, keepdims=True)).swapaxes(0, 1)


def _attend_one(
    query: Float[Array, "heads size"], keys: Keys, values: Values, t: Array
) -> Float[Array, "heads size"]:
    """Computes the attention of row `t` over the cached keys and values."""
    # XLA shares a sum over the cache's middle axis between CPU cores, but runs an `einsum` on one.
    weights = _softmax_terms((query[..., None] * keys).sum(1), t)
    return (weights[..., None] * values).sum(1) / weights.sum(-1, keepdims=True)


def _with_room(memory: Cache, rows: int) -> Cache:
    """Pads each block's keys and values with zeros, so that they have room for `rows` rows."""
    _, first_values = memory[0]
    padding = 0, rows - first_values.shape[1]
    return [
        (jnp.pad(keys, [(0, 0), (0, 0), padding]), jnp.pad(values, [(0, 0), padding, (0, 0)]))
        for keys, values in memory
    ]


class Block(eqx.Module):
    """The weights of one block. The caller computes attention between `project` and `finish`."""

    attention_norm: eqx.nn.LayerNorm
    attention_in: Dense
    attention_out: Dense
    mlp_norm: eqx.nn.LayerNorm
    mlp_in: Dense
    mlp_out: Dense
    num_heads: int = eqx.field(static=True)

    def __init__(self, width: int, num_heads: int, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key, 4)
        self.attention_norm = eqx.nn.LayerNorm(width)
        self.mlp_norm = eqx.nn.LayerNorm(width)
        self.attention_in = Dense(width, 3 * width, key=keys[0])
        self.attention_out = Dense(width, width, key=keys[1])
        self.mlp_in = Dense(width, 4 * width, key=keys[2])
        self.mlp_out = Dense(4 * width, width, key=keys[3])
        self.num_heads = num_heads

    def project(self, h: Float[Array, "n width"]) -> tuple[Array, Keys, Values]:
        """Returns the scaled queries, the keys and the values of the rows `h`."""
        head_size = h.shape[1] // self.num_heads
        projections = self.attention_in(_normalize(self.attention_norm, h))
        projections = projections.reshape(len(h), 3, self.num_heads, head_size)
        queries, keys, values = jnp.unstack(projections, axis=1)
        return queries * head_size**-0.5, keys.transpose(1, 2, 0), values.swapaxes(0, 1)

    def finish(self, h: Float[Array, "n width"], attention: Array) -> Float[Array, "n width"]:
        """Adds the result of attention to the residual stream `h`, and then that of the MLP."""
        h = h + self.attention_out(attention.reshape(h.shape))
        return h + self.mlp_out(_gelu(self.mlp_in(_normalize(self.mlp_norm, h))))


class Transformer(Sequential):
    """A transformer decoder, for tokens and for long-range structure.

    The network maps `(rows, *step_shape)` values to `(rows, out_size)` outputs. It has the layout
    of GPT-2, with pre-norm blocks and a learnt embedding for each position, so pretrained GPT-2
    weights can be loaded into it. It samples with a key-value cache.

    Args:
        out_size: The number of outputs per row, which is the head's `num_params`.
        width: The size of the residual stream. It must be a multiple of `num_heads`.
        depth: The number of blocks.
        num_heads: The number of attention heads in each block.
        max_steps: The most rows that the network can read, including the prefix.
        vocab_size: The number of classes, if the values are the integers `0..vocab_size-1`. Each
            class then gets a learnt embedding. Without it, the values are read as floats, and
            should be of about unit size.
        in_size: The number of entries in each step, if the steps are vectors.
        covariate_size: The number of columns of the distribution's `covariates`, if it has any.
        context_size: The size of the distribution's `context`, if it has one.
        key: A JAX random key for the initial weights.

    Examples:
        A model of sequences of 5 tokens gives 5 logits for each row.

        >>> from ardist import networks
        >>> network = networks.Transformer(
        ...     5, width=8, depth=1, num_heads=2, max_steps=16, vocab_size=5, key=jax.random.key(0)
        ... )
        >>> network(jnp.array([3, 0, 4])).shape
        (3, 5)
    """

    positions: Float[Array, "max_steps width"]
    blocks: list[Block]
    norm: eqx.nn.LayerNorm

    def __init__(
        self,
        out_size: int,
        *,
        width: int,
        depth: int,
        num_heads: int,
        max_steps: int,
        vocab_size: int | None = None,
        in_size: int | None = None,
        covariate_size: int | None = None,
        context_size: int | None = None,
        key: PRNGKeyArray,
    ) -> None:
        if as_count("width", width) % as_count("num_heads", num_heads):
            raise ValueError(
                f"`width` must be a multiple of `num_heads`, but got width={width} and "
                f"num_heads={num_heads}."
            )
        ends_key, position_key, *block_keys = jax.random.split(key, 2 + as_count("depth", depth))
        sizes = Sizes(vocab_size, in_size, covariate_size, context_size)
        self._build_ends(sizes, width, out_size, ends_key)
        shape = as_count("max_steps", max_steps), width
        self.positions = normal_weights(position_key, shape, 2.0)
        self.blocks = [Block(width, num_heads, block_key) for block_key in block_keys]
        self.norm = eqx.nn.LayerNorm(width)

    @property
    def traits(self) -> Traits:
        return replace(super().traits, cache_grows=True)

    def _all_rows(self, h: Array, rows: int) -> tuple[Array, Cache]:
        """The memory is a list with the keys and the values of each block."""
        require_rows(self, "max_steps", len(self.positions), rows)
        h = h + self.positions[: len(h)]
        memory = []
        for block in self.blocks:
            queries, keys, values = block.project(h)
            memory.append((keys, values))
            h = block.finish(h, _attend_all(queries, keys, values))
        return _normalize(self.norm, h), _with_room(memory, rows)

    def _one_row(self, memory: Cache, t: Array, h: Array) -> tuple[Array, Cache]:
        h = (h + self.positions[t])[None]
        next_memory = []
        for block, (keys, values) in zip(self.blocks, memory):
            query, key, value = block.project(h)
            keys = lax.dynamic_update_slice_in_dim(keys, key, t, 2)
            values = lax.dynamic_update_slice_in_dim(values, value, t, 1)
            next_memory.append((keys, values))
            h = block.finish(h, _attend_one(query[0], keys, values, t))
        return self.norm(h[0]), next_memory

    def reserve(self, cache: Cache, rows: int) -> Cache:
        last_embedding, memory = cache
        return last_embedding, _with_room(memory, rows)
