"""The head in which `AutoregressiveDistribution.constrained` wraps the model's head."""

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
    """A categorical distribution over the values that an automaton allows.

    The logit of an allowed value is its log probability before the constraint, and that of any
    other is -inf. If no allowed value has any mass, `log_prob` is -inf and a draw fails.
    """

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        return jnp.where(self.logits.max(-1) == -jnp.inf, -jnp.inf, super().log_prob(value))


class Constrained(AbstractHead):
    """A head whose conditionals are those of `head`, cut to the values that `automaton` allows."""

    head: Head
    automaton: Automaton

    @property
    def traits(self) -> Traits:
        return replace(as_head(self.head).traits, reads_position=True, tempers=True)

    @property
    def num_params(self) -> int | None:
        return as_head(self.head).num_params

    def __call__(self, outputs: PyTree, position: Position | None = None) -> Distribution:
        return self.distribution(outputs, position)  # The inner head checks the outputs.

    def distribution(self, outputs: PyTree, position: Position | None) -> Distribution:
        unconstrained = as_head(self.head)(outputs, position)
        log_probs = log_softmax(logits_of("`constrained`", unconstrained))
        num_columns = self.automaton.transitions.shape[1]
        if len(log_probs) != num_columns:
            raise ValueError(
                f"`transitions` needs a column for each of the head's {len(log_probs)} values, but "
                f"has {num_columns}."
            )
        is_allowed = True if self.automaton.allowed is None else self.automaton.allowed
        return AllowedClasses(jnp.where(is_allowed, log_probs, -jnp.inf))

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        return AllowedClasses(temper_logits(distribution.logits, settings))
