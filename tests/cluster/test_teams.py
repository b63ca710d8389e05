"""Generations of process groups on the same living workers, with the test in the driver's place."""

import os
import signal
import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil
import pytest
import ray
import torch

from orchestrator import UserError, load_config
from orchestrator.cluster import parcels, run_files, watch
from orchestrator.cluster.crew import Crew
from orchestrator.cluster.embedded import EmbeddedCluster
from orchestrator.cluster.inventory import Inventory
from orchestrator.cluster.orders import Orders
from orchestrator.cluster.parcels import Parcel
from orchestrator.cluster.run_files import Outbox
from orchestrator.cluster.survey import Survey
from orchestrator.cluster.team import Team
from orchestrator.cluster.tokenising import on_the_cluster
from orchestrator.config.places import place
from orchestrator.data import formats
from orchestrator.data.sequences import Sequences
from orchestrator.engine.job import Stepped
from tests.support.data import texts_of
from tests.support.drivers import attached, wait_until
from tests.support.runs import Run, layout, random_rows

PATIENCE = 4


@pytest.fixture(scope="module")
def crew():
    """Three warm workers, on nodes of 2 and 1."""
    with EmbeddedCluster() as cluster:
        cluster.add_node(2)
        cluster.add_node(1)
        with attached(cluster), Crew() as crew:
            crew.nodes = Inventory(load_config(), (), list).take().nodes
            crew.seats = [node for node in crew.nodes for _ in range(node.gpus)]
            assert crew.staff(crew.seats) is None
            yield crew


def team_of(crew, size=2):
    return Team(crew, layout(dp=size), [hand.node for hand in crew.hands[:size]], PATIENCE)


def _count(grid):
    return grid["world"].all_reduce(torch.ones(1)).item()


def _rank_one_fails(grid):
    if grid.rank == 1:
        raise ValueError("a mistake in the model")
    return _count(grid)


def _rank_one_runs_out(grid):
    if grid.rank == 1:
        raise torch.OutOfMemoryError("no room")
    return _count(grid)


def _slowly(grid):
    time.sleep(1.5 * PATIENCE * grid.rank)
    return _count(grid)


def test_links_are_measured(crew):
    node = Survey(crew).measured(crew.nodes)[0]
    assert "network" in node.measured and 1e6 < node.speeds.network < 1e11
    assert "tensor" in node.measured and 1e8 < node.speeds.tensor < 1e13


def test_a_folder_that_a_node_does_not_see_is_found_at_the_start(crew, tmp_path):
    inventory = Inventory(load_config(), [tmp_path / "checkpoints/marker"], list)
    with pytest.raises(UserError, match=r"does not see .*checkpoint\.dir"):
        inventory.take(crew.count())


def test_a_node_is_not_refused_for_a_store_that_is_down_for_all(crew):
    inventory = Inventory(load_config(), shared := [place("s3://bucket/run/marker")], list)
    with pytest.raises(UserError, match=r"^Cannot use s3://bucket/run"):
        inventory.look(crew.count())
    shared.clear()
    assert len(inventory.look(crew.count()).nodes) == 2


def test_a_folder_that_only_the_driver_sees_is_sent_to_the_nodes(crew, tmp_path, monkeypatch):
    monkeypatch.setattr(parcels, "BLOCK_BYTES", 4)
    files = {"tokens": b"0123456789", "empty": b""}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    parcel = Parcel.of(Path(f"/proc/self/fd/{os.open(tmp_path, os.O_RDONLY)}"))
    assert len(Inventory(load_config(), (), list, [parcel]).take(crew.count()).nodes) == 2
    found = team_of(crew).call(_contents, parcel).result
    assert found[0] != parcel.path and found[1] == files


def _contents(_grid, parcel):
    return parcel.here(), {file.name: file.read_bytes() for file in parcel.here().iterdir()}


def test_the_cluster_tokenises_as_one_process_does(crew, read, monkeypatch):
    monkeypatch.setattr(formats, "BATCH_CHARACTERS", 100)
    rows = [{"text": f"row {n}"} for n in range(100)]
    built = read.recipe(read.save(rows, "a.jsonl")).build(pool=on_the_cluster)
    assert texts_of(Sequences(built)) == [row["text"] for row in rows]
    with pytest.raises(UserError, match=r"^\S+b\.jsonl, line 101: text must be"):
        read.recipe(read.save([*rows, {"text": {}}], "b.jsonl")).build(pool=on_the_cluster)


def test_ranks_are_freed_again_and_again_and_leak_nothing(crew):
    def open_things():
        assert team_of(crew, 3).call(_count).result == 3
        process = psutil.Process(crew.hands[0].pid)
        return process.num_threads() + process.num_fds()

    for _ in range(2):
        team_of(crew, 3).call(_rank_one_runs_out)
    hands, before = list(crew.hands), open_things()
    for _ in range(12):
        assert team_of(crew, 3).call(_rank_one_runs_out).failure.cause == "out_of_memory"
    assert open_things() < before + 12 and crew.hands == hands


def test_an_error_comes_with_its_own_ranks_traceback_alone(crew):
    failure = team_of(crew).call(_rank_one_fails).failure
    assert failure.cause == "error" and failure.detail.startswith("Rank 1 failed.")
    assert failure.detail.count("Traceback") == 1 and "a mistake in the model" in failure.detail


def test_a_healthy_load_or_save_that_outlasts_the_timeout_is_no_hang(crew):
    assert team_of(crew).call(_slowly).result == 2


def test_a_step_that_does_not_end_is_found_though_every_rank_answers(
    crew, tmp_path, llama, monkeypatch
):
    monkeypatch.setattr(watch, "STEPS_OF_PATIENCE", 1)
    settings = {"train.global_batch": 2, "train.loss": "tests.support.paced:stalling"}
    job, hands = Run.create(tmp_path, llama, random_rows(), settings).job, list(crew.hands)
    (team := team_of(crew)).train(Orders(job, None, "", False), defaultdict(list))
    wait_until(lambda: not team.is_working, "the stall to be found", 60)
    assert team.end().detail.startswith("A step had not ended after") and crew.hands == hands


def test_a_compilation_that_outlasts_the_timeout_is_no_hang(crew, tmp_path, llama, monkeypatch):
    monkeypatch.setattr(watch, "STEPS_OF_PATIENCE", 1)
    settings = {"train.global_batch": 2, "train.loss": "tests.support.paced:compiling"}
    job, reports = Run.create(tmp_path, llama, random_rows(), settings).job, []
    (team := team_of(crew)).train(Orders(job, None, "", False), defaultdict(list))
    while team.is_working:
        reports += team.poll()
    assert team.end() is None
    steps = [r.metrics for r in (*reports, *team.last_reports()) if isinstance(r, Stepped)]
    assert len(steps) == 3 and steps[1]["step_seconds"] > 1.5 * PATIENCE


def test_late_messages_of_an_earlier_generation_are_ignored(crew):
    earlier = team_of(crew)
    earlier.call(_count)

    def with_late_messages(grid, actors, generation):
        actor = actors[grid.rank]
        ray.get([actor.signal.remote(generation, "halt"), actor.cut.remote(generation)])
        return _count(grid)

    actors = [hand.actor for hand in earlier.hands]
    assert team_of(crew).call(with_late_messages, actors, earlier.generation).result == 2


def _leaves_files(grid, token, source):
    print(f"rank {grid.rank} says hello")
    print(f"rank {grid.rank} complains", file=sys.stderr)
    if grid.rank == 2:
        Outbox(token, ray.get_runtime_context().get_node_id()).add(source, "profiles/trace.json")


def test_a_worker_that_dies_while_the_groups_form_takes_neither_peers_nor_its_files_along(
    crew, tmp_path, monkeypatch
):
    (source := tmp_path / "source").write_text("first")
    assert not team_of(crew, 3).call(_leaves_files, crew.files.token, source).failure
    team = team_of(crew, 3)
    os.kill(team.hands[2].pid, signal.SIGKILL)
    failure = team.call(_count).failure
    assert (failure.cause, failure.detail[:6]) == ("worker_died", "Rank 2")
    assert crew.hands == team.hands[:2] and team_of(crew).call(_count).result == 2

    # The driver does not see the nodes' disks, so Ray tasks must read the files.
    monkeypatch.setattr(run_files.ray_internals, "session_folder", lambda: "/nowhere")
    crew.files.collect(run := tmp_path / "run", crew.count())
    stem = f"*-{team.hands[2].pid}-*"
    assert "rank 2 says hello\n" in next(run.glob(f"logs/{stem}.out")).read_text()
    assert "rank 2 complains\n" in next(run.glob(f"logs/{stem}.err")).read_text()
    assert (run / "profiles/trace.json").read_text() == "first"

    monkeypatch.undo()
    monkeypatch.setattr(run_files, "READ_BYTES", 4)
    source.write_text("first, and then more")
    crew.files.collect(run, [team.hands[2].node.id])
    assert (run / "profiles/trace.json").read_text() == "first, and then more"
