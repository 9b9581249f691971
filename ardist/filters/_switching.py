"""Regimes that follow a hidden Markov chain (Hamilton, 1989)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_softmax, logsumexp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from numpyro.distributions import Distribution, constraints

from .._data.containers import Data
from .._data.labelled_parameters import as_parameter
from .._util import loops
from .._util.arrays import as_count, default_float, is_concrete, per_row
from .._util.moments import Moments
from .._util.supports import select
from ..heads import AbstractHead
from ..heads._adapter import as_head
from ..heads._finite import Classes
from ..heads._interface import Head, squeeze_single_output
from ..networks import AbstractNetwork, Traits
from ..networks._adapter import as_network
from ..networks._interface import ROW_INPUTS, Cache, Inputs, Network, Row, rows_from
from ._heads import OfRegimes, member_log_probs

# A finite stand-in for log(0). With -inf, a transition of 0 would put NaN in the gradient.
_LOG_ZERO = -1e30


def _log(probs: Array) -> Array:
    return jnp.where(probs == 0, _LOG_ZERO, jnp.log(jnp.where(probs == 0, 1, probs)))


def _normalized(scores: Array) -> Array:
    return jnp.maximum(log_softmax(jnp.maximum(scores, _LOG_ZERO)), _LOG_ZERO)


def _with_infinities(log_probs: Array) -> Array:
    return jnp.where(log_probs < _LOG_ZERO / 2, -jnp.inf, log_probs)


def _for_regimes(inputs: Inputs) -> Inputs:
    return {name: value for name, value in inputs.items() if name != "observed"}


class Switching(AbstractNetwork):
    """At each row, the value comes from one of several regimes, chosen by a hidden Markov chain.

    Every regime reads all the past values. If none does, as with `AR([], mean)`, this is a hidden
    Markov model, and then gaps are exact. `smooth` gives `"regime"`. Leading axes of the arrays,
    the regimes' too, are batch axes.

    Args:
        transition: `(..., R, R)`. Entry `[i, j]` is the probability of regime `j` after regime `i`.
        regimes: `R` pairs of any network and any head.
        initial: `(..., R)`: the probabilities at row `start`. By default the chain's stationary
            distribution.
        start: The rows before this one only fill the regimes' lags. The filter learns from all
            later ones, in the prefix too.
    """

    transition: Float[Array, "*batch R R"]
    regimes: tuple[tuple[Network, Head], ...]
    initial: Float[Array, "*batch R"] | None
    start: int = eqx.field(static=True)

    arg_constraints: ClassVar = {
        "transition": constraints.independent(constraints.simplex, 1),
        "initial": constraints.simplex,
    }

    def __init__(
        self,
        transition: Data,
        regimes: Sequence[tuple[Network, Head]],
        *,
        initial: Data | None = None,
        start: int = 0,
    ) -> None:
        def is_pair(regime: object) -> bool:
            return isinstance(regime, Sequence) and len(regime) == 2 and all(map(callable, regime))

        if not (isinstance(regimes, Sequence) and regimes and all(map(is_pair, regimes))):
            raise TypeError(f"`regimes` must list pairs (network, head), but got {regimes!r:.80}.")
        self.regimes = tuple((network, head) for network, head in regimes)
        self.transition = as_parameter("transition", transition)
        self.initial, self.start = as_parameter("initial", initial), as_count("start", start, 0)
        for name, shape in {"transition": (len(regimes),) * 2, "initial": (len(regimes),)}.items():
            value = getattr(self, name)
            if value is not None and np.shape(value)[-len(shape) :] != shape:
                raise ValueError(
                    f"`{name}` must end in the shape {shape}, for {len(regimes)} regimes, but has "
                    f"shape {np.shape(value)}."
                )
        if initial is None and is_concrete(self.transition):
            moves = (np.asarray(self.transition) > 0) | np.eye(len(regimes), dtype=bool)
            if not np.linalg.matrix_power(moves, len(regimes)).all(-2).any(-1).all():
                raise ValueError(
                    f"`transition` {self.transition} has several stationary distributions, since "
                    "no regime can be reached from all the others. Pass `initial`."
                )

    @property
    def head(self) -> AbstractHead:
        """The head under which the filter is exact: the mixture of the regimes."""
        return OfRegimes()

    @property
    def _networks(self) -> list[AbstractNetwork]:
        return [as_network(network) for network, _ in self.regimes]

    @property
    def traits(self) -> Traits:
        own = [network.traits for network in self._networks]
        return Traits(
            has_cache=all(traits.has_cache for traits in own),
            gaps="steps" if all(traits.memory == 0 for traits in own) else None,
            vocab_size=min((t.vocab_size for t in own if t.vocab_size is not None), default=None),
            needs_float64=any(traits.needs_float64 for traits in own),
        )

    def inner_moments(self, moments: Moments, attempt: int) -> dict[str, Moments]:
        """Regimes that start alike stay alike, so they start apart in spread, in level or both."""
        level_step, spread_ratio = ((0, 2), (1, 2), (1, 1))[attempt]
        return {
            f"regimes[{i}]": moments._replace(
                level=moments.level + side * level_step * moments.sd,
                sd=spread_ratio**side * moments.sd,
                change=spread_ratio**side * moments.change,
            )
            for i, side in enumerate(np.linspace(-1, 1, len(self.regimes)))
        }

    def start_error(self, before: int) -> float:
        return max(network.start_error(min(before, self.start)) for network in self._networks)

    def required_order(self, before: int, steps: int) -> tuple[int, ...] | None:
        orders = {network.required_order(before, steps) for network in self._networks} - {None}
        if len(orders) > 1:
            raise ValueError(f"The regimes must have one order, but they require {orders}.")
        return next(iter(orders), None)

    def is_exact_under(self, head: object) -> bool:
        return isinstance(head, OfRegimes)

    def _log_initial(self) -> Float[Array, " R"]:
        if self.initial is not None:
            return _log(self.initial.astype(default_float()))
        # Only the probabilities of leaving are read: one minus a probability of staying would lose
        # digits.
        leaving = self.transition * (1 - jnp.eye(len(self.regimes)))
        flows = leaving - jnp.diag(leaving.sum(1))
        flows = flows / jnp.maximum(jnp.abs(flows).max(), jnp.finfo(flows.dtype).tiny)
        return _log(jnp.maximum(jnp.linalg.solve(1 - flows.T, jnp.ones(len(flows))), 0))

    def _distributions(self, outputs: list[PyTree]) -> list[Distribution]:
        """From one row of each regime's outputs."""
        heads = [as_head(head) for _, head in self.regimes]
        return [head(squeeze_single_output(own)) for head, own in zip(heads, outputs)]

    def _log_likelihoods(
        self, outputs: list[PyTree], t: Row, value: Array, observed: Array | None
    ) -> Array:
        """The log density of one row's value under each regime, or 0 if the row says nothing."""
        counts = (t >= self.start) & (True if observed is None else observed.all())
        log_probs = member_log_probs(self._distributions(outputs), value)
        return jnp.where(counts, jnp.maximum(log_probs, _LOG_ZERO), 0)

    def _next(self, predicted: Array, t: Row, log_likelihoods: Array) -> tuple[Array, Array]:
        """The log probabilities of the next row's regimes, and of this row's once it is seen."""
        filtered = _normalized(predicted + log_likelihoods)
        moved = jnp.maximum(logsumexp(filtered[:, None] + _log(self.transition), 0), _LOG_ZERO)
        return jnp.where(t >= self.start, moved, predicted), filtered

    def _filter(self, x: Array, inputs: Inputs) -> tuple[list[PyTree], Array, Array, Array]:
        """The regimes' outputs, and their final, predicted and filtered log probabilities."""
        index = jnp.arange(len(x))
        outputs = [rows_from(network, x, 0, _for_regimes(inputs)) for network in self._networks]
        log_likelihoods = jax.vmap(self._log_likelihoods)(outputs, index, x, inputs.get("observed"))

        def step(predicted: Array, row: tuple) -> PyTree:
            after, filtered = self._next(predicted, *row)
            return after, (predicted, filtered)

        last, (predicted, filtered) = loops.scan(
            step, self._log_initial(), (index, log_likelihoods)
        )
        return outputs, last, predicted, filtered

    def __call__(self, x: Array, **inputs: Array) -> tuple[Array, list[Distribution]]:
        outputs, _, predicted, _ = self._filter(x, inputs)
        return _with_infinities(predicted), jax.vmap(self._distributions)(outputs)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Cache:
        """The log probabilities, the regimes' caches, and room for their outputs."""
        own = _for_regimes(inputs)
        caches = [network.prefill(prefix, rows, **own) for network in self._networks]
        predicted = self._filter(prefix, inputs)[1] if len(prefix) else self._log_initial()
        row = {name: value.sum(0) if name in ROW_INPUTS else value for name, value in own.items()}
        shapes = jax.eval_shape(
            lambda: self.predict((predicted, caches, None), jnp.array(0), **row)
        )
        return predicted, caches, jax.tree.map(jnp.zeros_like, shapes[1][2])

    def predict(self, cache: Cache, t: Row, **inputs: Array) -> tuple[PyTree, Cache]:
        found = [
            n.predict(own, t, **_for_regimes(inputs)) for n, own in zip(self._networks, cache[1])
        ]
        outputs, caches = map(list, zip(*found))
        prediction = _with_infinities(cache[0]), self._distributions(outputs)
        return prediction, (cache[0], caches, outputs)

    def absorb(self, cache: Cache, t: Row, value: Array, **inputs: Array) -> Cache:
        predicted, caches, outputs = cache
        log_likelihoods = self._log_likelihoods(outputs, t, value, inputs.get("observed"))
        own = _for_regimes(inputs)
        caches = [n.absorb(before, t, value, **own) for n, before in zip(self._networks, caches)]
        return self._next(predicted, t, log_likelihoods)[0], caches, outputs

    def _given_next(self, filtered: Array, t: Row) -> Float[Array, "R R"]:
        """Entry `[j, i]` is the log probability of regime `i` at row `t`, given `j` at the next."""
        joint = filtered + jnp.where(t >= self.start, _log(self.transition).T, 0)
        return jax.vmap(_normalized)(joint)

    def smooth(self, x: Array, **inputs: Array) -> dict[str, Distribution]:
        def step(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            smoothed = _normalized(logsumexp(later[:, None] + self._given_next(*row), 0))
            return smoothed, smoothed

        filtered = self._filter(x, inputs)[3]
        rows = filtered[:-1], jnp.arange(len(x) - 1)
        _, smoothed = loops.scan(step, filtered[-1], rows, reverse=True)
        return {"regime": Classes(_with_infinities(jnp.vstack([smoothed, filtered[-1]])))}

    def impute(self, key: PRNGKeyArray, x: Array, **inputs: Array) -> Array:
        """Draws the regimes backwards, and then each value from its own."""

        def step(later: Array, row: tuple[Array, Array, PRNGKeyArray]) -> tuple[Array, Array]:
            regime = jax.random.categorical(row[2], self._given_next(*row[:2])[later])
            return regime, regime

        def draw(outputs: list[PyTree], regime: Array, key: PRNGKeyArray) -> Array:
            values = [member.sample(key) for member in self._distributions(outputs)]
            return select(per_row(regime, values[0]), values)

        outputs, _, _, filtered = self._filter(x, inputs)
        regime_keys, value_keys = jax.random.split(key, (2, len(x)))
        last = jax.random.categorical(regime_keys[-1], filtered[-1])
        rows = filtered[:-1], jnp.arange(len(x) - 1), regime_keys[:-1]
        regimes = jnp.append(loops.scan(step, last, rows, reverse=True)[1], last)
        return jax.vmap(draw)(outputs, regimes, value_keys)
