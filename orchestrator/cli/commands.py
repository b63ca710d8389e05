"""What each command does with a config. Each returns an exit status."""

import json
from collections.abc import Callable

import orchestrator
from orchestrator import Config
from orchestrator.record.display import Display
from orchestrator.record.plans import show_plan, show_trials


def train(config: Config, _as_json: bool) -> int:
    stopped_by = orchestrator.train(config).signal
    return 128 + stopped_by if stopped_by else 0


def plan(config: Config, as_json: bool) -> int:
    found = orchestrator.plan(config).to_dict()
    if as_json:
        print(json.dumps(found))
    else:
        show_plan(found, Display())
    return 0


def autotune(config: Config, as_json: bool) -> int:
    trials = [trial.to_dict() for trial in orchestrator.autotune(config, quiet=as_json)]
    if as_json:
        print(json.dumps(trials))
    else:
        show_trials(trials, Display())
    return 0


def doctor(config: Config, as_json: bool) -> int:
    diagnosis = orchestrator.doctor(config, quiet=as_json)
    if as_json:
        print(json.dumps(diagnosis.to_dict()))
    return 0 if diagnosis.ok else 1


def prepare(config: Config, _as_json: bool) -> int:
    orchestrator.prepare(config)
    return 0


def export(config: Config, _as_json: bool) -> int:
    orchestrator.export(config)
    return 0


def report(config: Config, _as_json: bool) -> int:
    orchestrator.report(config)
    return 0


COMMANDS: dict[str, Callable[[Config, bool], int]] = {
    "train": train,
    "plan": plan,
    "autotune": autotune,
    "doctor": doctor,
    "prepare": prepare,
    "export": export,
    "report": report,
}
