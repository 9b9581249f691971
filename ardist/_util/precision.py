"""The one rule of precision: data whose noise float32 cannot hold beside their level are refused.

The rule reads the data alone, so it is the same for every model. It cuts each series into short
stretches and takes medians, so that a reset or a stray zero hides nothing. The noise of a stretch
is the size of its differences, at an order that removes the trend, and within each season. The
noise of a series with covariates is also what a regression on those leaves.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from .arrays import default_float

# At a level of 1e5 times the noise, float32's numbers are about a hundredth of the noise apart. The
# limit is twice that level, because the differences of a random walk show half of its noise.
_LARGEST_RATIO = 2e5
# Draws are refused only once their noise is little more than float32's spacing.
_LARGEST_RATIO_OF_DRAWS = 5e6
_STRETCH = 32
_HIGHEST_ORDER = 6
_FEWEST_DIFFERENCES = 4  # that can tell a smooth curve from noise
_FEWEST_ROWS, _MOST_ROWS = 8, 64  # that show the spread of a column
_FEWEST_PERIODS = 8
_FEWEST_DEGREES_OF_FREEDOM = 8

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


def lost_noise(
    events: Float[np.ndarray, "*batch steps entries"],
    covariates: Float[np.ndarray, "*batch steps C"] | None = None,
) -> LostNoise | None:
    """Looks along each series, within its seasons, across the events and under the covariates."""
    steps, entries = events.shape[-2:]
    by_entry = np.asarray(events, float).swapaxes(-1, -2)
    series = by_entry.reshape(-1, steps)
    return (
        _lost_noise_of_sequences(series)
        or _lost_noise_of_sequences(_by_season(series))
        or lost_spread(events.reshape(1, -1, steps * entries))
        or (None if covariates is None else _lost_residuals(by_entry, covariates))
    )


def lost_spread(tables: Float[np.ndarray, "tables rows columns"]) -> LostNoise | None:
    """For columns whose rows have no order: their noise is then their whole spread."""
    count, rows, columns = tables.shape
    if rows < _FEWEST_ROWS:
        return None
    # In a random order, because sorted rows would have tiny differences.
    chosen = np.random.default_rng(0).choice(rows, min(rows, _MOST_ROWS), replace=False)
    shuffled = np.asarray(tables[:, chosen], float).transpose(0, 2, 1)
    return _lost_noise_of_sequences(shuffled.reshape(count * columns, len(chosen)))


def lost_noise_of_draws(draws: Sequences) -> LostNoise | None:
    """Draws from a density always have noise, so here even a constant has lost it."""
    stretches = _stretches(draws)
    return _first_lost(stretches, *_noise(np.diff(stretches), 1), True, _LARGEST_RATIO_OF_DRAWS)


def _changes(series: Float[np.ndarray, "... steps"]) -> tuple[np.ndarray, Bool[np.ndarray, "..."]]:
    """The differences, with 0 at gaps, and which series have a level far above them."""
    changes = np.diff(series)
    changes[~np.isfinite(changes)] = 0
    level = np.fmax.reduce(np.abs(series), -1, initial=0)
    return changes, level * changes.shape[-1] > 100 * np.abs(changes).sum(-1)


def _lost_residuals(
    series: Float[np.ndarray, "*batch entries steps"],
    covariates: Float[np.ndarray, "*batch steps C"],
) -> LostNoise | None:
    """Regresses the changes of each series that is far from zero on those of its covariates."""
    is_far, covariates = _changes(series)[1], covariates[..., None, :, :]
    if not is_far.any():
        return None
    is_far = np.broadcast_to(is_far, np.broadcast_shapes(is_far.shape, covariates.shape[:-2]))
    series = np.broadcast_to(series, is_far.shape + series.shape[-1:])[is_far]
    covariates = np.broadcast_to(covariates, is_far.shape + covariates.shape[-2:])[is_far]
    changes = np.diff(np.concatenate([series[..., None], covariates], -1), axis=1)
    is_known = np.isfinite(changes).all(-1, keepdims=True)
    counts = is_known.sum(1, keepdims=True)
    changes = np.where(is_known, changes, 0)
    centred = is_known * (changes - changes.sum(1, keepdims=True) / np.maximum(counts, 1))
    norms = np.linalg.norm(centred, axis=1, keepdims=True)
    response, design = np.split(centred / np.where(norms > 0, norms, 1), [1], -1)
    residuals = response - design @ (np.linalg.pinv(design) @ response)
    unexplained = np.linalg.norm(residuals, axis=(1, 2))
    degrees = np.maximum(counts.ravel() - 1 - design.shape[-1], 1)
    noise = unexplained * norms[:, 0, 0] / np.sqrt(2 * degrees)
    # Above this range the covariates hid nothing. Below it the relation is exact but for rounding.
    suspects = (unexplained > 1e-5) & (unexplained < 0.5) & (degrees >= _FEWEST_DEGREES_OF_FREEDOM)
    return _first_lost(series, noise, degrees, suspects)


def _by_season(series: Sequences) -> Sequences:
    """Each season of each series as a sequence, if a pattern repeats on a far higher level."""
    changes, is_far = _changes(series)
    longest = series.shape[1] // _FEWEST_PERIODS
    if longest < 2 or not is_far.any():
        return series[:0]
    changes = changes[is_far] - changes[is_far].mean(1, keepdims=True)
    power = np.square(np.abs(np.fft.rfft(changes, 2 * series.shape[1]))).sum(0)
    covariances = np.fft.irfft(power)[: longest + 1] / (changes.shape[1] - np.arange(longest + 1))
    # The shortest lag that comes near the best, since each multiple of a period repeats too.
    period = 1 + int(np.argmax(covariances[1:] >= 0.99 * covariances[1:].max()))
    if period == 1 or not covariances[period] > covariances[0] / 2:
        return series[:0]
    cycles = series[is_far, : series.shape[1] // period * period].reshape(is_far.sum(), -1, period)
    return cycles.transpose(0, 2, 1).reshape(is_far.sum() * period, -1)


def _lost_noise_of_sequences(sequences: Sequences) -> LostNoise | None:
    if not sequences.size:
        return None
    distinct, has_repeats = _without_gaps_and_repeats(sequences)
    stretches = _stretches(distinct)
    # In blocks that fit the processor's cache, which is twice as fast.
    blocks = np.array_split(stretches.reshape(-1, stretches.shape[-1]), 1 + stretches.size // 2**15)
    if not any(_may_be_lost(block).any() for block in blocks):
        return None
    differences = [stretches]
    for _ in range(_HIGHEST_ORDER):
        differences.append(np.diff(differences[-1]))
    noise, counts = zip(*map(_noise, differences, range(len(differences))))

    rounding, is_rounded = _rounding_errors(
        distinct, has_repeats, _median(np.abs(stretches)), noise[1]
    )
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
    bends = np.abs(differences[2]) > 1e-14 * np.abs(stretches[..., 2:])
    is_ramp = ~has_repeats[:, None] & (4 * bends.sum(-1) <= counts[2])
    largest_change = np.fmax.reduce(noise[1], 1, keepdims=True)
    return _first_lost(stretches, largest_change, counts[1], is_rounded[:, None] & ~is_ramp)


def _rounding_errors(
    sequences: Sequences, has_repeats: np.ndarray, level: np.ndarray, change: np.ndarray
) -> tuple[Float[np.ndarray, "sequences stretches"], Bool[np.ndarray, " sequences"]]:
    """The noise that rounding alone could give a curve, and which sequences were rounded."""

    def survives(rounded: Sequences) -> Bool[np.ndarray, " sequences"]:
        return np.all((rounded == sequences) | np.isnan(sequences), 1)

    with np.errstate(over="ignore", invalid="ignore"):
        is_float32 = survives(sequences.astype(np.float32))
        last_decimal = np.max([10.0**-k * survives(sequences.round(k)) for k in range(10)], 0)
    # A constant that was computed as a difference takes a few values, and has lost some digits.
    eps = np.where(is_float32, np.finfo(np.float32).eps, np.where(has_repeats, 1e-11, 2e-16))
    # A curve's argument was rounded too, so its errors grow with its slope.
    of_slope = np.where(is_float32, 1e-3, 4e-16 * sequences.shape[1])
    errors = 2 * eps[:, None] * level + of_slope[:, None] * change + last_decimal[:, None]
    return errors, is_float32 | (last_decimal > 0)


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
    counts = np.count_nonzero(~np.isnan(stretches), -1)
    is_suspect, differences = np.zeros(stretches.shape[:-1], bool), stretches
    for order in range(1, _HIGHEST_ORDER + 1):
        differences = np.diff(differences)
        if (is_small := np.abs(differences) <= limit * _median_size(order)).any():
            is_suspect |= 2 * is_small.sum(-1) >= np.maximum(counts - order, 1)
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
    stretches: np.ndarray,
    noise: np.ndarray,
    counts: np.ndarray,
    suspects: np.ndarray | bool,
    ratio: float = _LARGEST_RATIO,
) -> LostNoise | None:
    """The first of the `suspects` whose noise, measured from `counts` differences, is too small."""
    level = _median(np.abs(stretches))
    # Among many short stretches, one is quiet by chance. The margin allows for that.
    margin = (10 * counts.size) ** (2 / (counts + 1))
    is_lost = suspects & (counts > 1) & (level > ratio * margin * noise)
    if not is_lost.any():
        return None
    noise = np.broadcast_to(noise, level.shape)
    return LostNoise(float(level[is_lost][0]), float(noise[is_lost][0]))
