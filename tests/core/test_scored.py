"""Steps that are read, but have no term."""

import itertools

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import transforms
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import initialize_model, log_density
from scipy import special, stats

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks
from tests.catalog import Y, ar1
from tests.conjugate import exact

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
SCORED = np.array([True, False, True, True])
TERMS = stats.norm.logpdf(Y, 0.5 * np.r_[0, Y[:-1]])
LONG = np.random.default_rng(1).normal(size=24).cumsum() / 3
IS_FREE = np.arange(24) % 3 != 1


def test_a_step_that_is_not_scored_is_still_read_and_drawn():
    d = ar1(0.5, scored=[SCORED, ~SCORED])
    assert_allclose(d.step_log_probs(Y), [TERMS * SCORED, TERMS * ~SCORED], rtol=1e-6)
    assert_allclose(d.log_prob(Y), [TERMS @ SCORED, TERMS @ ~SCORED], rtol=1e-6)
    assert_array_equal(d.counted, [SCORED, ~SCORED])
    assert_array_equal(np.isnan(d.residuals(KEY, Y)), [~SCORED, SCORED])
    assert_array_equal(d.sample(KEY), ar1(0.5).expand((2,)).sample(KEY))
    assert_allclose(d.conditionals(Y).log_prob(Y), [TERMS, TERMS], rtol=1e-6)
    future = d.forecast(Y, 4)
    assert future.scored is None
    assert_allclose(future.log_prob(Y), ar1(0.5, prefix=Y).log_prob(Y), rtol=1e-6)


def test_the_jacobian_of_such_a_step_is_left_out_too():
    d = ar1(0.5, scored=SCORED, transform=transforms.ExpTransform())
    assert_allclose(d.log_prob(np.exp(Y)), (TERMS - Y) @ SCORED, rtol=1e-5)


def test_a_conditional_that_is_not_scored_may_be_invalid():
    """The first step has no earlier value to give it a scale."""

    def log_prob(spread):
        network = networks.Window(lambda x: (0.0, jnp.log(jnp.abs(x[0])) + spread), 1)
        d = AutoregressiveDistribution(network, heads.Gaussian(), 4, scored=np.arange(4) > 0)
        return d.log_prob(Y)

    value, slope = jax.value_and_grad(log_prob)(0.0)
    assert_allclose(value, stats.norm.logpdf(Y[1:], 0, abs(Y[:-1])).sum(), rtol=1e-5)
    assert_allclose(slope, ((Y[1:] / Y[:-1]) ** 2 - 1).sum(), rtol=1e-5)


def test_a_filter_reads_such_a_step_beside_its_gaps():
    y, scored = np.array([1, np.nan, 2, 4]), np.array([True, True, False, True])
    d = AutoregressiveDistribution(
        filters.Trend(1.0), event_shape=4, prefix=[0], observed=~np.isnan(y), scored=scored
    )
    assert_allclose(d.log_prob(y), stats.norm.logpdf([1, 2]).sum(), rtol=1e-5)


def test_labelled_flags_are_matched_to_the_series():
    frame = pd.DataFrame([Y, 2 * Y], ["a", "b"])
    flags = pd.DataFrame([~SCORED, SCORED], ["b", "a"])
    d = ar1(0.5, lengths=pd.Series([4, 4], frame.index), scored=flags)
    assert_array_equal(d.counted, [SCORED, ~SCORED])


@pytest.mark.parametrize("window", [None, 5])
def test_fit_is_least_squares_on_the_scored_steps(window):
    d = ar1(0.0, 24, scored=IS_FREE, prefix=[0.0])
    fitted, _ = ardist.fit(KEY, d, LONG, window=window, trainable="network", progress=False)
    before = np.r_[0, LONG[:-1]][IS_FREE]
    assert_allclose(fitted.network.coef, before @ LONG[IS_FREE] / (before @ before), rtol=1e-3)


def test_an_imputation_takes_no_evidence_from_such_a_step():
    logits = RNG.normal(size=(2, 2, 2)) * 2
    d = AutoregressiveDistribution(
        networks.Markov(logits), heads.Categorical(2), 3, scored=[True, False, True]
    )
    probs = special.softmax(logits, -1)
    joint = np.array([probs[0, 0, first] * probs[first, 1, 0] for first in (0, 1)])
    found = d.impute(KEY, [np.nan, 1, 0], None, 20_000)
    assert_allclose(found.draws[:, 0].mean(), joint[1] / joint.sum(), atol=0.015)
    assert_allclose(found.log_marginal, np.log(joint.sum()), atol=0.02)
    outcomes = np.array(list(itertools.product(range(2), [1], range(2))))
    assert_allclose(np.exp(d.log_prob(outcomes)).sum(), 1, rtol=1e-6)


def regression(data):
    network = networks.AR(numpyro.sample("coef", dist.Normal()), covariate_coef=[0.0])
    scored = data.covariates[..., 0] == 1
    d = AutoregressiveDistribution(network, heads.Gaussian(1.0), data=data, scored=scored)
    ardist.observe("y", d, data)


def series():
    frame = pd.DataFrame({"step": range(24), "y": LONG, "free": 1.0 * IS_FREE})
    return ardist.TimeSeries(frame, time="step", value="y", covariates=["free"])


def predictive(t):
    """The log density of step `t` of `regression`, given the scored steps before it."""
    before = np.r_[0, LONG[:-1]]
    x, y = (own[:t][IS_FREE[:t]] for own in (before, LONG))
    precision = 1 + x @ x
    return stats.norm.logpdf(
        LONG[t], before[t] * (x @ y) / precision, np.sqrt(1 + before[t] ** 2 / precision)
    )


def test_arviz_gets_only_the_scored_steps():
    fit = ardist.to_arviz(exact(regression, series(), draws=50))
    for group in "log_likelihood", "observed_data", "posterior_predictive":
        assert_array_equal(fit[group]["y"]["time"], np.flatnonzero(IS_FREE))
    means = fit["posterior"]["coef"].values[0, :, None] * np.r_[0, LONG[:-1]]
    expected = stats.norm.logpdf(LONG, means)[:, IS_FREE]
    assert_allclose(fit["log_likelihood"]["y"][0], expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(az, "lfo_cv"), reason="It needs ArviZ 1.3.")
def test_lfo_and_a_backtest_score_only_those_steps():
    posterior = exact(regression, series())
    found = ardist.lfo(KEY, posterior, min_observations=15, method="exact", progress=False)
    steps = [t for t in range(15, 24) if IS_FREE[t]]
    assert_array_equal(found.elpd_i["time"], steps)
    assert_allclose(found.elpd_i, list(map(predictive, steps)), atol=0.01)
    result = ardist.backtest(KEY, posterior, min_observations=20, horizon=1, progress=False)
    assert_array_equal(np.isfinite(result["crps"].values.ravel()), IS_FREE[20:])


@pytest.mark.slow
def test_each_series_has_its_own_under_per_series():
    free = np.stack([IS_FREE, ~IS_FREE])
    frame = pd.DataFrame({"id": np.repeat(["a", "b"], 24), "step": np.tile(range(24), 2)})
    frame = frame.assign(y=np.tile(LONG, 2), free=1.0 * free.ravel())
    data = ardist.TimeSeries(frame, time="step", id="id", value="y", covariates=["free"])
    mcmc = MCMC(ardist.PerSeries(NUTS(regression)), num_warmup=30, num_samples=20)
    mcmc.run(KEY, data)
    terms = ardist.to_arviz(mcmc)["log_likelihood"]["y"]
    assert_array_equal(terms["time"], np.nonzero(free)[1])


@pytest.mark.parametrize(
    ("scored", "message"),
    [
        ([True] * 3, r"must end in the positions' shape \(4,\).*has shape \(3,\)"),
        ([1, 0, 1, 1], "must be boolean"),
        (pd.array([True, None, True, True]), "has 1 missing"),
    ],
)
def test_flags_that_do_not_fit_are_refused(scored, message):
    with pytest.raises((TypeError, ValueError), match=f"`scored` .*{message}"):
        ar1(0.5, scored=scored)


def test_such_a_step_needs_a_value_and_cannot_be_latent():
    d, missing = ar1(0.5, scored=SCORED), np.where(SCORED, Y, np.nan)
    for call in d.log_prob, lambda y: log_density(ardist.observe, ("y", d, y), {}, {}):
        with pytest.raises(ValueError, match=r"lacks the value at \(1,\), where `scored` is false"):
            call(missing)
    with pytest.raises(ValueError, match=r"holds -1 at \(1,\).*not scored, but later steps read"):
        d.replace(head=heads.Bernoulli()).log_prob([1, -1, 0, 0])
    with pytest.raises(ValueError, match="`scored`, so the steps without a term"):
        initialize_model(KEY, lambda: numpyro.sample("x", d))
    with pytest.raises(ValueError, match="`scored` is false at every step"):
        ardist.fit(KEY, d.replace(scored=[False] * 4), Y)


def test_beam_search_branches_at_such_a_step():
    network = networks.Markov(RNG.normal(size=(3, 3)))
    d = AutoregressiveDistribution(network, heads.Categorical(3), 4, scored=SCORED)
    every = d.log_prob(np.array(list(itertools.product(range(3), repeat=4))))
    assert_allclose(d.beam_search(81)[1], np.sort(every)[::-1], rtol=1e-5)


@pytest.mark.slow
def test_the_steps_that_fit_holds_out_are_scored_ones():
    scored = np.arange(24) < 16
    fitted, losses = ardist.fit(KEY, ar1(0.0, 24, scored=scored), LONG, validation=0.25)
    assert_allclose(min(losses["validation"]), -fitted.step_log_probs(LONG)[12:].sum(), rtol=1e-4)


def flags_of(frame):
    return ardist.TimeSeries(frame, time="step", id="id", value="free")


def test_flags_may_be_a_column_of_a_long_frame():
    frame = pd.DataFrame({"id": list("aaabb"), "step": [0, 1, 2, 1, 2], "y": LONG[:5]})
    frame["free"] = [True, False, True, True, False]
    data = ardist.TimeSeries(frame, time="step", id="id", value="y", condition_on=1)
    d = ar1(0.5, None, data=data, scored=flags_of(frame[::-1]))
    assert_array_equal(d.counted, [[False, True], [False, False]])
    with pytest.raises(ValueError, match=r"`scored` has no flag for .*'a'.* at 2"):
        d.replace(data=data, scored=flags_of(frame.drop(2)))
    with pytest.raises(ValueError, match="must be true or false, but holds 2"):
        d.replace(scored=flags_of(frame.assign(free=2)))
    with pytest.raises(TypeError, match="the distribution needs `data=`"):
        ar1(0.5, scored=flags_of(frame))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(az, "lfo_cv"), reason="It needs ArviZ 1.3.")
@pytest.mark.parametrize("window", [None, 10])
def test_such_a_column_follows_the_data_through_lfo_and_forecasts(window):
    frame = pd.DataFrame({"step": range(24), "y": LONG, "free": IS_FREE})
    data, flags = (ardist.TimeSeries(frame, time="step", value=name) for name in ("y", "free"))

    def model(data):
        d = ar1(numpyro.sample("coef", dist.Normal()), None, data=data, scored=flags)
        ardist.observe("y", d, data)

    posterior, options = exact(model, data), {"min_observations": 20, "progress": False}
    found = ardist.lfo(KEY, posterior, method="exact", window=window, **options)
    steps = [t for t in range(20, 24) if IS_FREE[t]]
    assert_array_equal(found.elpd_i["time"], steps)
    if window is None:
        assert_allclose(found.elpd_i, list(map(predictive, steps)), atol=0.01)
    result = ardist.backtest(KEY, posterior, horizon=1, window=window, **options)
    assert_array_equal(np.isfinite(result["crps"].values.ravel()), IS_FREE[20:])
    assert ardist.to_arviz(posterior, horizon=2)["predictions"]["y"].shape[-1] == 2


def test_a_step_that_is_not_scored_must_repeat_a_stop_token_too():
    uniform = networks.Markov(np.zeros((3, 3)))
    d = AutoregressiveDistribution(
        uniform, heads.Categorical(3), 3, stop_token=2, scored=[True, False, True]
    )
    x = jnp.array([[2, 0, 1], [2, 2, 2], [1, 0, 1]])
    assert_allclose(np.exp(jax.jit(d.log_prob)(x)), [0, 1 / 3, 1 / 9], rtol=1e-6)
    assert np.isneginf(jax.jit(d.step_log_probs)(x[0])[1])
    result = d.impute(KEY, [np.nan, 0, 1], num_draws=4000)
    assert set(result.draws[:, 0].tolist()) == {0, 1}
    assert_allclose(np.exp(result.log_marginal), 2 / 9, rtol=0.05)


def test_a_censored_step_must_be_scored():
    with pytest.raises(ValueError, match=r"censored at \(1,\), where `scored` is false"):
        ardist.observe("y", ar1(0.5, scored=SCORED), np.array([1.0, 5, 2, 1]), upper=5.0)
