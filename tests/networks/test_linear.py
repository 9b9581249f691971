import numpy as np
from numpy.testing import assert_allclose
from statsmodels.tsa.ar_model import AutoReg

from ardist import AutoregressiveDistribution, heads, networks

RNG = np.random.default_rng(0)


def test_ar_with_seasonal_lags_and_covariates_equals_statsmodels(x64):
    y, exog = RNG.normal(size=80), RNG.normal(size=(80, 2))
    fitted = AutoReg(y, [1, 2, 7], exog=exog).fit()
    intercept, coef, slopes = np.split(fitted.params, [1, 4])
    network = networks.AR(coef, intercept[0], lags=[1, 2, 7], covariate_coef=slopes)
    head = heads.Gaussian(fitted.sigma2**0.5)
    d = AutoregressiveDistribution(network, head, 73, prefix=y[:7], covariates=exog)
    assert_allclose(d.log_prob(y[7:]), fitted.llf, rtol=1e-10)


def test_a_million_steps_keep_their_accuracy_in_float32():
    y = RNG.normal(size=1_000_000).astype(np.float32)
    errors = y - 0.5 * np.r_[0, y[:-1]].astype(float)
    d = AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), len(y))
    assert_allclose(d.log_prob(y), -(errors**2 + np.log(2 * np.pi)).sum() / 2, rtol=1e-6)
