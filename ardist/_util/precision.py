"""Refuses data whose noise is too small, beside their level, for float32 to hold.

This is the library's one rule of precision. It reads the data alone, so it is the same for every
model. Noise is called lost if rounding to float32 would destroy it.

Each series is cut into short stretches, and each stretch is summarised by medians, so that a reset
or a stray zero hides nothing. The noise of a stretch is estimated from its differences, at an order
that removes the trend. The same test is then applied within each season and across the events of a
batch. For a series with covariates, the residuals of a regression on them are tested too.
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
_STRETCH = 32  # A stretch has at most this many values.
_HIGHEST_ORDER = 6  # Differences are taken up to this order.
_FEWEST_DIFFERENCES = 4  # It takes this many differences to tell a smooth curve from noise.
_FEWEST_ROWS, _MOST_ROWS = 8, 64  # The spread of a column is measured on so many rows.
_FEWEST_PERIODS = 8  # A season must repeat this often to be found.
_FEWEST_DEGREES_OF_FREEDOM = 8  # A regression with fewer says too little about the noise.

Sequences = Float[np.ndarray, "sequences length"]  # NaN marks a gap or padding.


class LostNoise(NamedTuple):
    """A level, and the noise that float32 cannot hold beside it."""

    level: float
    noise: float


def refuse_lost_noise(name: str, lost: LostNoise | None) -> None:
    """Raises if the data called `name` have lost noise, unless JAX has x64 enabled."""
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
    """Returns the first place where float32 would lose the noise of `events`, or None.

    It looks along each series, within each season, across the events, and at the residuals of a
    regression on the covariates.
    """
    steps, entries = events.shape[-2:]
    by_entry = np.asarray(events, float).swapaxes(-1, -2)
    series = by_entry.reshape(-1, steps)
    lost = _lost_noise_of_sequences(series)
    if lost is None:
        lost = _lost_noise_of_sequences(_by_season(series))
    if lost is None:
        lost = lost_spread(events.reshape(1, -1, steps * entries))
    if lost is None and covariates is not None:
        lost = _lost_residuals(by_entry, covariates)
    return lost


def lost_spread(tables: Float[np.ndarray, "tables rows columns"]) -> LostNoise | None:
    """Looks for lost noise in columns whose rows have no order, so that all spread is noise."""
    num_tables, num_rows, num_columns = tables.shape
    if num_rows < _FEWEST_ROWS:
        return None
    # The rows are taken in a random order, because sorted rows would have tiny differences.
    rows = np.random.default_rng(0).choice(num_rows, min(num_rows, _MOST_ROWS), replace=False)
    columns = np.asarray(tables[:, rows], float).transpose(0, 2, 1)
    return _lost_noise_of_sequences(columns.reshape(num_tables * num_columns, len(rows)))


def lost_noise_of_draws(draws: Sequences) -> LostNoise | None:
    """Looks for lost noise in draws. A density always gives noise, so even a constant fails."""
    stretches = _stretches(draws)
    noise, counts = _noise(np.diff(stretches), 1)
    return _first_lost(stretches, noise, counts, is_suspect=True, ratio=_LARGEST_RATIO_OF_DRAWS)


def _changes(series: Float[np.ndarray, "... steps"]) -> tuple[np.ndarray, Bool[np.ndarray, "..."]]:
    """Returns the differences, with 0 at gaps, and which series have a level far above them."""
    changes = np.diff(series)
    changes[~np.isfinite(changes)] = 0
    level = np.fmax.reduce(np.abs(series), -1, initial=0)
    return changes, level * changes.shape[-1] > 100 * np.abs(changes).sum(-1)


def _lost_residuals(
    series: Float[np.ndarray, "*batch entries steps"],
    covariates: Float[np.ndarray, "*batch steps C"],
) -> LostNoise | None:
    """Looks for lost noise in what the covariates leave unexplained.

    For each series that is far from zero, it regresses the changes on those of the covariates.
    """
    _, is_far = _changes(series)
    covariates = covariates[..., None, :, :]
    if not is_far.any():
        return None
    is_far = np.broadcast_to(is_far, np.broadcast_shapes(is_far.shape, covariates.shape[:-2]))
    series = np.broadcast_to(series, is_far.shape + series.shape[-1:])[is_far]
    covariates = np.broadcast_to(covariates, is_far.shape + covariates.shape[-2:])[is_far]
    changes = np.diff(np.concatenate([series[..., None], covariates], -1), axis=1)
    is_known = np.isfinite(changes).all(-1, keepdims=True)
    counts = is_known.sum(1, keepdims=True)
    changes = np.where(is_known, changes, 0)
    centred_changes = is_known * (changes - changes.sum(1, keepdims=True) / np.maximum(counts, 1))
    norms = np.linalg.norm(centred_changes, axis=1, keepdims=True)
    response, design = np.split(centred_changes / np.where(norms > 0, norms, 1), [1], -1)
    residuals = response - design @ (np.linalg.pinv(design) @ response)
    unexplained_share = np.linalg.norm(residuals, axis=(1, 2))  # The response has a norm of 1.
    degrees_of_freedom = np.maximum(counts.ravel() - 1 - design.shape[-1], 1)
    noise = unexplained_share * norms[:, 0, 0] / np.sqrt(2 * degrees_of_freedom)
    # Above this range the covariates hid nothing. Below it the relation is exact but for rounding.
    is_suspect = (unexplained_share > 1e-5) & (unexplained_share < 0.5)
    is_suspect &= degrees_of_freedom >= _FEWEST_DEGREES_OF_FREEDOM
    return _first_lost(series, noise, degrees_of_freedom, is_suspect)


def _by_season(series: Sequences) -> Sequences:
    """Splits each series that is far from zero into one sequence for each season.

    The period is found from the autocovariances of the changes. If no pattern repeats, the result
    is empty.
    """
    changes, is_far = _changes(series)
    max_period = series.shape[1] // _FEWEST_PERIODS
    if max_period < 2 or not is_far.any():
        return series[:0]
    changes = changes[is_far] - changes[is_far].mean(1, keepdims=True)
    power = np.square(np.abs(np.fft.rfft(changes, 2 * series.shape[1]))).sum(0)
    num_pairs = changes.shape[1] - np.arange(max_period + 1)
    covariances = np.fft.irfft(power)[: max_period + 1] / num_pairs
    # Every multiple of the period repeats too, so take the shortest lag that is nearly the best.
    period = 1 + int(np.argmax(covariances[1:] >= 0.99 * covariances[1:].max()))
    if period == 1 or not covariances[period] > covariances[0] / 2:
        return series[:0]
    cycles = series[is_far, : series.shape[1] // period * period].reshape(is_far.sum(), -1, period)
    return cycles.transpose(0, 2, 1).reshape(is_far.sum() * period, -1)


def _lost_noise_of_sequences(sequences: Sequences) -> LostNoise | None:
    """Looks for a stretch whose differences of some order are noise that float32 would lose.

    Exact ramps, smooth curves and damped oscillations have small differences too, but they pass.
    """
    if not sequences.size:
        return None
    sequences, has_repeats = _without_gaps_and_repeats(sequences)
    stretches = _stretches(sequences)
    # The quick test runs on blocks that fit the processor's cache, which is twice as fast.
    blocks = np.array_split(stretches.reshape(-1, stretches.shape[-1]), 1 + stretches.size // 2**15)
    if not any(_may_be_lost(block).any() for block in blocks):
        return None

    # `differences`, `noise` and `counts` are indexed by the order of the differences.
    differences = [stretches]
    for _ in range(_HIGHEST_ORDER):
        differences.append(np.diff(differences[-1]))
    noise, counts = zip(*map(_noise, differences, range(len(differences))))

    rounding_noise, is_rounded = _rounding_errors(
        sequences, has_repeats, _median(np.abs(stretches)), noise[1]
    )
    for order in range(1, _HIGHEST_ORDER + 1):
        is_noise = _often_changes_sign(differences[order])
        if order == 1:  # A few values may rise steadily by chance, so only a ramp is excused.
            is_short = counts[2].sum(1, keepdims=True) < _FEWEST_DIFFERENCES
            is_noise |= is_short & ~(noise[2] <= rounding_noise)
        else:
            is_noise &= counts[order] >= _FEWEST_DIFFERENCES
        is_suspect = is_noise & (noise[order] > rounding_noise) & ~_is_transient(noise[order])
        lost = _first_lost(stretches, noise[order], counts[order], is_suspect)
        if lost is not None:
            return lost

    # Rounding may have hidden the noise already. Then a series that never moves far is suspect,
    # unless it is an exact ramp.
    is_bend = np.abs(differences[2]) > 1e-14 * np.abs(stretches[..., 2:])
    is_ramp = ~has_repeats[:, None] & (4 * is_bend.sum(-1) <= counts[2])
    largest_change = np.fmax.reduce(noise[1], 1, keepdims=True)
    return _first_lost(stretches, largest_change, counts[1], is_rounded[:, None] & ~is_ramp)


def _rounding_errors(
    sequences: Sequences, has_repeats: np.ndarray, level: np.ndarray, change: np.ndarray
) -> tuple[Float[np.ndarray, "sequences stretches"], Bool[np.ndarray, " sequences"]]:
    """Estimates how much noise rounding alone could have given a smooth curve.

    Args:
        sequences: The values, without gaps and repeats.
        has_repeats: Whether each sequence had a value twice in a row.
        level: The typical size of the values in each stretch.
        change: The typical size of the first differences in each stretch.

    Returns:
        The noise from rounding in each stretch, and whether each sequence has been rounded, either
        to float32 or to at most nine decimals.
    """

    def is_unchanged(rounded_sequences: Sequences) -> Bool[np.ndarray, " sequences"]:
        return np.all((rounded_sequences == sequences) | np.isnan(sequences), 1)

    with np.errstate(over="ignore", invalid="ignore"):
        is_float32 = is_unchanged(sequences.astype(np.float32))
        # This is the unit of the last decimal that a sequence uses, or 0 if it uses more than nine.
        units = [np.where(is_unchanged(sequences.round(k)), 10.0**-k, 0) for k in range(10)]
        decimal_unit = np.max(units, 0)
    # A constant that was computed as a difference takes a few values, and has lost some digits.
    eps = np.where(is_float32, np.finfo(np.float32).eps, np.where(has_repeats, 1e-11, 2e-16))
    # A curve's argument was rounded too, so its errors grow with its slope.
    slope_eps = np.where(is_float32, 1e-3, 4e-16 * sequences.shape[1])
    errors = 2 * eps[:, None] * level + slope_eps[:, None] * change + decimal_unit[:, None]
    return errors, is_float32 | (decimal_unit > 0)


def _without_gaps_and_repeats(sequences: Sequences) -> tuple[Sequences, Bool[np.ndarray, " n"]]:
    """Drops gaps, and values that repeat the one before. Also says which sequences had repeats."""
    sequences = _moved_to_front(sequences, np.isfinite(sequences))
    is_repeat = np.diff(sequences, prepend=np.nan) == 0
    return _moved_to_front(sequences, ~is_repeat), is_repeat.any(1)


def _moved_to_front(sequences: Sequences, is_kept: Bool[np.ndarray, "n length"]) -> Sequences:
    """Moves the kept values of each sequence to its front, and fills the rest with NaN."""
    if is_kept.all():
        return sequences
    result = np.full(sequences.shape, np.nan)
    result[np.arange(sequences.shape[1]) < is_kept.sum(1, keepdims=True)] = sequences[is_kept]
    return result


def _stretches(sequences: Sequences) -> Float[np.ndarray, "sequences stretches length"]:
    """Cuts each sequence into stretches of equal length, with NaN as padding at the end."""
    num_stretches = max(math.ceil(sequences.shape[1] / _STRETCH), 1)
    length = max(math.ceil(sequences.shape[1] / num_stretches), _HIGHEST_ORDER + 1)
    padded = np.full((len(sequences), num_stretches * length), np.nan)
    padded[:, : sequences.shape[1]] = sequences
    return padded.reshape(len(sequences), num_stretches, length)


def _may_be_lost(stretches: Float[np.ndarray, "... length"]) -> Bool[np.ndarray, "..."]:
    """Marks the stretches in which, at some order, at least half of the differences are tiny.

    This quick test clears ordinary data, so that the full test seldom runs.
    """
    limit = np.fmax.reduce(np.abs(stretches), -1, keepdims=True) / _LARGEST_RATIO
    counts = np.count_nonzero(~np.isnan(stretches), -1)
    is_suspect = np.zeros(stretches.shape[:-1], bool)
    differences = stretches
    for order in range(1, _HIGHEST_ORDER + 1):
        differences = np.diff(differences)
        is_small = np.abs(differences) <= limit * _median_size(order)
        if is_small.any():
            is_suspect |= 2 * is_small.sum(-1) >= np.maximum(counts - order, 1)
    return is_suspect


def _often_changes_sign(differences: np.ndarray) -> Bool[np.ndarray, "..."]:
    """Marks the stretches whose differences change sign over a third of the time, as noise does.

    The differences of a smooth curve rarely change sign, except for large ones at a kink. So large
    differences are ignored.
    """
    sizes = np.abs(differences)
    signs = np.where(sizes <= 4 * _median(sizes)[..., None], np.sign(differences), np.nan)
    products = signs[..., 1:] * signs[..., :-1]
    return 3 * (products < 0).sum(-1) > (~np.isnan(products)).sum(-1)


def _is_transient(noise: Float[np.ndarray, "sequences stretches"]) -> Bool[np.ndarray, "..."]:
    """Marks the stretches whose apparent noise is just one stage of a damped oscillation.

    True noise has a steady size. A damped oscillation passes through every size, so the size varies
    widely along the sequence, and no stretch is like either of its neighbours.
    """
    padded = np.pad(noise, [(0, 0), (1, 1)], constant_values=np.nan)
    previous_noise, next_noise = padded[:, :-2], padded[:, 2:]
    is_like_previous = (previous_noise < 2 * noise) & (noise < 2 * previous_noise)
    is_like_next = (next_noise < 2 * noise) & (noise < 2 * next_noise)
    has_wide_range = np.fmax.reduce(noise, 1) > 10 * np.fmin.reduce(noise, 1)
    return has_wide_range[:, None] & ~is_like_previous & ~is_like_next


def _median_size(order: int) -> float:
    """Returns the median absolute difference of this order, for standard normal white noise."""
    return 0.6745 * math.sqrt(math.comb(2 * order, order))


def _noise(differences: np.ndarray, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Estimates the sd of each stretch's noise from its differences of this order.

    Returns:
        The estimates, and the number of differences on which each is based.
    """
    return _median(np.abs(differences)) / _median_size(order), (~np.isnan(differences)).sum(-1)


def _median(values: np.ndarray) -> np.ndarray:
    """Returns the upper median along the last axis, ignoring NaN.

    `np.nanmedian` is far slower, and warns of rows that are all NaN.
    """
    middle = (~np.isnan(values)).sum(-1, keepdims=True) // 2
    return np.take_along_axis(np.sort(values), np.minimum(middle, values.shape[-1] - 1), -1)[..., 0]


def _first_lost(
    stretches: np.ndarray,
    noise: np.ndarray,
    counts: np.ndarray,
    is_suspect: np.ndarray | bool,
    ratio: float = _LARGEST_RATIO,
) -> LostNoise | None:
    """Returns the level and the noise of the first suspect stretch whose noise is too small.

    Args:
        stretches: The values, with each stretch along the last axis.
        noise: The estimated sd of each stretch's noise.
        counts: The number of differences on which each estimate is based.
        is_suspect: Which stretches to consider.
        ratio: The largest ratio of level to noise that is allowed.
    """
    level = _median(np.abs(stretches))
    # Among many short stretches, one is quiet by chance. The margin allows for that.
    margin = (10 * counts.size) ** (2 / (counts + 1))
    is_lost = is_suspect & (counts > 1) & (level > ratio * margin * noise)
    if not is_lost.any():
        return None
    noise = np.broadcast_to(noise, level.shape)
    return LostNoise(float(level[is_lost][0]), float(noise[is_lost][0]))
