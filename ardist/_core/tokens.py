"""Sequences that stop, or that an automaton must accept.

The network is wrapped to give each row's state beside its outputs, and the head to read that.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree
from numpyro.distributions import Distribution, constraints

from .._util import loops
from .._util.arrays import as_count, is_concrete
from .._util.automata import Automaton, automaton_in, with_allowed
from .._util.compat import is_eager
from .._util.compiling import quick_jit
from .._util.packing import Skeleton
from .._util.supports import finite_range
from ..heads._adapter import unless_stopped
from ..heads._interface import AbstractHead, Position, Traits, name_of, squeeze_single_output
from ..networks._adapter import Wrapper
from ..networks._interface import AbstractNetwork, Cache, Row, rows_from
from .layout import Layout, Series


class State(NamedTuple):
    """Before a row."""

    automaton: Int[Array, "*rows"]
    stop: Int[Array, "*rows"]  # the token that has ended the sequence, or -1


class Tracked(Wrapper):
    """Neither the automaton nor a stop token sees the rows before `first_row`, the prompt."""

    network: AbstractNetwork
    automaton: Automaton | None
    first_row: Any
    stopped_with: Any
    stops: tuple[int, ...] = eqx.field(static=True)

    @property
    def _inner(self) -> AbstractNetwork:
        return self.network

    def _next(self, state: Array, t: Row, value: Array) -> Array:
        if self.automaton is None:
            return state
        return jnp.where(t < self.first_row, state, self.automaton.step(state, value))

    def _stop_after(self, t: Row, value: Array) -> Array:
        own = jnp.where(_is_any(value, self.stops), value, -1)
        return jnp.where(t < self.first_row, self.stopped_with, own).astype(np.int32)

    def _states(self, x: Array) -> State:
        """Those before each row, and the one after the last."""
        states = jnp.zeros(len(x), np.int32)
        if self.automaton is not None:
            rows, first = (jnp.arange(len(x)), x), jnp.zeros((), np.int32)
            states = loops.scan(lambda q, row: (self._next(q, *row),) * 2, first, rows)[1]
        stops = jnp.append(self.stopped_with, self._stop_after(jnp.arange(len(x)), x))
        return State(jnp.pad(states, (1, 0)), stops.astype(np.int32))

    def __call__(self, x: Array, *, from_row: int = 0, **inputs: Array) -> PyTree:
        states = jax.tree.map(lambda rows: rows[from_row:-1], self._states(x))
        return rows_from(self.network, x, from_row, inputs), states

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Cache:
        last = inputs.get("prefix_length", -1)
        state = jax.tree.map(lambda states: states[last], self._states(prefix))
        return self.network.prefill(prefix, rows, **inputs), state

    def predict(self, cache: Cache, t: Row, **inputs: Array) -> tuple[PyTree, Cache]:
        outputs, inner = self.network.predict(cache[0], t, **inputs)
        return (outputs, cache[1]), (inner, cache[1])

    def absorb(self, cache: Cache, t: Row, value: Array, **inputs: Array) -> Cache:
        state = State(self._next(cache[1].automaton, t, value), self._stop_after(t, value))
        return self.network.absorb(cache[0], t, value, **inputs), state

    def reserve(self, cache: Cache, rows: int) -> Cache:
        return self.network.reserve(cache[0], rows), cache[1]


class Restricted(AbstractHead):
    head: AbstractHead
    live: Bool[Array, "steps+1 1+stops states+1"] | None
    stops: tuple[int, ...] = eqx.field(static=True)

    traits = Traits(reads_position=True)
    num_params = None

    def distribution(self, outputs: tuple[PyTree, State], position: Position) -> Distribution:
        (own, state), head = outputs, self.head
        if (automaton := automaton_in(head)) is not None and self.live is not None:
            live, after = self.live[-2 - position], automaton.transitions[state.automaton]
            allowed = live[0, after]
            for i, stop in enumerate(self.stops, 1):
                allowed = allowed.at[stop].set(live[i, after[stop]])
            # A sequence that can no longer be accepted has scored -inf already.
            head = with_allowed(head, allowed | ~self.live[-1 - position, 0, state.automaton])
        found = head(squeeze_single_output(own), position)
        return unless_stopped(found, state.stop) if self.stops else found


def restricted(series: Series, network: AbstractNetwork, head: AbstractHead) -> dict[str, Any]:
    """The network and the head of an event that has a stop token or an automaton."""
    automaton, stops = automaton_in(head), series.layout.stop_tokens
    live = None if automaton is None else automaton.live_states(series.steps, stops)
    stopped_with = -1 if series.stopped_with is None else series.stopped_with
    return {
        "network": Tracked(network, automaton, series.first_row, stopped_with, stops),
        "head": Restricted(head, live, stops),
    }


def with_restrictions(
    layout: Layout, network: AbstractNetwork, head: Any, stop: Any, given: set[str]
) -> Layout:
    """Checks the stop token, and any automaton in the head. `given` names the other arguments."""
    layout = replace(layout, stop_token=_as_stop_token(stop))
    if (automaton := automaton_in(head)) is None and not layout.stop_tokens:
        return layout
    what = "`stop_token`" if automaton is None else "`constrained`"
    bounds = None if layout.support is None else finite_range(layout.support.tree)
    if bounds is None or bounds[0] != 0 or layout.step_shape:
        raise ValueError(
            f"{what} needs a head of the scalar values 0, 1 and so on up to a last one, such as "
            f"`Categorical`, but got {name_of(head)}."
        )
    if max(layout.stop_tokens, default=0) > bounds[1]:
        raise ValueError(f"`stop_token` must be at most {bounds[1]}, the head's last: got {stop}.")
    refused = given & {"order", "observed", *["lengths"] * (automaton is not None)}
    if refused or network.traits.reads_positions:
        raise NotImplementedError(
            f"{what} reads whole sequences from first to last, so it cannot take "
            f"{f'`{min(refused)}`' if refused else name_of(network)}. For sequences of varying "
            "lengths, pad with a `stop_token`."
        )
    if automaton is not None and is_eager() and is_concrete(automaton):
        _refuse_empty(automaton, layout.steps, layout.stop_tokens)
    integer: Any = jax.ShapeDtypeStruct((), np.int32)
    outputs = Skeleton((layout.outputs.tree, State(integer, integer)))
    return replace(layout, outputs=outputs, is_constrained=automaton is not None, noise=None)


def _as_stop_token(given: Any) -> int | tuple[int, ...] | None:
    if isinstance(given, set | frozenset):
        given = sorted(given)
    if not np.ndim(given):
        return None if given is None else as_count("stop_token", given, 0)
    return tuple(dict.fromkeys(as_count("stop_token", token, 0) for token in given)) or None


@partial(quick_jit, static_argnums=(1, 2))
def _accepts_any(automaton: Automaton, steps: int, stops: tuple[int, ...]) -> Array:
    return automaton.live_states(steps, stops)[-1, 0, 0]


def _refuse_empty(automaton: Automaton, steps: int, stops: tuple[int, ...]) -> None:
    if not _accepts_any(automaton, steps, stops):
        hint = " It reads the stop token at each step after the end too." * bool(stops)
        raise ValueError(
            f"The automaton accepts no sequence of {steps} steps from state 0.{hint} Check "
            "`transitions` and `accepting`, or change `event_shape`."
        )


def _is_any(value: Any, tokens: tuple[int, ...]) -> Any:
    return (value[..., None] == np.array(tokens, np.int32)).any(-1)


def earlier_stop(value: Any, layout: Layout, stopped_with: Any) -> Any:
    """For `(..., *positions)` values, the token that has ended each one's sequence, or -1."""
    numpy: Any = np if is_concrete(value, stopped_with) else jnp
    flat = numpy.asarray(value).reshape(*value.shape[: -len(layout.event_shape)], layout.steps)
    is_stop = _is_any(flat, layout.stop_tokens)
    count = is_stop.cumsum(-1)
    first = numpy.where(is_stop & (count == 1), flat, 0).sum(-1, keepdims=True).astype(np.int32)
    stops = numpy.where(count > is_stop, first, -1)
    if stopped_with is not None:
        before = numpy.asarray(stopped_with)[..., None]
        stops = numpy.where(before >= 0, before, stops)
    return stops.reshape(stops.shape[:-1] + layout.position_shape)


def after_stop(value: Any, layout: Layout, stopped_with: Any) -> Any:
    """Which positions of `(..., *positions)` values follow the end of their sequence."""
    if not layout.stop_tokens:
        return np.zeros((), bool)
    return earlier_stop(value, layout, stopped_with) >= 0


def last_stop(series: Series, x: Int[Array, " steps"]) -> Int[Array, ""]:
    """The token with which a series has stopped by its end, or -1."""
    before = -1 if series.stopped_with is None else series.stopped_with
    stops = jnp.where(_is_any(x, series.layout.stop_tokens), x, -1)
    return jnp.append(before, stops).astype(np.int32)[series.length]


class StoppingSupport(constraints.independent):  # type: ignore[valid-type, misc]
    """The events of `whole` in which only a stop token follows itself."""

    def __init__(
        self, whole: constraints.Constraint, layout: Layout, exists: Any, stopped_with: Any
    ) -> None:
        super().__init__(whole.base_constraint, whole.reinterpreted_batch_ndims)
        self.whole, self.layout, self.exists = whole, layout, exists
        self.stopped_with = stopped_with

    def __call__(self, x: Array) -> Array:
        stops = earlier_stop(x, self.layout, self.stopped_with)
        is_stray = (stops >= 0) & (x != stops) & self.exists
        return self.whole(x) & ~is_stray.any(tuple(range(-self.event_dim, 0)))

    def tree_flatten(self) -> tuple[tuple, tuple]:
        names = "base_constraint", "whole", "layout", "exists", "stopped_with"
        aux = {"reinterpreted_batch_ndims": self.reinterpreted_batch_ndims}
        return tuple(getattr(self, name) for name in names), (names, aux)
