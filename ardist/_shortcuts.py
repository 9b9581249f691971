"""Pairs of a network and a head whose terms have a faster gradient when worked out together."""

from functools import partial
from typing import Any

from .heads import Gaussian, MultivariateGaussian, StudentT
from .heads._base import Head
from .heads._normals import Scored
from .networks import GARCH, VAR, StationaryAR
from .networks._protocol import Network


def by_shortcut(network: Any, head: Any, steps: int) -> tuple[Network, Head]:
    """Parts that give the same terms, and may give nothing else."""
    # Exact types, since a subclass may have changed what the part computes.
    kinds = type(network), type(head)
    if kinds in ((StationaryAR, Gaussian), (GARCH, Gaussian)):
        return network._normal_terms, Scored
    if kinds == (GARCH, StudentT) and head.scale is None:
        return network._squares_and_variances, head._from_square_and_variance
    if kinds == (VAR, MultivariateGaussian) and steps >= head.size:
        return partial(network._normal_terms, scale_tril=head.scale_tril), Scored
    return network, head
