"""Covariance matrices that may be singular: their constraint and their root."""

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
    """The Cholesky factor, with a column of zeros wherever no variance is left."""
    index, least = jnp.arange(len(cov)), 4 * jnp.finfo(cov.dtype).eps * jnp.abs(cov.diagonal())

    def eliminate(rest: Array, j: Array) -> tuple[Array, Array]:
        is_left = ~(rest[j, j] <= least[j])  # so that NaN passes through
        column = rest[:, j] * lax.rsqrt(jnp.where(is_left, rest[j, j], 1))
        # Rounding can leave more covariance than the variances allow.
        bound = lax.stop_gradient(jnp.sqrt(jnp.maximum(rest.diagonal(), 0) + least))
        column = jnp.where(is_left & (index >= j), jnp.clip(column, -bound, bound), 0)
        return rest - jnp.outer(column, column), column

    return loops.scan(eliminate, cov, index)[1].T


class _Covariance(constraints.ParameterFreeConstraint):
    """NumPyro's own refuses a singular matrix whose rounding makes an eigenvalue negative."""

    event_dim = 2

    def __call__(self, x: Array) -> np.ndarray:
        matrix = np.nan_to_num(np.asarray(x, float))
        slack = 1e-5 * np.abs(matrix).max((-2, -1))
        is_symmetric = np.abs(matrix - matrix.swapaxes(-1, -2)).max((-2, -1)) <= slack
        return is_symmetric & (np.linalg.eigvalsh(matrix)[..., 0] >= -slack)

    def __repr__(self) -> str:
        return "symmetric, with no negative eigenvalue"


covariance = _Covariance()


class _FromRoot(transforms.ParameterFreeTransform):
    """A row of zeros has no gradient, so `fit` leaves a state without noise as it is."""

    domain, codomain = constraints.real_vector, covariance

    def __call__(self, x: Array) -> Array:
        root = vec_to_tril_matrix(x)
        return root @ root.mT

    def _inverse(self, y: Array) -> Array:
        return matrix_to_tril_vec(jnp.vectorize(lower_root, signature="(s,s)->(s,s)")(y))

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], *[math.isqrt(2 * shape[-1])] * 2)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2)


biject_to.register(_Covariance, lambda _: _FromRoot())
