"""These tests cover the prompts of `log.samples`, its file and what it prints."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from orchestrator import UserError, load_config, train
from orchestrator.config.values import build
from orchestrator.data.tokenizer import ByteTokenizer
from orchestrator.record.display import Display
from orchestrator.record.folder import RunFolder
from orchestrator.record.samples import read_samples, show_samples
from tests.support.runs import Run, save_model, save_rows
from tests.support.without_cluster import ONE_GPU, without_cluster  # noqa: F401

TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}"
    "{{ '</s>' if m.role == 'assistant' }}{% endfor %}{{ '[a]' if add_generation_prompt }}"
)


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_model(folder, num_hidden_layers=1, tie_word_embeddings=False, initializer_range=0.2)
    tokenizer = ByteTokenizer().hf_tokenizer
    tokenizer.chat_template, tokenizer.split_special_tokens = TEMPLATE, False
    tokenizer.save_pretrained(folder)
    return folder


def prompts_of(folder, model, rows, samples, settings=None):
    """Returns (what the model gets, what is shown, what is expected) for each prompt."""
    keys = {"log.samples": samples, "data.seq_len": 40, "data.pack": True} | (settings or {})
    if isinstance(samples, int):
        keys["data.eval_path"] = str(save_rows(folder / "held.jsonl", rows))
    run = Run.create(folder, model, rows, keys)
    decode = run.model.tokenizer.hf_tokenizer.decode
    return [(decode(list(ids)), *texts) for ids, *texts in run.spec.sampling.prompts]


@pytest.mark.parametrize(
    ("has_template", "row", "given", "held_out"),
    [
        (True, chat("q", "a"), "[u]Hi[a]", ("[u]q[a]", "q", "a")),
        (True, chat("q", "a", "r", "b"), "[u]Hi[a]", (*["[u]q[a]a</s>[u]r[a]"] * 2, "b")),
        (True, {"question": "q", "answer": "a"}, "[u]Hi[a]", ("[u]q[a]", "q", "a")),
        (True, {"text": "abcdef"}, "<s>Hi", ("<s>abc", "abc", "def")),
        (False, chat("q", "a"), "<s>User: Hi\nAssistant:", ("<s>User: q\nAssistant:", "q", " a")),
        (False, {"question": "q", "answer": "a"}, "<s>Hi\n", ("<s>q\n", "q", "a")),
        (False, {"prompt": "q", "completion": "a"}, "<s>Hi", ("<s>q", "q", "a")),
    ],
)
def test_a_prompt_has_the_form_of_the_rows(
    tmp_path, llama, chat_model, has_template, row, given, held_out
):
    model = chat_model if has_template else llama
    assert prompts_of(tmp_path, model, [row], "Hi") == [(given, "Hi", None)]
    assert prompts_of(tmp_path, model, [row], 3) == [held_out]


def test_held_out_prompts_come_from_all_over_the_data(tmp_path, chat_model):
    rows = [chat(f"{n}", f"{-n}") for n in range(100, 200)]
    found = prompts_of(tmp_path, chat_model, rows, 8)
    questions = {int(text) for _, text, _ in found}
    assert len(questions) == 8 and max(questions) - min(questions) > 50
    assert all(expected == f"-{text}" for _, text, expected in found)


def test_refusals(tmp_path, llama):
    rows = [{"text": "abc"}]
    assert prompts_of(tmp_path, llama, rows, "x" * 38)
    with pytest.raises(UserError, match=r"takes 40 tokens, so no answer fits in data.seq_len=40"):
        prompts_of(tmp_path, llama, rows, "x" * 39)
    with pytest.raises(UserError, match="surrogate"):
        prompts_of(tmp_path, llama, rows, "\udcff")
    with pytest.raises(UserError, match="would be part of the data"):
        prompts_of(tmp_path, llama, rows, "x", {"data.path": f"{tmp_path}/*.jsonl"})
    save_rows(tmp_path / "samples.jsonl", rows)
    with pytest.raises(UserError, match="another file has that name"):
        prompts_of(tmp_path, llama, rows, "x")
    with pytest.raises(UserError, match="takes its prompts from the held-out data"):
        build({"log.samples": 2})
    with pytest.raises(UserError, match="at most 256"):
        build({"log.samples": ["x"] * 257})


def test_the_key_as_it_is_typed():
    typed = {"4": 4, "Who, me?": "Who, me?", "[Who is it?,Why?]": ("Who is it?", "Why?")}
    for text, value in typed.items():
        assert load_config([f"log.samples={text}", "data.eval_fraction=0.1"]).log.samples == value


@pytest.mark.usefixtures("without_cluster")
def test_a_resumed_run_without_held_out_data(tmp_path, chat_model, capsys):
    data, run = save_rows(tmp_path / "chat.jsonl", [chat("Hi", "Ho")]), tmp_path / "run"
    keys = [f"model.path={chat_model}", f"data.path={data}", "train.global_batch=1", *ONE_GPU]
    keys += [
        "optim.lr=3e-2",
        "train.steps=4",
        "train.eval_every_steps=4",
        "optim.schedule=constant",
    ]
    train(load_config([*keys, "log.samples=Hi", "log.sample_tokens=5", f"run.dir={run}"]))
    train(load_config([f"run.dir={run}", "train.steps=12"]))

    lines = [json.loads(line) for line in (run / "samples.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [0, 4, 8, 12]
    assert lines[-1]["samples"] == [{"prompt": "Hi", "answer": "Ho", "expected": None}]
    for line, folder in ((lines[0], chat_model), (lines[-1], run / "model")):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        inputs = tokenizer.apply_chat_template(
            chat("Hi")["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        model = AutoModelForCausalLM.from_pretrained(folder)
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=5)[0, len("[u]Hi[a]") :]
        assert line["samples"][0]["answer"] == tokenizer.decode(ids).removesuffix("</s>")
    assert "step 12: “Ho”\n" in capsys.readouterr().out
    assert "answer" not in (run / "metrics.jsonl").read_text()


def test_redone_and_damaged_lines_and_the_terminal(tmp_path, capsys):
    folder, hostile = RunFolder(tmp_path), "[bold]\x1b[2J\x9b\n"
    for step, answer in [(0, hostile), (2, "lost"), (4, "lost"), (2, "best"), (3, "last")]:
        folder.samples(step, [{"prompt": "q", "answer": answer, "expected": "e"}])
    with (tmp_path / "samples.jsonl").open("a") as file:
        file.write('{"step": 1, "samples": [{"prompt": 1}]}\n{"step": 1}\n{"step": 5, "samp')
    answers = {step: samples[0]["answer"] for step, samples in read_samples(folder).items()}
    assert answers == {0: hostile, 2: "best", 3: "last"}
    show_samples(folder, Display(), exported_step=2)
    assert [line.strip() for line in capsys.readouterr().out.splitlines()] == [
        *("Answers q", r"step 0:   “[bold]\x1b[2J\x9b\n”"),
        *("step 2:   “best”", "step 3:   “last”", "expected: “e”"),
    ]
