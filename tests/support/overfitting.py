"""Data on which a tiny model first improves and then overfits, and a plain loop's verdict on it."""

from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from tests.support.reference import loss_on, single_process
from tests.support.runs import SETTINGS, random_rows, save_model, save_rows

# The rows use only a few of the tokens. The model learns which, and then memorises the rows.
_ROWS = random_rows((9, 24, 17, 13, 20, 7, 12, 4, 16), vocabulary=16)
ROWS, HELD_OUT = _ROWS[:4], {"a": _ROWS[4:6], "b": _ROWS[6:]}
LR, STEPS, EVERY, PATIENCE = 0.02, 40, 2, 2
REFERENCE_STEPS = 16


@dataclass
class Overfitting:
    model: Path
    settings: dict
    losses: dict  # This maps step 0 and each evaluated step to its held-out loss.
    best_step: int
    last_step: int  # `PATIENCE` ends the run here.

    @classmethod
    def create(cls, folder):
        model = save_model(folder / "model", num_hidden_layers=2)
        paths = [str(save_rows(folder / f"{name}.jsonl", rows)) for name, rows in HELD_OUT.items()]
        settings = SETTINGS | {
            "model.path": str(model),
            "data.path": str(save_rows(folder / "rows.jsonl", ROWS)),
            "data.eval_path": paths,
            "optim.lr": LR,
            "train.steps": STEPS,
            "train.global_batch": len(ROWS),
            "train.eval_every_steps": EVERY,
        }
        curve, _ = single_process(model, ROWS, rates=[LR] * REFERENCE_STEPS, held_out=_ROWS[4:])
        losses = {n: curve[n - 1]["eval_loss"] for n in range(EVERY, len(curve) + 1, EVERY)}
        best = min(losses, key=losses.get)
        assert EVERY < best <= len(curve) - (PATIENCE + 1) * EVERY, losses
        losses[0] = held_out_loss(model)
        return cls(model, settings, losses, best, best + PATIENCE * EVERY)

    @property
    def overrides(self):
        return [f"{key}={value}" for key, value in self.settings.items()]

    def by_source(self, model):
        """Returns the loss of the model in this folder on each held-out file."""
        sources = zip(self.settings["data.eval_path"], HELD_OUT.values(), strict=True)
        return {path: held_out_loss(model, rows) for path, rows in sources}


def held_out_loss(folder, rows=_ROWS[4:]):
    return loss_on(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), rows)
