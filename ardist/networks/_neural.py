"""The layers and the checks that the neural networks share, and their common base class."""

from __future__ import annotations

import abc
import math
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._util.arrays import as_count, lookup
from .._util.compiling import quick_jit
from .._util.hints import Hints
from .._util.inputs import UnreadInput
from ._interface import AbstractNetwork, Cache, Row, Traits


# The initialisers are jitted, because JAX would otherwise compile each of their operations
# separately for every new shape.
@partial(quick_jit, static_argnums=(1,))
def normal_weights(key: PRNGKeyArray, shape: tuple[int, ...], divisor: float = 1.0) -> Array:
    """Draws initial weights from a normal distribution with a standard deviation of 1 / divisor."""
    return jax.random.normal(key, shape) / divisor


@partial(quick_jit, static_argnums=(1, 2))
def _weight_and_bias(
    key: PRNGKeyArray, in_size: int, out_size: int, divisor: float
) -> tuple[Array, Array]:
    values = jax.random.uniform(key, (in_size + 1, out_size), minval=-1) / divisor
    return values[1:], values[0]


class Dense(eqx.Module):
    """An affine map of the last axis.

    The weight has shape `(inputs, outputs)`, the transpose of that of `eqx.nn.Linear`. On a CPU, a
    sampling loop would otherwise spend most of its time transposing the weight at every step.
    """

    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"] | None

    def __init__(
        self, in_size: int, out_size: int, key: PRNGKeyArray, use_bias: bool = True
    ) -> None:
        self.weight, bias = _weight_and_bias(key, in_size, out_size, math.sqrt(in_size))
        self.bias = bias if use_bias else None

    def __call__(self, x: Array) -> Array:
        return x @ self.weight if self.bias is None else x @ self.weight + self.bias


def output_layer(width: int, out_size: int, key: PRNGKeyArray) -> Dense:
    """Builds a network's last layer, with small initial weights.

    With weights of the usual size, a large draw of an untrained network could raise the next log
    scale, and the draws would explode.
    """
    return jax.tree.map(lambda weight: weight / 10, Dense(width, out_size, key=key))


def gate(x: Float[Array, "*rows double"]) -> Float[Array, "*rows width"]:
    """Applies a gated activation: the tanh of the first half times the sigmoid of the second."""
    signal, gate_logits = jnp.split(x, 2, -1)
    return jnp.tanh(signal) * jax.nn.sigmoid(gate_logits)


def require_rows(network: AbstractNetwork, name: str, limit: int, rows: int) -> None:
    """Raises if `rows` exceeds the `limit` that the constructor's argument `name` has set."""
    if rows > limit:
        raise ValueError(
            f"{type(network).__name__} has room for {limit} rows, set by `{name}`, but the prefix "
            f"and the steps make {rows}. Build it with a larger `{name}`, or shorten the prefix."
        )


class Sizes(eqx.Module):
    """The sizes of a network's inputs. A size is None if the network does not take that input."""

    vocab_size: int | None = eqx.field(static=True)
    in_size: int | None = eqx.field(static=True)
    covariate_size: int | None = eqx.field(static=True)
    context_size: int | None = eqx.field(static=True)

    def __init__(self, *sizes: int | None) -> None:
        for name, size in zip(("vocab_size", "in_size", "covariate_size", "context_size"), sizes):
            setattr(self, name, None if size is None else as_count(name, size))

    @property
    def components(self) -> int:
        """The number of entries in each step."""
        return self.in_size or 1

    def check(self, x: Array, covariates: Array | None, context: Array | None) -> None:
        """Raises if the values, the covariates or the context do not have these sizes."""
        step_size = math.prod(x.shape[1:])
        if step_size != self.components:
            raise ValueError(
                f"The network has `in_size={self.in_size}`, but each step has shape "
                f"{x.shape[1:]}. Build it with `in_size={step_size}`."
            )
        for name, size_name, array in (
            ("covariates", "covariate_size", covariates),
            ("context", "context_size", context),
        ):
            expected_size = getattr(self, size_name)
            actual_size = None if array is None else array.shape[-1]
            if expected_size == actual_size:
                continue
            description = f"no `{name}`" if array is None else f"`{name}` of size {actual_size}"
            message = (
                f"The network has `{size_name}={expected_size}`, but the distribution has "
                f"{description}. Build it with `{size_name}={actual_size}`, or pass `{name}=` to "
                "match."
            )
            if expected_size is None:
                raise UnreadInput(message, name)
            raise ValueError(message)


class Encoder(eqx.Module):
    """Maps a value, a row's covariates and the context to vectors of one width.

    Each *channel* has a separate embedding of the values. The channels are the colours of
    `PixelCNN` and the positions of `AnyOrder`. The other networks have just one.
    """

    values: Float[Array, "channels components tokens width"]
    covariates: Dense | None
    context: Dense | None
    inputs: Sizes

    def __init__(self, inputs: Sizes, width: int, key: PRNGKeyArray, channels: int = 1) -> None:
        keys = jax.random.split(key, 3)
        shape = channels, inputs.components, inputs.vocab_size or 1, width
        self.values = normal_weights(keys[0], shape, math.sqrt(4 * inputs.components))
        self.covariates, self.context = (
            None if size is None else Dense(size, width, use_bias=False, key=key)
            for size, key in zip((inputs.covariate_size, inputs.context_size), keys[1:])
        )
        self.inputs = inputs

    def embed(self, value: Array, channel: Int[Array, ""] | int = 0) -> Float[Array, " width"]:
        """Returns the sum of the embeddings of the entries of one step."""
        entries = value.reshape(-1)
        table = self.values[channel]
        if self.inputs.vocab_size is None:
            return (entries[:, None] * table[:, 0]).sum(0)
        return jax.vmap(lookup)(table, entries).sum(0)

    def condition(
        self, covariates: Array | None = None, context: Array | None = None
    ) -> Float[Array, "*rows width"] | int:
        """Returns the sum of the embeddings of the covariates and the context, or 0 without any."""
        pairs = (self.covariates, covariates), (self.context, context)
        return sum(layer(x) for layer, x in pairs if layer is not None and x is not None)


class Sequential(AbstractNetwork):
    """The base of the networks that feed the embedding of `x[t-1]` into row `t`.

    Row 0 gets a learnt start vector instead. A subclass supplies the hidden layers, in two forms:
    `_all_rows` for a parallel pass, and `_one_row` for sampling. The *memory* is what those layers
    keep of the earlier rows. The cache is the embedding of the last value, and that memory.
    """

    encoder: Encoder
    start: Float[Array, " width"]
    output: Dense

    _hints = Hints(is_neural=True, starts="anywhere")

    def _build_ends(self, sizes: Sizes, width: int, out_size: int, key: PRNGKeyArray) -> None:
        """Initialises the weights that come before and after the hidden layers."""
        keys = jax.random.split(key, 3)
        self.encoder = Encoder(sizes, as_count("width", width), keys[0])
        self.start = normal_weights(keys[1], (width,), 2.0)
        self.output = output_layer(width, as_count("out_size", out_size), keys[2])

    @abc.abstractmethod
    def _all_rows(self, h: Float[Array, "n width"], rows: int) -> tuple[Array, Cache]:
        """Runs the hidden layers on `h`. Returns their output, and a memory for `rows` rows."""

    @abc.abstractmethod
    def _one_row(self, memory: Cache, t: Row, h: Float[Array, " width"]) -> tuple[Array, Cache]:
        """Runs the hidden layers on row `t`. Returns their output, and the updated memory."""

    @property
    def traits(self) -> Traits:
        return Traits(
            has_cache=True,
            skips_rows=True,
            stays_finite=True,
            vocab_size=self.vocab_size,
        )

    @property
    def vocab_size(self) -> int | None:
        return self.encoder.inputs.vocab_size

    def _embed_rows(self, x: Array, **inputs: Array | None) -> tuple[Array, Array]:
        """Returns the first layer's input at each row, and the embedding for the next row."""
        self.encoder.inputs.check(x, inputs.get("covariates"), inputs.get("context"))
        embeddings = jnp.concatenate([self.start[None], jax.vmap(self.encoder.embed)(x)])
        return embeddings[:-1] + self.encoder.condition(**inputs), embeddings[-1]

    def __call__(
        self,
        x: Array,
        covariates: Array | None = None,
        context: Array | None = None,
        *,
        from_row: int = 0,
    ) -> Float[Array, "rows out_size"]:
        h, _ = self._embed_rows(x, covariates=covariates, context=context)
        h, _ = self._all_rows(h, len(x))
        return self.output(h[from_row:])

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Cache:
        h, last_embedding = self._embed_rows(prefix, **inputs)
        _, memory = self._all_rows(h, rows)
        return last_embedding, memory

    def predict(self, cache: Cache, t: Array, **inputs: Array) -> tuple[Array, Cache]:
        last_embedding, memory = cache
        h, memory = self._one_row(memory, t, last_embedding + self.encoder.condition(**inputs))
        return self.output(h), (last_embedding, memory)

    def absorb(self, cache: Cache, t: Array, value: Array, **inputs: Array) -> Cache:
        _, memory = cache
        return self.encoder.embed(value), memory
