"""Every use of the private parts of `torch.distributed`. The recovery tests fail when one moves."""

from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.tensor import debug


def abort_nccl() -> None:
    """Frees every thread and kernel that waits in a collective. What they leave is garbage."""
    if dist.is_initialized():
        # One group's abort can wait for a kernel of another, so all are begun at once.
        groups = list(distributed_c10d._world.pg_names)
        with ThreadPoolExecutor(len(groups)) as pool:
            list(pool.map(dist.ProcessGroup.abort, groups))
        distributed_c10d._abort_process_group()


def forget_groups() -> None:
    """So that new groups can be formed, and the old ones' threads and sockets go."""
    if dist.is_initialized():
        dist.destroy_process_group()
    # A failed start leaves the count at 1, and groups are named by it: the next start would hang.
    distributed_c10d._world.group_count = 0
    debug._clear_sharding_prop_cache()  # its keys hold meshes, and they hold groups
