"""A whole run that stops by patience and exports its best step, with a worker killed on the way."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.drivers import curve, events, lines_of
from tests.support.model_folders import edit_fields
from tests.support.overfitting import PATIENCE, Overfitting, held_out_loss
from tests.support.reference import TOLERANCE

PROMPTS, SAMPLE_TOKENS = 4, 8
LAYOUT = {"dp": 2, "pp": 2, "tp": 2, "zero": 3}


def close_to(value):
    return pytest.approx(value, abs=TOLERANCE, rel=0)


def generated(folder, prompt):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(prompt, add_special_tokens=False, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(folder)
    ids = model.generate(**inputs, max_new_tokens=SAMPLE_TOKENS, do_sample=False)
    return tokenizer.decode(ids[0, inputs.input_ids.shape[1] :])


def files_in(folder):
    """Returns the times of the files that a run does not write while it waits."""
    files = [*folder.glob("tokens/**/*"), *folder.glob("checkpoints/*/*"), *folder.glob("*.json*")]
    return {file: file.stat().st_mtime_ns for file in files}


def test_a_worker_dies_while_the_best_step_is_saved(start, cluster, tmp_path):
    case = Overfitting.create(tmp_path)
    # Without this rule, so small a model answers with one token again and again.
    rule = {"no_repeat_ngram_size": 2, "_from_model_config": False}
    edit_fields(case.model, "generation_config.json", **rule)
    best, last = case.best_step, case.last_step
    for gpus in (4, 5):  # The ninth GPU is for `evaluate`.
        cluster.add_node(gpus)
    keys = [*case.overrides, *(f"strategy.{name}={n}" for name, n in LAYOUT.items())]
    keys += ["cluster.device=cpu", "elastic.keep_pins=true", f"train.patience={PATIENCE}"]
    keys += [f"log.samples={PROMPTS}", f"log.sample_tokens={SAMPLE_TOKENS}"]
    keys += ["train.callbacks=tests.support.paced:DiesAndWaits"]
    (tmp_path / f"die-in-{best + 1}").touch()
    (waiting := tmp_path / f"wait-after-{last}").touch()
    with start(*keys) as run:
        folder = run.folder
        run.step(last - 1)
        run.until(lambda: events(folder, "checkpoint")[-1]["step"] == best, "the best step's save")
        before = files_in(folder)
        with start("--json", "strategy=auto", command="evaluate") as evaluation:
            evaluation.ends_with(0)
        assert files_in(folder) == before
        waiting.unlink()
        run.ends_with(0)

    layouts = [plan["layout"] for plan in events(folder, "plan")]
    assert len(layouts) == 2 and all(each.items() >= LAYOUT.items() for each in layouts)
    (failure,), (restore,) = events(folder, "failure"), events(folder, "restore")
    assert (failure["cause"], failure["step"], restore["source"]) == ("worker_died", best, "memory")
    (saved,) = (event for event in events(folder, "checkpoint") if event["step"] == best)
    assert saved["time"] > failure["time"], "the worker died before the best step was committed"

    lines = [*events(folder, "evaluation"), *curve(folder)]
    losses = {line["step"]: line["eval_loss"] for line in lines if "eval_loss" in line}
    assert losses == close_to({step: loss for step, loss in case.losses.items() if step <= last})
    finish = {"step": last, "reason": "patience", "best_step": best, "exported_step": best}
    assert events(folder, "finish")[0].items() >= finish.items()
    assert held_out_loss(folder / "model") == close_to(case.losses[best])

    samples = {line["step"]: line["samples"] for line in lines_of(folder / "samples.jsonl")}
    assert samples.keys() == losses.keys() and samples[0] != samples[best] != samples[last]
    assert len(samples[best]) == PROMPTS
    for sample in samples[best]:  # In ASCII, equal texts mean equal tokens.
        assert sample["answer"].isascii() and len(sample["answer"]) == SAMPLE_TOKENS
        assert len(set(sample["answer"])) > 2
        assert sample["answer"] == generated(folder / "model", sample["prompt"])

    result = json.loads(evaluation.output)
    assert (result["step"], result["eval_loss"]) == (best, close_to(case.losses[best]))
    assert result["eval_loss_by_source"] == close_to(case.by_source(folder / "model"))
