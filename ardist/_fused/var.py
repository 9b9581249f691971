"""A VAR whose coefficients are whitened once, in place of every row's error."""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from .._core.event import Event
from .._core.fused import fuses
from ..heads import MultivariateGaussian
from ..heads._special import LOG_ROOT_2PI
from ..networks import VAR
from ..networks._lags import delay

# Up to here, the call of `solve_triangular` costs more than its arithmetic: it makes the gradient
# of a VAR(2) of 3 take 1.4 to 3 times as long.
_FEW_VARIABLES = 5


def _substitute(factor: Float[Array, "size size"], rows: Float[Array, "size n"]) -> list[Array]:
    """The rows of `solve_triangular(factor, rows, lower=True)`."""
    solved: list[Array] = []
    for k, row in enumerate(rows):
        known = sum(factor[k, j] * earlier for j, earlier in enumerate(solved))
        solved.append((row - known) / factor[k, k])
    return solved


@fuses(VAR, MultivariateGaussian)
def whitened(event: Event[VAR, MultivariateGaussian], x: Array) -> Float[Array, ""]:
    network, size, factor = event.network, event.head.size, event.head.scale_tril
    if event.steps < size or factor is None:  # Then the errors are fewer than the coefficients.
        return event.sum_of_terms(x)
    dtype = jnp.result_type(x, network.coef, factor)
    coef, scale_tril = network.coef.astype(dtype), factor.astype(dtype)

    def squares(rows: Array, first: int) -> Array:
        centre = jax.lax.stop_gradient(rows.mean(0))  # or data far from zero would lose digits
        by_lag = [(delay(rows, lag)[first:] - centre).T for lag in range(len(coef) + 1)]
        data = jnp.vstack([*by_lag, jnp.ones(len(rows) - first, rows.dtype)])
        identity = jnp.eye(size, dtype=rows.dtype)
        error_at_centre = (identity - coef.sum(0)) @ centre - network.intercept
        to_errors = jnp.hstack([identity, *-coef, error_at_centre[:, None]])
        if network.covariate_coef is not None:
            data = jnp.vstack([data, event.inputs()["covariates"][first:].T])
            to_errors = jnp.hstack([to_errors, -network.covariate_coef])
        if size > _FEW_VARIABLES:
            return ((solve_triangular(scale_tril, to_errors, lower=True) @ data) ** 2).sum(0)
        return sum((row @ data) ** 2 for row in _substitute(scale_tril, to_errors))  # type: ignore[return-value]

    log_constant = (jnp.log(scale_tril.diagonal()) + LOG_ROOT_2PI).sum()
    return event.masked(-0.5 * event.over_rows(squares, x) - log_constant).sum()
