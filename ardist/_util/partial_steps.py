"""A vector step of which only some entries are observed: their density, and the others' draws."""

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
    """A step's entries as a batch of scalars, for their residuals."""
    if step.event_shape and not _has_independent_entries(step):
        raise NotImplementedError(
            f"`residuals` needs scalar steps or independent entries, but these have shape "
            f"{step.event_shape} and depend on each other. Use `conditionals`, or "
            "`plots.calibration`."
        )
    return step.base_dist if step.event_shape else step


def has_marginals(step: Distribution) -> bool:
    return isinstance(step, _ELLIPTICAL) or _has_independent_entries(step)


def require_marginals(step: Distribution) -> None:
    if not has_marginals(step):
        raise NotImplementedError(
            f"A step is partly missing, but a {type(step).__name__} cannot be conditioned on some "
            "of its entries, as a normal, a t or independent entries can. Mark all of each such "
            "step as missing."
        )


def _factorised(tril: Array, observed: Array) -> tuple[Array, Array, Array]:
    """Each entry's scale, and the observed rows of `tril` over those as `root @ basis.T`.

    The columns of `basis` are orthonormal, or 0 for a missing entry, whose `root` is 1. A Cholesky
    factor of the covariance would lose twice as many digits if entries are highly correlated.
    """
    scales = jax.lax.stop_gradient(jnp.abs(tril).max(-1))  # so that no square overflows
    seen = jnp.where(observed[:, None], tril / scales[:, None], 0)
    basis, upper = jnp.linalg.qr(jnp.vstack([seen.T, jnp.diag(~observed)]))
    return scales, upper.T, basis[: len(tril)]


def _whitened(error: Array, scales: Array, root: Array, observed: Array) -> Array:
    return solve_triangular(root, jnp.where(observed, error / scales, 0), lower=True)


def _distance_and_log_det(error: Array, tril: Array, observed: Array) -> tuple[Array, Array]:
    """The squared Mahalanobis distance of the observed entries, and the log of their volume."""
    scales, root, _ = _factorised(tril, observed)
    sds = jnp.abs(root.diagonal()) * jnp.where(observed, scales, 1)
    return (_whitened(error, scales, root, observed) ** 2).sum(), jnp.log(sds).sum()


def marginal_log_prob(
    step: Distribution, value: Array, observed: Bool[Array, "*batch size"]
) -> Float[Array, "*batch"]:
    """The log density of the `observed` entries. The others must be in the support too."""
    require_marginals(step)
    if _has_independent_entries(step):
        terms = jnp.where(observed, step.base_dist.log_prob(value), 0)
        return terms.sum(range(-step.event_dim, 0))
    measure = jnp.vectorize(_distance_and_log_det, signature="(k),(k,k),(k)->(),()")
    squared, log_det = measure(value - step.loc, step.scale_tril, observed)
    size = observed.sum(-1)
    if isinstance(step, dist.MultivariateStudentT):
        df, size = jnp.broadcast_arrays(step.df, size)
        peak = student_log_density_at_mode(df, size)
        return peak - log_det - (df + size) / 2 * jnp.log1p(squared / df)
    is_proper = jnp.isfinite(step.scale_tril.diagonal(0, -2, -1)).all(-1)
    return jnp.where(is_proper, -squared / 2 - log_det - size * LOG_ROOT_2PI, -jnp.inf)


def completed(
    key: PRNGKeyArray, step: Distribution, value: Array, observed: Bool[Array, " size"]
) -> Array:
    """One step's `value`, with a draw of each other entry given the `observed` ones."""
    if _has_independent_entries(step):
        return jnp.where(observed, value, step.sample(key))
    noise_key, scale_key = jax.random.split(key)
    scales, root, basis = _factorised(step.scale_tril, observed)
    white = _whitened(value - step.loc, scales, root, observed)
    # The observed entries fix the noise along `basis`, and leave the rest of it free.
    free = jax.random.normal(noise_key, value.shape, white.dtype)
    free -= matmul(basis, matmul(free, basis))
    if isinstance(step, dist.MultivariateStudentT):
        chi_square = 2 * jax.random.gamma(scale_key, (step.df + observed.sum()) / 2)
        free *= jnp.sqrt((step.df + (white**2).sum()) / chi_square)
    return jnp.where(
        observed, value, step.loc + matmul(step.scale_tril, matmul(basis, white) + free)
    )
