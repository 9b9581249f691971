import copy
import itertools
import pickle
import subprocess
import sys
from functools import partial

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import constraints, transforms
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import Dense, Y, ar1, build, shift


def test_the_first_and_last_terms_are_counted_once():
    expected = [-1.4189385, -2.0439385, -1.0439385, -1.7001885]
    assert_allclose(ar1(0.5).step_log_probs(Y), expected, rtol=1e-6)
    assert_allclose(ar1(0.5).log_prob(Y), sum(expected), rtol=1e-6)


def test_the_order_is_not_taken_for_its_inverse():
    d = ar1(0.5, 3, order=[2, 0, 1])
    assert_allclose(d.log_prob([1, 2, 3]), -8.5068156, rtol=1e-6)
    assert_allclose(d.conditionals([1, 2, 3]).mean, [1.5, 0.5, 0])
    assert_array_equal(d.order, [2, 0, 1])


def test_a_traced_order_works_and_a_wrong_one_gives_nan():
    score = jax.jit(lambda order: ar1(0.5, 3, order=order).log_prob([1, 2, 3]))
    assert_allclose(score(jnp.array([2, 0, 1])), -8.5068156, rtol=1e-6)
    assert np.isnan(score(jnp.array([2, 0, 0])))


def test_an_image_is_its_flattened_series(key):
    order = np.random.default_rng(0).permutation(6)
    flat, image = ar1(0.5, 6, order=order), ar1(0.5, (2, 3), order=order)
    x = image.sample(key, (2,))
    assert_allclose(x.reshape(2, 6), flat.sample(key, (2,)))
    assert_allclose(image.step_log_probs(x).reshape(2, 6), flat.step_log_probs(x.reshape(2, 6)))
    assert image.conditionals(x).batch_shape == (2, 2, 3)


def test_sample_batch_and_time_axes_of_equal_size_stay_apart(key):
    phi, scale = np.array([0.1, 0.5, 0.9]), np.array([1.0, 10.0, 100.0])
    d = AutoregressiveDistribution(networks.AR(phi[:, None]), heads.Gaussian(scale), 3)
    x = np.asarray(d.sample(key, (3,)))
    means = phi[:, None] * np.pad(x, [(0, 0), (0, 0), (1, 0)])[..., :-1]
    assert d.batch_shape == (3,)
    assert_allclose(d.step_log_probs(x), stats.norm.logpdf(x, means, scale[:, None]), rtol=1e-5)
    assert (np.diff(np.abs(x).mean((0, 2))) > 0).all()


def test_a_user_class_declares_batch_axes_and_weights_have_none():
    class Undeclared(eqx.Module):
        phi: jax.Array

        def __call__(self, x):
            return self.phi.sum() * shift(x)

    class Declared(Undeclared):
        arg_constraints = {"phi": constraints.real}  # noqa: RUF012

    phi = jnp.array([0.2, 0.3])
    assert_allclose(ar1(0.0).replace(network=Undeclared(phi)).log_prob(Y), ar1(0.5).log_prob(Y))
    assert_allclose(ar1(0.0).replace(network=Declared(phi)).log_prob(Y), ar1(phi).log_prob(Y))


def test_context_gives_a_plain_function_its_series_parameters():
    d = ar1(0.0).replace(network=lambda x, context: context[0] * shift(x), context=[[0.2], [0.5]])
    assert_allclose(d.log_prob(Y), ar1([0.2, 0.5]).log_prob(Y))


def test_a_forecast_keeps_its_history_in_order(key):
    d = AutoregressiveDistribution(networks.AR([0.5, -0.3]), heads.Gaussian(1.0), 2)
    draws = d.forecast([1, 2], 3).sample(key, (100_000,))
    assert_allclose(draws.mean(0), [0.7, -0.25, -0.335], atol=0.015)
    assert_allclose(draws.var(0), [1, 1.25, 1.2525], atol=0.025)


def test_a_forecast_is_the_rest_of_the_joint_from_each_series_own_end(key):
    whole = build("Recurrent", "Gaussian", 6, before=2, inputs=True, batch=(2,))
    whole = whole.replace(prefix_lengths=[2, 1])
    x, covariates = np.asarray(whole.sample(key)), np.asarray(whole.covariates)
    past = whole.replace(event_shape=4, covariates=covariates[:, :6], lengths=[4, 1])
    seen = np.where(np.arange(4) < [[4], [1]], x[:, :4], np.nan)
    future = past.forecast(seen, 2, covariates=np.stack([covariates[0, 6:], covariates[1, 3:5]]))
    terms = whole.step_log_probs(x)
    got = future.step_log_probs(np.stack([x[0, 4:], x[1, 1:3]]))
    assert_allclose(got, np.stack([terms[0, 4:], terms[1, 1:3]]), rtol=1e-5)


def test_replace_moves_a_model_and_leaves_the_original():
    d = ar1(0.5, prefix=[3.0])
    assert_allclose(d.replace(event_shape=3, prefix=Y[:1]).log_prob(Y[1:]), -4.7880655, rtol=1e-6)
    assert_allclose(d.replace(prefix=None).log_prob(Y), ar1(0.5).log_prob(Y))
    assert d.prefix == 3 and d.event_shape == (4,) and d.covariates is None


@pytest.mark.parametrize("convert", [list, tuple, np.int8, pd.Series, xr.DataArray, np.ma.array])
def test_ordinary_containers_work_everywhere(convert):
    values = [1, 2, 0, -1]
    d = AutoregressiveDistribution(
        networks.AR(convert([1, -1])), heads.Gaussian(1), 4,
        prefix=convert([2]), order=convert([1, 0, 2, 3]), lengths=convert([4, 3]),
    )  # fmt: skip
    errors = np.array([2 - 2, 1 - 0, 0 + 1, -1 + 1])
    expected = stats.norm.logpdf(errors).cumsum()[[3, 2]]
    assert_allclose(d.log_prob([convert(values)] * 2), expected, rtol=1e-6)


@pytest.mark.parametrize("network", ["Window", "module"])
@pytest.mark.parametrize("steps", [0, 1])
def test_sizes_of_zero_and_one(network, steps, key):
    d = build(network, "Gaussian", steps)
    x = d.sample(key, (2,))
    assert x.shape == d.step_log_probs(x).shape == (2, steps)
    assert_allclose(d.log_prob(x), stats.norm.logpdf(x).sum(1), rtol=1e-6)
    assert d.log_prob(d.sample(key, (0,))).shape == (0,)


@pytest.mark.slow(after=4)
@pytest.mark.parametrize(
    ("network", "head", "bad"),
    [
        *(("Markov", "Categorical", bad) for bad in (-1, 3, 0.5, np.inf)),
        ("Table", "Categorical", -3),
        ("Window", "LogisticMixture", 3),
        ("AR", "Bernoulli", 2),
        ("AR", "Gaussian(scale)", np.inf),
        ("Window", "Discretized", 2.5),
        ("Transformed", "lambda count", -2),
        ("Transformed", "lambda positive", -5.0),
        ("Window", "lambda moving support", 9.0),
    ],
)
def test_values_outside_the_support_score_minus_infinity(network, head, bad):
    d, x = build(network, head, 3), jnp.array([1, bad, 1])
    terms = jax.jit(d.replace(validate_args=False).step_log_probs)(x)
    assert np.isfinite(terms[0]) and terms[1] == -np.inf
    assert np.isnan(terms[2]) != (head == "lambda moving support")  # That 9 can still be read.
    assert jax.jit(d.log_prob)(x) == -np.inf


def test_traced_arguments_out_of_range_give_nan_and_never_clamp():
    score = jax.jit(lambda **arguments: ar1(0.5, prefix=[0.0], **arguments).log_prob(Y))
    assert_allclose(score(lengths=2), -3.462877, rtol=1e-6)
    assert np.isnan([score(lengths=5), score(lengths=-1), score(prefix_lengths=2)]).all()
    tokens = jax.jit(lambda p: build("Markov", "Categorical", 2, prefix=p).log_prob([0, 1]))
    assert np.isnan([tokens(jnp.array([p])) for p in (3, -1, 0.5)]).all()


def test_attributes_follow_the_head():
    expected = {
        "Gaussian": (constraints.real, True, "float32"),
        "GaussianMixture": (constraints.real, True, "float32"),
        "Categorical": (constraints.integer_interval(0, 2), False, "int32"),
        "lambda count": (constraints.nonnegative_integer, False, "int32"),
        "lambda positive": (constraints.positive, True, "float32"),
    }
    for head, (support, has_rsample, dtype) in expected.items():
        d = build("Window", head, 3)
        assert d.support == constraints.independent(support, 1)
        assert (d.has_rsample, d.dtype) == (has_rsample, dtype)


def test_a_support_may_differ_by_position():
    def head(out, position):
        return dist.Uniform(0, jnp.array([1.0, 2.0, 3.0])[position])

    d = AutoregressiveDistribution(shift, head, 3, order=[2, 0, 1])
    assert d.support(jnp.array([[0.5, 1.5, 2.5], [1.5, 0.5, 0.5]])).tolist() == [True, False]
    assert_allclose(dist.biject_to(d.support)(jnp.zeros(3)), [0.5, 1, 1.5])


def test_composite_conditionals_have_the_attributes_of_their_members(key):
    d = build("Window", "GaussianMixture", 2)
    x = d.sample(key, (2,))
    step = d.conditionals(x)
    normals, probs = step.component_distribution, step.mixing_distribution.probs
    assert step.sample(key, (5,)).shape == (5, 2, 2) and normals.batch_shape == (2, 2, 2)
    assert_allclose(step.mean, (probs * normals.loc).sum(-1), rtol=1e-5, atol=1e-7)
    expected = (probs * stats.norm.cdf(x[..., None], normals.loc, normals.scale)).sum(-1)
    assert_allclose(step.cdf(x), expected, rtol=1e-5)


def test_it_passes_into_and_out_of_transformations():
    d = jax.jit(lambda phi: ar1(phi, order=[0, 1, 2, 3]))(0.5)
    gradient = jax.grad(lambda d: d.log_prob(Y))(d)
    assert_allclose(gradient.network.coef, [((Y[1:] - Y[:-1] / 2) * Y[:-1]).sum()])
    assert isinstance(gradient, AutoregressiveDistribution)


def test_axes_stacked_by_vmap_are_batch_axes(key):
    def make(seed):
        return build("module", "Gaussian", 3).replace(prefix=[[1.0], [2.0]], network=Dense(seed))

    seeds = jnp.array([[0.1, 0.2], [0.5, -1.0]])
    stacked, x = jax.vmap(make)(seeds), Y[:3]
    assert stacked.batch_shape == (2, 2)
    for use in (lambda d: d, lambda d: d.tempered(0.5), lambda d: d.forecast(x, 3)):
        expected = [use(make(seed)).log_prob(x) for seed in seeds]
        assert_allclose(use(stacked).log_prob(x), expected, rtol=1e-5)
    assert stacked.expand((5, 2, 2)).sample(key).shape == (5, 2, 2, 3)


@pytest.mark.parametrize(
    ("network", "clone"),
    [("AR", lambda d: pickle.loads(pickle.dumps(d))), ("AR", copy.deepcopy)]
    + [(name, lambda d: pickle.loads(cloudpickle.dumps(d))) for name in ("module", "Window")],
)
def test_pickling(network, clone):
    d = build(network, "Gaussian(scale)", 4, 1, order=[1, 0, 2, 3]).tempered(0.5).expand((2,))
    assert_array_equal(clone(d).log_prob(Y), d.log_prob(Y))


def test_new_numbers_are_not_traced_again(key):
    traces = itertools.count()

    class Counting(networks.AbstractNetwork):
        def __call__(self, x, context):
            next(traces)
            return context[0] * shift(x)

    def use(number):
        d = AutoregressiveDistribution(Counting(), heads.Gaussian(number), 4, context=[number])
        d.log_prob(Y), d.sample(key), d.sample(key, temperature=number)
        return next(traces)

    assert use(0.3) + 1 == use(0.4)


@pytest.mark.slow
def test_the_import_is_light_and_changes_no_setting():
    code = """
import sys, jax
before = dict(jax.config.values)
import ardist
assert not {"arviz", "pandas", "matplotlib", "flax", "tensorflow_probability"} & sys.modules.keys()
assert all(jax.config.values[name] == value for name, value in before.items())
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_types_that_methods_return_are_exported(key):
    assert {"Imputation", "Report", "Result"} <= set(ardist.__all__)
    assert isinstance(ar1(0.5).impute(key, Y, num_draws=1), ardist.Imputation)
    report = ar1(0.5, steps=0).check(key)
    assert isinstance(report, ardist.Report)
    assert isinstance(report["causality"], ardist.Result)


def test_repr_names_the_parts_and_the_shapes_also_under_jit():
    d = ar1(np.array([0.1, 0.5]))
    expected = (
        "AutoregressiveDistribution(network=AR, head=Gaussian, batch_shape=(2,), event_shape=(4,))"
    )
    texts = [repr(d), str(d), repr(copy.deepcopy(d))]
    jax.jit(lambda traced: texts.append(repr(traced)))(d)
    assert texts == [expected] * 4


def test_repr_names_functions_wrapped_heads_and_transforms():
    def normal(loc, scale):
        return dist.Normal(loc, scale)

    d = AutoregressiveDistribution(lambda x: shift(x), partial(normal, scale=1.0), 4)
    assert "network=<lambda>, head=normal," in repr(d)
    chain = transforms.ComposeTransform(
        [transforms.AffineTransform(0, 2), transforms.ExpTransform()]
    )
    assert repr(d.replace(transform=chain)).endswith("transform=AffineTransform then ExpTransform)")
    tokens = AutoregressiveDistribution(networks.Markov(np.eye(2)), heads.Categorical(2), 4)
    restricted = tokens.constrained([[0, 0]]).tempered(0.5)
    assert "head=Tempered(Constrained(Categorical))," in repr(restricted)
