"""Each of NumPyro's kernels and autoguides is right against a conjugate model, or is refused."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers, infer
from numpyro.infer import autoguide
from numpyro.infer.mcmc import MCMCKernel
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import ar1, release_except

KEY, HAS_LFO = jax.random.key(0), hasattr(az, "lfo_cv")
# Each is its series' intercept plus unit noise. A refit that saw the last would be far off.
SHOCKS = np.random.default_rng(0).normal(size=(2, 8)) + [[1], [-2]] + 2.5 * (np.arange(8) == 7)
PANEL = SHOCKS @ np.linalg.inv(np.eye(8) - 0.8 * np.eye(8, k=1))


def series(intercept, steps=8):
    network = networks.AR([0.8], intercept)
    return AutoregressiveDistribution(network, heads.Gaussian(1.0), steps)


def model(y=PANEL, spare=None, subsample_size=None):
    if spare is not None:
        numpyro.sample("spare", spare)
    with numpyro.plate("series", 2, subsample_size):
        intercept = numpyro.sample("intercept", dist.Normal())
        numpyro.sample("y", series(intercept), obs=y if not subsample_size else subsample(y))


def subsample(y):
    return numpyro.subsample(jnp.asarray(y), 1)


def assert_is_the_posterior(data, tolerance=0.07):
    draws = data["posterior"]["intercept"].values
    assert_allclose(draws.mean((0, 1)), SHOCKS.sum(1) / 9, atol=tolerance)
    assert_allclose(draws.std((0, 1)), 1 / 3, atol=tolerance)
    expected = stats.norm.logpdf(SHOCKS, draws[..., None])
    assert_allclose(data["log_likelihood"]["y"], expected, rtol=1e-4)


def assert_refits_are_right(mcmc):
    mean, sd = SHOCKS[:, :7].sum(1) / 8, np.sqrt(1 + 1 / 8)
    draws = ardist.backtest(KEY, mcmc, min_observations=7, progress=False)["draws"][:, 0, 0]
    assert_allclose(draws.mean("draw"), 0.8 * PANEL[:, 6] + mean, atol=0.11)
    assert_allclose(draws.std("draw"), sd, atol=0.07)
    if HAS_LFO:
        elpd = ardist.lfo(KEY, mcmc, min_observations=7, progress=False).elpd
        assert_allclose(elpd, stats.norm.logpdf(SHOCKS[:, 7], mean, sd).sum(), atol=0.25)


def run(kernel, *args, draws=4000, warmup=300, **options):
    mcmc = infer.MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False, **options)
    mcmc.run(KEY, *args)
    return mcmc


COIN, ENSEMBLE = dist.Bernoulli(0.3), {"num_chains": 8, "chain_method": "vectorized"}
KERNELS = {
    "BarkerMH": lambda: run(infer.BarkerMH(model), PANEL, draws=8000),
    "NUTS": lambda: run(infer.NUTS(model), PANEL),
    "HMC": lambda: run(infer.HMC(model, trajectory_length=0.6), PANEL),
    "SA": lambda: run(infer.SA(model), PANEL, draws=60_000, warmup=2000),
    "AIES": lambda: run(infer.AIES(model), PANEL, **ENSEMBLE),
    "ESS": lambda: run(infer.ESS(model), PANEL, draws=1000, **ENSEMBLE),
    "DiscreteHMCGibbs": lambda: run(infer.DiscreteHMCGibbs(infer.NUTS(model)), PANEL, COIN),
    "MixedHMC": lambda: run(infer.MixedHMC(infer.HMC(model, trajectory_length=2)), PANEL, COIN),
    "Gibbs": lambda: run(
        infer.Gibbs([(infer.DiscreteGibbs(model), ["spare"]), (infer.NUTS(model), None)]),
        PANEL,
        COIN,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kernel", release_except(["BarkerMH", "NUTS", "AIES", "Gibbs"], KERNELS))
def test_a_kernel_is_right(kernel):
    assert_is_the_posterior(ardist.to_arviz(mcmc := KERNELS[kernel]()))
    assert_refits_are_right(mcmc)


@pytest.mark.slow
def test_refits_warm_up_though_the_run_was_given_its_state():
    tuned = infer.MCMC(infer.NUTS(model), num_warmup=300, num_samples=10, progress_bar=False)
    tuned.warmup(KEY, PANEL)
    with pytest.raises(ValueError, match="no draws yet"):
        ardist.to_arviz(tuned)
    mcmc = infer.MCMC(infer.NUTS(model), num_warmup=0, num_samples=4000, progress_bar=False)
    mcmc.post_warmup_state = tuned.last_state
    mcmc.run(KEY, PANEL)
    assert_refits_are_right(mcmc)


@pytest.mark.slow
def test_a_refit_that_never_moves_is_refused():
    mcmc = run(infer.BarkerMH(model, step_size=1e4), PANEL, draws=50, warmup=0)
    with pytest.raises(ValueError, match="refit at step 7 never moved"):
        ardist.backtest(KEY, mcmc, min_observations=7, progress=False)


def assert_refits_are_refused(mcmc, message):
    for refit in [ardist.backtest] + [ardist.lfo] * HAS_LFO:
        with pytest.raises(NotImplementedError, match=message):
            refit(KEY, mcmc, min_observations=7)


@pytest.mark.slow
def test_a_gibbs_function_that_holds_the_data_is_not_refitted():
    def update(rng_key, gibbs_sites, hmc_sites):
        return {"intercept": dist.Normal(SHOCKS.sum(1) / 9, 1 / 3).sample(rng_key)}

    mcmc = run(infer.HMCGibbs(infer.NUTS(model), update, ["intercept"]), PANEL, dist.Normal())
    assert_is_the_posterior(ardist.to_arviz(mcmc))
    assert_refits_are_refused(mcmc, "`gibbs_fn` of an HMCGibbs")


def test_a_kernel_of_ones_own_needs_wrap_model():
    class Own(MCMCKernel):
        inner, model, sample_field = infer.BarkerMH(model), staticmethod(model), "z"
        init, sample = inner.init, inner.sample

    assert_refits_are_refused(run(Own(), draws=2, warmup=0), "the data that Own sees")


def pooled(y):
    intercept = numpyro.sample("intercept", dist.Normal())
    with numpyro.plate("series", len(y), 2):
        rows = numpyro.deterministic("rows", subsample(y))
        numpyro.sample("y", series(intercept, 4), obs=rows)


MANY_SHOCKS = np.random.default_rng(1).normal(1, 1, (6, 4))
MANY = MANY_SHOCKS @ np.linalg.inv(np.eye(4) - 0.8 * np.eye(4, k=1))


def assert_is_the_pooled_posterior(data):
    draws = data["posterior"]["intercept"].values
    assert_allclose([draws.mean(), draws.std()], [MANY_SHOCKS.sum() / 25, 0.2], atol=0.03)
    assert_allclose(data["posterior"]["rows"][0, 0], MANY, rtol=1e-6)
    expected = stats.norm.logpdf(MANY_SHOCKS, draws[..., None, None])
    assert_allclose(data["log_likelihood"]["y"], expected, rtol=1e-4)


@pytest.mark.slow
def test_after_subsampling_all_the_data_are_scored():
    proxy = infer.HMCECS.taylor_proxy({"intercept": 1.0})
    mcmc = run(infer.HMCECS(infer.NUTS(pooled), proxy=proxy), MANY)
    assert_is_the_pooled_posterior(ardist.to_arviz(mcmc))
    assert_refits_are_refused(mcmc, "the data that HMCECS sees")
    with pytest.raises(NotImplementedError, match="HMCECS without a proxy"):
        ardist.to_arviz(run(infer.HMCECS(infer.NUTS(pooled)), MANY, draws=2, warmup=0))


def fitted(model, guide, *args, steps=3000, loss=None, rate=0.05):
    optimizer = numpyro.optim.Adam(lambda i: rate / (1 + i / 100))
    svi = infer.SVI(model, guide, optimizer, loss or infer.Trace_ELBO(8))
    result = svi.run(KEY, steps, *args, progress_bar=False)
    return ardist.to_arviz(svi, svi_result=result, model_args=args, num_samples=2000)


def semi_dais(model):
    return autoguide.AutoSemiDAIS(model, model, K=2)


GUIDES = {
    "AutoLaplaceApproximation": autoguide.AutoLaplaceApproximation,
    "AutoNormal": autoguide.AutoNormal,
    "AutoDiagonalNormal": autoguide.AutoDiagonalNormal,
    "AutoMultivariateNormal": autoguide.AutoMultivariateNormal,
    "AutoLowRankMultivariateNormal": autoguide.AutoLowRankMultivariateNormal,
    "AutoBatchedMultivariateNormal": autoguide.AutoBatchedMultivariateNormal,
    "AutoBatchedLowRankMultivariateNormal": autoguide.AutoBatchedLowRankMultivariateNormal,
    "AutoIAFNormal": lambda model: autoguide.AutoIAFNormal(model, num_flows=1),
    "AutoBNAFNormal": autoguide.AutoBNAFNormal,
    "AutoDAIS": lambda model: autoguide.AutoDAIS(model, K=2),
    "AutoSurrogateLikelihoodDAIS": lambda m: autoguide.AutoSurrogateLikelihoodDAIS(m, m, K=2),
    "AutoSemiDAIS": semi_dais,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "guide", release_except(["AutoLaplaceApproximation", "AutoNormal", "AutoDAIS"], GUIDES)
)
def test_a_guide_is_right(guide):
    assert_is_the_posterior(fitted(model, GUIDES[guide](model)))


@pytest.mark.slow
def test_laplace_after_subsampling():
    guide = autoguide.AutoLaplaceApproximation(pooled)
    assert_is_the_pooled_posterior(fitted(pooled, guide, MANY))


@pytest.mark.slow
def test_laplace_in_a_list_takes_its_curvature_at_the_other_guides_draws():
    def scaled():
        weight = numpyro.sample("weight", dist.Normal(0, 0.1))
        numpyro.sample("measured", dist.Normal(weight, 0.001), obs=2.0)
        numpyro.sample("y", series(weight * numpyro.sample("b", dist.Normal())), obs=PANEL[0])

    guide, seeded = autoguide.AutoGuideList(scaled), handlers.seed(scaled, 0)
    guide.append(autoguide.AutoLaplaceApproximation(handlers.block(seeded, hide=["weight"])))
    guide.append(autoguide.AutoNormal(handlers.block(seeded, hide=["b"]), init_scale=0.001))
    draws = fitted(scaled, guide)["posterior"]["b"]
    assert_allclose([draws.mean(), draws.std()], [2 * SHOCKS[0].sum() / 33, 33**-0.5], atol=0.02)


def test_laplace_away_from_a_mode_is_refused():
    def two_modes():
        numpyro.sample("y", series(numpyro.sample("root", dist.Normal()) ** 2), obs=PANEL[0])

    guide = autoguide.AutoLaplaceApproximation(two_modes, init_loc_fn=infer.init_to_feasible)
    with pytest.raises(ValueError, match="did not end at a mode"):
        fitted(two_modes, guide, steps=1)


@pytest.mark.slow
def test_a_flat_prior():
    def flat():
        prior = dist.ImproperUniform(dist.constraints.real, (), ())
        intercept = numpyro.sample("intercept", prior)
        numpyro.sample("y", series(numpyro.deterministic("same", intercept)), obs=PANEL[0])

    draws = fitted(flat, autoguide.AutoNormal(flat))["posterior"]["same"]
    assert_allclose([draws.mean(), draws.std()], [SHOCKS[0].mean(), 8**-0.5], atol=0.03)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("is_nested", [False, True])
def test_parameters_alone(is_nested):
    def plain():
        intercept = numpyro.param("p", {"a": 0.0})["a"] if is_nested else numpyro.param("p", 0.0)
        numpyro.sample("y", series(intercept), obs=PANEL[0])

    with pytest.warns(UserWarning, match="point estimate"):
        data = fitted(plain, lambda: None)
    expected = stats.norm.logpdf(SHOCKS[0], SHOCKS[0].mean())
    assert_allclose(data["log_likelihood"]["y"][0, -1], expected, rtol=1e-3)
    assert is_nested or np.allclose(data["posterior"]["p"], SHOCKS[0].mean(), atol=1e-3)


def mixture_guide():
    locs = numpyro.param("locs", jnp.zeros((2, 2)))
    with numpyro.plate("series", 2):
        weights = dist.Categorical(logits=numpyro.param("logits", jnp.zeros(2)))
        numpyro.sample("intercept", dist.MixtureSameFamily(weights, dist.Normal(locs, 1 / 3)))


def test_draws_that_are_not_reparameterised_need_a_loss_for_them():
    with pytest.raises(ValueError, match=r"\['intercept'\] are not reparam.*Trace_ELBO"):
        fitted(model, mixture_guide, steps=1)


@pytest.mark.slow
def test_a_loss_for_draws_that_are_not_reparameterised():
    assert_is_the_posterior(fitted(model, mixture_guide, loss=infer.TraceGraph_ELBO(32)))


@pytest.mark.filterwarnings("ignore:Found vars in model but not guide")
def test_a_site_that_the_guide_lacks_is_not_replaced_by_its_prior():
    with pytest.raises(ValueError, match=r"depends on \['intercept'\]"):
        fitted(model, lambda: None, steps=1)


@pytest.mark.slow
def test_guides_whose_draws_are_not_of_the_whole_model_are_refused():
    def subsampled():
        model(subsample_size=1)

    with pytest.raises(NotImplementedError, match=r"AutoSemiDAIS.*subsample of \['series'\]"):
        fitted(subsampled, semi_dais(subsampled), steps=1)

    def several():
        numpyro.sample("intercept", dist.Normal(numpyro.param("loc", jnp.zeros((3, 2)))))

    with pytest.raises(NotImplementedError, match="multi_sample_guide"):
        fitted(model, several, steps=1, loss=infer.Trace_ELBO(multi_sample_guide=True))


@pytest.mark.slow
@pytest.mark.skipif(not HAS_LFO, reason="ArviZ is older than 1.3")
def test_lfo_cuts_every_series():
    def shared(y):
        intercept = numpyro.sample("intercept", dist.Normal())
        numpyro.sample("y", series(intercept), obs=y[0])
        numpyro.sample("other", series(intercept), obs=y[1])

    result = ardist.lfo(KEY, run(infer.NUTS(shared), PANEL), min_observations=2, site="y")
    seen = np.arange(2, 8)
    mean, variance = SHOCKS.sum(0).cumsum()[seen - 1] / (2 * seen + 1), 1 + 1 / (2 * seen + 1)
    assert_allclose(result.elpd_i, stats.norm.logpdf(SHOCKS[0, 2:], mean, variance**0.5), atol=0.1)


@pytest.mark.skipif(not HAS_LFO, reason="ArviZ is older than 1.3")
def test_lfo_refuses_a_prior_from_the_future():
    def leaky(y):
        numpyro.sample("y", series(numpyro.sample("intercept", dist.Normal(y.mean()))), obs=y)

    mcmc = run(infer.BarkerMH(leaky), PANEL[0], draws=2, warmup=0)
    with pytest.raises(ValueError, match="would see its future: the density of 'intercept'"):
        ardist.lfo(KEY, mcmc, min_observations=4)


def test_a_series_inside_a_mixture_is_not_left_uncut():
    def mixed():
        model()
        mixture = dist.MixtureGeneral(dist.Categorical(jnp.ones(2) / 2), [ar1(0.5, 8), ar1(0.0, 8)])
        numpyro.sample("mixed", mixture, obs=PANEL[0])

    assert_refits_are_refused(run(infer.BarkerMH(mixed), draws=2, warmup=0), r"inside \['mixed'\]")
