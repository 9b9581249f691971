"""A vector step with a head for each entry, and a head that has a density but no sampler."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density
from scipy import special, stats

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.conjugate import at_point

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
HEAD = heads.Joint(heads.LogNormal(), heads.Bernoulli(), heads.Poisson())
X = np.array([[0.5, 1, 2], [1.5, 0, 0], [0.2, 1, 4]])
PREVIOUS_STEPS = np.r_[np.zeros((1, 3)), X[:-1]]


def outputs_of(window):
    time, choice, count = window[0]
    return (time / 2, -0.5), choice - count, jnp.log1p(count)


def trials(pack=lambda outputs: outputs, head=HEAD, **arguments):
    network = networks.Window(lambda window: pack(outputs_of(window)), 1)
    return AutoregressiveDistribution(network, head, X.shape, **arguments)


def by_scipy():
    """Returns SciPy's distribution of each entry, given the previous steps of `X`."""
    time, choice, count = PREVIOUS_STEPS.T
    times = stats.lognorm(np.exp(-0.5), scale=np.exp(time / 2))
    return times, stats.bernoulli(special.expit(choice - count)), stats.poisson(1 + count)


def test_the_density_is_that_of_independent_entries_however_the_outputs_come():
    times, choices, counts = by_scipy()
    expected = times.logpdf(X[:, 0]) + choices.logpmf(X[:, 1]) + counts.logpmf(X[:, 2])
    for pack in tuple, jax.tree.leaves, lambda outputs: jnp.array(jax.tree.leaves(outputs)):
        assert_allclose(trials(pack).step_log_probs(X), expected, rtol=1e-5)
    plain = heads.Joint(lambda pair: dist.LogNormal(pair[0], jnp.exp(pair[1])), *HEAD.heads[1:])
    assert_allclose(trials(head=plain).step_log_probs(X), expected, rtol=1e-5)
    steps = trials().conditionals(X)
    assert_allclose(steps.mean, np.transpose([oracle.mean() for oracle in by_scipy()]), rtol=1e-5)
    cdfs = [oracle.cdf(x) for oracle, x in zip(by_scipy(), X.T)]
    assert_allclose(steps.cdf(X), np.prod(cdfs, 0), rtol=1e-4)
    assert_array_equal(trials().support([X, X + np.array([0, 0, 0.5]), -X]), [True, False, False])


def test_each_entry_has_a_residual():
    levels = special.ndtr(trials().residuals(KEY, X))
    times, *discrete = by_scipy()
    assert_allclose(levels[:, 0], times.cdf(X[:, 0]), rtol=1e-4)
    for oracle, x, level in zip(discrete, X.T[1:], levels.T[1:]):
        assert (oracle.cdf(x - 1) < level).all() and (level < oracle.cdf(x)).all()


def test_draws_are_integers_only_if_every_entry_is():
    network = networks.Window(lambda window: window[0] / 4, 1)
    d = AutoregressiveDistribution(network, heads.Joint(*HEAD.heads[1:]), (3, 2))
    assert d.is_discrete and d.sample(KEY).dtype == np.int32 and trials().dtype == np.float32


def test_each_entry_is_tempered_by_its_own_head():
    network = networks.Window(lambda window: jnp.array([1.0, 1.0]) + 0 * window[0], 1)
    d = AutoregressiveDistribution(
        network, heads.Joint(heads.Gaussian(2.0), heads.Bernoulli()), (1, 2)
    )
    expected = stats.norm.logpdf(0.3, 1, 1) + special.log_expit(4)
    assert_allclose(d.tempered(0.25).log_prob([[0.3, 1]]), expected, rtol=1e-5)
    assert_array_equal(d.sample(KEY, temperature=0), [[1, 1]])
    with pytest.raises(NotImplementedError, match="each step is a vector"):
        d.tempered(top_k=1)


@pytest.mark.slow
def test_a_missing_entry_is_imputed_or_latent():
    y = X.copy()
    y[0, 0] = np.nan
    grid = np.exp(np.linspace(-5, 4, 2001))
    sd = np.exp(-0.5)
    weights = stats.norm.pdf(np.log(grid), 0, sd) * stats.norm.pdf(np.log(1.5), grid / 2, sd)
    expected = np.average(grid, weights=weights)
    assert_allclose(
        trials().impute(KEY, y, None, 20_000).draws[:, 0, 0].mean(), expected, rtol=0.02
    )
    mcmc = MCMC(NUTS(lambda: ardist.observe("y", trials(), y)), num_warmup=200, num_samples=3000)
    mcmc.run(KEY)
    assert_allclose(mcmc.get_samples()["y_missing"].mean(), expected, rtol=0.05)
    y[1, 1] = np.nan
    with pytest.raises(NotImplementedError, match=r"columns \['1'\] cannot be latent"):
        handlers.seed(ardist.observe, 0)("y", trials(), y)


@pytest.mark.slow
def test_a_missing_choice_is_sampled_by_gibbs():
    y, units = X.copy(), dist.transforms.AffineTransform(0, np.array([1e5, 1, 1]))
    y[0, 1] = np.nan

    def model():
        numpyro.sample("unused", dist.Normal())
        ardist.observe("y", trials(transform=units), y * units.scale)

    mcmc = MCMC(ardist.GapGibbs(NUTS(model)), num_warmup=50, num_samples=3000)
    mcmc.run(KEY)
    odds = special.expit(1) / special.expit(2)
    assert_allclose(mcmc.get_samples()["y_missing"].mean(), odds / (1 + odds), atol=0.04)


@pytest.mark.slow
def test_fit_trains_each_heads_parameters_in_its_own_units():
    y = RNG.normal(size=(200, 2)) * [1e-3, 1e4]
    head = heads.Joint(heads.Gaussian(1.0), heads.Gaussian(1.0))
    d = AutoregressiveDistribution(networks.VAR(np.zeros((1, 2, 2))), head, y.shape)
    fitted, _ = ardist.fit(KEY, d, y, trainable="head", progress=False)
    assert_allclose(
        [member.scale for member in fitted.head.heads], np.sqrt((y**2).mean(0)), rtol=1e-3
    )


@pytest.mark.slow
def test_a_joint_head_passes_the_checks():
    report = trials(lambda outputs: jax.tree.map(jnp.tanh, outputs)).check(KEY)
    assert report.passed and not report["sampling"].skipped, report


def test_a_transform_may_not_move_a_discrete_entry():
    scaled = trials(transform=dist.transforms.AffineTransform(0, np.array([10.0, 1, 1])))
    expected = trials().log_prob(X) - 3 * np.log(10)
    assert_allclose(scaled.log_prob(X * [10, 1, 1]), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="`transform` moves position 1"):
        trials(transform=dist.transforms.AffineTransform(0, 10.0))


@pytest.mark.slow
def test_a_neural_network_is_trained_with_a_joint_head_and_its_residuals_are_plotted():
    x = np.stack([RNG.normal(size=60), RNG.random(60) < 0.9], 1)
    head = heads.Joint(heads.Gaussian(), heads.Bernoulli())
    d = AutoregressiveDistribution(networks.GRU(3, width=4, in_size=2, key=KEY), head, x.shape)
    fitted, _ = ardist.fit(KEY, d, x, max_epochs=60, validation=0, progress=False)
    assert fitted.conditionals(x).mean[:, 1].mean() > 0.75
    lines = ardist.plots.residuals(KEY, fitted, x)[0].lines
    assert_allclose([line.get_ydata() for line in lines], fitted.residuals(KEY, x).T)


def test_a_function_among_its_heads_may_read_covariates_that_the_network_does_not():
    head = heads.Joint(heads.Gaussian(1.0), lambda _, covariates: dist.Poisson(covariates[0]))
    network, rates = networks.VAR(np.zeros((1, 2, 2))), np.array([1.0, 2, 3])
    d = AutoregressiveDistribution(network, head, (3, 2), covariates=rates[:, None])
    expected = stats.norm.logpdf(X[:, 0]) + stats.poisson.logpmf(X[:, 2], rates)
    assert_allclose(d.step_log_probs(X[:, [0, 2]]), expected, rtol=1e-5)


def test_anything_but_scalar_heads_with_enough_outputs_is_refused():
    for arguments in [], [[heads.Poisson()]], [heads.Poisson]:
        with pytest.raises(TypeError, match="one head for each entry"):
            heads.Joint(*arguments)
    with pytest.raises(ValueError, match=r"needs 2 \+ 1 \+ 1 outputs per step.*gives \(2,\)"):
        trials(lambda outputs: outputs[0])
    with pytest.raises(ValueError, match="heads of scalars, but MultivariateGaussian"):
        trials(head=heads.Joint(heads.MultivariateGaussian(2, np.eye(2)), *HEAD.heads[1:]))


class Wait(dist.Distribution):
    """The wait in a Hawkes process with the base rate 0.5, whose excitement decays at rate 1."""

    support, pytree_data_fields = dist.constraints.positive, ("excess",)

    def __init__(self, excess):
        self.excess = excess
        super().__init__(jnp.shape(excess))

    def log_prob(self, wait):
        remaining_excess = self.excess * jnp.exp(-wait)
        return jnp.log(0.5 + remaining_excess) - 0.5 * wait - self.excess + remaining_excess


TIMES = np.sort(np.random.default_rng(3).uniform(0, 4, 12))
WAITS = np.diff(TIMES, prepend=0)


def excite(jump, excess, wait):
    return excess * jnp.exp(-wait) + jump


def hawkes(jump):
    update = jax.tree_util.Partial(excite, jnp.asarray(jump))
    return AutoregressiveDistribution(networks.Recurrent(lambda x: x, update, 0), Wait, 12)


def closed_form(jump):
    lags = TIMES[:, None] - TIMES
    rates = 0.5 + jump * np.where(lags > 0, np.exp(-abs(lags)), 0).sum(1)
    return np.log(rates).sum() - 0.5 * TIMES[-1] + jump * np.expm1(-lags[-1]).sum()


def clustered():
    numpyro.sample("waits", hawkes(numpyro.sample("jump", dist.LogNormal(0, 0.1))), obs=WAITS)


def test_a_head_without_a_sampler_scores():
    assert_allclose(hawkes(0.8).log_prob(WAITS), closed_form(0.8), rtol=1e-5)
    fit = ardist.to_arviz(at_point(clustered, values={"jump": 0.8}))
    assert_allclose(fit["log_likelihood"]["waits"].sum("time"), closed_form(0.8), atol=0.01)
    assert_allclose(fit["observed_data"]["waits"], WAITS, rtol=1e-6)
    assert not hasattr(fit, "posterior_predictive")


@pytest.mark.slow
def test_a_head_without_a_sampler_is_fitted_checked_and_saved(tmp_path):
    fitted, _ = ardist.fit(KEY, hawkes(0.3), WAITS, progress=False)
    best = max(np.linspace(0.1, 3, 2901), key=closed_form)
    assert_allclose(fitted.network.update.args[0], best, atol=2e-3)
    report = fitted.check(KEY)
    assert report.passed and report["sampling"].skipped and not report["causality"].skipped
    leaky = fitted.replace(network=jnp.abs)
    assert not leaky.check(KEY)["causality"].passed
    ardist.save(tmp_path / "d", fitted)
    assert ardist.load(tmp_path / "d", hawkes(0.3)).log_prob(WAITS) == fitted.log_prob(WAITS)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(az, "lfo_cv"), reason="It needs ArviZ 1.3.")
def test_lfo_needs_no_sampler():
    posterior = at_point(clustered, values={"jump": 0.8}, draws=50)
    result = ardist.lfo(KEY, posterior, min_observations=9, method="exact", progress=False)
    assert_allclose(result.elpd_i, hawkes(0.8).step_log_probs(WAITS)[9:], atol=0.01)


def test_an_entry_without_a_sampler_or_a_cdf_is_named_in_the_error():
    network = networks.Window(lambda window: 1 + 0 * window[0], 1)
    d = AutoregressiveDistribution(network, heads.Joint(Wait, heads.Poisson()), (1, 2))
    with pytest.raises(NotImplementedError, match="Wait has no `sample`"):
        d.conditionals([[1, 1]]).sample(KEY)
    with pytest.raises(NotImplementedError, match="needs a `cdf`, but Wait has none"):
        d.residuals(KEY, [[1, 1]])


def test_a_latent_series_needs_no_sampler():
    model = lambda: numpyro.sample("waits", hawkes(0.8))  # noqa: E731
    assert_allclose(log_density(model, (), {}, {"waits": WAITS})[0], closed_form(0.8), rtol=1e-5)
    assert np.isfinite(numpyro.infer.util.initialize_model(KEY, model).param_info.potential_energy)


@pytest.mark.parametrize(
    "call",
    [
        lambda d: d.sample(KEY),
        lambda d: d.forecast(WAITS, 2).sample(KEY),
        lambda d: d.impute(KEY, WAITS, np.arange(12) != 3, 5),
        lambda d: ardist.fit(KEY, d, WAITS, scheduled_sampling=0.5, progress=False),
        lambda d: ardist.plots.calibration(KEY, d, WAITS),
        lambda d: ardist.to_arviz(at_point(clustered), horizon=2),
        lambda d: ardist.backtest(KEY, at_point(clustered), min_observations=10, horizon=1),
    ],
)
@pytest.mark.slow(after=2)
def test_only_a_call_that_draws_raises_and_says_why(call):
    with pytest.raises(NotImplementedError, match=r"needs draws, but .* has no `sample`"):
        call(hawkes(0.8))


@pytest.mark.slow
def test_a_missing_choice_moves_though_the_padding_is_nan():
    y = X.copy()
    y[0, 1], y[2] = np.nan, np.nan

    def model():
        numpyro.sample("unused", dist.Normal())
        ardist.observe("y", trials(lengths=2), y)

    mcmc = MCMC(ardist.GapGibbs(NUTS(model)), num_warmup=50, num_samples=3000)
    mcmc.run(KEY)
    odds = special.expit(1) / special.expit(2)
    assert_allclose(mcmc.get_samples()["y_missing"].mean(), odds / (1 + odds), atol=0.04)
