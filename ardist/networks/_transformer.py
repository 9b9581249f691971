"""A pre-norm decoder, laid out as GPT-2 is."""

from __future__ import annotations

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._util.arrays import as_count
from ._interface import Cache, Traits
from ._neural import Dense, Sequential, Sizes, normal, require_rows

Keys = Float[Array, "heads size rows"]
Values = Float[Array, "heads rows size"]


def _normalize(norm: eqx.nn.LayerNorm, h: Array) -> Array:
    return norm(h) if h.ndim == 1 else jax.vmap(norm)(h)


def _gelu(h: Array) -> Array:
    # The `where` changes no value. Without it XLA's CPU backend fills an array with each constant.
    return jnp.where(h < -10, 0, jax.nn.gelu(h))


def _softmax_terms(scores: Float[Array, "*queries rows"], last: Array) -> Array:
    """The weights of the rows up to and including `last`, before they are divided by their sum."""
    scores = jnp.where(jnp.arange(scores.shape[-1]) <= last, scores, -jnp.inf)
    return jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True, initial=-jnp.inf)))


def _attend_all(
    queries: Float[Array, "rows heads size"], keys: Keys, values: Values
) -> Float[Array, "rows heads size"]:
    # With `jax.nn.dot_product_attention`, `log_prob` takes 1.4 times as long on a CPU.
    scores = queries.swapaxes(0, 1) @ keys
    weights = _softmax_terms(scores, jnp.arange(len(queries))[:, None])
    return (weights @ values / weights.sum(-1, keepdims=True)).swapaxes(0, 1)


def _attend_one(
    query: Float[Array, "heads size"], keys: Keys, values: Values, t: Array
) -> Float[Array, "heads size"]:
    # XLA shares a sum over the cache's middle axis between CPU cores. An `einsum` keeps to one.
    weights = _softmax_terms((query[..., None] * keys).sum(1), t)
    return (weights[..., None] * values).sum(1) / weights.sum(-1, keepdims=True)


def _with_room(memory: Cache, rows: int) -> Cache:
    none, more = (0, 0), (0, rows - memory[0][1].shape[1])
    return [(jnp.pad(k, [none, none, more]), jnp.pad(v, [none, more, none])) for k, v in memory]


class Block(eqx.Module):
    attention_norm: eqx.nn.LayerNorm
    attention_in: Dense
    attention_out: Dense
    mlp_norm: eqx.nn.LayerNorm
    mlp_in: Dense
    mlp_out: Dense
    num_heads: int = eqx.field(static=True)

    def __init__(self, width: int, num_heads: int, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key, 4)
        self.attention_norm, self.mlp_norm = eqx.nn.LayerNorm(width), eqx.nn.LayerNorm(width)
        self.attention_in = Dense(width, 3 * width, key=keys[0])
        self.attention_out = Dense(width, width, key=keys[1])
        self.mlp_in = Dense(width, 4 * width, key=keys[2])
        self.mlp_out = Dense(4 * width, width, key=keys[3])
        self.num_heads = num_heads

    def project(self, h: Float[Array, "n width"]) -> tuple[Array, Keys, Values]:
        size = h.shape[1] // self.num_heads
        projected = self.attention_in(_normalize(self.attention_norm, h))
        stacked = projected.reshape(len(h), 3, self.num_heads, size)
        queries, keys, values = jnp.unstack(stacked, axis=1)
        return queries * size**-0.5, keys.transpose(1, 2, 0), values.swapaxes(0, 1)

    def finish(self, h: Float[Array, "n width"], attended: Array) -> Float[Array, "n width"]:
        h = h + self.attention_out(attended.reshape(h.shape))
        return h + self.mlp_out(_gelu(self.mlp_in(_normalize(self.mlp_norm, h))))


class Transformer(Sequential):
    """A pre-norm decoder with learnt positions and a key-value cache.

    Maps `(rows, *step_shape)` values to `(rows, out_size)` outputs.

    Args:
        out_size: Outputs per step: the head's `num_params`.
        width: The size of the residual stream, a multiple of `num_heads`.
        depth: The number of blocks.
        num_heads: Attention heads per block.
        max_steps: The most rows that it can read, prefix included.
        vocab_size: Embeds the integers `0..vocab_size-1`. Without it values are read as floats.
        in_size: The size of a vector step.
        covariate_size: `C` of the distribution's `covariates`.
        context_size: `C` of the distribution's `context`.
        key: Seeds the weights.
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
                f"`width` must be a multiple of `num_heads`: got {width}, {num_heads}."
            )
        key, position_key, *keys = jax.random.split(key, 2 + as_count("depth", depth))
        inputs = Sizes(vocab_size, in_size, covariate_size, context_size)
        self._build_ends(inputs, width, out_size, key)
        shape = as_count("max_steps", max_steps), width
        self.positions = normal(position_key, shape, 2.0)
        self.blocks = [Block(width, num_heads, key) for key in keys]
        self.norm = eqx.nn.LayerNorm(width)

    @property
    def traits(self) -> Traits:
        return replace(super().traits, cache_grows=True)

    def _all_rows(self, h: Array, rows: int) -> tuple[Array, Cache]:
        require_rows(self, "max_steps", len(self.positions), rows)
        h, memory = h + self.positions[: len(h)], []
        for block in self.blocks:
            queries, keys, values = block.project(h)
            memory.append((keys, values))
            h = block.finish(h, _attend_all(queries, keys, values))
        return _normalize(self.norm, h), _with_room(memory, rows)

    def _one_row(self, memory: Cache, t: Array, h: Array) -> tuple[Array, Cache]:
        h, updated = (h + self.positions[t])[None], []
        for block, (keys, values) in zip(self.blocks, memory):
            query, key, value = block.project(h)
            keys = lax.dynamic_update_slice_in_dim(keys, key, t, 2)
            values = lax.dynamic_update_slice_in_dim(values, value, t, 1)
            updated.append((keys, values))
            h = block.finish(h, _attend_one(query[0], keys, values, t))
        return self.norm(h[0]), updated

    def reserve(self, cache: Cache, rows: int) -> Cache:
        return cache[0], _with_room(cache[1], rows)
