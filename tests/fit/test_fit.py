import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from arch import arch_model
from arch.data import sp500
from numpy.testing import assert_allclose, assert_array_equal

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import ar1, shift


def fit(d, data, **options):
    return ardist.fit(jax.random.key(0), d, data, progress=False, **options)


def trainable_ar(steps, **arguments):
    network = networks.AR(np.zeros(1), covariate_coef=arguments.pop("covariate_coef", None))
    return AutoregressiveDistribution(network, heads.Gaussian(np.array(1.0)), steps, **arguments)


@pytest.mark.parametrize("terms", [2, 3])
def test_the_limit_cycle_is_fitted_as_by_least_squares(terms):
    rng, x = np.random.default_rng(0), [1.0, 0.95]
    for noise in rng.normal(0, 0.02, 2998):
        x.append(1.9 * x[-1] - 0.95 * x[-2] + 0.15 * (x[-1] - x[-1] ** 3) + noise)
    x = np.array(x)
    design = np.stack([x[1:-1], x[:-2], x[1:-1] ** 3][:terms], 1)
    coef, (squares,), *_ = np.linalg.lstsq(design, x[2:])

    def mean(coef, window):
        return coef @ jnp.append(window, window[0] ** 3)[:terms]

    network = networks.Window(jax.tree_util.Partial(mean, jnp.zeros(terms)), 2)
    d = AutoregressiveDistribution(network, heads.Gaussian(np.array(1.0)), 2998, prefix=x[:2])
    fitted, history = fit(d, x[2:])
    assert_allclose(fitted.network.fn.args[0], coef, atol=1e-3)
    assert_allclose(fitted.head.scale, np.sqrt(squares / 2998), rtol=2e-3)
    assert_allclose(min(history["train"]), -fitted.log_prob(x[2:]), rtol=1e-5)


def test_mini_batches_cut_the_inputs_along_with_the_data(key):
    rng = np.random.default_rng(0)
    inputs = {
        "prefix": 5 * rng.normal(size=(101, 1)),
        "covariates": rng.normal(size=(101, 7, 1)),
        "lengths": rng.integers(1, 7, 101),
    }
    truth = networks.AR([0.7], covariate_coef=[2.0])
    y = AutoregressiveDistribution(truth, heads.Gaussian(0.1), 6, **inputs).sample(key)
    y = np.where(np.arange(6) < inputs["lengths"][:, None], y, np.nan)
    d = trainable_ar(6, covariate_coef=[0.0], **inputs)
    fitted, history = fit(d, y, batch_size=16)
    found = fitted.network.coef[0], fitted.network.covariate_coef[0], fitted.head.scale
    assert_allclose(found, [0.7, 2, 0.1], atol=0.015)
    assert_allclose(min(history["train"]), -fitted.log_prob(y).mean(), rtol=1e-4)
    for name in inputs:
        assert_array_equal(getattr(fitted, name), getattr(d, name))
    assert fitted.network.intercept == 0
    with pytest.raises(ValueError, match=r"validation=\(d.replace"):
        fit(d, y, validation=y)


def test_early_stopping_returns_the_best_weights(key):
    train, held_out = ar1(0.9, 200).sample(key), ar1(0.4, 100).sample(key)
    d = trainable_ar(200)
    other = d.replace(event_shape=100)
    options = {"optimizer": optax.sgd(0.01), "patience": 3, "trainable": "network"}
    fitted, history = fit(d, train, validation=(other, held_out), **options)
    losses = history["validation"]
    assert 0 < np.argmin(losses) == len(losses) - 4
    assert_allclose(-fitted.replace(event_shape=100).log_prob(held_out), min(losses), rtol=1e-5)
    assert fitted.head.scale == 1


@pytest.mark.slow
def test_the_defaults_learn_a_neural_model_and_new_weights_do_not_recompile(key):
    traces = []

    class Counted(networks.GRU):
        def __call__(self, x):
            traces.append(1)
            return super().__call__(x)

    truth = ar1(0.8, 16)
    data, counts = truth.sample(key, (512,)), []
    for seed in range(2):
        network = Counted(2, width=8, key=jax.random.key(seed))
        d = AutoregressiveDistribution(network, heads.Gaussian(), 16)
        fitted, _ = fit(d, data[:384], validation=data[384:], max_epochs=60)
        counts.append(len(traces))
    assert counts[0] == counts[1]
    longer = ar1(0.8, 2000)
    x = longer.sample(jax.random.key(1))
    assert fitted.replace(event_shape=2000).log_prob(x) > longer.log_prob(x) - 0.05 * 2000


def test_scheduled_sampling_is_not_maximum_likelihood(key):
    y = ar1(0.9, 2000).sample(key)
    options = {"optimizer": optax.adam(0.05), "max_epochs": 100}
    exact, _ = fit(trainable_ar(2000), y, **options)
    scheduled, _ = fit(trainable_ar(2000), y, scheduled_sampling=0.9, **options)
    assert abs(exact.head.scale - 1) < 0.05 and scheduled.head.scale > 1.3


@pytest.mark.slow
def test_scheduled_sampling_scores_the_data_where_a_network_could_score_what_it_reads(key):
    class Plain(networks.StationaryAR):
        """A subclass leaves the scoring to the head."""

    def losses(network):
        d = AutoregressiveDistribution(network([0.5], 1.0), heads.Gaussian(), 50)
        options = {"optimizer": optax.sgd(1e-3), "max_epochs": 2, "scheduled_sampling": 0.5}
        return fit(d, ar1(0.9, 50).sample(key), **options)[1]["train"]

    assert_allclose(losses(networks.StationaryAR), losses(Plain), rtol=1e-5)


def test_a_non_finite_loss_returns_the_best_weights_so_far(key):
    y = ar1(0.9, 50).sample(key)
    rate = lambda count: jnp.where(count < 3, 0.01, jnp.nan)  # noqa: E731
    with pytest.warns(UserWarning, match="non-finite in epoch 4.*best weights so far"):
        fitted, history = fit(trainable_ar(50), y, optimizer=optax.sgd(rate), max_epochs=9)
    assert_allclose(-fitted.log_prob(y), history["train"][2], rtol=1e-5)


def test_ctrl_c_returns_the_best_weights_so_far(key, monkeypatch):
    def interrupt(bar, *args, **kwargs):
        if next(epochs) == 2:
            raise KeyboardInterrupt

    epochs, y = iter(range(9)), ar1(0.9, 50).sample(key)
    monkeypatch.setattr("tqdm.auto.tqdm.set_postfix", interrupt)
    with pytest.warns(UserWarning, match="interrupted after 3 epochs") as caught:
        fitted, history = fit(trainable_ar(50), y)
    assert caught.pop(UserWarning).filename == __file__
    assert_allclose(-fitted.log_prob(y), history["train"][1], rtol=1e-5)


@pytest.mark.parametrize("progress", [True, False])
def test_the_progress_bar_can_be_turned_off(progress, key, capsys):
    ardist.fit(key, trainable_ar(50), np.sin(np.arange(50)), max_epochs=2, progress=progress)
    assert ("epoch" in capsys.readouterr().err) == progress


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable": "network.coefs"}, r"some of \['network.coef', 'head.scale'\]"),
        ({"scheduled_sampling": 2}, "from 0 to 1, but got 2"),
        ({"batch_size": 0}, "`batch_size` must be at least 1"),
        ({"validation": np.zeros(3)}, r"`validation` must end in the event shape \(4,\)"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fit(trainable_ar(4), np.zeros(4), **options)


def test_a_closure_has_nothing_to_train():
    with pytest.raises(ValueError, match="no parameters to train"):
        fit(AutoregressiveDistribution(shift, heads.Bernoulli(), 4), np.zeros(4))


def test_a_wide_statistical_panel_reaches_least_squares(key):
    truth = networks.AR(np.full((100, 1), 0.6), np.linspace(-10, 10, 100))
    y = np.asarray(AutoregressiveDistribution(truth, heads.Gaussian(1.0), 60).sample(key), float)
    start = networks.AR(np.zeros((100, 1)), np.zeros(100)), heads.Gaussian(np.ones(100))
    fitted, _ = fit(AutoregressiveDistribution(*start, 60), y)
    slopes = [np.polyfit(np.r_[0, series[:-1]], series, 1)[0] for series in y]
    assert_allclose(fitted.network.coef[:, 0], slopes, atol=0.02)


@pytest.mark.slow
def test_garch_leaves_a_start_on_the_boundary_and_reaches_arch():
    returns = np.log(sp500.load()["Adj Close"]).diff()[1:]
    theirs = arch_model(100 * returns).fit(disp="off").params
    network = networks.GARCH(np.array(returns.var()), [0.0], [0.0], np.array(0.0))
    fitted, _ = fit(AutoregressiveDistribution(network, heads.Gaussian(), len(returns)), returns)
    assert_allclose(np.r_[fitted.network.alpha, fitted.network.beta], theirs[2:], atol=0.005)


def test_running_out_of_the_default_epochs_warns(monkeypatch):
    monkeypatch.setattr("ardist._fit.train._EPOCHS", 3)
    with pytest.warns(UserWarning, match="still falling after 3 epochs") as caught:
        fit(trainable_ar(4), np.arange(4), optimizer=optax.sgd(1e-5), scheduled_sampling=1e-9)
    assert caught.pop(UserWarning).filename == __file__


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("options", [{}, {"batch_size": 3}, {"window": 2}])
def test_weights_count_as_repeated_events(options, key):
    y, counts = np.random.default_rng(0).normal(size=(5, 4)), np.array([3, 0, 1, 2, 1])
    d = AutoregressiveDistribution(networks.AR([], 0.0), heads.Gaussian(1.0), 4)
    frame, weights = pd.DataFrame(y, index=[*"abcde"]), pd.Series(counts / 9, [*"abcde"])[::-1]
    fitted, history = ardist.fit(key, d, frame, weights=weights, progress=False, **options)
    repeated = y.repeat(counts, 0)
    found = fitted.network.intercept, fitted.head.scale, history["train"][-1]
    expected = repeated.mean(), repeated.std(), -fitted.log_prob(repeated).mean()
    assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.parametrize("weights", [[1, 1], [1, -1, 1], [1, np.nan, 1], [0, 0, 0]])
def test_bad_weights_are_refused(weights, key):
    d = AutoregressiveDistribution(networks.AR([0.0]), heads.Gaussian(1.0), 4)
    with pytest.raises(ValueError, match="`weights` must"):
        ardist.fit(key, d, np.eye(3, 4), weights=weights)
