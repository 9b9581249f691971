"""Handles a vector step of which only some entries are observed.

It scores the observed entries by their marginal density, and draws the missing ones given them.
That is possible for a multivariate normal, a multivariate t, and independent entries.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from numpyro.distributions import Distribution

from .arrays import matmul
from .special import LOG_ROOT_2PI, student_log_density_at_mode

_ELLIPTICAL = dist.MultivariateNormal, dist.LowRankMultivariateNormal, dist.MultivariateStudentT


def _has_independent_entries(step: Distribution) -> bool:
    return isinstance(step, dist.Independent) and not step.base_dist.event_shape


def entries_of(step: Distribution) -> Distribution:
    """Returns the entries of a step as a batch of scalar distributions, for their residuals."""
    if step.event_shape and not _has_independent_entries(step):
        raise NotImplementedError(
            f"`residuals` needs scalar steps or independent entries, but each step has shape "
            f"{step.event_shape} and its entries depend on each other. Use `conditionals`, or "
            "`plots.calibration`."
        )
    return step.base_dist if step.event_shape else step


def has_marginals(step: Distribution) -> bool:
    """Returns True if this module can compute the marginal of any subset of the step's entries."""
    return isinstance(step, _ELLIPTICAL) or _has_independent_entries(step)


def require_marginals(step: Distribution) -> None:
    if not has_marginals(step):
        raise NotImplementedError(
            f"A step is partly missing, but a {type(step).__name__} cannot be conditioned on some "
            "of its entries. Only a normal, a t or independent entries can. Mark every entry of "
            "each partly missing step as missing."
        )


def _factorise_observed(tril: Array, is_observed: Array) -> tuple[Array, Array, Array]:
    """Factorises the covariance of the observed entries, given the Cholesky factor of all entries.

    It uses a QR decomposition of the observed rows of `tril`. Forming their covariance and taking
    its Cholesky factor would lose twice as many digits if the entries are highly correlated.

    Returns:
        `scales`, `root` and `basis`, such that `root @ basis.T` has the observed rows of
        `tril / scales[:, None]`. `root` is lower triangular, and the columns of `basis` are
        orthonormal. A missing entry has a column of zeros in `basis`, and 1 or -1 on the diagonal
        of `root`.
    """
    scales = jax.lax.stop_gradient(jnp.abs(tril).max(-1))  # Scaled rows have no huge squares.
    observed_rows = jnp.where(is_observed[:, None], tril / scales[:, None], 0)
    basis, upper = jnp.linalg.qr(jnp.vstack([observed_rows.T, jnp.diag(~is_observed)]))
    return scales, upper.T, basis[: len(tril)]


def _whitened(error: Array, scales: Array, root: Array, is_observed: Array) -> Array:
    """Returns the observed errors, decorrelated and scaled to unit size. Missing ones are 0."""
    return solve_triangular(root, jnp.where(is_observed, error / scales, 0), lower=True)


def _distance_and_log_det(error: Array, tril: Array, is_observed: Array) -> tuple[Array, Array]:
    """Returns the observed entries' squared Mahalanobis distance, and `log det` of their factor."""
    scales, root, _ = _factorise_observed(tril, is_observed)
    sds = jnp.abs(root.diagonal()) * jnp.where(is_observed, scales, 1)
    return (_whitened(error, scales, root, is_observed) ** 2).sum(), jnp.log(sds).sum()


def marginal_log_prob(
    step: Distribution, value: Array, observed: Bool[Array, "*batch size"]
) -> Float[Array, "*batch"]:
    """Returns the marginal log density of the `observed` entries of `value`.

    The missing entries do not affect the result, but they must hold values within the support.
    """
    require_marginals(step)
    if _has_independent_entries(step):
        terms = jnp.where(observed, step.base_dist.log_prob(value), 0)
        return terms.sum(range(-step.event_dim, 0))
    distance_and_log_det = jnp.vectorize(_distance_and_log_det, signature="(k),(k,k),(k)->(),()")
    squared_distance, log_det = distance_and_log_det(value - step.loc, step.scale_tril, observed)
    size = observed.sum(-1)
    if isinstance(step, dist.MultivariateStudentT):
        df, size = jnp.broadcast_arrays(step.df, size)
        log_peak = student_log_density_at_mode(df, size)
        return log_peak - log_det - (df + size) / 2 * jnp.log1p(squared_distance / df)
    is_proper = jnp.isfinite(step.scale_tril.diagonal(0, -2, -1)).all(-1)
    return jnp.where(is_proper, -squared_distance / 2 - log_det - size * LOG_ROOT_2PI, -jnp.inf)


def sample_missing_entries(
    key: PRNGKeyArray, step: Distribution, value: Array, observed: Bool[Array, " size"]
) -> Array:
    """Returns one step's `value`, with its missing entries drawn given the `observed` ones."""
    if _has_independent_entries(step):
        return jnp.where(observed, value, step.sample(key))
    noise_key, scale_key = jax.random.split(key)
    scales, root, basis = _factorise_observed(step.scale_tril, observed)
    whitened_errors = _whitened(value - step.loc, scales, root, observed)
    # A step is `loc + scale_tril @ noise`. The observed entries fix the noise along `basis`, and
    # leave it free in the other directions.
    free_noise = jax.random.normal(noise_key, value.shape, whitened_errors.dtype)
    free_noise -= matmul(basis, matmul(free_noise, basis))
    if isinstance(step, dist.MultivariateStudentT):
        chi_square = 2 * jax.random.gamma(scale_key, (step.df + observed.sum()) / 2)
        free_noise *= jnp.sqrt((step.df + (whitened_errors**2).sum()) / chi_square)
    noise = matmul(basis, whitened_errors) + free_noise
    return jnp.where(observed, value, step.loc + matmul(step.scale_tril, noise))
