"""This module recognises what runs, trainers and trackers write, which is never data.

Each function takes the paths of all files below the folder that the user named, relative to it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

RUN_FILES = {"run.json", "config.yaml", "plan.json", "metrics.jsonl", "events.jsonl", "checkpoints"}
WRITTEN_BY_A_RUN = re.compile(
    r"(run|plan)\.json|config\.yaml|(metrics|events)\.jsonl|report\.html"
    r"|(checkpoints|model|adapter|tensorboard|wandb|profiles)/.*"
    r"|logs/.*\.(out|err|log)|inputs/(data|model)\.\w+-[0-9a-f]{8}/.*"
)
WEIGHTS = re.compile(r".*\.(safetensors|distcp|gguf)|(pytorch|adapter)_model.*\.bin")
MODEL_FILE = re.compile(
    r"(\w+_)?config\.json|(checkpoint|tokenizer|vocab|added_tokens|special_tokens_map)\.json"
    r"|(trainer_state|\w+_results|chat_template|.*\.index)\.json|(merges|vocab)\.txt"
    rf"|chat_template\.jinja|{WEIGHTS.pattern}"
)
TOOL_FILE = re.compile(
    r"events\.out\.tfevents\..*|.*\.wandb|trainer_state\.json|adapter_config\.json|\.hydra"
    r"|pyvenv\.cfg"
)
"""Such a file marks the folder of a tracker, another trainer or a Python environment."""
TOOL_FOLDERS = {"wandb", "mlruns", "lightning_logs", "node_modules", "site-packages"}
CACHE_FILE = re.compile(
    r"(.*/)?([0-9a-f]{24}(-\d)?"
    r"(/(about\.json|(tokens|\w*spans|\w*bounds)(\.npy|\.blocks)?)|\.partial/(files/)?[^/]*)"
    r"|digests/[0-9a-f]{64})"
)


def outputs(names: list[str]) -> dict[str, str]:
    """Maps each file that is not data to the name under which it is reported: its folder's."""
    children = _children(names)
    folders = {folder for folder, inside in children.items() if _is_output(folder, inside)}
    # The named folder may hold data beside a run or a model, so only their own files stay out.
    top = children[""]
    has_model = bool(top & {"tokenizer_config.json", "checkpoint.json"}) or _is_model(top)
    is_run, found = _is_run(top), {}
    for name in names:
        if folder := next((f for f, _ in _steps(name) if f and f in folders), None):
            found[name] = folder
        elif (
            (is_run and WRITTEN_BY_A_RUN.fullmatch(name))
            or (has_model and MODEL_FILE.fullmatch(name))
            or CACHE_FILE.fullmatch(name)
        ):
            found[name] = name
    return found


def records_of_runs(names: list[str]) -> set[str]:
    """Returns only the files that our own runs and token caches wrote."""
    runs = {f for f, inside in _children(names).items() if {"run.json", "config.yaml"} <= inside}
    return {
        name
        for name in names
        if CACHE_FILE.fullmatch(name)
        or re.fullmatch(r"(.*/)?step-\d{8}/checkpoint\.json", name)
        or any(f in runs and WRITTEN_BY_A_RUN.fullmatch(name[len(f) :]) for f, _ in _steps(name))
    }


def _steps(name: str) -> Iterator[tuple[str, str]]:
    """Yields each folder on a path with its child: ("", "a") and ("a/", "b") for a/b."""
    folder = ""
    for part in name.split("/"):
        yield folder, part
        folder += f"{part}/"


def _children(names: Iterable[str]) -> dict[str, set[str]]:
    children = defaultdict(set)
    for name in names:
        for folder, child in _steps(name):
            children[folder].add(child)
    return children


def _is_output(folder: str, inside: set[str]) -> bool:
    name = folder.rstrip("/").rpartition("/")[2]
    is_cache = "tokens" in inside and bool(inside & {"about.json", "spans.npy"})
    is_checkpoint = "checkpoint.json" in inside and "step-" in name
    is_of_a_tool = name in TOOL_FOLDERS or any(map(TOOL_FILE.fullmatch, inside))
    return _is_run(inside) or _is_model(inside) or is_cache or is_checkpoint or is_of_a_tool


def _is_run(inside: set[str]) -> bool:
    """A run takes its lock before it lists its data, so its start and its resume agree."""
    has_a_record = not inside.isdisjoint({"run.json", "plan.json", "metrics.jsonl"})
    return ".lock" in inside or (has_a_record and len(inside & RUN_FILES) > 1)


def _is_model(inside: set[str]) -> bool:
    has_weights = any(map(WEIGHTS.fullmatch, inside))
    has_tokenizer = bool(inside & {"tokenizer.json", "tokenizer_config.json"})
    has_config = bool(inside & {"config.json", "checkpoint.json"})
    return has_config and (has_weights or has_tokenizer or "generation_config.json" in inside)
