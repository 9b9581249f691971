"""Elementwise transforms from a model's scale to its data's."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float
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

from .arrays import as_floats


def _inverse(transform: Transform, value: Array) -> tuple[Array, Array]:
    x = transform.inv(value)
    return x, jnp.broadcast_to(-transform.log_abs_det_jacobian(x, value), x.shape)


def invert(
    transform: Transform, value: Float[Array, "..."]
) -> tuple[Float[Array, "..."], Float[Array, "..."], Bool[Array, "..."]]:
    """The values on the model's scale, the log of the inverse's slope, and where those exist.

    Elsewhere the results are finite stand-ins, and so are their gradients.
    """
    fixed, value = jax.tree.map(lax.stop_gradient, transform), as_floats(value)

    def is_reached(value: Array) -> Array:
        x, log_slope = _inverse(fixed, lax.stop_gradient(value))
        return fixed.codomain(value) & jnp.isfinite(x) & jnp.isfinite(log_slope)

    inner = fixed.domain.feasible_like(jnp.zeros_like(value))
    stand_in = jnp.where(is_reached(fixed(inner)), fixed(inner), fixed(inner + 0.5))
    exists = is_reached(value)
    return *_inverse(transform, jnp.where(exists, value, stand_in)), exists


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

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.base, self.transform), (("base", "transform"), {})


@biject_to.register(Image)
def _onto_image(image: Image) -> Transform:
    narrower = image.transform.domain if image.base is constraints.real else image.base
    return ComposeTransform([biject_to(narrower), image.transform])


def parts_of(transform: Transform) -> list[Transform]:
    if isinstance(transform, ComposeTransform):
        return [inner for part in transform.parts for inner in parts_of(part)]
    return [transform]


def image(support: Constraint, transform: Transform) -> Constraint:
    """One step's support on the data's scale. It is one of NumPyro's own where that is right."""
    base = getattr(support, "base_constraint", support)
    # A chain's `codomain` is that of its last part, which is all the reals after an affine one.
    is_plain = transform.codomain is not constraints.real or all(
        part.codomain is constraints.real for part in parts_of(transform)
    )
    own = transform.codomain if base is constraints.real and is_plain else Image(base, transform)
    extra = support.event_dim - base.event_dim
    return constraints.independent(own, extra) if extra else own


class Rescaled(TransformedDistribution):
    """NumPyro's own, with the moments that have a closed form."""

    def __init__(self, base: Distribution, transform: Transform) -> None:
        super().__init__(base, transform, validate_args=False)

    def _moments(self) -> tuple[Array, Array]:
        base, parts = self.base_dist, [p for each in self.transforms for p in parts_of(each)]
        mean, variance, is_normal = base.mean, base.variance, isinstance(base, Normal)
        for part in parts:
            if isinstance(part, AffineTransform):
                mean, variance = part(mean), part.scale**2 * variance
            elif isinstance(part, ExpTransform) and is_normal:
                skewed = LogNormal(mean, jnp.sqrt(variance), validate_args=False)
                mean, variance, is_normal = skewed.mean, skewed.variance, False
            else:
                raise NotImplementedError(
                    f"The moments of a {type(base).__name__} under {type(part).__name__} have no "
                    "closed form. Use `icdf(0.5)` for the median, or draws."
                )
        return mean, variance

    @property
    def mean(self) -> Array:
        return self._moments()[0]

    @property
    def variance(self) -> Array:
        return self._moments()[1]
