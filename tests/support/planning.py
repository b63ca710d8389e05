"""Models and clusters for the planner, made without torch."""

from orchestrator import load_config
from orchestrator.config.schema import ClusterConfig
from orchestrator.planner.hardware import Node, described_nodes
from orchestrator.planner.shape import ModelShape, Workload


def llama(layers, heads, vocabulary=128_256, tied=False, experts=0, head_width=128):
    """With a feed-forward block 3.5 times as wide as the model, as Llama 3 has."""
    width = heads[0] * head_width
    ffn, keys = width * 7 // 2, 2 * heads[1] * head_width
    attention, expert = width * (2 * width + keys), 3 * width * ffn
    layer = attention + expert * (experts or 1)
    top_k = 2 if experts else 0
    return ModelShape(
        parameters=layers * layer + (2 - tied) * width * vocabulary,
        layers=(layer,) * layers,
        width=width,
        vocabulary=vocabulary,
        heads=frozenset({heads}),
        head_width=head_width,
        columns=width + keys + 2 * ffn * (top_k or 1),
        tied=tied,
        experts=experts,
        top_k=top_k,
        in_experts=layers * experts * expert,
        active=(attention + top_k * expert,) * layers if experts else None,
    )


def work(model, rows, seq_len):
    return Workload(model, rows, seq_len)


def real(gpu, nodes=1, size=8, **more):
    return described_nodes(ClusterConfig(gpu=gpu, nodes=nodes, gpus_per_node=size, **more))


def virtual(*gpus, **fields):
    return [Node(f"node{number}", "host", count, **fields) for number, count in enumerate(gpus)]


def degrees(plan):
    return plan.layout.dp, plan.layout.pp, plan.layout.tp


TOY = llama(5, (8, 2), 100, head_width=4)
WORK = work(TOY, 16, 64)
MAIN = load_config(["strategy=dp_pp_tp_zero1"]).strategy
