"""`transform=`: every value is on the data's scale, and every term has its Jacobian."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.distributions import transforms as T
from numpyro.infer import Predictive
from scipy import special, stats

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import HEADS, NETWORKS, Y, ar1, build, nuts, release_except
from tests.filters.models import AIRLINE, airline, local_level, of_series, with_gaps

EXP, KEY = T.ExpTransform(), jax.random.key(0)


def box_cox(power):
    return T.ComposeTransform([T.AffineTransform(1.0, power), T.PowerTransform(1 / power)])


def real_head(name):
    return next(h for h in NETWORKS[name].heads if "Gaussian" in h or "real" in h or "vector" in h)


SOME = ["ARMA", "StateSpace", "GJR", "MADE", "module", "Switching", "VAR", "GRU", "Structural"]


@pytest.mark.slow
@pytest.mark.parametrize("name", release_except(["ARMA", "StateSpace", "module"], SOME))
def test_it_equals_numpyros_transformed_distribution(name):
    plain = build(name, real_head(name), 4, before=2, inputs=True, order=[2, 0, 3, 1])
    shift = np.arange(1.0, 1 + np.prod(HEADS[real_head(name)].step_shape)).squeeze()
    transform = T.ComposeTransform([T.AffineTransform(shift, -0.3), EXP])
    d = plain.replace(transform=transform, prefix=transform(plain.prefix))

    @jax.jit
    def compute(d, plain):
        x, theirs = d.sample(KEY), dist.TransformedDistribution(plain, transform)
        scores = d.log_prob(x), d.step_log_probs(x).sum(), d.conditionals(x).log_prob(x).sum()
        return x, theirs.sample(KEY), scores, theirs.log_prob(x)

    x, expected_x, scores, expected = compute(d, plain)
    assert_allclose(x, expected_x, rtol=1e-4, equal_nan=False)
    assert_allclose(scores, expected, rtol=2e-4, equal_nan=False)


@pytest.mark.slow
def test_the_airline_passengers_themselves(x64):
    d = of_series(airline(), np.exp(AIRLINE), 13, transform=EXP)
    assert_allclose(d.log_prob(np.exp(AIRLINE[13:])), -490.60692733, atol=1e-7)
    step = d.forecast(np.exp(AIRLINE[13:]), 1).conditionals([400])
    theirs = stats.lognorm(0.03700003, scale=np.exp(6.11013664))
    found = step.mean, step.variance, step.icdf(0.9), step.cdf(450)
    assert_allclose(np.ravel(found), [*theirs.stats(), theirs.ppf(0.9), theirs.cdf(450)], rtol=1e-5)


@pytest.mark.slow
def test_a_filters_gaps_hidden_parts_and_imputations():
    logs = with_gaps(Y.tolist() * 2, 1, 4)
    plain, d = (
        of_series(local_level(1.0, 1.0), y, 2, transform=t)
        for y, t in ((logs, None), (np.exp(logs), EXP))
    )
    x, seen = np.exp(logs[2:]).astype(np.float32), ~np.isnan(logs[2:])
    assert_allclose(d.log_prob(x), plain.log_prob(logs[2:]) - np.nansum(logs[2:]), rtol=1e-5)
    assert_allclose(d.smooth(x)["level"].mean, plain.smooth(logs[2:])["level"].mean, atol=1e-5)
    draws = d.impute(KEY, x, seen, 3).draws
    assert_allclose(np.log(draws), plain.impute(KEY, logs[2:], seen, 3).draws, atol=1e-5)
    assert (draws[:, seen] == x[seen]).all()
    assert_allclose(d.residuals(KEY, x), plain.residuals(KEY, logs[2:]), atol=1e-5)


def test_one_scale_for_each_series_of_a_square_ragged_panel():
    scales = pd.DataFrame([1e-3, 1, 1e3, 1e6])
    prefix, lengths = scales.to_numpy() * 2, np.array([4, 2, 4, 1])
    d = ar1(0.5, prefix=prefix, lengths=lengths, transform=T.AffineTransform(0, scales))
    x = np.where(np.arange(4) < lengths[:, None], scales.to_numpy() * Y, np.nan)
    plain = ar1(0.5, prefix=[2], lengths=lengths)
    assert d.batch_shape == (4,)
    assert_allclose(d.log_prob(x), plain.log_prob(Y) - lengths * np.log(scales[0]), rtol=1e-5)
    greedy = d.forecast(x, 1).sample(KEY, temperature=0)
    assert_allclose(greedy, scales * Y[lengths - 1, None] / 2, rtol=1e-5)


@pytest.mark.slow
def test_it_may_vary_by_position_and_be_stacked_by_vmap():
    transform, order = T.AffineTransform(np.arange(4), np.array([1, 2, 3, -4])), [2, 0, 3, 1]
    d, plain = ar1(0.5, order=order, transform=transform), ar1(0.5, order=order)
    x = transform(Y)
    assert_allclose(d.step_log_probs(x), plain.step_log_probs(Y) - np.log([1, 2, 3, 4]), rtol=1e-5)
    assert_allclose(d.conditionals(x).mean, transform(plain.conditionals(Y).mean), rtol=1e-5)
    assert_allclose(d.residuals(KEY, x), [1, 1, 1, -1] * np.array(plain.residuals(KEY, Y)), 1e-5)
    stacked = jax.vmap(lambda s: ar1(0.5, transform=T.AffineTransform(0, s)))(jnp.arange(1.0, 5))
    expected = ar1(0.5).log_prob(Y / np.arange(1, 5)[:, None]) - 4 * np.log(np.arange(1, 5))
    assert_allclose(stacked.replace(lengths=4).log_prob(Y), expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("observed", [[True, False, True], [True, True, False]])
def test_impute_gives_the_datas_density(observed):
    x, d = np.array([1, 0.3, 2]), ar1(0.8, 3)
    found = d.replace(transform=EXP).impute(KEY, np.exp(x), observed, 5)
    expected = d.impute(KEY, x, observed, 5)
    assert_allclose(np.log(found.draws), expected.draws, atol=1e-5)
    assert_allclose(found.log_marginal, expected.log_marginal - x[observed].sum(), rtol=1e-5)


def test_the_support_is_the_image_of_the_heads():
    assert ar1(0.5, transform=EXP).support == constraints.independent(constraints.positive, 1)
    above_five = ar1(0.5, 1, transform=T.ComposeTransform([EXP, T.AffineTransform(5, 1)]))
    assert above_five.support(np.array([[4.0], [6.0]])).tolist() == [False, True]
    assert_allclose(dist.biject_to(above_five.support)(jnp.zeros(1)), 6)
    assert "under ExpTransform and AffineTransform" in str(above_five.support)
    joined = ar1(0.5, transform=T.IndependentTransform(EXP, 1))
    assert joined.log_prob(np.exp(Y)) == ar1(0.5, transform=EXP).log_prob(np.exp(Y))
    with pytest.warns(UserWarning, match="Out-of-support"):
        assert above_five.log_prob([4.0]) == -np.inf


def test_padding_and_invalid_values_leave_the_gradient_finite():
    def log_prob(power, x, **arguments):
        return ar1(0.5, len(x), transform=box_cox(power), **arguments).log_prob(x)

    slope = jax.jit(jax.grad(log_prob))
    padded = slope(0.5, np.array([2, 3, -1, np.nan]), lengths=2)
    assert_allclose(padded, slope(0.5, np.array([2.0, 3])), rtol=1e-5, equal_nan=False)
    assert slope(0.5, np.array([2.0, -1])) == 0


POSITIVE = special.inv_boxcox(np.asarray(ar1(0.5, 200).sample(KEY), float) / 2 + 1, 0.3)


@pytest.mark.slow
def test_a_box_cox_power_under_nuts_with_latent_gaps():
    y = with_gaps(POSITIVE, 199)

    def model():
        power = numpyro.sample("power", dist.Uniform(0.01, 1))
        network, head = networks.AR([0.5], 0.5), heads.Gaussian(0.5)
        d = AutoregressiveDistribution(network, head, 199, prefix=y[:1], transform=box_cox(power))
        ardist.observe("y", d, y[1:])

    grid = np.linspace(0.01, 1, 500)
    z = special.boxcox(y[:-1], grid[:, None])
    log_density = stats.norm(0.5 + z[:, :-1] / 2, 0.5).logpdf(z[:, 1:]).sum(1)
    weights = special.softmax(log_density + (grid - 1) * np.log(y[1:-1]).sum())
    draws = nuts(model, draws=2000).get_samples()
    assert_allclose(draws["power"].mean(), weights @ grid, atol=0.005)
    assert_allclose(
        draws["power"].std(), np.sqrt(weights @ grid**2 - (weights @ grid) ** 2), rtol=0.1
    )
    assert (draws["y_missing"] > 0).all()


@pytest.mark.slow
def test_latent_gaps_follow_a_latent_bound():
    def model():
        shift = T.AffineTransform(numpyro.sample("floor", dist.Normal(0, 3)), 1)
        ardist.observe("y", ar1(0.0, 1, transform=T.ComposeTransform([EXP, shift])), [np.nan])

    draws = nuts(model, draws=2000).get_samples()
    logs = np.log(draws["y_missing"][:, 0] - draws["floor"])
    assert_allclose([logs.mean(), logs.std()], [0, 1], atol=0.15, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("truth", release_except(["logs"], ["levels", "logs"]))
def test_compare_ranks_logs_against_levels(truth):
    noise = np.asarray(ar1(0.5, 150).sample(KEY), float)
    y = np.exp(3 + noise / 2) if truth == "logs" else 35 + 10 * noise

    def model(transform):
        intercept, scale = numpyro.sample("p", dist.LogNormal(1, 2).expand([2]).to_event(1))
        parts = networks.AR([0.5], intercept), heads.Gaussian(scale)
        d = AutoregressiveDistribution(*parts, 149, prefix=y[:1], transform=transform)
        numpyro.sample("y", d, obs=y[1:])

    fits = {
        name: ardist.to_arviz(nuts(model, t)) for name, t in {"logs": EXP, "levels": None}.items()
    }
    assert az.compare(fits).index[0] == truth
    assert abs(np.median(fits["logs"]["posterior_predictive"]["y"]) / np.median(y) - 1) < 0.1


def test_non_centring_fit_and_tfp():
    d = ar1(0.8, 3, prefix=[np.e], transform=EXP)
    model = handlers.reparam(lambda: numpyro.sample("h", d), {"h": ardist.InnovationReparam()})
    path = handlers.substitute(model, {"h_base": jnp.array([1.0, -1, 2])})()
    assert_allclose(np.log(path), [1.8, 0.44, 2.352], rtol=1e-5)
    assert ardist.to_tfp(d).log_prob(path) == d.log_prob(path)
    logs = np.log(POSITIVE)
    fitted, _ = ardist.fit(KEY, ar1(np.zeros(()), 200, transform=EXP), POSITIVE, progress=False)
    assert_allclose(fitted.network.coef, logs[1:] @ logs[:-1] / (logs[:-1] @ logs[:-1]), rtol=1e-3)


class WrongSlope(T.ExpTransform):
    def log_abs_det_jacobian(self, x, y, intermediates=None):
        return 1.1 * x


@pytest.mark.slow
def test_check_passes_a_right_transform_and_names_a_wrong_one():
    d = ar1(0.5, prefix=[2.0], transform=EXP)
    assert d.check(KEY).passed
    wrong = d.replace(transform=WrongSlope()).check(KEY)["normalization"]
    assert not wrong.passed and "log_abs_det_jacobian" in wrong.message
    assert (
        "outside its domain"
        in d.replace(transform=box_cox(0.9)).check(KEY)["normalization"].message
    )


@pytest.mark.slow
def test_a_mixed_table_has_its_real_columns_in_their_own_units():
    loc, scale = np.array([50, 0, 0, -1]), np.array([1e3, 1, 1, 0.1])
    plain = build("AnyOrder", "PerPosition", 4)
    d, x = plain.replace(transform=T.AffineTransform(loc, scale)), plain.sample(KEY, (5,))
    y, seen = loc + scale * x, np.array([True, False, True, False])
    assert_allclose(d.sample(KEY, (5,)), y, rtol=1e-5)
    assert_allclose(d.step_log_probs(y), plain.step_log_probs(x) - np.log(scale), atol=1e-4)
    assert_allclose(d.residuals(KEY, y), plain.residuals(KEY, x), atol=1e-4)
    expected = loc + scale * plain.impute(KEY, x, seen, 2).draws
    assert_allclose(d.impute(KEY, y, seen, 2).draws, expected, rtol=1e-4, atol=1e-2)
    assert d.support(y).all() and not d.support(y + 0.5).any()


BY_POSITION = T.AffineTransform(np.arange(4), 1)
MISTAKES = {
    r"`prefix` needs.*same at every position": lambda: ar1(0.5, prefix=[1], transform=BY_POSITION),
    r"`forecast` needs.*same at every": lambda: ar1(0.5, transform=BY_POSITION).forecast(Y, 1),
    r"must broadcast.*shape \(4,\)": lambda: ar1(0.5, 3, transform=BY_POSITION),
    r"head is discrete": lambda: ar1(0.5, transform=EXP).replace(head=heads.Poisson()),
    r"head is discrete, or": lambda: build("Window", "PerPosition", 4, transform=EXP),
    r"moves position 1": lambda: build("Window", "PerPosition", 4, transform=BY_POSITION),
    r"is 0 at \(2,\).*constant": lambda: ar1(
        0.5, transform=T.AffineTransform(0, np.r_[1, 1, 0, 1])
    ),
    r"acts on vectors": lambda: ar1(0.5, transform=T.OrderedTransform()),
    r"must be an instance": lambda: ar1(0.5, transform=jnp.exp),
    r"is NaN.*nanmean": lambda: ar1(0.5, transform=T.AffineTransform(np.nan, 1)),
    r"`prefix` holds -1.0, which `transform`": lambda: ar1(0.5, prefix=[-1.0], transform=EXP),
    r"`x` holds -1.0 at \(3,\).*`transform`": lambda: ar1(0.5, transform=EXP).conditionals(Y),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()


@pytest.mark.slow
def test_a_transformed_distribution_round_the_class_is_pointed_to_the_argument():
    def model():
        d = dist.TransformedDistribution(ar1(numpyro.sample("phi", dist.Normal())), EXP)
        numpyro.sample("y", d, obs=np.exp(Y))
        numpyro.sample("other", ar1(0.5), obs=Y)

    mcmc = nuts(model, draws=5)
    uses = (
        lambda: ardist.to_arviz(mcmc),
        lambda: Predictive(ardist.forecast(model, 1), mcmc.get_samples())(KEY),
        lambda: ardist.backtest(KEY, mcmc, min_observations=2),
    )
    for use in uses:
        with pytest.raises(ValueError, match=r"\['y'\] are hidden.*`transform=`"):
            use()


def test_new_parameters_compile_nothing():
    def structure(scale):
        return jax.tree.structure(ar1(0.5, transform=T.AffineTransform(0.0, scale)))

    assert structure(2.0) == structure(np.float64(3))
    assert_array_equal(ar1(0.5, transform=T.AffineTransform(0, 2)).transform.scale, [2])


def test_a_value_that_the_transform_cannot_reach_is_named():
    with pytest.warns(UserWarning, match=r"holds 0.0 at \(2,\).*under the `transform`"):
        assert ar1(0.5, transform=EXP).log_prob([1.0, 2.0, 0.0, 1.0]) == -np.inf
