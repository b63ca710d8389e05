"""This is the command line of `python -m benchmarks.gpu`."""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from benchmarks import gpu
from benchmarks.gpu.options import PEER_MICRO_BATCH, GpuInfo, Options
from benchmarks.gpu.parts import PARTS, TESTS
from benchmarks.gpu.results import Record, Results
from benchmarks.gpu.speed import run_workload
from benchmarks.gpu.suites import TestRunner
from benchmarks.gpu.targets import print_verdicts
from orchestrator.config.values import build
from orchestrator.engine.environment import configure_allocator
from strategies import UserError
from tests.support.without_ray import block_imports

PACKAGES = ("torch", "triton", "transformers", "peft", "torchao", "liger-kernel", "pytest")
REHEARSED_GPU = GpuInfo("NVIDIA H100 80GB HBM3", 79 * 2**30)
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTHONFAULTHANDLER": "1",
}


def main(arguments: Sequence[str]) -> int:
    """Returns 1 if a case failed or ran out of time. A missed target is no failure."""
    parser = _parser()
    given = parser.parse_args(arguments)
    if given.list:
        print("\n".join(f"{name:15} {summary}" for name, summary in PARTS.items()))
        return 0
    try:
        options = _checked(given)
    except UserError as error:
        parser.error(str(error))
    _set_environment(options)
    # An exit through an exception ends the children too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    results = Results(options.out)
    _describe_run(arguments, options, results)
    verdicts: list[Record] = []
    with closing(TestRunner(options, results)) as tests:
        for name in given.parts or PARTS:
            started = time.monotonic()
            deadline = started + options.part_seconds
            results.begin_part(name, PARTS[name])
            if name in TESTS:
                tests.run(TESTS[name], deadline)
            else:
                tests.close()  # Its ranks would hold some of the GPU's memory.
                verdicts += run_workload(name, options, results, deadline)
            results.end_part(time.monotonic() - started)
    print_verdicts(verdicts)
    return results.finish()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=gpu.__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="the parts to run (default: all)")
    add("--list", action="store_true", help="list the parts")
    add("--out", type=Path, default="runs/gpu", metavar="FOLDER", help="default: runs/gpu")
    add("--only", default="", metavar="REGEX", help="run only the cases whose names match")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="override a key")
    add("--profile", action="store_true", help="write a trace of one step of each contender")
    add("--minutes", type=float, default=7.5, help="the time limit of each part (default: 7.5)")
    add("--rehearse", action="store_true", help="run on a CPU, with tiny models")
    return parser


def _checked(given: argparse.Namespace) -> Options:
    if unknown := [name for name in given.parts if name not in PARTS]:
        raise UserError(f"There is no part {unknown[0]}. The parts are {', '.join(PARTS)}.")
    if not 0 < given.minutes <= 24 * 60:
        raise UserError("--minutes must be more than 0, and at most a day.")
    try:
        re.compile(given.only)
    except re.error as error:
        raise UserError(f"--only {given.only} is not a regular expression: {error}.") from None
    keys = dict(map(_key_and_value, given.set))
    build(
        {key: value for key, value in keys.items() if key != PEER_MICRO_BATCH},
        check_conflicts=False,
    )
    rows = keys.get(PEER_MICRO_BATCH, 1)
    if not isinstance(rows, int) or rows < 1:
        raise UserError(f"{PEER_MICRO_BATCH} must be a whole number of at least 1.")
    device = REHEARSED_GPU if given.rehearse else _first_gpu()
    try:
        given.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {given.out}: {error.strerror}.") from None
    out, seconds = given.out.resolve(), 60 * given.minutes
    return Options(out, device, given.rehearse, given.only, keys, given.profile, seconds)


def _key_and_value(pair: str) -> tuple[str, Any]:
    key, equals, value = pair.partition("=")
    if not equals:
        raise UserError(f"--set {pair} has no value. Write it as --set strategy.micro_batch=4.")
    try:
        return key, yaml.safe_load(value)
    except yaml.YAMLError:
        raise UserError(f"The value in --set {pair} is not YAML.") from None


def _first_gpu() -> GpuInfo:
    import torch

    if not torch.cuda.is_available():
        raise UserError("torch finds no GPU. Add --rehearse to run on a CPU.")
    properties = torch.cuda.get_device_properties(0)
    return GpuInfo(properties.name, properties.total_memory)


def _set_environment(options: Options) -> None:
    """The children inherit it, so it is in place before they import torch."""
    block_imports()
    os.environ.update(ENVIRONMENT)
    # A killed child leaves the lock of a progress bar behind, which Python removes with a warning.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    if options.rehearse:
        os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    configure_allocator()  # The peers get the setting too, as torchtitan also uses it.


def _describe_run(arguments: Sequence[str], options: Options, results: Results) -> None:
    versions = {name: _version(name) for name in PACKAGES}
    device = "a CPU" if options.rehearse else options.gpu.name
    metadata = {"arguments": list(arguments), "device": device, "commit": _commit()}
    results.write("run", metadata | {"versions": versions})
    print(f"On {device}, at commit {metadata['commit']}.")
    print(", ".join(f"{name} {version}" for name, version in versions.items()))
    if options.rehearse:
        print("This is a rehearsal with tiny models. Its figures say nothing about a GPU.")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _commit() -> str:
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
