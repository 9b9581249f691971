"""Networks built from a user's own functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._data.containers import Data, as_array, as_static_permutation
from .._util.arrays import as_count
from .._util.hints import Hints
from .._util.inputs import require_takers
from ._adapter import Wrapper, as_network
from ._interface import (
    ROW_INPUTS,
    AbstractNetwork,
    Inputs,
    Network,
    Row,
    Traits,
    inputs_at,
    scan_rows,
)
from ._lags import Lagged, first_lags, lagged


class Window(Lagged):
    """`fn(window)` at each row, with `window[k] = x[t-1-k]`. Causal by construction.

    Args:
        fn: From `(lags, *step_shape)` to one row's outputs. It is passed the row's
            `covariates=` and the `context=` when the distribution has them.
        lags: How many earlier values it sees.
    """

    fn: Callable[..., PyTree]
    lags: int = eqx.field(static=True)

    def __init__(self, fn: Callable[..., PyTree], lags: int) -> None:
        self.fn = fn
        self.lags = as_count("lags", lags, minimum=0)

    def __call__(self, x: Array, *, from_row: int = 0, **inputs: Array) -> PyTree:
        require_takers(inputs, self.fn)
        axes = {name: 0 if name in ROW_INPUTS else None for name in inputs}
        each_row = jax.vmap(lambda window, row: self.fn(window, **row), in_axes=(0, axes))
        return each_row(lagged(x, self._lags(), from_row), inputs_at(inputs, slice(from_row, None)))

    @property
    def traits(self) -> Traits:
        return replace(super().traits, stays_finite=False)  # `fn` may do anything

    def _lags(self) -> Sequence[int]:
        return first_lags(self.lags)

    def _from_lags(self, window: Array, **inputs: Array) -> PyTree:
        return self.fn(window, **inputs)


class Recurrent(AbstractNetwork):
    """`emit(state)` at each row, then `state = update(state, x[t])`. Causal by construction.

    Both functions are passed the row's `covariates=` and the `context=` when the distribution
    has them.

    Args:
        emit: From the state to one row's outputs.
        update: From the state and a value of shape `step_shape` to the next state.
        state: The first state: any pytree of arrays and numbers.
    """

    emit: Callable[..., PyTree]
    update: Callable[..., PyTree]
    state: PyTree

    traits = Traits(has_cache=True)

    def __call__(self, x: Array, **inputs: Array) -> PyTree:
        def step(state: PyTree, value: Array, **row: Array) -> tuple[PyTree, PyTree]:
            return self.update(state, value, **row), self.emit(state, **row)

        require_takers(inputs, self.emit, self.update)
        return scan_rows(step, self._first_state(x, inputs), x, inputs)[1]

    def _first_state(self, x: Array, inputs: Inputs) -> PyTree:
        """`state` in the dtypes that `update` returns: a scan cannot turn 0 into 0.5."""
        state = jax.tree.map(jnp.asarray, self.state)
        row = {
            name: value.sum(0) if name in ROW_INPUTS else value for name, value in inputs.items()
        }
        value = jnp.zeros(x.shape[1:], x.dtype)
        updated = jax.eval_shape(lambda: self.update(state, value, **row))
        before, after = (jax.tree.map(jnp.shape, tree) for tree in (state, updated))
        if before != after:
            raise ValueError(
                f"Recurrent's `update` must keep the shapes of `state`, {before}, "
                f"but returned {after}."
            )
        return jax.tree.map(lambda old, new: old.astype(jnp.result_type(old, new)), state, updated)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> PyTree:
        def step(state: PyTree, value: Array, **row: Array) -> tuple[PyTree, None]:
            return self.update(state, value, **row), None

        return scan_rows(step, self._first_state(prefix, inputs), prefix, inputs)[0]

    def predict(self, cache: PyTree, t: Row, **inputs: Array) -> tuple[PyTree, PyTree]:
        return self.emit(cache, **inputs), cache

    def absorb(self, cache: PyTree, t: Row, value: Array, **inputs: Array) -> PyTree:
        return self.update(cache, value, **inputs)


class Transformed(Wrapper):
    """`network` on `fn(x)`, with its batch axes and all else that it declares.

    Count models need it, with `jnp.log1p`: a log mean that is linear in raw counts explodes.
    Lags before the start are zero after the transform.

    Args:
        network: Any network.
        fn: An elementwise function.
    """

    network: Network
    fn: Callable[[Array], Array]

    _hints = Hints(reads="transformed")

    @property
    def _inner(self) -> AbstractNetwork:
        return as_network(self.network)

    def _read(self, x: Array) -> Array:
        return jax.vmap(self.fn)(x)  # Row by row, so that `fn` cannot leak later values.

    @property
    def traits(self) -> Traits:
        return replace(super().traits, vocab_size=None)  # That bounds `fn(x)`, and not `x`.


def _requirements(fn: Network) -> Traits:
    """The traits of `fn` that still hold when its rows are shifted or permuted."""
    own = as_network(fn).traits
    return Traits(vocab_size=own.vocab_size)


class Shifted(AbstractNetwork):
    """Wraps a GPT-style function, whose row `t` reads `x[:t+1]`.

    Args:
        fn: From `(rows, *step_shape)` inputs to outputs with as many rows.
        start: Its first input, such as a start token. It broadcasts to `step_shape`.
    """

    fn: Network
    start: Any

    def __init__(self, fn: Network, start: Data) -> None:
        self.fn = fn
        self.start = start if type(start) in (int, float) else as_array("start", start)

    @property
    def traits(self) -> Traits:
        return _requirements(self.fn)

    def __call__(self, x: Array, **inputs: Array) -> PyTree:
        require_takers(inputs, self.fn)
        first = jnp.broadcast_to(self.start, (1, *x.shape[1:]))
        return self.fn(jnp.concatenate([first, x])[:-1], **inputs)


class Reordered(AbstractNetwork):
    """Wraps a network that takes and returns rows in stored position, and is causal under `order`.

    Args:
        fn: From `(rows, *step_shape)` values, the prefix and then the flat positions, to outputs
            with as many rows.
        order: `(positions,)`: the same as the distribution's `order`.
    """

    fn: Network
    order: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, fn: Network, order: Data) -> None:
        self.fn = fn
        self.order = as_static_permutation("order", order, np.size(order))

    @property
    def traits(self) -> Traits:
        return _requirements(self.fn)

    def required_order(self, before: int, steps: int) -> tuple[int, ...]:
        return self.order

    def __call__(self, x: Array, **inputs: Array) -> PyTree:
        if (before := len(x) - len(self.order)) < 0:
            raise ValueError(
                f"Reordered's `order` has {len(self.order)} positions, but the event has "
                f"{len(x)} rows."
            )
        require_takers(inputs, self.fn)
        rows = np.r_[:before, before + np.array(self.order)]
        outputs = self.fn(x[rows.argsort()], **inputs_at(inputs, rows.argsort()))
        return jax.tree.map(lambda stored: stored[rows], outputs)
