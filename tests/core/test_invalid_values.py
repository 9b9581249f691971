"""A value outside the support is never read as if it were another one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ardist
from ardist import heads, plots
from tests.catalog import ar1, build

KEY = jax.random.key(0)
CASES = {
    "inf": (lambda: ar1(0.5), np.inf),
    "fraction": (lambda: ar1(0.5).replace(head=heads.Poisson()), 2.5),
    "negative count": (lambda: ar1(0.5).replace(head=heads.Poisson()), -2),
    "class": (lambda: ar1(0.5).replace(head=heads.Bernoulli()), 2),
    "column": (lambda: build("Window", "PerPosition", 4), 0.5),
}
READERS = {
    "conditionals": lambda d, x: d.conditionals(x).log_prob(np.ones(4))[2:],
    "step_log_probs": lambda d, x: d.step_log_probs(x)[2:],
    "forecast": lambda d, x: d.forecast(x, 2).step_log_probs([1, 1]),
    "forecast's draws": lambda d, x: d.forecast(x, 2).sample(KEY),
    "impute": lambda d, x: d.impute(KEY, x, [True, True, False, False], 2, num_particles=4).draws,
}
PAIRS = [(c, r) for c in CASES for r in READERS if not (c == "column" and "forecast" in r)]


@pytest.mark.slow(after=1)
@pytest.mark.parametrize(("case", "reader"), PAIRS)
def test_a_concrete_one_raises_and_a_traced_one_spoils_what_follows(case, reader):
    build_model, bad = CASES[case]
    d, x, read = build_model(), jnp.array([1, bad, 1, 1]), READERS[reader]
    with pytest.raises(ValueError, match=rf"`x` holds {bad} at \(1,\).*outside the head's support"):
        read(d, x)
    compiled = jax.jit(lambda x: read(d, x))
    spoilt, right = compiled(x), compiled(x.at[1].set(1))
    assert np.all(np.isnan(spoilt) if spoilt.dtype.kind == "f" else spoilt == -1)
    assert np.isfinite(right).all() and np.all(right != -1)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_the_steps_up_to_it_in_the_order_keep_their_conditionals(bad):
    means = jax.jit(lambda d, x: d.conditionals(x).mean)
    assert_allclose(means(ar1(0.5), np.array([1, bad, 3, 1])), [0, 0.5, np.nan, np.nan])
    backwards = ar1(0.5, order=[3, 2, 1, 0])
    assert_allclose(means(backwards, np.array([1, bad, 3, 1])), [np.nan, 1.5, 0.5, 0])


def test_padding_and_what_is_not_observed_may_hold_anything():
    d, x = ar1(0.5, lengths=2), [1, 2, np.inf, -np.inf]
    assert_allclose(d.step_log_probs(x), [-1.4189385, -2.0439385, 0, 0], rtol=1e-6)
    assert d.forecast(x, 1).conditionals([0]).mean == 1
    assert np.isfinite(ar1(0.5).impute(KEY, x, [True, True, False, False], 1).draws).all()


def test_a_traced_prefix_that_is_not_finite_spoils_the_result():
    network = lambda x: jnp.where(jnp.roll(x, 1) > 0, 1.0, 0.0)  # noqa: E731
    score = jax.jit(lambda p: ar1(0.0, 1).replace(network=network, prefix=p).log_prob([0]))
    assert np.isnan(score(np.array([np.nan]))) and np.isfinite(score(np.array([1.0])))


def test_fit_and_the_plots_refuse_one_too():
    d, x = ar1(np.zeros(())).replace(head=heads.Poisson()), [1, 2.5, 3, 1]
    for use in (ardist.fit, plots.calibration, lambda _, d, x: plots.surprise(d, x)):
        with pytest.raises(ValueError, match=r"holds 2\.5 at \(1,\)"):
            use(KEY, d, x)
