"""These helpers run the guards on forked ranks, with planted faults and rounding noise."""

import shutil
from dataclasses import replace

import torch
from torch import nn

from orchestrator.config.values import with_overrides
from orchestrator.engine.callbacks import Callback
from orchestrator.protocol.guards import GuardReport
from tests.support import wrong_numbers

ROUNDS_BACKWARD = "tests.support.guarded:RoundsBackward"
ROUNDS_EVERYWHERE = "tests.support.guarded:RoundsEverywhere"


def restarted(run, settings=None):
    """Returns the run with other settings, no checkpoint and no planted fault."""
    for folder in (run.spec.checkpoint_dir.folder, wrong_numbers.folder_of(run.folder)):
        shutil.rmtree(folder, ignore_errors=True)
    config = with_overrides(run.spec.config, settings or {})
    return replace(run, spec=replace(run.spec, config=config, steps=config.train.steps))


def findings(run):
    return [report for report in run.reports if isinstance(report, GuardReport)]


class RoundsBackward(Callback):
    """Imitates a backward pass that is not deterministic, as that of a GPU's attention is not.

    In every projection's gradient, it moves each element by up to one unit in the last place.
    """

    in_forward = False

    def on_start(self, trainer):
        self._generator = torch.Generator(trainer.grid.device).manual_seed(trainer.grid.rank)
        for layer in (layer for stage in trainer.stages for layer in stage.layers):
            for module in layer.modules():
                if isinstance(module, nn.Linear):
                    module.register_forward_pre_hook(self._before_projection)

    def _before_projection(self, _module, args):
        activation = self._rounded(args[0]) if self.in_forward else args[0].view_as(args[0])
        if activation.requires_grad:
            activation.register_hook(self._rounded)
        return (activation,)

    def _rounded(self, tensor):
        noise = torch.empty_like(tensor, dtype=torch.float32)
        noise.uniform_(-1, 1, generator=self._generator)
        return (tensor * (1 + torch.finfo(tensor.dtype).eps * noise)).to(tensor.dtype)


class RoundsEverywhere(RoundsBackward):
    """Imitates GPUs of different kinds, whose forward passes round differently too."""

    in_forward = True
