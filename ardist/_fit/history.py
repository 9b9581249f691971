"""Records the losses of a fit, and keeps its best weights."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Self

from jaxtyping import Array
from tqdm.auto import tqdm

Weights = dict[str, Array]  # by name, such as `network.coef`


class History:
    """The loss after each epoch, the best unconstrained weights so far, and a progress bar.

    `validate` computes the validation loss of some weights, and is None without a validation set.
    As a context manager, a `History` closes its progress bar and turns Ctrl-C into a warning.
    """

    def __init__(self, bar: tqdm, validate: Callable[[Weights], float] | None) -> None:
        self.bar = bar
        self.validate = validate
        self.losses: dict[str, list[float]] = {"train": [], "validation": []}
        self.best: Weights | None = None
        self.best_loss = math.inf
        self.epochs_since_best = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool:
        self.bar.close()
        is_interrupted = isinstance(error, KeyboardInterrupt)
        if is_interrupted:
            self.warn(f"Training was interrupted after {len(self)} epochs")
        return is_interrupted

    def __len__(self) -> int:
        return len(self.losses["train"])

    def record(self, weights: Weights, train: float, validation: float | None = None) -> None:
        """Records one epoch. It computes the validation loss if the caller passes none."""
        if validation is None and self.validate is not None:
            validation = self.validate(weights)
        losses = {"train": train}
        if validation is not None:
            losses["validation"] = validation
        for name, loss in losses.items():
            self.losses[name].append(float(loss))
        self.bar.update()
        self.bar.set_postfix(losses, refresh=False)
        self.epochs_since_best += 1
        if math.isfinite(train):
            self.keep_if_best(weights, losses.get("validation", train))

    def keep_if_best(self, weights: Weights, loss: float) -> None:
        if loss < self.best_loss and math.isfinite(loss):
            self.best = weights
            self.best_loss = loss
            self.epochs_since_best = 0

    def warn(self, reason: str) -> None:
        """Warns that the fit ended early for this `reason`."""
        warnings.warn(f"{reason}. `fit` returns the best weights so far.", stacklevel=5)
