"""Snapshots, checkpoints and restores under `ddp` on four real nodes, with the test as driver."""

import time
from collections import Counter
from dataclasses import replace
from math import prod

import numpy as np
import pytest
import ray
from transformers import AutoModelForCausalLM

from orchestrator import load_config
from orchestrator.cluster import holders, rescue
from orchestrator.cluster.crew import Crew
from orchestrator.cluster.embedded import EmbeddedCluster
from orchestrator.cluster.holders import HoldersVault
from orchestrator.cluster.inventory import Inventory
from orchestrator.cluster.orders import Orders
from orchestrator.cluster.team import Team
from orchestrator.control.workload import preview
from orchestrator.engine.job import Saved, SnapshotRefused, Stepped
from orchestrator.planner.choose import choose
from orchestrator.planner.hardware import GIB
from orchestrator.state.ledger import Moment, Part, newest_whole
from orchestrator.state.manifest import Progress
from tests.support.drivers import Undisturbed, attached, curve, driver, events, wait_until
from tests.support.reference import assert_same_curve, single_process
from tests.support.runs import Run, layout, random_rows, save_model

PATIENCE = 120


@pytest.fixture(scope="module")
def crew():
    with EmbeddedCluster() as cluster:
        for _ in range(4):
            cluster.add_node(1)
        with attached(cluster), Crew() as crew:
            crew.nodes = Inventory(load_config(), (), list).take().nodes
            crew.holders.ensure(node.id for node in crew.nodes)
            assert crew.staff(crew.nodes) is None
            wait_until(lambda: len(crew.holders.started()) == 4, "the holders")
            yield crew


def train(crew, job, origin, nodes):
    team, reports = Team(crew, layout(dp=len(nodes)), nodes, PATIENCE), []
    orders = Orders(job, origin, f"on{len(nodes)}", True, None, crew.holders.actors)
    team.train(orders, rescue.vaults([node.id for node in nodes]))
    while team.is_working:
        reports += team.poll()
    assert team.end() is None
    return team, reports + team.last_reports()


def bytes_in(extents):
    return sum(4 * prod(extent.size) for extent in extents)


def bytes_served(whole):
    served = Counter()
    for extent, place in whole.places.items():
        served[place.keeper] += bytes_in([extent])
    return served


def bytes_held(holder):
    return sum(array.nbytes for _, arrays in holder._kept.values() for array in arrays)


def test_four_replicas_share_snapshots_checkpoints_and_restores(crew, tmp_path):
    """The embedding is over half of the model."""
    model = save_model(tmp_path / "m", vocab_size=8000, hidden_size=64)
    state = 12 * AutoModelForCausalLM.from_pretrained(model).num_parameters()
    run = Run.create(tmp_path, model, random_rows(), {"train.steps": 6})
    team, reports = train(crew, replace(run.job, steps=5), None, crew.nodes)

    (saved,) = (report for report in reports if isinstance(report, Saved))
    written = [file.stat().st_size for file in saved.draft.glob("*.distcp")]
    assert len(written) == 4 and state < sum(written) and max(written) < 0.3 * state

    def two_snapshots():
        kept = crew.holders.parts(PATIENCE)
        return kept if set(Counter(node for node, _ in kept).values()) == {4} else None

    kept = wait_until(two_snapshots, "two snapshots of a node and of its neighbour", PATIENCE)
    whole = newest_whole(kept, 5)
    shares = {part.name: bytes_in(part.extents) for _, part in kept if part.moment == whole.moment}
    assert list(shares.values()) == pytest.approx([state / 4] * 4, rel=0.01)
    assert max(bytes_served(whole).values()) < 0.33 * state

    ddp = load_config(["strategy=ddp", "strategy.dp=4"]).strategy
    planned = choose(preview(run.job.config, run.job.model)[0], crew.nodes, ddp).to_dict()
    held = ray.get(
        [actor.__ray_call__.remote(bytes_held) for actor in crew.holders.actors.values()]
    )
    assert max(held) < 0.3 * sum(held)
    assert held == pytest.approx([planned["snapshots_gib"] * GIB] * 4, rel=0.01)
    assert planned["staging_gib"] * GIB == pytest.approx(max(shares.values()), rel=0.01)

    # Rank 0 is lost. The others have a newer step than any snapshot, and each hands over a third.
    offers = team.offers()[1:]
    owed = bytes_served(newest_whole(kept, 5, offers))
    assert len(owed) == 3 and max(owed.values()) < 0.35 * state
    whole = rescue.rescue(crew, offers, 5, PATIENCE)
    assert whole.moment.step == 5 and max(bytes_served(whole).values()) < 0.4 * state
    reports += train(crew, run.job, whole, crew.nodes[1:])[1]
    steps = [report.metrics for report in reports if isinstance(report, Stepped)]
    assert_same_curve(steps, single_process(model, random_rows(), steps=6)[0])


def test_a_vault_says_why_a_snapshot_is_refused_and_clears_its_parts_away(crew, monkeypatch):
    crew.holders.keep_only([], PATIENCE)
    first, second = list(crew.holders.actors.values())[:2]
    vault = HoldersVault([first, second])

    def keep(step, oldest):
        part = Part(f"part {step}", Moment(step, 0), (), Progress(step), 1)
        vault.keep(part, [np.ones(3)], oldest and Moment(oldest, 0))
        wait_until(lambda: not vault.is_busy(), "the holders", PATIENCE, pause=0.01)

    def full(_value):
        raise ray.exceptions.OutOfDiskError

    keep(1, None)
    keep(2, 1)  # Another rank's share of this one is refused, so step 1 stays the complete one.
    with monkeypatch.context() as patch, pytest.raises(SnapshotRefused, match="store-memory"):
        patch.setattr(ray, "put", full)
        keep(3, 1)
    keep(4, 1)
    assert [part.moment.step for part in ray.get(second.parts.remote())] == [1, 4]

    for _ in range(4):  # A holder has four threads.
        second.__ray_call__.remote(lambda _: time.sleep(PATIENCE))
    monkeypatch.setattr(holders, "STORE_SECONDS", 0.1)
    with pytest.raises(SnapshotRefused, match=r"has not stored .* within 0\.1 s"):
        keep(5, 4)
    monkeypatch.undo()
    ray.kill(second)
    with pytest.raises(SnapshotRefused, match=r"did not store .*ActorDiedError"):
        keep(6, 5)


def test_a_run_whose_snapshots_stop_says_so_once_and_trains_on(tmp_path, llama):
    settings = {"train.steps": 9, "train.global_batch": 2}
    overrides = Undisturbed(tmp_path / "data", llama, random_rows([4, 5]), settings).overrides
    full_store = "train.loss=tests.support.full_store:loss"
    with driver(tmp_path / "run", *overrides, full_store, "cluster.gpus_per_node=1") as run:
        run.ends_with(0, may_say="Warning")
    (event,) = events(run.folder, "unprotected")
    assert "OutOfDiskError" in event["detail"] and "--object-store-memory" in event["detail"]
    assert "Snapshots have stopped" in run.output and len(curve(run.folder)) == 9
