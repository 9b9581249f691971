"""A vector step whose entries each have a head of their own."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpyro.distributions import Distribution, constraints

from .._tails.families import log_tails
from .._tails.log_space import LogTails, stacked
from .._tails.quantiles import Tails
from .._util.arrays import Shape
from .._util.explained import ExplainedDistribution
from .._util.moments import Moments
from .._util.parameters import Scalar
from .._util.supports import ByEntry
from ._adapter import as_head
from ._interface import (
    AbstractHead,
    Greedy,
    Head,
    Position,
    Tempering,
    Traits,
    name_of,
    squeeze_single_output,
)
from ._per_position import member_log_prob
from ._tempering import require_temper


class Entries(Tails, ExplainedDistribution):
    """Scalar distributions of any families, side by side along a batch axis."""

    pytree_data_fields = ("members",)

    def __init__(self, members: list[Distribution]) -> None:
        self.members = members
        super().__init__((len(members),), validate_args=False)

    def _each(self, fn: Callable[..., Any], *values: ArrayLike) -> list[Any]:
        """`fn(member, *its_entries)` for each member."""
        arrays = [jnp.broadcast_to(x, (*jnp.shape(x)[:-1], len(self.members))) for x in values]
        return [fn(own, *(x[..., i] for x in arrays)) for i, own in enumerate(self.members)]

    def _stacked(self, fn: Callable[..., Any], *values: ArrayLike) -> Array:
        return jnp.stack(jnp.broadcast_arrays(*self._each(fn, *values)), -1)

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        return ByEntry([member.support for member in self.members])

    @property
    def has_rsample(self) -> bool:
        return all(own.has_rsample and not own.support.is_discrete for own in self.members)

    @property
    def mean(self) -> Array:
        return self._stacked(lambda member: member.mean)

    @property
    def variance(self) -> Array:
        return self._stacked(lambda member: member.variance)

    def entropy(self) -> Array:
        return self._stacked(lambda member: member.entropy())

    def icdf(self, q: ArrayLike) -> Array:
        """NaN for a discrete entry."""
        return self._stacked(
            lambda own, q: jnp.nan * q if own.support.is_discrete else own.icdf(q), jnp.asarray(q)
        )

    def log_tails(self, value: Array) -> LogTails:
        return stacked(self._each(log_tails, value))

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        keys = iter(jax.random.split(key, len(self.members)))

        def draw(member: Distribution) -> Array:
            try:
                return member.sample(next(keys), sample_shape)
            except NotImplementedError as error:
                raise NotImplementedError(
                    f"This call needs draws, but {name_of(member)} has no `sample` method."
                ) from error

        return self._stacked(draw)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        return self._stacked(member_log_prob, value)


class JointStep(dist.Independent):
    """The entries as one event. Each one's own distribution is in `base_dist`."""

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries, 1, validate_args=False)

    def cdf(self, value: ArrayLike) -> Array:
        return self.base_dist.cdf(value).prod(-1)

    def icdf(self, q: ArrayLike) -> Array:
        raise NotImplementedError(
            "A vector has no quantile. For its entries', use `base_dist.icdf`."
        )


def _is_a_head(given: Any) -> bool:
    """A class of distributions is a function of the outputs, but a class of heads is not."""
    return callable(given) and not (isinstance(given, type) and issubclass(given, AbstractHead))


class Joint(AbstractHead):
    """A vector step whose entries have these heads, and are independent given the past.

    It suits an event's wait and mark, or a choice and its response time. Values are floats unless
    every head is discrete.

    Outputs: a tuple with an item for each head. Or all in a row, of which each head reads its
    `num_params` in turn, and a plain function one.

    Args:
        *heads: One head of scalar values for each entry.
    """

    heads: tuple[Head, ...]

    traits = Traits(tempers=True, reads_position=True)

    def __init__(self, *heads: Head) -> None:
        if not heads or not all(map(_is_a_head, heads)):
            raise TypeError(
                "`Joint` takes one head for each entry, as in `Joint(Gamma(), Bernoulli())`, but "
                f"got {heads!r:.80}."
            )
        self.heads = heads

    @property
    def num_params(self) -> int | None:
        """None if a head is a plain function, which does not say how many it reads."""
        counts: list[Any] = [as_head(head).num_params for head in self.heads]
        return None if None in counts else sum(counts)

    def inner_moments(self, moments: Moments, attempt: int) -> dict[str, Moments]:
        return {
            f"heads[{i}]": Moments(*(moment[..., i, None] for moment in moments))
            for i in range(len(self.heads))
        }

    def __call__(self, outputs: PyTree, position: Position | None = None) -> Distribution:
        return self.distribution(outputs, position)  # Each head reads and checks its own.

    def _split(self, outputs: PyTree) -> list[PyTree]:
        if isinstance(outputs, tuple | list) and len(outputs) == len(self.heads):
            return list(outputs)
        if isinstance(outputs, dict):
            raise TypeError(
                "Joint reads its outputs in order, from an array or a tuple, but the network "
                f"gives a dict with the keys {list(outputs)}."
            )
        counts = [as_head(head).num_params or 1 for head in self.heads]
        if (row := jnp.hstack(jax.tree.leaves(outputs))).shape != (sum(counts),):
            raise ValueError(
                f"Joint needs {' + '.join(map(str, counts))} outputs per step, or a tuple with an "
                f"item for each head, but the network gives {row.shape}."
            )
        return jnp.split(row, list(accumulate(counts))[:-1])

    def distribution(self, outputs: PyTree, position: Position | None) -> Distribution:
        members = []
        for head, own in zip(self.heads, self._split(outputs)):
            members.append(as_head(head)(squeeze_single_output(own), position))
            if shape := members[-1].shape():
                raise ValueError(
                    f"Joint needs heads of scalars, but {name_of(head)} gives the shape {shape}."
                )
        return JointStep(Entries(members))

    def check_temperature(self, temperature: Scalar) -> None:
        for head in self.heads:
            require_temper(head)
            as_head(head).check_temperature(temperature)

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        settings.refuse_truncation_of_entries()
        pairs = zip(self.heads, distribution.base_dist.members)
        entries = Entries([as_head(head).temper(member, settings) for head, member in pairs])
        if any(isinstance(member, Greedy) for member in entries.members):
            return Greedy(entries.sample(jax.random.key(0)), distribution)
        return JointStep(entries)
