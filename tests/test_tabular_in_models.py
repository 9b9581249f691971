"""A table's bounds, classes, temperature, context and linear path, and its use in a model."""

from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import initialize_model, log_density
from scipy import integrate, special, stats

import ardist
from ardist import networks
from tests.catalog import FIXTURES
from tests.test_tabular import KEY, perturbed, tabular

RNG, ROWS = np.random.default_rng(0), 400
FRAME = pd.DataFrame(
    {
        "share": 100 * RNG.beta(0.7, 0.9, ROWS),
        "wait": RNG.exponential(1e-6, ROWS),
        "change": 1e6 * RNG.normal(size=ROWS),
        "age": RNG.integers(18, 30, ROWS),
        "plan": pd.Categorical(RNG.choice(["c", "a"], ROWS, p=[0.7, 0.3]), ["c", "b", "a"]),
        "dose": RNG.uniform(0, 5, ROWS) * (RNG.random(ROWS) < 0.5),
    }
)
BOUNDS = {"share": (0, 100), "age": (17.5, None), "dose": (None, 5)}
REALS = FRAME[["share", "wait", "change"]]


@pytest.fixture(scope="module")
def d():
    return perturbed(tabular(FRAME, bounds=BOUNDS))


@pytest.fixture(scope="module")
def reals():
    return perturbed(tabular(REALS, bounds={"share": (0, 100)}))


@pytest.mark.slow
def test_a_column_has_all_its_mass_within_its_bounds(d):
    steps = d.conditionals(FRAME[:1])
    grid = np.tile(np.array([50, 1e-6, 0, 20, 0, 1.0]), (20_001, 1, 1))
    grid[:, 0, :2] = np.linspace([0, 0], [100, 1e-4], len(grid))
    grid[:, 0, 5] = np.linspace(1e-9, 5**0.25, len(grid)) ** 4
    grid[:, 0, 3] = np.arange(len(grid))
    density = np.exp(np.asarray(steps.log_prob(grid), float))[:, 0]
    masses = [integrate.simpson(density[:, i], x=grid[:, 0, i]) for i in (0, 1, 5)]
    masses[2] += np.exp(steps.log_prob(np.zeros(6)))[0, 5]
    assert_allclose([*masses, density[18:, 3].sum()], 1, atol=2e-3)
    for outside in {"share": 100.01}, {"share": -0.01}, {"wait": -1e-9}, {"age": 17}, {"dose": 5.1}:
        with pytest.warns(UserWarning, match="Out-of-support"):
            assert d.log_prob(FRAME[:1].assign(**outside)) == -np.inf
    assert np.isfinite(d.log_prob(FRAME[:2].assign(share=[0, 100], wait=0.0, age=18, dose=5))).all()


@pytest.mark.slow
def test_bounded_draws_have_the_moments_and_the_cdf_of_their_conditional(d):
    steps = d.conditionals(FRAME[:1])
    draws = np.asarray(steps.sample(KEY, (40_000,)), float)[:, 0]
    assert d.support(draws).all() and len(np.unique(draws[:, 0])) > 39_000  # None is clipped.
    assert_allclose((steps.mean[0] - draws.mean(0)) / draws.std(0), 0, atol=0.02)
    for level in 0.02, 0.6, 0.98:
        point = np.quantile(draws, level, axis=0, method="lower")
        assert_allclose(steps.cdf(point)[0], (draws <= point).mean(0), atol=0.01)


@pytest.mark.slow
def test_none_lifts_the_default_bound():
    row = REALS[:1].assign(wait=-1e-7)
    assert np.isfinite(tabular(REALS, bounds={"wait": (None, None)}).log_prob(row))


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"share": (0, 50)}, r"'share' holds 5\S+, which is outside its `bounds` \(0, 50\)"),
        ({"plan": (0, 1)}, "names 'plan', but the columns of numbers are"),
        ({"share": 100}, "must be a pair"),
        ({"share": (100, 0)}, "must have low < high"),
        ({"share": (np.nan, 100)}, "must have low < high"),
    ],
)
def test_bounds_that_cannot_hold_are_refused(bounds, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tabular(FRAME, bounds=bounds)


@pytest.mark.slow
def test_a_real_column_of_an_old_file_keeps_its_mass_below_zero():
    d = ardist.load(FIXTURES / "format_3/tabular.safetensors")
    assert d.conditionals([0, 1, 1, 0]).cdf(np.array([0, 0, -0.01, 0]))[2] > 0.001


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("in_polars", [False, True])
def test_a_categorical_keeps_its_declared_classes_in_their_order(in_polars):
    frame = FRAME[["plan", "change"]].assign(town=np.resize(["y", "x"], ROWS))
    if in_polars:
        plans = pl.Series("plan", frame["plan"].astype(str).tolist(), pl.Enum(["c", "b", "a"]))
        frame = pl.from_pandas(frame).with_columns(plans)
    d = tabular(frame)
    assert d.classes == {"plan": ("c", "b", "a"), "town": ("x", "y")}
    shares = FRAME["plan"].value_counts(normalize=True, sort=False)
    assert_allclose(d.conditionals(frame[:1]).probs[0, 0, :3], shares, atol=0.02)


@pytest.mark.slow
def test_a_table_is_tempered(d):
    row, cold = FRAME[:1], d.tempered(0.25)
    before, after = (np.asarray(model.conditionals(row).probs[0, 4, :3]) for model in (d, cold))
    assert_allclose(after, special.softmax(4 * np.log(before)), atol=1e-5)
    draws = cold.sample(KEY, (2000,))
    assert np.isfinite(cold.log_prob(draws)).all()
    assert draws[:, 2].std() < 0.7 * d.sample(KEY, (2000,))[:, 2].std()
    traced = jax.jit(lambda t: d.sample(KEY, (2,), temperature=t))(0.0)
    assert_allclose(traced, d.sample(jax.random.key(1), (2,), temperature=0), rtol=1e-3, atol=1e-3)
    with pytest.raises(NotImplementedError, match="The table has a column of numbers"):
        d.tempered(top_k=2)
    assert (tabular(FRAME[["plan"]]).sample(KEY, (50,), top_k=1) == 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("network", [networks.AnyOrder, networks.MADE])
def test_before_training_the_linear_path_gives_least_squares(network):
    x = RNG.lognormal(size=(ROWS, 2)) * [1, 1000]
    frame = pd.DataFrame(x, columns=["a", "b"])
    frame["c"] = x @ [3, -0.002] + RNG.normal(0, 0.1, ROWS)
    missing_share = 0.1 if network is networks.AnyOrder else 0.0
    gappy = frame.mask(RNG.random(frame.shape) < missing_share)
    d = tabular(gappy, network=network)
    errors = d.conditionals(frame).mean[:, 2] - frame["c"].to_numpy()
    assert errors.std() < 0.12 < 0.03 * frame["c"].std()
    if network is networks.AnyOrder:
        errors = d.conditionals(frame.assign(a=None)).mean[:, 0] - frame["a"].to_numpy()
        assert errors.std() < 0.04
        filled = d.impute(KEY, frame.assign(a=None), None, 1).draws[0]
        assert np.quantile(abs(filled[:, 0] - x[:, 0]), 0.9) < 0.1


@pytest.mark.slow
def test_a_table_learns_from_a_context_in_any_units(tmp_path):
    context = pd.DataFrame({"income": RNG.normal(5e4, 1e4, ROWS), "noise": RNG.random(ROWS)})
    frame = pd.DataFrame({"rent": context["income"] / 50 + RNG.normal(0, 20, ROWS)})
    d, _ = ardist.fit(KEY, tabular(frame, context=context), frame, progress=False)
    ardist.save(tmp_path / "d", d)
    new_context = pd.DataFrame({"noise": 0.5, "income": [4e4, 6e4]}, [7, 3])
    draws = ardist.load(tmp_path / "d").replace(context=new_context).sample(KEY, (500,))
    assert_allclose(draws.mean(0)[:, 0], [800, 1200], atol=25)
    with pytest.raises(ValueError, match=r"`context` must have shape \(400, C\)"):
        tabular(frame, context=context[:5])


@pytest.mark.slow
def test_the_unconstrained_form_has_the_right_jacobian_and_the_columns_scale(reals):
    transform, unconstrained = (
        biject_to(reals.support),
        RNG.normal(size=(200, 3)).astype(np.float32),
    )
    rows = transform(unconstrained)
    assert reals.support(rows).all()
    assert_allclose(np.log(np.std(rows, 0) / REALS.std()), 0, atol=0.7)
    assert_allclose(transform.inv(rows), unconstrained, atol=2e-3)
    slopes = jax.jvp(transform, (unconstrained,), (np.ones_like(unconstrained),))[1]
    assert_allclose(
        transform.log_abs_det_jacobian(unconstrained, rows), np.log(slopes).sum(1), atol=1e-3
    )


@pytest.mark.slow
def test_a_table_of_reals_is_a_prior_under_nuts(reals):
    mcmc = MCMC(NUTS(lambda: numpyro.sample("row", reals)), num_warmup=300, num_samples=1500)
    mcmc.run(KEY)
    for nuts_draws, exact_draws in zip(mcmc.get_samples()["row"].T, reals.sample(KEY, (5000,)).T):
        assert stats.ks_2samp(nuts_draws, exact_draws).statistic < 0.12


@pytest.mark.slow
@pytest.mark.parametrize("network", [networks.AnyOrder, networks.MADE])
def test_observe_returns_the_rows_with_their_latent_gaps_filled(network):
    d, rows = tabular(FRAME, network=network).tempered(0.9), FRAME[:3].copy()
    rows.loc[0, "wait"] = rows.loc[2, "share"] = np.nan
    observe_results = []

    def model():
        observe_results.append(ardist.observe("x", d, rows[rows.columns[::-1]], gaps="latent"))

    log_joint, _ = log_density(model, (), {}, {"x_missing": np.array([2e-6, 40])})
    filled = rows.fillna({"wait": 2e-6, "share": 40})
    assert_allclose(log_joint, d.log_prob(filled).sum(), rtol=1e-5)
    assert_allclose(d.to_frame(observe_results[0])[REALS.columns], filled[REALS.columns], rtol=1e-6)
    start = initialize_model(KEY, model).param_info
    assert np.isfinite(start.potential_energy) and np.isfinite(start.z_grad["x_missing"]).all()


@pytest.mark.slow
def test_latent_classes_are_sampled_by_gibbs(d):
    row = FRAME[:1].assign(plan=None)

    def model():
        noise = numpyro.sample("noise", dist.Normal())
        plan = ardist.observe("x", d, row, gaps="latent")[0, 4]
        numpyro.sample("y", dist.Normal(plan + noise), obs=2.0)

    mcmc = MCMC(ardist.GapGibbs(NUTS(model)), num_warmup=100, num_samples=3000)
    mcmc.run(KEY)
    joint = d.log_prob(pd.concat([row.assign(plan=plan) for plan in d.classes["plan"]]))
    expected = special.softmax(joint + stats.norm.logpdf(2, np.arange(3), np.sqrt(2)))
    counts = np.bincount(np.asarray(mcmc.get_samples()["x_missing"], int)[:, 0], minlength=3)
    assert_allclose(counts / 3000, expected, atol=0.05)


@pytest.mark.slow
def test_what_cannot_be_latent_is_refused_in_the_users_terms(d):
    with pytest.raises(ValueError, match="column of classes, of integers or with a mass at 0"):
        initialize_model(KEY, lambda: numpyro.sample("row", d))
    observe = handlers.seed(ardist.observe, 0)
    with pytest.raises(NotImplementedError, match=r"columns \['age', 'dose'\] cannot be latent"):
        observe("x", d, FRAME[:2].assign(age=None, dose=None, wait=None), gaps="latent")
    with pytest.raises(ValueError, match="`gaps` must be 'auto' or 'latent', but got 'fill'"):
        observe("x", d, FRAME, gaps="fill")
    with pytest.raises(TypeError, match="`d` is a distribution of independent steps, Normal"):
        observe("x", dist.Normal(), np.zeros(3), gaps="latent")
    assert_array_equal(np.isnan(observe("x", d, FRAME[:1].assign(age=None))), [np.arange(6) == 3])


def test_a_result_is_never_in_another_order_than_the_frame():
    frame = pd.DataFrame({"a": [0.1, 5.5, 2.2, 3.3], "b": list("xyxy")}, index=list("pqrs"))
    d = tabular(frame, context=pd.DataFrame({"u": [1.0, 4, 2, 3]}, frame.index))
    swapped = frame[["b", "a"]]
    assert_allclose(d.log_prob(swapped), d.log_prob(frame))
    with pytest.raises(ValueError, match="order"):
        d.log_prob(frame.sort_values("a"))
    for method in (
        d.conditionals,
        d.step_log_probs,
        partial(d.residuals, KEY),
        partial(d.impute, KEY),
    ):
        with pytest.raises(ValueError, match=r"another order.*x\[\['a', 'b'\]\]"):
            method(swapped)
