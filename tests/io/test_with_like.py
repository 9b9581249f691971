import os

import jax
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks
from tests.catalog import FIXTURES, NETWORKS, ar1, build

# What each file in format 1 scored when it was written. Never change a file or its number.
SCORES = {
    "AR": -8.65834,
    "ARMA": -9.76957,
    "CausalConv": -8.51091,
    "GARCH": -8.295,
    "GRU": -8.64863,
    "MADE": -5.13813,
    "Markov": -4.1672,
    "PixelCNN": -4.79286,
    "StationaryAR": -24.87653,
    "Table": -3.68259,
    "Transformed": -5.26197,
    "Transformer": -4.32007,
    "VAR": -11.94858,
    "EGARCH": -7.70137,
    "SARIMA": -20.12718,
    "Seasonal": -112.51059,
    "StateSpace": -15.46958,
    "Structural": -4.79252,
    "Switching": -6.58755,
    "Trend": -12.51059,
}
SINCE_FORMAT_1 = {"AnyOrder", "DCC", "ETS", "Scaled"}


def like(name):
    return build(name, NETWORKS[name].heads[0], 4, before=2, inputs=True)


def score(d):
    return d.log_prob(np.arange(np.prod(d.event_shape)).reshape(d.event_shape) % 2 + 1)


@pytest.mark.slow(after=3)
@pytest.mark.parametrize("name", SCORES)
def test_released_files_still_open(name):
    loaded = ardist.load(FIXTURES / f"{name}.safetensors", like(name))
    assert_allclose(score(loaded), SCORES[name], rtol=1e-5)
    assert abs(score(like(name)) - SCORES[name]) > 1e-3


def test_a_file_of_format_1_needs_like():
    with pytest.raises(ValueError, match=r"as format 1 does\. Pass `like=`"):
        ardist.load(FIXTURES / "AR.safetensors")


def test_every_network_with_arrays_has_a_file():
    assert {*networks.__all__, *filters.__all__} - SCORES.keys() == {
        "from_pacf",
        "AbstractNetwork",
        "Traits",
        "Recurrent",
        "Reordered",
        "Shifted",
        "Window",
        *SINCE_FORMAT_1,
    }


def test_a_round_trip_keeps_the_weights_and_the_new_series(tmp_path):
    saved = AutoregressiveDistribution(
        networks.AR([0.5, 0.1], 2.0), heads.Gaussian(np.array(3.0)), 4
    )
    ardist.save(tmp_path / "d", saved)
    other = AutoregressiveDistribution(networks.AR([0, 0]), heads.Gaussian(1.0), 9, prefix=[1])
    loaded = ardist.load(str(tmp_path / "d"), other)
    assert_array_equal(loaded.network.coef, saved.network.coef)
    assert (loaded.network.intercept, loaded.head.scale, loaded.event_shape) == (2, 3, (9,))
    assert safetensors.numpy.load_file(tmp_path / "d").keys() == {
        "network.coef",
        "network.intercept",
        "head.scale",
        "labels",
    }


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    ardist.save(tmp_path / "d", ar1(0.5))

    def fail(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        ardist.save(tmp_path / "d", ar1(0.9))
    assert ardist.load(tmp_path / "d", ar1(0.0)).network.coef == 0.5
    assert os.listdir(tmp_path) == ["d"]


def test_files_that_do_not_fit_are_refused(tmp_path):
    path, d = tmp_path / "d", ar1(0.5)
    ardist.save(path, d)
    with pytest.raises(ValueError, match=r"network.coef: float of shape \(1,\).*\(2,\) in `like`"):
        ardist.load(path, d.replace(network=networks.AR([0, 0])))
    with pytest.raises(ValueError, match=r"network.lags: \(1,\) in the file, \(7,\) in `like`"):
        ardist.load(path, d.replace(network=networks.AR([0], lags=[7])))
    with pytest.raises(ValueError, match="head: Gaussian in the file, NegativeBinomial in `like`"):
        ardist.load(path, d.replace(head=heads.NegativeBinomial(1.0)))
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(ValueError, match="truncated"):
        ardist.load(path, d)
    safetensors.numpy.save_file({}, path, {"ardist_format": "5"})
    with pytest.raises(ValueError, match="format 5, but this release reads formats 1 to 4"):
        ardist.load(path, d)


def test_a_closure_has_nothing_to_save(tmp_path):
    d = AutoregressiveDistribution(networks.Window(jax.numpy.sum, 1), heads.Bernoulli(), 3)
    with pytest.raises(ValueError, match="no arrays to save"):
        ardist.save(tmp_path / "d", d)
