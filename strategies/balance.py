"""The balancing loss of a mixture of experts, taken for each sequence so that no layout changes it.

It is the loss that `transformers` gives for that sequence alone: the number of experts times the
sum, over experts, of the share of tokens sent to each and its mean probability. Both shares run
over all layers, so the stages pass a running tally along with the activation.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.output_capturing import OutputRecorder

from strategies import collectives
from strategies.grid import Grid


def coefficient(model: nn.Module) -> float | None:
    """None for a model without a balancing loss."""
    return getattr(model, "router_aux_loss_coef", getattr(model, "aux_loss_coef", None))


class _Router:
    """Keeps one router's logits. A compiled layer can set an attribute without recompiling, where
    it would be specialised on the length of a list."""

    def __init__(self, router: nn.Module, index: int) -> None:
        self.logits: Tensor | None = None
        self._index = index
        router.register_forward_hook(self._note)

    def _note(self, _module: nn.Module, _args: Any, output: Any) -> None:
        self.logits = output if isinstance(output, Tensor) else output[self._index]


class Tally:
    """Watches a model's routers. A tally is [rows, 2, experts]: choices, and probabilities."""

    def __init__(self, model: Any, routers: dict[nn.Module, int]) -> None:
        self.experts: int = model.num_experts
        self._top_k: int = model.num_experts_per_tok
        self._routers = [_Router(router, index) for router, index in routers.items()]

    @classmethod
    def of(cls, model: Any) -> "Tally | None":
        """Finds the routers where `transformers` would record their logits."""
        if coefficient(model) is None:
            return None
        declared = (getattr(m, "_can_record_outputs", None) or {} for m in model.modules())
        found: Any = next((d["router_logits"] for d in declared if "router_logits" in d), [])
        recorders = [
            OutputRecorder(entry, index=1) if isinstance(entry, type) else entry
            for entry in (found if isinstance(found, list) else [found])
        ]
        routers = {
            module: recorder.index
            for recorder in recorders
            for name, module in model.named_modules()
            if isinstance(module, recorder.target_class)
            if (recorder.layer_name or "") in f"{name}."
        }
        return cls(model, routers) if routers else None

    def clear(self) -> None:
        for router in self._routers:
            router.logits = None

    def finish(self, real: Tensor) -> Tensor:
        """The tally since `clear`, over the tokens that `real` marks."""
        seen = [router.logits for router in self._routers if router.logits is not None]
        self.clear()
        tally = torch.zeros(len(real), 2, self.experts, device=real.device)
        for logits in seen:
            odds = logits.view(*real.shape, self.experts).float().softmax(-1)
            chosen = torch.zeros_like(odds).scatter_(-1, odds.topk(self._top_k).indices, 1.0)
            tally = tally + (torch.stack([chosen, odds], 2) * real[..., None, None]).sum(1)
        return tally


def balancing_loss(tally: Tensor, grid: Grid) -> Tensor:
    """Summed over the rows. It is the same on all ranks that share those rows."""
    if grid.layout.cp > 1:
        tally = collectives.add_up(tally, grid["cp"])
    if grid.layout.sequence_parallel:
        tally = collectives.add_up(tally, grid["tp"])
    chosen, odds = tally.unbind(1)
    tokens = odds.detach().sum(1).clamp(min=1)  # over all layers; a row of padding has none
    return (tally.shape[2] * (chosen * odds).sum(1) / tokens**2).sum()
