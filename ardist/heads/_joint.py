"""The `Joint` head, which makes one vector step from a separate head for each entry."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import TypeVar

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

_Result = TypeVar("_Result")


class Entries(Tails, ExplainedDistribution):
    """Scalar distributions of any families, side by side along a batch axis."""

    pytree_data_fields = ("members",)

    def __init__(self, members: list[Distribution]) -> None:
        self.members = members
        super().__init__((len(members),), validate_args=False)

    def _map_members(self, fn: Callable[..., _Result], *vectors: ArrayLike) -> list[_Result]:
        """Calls `fn` with each member, and with that member's entry of each of the `vectors`."""
        size = len(self.members)
        arrays = [jnp.broadcast_to(x, (*jnp.shape(x)[:-1], size)) for x in vectors]
        return [fn(member, *(x[..., i] for x in arrays)) for i, member in enumerate(self.members)]

    def _stacked(self, fn: Callable[..., Array], *vectors: ArrayLike) -> Array:
        """Stacks the results of `_map_members` along a last axis."""
        return jnp.stack(jnp.broadcast_arrays(*self._map_members(fn, *vectors)), -1)

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        return ByEntry([member.support for member in self.members])

    @property
    def has_rsample(self) -> bool:
        return all(member.has_rsample and not member.support.is_discrete for member in self.members)

    @property
    def mean(self) -> Array:
        return self._stacked(lambda member: member.mean)

    @property
    def variance(self) -> Array:
        return self._stacked(lambda member: member.variance)

    def entropy(self) -> Array:
        return self._stacked(lambda member: member.entropy())

    def icdf(self, q: ArrayLike) -> Array:
        """Returns the quantile of each entry, or NaN for an entry that is discrete."""

        def member_icdf(member: Distribution, q: Array) -> Array:
            return jnp.nan * q if member.support.is_discrete else member.icdf(q)

        return self._stacked(member_icdf, jnp.asarray(q))

    def log_tails(self, value: Array) -> LogTails:
        return stacked(self._map_members(log_tails, value))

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
    """The entries of a step as one event. Their separate distributions are in `base_dist`."""

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries, 1, validate_args=False)

    def cdf(self, value: ArrayLike) -> Array:
        return self.base_dist.cdf(value).prod(-1)

    def icdf(self, q: ArrayLike) -> Array:
        raise NotImplementedError(
            "A vector has no quantile. For the quantiles of its entries, use `base_dist.icdf`."
        )


def _is_a_head(candidate: object) -> bool:
    """Returns True for any callable, except a head's class that was not instantiated.

    A class of distributions does count, since it is a function of the outputs.
    """
    is_head_class = isinstance(candidate, type) and issubclass(candidate, AbstractHead)
    return callable(candidate) and not is_head_class


class Joint(AbstractHead):
    """A vector step whose entries each have a separate head, and are independent given the past.

    It suits steps with entries of several kinds, such as a choice and its response time, or the
    wait for an event and the event's mark. The values are floats unless every head is discrete.

    The network may give its outputs in either of two forms:

    - A tuple with one item for each head.
    - One array. Each head in turn reads its `num_params` outputs, and a plain function reads one.

    A temperature is applied by each head, so all of them must support it. `top_k`, `top_p` and
    `min_p` are not supported.

    Args:
        *heads: One head of scalar values for each entry of a step.

    Examples:
        The first output is the normal's loc, and the second is the Bernoulli's logit:

        >>> from ardist import heads
        >>> head = heads.Joint(heads.Gaussian(1.0), heads.Bernoulli())
        >>> step = head(jnp.array([3.0, 0.0]))
        >>> step.event_shape
        (2,)
        >>> print(step.mean)
        [3.  0.5]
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
        """The heads' total, or None if one is a plain function, which does not declare a number."""
        total = 0
        for head in self.heads:
            count = as_head(head).num_params
            if count is None:
                return None
            total += count
        return total

    def inner_moments(self, moments: Moments, attempt: int) -> dict[str, Moments]:
        return {
            f"heads[{i}]": Moments(*(moment[..., i, None] for moment in moments))
            for i in range(len(self.heads))
        }

    def __call__(self, outputs: PyTree, position: Position | None = None) -> Distribution:
        return self.distribution(outputs, position)  # Each head checks its share of the outputs.

    def _split(self, outputs: PyTree) -> list[PyTree]:
        """Returns the outputs of each head."""
        if isinstance(outputs, tuple | list) and len(outputs) == len(self.heads):
            return list(outputs)
        if isinstance(outputs, dict):
            raise TypeError(
                "Joint reads its outputs in order, from an array or a tuple, but the network "
                f"gives a dict with the keys {list(outputs)}."
            )
        counts = [as_head(head).num_params or 1 for head in self.heads]
        row = jnp.hstack(jax.tree.leaves(outputs))
        if row.shape != (sum(counts),):
            raise ValueError(
                f"Joint needs {' + '.join(map(str, counts))} outputs per step, or a tuple with an "
                f"item for each head, but the network gives {row.shape}."
            )
        return jnp.split(row, list(accumulate(counts))[:-1])

    def distribution(self, outputs: PyTree, position: Position | None) -> Distribution:
        members = []
        for head, head_outputs in zip(self.heads, self._split(outputs)):
            member = as_head(head)(squeeze_single_output(head_outputs), position)
            if member.shape():
                raise ValueError(
                    f"Joint needs heads of scalars, but {name_of(head)} gives the shape "
                    f"{member.shape()}."
                )
            members.append(member)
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
            # At temperature 0 every entry is a point mass, so the key does not matter.
            return Greedy(entries.sample(jax.random.key(0)), distribution)
        return JointStep(entries)
