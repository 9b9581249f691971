"""The distribution for TensorFlow Probability on JAX."""

from __future__ import annotations

from typing import Any

from ..distribution import AutoregressiveDistribution, require_distribution


def to_tfp(d: AutoregressiveDistribution) -> Any:
    """`d` as a TFP (JAX) distribution and a pytree, with the same batch and event shapes."""
    require_distribution("d", d)
    try:
        from .adapter import Autoregressive
    except (ImportError, AttributeError) as error:
        raise ImportError(
            "`to_tfp` needs `tfp-nightly`, which the extra `ardist[tfp]` installs. Uninstall "
            "`tensorflow-probability` first: its release 0.25 does not import on current JAX."
        ) from error
    return Autoregressive(d)
