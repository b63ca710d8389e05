"""This module makes rotary frequencies independent of which rows share a micro-batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from strategies import hooks


def fix_frequencies(model: nn.Module, seq_len: int) -> None:
    """Makes dynamic RoPE and LongRoPE scale for `seq_len`, and not for each input's length."""
    for module in model.modules():
        rope_types = str(getattr(module, "rope_type", ""))
        if "dynamic" in rope_types or "longrope" in rope_types:
            _add_last_position(module, seq_len - 1)


def unscaled_length(config: Any) -> int | None:
    """Returns the length above which the model's frequencies change, or None if they never do."""
    text = config.get_text_config()
    parameters = getattr(text, "rope_parameters", None) or {}
    parts = [part for part in (parameters, *parameters.values()) if isinstance(part, dict)]
    lengths = [text.max_position_embeddings for p in parts if "dynamic" in p.get("rope_type", "")]
    lengths += [
        part["original_max_position_embeddings"]
        for part in parts
        if part.get("rope_type") == "longrope"
    ]
    return min(lengths, default=None)


@contextmanager
def unscaled_frequencies(model: nn.Module, max_length: int) -> Iterator[None]:
    """Suspends `fix_frequencies`, for rows that have fewer than `max_length` tokens.

    If that is at most `unscaled_length`, the rows get the frequencies that `generate` uses.
    """
    modules: list[Any] = [m for m in model.modules() if hasattr(m, "unscaled_below")]
    for module in modules:
        module.unscaled_below = max_length
    try:
        yield
    finally:
        for module in modules:
            module.unscaled_below = None


def _add_last_position(module: Any, last_position: int) -> None:
    """Appends `last_position` to the module's positions, and drops it again from the output."""
    embed, module.unscaled_below = module.forward, None

    def forward(hidden: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if module.unscaled_below:  # Only padding has a higher position.
            return embed(hidden, position_ids.clamp(max=module.unscaled_below - 2), *args, **kwargs)
        tables = embed(hidden, F.pad(position_ids, (0, 1), value=last_position), *args, **kwargs)
        return tables[:, :-1] if isinstance(tables, Tensor) else tuple(t[:, :-1] for t in tables)

    hooks.replace_forward(module, forward)
