"""One factor behind three series of US growth, against statsmodels' `DynamicFactor`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from statsmodels.datasets import macrodata
from statsmodels.tsa.api import DynamicFactor

import ardist
from ardist import AutoregressiveDistribution, filters

growth = np.log(macrodata.load_pandas().data[["realcons", "realinv", "realdpi"]]).diff()[1:]
growth = (growth - growth.mean()) / growth.std()
data = ardist.TimeSeries(growth, value=list(growth))


def likelihood(loadings, variances, ar):
    """The factor is an AR(1) whose shocks have variance 1, which fixes the loadings' scale."""
    f = filters.StateSpace(ar[..., None, None], loadings[:, None], 1.0, jnp.diag(variances))
    return AutoregressiveDistribution(f, data=data)


def model():
    loadings = numpyro.sample("loadings", dist.HalfNormal().expand([3]).to_event(1))
    scales = numpyro.sample("scales", dist.HalfNormal().expand([3]).to_event(1))
    ar = numpyro.sample("ar", dist.Uniform(-1, 1))
    ardist.observe("growth", likelihood(loadings, scales**2, ar), data)


reference = DynamicFactor(growth.to_numpy(), 1, 1).fit(disp=False)
loadings, variances, (ar,) = np.split(reference.params, [3, 6])
d = likelihood(loadings, variances, ar)
print(f"At statsmodels' estimate: {d.log_prob(data):.2f}, and statsmodels' is {reference.llf:.2f}")
factor = d.smooth(data)["state"].mean.ravel()
np.testing.assert_allclose(d.log_prob(data), reference.llf, atol=0.01)
np.testing.assert_allclose(factor, reference.smoothed_state[0], atol=1e-4)

mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=500)
mcmc.run(jax.random.key(0))
draws = mcmc.get_samples()["loadings"]
print("Loadings:", draws.mean(0), "and statsmodels':", np.abs(loadings))
assert (abs(draws.mean(0) - np.abs(loadings)) < draws.std(0)).all()
