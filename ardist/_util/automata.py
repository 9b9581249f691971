"""A deterministic finite automaton, and which values still let it accept in time."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from . import loops
from .arrays import is_concrete


class Automaton(eqx.Module):
    """It starts in state 0. The state -1 stands for one from which nothing is accepted."""

    transitions: Int[Array, "states values"]
    accepting: Bool[Array, " states"]
    # Each state's distinct next states, and how many values lead to each. A search through these
    # costs far less than one through a large vocabulary.
    successors: Int[Array, "states most"]
    counts: Int[Array, "states most"]
    allowed: Bool[Array, " values"] | None  # at one step, which the distribution fills in

    def __init__(self, transitions: Any, accepting: Any = None) -> None:
        if not is_concrete(transitions, accepting):
            raise TypeError("`transitions` and `accepting` must be concrete, but are traced.")
        table = np.asarray(transitions)
        if table.ndim != 2 or not table.size or table.dtype.kind not in "iu":
            raise TypeError(
                f"`transitions` must hold integers in the shape (states, values), but is "
                f"{table.dtype} of shape {table.shape}."
            )
        if (wrong := table[(table < -1) | (table >= len(table))]).size:
            raise ValueError(
                f"`transitions` must hold states from 0 to {len(table) - 1}, or -1, but holds "
                f"{wrong[0]}."
            )
        flags = np.ones(len(table), bool) if accepting is None else np.asarray(accepting)
        if flags.dtype != bool or flags.shape != (len(table),):
            raise TypeError(
                f"`accepting` must be one boolean for each of the {len(table)} states, but got "
                f"{accepting!r:.60}. For a list of states, use `np.isin(range({len(table)}), "
                "them)`."
            )
        found = [np.stack(np.unique(row, return_counts=True)) for row in table.astype(np.int32)]
        most = max(own.shape[1] for own in found)
        padded = np.stack([np.pad(own, [(0, 0), (0, most - own.shape[1])]) for own in found], 1)
        arrays = table.astype(np.int32), flags, *padded.astype(np.int32)
        with jax.ensure_compile_time_eval():
            self.transitions, self.accepting, self.successors, self.counts = jax.device_put(arrays)
        self.allowed = None

    def step(self, state: Array, value: Array) -> Int[Array, ""]:
        return jnp.where(state < 0, -1, self.transitions[state, value.astype(int)])

    def live_states(
        self, steps: int, stops: tuple[int, ...]
    ) -> Bool[Array, "steps+1 1+stops states+1"]:
        """Entry `[r, s, q]`: whether state `q` can accept after exactly `r` more values.

        If `s` is above 0, those must all be `stops[s - 1]`. The last state is -1.
        """
        after_stop = self.transitions[:, np.array(stops, int)].T
        by_others = self.counts > (self.successors == after_stop[..., None]).sum(0)

        def add_step(live: Array, _: None) -> tuple[Array, Array]:
            by_stop = live[np.arange(1, 1 + len(stops))[:, None], after_stop]
            going = (live[0, self.successors] & by_others).any(1) | by_stop.any(0)
            return jnp.pad(jnp.vstack([going, by_stop]), [(0, 0), (0, 1)]), live

        last = jnp.pad(jnp.stack([self.accepting] * (1 + len(stops))), [(0, 0), (0, 1)])
        return loops.scan(add_step, last, length=steps + 1)[1]


def _is_automaton(node: object) -> bool:
    return isinstance(node, Automaton)


def automaton_in(tree: Any) -> Automaton | None:
    return next(filter(_is_automaton, jax.tree.leaves(tree, _is_automaton)), None)


def with_allowed(tree: Any, allowed: Bool[Array, " values"]) -> Any:
    """Tells the automaton in `tree` one step's values, so that no wrapper need pass them on."""

    def given(node: Any) -> Any:
        if not _is_automaton(node):
            return node
        return eqx.tree_at(lambda own: own.allowed, node, allowed, is_leaf=lambda x: x is None)

    return jax.tree.map(given, tree, is_leaf=_is_automaton)
