"""Heads of vector steps, which read locs and a Cholesky factor."""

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
from .._util.special import LOG_ROOT_2PI, positive, student_log_density_at_mode
from . import _noise
from ._interface import AbstractHead, Greedy, Noise, Tempering, Traits, as_matrix, require_family
from ._student import STARTING_DF, check_temperature, tempered_df_and_factor


class Elliptical(AbstractHead):
    size: int = eqx.field(static=True)
    scale_tril: Float[Array, "*batch size size"] | None

    traits = Traits(tempers=True)

    def __init__(self, size: int, scale_tril: Data | None) -> None:
        self.size, self.scale_tril = as_count("size", size), as_parameter("scale_tril", scale_tril)
        if scale_tril is not None and np.shape(self.scale_tril)[-2:] != (size, size):
            raise ValueError(
                f"`scale_tril` must have shape (..., {size}, {size}), but has "
                f"{np.shape(self.scale_tril)}."
            )

    @property
    def num_params(self) -> int:
        return self.size * (self.size + 3) // 2 if self.scale_tril is None else self.size

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        return {"scale_tril": moments.sd[..., None] * np.eye(self.size)}

    def _loc_and_factor(self, outputs: Array) -> tuple[Array, Array]:
        loc, factor = outputs[..., : self.size], self.scale_tril
        if factor is None:
            below = vec_to_tril_matrix(outputs[..., self.size : -self.size], diagonal=-1)
            factor = add_diag(below, positive(outputs[..., -self.size :]))
        return loc, factor


class MultivariateGaussian(Elliptical):
    """A normal distribution of vector steps. Outputs: `size` locs, then the Cholesky factor.

    The factor comes as its entries below the diagonal, row by row, then the log of its diagonal.

    Args:
        size: The size of a step.
        scale_tril: A fixed lower Cholesky factor of the covariance, `(..., size, size)`. The
            network then gives the locs alone.
    """

    arg_constraints: ClassVar = {"scale_tril": constraints.lower_cholesky}

    def __init__(self, size: int, scale_tril: Data | None = None) -> None:
        super().__init__(size, scale_tril)

    def distribution(self, outputs: Array) -> Distribution:
        loc, factor = self._loc_and_factor(outputs)
        return dist.MultivariateNormal(loc, scale_tril=factor, validate_args=False)

    def total_log_prob(self, outputs: PyTree, values: Array, counted: Array) -> Array | None:
        if self.scale_tril is None:
            return None
        # With time as the last axis, each operation runs along a whole series.
        errors = jnp.where(counted, values.T - as_matrix(self, outputs).T, 0)
        factor = jnp.asarray(self.scale_tril, errors.dtype)
        squares = (times_series(lower_inverse(factor), errors) ** 2).sum()
        return -0.5 * squares - counted.sum() * (jnp.log(factor.diagonal()) + LOG_ROOT_2PI).sum()

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        require_family(self, distribution, dist.MultivariateNormal)
        settings.refuse_truncation(self)
        if settings.greedy:
            return Greedy(distribution.loc, distribution)
        factor = distribution.scale_tril * jnp.sqrt(settings.temperature)
        return dist.MultivariateNormal(distribution.loc, scale_tril=factor, validate_args=False)

    def noise(self, distribution: Distribution) -> Noise:
        return _noise.MULTIVARIATE_NORMAL


class MultivariateStudent(dist.MultivariateStudentT):
    """NumPyro's distribution, with a density that holds for any `df`."""

    def __init__(self, df: Scalar, loc: Array, scale_tril: Array) -> None:
        super().__init__(jnp.asarray(df, loc.dtype), loc, scale_tril, validate_args=False)

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        solve = jnp.vectorize(partial(solve_triangular, lower=True), signature="(k,k),(k)->(k)")
        squares, size = (solve(self.scale_tril, value - self.loc) ** 2).sum(-1), self.event_shape[0]
        log_det = jnp.log(self.scale_tril.diagonal(0, -2, -1)).sum(-1)
        decay = jnp.log1p(squares / self.df)
        return student_log_density_at_mode(self.df, size) - log_det - (self.df + size) / 2 * decay


class MultivariateStudentT(Elliptical):
    """Student's t of vector steps. It reads the outputs that `MultivariateGaussian` reads.

    Tempering gives the t with `(df + size) / temperature - size` degrees of freedom, which must
    stay above 0.

    Args:
        size: The size of a step.
        df: The degrees of freedom, of shape `(...)`.
        scale_tril: A fixed lower Cholesky factor of the scale matrix, `(..., size, size)`. The
            network then gives the locs alone.
        standardized: The factor is that of the covariance, as `DCC` needs. Then `df` must exceed 2.
    """

    df: Scalar
    standardized: bool = eqx.field(static=True)

    def __init__(
        self, size: int, df: Data, scale_tril: Data | None = None, *, standardized: bool = False
    ) -> None:
        super().__init__(size, scale_tril)
        if df is None:
            raise TypeError("`df` of MultivariateStudentT must be a number, but got None.")
        self.df, self.standardized = as_parameter("df", df), bool(standardized)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        df = constraints.greater_than(2.0) if self.standardized else constraints.positive
        return {"df": df, "scale_tril": constraints.lower_cholesky}

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        return super().starting_values(moments, attempt) | {"df": STARTING_DF}

    def distribution(self, outputs: Array) -> Distribution:
        loc, factor = self._loc_and_factor(outputs)
        if self.standardized:
            factor *= jnp.sqrt((self.df - 2) / jnp.asarray(self.df))[..., None, None]
        return MultivariateStudent(self.df, loc, factor)

    def check_temperature(self, temperature: Scalar) -> None:
        check_temperature(self, self.df, self.size, temperature)

    def temper(self, distribution: Distribution, settings: Tempering) -> Distribution:
        require_family(self, distribution, dist.MultivariateStudentT)
        settings.refuse_truncation(self)
        if settings.greedy:
            return Greedy(distribution.loc, distribution)
        df, factor = tempered_df_and_factor(distribution.df, self.size, settings.temperature)
        return MultivariateStudent(
            df, distribution.loc, distribution.scale_tril * factor[..., None, None]
        )
