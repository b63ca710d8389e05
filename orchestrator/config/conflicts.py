"""Values that are each sound, and do not go together."""

import codecs
from collections.abc import Iterator

from orchestrator.config.schema import Config
from orchestrator.config.words import counted


def conflicts(config: Config) -> Iterator[str]:
    if config.train.steps and config.train.epochs:
        yield "train.steps and train.epochs both say how long to train. Set only one."
    if config.optim.lr != "auto" and config.optim.min_lr > config.optim.lr:
        yield f"optim.min_lr={config.optim.min_lr} is above optim.lr={config.optim.lr}. Lower it."
    least, most = config.elastic.min_gpus, config.elastic.max_gpus
    if least and most and least > most:
        yield f"elastic.min_gpus={least} is above elastic.max_gpus={most}. Lower it."
    cluster, data, model = config.cluster, config.data, config.model
    if cluster.groups and (cluster.gpu or cluster.nodes or cluster.gpus_per_node):
        yield (
            "cluster.groups describes every node. Leave out cluster.gpu, cluster.nodes and "
            "cluster.gpus_per_node."
        )
    paths = len(data.path) if isinstance(data.path, tuple) else 1
    if data.weights and len(data.weights) != paths:
        given = counted(len(data.weights), "share")
        yield f"data.weights has {given} and data.path {counted(paths, 'path')}. Give one for each."
    if data.eval_path and data.eval_fraction:
        yield "data.eval_path and data.eval_fraction both say what is held out. Set only one."
    if config.train.eval_every_steps not in ("auto", 0) and not (
        data.eval_path or data.eval_fraction
    ):
        yield "train.eval_every_steps needs data.eval_path or data.eval_fraction."
    try:
        codecs.lookup(data.encoding or "utf-8")
    except LookupError:
        yield f"data.encoding={data.encoding} is unknown. Usual ones are utf-8, utf-16 and cp1252."
    if model.factory and model.path:
        yield "model.factory and model.path both choose the model. Set only one."
    if model.revision and not model.path:
        yield "model.revision belongs to a model on the Hub. Set model.path."
