"""What a Ray job's environment says, if this process is one."""

import json
import os
import re
from pathlib import Path

from orchestrator.config.places import outside_its_package

STOP_SECONDS = "RAY_JOB_STOP_WAIT_TIME_S"
RAYS_STOP_SECONDS = 3


def job_name() -> str | None:
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    return job.get("metadata", {}).get("job_submission_id")


def seconds_to_stop() -> float | None:
    """From `ray job stop`'s SIGTERM to its SIGKILL."""
    return float(os.environ.get(STOP_SECONDS, RAYS_STOP_SECONDS)) if job_name() else None


def lasting_folder() -> Path:
    """The current one, unless that is a job's upload, which Ray removes."""
    here = Path.cwd()
    return here if outside_its_package(str(here)) == str(here) else Path.home()


def run_folder() -> str | None:
    """Named after the job, so that it resumes when it is tried again."""
    name = job_name()
    return name and str(lasting_folder() / "runs" / re.sub(r"[^\w-]", "_", name))
