"""Heads for vector steps, whose outputs are the locs and a Cholesky factor."""

from __future__ import annotations

from functools import partial
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import add_diag, vec_to_tril_matrix

from .._data.containers import Data
from .._data.labelled_parameters import as_parameter
from .._util.arrays import as_count
from .._util.moments import Moments, StartingValues
from .._util.parameters import Scalar
from .._util.small_matrices import lower_inverse, times_series
from .._util.special import LOG_ROOT_2PI, floored_exp, student_log_density_at_mode
from . import _noise
from ._interface import AbstractHead, Greedy, Noise, Tempering, Traits, as_matrix, require_family
from ._student import STARTING_DF, check_temperature, tempered_df_and_factor


class Elliptical(AbstractHead):
    """The base class of the multivariate normal and t heads, which read the same outputs."""

    size: int = eqx.field(static=True)
    scale_tril: Float[Array, "*batch size size"] | None

    traits = Traits(tempers=True)

    def __init__(self, size: int, scale_tril: Data | None) -> None:
        self.size = as_count("size", size)
        self.scale_tril = as_parameter("scale_tril", scale_tril)
        if scale_tril is not None and np.shape(self.scale_tril)[-2:] != (size, size):
            raise ValueError(
                f"`scale_tril` must have shape (..., {size}, {size}), but has "
                f"{np.shape(self.scale_tril)}."
            )

    @property
    def num_params(self) -> int:
        if self.scale_tril is not None:
            return self.size
        return self.size + self.size * (self.size + 1) // 2  # the locs, and a lower triangle

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        return {"scale_tril": moments.sd[..., None] * np.eye(self.size)}

    def _loc_and_scale_tril(self, outputs: Array) -> tuple[Array, Array]:
        loc = outputs[..., : self.size]
        if self.scale_tril is not None:
            return loc, self.scale_tril
        below_diagonal = vec_to_tril_matrix(outputs[..., self.size : -self.size], diagonal=-1)
        return loc, add_diag(below_diagonal, floored_exp(outputs[..., -self.size :]))


class MultivariateGaussian(Elliptical):
    """A multivariate normal distribution, for steps that are vectors.

        x ~ Normal(loc, covariance = L @ L.T)

    The network's outputs for each step are, in order:

    1. the `size` locs;
    2. the entries of the Cholesky factor `L` below its diagonal, row by row;
    3. the logs of the `size` entries on the diagonal of `L`.

    A temperature `T` multiplies `L` by `sqrt(T)`.

    Args:
        size: The number of entries in a step.
        scale_tril: A fixed `L`, of shape `(..., size, size)`, whose leading axes are batch axes.
            The network then gives only the locs, as `networks.VAR` does.

    Examples:
        >>> from ardist import heads
        >>> step = heads.MultivariateGaussian(2)(jnp.array([1.0, 2.0, 0.5, 0.0, 0.0]))
        >>> print(step.mean)
        [1. 2.]
        >>> print(step.scale_tril)
        [[1.  0. ]
         [0.5 1. ]]
    """

    arg_constraints: ClassVar = {"scale_tril": constraints.lower_cholesky}

    def __init__(self, size: int, scale_tril: Data | None = None) -> None:
        super().__init__(size, scale_tril)

    def distribution(self, outputs: Array) -> Distribution:
        loc, scale_tril = self._loc_and_scale_tril(outputs)
        return dist.MultivariateNormal(loc, scale_tril=scale_tril, validate_args=False)

    def total_log_prob(self, outputs: PyTree, values: Array, counted: Array) -> Array | None:
        if self.scale_tril is None:
            return None
        # With time as the last axis, each operation runs along a whole series.
        errors = jnp.where(counted, values.T - as_matrix(self, outputs).T, 0)
        scale_tril = jnp.asarray(self.scale_tril, errors.dtype)
        sum_of_squares = (times_series(lower_inverse(scale_tril), errors) ** 2).sum()
        return (
            -0.5 * sum_of_squares
            - counted.sum() * (jnp.log(scale_tril.diagonal()) + LOG_ROOT_2PI).sum()
        )

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        require_family(self, distribution, dist.MultivariateNormal)
        settings.refuse_truncation(self)
        if settings.greedy:
            return Greedy(distribution.loc, distribution)
        scale_tril = distribution.scale_tril * jnp.sqrt(settings.temperature)
        return dist.MultivariateNormal(distribution.loc, scale_tril=scale_tril, validate_args=False)

    def noise(self, distribution: Distribution) -> Noise:
        return _noise.MULTIVARIATE_NORMAL


class MultivariateStudent(dist.MultivariateStudentT):
    """NumPyro's multivariate t, with a density that stays accurate for any `df`."""

    def __init__(self, df: Scalar, loc: Array, scale_tril: Array) -> None:
        super().__init__(jnp.asarray(df, loc.dtype), loc, scale_tril, validate_args=False)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        solve = jnp.vectorize(partial(solve_triangular, lower=True), signature="(k,k),(k)->(k)")
        size = self.event_shape[0]
        squared_distance = (solve(self.scale_tril, value - self.loc) ** 2).sum(-1)
        log_det = jnp.log(self.scale_tril.diagonal(0, -2, -1)).sum(-1)
        decay = jnp.log1p(squared_distance / self.df)
        return student_log_density_at_mode(self.df, size) - log_det - (self.df + size) / 2 * decay


class MultivariateStudentT(Elliptical):
    """A multivariate Student's t distribution, for vector steps with outliers.

        x ~ StudentT(df, loc, scale matrix = L @ L.T)

    The network's outputs for each step are those that `MultivariateGaussian` reads: the `size`
    locs, then the entries of the Cholesky factor `L` below its diagonal, row by row, and then the
    logs of its diagonal.

    A temperature `T` gives the t with `(df + size) / T - size` degrees of freedom, so `T` must stay
    below `df / size + 1`.

    Args:
        size: The number of entries in a step.
        df: The degrees of freedom. The axes of an array are batch axes.
        scale_tril: A fixed `L`, of shape `(..., size, size)`, whose leading axes are batch axes.
            The network then gives only the locs.
        standardized: If True, `L @ L.T` is the covariance and not the scale matrix, as
            `networks.DCC` requires. Then `df` must exceed 2.

    Examples:
        With 4 degrees of freedom, the variances are `4 / (4 - 2)` times those of the scale matrix:

        >>> from ardist import heads
        >>> step = heads.MultivariateStudentT(2, df=4.0, scale_tril=np.eye(2))(jnp.zeros(2))
        >>> print(step.variance)
        [2. 2.]
    """

    df: Scalar
    standardized: bool = eqx.field(static=True)

    def __init__(
        self, size: int, df: Data, scale_tril: Data | None = None, *, standardized: bool = False
    ) -> None:
        super().__init__(size, scale_tril)
        if df is None:
            raise TypeError("`df` of MultivariateStudentT must be a number, but got None.")
        self.df = as_parameter("df", df)
        self.standardized = bool(standardized)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        df_constraint = constraints.greater_than(2.0) if self.standardized else constraints.positive
        return {"df": df_constraint, "scale_tril": constraints.lower_cholesky}

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        return super().starting_values(moments, attempt) | {"df": STARTING_DF}

    def distribution(self, outputs: Array) -> Distribution:
        loc, scale_tril = self._loc_and_scale_tril(outputs)
        if self.standardized:
            scale_tril *= jnp.sqrt((self.df - 2) / jnp.asarray(self.df))[..., None, None]
        return MultivariateStudent(self.df, loc, scale_tril)

    def check_temperature(self, temperature: Scalar) -> None:
        check_temperature(self, self.df, self.size, temperature)

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        require_family(self, distribution, dist.MultivariateStudentT)
        settings.refuse_truncation(self)
        if settings.greedy:
            return Greedy(distribution.loc, distribution)
        df, factor = tempered_df_and_factor(distribution.df, self.size, settings.temperature)
        scale_tril = distribution.scale_tril * factor[..., None, None]
        return MultivariateStudent(df, distribution.loc, scale_tril)
