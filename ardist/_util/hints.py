"""The facts that a built-in network or head declares, so that no other code tests its class."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Hints:
    """Facts about a part, which set the defaults of `fit` and the checks of the part's data.

    Unlike `Traits`, they change no density, and they describe one part alone. A wrapper does not
    forward them, and a subclass keeps them even if it declares other `traits`.

    Attributes:
        is_neural: Whether the part needs values near 1, weight decay and held-out data. With None,
            `fit` decides by the number of weights.
        forgets: Whether the network's memory is unlimited but fades, so that training may truncate
            the past.
        starts: A network that starts `"anywhere"` treats each row alike, and learns to predict from
            a short past. One that starts `"at_first_row"` has parameters for its initial state.
        reads: What a wrapper gives its inner network in place of the values. They are
            `"transformed"` by an elementwise function, `"rescaled"` by the spread of the latest
            values that are not all zero, or `"encoded"` as each column of a table requires.
        has_period: Whether the part counts rows to find the season, so that the times must be
            evenly spaced.
        diffuse_frequencies: The frequencies of the level and of the harmonics whose initial values
            are unknown, in cycles per step, up to 1/2.
        reads_elapsed_time: Whether the part can read the time between rows from its covariates, so
            that the times may be unevenly spaced.
        first_seasons_shape: The shape `(*batch, period)` of the parameter that holds a seasonal
            effect for each of a series' first rows, if the part has one.
        axes: What each axis of one series' parameter lists, by the parameter's name. The labels
            of those axes are matched to the data's, and other axes go by position.
        link: `"log"` if a head reads the network's outputs as the log of the values' size, or
            `"logits"` if it reads them as the logits of bins. Either way the outputs stay moderate
            even if the values are large.
        num_classes: The number of classes, if a head's values are unordered classes, or else 0.
        settings: The fields in `arg_constraints` that are the user's choices, and never trained.
    """

    is_neural: bool | None = None
    forgets: bool = False
    starts: Literal["anywhere", "at_first_row"] | None = None
    reads: Literal["transformed", "rescaled", "encoded"] | None = None
    has_period: bool = False
    diffuse_frequencies: frozenset[Fraction] = frozenset()
    reads_elapsed_time: bool = False
    first_seasons_shape: tuple[int, ...] | None = None
    axes: Mapping[str, tuple[Literal["columns", "covariates"], ...]] = field(default_factory=dict)
    link: Literal["log", "logits"] | None = None
    num_classes: int = 0
    settings: tuple[str, ...] = ()
