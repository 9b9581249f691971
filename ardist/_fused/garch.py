"""GARCH scored from its variances, without the log scale that a head would only undo."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.event import Event
from .._core.fused import fuses
from ..heads import AbstractHead, Gaussian, StudentT
from ..heads._special import LOG_ROOT_2PI
from ..heads._student import log_peak
from ..networks import GARCH


def _squares_and_variances(event: Event[GARCH, AbstractHead], x: Array) -> tuple[Array, Array]:
    def of_rows(rows: Array, first: int) -> tuple[Array, Array]:
        errors = rows - event.network.means(rows, **event.inputs())
        return errors[first:] ** 2, event.network.variances(errors)[first:]

    return event.unpadded(event.over_rows(of_rows, x))


@fuses(GARCH, Gaussian)
def normal(event: Event[GARCH, Gaussian], x: Array) -> Float[Array, ""]:
    squares, variances = _squares_and_variances(event, x)
    return event.masked(-0.5 * (squares / variances + jnp.log(variances)) - LOG_ROOT_2PI).sum()


@fuses(GARCH, StudentT, lambda head, values: head.scale is None)
def student(event: Event[GARCH, StudentT], x: Array) -> Float[Array, ""]:
    (squares, variances), df = _squares_and_variances(event, x), event.head.df
    assert df is not None  # GARCH gives two outputs
    spreads = variances * (df - 2 if event.head.standardized else df)
    decays = jnp.log(spreads) + (df + 1) * jnp.log1p(squares / spreads)
    return event.masked(log_peak(df) + jnp.log(df) / 2 - decays / 2).sum()
