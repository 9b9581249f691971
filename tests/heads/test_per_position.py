"""A separate head for each column of a table."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import COLUMNS, build

OUTPUTS = jnp.array([0.5, -0.3, 1.0])


def table(columns, size=None, **arguments):
    head = heads.PerPosition(columns)
    network = networks.Window(lambda _: OUTPUTS[: head.num_params], 0)
    return AutoregressiveDistribution(network, head, size or len(columns), **arguments)


def test_each_stored_column_has_its_own_head_and_support():
    d = table(COLUMNS, order=[2, 0, 3, 1], validate_args=False)
    normal = stats.norm(0.5, np.exp(-0.3)).logpdf
    expected = (
        normal(-1.5),
        stats.poisson(np.exp(0.5)).logpmf(7),
        special.log_softmax(OUTPUTS)[2],
        normal(3),
    )
    assert_allclose(d.step_log_probs([-1.5, 7, 2, 3]), expected, rtol=1e-5)
    rows = np.array([[0.5, 1, 1, 0.5], [0, 0.5, 1, 0], [0, -1, 1, 0], [0, 1, 3, 0]])
    assert np.isfinite(d.log_prob(rows)).tolist() == d.support(rows).tolist() == [1, 0, 0, 0]


@pytest.mark.slow
def test_a_mixed_table_passes_its_checks_and_has_finite_gradients(key):
    d = build("module", "PerPosition", 4)
    report = d.check(key)
    assert report.passed and not report["normalization"].skipped, report
    slope = jax.grad(lambda d: d.log_prob(jnp.array([-1e3, 40, 2, -0.5])))(d).network.weight
    assert np.isfinite(slope).all()


def test_finite_columns_are_integers_that_can_be_searched_and_tempered(key):
    d = table([heads.Bernoulli(), heads.Categorical(3)])
    values, log_probs = d.beam_search(6)
    assert values[0].tolist() == d.sample(key, temperature=0).tolist() == [1, 2]
    assert d.dtype == np.int32 and abs(special.logsumexp(log_probs)) < 1e-6


def test_what_a_column_cannot_do_is_an_error():
    with pytest.raises(ValueError, match=r"head is for 4 positions, but .* has 5"):
        table(COLUMNS, 5)
    with pytest.raises(NotImplementedError, match=r"Gaussian .*`top_k`"):
        table(COLUMNS).tempered(top_k=2)
