"""These tests damage and edit config.yaml, run.json and the logs, which need no torch."""

import json
import random
import shutil
from pathlib import Path

import pytest
import yaml

from orchestrator import UserError, load_config, report
from orchestrator.config import saved
from orchestrator.config.values import to_values
from orchestrator.record.folder import RunFolder
from orchestrator.record.report import write_report
from tests.support.cli import earlier_run, user_folder  # noqa: F401

pytestmark = pytest.mark.usefixtures("earlier_run")
RUN, RELEASED = Path("run"), Path(__file__).parents[1] / "released"
CONFIG, METADATA = RUN / "config.yaml", RUN / "run.json"


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


@pytest.mark.parametrize("release", ["today", "first", "second"])
def test_a_config_that_is_cut_at_any_line_is_refused_or_trains_the_same(release):
    if release != "today":
        shutil.copy(RELEASED / release / "run/config.yaml", CONFIG)
    lines, whole = CONFIG.read_text().splitlines(True), to_values(saved.read_saved_config(RUN))
    refused = 0
    for count in range(len(lines)):
        CONFIG.write_text("".join(lines[:count]))
        try:
            values = to_values(saved.read_saved_config(RUN))
        except UserError as error:
            refused += "config.yaml" in str(error) and "checkpoint.load=run" in str(error)
        else:
            assert {key for key in whole if values[key] != whole[key]} <= {"run.dir"}
    assert refused >= len(lines) - (0 if release == "today" else 9)


def test_an_edited_config_is_refused_until_its_first_line_is_deleted():
    edit(CONFIG, "lr: 0.5", "lr: 0.25")
    with pytest.raises(UserError, match=r"has changed since .* delete its first line"):
        load_config(["run.dir=run"])
    CONFIG.write_text(CONFIG.read_text().partition("\n")[2])
    assert load_config(["run.dir=run"]).optim.lr == 0.25


def test_the_length_the_strategy_and_the_saving_may_be_edited():
    edit(CONFIG, "  steps: 9", "  steps: 20")
    edit(CONFIG, "tp: 4", "tp: 2")
    edit(CONFIG, "keep: 2", "keep: 5")
    config = load_config(["run.dir=run"])
    assert (config.train.steps, config.strategy.tp, config.checkpoint.keep) == (20, 2, 5)


def test_a_new_path_for_moved_data_is_refused_with_the_way_to_give_it():
    shutil.copy(RELEASED / "third/run/config.yaml", CONFIG)
    with pytest.raises(UserError, match=r"has /moved/rows.*correct the path in the run's config"):
        load_config(["run.dir=run", "data.path=/new/rows.jsonl"])


def test_paths_and_the_layout_of_the_file_may_be_edited():
    edit(CONFIG, str(RUN.resolve()), "/elsewhere")
    CONFIG.write_text(f"# my note\n{CONFIG.read_text()}", encoding="utf-16", newline="\r\n")
    assert saved.read_saved_config(RUN).run.dir == "/elsewhere"
    tree = yaml.safe_load(CONFIG.read_bytes())
    tree["train"]["steps"] = 77
    CONFIG.write_text(yaml.safe_dump(tree))
    assert saved.read_saved_config(RUN).train.steps == 77


@pytest.mark.parametrize("content", [b"", b"[]", b"null", b"{}", b'{"version": "1"}', b"\xff\0\1"])
def test_a_run_json_that_cannot_be_read_is_refused(content):
    METADATA.write_bytes(content)
    with pytest.raises(UserError, match=r"run\.json is empty, cut short or damaged\. Restore"):
        report(load_config(["run.dir=run"]))


def test_a_changed_run_json_is_refused():
    edit(METADATA, RunFolder(RUN).run_id, "0" * 12)
    with pytest.raises(UserError, match=r"run\.json has changed"):
        RunFolder(RUN)


def test_a_released_run_json_must_have_its_fingerprint():
    shutil.copy(RELEASED / "first/run/run.json", METADATA)
    assert RunFolder(RUN).run_id == "8dde6ace034d"
    edit(METADATA, "tokens", "tokXns")
    with pytest.raises(UserError, match="damaged"):
        RunFolder(RUN)


def test_a_newer_release_opens_this_format_and_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(saved, "VERSION", 2)
        assert RunFolder(RUN).saved_metadata["version"] == 1
    edit(METADATA, '"version": 1', '"version": 2')
    with pytest.raises(UserError, match=r"has format 2\. Upgrade"):
        RunFolder(RUN)


def test_a_run_without_its_run_json_is_not_started_again(tmp_path):
    shutil.copytree(RELEASED / "first/run", folder := tmp_path / "first")
    (folder / "run.json").unlink()
    before = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    with pytest.raises(UserError, match=r"its run\.json is missing"), RunFolder.open(str(folder)):
        pass
    assert {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()} == before


@pytest.mark.parametrize("name", ["metrics.jsonl", "events.jsonl"])
def test_the_report_is_written_whichever_byte_of_a_log_is_changed(name):
    for log in (RELEASED / "second/run").glob("*.jsonl"):
        shutil.copy(log, RUN)
    failure = {"time": 1.8e9, "step": 1, "kind": "failure", "detail": "Rank 0 died."}
    with (RUN / "events.jsonl").open("a") as file:
        print(json.dumps(failure), file=file)
    folder, good, chance = RunFolder(RUN), (RUN / name).read_bytes(), random.Random(0)
    for offset in range(0, len(good), 5):
        changed = bytes([chance.choice(b'\xff\0\n09e-x" ')])
        (RUN / name).write_bytes(good[:offset] + changed + good[offset + 1 :])
        write_report(folder)
        assert "</html>" in (RUN / "report.html").read_text()
        (RUN / "report.html").unlink()
