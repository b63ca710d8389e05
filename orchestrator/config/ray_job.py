"""This module reads the settings of the Ray job that this process runs as, if there is one."""

import json
import os
import re
from pathlib import Path

from orchestrator.common.storage import without_job_prefix

STOP_WAIT_VARIABLE = "RAY_JOB_STOP_WAIT_TIME_S"
DEFAULT_STOP_WAIT_SECONDS = 3


def job_name() -> str | None:
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    return job.get("metadata", {}).get("job_submission_id")


def seconds_to_stop() -> float | None:
    """Returns the time between the SIGTERM and the SIGKILL of `ray job stop`, or None if no job."""
    seconds = os.environ.get(STOP_WAIT_VARIABLE, DEFAULT_STOP_WAIT_SECONDS)
    return float(seconds) if job_name() else None


def persistent_folder() -> Path:
    """Returns the working directory, or the home folder if Ray will delete it after the job."""
    here = Path.cwd()
    return here if without_job_prefix(str(here)) == str(here) else Path.home()


def run_folder() -> str | None:
    """Returns a job's default `run.dir`. It has the job's name, so that a retried job resumes."""
    name = job_name()
    return name and str(persistent_folder() / "runs" / re.sub(r"[^\w-]", "_", name))
