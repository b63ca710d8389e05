"""Runs the parts that consist of engine tests, one test at a time, in a child process."""

import time

from benchmarks.gpu.child import Child
from benchmarks.gpu.options import Options
from benchmarks.gpu.parts import Tests
from benchmarks.gpu.results import (
    FAILED,
    OUT_OF_TIME,
    SKIPPED,
    Record,
    Results,
    print_header,
    shown,
)


class TestRunner:
    """Its pytest process lives from part to part, and is replaced after a crash or a hang."""

    def __init__(self, options: Options, results: Results) -> None:
        self._options, self._results = options, results
        self._child: Child | None = None

    def run(self, part: Tests, deadline: float) -> None:
        print_header("Test", "Ranks", "Dropped", "Seconds", "Outcome")
        collected = self._ask(None, deadline)
        if "names" not in collected:
            self._report({"case": "pytest"} | collected)
            return
        options, names = self._options, collected["names"]
        for pattern in part.unmatched(names):
            note = "No such test was collected. See log.txt."
            self._report({"case": pattern, "outcome": FAILED, "note": note})
        for number, name in enumerate(filter(options.selects, part.select(names))):
            if number and options.rehearse and not options.only:
                note = "A rehearsal runs only the first test of a part."
                self._report({"case": name, "outcome": SKIPPED, "note": note})
            else:
                self._report({"case": name} | self._ask(name, deadline))

    def close(self) -> None:
        if self._child:
            self._child.kill()
        self._child = None

    def _ask(self, test: str | None, deadline: float) -> Record:
        """Runs one test. With None, the answer has the names of all tests."""
        if time.monotonic() >= deadline:
            return {"outcome": OUT_OF_TIME}
        child = self._child = self._child or Child("benchmarks.gpu.plugin:serve", self._options)
        child.send(test)
        if answer := next(child.messages(deadline), None):
            return answer
        self.close()
        return child.failure or {"outcome": FAILED, "note": "pytest ended early. See log.txt."}

    def _report(self, record: Record) -> None:
        lists = (", ".join(record.get(key, ())) for key in ("ranks", "dropped"))
        self._results.case(record, [*lists, shown(record.get("seconds"), ".0f")])
