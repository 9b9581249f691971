"""Networks built from a user's own functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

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
    """Applies your own function to a window of the latest values at each row.

    The outputs of row `t` are `fn(window)`, where `window[k] = x[t-1-k]`. Values before the first
    row count as zero. The function never sees the current or a later value, so the network is
    causal by construction, and it samples in linear time.

    `fit` and `save` cannot see the weights inside a closure. If they need to, make `fn` an Equinox
    module or a `jax.tree_util.Partial(fn, weights)`.

    Args:
        fn: A function from an array of shape `(lags, *step_shape)`, latest value first, to the
            outputs of one row. It is also passed that row's `covariates=`, and the `context=`, if
            the distribution has them.
        lags: How many earlier values the function sees.

    Examples:
        The mean is the larger of the last two values.

        >>> from ardist import heads, networks
        >>> network = networks.Window(lambda window: window.max(), lags=2)
        >>> d = ardist.AutoregressiveDistribution(network, heads.Gaussian(1.0), 4)
        >>> d.conditionals([3.0, 1.0, 2.0, 0.0]).mean.tolist()
        [0.0, 3.0, 3.0, 2.0]
    """

    fn: Callable[..., PyTree]
    lags: int = eqx.field(static=True)

    def __init__(self, fn: Callable[..., PyTree], lags: int) -> None:
        self.fn = fn
        self.lags = as_count("lags", lags, minimum=0)

    def __call__(self, x: Array, *, from_row: int = 0, **inputs: Array) -> PyTree:
        require_takers(inputs, self.fn)
        input_axes = {name: 0 if name in ROW_INPUTS else None for name in inputs}
        apply_to_rows = jax.vmap(
            lambda window, row_inputs: self.fn(window, **row_inputs), in_axes=(0, input_axes)
        )
        windows = lagged(x, self._lags(), from_row)
        return apply_to_rows(windows, inputs_at(inputs, slice(from_row, None)))

    @property
    def traits(self) -> Traits:
        return replace(super().traits, stays_finite=False)  # The user's `fn` may overflow.

    def _lags(self) -> Sequence[int]:
        return first_lags(self.lags)

    def _from_lags(self, window: Array, **inputs: Array) -> PyTree:
        return self.fn(window, **inputs)


class Recurrent(AbstractNetwork):
    """Carries your own state from row to row, like the body of a scan.

    At each row `t` the network computes:

        outputs[t] = emit(state)
        state = update(state, x[t])

    The outputs come before the update, so the network is causal by construction, and it samples in
    linear time. Both functions are also passed the row's `covariates=`, and the `context=`, if the
    distribution has them.

    `fit` and `save` cannot see the weights inside a closure. If they need to, make the function an
    Equinox module or a `jax.tree_util.Partial(fn, weights)`.

    Args:
        emit: A function from the state to the outputs of one row.
        update: A function from the state and a value of shape `step_shape` to the next state. It
            must keep the state's shapes.
        state: The state before the first row, which is any pytree of arrays and numbers.

    Examples:
        The state is a level that moves halfway to each value.

        >>> from ardist import heads, networks
        >>> network = networks.Recurrent(lambda level: level, lambda level, x: (level + x) / 2, 0.0)
        >>> d = ardist.AutoregressiveDistribution(network, heads.Gaussian(1.0), 3)
        >>> d.conditionals([4.0, 8.0, 0.0]).mean.tolist()
        [0.0, 2.0, 5.0]
    """

    emit: Callable[..., PyTree]
    update: Callable[..., PyTree]
    state: PyTree

    traits = Traits(has_cache=True)

    def __call__(self, x: Array, **inputs: Array) -> PyTree:
        def step(state: PyTree, value: Array, **row_inputs: Array) -> tuple[PyTree, PyTree]:
            return self.update(state, value, **row_inputs), self.emit(state, **row_inputs)

        require_takers(inputs, self.emit, self.update)
        _, outputs = scan_rows(step, self._initial_state(x, inputs), x, inputs)
        return outputs

    def _initial_state(self, x: Array, inputs: Inputs) -> PyTree:
        """Returns `state` in the dtypes that `update` returns.

        A scan must keep the dtypes of its state, so it could not turn the integer 0 into 0.5.
        """
        state = jax.tree.map(jnp.asarray, self.state)
        # Only shapes and dtypes matter here. A sum has the shape of one row even if there are none.
        row_inputs = {
            name: array.sum(0) if name in ROW_INPUTS else array for name, array in inputs.items()
        }
        value = jnp.zeros(x.shape[1:], x.dtype)
        next_state = jax.eval_shape(lambda: self.update(state, value, **row_inputs))
        shapes, next_shapes = jax.tree.map(jnp.shape, state), jax.tree.map(jnp.shape, next_state)
        if shapes != next_shapes:
            raise ValueError(
                f"Recurrent's `update` must keep the shapes of `state`, {shapes}, "
                f"but returned {next_shapes}."
            )
        return jax.tree.map(
            lambda leaf, next_leaf: leaf.astype(jnp.result_type(leaf, next_leaf)), state, next_state
        )

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> PyTree:
        def step(state: PyTree, value: Array, **row_inputs: Array) -> tuple[PyTree, None]:
            return self.update(state, value, **row_inputs), None

        state, _ = scan_rows(step, self._initial_state(prefix, inputs), prefix, inputs)
        return state

    def predict(self, cache: PyTree, t: Row, **inputs: Array) -> tuple[PyTree, PyTree]:
        return self.emit(cache, **inputs), cache

    def absorb(self, cache: PyTree, t: Row, value: Array, **inputs: Array) -> PyTree:
        return self.update(cache, value, **inputs)


class Transformed(Wrapper):
    """Runs a network on `fn(x)` in place of the values `x`.

    The head still scores `x` itself. A model of counts needs this wrapper with `jnp.log1p`, because
    a log mean that is linear in the raw counts explodes. To model the data on another scale
    altogether, pass `transform=` to the distribution instead.

    The wrapper keeps the inner network's batch axes and its cache. Lags before the first row are
    zero on the scale of `fn(x)`.

    Args:
        network: Any network.
        fn: An elementwise function, such as `jnp.log1p` or `jnp.log`.

    Examples:
        The log mean is `0.5 * log(1 + x[t-1])`, so the mean is `sqrt(1 + x[t-1])`.

        >>> from ardist import heads, networks
        >>> network = networks.Transformed(networks.AR([0.5]), jnp.log1p)
        >>> d = ardist.AutoregressiveDistribution(network, heads.Poisson(), 3)
        >>> print(np.array(d.conditionals([3, 8, 0]).mean, float).round(2))
        [1. 2. 3.]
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
        # The inner network's `vocab_size` limits `fn(x)`, and not `x`.
        return replace(super().traits, vocab_size=None)


def _requirements(fn: Network) -> Traits:
    """Returns the traits of `fn` that still hold when its rows are shifted or permuted."""
    return Traits(vocab_size=as_network(fn).traits.vocab_size)


class Shifted(AbstractNetwork):
    """Adapts a GPT-style function, whose row `t` reads `x[: t + 1]` and predicts the next value.

    The wrapper puts `start` before the values and drops the last value, so that row `t` reads only
    `x[:t]`. It has no cache, so sampling calls `fn` on the whole series many times.

    Args:
        fn: A function from inputs of shape `(rows, *step_shape)` to outputs with as many rows. It
            is also passed `covariates=` and `context=`, unshifted, if the distribution has them.
        start: The first input of `fn`, such as a start token. It must broadcast to `step_shape`.

    Examples:
        Row `t` of a cumulative sum includes `x[t]`. After the shift, it does not.

        >>> from ardist import networks
        >>> network = networks.Shifted(jnp.cumsum, start=10)
        >>> network(jnp.array([1, 2, 3])).tolist()
        [10, 11, 13]
    """

    fn: Network
    start: Array | float

    def __init__(self, fn: Network, start: Data) -> None:
        self.fn = fn
        is_plain_number = type(start) in (int, float)
        self.start = cast(float, start) if is_plain_number else as_array("start", start)

    @property
    def traits(self) -> Traits:
        return _requirements(self.fn)

    def __call__(self, x: Array, **inputs: Array) -> PyTree:
        require_takers(inputs, self.fn)
        start_row = jnp.broadcast_to(self.start, (1, *x.shape[1:]))
        return self.fn(jnp.concatenate([start_row, x])[:-1], **inputs)


class Reordered(AbstractNetwork):
    """Adapts a function that takes its rows in stored position, and is causal under `order`.

    The distribution hands a network its values in the order of generation. Some networks, such as
    NumPyro's `AutoregressiveNN`, instead take them in stored position and have the order built in.
    This wrapper converts between the two. It has no cache, so sampling calls `fn` many times.

    Args:
        fn: A function from values of shape `(rows, *step_shape)` to outputs with as many rows. The
            rows are the prefix, followed by the flat positions of the event. Its `covariates=`
            have the same layout.
        order: The flat position that each step generates, of shape `(positions,)`. The distribution
            must have the same `order`. For `AutoregressiveNN`, this is its `permutation`.

    Examples:
        Position 1 is generated first, and the mean of position 0 is twice its value.

        >>> from ardist import heads, networks
        >>> network = networks.Reordered(lambda x: jnp.array([2 * x[1], 0.0]), order=[1, 0])
        >>> d = ardist.AutoregressiveDistribution(network, heads.Gaussian(1.0), 2, order=[1, 0])
        >>> d.conditionals([5.0, 3.0]).mean.tolist()
        [6.0, 0.0]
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
        prefix_size = len(x) - len(self.order)
        if prefix_size < 0:
            raise ValueError(
                f"Reordered's `order` has {len(self.order)} positions, but the event has "
                f"{len(x)} rows."
            )
        require_takers(inputs, self.fn)
        position_of_row = np.r_[:prefix_size, prefix_size + np.array(self.order)]
        row_of_position = position_of_row.argsort()
        outputs = self.fn(x[row_of_position], **inputs_at(inputs, row_of_position))
        return jax.tree.map(lambda leaf: leaf[position_of_row], outputs)
