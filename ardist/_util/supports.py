"""Defines the constraints that NumPyro lacks, and functions that inspect any support."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import Transform

from .elementwise import Image


class _Integers(constraints.ParameterFreeConstraint):
    """All the integers, of either sign."""

    is_discrete = True

    def __call__(self, x: Array) -> Array:
        return x % 1 == 0

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.zeros_like(prototype)


integers = _Integers()


class _RealOrImpossible(constraints.ParameterFreeConstraint):
    """The reals and -inf. It constrains a logit, which is -inf for a value that cannot occur."""

    def __call__(self, x: Array) -> Array:
        return x < float("inf")

    def __repr__(self) -> str:
        return "real, or -inf"


real_or_impossible = _RealOrImpossible()
biject_to.register(real_or_impossible, lambda _: biject_to(constraints.real))


class ZeroOrPositive(constraints.Constraint):
    """The support of a variable with a point mass at 0 and a density above 0.

    `most` is an optional upper bound. The point mass means that there is no unconstrained form.
    """

    def __init__(self, most: Array | None = None) -> None:
        self.most = most

    def __call__(self, x: Array) -> Array:
        is_amount = (x >= 0) & (x < float("inf"))
        return is_amount if self.most is None else is_amount & (x <= self.most)

    def feasible_like(self, prototype: Array) -> Array:
        ones = jnp.ones_like(prototype)
        return ones if self.most is None else jnp.minimum(ones, self.most)

    def __repr__(self) -> str:
        return "0 and the amounts above it"

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.most,), (("most",), {})


zero_or_positive = ZeroOrPositive()


def has_mass_at_zero(support: constraints.Constraint) -> bool:
    """Returns True if `support` has a point mass at 0 and a density above 0."""
    return isinstance(support, ZeroOrPositive)


def has_any_mass(support: constraints.Constraint) -> bool:
    """Returns True if `support` is discrete, or has a point mass at 0."""
    return support.is_discrete or has_mass_at_zero(support)


def finite_range(support: constraints.Constraint) -> tuple[Any, Any] | None:
    """Returns the lowest and the highest value of a finite support, or None for any other."""
    support = getattr(support, "base_constraint", support)
    if isinstance(support, type(constraints.boolean)):
        return 0, 1
    if isinstance(support, constraints.integer_interval):
        return support.lower_bound, support.upper_bound
    return None


def select(index: Array, choices: Sequence[ArrayLike]) -> Array:
    """Returns `choices[index]`, elementwise and with broadcasting."""
    return jnp.select([index == i for i in range(len(choices))], choices, choices[0])


class OneOf(constraints.Constraint):
    """A support that is `members[index]` at each position, as for columns of different kinds."""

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


class ByEntry(OneOf):
    """The support of a vector whose entry `i` lies in `members[i]`.

    The index is computed and not stored, so this constraint holds no array unless a member does.
    """

    def __init__(self, members: list[constraints.Constraint]) -> None:
        self.members = members

    @property
    def index(self) -> Any:  # type: ignore[override]
        return np.arange(len(self.members))

    def __repr__(self) -> str:
        return f"by entry, {self.members}"

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.members,), (("members",), {})


class _OneOfTransforms(Transform):
    """Maps an unconstrained `u` into a `OneOf`, by each entry's `biject_to(member)`."""

    def __init__(self, support: OneOf) -> None:
        self.support = support

    @property
    def codomain(self) -> constraints.Constraint:
        return self.support

    def _per_member(
        self, fn: Callable[[Transform, Array], Array], x: Array, is_unconstrained: bool
    ) -> Array:
        """Returns `fn(transform, x)`, where each entry of `x` gets the transform of its member."""
        results = []
        for i, member in enumerate(self.support.members):
            transform = biject_to(member)
            # The entries of other members could put NaN in the gradient, so they are replaced.
            stand_in = jnp.zeros_like(x) if is_unconstrained else transform(jnp.zeros_like(x))
            results.append(fn(transform, jnp.where(self.support.index == i, x, stand_in)))
        return select(self.support.index, results)

    def __call__(self, u: Array) -> Array:
        return self._per_member(lambda transform, u: transform(u), u, is_unconstrained=True)

    def _inverse(self, x: Array) -> Array:
        return self._per_member(lambda transform, x: transform.inv(x), x, is_unconstrained=False)

    def log_abs_det_jacobian(self, u: Array, x: Array, intermediates: None = None) -> Array:
        def log_jacobian(transform: Transform, u: Array) -> Array:
            return transform.log_abs_det_jacobian(u, transform(u))

        return self._per_member(log_jacobian, u, is_unconstrained=True)

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.support,), (("support",), {})


@biject_to.register(ByEntry)
@biject_to.register(OneOf)
def _biject_to_one_of(support: OneOf) -> Transform:
    if any(map(has_any_mass, support.members)):
        raise ValueError(
            "A latent site has a column of classes, of integers or with a mass at 0, but gradients "
            "can only move continuous values. Make every column real (for a table, with `kinds=`), "
            "or pass the known values to `ardist.observe`."
        )
    return _OneOfTransforms(support)


@biject_to.register(ZeroOrPositive)
def _refuse_latent_mass_at_zero(support: ZeroOrPositive) -> Transform:
    raise NotImplementedError(
        "A latent value has a mass at 0 and a density above it, and gradients cannot move a value "
        "between the two. Use a head without a mass at 0, or draw the value with `d.impute`."
    )


def members_of(support: constraints.Constraint) -> list[constraints.Constraint]:
    """Returns the members of a `OneOf`, or any other `support` as a list of one."""
    base = getattr(support, "base_constraint", support)
    return base.members if isinstance(base, OneOf) else [support]


def of_member(support: constraints.Constraint, fn: Callable[[constraints.Constraint], Any]) -> Any:
    """Returns `fn(support)`. For a `OneOf`, each position gets `fn` of the member there."""
    base = getattr(support, "base_constraint", support)
    if isinstance(base, OneOf):
        return select(base.index, [fn(member) for member in base.members])
    return fn(support)


def has_mass(support: constraints.Constraint, value: ArrayLike) -> Any:
    """Returns True where `value` has a point mass, as an integer does, and not a density.

    The result is a Python bool if it depends on neither the value nor the position.
    """

    def has_mass_in(member: constraints.Constraint) -> ArrayLike:
        return value == 0 if has_mass_at_zero(member) else member.is_discrete

    return of_member(before_transform(support), has_mass_in)


def before_transform(support: constraints.Constraint) -> constraints.Constraint:
    """Returns the support of a single entry, on the model's scale."""
    entry = getattr(support, "base_constraint", support)
    return entry.base if isinstance(entry, Image) else entry


def without_masses(entry: constraints.Constraint) -> constraints.Constraint:
    """Replaces each member of a `OneOf` that has point masses by the reals.

    The result has an unconstrained form. It is valid only if no value of those members is latent.
    """
    if isinstance(entry, Image):
        return Image(without_masses(entry.base), entry.transform)
    if not isinstance(entry, OneOf):
        return entry
    members = [constraints.real if has_any_mass(member) else member for member in entry.members]
    return OneOf(entry.index, members)


class PaddedSupport(constraints.independent):  # type: ignore[valid-type, misc]
    """The support of a whole event, which allows any value where the mask `exists` is False."""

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
def _refuse_latent_padding(support: PaddedSupport) -> Transform:
    raise ValueError(
        "A latent series has `lengths`, `observed` or `scored`, so the steps without a term would "
        "have a flat, improper density. Leave those arguments out: `sample` draws the same series "
        "without them."
    )
