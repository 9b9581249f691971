"""Raises an error when concrete draws or log densities show that a computation has failed.

Compiled code cannot raise, so it marks a failure with NaN, or with -1 in an integer array.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from jaxtyping import Array
from numpyro.distributions.transforms import AffineTransform

from .._util.arrays import is_concrete
from .._util.elementwise import flatten_chain
from .._util.precision import lost_noise_of_draws, refuse_lost_noise
from .batch import Events
from .values import in_support

_MIN_VALUES_FOR_NOISE = 32
_MISSING_COVARIATES = (
    "The covariates are missing at a gap, where the model needs them. Fill them in."
)


def _explain_failed_draws(events: Events) -> str:
    """Returns the likely causes of a failed draw from `events`, and their fixes."""
    if events.layout.covariates_have_gaps:
        return _MISSING_COVARIATES
    if events.layout.is_constrained:
        return (
            "The model gave no mass to any value that the automaton allows, or the network gave "
            "NaN. Call `constrained` before `tempered`, or use `sample_given`."
        )
    if events.layout.has_masses:
        return (
            "A count is too large for JAX's integers, or the network gave NaN. For counts past "
            "2e9, call `numpyro.enable_x64()`. If the counts explode, let the network read their "
            "logs, through `networks.Transformed`."
        )
    overflow_advice = (
        "The series overflows, or the network gave NaN. Keep its recursion stationary, or draw "
        "fewer steps."
    )
    if events.transform is None:
        return overflow_advice
    return (
        "The model drew a value that `transform` cannot map and map back. Use a transform that "
        "takes every real number, such as `ardist.transforms.BoxCox`. There is one other possible "
        f"cause. {overflow_advice}"
    )


def refuse_failed_draws(draws: Array, events: Events) -> None:
    """Raises if a concrete draw, outside the padding, is NaN, infinite or the failure marker -1."""
    events_without_gaps = replace(events, observed=None)
    if not (is_concrete(draws) and draws.size):
        return
    is_in_series = events_without_gaps.has_value
    if not is_concrete(is_in_series):
        return
    layout = events.layout
    values = np.asarray(draws)
    has_failed = ~np.isfinite(values).all(layout.step_axes)
    if layout.has_masses and (is_minus_one := (values == -1).any(layout.step_axes)).any():
        # -1 marks a failure only if the head could not have drawn it.
        is_in_support = in_support(draws, events_without_gaps)
        if is_in_support is not None:
            has_failed |= is_minus_one & ~is_in_support
    has_failed = has_failed & is_in_series
    if has_failed.any():
        index = tuple(np.argwhere(has_failed)[0].tolist())
        failed_share = has_failed.reshape(-1, layout.steps).any(1).mean()
        raise ValueError(
            f"{failed_share:.2%} of the draws failed, the first with {values[index]} at {index}. "
            + _explain_failed_draws(events)
        )


def refuse_draws_without_noise(draws: Array, events: Events) -> None:
    """Raises if rounding to float32 has removed the noise from concrete draws of `events`."""
    layout = events.layout
    if layout.has_masses or not (layout.has_density and draws.size and is_concrete(draws)):
        return
    transforms = [] if events.transform is None else flatten_chain(events.transform.value)
    # A transform that is not affine may saturate, which would look like lost noise.
    if not all(isinstance(transform, AffineTransform) for transform in transforms):
        return
    shape = -1, math.prod(events.shape), layout.steps, math.prod(layout.step_shape)
    # One draw of each series shows its noise. For a short series, several are joined end to end.
    num_draws = math.ceil(_MIN_VALUES_FOR_NOISE / layout.steps)
    first_draws = np.asarray(draws).reshape(shape)[:num_draws]
    sequences = first_draws.transpose(1, 3, 0, 2).reshape(-1, len(first_draws) * layout.steps)
    refuse_lost_noise("the draws", lost_noise_of_draws(sequences.astype(float)))


def refuse_failed_scores(scores: Array, events: Events) -> None:
    """Raises if any of the log densities `scores` is concrete and NaN."""
    if not is_concrete(scores):
        return
    num_nan = np.isnan(np.asarray(scores)).sum()
    if not num_nan:
        return
    if events.layout.covariates_have_gaps:
        cause = _MISSING_COVARIATES
    else:
        cause = (
            "The network overflows or gives NaN, or its outputs are not valid parameters of the "
            "head. Keep a recursion stationary and invertible, and run `check`."
        )
    raise ValueError(f"{num_nan} of the {math.prod(scores.shape)} log densities are NaN. {cause}")
