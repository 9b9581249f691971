"""The values that a table's columns can take, and the unconstrained form of the real ones."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid, softplus
from jaxtyping import Array
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import Transform

from .columns import CLASS, INTEGER, NONNEGATIVE, POSITIVE, REAL, Scale
from .supports import OneOf, ZeroOrPositive, integers

_UNBOUNDED = 2.0**30
_ANY_INTEGER = -1


class RealsOfColumn(constraints.Constraint):
    """The reals within a column's bounds."""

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
    """It takes a standard normal to about the column's own values, in whatever units they have.

    So NUTS starts among them. Near a bound it bends, as a softplus does.
    """

    def __init__(self, scale: Scale) -> None:
        self.scale = scale

    @property
    def codomain(self) -> constraints.Constraint:
        return RealsOfColumn(self.scale)

    def _standard(self, u: Array) -> Array:
        low, high = self.scale.standard_bounds
        return u + softplus(low - u) - softplus(u - high)

    def __call__(self, u: Array) -> Array:
        return self.scale.value(self._standard(u))

    def _inverse(self, x: Array) -> Array:
        (low, high), z = self.scale.standard_bounds, self.scale.standard(x)
        least = jnp.finfo(z.dtype).eps  # A value at a bound has no other form.
        above, below = jnp.maximum(z - low, least), jnp.maximum(high - z, least)
        return z + jnp.log(-jnp.expm1(-above)) - jnp.log(-jnp.expm1(-below))

    def log_abs_det_jacobian(self, u: Array, x: Array, intermediates: None = None) -> Array:
        low, high = self.scale.standard_bounds
        bend = log_sigmoid(u - low) + log_sigmoid(high - u) + jnp.log(-jnp.expm1(low - high))
        return bend - self.scale.log_derivative(self._standard(u))

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.scale,), (("scale",), {})


biject_to.register(RealsOfColumn, lambda support: _FromStandard(support.scale))


def support_of_column(scale: Scale, kinds: frozenset[int]) -> OneOf:
    """`kinds` are those of all the table's columns."""
    members = {}
    if kinds & {CLASS, INTEGER}:
        members[CLASS] = constraints.integer_interval(scale.low, scale.high)
    if INTEGER in kinds:
        members |= {INTEGER: constraints.integer_greater_than(scale.low), _ANY_INTEGER: integers}
    if kinds & {REAL, POSITIVE}:
        members[REAL] = RealsOfColumn(scale)
    if NONNEGATIVE in kinds:
        members[NONNEGATIVE] = ZeroOrPositive(scale.high)
    without_end = jnp.where(scale.low > -_UNBOUNDED, INTEGER, _ANY_INTEGER)
    of_integer = jnp.where(scale.high < _UNBOUNDED, CLASS, without_end)
    kind = jnp.select(
        [scale.kind == INTEGER, scale.kind == POSITIVE], [of_integer, REAL], scale.kind
    )
    return OneOf((kind[..., None] == np.array(list(members))).argmax(-1), [*members.values()])
