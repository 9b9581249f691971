"""Applies the `transform=` of a distribution to values, supports and conditionals.

A transform is elementwise, and maps `x` on the model's scale to a `value` on the data's scale.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from numpyro.distributions import (
    Distribution,
    LogNormal,
    Normal,
    TransformedDistribution,
    biject_to,
    constraints,
)
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import (
    AffineTransform,
    ComposeTransform,
    ExpTransform,
    Transform,
)

from .arrays import Shape, as_floats


def _inverse_and_log_derivative(transform: Transform, value: Array) -> tuple[Array, Array]:
    x = transform.inv(value)
    return x, jnp.broadcast_to(-transform.log_abs_det_jacobian(x, value), x.shape)


def invert(
    transform: Transform, value: Float[Array, "..."]
) -> tuple[Float[Array, "..."], Float[Array, "..."], Bool[Array, "..."]]:
    """Maps `value` from the data's scale to the model's.

    Returns:
        The values `x` on the model's scale, `log|dx / dvalue|`, and a mask of the values that are
        in the transform's range. Outside the range the first two are meaningless, but they and
        their gradients are finite.
    """
    constant_transform = jax.tree.map(lax.stop_gradient, transform)
    value = as_floats(value)

    def is_in_range(value: Array) -> Array:
        x, log_derivative = _inverse_and_log_derivative(
            constant_transform, lax.stop_gradient(value)
        )
        return constant_transform.codomain(value) & jnp.isfinite(x) & jnp.isfinite(log_derivative)

    # The domain's feasible point may be singular for this transform, so a second one is at hand.
    feasible_x = constant_transform.domain.feasible_like(jnp.zeros_like(value))
    stand_in = jnp.where(
        is_in_range(constant_transform(feasible_x)),
        constant_transform(feasible_x),
        constant_transform(feasible_x + 0.5),
    )
    is_valid = is_in_range(value)
    x, log_derivative = _inverse_and_log_derivative(transform, jnp.where(is_valid, value, stand_in))
    return x, log_derivative, is_valid


def forward(transform: Transform, x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Returns `transform(x)`, or NaN where `x` is outside the domain or cannot be recovered."""
    chain = flatten_chain(jax.tree.map(lax.stop_gradient, transform))
    if all(type(link) in (AffineTransform, ExpTransform) for link in chain):
        return transform(x)
    link_input = lax.stop_gradient(x)
    is_invalid = jnp.zeros(x.shape, bool)
    for link in chain:
        link_output, derivative = jax.jvp(link, (link_input,), (jnp.ones_like(link_input),))
        # Where a link is flat, as in a sigmoid's tails, a float32 output says little of the input.
        eps = jnp.finfo(jnp.float32).eps
        tolerance = 0.01 * (1 + jnp.abs(link_input)) + 16 * eps * jnp.abs(link_output / derivative)
        is_outside_domain = ~link.domain(link_input)
        is_invalid |= is_outside_domain | (jnp.abs(link.inv(link_output) - link_input) > tolerance)
        link_input = link_output
    return jnp.where(is_invalid, jnp.nan, transform(x))


class Image(Constraint):
    """The image of the set `base` under `transform`."""

    def __init__(self, base: Constraint, transform: Transform) -> None:
        self.base, self.transform = base, transform

    @property
    def event_dim(self) -> int:
        return self.base.event_dim

    def __call__(self, value: Array) -> Array:
        x, _, is_in_range = invert(self.transform, value)
        return self.base(x) & is_in_range.all(range(-self.event_dim, 0))

    def feasible_like(self, prototype: Array) -> Array:
        domain = self.transform.domain if self.base is constraints.real else self.base
        return self.transform(domain.feasible_like(as_floats(prototype)))

    def __repr__(self) -> str:
        names = " and ".join(type(link).__name__ for link in flatten_chain(self.transform))
        return f"{self.base} under {names}"

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.base, self.transform), (("base", "transform"), {})


@biject_to.register(Image)
def _onto_image(image: Image) -> Transform:
    domain = image.transform.domain if image.base is constraints.real else image.base
    return ComposeTransform([biject_to(domain), image.transform])


def flatten_chain(transform: Transform) -> list[Transform]:
    """Returns the links of `transform` in the order in which they apply, with nesting undone."""
    if isinstance(transform, ComposeTransform):
        return [link for part in transform.parts for link in flatten_chain(part)]
    return [transform]


def image(support: Constraint, transform: Transform) -> Constraint:
    """Maps one step's `support` to the data's scale, as one of NumPyro's constraints if it can."""
    base = getattr(support, "base_constraint", support)
    # A chain reports the `codomain` of its last link. After an affine link that is all the reals,
    # even if an earlier link has narrowed the range.
    is_codomain_exact = transform.codomain is not constraints.real or all(
        link.codomain is constraints.real for link in flatten_chain(transform)
    )
    if base is constraints.real and is_codomain_exact:
        base_image = transform.codomain
    else:
        base_image = Image(base, transform)
    independent_ndims = support.event_dim - base.event_dim
    if independent_ndims:
        return constraints.independent(base_image, independent_ndims)
    return base_image


class Rescaled(TransformedDistribution):
    """A `TransformedDistribution` with a mean and a variance, where those have a closed form."""

    def __init__(self, base: Distribution, transform: Transform) -> None:
        super().__init__(base, transform, validate_args=False)

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        return forward(self.transforms[0], self.base_dist.sample(key, sample_shape))

    def _moments(self) -> tuple[Array, Array]:
        """Carries the mean and the variance through affine links, and through a normal's `exp`."""
        base = self.base_dist
        chain = [link for transform in self.transforms for link in flatten_chain(transform)]
        mean, variance = base.mean, base.variance
        is_normal = isinstance(base, Normal)
        for link in chain:
            if isinstance(link, AffineTransform):
                mean, variance = link(mean), link.scale**2 * variance
            elif isinstance(link, ExpTransform) and is_normal:
                log_normal = LogNormal(mean, jnp.sqrt(variance), validate_args=False)
                mean, variance = log_normal.mean, log_normal.variance
                is_normal = False
            else:
                raise NotImplementedError(
                    f"The moments of a {type(base).__name__} under {type(link).__name__} have no "
                    "closed form. Use `icdf(0.5)` for the median, or estimate them from draws."
                )
        return mean, variance

    @property
    def mean(self) -> Array:
        return self._moments()[0]

    @property
    def variance(self) -> Array:
        return self._moments()[1]
