"""What the neural networks share: how they read values, covariates and context."""

from __future__ import annotations

import abc
import math
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._util.arrays import as_count, lookup
from .._util.compiling import quick_jit
from .._util.hints import Hints
from .._util.inputs import UnreadInput
from ._interface import AbstractNetwork, Cache, Row, Traits


# Outside `jit`, each operation on each new shape would be compiled apart.
@partial(quick_jit, static_argnums=(1,))
def normal(key: PRNGKeyArray, shape: tuple[int, ...], divisor: float = 1.0) -> Array:
    return jax.random.normal(key, shape) / divisor


@partial(quick_jit, static_argnums=(1, 2))
def _weight_and_bias(
    key: PRNGKeyArray, inputs: int, outputs: int, root: float
) -> tuple[Array, Array]:
    values = jax.random.uniform(key, (inputs + 1, outputs), minval=-1) / root
    return values[1:], values[0]


class Dense(eqx.Module):
    """An affine map of the last axis.

    Unlike `eqx.nn.Linear` it keeps inputs along the rows of its weight. On a CPU, a sampling
    loop would otherwise spend most of its time transposing that at every step.
    """

    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"] | None

    def __init__(self, inputs: int, outputs: int, key: PRNGKeyArray, use_bias: bool = True) -> None:
        self.weight, bias = _weight_and_bias(key, inputs, outputs, math.sqrt(inputs))
        self.bias = bias if use_bias else None

    def __call__(self, x: Array) -> Array:
        return x @ self.weight if self.bias is None else x @ self.weight + self.bias


def output_layer(width: int, out_size: int, key: PRNGKeyArray) -> Dense:
    """Starts small, or an untrained network's draws could feed their own log scale and explode."""
    return jax.tree.map(lambda weight: weight / 10, Dense(width, out_size, key=key))


def gate(x: Float[Array, "*rows double"]) -> Float[Array, "*rows width"]:
    value, opening = jnp.split(x, 2, -1)
    return jnp.tanh(value) * jax.nn.sigmoid(opening)


def require_rows(network: AbstractNetwork, name: str, limit: int, rows: int) -> None:
    if rows > limit:
        raise ValueError(
            f"{type(network).__name__} has room for {limit} rows, set by `{name}`, but the prefix "
            f"and the steps make {rows}. Build it with a larger `{name}`, or shorten the prefix."
        )


class Sizes(eqx.Module):
    """The sizes of what a network reads. Each is None if the network does not take it."""

    vocab_size: int | None = eqx.field(static=True)
    in_size: int | None = eqx.field(static=True)
    covariate_size: int | None = eqx.field(static=True)
    context_size: int | None = eqx.field(static=True)

    def __init__(self, *sizes: int | None) -> None:
        for name, size in zip(("vocab_size", "in_size", "covariate_size", "context_size"), sizes):
            setattr(self, name, None if size is None else as_count(name, size))

    @property
    def components(self) -> int:
        return self.in_size or 1

    def check(self, x: Array, covariates: Array | None, context: Array | None) -> None:
        if (size := math.prod(x.shape[1:])) != self.components:
            raise ValueError(
                f"The network has `in_size={self.in_size}`, but each step has shape "
                f"{x.shape[1:]}. Build it with `in_size={size}`."
            )
        for name, argument, given in (
            ("covariates", "covariate_size", covariates),
            ("context", "context_size", context),
        ):
            built, found = getattr(self, argument), None if given is None else given.shape[-1]
            if built != found:
                has = f"no `{name}`" if found is None else f"`{name}` of size {found}"
                message = (
                    f"The network has `{argument}={built}`, but the distribution has {has}. "
                    f"Build it with `{argument}={found}`, or pass `{name}=` to match."
                )
                raise UnreadInput(message, name) if built is None else ValueError(message)


class Encoder(eqx.Module):
    """Maps a value, and a row's covariates and context, to vectors of one width."""

    values: Float[Array, "channels components tokens width"]
    covariates: Dense | None
    context: Dense | None
    inputs: Sizes

    def __init__(self, inputs: Sizes, width: int, key: PRNGKeyArray, channels: int = 1) -> None:
        keys = jax.random.split(key, 3)
        shape = channels, inputs.components, inputs.vocab_size or 1, width
        self.values = normal(keys[0], shape, math.sqrt(4 * inputs.components))
        self.covariates, self.context = (
            None if size is None else Dense(size, width, use_bias=False, key=key)
            for size, key in zip((inputs.covariate_size, inputs.context_size), keys[1:])
        )
        self.inputs = inputs

    def embed(self, value: Array, channel: Any = 0) -> Float[Array, " width"]:
        value, table = value.reshape(-1), self.values[channel]
        if self.inputs.vocab_size is None:
            return (value[:, None] * table[:, 0]).sum(0)
        return jax.vmap(lookup)(table, value).sum(0)

    def condition(self, covariates: Array | None = None, context: Array | None = None) -> Any:
        pairs = (self.covariates, covariates), (self.context, context)
        return sum(layer(x) for layer, x in pairs if layer is not None and x is not None)


class Sequential(AbstractNetwork):
    """A network whose row `t` starts from `x[t-1]`, or at row 0 from a learnt vector.

    A subclass says how its layers act on all rows at once, and on one row with their memory.
    """

    encoder: Encoder
    start: Float[Array, " width"]
    output: Dense

    _hints = Hints(is_neural=True, starts="anywhere")

    def _build_ends(self, inputs: Sizes, width: int, out_size: int, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key, 3)
        self.encoder = Encoder(inputs, as_count("width", width), keys[0])
        self.start = normal(keys[1], (width,), 2.0)
        self.output = output_layer(width, as_count("out_size", out_size), keys[2])

    @abc.abstractmethod
    def _all_rows(self, h: Float[Array, "n width"], rows: int) -> tuple[Array, Cache]:
        """The last layer's rows, and the memory after them for a run of `rows` in all."""

    @abc.abstractmethod
    def _one_row(self, memory: Cache, t: Row, h: Float[Array, " width"]) -> tuple[Array, Cache]: ...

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

    def _shifted(self, x: Array, **inputs: Any) -> tuple[Array, Array]:
        """The first layer's input at each row of `x`, and the embedding that comes after."""
        self.encoder.inputs.check(x, inputs.get("covariates"), inputs.get("context"))
        embedded = jnp.concatenate([self.start[None], jax.vmap(self.encoder.embed)(x)])
        return embedded[:-1] + self.encoder.condition(**inputs), embedded[-1]

    def __call__(
        self,
        x: Array,
        covariates: Array | None = None,
        context: Array | None = None,
        *,
        from_row: int = 0,
    ) -> Float[Array, "rows out_size"]:
        h, _ = self._shifted(x, covariates=covariates, context=context)
        return self.output(self._all_rows(h, len(x))[0][from_row:])

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Cache:
        h, previous = self._shifted(prefix, **inputs)
        return previous, self._all_rows(h, rows)[1]

    def predict(self, cache: Cache, t: Array, **inputs: Array) -> tuple[Array, Cache]:
        previous, memory = cache
        h, memory = self._one_row(memory, t, previous + self.encoder.condition(**inputs))
        return self.output(h), (previous, memory)

    def absorb(self, cache: Cache, t: Array, value: Array, **inputs: Array) -> Cache:
        return self.encoder.embed(value), cache[1]
