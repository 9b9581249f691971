"""What a plain call of `fit` guards against, and what it says."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions.transforms import AffineTransform
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import ar1

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
COV = 0.7 ** np.abs(np.subtract.outer(range(6), range(6)))
TABLE, NEW = np.split(RNG.multivariate_normal(np.zeros(6), COV, 2300), [300])


def fit(d, data, **options):
    return ardist.fit(KEY, d, data, **{"progress": False} | options)


def made(**arguments):
    head = heads.GaussianMixture(3)
    network = networks.MADE(6, head.num_params, width=64, depth=2, key=KEY)
    return AutoregressiveDistribution(network, head, 6, **arguments)


def gru(steps, head=None, **arguments):
    head = head or heads.Gaussian()
    network = networks.GRU(head.num_params, width=4, key=KEY)
    return AutoregressiveDistribution(network, head, steps, **arguments)


@pytest.mark.slow
def test_a_plain_call_does_not_learn_a_table_by_heart(capsys):
    truth = stats.multivariate_normal(cov=COV).logpdf(NEW).mean()
    with warnings.catch_warnings(action="error", category=UserWarning):
        safe, history = fit(made(), TABLE, progress=True)
    assert "holds out 30 of 300 rows" in capsys.readouterr().err and history["validation"]
    assert safe.log_prob(NEW).mean() > truth - 0.4
    again, later = ardist.fit(jax.random.key(1), safe, TABLE, progress=False)
    assert_allclose(later["validation"][0], min(history["validation"]), atol=0.1)  # the same rows
    assert again.log_prob(NEW).mean() > safe.log_prob(NEW).mean() - 0.1
    unsafe, history = fit(made(), TABLE, validation=0, max_epochs=600)
    assert unsafe.log_prob(NEW).mean() < truth - 1 and not history["validation"]


@pytest.mark.slow
def test_raw_scales_are_refused_and_train_as_well_under_the_recipe():
    units, offsets = np.array([1e-3, 1e4, 1, 1, 1, 1]), np.array([0, 5e4, 0, 0, 0, 0])
    raw, standard = TABLE * units + offsets, (TABLE - TABLE.mean(0)) / TABLE.std(0)
    for table in TABLE * units[0], TABLE + 200 * np.eye(6)[0]:
        with pytest.raises(ValueError, match=r"in column 0.*AffineTransform"):
            fit(made(), table)
    d, _ = fit(made(transform=AffineTransform(raw.mean(0), raw.std(0))), raw)
    expected = fit(made(), standard)[0].log_prob(standard).mean() - np.log(raw.std(0)).sum()
    assert_allclose(d.log_prob(raw).mean(), expected, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "message"),
    [
        (np.maximum(TABLE[:, 2], 0), "onto the value 0, .* at position 2"),
        (np.sign(TABLE[:, 2]), "onto the value -?1, .* at position 2"),
        (np.full(300, 2.0), "onto the value 2, which `data` holds 300 times"),
    ],
)
def test_a_collapse_onto_a_repeated_value_warns(column, message):
    with pytest.warns(UserWarning, match=message):
        fit(made(), np.c_[TABLE[:, :2], column, TABLE[:, 3:]])


@pytest.mark.slow
def test_rounding_and_a_discrete_head_are_no_collapse():
    head = heads.PerPosition([heads.Gaussian()] * 5 + [heads.ZeroInflated(heads.Poisson())])
    d = made().replace(head=head, network=networks.MADE(6, 2, width=32, depth=1, key=KEY))
    with warnings.catch_warnings(action="error", category=UserWarning):
        fit(made(), TABLE.round(1))
        fit(d, np.c_[TABLE[:, :5], (TABLE[:, 5] > 0) * RNG.poisson(8, 300)])


def test_it_shows_what_it_trains_and_what_it_leaves(capsys):
    network = networks.AR([0.0], covariate_coef=[0.0])
    d = AutoregressiveDistribution(network, heads.Gaussian(1.5), 6, covariates=np.ones((6, 1)))
    _, history = fit(d, TABLE, trainable="network.coef", progress=True)
    said = capsys.readouterr().err
    assert "trains 1 number: network.coef." in said and "network.covariate_coef, head." in said
    assert "defaults: network.intercept = 0." in said
    assert "holds out" not in said and not history["validation"]


@pytest.mark.slow
def test_one_series_gives_its_end_and_so_do_rows_with_weights_of_their_own():
    y = np.asarray(ar1(0.8, 100).sample(KEY, (20,)))
    for d, data in (gru(100), y[0]), (gru(100, heads.Gaussian(np.ones(20))), y):
        fitted, history = fit(d, data, max_epochs=3)
        expected = -fitted.step_log_probs(data)[..., 90:].sum(-1).mean()
        assert_allclose(min(history["validation"]), expected, rtol=1e-4)
        spoilt = fit(d, np.where(np.arange(100) < 90, data, 3), max_epochs=3)[1]
        assert_allclose(spoilt["train"], history["train"], rtol=1e-6)


@pytest.mark.slow
def test_held_out_rows_take_their_own_inputs_along_and_are_not_trained_on():
    signs = RNG.choice([-1.0, 1.0], (200, 1))
    network = networks.MADE(1, 1, width=8, depth=1, context_size=1, key=KEY)
    d = AutoregressiveDistribution(network, heads.Gaussian(1.0), 1, context=signs)
    fitted, history = fit(d, signs + 1e-3 * RNG.normal(size=(200, 1)), validation=0.25)
    assert_allclose(min(history["validation"]), stats.norm(0, 1e-3).entropy(), atol=0.2)
    assert fitted.context.shape == (200, 1)


@pytest.mark.slow
def test_too_little_to_hold_out_warns():
    with pytest.warns(UserWarning, match="too small to hold any out"):
        fit(gru(3), np.arange(3.0), max_epochs=1)
    with pytest.raises(ValueError, match="from 0 to below 1, but got 20"):
        fit(gru(3), np.arange(3.0), validation=20)


@pytest.mark.slow
def test_the_columns_of_a_table_are_matched_by_name(tmp_path):
    table, network = (
        pd.DataFrame(TABLE[:, :3], columns=[*"abc"]),
        networks.AnyOrder(3, 2, width=4, depth=1, key=KEY),
    )
    start, swapped = AutoregressiveDistribution(network, heads.Gaussian(), 3), table[[*"bac"]]
    ardist.save(tmp_path / "d", fit(start, table, max_epochs=1)[0])
    d = ardist.load(tmp_path / "d").tempered(0.5)
    assert_allclose(d.log_prob(swapped), d.log_prob(table))
    assert_allclose(d.log_prob(swapped.iloc[0]), d.log_prob(table)[0], rtol=1e-5)
    losses = [fit(start, table, validation=own, max_epochs=1)[1] for own in (table, swapped)]
    assert losses[0] == losses[1]
    with pytest.raises(ValueError, match=r"\['b', 'a', 'c'\]"):
        ardist.load(tmp_path / "d", start).conditionals(swapped)
    with pytest.raises(ValueError, match=r"\['b', 'a', 'z'\]"):
        d.log_prob(swapped.rename(columns={"c": "z"}))
    assert_allclose(d.log_prob(table.set_axis([*"xyz"], axis=1)), d.log_prob(TABLE[:, :3]))


def test_raw_covariates_are_refused():
    network = networks.GRU(2, width=4, covariate_size=2, key=KEY)
    years = np.c_[np.ones(6), 2000 + np.arange(6)]
    with pytest.raises(ValueError, match="Column 1 of `covariates` is typically 2002"):
        fit(gru(6).replace(network=network, covariates=years), TABLE, max_epochs=1)


def test_a_large_markov_table_is_the_frequencies_of_all_the_data():
    x = np.random.default_rng(0).integers(15, size=(64, 100))
    d = AutoregressiveDistribution(networks.Markov(np.zeros((15, 15))), heads.Categorical(15), 100)
    fitted, history = fit(d, x)
    counts = np.zeros((15, 15))
    np.add.at(counts, (np.pad(x, [(0, 0), (1, 0)])[:, :-1], x), 1)
    assert_allclose(
        jax.nn.softmax(fitted.network.logits), counts / counts.sum(1)[:, None], atol=1e-3
    )
    assert not history["validation"]


def test_a_column_without_values_is_named():
    network = networks.AnyOrder(6, 2, width=4, depth=1, key=KEY)
    d, table = AutoregressiveDistribution(network, heads.Gaussian(), 6), TABLE.copy()
    table[1:, 2] = table[:, 4] = np.nan
    with pytest.raises(ValueError, match="has a value at position 4, so"):
        fit(d, table, max_epochs=1)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (heads.Categorical(50), "classes as numbers.*vocab_size=50"),
        (heads.Poisson(), "raw counts.*log1p"),
        (heads.PerPosition([heads.Gaussian(), heads.Poisson()]), "raw counts.*tabular"),
    ],
)
def test_a_network_that_reads_raw_integers_is_told_what_to_pass(head, message):
    network = networks.MADE(2, head.num_params, width=4, depth=1, key=KEY)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=message):
        fit(AutoregressiveDistribution(network, head, 2), np.arange(80).reshape(40, 2) % 45)


@pytest.mark.slow
def test_large_counts_are_no_raw_scale_for_a_network_that_reads_their_logs():
    made = networks.MADE(2, 1, width=4, depth=1, key=KEY)
    d = AutoregressiveDistribution(networks.Transformed(made, jnp.log1p), heads.Poisson(), 2)
    counts = RNG.poisson(200, (100, 2))
    with warnings.catch_warnings(action="error", category=UserWarning):
        fitted, _ = fit(d, counts)
    assert_allclose(fitted.conditionals(counts).mean.mean(0), counts.mean(0), rtol=0.03)
