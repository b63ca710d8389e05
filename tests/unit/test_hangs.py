"""These tests cover a rank's record of progress, the judgement of hangs, and what a run does."""

import threading
from dataclasses import replace
from math import inf

import pytest

from orchestrator.cluster import hangs
from orchestrator.common import progress
from orchestrator.protocol.liveness import Heartbeat, Inspection
from tests.support.fake_cluster import FakeRun
from tests.support.planning import virtual

TIMEOUT_S = 30
STEP, CALLBACK = ("training", "step"), ("training", "step", "callback")
PROCESSES = [hangs.RankProcess(f"node{rank // 2}", f"Rank {rank}") for rank in range(6)]


def working(phases=STEP, **collectives):
    return Inspection(phases, collectives=collectives, place="f (a.py, line 1)", stacks="in f\n")


def waiting(phases=STEP, **collectives):
    return Inspection(phases, is_waiting=True, collectives=collectives, stacks="in wait\n")


def stuck(*inspections):
    return hangs.stuck_ranks(dict(enumerate(inspections)))


def describe(*inspections):
    return hangs.describe_hang(31, dict(enumerate(inspections)), PROCESSES[: len(inspections)])


@pytest.fixture
def clock(monkeypatch):
    times = [0.0]
    monkeypatch.setattr(progress, "monotonic", lambda: times[0])
    return times


def test_a_steps_length_leaves_out_its_save_and_forgets_the_first_step(clock):
    rank = progress.Progress()
    with rank.phase("first step"):
        clock[0] += 100
        rank.advance()
        clock[0] += 200
        assert rank.longest_step == 100, "a step that is stuck must not raise its own limit"
    with rank.phase("step"):
        assert rank.longest_step == 300
        clock[0] += 2
        with rank.phase("save"):
            clock[0] += 500
    with rank.phase("step"):
        assert rank.longest_step == 2
    with rank.phase("first step"):
        assert rank.longest_step == 0
    assert rank.phases == ()


def test_a_background_save_is_progress_only_while_the_rank_waits_for_it(clock):
    def advance_in_the_background():
        clock[0] += 1
        (thread := threading.Thread(target=rank.advance)).start()
        thread.join()
        return rank.advanced_at == clock[0]

    with (rank := progress.Progress()).phase("step"):
        assert not advance_in_the_background()
        with rank.phase("save"):
            assert advance_in_the_background()


@pytest.mark.parametrize(
    ("heartbeats", "limit"),
    [
        ([Heartbeat(STEP)] * 2, 30),
        ([Heartbeat(STEP), Heartbeat(STEP, longest_step=50)], 150),
        ([Heartbeat(("rendezvous",)), Heartbeat()], 60),
        ([Heartbeat(("training", "first step"))], 120),
        ([Heartbeat(("training", "first step"), longest_step=600)], 1800),
        ([Heartbeat(STEP), Heartbeat((*STEP, "save"))], 120),
        ([Heartbeat(STEP), Heartbeat((*STEP, "compile"))], 600),
        ([Heartbeat(CALLBACK), Heartbeat(STEP, is_waiting=True)], 30),
        ([Heartbeat(CALLBACK), Heartbeat(CALLBACK, is_waiting=True)], 1800),
        ([Heartbeat(CALLBACK)] * 2, inf),
        ([Heartbeat()] * 2, inf),
    ],
)
def test_the_time_limit(heartbeats, limit):
    assert hangs.time_limit(heartbeats, TIMEOUT_S) == limit


def test_every_phase_has_a_limit_and_a_name():
    assert hangs.TIMEOUTS.keys() == hangs.IN_PHASE.keys() == set(progress.Phase.__args__)


def test_the_ranks_may_wait_for_hours_while_one_makes_progress():
    load, waits = ("training", "load"), Heartbeat(("training", "load"), 9000, is_waiting=True)
    assert not hangs.seconds_hung([waits, Heartbeat(load, 119)], TIMEOUT_S)
    assert hangs.seconds_hung([waits, Heartbeat(load, 121)], TIMEOUT_S) == 121
    assert hangs.seconds_hung([waits, Heartbeat()], TIMEOUT_S), "a store shows no progress"


@pytest.mark.parametrize(("failures", "limit"), [(0, 30), (1, 30), (2, 60), (4, 240), (20, 240)])
def test_the_limit_doubles_when_failures_repeat_without_a_step(failures, limit):
    assert not hangs.seconds_hung([Heartbeat(STEP, limit - 1)], TIMEOUT_S, failures)
    assert hangs.seconds_hung([Heartbeat(STEP, limit + 1)], TIMEOUT_S, failures)


def test_the_rank_that_does_not_wait_is_stuck_even_if_it_has_posted_a_receive():
    assert stuck(waiting(pp=4), working(pp=6), waiting(pp=2)) == [1]


def test_of_two_suspects_the_one_that_is_behind_is_stuck():
    assert stuck(working(dp=8, tp=3), working(dp=7), waiting(tp=4)) == [1]
    assert stuck(working(dp=7), working(dp=7), waiting(dp=8)) == [0, 1]
    assert stuck(working(dp=8, pp=1), working(dp=7, pp=2), waiting()) == [0, 1]


def test_a_rank_without_a_phase_is_stuck_before_the_rendezvous_and_finished_after_it():
    late = describe(waiting(("rendezvous",)), Inspection())
    assert late.ranks == (1,) and "Rank 1 is stuck before the rendezvous." in late.detail
    assert stuck(working((*STEP, "save")), Inspection()) == [0]


def test_no_rank_is_blamed_behind_a_cut_link_even_if_one_is_a_collective_behind():
    failure = describe(waiting(dp=8, default=2), waiting(dp=7, default=2), waiting(dp=7, default=1))
    assert (failure.cause, failure.ranks, failure.nodes) == ("hang", (), frozenset())
    assert "All ranks wait for each other in a step" in failure.detail


def test_a_rank_in_a_collective_that_the_others_have_skipped_is_stuck():
    assert stuck(waiting(dp=8, default=0), waiting(dp=7, default=1)) == [1]


def test_no_rank_is_blamed_once_the_work_has_gone_on():
    failure = describe(working()._replace(stalled_seconds=0.1), working())
    assert failure.ranks == () and "went on" in failure.detail


def test_no_node_is_blamed_if_all_ranks_are_stuck():
    failure = describe(*[working(("training", "load"))] * 6)
    assert (failure.ranks, failure.nodes) == (tuple(range(6)), frozenset())
    assert "Rank 2 is stuck in the load, at f (a.py, line 1). So are 3 more." in failure.detail


def hang(run, *inspections):
    """Returns a fault that ends the fake cluster's generation as the health monitor would."""

    def fault():
        cluster, by_rank = run.cluster, dict(enumerate(inspections))
        processes = [hangs.RankProcess(w.node, f"Process {w.pid}") for w in cluster.ranks]
        failure = hangs.describe_hang(31, by_rank, processes)
        for rank in failure.ranks:
            cluster.workers.remove(cluster.ranks[rank])
        cluster.fail(replace(failure, stacks=hangs.format_stacks(failure, by_rank, processes)))

    return fault


def test_a_run_logs_the_stuck_rank_and_all_stacks_and_goes_on(tmp_path):
    run = FakeRun(tmp_path, virtual(1, 1), preset="ddp", steps=20)
    run.cluster.before_step(3, hang(run, waiting(), waiting()), hang(run, waiting(), working()))
    train, requests = run.cluster.train, []
    run.cluster.train = lambda request: (requests.append(request), train(request))
    state = run.run()
    assert [request.failures_in_a_row for request in requests] == [0, 1, 1, 0]
    assert state.is_complete and run.events("failure", "ranks") == [[], [1]]
    pids = [[worker["pid"] for worker in plan] for plan in run.events("plan", "workers")]
    assert pids[0] == pids[1] == [1, 2] and pids[-1] == [1, 3]
    first, second = run.events("failure", "stacks")
    text = (tmp_path / second).read_text()
    assert first != second and second.startswith("logs/") and second in run.display.text
    assert text.index("=== Process 2") < text.index("in f\n") < text.index("in wait\n")


def test_a_node_whose_rank_is_stuck_three_times_without_a_step_is_left_out(tmp_path):
    run = FakeRun(tmp_path, virtual(1, 1), {"elastic.min_gpus": 2}, preset="ddp")
    run.cluster.before_step(3, *[hang(run, waiting(), working())] * 3)
    run.cluster.after_seconds(100, lambda: run.cluster.add_node(virtual(1, 1, 1)[2]))
    assert run.run().is_complete and run.events("node_left_out", "node") == ["node1"]
