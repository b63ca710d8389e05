"""This module runs `status`, `stop` and `save`, which need only `run.dir` and must start fast."""

import argparse
import json
import re

import orchestrator
from orchestrator.record.display import Display
from strategies import UserError

COMMANDS = ("status", "stop", "save")
PLAIN_RUN_DIR = re.compile(r"""run\.dir=(?!null$)([^$'"\[\\][^$\\]*)""")
"""Hydra would take this value as it stands, so it need not be imported."""


def run(command: str, overrides: list[str], args: argparse.Namespace) -> int:
    from orchestrator.record.status_view import show_status, show_statuses

    if args.multirun:
        raise UserError(f"{command} has no --multirun. Give one run.dir.")
    run_dir = _run_dir(overrides, args)
    if command != "status":
        saved = getattr(orchestrator, command)(run_dir, quiet=args.json)
        if args.json:
            print(json.dumps(saved.to_dict()))
        return 0
    found = orchestrator.status(run_dir)
    if args.json:
        print(json.dumps(found, default=lambda status: status.to_dict()))
    elif not isinstance(found, list):
        show_status(found, Display())
    elif found:
        show_statuses(found, Display())
    else:
        Display().say("There is no run in runs/. Name another folder with run.dir=FOLDER.")
    return 0


def _run_dir(overrides: list[str], args: argparse.Namespace) -> str | None:
    """Returns the `run.dir` of the command line, which may be the one that started the run."""
    if len(overrides) == 1 and (plain := PLAIN_RUN_DIR.fullmatch(overrides[0])):
        return plain[1]
    if not overrides and not args.config_name:
        return None
    from orchestrator.config.compose import compose_config

    return compose_config(overrides, args.config_dir, args.config_name, resuming=False).run.dir
