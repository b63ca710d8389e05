"""A run from start to finish. The checks come in the order of their cost, the cluster last."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError

from orchestrator.cluster.connect import address_of, connect, embedded_nodes
from orchestrator.cluster.inventory import Inventory
from orchestrator.config import resume
from orchestrator.config.schema import Config
from orchestrator.config.values import changed
from orchestrator.control.stop import Stop
from orchestrator.control.supervisor import Supervisor
from orchestrator.data import files
from orchestrator.data.sequences import Sequences
from orchestrator.engine.job import Job
from orchestrator.planner import rules
from orchestrator.planner.shape import Node, Workload
from orchestrator.record.display import Display, counted
from orchestrator.record.folder import RunFolder
from orchestrator.record.result import Result, RunFailed
from orchestrator.state.shelf import read_progress
from strategies import UserError

if TYPE_CHECKING:
    from orchestrator.engine.model import Model


def run(config: Config) -> Result:
    config = changed(config, {})  # a Config that was made by hand is checked too
    stop = Stop(config.train.max_minutes)
    files.look_over(config.data)
    embedded = [] if address_of(config.cluster) else embedded_nodes(config.cluster)
    least = rules.least_degrees(config.strategy)
    if embedded and (problem := rules.against_cluster(least, embedded)):
        raise UserError(problem)
    with RunFolder.open(config.run.dir) as folder:
        if folder.saved_config:
            config = resume.continuing(folder.saved_config, config)
        return _run_in(folder, config, embedded, stop)


def _run_in(folder: RunFolder, config: Config, embedded: list[Node], stop: Stop) -> Result:
    # These import torch, which takes seconds.
    from orchestrator.control.prepare import prepare, workload
    from orchestrator.engine.model import find_model

    display = Display()
    model = find_model(config.model)
    job = prepare(config, model, folder)
    work = workload(job, model)
    if (saved := _saved_step(job)) > job.steps:
        raise UserError(
            f"The run in {folder.path} is at step {saved}, past the {job.steps} that this asks "
            "for. Raise train.steps or train.epochs."
        )
    _introduce(job, model, work, display)

    supervisor = Supervisor(job, work, folder, display, stop)
    supervisor.step = saved
    try:
        with stop.listening():
            if saved < job.steps:
                _train(supervisor, embedded, display)
            if (saved := _saved_step(job)) == job.steps:
                _export(supervisor.job, model, folder)
    except BaseException as error:
        if supervisor.has_begun:
            status = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
            with suppress(OSError):
                folder.event(supervisor.step, "finish", status=status)
        if isinstance(error, OSError | SafetensorError):
            raise RunFailed(
                f"Cannot write the run's files: {error}. Its checkpoints are intact. "
                f"Make room, and resume with run.dir={folder.path}."
            ) from None
        raise

    done = saved == job.steps
    result = Result(
        folder.path,
        saved,
        folder.loss_at(saved),
        "done" if done else "stopped",
        None if done else stop.signal,
    )
    if supervisor.has_begun or folder.saved_config:
        folder.event(saved, "finish", status=result.status)
        _conclude(result, display)
    return result


def _train(supervisor: Supervisor, embedded: list[Node], display: Display) -> None:
    job = supervisor.job
    config = job.config
    if embedded:
        nodes, gpus = counted(len(embedded), "node"), embedded[0].gpus
        kind = f"{counted(gpus, 'virtual GPU')}, each a CPU process" if embedded[0].virtual else ""
        display.say(f"embedded: {nodes} of {kind or counted(gpus, 'GPU')}", "Cluster")
    else:
        display.say(f"attaching to {address_of(config.cluster)}", "Cluster")
    with job.shelf.marked() as marker, connect(config.cluster):
        shared = [marker, job.tokens, *([job.weights] if job.weights else [])]
        demo = (config.model.name or "").startswith("tiny")
        supervisor.run(Inventory(config.cluster, shared, demo=demo))


def _saved_step(job: Job) -> int:
    newest = job.shelf.newest()
    return read_progress(newest).step if newest else 0


def _export(job: Job, model: "Model", folder: RunFolder) -> None:
    checkpoint = job.shelf.newest()
    assert checkpoint
    with folder.new_model() as draft:
        model.export(checkpoint, job.config.train.precision, draft)


def _introduce(job: Job, model: "Model", work: Workload, display: Display) -> None:
    config, sequences = job.config, Sequences(job.tokens)
    count = work.model.parameters
    size = f"{count / 1e9:.3g}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
    weights = "pretrained" if model.pretrained else "random weights"
    display.say(f"{config.model.path or config.model.name}: {size} parameters, {weights}", "Model")
    source = (
        ", ".join(path.name for path in files.paths_of(config.data)) or "Python's documentation"
    )
    unit = "tokens (bytes)" if model.tokenizer.identity == "bytes" else "tokens"
    display.say(
        f"{source}: {sequences.tokens:,} {unit} in {len(sequences):,} sequences of up to "
        f"{work.seq_len:,}\n{job.steps:,} steps of {work.global_batch:,} sequences, which is "
        f"{job.steps * work.global_batch / len(sequences):,.2f} epochs",
        "Data",
    )
    display.say(_short(Path(config.run.dir or "")), "Folder")


def _conclude(result: Result, display: Display) -> None:
    again = f"python -m orchestrator {shlex.quote(f'run.dir={_short(result.run_dir)}')}"
    loss = "" if result.loss is None else f", loss {result.loss:.4f}"
    if result.status == "done":
        display.say(
            f"{result.step} steps{loss}\n"
            f"Load it: AutoModelForCausalLM.from_pretrained({_short(result.run_dir / 'model')!r})\n"
            f"Train on: {again} train.steps={2 * result.step}",
            "Done",
        )
    else:
        saved = f"step {result.step} is saved{loss}" if result.step else "before the first step"
        display.say(f"{saved}\nResume: {again}", "Stopped")


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
