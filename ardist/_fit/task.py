"""The checked arguments of `fit`, and the steps that `estimate` and `train` share."""

from __future__ import annotations

import sys
import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from .._util.compiling import quick_jit
from .._util.float64 import as_float64_tree
from .history import History, Weights
from .holdout import hold_out
from .losses import Dataset
from .unconstrained import WeightValue, bounded_by, constrained
from .windows import cut_into_windows

DEFAULT_BATCH_SIZE = 64
_mean_loss = quick_jit(Dataset.mean_loss)


class Outcome(NamedTuple):
    """The result of `estimate` or `train`."""

    weights: Weights  # The best weights, constrained. Those that never changed are left out.
    losses: dict[str, list[float]]

    @classmethod
    def of(cls, history: History, data: Dataset, free_start: Weights) -> Self:
        best = {} if history.best is None else changed_weights(data, history.best, free_start)
        return cls(best, history.losses)


def changed_weights(data: Dataset, free_weights: Weights, free_start: Weights) -> Weights:
    """Returns the constrained form of the `free_weights` that differ from `free_start`."""
    weights = constrained(data.d, free_weights)
    changed = [name for name in weights if not np.array_equal(free_weights[name], free_start[name])]
    # A weight also changes if its bound depends on a weight that has changed.
    return {name: weights[name] for name in [*changed, *bounded_by(data.d, changed, weights)]}


@dataclass(frozen=True, kw_only=True)
class Task:
    """The arguments of `fit`, once they have been read and checked."""

    key: PRNGKeyArray
    data: Dataset
    validation: Dataset | float  # the held-out data, or the share of `data` to hold out
    start: dict[str, WeightValue]  # the starting values of the weights to train
    window: int | None
    batch_size: int | None
    max_epochs: int | None
    progress: bool

    def in_float64(self) -> Self:
        """Returns the task with its data and weights in float64. Call it under `enable_x64`."""
        data = _in_float64(self.data)
        validation = self.validation
        if isinstance(validation, Dataset):
            validation = _in_float64(validation)
        return replace(self, data=data, validation=validation, start=as_float64_tree(self.start))

    def datasets(
        self, default_batch_size: float, shifts_windows: bool
    ) -> tuple[Dataset, Dataset | None]:
        """Returns the training set and any validation set, cut into mini-batches."""
        batch_size = self.batch_size or default_batch_size
        training, held_out = self._split(batch_size)
        training = in_batches(training, batch_size, self.window, shifts_windows)
        if held_out is not None:
            held_out = in_batches(held_out, batch_size, self.window)
        return training, held_out

    def _split(self, batch_size: float) -> tuple[Dataset, Dataset | None]:
        if isinstance(self.validation, Dataset):
            return self.data, self.validation
        if not self.validation:
            return self.data, None
        split = hold_out(self.data, self.validation, batch_size)
        if split is None:
            warnings.warn(
                f"`data` of shape {self.data.values.shape} is too small to hold any out, so there "
                "is no early stopping to prevent overfitting. Pass `validation=0` to accept that.",
                stacklevel=5,
            )
            return self.data, None
        training, held_out, description = split
        if self.progress:
            print(
                f"fit holds out {description} for early stopping. Pass `validation=0` to train on "
                "all the data.",
                file=sys.stderr,
            )
        return training, held_out

    def new_history(self, held_out: Dataset | None) -> History:
        bar = tqdm(total=self.max_epochs, disable=not self.progress, desc="fit", unit="epoch")
        if held_out is None:
            return History(bar, None)
        return History(
            bar, lambda free_weights: float(_mean_loss(held_out, free_weights, self.key))
        )


def _in_float64(data: Dataset) -> Dataset:
    data = as_float64_tree(data)
    return replace(data, d=data.d.replace(), values=jnp.asarray(data.values))


def in_batches(
    data: Dataset, batch_size: float, window: int | None = None, shifts_windows: bool = False
) -> Dataset:
    """Cuts `data` into any windows, and into mini-batches.

    A `batch_size` of infinity makes one batch of all the rows.
    """
    if window is not None:
        data = cut_into_windows(data, window, shifts_windows)
    return replace(data, batch_size=int(min(batch_size, data.num_rows)))
