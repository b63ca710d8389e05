"""The usual loss, with a rest. A run that a test waits beside then leaves the cores to others."""

import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F


def stall_order(pid):
    """Make this file, and that rank waits for a message that never comes."""
    return Path(tempfile.gettempdir(), f"stall-{pid}")


def loss(logits, labels):
    with suppress(FileNotFoundError):
        stall_order(os.getpid()).unlink()
        dist.recv(torch.empty(1), tag=1)
    time.sleep(0.1 * len(labels))
    return F.cross_entropy(logits.mT, labels, reduction="sum"), (labels != -100).sum()
