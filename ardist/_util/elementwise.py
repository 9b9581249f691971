"""Elementwise transforms from a model's scale to its data's."""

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


def _inverse(transform: Transform, value: Array) -> tuple[Array, Array]:
    x = transform.inv(value)
    return x, jnp.broadcast_to(-transform.log_abs_det_jacobian(x, value), x.shape)


def invert(
    transform: Transform, value: Float[Array, "..."]
) -> tuple[Float[Array, "..."], Float[Array, "..."], Bool[Array, "..."]]:
    """The values on the model's scale, the log of the inverse's derivative, and where those exist.

    Elsewhere the results are finite stand-ins, and so are their gradients.
    """
    fixed, value = jax.tree.map(lax.stop_gradient, transform), as_floats(value)

    def is_in_range(value: Array) -> Array:
        x, log_derivative = _inverse(fixed, lax.stop_gradient(value))
        return fixed.codomain(value) & jnp.isfinite(x) & jnp.isfinite(log_derivative)

    inner = fixed.domain.feasible_like(jnp.zeros_like(value))
    stand_in = jnp.where(is_in_range(fixed(inner)), fixed(inner), fixed(inner + 0.5))
    exists = is_in_range(value)
    return *_inverse(transform, jnp.where(exists, value, stand_in)), exists


def forward(transform: Transform, x: Float[Array, "..."]) -> Float[Array, "..."]:
    """`transform(x)`, with NaN where `x` is outside its domain or its inverse does not return."""
    chain = flatten_chain(jax.tree.map(lax.stop_gradient, transform))
    if all(type(link) in (AffineTransform, ExpTransform) for link in chain):
        return transform(x)
    inner, is_lost = lax.stop_gradient(x), jnp.zeros(x.shape, bool)
    for link in chain:
        value, derivative = jax.jvp(link, (inner,), (jnp.ones_like(inner),))
        # The float32 of a value may say little of where it came from, as in a sigmoid's tails.
        eps = jnp.finfo(jnp.float32).eps
        slack = 0.01 * (1 + jnp.abs(inner)) + 16 * eps * jnp.abs(value / derivative)
        is_lost |= ~link.domain(inner) | (jnp.abs(link.inv(value) - inner) > slack)
        inner = value
    return jnp.where(is_lost, jnp.nan, transform(x))


class Image(Constraint):
    """The values that `transform` makes of those in `base`."""

    def __init__(self, base: Constraint, transform: Transform) -> None:
        self.base, self.transform = base, transform

    @property
    def event_dim(self) -> int:
        return self.base.event_dim

    def __call__(self, value: Array) -> Array:
        x, _, exists = invert(self.transform, value)
        return self.base(x) & exists.all(range(-self.event_dim, 0))

    def feasible_like(self, prototype: Array) -> Array:
        narrower = self.transform.domain if self.base is constraints.real else self.base
        return self.transform(narrower.feasible_like(as_floats(prototype)))

    def __repr__(self) -> str:
        names = " and ".join(type(link).__name__ for link in flatten_chain(self.transform))
        return f"{self.base} under {names}"

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.base, self.transform), (("base", "transform"), {})


@biject_to.register(Image)
def _onto_image(image: Image) -> Transform:
    narrower = image.transform.domain if image.base is constraints.real else image.base
    return ComposeTransform([biject_to(narrower), image.transform])


def flatten_chain(transform: Transform) -> list[Transform]:
    if isinstance(transform, ComposeTransform):
        return [inner for link in transform.parts for inner in flatten_chain(link)]
    return [transform]


def image(support: Constraint, transform: Transform) -> Constraint:
    """One step's support on the data's scale. It is one of NumPyro's own where that is right."""
    base = getattr(support, "base_constraint", support)
    # A chain's `codomain` is that of its last link, which is all the reals after an affine one.
    is_plain = transform.codomain is not constraints.real or all(
        link.codomain is constraints.real for link in flatten_chain(transform)
    )
    own = transform.codomain if base is constraints.real and is_plain else Image(base, transform)
    extra = support.event_dim - base.event_dim
    return constraints.independent(own, extra) if extra else own


class Rescaled(TransformedDistribution):
    """A `TransformedDistribution` with a mean and a variance, where those have a closed form."""

    def __init__(self, base: Distribution, transform: Transform) -> None:
        super().__init__(base, transform, validate_args=False)

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        return forward(self.transforms[0], self.base_dist.sample(key, sample_shape))

    def _moments(self) -> tuple[Array, Array]:
        base, chain = self.base_dist, [p for each in self.transforms for p in flatten_chain(each)]
        mean, variance, is_normal = base.mean, base.variance, isinstance(base, Normal)
        for link in chain:
            if isinstance(link, AffineTransform):
                mean, variance = link(mean), link.scale**2 * variance
            elif isinstance(link, ExpTransform) and is_normal:
                skewed = LogNormal(mean, jnp.sqrt(variance), validate_args=False)
                mean, variance, is_normal = skewed.mean, skewed.variance, False
            else:
                raise NotImplementedError(
                    f"The moments of a {type(base).__name__} under {type(link).__name__} have no "
                    "closed form. Use `icdf(0.5)` for the median, or draws."
                )
        return mean, variance

    @property
    def mean(self) -> Array:
        return self._moments()[0]

    @property
    def variance(self) -> Array:
        return self._moments()[1]
