"""A recurrent neural network."""

from __future__ import annotations

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from .._util import loops
from .._util.arrays import as_count
from .._util.hints import Hints
from ._interface import Cache, Row
from ._neural import Dense, Sequential, Sizes


class Cell(eqx.Module):
    input: Dense
    state: Dense

    def __init__(self, width: int, key: PRNGKeyArray) -> None:
        self.input, self.state = (Dense(width, 3 * width, key) for key in jax.random.split(key))

    def __call__(self, state: Array, h: Array) -> Array:
        a, b = jnp.split(self.input(h), 3), jnp.split(self.state(state), 3)
        reset, keep = jax.nn.sigmoid(a[0] + b[0]), jax.nn.sigmoid(a[1] + b[1])
        return keep * state + (1 - keep) * jnp.tanh(a[2] + reset * b[2])


class GRU(Sequential):
    """Stacked gated recurrent units, for series of any length.

    Maps `(rows, *step_shape)` values to `(rows, out_size)` outputs.

    Args:
        out_size: Outputs per step: the head's `num_params`.
        width: The size of each layer's state.
        depth: The number of layers.
        vocab_size: Embeds the integers `0..vocab_size-1`. Without it values are read as floats.
        in_size: The size of a vector step.
        covariate_size: `C` of the distribution's `covariates`.
        context_size: `C` of the distribution's `context`.
        key: Seeds the weights.
    """

    cells: list[Cell]

    _hints = Hints(is_neural=True, starts="anywhere", forgets=True)

    def __init__(
        self,
        out_size: int,
        *,
        width: int,
        depth: int = 1,
        vocab_size: int | None = None,
        in_size: int | None = None,
        covariate_size: int | None = None,
        context_size: int | None = None,
        key: PRNGKeyArray,
    ) -> None:
        key, *keys = jax.random.split(key, 1 + as_count("depth", depth))
        inputs = Sizes(vocab_size, in_size, covariate_size, context_size)
        self._build_ends(inputs, width, out_size, key)
        self.cells = [Cell(width, key) for key in keys]

    def _all_rows(self, h: Array, rows: int) -> tuple[Array, Cache]:
        first = [jnp.zeros(h.shape[1], h.dtype)] * len(self.cells)
        states, h = loops.scan(lambda states, h: self._one_row(states, 0, h)[::-1], first, h)
        return h, states

    def _one_row(self, memory: Cache, t: Row | int, h: Array) -> tuple[Array, Cache]:
        states = []
        for cell, state in zip(self.cells, memory):
            states.append(h := cell(state, h))
        return h, states
