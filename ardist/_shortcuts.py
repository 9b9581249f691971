"""Pairs of a network and a head whose log density has a faster gradient than a sum of terms."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from ._arma_density import arma_log_density, suits_one_pass
from .heads import Gaussian, MultivariateGaussian, StudentT
from .heads._base import Head
from .heads._normals import Errors, Scored, Values, joint_log_density
from .networks import ARMA, GARCH, VAR, StationaryAR
from .networks._protocol import Network


class Shortcut(NamedTuple):
    """Stand-ins for the parts. `total` turns their terms, 0 at padding, into the log density."""

    network: Network
    head: Head
    total: Callable[[Array], Array] = jnp.sum


def shortcut(
    network: Any, head: Any, prefix: Array, steps: int, first_row: Any, count: Any
) -> Shortcut:
    """For scoring the first `count` of the `steps` rows that start at `first_row`."""
    # Exact types, since a subclass may have changed what the part computes.
    kinds = type(network), type(head)
    if kinds == (GARCH, Gaussian):
        return Shortcut(network._normal_terms, Scored)
    if kinds == (GARCH, StudentT) and head.scale is None:
        return Shortcut(network._squares_and_variances, head._from_square_and_variance)
    if kinds == (VAR, MultivariateGaussian) and steps >= head.size:
        return Shortcut(partial(network._normal_terms, scale_tril=head.scale_tril), Scored)
    if kinds == (StationaryAR, Gaussian):
        widening = network._log_widening(first_row, count)
        total = partial(joint_log_density, scale=network.scale, count=count)
        return Shortcut(network._innovations, Scored, lambda errors: total(errors) - widening)
    if type(head) is Gaussian and head.scale is not None:
        total = partial(joint_log_density, scale=head.scale, count=count)
        if type(network) is ARMA:
            is_padded = not (isinstance(first_row, int) and isinstance(count, int))
            if not is_padded and suits_one_pass(network, steps, prefix.dtype):
                of_values = partial(arma_log_density, network, head.scale, prefix)
                return Shortcut(jnp.zeros_like, lambda _: Values(), of_values)
            return Shortcut(network._errors, Scored, total)
        return Shortcut(network, lambda outputs: Errors(head(outputs).loc), total)
    return Shortcut(network, head)
