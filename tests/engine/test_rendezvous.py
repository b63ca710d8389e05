import socket
import threading
import time
from contextlib import suppress
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from orchestrator.engine import torch_internals
from orchestrator.engine.job import Halted
from orchestrator.engine.rendezvous import Meeting
from strategies import Layout
from strategies.grid import Grid
from tests.support.ranks import on_ranks
from tests.support.runs import layout


def _members(grid):
    own = torch.tensor([grid.rank], device=grid.device)
    return {axis: grid[axis].all_gather(own).tolist() for axis in ("tp", "replicate")}


def test_ranks_of_several_hosts_meet_at_a_port():
    try:
        listener = socket.create_server(("::1", 0), family=socket.AF_INET6)
    except OSError:
        pytest.skip("needs IPv6 loopback, for which torch asks no name server")
    with listener:
        ranks = on_ranks(layout(dp=2, tp=2), _members, listener=listener)
    assert ranks[1] == {"tp": [0, 1], "replicate": [1, 3]}


def _cut_free_and_meet_again(grid, folder):
    """Rank 1 never comes to the collective."""
    torch_internals.forget_groups()
    one, meeting = torch.ones(1, device=grid.device), Meeting()
    grid = meeting.join(grid.layout, grid.rank, grid.device, f"{folder}/first")
    grid["world"].all_reduce(one.clone()).item()
    if grid.rank == 0:
        threading.Timer(0.5, meeting.cut).start()
        with suppress(RuntimeError):  # gloo raises, and NCCL leaves garbage
            grid["world"].all_reduce(one.clone()).item()
        (folder / "free").touch()
    while not (folder / "free").exists():
        time.sleep(0.05)
    torch_internals.abort_nccl()  # under gloo, this only shows that its private calls are there
    meeting.leave()
    grid = Meeting().join(grid.layout, grid.rank, grid.device, f"{folder}/second")
    return grid["world"].all_reduce(one).item()


def test_a_rank_is_cut_free_of_a_silent_peer_and_forms_new_groups(tmp_path):
    assert on_ranks(layout(dp=2), _cut_free_and_meet_again, tmp_path, timeout=60) == [2, 2]


def _connect(grid, folder):
    """Returns the groups that reduced and the ranks that were sent to, as NCCL's path has them."""
    meeting = Meeting()
    meeting._store = dist.FileStore(f"{folder}/store")
    with (
        patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
        patch.object(dist, "send", wraps=dist.send) as send,
    ):
        meeting.connect(grid)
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
    meeting = Meeting(halted := threading.Event())
    meeting._store = dist.HashStore()
    threading.Timer(0.1, halted.set).start()
    with pytest.raises(Halted):  # a grid without groups would raise KeyError if it were used
        meeting.connect(Grid(layout(dp=2), 0, torch.device("cpu"), {}))
    assert meeting.wait_until_not_connecting(0)
