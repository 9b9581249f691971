"""Defines the support of a table's column, and the unconstrained form of a real column."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid, softplus
from jaxtyping import Array
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import Transform

from .columns import CLASS, INTEGER, NONNEGATIVE, POSITIVE, REAL, Scale
from .supports import OneOf, ZeroOrPositive, integers

_UNBOUNDED = 2.0**30  # An integer column's bound of this size or more stands for no bound.
_ANY_INTEGER = -1  # An extra kind, for an integer column with no bound on either side.


class RealsOfColumn(constraints.Constraint):
    """The finite numbers within a column's bounds. On a log scale they must also be positive."""

    def __init__(self, scale: Scale) -> None:
        self.scale = scale

    def __call__(self, x: Array) -> Array:
        scale = self.scale
        return jnp.isfinite(x) & (x >= scale.low) & (x <= scale.high) & (~scale.is_log | (x > 0))

    def feasible_like(self, prototype: Array) -> Array:
        return self.scale.value(jnp.zeros(jnp.shape(prototype)))

    def __repr__(self) -> str:
        return "the reals within the column's bounds"

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.scale,), (("scale",), {})


class _FromStandard(Transform):
    """Maps an unconstrained `u` to a value `x` of a real column.

    A standard normal `u` gives roughly the column's distribution, whatever its units, so NUTS
    starts among typical values. Near a bound the map bends, as a softplus does.
    """

    def __init__(self, scale: Scale) -> None:
        self.scale = scale

    @property
    def codomain(self) -> constraints.Constraint:
        return RealsOfColumn(self.scale)

    def _bounded(self, u: Array) -> Array:
        """Maps `u` to a standardised value `z` within the column's bounds."""
        low, high = self.scale.standard_bounds
        return u + softplus(low - u) - softplus(u - high)

    def __call__(self, u: Array) -> Array:
        return self.scale.value(self._bounded(u))

    def _inverse(self, x: Array) -> Array:
        low, high = self.scale.standard_bounds
        z = self.scale.standard(x)
        # A value exactly at a bound would have an infinite `u`, so it is moved just inside.
        eps = jnp.finfo(z.dtype).eps
        above_low, below_high = jnp.maximum(z - low, eps), jnp.maximum(high - z, eps)
        return z + jnp.log(-jnp.expm1(-above_low)) - jnp.log(-jnp.expm1(-below_high))

    def log_abs_det_jacobian(self, u: Array, x: Array, intermediates: None = None) -> Array:
        low, high = self.scale.standard_bounds
        log_dz_du = log_sigmoid(u - low) + log_sigmoid(high - u) + jnp.log(-jnp.expm1(low - high))
        return log_dz_du - self.scale.log_derivative(self._bounded(u))

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.scale,), (("scale",), {})


biject_to.register(RealsOfColumn, lambda support: _FromStandard(support.scale))


def support_of_column(scale: Scale, kinds: frozenset[int]) -> OneOf:
    """Returns the support of the column, or the batch of columns, that `scale` describes.

    A column's kind may be traced. So the result has a member for each kind that the table may
    need, given the `kinds` of all its columns, and an index that picks among the members.
    """
    members = {}
    if kinds & {CLASS, INTEGER}:
        members[CLASS] = constraints.integer_interval(scale.low, scale.high)
    if INTEGER in kinds:
        members |= {INTEGER: constraints.integer_greater_than(scale.low), _ANY_INTEGER: integers}
    if kinds & {REAL, POSITIVE}:
        members[REAL] = RealsOfColumn(scale)
    if NONNEGATIVE in kinds:
        members[NONNEGATIVE] = ZeroOrPositive(scale.high)
    # An integer column with an upper bound has the same support as a column of classes.
    kind_if_unbounded_above = jnp.where(scale.low > -_UNBOUNDED, INTEGER, _ANY_INTEGER)
    kind_if_integer = jnp.where(scale.high < _UNBOUNDED, CLASS, kind_if_unbounded_above)
    member_kind = jnp.select(
        [scale.kind == INTEGER, scale.kind == POSITIVE], [kind_if_integer, REAL], scale.kind
    )
    member_index = (member_kind[..., None] == np.array(list(members))).argmax(-1)
    return OneOf(member_index, list(members.values()))
