"""`python -m benchmarks.gpu`, rehearsed on a CPU, and the fairness of its peers."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpu import command, peers
from benchmarks.gpu.parts import PARTS, TESTS
from benchmarks.gpu.targets import judge
from benchmarks.gpu.workloads import WORKLOADS

ROOT = Path(__file__).parents[2]
CONTENDERS = ["llama-1b/ours", "gemma-1b/ours", "gemma-1b/liger", "gemma-1b/compiled"]
SPAWNED_TEST = "test_the_loss_is_one_mean_over_all_tokens"


def rehearse(folder, *arguments):
    """Returns the finished process, and its records by their kind."""
    words = [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--out", folder, *arguments]
    process = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    records = {}
    for line in map(json.loads, (folder / "results.jsonl").read_text().splitlines()):
        records.setdefault(line["kind"], []).append(line)
    return process, records


def test_a_rehearsal_goes_through_every_part(tmp_path):
    """A part fails if a test that it lists is missing, even one that is not selected."""
    only = "|".join([*CONTENDERS, SPAWNED_TEST])
    process, records = rehearse(tmp_path, "--profile", "--only", only)
    assert process.returncode == 0, process.stdout + (tmp_path / "log.txt").read_text()
    assert [record["part"] for record in records["part"]] == list(PARTS)
    assert records["run"][0]["device"] == "a CPU"

    whole, packed, liger, compiled, test = records["case"]
    assert [case["case"] for case in (whole, packed, liger, compiled)] == CONTENDERS
    assert (test["outcome"], test["ranks"]) == ("passed", ["2 spawned on gloo"])
    assert liger["outcome"] == "skipped"
    for case, attention in ((whole, "sdpa"), (packed, "varlen")):
        assert case["kernels"] == case["planned_kernels"]
        assert (case["kernels"]["attention"], case["kernels"]["loss"]) == (attention, "fused")
        assert case["snapshot_gib"] > 0 and case["mfu"] > 0
    for case in (whole, packed, compiled):
        assert case["graphs"] and not case["graphs_while_timed"] and case["profile"]
        assert json.loads(gzip.decompress((tmp_path / case["trace"]).read_bytes()))["traceEvents"]
    assert whole["tokens_per_step"] == compiled["tokens_per_step"] == 4 * 32
    assert len(whole["snapshot_stalls"]) == 3

    unmeasured = [(t["workload"], t["measure"]) for t in records["target"] if t["met"] is None]
    assert len(records["target"]) == 8 and unmeasured == [("llama-1b", "over_peer")]


def test_a_part_ends_at_its_time_limit_and_the_next_one_begins(tmp_path):
    process, records = rehearse(tmp_path, "layouts", "tuned", "--minutes", "1e-9")
    outcomes = [(case["part"], case["outcome"]) for case in records["case"]]
    assert outcomes == [("layouts", "out of time"), ("tuned", "out of time")]
    assert process.returncode == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["llama"], "There is no part llama."),
        (["--only", "("], "is not a regular expression"),
        (["--minutes", "0"], "--minutes must be more than 0"),
        (["--set", "train.compile"], "has no value"),
        (["--set", "train.compiled=true"], "train.compile"),
        (["--set", "peer.micro_batch=0"], "a whole number of at least 1"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        command.main([*arguments, "--out", str(tmp_path / "out")])
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_new_test_of_the_engine_lands_in_the_last_part():
    names = ["test_abort.py::test_one", "test_new.py::test_two"]
    found = {name: part.select(names) for name, part in TESTS.items() if part.select(names)}
    assert found == {"recovery": names[:1], "others": names[1:]}
    assert "test_rendezvous.py" in TESTS["recovery"].unmatched(names)


def test_the_list_and_the_docs_have_every_part(capsys):
    assert command.main(["--list"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(PARTS)
    page = (ROOT / "docs/gpu.md").read_text()
    assert [name for name in PARTS if f"| `{name}` |" not in page] == []


def test_targets_are_judged_against_the_faster_peer():
    ours = {"tokens_per_second": 120, "snapshot_stall": 0.2, "peak_gib": 50}
    found = {
        "ours": ours | {"planned_tokens_per_second": 108, "planned_gib": 45},
        "liger": {"tokens_per_second": 100},
        "compiled": {"tokens_per_second": 80},
    }
    verdicts = judge("llama-1b", WORKLOADS["llama-1b"].targets, found)
    assert {verdict["measure"]: (verdict["value"], verdict["met"]) for verdict in verdicts} == {
        "over_peer": (1.2, True),
        "mfu": (None, None),
        "snapshot_stall": (0.2, False),
        "planned_speed": (0.9, True),
        "planned_memory": (0.9, False),
    }


def test_the_peers_pass_grouped_heads_and_the_longest_document_to_varlen_attn():
    """The meta device checks the call, because the operator has no kernel for a CPU."""
    calls = []

    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
            if "varlen_attn" in operation.__name__:
                calls.append(args)
            return operation(*args, **kwargs or {})

    def document(length):
        return {"input_ids": [1] * length, "labels": [1] * length}

    batch = peers.batch_of([[document(5), document(7)], [document(9), document(3)]], packed=True)
    assert batch["cu_seqlens"].tolist() == [0, 5, 12, 21, 24]
    inputs = [torch.empty(2, heads, 12, 16, device="meta") for heads in (4, 2, 2)]
    with Calls():
        output, _ = peers.attend_within_documents(None, *inputs, None, **batch, sliding_window=4)
    ((query, key, value, _, _, *rest),) = calls
    assert [tensor.shape[1] for tensor in (query, key, value)] == [4, 2, 2]
    assert rest[:2] == [9, 9] and [3, 0] in rest and output.shape == (2, 12, 4, 16)
