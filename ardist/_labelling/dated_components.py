"""Defines the result of `smooth`: a dict of distributions that knows the times of their rows."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

import jax
from numpyro.distributions import Distribution

from .._data.timelines import Timeline

# The static part of the pytree: the components' names, and the timeline.
_Static = tuple[tuple[str, ...], Timeline | None]


@jax.tree_util.register_pytree_node_class
class DatedComponents(dict[str, Distribution]):
    """The distribution of each hidden component, by name.

    Attributes:
        timeline: The times of the components' rows, or None if they are unknown. If it has fewer
            times than there are rows, they belong to the last rows.
    """

    timeline: Timeline | None = None

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, Distribution]], timeline: Timeline | None) -> Self:
        components = cls(pairs)
        components.timeline = timeline
        return components

    def tree_flatten(self) -> tuple[list[Distribution], _Static]:
        return list(self.values()), (tuple(self), self.timeline)

    @classmethod
    def tree_unflatten(cls, static: _Static, distributions: list[Distribution]) -> Self:
        names, timeline = static
        return cls.of(zip(names, distributions), timeline)
