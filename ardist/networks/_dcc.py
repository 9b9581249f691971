"""Dynamic conditional correlation (Engle, 2002)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpyro.distributions import constraints

from .._data.containers import Data
from .._data.labelled_parameters import as_parameter
from .._util import loops
from .._util.arrays import as_floats, default_float, is_concrete
from .._util.moments import Moments, StartingValues
from .._util.parameters import Scalar
from ._adapter import as_network
from ._interface import AbstractNetwork, Cache, Network, Row, Traits, outputs_from_row

Matrix = Float[Array, "size size"]
_SUM_TOLERANCE = 1e-6  # Rounding may make `a + b` exceed 1 by this much.


class DCC(AbstractNetwork):
    """Dynamic conditional correlation: a volatility for each variable, and a moving correlation.

    Each margin predicts the mean and the standard deviation of one variable. With `z[t]` the vector
    of their standardised errors, the correlation at row `t` is `Q[t]` scaled to a diagonal of 1:

        Q[t] = (1 - a - b) * correlation + a * outer(z[t-1], z[t-1]) + b * Q[t-1]

    The network maps `(rows, K)` values to the locs and the Cholesky factor that
    `heads.MultivariateGaussian(K)` reads. `heads.MultivariateStudentT` with a fixed `df` and
    `standardized=True` reads them too. Any covariates and context are passed to every margin.

    Leading axes of the parameters, written `...` below, are batch axes.

    Args:
        margins: A list of `K` networks that each give a loc and a log scale, such as `GARCH`.
        a: The weight of the last errors, of shape `(...)`. It must not be negative.
        b: The weight of the last `Q`, of shape `(...)`. It must not be negative, and `a + b` must
            be at most 1. If both are 0, the correlation is constant.
        correlation: The long-run correlation matrix, of shape `(..., K, K)`. It is also `Q[0]`.

    Examples:
        Both margins have a variance of 1. After two errors of the same sign, the correlation rises
        from 0 to `a`.

        >>> from ardist import heads, networks
        >>> margins = [networks.GARCH(0.1, 0.1, 0.8), networks.GARCH(0.1, 0.1, 0.8)]
        >>> network = networks.DCC(margins, a=0.2, b=0.7, correlation=np.eye(2))
        >>> d = ardist.AutoregressiveDistribution(network, heads.MultivariateGaussian(2), (2, 2))
        >>> steps = d.conditionals([[1.0, 1.0], [0.0, 0.0]])
        >>> print(np.array(steps.covariance_matrix[1], float).round(2))
        [[1.  0.2]
         [0.2 1. ]]
    """

    margins: list[Network]
    a: Scalar
    b: Scalar
    correlation: Float[Array, "*batch size size"]

    arg_constraints: ClassVar = {
        "a": constraints.unit_interval,
        "b": constraints.unit_interval,
        "correlation": constraints.corr_matrix,
    }
    dependent_bounds: ClassVar = {"b": ("a", lambda a: constraints.interval(0, 1 - a))}

    def __init__(self, margins: Sequence[Network], a: Data, b: Data, correlation: Data) -> None:
        if not (isinstance(margins, list | tuple) and margins and all(map(callable, margins))):
            raise TypeError(
                "`margins` must be a list with a network for each variable, but got "
                f"{margins!r:.80}."
            )
        self.margins = list(margins)
        self.correlation = as_parameter("correlation", correlation)
        self.a = as_parameter("a", a)
        self.b = as_parameter("b", b)
        size = len(margins)
        if np.shape(self.correlation)[-2:] != (size, size):
            raise ValueError(
                f"DCC has {size} margins, so `correlation` must have shape (..., {size}, {size}), "
                f"but has {np.shape(self.correlation)}."
            )
        if is_concrete(self.a, self.b):
            total = np.max(np.asarray(self.a) + np.asarray(self.b), initial=0)
            if total > 1 + _SUM_TOLERANCE:
                raise ValueError(f"`a` and `b` of DCC must sum to at most 1, but sum to {total:g}.")

    @property
    def _margins(self) -> list[AbstractNetwork]:
        return [as_network(margin) for margin in self.margins]

    @property
    def traits(self) -> Traits:
        return Traits(
            has_cache=all(margin.traits.has_cache for margin in self._margins),
            needs_float64=any(margin.traits.needs_float64 for margin in self._margins),
        )

    def starting_values(self, moments: Moments, attempt: int) -> StartingValues:
        a, b = ((0.02, 0.95), (0.05, 0.8), (0.1, 0.3))[attempt]
        return {"a": a, "b": b, "correlation": np.eye(len(self.margins))}

    def inner_moments(self, moments: Moments, attempt: int) -> dict[str, Moments]:
        """Gives each margin the moments of the variable that it models."""
        return {
            f"margins[{i}]": Moments(*(moment[..., i, None] for moment in moments))
            for i in range(len(self.margins))
        }

    def start_error(self, before: int) -> float:
        return max(margin.start_error(before) for margin in self._margins)

    def _margin_outputs(self, x: Array, **inputs: Array) -> Float[Array, "rows size 2"]:
        """Returns the loc and the log scale of each variable at each row."""
        if x.shape[1:] != (len(self.margins),):
            raise ValueError(
                f"This DCC reads steps of shape ({len(self.margins)},), but got {x.shape[1:]}. Use "
                "a head for vectors of that size, such as `MultivariateGaussian`."
            )
        all_outputs = [
            outputs_from_row(margin, series, 0, inputs)
            for margin, series in zip(self._margins, x.T)
        ]
        if any(getattr(outputs, "shape", None) != (len(x), 2) for outputs in all_outputs):
            raise ValueError(
                "Each margin of DCC must give a loc and a log scale for each row, as `GARCH` does, "
                f"but for {len(x)} rows they give the shapes "
                f"{jax.tree.map(jnp.shape, all_outputs)}."
            )
        return jnp.stack(all_outputs, 1)

    def _next_q(
        self, q: Matrix, t: Row, value: Array, margin_outputs: Float[Array, "size 2"]
    ) -> Matrix:
        """Returns `Q[t+1]`, or NaN if traced values of `a` and `b` sum to more than 1."""
        # The errors of the rows that a margin holds back are not shocks, so they leave `Q` alone.
        hold_back = max(getattr(margin, "hold_back", None) or 0 for margin in self.margins)
        errors = jnp.where(t < hold_back, 0, as_floats(value) - margin_outputs[:, 0])
        z = errors * jnp.exp(-margin_outputs[:, 1])
        slack = 1 - self.a - self.b
        slack = jnp.where(slack < 0, jnp.where(slack < -_SUM_TOLERANCE, jnp.nan, 0), slack)
        next_q = slack * self.correlation + self.a * z * z[:, None] + self.b * q
        return jnp.where(t < hold_back, q, next_q).astype(q.dtype)

    def _run(
        self, x: Array, margin_outputs: Array
    ) -> tuple[Matrix, Float[Array, "rows size size"]]:
        """Returns `Q` after the last row, and `Q` at each row."""
        initial_q = self.correlation.astype(default_float())
        rows = jnp.arange(len(x)), x, margin_outputs
        return loops.scan(lambda q, row: (self._next_q(q, *row), q), initial_q, rows)

    def _head_outputs(
        self, q: Matrix, margin_outputs: Float[Array, "size 2"]
    ) -> Float[Array, " outputs"]:
        """Returns the locs, then the covariance's Cholesky factor, with its diagonal in logs."""
        q_factor = jnp.linalg.cholesky(q)
        # Scaling each row of the factor turns `Q` into a correlation, and then into a covariance.
        log_row_scales = margin_outputs[:, 1] - jnp.log(q.diagonal()) / 2
        below_diagonal = (jnp.exp(log_row_scales)[:, None] * q_factor)[np.tril_indices(len(q), -1)]
        locs = margin_outputs[:, 0]
        log_diagonal = log_row_scales + jnp.log(q_factor.diagonal())
        return jnp.concatenate([locs, below_diagonal, log_diagonal])

    def __call__(self, x: Array, **inputs: Array) -> Float[Array, "rows outputs"]:
        margin_outputs = self._margin_outputs(x, **inputs)
        _, qs = self._run(x, margin_outputs)
        return jax.vmap(self._head_outputs)(qs, margin_outputs)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Cache:
        """Caches `Q`, the margins' caches, and the margins' last outputs."""
        margin_caches = [
            margin.prefill(series, rows, **inputs)
            for margin, series in zip(self._margins, prefix.T)
        ]
        q = self.correlation.astype(default_float())
        if len(prefix):
            q, _ = self._run(prefix, self._margin_outputs(prefix, **inputs))
        return q, margin_caches, jnp.zeros((len(q), 2), q.dtype)

    def predict(self, cache: Cache, t: Row, **inputs: Array) -> tuple[Array, Cache]:
        q, margin_caches, last_outputs = cache
        predictions = [
            margin.predict(margin_cache, t, **inputs)
            for margin, margin_cache in zip(self._margins, margin_caches)
        ]
        outputs, margin_caches = zip(*predictions)
        margin_outputs = jnp.stack(outputs).astype(last_outputs.dtype)
        return self._head_outputs(q, margin_outputs), (q, list(margin_caches), margin_outputs)

    def absorb(self, cache: Cache, t: Row, value: Array, **inputs: Array) -> Cache:
        q, margin_caches, margin_outputs = cache
        margin_caches = [
            margin.absorb(margin_cache, t, entry, **inputs)
            for margin, margin_cache, entry in zip(self._margins, margin_caches, value)
        ]
        return self._next_q(q, t, value, margin_outputs), margin_caches, margin_outputs
