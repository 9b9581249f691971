"""Restricts sequences with a stop token, or with an automaton that must accept them.

Both need a little state: the automaton's state, and the token that has stopped the sequence. The
network is wrapped in `Tracked`, which returns that state beside each row of outputs. The head is
wrapped in `Restricted`, which reads the state and cuts the step's distribution accordingly.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree
from numpyro.distributions import Distribution, constraints

from .._util import loops
from .._util.arrays import Mask, as_count, is_concrete
from .._util.automata import Automaton, automaton_in, with_allowed
from .._util.compat import is_eager
from .._util.compiling import quick_jit
from .._util.packing import Skeleton
from .._util.supports import finite_range
from ..heads._adapter import force_stop_token
from ..heads._interface import AbstractHead, Head, Position, Traits, name_of, squeeze_single_output
from ..networks._adapter import Wrapper
from ..networks._interface import AbstractNetwork, Cache, Row, outputs_from_row
from .layout import Layout, Series

Tokens: TypeAlias = Array | np.ndarray


class State(NamedTuple):
    """The state of a sequence before a row, or before each of several rows.

    Attributes:
        automaton: The state of the automaton.
        stop: The stop token that has ended the sequence, or -1.
    """

    automaton: Int[Array, "*rows"]
    stop: Int[Array, "*rows"]


class Tracked(Wrapper):
    """A network whose outputs are `(outputs, State)`, and whose cache is `(cache, State)`.

    The rows before `first_row` are the prompt. They neither advance the automaton nor stop the
    sequence. `stopped_with` is the token that ended the sequence before that row, or -1.
    """

    network: AbstractNetwork
    automaton: Automaton | None
    first_row: Int[Array, ""] | int
    stopped_with: Int[Array, ""] | int
    stops: tuple[int, ...] = eqx.field(static=True)

    @property
    def _inner(self) -> AbstractNetwork:
        return self.network

    def _automaton_after(self, state: Array, t: Row, value: Array) -> Array:
        """Returns the automaton's state after it reads `value` at row `t`."""
        if self.automaton is None:
            return state
        return jnp.where(t < self.first_row, state, self.automaton.step(state, value))

    def _stop_after(self, t: Row, value: Array) -> Array:
        """Returns the token that has ended the sequence once row `t` holds `value`, or -1.

        A sequence that has stopped repeats its token, so the latest value is enough to tell.
        """
        stop = jnp.where(_is_stop(value, self.stops), value, -1)
        return jnp.where(t < self.first_row, self.stopped_with, stop).astype(np.int32)

    def _states(self, x: Array) -> State:
        """Returns the state before each row of `x`, followed by the state after the last row."""

        def advance(state: Array, row: tuple[Row, Array]) -> tuple[Array, Array]:
            state = self._automaton_after(state, *row)
            return state, state

        automaton_states = jnp.zeros(len(x), np.int32)
        if self.automaton is not None:
            rows = jnp.arange(len(x)), x
            _, automaton_states = loops.scan(advance, jnp.zeros((), np.int32), rows)
        stops = jnp.append(self.stopped_with, self._stop_after(jnp.arange(len(x)), x))
        return State(jnp.pad(automaton_states, (1, 0)), stops.astype(np.int32))

    def __call__(self, x: Array, *, from_row: int = 0, **inputs: Array) -> PyTree:
        states = jax.tree.map(lambda rows: rows[from_row:-1], self._states(x))
        return outputs_from_row(self.network, x, from_row, inputs), states

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Cache:
        end_of_prefix = inputs.get("prefix_length", -1)
        state = jax.tree.map(lambda states: states[end_of_prefix], self._states(prefix))
        return self.network.prefill(prefix, rows, **inputs), state

    def predict(self, cache: Cache, t: Row, **inputs: Array) -> tuple[PyTree, Cache]:
        inner_cache, state = cache
        outputs, inner_cache = self.network.predict(inner_cache, t, **inputs)
        return (outputs, state), (inner_cache, state)

    def absorb(self, cache: Cache, t: Row, value: Array, **inputs: Array) -> Cache:
        inner_cache, state = cache
        state = State(self._automaton_after(state.automaton, t, value), self._stop_after(t, value))
        return self.network.absorb(inner_cache, t, value, **inputs), state

    def reserve(self, cache: Cache, rows: int) -> Cache:
        inner_cache, state = cache
        return self.network.reserve(inner_cache, rows), state


class Restricted(AbstractHead):
    """A head that reads the outputs of `Tracked`, and allows only what the state allows.

    `live` is the table from `Automaton.live_states`, or None if there is no automaton. Its entry
    `[r, s, q]` says whether state `q` can accept after exactly `r` more values. If `s` is above 0,
    those values must all be `stops[s - 1]`.
    """

    head: AbstractHead
    live: Bool[Array, "steps+1 1+stops states+1"] | None
    stops: tuple[int, ...] = eqx.field(static=True)

    traits = Traits(reads_position=True)
    num_params = None

    def distribution(self, outputs: tuple[PyTree, State], position: Position) -> Distribution:
        network_outputs, state = outputs
        head = self.head
        automaton = automaton_in(head)
        if automaton is not None and self.live is not None:
            is_live_after_step = self.live[-2 - position]
            next_states = automaton.transitions[state.automaton]
            is_allowed = is_live_after_step[0, next_states]
            for i, stop in enumerate(self.stops, 1):
                is_allowed = is_allowed.at[stop].set(is_live_after_step[i, next_states[stop]])
            # A sequence that can no longer be accepted has scored -inf already, so nothing is cut.
            is_dead = ~self.live[-1 - position, 0, state.automaton]
            head = with_allowed(head, is_allowed | is_dead)
        conditional = head(squeeze_single_output(network_outputs), position)
        return force_stop_token(conditional, state.stop) if self.stops else conditional


def restricted_parts(
    series: Series, network: AbstractNetwork, head: AbstractHead
) -> tuple[Tracked, Restricted]:
    """Wraps the network and the head of an event that has a stop token or an automaton."""
    automaton = automaton_in(head)
    stops = series.layout.stop_tokens
    live = None if automaton is None else automaton.live_states(series.steps, stops)
    stopped_with = -1 if series.stopped_with is None else series.stopped_with
    tracked_network = Tracked(network, automaton, series.first_row, stopped_with, stops)
    return tracked_network, Restricted(head, live, stops)


def with_restrictions(
    layout: Layout,
    network: AbstractNetwork,
    head: Head,
    stop_token: int | Collection[int] | None,
    argument_names: set[str],
) -> Layout:
    """Checks the stop token and any automaton in the head, and records them in the layout.

    `argument_names` holds the names of the other optional arguments that the distribution has.
    """
    layout = replace(layout, stop_token=_as_stop_token(stop_token))
    automaton = automaton_in(head)
    if automaton is None and not layout.stop_tokens:
        return layout
    feature = "`stop_token`" if automaton is None else "`constrained`"
    bounds = None if layout.support is None else finite_range(layout.support.tree)
    if bounds is None or bounds[0] != 0 or layout.step_shape:
        raise ValueError(
            f"{feature} needs a head of the scalar values 0, 1 and so on up to a last one, such as "
            f"`Categorical`, but got {name_of(head)}."
        )
    if max(layout.stop_tokens, default=0) > bounds[1]:
        raise ValueError(
            f"`stop_token` must be at most {bounds[1]}, the head's last value, but got "
            f"{stop_token}."
        )
    incompatible_names = {"order", "observed"}
    if automaton is not None:
        incompatible_names.add("lengths")
    refused_names = argument_names & incompatible_names
    if refused_names or network.traits.reads_positions:
        culprit = f"`{min(refused_names)}`" if refused_names else name_of(network)
        raise NotImplementedError(
            f"{feature} reads whole sequences from first to last, so it cannot take {culprit}. For "
            "sequences of varying lengths, pad with a `stop_token`."
        )
    if automaton is not None and is_eager() and is_concrete(automaton):
        _refuse_empty_language(automaton, layout.steps, layout.stop_tokens)
    integer: Any = jax.ShapeDtypeStruct((), np.int32)
    outputs = Skeleton((layout.outputs.tree, State(integer, integer)))
    return replace(layout, outputs=outputs, is_constrained=automaton is not None, noise=None)


def _as_stop_token(stop_token: Any) -> int | tuple[int, ...] | None:
    """Returns the user's `stop_token` as an integer, a tuple of distinct integers, or None."""
    if stop_token is None:
        return None
    if isinstance(stop_token, set | frozenset):
        stop_token = sorted(stop_token)
    if np.ndim(stop_token) == 0:
        return as_count("stop_token", stop_token, 0)
    tokens = tuple(dict.fromkeys(as_count("stop_token", token, 0) for token in stop_token))
    return tokens if tokens else None


@partial(quick_jit, static_argnums=(1, 2))
def _accepts_any(automaton: Automaton, steps: int, stops: tuple[int, ...]) -> Array:
    return automaton.live_states(steps, stops)[-1, 0, 0]


def _refuse_empty_language(automaton: Automaton, steps: int, stops: tuple[int, ...]) -> None:
    if not _accepts_any(automaton, steps, stops):
        hint = " It reads the stop token at each step after the end too." if stops else ""
        raise ValueError(
            f"The automaton accepts no sequence of {steps} steps from state 0.{hint} Check "
            "`transitions` and `accepting`, or change `event_shape`."
        )


def _is_stop(value: Tokens, stops: tuple[int, ...]) -> Any:
    return (value[..., None] == np.array(stops, np.int32)).any(-1)


def earlier_stop(value: Tokens, layout: Layout, stopped_with: Tokens | None) -> Any:
    """Returns, at each position, the stop token that ended the sequence earlier, or else -1.

    `value` has shape `(..., *positions)`, and so does the result, which is a NumPy array if the
    inputs are concrete. `stopped_with` holds any tokens that ended the sequences before step 0.
    """
    xp: Any = np if is_concrete(value, stopped_with) else jnp
    tokens = xp.asarray(value).reshape(*value.shape[: -len(layout.event_shape)], layout.steps)
    is_stop = _is_stop(tokens, layout.stop_tokens)
    stops_so_far = is_stop.cumsum(-1)
    is_first_stop = is_stop & (stops_so_far == 1)
    first_stop = xp.where(is_first_stop, tokens, 0).sum(-1, keepdims=True).astype(np.int32)
    has_stopped = stops_so_far > is_stop  # A stop token ends the sequence only for later steps.
    stops = xp.where(has_stopped, first_stop, -1)
    if stopped_with is not None:
        past_stop = xp.asarray(stopped_with)[..., None]
        stops = xp.where(past_stop >= 0, past_stop, stops)
    return stops.reshape(stops.shape[:-1] + layout.position_shape)


def after_stop(value: Tokens, layout: Layout, stopped_with: Tokens | None) -> Mask:
    """Returns a mask of the positions of `value` that follow the end of their sequence."""
    if not layout.stop_tokens:
        return np.zeros((), bool)
    return earlier_stop(value, layout, stopped_with) >= 0


def last_stop(series: Series, x: Int[Array, " steps"]) -> Int[Array, ""]:
    """Returns the token with which the series `x` has stopped by its last step, or -1."""
    past_stop = -1 if series.stopped_with is None else series.stopped_with
    stops = jnp.where(_is_stop(x, series.layout.stop_tokens), x, -1)
    return jnp.append(past_stop, stops).astype(np.int32)[series.length]


class StoppingSupport(constraints.independent):  # type: ignore[valid-type, misc]
    """The events in the support `whole` that repeat their first stop token to the end."""

    def __init__(
        self,
        whole: constraints.Constraint,
        layout: Layout,
        exists: Mask,
        stopped_with: Tokens | None,
    ) -> None:
        super().__init__(whole.base_constraint, whole.reinterpreted_batch_ndims)
        self.whole = whole
        self.layout = layout
        self.exists = exists
        self.stopped_with = stopped_with

    def __call__(self, x: Array) -> Array:
        stops = earlier_stop(x, self.layout, self.stopped_with)
        is_stray = (stops >= 0) & (x != stops) & self.exists
        return self.whole(x) & ~is_stray.any(tuple(range(-self.event_dim, 0)))

    def tree_flatten(self) -> tuple[tuple, tuple]:
        names = "base_constraint", "whole", "layout", "exists", "stopped_with"
        aux = {"reinterpreted_batch_ndims": self.reinterpreted_batch_ndims}
        return tuple(getattr(self, name) for name in names), (names, aux)
