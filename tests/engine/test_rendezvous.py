import socket
import threading
import time
from contextlib import suppress

import pytest
import torch

from orchestrator.engine import torch_internals
from orchestrator.engine.rendezvous import Meeting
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
