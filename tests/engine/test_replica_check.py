"""These tests flip one bit in one rank's copy of the state, after a few real steps."""

from dataclasses import replace

import pytest
import torch

from orchestrator.engine.guards.replicas import INTEGERS, compare_replicas
from orchestrator.engine.trainer import ControlFlags, Trainer
from orchestrator.optim.params import frozen_shards
from tests.support.ranks import on_ranks
from tests.support.runs import Run, layout, random_rows

LAYER = "model.model.layers.0"
UP, NORM = f"{LAYER}.mlp.up_proj.weight", f"{LAYER}.input_layernorm.weight"
KEYS, EMBEDDING = f"{LAYER}.self_attn.k_proj.weight", "model.model.embed_tokens.weight"
MOMENT = "exp_avg_sq.model.layers.0.input_layernorm.weight"
BF16, LORA = {"train.precision": "bf16"}, {"lora.rank": 2, "train.precision": "bf16"}
CASES = {  # Each flip has a rank and a tensor, and then the blamed ranks and the suspects.
    "ddp": ({"dp": 3}, BF16, [(0, UP, ((0,), ())), (2, MOMENT, ((2,), ()))]),
    "two copies": ({"dp": 2}, {}, [(1, MOMENT, ((), (0, 1)))]),
    "tp": ({"tp": 4}, BF16, [(3, NORM, ((3,), ())), (2, KEYS, ((), (2, 3)))]),
    "tied": ({"pp": 2, "dp": 2}, {}, [(3, EMBEDDING, ((3,), ()))]),
    "hsdp": ({"dp": 4, "zero": 3, "shard": 2}, BF16, [(1, UP, ((), (1, 3)))]),
    "no copies": ({"dp": 2, "zero": 3}, {}, [(1, UP, None)]),
    "frozen": ({"dp": 3}, LORA, [(1, UP, ((1,), ()))]),
}


def compare_after_flips(grid, spec, flips, as_if_compiled=False):
    trainer = Trainer(spec, grid)
    trainer.restore(None)
    for _ in range(2):
        trainer.step(ControlFlags())
    if as_if_compiled:
        trainer.spec = replace(spec, kernels=replace(spec.kernels, compile=True))
    frozen = [s for stage in trainer.stages for w in stage.frozen_base for s in frozen_shards(w)]
    shards = {shard.name: shard.data for shard in (*trainer.state_shards(), *frozen)}

    def flip(rank, name):
        if grid.rank == rank:
            bits = shards[name].view(INTEGERS[shards[name].element_size()])
            bits[(-1,) * bits.ndim] ^= torch.tensor(1, dtype=bits.dtype)

    found = [compare_replicas(trainer)]
    for rank, name, _ in flips:
        flip(rank, name)
        found.append(compare_replicas(trainer))
        flip(rank, name)
    return found


@pytest.mark.parametrize("case", CASES)
def test_copies_agree_until_a_bit_flips_and_a_majority_names_the_odd_rank(tmp_path, llama, case):
    fields, settings, flips = CASES[case]
    spec = Run.create(tmp_path, llama, random_rows(), settings).spec
    ranks = layout(spec.model.num_hidden_layers, **fields)
    for found in on_ranks(ranks, compare_after_flips, spec, flips, cpu=True, shared=True):
        assert found == [None, *(expected for *_, expected in flips)]


def test_where_tp_ranks_may_round_differently_only_their_replicas_are_compared(tmp_path, llama):
    spec = Run.create(tmp_path, llama, random_rows()).spec
    ranks, flips = layout(spec.model.num_hidden_layers, tp=2, dp=2), [(1, NORM, None)]
    for as_if_compiled, expected in (False, ((1,), ())), (True, ((), (1, 3))):
        work = compare_after_flips, spec, flips, as_if_compiled
        assert on_ranks(ranks, *work, cpu=True, shared=True) == [[None, expected]] * 4
