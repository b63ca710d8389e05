"""The command line of `python -m benchmarks.gpu`."""

import argparse
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from benchmarks import gpu
from benchmarks.gpu.options import PEER_KEYS, Options
from benchmarks.gpu.parts import PARTS
from benchmarks.gpu.results import Results
from benchmarks.gpu.speed import run_workloads
from benchmarks.gpu.suites import run_tests
from orchestrator.config.values import build
from strategies import UserError

PACKAGES = ("torch", "triton", "transformers", "peft", "torchao", "liger-kernel")


def main(arguments: Sequence[str]) -> int:
    """Returns 1 if a case failed or ran out of time. A missed target is no failure."""
    parser = _parser()
    given = parser.parse_args(arguments)
    if given.list:
        print("\n".join(f"{name:10} {part.summary}" for name, part in PARTS.items()))
        return 0
    try:
        options = _checked(given)
    except UserError as error:
        parser.error(str(error))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # to end the children
    results = Results(given.out or Path(tempfile.mkdtemp(prefix="gpu-results-")))
    versions = {name: _version(name) for name in PACKAGES}
    results.write("run", {"arguments": list(arguments), "versions": versions})
    print(", ".join(f"{name} {version}" for name, version in versions.items()))
    if options.rehearse:
        print("This is a rehearsal on a CPU, with tiny models and without Inductor.")
        print("Its figures and verdicts say nothing about a GPU.")
    for name in given.parts or PARTS:
        part, started = PARTS[name], time.monotonic()
        deadline = started + 60 * given.minutes
        results.begin_part(name, part.summary)
        if part.workloads:
            run_workloads(part.workloads, options, results, deadline)
        else:
            run_tests(part.tests, options, results, deadline)
        print(f"\nThe part took {time.monotonic() - started:.0f} s.", flush=True)
    return results.finish()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=gpu.__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="the parts to run (default: all)")
    add("--list", action="store_true", help="list the parts")
    add("--out", type=Path, metavar="FOLDER", help="where results.jsonl and log.txt go")
    add("--only", default="", metavar="REGEX", help="run only the cases whose names match")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="override a key")
    add("--profile", type=int, default=0, metavar="N", help="print each case's N longest kernels")
    add("--minutes", type=float, default=7.5, help="the time limit of each part (default: 7.5)")
    add("--rehearse", action="store_true", help="run on a CPU, with tiny models")
    return parser


def _checked(given: argparse.Namespace) -> Options:
    if unknown := [name for name in given.parts if name not in PARTS]:
        raise UserError(f"There is no part {unknown[0]}. The parts are {', '.join(PARTS)}.")
    try:
        re.compile(given.only)
    except re.error as error:
        raise UserError(f"--only {given.only} is not a regular expression: {error}.") from None
    keys = dict(map(_key_and_value, given.set))
    build({key: value for key, value in keys.items() if key not in PEER_KEYS}, is_whole=False)
    if given.rehearse:
        os.environ.update(CUDA_VISIBLE_DEVICES="", SPAWN_RANKS="1")
    else:
        import torch

        if not torch.cuda.device_count():
            raise UserError("torch finds no GPU. Add --rehearse to run on a CPU.")
    return Options(given.rehearse, given.only, keys, given.profile)


def _key_and_value(pair: str) -> tuple[str, Any]:
    key, equals, value = pair.partition("=")
    if not equals:
        raise UserError(f"--set {pair} has no value. Write it as --set strategy.micro_batch=4.")
    try:
        return key, yaml.safe_load(value)
    except yaml.YAMLError:
        raise UserError(f"The value in --set {pair} is not YAML.") from None


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
