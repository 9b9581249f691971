"""Raises an error for the NaN, inf or -1 that a failure leaves in a result computed under `jit`."""

from __future__ import annotations

import numpy as np
from jaxtyping import Array

from .._util.arrays import Mask


def refuse_failures(
    what: str,
    name: str,
    values: Array | np.ndarray,
    has_failed: Mask | None = None,
    *,
    counts: Mask | bool = True,
) -> np.ndarray:
    """Returns `values` as a NumPy array, or raises an error if an entry that matters has failed.

    Args:
        what: What the values are, for the message, such as "forecast".
        name: The name of the site, for the message.
        values: The results to check.
        has_failed: A mask of the failures. By default they are the values that are not finite.
        counts: A mask of the entries that matter. A failure elsewhere, as at a gap, becomes NaN.
    """
    values = np.asarray(values)
    has_failed = ~np.isfinite(values) if has_failed is None else np.asarray(has_failed)
    failures = values[has_failed & counts]
    if not failures.size:
        return np.where(has_failed, np.nan, values) if has_failed.any() else values
    if np.isfinite(failures[0]):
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
        f"The {what} of '{name}' failed at {failures.size} of {values.size} entries, the first of "
        f"which is {failures[0]}. {cause}"
    )
