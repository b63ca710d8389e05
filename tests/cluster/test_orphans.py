"""Workers that lose their driver, a peer or Ray's head save by themselves, on real raylets."""

import json
import os
import signal

import psutil
import ray

from orchestrator.state.checkpoint_dir import LocalCheckpointDir
from orchestrator.state.drafts import list_drafts
from tests.support.counted import CALLBACK, finished_steps
from tests.support.drivers import attached, curve, driver, events, is_alive, lines_of, wait_until


def last_draft(folder):
    run_id = json.loads((folder / "run.json").read_text())["id"]
    return [*list_drafts(LocalCheckpointDir(folder / "checkpoints", run_id, 2)).values()][-1]


def trains(run, number, gpus=2):
    """Returns the ranks' processes, once the run's `number`th driver has made a few steps."""

    def plans():
        return [plan for plan in events(run.folder, "plan") if plan["epoch"] == number]

    def steps():
        lines = lines_of(run.folder / "metrics.jsonl")
        return [line for line in lines if line["time"] > plans()[-1]["time"]]

    run.until(lambda: plans() and len(plans()[-1]["workers"]) == gpus, f"a plan on {gpus} GPUs")
    run.until(lambda: len(steps()) >= 4, "four steps")
    return [psutil.Process(worker["pid"]) for worker in plans()[-1]["workers"]]


def wait_for_end(processes):
    wait_until(lambda: not any(map(is_alive, processes)), "the processes to end", seconds=100)


def actors():
    return ray.util.list_named_actors(all_namespaces=True)


def test_one_run_loses_its_driver_with_a_rank_with_the_head_and_on_the_embedded_cluster(
    cluster, start, tmp_path, undisturbed
):
    folder, settings = tmp_path / "run", [*undisturbed.overrides, CALLBACK, "elastic.min_gpus=2"]
    for _ in range(2):
        cluster.add_node(1)

    with attached(cluster) as gcs:

        def requested():
            return json.loads(gcs.internal_kv_get(b"autoscaler_resource_request", None))

        # A stage dies with the driver, so only the snapshot stores have a complete state.
        short = ["elastic.orphan_timeout_s=0", "elastic.max_gpus=2"]
        with start(*settings, "+strategy=pp", *short) as run:
            ranks = trains(run, 1)
            assert len(requested()) == 2
            run.process.kill()
            ranks[1].kill()
        wait_until(lambda: not actors(), "the actors to exit")
        assert requested() == [] and not any(map(is_alive, ranks))
        from_stores = last_draft(folder)
        assert from_stores.step >= 1 and from_stores.reason == "the driver had ended"
        before = len(finished_steps(folder))

        # Rank 0 dies with the driver, some steps later. The other replica saves its last step.
        with start("strategy=ddp", "elastic.orphan_timeout_s=4") as run:
            ranks = trains(run, 2)
            run.process.kill()
        wait_until(lambda: finished_steps(folder)[-1] > len(curve(folder)) + 1, "unlogged steps")
        ranks[0].kill()
        wait_until(lambda: not actors(), "the actors to exit")
        from_replica = last_draft(folder)
        assert from_replica.reason == "no driver had answered for 4 s"
        assert from_replica.step == finished_steps(folder)[-1] > len(curve(folder))

    with start("+strategy=pp", "elastic.orphan_timeout_s=3600") as run:
        ranks = trains(run, 3)
        run.process.kill()
        cluster.kill_head()
    wait_for_end(ranks)
    without_head = last_draft(folder)
    assert without_head.reason == "Ray's head was lost"
    assert without_head.step == finished_steps(folder)[-1] > len(curve(folder))
    cluster.close()

    embedded = ["cluster.nodes=1", "cluster.gpus_per_node=2", "elastic.orphan_timeout_s=auto"]
    with driver(folder, *embedded) as run:
        trains(run, 4)
        # A driver that is paused, as by Ctrl-Z, is silent for longer than any lease needs.
        run.process.send_signal(signal.SIGSTOP)
        paused_at = finished_steps(folder)[-1]
        wait_until(lambda: finished_steps(folder)[-1] > paused_at + 24, "steps during the pause")
        processes = run.descendants()
        # The save cannot begin while this file exists, so the next driver has to wait for it.
        (hold := tmp_path / "hold").touch()
        os.kill(run.process.pid, signal.SIGKILL)
    with driver(folder, "cluster.gpus_per_node=1", "elastic.min_gpus=1", "strategy=ddp") as run:
        run.until(lambda: "still saving" in run.output, "it waits")
        hold.unlink()
        trains(run, 5, gpus=1)
        assert not any(map(is_alive, processes))
        run.stop_after_more_steps(1)

    saves = [event for event in events(folder, "checkpoint") if "detail" in event]
    steps = [draft.step for draft in (from_stores, from_replica, without_head)]
    assert [save["step"] for save in saves[:3]] == steps and len(saves) == 4
    assert "the driver had ended" in saves[3]["detail"]
    assert [event["step"] for event in events(folder, "restore")] == [s["step"] for s in saves]
    last = curve(folder)[-1]["step"]
    assert finished_steps(folder)[before:] == list(range(from_stores.step + 1, last + 1))
    assert not list(folder.glob("checkpoints/.draft-*")) and not list(folder.glob(".lock*"))
    undisturbed.assert_same(folder)
    undisturbed.assert_same_state(max(folder.glob("checkpoints/step-*")))
