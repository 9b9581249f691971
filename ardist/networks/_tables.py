"""Networks that look their logits up in a table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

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


def _flat_index(digits: Array, strides: Array | np.ndarray, base: int) -> Array:
    """Returns `sum(digits * strides)`, or -1 if a digit is not an integer in `0..base-1`.

    A digit with a stride of 0 is ignored, so it may be anything.
    """
    is_valid = (digits >= 0) & (digits < base) & (digits % 1 == 0) | (strides == 0)
    return jnp.where(is_valid.all(-1), (digits.astype(int) * strides).sum(-1), -1)


class Markov(Lagged):
    """A Markov chain of any order, as a table of logits.

    With `k` lags, the logits of row `t` are `logits[x[t-k], ..., x[t-1], :]`, so the first axis is
    the oldest value. Values before the first row count as 0. The network maps `(rows,)` integers to
    `(rows, K)` logits, for `heads.Categorical(K)`.

    Args:
        logits: A table with `k + 1` axes of size `K`, after any batch axes. A logit of `-inf` makes
            a transition impossible, and `fit` keeps it so.
        lags: The number of lags `k`. Pass it if `logits` has batch axes, such as a table for each
            series. By default all the axes belong to one table.

    Examples:
        The chain goes from the 0 before the start to 1, and then stays at 1.

        >>> from ardist import heads, networks
        >>> network = networks.Markov(np.log([[0.9, 0.1], [0.3, 0.7]]))
        >>> d = ardist.AutoregressiveDistribution(network, heads.Categorical(2), 2)
        >>> print(np.exp(d.step_log_probs([1, 1]).tolist()).round(2))
        [0.1 0.7]
    """

    logits: Float[Array, "..."]
    lags: int | None = eqx.field(static=True)

    # However large the table is, `fit` should estimate it as the observed frequencies.
    _hints = Hints(is_neural=False)

    def __init__(self, logits: Data, lags: int | None = None) -> None:
        self.logits = as_parameter("logits", logits)
        self.lags = None if lags is None else as_count("lags", lags, minimum=0)
        shape = np.shape(self.logits)
        table_rank = self._num_lags + 1
        if len(shape) < table_rank or len(set(shape[-table_rank:])) != 1:
            message = (
                "Markov's `logits` must end in one axis for each lag and one for the next value, "
                f"all of one size, but has shape {shape}"
            )
            if lags is None:
                raise ValueError(f"{message}. If its first axes are for series, pass `lags=`.")
            raise ValueError(f"{message} for {lags} lag(s).")

    @property
    def _num_lags(self) -> int:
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
        return first_lags(self._num_lags)

    def _from_lags(self, window: Array, **_: Array) -> Array:
        strides = self.vocab_size ** np.arange(self._num_lags)
        index = _flat_index(window, strides, self.vocab_size)
        return lookup(self.logits.reshape(-1, self.vocab_size), index)


class _Probabilities(constraints.Constraint):
    """Constrains an array of any shape to be a probability table."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.event_dim = len(shape)

    def __call__(self, x: Array) -> Array:
        return (x >= 0).all() & (abs(x.sum() - 1) < 1e-3)

    def __repr__(self) -> str:
        return "no negative entry and a sum of 1"


@biject_to.register(_Probabilities)
def _from_unconstrained(constraint: _Probabilities) -> transforms.Transform:
    reshape = transforms.ReshapeTransform(constraint.shape, (math.prod(constraint.shape),))
    return transforms.ComposeTransform([transforms.StickBreakingTransform(), reshape])


class Table(AbstractNetwork):
    """A joint probability table, as the logits of its exact conditional distributions.

    The network maps `(rows,)` integers to `(rows, K)` logits for `heads.Categorical(K)`, where `K`
    is the size of the longest axis. A value past the end of a shorter axis has probability 0. The
    table may have up to about 2**26 entries. For more, use `Markov` or `MADE`.

    Args:
        joint: Probabilities that sum to 1, with one axis for each variable and no batch axes.
        order: The axis that each step generates. The distribution must have the same `order`.
            Without it, axis `t` belongs to step `t`, whichever position that step generates.

    Examples:
        The probability 0.3 of `(1, 0)` is the marginal 0.7 times the conditional 3/7.

        >>> from ardist import heads, networks
        >>> network = networks.Table([[0.1, 0.2], [0.3, 0.4]])
        >>> d = ardist.AutoregressiveDistribution(network, heads.Categorical(2), 2)
        >>> print(np.exp(d.step_log_probs([1, 0]).tolist()).round(2))
        [0.7  0.43]
    """

    joint: Float[Array, "..."]
    order: tuple[int, ...] = eqx.field(static=True)
    _axes_are_positions: bool = eqx.field(static=True, repr=False)

    def __init__(self, joint: Data, order: Data | None = None) -> None:
        self.joint = as_parameter("joint", joint)
        shape = np.shape(self.joint)
        if not shape:
            raise ValueError(f"`joint` needs one axis per variable, but got the number {joint}.")
        num_conditionals = np.size(self.joint) // min(shape) * max(shape)
        if num_conditionals > _MAX_ENTRIES:
            raise ValueError(
                f"A `joint` of shape {shape} has about {num_conditionals:.2g} conditionals, and "
                f"the limit is {_MAX_ENTRIES:.2g}. Use `Markov` or `MADE`."
            )
        axes = range(len(shape)) if order is None else order
        self.order = as_static_permutation("order", axes, len(shape))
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
        if not self._axes_are_positions:
            return None
        # The event's positions are the axes that the prefix leaves, in increasing order.
        step_axes = self.order[before : before + steps]
        return tuple(sorted(step_axes).index(axis) for axis in step_axes)

    def _history(self, x: Array) -> Array:
        """Pads `x` with zeros, so that it has an entry for each variable."""
        return jnp.pad(x, (0, len(self.order) - len(x)))

    def _conditionals(self) -> Float[Array, "histories classes"]:
        """Returns a row of logits for every possible history, with the shortest histories first."""
        marginal = self.joint.transpose(self.order)
        masses_by_step = []  # from the last step to the first
        while marginal.ndim:
            rows = marginal.reshape(-1, marginal.shape[-1])
            masses_by_step.append(jnp.pad(rows, [(0, 0), (0, self.vocab_size - rows.shape[1])]))
            marginal = marginal.sum(-1)
        mass = jnp.concatenate(masses_by_step[::-1])
        # An impossible history has already scored -inf, so any proper conditional may follow it.
        mass = jnp.where(mass.sum(-1, keepdims=True) == 0, 1.0, mass)
        probs = mass / mass.sum(-1, keepdims=True)
        return jnp.where(probs == 0, -jnp.inf, jnp.log(jnp.where(probs == 0, 1.0, probs)))

    def _logits(self, conditionals: Array, history: Array, t: Row) -> Array:
        """Looks up the row of `conditionals` that belongs to `history[:t]`."""
        sizes = np.array([self.joint.shape[axis] for axis in self.order])
        num_histories = np.concatenate([[1], np.cumprod(sizes)])  # of each length
        # Row `t` of the strides flattens a history of length `t`, and has zeros for later values.
        strides = np.tril(num_histories[:-1, None] // num_histories[None, 1:], -1)
        offsets = np.concatenate([[0], np.cumsum(num_histories[:-2])])
        # A value past the end of a short axis has already scored -inf, so any row may follow it.
        history = jnp.where(history < self.vocab_size, jnp.minimum(history, sizes - 1), history)
        index = _flat_index(history, jnp.asarray(strides)[t], self.vocab_size)
        return lookup(conditionals, jnp.where(index < 0, -1, jnp.asarray(offsets)[t] + index))

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Array:
        return self._history(prefix)

    def predict(self, cache: Array, t: Row, **inputs: Array) -> tuple[Array, Array]:
        return self._logits(self._conditionals(), cache, t), cache

    def absorb(self, cache: Array, t: Row, value: Array, **inputs: Array) -> Array:
        return cache.at[t].set(value)
