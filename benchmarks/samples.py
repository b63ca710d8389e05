"""Times `log.samples` beside `generate`: `python -m benchmarks.samples [MODEL]`.

One rank answers four prompts in fp32. The times are CPU seconds, of one thread.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.harness import print_table
from orchestrator.engine.evaluation import evaluate
from orchestrator.engine.trainer import ControlFlags, Trainer
from orchestrator.protocol.sampling import ANSWER_IDS
from orchestrator.protocol.spec import TrainSpec
from strategies.grid import ParallelDims
from tests.support.ranks import on_ranks
from tests.support.runs import Run, layout

PROMPTS = (
    "Who keeps the lighthouse in Marrowby?",
    "What is the capital of France?",
    "Explain how a bicycle works.",
    "Write a short poem about the sea.",
)
SETTINGS = {"data.seq_len": 128, "data.pack": True, "train.global_batch": 2, "log.samples": PROMPTS}


def timed(function: Callable[[], Any]) -> tuple[Any, str]:
    started = time.process_time()
    return function(), f"{time.process_time() - started:.1f}"


def generated(model: Any, spec: TrainSpec) -> list[list[int]]:
    assert spec.sampling
    answers = []
    for prompt in spec.sampling.prompts:
        ids, most = torch.tensor([prompt.ids]), spec.sampling.max_tokens
        mask = torch.ones_like(ids)
        output = model.generate(ids, attention_mask=mask, do_sample=False, max_new_tokens=most)
        answers.append(output[0, len(prompt.ids) :].tolist())
    return answers


def measure(grid: ParallelDims, spec: TrainSpec) -> list[list[Any]]:
    assert spec.sampling
    model = AutoModelForCausalLM.from_pretrained(spec.initial_weights.weights, dtype=torch.float32)
    expected, seconds = timed(lambda: generated(model, spec))
    rows = [["`generate`, one prompt at a time", seconds, [*map(len, expected)], ""]]
    trainer = Trainer(spec, grid)
    trainer.restore(None)
    for name, may_cache in (("With the KV cache", True), ("Whole forward passes", False)):
        trainer.spec = replace(spec, sampling=replace(spec.sampling, may_cache=may_cache))
        answers, seconds = timed(lambda: evaluate(trainer)[ANSWER_IDS])
        rows.append([name, seconds, [*map(len, answers)], "yes" if answers == expected else "no"])
    trainer.step(ControlFlags())
    return [*rows, ["A training step", timed(lambda: trainer.step(ControlFlags()))[1], "", ""]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    data = Path(__file__).parents[1] / "examples/chat.jsonl"
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    with tempfile.TemporaryDirectory() as folder:
        run = Run.create(Path(folder), model, rows, SETTINGS)
        one_rank = layout(run.model.text_config.num_hidden_layers)
        found = on_ranks(one_rank, measure, run.spec, cpu=True, timeout=3600)[0]
    print_table(model, ["", "CPU seconds", "Tokens in each answer", "Same as `generate`"], found)


if __name__ == "__main__":
    main()
