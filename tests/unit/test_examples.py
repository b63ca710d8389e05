"""These tests check the example files for clusters that a test cannot start."""

import shlex
import subprocess
from pathlib import Path

import yaml

from orchestrator.commands import restart
from orchestrator.config.compose import compose_config

FOLDER = Path(__file__).parents[2] / "examples/clusters"


def test_the_ray_job_asks_for_as_many_gpus_as_its_cluster_may_have():
    spec = yaml.safe_load((FOLDER / "rayjob.yaml").read_text())["spec"]
    words = shlex.split(spec["entrypoint"])
    assert words[:7] == ["python", "-m", restart.__name__, "3", "python", "-m", "orchestrator"]
    config = compose_config(words[7:], None, None, resuming=False)
    (group,) = spec["rayClusterSpec"]["workerGroupSpecs"]
    each = group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert config.elastic.max_gpus == group["maxReplicas"] * each


def test_the_slurm_script_parses():
    assert subprocess.run(["bash", "-n", FOLDER / "slurm.sh"], check=False).returncode == 0
