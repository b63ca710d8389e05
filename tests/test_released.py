"""Run folders as releases wrote them, each at step 2 of the same run. They are never made again.

`first` was stopped. `second` is done, and has checksums and the token cache's version 2.
"""

import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from orchestrator import export, load_config, report
from orchestrator.control.prepare import prepare
from orchestrator.engine.model import find_model
from orchestrator.record.folder import RunFolder
from tests.support.runs import Run, layout

AS_IT_WENT_ON = [5.55265139066256, 5.56737208366394]


@pytest.mark.parametrize("keeps_its_tokens", [True, False])
@pytest.mark.parametrize("release", ["first", "second"])
def test_it_opens_and_resumes_with_the_same_curve(tmp_path, release, keeps_its_tokens):
    shutil.copytree(Path(__file__).with_name("released") / release, tmp_path, dirs_exist_ok=True)
    folder = tmp_path / "run"
    for file in (folder / "config.yaml", folder / "events.jsonl"):
        file.write_text(file.read_text().replace("/moved", str(tmp_path)))
    if not keeps_its_tokens:
        shutil.rmtree(folder / "tokens")
    config = load_config([f"run.dir={folder}", "train.steps=4"])
    assert "5.593" in report(config).read_text()
    assert AutoModelForCausalLM.from_pretrained(export(config)).config.hidden_size == 8
    model = find_model(config.model)
    run = Run(prepare(config, model, RunFolder(folder)), model, folder)
    assert [line["loss"] for line in run.train(layout(1))] == pytest.approx(AS_IT_WENT_ON, abs=1e-5)
