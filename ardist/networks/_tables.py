"""Networks that look their logits up in a table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpyro.distributions import biject_to, constraints, transforms

from .._data.containers import Data, as_static_permutation
from .._data.labelled_parameters import as_parameter
from .._util.arrays import as_count, lookup
from .._util.hints import Hints
from .._util.supports import real_or_impossible
from ._interface import AbstractNetwork, Row, Traits
from ._lags import Lagged, first_lags, lagged
from ._linear import require_scalar_steps

_MAX_ENTRIES = 2**26


def _flat_index(digits: Array, strides: Any, base: int) -> Array:
    """The sum of `digits * strides`, or -1 if a digit that counts is not in `0..base-1`."""
    valid = (digits >= 0) & (digits < base) & (digits % 1 == 0) | (strides == 0)
    return jnp.where(valid.all(-1), (digits.astype(int) * strides).sum(-1), -1)


class Markov(Lagged):
    """An n-gram table: `logits[x[t-k], ..., x[t-1], :]`. Values before the start are 0.

    Maps `(rows,)` integers to `(rows, K)` logits.

    Args:
        logits: `k + 1` axes of size `K`, after any batch axes.
        lags: `k`. Without it, `logits` has no batch axes.
    """

    logits: Float[Array, "..."]
    lags: int | None = eqx.field(static=True)

    _hints = Hints(is_neural=False)  # However large the table, its estimate is the frequencies.

    def __init__(self, logits: Data, lags: int | None = None) -> None:
        self.logits = as_parameter("logits", logits)
        self.lags = None if lags is None else as_count("lags", lags, minimum=0)
        shape, rank = np.shape(self.logits), self._order + 1
        if len(shape) < rank or len(set(shape[-rank:])) != 1:
            fix = " If its first axes are for series, pass `lags=`." * (lags is None)
            raise ValueError(
                "Markov's `logits` must end in one axis for each lag and one for the next value, "
                f"all of one size, but has shape {shape}{f' for {lags} lag(s)' * (not fix)}.{fix}"
            )

    @property
    def _order(self) -> int:
        return np.ndim(self.logits) - 1 if self.lags is None else self.lags

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        if self.lags is None:
            return {}
        return {"logits": constraints.independent(real_or_impossible, self.lags + 1)}

    @property
    def traits(self) -> Traits:
        return replace(super().traits, skips_rows=False, vocab_size=self.vocab_size)

    @property
    def vocab_size(self) -> int:
        return self.logits.shape[-1]

    def __call__(self, x: Array) -> Float[Array, "rows classes"]:
        require_scalar_steps(self, x)
        return self._from_lags(lagged(x, self._lags()))

    def _lags(self) -> Sequence[int]:
        return first_lags(self._order)

    def _from_lags(self, window: Array, **_: Array) -> Array:
        strides = self.vocab_size ** np.arange(self._order)
        index = _flat_index(window, strides, self.vocab_size)
        return lookup(self.logits.reshape(-1, self.vocab_size), index)


class _Probabilities(constraints.Constraint):
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.event_dim = shape, len(shape)

    def __call__(self, x: Array) -> Array:
        return (x >= 0).all() & (abs(x.sum() - 1) < 1e-3)

    def __repr__(self) -> str:
        return "no negative entry and a sum of 1"


@biject_to.register(_Probabilities)
def _from_unconstrained(table: _Probabilities) -> transforms.Transform:
    reshape = transforms.ReshapeTransform(table.shape, (math.prod(table.shape),))
    return transforms.ComposeTransform([transforms.StickBreakingTransform(), reshape])


class Table(AbstractNetwork):
    """Logits of the exact conditionals of a joint probability table.

    Maps `(rows,)` integers to `(rows, K)` logits, where `K` is the size of the longest axis.

    Args:
        joint: Probabilities that sum to 1, with one axis per variable. It has no batch axes.
        order: The axis visited at each step. The distribution must have the same `order`. Without
            it the axes are the steps, in whatever order the distribution takes them.
    """

    joint: Float[Array, "..."]
    order: tuple[int, ...] = eqx.field(static=True)
    _axes_are_positions: bool = eqx.field(static=True, repr=False)

    def __init__(self, joint: Data, order: Data | None = None) -> None:
        self.joint = as_parameter("joint", joint)
        count = np.ndim(self.joint)
        if count == 0:
            raise ValueError(f"`joint` needs one axis per variable, but got the number {joint}.")
        size = np.size(self.joint) // min(np.shape(self.joint)) * max(np.shape(self.joint))
        if size > _MAX_ENTRIES:
            raise ValueError(
                f"A `joint` of shape {np.shape(self.joint)} has about {size:.2g} conditionals, and "
                f"the limit is {_MAX_ENTRIES:.2g}. Use `Markov` or `MADE`."
            )
        self.order = as_static_permutation("order", range(count) if order is None else order, count)
        self._axes_are_positions = order is not None

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {"joint": _Probabilities(self.joint.shape[-len(self.order) :])}

    @property
    def traits(self) -> Traits:
        return Traits(has_cache=True, stays_finite=True, vocab_size=self.vocab_size)

    @property
    def vocab_size(self) -> int:
        return max(self.joint.shape)

    def __call__(self, x: Array) -> Float[Array, "rows classes"]:
        require_scalar_steps(self, x)
        if len(x) > len(self.order):
            raise ValueError(
                f"Table has {len(self.order)} variables, but the event has {len(x)} rows."
            )
        return jax.vmap(self._logits, in_axes=(None, None, 0))(
            self._conditionals(), self._history(x), jnp.arange(len(x))
        )

    def required_order(self, before: int, steps: int) -> tuple[int, ...] | None:
        axes = self.order[before : before + steps]
        return tuple(map(sorted(axes).index, axes)) if self._axes_are_positions else None

    def _history(self, x: Array) -> Array:
        return jnp.pad(x, (0, len(self.order) - len(x)))

    def _conditionals(self) -> Float[Array, "histories classes"]:
        """One row of logits for every history, the shortest histories first."""
        marginal, levels = self.joint.transpose(self.order), []
        while marginal.ndim:
            rows = marginal.reshape(-1, marginal.shape[-1])
            levels.append(jnp.pad(rows, [(0, 0), (0, self.vocab_size - rows.shape[1])]))
            marginal = marginal.sum(-1)
        mass = jnp.concatenate(levels[::-1])
        # An impossible history has already scored -inf; any proper conditional may follow it.
        mass = jnp.where(mass.sum(-1, keepdims=True) == 0, 1.0, mass)
        mass = mass / mass.sum(-1, keepdims=True)
        return jnp.where(mass == 0, -jnp.inf, jnp.log(jnp.where(mass == 0, 1.0, mass)))

    def _logits(self, conditionals: Array, history: Array, t: Row) -> Array:
        sizes = np.array([self.joint.shape[axis] for axis in self.order])
        histories = np.concatenate([[1], np.cumprod(sizes)])
        strides = np.tril(histories[:-1, None] // histories[None, 1:], -1)
        first_row = np.concatenate([[0], np.cumsum(histories[:-2])])
        history = jnp.where(history < self.vocab_size, jnp.minimum(history, sizes - 1), history)
        index = _flat_index(history, jnp.asarray(strides)[t], self.vocab_size)
        return lookup(conditionals, jnp.where(index < 0, -1, jnp.asarray(first_row)[t] + index))

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Array:
        return self._history(prefix)

    def predict(self, cache: Array, t: Row, **inputs: Array) -> tuple[Array, Array]:
        return self._logits(self._conditionals(), cache, t), cache

    def absorb(self, cache: Array, t: Row, value: Array, **inputs: Array) -> Array:
        return cache.at[t].set(value)
