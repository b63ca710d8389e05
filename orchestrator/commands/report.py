"""The `report` command writes a run's report.html, or compares the runs in a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.commands.setup.drafts import publish_as_reader
from orchestrator.common.lock import is_locked
from orchestrator.common.storage import as_path
from orchestrator.config.schema import Config
from orchestrator.record.comparison import Comparison
from orchestrator.record.display import Display, short
from orchestrator.record.find_runs import find_runs
from orchestrator.record.folder import EXPORT_RECORD, REPORT, RunFolder, opened_runs
from orchestrator.record.logs import EVENTS
from orchestrator.record.report import missing_metrics, write_report
from strategies import UserError


def report(config: Config, display: Display) -> Path:
    if config.run.dir and not RunFolder.is_run(config.run.dir):
        parent = as_path(config.run.dir)
        if runs := find_runs(parent):
            return _compare(parent, runs, display)
    publish_as_reader(config, display)
    with RunFolder.existing(config.run.dir) as folder:
        if folder.remote:
            folder.remote.fetch(f"model/{EXPORT_RECORD}")
        write_report(folder, has_driver=is_locked(folder.uri))
        folder.upload(REPORT)
        saves = folder.lines(EVENTS, '"kind": "checkpoint"')
        if saves and (warning := missing_metrics(folder, saves[-1]["step"])):
            display.say(warning, "Warning")
    display.say(short(folder.uri / REPORT), "Wrote")
    return folder.uri / REPORT


@contextmanager
def comparing_runs(display: Display) -> Iterator[None]:
    """Compares the runs that the block trains when it ends, even if it ends with an error."""
    with opened_runs() as runs:
        try:
            yield
        finally:
            try:
                if any(RunFolder.is_run(str(run)) for run in runs):
                    _compare(runs[0].parent, runs, display)
            except UserError as error:  # This must not replace the result of the runs.
                display.say(str(error), "Warning")


def _compare(folder: Path, runs: list[Path], display: Display) -> Path:
    comparison = Comparison.of(folder, runs)
    comparison.show(display)
    try:
        page = comparison.write()
    except OSError as error:
        raise UserError(
            f"Cannot write the comparison to {folder}: {error.strerror}. Check that folder's "
            "permissions and its disk."
        ) from None
    display.say(short(page), "Wrote")
    return page
