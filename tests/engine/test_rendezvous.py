import socket

import pytest
import torch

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
