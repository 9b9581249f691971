import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from ardist._util.compat import is_eager
from tests.catalog import ar1
from tests.conjugate import exact

needs_lfo = pytest.mark.skipif(not hasattr(az, "lfo_cv"), reason="ArviZ is older than 1.3")
PANEL = np.asarray(ar1(0.8, 14).sample(jax.random.key(2), (2,)), float) + 2
TRACES = []


def model(y, lengths=None):
    """AR(0.8) with a normal prior on the intercept, so that the data are jointly normal."""
    TRACES.extend([1] * (not is_eager()))
    network = networks.AR([0.8], numpyro.sample("intercept", dist.Normal()))
    with numpyro.plate("series", len(y)):
        d = AutoregressiveDistribution(network, heads.Gaussian(1.0), 14, lengths=lengths)
        ardist.observe("y", d, y)


def log_evidence(y, end):
    factor = np.kron(np.eye(len(y)), np.linalg.inv(np.eye(14) - 0.8 * np.eye(14, k=-1)))
    cov = factor @ (np.eye(y.size) + 1) @ factor.T
    seen = (~np.isnan(y) & (np.arange(14) < end)).ravel()
    return stats.multivariate_normal(cov=cov[np.ix_(seen, seen)]).logpdf(y.ravel()[seen])


@pytest.mark.slow
@needs_lfo
@pytest.mark.parametrize(("method", "horizon"), [("exact", 1), ("approx", 3)])
def test_one_series_agrees_with_the_closed_form_and_compiles_once(method, horizon, key, capsys):
    y, counts = PANEL[:1], []
    mcmc = exact(model, y)
    for first in (11, 4)[method == "approx" :]:
        TRACES.clear()
        result = ardist.lfo(key, mcmc, min_observations=first, horizon=horizon, method=method)
        counts.append(len(TRACES))
    expected = [log_evidence(y, t + horizon) - log_evidence(y, t) for t in range(4, 15 - horizon)]
    assert_allclose(result.elpd_i, expected, atol=0.1)
    assert counts[-1] <= counts[0] and "lfo" in capsys.readouterr().err
    assert len(az.compare({"a": result, "b": result})) == 2


@pytest.mark.slow
@needs_lfo
def test_a_ragged_panel_with_gaps_agrees_with_the_closed_form(key):
    y = PANEL.copy()
    y[0, [2, 7]] = y[:, 9] = y[1, 12:] = np.nan
    mcmc = exact(model, y, np.array([14, 12]))
    result = ardist.lfo(key, mcmc, min_observations=5, progress=False)
    times = [5, 6, 7, 8, 10, 11, 12, 13]
    assert_array_equal(result.elpd_i["time"], times)
    assert_allclose(
        result.elpd_i, [log_evidence(y, t + 1) - log_evidence(y, t) for t in times], atol=0.1
    )
    with pytest.raises(ValueError, match=r"`site` must be one of \['y'\]"):
        ardist.lfo(key, mcmc, min_observations=5, site="z")
    with pytest.raises(ValueError, match="has 0 observed steps after `min_observations`=14"):
        ardist.lfo(key, mcmc, min_observations=14)


def test_an_old_arviz_is_named(key, monkeypatch):
    monkeypatch.delattr(az, "lfo_cv", raising=False)
    with pytest.raises(ImportError, match=r"needs ArviZ 1\.3"):
        ardist.lfo(key, None, min_observations=5)
