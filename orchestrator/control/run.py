"""A run from start to finish. The checks come in the order of their cost, the cluster last."""

import shlex
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from safetensors import SafetensorError

from orchestrator.cluster.connect import address_of, connect, embedded_nodes
from orchestrator.cluster.crew import Crew
from orchestrator.cluster.inventory import Inventory, ask_autoscaler
from orchestrator.cluster.scout import Scout
from orchestrator.cluster.survey import Survey
from orchestrator.config import resume
from orchestrator.config.places import place
from orchestrator.config.schema import Config
from orchestrator.config.values import changed
from orchestrator.config.words import counted, parameters
from orchestrator.control import inputs, policy
from orchestrator.control.journal import Journal
from orchestrator.control.offline import how_to_load, write_results
from orchestrator.control.stop import Stop
from orchestrator.control.supervisor import Supervisor
from orchestrator.data import corpus
from orchestrator.data.sequences import Sequences
from orchestrator.engine.job import Job
from orchestrator.planner import rules
from orchestrator.planner.hardware import Node
from orchestrator.planner.shape import Workload
from orchestrator.record.display import Display, short
from orchestrator.record.folder import REPORT, RunFolder
from orchestrator.record.result import Result, RunFailed
from orchestrator.record.trackers import check_installed
from orchestrator.state.manifest import Damaged
from orchestrator.state.shelf import step_of
from strategies import UserError

if TYPE_CHECKING:
    from orchestrator.engine.model import Model


def run(config: Config) -> Result:
    # This checks a Config that was made by hand too. A job's variables may be secrets.
    config = changed(config, {"submit.env": None})
    stop = Stop(config.train.max_minutes)
    check_installed(config)
    embedded = [] if address_of(config.cluster) else embedded_nodes(config.cluster)
    least = rules.least_degrees(config.strategy)
    if embedded and (problem := rules.against_cluster(least, embedded)):
        raise UserError(problem)
    with RunFolder.open(config.run.dir) as folder:
        if folder.saved_config:
            config = resume.continuing(folder.saved_config, config)
        config = inputs.with_stand_ins(config, folder)
        corpus.look_over(config.data)
        return _run_in(folder, config, embedded, stop)


def _run_in(folder: RunFolder, config: Config, embedded: list[Node], stop: Stop) -> Result:
    # These import torch, which takes seconds.
    from orchestrator.control.prepare import prepare
    from orchestrator.control.workload import workload
    from orchestrator.engine.model import find_model

    display = Display()
    model = find_model(config.model, folder.begun)
    job = prepare(config, model, folder, display)
    work = workload(job, model)
    if (saved := step_of(job.shelf.newest())) > job.steps:
        raise UserError(
            f"The run in {folder.home} is at step {saved}, past the {job.steps} that this asks "
            "for. Raise train.steps or train.epochs."
        )
    if embedded and saved < job.steps:  # no GPUs will come, so what does not fit is refused now
        policy.replan(work, embedded, config.strategy, config.elastic)
    _introduce(job, model, work, display)

    for path in inputs.keep(config, folder):
        display.say(f"{path} is too large to be kept with the run. Resuming needs it.", "Note")

    journal, is_resumed = (
        Journal(folder, display, job, saved, stop.began),
        bool(folder.saved_config),
    )
    try:
        with stop.listening():
            while True:
                if journal.saves.step < job.steps:
                    job = _train(job, work, embedded, folder, journal, stop)
                if journal.saves.step < job.steps or _leaves_results(job, model, folder, journal):
                    break
            saved = journal.saves.step
            if journal.has_begun or is_resumed:
                journal.finish(saved, "done" if saved == job.steps else "stopped")
    except BaseException as error:
        if journal.has_begun:
            status = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
            with suppress(OSError, RunFailed):
                journal.finish(journal.step, status, waits=False)
        if isinstance(error, OSError | SafetensorError):
            raise RunFailed(
                f"Cannot write the run's files: {error}. Its checkpoints are intact. "
                f"Mend that, and resume with run.dir={folder.home}."
            ) from None
        raise

    done = saved == job.steps
    result = Result(
        folder.home,
        saved,
        folder.loss_at(saved),
        "done" if done else "stopped",
        None if done else stop.signal,
    )
    if journal.has_begun or is_resumed:
        _conclude(result, config, display)
    return result


def _train(
    job: Job, work: Workload, embedded: list[Node], folder: RunFolder, journal: Journal, stop: Stop
) -> Job:
    """Returns the job with its precision settled."""
    from orchestrator.control.prepare import shared_paths

    config, display = job.config, journal.display
    if embedded:
        sizes = " and ".join(map(str, dict.fromkeys(node.gpus for node in embedded)))
        kind = "virtual GPU" if embedded[0].virtual else "GPU"
        kind += "s" * (sizes != "1") + ", each a CPU process" * embedded[0].virtual
        display.say(f"embedded: {counted(len(embedded), 'node')} of {sizes} {kind}", "Cluster")
    else:
        display.say(f"attaching to {address_of(config.cluster)}", "Cluster")
    say = partial(display.say, topic="Cluster")
    with job.shelf.marked() as marker, connect(config.cluster, say), Crew(job) as crew:
        survey = Survey(crew, even_loopback=False)
        inventory = Inventory(config, [marker, *shared_paths(job)], survey.measured, crew.parcels)
        with crew.files.copying_to(folder, crew.count), Scout(inventory, crew.held) as scout:
            supervisor = Supervisor(job, work, crew, scout, journal, stop)
            try:
                supervisor.run(survey)
            finally:
                ask_autoscaler(0)
                journal.errands.add(partial(job.shelf.discard_drafts, supervisor.attempt))
    journal.errands.finish()
    return supervisor.job


def _leaves_results(job: Job, model: "Model", folder: RunFolder, journal: Journal) -> bool:
    """False if the last checkpoint is damaged, and its steps have to be made again."""
    newest = job.shelf.patiently(job.shelf.newest)
    assert newest
    try:
        write_results(job.config, model, job.start, newest, folder)
    except Damaged as damage:
        journal.saves.go_back_from(damage)
        return False
    journal.errands.add(partial(folder.send, "model", "adapter"))
    return True


def _introduce(job: Job, model: "Model", work: Workload, display: Display) -> None:
    config, shape, start = job.config, work.model, job.start
    weights = "pretrained" if model.pretrained else "random weights"
    weights = "weights from its factory" if config.model.factory else weights
    weights = (
        f"weights from {short(place(loaded))}" if (loaded := config.checkpoint.load) else weights
    )
    lines = [f"{config.model.title}: {parameters(shape.parameters - shape.adapters)}, {weights}"]
    if start.lora:
        projections = counted(len(start.lora.targets), "projection")
        lines.append(
            f"LoRA of rank {start.lora.rank} on {projections}: {parameters(shape.adapters)}"
        )
    display.say("\n".join(lines), "Model")
    epochs = job.steps * work.global_batch / len(Sequences(job.tokens))
    steps = f"{counted(job.steps, 'step')} of {counted(work.global_batch, 'sequence')}"
    display.say(f"{steps}, which is {epochs:,.2f} epochs", "Length")
    display.say(short(place(config.run.dir or "")), "Folder")


def _conclude(result: Result, config: Config, display: Display) -> None:
    again = f"python -m orchestrator {shlex.quote(f'run.dir={short(result.run_dir)}')}"
    loss = "" if result.loss is None else f", loss {result.loss:.4f}"
    if result.status == "done":
        display.say(
            f"{counted(result.step, 'step')}{loss}\n"
            f"{how_to_load(config, result.run_dir)}\n"
            f"Report: {short(result.run_dir / REPORT)}\n"
            f"Train on: {again} train.steps={2 * result.step}",
            "Done",
        )
    else:
        saved = f"step {result.step} is saved{loss}" if result.step else "before the first step"
        display.say(f"{saved}\nResume: {again}", "Stopped")
