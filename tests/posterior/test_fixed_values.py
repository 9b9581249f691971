"""What a fit held fixed is replayed as it was, from the fit itself and from its file."""

from types import SimpleNamespace

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from numpyro.contrib.module import random_eqx_module
from numpyro.infer import MCMC, NUTS, SVI, BarkerMH, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, TimeSeries, heads, networks

KEY, Y = jax.random.key(3), np.array([4.0, 6, 5.5, 3, 5, 7])


def observe_around(mean):
    scale = numpyro.sample("scale", dist.LogNormal(1, 0.1))
    numpyro.deterministic("mean", mean)
    d = AutoregressiveDistribution(networks.AR([], mean), heads.Gaussian(scale), len(Y))
    numpyro.sample("y", d, obs=Y)


def random_start():
    observe_around(numpyro.param("p", lambda key: {"a": 10 * jax.random.uniform(key)})["a"])


def random_feature():
    observe_around(10 * jax.random.uniform(numpyro.prng_key()))


def run(kernel, **options):
    mcmc = MCMC(kernel, num_warmup=5, num_samples=4, progress_bar=False, **options)
    mcmc.run(KEY)
    return mcmc


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Every draw gives")
@pytest.mark.parametrize("model", [random_start, random_feature])
def test_a_random_value_is_the_one_that_nuts_used(model, tmp_path):
    mcmc = run(NUTS(model, max_tree_depth=2), num_chains=2, chain_method="vectorized")
    draws = mcmc.get_samples(group_by_chain=True)
    expected = stats.norm.logpdf(Y, draws["mean"][..., None], draws["scale"][..., None])
    ardist.to_arviz(mcmc).to_netcdf(tmp_path / "fit.nc")
    saved = az.from_netcdf(tmp_path / "fit.nc")
    for fit in (saved, ardist.to_arviz(saved, model=model)):
        assert_allclose(fit["log_likelihood"]["y"], expected, rtol=1e-4)


@pytest.mark.slow
def test_a_random_start_that_cannot_be_recovered_is_named():
    """Chains that run one after another each draw a start, and the kernel keeps the last."""
    for mcmc in (
        run(BarkerMH(random_start)),
        run(NUTS(random_start, max_tree_depth=2), num_chains=2, chain_method="sequential"),
    ):
        with pytest.raises(ValueError, match=r"sites \['p'\] start at random"):
            ardist.to_arviz(mcmc)


def test_draws_that_were_saved_without_a_parameter_are_refused():
    saved = SimpleNamespace(posterior=xr.Dataset({"scale": (["chain", "draw"], np.ones((1, 2)))}))
    with pytest.raises(ValueError, match=r"sites \['p'\], but the fit does not hold"):
        ardist.to_arviz(saved, model=random_start)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Every draw gives|.*step.s. of")
def test_the_unused_start_of_a_module_with_priors_needs_no_value():
    def model():
        network = random_eqx_module("net", networks.AR(jnp.zeros(1)), dist.Normal(0, 0.1))
        numpyro.sample("y", AutoregressiveDistribution(network, heads.Gaussian(3.0), 6), obs=Y)

    mcmc = run(BarkerMH(model))
    fit = ardist.to_arviz(mcmc)
    again = ardist.to_arviz(SimpleNamespace(posterior=fit.posterior), model=model)
    assert again["log_likelihood"]["y"].equals(fit["log_likelihood"]["y"])


def running_mean(data):
    """Training moves the state to the data's mean, and the parameter to 0."""
    state = numpyro.primitives.mutable("running", {"mean": jnp.zeros(())})
    mean, state["mean"] = state["mean"], (state["mean"] + jnp.nanmean(data.values)) / 2
    mean += numpyro.sample("error", dist.Normal(0, 0.01))
    ardist.observe("y", dist.Normal(mean * jnp.ones(len(data)), 0.01), data)


def nested_parameter(data):
    mean = numpyro.param("p", {"mean": 0.0})["mean"] + numpyro.sample("error", dist.Normal(0, 0.01))
    ardist.observe("y", dist.Normal(mean), data)


@pytest.mark.slow
@pytest.mark.parametrize("model", [running_mean, nested_parameter])
def test_what_svi_trained_is_replayed_and_is_trained_again_in_a_refit(model):
    data, optimizer = TimeSeries(Y), numpyro.optim.Adam(lambda step: 0.3 * 0.98**step)
    svi = SVI(model, AutoNormal(model, init_scale=0.01), optimizer, Trace_ELBO())
    result = svi.run(KEY, 400, data, progress_bar=False)
    state, options = jax.tree.map(np.copy, result.state.mutable_state), {"model_args": (data,)}
    fit = ardist.to_arviz(svi, svi_result=result, horizon=1, **options)
    for forecast in (fit, ardist.to_arviz(fit, model=model, horizon=1, **options)):
        assert_allclose(forecast["predictions"]["y"].mean(), Y.mean(), atol=0.1)
    options |= {"svi_result": result, "num_steps": 400, "progress": False}
    draws = ardist.backtest(KEY, svi, min_observations=4, stride=9, **options)["draws"]
    assert_allclose(draws.mean(), Y[:4].mean(), atol=0.1)
    assert result.state.mutable_state == state
