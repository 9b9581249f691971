"""Smooths the states and draws the missing values, given all the observed values.

The algorithms are those of Durbin and Koopman (2002 and 2012).
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._util import loops
from ._diffuse import Regression, regress
from ._kalman import Model, Rows, Start, advance_mean, loadings, means, update_mean


def _advance_transposed(model: Model, row: Rows, score: Array) -> Array:
    """Applies the transpose of the row's transition matrix to `score`."""
    return jax.linear_transpose(model(row.covariates).advance, score)(score)[0]


def _smoothed_means(
    model: Model, rows: Rows, regression: Regression, mean: Array, y: Array, adds_drift: bool = True
) -> tuple[Float[Array, "rows S"], Float[Array, "rows K"]]:
    """Returns the smoothed means of the states and the values, given the first state's `mean`."""
    _, (predicted, states) = means(model, rows, regression.gains, mean, y, adds_drift)

    def step(score: Array, row_inputs: tuple) -> tuple[Array, tuple[Array, Array]]:
        # `score` is the gradient of the later values' log density with respect to this row's state.
        row, gains, whitening, loading, error, state = row_inputs
        smoothing_error = whitening.T @ (whitening @ error) - gains.gain @ score
        score = score + smoothing_error @ loading
        state = state + gains.cov @ score
        value = loading @ state + model(row.covariates).observation_cov @ smoothing_error
        return _advance_transposed(model, row, score), (state, value)

    by_row = rows, regression.gains, regression.whiteners, loadings(model, rows, len(y))
    final_score = jnp.zeros_like(states[0])
    return loops.scan(step, final_score, (*by_row, y - predicted, states), reverse=True)[1]


def _posterior_means(
    model: Model, rows: Rows, start: Start, regression: Regression, y: Array
) -> tuple[Array, Array]:
    """Returns the smoothed means of the states and values, with the diffuse states estimated."""
    _, (predicted, _) = means(model, rows, regression.gains, start.mean, y)
    mean = start.mean + start.diffuse @ regression.estimate(y - predicted)
    return _smoothed_means(model, rows, regression, mean, y)


def marginals(
    model: Model, rows: Rows, start: Start, y: Float[Array, "rows K"]
) -> tuple[Float[Array, "rows S"], Float[Array, "rows S S"]]:
    """Returns the mean and the covariance of each row's state, given all the observed values."""
    regression = regress(model, rows, start, len(y))

    def step(information: Array, row_inputs: tuple) -> tuple[Array, Array]:
        row, gains, whitening, loading = row_inputs
        projected = information - information @ gains.gain.T @ loading
        information = (
            projected
            - loading.T @ (gains.gain @ projected)
            + (whitening @ loading).T @ (whitening @ loading)
        )
        earlier_information = _advance_transposed(
            model, row, _advance_transposed(model, row, information).T
        )
        return (
            earlier_information + earlier_information.T
        ) / 2, gains.cov - gains.cov @ information @ gains.cov

    def response(direction: Array) -> Array:
        return _smoothed_means(
            model, rows, regression, direction, jnp.zeros_like(y), adds_drift=False
        )[0]

    by_row = rows, regression.gains, regression.whiteners, loadings(model, rows, len(y))
    _, covs = loops.scan(step, jnp.zeros_like(regression.cov), by_row, reverse=True)
    # The uncertainty about the diffuse states adds to every row's covariance.
    diffuse_roots = jax.vmap(response, 1, -1)(start.diffuse @ regression.root)
    return _posterior_means(model, rows, start, regression, y)[
        0
    ], covs + diffuse_roots @ diffuse_roots.mT


def draw(
    key: PRNGKeyArray, model: Model, rows: Rows, start: Start, y: Float[Array, "rows K"]
) -> Float[Array, "rows K"]:
    """Draws all the values jointly, given the observed ones.

    This is the simulation smoother. The difference between a simulated series and its smoothed mean
    has the same distribution as the difference between the true series and the data's smoothed
    mean. So the draw is the data's smoothed mean plus the simulated difference.
    """
    gains = regress(model, rows._replace(observed=None), start, len(y)).gains
    errors = jnp.linalg.cholesky(gains.variance) @ jax.random.normal(key, (*y.shape, 1), y.dtype)

    def step(mean: Array, row_inputs: tuple[Rows, Array, Array]) -> tuple[Array, Array]:
        row, gain, error = row_inputs
        dynamics = model(row.covariates)
        mean = advance_mean(dynamics, row, mean, adds_drift=False)
        return update_mean(gain, mean, error), dynamics.observe(mean) + error

    _, simulated = loops.scan(
        step, jnp.zeros_like(gains.gain[0, 0]), (rows, gains.gain, errors[..., 0])
    )
    regression = regress(model, rows, start, len(y))
    return simulated + _posterior_means(model, rows, start, regression, y - simulated)[1]
