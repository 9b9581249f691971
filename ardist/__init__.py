"""Any autoregressive model as a NumPyro distribution."""

from . import datasets, heads, networks, orderings
from ._arviz import to_arviz
from ._distribution import AutoregressiveDistribution
from ._fit import fit
from ._serialization import load, save

__all__ = [
    "AutoregressiveDistribution",
    "datasets",
    "fit",
    "heads",
    "load",
    "networks",
    "orderings",
    "save",
    "to_arviz",
]
