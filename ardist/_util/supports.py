"""The constraints that NumPyro lacks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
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


class _RealOrImpossible(constraints.ParameterFreeConstraint):
    """A logit, which is -inf for a value that cannot occur."""

    def __call__(self, x: Array) -> Array:
        return x < float("inf")

    def __repr__(self) -> str:
        return "real, or -inf"


real_or_impossible = _RealOrImpossible()
biject_to.register(real_or_impossible, lambda _: biject_to(constraints.real))


class ZeroOrPositive(constraints.Constraint):
    """0 has a mass, and the amounts up to any `most` a density. So it has no unconstrained form."""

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
    return isinstance(support, ZeroOrPositive)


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


class ByEntry(OneOf):
    """One member for each entry of a vector. It holds no array unless they do."""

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
    """Each entry's own elementwise transform."""

    def __init__(self, support: OneOf) -> None:
        self.support = support

    @property
    def codomain(self) -> constraints.Constraint:
        return self.support

    def _own(self, fn: Callable[[Transform, Array], Array], x: Array, is_free: bool) -> Array:
        results = []
        for i, member in enumerate(self.support.members):
            # A value meant for another member could put NaN in the gradient.
            transform = biject_to(member)
            stand_in = jnp.zeros_like(x) if is_free else transform(jnp.zeros_like(x))
            results.append(fn(transform, jnp.where(self.support.index == i, x, stand_in)))
        return select(self.support.index, results)

    def __call__(self, u: Array) -> Array:
        return self._own(lambda transform, u: transform(u), u, is_free=True)

    def _inverse(self, x: Array) -> Array:
        return self._own(lambda transform, x: transform.inv(x), x, is_free=False)

    def log_abs_det_jacobian(self, u: Array, x: Array, intermediates: None = None) -> Array:
        return self._own(lambda own, u: own.log_abs_det_jacobian(u, own(u)), u, is_free=True)

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.support,), (("support",), {})


@biject_to.register(ByEntry)
@biject_to.register(OneOf)
def _by_member(support: OneOf) -> Transform:
    if any(map(has_any_mass, support.members)):
        raise ValueError(
            "A latent site has a column of classes, of integers or with a mass at 0, in which no "
            "gradient can move a value. Make every column real, in a table with `kinds=`. Or pass "
            "the known values to `ardist.observe`."
        )
    return _OneOfTransforms(support)


@biject_to.register(ZeroOrPositive)
def _with_a_mass_at_zero(support: ZeroOrPositive) -> Transform:
    raise NotImplementedError(
        "A latent value has a mass at 0 and a density above it, between which no gradient can move "
        "it. Use a head without that mass, or `d.impute`."
    )


def members_of(support: constraints.Constraint) -> list[constraints.Constraint]:
    """The plain constraints of a step's entries."""
    base = getattr(support, "base_constraint", support)
    return base.members if isinstance(base, OneOf) else [support]


def of_member(support: constraints.Constraint, fn: Callable[[Any], Any]) -> Any:
    """`fn(support)`, where `fn` knows only of plain constraints."""
    if isinstance(base := getattr(support, "base_constraint", support), OneOf):
        return select(base.index, [fn(member) for member in base.members])
    return fn(support)


def has_mass(support: constraints.Constraint, value: Any) -> Any:
    """Whether `value` has a mass, as an integer does, and not a density."""

    def of_plain(own: constraints.Constraint) -> Any:
        return value == 0 if has_mass_at_zero(own) else own.is_discrete

    return of_member(before_transform(support), of_plain)


def before_transform(support: constraints.Constraint) -> constraints.Constraint:
    """That of single entries, on the model's scale."""
    entry = getattr(support, "base_constraint", support)
    return entry.base if isinstance(entry, Image) else entry


def without_masses(entry: constraints.Constraint) -> constraints.Constraint:
    """With the reals in place of each member that has masses, for when no value there is latent."""
    if isinstance(entry, Image):
        return Image(without_masses(entry.base), entry.transform)
    if not isinstance(entry, OneOf):
        return entry
    return OneOf(entry.index, [constraints.real if has_any_mass(x) else x for x in entry.members])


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
        "A latent series has `lengths`, `observed` or `scored`, so the steps without a term would "
        "have a flat, improper density. Leave those arguments out: `sample` draws the same series "
        "without them."
    )
