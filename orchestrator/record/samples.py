"""This module reads samples.jsonl, which has the answers to `log.samples`, and shows them."""

from orchestrator.config.schema import Config
from orchestrator.record.display import Display, one_line
from orchestrator.record.folder import RunFolder
from orchestrator.record.logs import SAMPLES, Line, has_fields
from strategies import UserError

FIELDS = {"prompt": str, "answer": str, "expected": str | None}
SHOWN_PROMPTS = 4


def read_samples(folder: RunFolder) -> dict[int, list[Line]]:
    """Returns the samples of each evaluation, by rising step. It skips a line that is damaged.

    A line replaces the earlier lines of its own and of later steps, because the run went back.
    """
    found: dict[int, list[Line]] = {}
    for line in folder.lines(SAMPLES):
        samples = line.get("samples")
        if isinstance(samples, list) and all(has_fields(sample, FIELDS) for sample in samples):
            while found and next(reversed(found)) >= line["step"]:
                found.popitem()
            found[line["step"]] = [{name: one.get(name) for name in FIELDS} for one in samples]
    return found


def check_file_is_free(config: Config, folder: RunFolder) -> None:
    """Raises if samples.jsonl is a file of the user's, or would be read as data on resuming."""
    for paths in (config.data.path, config.data.eval_path):
        for path in [paths] if isinstance(paths, str) else paths or ():
            if path == str(folder.uri) or (folder.uri / SAMPLES).match(path):
                raise UserError(
                    f"log.samples writes to {folder.uri / SAMPLES}, which would be part of the "
                    f"data in {path}. Choose another run.dir."
                )
    has_written = folder.saved_config and folder.saved_config.log.samples
    if not has_written and (folder.path / SAMPLES).exists() and not read_samples(folder):
        raise UserError(
            f"log.samples writes to {folder.uri / SAMPLES}, and another file has that name. "
            "Rename that file, or choose another run.dir."
        )


def show_samples(folder: RunFolder, display: Display, exported_step: int | None = None) -> None:
    """Prints the first and the latest answers to a few prompts, and those of the exported step."""
    by_step = read_samples(folder)
    latest = by_step[max(by_step)] if by_step else []
    lines = []
    for sample in latest[:SHOWN_PROMPTS]:
        answers = {
            step: one["answer"]
            for step, samples in by_step.items()
            for one in samples
            if one["prompt"] == sample["prompt"]
        }
        steps = sorted({min(answers), max(answers), *answers.keys() & {exported_step}})
        rows = {f"step {step}:": answers[step] for step in steps}
        if sample["expected"] is not None:
            rows["expected:"] = sample["expected"]
        width = max(map(len, rows))
        lines.append(one_line(sample["prompt"]))
        lines += [f"  {name:<{width}} “{one_line(text)}”" for name, text in rows.items()]
    if len(latest) > SHOWN_PROMPTS:
        lines.append(f"The report and {SAMPLES} have all {len(latest)} prompts.")
    if lines:
        display.say("\n".join(lines), "Answers")
