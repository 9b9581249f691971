"""The Cholesky factor and the constraint of a covariance matrix that may be singular."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from numpyro.distributions import biject_to, constraints, transforms
from numpyro.distributions.util import matrix_to_tril_vec, vec_to_tril_matrix

from . import loops
from .arrays import Shape


def lower_root(cov: Float[Array, "S S"]) -> Float[Array, "S S"]:
    """Returns the lower Cholesky factor of a covariance matrix that may be singular.

    A variable that the earlier ones determine exactly gets a column of zeros.
    """
    index = jnp.arange(len(cov))
    tolerance = 4 * jnp.finfo(cov.dtype).eps * jnp.abs(cov.diagonal())

    def eliminate(residual_cov: Array, j: Array) -> tuple[Array, Array]:
        has_variance = ~(residual_cov[j, j] <= tolerance[j])  # Unlike `>`, this lets NaN through.
        column = residual_cov[:, j] * lax.rsqrt(jnp.where(has_variance, residual_cov[j, j], 1))
        # Rounding can leave more covariance than the variances allow.
        bound = lax.stop_gradient(jnp.sqrt(jnp.maximum(residual_cov.diagonal(), 0) + tolerance))
        column = jnp.where(has_variance & (index >= j), jnp.clip(column, -bound, bound), 0)
        return residual_cov - jnp.outer(column, column), column

    return loops.scan(eliminate, cov, index)[1].T


class _Covariance(constraints.ParameterFreeConstraint):
    """The symmetric, positive semidefinite matrices, with a tolerance for rounding.

    NumPyro's constraint refuses a singular matrix if rounding has made an eigenvalue negative.
    """

    event_dim = 2

    def __call__(self, x: Array) -> np.ndarray:
        matrix = np.nan_to_num(np.asarray(x, float))
        tolerance = 1e-5 * np.abs(matrix).max((-2, -1))
        is_symmetric = np.abs(matrix - matrix.swapaxes(-1, -2)).max((-2, -1)) <= tolerance
        return is_symmetric & (np.linalg.eigvalsh(matrix)[..., 0] >= -tolerance)

    def __repr__(self) -> str:
        return "symmetric, with no negative eigenvalue"


covariance = _Covariance()


class _FromRoot(transforms.ParameterFreeTransform):
    """Maps the entries of a lower triangular `L` to the covariance `L @ L.T`.

    A row of zeros in `L` has no gradient, so a state without noise stays without it under `fit`.
    """

    domain = constraints.real_vector
    codomain = covariance

    def __call__(self, x: Array) -> Array:
        root = vec_to_tril_matrix(x)
        return root @ root.mT

    def _inverse(self, y: Array) -> Array:
        return matrix_to_tril_vec(jnp.vectorize(lower_root, signature="(s,s)->(s,s)")(y))

    def forward_shape(self, shape: Shape) -> Shape:
        size = math.isqrt(2 * shape[-1])
        return (*shape[:-1], size, size)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2)


biject_to.register(_Covariance, lambda _: _FromRoot())
