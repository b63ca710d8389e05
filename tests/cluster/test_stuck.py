"""A whole run whose ranks get stuck. tests/engine/test_stuck.py has the other phases."""

from orchestrator.cluster import hangs
from tests.support import stuck_ranks
from tests.support.drivers import Undisturbed, curve, events
from tests.support.runs import random_rows

TIMEOUT_S = 3
SETTINGS = {"train.steps": 100_000, "train.global_batch": 7, "optim.lr": 5e-5}
NEVER_GIVES_UP_ON_A_RANK = """
import sys
from orchestrator.cli.main import main
from orchestrator.cluster import worker_group
worker_group.RETURN_SECONDS = 10**6
sys.exit(main(sys.argv[1:]))
"""
"""With this driver, a run that waited for a stuck rank to return would never go on."""


def test_stuck_ranks_are_named_and_replaced_and_a_slow_save_is_not(start, cluster, tmp_path, llama):
    undisturbed = Undisturbed(tmp_path / "undisturbed", llama, random_rows(), SETTINGS)
    cluster.add_node(2)
    cluster.add_node(1)
    callbacks = f"train.callbacks=[tests.support.paced:Paced,{stuck_ranks.CALLBACK}]"
    settings = "strategy=zero1", f"elastic.hang_timeout_s={TIMEOUT_S}", callbacks
    slow_seconds = hangs.TIMEOUTS["save"] * TIMEOUT_S + 2
    with start(*settings, *undisturbed.overrides, program=NEVER_GIVES_UP_ON_A_RANK) as run:
        run.trains_on(3)
        stuck_ranks.plant(run.folder, "rendezvous", "read", rank=1)
        stuck_ranks.plant(run.folder, "step", "spin", rank=2)
        run.event("failure", 2)
        run.step(len(curve(run.folder)) + 4)
        run.trains_on(3)
        stuck_ranks.plant(run.folder, "callback", "hold_the_gil", rank=0)
        run.event("failure", 3)
        run.step(len(curve(run.folder)) + 2)
        stuck_ranks.plant(run.folder, "save", "slow", seconds=slow_seconds)
        run.stop_after_more_steps()

    *hits, slow = stuck_ranks.hits(run.folder)
    failures, plans = events(run.folder, "failure"), events(run.folder, "plan")
    assert [(f["cause"], f["ranks"]) for f in failures] == [("hang", [n]) for n in (2, 1, 0)]
    phrases = "is stuck in a step, at spin", "is stuck in the rendezvous, at read", "is frozen"
    for hit, failure, phrase in zip(hits, failures, phrases, strict=True):
        assert f"(process {hit['pid']} " in failure["detail"] and phrase in failure["detail"]
        _, culprit, *others = (run.folder / failure["stacks"]).read_text().split("=== Rank ")
        assert f"in {hit['way']}\n" in culprit
        assert others and all("and is waiting" in text and "File " in text for text in others)
        later = [plan["workers"] for plan in plans if plan["time"] > failure["time"]]
        assert later and hit["pid"] not in {worker["pid"] for plan in later for worker in plan}
    limit = slow_seconds - 2
    assert events(run.folder, "checkpoint")[-1]["time"] - slow["time"] > limit
    assert {event["source"] for event in events(run.folder, "restore")} == {"memory"}
    undisturbed.assert_same(run.folder)
