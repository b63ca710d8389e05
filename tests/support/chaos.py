"""Runs one training under seeded random faults, on real raylets.

The run passes if every step that it logged, redone ones too, and its last weights are those of an
undisturbed process, and if no process is left. A seed fixes the faults, but not what the run is
doing when each one happens.
"""

import random
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from orchestrator.cluster.embedded import EmbeddedCluster
from orchestrator.state.checkpoint_dir import LocalCheckpointDir
from strategies import Layout
from tests.support.drivers import Undisturbed, events, is_alive, lines_of, wait_until
from tests.support.faults import FaultInjector
from tests.support.runs import save_model

WEIGHTS = {
    "kill_worker": 6,
    "freeze_worker": 2,
    "kill_snapshot_store": 2,
    "kill_node": 3,
    "add_node": 6,
    "freeze_node": 2,
    "fill_disk": 2,
    "kill_driver": 1,
    "truncate_checkpoint": 1,
    "corrupt_checkpoint": 1,
}
PRESETS = {
    "zero1": lambda layout: layout.dp > 1 and layout.zero == 1,
    "dp_pp": lambda layout: layout.dp > 1 and layout.pp > 1,
    "zero3": lambda layout: layout.dp > 1 and layout.zero == 3,
    "dp_tp": lambda layout: layout.dp > 1 and layout.tp > 1,
    "ddp": lambda layout: layout.dp > 1 and layout.zero == 0,
    "pp": lambda layout: layout.pp > 1,
    "zero2": lambda layout: layout.dp > 1 and layout.zero == 2,
    "dp_pp_tp": lambda layout: layout.dp > 1 and layout.pp > 1 and layout.tp > 1,
    "cp": lambda layout: layout.cp > 1,
    "auto": lambda layout: layout.gpus > 1,
}
"""Seed N runs preset N, modulo their number. Each preset has a test of whether a layout uses it."""
NEEDED_NODES = {"dp_pp": (2, 2), "dp_tp": (2, 2), "dp_pp_tp": (4, 4)}
"""These presets need every GPU that they start with, so their faults begin after a few steps."""
ELASTIC = ["elastic.hang_timeout_s=5", "elastic.max_restarts=20", "checkpoint.every_steps=4"]
HANG_SECONDS, MAX_MISSES = 180, 30
ON_A_FULL_DISK = "Warning The report could not be written: [Errno 28]"


class Outcome(NamedTuple):
    """This is what one run went through."""

    faults: Counter[tuple[str, str]]
    """It counts the faults by their kind and by what the run was doing."""
    preset: str
    steps: int
    steps_under_preset: int


def _wait(target: FaultInjector, condition: Callable[[], object], what: str, pause: float) -> None:
    def is_met() -> object:
        target.make_repairs()
        return condition()

    wait_until(is_met, what, HANG_SECONDS, pause)


def _sleep(target: FaultInjector, seconds: float, *, until: str = "") -> None:
    end = time.monotonic() + seconds
    _wait(target, lambda: time.monotonic() > end or (until and target.phase() == until), "", 0.03)


def _wait_for_new_steps(target: FaultInjector) -> None:
    def max_step() -> int:
        return max((line["step"] for line in lines_of(target.folder / "metrics.jsonl")), default=0)

    reached = max_step()
    _wait(target, lambda: max_step() > reached + 1, "new steps", 0.2)


def _inject(
    target: FaultInjector, rng: random.Random, faults: int, script: Sequence[str]
) -> Counter[tuple[str, str]]:
    """Injects faults in bursts of up to four. After each burst the run must finish new steps."""
    counts = Counter()
    script, hits, misses = list(script), 0, 0
    if script:
        _wait_for_new_steps(target)
    else:
        _sleep(target, rng.uniform(5, 20))  # The first fault may come during start-up.
    while hits < faults:
        for _ in range(min(rng.randint(1, 4), faults - hits)):
            kind = script[0] if script else rng.choices(*zip(*WEIGHTS.items(), strict=True))[0]
            phase = target.phase()
            if getattr(target, kind)():
                print(time.strftime("%X"), kind, "in", phase, file=sys.stderr)
                counts[kind, phase] += 1
                if kind != "add_node":
                    hits += 1
                script, misses = script[1:], 0
            else:
                misses += 1
                assert misses < MAX_MISSES, f"{kind} never finds a victim"
            aim = rng.choice(["", "", "recovery", "save"])
            _sleep(target, 2 if aim else rng.choice([0, rng.uniform(0, 4)]), until=aim)
        _wait_for_new_steps(target)
        _sleep(target, rng.uniform(0, 3), until=rng.choice(["", "save"]))
    return counts


@contextmanager
def _small_disk(folder: Path) -> Iterator[None]:
    folder.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", str(folder)]
    subprocess.run(command, capture_output=True, check=False)
    try:
        yield
    finally:
        if folder.is_mount():
            subprocess.run(["umount", "--lazy", str(folder)], check=True)


def one_run(root: Path, seed: int, faults: int, script: Sequence[str] = ()) -> Outcome:
    rng, folder = random.Random(seed), root / "run"
    undisturbed = Undisturbed.endless(root / "undisturbed", save_model(root / "m"))
    preset = list(PRESETS)[seed % len(PRESETS)]
    keys = [*undisturbed.overrides, *ELASTIC, f"strategy={preset}"]
    nodes = NEEDED_NODES.get(preset) or rng.choice([(1, 1), (2, 1), (2, 2), (1, 1, 1)])
    with _small_disk(folder):
        with EmbeddedCluster() as cluster:
            target = FaultInjector(cluster, folder, keys, rng)
            with target.running(*nodes):
                if preset in NEEDED_NODES:
                    _wait_for_new_steps(target)
                counts = _inject(target, rng, faults, script)
                target.make_repairs(at_once=True)
                _wait_for_new_steps(target)
                target.run.process.terminate()
                target.run.ends_with(128 + signal.SIGTERM, may_say=ON_A_FULL_DISK)
            titles = "ray::Worker", "ray::SnapshotStoreActor"
            wait_until(lambda: not any(map(target.processes, titles)), "the actors to end", 60)
            processes = target.all_processes()
        wait_until(lambda: not any(map(is_alive, processes)), "the cluster to end", 20)
        assert not target.undetected_damage, "a damaged checkpoint was not found"
        undisturbed.assert_same(folder)
        undisturbed.assert_same_state(
            LocalCheckpointDir.at(str(folder / "checkpoints")).list_complete()[-1]
        )
        layouts = _layout_of_each_step(folder)
    under_preset = sum(map(PRESETS[preset], layouts))
    assert under_preset, f"no step used {preset}: {set(layouts)}"
    return Outcome(counts, preset, len(layouts), under_preset)


def _layout_of_each_step(folder: Path) -> list[Layout]:
    plans = events(folder, "plan")
    return [
        Layout.from_dict([plan for plan in plans if plan["time"] <= line["time"]][-1]["layout"])
        for line in lines_of(folder / "metrics.jsonl")
    ]
