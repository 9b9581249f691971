"""`AutoregressiveDistribution`, and the functions through which other packages reach into it."""

from .access import (
    checked_data,
    events_of,
    from_events,
    labels_of,
    layout_of,
    read_data,
    read_unrounded,
    require_distribution,
    with_arguments,
    with_events,
)
from .autoregressive import AutoregressiveDistribution, with_prefix_settings

__all__ = [
    "AutoregressiveDistribution",
    "checked_data",
    "events_of",
    "from_events",
    "labels_of",
    "layout_of",
    "read_data",
    "read_unrounded",
    "require_distribution",
    "with_arguments",
    "with_events",
    "with_prefix_settings",
]
