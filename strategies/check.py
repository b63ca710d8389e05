"""Support is shown, not assumed: trying a kind of parallelism on a shrunken copy of the model.

The copy is split by the code that splits the real model, and its loss and every gradient are
compared with those of the stock model on one document at a time.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from strategies import IGNORED, balance, gradients, shrink
from strategies.batch import MicroBatch
from strategies.blocks import find_blocks
from strategies.compose import split_stage
from strategies.errors import UserError
from strategies.expert import find_experts
from strategies.grid import Grid
from strategies.kernels.options import KernelOptions
from strategies.layout import Feature, Layout, portion
from strategies.loss import losses
from strategies.skeleton import build, find_layers, skeleton
from strategies.stage import Stage
from strategies.threads import on_threads, thread_grids
from strategies.verify import traits

TOLERANCE = 1e-3
"""Of a gradient's error over its norm. Rounding gives about 1e-6, and a mistake about 1."""
LOOK_AHEAD = 1e-4
"""Of the logits' norm. Rounding gives under 1e-6, and the families that do look 2e-3 or more."""
MOST_PARAMETERS = 60_000_000
LENGTHS = (9, 7)
LAYOUTS: dict[Feature, dict[str, Any]] = {
    "training": {"dp": 2},  # a document each, and no padding
    "batching": {},
    "packing": {},
    "by_document": {},
    "pp": {},
    "tp": {"tp": 2},
    "kv_copies": {"tp": 4},
    "sequence_parallel": {"tp": 2, "sequence_parallel": True},
    "cp": {"cp": 2},
    "ep": {"dp": 2, "ep": 2},
    "zero_bubble": {"pp_schedule": "zero_bubble"},
    "selective": {"recompute": "selective"},
    "full": {"recompute": "full"},
}


@contextmanager
def _unnoticed() -> Iterator[None]:
    """Leaves the caller's random numbers alone, and prints nothing about the odd sizes."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        yield


class Support:
    """Each feature is tried once, when it is first asked about."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._found: dict[Feature, str | None] = {}

    def refusal(self, feature: Feature) -> str | None:
        """None where the feature is exact on this model. Else why it cannot be used."""
        if feature not in self._found:
            self._found[feature] = self._try(feature)
        return self._found[feature]

    def unused(self) -> frozenset[str]:
        """The parameters that text never reaches, such as a vision tower's."""
        parameters = self.reference.model.named_parameters() if self.reference else ()
        return frozenset(n for n, p in parameters if p.grad is None and "expert" not in n)

    @_unnoticed()
    def kernels(self, *, packed: bool, own_loss: bool) -> KernelOptions:
        """Returns the fast paths that are exact on this model. Compiling is left off."""
        if not (reference := self.reference):
            return KernelOptions(packed=packed)
        options = KernelOptions(
            fused_loss=None if own_loss else traits.logit_transform(reference.model, self._config),
            fused_attention=not self.refusal("by_document"),
            grouped_experts=bool(find_experts(reference.model)),
            packed=packed,
        )
        return traits.with_traits(options, reference.config, reference.documents[0][None])

    @cached_property
    @_unnoticed()
    def reference(self) -> "Reference | None":
        for config in shrink.shrunken(self._config):
            try:
                if sum(p.numel() for p in skeleton(config).parameters()) <= MOST_PARAMETERS:
                    return Reference(config)
            except Exception:  # these sizes do not suit the family
                continue
        return None

    @cached_property
    def _real_blocks(self) -> set[tuple[type, bool]]:
        return _kinds_of_block(skeleton(self._config))

    @_unnoticed()
    def _try(self, feature: Feature) -> str | None:
        if not self.reference:
            return "no shrunken copy of it runs, so nothing can be checked"
        try:
            if "tp" in LAYOUTS[feature]:
                if not self._real_blocks:
                    return "its layers have no projections that are known to split"
                if self._real_blocks != _kinds_of_block(self.reference.model):
                    return "a shrunken copy splits in another way, so it cannot be checked"
            self.reference.compare(feature)
        except UserError as error:
            return str(error)
        except Exception as error:
            return f"a shrunken copy fails with it ({type(error).__name__})"
        return None


class Reference:
    """A stock model with random weights, and its loss and gradients on two documents."""

    def __init__(self, config: Any) -> None:
        torch.default_generator.manual_seed(0)
        self.config = config
        self.model = build(config).eval()
        keeps_frozen = getattr(self.model, "keeps_frozen", False)
        with torch.no_grad():
            for p in self.model.parameters():  # so that no norm is all ones, and no bias zero
                p.requires_grad_(p.requires_grad or not keeps_frozen).add_(
                    torch.randn_like(p) * 0.05
                )
        words = min(shrink.VOCABULARY, getattr(config, "vocab_size", None) or math.inf)
        self.documents = [torch.randint(3, int(words) - 1, (n,)) for n in LENGTHS]
        self._differentiate(balanced=False)

    def _differentiate(self, *, balanced: bool) -> None:
        self.model.zero_grad()
        self.balanced = balanced
        self.loss = sum(_stock_loss(self.model, ids, balanced) for ids in self.documents)
        if not math.isfinite(self.loss):
            raise ValueError("the loss is not finite")

    @torch.no_grad()
    def looks_ahead(self) -> bool:
        ids, kept = self.documents[0], len(self.documents[0]) // 2
        first, second = (
            self.model(input_ids=row[None], use_cache=False).logits[0, :kept]
            for row in (ids, torch.cat([ids[:kept], ids[kept:] - 1]))
        )
        return bool((first - second).norm() > LOOK_AHEAD * first.norm())

    def compare(self, feature: Feature) -> None:
        """Raises where the split copy differs."""
        layers = find_layers(self.model)[1]
        if feature == "training" and self.looks_ahead():
            remedy = ". Set is_decoder to true in its config.json"
            raise UserError(
                "its logits depend on later tokens, which are its targets"
                + remedy * (getattr(self.config, "is_decoder", None) is False)
            )
        if feature == "ep" and not find_experts(self.model):
            raise UserError("it has no experts in the usual form")
        count = len(layers)
        cuts = {0, 1, 2, count // 2, count - 2, count - 1} if feature == "pp" else {0}
        bounds = [*sorted(cut for cut in cuts if 0 <= cut < count), count]
        layout = Layout(**LAYOUTS[feature], stages=tuple(b - a for a, b in pairwise(bounds)))
        packed = feature in ("packing", "by_document")
        kernels = KernelOptions(fused_attention=feature == "by_document", grouped_experts=True)
        # The balancing loss is a sequence's, so packing rightly changes it.
        balanced = balance.coefficient(self.model) is not None and not packed
        if balanced != self.balanced:
            self._differentiate(balanced=balanced)
        grids = thread_grids(layout)
        models = [
            [self._filled(i, grid, kernels) for i in range(len(layout.stages))] for grid in grids
        ]
        sums = on_threads(grids, lambda grid: self._run(models[grid.rank], grid, packed))

        if not abs(sum(sums) - self.loss) <= TOLERANCE * abs(self.loss):
            raise UserError("it changes the loss")
        self._compare_gradients([stage for stages in models for stage in stages])

    def _filled(self, index: int, grid: Grid, kernels: KernelOptions) -> Stage:
        stage = split_stage(self.config, index, grid, torch.float32, None, kernels).eval()
        stage.model.load_state_dict(dict(self.model.named_buffers()), strict=False)
        for weight in stage.weights:
            weight.put(torch.zeros(weight.parameter.shape))
            whole = self.model.get_parameter(weight.name).detach()
            for piece in weight.pieces:
                piece.of(weight.parameter.detach()).copy_(piece.of_whole(whole))
        return stage

    def _run(self, stages: list[Stage], grid: Grid, packed: bool) -> float:
        own = portion(len(self.documents), grid.layout.dp, grid.position.dp)
        batch = _batch(self.documents[own.start : own.stop], packed, grid.layout.slices)
        passing: list[Tensor] = []
        for stage in stages:
            passing = stage(batch, *passing)
        loss = losses(stages[-1], batch, passing)
        loss = loss._replace(balance=loss.balance * self.balanced)
        (loss.tokens + loss.balance).backward()
        with torch.no_grad():
            for debt in (debt for owed in stages[0].owed.values() for debt in owed):
                debt.pay()
        for weight in (weight for stage in stages for weight in stage.weights):
            if weight.parameter.grad is None:
                weight.parameter.grad = torch.zeros_like(weight.parameter)
            gradients.add_up_partial([(p, weight.parameter.grad) for p in weight.pieces], grid)
        return loss.counted_once(grid).sum().item()

    def _compare_gradients(self, stages: list[Stage]) -> None:
        """Replicas are added up here, as ZeRO would. Every other copy must be right on its own."""
        found: dict[Any, Any] = defaultdict(float)
        for stage in stages:
            for weight in stage.weights:
                for piece in weight.pieces:
                    where = "ends" if "ends" in piece.partial else stage.index
                    copy = weight.name, replace(piece, at=()), where, stage.grid.position.tp
                    assert weight.parameter.grad is not None
                    found[copy] = found[copy] + piece.of(weight.parameter.grad)
        wanted = {n: p.grad for n, p in self.model.named_parameters() if p.grad is not None}
        noise = 1e-3 * max(gradient.norm() for gradient in wanted.values())
        for (name, piece, *_), gradient in found.items():
            right = piece.of_whole(wanted[name]) if name in wanted else torch.zeros(())
            if not (gradient - right).norm() <= TOLERANCE * (right.norm() + noise):
                raise UserError(f"it changes the gradient of {name}")


def _kinds_of_block(model: Any) -> set[tuple[type, bool]]:
    blocks = (block for layer in find_layers(model)[1] for block in find_blocks(model, layer))
    return {(type(block.module), block.gathered) for block in blocks}


def _stock_loss(model: Any, ids: Tensor, balanced: bool) -> float:
    extra = {"output_router_logits": True} if balanced else {}
    output = model(input_ids=ids[None], use_cache=False, **extra)
    loss = F.cross_entropy(output.logits[0, :-1], ids[1:], reduction="sum")
    loss = loss + (output.aux_loss if balanced and output.aux_loss is not None else 0)
    loss.backward()
    return loss.item()


def _batch(documents: list[Tensor], packed: bool, slices: int) -> MicroBatch:
    rows = [
        (ids, torch.arange(len(ids)), F.pad(ids[1:], (0, 1), value=IGNORED)) for ids in documents
    ]
    joined = [[torch.cat(parts) for parts in zip(*rows, strict=True)]]
    return MicroBatch.padded(joined if packed else rows, slices, limit=64)
