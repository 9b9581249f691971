"""Gaps in discrete data under MCMC, against exact enumeration."""

import itertools

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS, Predictive
from scipy import special, stats

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from ardist._numpyro.gibbs import _colouring

NAN = np.nan
COUNTS = np.array([[3, NAN, NAN, 9, 4, NAN, 0], [1, 2, NAN, 6, 5, NAN, NAN]])
GRID, VALUES = np.linspace(-1, 2, 61), np.arange(45)


def run(model, *args, draws=4000, **options):
    kernel = ardist.GapGibbs(NUTS(model))
    mcmc = MCMC(kernel, num_warmup=300, num_samples=draws, progress_bar=False, **options)
    mcmc.run(jax.random.key(0), *args)
    return mcmc


def panel(y, is_opaque=False, total=None):
    lags = networks.AR([0.7], numpyro.sample("intercept", dist.Normal(0.5, 0.5)))
    network = networks.Transformed((lambda x: lags(x)) if is_opaque else lags, jnp.log1p)
    with numpyro.plate("series", 2):
        d = AutoregressiveDistribution(network, heads.Poisson(), 6, prefix=y[:, :1], lengths=[6, 5])
        filled = ardist.observe("y", d, y[:, 1:])
    if total is not None:  # which ties two gaps of different series together
        numpyro.sample("total", dist.Normal(filled[0, 4] + filled[1, 1], 1), obs=total)


def exact(total=None):
    """The posterior means of the intercept and of the five gaps."""

    def step(before, after):
        means = np.exp(GRID[:, None, None] + 0.7 * np.log1p(np.atleast_1d(before))[:, None])
        return stats.poisson.pmf(np.atleast_1d(after), means)

    run = step(3, VALUES).swapaxes(1, 2) * step(VALUES, VALUES) * step(VALUES, 9).swapaxes(1, 2)
    tied = (
        step(4, VALUES).swapaxes(1, 2)
        * step(VALUES, 0)
        * (step(2, VALUES) * step(VALUES, 6).swapaxes(1, 2))
    )
    tied = tied * (1 if total is None else stats.norm.pdf(total, VALUES[:, None] + VALUES))
    blocks = [run, tied, step(5, VALUES)]
    rest = (step(9, 4) * step(1, 2) * step(6, 5)).ravel() * stats.norm.pdf(GRID, 0.5, 0.5)
    weights = rest * np.prod([block.sum((1, 2)) for block in blocks], 0)
    weights /= weights.sum()
    means = [
        weights @ (b.sum(axis) @ VALUES / b.sum((1, 2))) for b in blocks[:2] for axis in (2, 1)
    ]
    return [weights @ GRID, *means, weights @ (blocks[2][:, 0] @ VALUES / blocks[2].sum((1, 2)))]


def assert_is_exact(draws, total=None):
    assert_allclose(draws["intercept"].mean(), exact(total)[0], atol=0.015)
    assert_allclose(draws["y_missing"].mean(0), exact(total)[1:], atol=0.18)


@pytest.fixture(scope="module")
def mcmc():
    return run(panel, COUNTS, draws=3000, num_chains=2, chain_method="vectorized")


@pytest.mark.slow
def test_a_ragged_panel_of_counts(mcmc):
    assert_is_exact(mcmc.get_samples())


@pytest.mark.slow
def test_arviz_and_forecasts(mcmc, key):
    data, draws = ardist.to_arviz(mcmc), mcmc.get_samples()
    assert az.loo(data).n_data_points == 6 and data["sample_stats"]["diverging"].shape == (2, 3000)
    future = Predictive(ardist.forecast(panel, 1), draws)(key, COUNTS)["y_forecast"][:, 1, 0]
    expected = np.exp(draws["intercept"] + 0.7 * np.log1p(draws["y_missing"][:, -1]))
    assert_allclose(future.mean(), expected.mean(), atol=0.12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_opaque", "total", "options"),
    [
        pytest.param(
            True, None, {"num_chains": 2, "chain_method": "parallel"}, marks=pytest.mark.release
        ),
        (False, 12.0, {}),
    ],
)
def test_gaps_that_can_affect_each_other_take_turns(is_opaque, total, options):
    assert_is_exact(
        run(panel, COUNTS, is_opaque, total, draws=30_000, **options).get_samples(), total
    )


@pytest.mark.slow
def test_classes_in_another_order_with_impossible_moves():
    logits = np.array([[0, 0, -np.inf], [-np.inf, 1, 0], [0, -np.inf, 0.5]])
    order, y = [4, 0, 3, 1, 2], np.array([NAN, NAN, 0, 2, 0])
    d = AutoregressiveDistribution(
        networks.Markov(np.maximum(logits, -1e4)), heads.Categorical(3), 5, order=order
    )

    def model():
        numpyro.sample("spare", dist.Normal())
        ardist.observe("y", d, y)

    outcomes = np.array([[a, b, 0, 2, 0] for a, b in itertools.product(range(3), repeat=2)])
    expected = special.softmax(d.log_prob(outcomes))
    draws = np.asarray(run(model).get_samples()["y_missing"])
    assert_allclose(np.bincount(draws @ [3, 1], minlength=9) / len(draws), expected, atol=0.03)


def test_colours_keep_apart_only_the_gaps_that_can_meet():
    series, steps = np.array([0, 0, 0, 0, 1]), np.array([1, 2, 3, 9, 2])
    assert _colouring(series, steps, 1).tolist() == [0, 1, 0, 0, 0]
    assert _colouring(series, steps, np.inf).tolist() == [0, 1, 2, 3, 0]


@pytest.mark.slow
def test_mistakes(key):
    with pytest.raises(ValueError, match=r"5 NaN.*ardist\.GapGibbs\(NUTS\(model\)\)"):
        MCMC(NUTS(panel), num_warmup=1, num_samples=1).run(key, COUNTS)
    with pytest.raises(ValueError, match="found no discrete gap"):
        run(panel, np.nan_to_num(COUNTS))
    with pytest.raises(ValueError, match=r"`y` holds 2\.5"):
        run(panel, np.where(COUNTS == 9, 2.5, COUNTS))
    with pytest.raises(TypeError, match="must be a NUTS or HMC"):
        ardist.GapGibbs(panel)


@pytest.mark.slow
def test_a_weight_for_each_series():
    weights = np.array([1.0, 3])

    def model():
        d = AutoregressiveDistribution(networks.AR([], np.log(4)), heads.Poisson(), 2)
        with numpyro.plate("series", 2), numpyro.handlers.scale(scale=weights):
            numpyro.sample("spare", dist.Normal())
            ardist.observe("y", d, np.array([[3, NAN], [5, NAN]]))

    masses = stats.poisson.pmf(VALUES, 4) ** weights[:, None]
    squares = (run(model).get_samples()["y_missing"] - 4) ** 2
    assert_allclose(squares.mean(0), masses @ (VALUES - 4) ** 2 / masses.sum(1), rtol=0.1)
