"""What fails under `jit` comes out as NaN, inf or -1. No result may hold those."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, BarkerMH

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks
from tests.catalog import ar1

KEY = jax.random.key(0)
pytestmark = pytest.mark.filterwarnings("ignore:Every draw gives|.*step.s. of|`backtest` did not")


def run(build, y, observe=lambda name, d, y: numpyro.sample(name, d, obs=y)):
    """The draws of `u` are uniform on (0, 1), as far as the data allow."""

    def model(y):
        observe("y", build(numpyro.sample("u", dist.Uniform())), y)

    mcmc = MCMC(BarkerMH(model), num_warmup=40, num_samples=40, progress_bar=False)
    mcmc.run(KEY, y)
    return mcmc


def counts(coef, intercept):
    network = networks.Transformed(networks.AR([coef], intercept), jnp.log1p)
    return lambda u: AutoregressiveDistribution(network, heads.NegativeBinomial(1 + u), 4)


@pytest.mark.slow
def test_one_step_counts_past_int32():
    mcmc = run(counts(0.0, np.log(1.5e9)), np.full(4, 10**9))
    with pytest.raises(ValueError, match=r"one-step draws of 'y'.* is -1\..*enable_x64\(\)"):
        ardist.to_arviz(mcmc)


@pytest.mark.release
def test_the_same_counts_in_int64(x64):
    mcmc = run(counts(0.0, np.log(1.5e9)), np.full(4, 10**9))
    draws = ardist.to_arviz(mcmc, horizon=20)["predictions"]["y"]
    assert draws.min() >= 0 and draws.max() > 2**31 and abs(draws.mean() / 1.5e9 - 1) < 0.15


@pytest.mark.slow
def test_forecasts_of_counts_past_int32():
    mcmc = run(counts(3.0, 5.0), np.ones(4, int))
    with pytest.raises(ValueError, match=r"forecast of 'y'.*int32.*enable_x64\(\)"):
        ardist.to_arviz(mcmc, horizon=3)
    with pytest.raises(ValueError, match=r"forecast from step 1 of 'y'.*enable_x64\(\)"):
        ardist.backtest(KEY, mcmc, min_observations=1, horizon=3, progress=False)


def test_an_explosive_forecast():
    mcmc = run(lambda u: ar1(10 + u, prefix=[0.1]), np.array([1.0, 10, 105, 1100]))
    with pytest.raises(ValueError, match=r"forecast of 'y'.*inf\..*overflows"):
        ardist.to_arviz(mcmc, horizon=50)


@pytest.mark.slow
def test_minus_one_is_a_value_where_the_support_holds_it():
    def build(u):
        return AutoregressiveDistribution(
            networks.AR([u]), lambda loc: dist.DiscreteUniform(-2, 1), 4
        )

    data = ardist.to_arviz(run(build, np.array([-1, 0, 1, -1])), horizon=2)
    for group in ("posterior_predictive", "predictions"):
        assert set(np.unique(data[group]["y"])) == {-2, -1, 0, 1}


def trend(u):
    f = filters.Trend(u)
    return AutoregressiveDistribution(f, f.head, 4, prefix=np.zeros((2, 1)), lengths=[4, 2])


@pytest.mark.slow
def test_gaps_and_padding_are_no_failures_but_an_invalid_draw_is():
    y = np.array([[1, np.nan, 2, 1], [1, 2, np.nan, np.nan]])
    mcmc = run(trend, y, ardist.observe)
    data = ardist.to_arviz(mcmc, smooth=True, horizon=1)
    assert data["log_likelihood"]["y"].shape == (1, 40, 5)
    mcmc.get_samples(True)["u"] = mcmc.get_samples(True)["u"].at[0, 7].set(np.nan)
    for what, options in {"log-likelihood": {}, "smoothed level": {"smooth": True}}.items():
        with pytest.raises(ValueError, match=f"{what} of 'y' failed at . of .* is nan"):
            ardist.to_arviz(mcmc, **options)


@pytest.mark.slow
def test_a_masked_series_has_no_forecast():
    y = np.array([[1.0, 2, 1, 0], [np.nan] * 4])
    mcmc = run(lambda u: ar1(u, prefix=[1.0], validate_args=False).mask([True, False]), y)
    draws = ardist.to_arviz(mcmc, horizon=2)["predictions"]["y"]
    assert np.isfinite(draws[:, :, 0]).all() and np.isnan(draws[:, :, 1]).all()


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(az, "lfo_cv"), reason="ArviZ is older than 1.3")
def test_lfo_does_not_skip_a_term_that_failed():
    """The last term is NaN wherever `u` is under a half, which only the last value rules out."""

    def build(u):
        def head(out, position):
            scale = jnp.where((position == 3) & (u < 0.5), jnp.nan, 1.0)
            return dist.Normal(out, scale, validate_args=False)

        return AutoregressiveDistribution(networks.AR([0.0]), head, 4)

    with pytest.raises(ValueError, match=r"log-likelihood of 'y' failed.* is nan"):
        ardist.lfo(KEY, run(build, np.full(4, 0.3)), min_observations=3, progress=False)
