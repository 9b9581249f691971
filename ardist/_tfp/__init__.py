"""Converts an ardist distribution for TensorFlow Probability (TFP) on JAX."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..distribution import AutoregressiveDistribution, require_distribution

if TYPE_CHECKING:
    from tensorflow_probability.substrates.jax import distributions as tfd


def to_tfp(d: AutoregressiveDistribution) -> tfd.Distribution:
    """Wraps a distribution for TensorFlow Probability (TFP) on JAX.

    The result has `sample` and `log_prob`. If `d` is continuous, it also has the default bijector
    that `tfp.mcmc` needs. In a joint distribution, use one of TFP's `AutoBatched` kinds. Slicing
    the result, as in `result[0]`, is not supported.

    This function needs `tfp-nightly`, which the extra `ardist[tfp]` installs. Do not keep the
    stable `tensorflow-probability` 0.25 beside it: that release does not import on current JAX.

    Args:
        d: The distribution to wrap.

    Returns:
        A TFP distribution with the batch and event shapes of `d`. It is a pytree, so it can be
        passed through `jit`, `grad` and `vmap`.

    Examples:
        >>> from ardist import heads, networks
        >>> d = ardist.AutoregressiveDistribution(networks.AR([0.5]), heads.Gaussian(1.0), 10)
        >>> ardist.to_tfp(d).sample(3, seed=jax.random.key(0)).shape
        (3, 10)
    """
    require_distribution("d", d)
    try:
        from .adapter import Autoregressive
    except (ImportError, AttributeError) as error:
        raise ImportError(
            "`to_tfp` needs `tfp-nightly`, which the extra `ardist[tfp]` installs. Uninstall "
            "`tensorflow-probability` first: its release 0.25 does not import on current JAX."
        ) from error
    return Autoregressive(d)
