"""The one rule of precision: data whose noise float32 cannot hold beside their level are refused.

The rule reads the data alone, so it is the same for every model. It cuts each series into short
stretches and takes medians, so that a reset or a stray zero hides nothing. The noise of a stretch
is the size of its differences, at an order that removes the trend.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from .arrays import default_float

# At a level of 1e5 times the noise, float32's numbers are about a hundredth of the noise apart. The
# limit is twice that level, because the differences of a random walk show half of its noise.
_LARGEST_RATIO = 2e5
_STRETCH = 32
_HIGHEST_ORDER = 6
_FEWEST_DIFFERENCES = 4  # that can tell a smooth curve from noise
_FEWEST_EVENTS, _MOST_EVENTS = 8, 64  # that are compared with each other

Sequences = Float[np.ndarray, "sequences length"]  # with NaN where there is no value


class LostNoise(NamedTuple):
    """A level, and the noise that float32 cannot hold beside it."""

    level: float
    noise: float


def refuse_lost_noise(name: str, lost: LostNoise | None) -> None:
    if lost is None or default_float() != np.float32:
        return
    raise ValueError(
        f"float32 cannot hold the noise of {name}: at a level of {lost.level:.3g} its numbers are "
        f"{np.spacing(np.float32(lost.level)):.2g} apart, and the noise is about {lost.noise:.2g}. "
        "Call `numpyro.enable_x64()` before you make any array, or subtract the level from the "
        "data while they are float64."
    )


def lost_noise(events: Float[np.ndarray, "events steps entries"]) -> LostNoise | None:
    """Looks along each series, and then across the events, as down the columns of a table."""
    count, steps, entries = events.shape
    along_series = events.transpose(0, 2, 1).reshape(count * entries, steps)
    lost = _lost_noise_of_sequences(along_series)
    if lost is not None or count < _FEWEST_EVENTS:
        return lost
    # In a random order, because sorted rows would have tiny differences.
    rows = np.random.default_rng(0).choice(count, min(count, _MOST_EVENTS), replace=False)
    return _lost_noise_of_sequences(events[rows].reshape(len(rows), steps * entries).T)


def lost_noise_of_draws(draws: Sequences) -> LostNoise | None:
    """Draws from a density always have noise, so here even a constant has lost it."""
    stretches = _stretches(draws)
    return _first_lost(stretches, *_noise(np.diff(stretches), 1), suspects=True)


def _lost_noise_of_sequences(sequences: Sequences) -> LostNoise | None:
    sequences = np.asarray(sequences, float)
    distinct, has_repeats = _without_gaps_and_repeats(sequences)
    stretches = _stretches(distinct)
    if not _may_be_lost(stretches).any():
        return None
    differences = [stretches]
    for _ in range(_HIGHEST_ORDER):
        differences.append(np.diff(differences[-1]))
    noise, counts = zip(*map(_noise, differences, range(len(differences))))

    # Computing a curve leaves rounding errors in its values and in its argument. They are no noise.
    with np.errstate(over="ignore"):
        is_rounded = np.all((distinct.astype(np.float32) == distinct) | np.isnan(distinct), 1)
    eps = np.where(is_rounded, np.finfo(np.float32).eps, np.finfo(float).eps)[:, None]
    level = _median(np.abs(stretches))
    rounding = 2 * eps * (level + noise[1] * sequences.shape[1])
    for order in range(1, _HIGHEST_ORDER + 1):
        is_noise = _often_changes_sign(differences[order])
        if order == 1:  # A few values may rise steadily by chance, so only a ramp is excused.
            is_short = counts[2].sum(1, keepdims=True) < _FEWEST_DIFFERENCES
            is_noise |= is_short & ~(noise[2] <= rounding)
        else:
            is_noise &= counts[order] >= _FEWEST_DIFFERENCES
        suspects = is_noise & (noise[order] > rounding) & ~_is_transient(noise[order])
        if (lost := _first_lost(stretches, noise[order], counts[order], suspects)) is not None:
            return lost

    # Rounding may have hidden the noise already. Then a series that never moves far is suspect,
    # unless it is an exact ramp.
    is_ramp = ~has_repeats[:, None] & (4 * (np.abs(differences[2]) > 0).sum(-1) <= counts[2])
    largest_change = np.fmax.reduce(noise[1], 1, keepdims=True)
    return _first_lost(stretches, largest_change, counts[1], is_rounded[:, None] & ~is_ramp)


def _without_gaps_and_repeats(sequences: Sequences) -> tuple[Sequences, Bool[np.ndarray, " n"]]:
    """Each sequence with its new values moved to the front, and whether it had repeats."""
    sequences = _moved_to_front(sequences, np.isfinite(sequences))
    is_repeat = np.diff(sequences, prepend=np.nan) == 0
    return _moved_to_front(sequences, ~is_repeat), is_repeat.any(1)


def _moved_to_front(sequences: Sequences, is_kept: Bool[np.ndarray, "n length"]) -> Sequences:
    if is_kept.all():
        return sequences
    moved = np.full(sequences.shape, np.nan)
    moved[np.arange(sequences.shape[1]) < is_kept.sum(1, keepdims=True)] = sequences[is_kept]
    return moved


def _stretches(sequences: Sequences) -> Float[np.ndarray, "sequences stretches length"]:
    """Stretches of nearly equal length, padded with NaN."""
    count = max(-(-sequences.shape[1] // _STRETCH), 1)
    length = max(-(-sequences.shape[1] // count), _HIGHEST_ORDER + 1)
    padded = np.full((len(sequences), count * length), np.nan)
    padded[:, : sequences.shape[1]] = sequences
    return padded.reshape(len(sequences), count, length)


def _may_be_lost(stretches: Float[np.ndarray, "... length"]) -> Bool[np.ndarray, "..."]:
    """A quick test that clears ordinary data: few of their differences are small at any order."""
    limit = np.fmax.reduce(np.abs(stretches), -1, keepdims=True) / _LARGEST_RATIO
    is_suspect, differences = np.zeros(stretches.shape[:-1], bool), stretches
    for order in range(1, _HIGHEST_ORDER + 1):
        differences = np.diff(differences)
        sizes, bound = np.abs(differences), limit * _median_size(order)
        is_suspect |= (sizes <= bound).sum(-1) >= np.maximum((sizes > bound).sum(-1), 1)
    return is_suspect


def _often_changes_sign(differences: np.ndarray) -> Bool[np.ndarray, "..."]:
    """The differences of noise do. Those of a smooth curve do not, but for large ones at a kink."""
    sizes = np.abs(differences)
    signs = np.where(sizes <= 4 * _median(sizes)[..., None], np.sign(differences), np.nan)
    products = signs[..., 1:] * signs[..., :-1]
    return 3 * (products < 0).sum(-1) > (~np.isnan(products)).sum(-1)


def _is_transient(noise: Float[np.ndarray, "sequences stretches"]) -> Bool[np.ndarray, "..."]:
    """A damped oscillation passes through every size, where noise stays at one."""
    padded = np.pad(noise, [(0, 0), (1, 1)], constant_values=np.nan)
    stays = [(x < 2 * noise) & (noise < 2 * x) for x in (padded[:, :-2], padded[:, 2:])]
    varies = np.fmax.reduce(noise, 1) > 10 * np.fmin.reduce(noise, 1)
    return varies[:, None] & ~stays[0] & ~stays[1]


def _median_size(order: int) -> float:
    """The median absolute difference of this order, for independent standard normal values."""
    return 0.6745 * math.sqrt(math.comb(2 * order, order))


def _noise(differences: np.ndarray, order: int) -> tuple[np.ndarray, np.ndarray]:
    """For each stretch: the sd of noise with such differences, and how many of them there are."""
    return _median(np.abs(differences)) / _median_size(order), (~np.isnan(differences)).sum(-1)


def _median(values: np.ndarray) -> np.ndarray:
    """Along the last axis, without NaN. `np.nanmedian` is far slower, and warns of empty rows."""
    middle = (~np.isnan(values)).sum(-1, keepdims=True) // 2
    return np.take_along_axis(np.sort(values), np.minimum(middle, values.shape[-1] - 1), -1)[..., 0]


def _first_lost(
    stretches: np.ndarray, noise: np.ndarray, counts: np.ndarray, suspects: np.ndarray | bool
) -> LostNoise | None:
    """The first of the `suspects` whose noise, measured from `counts` differences, is too small."""
    level = _median(np.abs(stretches))
    # Among many short stretches, one is quiet by chance. The margin allows for that.
    margin = (10 * counts.size) ** (2 / (counts + 1))
    is_lost = suspects & (counts > 1) & (level > _LARGEST_RATIO * margin * noise)
    if not is_lost.any():
        return None
    noise = np.broadcast_to(noise, level.shape)
    return LostNoise(float(level[is_lost][0]), float(noise[is_lost][0]))
