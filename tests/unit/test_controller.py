"""The real controller leads whole runs on a fake cluster, with a fake clock."""

import re
import signal
from dataclasses import replace
from functools import cache, partial
from itertools import count

import pytest

from orchestrator import RunFailed, UserError
from orchestrator.controller import loop, replan
from orchestrator.controller.checkpoints import CheckpointManager
from orchestrator.controller.decide import decide
from orchestrator.controller.failure_policy import QUARANTINE_SECONDS
from orchestrator.controller.state import ControllerState
from orchestrator.controller.stop import StopSignal
from orchestrator.protocol.reports import KernelsDropped, StragglerDetected
from orchestrator.protocol.worker import Failure
from orchestrator.state.manifest import METADATA, CorruptCheckpoint
from tests.support.fake_cluster import FakeRun
from tests.support.planning import llama, real, virtual, work

OOM = Failure("out_of_memory", "Rank 0 ran out of memory.")
LIBRARY_OOM = replace(OOM, in_library=True)
EIGHT_B = work(llama(32, (32, 8)), 64, 4096)
CACHED_REPLAN = cache(replan.replan)


@pytest.fixture
def new_run(tmp_path, monkeypatch):
    """Every decision of these runs is made a second time, from the state's JSON, and compared."""

    def checked_decide(state, event, now):
        rebuilt = ControllerState.from_json(state.to_json())
        result = decide(state, event, now)
        assert state == rebuilt, "the JSON has lost something, or decide has changed its argument"
        assert decide(rebuilt, event, now) == result
        return result

    monkeypatch.setattr(loop, "decide", checked_decide)
    return partial(FakeRun, tmp_path)


@pytest.fixture(autouse=True)
def shortcuts(monkeypatch):
    """All runs share their plans, and damage counts as confirmed, as the real check needs torch."""
    monkeypatch.setattr(replan, "replan", CACHED_REPLAN)
    monkeypatch.setattr(CheckpointManager, "is_damaged", lambda *_: True)


def together(*functions):
    return lambda: [function() for function in functions]


def setter(target, name, value):
    return partial(setattr, target, name, value)


def damage(run):
    (latest := run.spec.checkpoint_dir.list_complete()[-1]).joinpath(METADATA).write_text("")
    return CorruptCheckpoint(latest, "it was cut short")


def test_a_run_shrinks_and_grows_without_losing_a_step(new_run):
    *nodes, late = virtual(4, 4, 2)
    run = new_run(nodes, preset="dp_pp_tp_zero1", steps=20)
    run.cluster.before_step(3, partial(run.cluster.kill_node, "node0"))
    run.cluster.before_step(6, partial(run.cluster.add_node, late))
    assert run.run().generation == 3
    assert [len(plan) for plan in run.plans] == [8, 4, 6]
    assert run.cluster.executed == list(range(1, 21)) and run.saved_steps == [20]
    assert run.events("failure", "cause") == ["node_died"]
    assert run.events("restore", "source") == ["memory", "memory"]
    assert run.events("restore", "step")[1] > 6, "it trains while the new workers warm up"
    assert "Changed: " in run.events("plan", "reason")[1]
    assert [save and save.step for save in run.cluster.last_saves] == [None, 0, 0]


def test_a_recovery_uses_the_warm_workers_and_waits_for_no_new_one(new_run):
    run = new_run(virtual(2), preset="ddp")
    run.cluster.before_step(3, partial(run.cluster.kill_worker, 1))
    run.run()
    assert [len(plan) for plan in run.plans] == [2, 1, 2]
    assert "Continuing from step 2 in memory, after 1.0 s." in run.display.text


def test_a_draining_node_is_left_without_a_failure_and_then_released(new_run):
    run = new_run(virtual(1, 1, 1), preset="zero1")
    run.cluster.before_step(3, partial(run.cluster.draining.add, "node0"))
    run.run()
    assert run.plans == [["node0", "node1", "node2"], ["node1", "node2"]]
    assert run.cluster.released == [set(), {"node0"}]
    assert run.cluster.executed == list(range(1, 11)) and not run.events("failure", "cause")


def test_below_min_gpus_it_saves_waits_and_resumes_from_the_checkpoint_if_memory_is_lost(new_run):
    *nodes, late = virtual(1, 1, 1)
    cluster = (run := new_run(nodes, {"elastic.min_gpus": 2})).cluster
    cluster.before_step(4, partial(cluster.freeze_node, "node0"))
    cluster.after_seconds(20, together(cluster.lose_snapshots, partial(cluster.add_node, late)))
    run.run()
    assert run.display.text.count("elastic.min_gpus is 2") == 1
    assert run.plans[1] == ["node1", "node2"] and cluster.gpu_requests == [2]
    assert (run.events("restore", "source"), run.events("restore", "step")) == (["checkpoint"], [3])
    assert run.events("failure", "cause") == ["hang"] and run.saved_steps == [3, 10]
    first, second = ({w["pid"] for w in plan} for plan in run.events("plan", "workers"))
    assert not first & second, "a waiting run gives its GPUs back"


@pytest.mark.parametrize(("timeout_s", "requests"), [(20, [2]), (40, [2, 10])])
def test_a_waiting_run_asks_for_gpus_beside_busy_ones_and_times_out(new_run, timeout_s, requests):
    run = new_run([], {"elastic.min_gpus": 2, "elastic.wait_timeout_s": timeout_s})
    run.cluster.busy_gpus, started_at = 8, run.clock.now()
    with pytest.raises(UserError, match=rf"min_gpus is 2.*wait_timeout_s={timeout_s}\."):
        run.run()
    assert run.cluster.gpu_requests == requests
    assert run.clock.now() - started_at == pytest.approx(timeout_s, abs=0.5)


def test_a_tp_degree_above_the_largest_node_fails_at_once(new_run):
    run = new_run(virtual(2, 2), {"strategy.tp": 4})
    with pytest.raises(UserError, match="tp"):
        run.run()
    assert run.clock.now() == run.controller.state.saved_at


def test_a_silent_node_is_used_again_when_it_answers_unless_it_never_makes_a_step(new_run):
    cluster = (run := new_run(virtual(1), {"elastic.wait_timeout_s": 30})).cluster
    freeze = partial(cluster.freeze_node, "node0")
    freeze_briefly = together(freeze, partial(cluster.after_seconds, 5, cluster.silent.clear))
    cluster.before_step(2, freeze_briefly)
    cluster.before_step(4, *[freeze_briefly] * 3)
    with pytest.raises(RunFailed, match="wait_timeout_s=30"):
        run.run()
    assert len(run.plans) == 4 and run.saved_steps == [1, 3]


@pytest.mark.parametrize(("cause", "attempts"), [("node_died", 4), ("error", 1)])
def test_only_lost_hardware_is_retried_and_not_for_ever(new_run, cause, attempts):
    """The first generation makes progress, so its failure is not one of the three in a row."""
    run = new_run(virtual(1), {"elastic.max_restarts": 2})
    run.cluster.before_step(3, *[partial(run.cluster.fail, Failure(cause, "It is lost."))] * 9)
    with pytest.raises(RunFailed, match="It is lost"):
        run.run()
    assert len(run.plans) == attempts
    assert run.saved_steps == [2] and "Step 2 is saved." in run.display.text


def test_a_step_between_failures_resets_their_count(new_run):
    run = new_run(virtual(1), {"elastic.max_restarts": 2})
    for step in (2, 3, 4):
        run.cluster.before_step(step, *[partial(run.cluster.kill_worker, 0)] * 2)
    assert run.run().is_complete and not run.events("node_left_out", "node")


@pytest.mark.parametrize(("nodes", "next_node"), [((1, 1), "node1"), ((1,), "node0")])
def test_a_node_that_fails_three_times_is_left_out_unless_it_is_the_last(new_run, nodes, next_node):
    run = new_run(virtual(*nodes), {"elastic.max_gpus": 1})
    run.cluster.before_step(3, *[partial(run.cluster.kill_worker, 0)] * 3)
    health = run.run().health
    assert run.plans == [["node0"]] * 3 + [[next_node]]
    assert run.events("node_left_out", "node") == ["node0"]
    assert health.usable(virtual(*nodes), run.clock.now() + QUARANTINE_SECONDS) == virtual(*nodes)


@pytest.mark.parametrize("cause", ["worker_died", "bad_request", "rejected"])
def test_a_new_node_that_cannot_start_workers_does_not_disturb_the_run(new_run, cause):
    good, bad = virtual(1, 1)
    cluster = (run := new_run([good], {"elastic.max_restarts": 0}, steps=15)).cluster
    cluster.start_failures[bad.id] = cause
    reject = partial(cluster.rejected.update, {bad.id: "It does not see the run's folder."})
    cluster.before_step(2, reject if cause == "rejected" else partial(cluster.add_node, bad))
    assert run.run().is_complete and run.plans == [["node0"]]
    assert len(run.events("failure", "cause")) == (3 if cause == "worker_died" else 1)


@pytest.mark.parametrize(
    ("cause", "error", "message"),
    [("bad_request", UserError, r"start\.$"), ("worker_died", RunFailed, "failure 4 in a row")],
)
def test_a_run_whose_first_workers_cannot_start_fails(new_run, cause, error, message):
    run = new_run(virtual(2))
    run.cluster.start_failures["node0"] = cause
    with pytest.raises(error, match=message):
        run.run()


def test_a_dead_node_that_is_still_listed_costs_one_restart(new_run):
    dead, later = virtual(1, 1)
    cluster = (run := new_run([dead], {"elastic.max_restarts": 1})).cluster
    cluster.start_failures[dead.id] = "node_died"
    cluster.after_seconds(20, partial(cluster.add_node, later))
    run.run()
    assert [workers[0]["node"] for workers in run.events("plan", "workers")] == [later.id]


def test_a_run_saves_before_it_fails_when_several_nodes_cannot_start_workers(new_run):
    cluster = (run := new_run(virtual(1, 1), {"elastic.max_restarts": 1}, preset="ddp")).cluster
    causes = dict.fromkeys(cluster.nodes, "worker_died")
    break_nodes = together(partial(cluster.start_failures.update, causes), cluster.kill_workers)
    cluster.before_step(3, together(partial(cluster.kill_worker, 0), break_nodes))
    with pytest.raises(RunFailed, match="in a row"):
        run.run()
    assert run.saved_steps == [2] and "could not be saved" not in run.display.text


def test_a_gpu_with_two_errors_is_left_out_and_its_node_is_not(new_run):
    run = new_run(virtual(2), {"elastic.max_gpus": 1})
    for step in (2, 4):
        run.cluster.before_step(step, partial(run.cluster.break_gpu, 0))
    run.run()
    assert run.events("gpu_left_out", "gpu") == ["0"] and run.cluster.ranks[0].gpu == "1"
    assert not run.events("node_left_out", "node")


@pytest.mark.parametrize("has_step_between", [False, True])
def test_an_assert_is_a_bug_only_on_a_second_gpu_with_no_step_between(new_run, has_step_between):
    run = new_run(virtual(2), preset="ddp")
    fault = partial(run.cluster.break_gpu, 0, "in forward")  # The survivor becomes rank 0.
    if has_step_between:
        run.cluster.before_step(3, fault)
        run.cluster.before_step(4, fault)
        assert run.run().is_complete
    else:
        run.cluster.before_step(3, fault, fault)
        with pytest.raises(RunFailed, match=r"(?s)on another GPU too.*in forward"):
            run.run()
    assert run.events("failure", "cause") == [
        "hardware",
        "hardware" if has_step_between else "error",
    ]


def test_an_assert_that_recurs_on_the_only_gpu_fails_the_run_and_does_not_wait(new_run):
    run = new_run(virtual(1))
    run.cluster.before_step(3, *[partial(run.cluster.break_gpu, 0, "in forward")] * 2)
    with pytest.raises(RunFailed, match=r"(?s)A GPU failed.*too few other GPUs.*in forward"):
        run.run()
    assert run.cluster.gpu_requests == [1, 2], "the autoscaler is asked to replace the GPU"
    assert run.clock.now() - run.controller.state.waiting_since <= 6


@pytest.mark.parametrize(("failure", "same_plans"), [(OOM, 1), (LIBRARY_OOM, 2)])
def test_running_out_of_memory_lowers_the_next_plans_estimate(new_run, failure, same_plans):
    """A library gets a second try under the same layout."""
    run = new_run(real("h200", 1), preset="zero1", work=EIGHT_B, steps=4)
    run.cluster.before_step(3, *[partial(run.cluster.fail, failure)] * same_plans)
    run.run()
    *before, after = run.events("plan", "memory_gib")
    assert before == [before[0]] * same_plans and after <= 0.85 * before[0]
    assert len({plan[0]["pid"] for plan in run.events("plan", "workers")}) == 1
    assert run.cluster.executed == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("failure", "message"), [(OOM, "no layout needs much less"), (LIBRARY_OOM, "4 in a row")]
)
def test_a_run_that_keeps_running_out_of_memory_saves_and_fails(new_run, failure, message):
    fixed = {"micro_batch": 1, "recompute": "full", "offload": "none", "zero": 0}
    settings = {f"strategy.{key}": value for key, value in fixed.items()}
    run = new_run(virtual(1), settings | {"elastic.keep_pins": True})
    run.cluster.before_step(3, *[partial(run.cluster.fail, failure)] * 9)
    with pytest.raises(RunFailed, match=message):
        run.run()
    assert run.saved_steps == [2]


def test_a_damaged_checkpoint_is_quarantined_and_its_steps_are_redone(new_run):
    cluster = (run := new_run(virtual(1), {"checkpoint.every_steps": 2}, steps=6)).cluster
    lose_all = together(partial(cluster.kill_worker, 0), cluster.lose_snapshots)
    cluster.before_step(6, together(lose_all, partial(damage, run)))
    run.run()
    assert (
        cluster.executed == [1, 2, 3, 4, 5, 3, 4, 5, 6] and len(run.events("damaged", "path")) == 1
    )
    assert run.events("checkpoint", "step") == [2, 4, 4, 6]
    assert run.events("failure", "cause") == ["worker_died"]
    assert "from step 2 of the checkpoint, after 4.0 s, with 3 steps" in run.display.text


def test_damage_that_the_export_finds_is_redone_once(new_run):
    run = new_run(virtual(1), {"checkpoint.every_steps": 2}, steps=4)
    run.run()
    run.controller.fall_back(damage(run))
    assert run.run().is_complete and run.cluster.executed == [1, 2, 3, 4, 3, 4]
    with pytest.raises(RunFailed, match="Check the disk"):
        run.controller.fall_back(damage(run))


def test_a_checkpoint_is_read_only_if_it_is_far_ahead_of_the_snapshot(new_run):
    cluster = (run := new_run(virtual(1), {"checkpoint.every_steps": 52}, steps=56)).cluster
    for step, snapshot_step in [(54, 3), (55, 2)]:
        lag = setter(cluster, "snapshot_step", snapshot_step)
        cluster.before_step(step, together(partial(cluster.kill_worker, 0), lag))
    run.run()
    assert run.events("restore", "step") == [3, 52]
    assert run.events("checkpoint", "step") == [52, 56], "a redone step is not committed again"


def test_a_last_step_whose_report_was_lost_is_logged_and_saved_from_memory(new_run):
    cluster = (run := new_run(virtual(1), steps=3)).cluster

    def finish_and_die():
        cluster.snapshot_step, cluster.recent = 3, [cluster.metrics(2), cluster.metrics(3)]
        cluster.kill_worker(0)

    cluster.before_step(3, finish_and_die)
    assert run.run().is_complete and len(run.plans) == 1
    assert [line["step"] for line in run.folder.lines("metrics.jsonl")] == [1, 2, 3]


def test_a_full_disk_is_reported_once_and_the_save_is_retried(new_run):
    cluster = (run := new_run(virtual(1), {"checkpoint.every_steps": 2}, steps=4)).cluster
    cluster.is_disk_full, write = True, cluster.save_snapshot

    def save_snapshot(*args):
        cluster.is_disk_full = run.clock.now() < 1030
        return write(*args)

    cluster.save_snapshot = save_snapshot
    run.run()
    full, free = run.events("store", "detail")
    assert "Step 2 cannot be saved" in full and "step 4 is saved" in free
    assert [path.name for path in run.spec.checkpoint_dir.folder.iterdir()] == ["step-00000004"]


@pytest.mark.parametrize("steps", [3, 100])
def test_a_disk_that_stays_full_fails_the_run(new_run, steps):
    run = new_run(
        virtual(1), {"checkpoint.every_steps": 2, "elastic.wait_timeout_s": 9}, steps=steps
    )
    run.cluster.is_disk_full = True
    with pytest.raises(RunFailed, match=r"cannot be saved.*No space left.*wait_timeout_s=9"):
        run.run()
    assert len(run.cluster.executed) == min(steps, 12)


@pytest.mark.parametrize(("fault", "value"), [("bad_steps", 1), ("unreadable_saves", 1)])
def test_a_suspect_or_unreadable_snapshot_is_not_saved(new_run, fault, value):
    run = new_run(virtual(1))
    setattr(run.cluster, fault, value)
    run.cluster.before_step(3, partial(run.cluster.fail, Failure("error", "It diverged.")))
    with pytest.raises(RunFailed, match="It diverged"):
        run.run()
    assert not list(run.spec.checkpoint_dir.folder.glob("*"))


@pytest.mark.parametrize("is_disk_full", [False, True])
def test_an_exception_in_the_driver_saves_the_state_and_is_not_replaced(new_run, is_disk_full):
    run = new_run(virtual(1), {"elastic.wait_timeout_s": 0})
    run.cluster.is_disk_full = is_disk_full
    run.cluster.before_step(3, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.run()
    assert run.saved_steps == ([] if is_disk_full else [2])
    assert ("could not be saved" in run.display.text) == is_disk_full


@pytest.mark.parametrize("method", ["stop_generation", "collect_snapshot"])
def test_an_exception_in_a_second_recovery_saves_the_snapshot_of_the_first(new_run, method):
    cluster = (run := new_run(virtual(1))).cluster
    hang = partial(cluster.fail, Failure("hang", "It hangs."))
    hang_and_raise = together(hang, setter(cluster, method, lambda *_: 1 / 0))
    cluster.before_step(3, together(hang, setter(cluster, "_restore", hang_and_raise)))
    with pytest.raises(ZeroDivisionError):
        run.run()
    assert len(run.plans) == 2 and run.saved_steps == [2]


@pytest.mark.parametrize(
    ("number", "seconds_until_kill", "saved", "message"),
    [
        (signal.SIGINT, None, 4, "Saving and stopping. Ctrl-C again"),
        (signal.SIGTERM, 30, 4, "Saving and stopping.\n"),
        (signal.SIGTERM, 2, 3, "Saving the last finished step"),
    ],
)
def test_a_signal_saves_and_stops(new_run, monkeypatch, number, seconds_until_kill, saved, message):
    monkeypatch.setattr(StopSignal, "seconds_until_kill", seconds_until_kill)
    run = new_run(virtual(1))
    run.cluster.before_step(3, setter(run.stop, "signal", number))
    assert not run.run().is_complete
    assert run.saved_steps == [saved] and run.display.text.count(message) == 1


@pytest.mark.parametrize(("gpus", "saved"), [((1,), [1]), ((), [])])
def test_a_run_that_is_out_of_time_makes_one_step_but_does_not_wait(new_run, gpus, saved):
    run = new_run(virtual(*gpus))
    run.stop = StopSignal(max_minutes=1e-12)
    run.new_controller()
    assert run.run().stop_requested and run.saved_steps == saved


def test_a_dropped_kernel_stays_out_of_later_plans_and_a_straggler_is_named(new_run):
    compiled = replace(EIGHT_B, may_compile=True)
    cluster = (run := new_run(real("h200", 1), preset="zero1", work=compiled, steps=4)).cluster
    reports = [KernelsDropped({"compiled layers": "it failed"}), StragglerDetected(1, 2.0)]
    cluster.before_step(2, lambda: cluster.reports.extend(reports))
    cluster.before_step(3, partial(cluster.fail, Failure("hang", "It hangs.")))
    run.run()
    assert [kernels["compiled"] for kernels in run.events("plan", "kernels")] == [True, False]
    assert "Rank 1 (process 2 " in run.events("straggler", "detail")[0]


class DriverKilled(BaseException):
    pass


def eventful_run(path):
    """A GPU fails twice, a node freezes, the run saves and waits, and a checkpoint is damaged."""
    *nodes, late = virtual(2, 1, 2)
    settings = {"elastic.min_gpus": 2, "checkpoint.every_steps": 3}
    cluster = (run := FakeRun(path, nodes, settings, preset="ddp", steps=22)).cluster

    def break_first_gpu():
        places = [(worker.node, worker.gpu) for worker in cluster.ranks]
        cluster.break_gpu(places.index(("node0", "0")))

    def lose_all_and_grow():
        cluster.lose_snapshots()
        damage(run)
        cluster.add_node(late)

    cluster.before_step(2, break_first_gpu)
    cluster.before_step(11, break_first_gpu)
    freeze = partial(cluster.freeze_node, "node1")
    cluster.before_step(15, together(freeze, partial(cluster.after_seconds, 4, lose_all_and_grow)))
    return run


def kill_the_driver_between_generations(run, kills):
    """Raises from the cluster's methods, before they have any effect, whenever `kills` says so."""

    def guarded(method, *args):
        if not run.controller.state.is_generation_running and next(kills):
            raise DriverKilled
        return method(*args)

    for name in [
        "stop_generation",
        "collect_snapshot",
        "save_snapshot",
        "select_workers",
        "kill_workers",
    ]:
        method = getattr(run.cluster, name)
        setattr(run.cluster, name, partial(guarded, method))


def outcome(run):
    unequal = "time", "since", "path"
    events = [
        {key: value for key, value in event.items() if key not in unequal}
        for event in run.folder.lines("events.jsonl")
    ]
    logs = re.sub(r"(damaged-step-\d+)-\w+", r"\1", str(events).replace(str(run.folder.path), ""))
    state, cluster = run.controller.state, run.cluster
    counts = state.generation, state.health.gpu_faults, state.health.lost_nodes, state.damaged_steps
    return logs, run.plans, counts, cluster.executed, cluster.quarantined, run.saved_steps


def test_a_controller_rebuilt_from_json_in_mid_recovery_decides_as_the_undisturbed_one(tmp_path):
    (expected := eventful_run(tmp_path / "undisturbed")).run()
    assert expected.events("failure", "cause") == ["hardware", "hardware", "hang"]
    assert expected.events("gpu_left_out", "gpu") and expected.events("damaged", "path")
    assert expected.events("checkpoint", "step")[4:7] == [14, 15, 18]

    phases = []
    for kill_at in count():
        run = eventful_run(tmp_path / str(kill_at))
        kill_the_driver_between_generations(run, map(kill_at.__eq__, count()))
        try:
            run.run()
            break  # The run has ended before this kill, so every earlier one has been tried.
        except DriverKilled:
            saved = run.controller.state.to_json()
        run.new_controller(state := ControllerState.from_json(saved))
        phases.append((state.phase, bool(state.pending_failure)))
        run.run()
        assert outcome(run) == outcome(expected), saved
    assert {phase for phase, _ in phases} == {"stopping", "recovering", "saving", "planning"}
    assert ("recovering", True) in phases


DAMAGED_TOKENS = Failure("damaged_tokens", "The file is missing.", file="tokens/a/tokens")


def test_damaged_tokens_are_repaired_after_a_save_and_use_up_no_restart(new_run):
    run, saved_at_repair = new_run(virtual(2), {"elastic.max_restarts": 0}), []

    def repair(spec, check_stop):
        check_stop()
        saved_at_repair.append(run.saved_steps[-1])
        return replace(spec, tokens=spec.tokens / "new")

    run.new_controller(repair_tokens=repair)
    for step in (3, 4, 6, 8):
        run.cluster.before_step(step, partial(run.cluster.fail, DAMAGED_TOKENS))
    assert run.run().is_complete and run.cluster.executed == list(range(1, 11))
    assert saved_at_repair == [2, 3, 5, 7]
    assert run.cluster.synced[0] == run.spec.tokens / "new" and len(run.cluster.synced) == 4
    assert run.events("damaged", "path") == [DAMAGED_TOKENS.file] * 4
    assert run.events("failure", "cause") == []


def test_tokens_that_stay_unreadable_end_the_run_saved(new_run):
    run = new_run(virtual(2))
    run.cluster.before_step(4, *[partial(run.cluster.fail, DAMAGED_TOKENS)] * 9)
    with pytest.raises(RunFailed, match=r"is missing\. The cache was repaired 3 times.* the disk"):
        run.run()
    assert run.saved_steps == [3]


def test_tokens_that_cannot_be_built_again_end_the_run_saved(new_run):
    def refuse(*_):
        raise UserError("The data has changed.")

    run = new_run(virtual(2))
    run.new_controller(repair_tokens=refuse)
    run.cluster.before_step(4, partial(run.cluster.fail, DAMAGED_TOKENS))
    with pytest.raises(UserError, match=r"is missing.* resume from step 3 .*: The data has ch"):
        run.run()
    assert run.saved_steps == [3]


def test_a_signal_interrupts_the_repair_of_the_tokens(new_run):
    def repair(_spec, check_stop):
        run.stop.signal = signal.SIGTERM
        check_stop()
        pytest.fail("the repair went on")

    run = new_run(virtual(2))
    run.new_controller(repair_tokens=repair)
    run.cluster.before_step(4, partial(run.cluster.fail, DAMAGED_TOKENS))
    assert run.run().stop_requested and run.saved_steps == [3]
