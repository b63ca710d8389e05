"""`plan`: what a run would do, found with no worker, no weights and no tokens."""

import math
import os
from dataclasses import replace
from pathlib import Path

from orchestrator.config.schema import ClusterConfig, Config
from orchestrator.config.values import changed
from orchestrator.data import corpus
from orchestrator.data.locate import locate
from orchestrator.data.tokenizer import has_tokenizer
from orchestrator.planner import rules
from orchestrator.planner.choose import NothingFits, choose
from orchestrator.planner.hardware import Node, as_measured, as_told, described_nodes
from orchestrator.planner.plan import Plan

RUNNERS_UP = 3
BYTES_PER_TOKEN = 4
"""Of English text, roughly, under a model's own tokenizer."""


def plan(config: Config) -> Plan:
    config = changed(config, {})  # a Config that was made by hand is checked too
    corpus.look_over(config.data)
    rules.least_degrees(config.strategy)
    sized = config.cluster.nodes or config.cluster.gpus_per_node or config.cluster.groups
    attached = config.cluster.address or (
        os.environ.get("RAY_ADDRESS", "") not in ("", "local") and not sized
    )
    described = [] if attached else described_nodes(config.cluster)

    # These import torch, which takes seconds.
    from orchestrator.control.prepare import sequence_length
    from orchestrator.control.workload import preview
    from orchestrator.engine.model import find_config

    model = find_config(config.model)
    config = changed(config, {"data.seq_len": sequence_length(config, model)})
    work, warning = preview(config, model)
    work = replace(work, steps=_steps(config))
    nodes = described or _nodes_at_hand(config)
    try:
        found = choose(work, nodes, config.strategy, RUNNERS_UP)
    except NothingFits as error:
        if not rules.is_all_pinned(config.strategy):
            raise
        found = error.nearest
    if found.nodes[0].virtual:
        warning += " To plan for real GPUs, set cluster.gpu."
    return replace(found, steps=work.steps, reason=found.reason + warning)


def _nodes_at_hand(config: Config) -> list[Node]:
    from orchestrator.cluster.connect import address_of, connect, embedded_nodes
    from orchestrator.cluster.inventory import Inventory
    from orchestrator.cluster.survey import Survey

    if not address_of(config.cluster):
        return _with_local_gpus_measured(embedded_nodes(config.cluster), config.cluster)
    with connect(config.cluster):
        return Inventory(config, (), Survey().measured).take().nodes


def _with_local_gpus_measured(nodes: list[Node], config: ClusterConfig) -> list[Node]:
    import torch

    from orchestrator.engine.probe import measure_gpu

    if all(node.known for node in nodes) or not torch.cuda.is_available():
        return nodes
    found = measure_gpu(torch.device("cuda"))
    return [as_told(as_measured(node, found), config) for node in nodes]


def _steps(config: Config) -> int | None:
    """Without `train.steps`, from the size of the files."""
    if config.train.steps or not config.data.path or not config.data.pack:
        return config.train.steps
    size = sum(file.size for file in corpus.files_of(locate(config.data.path)))
    named = config.model.tokenizer or config.model.path
    folder = Path(named) if named else None
    reads_bytes = not folder or (folder.is_dir() and not has_tokenizer(folder))
    tokens = (config.train.epochs or 1) * size / (1 if reads_bytes else BYTES_PER_TOKEN)
    return math.ceil(tokens / (config.train.global_batch * int(config.data.seq_len)))
