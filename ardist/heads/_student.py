"""Student's t."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from jaxtyping import Array, Float
from numpyro.distributions import Distribution, constraints

from .._base.arrays import is_concrete
from .._base.containers import Data
from .._base.parameters import Scalar, as_parameter
from ._interface import AbstractHead, Greedy, Tempering, Traits, require_family
from ._special import LOG_ROOT_2PI, positive, stirling_error
from ._tails import ContinuousTails, integral

# A t with more degrees of freedom than this is a normal to the last digit.
_LARGEST_LOG_DF = 40.0


def log_peak(df: Scalar) -> Array:
    """The log density at the centre of a t with scale 1."""
    half = jnp.asarray(df) / 2
    above, at = stirling_error(jnp.log(jnp.stack([half + 0.5, half])))
    return above - at + (half * jnp.log1p(0.5 / half) - 0.5) - LOG_ROOT_2PI


class Student(ContinuousTails, dist.StudentT):
    """NumPyro's t, with a density that holds for any `df` and far into the tails."""

    def __init__(self, df: Scalar, loc: Array, scale: Scalar) -> None:
        super().__init__(df, loc, scale, validate_args=False)

    def _decay(self, value: ArrayLike) -> Array:
        """`log(1 + z**2 / df)`."""
        distance = jnp.abs(value - self.loc) / (self.scale * jnp.sqrt(self.df))
        is_far = distance > 1 / jnp.finfo(distance.dtype).eps  # where its square could overflow
        return jnp.log1p(distance * jnp.where(is_far, 1, distance)) * jnp.where(is_far, 2, 1)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        return log_peak(self.df) - jnp.log(self.scale) - (self.df + 1) / 2 * self._decay(value)

    def tails(self, value: Array) -> tuple[Array, Array]:
        """In `w = sqrt(df * decay)` the density is a normal's, times a smooth factor."""
        squared = jnp.minimum(self.df * self._decay(value), 2000)
        start = jnp.sqrt(jnp.maximum(squared, 1e-30))

        def density(step: Array) -> Array:
            decay = jnp.maximum((start + step) ** 2 / self.df, 1e-30)
            return jnp.exp(-step * (start + step / 2)) * jnp.sqrt(decay / -jnp.expm1(-decay))

        beyond = jnp.exp(log_peak(self.df) - squared / 2) * integral(density, 1 / (1 + start))
        is_low = value < self.loc
        return jnp.where(is_low, beyond, 1 - beyond), jnp.where(is_low, 1 - beyond, beyond)


class StudentT(AbstractHead):
    """Student's t. Outputs: loc, log scale, log df, less those that are fixed here.

    Tempering gives the t with `(df + 1) / temperature - 1` degrees of freedom, so the
    temperature must stay below `df + 1`.

    Args:
        df: Fixed degrees of freedom, of shape `(...)`.
        scale: A fixed scale, of shape `(...)`.
        standardized: The scale is the sd, as `GARCH` needs. Then `df` must exceed 2, and its
            output is `log(df - 2)`.
    """

    df: Float[Array, "*batch"] | float | None
    scale: Float[Array, "*batch"] | float | None
    standardized: bool = eqx.field(static=True)

    def __init__(
        self, df: Data | None = None, scale: Data | None = None, *, standardized: bool = False
    ) -> None:
        self.df, self.scale = as_parameter("df", df), as_parameter("scale", scale)
        self.standardized = bool(standardized)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        df = constraints.greater_than(2.0) if self.standardized else constraints.positive
        return {"df": df, "scale": constraints.positive}

    @property
    def traits(self) -> Traits:
        return Traits(tempers=True, is_loc_scale=self.scale is None)

    @property
    def num_params(self) -> int:
        return 1 + (self.scale is None) + (self.df is None)

    def distribution(self, outputs: Array) -> Distribution:
        scale = positive(outputs[..., 1]) if self.scale is None else self.scale
        least = 2 if self.standardized else 0
        if self.df is None:
            excess: Any = positive(jnp.minimum(outputs[..., -1], _LARGEST_LOG_DF))
        else:
            excess = self.df - least
        if self.standardized:
            scale = scale * jnp.sqrt(excess / (excess + 2))
        return Student(excess + least, outputs[..., 0], scale)

    def check_temperature(self, temperature: Scalar) -> None:
        if self.df is None or not is_concrete(self.df, temperature):
            return
        if np.any(np.asarray(temperature) >= np.asarray(self.df) + 1):
            raise ValueError(
                f"StudentT with `df` {self.df} has infinite mass at `temperature` "
                f"{temperature}. Keep the temperature below df + 1."
            )

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        require_family(self, distribution, dist.StudentT)
        settings.refuse_truncation(self)
        if settings.greedy:
            return Greedy(distribution.loc, distribution)
        # Written so that a temperature that is 0 only at run time gives a scale of 0.
        room = distribution.df + 1 - settings.temperature
        scale = distribution.scale * jnp.sqrt(distribution.df * settings.temperature / room)
        df = jnp.minimum(room / settings.temperature, np.exp(_LARGEST_LOG_DF))
        return Student(jnp.where(df > 0, df, 1), distribution.loc, scale)
