"""The `PerPosition` head, which has a separate head for each column of a table."""

from __future__ import annotations

from collections.abc import Callable, Sequence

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
from ._interface import (
    AbstractHead,
    Greedy,
    Head,
    Position,
    Tempering,
    Traits,
    squeeze_single_output,
)
from ._tempering import require_temper


def member_log_prob(member: Distribution, value: Array, is_selected: Array | bool = True) -> Array:
    """Scores `value` under one of several distributions whose supports and dtypes may differ.

    The result is -inf if the value is outside the member's support, or if `is_selected` is False.
    Such a value is replaced before it is scored, so that no NaN reaches the gradient.
    """
    is_valid = is_selected & member.support(value)
    value = jnp.where(is_valid, value, member.support.feasible_like(value))
    value = value.astype(int) if member.support.is_discrete else as_floats(value)
    return jnp.where(is_valid, member.log_prob(value), -jnp.inf)


class Column(Tails, ExplainedDistribution):
    """The distribution `members[index]`, where `index` is traced."""

    pytree_data_fields = ("index", "members")

    def __init__(self, index: Array, members: list[Distribution]) -> None:
        self.index, self.members = index, members
        super().__init__(validate_args=False)

    def _of_selected(self, fn: Callable[[Distribution], Array | float]) -> Array:
        """Returns `fn(members[index])`. Since the index is traced, `fn` runs on every member."""
        return select(self.index, [fn(member) for member in self.members])

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        supports = [member.support for member in self.members]
        if all(support is supports[0] for support in supports):
            return supports[0]
        ranges = [finite_range(support) for support in supports]
        if all(ranges):
            lows, highs = zip(*ranges)
            return constraints.integer_interval(select(self.index, lows), select(self.index, highs))
        return OneOf(self.index, supports)

    @property
    def has_rsample(self) -> bool:
        return all(member.has_rsample and not member.support.is_discrete for member in self.members)

    @property
    def mean(self) -> Array:
        return self._of_selected(lambda member: member.mean)

    @property
    def variance(self) -> Array:
        return self._of_selected(lambda member: member.variance)

    def log_tails(self, value: Array) -> LogTails:
        below, above = zip(*(log_tails(member, value) for member in self.members))
        return LogTails(select(self.index, below), select(self.index, above))

    def icdf(self, q: ArrayLike) -> Array:
        """Returns the quantile, or NaN in a column that is discrete."""
        return self._of_selected(
            lambda member: jnp.nan if member.support.is_discrete else member.icdf(q)
        )

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        return self._of_selected(lambda member: member.sample(key, sample_shape))

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        value = jnp.asarray(value)
        log_probs = [
            member_log_prob(member, value, self.index == i) for i, member in enumerate(self.members)
        ]
        return select(self.index, log_probs)


class PerPosition(AbstractHead):
    """A separate head for each position, for rows that mix real, count and categorical columns.

    The network gives as many outputs for each step as the widest head reads. Each head reads the
    first `num_params` of them, and a plain function reads only the first. The values are floats
    unless every head is discrete. A tempering setting works if all the heads support it.

    To build a model of a raw data frame, see `ardist.tabular`.

    Args:
        heads: One head of scalar values for each position. They are listed in the order in which
            the values are stored, whatever the order of generation is.

    Examples:
        >>> from ardist import heads, networks
        >>> head = heads.PerPosition([heads.Gaussian(), heads.Poisson(), heads.Categorical(4)])
        >>> head.num_params
        4
        >>> network = networks.MADE(3, head.num_params, width=8, depth=1, key=jax.random.key(0))
        >>> d = ardist.AutoregressiveDistribution(network, head, 3)
        >>> d.step_log_probs([0.5, 7, 2]).shape
        (3,)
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

    def _distinct_heads(self) -> tuple[list[Head], list[int]]:
        """Returns the distinct heads, and for each position the index of its head among them.

        The position is traced, so every distinct head runs at every position. Equal heads are
        merged to save that work, unless they hold numbers, which may be traced too.
        """
        keys: list[Head | int] = []
        for position, head in enumerate(self.heads):
            holds_only_functions = all(map(callable, jax.tree.leaves(head)))
            keys.append(head if holds_only_functions else position)
        head_by_key = dict(zip(keys, self.heads))
        index_by_key = {key: index for index, key in enumerate(head_by_key)}
        return list(head_by_key.values()), [index_by_key[key] for key in keys]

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
        heads, index_by_position = self._distinct_heads()
        index = jnp.array(index_by_position)[position]
        members = []
        for i, head in enumerate(map(as_head, heads)):
            # The other heads get zeros, since outputs that are not meant for them might overflow.
            head_outputs = jnp.where(index == i, outputs[: head.num_params or 1], 0)
            member = head(squeeze_single_output(head_outputs), position)
            if member.shape():
                raise ValueError(
                    f"PerPosition needs scalar heads, but one has the shape {member.shape()}."
                )
            members.append(member)
        return Column(index, members)

    def check_temperature(self, temperature: Scalar) -> None:
        heads, _ = self._distinct_heads()
        for head in heads:
            require_temper(head)
            as_head(head).check_temperature(temperature)

    def temper(self, distribution: Column, settings: Tempering) -> Distribution:
        heads, _ = self._distinct_heads()
        pairs = zip(heads, distribution.members)
        members = [as_head(head).temper(member, settings) for head, member in pairs]
        column = Column(distribution.index, members)
        if any(isinstance(member, Greedy) for member in members):
            # At temperature 0 every member is a point mass, so the key does not matter.
            return Greedy(column.sample(jax.random.key(0)), distribution)
        return column
