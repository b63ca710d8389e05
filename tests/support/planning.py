"""This module builds models, clusters and strategies for the planner, without torch or Hydra."""

from dataclasses import replace

import yaml

from orchestrator.config.schema import ClusterConfig, StrategyConfig
from orchestrator.config.values import CONF
from orchestrator.planner.hardware import Node, described_nodes
from orchestrator.planner.shape import ModelShape, Workload


def llama(layers, heads, vocabulary=128_256, tied=False, experts=0, head_width=128):
    """Returns a shape whose MLP is 3.5 times the hidden size, as in Llama 3."""
    width = heads[0] * head_width
    ffn, keys = width * 7 // 2, 2 * heads[1] * head_width
    attention, expert = width * (2 * width + keys), 3 * width * ffn
    layer = attention + expert * (experts or 1)
    top_k = 2 if experts else 0
    return ModelShape(
        parameters=layers * layer + (2 - tied) * width * vocabulary,
        layers=(layer,) * layers,
        hidden_size=width,
        vocab_size=vocabulary,
        heads=frozenset({heads}),
        head_dim=head_width,
        column_outputs=width + keys + 2 * ffn * (top_k or 1),
        tied=tied,
        experts=experts,
        top_k=top_k,
        expert_params=layers * experts * expert,
        active_params=(attention + top_k * expert,) * layers if experts else None,
    )


def work(model, rows, seq_len):
    return Workload(model, rows, seq_len)


def real(gpu, nodes=1, size=8, **more):
    return described_nodes(ClusterConfig(gpu=gpu, nodes=nodes, gpus_per_node=size, **more))


def virtual(*gpus, **fields):
    return [Node(f"node{number}", "host", count, **fields) for number, count in enumerate(gpus)]


def preset(name="auto", **fixed):
    """Returns what `strategy=NAME` gives, with these settings fixed."""
    fields = yaml.safe_load((CONF / "strategy" / f"{name}.yaml").read_text())
    if fields["uses"] != "auto":
        fields["uses"] = tuple(fields["uses"])
    return replace(StrategyConfig(**fields), **fixed)


def degrees(plan):
    return plan.layout.dp, plan.layout.pp, plan.layout.tp


TOY = llama(5, (8, 2), 100, head_width=4)
WORK = work(TOY, 16, 64)
MAIN = preset("dp_pp_tp_zero1")
