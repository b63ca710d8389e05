"""Prints results as Markdown and appends them to a file, each as soon as it is known."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Record = dict[str, Any]
PASSED, SKIPPED, FAILED, OUT_OF_TIME = "passed", "skipped", "failed", "out of time"
LONGEST_NOTE = 160


class Results:
    def __init__(self, folder: Path) -> None:
        self._file, self._part = folder / "results.jsonl", ""
        self._outcomes: Counter[str] = Counter()

    def begin_part(self, name: str, summary: str) -> None:
        self._part = name
        print(f"\n## {name}: {summary}", flush=True)

    def end_part(self, seconds: float) -> None:
        self.write("part", {"seconds": seconds})
        print(f"\nThe part took {seconds:.0f} s.", flush=True)

    def write(self, kind: str, record: Record) -> None:
        with self._file.open("a") as file:
            print(json.dumps({"kind": kind, "part": self._part} | record), file=file)

    def case(self, record: Record, cells: Sequence[object]) -> None:
        """The record has `case` and `outcome`, and may have a short `note` and a long `error`."""
        self._outcomes[record["outcome"]] += 1
        self.write("case", record)
        note = " ".join(record.get("note", "").split())[:LONGEST_NOTE]
        print_row([record["case"], *cells, record["outcome"] + (f": {note}" if note else "")])

    def finish(self) -> int:
        """Prints a summary, and returns the exit status."""
        counts = ", ".join(f"{count} {outcome}" for outcome, count in self._outcomes.items())
        print(f"\nCases: {counts or 'none matches --only'}. The results are in {self._file}.")
        return int(not self._outcomes or not self._outcomes.keys() <= {PASSED, SKIPPED})


def print_header(*titles: str) -> None:
    print()
    print_row(titles)
    print_row(["---"] * len(titles))


def print_row(cells: Sequence[object]) -> None:
    print("|", " | ".join(str(cell).replace("|", r"\|") for cell in cells), "|", flush=True)


def shown(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
