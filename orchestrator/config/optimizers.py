"""This module describes each optimizer without importing torch, so that the planner can read it."""

from dataclasses import dataclass

from orchestrator.config.schema import Config

FP32_BYTES = 4


@dataclass(frozen=True)
class OptimizerSpec:
    class_path: str  # This names a subclass of `orchestrator.optim.base.Optimizer` as MODULE:CLASS.
    slots: tuple[str, ...]
    """A slot is an fp32 state tensor that has its parameter's shape and starts as zeros. It is
    saved under the name `SLOT.PARAMETER`, so its name may not be `model` or contain a dot."""

    @property
    def slot_bytes(self) -> int:
        """Returns the bytes that all slots take for each element of a parameter."""
        return FP32_BYTES * len(self.slots)

    @property
    def traffic_bytes(self) -> int:
        """Returns the bytes that the gradient norm and the update read and write per element."""
        # The gradient is read twice. The master weight and the slots are read and written.
        return 2 * FP32_BYTES + 2 * (FP32_BYTES + self.slot_bytes)


ADAMW = OptimizerSpec("orchestrator.optim.adamw:AdamW", slots=("exp_avg", "exp_avg_sq"))


def optimizer_for(config: Config) -> OptimizerSpec:
    """Returns the optimizer for a run and for its plans. Every config gets AdamW."""
    return ADAMW
