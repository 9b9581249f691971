"""The head in which `constrained` wraps another."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
from jax.nn import log_softmax
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree
from numpyro.distributions import Distribution

from .._util.automata import Automaton
from ._adapter import as_head
from ._finite import Classes, logits_of
from ._interface import AbstractHead, Head, Position, Tempering, Traits
from ._logits import temper_logits


class AllowedClasses(Classes):
    """Its logits are the log masses before the cut. If none is left, a draw fails."""

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        return jnp.where(self.logits.max(-1) == -jnp.inf, -jnp.inf, super().log_prob(value))


class Constrained(AbstractHead):
    """The head whose conditionals are those of `head`, cut to the values that are allowed."""

    head: Head
    automaton: Automaton

    @property
    def traits(self) -> Traits:
        return replace(as_head(self.head).traits, reads_position=True, tempers=True)

    @property
    def num_params(self) -> int | None:
        return as_head(self.head).num_params

    def __call__(self, outputs: PyTree, position: Position | None = None) -> Distribution:
        return self.distribution(outputs, position)  # The inner head reads and checks them.

    def distribution(self, outputs: PyTree, position: Position | None) -> Distribution:
        logits = log_softmax(logits_of("`constrained`", as_head(self.head)(outputs, position)))
        if len(logits) != (size := self.automaton.transitions.shape[1]):
            raise ValueError(
                f"`transitions` needs a column for each of the head's {len(logits)} values, but "
                f"has {size}."
            )
        allowed = True if self.automaton.allowed is None else self.automaton.allowed
        return AllowedClasses(jnp.where(allowed, logits, -jnp.inf))

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        return AllowedClasses(temper_logits(distribution.logits, settings))
