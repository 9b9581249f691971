"""The airline series and the Nile, with figures from statsmodels under an exact diffuse start."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ardist
from tests.filters.models import AIRLINE, NILE, airline, local_level, log_prob, of_series, with_gaps

GAPPY_AIRLINE = with_gaps(AIRLINE, 30, 31, 32, 70, 100)
GAPPY_NILE = with_gaps(NILE, slice(20, 40), slice(60, 80))
CASES = {
    "airline": (airline, AIRLINE, 13, 244.68733697),
    "airline with gaps": (airline, GAPPY_AIRLINE, 13, 232.42011886),
    "Nile": (local_level, NILE, 1, -632.54562512),
    "Nile with gaps": (local_level, GAPPY_NILE, 1, -380.58706278),
}


@pytest.mark.slow(after=2)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("bits", "tolerance"), [(32, 0.01), (64, 1e-7)])
def test_the_likelihood(name, bits, tolerance):
    build, y, before, expected = CASES[name]
    with jax.enable_x64(bits == 64):
        assert abs(log_prob(build(), y, before) - expected) < tolerance


@pytest.mark.slow
def test_the_airline_forecast(x64):
    future = of_series(airline(), AIRLINE, 13).forecast(AIRLINE[13:], 12)
    for lead, mean, sd in ((1, 6.11013664, 0.03700003), (12, 6.16808339, 0.08240295)):
        unseen = future.replace(observed=np.zeros(12, bool)).conditionals(np.full(12, np.nan))
        assert_allclose([unseen.loc[lead - 1], unseen.scale[lead - 1]], [mean, sd], atol=1e-8)
    draws = future.sample(jax.random.key(0), (20_000,))[:, 11]
    assert_allclose([draws.mean(), draws.std()], [6.16808339, 0.08240295], atol=0.002)


@pytest.mark.slow
def test_a_gap_in_the_airline_series(x64):
    errors = of_series(airline(), GAPPY_AIRLINE, 13).smooth(GAPPY_AIRLINE[13:])["errors"]
    assert_allclose(errors.loc[31], 5.33169895, atol=1e-8)
    seen = ~np.isnan(GAPPY_AIRLINE)
    assert_allclose(errors.loc[seen], AIRLINE[seen], atol=1e-10)
    assert_allclose(errors.scale[seen], 0, atol=1e-7)


@pytest.mark.parametrize("bits", [32, 64])
def test_the_level_of_the_nile(bits):
    with jax.enable_x64(bits == 64):
        level = of_series(local_level(), NILE, 1).smooth(GAPPY_NILE[1:])["level"]
        means, sds = np.asarray(level.mean), np.sqrt(level.variance)
    assert level.batch_shape == (100,)
    assert_allclose(means[[0, 29, 99]], [1111.3209, 903.4211, 798.3151], rtol=2e-6)
    assert_allclose(sds[[0, 29, 99]], [63.4995, 98.5647, 63.4995], rtol=1e-5)


@pytest.mark.slow
def test_the_airline_model_by_maximum_likelihood(key):
    start = of_series(airline(np.array(0.1), 0.0, 0.0), AIRLINE, 13)
    fitted, _ = ardist.fit(key, start, AIRLINE[13:], progress=False)
    assert_allclose(
        [*fitted.network.ma, *fitted.network.seasonal_ma], [-0.4018, -0.5569], atol=2e-3
    )
    assert_allclose(fitted.log_prob(AIRLINE[13:]), 244.69648, atol=0.002)
