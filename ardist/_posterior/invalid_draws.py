"""Raises for the NaN, inf or -1 that a failure leaves in a result computed under `jit`."""

from __future__ import annotations

import numpy as np
from jaxtyping import Array

from .._util.arrays import Mask


def refuse_failures(
    what: str,
    name: str,
    values: Array | np.ndarray,
    failed: Mask | None = None,
    *,
    counts: Mask | bool = True,
) -> np.ndarray:
    """`values` on the host, with NaN for each failure where nothing `counts`, as in a gap.

    By default, the values that are not finite have failed.
    """
    values = np.asarray(values)
    failed = ~np.isfinite(values) if failed is None else np.asarray(failed)
    if not (found := values[failed & counts]).size:
        return np.where(failed, np.nan, values) if failed.any() else values
    if np.isfinite(found[0]):
        cause = (
            f"A count was too large for {values.dtype}, or its mean was not finite. Call "
            "`numpyro.enable_x64()` first, or use priors that rule out explosive growth."
        )
    else:
        cause = (
            "At some posterior draws the recursion overflows, a parameter is invalid, a value has "
            "no density, or the `transform` cannot map a draw. Use priors that rule those out, or "
            "a `transform` that maps every value. For larger numbers, call `numpyro.enable_x64()`."
        )
    raise ValueError(
        f"The {what} of '{name}' failed at {found.size} of {values.size} entries, the first of "
        f"which is {found[0]}. {cause}"
    )
