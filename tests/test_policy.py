"""What the run decides when something happens, as pure functions."""

from dataclasses import replace

import pytest

from orchestrator.config.schema import ElasticConfig
from orchestrator.control import policy
from orchestrator.planner.choose import ClusterTooSmall
from tests.support.planning import MAIN, WORK, degrees, virtual


def test_in_mid_run_pins_are_preferences_unless_they_are_kept():
    pinned = replace(MAIN, dp=2, pp=2, tp=2)
    before = policy.replan(WORK, virtual(4, 4), pinned, ElasticConfig(), None).layout
    after = policy.noting_changes(
        policy.replan(WORK, virtual(4), pinned, ElasticConfig(), before), before
    )
    assert degrees(after) == (1, 2, 2)
    assert "dp from 2 to 1" in after.reason
    for elastic, previous in [(ElasticConfig(keep_pins=True), before), (ElasticConfig(), None)]:
        with pytest.raises(ClusterTooSmall):
            policy.replan(WORK, virtual(4), pinned, elastic, previous)


def test_only_deaths_are_retried_and_not_for_ever():
    elastic = ElasticConfig(max_restarts=2)
    assert [n for n in (1, 2, 3) if policy.should_restart("node_died", n, elastic)] == [1, 2]
    assert not policy.should_restart("error", 1, elastic)
