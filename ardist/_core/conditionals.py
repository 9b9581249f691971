"""Turns a distribution that `vmap` has stacked into one that has the right batch shape."""

from __future__ import annotations

import copy
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint

from .._data.containers import Data, as_array
from .._util.arrays import Shape
from .._util.compat import set_batch_shape
from .._util.explained import ExplainedDistribution
from .batch import Ranked, broadcast_map, keys_for


def unstack(stacked: Distribution, shape: Shape, support: Constraint) -> Distribution:
    """Returns `stacked` as a distribution whose batch shape starts with `shape`.

    `vmap` has put the axes `shape` in front of each array of `stacked`, but has left its
    `batch_shape` unchanged. A distribution that holds only arrays keeps its class. Any other is
    wrapped in `Stacked`, which is given `support`.
    """
    fields, _ = stacked.tree_flatten()
    if not all(field is None or isinstance(field, jax.Array) for field in fields):
        return Stacked(stacked, shape, support)
    batched = copy.copy(stacked)
    set_batch_shape(batched, shape + stacked.batch_shape)
    return batched


class Stacked(ExplainedDistribution):
    """A batch of composite distributions, whose methods are mapped over the members.

    The stacked arrays of a composite distribution would not broadcast correctly by themselves. Any
    attribute that this class lacks, such as a mixture's `component_distribution`, is read from
    each member and stacked.
    """

    pytree_data_fields = ("members", "_support")

    def __init__(self, members: Distribution, shape: Shape, support: Constraint | None) -> None:
        self.members = members
        self._support = support
        super().__init__(shape + members.batch_shape, members.event_shape)

    @property
    def _stack_rank(self) -> int:
        """The number of axes along which the members are stacked."""
        return len(self.batch_shape) - len(self.members.batch_shape)

    def _map(self, fn: Callable[..., PyTree], *args: Ranked) -> PyTree:
        """Computes `fn(member, *args)` for each member, and stacks the results."""
        leaves, treedef = jax.tree.flatten(self.members)
        ranked_leaves = [(leaf, np.ndim(leaf) - self._stack_rank) for leaf in leaves]

        def apply_to_member(*arrays: Array) -> PyTree:
            member = jax.tree.unflatten(treedef, arrays[: len(leaves)])
            return fn(member, *arrays[len(leaves) :])

        stack_shape = self.batch_shape[: self._stack_rank]
        return broadcast_map(apply_to_member, ranked_leaves + list(args), stack_shape)

    def _evaluate(self, method: str, value: Data) -> Array:
        """Calls the named method of each member on that member's part of `value`."""
        rank = len(self.members.shape())
        return self._map(lambda d, x: getattr(d, method)(x), (as_array("value", value), rank))

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        shape = tuple(sample_shape) + self.batch_shape[: self._stack_rank]
        return self._map(lambda d, key: d.sample(key), keys_for(key, shape))

    def log_prob(self, value: Data, intermediates: None = None) -> Array:
        return self._evaluate("log_prob", value)

    def cdf(self, value: Data) -> Array:
        return self._evaluate("cdf", value)

    def icdf(self, q: Data) -> Array:
        return self._evaluate("icdf", q)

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

    def __getattr__(self, name: str) -> PyTree:
        if name.startswith("_") or name == "members":
            raise AttributeError(name)
        attribute = self._map(lambda d: getattr(d, name))
        if isinstance(attribute, Distribution):
            return Stacked(attribute, self.batch_shape[: self._stack_rank], attribute.support)
        return attribute
