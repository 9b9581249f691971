"""A latent log variance of the S&P 500's returns, sampled centred and non-centred."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from arch.data import sp500
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

import ardist
from ardist import AutoregressiveDistribution, heads, networks

returns = (100 * np.log(sp500.load()["Adj Close"]).diff())["2017":].to_numpy()


def model():
    persistence = numpyro.sample("persistence", dist.Beta(20, 1.5))
    scale = numpyro.sample("scale", dist.HalfNormal(0.5))
    network = networks.StationaryAR(persistence, scale, numpyro.sample("mean", dist.Normal(0, 2)))
    h = numpyro.sample("h", AutoregressiveDistribution(network, heads.Gaussian(), len(returns)))
    numpyro.sample("returns", dist.Normal(0, jnp.exp(h / 2)).to_event(1), obs=returns)


non_centred = numpyro.handlers.reparam(model, {"h": ardist.InnovationReparam()})
for name, form in {"centred": model, "non-centred": non_centred}.items():
    mcmc = MCMC(NUTS(form, target_accept_prob=0.9), num_warmup=1000, num_samples=1000)
    mcmc.run(jax.random.key(0))
    scale = mcmc.get_samples()["scale"]
    print(
        f"{name}: scale {scale.mean():.2f} ± {scale.std():.2f}, from "
        f"{effective_sample_size(scale[None]):.0f} effective draws of 1,000"
    )
