"""Any autoregressive model as a NumPyro distribution."""

from . import datasets, heads, networks, orderings
from ._arviz import to_arviz
from ._distribution import AutoregressiveDistribution

__all__ = ["AutoregressiveDistribution", "datasets", "heads", "networks", "orderings", "to_arviz"]
