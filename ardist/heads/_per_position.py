"""A head for each column of a table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpyro.distributions import Distribution, constraints

from .._tails.families import log_tails
from .._tails.log_space import LogTails
from .._tails.quantiles import Tails
from .._util.arrays import Shape, as_floats
from .._util.explained import ExplainedDistribution
from .._util.parameters import Scalar
from .._util.supports import OneOf, finite_range, select
from ._adapter import as_head
from ._interface import AbstractHead, Greedy, Head, Position, Tempering, Traits
from ._tempering import require_temper


def member_log_prob(member: Distribution, value: Array, is_own: Array | bool = True) -> Array:
    """-inf for a value outside its support or meant for another, with no NaN in the gradient."""
    fits = is_own & member.support(value)
    value = jnp.where(fits, value, member.support.feasible_like(value))
    value = value.astype(int) if member.support.is_discrete else as_floats(value)
    return jnp.where(fits, member.log_prob(value), -jnp.inf)


class Column(Tails, ExplainedDistribution):
    """`members[index]`, where the index is traced."""

    pytree_data_fields = ("index", "members")

    def __init__(self, index: Array, members: list[Distribution]) -> None:
        self.index, self.members = index, members
        super().__init__(validate_args=False)

    def _own(self, fn: Callable[[Any], Any]) -> Array:
        return select(self.index, [fn(member) for member in self.members])

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        supports = [member.support for member in self.members]
        if all(support is supports[0] for support in supports):
            return supports[0]
        ranges = [bounds for support in supports if (bounds := finite_range(support))]
        if len(ranges) == len(supports):
            return constraints.integer_interval(*(select(self.index, b) for b in zip(*ranges)))
        return OneOf(self.index, supports)

    @property
    def has_rsample(self) -> bool:
        return all(m.has_rsample and not m.support.is_discrete for m in self.members)

    @property
    def mean(self) -> Array:
        return self._own(lambda member: member.mean)

    @property
    def variance(self) -> Array:
        return self._own(lambda member: member.variance)

    def log_tails(self, value: Array) -> LogTails:
        below, above = zip(*(log_tails(member, value) for member in self.members))
        return LogTails(select(self.index, below), select(self.index, above))

    def icdf(self, q: ArrayLike) -> Array:
        """NaN in a discrete column."""
        return self._own(lambda member: jnp.nan if member.support.is_discrete else member.icdf(q))

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        return self._own(lambda member: member.sample(key, sample_shape))

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        value, members = jnp.asarray(value), enumerate(self.members)
        return select(
            self.index, [member_log_prob(own, value, self.index == i) for i, own in members]
        )


class PerPosition(AbstractHead):
    """One head for each stored position, for rows that mix real, count and categorical columns.

    Outputs: as many as the widest head reads. Each head reads the first `num_params` of them,
    and a plain function the first one. Values are floats unless every head is discrete.

    Args:
        heads: One head of scalar values per position.
    """

    heads: tuple[Head, ...]

    def __init__(self, heads: Sequence[Head]) -> None:
        if not (isinstance(heads, Sequence) and heads and all(map(callable, heads))):
            raise TypeError(
                f"`heads` must be a list of heads, one per position: got {heads!r:.80}."
            )
        self.heads = tuple(heads)

    @property
    def num_params(self) -> int:
        return max(as_head(head).num_params or 1 for head in self.heads)

    @property
    def num_positions(self) -> int:
        return len(self.heads)

    @property
    def traits(self) -> Traits:
        return Traits(tempers=True, reads_position=True, num_positions=self.num_positions)

    def _distinct(self) -> tuple[list[Head], list[int]]:
        """The distinct heads, and each position's index into them. All run at every position."""
        keys = [
            head if all(map(callable, jax.tree.leaves(head))) else i
            for i, head in enumerate(self.heads)
        ]
        distinct = dict(zip(keys, self.heads))
        ranks = {key: rank for rank, key in enumerate(distinct)}
        return list(distinct.values()), [ranks[key] for key in keys]

    def __call__(self, outputs: PyTree, position: Position | None = None) -> Distribution:
        return self.distribution(jnp.hstack(jax.tree.leaves(outputs)), position)

    def distribution(self, outputs: Array, position: Position | None) -> Distribution:
        if position is None:
            raise TypeError("PerPosition needs the step's `position`, but got None.")
        if outputs.shape != (self.num_params,):
            raise ValueError(
                f"PerPosition needs {self.num_params} output(s) per step, as its widest head "
                f"does, but the network gives {outputs.shape}."
            )
        heads, by_position = self._distinct()
        index, members = jnp.array(by_position)[position], []
        for i, head in enumerate(map(as_head, heads)):
            own = jnp.where(index == i, outputs[: head.num_params or 1], 0)
            members.append(head(own[0] if len(own) == 1 else own, position))
            if members[-1].shape():
                raise ValueError(
                    f"PerPosition needs scalar heads, but one has {members[-1].shape()}."
                )
        return Column(index, members)

    def check_temperature(self, temperature: Scalar) -> None:
        for head in self._distinct()[0]:
            require_temper(head)
            as_head(head).check_temperature(temperature)

    def temper(self, distribution: Column, settings: Tempering) -> Distribution:
        heads = map(as_head, self._distinct()[0])
        members = [head.temper(old, settings) for head, old in zip(heads, distribution.members)]
        column = Column(distribution.index, members)
        if any(isinstance(member, Greedy) for member in members):
            return Greedy(column.sample(jax.random.key(0)), distribution)
        return column
