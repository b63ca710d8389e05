"""The view prints each check as it ends, and the problems with their remedies at the end."""

import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from orchestrator.commands.doctor.diagnosis import Check, Diagnosis, Finding
from orchestrator.common.format import format_bytes, format_duration, pluralize

WIDTH = 100
MAX_ROWS = 16
TITLES = {
    "cluster": "Cluster",
    "gpus": "GPUs",
    "object_store": "Object store",
    "checkpoints": "Checkpoints",
    "links": "Links",
    "recovery": "Recovery",
    "kernels": "Kernels",
}
STATUS_STYLES = {"ok": "green", "failed": "bold red", "skipped": "dim"}


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}"


COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "node": ("node", lambda node: node[:8]),
    "host": ("host", str),
    "peer": ("to node", lambda node: node[:8]),
    "path": ("fast path", str),
    "gpu": ("GPU", str),
    "pid": ("pid", str),
    "gpus": ("GPUs", str),
    "tflops": ("TFLOP/s", _figure),
    "gb_s": ("GB/s per GPU", _figure),
    "share_of_catalogue": ("of peak", "{:.0%}".format),
    "share_of_peers": ("of peers", "{:.0%}".format),
    "node_gbps": ("Gbit/s per node", _figure),
    "memory_gb_s": ("memory GB/s", _figure),
    "pcie_gb_s": ("PCIe GB/s", _figure),
    "store_gib": ("store", lambda gib: format_bytes(gib * 2**30)),
    "shm_gib": ("/dev/shm", lambda gib: format_bytes(gib * 2**30)),
    "put_gb_s": ("put GB/s", _figure),
    "get_gb_s": ("get GB/s", _figure),
    "write_gb_s": ("write GB/s", _figure),
    "result": ("result", str),
}
TEXT_COLUMNS = ("node", "host", "peer", "path", "result")


class View:
    def __init__(self, *, quiet: bool = False) -> None:
        # Markup is off, as paths, hosts and errors are the user's text.
        self._console = Console(markup=False, highlight=False, emoji=False, quiet=quiet)
        if not self._console.is_terminal:
            self._console.width = 2 * WIDTH  # In a log, no column should be truncated.

    def say(self, text: str) -> None:
        self._console.print(_printable(text), soft_wrap=True)

    def show(self, check: Check) -> None:
        status = f"{check.status:<9}", STATUS_STYLES[check.status]
        self._paragraph(Text.assemble((f"{TITLES[check.name]:<14}", "bold"), status), check.summary)
        if check.measurements:
            self._console.print(Padding(_table(check.measurements), (1, 0, 0, 2), expand=False))
        self._console.print()

    def conclude(self, diagnosis: Diagnosis) -> None:
        self._findings("Note", "yellow", diagnosis.notes)
        self._findings("Problem", "bold red", diagnosis.problems)
        verdict = Text("All checks passed", "bold green")
        if not diagnosis.ok:
            verdict = Text(f"Found {pluralize(len(diagnosis.problems), 'problem')}", "bold red")
        self._console.print(verdict + f" in {format_duration(diagnosis.seconds)}.")

    def _findings(self, title: str, style: str, findings: Sequence[Finding]) -> None:
        """Prints the findings grouped by their remedy, so that each remedy is printed once."""
        by_remedy: dict[str, list[str]] = {}
        for finding in findings:
            by_remedy.setdefault(finding.remedy, []).append(finding.message)
        for remedy, messages in by_remedy.items():
            for message in messages[:MAX_ROWS]:
                self._paragraph(Text(f"{title:<9}", style), message)
            if len(messages) > MAX_ROWS:
                self.say(f"{'':9}--json lists {len(messages) - MAX_ROWS} more of these.")
            self._paragraph(Text(f"{'Remedy':<9}", "bold"), remedy)
            self._console.print()

    def _paragraph(self, label: Text, text: str) -> None:
        """Wraps the text beside its label, and never inside a word or a path."""
        width = max(min(self._console.width, WIDTH) - len(label), 20)
        text = _printable(text)
        lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
        body = f"\n{' ' * len(label)}".join(lines)
        self._console.print(Text.assemble(label, body), soft_wrap=True)


def _table(rows: Sequence[dict[str, Any]]) -> Table:
    """Builds a table without empty columns. A long table is truncated, with failed rows first."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    if len(rows) > MAX_ROWS:
        table.caption = f"--json lists all {len(rows)} rows."
        rows = sorted(rows, key=lambda row: row["result"] == "ok")[:MAX_ROWS]
    keys = [key for key in COLUMNS if any(row.get(key) is not None for row in rows)]
    for key in keys:
        justify: Any = "left" if key in TEXT_COLUMNS else "right"
        table.add_column(COLUMNS[key][0], justify=justify, overflow="fold")
    for row in rows:
        cells = ["" if row[key] is None else COLUMNS[key][1](row[key]) for key in keys]
        style = None if row["result"] == "ok" else "red"
        table.add_row(*(Text(_printable(cell)) for cell in cells), style=style)
    return table


def _printable(text: str) -> str:
    """Escapes control characters, which a terminal would otherwise interpret."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
