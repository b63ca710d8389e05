"""The commands that need no GPU and no worker: `prepare` and `export`."""

from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.config.schema import Config
from orchestrator.config.values import changed
from orchestrator.control.tokens import tokenise
from orchestrator.data import corpus
from orchestrator.record.display import Display, short
from orchestrator.record.folder import RunFolder
from orchestrator.state.shelf import read_progress
from strategies import UserError

if TYPE_CHECKING:  # these import torch, which takes seconds
    from orchestrator.engine.model import Model
    from orchestrator.state.start import Start


def prepare(config: Config, display: Display) -> Path:
    config = changed(config, {})  # a Config that was made by hand is checked too
    corpus.look_over(config.data)
    from orchestrator.control.prepare import sequence_length
    from orchestrator.engine.model import find_model

    model = find_model(config.model, weights=False)
    config = changed(config, {"data.seq_len": sequence_length(config, model.config)})
    folder = RunFolder.existing(config.run.dir) if RunFolder.is_one(config.run.dir) else None
    tokens = tokenise(config, model, folder, display).trained
    display.say(f"{short(tokens)}\nA run with the same model and data keys takes them.", "Tokens")
    return tokens


def export(config: Config, display: Display) -> Path:
    """It takes no lock, so the run may be going on."""
    folder = RunFolder.existing(config.run.dir)
    from orchestrator.control.prepare import open_shelf, start_of
    from orchestrator.engine.model import find_model

    if not (checkpoint := open_shelf(config, folder).newest()):
        raise UserError(f"The run in {config.run.dir} has saved no checkpoint yet.")
    model = find_model(config.model, folder.facts.get("commit"), weights=bool(config.lora.rank))
    write_results(config, model, start_of(config, model, folder), checkpoint, folder)
    step = read_progress(checkpoint).step
    display.say(f"the weights of step {step}\n{how_to_load(config, folder.path)}", "Wrote")
    return folder.path / "model"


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
    if config.model.factory:
        file = short(folder / "model" / "model.safetensors")
        return f"Load it: safetensors.torch.load_model(your_model, {file!r})"
    trust = ", trust_remote_code=True" * config.model.trust_remote_code
    lines = [f"Load it: AutoModelForCausalLM.from_pretrained({short(folder / 'model')!r}{trust})"]
    if config.lora.rank:
        lines.append(
            f"Or the adapter: PeftModel.from_pretrained(base, {short(folder / 'adapter')!r})"
        )
    return "\n".join(lines)
