"""Collects the starting values that the networks and heads declare, in the units of the data."""

from __future__ import annotations

from jaxtyping import PyTree

from .._util.moments import Moments, StartingValues
from .._util.parameters import Parameterized, require_fields
from .._util.weights import is_under, modules_of


def starting_values(parts: dict[str, PyTree], moments: Moments, attempt: int) -> StartingValues:
    """Returns the starting value of each weight that has one, under its name in `weights_of`.

    The values have the data's batch axes. A part gets the moments that the nearest enclosing part
    declared for it in `inner_moments`, and otherwise the data's `moments`.
    """
    values: StartingValues = {}
    moments_by_prefix = dict.fromkeys(parts, moments)
    for name, part in modules_of(parts):
        if not isinstance(part, Parameterized):
            continue
        innermost = max((prefix for prefix in moments_by_prefix if is_under(name, prefix)), key=len)
        part_moments = moments_by_prefix[innermost]
        part_values = part.starting_values(part_moments, attempt)
        require_fields(part, "starting_values", part_values)
        values |= {f"{name}.{field}": value for field, value in part_values.items()}
        inner_moments = part.inner_moments(part_moments, attempt)
        require_fields(part, "inner_moments", inner_moments)
        moments_by_prefix |= {f"{name}.{path}": inner for path, inner in inner_moments.items()}
    return values
