"""A deterministic finite automaton, which constrains the sequences that a distribution draws."""

from __future__ import annotations

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from . import loops
from .arrays import is_concrete


class Automaton(eqx.Module):
    """A deterministic finite automaton that reads one integer value at each step.

    It starts in state 0. The state -1 is the dead state, from which nothing is accepted.

    Attributes:
        transitions: The next state, for each state and each value.
        accepting: Whether a sequence may end in each state.
        successors: The distinct next states of each state, padded with zeros. A search through
            these costs far less than a search through a large vocabulary.
        counts: How many values lead to each of the `successors`. It is 0 in the padding.
        allowed: The values that are allowed at the current step. It is None until `with_allowed`
            sets it.
    """

    transitions: Int[Array, "states values"]
    accepting: Bool[Array, " states"]
    successors: Int[Array, "states successors"]
    counts: Int[Array, "states successors"]
    allowed: Bool[Array, " values"] | None

    def __init__(self, transitions: object, accepting: object = None) -> None:
        if not is_concrete(transitions, accepting):
            raise TypeError("`transitions` and `accepting` must be concrete, but are traced.")
        table = np.asarray(transitions)
        if table.ndim != 2 or not table.size or table.dtype.kind not in "iu":
            raise TypeError(
                f"`transitions` must hold integers in the shape (states, values), but is "
                f"{table.dtype} of shape {table.shape}."
            )
        invalid_states = table[(table < -1) | (table >= len(table))]
        if invalid_states.size:
            raise ValueError(
                f"`transitions` must hold states from 0 to {len(table) - 1}, or -1, but holds "
                f"{invalid_states[0]}."
            )
        is_accepting = np.ones(len(table), bool) if accepting is None else np.asarray(accepting)
        if is_accepting.dtype != bool or is_accepting.shape != (len(table),):
            raise TypeError(
                f"`accepting` must be one boolean for each of the {len(table)} states, but got "
                f"{accepting!r:.60}. For a list of states, use `np.isin(range({len(table)}), "
                "states)`."
            )
        table = table.astype(np.int32)
        arrays = table, is_accepting, *_successors_and_counts(table)
        with jax.ensure_compile_time_eval():
            self.transitions, self.accepting, self.successors, self.counts = jax.device_put(arrays)
        self.allowed = None

    def step(self, state: Array, value: Array) -> Int[Array, ""]:
        """Returns the state after reading `value` in `state`."""
        return jnp.where(state < 0, -1, self.transitions[state, value.astype(int)])

    def live_states(
        self, steps: int, stops: tuple[int, ...]
    ) -> Bool[Array, "steps+1 1+stops states+1"]:
        """Finds the states from which the automaton can still accept, for each remaining length.

        Args:
            steps: The largest number of remaining values.
            stops: The stop tokens. After a stop token, a sequence can only repeat that token.

        Returns:
            A mask whose entry `[r, s, q]` says whether state `q` can accept after exactly `r` more
            values. At `s = 0` the sequence has not stopped. At a higher `s` it has, so the values
            must all be `stops[s - 1]`. The last axis ends with an entry for the dead state, -1.
        """
        state_after_stop = self.transitions[:, np.array(stops, int)].T
        # This marks the successors to which some value other than a stop token leads.
        has_other_value = self.counts > (self.successors == state_after_stop[..., None]).sum(0)

        def add_step(is_live: Array, _: None) -> tuple[Array, Array]:
            is_live_by_stop = is_live[np.arange(1, 1 + len(stops))[:, None], state_after_stop]
            is_live_by_other = (is_live[0, self.successors] & has_other_value).any(1)
            is_live_by_any = is_live_by_other | is_live_by_stop.any(0)
            return with_dead_state(jnp.vstack([is_live_by_any, is_live_by_stop])), is_live

        def with_dead_state(is_live: Array) -> Array:
            return jnp.pad(is_live, [(0, 0), (0, 1)])

        is_live_at_end = with_dead_state(jnp.stack([self.accepting] * (1 + len(stops))))
        return loops.scan(add_step, is_live_at_end, length=steps + 1)[1]


def _successors_and_counts(
    table: Int[np.ndarray, "states values"],
) -> Int[np.ndarray, "2 states successors"]:
    """Returns the distinct entries of each row and how often each occurs, padded with zeros."""
    tallies = [np.stack(np.unique(row, return_counts=True)) for row in table]
    width = max(tally.shape[1] for tally in tallies)
    padded_tallies = [np.pad(tally, [(0, 0), (0, width - tally.shape[1])]) for tally in tallies]
    return np.stack(padded_tallies, 1).astype(np.int32)


def _is_automaton(node: object) -> bool:
    return isinstance(node, Automaton)


def automaton_in(tree: PyTree) -> Automaton | None:
    """Returns the first automaton in `tree`, or None if there is none."""
    return next(filter(_is_automaton, jax.tree.leaves(tree, _is_automaton)), None)


def with_allowed(tree: PyTree, allowed: Bool[Array, " values"]) -> PyTree:
    """Returns `tree` with one step's `allowed` values stored in its automaton.

    The head that holds the automaton may be inside other heads. This way they need not pass the
    mask on.
    """

    def set_allowed(node: object) -> object:
        if not _is_automaton(node):
            return node
        return eqx.tree_at(
            lambda automaton: automaton.allowed, node, allowed, is_leaf=lambda x: x is None
        )

    return jax.tree.map(set_allowed, tree, is_leaf=_is_automaton)
