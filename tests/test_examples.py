"""The examples for clusters that cannot be started here, as far as they can be checked."""

import shlex
import subprocess
from pathlib import Path

import yaml
from ray.autoscaler._private.util import validate_config

from orchestrator.config.compose import compose_config

FOLDER = Path(__file__).parents[1] / "examples/clusters"


def test_the_launchers_file_follows_rays_schema():
    validate_config(
        yaml.safe_load((FOLDER / "aws.yaml").read_text()) | {"cluster_synced_files": []}
    )


def test_the_ray_job_asks_for_as_many_gpus_as_its_cluster_may_have():
    job = yaml.safe_load((FOLDER / "rayjob.yaml").read_text())["spec"]
    config = compose_config(shlex.split(job["entrypoint"])[3:], None, None, resuming=False)
    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    each = group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert config.elastic.max_gpus == group["maxReplicas"] * each


def test_the_slurm_script_parses():
    assert subprocess.run(["bash", "-n", FOLDER / "slurm.sh"], check=False).returncode == 0
