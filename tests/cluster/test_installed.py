"""The main job as a user first meets it: from a wheel, in another folder."""

import subprocess
import sys
import zipfile
from pathlib import Path

from transformers import pipeline

from tests.support.drivers import curve, driver


def test_the_main_job_from_a_wheel(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    packages = {path.name for path in site.iterdir() if not path.name.endswith(".dist-info")}
    assert packages == {"orchestrator", "strategies"}

    env = {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "", "CUDA_VISIBLE_DEVICES": ""}
    with driver(
        tmp_path / "run", "+strategy=dp_pp_tp_zero1", "cluster.gpus_per_node=1", env=env
    ) as run:
        run.ends_with(0)
    assert list(site.glob("strategies/__pycache__/pipeline.*")), "the workers ran another copy"
    assert "with ZeRO-1, on 2 virtual GPUs" in run.output and "random weights" in run.output
    assert curve(run.folder)[-1]["loss"] < 3.0
    generate = pipeline("text-generation", run.folder / "model")
    assert len(generate("The ", max_new_tokens=8, do_sample=False)[0]["generated_text"]) > 4
