"""The usual loss, with a rest. A run that a test waits beside then leaves the cores to others."""

import os
import time
from itertools import count
from pathlib import Path

import torch
import torch.nn.functional as F

from tests.support.cuda_errors import ERRORS

CALLS, COMPILING_CALLS = count(1), count(1)


def loss(logits, labels):
    time.sleep(0.06 * len(labels))
    return F.cross_entropy(logits.mT, labels, reduction="sum"), (labels != -100).sum()


def stalling(logits, labels):
    """At its second call, rank 1 waits for a message that never comes."""
    if next(CALLS) == 2 and torch.distributed.get_rank() == 1:
        torch.distributed.recv(torch.empty(1), src=0, tag=1)
    return loss(logits, labels)


def compiling(logits, labels):
    """At its second call, rank 1 spends 7 s in torch.compile."""
    if next(COMPILING_CALLS) == 2 and torch.distributed.get_rank() == 1:
        slow = torch.compile(lambda tensor: tensor + 0, backend=lambda g, _: time.sleep(7) or g)
        logits = slow(logits)
    return loss(logits, labels)


def faulty(logits, labels):
    """Raises an error of `ERRORS` while the folder $FAULTS has a file NAME.GPU.

    GPU is Ray's id of this worker's GPU. The file says when: "once", "always", or "alone", which
    is whenever the rank has no peers.
    """
    if folder := os.environ.get("FAULTS"):
        import ray

        for file in Path(folder).glob(f"*.{ray.get_gpu_ids()[0]}"):
            when = file.read_text()
            if when == "once":
                file.unlink()
            if when != "alone" or torch.distributed.get_world_size() == 1:
                raise ERRORS[file.stem]()
    return loss(logits, labels)
