import socket
import threading
import time
from contextlib import suppress
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from orchestrator.engine.rendezvous import ProcessGroupManager
from orchestrator.protocol.errors import GenerationCancelled
from strategies import Layout, torch_internals
from strategies.grid import ParallelDims
from tests.support.ranks import on_ranks
from tests.support.runs import layout


def _members(grid):
    rank = torch.tensor([grid.rank], device=grid.device)
    return {axis: grid[axis].all_gather(rank).tolist() for axis in ("tp", "replicate")}


def test_ranks_of_several_hosts_rendezvous_at_a_port():
    try:
        listener = socket.create_server(("::1", 0), family=socket.AF_INET6)
    except OSError:
        pytest.skip("needs IPv6 loopback, for which torch asks no name server")
    with listener:
        ranks = on_ranks(layout(dp=2, tp=2), _members, listener=listener)
    assert ranks[1] == {"tp": [0, 1], "replicate": [1, 3]}


def _abort_and_form_again(grid, folder):
    """Aborts an all-reduce that rank 1 never joins, and then forms new groups."""
    torch_internals.forget_groups()
    one, process_groups = torch.ones(1, device=grid.device), ProcessGroupManager()
    grid = process_groups.init(grid.layout, grid.rank, grid.device, f"{folder}/first")
    grid["world"].all_reduce(one.clone()).item()
    if grid.rank == 0:
        threading.Timer(0.5, process_groups.abort).start()
        with suppress(RuntimeError):  # gloo raises, and NCCL returns garbage.
            grid["world"].all_reduce(one.clone()).item()
        (folder / "free").touch()
    while not (folder / "free").exists():
        time.sleep(0.05)
    torch_internals.abort_nccl()  # Under gloo, this only checks that its private calls exist.
    process_groups.destroy()
    grid = ProcessGroupManager().init(grid.layout, grid.rank, grid.device, f"{folder}/second")
    return grid["world"].all_reduce(one).item()


def test_a_rank_aborts_its_wait_for_a_silent_peer_and_forms_new_groups(tmp_path):
    assert on_ranks(layout(dp=2), _abort_and_form_again, tmp_path, timeout=60) == [2, 2]


def _connect(grid, folder):
    """Runs NCCL's set-up. Returns the groups that all-reduced, and the ranks that were sent to."""
    process_groups = ProcessGroupManager()
    process_groups._store = dist.FileStore(f"{folder}/store")
    with (
        patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
        patch.object(dist, "send", wraps=dist.send) as send,
    ):
        process_groups.connect(grid)
    groups = [dist.get_process_group_ranks(call.kwargs["group"]) for call in reduce.call_args_list]
    return sorted(groups), sorted(call.args[1] for call in send.call_args_list)


def test_connecting_uses_each_group_once_and_each_link_of_the_pipeline_both_ways(tmp_path):
    ring = Layout(pp=3, stages=(1,) * 6, pp_schedule="interleaved")
    (tmp_path / "ring").mkdir()
    ranks = on_ranks(ring, _connect, tmp_path / "ring", timeout=60)
    assert [peers for _, peers in ranks] == [[1, 2], [0, 2], [0, 1]]
    assert ranks[0][0] == [[0, 1, 2], [0, 2]], "the world, and the stages with a tied embedding"
    groups, peers = on_ranks(layout(cp=2, tp=2), _connect, tmp_path, timeout=60)[0]
    assert (groups, peers) == ([[0, 1], [0, 1, 2, 3], [0, 2]], [])


def test_no_rank_begins_to_connect_while_a_peer_is_missing():
    process_groups = ProcessGroupManager(cancelled := threading.Event())
    process_groups._store = dist.HashStore()
    threading.Timer(0.1, cancelled.set).start()
    # This grid has no groups, so using it would raise a KeyError.
    with pytest.raises(GenerationCancelled):
        process_groups.connect(ParallelDims(layout(dp=2), 0, torch.device("cpu"), {}))
    assert process_groups.wait_until_not_connecting(0)
