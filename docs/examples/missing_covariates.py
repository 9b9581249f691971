"""A regression with missing covariates, whose prior is a table that was trained on a survey.

The data are simulated from a multivariate normal, so the exact posterior is known.
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, NUTS
from scipy import stats

import ardist

key, rng = jax.random.key(0), np.random.default_rng(0)
COLUMNS, MEANS, SDS = ["height", "weight", "waist"], np.array([170, 75, 88]), np.array([9, 12, 10])
COVARIANCE = np.array([[1, 0.5, 0.2], [0.5, 1, 0.8], [0.2, 0.8, 1]]) * np.outer(SDS, SDS)
NOISE = 4.0

survey = pd.DataFrame(rng.multivariate_normal(MEANS, COVARIANCE, 4000), columns=COLUMNS)
study = pd.DataFrame(rng.multivariate_normal(MEANS, COVARIANCE, 120), columns=COLUMNS)
pressure = 120 + (study - MEANS).to_numpy() @ [-0.3, 0.6, 0] + rng.normal(0, NOISE, len(study))
study = study.mask(rng.random(study.shape) < 0.3)

table, _ = ardist.fit(key, ardist.tabular(key, survey, width=32), survey)


def model(study, pressure):
    slopes = numpyro.sample("slopes", dist.Normal().expand([2]).to_event(1))
    with numpyro.plate("patient", len(study)):
        body = ardist.observe("body", table, study, gaps="latent")
        mean = 120 + (body - MEANS)[:, :2] @ slopes
        numpyro.sample("pressure", dist.Normal(mean, NOISE), obs=pressure)


mcmc = MCMC(NUTS(model), num_warmup=400, num_samples=1500)
mcmc.run(key, study, pressure)
slopes = np.asarray(mcmc.get_samples()["slopes"])

# The reference integrates each patient's gaps out in closed form, on a grid of the slopes.
axes = np.linspace(-0.8, 0.2, 201), np.linspace(0.1, 1.1, 201), [0]
grid = np.stack(np.meshgrid(*axes), -1).reshape(-1, 3)
log_posterior = stats.norm.logpdf(grid).sum(1)
for row, outcome in zip((study - MEANS).to_numpy(), pressure):
    seen = ~np.isnan(row)
    gain = COVARIANCE[:, seen] @ np.linalg.inv(COVARIANCE[np.ix_(seen, seen)])
    mean, covariance = gain @ row[seen], COVARIANCE - gain @ COVARIANCE[seen]
    variances = NOISE**2 + ((grid @ covariance) * grid).sum(1)
    log_posterior += stats.norm.logpdf(outcome, 120 + grid @ mean, np.sqrt(variances))
weights = np.exp(log_posterior - log_posterior.max())
exact_means = np.average(grid[:, :2], 0, weights)
exact_sds = np.sqrt(np.average((grid[:, :2] - exact_means) ** 2, 0, weights))

estimates = {
    "mean": slopes.mean(0),
    "exact mean": exact_means,
    "sd": slopes.std(0),
    "exact sd": exact_sds,
}
print(pd.DataFrame(estimates, COLUMNS[:2]).round(3))
print(f"Only {len(study.dropna())} of the {len(study)} patients have every covariate.")
assert (abs(slopes.mean(0) - exact_means) < 0.2 * exact_sds).all()
assert (abs(slopes.std(0) / exact_sds - 1) < 0.1).all()
