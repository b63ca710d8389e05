"""Rotary frequencies that do not depend on which rows share a micro-batch."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from strategies import hooks


def fix_frequencies(model: nn.Module, seq_len: int) -> None:
    """Dynamic and long rope scale by the largest position they see. Shows them the run's."""
    for module in model.modules():
        kinds = str(getattr(module, "rope_type", ""))
        if "dynamic" in kinds or "longrope" in kinds:
            _add_last_position(module, seq_len - 1)


def _add_last_position(module: nn.Module, last: int) -> None:
    embed = module.forward

    def forward(hidden: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        tables = embed(hidden, F.pad(position_ids, (0, 1), value=last), *args, **kwargs)
        return tables[:, :-1] if isinstance(tables, Tensor) else tuple(t[:, :-1] for t in tables)

    hooks.replace_forward(module, forward)
