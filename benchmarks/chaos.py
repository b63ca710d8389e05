"""Seeded faults at any moment, on real raylets: `python -m benchmarks.chaos`.

Each seed is one run. It passes if every step that it logged, redone ones too, and its last weights
are those of an undisturbed process, and no process or draft is left. A seed fixes the draws, but
not what the run is doing when each falls. For a full disk it must be able to mount a small one:
`unshare --map-root-user --mount python -m benchmarks.chaos`.
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.faults import Target
from benchmarks.harness import print_table
from orchestrator.cluster.embedded import EmbeddedCluster
from orchestrator.state.shelf import Shelf
from tests.support.drivers import Undisturbed, is_alive, lines_of, wait_until
from tests.support.runs import save_model

WEIGHTS = {
    "kill_worker": 6,
    "freeze_worker": 2,
    "kill_holder": 2,
    "kill_node": 3,
    "add_node": 6,
    "freeze_node": 2,
    "fill_disk": 2,
    "kill_driver": 1,
    "truncate_checkpoint": 1,
    "corrupt_checkpoint": 1,
}
STRATEGIES = ["zero1", "dp_pp", "zero3", "dp_tp", "ddp", "pp", "zero2", "dp_pp_tp", "cp", "auto"]
ELASTIC = ["elastic.hang_timeout_s=5", "elastic.max_restarts=20", "checkpoint.every_steps=4"]
HANG_SECONDS = 180
ON_A_FULL_DISK = "Warning The report could not be written: [Errno 28]"
Tally = Counter[tuple[str, str]]


def _wait(target: Target, condition: Callable[[], object], what: str, pause: float) -> None:
    def is_met() -> object:
        target.tend()
        return condition()

    wait_until(is_met, what, HANG_SECONDS, pause)


def _pass(target: Target, seconds: float, *, until: str = "") -> None:
    end = time.monotonic() + seconds
    _wait(target, lambda: time.monotonic() > end or (until and target.phase() == until), "", 0.03)


def _gets_further(target: Target) -> None:
    def furthest() -> int:
        return max((line["step"] for line in lines_of(target.folder / "metrics.jsonl")), default=0)

    reached = furthest()
    _wait(target, lambda: furthest() > reached + 1, "new steps", 0.2)


def assail(target: Target, draw: random.Random, faults: int, script: Sequence[str]) -> Tally:
    """In bursts of up to four. After each, the run has to make steps that it had not made."""
    tally: Tally = Counter()
    script, hits = list(script), 0
    _pass(target, draw.uniform(5, 20))
    while hits < faults:
        for _ in range(min(draw.randint(1, 4), faults - hits)):
            kind = script[0] if script else draw.choices(*zip(*WEIGHTS.items(), strict=True))[0]
            phase = target.phase()
            if getattr(target, kind)():
                print(time.strftime("%X"), kind, "in", phase, file=sys.stderr)
                tally[kind, phase] += 1
                hits += kind != "add_node"
                script = script[1:]
            aim = draw.choice(["", "", "recovery", "save"])
            _pass(target, 2 if aim else draw.choice([0, draw.uniform(0, 4)]), until=aim)
        _gets_further(target)
        _pass(target, draw.uniform(0, 3), until=draw.choice(["", "save"]))
    return tally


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


def one_run(root: Path, seed: int, faults: int, script: Sequence[str] = ()) -> Tally:
    draw, folder = random.Random(seed), root / "run"
    calm = Undisturbed.endless(root / "calm", save_model(root / "m"))
    keys = [*calm.overrides, *ELASTIC, f"strategy={STRATEGIES[seed % len(STRATEGIES)]}"]
    with _small_disk(folder):
        with EmbeddedCluster() as cluster:
            target = Target(cluster, folder, keys, draw)
            with target.running(*draw.choice([(1, 1), (2, 1), (2, 2), (1, 1, 1)])):
                tally = assail(target, draw, faults, script)
                target.tend(at_once=True)
                _gets_further(target)
                target.run.process.terminate()
                target.run.ends_with(128 + signal.SIGTERM, may_say=ON_A_FULL_DISK)
            titles = "ray::Worker", "ray::Holder"
            wait_until(lambda: not any(map(target.processes, titles)), "the actors to end", 60)
            processes = cluster.processes()
        wait_until(lambda: not any(map(is_alive, processes)), "the cluster to end", 20)
        assert not target.unfound_damage, "a damaged checkpoint was not found"
        calm.assert_same(folder)
        calm.assert_same_state(Shelf.at(str(folder / "checkpoints")).whole()[-1])
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=list(range(10)))
    parser.add_argument("--faults", type=int, default=20, help="of each seed, new nodes aside")
    args, tally = parser.parse_args(), Tally()
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as root:
            tally += one_run(Path(root), seed, args.faults)
        print(f"Seed {seed} has the undisturbed curve.", flush=True)
    phases = "start-up", "step", "save", "recovery"
    rows = ([kind.replace("_", " "), *(tally[kind, phase] for phase in phases)] for kind in WEIGHTS)
    print_table("Faults, by what the run was doing", ["", *phases], rows)


if __name__ == "__main__":
    main()
