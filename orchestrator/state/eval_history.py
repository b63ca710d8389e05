"""This module sums up a run's evaluations, which decide the best step and an early stop."""

from dataclasses import dataclass, replace
from math import inf, isfinite


@dataclass(frozen=True)
class EvalHistory:
    """This is a part of the saved state, so a recovered run decides as an undisturbed one does."""

    data: str = ""  # This is the fingerprint of the held-out tokens that gave these losses.
    first_loss: float | None = None  # This is the loss before training.
    last_loss: float | None = None  # A loss that is not finite is stored as None.
    best_step: int | None = None
    best_loss: float | None = None
    since_best: int = 0  # This counts the evaluations in a row without a lower loss.
    keeps_best: bool = False  # If true, the best step has a checkpoint, which is not deleted.

    def after(self, step: int, loss: float, *, may_be_best: bool = True) -> "EvalHistory":
        """Adds an evaluation. Of two equal losses, the earlier is the best. Step 0 never is."""
        finite = loss if isfinite(loss) else None
        if step == 0:
            return replace(self, first_loss=finite)
        lowest = inf if self.best_loss is None else self.best_loss
        if may_be_best and finite is not None and finite < lowest:
            return replace(self, last_loss=loss, best_step=step, best_loss=loss, since_best=0)
        return replace(self, last_loss=finite, since_best=self.since_best + 1)

    @property
    def kept_step(self) -> int | None:
        return self.best_step if self.keeps_best else None

    def is_out_of(self, patience: int | None) -> bool:
        return bool(patience and self.since_best >= patience)
