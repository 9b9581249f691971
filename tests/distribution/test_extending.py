"""A new head and a new cached network, with only what docs/guides/own-parts.md says."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, heads, networks


class Gumbel(heads.AbstractHead):
    scale: jax.Array

    arg_constraints: ClassVar = {"scale": dist.constraints.positive}
    num_params = 1

    def distribution(self, outputs):
        return dist.Gumbel(outputs[..., 0], self.scale)

    def noise(self, distribution):
        return jax.random.gumbel, lambda d, noise: d.loc + d.scale * noise


class RecentPeak(networks.AbstractNetwork):
    """A share of the largest of the last three values."""

    share: jax.Array

    arg_constraints: ClassVar = {"share": dist.constraints.unit_interval}
    traits = networks.Traits(has_cache=True)

    def __call__(self, x):
        padded = jnp.pad(x, (3, 0))
        return self.share * jnp.stack([padded[k : k + len(x)] for k in range(3)]).max(0)

    def prefill(self, prefix, rows):
        return jnp.pad(prefix, (3, 0))[-3:]

    def predict(self, cache, t):
        return self.share * cache.max(), cache

    def absorb(self, cache, t, value):
        return jnp.append(cache[1:], value)


def model(share, scale, steps=6, **arguments):
    parts = RecentPeak(jnp.asarray(share)), Gumbel(jnp.asarray(scale))
    return AutoregressiveDistribution(*parts, steps, **arguments)


def test_they_score_as_scipy_does_in_a_batch_and_in_a_forecast(key):
    d = model([0.2, 0.7], [1.0, 2.0], prefix=[4.0])
    x = np.asarray(d.sample(key))
    rows = np.pad(x, [(0, 0), (1, 0)], constant_values=4)
    peaks = np.array([[max(np.r_[0, 0, row][t : t + 3]) for t in range(6)] for row in rows])
    expected = stats.gumbel_r.logpdf(x, [[0.2], [0.7]] * peaks, [[1], [2]])
    assert_allclose(d.log_prob(x), expected.sum(1), rtol=1e-5)
    future = d.replace(event_shape=4).forecast(x[:, :4], 2)
    assert_allclose(future.step_log_probs(x[:, 4:]), expected[:, 4:], rtol=1e-5)


def test_they_pass_every_check(key):
    report = model(0.5, 1.0, prefix=[4.0]).check(key)
    assert report.passed and not any(result.skipped for result in report.values()), report


def test_they_are_fitted_and_saved(key, tmp_path):
    y, start = model(0.6, 2.0, 3000).sample(key), model(0.1, 1.0, 3000)
    ardist.save(tmp_path / "d", ardist.fit(key, start, y, progress=False)[0])
    loaded = ardist.load(tmp_path / "d", start)
    assert_allclose([loaded.network.share, loaded.head.scale], [0.6, 2], rtol=0.05)


def test_their_mistakes_are_named():
    with pytest.raises(ValueError, match=r"`share` of RecentPeak.*1\.5"):
        model(1.5, 1.0)
    with pytest.raises(NotImplementedError, match="Gumbel has no `temper`"):
        model(0.5, 1.0).tempered(0.5)
    with pytest.raises(ValueError, match="Gumbel needs 1 output"):
        model(0.5, 1.0).replace(network=networks.GARCH(1.0, 0.1, 0.1))
