import subprocess
import sys

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta, AutoNormal
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, heads, networks
from tests.catalog import ar1

PANEL = np.asarray(ar1(0.8, 41).sample(jax.random.key(1), (3,)), float)
SERIES = PANEL[0]


def fit(model, *args, chains=1):
    mcmc = MCMC(
        NUTS(model),
        num_warmup=150,
        num_samples=300,
        num_chains=chains,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), *args)
    return mcmc


def model(lag=1):
    phi = numpyro.sample("phi", dist.Normal())
    d = AutoregressiveDistribution(
        networks.AR([phi], 0.1 * phi, lags=[lag]), heads.Gaussian(1.0), 40, prefix=SERIES[:1]
    )
    numpyro.sample("y", d, obs=SERIES[1:])


def means(data):
    return data["posterior"]["phi"].values[..., None] * (SERIES[:-1] + 0.1)


@pytest.fixture(scope="module")
def mcmc():
    return fit(model, chains=2)


@pytest.fixture(scope="module")
def data(mcmc):
    return ardist.to_arviz(mcmc)


def test_one_term_and_one_draw_for_each_step(data):
    terms, draws = data["log_likelihood"]["y"], data["posterior_predictive"]["y"]
    assert terms.dims == draws.dims == ("chain", "draw", "time")
    assert_allclose(terms, stats.norm.logpdf(SERIES[1:], means(data)), rtol=1e-4)
    assert stats.kstest((draws.values - means(data)).ravel(), "norm").pvalue > 0.001


@pytest.mark.slow
def test_loo_compare_and_loo_pit(data):
    assert az.loo(data).n_data_points == 40
    assert az.compare({"lag 5": ardist.to_arviz(fit(model, 5)), "lag 1": data}).index[0] == "lag 1"
    pit = az.loo_pit(data, y="y") if az.__version__ < "1" else az.loo_pit(data)["y"]
    assert_allclose(pit, stats.norm.cdf(SERIES[1:], means(data)).mean((0, 1)), atol=0.1)


def test_keywords_name_the_dims_and_the_key_seeds_the_draws(mcmc, data):
    years = np.arange(1981, 2021)
    named = ardist.to_arviz(
        mcmc, key=jax.random.key(5), dims={"y": ["year"]}, coords={"year": years}
    )
    assert_array_equal(named["log_likelihood"]["y"]["year"], years)
    draws = [d["posterior_predictive"]["y"].values for d in (data, ardist.to_arviz(mcmc), named)]
    assert (draws[0] == draws[1]).all() and (draws[0] != draws[2]).all()


def test_a_ragged_panel_beside_another_site():
    lengths = np.array([40, 10, 25])
    padded = np.where(np.arange(40) < lengths[:, None], PANEL[:, 1:], np.nan)

    def panel():
        with numpyro.plate("series", 3):
            phi = numpyro.sample("phi", dist.Normal())
            d = ar1(phi, 40, prefix=PANEL[:, :1], lengths=lengths)
            numpyro.sample("y", d, obs=padded, infer={"event_dims": ["day"]})
            numpyro.sample("z", dist.Normal(phi), obs=np.ones(3))

    data = ardist.to_arviz(fit(panel))
    terms, phi = data["log_likelihood"]["y"], data["posterior"]["phi"].values
    series, day = terms["y_series"].values, terms["day"].values
    assert terms.shape == (1, 300, 75)
    expected = stats.norm.logpdf(PANEL[series, day + 1], phi[..., series] * PANEL[series, day])
    assert_allclose(terms, expected, rtol=1e-4)
    assert_allclose(data["log_likelihood"]["z"], stats.norm.logpdf(1, phi), rtol=1e-5)
    assert az.loo(data, var_name="y").n_data_points == 75


@pytest.mark.slow
def test_svi(key):
    svi = SVI(model, AutoNormal(model), numpyro.optim.Adam(0.02), Trace_ELBO())
    result = svi.run(key, 500, 1, progress_bar=False)
    data = ardist.to_arviz(svi, svi_result=result, model_args=(1,), num_samples=400)
    assert_allclose(data["log_likelihood"]["y"], stats.norm.logpdf(SERIES[1:], means(data)), 1e-4)
    assert abs(data["posterior"]["phi"].mean() - result.params["phi_auto_loc"]) < 0.03
    assert az.loo(data).n_data_points == 40


def test_mistakes(mcmc):
    with pytest.raises(ValueError, match="no draws yet"):
        ardist.to_arviz(MCMC(NUTS(model), num_warmup=1, num_samples=1))
    with pytest.raises(ValueError, match="one-step"):
        ardist.to_arviz(mcmc, posterior_predictive={"y": np.zeros((600, 40))})


def test_a_wrong_keyword_is_named(mcmc):
    with pytest.raises(TypeError, match=r"to_arviz\(\) got an unexpected keyword argument 'cords'"):
        ardist.to_arviz(mcmc, cords={})
    with pytest.raises(TypeError, match=r"`num_samples` is for an `SVI`.* MCMC"):
        ardist.to_arviz(mcmc, num_samples=10)
    with pytest.raises(TypeError, match=r"`model` is for an earlier result.* Predictive"):
        ardist.to_arviz(Predictive(model, num_samples=2), model=model)


def test_the_keywords_of_arviz_go_with_the_arguments_of_the_model(mcmc, data):
    keywords = {"dims": {"y": ["year"]}, "sample_dims": ["chain", "draw"], "num_chains": 2}
    terms = ardist.to_arviz(mcmc, model_args=(1,), **keywords)["log_likelihood"]["y"]
    assert terms.dims == ("chain", "draw", "year")
    assert_allclose(terms, data["log_likelihood"]["y"], rtol=1e-6)


@pytest.mark.slow
def test_slashes_in_names_reach_arviz():
    def scoped():
        with numpyro.handlers.scope(prefix="a"), numpyro.plate("series", 3):
            d = ar1(numpyro.sample("phi", dist.Normal()), 40, prefix=PANEL[:, :1])
            numpyro.sample("y", d, obs=PANEL[:, 1:])

    data, prefix = ardist.to_arviz(fit(scoped)), "a/" if az.__version__ < "1" else "a."
    assert data["posterior"][f"{prefix}phi"].dims[2:] == (f"{prefix}series",)
    assert data["log_likelihood"][f"{prefix}y"].dims[2:] == (f"{prefix}series", "time")
    assert az.loo(data).n_data_points == 120 and data["sample_stats"]["diverging"].shape == (1, 300)


@pytest.mark.slow
def test_pandas_data_and_labels_reach_arviz_and_forecasts(key):
    frame = pd.DataFrame(PANEL, columns=pd.date_range("2020", periods=41, name="day")).astype(
        "Float64"
    )
    frame.iloc[0, -1] = pd.NA

    def panel():
        d = ar1(numpyro.sample("phi", dist.Normal()), 41, lengths=[40, 41, 41], prefix=[1])
        numpyro.sample("y", d, obs=frame)

    mcmc = fit(panel)
    observed = ardist.to_arviz(mcmc, coords={"time": frame.columns})["observed_data"]["y"]
    assert observed.size == 122 and observed["time"][-1] == frame.columns[-1]
    draws = Predictive(ardist.forecast(panel, 2), mcmc.get_samples())(key)
    assert draws["y_forecast"].shape == (300, 3, 2)


def test_a_point_estimate_keeps_its_terms(key):
    svi = SVI(model, AutoDelta(model), numpyro.optim.Adam(0.1), Trace_ELBO())
    with pytest.warns(UserWarning, match="as a point estimate does"):
        data = ardist.to_arviz(svi, svi_result=svi.run(key, 2, progress_bar=False), num_samples=5)
    assert data["log_likelihood"]["y"].shape == (1, 5, 40)


@pytest.mark.slow
def test_importing_arviz_first_leaves_numpyro_and_jax_whole():
    code = """
import sys, arviz, ardist
for name in list(sys.modules):
    parent, _, child = name.rpartition(".")
    if parent in ("numpyro.distributions", "numpyro.infer", "jax.numpy", "jax.scipy"):
        assert hasattr(sys.modules[parent], child), name
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_index_origin_starts_every_count(mcmc):
    data = ardist.to_arviz(mcmc, index_origin=1, horizon=2)
    for group in ("posterior", "log_likelihood", "posterior_predictive", "predictions"):
        assert data[group]["chain"].values.tolist() == [1, 2] and data[group]["draw"][0] == 1
    assert data["observed_data"]["y"]["time"].values.tolist() == list(range(1, 41))
    assert data["predictions"]["y"]["time"].values.tolist() == [41, 42]


def test_a_key_seeds_the_table_of_a_distribution(data):
    forecast = ar1(0.8, 41).forecast(SERIES, 2)
    default, first, second = (
        ardist.forecast_table(forecast, key=key)["mean"]
        for key in (None, jax.random.key(0), jax.random.key(1))
    )
    assert (default == first).all() and (first != second).all()
    assert_allclose(second, SERIES[-1] * np.array([0.8, 0.64]), atol=0.15)
    with pytest.raises(TypeError, match="holds its draws already"):
        ardist.forecast_table(data, key=jax.random.key(1))
