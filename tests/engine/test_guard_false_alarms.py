"""These tests audit healthy runs in which two computations of a step could easily differ."""

from unittest.mock import patch

import pytest
import torch
from torch import nn

from examples import own_model
from orchestrator.engine.callbacks import Callback
from orchestrator.protocol.guards import ChecksPassed, ReplaysStopped
from strategies.parallel import pipeline
from tests.support.guarded import findings, restarted
from tests.support.reference import assert_same_curve
from tests.support.runs import Run, layout, random_rows, save_model

LAYERS, AUDITED = 2, {"guard.audit_every_steps": 1}
ALL_PASSED = [ChecksPassed(step) for step in (1, 2, 3)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    model = save_model(folder / "model", num_hidden_layers=LAYERS)
    return Run.create(folder / "run", model, random_rows())


class NoisyEmbeddings(Callback):
    """Adds noise to the embeddings, as NEFTune does. No seed is set for a model without dropout."""

    def on_start(self, trainer):
        torch.manual_seed(trainer.grid.rank)
        self._generator = None
        trainer.stages[0].model.get_input_embeddings().register_forward_hook(self._add_noise)

    def _add_noise(self, _module, _arguments, output):
        return output + 0.05 * torch.empty_like(output).normal_(generator=self._generator)


class NoisyFromItsOwnGenerator(NoisyEmbeddings):
    def on_start(self, trainer):
        super().on_start(trainer)
        self._generator = torch.Generator(trainer.grid.device).manual_seed(trainer.grid.rank)


def test_a_callbacks_random_numbers_repeat_in_an_audit_which_changes_no_bit(run):
    noisy, how = {"train.callbacks": f"{__name__}:NoisyEmbeddings"}, layout(LAYERS, dp=2)
    assert not run.spec.kernels.has_dropout
    expected = restarted(run, noisy).train(how)
    metrics = (run := restarted(run, noisy | AUDITED)).train(how)
    assert findings(run) == ALL_PASSED
    assert_same_curve(metrics, expected, tolerance=0, keys=["loss", "grad_norm"])


def test_a_callback_that_never_repeats_stops_the_replays_and_blames_no_gpu(run):
    run = restarted(run, {"train.callbacks": f"{__name__}:NoisyFromItsOwnGenerator"} | AUDITED)
    run.train(layout(LAYERS, dp=2))
    stopped, *passed = findings(run)
    assert isinstance(stopped, ReplaysStopped) and "train.callbacks" in stopped.reason
    assert passed == ALL_PASSED


def _with_a_kind_of_gpu_for_each_rank(grid):
    """CUDA's dropout masks follow from the seed and from the GPU's number of multiprocessors."""
    reseed = pipeline.reseed
    pipeline.reseed = lambda device, seed: reseed(device, seed + grid.rank)
    for name in ("torch.backends.cpu.get_cpu_capability", "torch.cuda.get_device_name"):
        patch(name, lambda *_: f"kind {grid.rank}").start()


def test_rows_with_dropout_do_not_move_to_another_kind_of_gpu(tmp_path):
    model = save_model(tmp_path / "model", num_hidden_layers=LAYERS, attention_dropout=0.3)
    run = Run.create(tmp_path / "run", model, random_rows(), AUDITED)
    run.train(layout(LAYERS, dp=2), before=_with_a_kind_of_gpu_for_each_rank)
    assert findings(run) == ALL_PASSED


class NamesItsOutput(own_model.Block):
    def forward(self, hidden):
        return {"cache": None, "hidden": super().forward(hidden)}


class ModelWithDictionaries(own_model.Model):
    def __init__(self):
        super().__init__(vocabulary=259, width=16, depth=0)
        self.blocks = nn.ModuleList(NamesItsOutput(16) for _ in range(LAYERS))

    def forward(self, ids):
        hidden = self.words(ids)
        for block in self.blocks:
            hidden = block(hidden)["hidden"]
        return self.head(hidden)


def model_with_dictionaries():
    return ModelWithDictionaries()


def test_a_layer_may_return_a_dictionary(tmp_path):
    settings = {"model.path": None, "model.factory": f"{__name__}:model_with_dictionaries"}
    run = Run.create(tmp_path / "run", "", random_rows(), settings | AUDITED)
    run.train(layout(LAYERS))
    assert findings(run) == ALL_PASSED
