"""This module makes the checks that need no tokens, so that a refusal does not wait for them."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.cluster.connect import address_of, check_reachable, embedded_nodes
from orchestrator.common.format import pluralize
from orchestrator.config.schema import Config
from orchestrator.config.values import with_overrides
from orchestrator.controller import replan
from orchestrator.planner import rules
from orchestrator.planner.hardware import Node
from strategies import UserError

if TYPE_CHECKING:
    from orchestrator.model.loading import Model


def checked_embedded_nodes(config: Config) -> list[Node]:
    """Returns the embedded cluster's nodes, or none if the run attaches to a cluster."""
    embedded = [] if address_of(config.cluster) else embedded_nodes(config.cluster)
    min_degrees = rules.min_degrees(config.strategy)
    if embedded and (problem := rules.validate_cluster(min_degrees, embedded)):
        raise UserError(problem)
    return embedded


def check_cluster(config: Config, embedded: Sequence[Node]) -> None:
    """Raises if the cluster does not answer, or can never have enough GPUs. It needs no torch."""
    if address := address_of(config.cluster):
        check_reachable(address)
    elif (gpus := sum(node.gpus for node in embedded)) < (config.elastic.min_gpus or 0):
        raise UserError(
            f"The embedded cluster has {pluralize(gpus, 'GPU')}, and elastic.min_gpus is "
            f"{config.elastic.min_gpus}. Lower that key, or set cluster.address."
        )


def check_model(config: Config, model: "Model", embedded: Sequence[Node]) -> None:
    """Raises if the strategy cannot split this model, or no layout fits the embedded cluster."""
    from orchestrator.commands.setup.train_spec import sequence_length
    from orchestrator.commands.setup.workload import workload_without_data

    config = with_overrides(config, {"data.seq_len": sequence_length(config, model.config)})
    work = workload_without_data(config, model)
    if embedded:
        replan.replan(work, embedded, config.strategy, config.elastic)


def hand_over_tokens(temporary: Path, root: Path) -> None:
    """Moves the token caches of a folder that no later command will look in to `root`."""
    for cache in temporary.glob("[!.]*"):
        with suppress(OSError):  # `root` may have this cache already.
            root.mkdir(exist_ok=True)
            cache.rename(root / cache.name)
    shutil.rmtree(temporary, ignore_errors=True)
