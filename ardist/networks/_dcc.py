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
from ._interface import AbstractNetwork, Cache, Network, Row, Traits, rows_from

Matrix = Float[Array, "size size"]
_ROUNDING = 1e-6  # by which `a + b` may pass 1


class DCC(AbstractNetwork):
    """One volatility network for each variable, and a correlation that follows their errors.

    With `z` the standardised errors, the correlation is `Q` scaled to a diagonal of 1:

        Q[t] = (1 - a - b) * correlation + a * outer(z[t-1], z[t-1]) + b * Q[t-1]

    Maps `(rows, K)` values to the outputs that `MultivariateGaussian(K)` reads. Leading axes of
    the parameters are batch axes.

    Args:
        margins: K networks that each give a loc and a log scale, such as `GARCH`.
        a: `(...)`, not negative.
        b: `(...)`, not negative, with `a + b` at most 1. If both are 0, the correlation is
            constant.
        correlation: `(..., K, K)`: the long-run correlation matrix, and `Q[0]`.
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
        self.margins, self.correlation = list(margins), as_parameter("correlation", correlation)
        self.a, self.b = as_parameter("a", a), as_parameter("b", b)
        if np.shape(self.correlation)[-2:] != (size := len(margins), size):
            raise ValueError(
                f"DCC has {size} margins, so `correlation` must have shape (..., {size}, {size}), "
                f"but has {np.shape(self.correlation)}."
            )
        if is_concrete(self.a, self.b):
            total = np.max(np.asarray(self.a) + np.asarray(self.b), initial=0)
            if total > 1 + _ROUNDING:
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
        """Each margin starts from the moments of its variable."""
        return {
            f"margins[{i}]": Moments(*(moment[..., i, None] for moment in moments))
            for i in range(len(self.margins))
        }

    def start_error(self, before: int) -> float:
        return max(margin.start_error(before) for margin in self._margins)

    def _of_margins(self, x: Array, **inputs: Array) -> Float[Array, "rows size 2"]:
        if x.shape[1:] != (len(self.margins),):
            raise ValueError(
                f"This DCC reads steps of shape ({len(self.margins)},), but got {x.shape[1:]}. Use "
                "a head for vectors of that size, such as `MultivariateGaussian`."
            )
        found = [rows_from(margin, own, 0, inputs) for margin, own in zip(self._margins, x.T)]
        if any(getattr(own, "shape", None) != (len(x), 2) for own in found):
            raise ValueError(
                "Each margin of DCC must give a loc and a log scale for each row, as `GARCH` does, "
                f"but for {len(x)} rows they give {jax.tree.map(jnp.shape, found)}."
            )
        return jnp.stack(found, 1)

    def _updated(self, q: Matrix, t: Row, value: Array, margins: Float[Array, "size 2"]) -> Matrix:
        # The errors of rows that a margin holds back are no shocks.
        first = max(getattr(margin, "hold_back", None) or 0 for margin in self.margins)
        z = jnp.where(t < first, 0, as_floats(value) - margins[:, 0]) * jnp.exp(-margins[:, 1])
        slack = 1 - self.a - self.b
        slack = jnp.where(slack < 0, jnp.where(slack < -_ROUNDING, jnp.nan, 0), slack)
        after = slack * self.correlation + self.a * z * z[:, None] + self.b * q
        return jnp.where(t < first, q, after).astype(q.dtype)

    def _run(self, x: Array, margins: Array) -> tuple[Matrix, Float[Array, "rows size size"]]:
        first, rows = self.correlation.astype(default_float()), (jnp.arange(len(x)), x, margins)
        return loops.scan(lambda q, row: (self._updated(q, *row), q), first, rows)

    def _outputs(self, q: Matrix, margins: Float[Array, "size 2"]) -> Float[Array, " outputs"]:
        root, log_sds = jnp.linalg.cholesky(q), margins[:, 1] - jnp.log(q.diagonal()) / 2
        below = (jnp.exp(log_sds)[:, None] * root)[np.tril_indices(len(q), -1)]
        return jnp.concatenate([margins[:, 0], below, log_sds + jnp.log(root.diagonal())])

    def __call__(self, x: Array, **inputs: Array) -> Float[Array, "rows outputs"]:
        margins = self._of_margins(x, **inputs)
        return jax.vmap(self._outputs)(self._run(x, margins)[1], margins)

    def prefill(self, prefix: Array, rows: int, **inputs: Array) -> Cache:
        """`Q`, the margins' caches, and their last outputs."""
        caches = [own.prefill(x, rows, **inputs) for own, x in zip(self._margins, prefix.T)]
        q = self.correlation.astype(default_float())
        if len(prefix):
            q = self._run(prefix, self._of_margins(prefix, **inputs))[0]
        return q, caches, jnp.zeros((len(q), 2), q.dtype)

    def predict(self, cache: Cache, t: Row, **inputs: Array) -> tuple[Array, Cache]:
        q, caches, last = cache
        found = [margin.predict(own, t, **inputs) for margin, own in zip(self._margins, caches)]
        margins = jnp.stack([outputs for outputs, _ in found]).astype(last.dtype)
        return self._outputs(q, margins), (q, [own for _, own in found], margins)

    def absorb(self, cache: Cache, t: Row, value: Array, **inputs: Array) -> Cache:
        q, caches, margins = cache
        each = zip(self._margins, caches, value)
        caches = [margin.absorb(own, t, x, **inputs) for margin, own, x in each]
        return self._updated(q, t, value, margins), caches, margins
