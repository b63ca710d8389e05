"""This module holds a second objective and a second source of examples, both for pairs of rows."""

import numpy as np
import torch
import torch.nn.functional as F

from orchestrator.data.sequences import Example, Row
from orchestrator.objectives.base import SequenceObjective, Term
from tests.support.runs import random_rows
from tests.support.steps import plain_loop

PROMPT_TOKENS = 2
_IDS = [row["input_ids"] for row in random_rows([24, 5, 9, 17, 3, 22, 13, 13, 19, 4])]
PAIRS = list(zip(_IDS[::2], _IDS[1::2], [0.0, 0.5, -1.0, 2.0, 0.25], strict=True))
"""Each pair has the ids of a chosen row, the ids of a rejected row, and a margin."""


def draw_pairs(step, size, seed):
    """Every step takes all of `PAIRS`. The tokens of a row's prompt are not targets."""
    assert size == len(PAIRS)
    return [Example((_row(a), _row(b)), {"margin": margin}) for a, b, margin in PAIRS]


def _row(ids):
    labels = [*[-100] * (PROMPT_TOKENS - 1), *ids[PROMPT_TOKENS:], -100]
    return Row(*(np.array(part, np.int32) for part in (ids, range(len(ids)), labels)))


class PairwiseLoss(SequenceObjective):
    """The loss is not linear in the log-probabilities, so a row or a pair cannot be split."""

    def __init__(self):
        self.terms = {"loss": Term("examples"), "gap": Term("examples", weight=0)}

    def example_values(self, logprobs, example):
        chosen, rejected = logprobs
        gap = chosen.mean() - rejected.mean()
        return {"loss": -F.logsigmoid(2 * gap - example.columns["margin"]), "gap": gap}


def pairwise_reference(model):
    """Computes the same loss on an unmodified model, one row at a time, with none of the engine."""

    def mean_logprob(ids):
        logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
        return -F.cross_entropy(logits[PROMPT_TOKENS - 1 : -1], torch.tensor(ids[PROMPT_TOKENS:]))

    def metrics():
        gaps = torch.stack([mean_logprob(a) - mean_logprob(b) for a, b, _ in PAIRS])
        margins = torch.tensor([margin for _, _, margin in PAIRS])
        return {"loss": torch.log1p(torch.exp(margins - 2 * gaps)).mean(), "gap": gaps.mean()}

    return plain_loop(model, metrics)
