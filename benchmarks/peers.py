"""These are the plain torch trainers that our step is timed against.

Each clips the global gradient norm and uses a fused AdamW.
"""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM

from orchestrator.protocol.spec import TrainSpec
from strategies.grid import ParallelDims

PIPELINE_MICRO_BATCH = 2
Step = Callable[[], object]


def _loss(logits: Tensor, ids: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def bare_replicas(spec: TrainSpec, grid: ParallelDims, ids: Tensor, *, zero: int) -> Step:
    model = AutoModelForCausalLM.from_config(spec.model).to(grid.device)
    if zero:
        for unit in [*model.model.layers, model]:
            fully_shard(unit, reshard_after_forward=zero == 3)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    own = ids.chunk(grid.layout.gpus)[grid.rank]

    def step() -> None:
        _loss(model(input_ids=own, use_cache=False).logits, own).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


class _Half(nn.Module):
    """This is one of the two pipeline stages of a Llama."""

    def __init__(self, spec: TrainSpec, *, first: bool) -> None:
        super().__init__()
        model = AutoModelForCausalLM.from_config(spec.model)
        half = len(model.model.layers) // 2
        self.body = model.model
        self.body.layers = self.body.layers[:half] if first else self.body.layers[half:]
        self.head = nn.Identity() if first else model.lm_head
        setattr(self.body, "norm" if first else "embed_tokens", nn.Identity())

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.body(inputs_embeds=self.body.embed_tokens(inputs), use_cache=False)[0]
        return self.head(hidden)


def bare_pipeline(spec: TrainSpec, grid: ParallelDims, ids: Tensor) -> Step:
    half = _Half(spec, first=grid.rank == 0).to(grid.device)
    stage = PipelineStage(half, grid.rank, 2, grid.device)
    schedule = Schedule1F1B(stage, len(ids) // PIPELINE_MICRO_BATCH, _loss)
    optimizer = torch.optim.AdamW(half.parameters(), lr=1e-3, fused=True)

    def step() -> None:
        schedule.step(*[ids][grid.rank :], target=ids, return_outputs=False)
        squared = nn.utils.get_total_norm([p.grad for p in half.parameters() if p.grad is not None])
        dist.all_reduce(squared.square_())
        nn.utils.clip_grads_with_norm_(half.parameters(), 1.0, squared.sqrt())
        optimizer.step()
        optimizer.zero_grad()

    return step


def deepspeed_replicas(spec: TrainSpec, grid: ParallelDims, ids: Tensor, *, zero: int) -> Step:
    os.environ |= {"LOCAL_RANK": str(grid.device.index or 0), "DS_ACCELERATOR": grid.device.type}
    import deepspeed

    warnings.simplefilter("ignore", FutureWarning)
    deepspeed.utils.logger.setLevel("ERROR")
    model = AutoModelForCausalLM.from_config(spec.model)
    own = ids.chunk(grid.layout.gpus)[grid.rank]
    config = {
        "train_micro_batch_size_per_gpu": len(own),
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": zero},
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step() -> None:
        engine.backward(_loss(engine(input_ids=own, use_cache=False).logits, own))
        engine.step()

    return step


def stock_tensor_parallel(spec: TrainSpec, grid: ParallelDims, ids: Tensor) -> Step:
    model = AutoModelForCausalLM.from_config(spec.model).to(grid.device)
    mesh = DeviceMesh.from_group(grid["world"].process_group, grid.device.type)
    styles: dict[str, Any] = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
    plan = {name: styles[style]() for name, style in spec.model.base_model_tp_plan.items()}
    parallelize_module(model.model, mesh, plan)
    # Neither the fused AdamW nor the norm takes tensors and DTensors together.
    kinds = [[p for p in model.parameters() if isinstance(p, DTensor) == k] for k in (True, False)]
    optimizer = torch.optim.AdamW([{"params": kind} for kind in kinds], lr=1e-3, fused=True)

    def step() -> None:
        _loss(model(input_ids=ids, use_cache=False).logits, ids).backward()
        split, whole = (nn.utils.get_total_norm([p.grad for p in kind]) for kind in kinds)
        assert isinstance(split, DTensor)
        norm = split.full_tensor().hypot(whole)
        for kind in kinds:
            nn.utils.clip_grads_with_norm_(kind, 1.0, norm)
        optimizer.step()
        optimizer.zero_grad()

    return step
