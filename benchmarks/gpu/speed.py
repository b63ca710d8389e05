"""Runs a part that times workloads. The contenders prepare side by side, and take turns."""

import importlib.util
import time
from collections.abc import Sequence
from contextlib import ExitStack

from benchmarks.gpu.child import Child
from benchmarks.gpu.options import Options
from benchmarks.gpu.results import (
    OUT_OF_TIME,
    PASSED,
    SKIPPED,
    Record,
    Results,
    print_header,
    print_row,
    shown,
)
from benchmarks.gpu.targets import PEERS, judge, print_verdicts
from benchmarks.gpu.workloads import WORKLOADS, Workload

LONGEST_TURN_SECONDS = 240
"""A contender that hangs leaves the rest of the part's time to the others."""
COLUMNS = {
    "tokens_per_second": ("Tokens a second", ",.0f"),
    "mfu": ("MFU", ".1%"),
    "peak_gib": ("Peak, GiB", ".1f"),
    "micro_batch": ("Micro-batch", "d"),
    "first_step_seconds": ("First step, s", ".0f"),
    "seconds": ("Turn, s", ".0f"),
}


def run_workloads(
    names: Sequence[str], options: Options, results: Results, deadline: float
) -> None:
    verdicts: list[Record] = []
    records: list[Record] = []
    with ExitStack() as stack:
        turns = {
            name: {
                kind: stack.enter_context(_Turn(name, kind, options, results))
                for kind in ("ours", *PEERS)
                if options.selects(f"{name}/{kind}")
            }
            for name in names
        }
        print_header("Case", *(title for title, _ in COLUMNS.values()), "Outcome")
        for name in filter(turns.get, names):
            found = {}
            for kind, turn in turns[name].items():
                found[kind] = record = turn.take(deadline)
                results.case(record, [shown(record.get(k), f) for k, (_, f) in COLUMNS.items()])
            records += found.values()
            for verdict in judge(name, WORKLOADS[name].targets, found):
                results.write("target", verdict)
                verdicts.append(verdict)
    for record in records:
        _print_details(record)
    print_verdicts(verdicts)


class _Turn(ExitStack):
    """One contender on one workload. Its process starts to prepare at once."""

    def __init__(self, name: str, kind: str, options: Options, results: Results) -> None:
        super().__init__()
        self._case, self._kind = f"{name}/{kind}", kind
        self._options, self._log = options, results.log
        workload = WORKLOADS[name].tiny() if options.rehearse else WORKLOADS[name]
        self._skipped = _reason_to_skip(kind, options)
        if not self._skipped:
            self._start(workload.overridden(options.keys))

    def _start(self, workload: Workload) -> None:
        function = "benchmarks.gpu.contender:compete"
        self._workload = workload
        self._child = Child(self._log, function, self._kind, workload, self._options)
        self.callback(self._child.kill)

    def take(self, deadline: float) -> Record:
        """Gives the GPU to the contender, and returns its record once the GPU is free again."""
        record, started = {"case": self._case}, time.monotonic()
        if self._skipped:
            return record | {"outcome": SKIPPED, "note": self._skipped}
        if started >= deadline:
            return record | {"outcome": OUT_OF_TIME}
        self._child.send("go")
        for figures in self._child.messages(min(deadline, started + LONGEST_TURN_SECONDS)):
            record |= figures
        self._child.kill()
        failure, workload = self._child.failure, self._workload
        is_too_large = self._kind in PEERS and "out of memory" in failure.get("error", "").lower()
        if is_too_large and (half := workload.micro_batch(self._kind) // 2):
            self._start(workload.overridden(workload.overrides | {"peer.micro_batch": half}))
            return self.take(deadline)
        return record | {"outcome": PASSED, "seconds": time.monotonic() - started} | failure


def _reason_to_skip(kind: str, options: Options) -> str:
    if kind != "liger":
        return ""
    if not importlib.util.find_spec("liger_kernel"):
        return "liger_kernel is not installed."
    return "Liger's kernels need a GPU." if options.rehearse else ""


def _print_details(record: Record) -> None:
    if "layout" in record:
        print(f"\n{record['case']} on {record['device']}: {record['layout']}; {record['kernels']}")
    if "profile" in record:
        print(f"\nA step of {record['case']} keeps the device busy for {record['busy_ms']:.0f} ms.")
        print_header("ms", "Calls", "Kernel")
        for kernel in record["profile"]:
            print_row([f"{kernel['ms']:.1f}", kernel["calls"], kernel["name"][:100]])
