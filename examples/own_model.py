"""A model and a loss of your own. From the repository's folder:

python -m orchestrator model.factory=examples.own_model:make train.loss=examples.own_model:loss \
    data.path=README.md data.seq_len=64 +strategy=zero2 cluster.nodes=1 cluster.gpus_per_node=2
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    """A gated convolution that looks only at earlier tokens."""

    def __init__(self, width: int, reach: int = 4) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Conv1d(width, 2 * width, reach, padding=reach - 1)
        self.out = nn.Linear(width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        mixed = self.mix(self.norm(hidden).mT).mT[:, : hidden.shape[1]]
        return hidden + self.out(F.glu(mixed))


class Model(nn.Module):
    def __init__(self, vocabulary: int, width: int, depth: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))  # ZeRO-3 gathers by these
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.words(ids)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def make() -> nn.Module:
    return Model(vocabulary=259, width=64, depth=3)  # with no model.tokenizer, it reads bytes


def loss(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Cross-entropy in which a space counts a quarter. A label of -100 is no target."""
    weights = torch.where(labels == ord(" "), 0.25, 1.0) * (labels != -100)
    return (F.cross_entropy(logits.mT, labels, reduction="none") * weights).sum(), weights.sum()
