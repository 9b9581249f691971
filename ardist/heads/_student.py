"""Student's t."""

from __future__ import annotations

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
from .._tails import integrals
from .._tails.log_space import LogTails
from .._tails.quantiles import ContinuousTails
from .._util.arrays import as_floats, default_float, is_concrete
from .._util.moments import Moments, StartingValues
from .._util.parameters import Scalar
from .._util.special import LOG_ROOT_2PI, positive, student_decay, student_log_density_at_mode
from ._interface import AbstractHead, Greedy, Tempering, Traits, name_of, require_family

STARTING_DF = 8.0  # from which `fit` starts
# A t with more degrees of freedom than this is a normal to the last digit.
_LARGEST_LOG_DF = 40.0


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

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        distance = jnp.abs(value - self.loc) / (self.scale * jnp.sqrt(self.df))
        peak = student_log_density_at_mode(self.df) - jnp.log(self.scale)
        return peak - (self.df + 1) / 2 * student_decay(distance)

    def entropy(self) -> Array:
        """With many degrees of freedom the exact formula cancels, and a series takes over."""
        is_large = self.df > (50 if jnp.finfo(default_float()).bits < 64 else 5000)
        small = dist.StudentT(jnp.where(is_large, 1, self.df), validate_args=False).entropy()
        large = LOG_ROOT_2PI + 0.5 + (1 + (1 / 4 - 1 / (6 * self.df)) / self.df) / self.df
        standard = jnp.where(is_large, large, small)
        return jnp.broadcast_to(standard + jnp.log(self.scale), self.batch_shape)

    def log_tails(self, value: Array) -> LogTails:
        return integrals.student(as_floats(self.df), (value - self.loc) / self.scale)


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
