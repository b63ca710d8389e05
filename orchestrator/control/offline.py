"""The commands that need no GPU and no worker: `prepare`, `export` and `report`."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.config.places import is_url
from orchestrator.config.schema import Config
from orchestrator.config.values import changed
from orchestrator.control import inputs
from orchestrator.control.tokens import tokenise
from orchestrator.data import corpus
from orchestrator.record.display import Display, short
from orchestrator.record.folder import REPORT, RunFolder
from orchestrator.record.report import write_report
from orchestrator.state.manifest import Damaged
from orchestrator.state.shelf import step_of
from strategies import UserError

if TYPE_CHECKING:  # these import torch, which takes seconds
    from orchestrator.engine.model import Model
    from orchestrator.state.start import Start


def prepare(config: Config, display: Display) -> Path:
    config = changed(config, {})  # a Config that was made by hand is checked too
    corpus.look_over(config.data)
    from orchestrator.control.prepare import sequence_length
    from orchestrator.engine.model import find_model

    is_begun = RunFolder.is_one(config.run.dir)
    with RunFolder.existing(config.run.dir) if is_begun else nullcontext() as folder:
        model = find_model(config.model, folder.begun if folder else None, weights=False)
        config = changed(config, {"data.seq_len": sequence_length(config, model.config)})
        tokens = tokenise(config, model, folder, display).trained
    display.say(f"{short(tokens)}\nA run with the same model and data keys takes them.", "Tokens")
    return tokens


def export(config: Config, display: Display) -> Path:
    """It takes no lock, so the run may be going on."""
    with RunFolder.existing(config.run.dir) as folder:
        _export(inputs.with_stand_ins(config, folder), folder, display)
    return folder.home / "model"


def report(config: Config, display: Display) -> Path:
    with RunFolder.existing(config.run.dir) as folder:
        write_report(folder)
        folder.send(REPORT)
    display.say(short(folder.home / REPORT), "Wrote")
    return folder.home / REPORT


def _export(config: Config, folder: RunFolder, display: Display) -> None:
    from orchestrator.control.prepare import open_shelf, start_of
    from orchestrator.engine.model import find_model

    shelf = open_shelf(config, folder)
    if not (checkpoints := shelf.whole()):
        raise UserError(f"The run in {config.run.dir} has saved no checkpoint yet.")
    model = find_model(config.model, folder.begun, weights=bool(config.lora.rank))
    start = start_of(config, model, folder, shelf)
    for checkpoint in reversed(checkpoints):
        try:
            write_results(config, model, start, checkpoint, folder)
            break
        except Damaged as damage:
            if damage.checkpoint not in checkpoints[1:]:
                raise
            display.say(f"{damage} The one before is taken.", "Damage")
    folder.send("model", "adapter")
    step = step_of(checkpoint)
    display.say(f"the weights of step {step}\n{how_to_load(config, folder.home)}", "Wrote")


def write_results(
    config: Config, model: "Model", start: "Start", checkpoint: Path, folder: RunFolder
) -> None:
    from orchestrator.engine import results

    chat = bool(folder.facts.get("chat"))
    with folder.replacing("model") as draft:
        results.write_model(model, start, checkpoint, config.train.precision, draft, for_chat=chat)
    if start.lora:
        with folder.replacing("adapter") as draft:
            results.write_adapter(model, start, checkpoint, config, draft, for_chat=chat)


def how_to_load(config: Config, folder: Path) -> str:
    if is_url(str(folder)):
        return f"The model is in {folder / 'model'}"
    if config.model.factory:
        file = short(folder / "model" / "model.safetensors")
        return f"Load it: safetensors.torch.load_model(your_model, {file!r})"
    trust = ", trust_remote_code=True" * config.model.trust_remote_code
    lines = [f"Load it: AutoModelForCausalLM.from_pretrained({short(folder / 'model')!r}{trust})"]
    if config.lora.rank and not config.checkpoint.load:
        lines.append(
            f"Or the adapter: PeftModel.from_pretrained(base, {short(folder / 'adapter')!r})"
        )
    return "\n".join(lines)
