"""States and missing values given all the observed ones (Durbin and Koopman, 2002 and 2012)."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._util import loops
from ._diffuse import Regression, regress
from ._kalman import Model, Rows, Start, advance_mean, loadings, means, update_mean


def _advance_transposed(model: Model, row: Rows, score: Array) -> Array:
    """The transpose of `advance`."""
    return jax.linear_transpose(model(row.covariates).advance, score)(score)[0]


def _smoothed(
    model: Model, rows: Rows, found: Regression, mean: Array, y: Array, drifts: bool = True
) -> tuple[Float[Array, "rows S"], Float[Array, "rows K"]]:
    """The means of the states and of the values, given `y` and the first state's mean."""
    _, (predicted, states) = means(model, rows, found.gains, mean, y, drifts)

    def step(score: Array, given: tuple) -> tuple[Array, tuple[Array, Array]]:
        # `score` is the gradient of the later values' log density in this row's state.
        row, gains, white, loading, error, state = given
        smoothing_error = white.T @ (white @ error) - gains.gain @ score
        score = score + smoothing_error @ loading
        state = state + gains.cov @ score
        value = loading @ state + model(row.covariates).observation_cov @ smoothing_error
        return _advance_transposed(model, row, score), (state, value)

    by_row = rows, found.gains, found.whiteners, loadings(model, rows, len(y))
    start = jnp.zeros_like(states[0])
    return loops.scan(step, start, (*by_row, y - predicted, states), reverse=True)[1]


def _given_all(
    model: Model, rows: Rows, start: Start, found: Regression, y: Array
) -> tuple[Array, Array]:
    _, (predicted, _) = means(model, rows, found.gains, start.mean, y)
    mean = start.mean + start.diffuse @ found.estimate(y - predicted)
    return _smoothed(model, rows, found, mean, y)


def marginals(
    model: Model, rows: Rows, start: Start, y: Float[Array, "rows K"]
) -> tuple[Float[Array, "rows S"], Float[Array, "rows S S"]]:
    """Each state's mean and covariance."""
    found = regress(model, rows, start, len(y))

    def step(information: Array, given: tuple) -> tuple[Array, Array]:
        row, gains, white, loading = given
        kept = information - information @ gains.gain.T @ loading
        information = (
            kept - loading.T @ (gains.gain @ kept) + (white @ loading).T @ (white @ loading)
        )
        earlier = _advance_transposed(model, row, _advance_transposed(model, row, information).T)
        return (earlier + earlier.T) / 2, gains.cov - gains.cov @ information @ gains.cov

    def response(direction: Array) -> Array:
        return _smoothed(model, rows, found, direction, jnp.zeros_like(y), drifts=False)[0]

    by_row = rows, found.gains, found.whiteners, loadings(model, rows, len(y))
    _, covs = loops.scan(step, jnp.zeros_like(found.cov), by_row, reverse=True)
    spreads = jax.vmap(response, 1, -1)(start.diffuse @ found.root)
    return _given_all(model, rows, start, found, y)[0], covs + spreads @ spreads.mT


def draw(
    key: PRNGKeyArray, model: Model, rows: Rows, start: Start, y: Float[Array, "rows K"]
) -> Float[Array, "rows K"]:
    """All the values, drawn jointly given the observed ones.

    A series drawn from the model differs from its own smoothed mean as the truth does from the
    data's. So that difference is added to the data's smoothed mean.
    """
    gains = regress(model, rows._replace(observed=None), start, len(y)).gains
    errors = jnp.linalg.cholesky(gains.variance) @ jax.random.normal(key, (*y.shape, 1), y.dtype)

    def step(mean: Array, given: tuple[Rows, Array, Array]) -> tuple[Array, Array]:
        row, gain, error = given
        dynamics = model(row.covariates)
        mean = advance_mean(dynamics, row, mean, drifts=False)
        return update_mean(gain, mean, error), dynamics.observe(mean) + error

    _, simulated = loops.scan(
        step, jnp.zeros_like(gains.gain[0, 0]), (rows, gains.gain, errors[..., 0])
    )
    found = regress(model, rows, start, len(y))
    return simulated + _given_all(model, rows, start, found, y - simulated)[1]
