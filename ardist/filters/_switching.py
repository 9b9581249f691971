"""Hamilton's (1989) filter, for regimes that follow a hidden Markov chain.

A row's *predicted* probabilities of the regimes are given the earlier rows, its *filtered* ones are
given that row too, and its *smoothed* ones are given all the rows. All are kept as logs.
"""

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
from ..networks._interface import ROW_INPUTS, Cache, Inputs, Network, Row, outputs_from_row
from ._heads import OfRegimes, member_log_probs

# A finite stand-in for log(0). With -inf, a transition of 0 would put NaN in the gradient.
_LOG_ZERO = -1e30


def _finite_log(probs: Array) -> Array:
    return jnp.where(probs == 0, _LOG_ZERO, jnp.log(jnp.where(probs == 0, 1, probs)))


def _normalized(scores: Array) -> Array:
    """Normalises log probabilities, and keeps them at or above `_LOG_ZERO`."""
    return jnp.maximum(log_softmax(jnp.maximum(scores, _LOG_ZERO)), _LOG_ZERO)


def _with_infinities(log_probs: Array) -> Array:
    """Turns the stand-in `_LOG_ZERO` back into -inf."""
    return jnp.where(log_probs < _LOG_ZERO / 2, -jnp.inf, log_probs)


def _regime_inputs(inputs: Inputs) -> Inputs:
    """Returns the inputs for the regimes' networks, which do not take `observed`."""
    return {name: value for name, value in inputs.items() if name != "observed"}


class Switching(AbstractNetwork):
    """A Markov-switching model, in which each value comes from one of `R` hidden regimes.

        P(regime[t] = j | regime[t-1] = i) = transition[i, j]
        x[t] ~ head(network(x)[t]), with the network and the head of regime[t]

    The regimes are summed out exactly, so each conditional is a mixture. The mixture cannot be
    tempered. Every regime is passed the covariates and reads all the past values, whichever regime
    produced them. In Hamilton's model of a switching mean, by contrast, each lag is measured from
    the mean of its own regime.

    If no regime reads past values, as with `AR([], mean)`, the model is a hidden Markov model, and
    gaps are integrated out exactly. Otherwise `ardist.observe` makes the gaps latent.

    `smooth` gives the component `"regime"`, a categorical distribution for each row. Leading axes
    of the arrays, including the regimes' arrays, are batch axes.

    Args:
        transition: `(..., R, R)`: entry `[i, j]` is the probability of regime `j` after regime `i`,
            so each row sums to 1.
        regimes: `R` pairs `(network, head)`. Any parts will do, if the heads' values have one shape
            and are all discrete or all continuous.
        initial: `(..., R)`: the probabilities of the regimes at row `start`. By default they are
            the chain's stationary distribution, which must then be unique.
        start: The first row from which the filter learns, counting from the start of the prefix.
            Earlier rows only fill the regimes' lags.

    Examples:
        >>> from ardist import AutoregressiveDistribution, filters, heads, networks
        >>> low = networks.AR([], 0.0), heads.Gaussian(1.0)
        >>> high = networks.AR([], 10.0), heads.Gaussian(1.0)
        >>> f = filters.Switching([[0.9, 0.1], [0.2, 0.8]], [low, high])
        >>> d = AutoregressiveDistribution(f, f.head, 4)
        >>> print(d.smooth([0.5, 9.0, 10.5, -1.0])["regime"].probs.argmax(-1))
        [0 1 1 0]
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
        self.initial = as_parameter("initial", initial)
        self.start = as_count("start", start, 0)
        shapes = {"transition": (len(regimes), len(regimes)), "initial": (len(regimes),)}
        for name, shape in shapes.items():
            value = getattr(self, name)
            if value is not None and np.shape(value)[-len(shape) :] != shape:
                raise ValueError(
                    f"`{name}` must end in the shape {shape}, for {len(regimes)} regimes, but has "
                    f"shape {np.shape(value)}."
                )
        if initial is None and is_concrete(self.transition):
            can_move = (np.asarray(self.transition) > 0) | np.eye(len(regimes), dtype=bool)
            can_reach = np.linalg.matrix_power(can_move, len(regimes))
            is_reached_from_all = can_reach.all(-2)
            if not is_reached_from_all.any(-1).all():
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
        regime_traits = [network.traits for network in self._networks]
        vocab_sizes = [
            traits.vocab_size for traits in regime_traits if traits.vocab_size is not None
        ]
        return Traits(
            has_cache=all(traits.has_cache for traits in regime_traits),
            gaps="steps" if all(traits.memory == 0 for traits in regime_traits) else None,
            vocab_size=min(vocab_sizes, default=None),
            needs_float64=any(traits.needs_float64 for traits in regime_traits),
        )

    def inner_moments(self, moments: Moments, attempt: int) -> dict[str, Moments]:
        """Returns moments that start the regimes apart in spread, in level or in both.

        Regimes that started alike would stay alike throughout the fit.
        """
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
        """Returns the log probabilities of the regimes at row `start`."""
        if self.initial is not None:
            return _finite_log(self.initial.astype(default_float()))
        # The stationary distribution is computed from the probabilities of leaving each regime,
        # because one minus the probability of staying would lose digits.
        leaving = self.transition * (1 - jnp.eye(len(self.regimes)))
        flows = leaving - jnp.diag(leaving.sum(1))
        flows = flows / jnp.maximum(jnp.abs(flows).max(), jnp.finfo(flows.dtype).tiny)
        return _finite_log(jnp.maximum(jnp.linalg.solve(1 - flows.T, jnp.ones(len(flows))), 0))

    def _distributions(self, outputs: list[PyTree]) -> list[Distribution]:
        """Returns each regime's distribution, from one row of each regime's outputs."""
        heads = [as_head(head) for _, head in self.regimes]
        return [head(squeeze_single_output(row)) for head, row in zip(heads, outputs)]

    def _log_likelihoods(
        self, outputs: list[PyTree], t: Row, value: Array, observed: Array | None
    ) -> Array:
        """Returns the log density of one row's value under each regime.

        It is 0 for a gap and for a row before `start`, which say nothing about the regime.
        """
        is_informative = (t >= self.start) & (True if observed is None else observed.all())
        log_probs = member_log_probs(self._distributions(outputs), value)
        return jnp.where(is_informative, jnp.maximum(log_probs, _LOG_ZERO), 0)

    def _filter_step(self, predicted: Array, t: Row, log_likelihoods: Array) -> tuple[Array, Array]:
        """Returns the next row's predicted log probabilities, and this row's filtered ones."""
        filtered = _normalized(predicted + log_likelihoods)
        advanced = jnp.maximum(
            logsumexp(filtered[:, None] + _finite_log(self.transition), 0), _LOG_ZERO
        )
        return jnp.where(t >= self.start, advanced, predicted), filtered

    def _filter(self, x: Array, inputs: Inputs) -> tuple[list[PyTree], Array, Array, Array]:
        """Runs the filter over the rows of `x`.

        Returns the regimes' outputs, the predicted log probabilities for the row after `x`, and
        each row's predicted and filtered log probabilities.
        """
        index = jnp.arange(len(x))
        outputs = [
            outputs_from_row(network, x, 0, _regime_inputs(inputs)) for network in self._networks
        ]
        log_likelihoods = jax.vmap(self._log_likelihoods)(outputs, index, x, inputs.get("observed"))

        def step(predicted: Array, row: tuple) -> PyTree:
            next_predicted, filtered = self._filter_step(predicted, *row)
            return next_predicted, (predicted, filtered)

        final_predicted, (predicted, filtered) = loops.scan(
            step, self._log_initial(), (index, log_likelihoods)
        )
        return outputs, final_predicted, predicted, filtered

    def __call__(self, x: Array, **inputs: Array) -> tuple[Array, list[Distribution]]:
        outputs, _, predicted, _ = self._filter(x, inputs)
        return _with_infinities(predicted), jax.vmap(self._distributions)(outputs)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Cache:
        """Returns the predicted log probabilities, and the regimes' caches and blank outputs."""
        regime_inputs = _regime_inputs(inputs)
        caches = [network.prefill(prefix, rows, **regime_inputs) for network in self._networks]
        predicted = self._filter(prefix, inputs)[1] if len(prefix) else self._log_initial()
        # Only the shapes of one row's inputs matter here. A sum has them even for an empty prefix.
        row_inputs = {
            name: value.sum(0) if name in ROW_INPUTS else value
            for name, value in regime_inputs.items()
        }
        _, (_, _, output_shapes) = jax.eval_shape(
            lambda: self.predict((predicted, caches, None), jnp.array(0), **row_inputs)
        )
        return predicted, caches, jax.tree.map(jnp.zeros_like, output_shapes)

    def predict(self, cache: Cache, t: Row, **inputs: Array) -> tuple[PyTree, Cache]:
        predicted, caches, _ = cache
        outputs_and_caches = [
            network.predict(regime_cache, t, **_regime_inputs(inputs))
            for network, regime_cache in zip(self._networks, caches)
        ]
        outputs, caches = map(list, zip(*outputs_and_caches))
        prediction = _with_infinities(predicted), self._distributions(outputs)
        return prediction, (predicted, caches, outputs)

    def absorb(self, cache: Cache, t: Row, value: Array, **inputs: Array) -> Cache:
        predicted, caches, outputs = cache
        log_likelihoods = self._log_likelihoods(outputs, t, value, inputs.get("observed"))
        regime_inputs = _regime_inputs(inputs)
        caches = [
            network.absorb(regime_cache, t, value, **regime_inputs)
            for network, regime_cache in zip(self._networks, caches)
        ]
        return self._filter_step(predicted, t, log_likelihoods)[0], caches, outputs

    def _backward_log_probs(self, filtered: Array, t: Row) -> Float[Array, "R R"]:
        """Returns `log P(regime[t] = i | regime[t+1] = j, x[:t+1])` as entry `[j, i]`."""
        joint = filtered + jnp.where(t >= self.start, _finite_log(self.transition).T, 0)
        return jax.vmap(_normalized)(joint)

    def smooth(self, x: Array, **inputs: Array) -> dict[str, Distribution]:
        def step(next_smoothed: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            smoothed = _normalized(
                logsumexp(next_smoothed[:, None] + self._backward_log_probs(*row), 0)
            )
            return smoothed, smoothed

        _, _, _, filtered = self._filter(x, inputs)
        rows = filtered[:-1], jnp.arange(len(x) - 1)
        _, smoothed = loops.scan(step, filtered[-1], rows, reverse=True)
        return {"regime": Classes(_with_infinities(jnp.vstack([smoothed, filtered[-1]])))}

    def impute(self, key: PRNGKeyArray, x: Array, **inputs: Array) -> Array:
        """Draws the regimes backwards in time, and then each value from its regime."""

        def step(next_regime: Array, row: tuple[Array, Array, PRNGKeyArray]) -> tuple[Array, Array]:
            filtered, t, key = row
            regime = jax.random.categorical(key, self._backward_log_probs(filtered, t)[next_regime])
            return regime, regime

        def draw(outputs: list[PyTree], regime: Array, key: PRNGKeyArray) -> Array:
            values = [member.sample(key) for member in self._distributions(outputs)]
            return select(per_row(regime, values[0]), values)

        outputs, _, _, filtered = self._filter(x, inputs)
        regime_keys, value_keys = jax.random.split(key, (2, len(x)))
        last_regime = jax.random.categorical(regime_keys[-1], filtered[-1])
        rows = filtered[:-1], jnp.arange(len(x) - 1), regime_keys[:-1]
        regimes = jnp.append(loops.scan(step, last_regime, rows, reverse=True)[1], last_regime)
        return jax.vmap(draw)(outputs, regimes, value_keys)
