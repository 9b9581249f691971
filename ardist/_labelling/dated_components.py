"""What `smooth` returns: a dict of distributions that knows the times of their rows."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

import jax
from numpyro.distributions import Distribution

from .._data.timelines import Timeline


@jax.tree_util.register_pytree_node_class
class DatedComponents(dict[str, Distribution]):
    """`timeline` has the times of the last rows, or is None."""

    timeline: Timeline | None = None

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, Distribution]], timeline: Timeline | None) -> Self:
        components = cls(pairs)
        components.timeline = timeline
        return components

    def tree_flatten(self) -> tuple[list[Distribution], tuple]:
        return list(self.values()), (tuple(self), self.timeline)

    @classmethod
    def tree_unflatten(cls, static: tuple, values: list[Distribution]) -> Self:
        return cls.of(zip(static[0], values), static[1])
