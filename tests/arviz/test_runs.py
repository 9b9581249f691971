"""Whatever NumPyro ran, ArviZ gets. The oracle is ArviZ's own converter, on plain data."""

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from numpyro import infer
from numpyro.infer.hmc import HMCState
from scipy import stats

import ardist
from tests.catalog import ar1, release_except

SERIES = pd.Series(np.asarray(ar1(0.8, 11).sample(jax.random.key(1)), float))


def model(y=SERIES, with_switch=False):
    with numpyro.plate("lag", 1):
        phi = numpyro.sample("phi", dist.Normal())
    if with_switch:
        phi = phi * numpyro.sample("on", dist.Bernoulli(0.5))
    numpyro.sample("y", ar1(phi[0], 10, prefix=y[:1]), obs=y[1:])
    numpyro.sample("z", dist.Normal(phi[0]), obs=0.5)


def run(kernel, *args, extra_fields=(), **options):
    mcmc = infer.MCMC(kernel, num_warmup=30, num_samples=31, progress_bar=False, **options)
    # NumPyro can collect the field `rng_key` only for a key of the old style.
    mcmc.run(jax.random.PRNGKey(0), *args, extra_fields=extra_fields)
    return mcmc


def assert_scores_its_own_draws(mcmc):
    data, draws = ardist.to_arviz(mcmc), mcmc.get_samples(group_by_chain=True)
    phi = draws["phi"] * draws.get("on", np.ones(()))[..., None]
    assert_allclose(data["posterior"]["phi"], draws["phi"])
    expected = stats.norm.logpdf(SERIES.values[1:], phi * SERIES.values[:-1])
    assert_allclose(data["log_likelihood"]["y"], expected, rtol=1e-4)
    return data


@pytest.mark.slow
def test_every_extra_field():
    fields = (*HMCState._fields, "adapt_state.step_size", "adapt_state.inverse_mass_matrix")
    mcmc = run(infer.NUTS(model, max_tree_depth=2), extra_fields=fields)
    ours = assert_scores_its_own_draws(mcmc)["sample_stats"]
    assert ours["reached_max_tree_depth"].any() and ours["rng_key"].shape == (1, 31, 2)
    plain = [field for field in fields if field not in ("r", "rng_key", "trajectory_length")]
    theirs = run(infer.NUTS(model, max_tree_depth=2), SERIES.values, extra_fields=plain)
    for name, expected in az.from_numpyro(theirs)["sample_stats"].data_vars.items():
        xr.testing.assert_allclose(ours[name], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", release_except(["vectorized"], ["vectorized", "sequential", "parallel"])
)
def test_thinning_and_each_chain_method(method):
    options = {"num_chains": 2, "thinning": 4, "chain_method": method}
    data = assert_scores_its_own_draws(
        run(infer.NUTS(model), extra_fields=["num_steps"], **options)
    )
    assert data["sample_stats"]["n_steps"].shape == data["log_likelihood"]["z"].shape == (2, 7)


ENSEMBLE = {"num_chains": 4, "chain_method": "vectorized"}
KERNELS = {
    "HMC": lambda: run(infer.HMC(model, num_steps=3, trajectory_length=None, step_size=0.1)),
    "BarkerMH": lambda: run(infer.BarkerMH(model), extra_fields=["accept_prob"]),
    "SA": lambda: run(infer.SA(model), extra_fields=["potential_energy", "adapt_state"]),
    "AIES": lambda: run(infer.AIES(model), **ENSEMBLE),
    "ESS": lambda: run(infer.ESS(model), **ENSEMBLE),
    "MixedHMC": lambda: run(infer.MixedHMC(infer.HMC(model, trajectory_length=1)), SERIES, True),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Every draw gives|.*step.s. of")
@pytest.mark.parametrize("kernel", release_except(["SA"], KERNELS))
def test_other_kernels(kernel):
    assert_scores_its_own_draws(KERNELS[kernel]())


@pytest.mark.slow
def test_a_gibbs_kernel_passes_on_the_statistics_of_its_inner_one():
    kernel = infer.DiscreteHMCGibbs(infer.NUTS(model))
    mcmc = run(kernel, SERIES, True, extra_fields=["hmc_state.diverging", "hmc_state.num_steps"])
    assert {"diverging", "tree_depth"} <= set(assert_scores_its_own_draws(mcmc)["sample_stats"])


@pytest.mark.slow
def test_a_site_without_draws_is_not_replaced_by_its_prior():
    with pytest.raises(ValueError, match=r"depends on \['on'\], of which the run kept no draws"):
        kernel = infer.DiscreteHMCGibbs(infer.NUTS(model))
        ardist.to_arviz(run(kernel, SERIES, True, extra_fields=["~z.on"]))


@pytest.mark.slow
def test_the_groups_that_the_user_passes_are_those_of_arviz(key):
    mcmc = run(infer.NUTS(model), SERIES.values, num_chains=2, chain_method="vectorized")
    given = {
        "prior": infer.Predictive(model, num_samples=5)(key, SERIES.values),
        "posterior_predictive": {"z": np.arange(62.0)},
        "predictions": {"ahead": np.ones((62, 3))},
        "constant_data": {"price": np.arange(3.0)},
        "predictions_constant_data": {"price": np.arange(3.0)},
        "coords": {"lag": ["first"]},
    }
    del given["prior"]["y"]  # whose time axis ArviZ 1.3 takes for the draws
    ours, theirs = ardist.to_arviz(mcmc, **given), az.from_numpyro(mcmc, **given)
    for group in {*given, "posterior", "prior_predictive"} - {"coords"}:
        for name, expected in theirs[group].data_vars.items():
            xr.testing.assert_allclose(ours[group][name], expected)
    assert "log_likelihood" not in ardist.to_arviz(mcmc, log_likelihood=False)
    with pytest.raises(TypeError, match="cords"):
        ardist.to_arviz(mcmc, cords={})
