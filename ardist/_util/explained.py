"""A base class for distributions, whose missing methods say what to do instead.

In NumPyro, an optional method that a distribution lacks raises an error without a message.
"""

from __future__ import annotations

from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution

from .arrays import Shape


def _unavailable(quantity: str) -> NotImplementedError:
    return NotImplementedError(
        f"This distribution has no closed form for its {quantity}. Estimate it from draws of "
        "`sample`."
    )


class ExplainedDistribution(Distribution):
    """A distribution whose missing methods raise an error that names them."""

    @property
    def variance(self) -> Array:
        raise _unavailable("variance")

    @property
    def mode(self) -> Array:
        raise _unavailable("mode")

    def entropy(self) -> Array:
        raise _unavailable("entropy")

    def cdf(self, value: ArrayLike) -> Array:
        raise _unavailable("cdf")

    def icdf(self, q: ArrayLike) -> Array:
        raise _unavailable("quantile function")

    def enumerate_support(self, expand: bool = True) -> Array:
        raise NotImplementedError("This distribution does not list its values, so sample it.")

    def rsample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        if not self.has_rsample:
            raise NotImplementedError("These draws have no gradient. Use `sample`.")
        return self.sample(key, sample_shape)
