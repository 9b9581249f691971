"""Makes a proper batched distribution of one that `vmap` has stacked."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint

from .._data.containers import Data, as_array
from .._util.arrays import Shape
from .._util.compat import set_batch_shape
from .._util.explained import ExplainedDistribution
from .batch import Ranked, broadcast_map, keys_for


def unstack(stacked: Distribution, shape: Shape, support: Constraint) -> Distribution:
    """`stacked` has `shape` in front of each array, which its own batch shape lacks."""
    fields, _ = stacked.tree_flatten()
    if not all(field is None or isinstance(field, jax.Array) for field in fields):
        return Stacked(stacked, shape, support)
    batched = copy.copy(stacked)
    set_batch_shape(batched, shape + stacked.batch_shape)
    return batched


class Stacked(ExplainedDistribution):
    """A batch of composite distributions, whose arrays would not broadcast rightly on their own.

    Other attributes, such as a mixture's `component_distribution`, come from the members.
    """

    pytree_data_fields = ("members", "_support")

    def __init__(self, members: Distribution, shape: Shape, support: Constraint | None) -> None:
        self.members, self._support = members, support
        super().__init__(shape + members.batch_shape, members.event_shape)

    @property
    def _stack_rank(self) -> int:
        return len(self.batch_shape) - len(self.members.batch_shape)

    def _map(self, fn: Callable[..., Any], *args: Ranked) -> Any:
        leaves, treedef = jax.tree.flatten(self.members)
        own = [(leaf, np.ndim(leaf) - self._stack_rank) for leaf in leaves]

        def of_member(*arrays: Array) -> Any:
            return fn(jax.tree.unflatten(treedef, arrays[: len(own)]), *arrays[len(own) :])

        return broadcast_map(of_member, own + list(args), self.batch_shape[: self._stack_rank])

    def _at(self, method: str, value: Data) -> Array:
        rank = len(self.members.shape())
        return self._map(lambda d, x: getattr(d, method)(x), (as_array("value", value), rank))

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        shape = tuple(sample_shape) + self.batch_shape[: self._stack_rank]
        return self._map(lambda d, key: d.sample(key), keys_for(key, shape))

    def log_prob(self, value: Data, intermediates: None = None) -> Array:
        return self._at("log_prob", value)

    def cdf(self, value: Data) -> Array:
        return self._at("cdf", value)

    def icdf(self, q: Data) -> Array:
        return self._at("icdf", q)

    def entropy(self) -> Array:
        return self._map(lambda d: d.entropy())

    @property
    def mean(self) -> Array:
        return self._map(lambda d: d.mean)

    @property
    def variance(self) -> Array:
        return self._map(lambda d: d.variance)

    @property
    def has_rsample(self) -> bool:
        return self.members.has_rsample

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "members":
            raise AttributeError(name)
        found = self._map(lambda d: getattr(d, name))
        if isinstance(found, Distribution):
            return Stacked(found, self.batch_shape[: self._stack_rank], found.support)
        return found
