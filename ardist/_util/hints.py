"""What a built-in part says of itself, so that no code outside it need ask for its class."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Hints:
    """The facts that set the defaults of `fit`, and the checks of the data that a part is given.

    Unlike `Traits`, they change no density, and they describe one part alone. A wrapper does not
    forward them, and a subclass keeps them even if it declares other `traits`.

    Attributes:
        is_neural: Whether it needs values near 1, weight decay and held-out data. With None,
            `fit` goes by the number of weights.
        forgets: Its memory has no limit, but fades. So training may truncate its past.
        starts: A network that starts `"anywhere"` treats each row alike, and learns to predict from
            a short past. One that starts `"at_first_row"` has parameters for the state there.
        reads: What a wrapper gives its inner network in place of the values. They are
            `"transformed"` by an elementwise function, `"rescaled"` by the spread of the latest
            values that are not all zero, or `"encoded"` as each column of a table requires.
        has_period: It counts rows to find the season, so the times must be evenly spaced.
        diffuse_frequencies: In cycles per step, up to 1/2: those of the level and the harmonics
            whose start is unknown.
        reads_elapsed_time: Its covariates may give it the time between rows, which may then vary.
        first_seasons_shape: The shape `(*batch, period)` of its parameter that holds a season for
            each of a series' first rows.
        axes: What each axis of one series' parameter lists, by the parameter's name. The labels
            of those axes are matched to the data's, and other axes go by position.
        link: A head's outputs are a `"log"` of its values' size, or the `"logits"` of bins. So
            they are moderate even if the values are large.
        num_classes: A head's values are this many classes, which have no order.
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
