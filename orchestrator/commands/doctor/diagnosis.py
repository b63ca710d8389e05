"""These classes hold what `doctor` found. `--json` prints `Diagnosis.to_dict()`."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from orchestrator.planner.hardware import Node

if TYPE_CHECKING:
    from orchestrator.cluster.diagnostic_pool import GpuWorker


@dataclass(frozen=True)
class Finding:
    """A finding is a problem or a note, with the node and the GPU that it is about."""

    check: str
    message: str
    remedy: str
    node: str | None = None
    host: str | None = None
    gpu: str | None = None
    pid: int | None = None


@dataclass
class Check:
    name: str
    summary: str = ""
    skipped: bool = False
    measurements: list[dict[str, Any]] = field(default_factory=list)
    """These are the rows of the check's table."""
    problems: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    """These do not make the check fail."""

    @property
    def status(self) -> Literal["ok", "failed", "skipped"]:
        if self.problems:
            return "failed"
        return "skipped" if self.skipped else "ok"

    def report(
        self,
        message: str,
        remedy: str,
        at: "Node | GpuWorker | None" = None,
        is_problem: bool = True,
    ) -> None:
        finding = Finding(self.name, message, remedy, **(location_of(at) if at else {}))
        findings = self.problems if is_problem else self.notes
        if finding not in findings:
            findings.append(finding)


def location_of(about: "Node | GpuWorker") -> dict[str, Any]:
    if isinstance(about, Node):
        return {"node": about.id, "host": about.host}
    return location_of(about.node) | {"gpu": about.index, "pid": about.pid}


@dataclass(frozen=True)
class Diagnosis:
    checks: dict[str, Check]
    seconds: float

    @property
    def problems(self) -> list[Finding]:
        return [problem for check in self.checks.values() for problem in check.problems]

    @property
    def notes(self) -> list[Finding]:
        return [note for check in self.checks.values() for note in check.notes]

    @property
    def ok(self) -> bool:
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "seconds": self.seconds,
            "problems": list(map(asdict, self.problems)),
            "notes": list(map(asdict, self.notes)),
            "checks": {
                name: {"status": c.status, "summary": c.summary, "measurements": c.measurements}
                for name, c in self.checks.items()
            },
        }
