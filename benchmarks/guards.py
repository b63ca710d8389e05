"""Measures the guards: `python -m benchmarks.guards [cost alarms faults names]`.

`cost` times a step with and without them. `alarms` counts what they report in long undisturbed
runs. `faults` finds the smallest planted error that an audit notices. `names` plants random
faults, and counts how often the right rank is named.
"""

import argparse
import math
import random
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks.chat import conversations
from benchmarks.harness import print_table
from orchestrator.engine.callbacks import create_callbacks, run_on_start
from orchestrator.engine.guards.compare import Comparison, Outcome
from orchestrator.engine.guards.guard import UntrustedState
from orchestrator.engine.trainer import ControlFlags, Trainer
from orchestrator.protocol.spec import AUTO_AUDIT_STEPS, TrainSpec
from strategies.grid import ParallelDims
from tests.support import wrong_numbers
from tests.support.guarded import ROUNDS_BACKWARD, ROUNDS_EVERYWHERE, restarted
from tests.support.ranks import on_ranks
from tests.support.runs import Run, layout

LAYERS, AUDIT_EVERY, WARM_UP = 2, 10, 3
SIZES = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4, "vocab_size": 259}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_key_value_heads": 4}
OFF = {"guard.spikes": "off", "guard.replay": False, "guard.audit_every_steps": 0}
COST_LAYOUTS = {"ddp": {"dp": 2}, "zero3": {"dp": 2, "zero": 3}, "pp": {"pp": 2}, "tp": {"tp": 2}}
ROUNDING = {"none": None, "backward": ROUNDS_BACKWARD, "both passes": ROUNDS_EVERYWHERE}
LONG_RUNS = [
    ("text", 8, "llama", "bf16", "backward"),
    ("chat", 1, "llama", "fp32", "both passes"),
    ("chat", 2, "mixtral", "bf16", "both passes"),
    ("4 chats", 2, "llama", "bf16", "both passes"),
    ("4 chats", 2, "llama", "fp16", "backward"),
]
"""Each has the data, the rows in a step, the family, the precision and the added rounding noise."""
FACTORS = (1.001, 1.003, 1.01, 1.03, 1.1, 1.3, 2.0, 4.0)
NAME_LAYOUTS: list[dict[str, Any]] = [
    {"dp": 3, "zero": 3},
    {"dp": 2, "pp": 2},
    {"pp": 2, "tp": 2, "sequence_parallel": True},
    {"dp": 2, "cp": 2, "zero": 1},
    {"dp": 4, "ep": 2},
]
PLACES = "forward", "backward", "weights"
ENDINGS = "Named", "Among the suspects", "Not noticed", "Wrong rank"


def new_run(folder: Path, data: str, settings: dict[str, Any], **fields: Any) -> Run:
    rows: list[dict[str, Any]] = [{"text": text} for text in topics.values()]
    if data != "text":  # A model learns 4 conversations by heart, so their loss falls to near 0.
        rows = conversations()[: 4 if data == "4 chats" else None]
    architecture = {"model_type": "llama", "num_hidden_layers": LAYERS} | SIZES | fields
    keys = {"model.path": None, "model.architecture": architecture, "optim.lr": 3e-3}
    keys |= {"data.seq_len": 64 if data == "text" else 256, "data.pack": data == "text"}
    return Run.create(Path(tempfile.mkdtemp(dir=folder)), "", rows, keys | settings)


def started(grid: ParallelDims, spec: TrainSpec) -> Trainer:
    trainer = Trainer(spec, grid)
    trainer.restore(None)
    run_on_start(create_callbacks(spec.config.train.callback_paths), trainer)
    return trainer


def _race(grid: ParallelDims, specs: list[TrainSpec], rounds: int) -> list[list[float]]:
    """Times the trainers in turns. On a CPU it takes processor time, which others disturb less."""
    clock = time.perf_counter if grid.device.type == "cuda" else time.process_time
    trainers, seconds = [started(grid, spec) for spec in specs], [list[float]() for _ in specs]
    for number in range(WARM_UP + rounds):
        for index in sorted(range(len(specs)), key=lambda index: (index + number) % len(specs)):
            start = clock()
            trainers[index].step(ControlFlags())
            trainers[index].barrier()
            seconds[index].append(clock() - start)
    return [times[WARM_UP:] for times in seconds]


def cost(folder: Path, rounds: int) -> Iterator[list[str]]:
    sizes = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 4}
    run = new_run(folder, "text", {"train.global_batch": 16, "train.steps": 10**6}, **sizes)
    specs = [restarted(run, keys).spec for keys in (OFF, {}, {"guard.audit_every_steps": 1})]
    for name, fields in COST_LAYOUTS.items():
        off, *guarded = on_ranks(layout(4, micro_batch=4, **fields), _race, specs, rounds)[0]
        ordinary, audit = (median(map(float.__truediv__, each, off)) for each in guarded)
        total = ordinary - 1 + (audit - ordinary) / AUTO_AUDIT_STEPS
        extra = f"{ordinary - 1:+.2%}", f"{audit:.2f}", f"{total:+.2%}"
        yield [f"`{name}`", f"{1000 * median(off):.0f}", *extra]


def _undisturbed(grid: ParallelDims, spec: TrainSpec) -> tuple[list[Any], int, int, float]:
    """Returns the metrics, the reports, the comparisons and the largest share of a tolerance."""
    trainer, agree, shares = started(grid, spec), Comparison.agree, []

    def measure(comparison: Comparison, a: Outcome, b: Outcome) -> bool:
        shares.append(max(gap / limit for gap, limit in comparison.deviations(a, b)))
        return agree(comparison, a, b)

    metrics, alarms = [], 0
    with patch.object(Comparison, "agree", measure):
        for _ in range(spec.steps):
            metrics.append(trainer.step(ControlFlags())[0])
            alarms += len(trainer.guard.reports)
    return metrics, alarms, len(shares), max(filter(math.isfinite, shares))


def alarms(folder: Path, steps: int) -> Iterator[list[Any]]:
    """A failed audit raises, and so ends the benchmark."""
    for data, rows, family, precision, rounding in LONG_RUNS:
        keys = {"train.steps": steps, "train.global_batch": rows, "train.precision": precision}
        keys |= {"train.callbacks": ROUNDING[rounding], "guard.audit_every_steps": AUDIT_EVERY}
        run = new_run(folder, data, keys, **(EXPERTS if family == "mixtral" else {}))
        how = layout(LAYERS, micro_batch=rows)
        metrics, spikes, audits, share = on_ranks(how, _undisturbed, run.spec, timeout=10**5)[0]
        losses = [line["loss"] for line in metrics[-100:]]
        last = f"{min(losses):.2f} to {max(losses):.2f}"
        yield [data, rows, family, precision, rounding, last, spikes, audits, f"{share:.0%}"]


def _smallest_faults(grid: ParallelDims, spec: TrainSpec) -> list[float | str]:
    trainer = started(grid, spec)
    for _ in range(10 * AUDIT_EVERY - 1):
        trainer.step(ControlFlags())

    def is_found(where: str, factor: float) -> bool:
        wrong_numbers.plant(spec.config.run.dir, factor, where, rank=0)
        with suppress(UntrustedState):
            for _ in range(AUDIT_EVERY):  # The first of these steps is audited.
                trainer.step(ControlFlags())
            return False
        trainer.optimizer.zero_grad()
        return True

    return [next((f for f in FACTORS if is_found(where, f)), "none") for where in PLACES]


def faults(folder: Path) -> Iterator[list[Any]]:
    for precision in ("fp32", "fp16", "bf16"):
        keys = {"train.steps": 10**6, "train.global_batch": 8, "train.precision": precision}
        keys |= {"train.callbacks": wrong_numbers.CALLBACK, "guard.audit_every_steps": AUDIT_EVERY}
        spec = new_run(folder, "text", keys).spec
        yield [precision, *on_ranks(layout(LAYERS, micro_batch=8), _smallest_faults, spec)[0]]


def _endings(grid: ParallelDims, spec: TrainSpec, faults: int) -> Counter[str]:
    trainer, draw, endings = started(grid, spec), random.Random(0), Counter[str]()
    for _ in range(faults):
        rank, kind = draw.randrange(grid.layout.gpus), draw.choice([1.5, 3.0, -1.0, "huge", "nan"])
        where, times = draw.choice(PLACES), draw.choice([1, 1, None])
        if grid.rank == rank:
            fault = wrong_numbers.plant(spec.config.run.dir, kind, where, rank=rank, times=times)
        try:
            trainer.step(ControlFlags())
            endings["Not noticed"] += 1
        except UntrustedState as error:
            trainer.optimizer.zero_grad()
            named, suspects = error.report.ranks, error.report.suspects
            found = "Named" if named else "Among the suspects"
            endings[found if rank in (named or suspects) else "Wrong rank"] += 1
        if grid.rank == rank:
            fault.unlink()
        if endings["Not noticed"]:  # The update may have spoiled the weights.
            trainer.restore(None)
    return endings


def names(folder: Path, faults: int) -> Iterator[list[Any]]:
    keys = {"train.steps": 10**6, "train.global_batch": 8, "train.precision": "bf16"}
    keys |= {"guard.audit_every_steps": 1, "data.seq_len": 32}
    for fields in NAME_LAYOUTS:
        run = new_run(folder, "text", keys, **(EXPERTS if "ep" in fields else {}))
        for rounding, callback in ROUNDING.items():
            callbacks = [path for path in (wrong_numbers.CALLBACK, callback) if path]
            spec, how = (
                restarted(run, {"train.callbacks": callbacks}).spec,
                layout(LAYERS, **fields),
            )
            endings = on_ranks(how, _endings, spec, faults, shared=True)[0]
            yield [how, rounding, *(endings[name] for name in ENDINGS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["cost", "alarms", "faults", "names"])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=30)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "cost" in args.parts:
            header = ["Layout", "Step, ms", "Ordinary step", "Audit, in steps", "With the defaults"]
            print_table("The guards' cost on 2 ranks", header, cost(folder, args.rounds))
        if "alarms" in args.parts:
            header = ["Data", "Rows", "Family", "Precision", "Added rounding", "Last 100 losses"]
            header += ["Spikes", "Comparisons", "Tolerance used"]
            title = f"Undisturbed runs of {args.steps:,} steps"
            print_table(title, header, alarms(folder, args.steps))
        if "faults" in args.parts:
            header = ["Precision", "Activation", "Its gradient", "A weight's gradient"]
            title = "The smallest factor on one tensor that an audit finds"
            print_table(title, header, faults(folder))
        if "names" in args.parts:
            header = ["Layout", "Added rounding", *ENDINGS]
            print_table("Random faults in audited bf16 steps", header, names(folder, args.faults))


if __name__ == "__main__":
    main()
