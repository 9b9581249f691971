"""A recurrent neural network of gated recurrent units."""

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
    """One layer of gated recurrent units, which maps its state and an input to its next state."""

    input: Dense
    state: Dense

    def __init__(self, width: int, key: PRNGKeyArray) -> None:
        self.input, self.state = (Dense(width, 3 * width, key) for key in jax.random.split(key))

    def __call__(self, state: Array, h: Array) -> Array:
        input_reset, input_keep, input_candidate = jnp.split(self.input(h), 3)
        state_reset, state_keep, state_candidate = jnp.split(self.state(state), 3)
        reset = jax.nn.sigmoid(input_reset + state_reset)
        keep = jax.nn.sigmoid(input_keep + state_keep)
        return keep * state + (1 - keep) * jnp.tanh(input_candidate + reset * state_candidate)


class GRU(Sequential):
    """A stack of gated recurrent units, for series of any length.

    The network maps `(rows, *step_shape)` values to `(rows, out_size)` outputs. Its state carries
    information forward from any earlier row. For series on many scales wrap it in `Scaled`, and for
    counts wrap it in `Transformed` with `jnp.log1p`.

    Args:
        out_size: The number of outputs per row, which is the head's `num_params`.
        width: The size of each layer's state.
        depth: The number of layers.
        vocab_size: The number of classes, if the values are the integers `0..vocab_size-1`. Each
            class then gets a learnt embedding. Without it, the values are read as floats, and
            should be of about unit size.
        in_size: The number of entries in each step, if the steps are vectors.
        covariate_size: The number of columns of the distribution's `covariates`, if it has any.
        context_size: The size of the distribution's `context`, if it has one.
        key: A JAX random key for the initial weights.

    Examples:
        >>> from ardist import heads, networks
        >>> head = heads.Gaussian()
        >>> network = networks.GRU(head.num_params, width=8, key=jax.random.key(0))
        >>> network(jnp.zeros(20)).shape
        (20, 2)
        >>> ardist.AutoregressiveDistribution(network, head, 20).event_shape
        (20,)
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
        sizes = Sizes(vocab_size, in_size, covariate_size, context_size)
        self._build_ends(sizes, width, out_size, key)
        self.cells = [Cell(width, key) for key in keys]

    def _all_rows(self, h: Array, rows: int) -> tuple[Array, Cache]:
        def step(states: Cache, row_input: Array) -> tuple[Cache, Array]:
            row_output, states = self._one_row(states, 0, row_input)
            return states, row_output

        initial_states = [jnp.zeros(h.shape[1], h.dtype)] * len(self.cells)
        final_states, h = loops.scan(step, initial_states, h)
        return h, final_states

    def _one_row(self, memory: Cache, t: Row | int, h: Array) -> tuple[Array, Cache]:
        """The memory is the state of each layer, which is also the input of the layer above."""
        next_states = []
        for cell, state in zip(self.cells, memory):
            h = cell(state, h)
            next_states.append(h)
        return h, next_states
