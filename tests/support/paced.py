"""The usual loss, with a rest. A run that a test waits beside then leaves the cores to others."""

import time
from itertools import count

import torch
import torch.nn.functional as F

CALLS = count(1)


def loss(logits, labels):
    time.sleep(0.06 * len(labels))
    return F.cross_entropy(logits.mT, labels, reduction="sum"), (labels != -100).sum()


def stalling(logits, labels):
    """At its second call, rank 1 waits for a message that never comes."""
    if next(CALLS) == 2 and torch.distributed.get_rank() == 1:
        torch.distributed.recv(torch.empty(1), src=0, tag=1)
    return loss(logits, labels)
