"""Student's t."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from jaxtyping import Array, Float
from numpyro.distributions import Distribution, constraints

from .._data.containers import Data
from .._data.labelled_parameters import as_parameter
from .._util.arrays import is_concrete
from .._util.moments import Moments, StartingValues
from .._util.parameters import Scalar
from ._interface import AbstractHead, Greedy, Tempering, Traits, name_of, require_family
from ._special import LOG_ROOT_2PI, positive, stirling_error
from ._tails import ContinuousTails, integral

STARTING_DF = 8.0  # from which `fit` starts
# A t with more degrees of freedom than this is a normal to the last digit.
_LARGEST_LOG_DF = 40.0


def log_density_at_mode(df: Scalar, size: int = 1) -> Array:
    """The log density at the centre of a t with scale 1, in `size` dimensions."""
    half, more = jnp.asarray(df) / 2, size / 2
    above, at = stirling_error(jnp.log(jnp.stack([half + more, half])))
    return (
        above - at + ((half + (more - 0.5)) * jnp.log1p(more / half) - more) - size * LOG_ROOT_2PI
    )


def check_temperature(
    head: AbstractHead, df: Scalar | None, size: int, temperature: Scalar
) -> None:
    if df is None or not is_concrete(df, temperature):
        return
    if np.any(np.asarray(temperature) >= np.asarray(df) / size + 1):
        raise ValueError(
            f"{name_of(head)} with `df` {df} has infinite mass at `temperature` {temperature}. "
            f"Keep the temperature below df{f' / {size}' * (size > 1)} + 1."
        )


def tempered_df_and_factor(df: Array, size: int, temperature: Scalar) -> tuple[Array, Array]:
    """The factor is that of the scale. A temperature that is 0 only at run time makes it 0."""
    room = df + size - size * temperature
    new = jnp.minimum(room / temperature, np.exp(_LARGEST_LOG_DF))
    return jnp.where(new > 0, new, 1), jnp.sqrt(df * temperature / room)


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
        return (
            log_density_at_mode(self.df)
            - jnp.log(self.scale)
            - (self.df + 1) / 2 * self._decay(value)
        )

    def tails(self, value: Array) -> tuple[Array, Array]:
        """In `w = sqrt(df * decay)` the density is a normal's, times a smooth factor."""
        squared = jnp.minimum(self.df * self._decay(value), 2000)
        start = jnp.sqrt(jnp.maximum(squared, 1e-30))

        def density(step: Array) -> Array:
            decay = jnp.maximum((start + step) ** 2 / self.df, 1e-30)
            return jnp.exp(-step * (start + step / 2)) * jnp.sqrt(decay / -jnp.expm1(-decay))

        beyond = jnp.exp(log_density_at_mode(self.df) - squared / 2) * integral(
            density, 1 / (1 + start)
        )
        is_low = value < self.loc
        # At the centre the root has no derivative, and the tail is a straight line.
        distance = jnp.where(is_low, self.loc - value, value - self.loc) / self.scale
        is_central = squared < jnp.finfo(squared.dtype).eps
        line = 0.5 - jnp.exp(log_density_at_mode(self.df)) * jnp.where(is_central, distance, 0)
        beyond = jnp.where(is_central, line, beyond)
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

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        return {"scale": moments.sd[..., 0], "df": STARTING_DF}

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
        check_temperature(self, self.df, 1, temperature)

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        require_family(self, distribution, dist.StudentT)
        settings.refuse_truncation(self)
        if settings.greedy:
            return Greedy(distribution.loc, distribution)
        df, factor = tempered_df_and_factor(distribution.df, 1, settings.temperature)
        return Student(df, distribution.loc, distribution.scale * factor)
