"""The constraints that NumPyro lacks."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import Transform

from .elementwise import Image


class _Integers(constraints.ParameterFreeConstraint):
    is_discrete = True

    def __call__(self, x: Array) -> Array:
        return x % 1 == 0

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.zeros_like(prototype)


integers = _Integers()


class _ZeroOrPositive(constraints.ParameterFreeConstraint):
    """0 has a mass, and the rest a density. So it has no unconstrained form."""

    def __call__(self, x: Array) -> Array:
        return (x >= 0) & (x < float("inf"))

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.ones_like(prototype)


zero_or_positive = _ZeroOrPositive()


def has_mass_at_zero(support: constraints.Constraint) -> bool:
    return isinstance(support, _ZeroOrPositive)


def has_any_mass(support: constraints.Constraint) -> bool:
    return support.is_discrete or has_mass_at_zero(support)


def finite_range(support: constraints.Constraint) -> tuple[Any, Any] | None:
    """The lowest and highest value of a finite support."""
    support = getattr(support, "base_constraint", support)
    if isinstance(support, type(constraints.boolean)):
        return 0, 1
    if isinstance(support, constraints.integer_interval):
        return support.lower_bound, support.upper_bound
    return None


def select(index: Array, choices: Sequence[Any]) -> Array:
    """`choices[index]`, elementwise and with broadcasting."""
    return jnp.select([index == i for i in range(len(choices))], choices, choices[0])


class OneOf(constraints.Constraint):
    """`members[index]`, for columns of different kinds."""

    def __init__(self, index: Array, members: list[constraints.Constraint]) -> None:
        self.index, self.members = index, members

    @property
    def is_discrete(self) -> bool:
        return all(member.is_discrete for member in self.members)

    def __call__(self, x: Array) -> Array:
        return of_member(self, lambda member: member(x))

    def feasible_like(self, prototype: Array) -> Array:
        return of_member(self, lambda member: member.feasible_like(prototype))

    def __repr__(self) -> str:
        return f"by position, one of {self.members}"

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.index, self.members), (("index", "members"), {})


def of_member(support: constraints.Constraint, fn: Callable[[Any], Any]) -> Any:
    """`fn(support)`, where `fn` knows only of plain constraints."""
    if isinstance(support, OneOf):
        return select(support.index, [fn(member) for member in support.members])
    return fn(support)


def has_mass(support: constraints.Constraint, value: Any) -> Any:
    """Whether `value` has a mass, as an integer does, and not a density."""

    def of_plain(own: constraints.Constraint) -> Any:
        return value == 0 if has_mass_at_zero(own) else own.is_discrete

    return of_member(support.base if isinstance(support, Image) else support, of_plain)


class PaddedSupport(constraints.independent):  # type: ignore[valid-type, misc]
    """The support of a whole event, in which anything may fill the entries that do not exist."""

    def __init__(self, step: constraints.Constraint, exists: Bool[Array, "..."], ndim: int):
        super().__init__(step, ndim)
        self.exists = exists

    def __call__(self, x: Array) -> Array:
        return super().__call__(jnp.where(self.exists, x, self.feasible_like(x)))

    def __repr__(self) -> str:
        return f"{self.base_constraint} at each step that is no padding and no gap"

    def tree_flatten(self) -> tuple[tuple, tuple]:
        aux = {"reinterpreted_batch_ndims": self.reinterpreted_batch_ndims}
        return (self.base_constraint, self.exists), (("base_constraint", "exists"), aux)


@biject_to.register(PaddedSupport)
def _unconstrain(support: PaddedSupport) -> Transform:
    raise ValueError(
        "A latent series has `lengths` or `observed`, so the rest of it would have a flat, "
        "improper density. Leave them out: that does not change the distribution of the other "
        "steps."
    )
