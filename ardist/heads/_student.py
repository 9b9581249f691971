"""The `StudentT` head, and the rule of tempering that it shares with the multivariate t."""

from __future__ import annotations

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
from .._util.special import LOG_ROOT_2PI, floored_exp, student_decay, student_log_density_at_mode
from ._interface import AbstractHead, Greedy, Tempering, Traits, name_of, require_family

STARTING_DF = 8.0  # `fit` starts from these degrees of freedom.
# A t whose log degrees of freedom exceed this equals a normal distribution to the last digit.
_LARGEST_LOG_DF = 40.0


def check_temperature(
    head: AbstractHead, df: Scalar | None, size: int, temperature: Scalar
) -> None:
    """Raises an error if a t in `size` dimensions cannot be normalised at `temperature`.

    Nothing is checked if `df` comes from the network, and so is None, or if a number is traced.
    """
    if df is None or not is_concrete(df, temperature):
        return
    if np.any(np.asarray(temperature) >= np.asarray(df) / size + 1):
        limit = f"df / {size} + 1" if size > 1 else "df + 1"
        raise ValueError(
            f"{name_of(head)} with `df` {df} has infinite mass at `temperature` {temperature}. "
            f"Keep the temperature below {limit}."
        )


def tempered_df_and_factor(df: Array, size: int, temperature: Scalar) -> tuple[Array, Array]:
    """Returns the degrees of freedom of a tempered t, and the factor that multiplies its scale.

    The factor is 0 for a traced temperature that turns out to be 0, and is not finite for a
    temperature at which the t cannot be normalised.
    """
    headroom = df + size - size * temperature  # This is positive below the limiting temperature.
    tempered_df = jnp.minimum(headroom / temperature, np.exp(_LARGEST_LOG_DF))
    tempered_df = jnp.where(tempered_df > 0, tempered_df, 1)
    return tempered_df, jnp.sqrt(df * temperature / headroom)


class Student(ContinuousTails, dist.StudentT):
    """NumPyro's t, with a density that stays accurate for any `df` and far into the tails."""

    def __init__(self, df: Scalar, loc: Array, scale: Scalar) -> None:
        super().__init__(df, loc, scale, validate_args=False)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        distance = jnp.abs(value - self.loc) / (self.scale * jnp.sqrt(self.df))
        log_peak = student_log_density_at_mode(self.df) - jnp.log(self.scale)
        return log_peak - (self.df + 1) / 2 * student_decay(distance)

    def entropy(self) -> Array:
        """Returns the entropy. For a large `df` the exact formula cancels, so a series is used."""
        is_large = self.df > (50 if jnp.finfo(default_float()).bits < 64 else 5000)
        exact = dist.StudentT(jnp.where(is_large, 1, self.df), validate_args=False).entropy()
        series = LOG_ROOT_2PI + 0.5 + (1 + (1 / 4 - 1 / (6 * self.df)) / self.df) / self.df
        unit_scale_entropy = jnp.where(is_large, series, exact)
        return jnp.broadcast_to(unit_scale_entropy + jnp.log(self.scale), self.batch_shape)

    def log_tails(self, value: Array) -> LogTails:
        return integrals.student(as_floats(self.df), (value - self.loc) / self.scale)


class StudentT(AbstractHead):
    """A Student's t distribution, for real values with outliers.

    The network gives up to three outputs for each step: the loc, the log scale and the log degrees
    of freedom. A parameter that is fixed here is left out of them.

        x ~ StudentT(exp(log_df), loc, exp(log_scale))

    A temperature `T` gives the t with `(df + 1) / T - 1` degrees of freedom, so `T` must stay below
    `df + 1`.

    Args:
        df: Fixed degrees of freedom. The axes of an array are batch axes.
        scale: A fixed scale. The axes of an array are batch axes.
        standardized: If True, the scale is the standard deviation, as `networks.GARCH` requires.
            Then `df` must exceed 2, and if the network gives it, that output is `log(df - 2)`.

    Examples:
        With 4 degrees of freedom, the variance is `4 / (4 - 2)` times the squared scale:

        >>> from ardist import heads
        >>> print(f"{heads.StudentT(df=4.0, scale=3.0)(0.0).variance:.1f}")
        18.0
        >>> print(f"{heads.StudentT(df=4.0, scale=3.0, standardized=True)(0.0).variance:.1f}")
        9.0
    """

    df: Float[Array, "*batch"] | float | None
    scale: Float[Array, "*batch"] | float | None
    standardized: bool = eqx.field(static=True)

    def __init__(
        self, df: Data | None = None, scale: Data | None = None, *, standardized: bool = False
    ) -> None:
        self.df = as_parameter("df", df)
        self.scale = as_parameter("scale", scale)
        self.standardized = bool(standardized)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        df_constraint = constraints.greater_than(2.0) if self.standardized else constraints.positive
        return {"df": df_constraint, "scale": constraints.positive}

    @property
    def traits(self) -> Traits:
        return Traits(tempers=True, is_loc_scale=self.scale is None)

    @property
    def num_params(self) -> int:
        return 1 + sum(parameter is None for parameter in (self.scale, self.df))

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        return {"scale": moments.sd[..., 0], "df": STARTING_DF}

    def distribution(self, outputs: Array) -> Distribution:
        scale = floored_exp(outputs[..., 1]) if self.scale is None else self.scale
        min_df = 2 if self.standardized else 0
        if self.df is None:
            excess_df: Scalar = floored_exp(jnp.minimum(outputs[..., -1], _LARGEST_LOG_DF))
        else:
            excess_df = self.df - min_df
        if self.standardized:
            scale = scale * jnp.sqrt(excess_df / (excess_df + 2))
        return Student(excess_df + min_df, outputs[..., 0], scale)

    def check_temperature(self, temperature: Scalar) -> None:
        check_temperature(self, self.df, 1, temperature)

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        require_family(self, distribution, dist.StudentT)
        settings.refuse_truncation(self)
        if settings.greedy:
            return Greedy(distribution.loc, distribution)
        df, factor = tempered_df_and_factor(distribution.df, 1, settings.temperature)
        return Student(df, distribution.loc, distribution.scale * factor)
