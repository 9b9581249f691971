"""Sequences that stop, or that an automaton must accept.

The network is wrapped to give each row's state beside its outputs, and the head to read that.
"""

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
from .layout import Layout


class State(NamedTuple):
    """Before a row. Both are integers, as all outputs must be numbers."""

    automaton: Int[Array, "*rows"]
    has_stopped: Int[Array, "*rows"]


class Tracked(Wrapper):
    network: AbstractNetwork
    automaton: Automaton | None
    first_row: Any
    stop: int | None = eqx.field(static=True)

    @property
    def _inner(self) -> AbstractNetwork:
        return self.network

    def _next(self, state: Array, t: Row, value: Array) -> Array:
        if self.automaton is None:
            return state
        return jnp.where(t < self.first_row, state, self.automaton.step(state, value))

    def _is_stop(self, x: Array) -> Array:
        return jnp.zeros(x.shape, np.int32) if self.stop is None else np.int32(1) * (x == self.stop)

    def _states(self, x: Array) -> State:
        """Those before each row, and the one after the last."""
        states = jnp.zeros(len(x), np.int32)
        if self.automaton is not None:
            rows, first = (jnp.arange(len(x)), x), jnp.zeros((), np.int32)
            states = loops.scan(lambda q, row: (self._next(q, *row),) * 2, first, rows)[1]
        return State(jnp.pad(states, (1, 0)), jnp.pad(self._is_stop(x), (1, 0)))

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
        state = State(self._next(cache[1].automaton, t, value), self._is_stop(value))
        return self.network.absorb(cache[0], t, value, **inputs), state

    def reserve(self, cache: Cache, rows: int) -> Cache:
        return self.network.reserve(cache[0], rows), cache[1]


class Restricted(AbstractHead):
    head: AbstractHead
    live: Bool[Array, "steps+1 2 states+1"] | None
    stop: int | None = eqx.field(static=True)

    traits = Traits(reads_position=True)
    num_params = None

    def distribution(self, outputs: tuple[PyTree, State], position: Position) -> Distribution:
        (own, state), head = outputs, self.head
        if (automaton := automaton_in(head)) is not None and self.live is not None:
            live, after = self.live[-2 - position], automaton.transitions[state.automaton]
            allowed = live[0, after]
            if self.stop is not None:
                allowed = allowed.at[self.stop].set(live[1, after[self.stop]])
            # A sequence that can no longer be accepted has scored -inf already.
            head = with_allowed(head, allowed | ~self.live[-1 - position, 0, state.automaton])
        found = head(squeeze_single_output(own), position)
        return found if self.stop is None else unless_stopped(found, state.has_stopped, self.stop)


def restricted(
    layout: Layout, network: AbstractNetwork, head: AbstractHead, first_row: Any
) -> dict[str, Any]:
    """The network and the head of an event that has a stop token or an automaton."""
    automaton, stop = automaton_in(head), layout.stop_token
    live = None if automaton is None else automaton.live_states(layout.steps, stop)
    return {
        "network": Tracked(network, automaton, first_row, stop),
        "head": Restricted(head, live, stop),
    }


def with_restrictions(
    layout: Layout, network: AbstractNetwork, head: Any, stop: Any, given: set[str]
) -> Layout:
    """Checks the stop token, and any automaton in the head. `given` names the other arguments."""
    if (automaton := automaton_in(head)) is None and stop is None:
        return layout
    what = "`stop_token`" if automaton is None else "`constrained`"
    bounds = None if layout.support is None else finite_range(layout.support.tree)
    if bounds is None or bounds[0] != 0 or layout.step_shape:
        raise ValueError(
            f"{what} needs a head of the scalar values 0, 1 and so on up to a last one, such as "
            f"`Categorical`, but got {name_of(head)}."
        )
    if stop is not None and (stop := as_count("stop_token", stop, 0)) > bounds[1]:
        raise ValueError(f"`stop_token` must be at most {bounds[1]}, the head's last: got {stop}.")
    refused = given & {"order", "observed", *["lengths"] * (automaton is not None)}
    if refused or network.traits.reads_positions:
        raise NotImplementedError(
            f"{what} reads whole sequences from first to last, so it cannot take "
            f"{f'`{min(refused)}`' if refused else name_of(network)}. For sequences of varying "
            "lengths, pad with a `stop_token`."
        )
    if automaton is not None and is_eager() and is_concrete(automaton):
        _refuse_empty(automaton, layout.steps, stop)
    integer: Any = jax.ShapeDtypeStruct((), np.int32)
    outputs = Skeleton((layout.outputs.tree, State(integer, integer)))
    is_constrained = automaton is not None
    return replace(
        layout, outputs=outputs, stop_token=stop, is_constrained=is_constrained, noise=None
    )


@partial(quick_jit, static_argnums=(1, 2))
def _accepts_any(automaton: Automaton, steps: int, stop: int | None) -> Array:
    return automaton.live_states(steps, stop)[-1, 0, 0]


def _refuse_empty(automaton: Automaton, steps: int, stop: int | None) -> None:
    if not _accepts_any(automaton, steps, stop):
        hint = " It reads the stop token at each step after the end too." * (stop is not None)
        raise ValueError(
            f"The automaton accepts no sequence of {steps} steps from state 0.{hint} Check "
            "`transitions` and `accepting`, or change `event_shape`."
        )


def after_stop(value: Any, layout: Layout) -> Any:
    """Which positions of `(..., *positions)` values follow a stop token among them."""
    if layout.stop_token is None:
        return np.zeros((), bool)
    values = np.asarray(value) if is_concrete(value) else value
    is_stop = (values == layout.stop_token).reshape(*values.shape[: -len(layout.event_shape)], -1)
    return (is_stop.cumsum(-1) > is_stop).reshape(values.shape)


class StoppingSupport(constraints.independent):  # type: ignore[valid-type, misc]
    """The events of `whole` in which only the stop token follows itself."""

    def __init__(self, whole: constraints.Constraint, layout: Layout, exists: Any) -> None:
        super().__init__(whole.base_constraint, whole.reinterpreted_batch_ndims)
        self.whole, self.layout, self.exists = whole, layout, exists

    def __call__(self, x: Array) -> Array:
        is_stray = after_stop(x, self.layout) & (x != self.layout.stop_token) & self.exists
        return self.whole(x) & ~is_stray.any(tuple(range(-self.event_dim, 0)))

    def tree_flatten(self) -> tuple[tuple, tuple]:
        names = "base_constraint", "whole", "layout", "exists"
        aux = {"reinterpreted_batch_ndims": self.reinterpreted_batch_ndims}
        return tuple(getattr(self, name) for name in names), (names, aux)
